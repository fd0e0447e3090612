//! Reads an input as a stream that breaks off and is continued by itself, in each API that can be
//! resumed. Nothing may panic, and a stream that is not resumed has to pass unchanged.

use std::{
    pin::pin,
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use usher_fuzz::{
    dialect::resume::{NextEngine, Obstacle, Recorder},
    json::Object,
    protocol::backend::Backend,
};

const MAX_EVENT_BYTES: usize = 512;
/// A body that is a valid request in all the APIs.
const BODY: &str = r#"{"messages": [{"role": "user", "content": "Hi"}], "prompt": "Hi",
    "inputs": "Hi", "input": "Hi", "max_tokens": 9}"#;
const APIS: [(&str, Backend); 5] = [
    ("/v1/chat/completions", Backend::LlamaCpp),
    ("/v1/completions", Backend::Vllm),
    ("/generate_stream", Backend::Sglang),
    ("/v1/messages", Backend::LlamaCpp),
    ("/v1/responses", Backend::Vllm),
];

/// An engine whose counts show that it can continue, in a stream that every API can read.
struct AbleEngine;

impl NextEngine for AbleEngine {
    type Error = Obstacle;

    async fn send_test(&self, body: Object) -> Result<Bytes, Obstacle> {
        let tokens = 1 + u32::from(
            body.into_bytes()
                .windows(9)
                .any(|name| name == b"assistant"),
        );
        let counts = format!(r#"{{"prompt_tokens": {tokens}, "input_length": {tokens}}}"#);
        let fields = format!(r#""usage": {counts}, "details": {counts}, "token": {{"text": ""}}"#);
        Ok(format!("data: {{{fields}}}\n\n").into())
    }

    fn worker_failed(&self) -> Obstacle {
        Obstacle::NoWorker
    }
}

pub fn check(input: &[u8]) {
    let input = Bytes::copy_from_slice(input);
    let (first_half, second_half) = (
        input.slice(..input.len() / 2),
        input.slice(input.len() / 2..),
    );
    for (route, backend) in APIS {
        let start = |body: Bytes| {
            Recorder::new(route, Object::parse(body).ok()?, backend, MAX_EVENT_BYTES).ok()
        };
        if let Some(recorder) = start(input.clone()) {
            let _ = recorder.check();
        }

        let mut recorder = start(BODY.into()).unwrap();
        let mut passed = Vec::new();
        for half in [&first_half, &second_half] {
            let (bytes, interruption) = recorder.push(half.clone());
            passed.extend(bytes);
            if interruption.is_some() {
                passed.extend(recorder.finish());
            }
        }
        passed.extend(recorder.finish());
        assert_eq!(passed, input);

        let mut recorder = start(BODY.into()).unwrap();
        recorder.push(first_half.clone());
        let planned =
            pin!(recorder.plan(&AbleEngine)).poll(&mut Context::from_waker(Waker::noop()));
        if let Poll::Ready(Ok(continuation)) = planned {
            assert!(Object::parse(continuation.body.clone().into_bytes()).is_ok());
            recorder.switch_to(continuation);
            recorder.push(input.clone());
        }
    }
}

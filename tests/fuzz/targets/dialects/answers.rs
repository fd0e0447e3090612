//! Checks the code that watches a reply without decoding its frames, and the code that reads an
//! engine's answers about itself.

use std::{
    convert::Infallible,
    pin::pin,
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use http::StatusCode;
use serde_json::Value;
use usher_fuzz::{
    assert_printable,
    dialect::{
        EngineError, ModelDoubt, ProbeRoute,
        detect::{Hints, Queryable, identify},
        ollama::ModelInMemory,
        responses::{BackgroundState, ResponseIdFinder},
        unit_work::Unit,
        usage_event::UsageEventFilter,
    },
};

/// The usage filter passes a longer event unread, and where that begins depends on the reads.
const MAX_COMPARED_BYTES: usize = 16 << 10;

pub fn check(input: &[u8]) {
    let read_size = 1 + usize::from(input.first().copied().unwrap_or(0) % 16);
    if input.len() <= MAX_COMPARED_BYTES {
        let whole = input.len().max(1);
        assert_eq!(filter_usage(input, read_size), filter_usage(input, whole));
        assert_eq!(find_id(input, read_size), find_id(input, whole));
    }

    let error = EngineError::from_reply(StatusCode::SERVICE_UNAVAILABLE, input);
    let class = error.class(false);
    assert_eq!(error.to_api_error(class).cause.class(), class);
    // A reply to a route that generates no text is output, whatever it holds.
    assert!(Unit::AudioSecond.dialect().decode(input).is_ok());
    assert_ne!(Unit::AudioSecond.dialect().units_in(input), Some(0));
    // These two only must not panic.
    BackgroundState::of(input);
    ModelInMemory::parse_list(input);
    if let Ok(answer) = serde_json::from_slice(input) {
        let engine = SameAnswer(answer);
        check_detection(&engine);
        super::models::check(&engine);
    }
}

fn filter_usage(input: &[u8], read_size: usize) -> Vec<u8> {
    let mut filter = UsageEventFilter::default();
    let mut passed = Vec::new();
    for read in input.chunks(read_size) {
        passed.extend(filter.push(Bytes::copy_from_slice(read)));
    }
    passed.extend(filter.finish());
    passed
}

fn find_id(input: &[u8], read_size: usize) -> Option<String> {
    let mut finder = ResponseIdFinder::default();
    input.chunks(read_size).find_map(|read| finder.push(read))
}

/// An engine that gives one JSON document at every route.
struct SameAnswer(Value);

impl Queryable for SameAnswer {
    type Error = Infallible;

    async fn ask(&self, _: &ProbeRoute) -> Result<Result<Value, EngineError>, Infallible> {
        Ok(Ok(self.0.clone()))
    }
}

/// Checks that an engine which is identified can be probed, and has sane limits.
fn check_detection(engine: &SameAnswer) {
    let hints = Hints {
        endpoint: Some("m"),
        ..Hints::default()
    };
    let detection = pin!(identify(engine, hints));
    if let Poll::Ready(Ok(identity)) = detection.poll(&mut Context::from_waker(Waker::noop())) {
        assert!(identity.health_route.is_some());
        assert!(identity.slots != Some(0) && identity.context_length != Some(0));
        if let Some(ModelDoubt::Guessed { among }) = identity.model_doubt {
            assert!(!among.contains(char::is_control));
        }
    }
    assert_printable(&format!(
        "it said: {}",
        EngineError::failure(&engine.0.to_string())
    ));
}

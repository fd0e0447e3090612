//! One request at the engine: its reply as it arrives, and the meter that reads along.
//!
//! Nothing is read until the client wants more, which is the back-pressure. Dropping the exchange closes the
//! connection, which is how engines are told to stop.

use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use tokio::time::{error::Elapsed, timeout};

use super::{Identity, call::Call, lease::Lease};
use crate::{
    dialect::{Frame, Reader, Reading, ReplyError, Tokens, sse_event},
    net::{REQUEST_ID, upstream::Upstream},
    wire::{
        control::Terms,
        error::{ApiError, Cause},
    },
};

pub struct Exchange {
    pub upstream: Upstream,
    pub lease: Lease,
    pub reader: Reader,
    pub terms: Terms,
    prompt_estimate: u32,
    patience: Duration,
}

impl Exchange {
    pub async fn open(mut lease: Lease, identity: &Identity, call: &Call) -> Result<Self, ApiError> {
        let terms = lease.relay.terms();
        let patience = terms.patience(call.stream);
        let (engine, headers) =
            (&lease.relay.engine, [(REQUEST_ID, lease.caller.clone().into_header())].into_iter().collect());
        let sent =
            timeout(patience, engine.send(identity, call.dialect, &call.path, call.body.clone(), call.stream, headers))
                .await;
        let (text, limit) =
            (engine.stream_text(), if call.stream { terms.max_event } else { terms.max_event.max(terms.max_body) });
        let upstream = judge(&mut lease, sent, "did not answer")?;
        let reading = Reading { stream: call.stream, prompt_bytes: call.prompt_bytes, text, limit };
        let reader = Reader::new(call.dialect, reading, &upstream.headers);
        if upstream.status.is_success() {
            // In case the reply is left early, or cannot be read.
            lease.note_counts(reader.prompt_tokens(call.prompt_estimate), None, reader.output_tokens());
        }
        Ok(Self { upstream, lease, reader, terms, prompt_estimate: call.prompt_estimate, patience })
    }

    /// The next bytes of the reply, or `None` at its end.
    pub async fn read(&mut self) -> Result<Option<Bytes>, ApiError> {
        let read = timeout(self.patience, self.upstream.read(self.reader.has_ended())).await;
        judge(&mut self.lease, read, "broke off its reply")
    }

    /// The next frame of what the reader has been fed, metered.
    pub fn next_frame(&mut self) -> Result<Option<Frame>, ReplyError> {
        let Some(frame) = self.reader.next_frame()? else { return Ok(None) };
        if frame.has_output() && self.reader.is_streamed() {
            self.lease.note_first_output();
        }
        let (prompt, output) = self.tokens();
        self.lease.note_counts(prompt, self.reader.cached_tokens(), output);
        Ok(Some(frame))
    }

    pub fn tokens(&self) -> (Tokens, Tokens) {
        (self.reader.prompt_tokens(self.prompt_estimate), self.reader.output_tokens())
    }

    pub fn fail(&mut self, error: ReplyError) -> ApiError {
        let cause =
            if let ReplyError::Refused(status, _) = error { Cause::EngineRefused(status) } else { Cause::WorkerFailed };
        self.lease.fail(cause.because(error.to_string()))
    }
}

fn judge<T>(
    lease: &mut Lease,
    result: Result<Result<T, impl std::fmt::Display>, Elapsed>,
    failed: &str,
) -> Result<T, ApiError> {
    let error = match result {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(error)) => Cause::WorkerFailed.because(format!("the engine {failed} ({error})")),
        Err(_) => Cause::WorkerStalled.because("the engine said nothing for the endpoint's stall_timeout"),
    };
    lease.relay.probe_now.notify_one();
    Err(lease.fail(error))
}

/// A response body that cannot be mistaken for a whole one if it fails.
///
/// SDKs raise on an error event, and simpler clients notice only a broken body, so an event stream gets both.
pub fn honest_body(chunks: impl Stream<Item = Result<Bytes, ApiError>> + Send + 'static, is_sse: bool) -> Body {
    Body::from_stream(chunks.flat_map(move |chunk| {
        let (bytes, failure) = match chunk {
            Ok(bytes) => (Some(bytes), None),
            // The blank line ends an event that was cut in the middle.
            Err(error) => (is_sse.then(|| [&b"\n\n"[..], &sse_event(&error.body())].concat().into()), Some(error)),
        };
        stream::iter(bytes.map(Ok)).chain(stream::iter(failure).then(|error| async {
            // hyper drops what it has not flushed when a body fails, and flushes when one is not ready.
            tokio::task::yield_now().await;
            Err::<Bytes, _>(error)
        }))
    }))
}

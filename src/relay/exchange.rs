//! One request at the engine: its reply as it arrives, and the meter that reads along.
//!
//! Nothing is read until the client wants more, which is the back-pressure. Dropping the exchange closes the
//! connection, which is how engines are told to stop.

use axum::body::Body;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};

use super::{Identity, call::Call, lease::Lease};
use crate::{
    dialect::{Frame, Reader, Reading, ReplyError, Tokens, sse_event},
    net::upstream::Upstream,
    wire::{
        control::Terms,
        error::{ApiError, Cause},
    },
};

/// APIs open a stream with a few frames that hold no output. Any more must hold a kind that usher cannot read.
const OPENING_FRAMES: u32 = 8;
/// The blank line ends an event that was cut in the middle. Anthropic's SDKs go by the event's name.
const ERROR_EVENT: &[u8] = b"\n\nevent: error\n";

pub struct Exchange {
    pub upstream: Upstream,
    pub lease: Lease,
    pub reader: Reader,
    pub terms: Terms,
    prompt_estimate: u32,
    idle_frames: u32,
}

impl Exchange {
    pub async fn open(mut lease: Lease, identity: &Identity, call: &Call) -> Result<Self, ApiError> {
        let (relay, headers) = (lease.relay.clone(), lease.caller.headers());
        let (engine, terms) = (&relay.engine, relay.terms());
        let sent = engine.send(identity, call.dialect, &call.path, call.body.clone(), call.stream, headers);
        let sent = lease.wait_for(sent).await?;
        let (text, limit) =
            (engine.stream_text(), if call.stream { terms.max_event } else { terms.max_event.max(terms.max_body) });
        let upstream = judge(&mut lease, sent, "did not answer")?;
        let reading = Reading { stream: call.stream, prompt_bytes: call.prompt_bytes, text, limit };
        let reader = Reader::new(call.dialect, reading, &upstream.headers);
        if upstream.status.is_success() {
            // In case the reply is left early, or cannot be read.
            lease.note_counts(reader.prompt_tokens(call.prompt_estimate), None, reader.output_tokens());
        }
        Ok(Self { upstream, lease, reader, terms, prompt_estimate: call.prompt_estimate, idle_frames: 0 })
    }

    /// The next bytes of the reply, or `None` at its end.
    pub async fn read(&mut self) -> Result<Option<Bytes>, ApiError> {
        let read = self.lease.wait_for(self.upstream.read(self.reader.has_ended())).await?;
        judge(&mut self.lease, read, "broke off its reply")
    }

    /// The next frame of what the reader has been fed, metered.
    pub fn next_frame(&mut self) -> Result<Option<Frame>, ReplyError> {
        let Some(frame) = self.reader.next_frame()? else { return Ok(None) };
        let (prompt, output) = self.tokens();
        self.lease.note_counts(prompt, self.reader.cached_tokens(), output);
        self.idle_frames = self.idle_frames.saturating_add((!frame.has_output()).into());
        if frame.has_output() || self.idle_frames > OPENING_FRAMES {
            self.lease.note_output(output.count);
        }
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

fn judge<T>(lease: &mut Lease, result: Result<T, impl std::fmt::Display>, failed: &str) -> Result<T, ApiError> {
    result.map_err(|error| {
        lease.relay.probe_now.notify_one();
        lease.fail(Cause::WorkerFailed.because(format!("the engine {failed} ({error})")))
    })
}

/// A response body that cannot be mistaken for a whole one if it fails.
///
/// SDKs raise on an error event, and simpler clients notice only a broken body, so an event stream gets both.
pub fn honest_body(chunks: impl Stream<Item = Result<Bytes, ApiError>> + Send + 'static, is_sse: bool) -> Body {
    let mut has_told = !is_sse;
    Body::from_stream(chunks.flat_map(move |chunk| {
        // A sidecar's own error event needs no second one from the gateway.
        has_told |= chunk.as_ref().is_ok_and(|bytes| bytes.starts_with(ERROR_EVENT));
        let (bytes, failure) = match chunk {
            Ok(bytes) => (Some(bytes), None),
            Err(error) => ((!has_told).then(|| [ERROR_EVENT, &sse_event(&error.body())].concat().into()), Some(error)),
        };
        stream::iter(bytes.map(Ok)).chain(stream::iter(failure).then(|error| async {
            // hyper drops what it has not flushed when a body fails, and flushes when one is not ready.
            tokio::task::yield_now().await;
            Err::<Bytes, _>(error)
        }))
    }))
}

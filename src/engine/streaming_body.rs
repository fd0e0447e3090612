//! A streamed response body whose failure no client can mistake for a clean end.
//!
//! The status has been sent by the time a stream fails. SDKs raise an exception on an error event,
//! and simpler clients notice only a broken HTTP body, so a stream of server-sent events gets both.

use std::{
    sync::LazyLock,
    task::{Context, Poll, ready},
};

use axum::body::Body;
use bytes::{Bytes, BytesMut};
use futures_util::{Stream, StreamExt, stream};
use http::{HeaderMap, header::CONTENT_TYPE};
use memchr::memmem::Finder;

use crate::{dialect::sse_event, protocol::error::ApiError};

/// The start of an error event. The blank line ends any event that was open, and the name is there
/// because Anthropic's SDKs recognize an error by it.
const ERROR_EVENT_START: &[u8] = b"\n\nevent: error\n";
static ERROR_EVENT_FINDER: LazyLock<Finder> = LazyLock::new(|| Finder::new(ERROR_EVENT_START));
/// The most bytes of an unfinished line that are held back. A longer line is passed on in pieces.
const MAX_HELD_LINE: usize = 64 << 10;

/// What a response body consists of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BodyFormat {
    /// Server-sent events, to which an error event can be added.
    EventStream,
    Other,
}

impl BodyFormat {
    /// Reads the format from a reply's content type.
    pub fn of(headers: &HeaderMap) -> Self {
        match headers.get(CONTENT_TYPE) {
            Some(value) if value.as_bytes().starts_with(b"text/event-stream") => Self::EventStream,
            _ => Self::Other,
        }
    }
}

/// Makes a response body of `chunks`. If they fail, an event stream gets an error event, and then
/// the body is broken off.
pub fn streaming_body(
    chunks: impl Stream<Item = Result<Bytes, ApiError>> + Send + Unpin + 'static,
    format: BodyFormat,
) -> Body {
    let mut body = StreamingBody {
        chunks: Some(chunks),
        events: (format == BodyFormat::EventStream).then(EventBuffer::default),
        failure: None,
        has_flushed: false,
    };
    Body::from_stream(stream::poll_fn(move |context| body.poll_next(context)))
}

struct StreamingBody<S> {
    /// The source of the bytes. It is dropped as soon as it ends or fails, which frees its slot.
    chunks: Option<S>,
    /// Set if the body is server-sent events.
    events: Option<EventBuffer>,
    /// The error with which the source failed, until it is returned.
    failure: Option<ApiError>,
    /// Whether hyper has had its turn to flush, after the failure.
    has_flushed: bool,
}

impl<S: Stream<Item = Result<Bytes, ApiError>> + Unpin> StreamingBody<S> {
    fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Bytes, ApiError>>> {
        while let Some(chunks) = &mut self.chunks {
            let chunk = ready!(chunks.poll_next_unpin(context)).transpose();
            if !matches!(chunk, Ok(Some(_))) {
                self.chunks = None;
                self.failure = chunk.as_ref().err().cloned();
            }
            let bytes = match &mut self.events {
                Some(events) => events.push(chunk),
                None => chunk.ok().flatten().unwrap_or_default(),
            };
            if !bytes.is_empty() {
                return Poll::Ready(Some(Ok(bytes)));
            }
        }
        // When a body fails, hyper drops the bytes that it has not flushed. It flushes when a body
        // is pending, so this one is pending once before it fails.
        if self.failure.is_some() && !self.has_flushed {
            self.has_flushed = true;
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(self.failure.take().map(Err))
    }
}

/// Passes server-sent events on in whole lines, so that an error event can follow at any time.
#[derive(Default)]
struct EventBuffer {
    /// The start of a line whose end has not come. No client can use half a line, and an SDK would
    /// raise a parse error on it in place of the real error.
    partial_line: BytesMut,
    /// Whether a sidecar's error event has been seen, so that a gateway adds no second one. Only a
    /// chunk of whole lines is searched for it.
    has_sent_error: bool,
}

impl EventBuffer {
    /// Takes the source's next bytes, its end (`None`) or its error, and returns the bytes to send.
    fn push(&mut self, chunk: Result<Option<Bytes>, ApiError>) -> Bytes {
        match chunk {
            Ok(Some(bytes)) if self.partial_line.is_empty() && bytes.ends_with(b"\n") => {
                self.has_sent_error |= ERROR_EVENT_FINDER.find(&bytes).is_some();
                bytes
            }
            Ok(Some(bytes)) => self.take_whole_lines(&bytes),
            Ok(None) => self.partial_line.split().freeze(),
            Err(_) if self.has_sent_error => Bytes::new(),
            Err(error) => [ERROR_EVENT_START, &sse_event(&error.body())]
                .concat()
                .into(),
        }
    }

    /// Appends `bytes` to the partial line, and returns all up to the last line end.
    fn take_whole_lines(&mut self, bytes: &[u8]) -> Bytes {
        let whole_lines_end = match memchr::memrchr2(b'\n', b'\r', bytes) {
            Some(offset) => self.partial_line.len() + offset + 1,
            None => 0,
        };
        self.partial_line.extend_from_slice(bytes);
        let buffered = self.partial_line.len();
        let is_too_long_to_hold = buffered - whole_lines_end > MAX_HELD_LINE;
        let end = if is_too_long_to_hold {
            buffered
        } else {
            whole_lines_end
        };
        self.partial_line.split_to(end).freeze()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::error::Cause;

    /// Returns what a client gets from a source that stops in the middle of a line, with `end`.
    fn received(end: Result<Option<Bytes>, ApiError>) -> String {
        let mut events = EventBuffer::default();
        let mut received = Vec::new();
        for text in ["data: 1\n\nda", "ta: 2", "\n\ndata: {"] {
            received.extend(events.push(Ok(Some(text.into()))));
        }
        received.extend(events.push(end));
        String::from_utf8(received).unwrap()
    }

    #[test]
    fn half_a_line_is_dropped_on_a_failure_and_kept_at_a_clean_end() {
        assert_eq!(received(Ok(None)), "data: 1\n\ndata: 2\n\ndata: {");
        let failed = received(Err(Cause::WorkerFailed.because("")));
        assert!(failed.starts_with("data: 1\n\ndata: 2\n\n\n\nevent: error\ndata: {"));
    }
}

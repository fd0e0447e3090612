//! A streamed response body whose failure no client can mistake for a clean end, and whose silence
//! no load balancer can mistake for a dead connection.
//!
//! The status has been sent by the time a stream fails. SDKs raise an exception on an error event,
//! and simpler clients notice only a broken HTTP body, so a stream gets both.

use std::{
    pin::Pin,
    sync::LazyLock,
    task::{Context, Poll},
    time::Duration,
};

use axum::body::Body;
use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, stream};
use http::{HeaderMap, header::CONTENT_TYPE};
use memchr::memmem::{self, Finder};
use tokio::time::{Instant, Sleep, sleep};

use super::reply::Chunks;
use crate::{
    dialect::{ClientApi, ResponseSoFar},
    json::to_json,
    protocol::error::ApiError,
};

/// A comment between two server-sent events. Clients skip it.
pub const KEEP_ALIVE_COMMENT: &str = ": keep-alive\n\n";
/// The same comment between two lines of one event, where a blank line would end that event.
const KEEP_ALIVE_LINE: &str = ": keep-alive\n";
/// The first line of usher's error event.
const ERROR_EVENT_NAME: &[u8] = b"event: error\n";
/// The start of usher's error event. Its blank line ends any event that was open.
static ERROR_EVENT_FINDER: LazyLock<Finder> = LazyLock::new(|| Finder::new(b"\n\nevent: error\n"));
/// The start of an error in a stream of JSON lines.
const ERROR_LINE_START: &[u8] = br#"{"error":"#;
/// The most bytes of an unfinished line that are held back. A longer line is passed on in pieces.
const MAX_HELD_LINE: usize = 64 << 10;

/// What a response body consists of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BodyFormat {
    /// Server-sent events, to which comments and an error event can be added.
    EventStream,
    /// One JSON object on each line, as Ollama streams. An error can be added, but no comment.
    JsonLines,
    Other,
}

impl BodyFormat {
    /// Reads the format from a reply's content type.
    pub fn of(headers: &HeaderMap) -> Self {
        match headers.get(CONTENT_TYPE).map(|value| value.as_bytes()) {
            Some(name) if name.starts_with(b"text/event-stream") => Self::EventStream,
            Some(name) if name.starts_with(b"application/x-ndjson") => Self::JsonLines,
            _ => Self::Other,
        }
    }
}

/// Makes a response body of `chunks`. If they fail, the client gets an error in the shape of its
/// `api` where the format allows that, and then the body is broken off. Server-sent events get a
/// comment after each silence of `keep_alive`.
pub fn streaming_body(
    chunks: Chunks,
    format: BodyFormat,
    api: ClientApi,
    keep_alive: Option<Duration>,
) -> Body {
    let keep_alive = keep_alive.filter(|_| format == BodyFormat::EventStream);
    let mut body = StreamingBody {
        chunks: Some(chunks),
        lines: (format != BodyFormat::Other).then(|| LineBuffer::new(format, api)),
        silence: keep_alive.map(SilenceTimer::new),
        failure: None,
        has_flushed: false,
    };
    Body::from_stream(stream::poll_fn(move |context| body.poll_next(context)))
}

struct StreamingBody {
    /// The source of the bytes. It is dropped as soon as it ends or fails, which frees its slot.
    chunks: Option<Chunks>,
    /// Set if the body is made of lines.
    lines: Option<LineBuffer>,
    /// Set if the body gets keep-alive comments.
    silence: Option<SilenceTimer>,
    /// The error with which the source failed, until it is returned.
    failure: Option<ApiError>,
    /// Whether hyper has had its turn to flush, after the failure.
    has_flushed: bool,
}

impl StreamingBody {
    fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Bytes, ApiError>>> {
        while let Some(chunks) = &mut self.chunks {
            let Poll::Ready(chunk) = chunks.poll_next_unpin(context) else {
                return self
                    .poll_keep_alive(context)
                    .map(|comment| Some(Ok(comment)));
            };
            let chunk = chunk.transpose();
            if !matches!(chunk, Ok(Some(_))) {
                self.chunks = None;
                self.failure = chunk.as_ref().err().cloned();
            }
            let bytes = match &mut self.lines {
                Some(lines) => lines.push(chunk),
                None => chunk.ok().flatten().unwrap_or_default(),
            };
            if !bytes.is_empty() {
                if let Some(silence) = &mut self.silence {
                    silence.began = Instant::now();
                }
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

    fn poll_keep_alive(&mut self, context: &mut Context<'_>) -> Poll<Bytes> {
        let (Some(silence), Some(lines)) = (&mut self.silence, &self.lines) else {
            return Poll::Pending;
        };
        while silence.poll_elapsed(context).is_ready() {
            match lines.position {
                Position::BetweenEvents => return Poll::Ready(KEEP_ALIVE_COMMENT.into()),
                Position::BetweenLines => return Poll::Ready(KEEP_ALIVE_LINE.into()),
                Position::InsideLine => {}
            }
        }
        Poll::Pending
    }
}

/// Measures a stream's silence. A token only moves `began`, because setting a timer for each would
/// cost more.
struct SilenceTimer {
    limit: Duration,
    began: Instant,
    timer: Pin<Box<Sleep>>,
}

impl SilenceTimer {
    fn new(limit: Duration) -> Self {
        Self {
            limit,
            began: Instant::now(),
            timer: Box::pin(sleep(limit)),
        }
    }

    /// Is ready when the silence has reached its limit, and then starts a new one.
    fn poll_elapsed(&mut self, context: &mut Context<'_>) -> Poll<()> {
        while self.timer.as_mut().poll(context).is_ready() {
            let has_elapsed = self.began.elapsed() >= self.limit;
            if has_elapsed {
                self.began = Instant::now();
            }
            self.timer.as_mut().reset(self.began + self.limit);
            if has_elapsed {
                return Poll::Ready(());
            }
        }
        Poll::Pending
    }
}

/// Where the bytes that a client has been sent so far end.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Position {
    BetweenEvents,
    BetweenLines,
    InsideLine,
}

/// Passes a stream on in whole lines, so that an error can follow at any time.
struct LineBuffer {
    format: BodyFormat,
    api: ClientApi,
    /// The start of a line whose end has not come. No client can use half a line, and an SDK would
    /// raise a parse error on it in place of the real error.
    partial_line: BytesMut,
    position: Position,
    /// Whether a sidecar's error has been passed on, so that a gateway adds no second one.
    has_sent_error: bool,
    /// It is kept up to date only for the Responses API.
    response: ResponseSoFar,
}

impl LineBuffer {
    fn new(format: BodyFormat, api: ClientApi) -> Self {
        Self {
            format,
            api,
            partial_line: BytesMut::new(),
            position: Position::BetweenEvents,
            has_sent_error: false,
            response: ResponseSoFar::default(),
        }
    }

    /// Takes the source's next bytes, its end (`None`) or its error, and returns the bytes to send.
    fn push(&mut self, chunk: Result<Option<Bytes>, ApiError>) -> Bytes {
        let bytes = match chunk {
            Ok(Some(bytes)) if self.partial_line.is_empty() && bytes.ends_with(b"\n") => bytes,
            Ok(Some(bytes)) => self.take_whole_lines(&bytes),
            Ok(None) => return self.partial_line.split().freeze(),
            Err(_) if self.has_sent_error => return Bytes::new(),
            Err(error) => return self.write_error(&error),
        };
        self.record_sent(&bytes);
        bytes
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

    fn record_sent(&mut self, bytes: &[u8]) {
        self.position = match bytes {
            [] => self.position,
            [.., b'\n', b'\n'] | [.., b'\n', b'\r', b'\n'] => Position::BetweenEvents,
            [.., b'\n'] => Position::BetweenLines,
            _ => Position::InsideLine,
        };
        self.has_sent_error |= match self.format {
            BodyFormat::JsonLines => memmem::find_iter(bytes, ERROR_LINE_START)
                .any(|offset| offset == 0 || bytes[offset - 1] == b'\n'),
            BodyFormat::EventStream | BodyFormat::Other => {
                bytes.starts_with(ERROR_EVENT_NAME) || ERROR_EVENT_FINDER.find(bytes).is_some()
            }
        };
        if self.api == ClientApi::Responses {
            self.response.observe(bytes);
        }
    }

    fn write_error(&self, error: &ApiError) -> Bytes {
        if self.format == BodyFormat::EventStream {
            let events = self.api.error_events(error, &self.response);
            return [b"\n\n", &events[..]].concat().into();
        }
        // A client would fail to parse a blank line.
        let line_end: &[u8] = match self.position {
            Position::InsideLine => b"\n",
            Position::BetweenEvents | Position::BetweenLines => b"",
        };
        let line = to_json(&self.api.error_body(error));
        [line_end, &line, b"\n"].concat().into()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::protocol::error::Cause;

    /// Returns what a client gets from a source that sends `pieces`, and then ends or fails.
    fn received(format: BodyFormat, route: &str, pieces: &[&str], fails: bool) -> String {
        let mut lines = LineBuffer::new(format, ClientApi::of(route));
        let mut received = Vec::new();
        for piece in pieces {
            received.extend(lines.push(Ok(Some(piece.to_string().into()))));
        }
        let failure = Cause::WorkerFailed.because("gone");
        received.extend(lines.push(if fails { Err(failure) } else { Ok(None) }));
        String::from_utf8(received).unwrap()
    }

    #[test]
    fn half_a_line_is_dropped_on_a_failure_and_kept_at_a_clean_end() {
        let pieces = ["data: 1\n\nda", "ta: 2", "\n\ndata: {"];
        let receive = |fails| received(BodyFormat::EventStream, "/v1/completions", &pieces, fails);
        assert_eq!(receive(false), "data: 1\n\ndata: 2\n\ndata: {");
        assert!(receive(true).starts_with("data: 1\n\ndata: 2\n\n\n\nevent: error\ndata: {"));
    }

    #[test]
    fn ollamas_clients_get_one_line_with_a_text_even_through_a_sidecar() {
        let by_sidecar = received(BodyFormat::JsonLines, "/api/chat", &["{}\n{"], true);
        assert_eq!(
            by_sidecar,
            "{}\n{\"error\":\"gone\",\"code\":\"worker_failed\"}\n"
        );
        let by_gateway = received(BodyFormat::JsonLines, "/api/chat", &[&by_sidecar], true);
        assert_eq!(by_gateway, by_sidecar);
    }

    #[test]
    fn a_response_fails_under_its_own_id_and_the_next_numbers() {
        let created = "event: response.created\ndata: {\"response\":{\"id\":\"resp_7\"}}\n\n";
        let text = received(BodyFormat::EventStream, "/v1/responses", &[created], true);
        let data = text.lines().filter_map(|line| line.strip_prefix("data: "));
        let events: Vec<Value> = data.map(|json| json.parse().unwrap()).collect();
        let [_, error, failed] = &events[..] else {
            panic!("{text}");
        };
        assert_eq!(error["type"], "error");
        assert_eq!(error["error"]["code"], "worker_failed");
        assert_eq!(failed["type"], "response.failed");
        assert_eq!(failed["sequence_number"], 2);
        assert_eq!(failed["response"]["id"], "resp_7");
        assert_eq!(failed["response"]["error"]["code"], "server_error");
    }
}

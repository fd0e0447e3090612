//! Hands a reply on unchanged: status, headers and bytes, each as soon as it comes.

use axum::response::{IntoResponse, Response};
use bytes::{Bytes, BytesMut};
use futures_util::stream::{self, StreamExt, try_unfold};
use http::{HeaderMap, StatusCode, header::CONTENT_TYPE};

use super::{body::honest_body, exchange::Exchange};
use crate::{
    dialect::ReplyError,
    net::{TRY_ELSEWHERE, upstream::Upstream},
    wire::{
        control::Outcome,
        error::{ApiError, Cause},
    },
};

/// Headers that describe one connection or one server, not the reply.
const NOT_PASSED: [&str; 8] =
    ["connection", "keep-alive", "transfer-encoding", "content-length", "upgrade", "trailer", "server", "date"];

const MAX_HELD: usize = 64 << 10;

/// With `hold`, nothing leaves before the first output, so until then a failure is still an error that can be retried.
pub async fn respond(mut exchange: Exchange, hold: bool) -> Result<Response, ApiError> {
    let (status, headers) = head_of(&exchange.upstream);
    if !status.is_success() {
        exchange.lease.fail(Cause::EngineRefused(status).because(format!("the engine answered {status}")));
    }
    let mut passage = Passage { exchange, metering: status.is_success(), has_failed: false };
    let (mut held, mut is_over) = (BytesMut::new(), false);
    while hold && !is_over && passage.is_opening() && held.len() < MAX_HELD {
        let chunk = passage.next().await?;
        is_over = chunk.is_none();
        held.extend(chunk);
    }
    let retry = (passage.has_failed && !passage.exchange.lease.has_output()).then_some([TRY_ELSEWHERE]);
    let rest = try_unfold(passage, move |mut passage| async move {
        let chunk = if is_over { None } else { passage.next().await? };
        Ok(chunk.map(|chunk| (chunk, passage)))
    });
    let chunks = stream::iter((!held.is_empty()).then(|| Ok(held.freeze()))).chain(rest);
    let body = honest_body(chunks, is_event_stream(&headers));
    Ok((status, headers, retry, body).into_response())
}

/// Hands on a sidecar's reply, which that sidecar has metered already. `give_up` times each wait for it.
pub fn pass_unread<F>(upstream: Upstream, give_up: impl Fn() -> F + Send + 'static) -> Response
where
    F: Future<Output = ApiError> + Send + 'static,
{
    let (status, headers) = head_of(&upstream);
    let is_sse = is_event_stream(&headers);
    let chunks = try_unfold(upstream, move |mut upstream| {
        let give_up = give_up();
        async move {
            let chunk = tokio::select! {
                biased;
                chunk = upstream.read(false) => chunk,
                error = give_up => return Err(error),
            };
            let broke_off = |error| Cause::WorkerFailed.because(format!("the worker broke off ({error})"));
            Ok(chunk.map_err(broke_off)?.map(|chunk| (chunk, upstream)))
        }
    });
    (status, headers, honest_body(chunks, is_sse)).into_response()
}

struct Passage {
    exchange: Exchange,
    /// Off once the meter has met something that it cannot read. The bytes still pass.
    metering: bool,
    /// The engine has sent an error event for a fault of its own.
    has_failed: bool,
}

impl Passage {
    fn is_opening(&self) -> bool {
        self.metering && !self.exchange.lease.has_output() && !self.exchange.reader.has_ended()
    }

    async fn next(&mut self) -> Result<Option<Bytes>, ApiError> {
        let chunk = self.exchange.read().await?;
        if self.metering {
            match self.meter(chunk.as_deref()) {
                Ok(()) => {}
                Err(error @ ReplyError::Unfinished) => return Err(self.exchange.fail(error)),
                Err(ReplyError::Malformed(_) | ReplyError::TooLarge(_)) => self.metering = false,
                // The engine's own error event goes to the client as it is.
                Err(error) => {
                    (self.metering, self.has_failed) =
                        (false, !matches!(error, ReplyError::Refused(StatusCode::UNPROCESSABLE_ENTITY, _)));
                    self.exchange.fail(error);
                }
            }
        } else {
            self.exchange.lease.note_output(0);
        }
        // Settled before the last bytes leave, so a client that hangs up on the end marker has not cancelled anything.
        if chunk.is_none() || self.exchange.reader.has_ended() {
            self.exchange.lease.settle(Outcome::Completed);
        }
        Ok(chunk)
    }

    fn meter(&mut self, chunk: Option<&[u8]>) -> Result<(), ReplyError> {
        self.exchange.reader.feed(chunk);
        while self.exchange.next_frame()?.is_some() {}
        if chunk.is_none() { self.exchange.reader.verdict() } else { Ok(()) }
    }
}

fn head_of(upstream: &Upstream) -> (StatusCode, HeaderMap) {
    let passed = upstream.headers.iter().filter(|(name, _)| {
        // Which pages may read the reply is for usher's own settings to say.
        !NOT_PASSED.contains(&name.as_str()) && !name.as_str().starts_with("access-control-")
    });
    (upstream.status, passed.map(|(name, value)| (name.clone(), value.clone())).collect())
}

fn is_event_stream(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"))
}

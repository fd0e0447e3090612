//! Hands a reply on unchanged: status, headers and bytes, each as soon as it comes.

use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::stream::try_unfold;
use http::{HeaderMap, StatusCode, header::CONTENT_TYPE};

use super::{
    exchange::{Exchange, honest_body},
    outcome_of,
};
use crate::{
    dialect::ReplyError,
    net::upstream::Upstream,
    wire::{
        control::Outcome,
        error::{ApiError, Cause},
    },
};

/// Headers that describe one connection or one server, not the reply.
const NOT_PASSED: [&str; 8] =
    ["connection", "keep-alive", "transfer-encoding", "content-length", "upgrade", "trailer", "server", "date"];

pub fn respond(mut exchange: Exchange) -> Response {
    let (status, headers) = head_of(&exchange.upstream);
    if !status.is_success() {
        exchange.lease.settle(outcome_of(&Cause::EngineRefused(status).because("")));
    }
    let is_sse = is_event_stream(&headers);
    let chunks = try_unfold(Passage { exchange, metering: status.is_success() }, Passage::next);
    (status, headers, honest_body(chunks, is_sse)).into_response()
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
}

impl Passage {
    async fn next(mut self) -> Result<Option<(Bytes, Self)>, ApiError> {
        let chunk = self.exchange.read().await?;
        if self.metering {
            match self.meter(chunk.as_deref()) {
                Ok(()) => {}
                Err(error @ ReplyError::Unfinished) => return Err(self.exchange.fail(error)),
                Err(ReplyError::Malformed(_) | ReplyError::TooLarge(_)) => self.metering = false,
                // The engine's own error event goes to the client as it is.
                Err(error) => {
                    self.metering = false;
                    self.exchange.fail(error);
                }
            }
        }
        // Settled before the last bytes leave, so a client that hangs up on the end marker has not cancelled anything.
        if chunk.is_none() || self.exchange.reader.has_ended() {
            self.exchange.lease.settle(Outcome::Completed);
        }
        Ok(chunk.map(|chunk| (chunk, self)))
    }

    fn meter(&mut self, chunk: Option<&[u8]>) -> Result<(), ReplyError> {
        self.exchange.reader.feed(chunk);
        while self.exchange.next_frame()?.is_some() {}
        if chunk.is_none() { self.exchange.reader.verdict() } else { Ok(()) }
    }
}

fn head_of(upstream: &Upstream) -> (StatusCode, HeaderMap) {
    let passed = upstream.headers.iter().filter(|(name, _)| !NOT_PASSED.contains(&name.as_str()));
    (upstream.status, passed.map(|(name, value)| (name.clone(), value.clone())).collect())
}

fn is_event_stream(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"))
}

//! Hands a reply on unchanged: status, headers and bytes, each as soon as it comes.

use std::{
    future::poll_fn,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::stream::{self, StreamExt};
use http::{HeaderMap, StatusCode, header::CONTENT_TYPE};

use super::{body::honest_body, exchange::Exchange};
use crate::{
    dialect::ReplyError,
    http::TRY_ELSEWHERE,
    protocol::{
        control::Outcome,
        error::{ApiError, Cause},
    },
    transport::Upstream,
};

const MAX_HELD: usize = 64 << 10;
/// A sidecar that has sent bytes this lately is not given up on, whatever else is known of it.
const STILL_WRITING: Duration = Duration::from_secs(2);

/// With `hold`, nothing leaves before the first output, so until then a failure is still an error that can be retried.
pub async fn respond(mut exchange: Exchange, hold: bool) -> Result<Response, ApiError> {
    let (status, headers) = take_head(&mut exchange.upstream);
    if !status.is_success() {
        exchange
            .lease
            .fail(Cause::EngineRefused(status).because(format!("the engine answered {status}")));
    }
    let mut passage = MeteredBody {
        exchange,
        metering: status.is_success(),
        has_failed: false,
    };
    let (mut held, mut is_over) = (Vec::new(), false);
    // What has come whole is answered whole, with its length.
    while !is_over
        && (passage.exchange.upstream.is_over()
            || hold && passage.is_opening() && held.len() < MAX_HELD)
    {
        match poll_fn(|context| passage.poll_next(context)).await? {
            Some(chunk) if held.is_empty() => held = chunk.into(),
            Some(chunk) => held.extend_from_slice(&chunk),
            None => is_over = true,
        }
    }
    let retry =
        (passage.has_failed && !passage.exchange.lease.has_output()).then_some([TRY_ELSEWHERE]);
    let body = if is_over {
        Body::from(held)
    } else {
        let rest =
            stream::poll_fn(move |context| passage.poll_next(context).map(Result::transpose));
        honest_body(
            stream::iter([Ok(held.into())]).chain(rest),
            is_event_stream(&headers),
        )
    };
    Ok((status, retry, with_headers(body, headers)).into_response())
}

/// Hands on a sidecar's reply, which that sidecar has metered already. `give_up` ends when it seems to be gone.
pub fn pass_unread<F>(mut upstream: Upstream, give_up: impl Fn() -> F + Send + 'static) -> Response
where
    F: Future<Output = ApiError> + Send + 'static,
{
    let (status, headers) = take_head(&mut upstream);
    let (mut giving_up, mut last_read) = (None, Instant::now());
    let chunks = stream::poll_fn(move |context| {
        if let Poll::Ready(chunk) = upstream.poll_read(context, false) {
            last_read = Instant::now();
            let broke_off =
                |error| Cause::WorkerFailed.because(format!("the worker broke off ({error})"));
            return Poll::Ready(chunk.map_err(broke_off).transpose());
        }
        loop {
            let error = ready!(
                giving_up
                    .get_or_insert_with(|| Box::pin(give_up()))
                    .as_mut()
                    .poll(context)
            );
            giving_up = None;
            if last_read.elapsed() >= STILL_WRITING {
                return Poll::Ready(Some(Err(error)));
            }
        }
    });
    (
        status,
        with_headers(honest_body(chunks, is_event_stream(&headers)), headers),
    )
        .into_response()
}

struct MeteredBody {
    exchange: Exchange,
    /// Off once the meter has met something that it cannot read. The bytes still pass.
    metering: bool,
    /// The engine has sent an error event for a fault of its own.
    has_failed: bool,
}

impl MeteredBody {
    fn is_opening(&self) -> bool {
        self.metering && !self.exchange.lease.has_output() && !self.exchange.reader.has_ended()
    }

    fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Bytes>, ApiError>> {
        let chunk = ready!(self.exchange.poll_read(context))?;
        if self.metering {
            match self.meter(chunk.as_deref()) {
                Ok(()) => {}
                Err(ReplyError::Malformed(_)) => self.metering = false,
                // A plain reply has no limit: a batch of embeddings is far larger than its request.
                Err(ReplyError::TooLarge(_)) if !self.exchange.reader.is_streamed() => {
                    self.metering = false
                }
                Err(error @ (ReplyError::Unfinished | ReplyError::TooLarge(_))) => {
                    return Poll::Ready(Err(self.exchange.fail(error)));
                }
                // The engine's own error event goes to the client as it is.
                Err(error) => {
                    (self.metering, self.has_failed) = (
                        false,
                        !matches!(
                            error,
                            ReplyError::Refused(StatusCode::UNPROCESSABLE_ENTITY, _)
                        ),
                    );
                    self.exchange.fail(error);
                }
            }
        } else if chunk.is_some() {
            self.exchange.lease.note_output(0);
        }
        // Settled before the last bytes leave, so a client that hangs up on the end marker has not cancelled anything.
        if chunk.is_none() || self.exchange.reader.has_ended() {
            self.exchange.lease.settle(Outcome::Completed);
        }
        Poll::Ready(Ok(chunk))
    }

    fn meter(&mut self, chunk: Option<&[u8]>) -> Result<(), ReplyError> {
        self.exchange.reader.feed(chunk);
        while self.exchange.next_frame()?.is_some() {}
        if chunk.is_none() {
            self.exchange.reader.verdict()
        } else {
            Ok(())
        }
    }
}

fn take_head(upstream: &mut Upstream) -> (StatusCode, HeaderMap) {
    let mut headers = std::mem::take(&mut upstream.headers);
    // Which pages may read the reply is for usher's own settings to say.
    while let Some(name) = headers
        .keys()
        .find(|name| name.as_str().starts_with("access-control-"))
        .cloned()
    {
        headers.remove(name);
    }
    (upstream.status, headers)
}

fn with_headers(body: Body, headers: HeaderMap) -> Response {
    let mut response = Response::new(body);
    *response.headers_mut() = headers;
    response
}

fn is_event_stream(headers: &HeaderMap) -> bool {
    headers
        .get(CONTENT_TYPE)
        .is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"))
}

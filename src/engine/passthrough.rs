//! Passes a reply on to the client without translating it: its status, its body, and its headers
//! except those for CORS and those that the transport has dropped.
//!
//! An engine's reply is *metered* on the way: its frames (the events of a stream) are decoded, and
//! their tokens are counted for the journal, the worker's record of its requests.

use std::{
    future::poll_fn,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::stream::{self, StreamExt};
use http::HeaderMap;

use super::{
    exchange::EngineExchange,
    reply::{Reply, ReplyBody},
};
use crate::{
    dialect::ReplyError,
    http::TRY_ELSEWHERE,
    protocol::{
        control::Outcome,
        error::{ApiError, Cause},
    },
    request::Flow,
    transport::Upstream,
};

/// Once this many bytes are held back, a proxied reply starts without waiting for its first output.
const MAX_HELD_BYTES: usize = 64 << 10;
/// A sidecar that has sent bytes within this time is taken to be alive, whatever else is known of
/// it.
const RECENT_READ: Duration = Duration::from_secs(2);

/// Makes the client's reply from an engine's reply, which is metered as it passes.
///
/// For a proxied request, nothing is sent before the first output, unless an error, an unreadable
/// frame or [`MAX_HELD_BYTES`] comes first. Until then a failure is still an error, and the gateway
/// can retry it on another worker.
pub async fn respond(mut exchange: EngineExchange, flow: Flow) -> Result<Reply, ApiError> {
    let status = exchange.upstream.status;
    let (headers, has_try_elsewhere_header) = take_headers(&mut exchange.upstream);
    if !status.is_success() {
        // The request ends here as far as the journal goes, but the client gets the engine's own
        // body.
        let error = Cause::EngineRefused(status).because(format!("the engine answered {status}"));
        exchange.slot.fail(error);
    }
    let mut reply = MeteredBody {
        exchange,
        is_metering: status.is_success(),
        engine_has_failed: false,
    };

    let mut held = Vec::new();
    let mut is_complete = false;
    while !is_complete && reply.should_hold(flow, held.len()) {
        match poll_fn(|context| reply.poll_next(context)).await? {
            Some(chunk) if held.is_empty() => held = chunk.into(),
            Some(chunk) => held.extend_from_slice(&chunk),
            None => is_complete = true,
        }
    }

    let failed_before_output = reply.engine_has_failed && !reply.exchange.slot.has_output();
    let body = if is_complete {
        ReplyBody::Complete(held.into())
    } else {
        let rest = stream::poll_fn(move |context| reply.poll_next(context).map(Result::transpose));
        ReplyBody::Streamed(stream::iter([Ok(held.into())]).chain(rest).boxed())
    };
    Ok(Reply {
        status,
        headers,
        body,
        try_elsewhere: has_try_elsewhere_header || failed_before_output,
    })
}

/// Makes the client's reply from a sidecar's reply, which that sidecar has already metered.
///
/// `worker_lost` makes a future that resolves when the sidecar seems to be gone. Its error ends the
/// reply, unless bytes are still arriving, in which case a new future is made.
pub fn pass_unmetered<F>(
    mut upstream: Upstream,
    worker_lost: impl Fn() -> F + Send + 'static,
) -> Reply
where
    F: Future<Output = ApiError> + Send + 'static,
{
    let status = upstream.status;
    let (headers, try_elsewhere) = take_headers(&mut upstream);
    let mut loss_watch = None;
    let mut last_read_at = Instant::now();
    let chunks = stream::poll_fn(move |context| {
        // The reply is not decoded here, so its end marker is never seen.
        let past_end_marker = false;
        if let Poll::Ready(chunk) = upstream.poll_read(context, past_end_marker) {
            last_read_at = Instant::now();
            let broke_off =
                |error| Cause::WorkerFailed.because(format!("the worker broke off ({error})"));
            return Poll::Ready(chunk.map_err(broke_off).transpose());
        }
        loop {
            let watch = loss_watch.get_or_insert_with(|| Box::pin(worker_lost()));
            let error = ready!(watch.as_mut().poll(context));
            loss_watch = None;
            if last_read_at.elapsed() >= RECENT_READ {
                return Poll::Ready(Some(Err(error)));
            }
        }
    });
    Reply {
        status,
        headers,
        body: ReplyBody::Streamed(chunks.boxed()),
        try_elsewhere,
    }
}

/// The body of an engine's reply, whose frames are decoded and counted as its bytes pass.
struct MeteredBody {
    exchange: EngineExchange,
    /// Whether frames are still being decoded. That stops at an error or at anything unreadable,
    /// and the bytes still pass.
    is_metering: bool,
    /// Whether the engine has sent an error event for something other than an invalid request.
    engine_has_failed: bool,
}

impl MeteredBody {
    /// Tells whether to read more before the response starts.
    fn should_hold(&self, flow: Flow, held_bytes: usize) -> bool {
        let EngineExchange {
            upstream,
            slot,
            reader,
            ..
        } = &self.exchange;
        // A reply that has arrived in full is sent in one piece, with its length.
        if upstream.is_over() {
            return true;
        }
        let awaits_first_output = self.is_metering && !slot.has_output() && !reader.has_ended();
        flow == Flow::Proxy && awaits_first_output && held_bytes < MAX_HELD_BYTES
    }

    /// Polls for the next bytes to pass on, or `None` at the end.
    fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Bytes>, ApiError>> {
        let chunk = ready!(self.exchange.poll_read(context))?;
        if self.is_metering {
            if let Err(error) = self.meter(chunk.as_deref()) {
                self.handle_bad_reply(error)?;
            }
        } else if chunk.is_some() {
            // Bytes that cannot be decoded still show that the engine has not hung.
            self.exchange.slot.record_output(0);
        }
        // The slot is released before the last bytes leave, so that a client that hangs up on the
        // end marker does not count as having cancelled.
        if chunk.is_none() || self.exchange.reader.has_ended() {
            self.exchange.slot.release(Outcome::Completed);
        }
        Poll::Ready(Ok(chunk))
    }

    /// Decodes and counts the frames in a chunk. At the end of the body, checks that it was
    /// complete.
    fn meter(&mut self, chunk: Option<&[u8]>) -> Result<(), ReplyError> {
        self.exchange.reader.feed(chunk);
        while self.exchange.next_frame()?.is_some() {}
        if chunk.is_none() {
            self.exchange.reader.check_complete()?;
        }
        Ok(())
    }

    /// Stops metering if the reply can still be passed on, and fails if it has to be broken off.
    fn handle_bad_reply(&mut self, error: ReplyError) -> Result<(), ApiError> {
        match error {
            // The client may understand what usher does not.
            ReplyError::Malformed(_) => {}
            // A reply that is not streamed still passes, unmetered. Its limit is sized for
            // requests, and a batch of embeddings is far larger than its request.
            ReplyError::TooLarge(_) if !self.exchange.reader.is_streamed() => {}
            ReplyError::Unfinished | ReplyError::TooLarge(_) => {
                return Err(self.exchange.fail(error));
            }
            // The request has failed, and the client learns it from the engine's own error event.
            ReplyError::Engine(_) | ReplyError::Refused(..) => {
                self.engine_has_failed = !error.is_invalid_request();
                self.exchange.fail(error);
            }
        }
        self.is_metering = false;
        Ok(())
    }
}

/// Takes the headers out of a reply. Also removes [`TRY_ELSEWHERE`], the header by which a worker
/// says that another worker may succeed, and tells whether it was there.
///
/// CORS headers are dropped, because usher's own settings decide which web pages may read a reply.
fn take_headers(upstream: &mut Upstream) -> (HeaderMap, bool) {
    let mut headers = std::mem::take(&mut upstream.headers);
    while let Some(name) = headers
        .keys()
        .find(|name| name.as_str().starts_with("access-control-"))
        .cloned()
    {
        headers.remove(name);
    }
    let try_elsewhere = headers.remove(TRY_ELSEWHERE.0).is_some();
    (headers, try_elsewhere)
}

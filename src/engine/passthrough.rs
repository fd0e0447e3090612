//! Passes an engine's reply on to the client without translating it: its status, its body, and its
//! headers except those for CORS and those that the transport has dropped.
//!
//! An engine's reply is *metered* on the way: its frames (the events of a stream) are decoded, and
//! their tokens are counted for the journal, the worker's record of its requests.

use std::{
    future::poll_fn,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures_util::stream::{self, StreamExt};
use http::{HeaderMap, header::CONTENT_TYPE};

use super::{
    exchange::{BodyStart, EngineExchange, fail_connection},
    hidden_error::find_clients_mistake,
    reply::{Reply, ReplyBody},
    streaming_body::BodyFormat,
};
use crate::{
    dialect::{
        EngineError, EngineIdentity, ReplyError, plan::EngineRequest, responses::ResponseIdFinder,
        usage_event::UsageEventFilter,
    },
    protocol::{control::Outcome, error::ApiError, error_class::ErrorClass},
};

/// Once this many bytes are held back, a reply starts without waiting for its first output.
pub const MAX_HELD_BYTES: usize = 64 << 10;

/// Makes the client's reply from an engine's 2xx reply, which is metered as it passes.
///
/// The reply is returned only at its first output, unless an error, an unreadable frame or
/// [`MAX_HELD_BYTES`] comes first. Until then a failure is still an error, and the request can be
/// sent again.
pub async fn respond(
    mut exchange: EngineExchange,
    request: &EngineRequest,
) -> Result<Reply, ApiError> {
    exchange.defers_blame = request.may_hide_error;
    let hides_usage = request.hides_usage && exchange.reader.is_streamed();
    // Audio, an image or a bare transcript has no counts, and is passed on as it comes.
    let is_metering = request.units == 0 || may_have_counts(&exchange.upstream.headers);
    let mut body = MeteredBody {
        exchange,
        is_metering,
        usage_filter: hides_usage.then(UsageEventFilter::default),
        id_finder: request.may_be_stored.then(ResponseIdFinder::default),
        error_class: None,
    };
    let mut held = Vec::new();
    let mut is_whole_body = false;
    while !is_whole_body && body.should_hold(held.len()) {
        match poll_fn(|context| body.poll_next(context)).await {
            Ok(Some(chunk)) if held.is_empty() => held = chunk.into(),
            Ok(Some(chunk)) => held.extend_from_slice(&chunk),
            Ok(None) => is_whole_body = true,
            Err(error) if body.exchange.defers_blame && body.exchange.slot.is_open() => {
                let slot = &mut body.exchange.slot;
                // The future is boxed so that other requests' futures stay small.
                return Err(match Box::pin(find_clients_mistake(slot, request)).await {
                    Some(mistake) => slot.fail_by_engine(&mistake),
                    None => fail_connection(slot, error),
                });
            }
            Err(error) => return Err(error),
        }
    }
    body.exchange.defers_blame = false;
    Ok(body.into_reply(BodyStart {
        bytes: held.into(),
        is_whole_body,
    }))
}

/// Ends a request to which the engine has given an error status. The client gets the engine's own
/// body, unless that is about the worker's key or a missing route.
pub async fn respond_with_error(
    mut exchange: EngineExchange,
    identity: &EngineIdentity,
    request: &EngineRequest,
) -> Result<Reply, ApiError> {
    let mut start = exchange.read_start(MAX_HELD_BYTES).await?;
    let error = EngineError::from_reply(exchange.upstream.status, &start.bytes);
    let judged = exchange.slot.fail_by_engine(&error);
    if error.is_about_engine_key() {
        return Err(judged);
    }
    let driver = &exchange.slot.driver;
    if error.is_about_route() && driver.transport().probes_reach_routes() {
        return Err(driver.missing_route(identity, &request.path));
    }
    start.bytes = driver.client.mask_key_in_body(start.bytes);
    let class = judged.cause.class();
    exchange.upstream.status = error.status_for_client(class);
    Ok(pass_unread(exchange, start, Some(class)))
}

/// Makes a reply whose body is `start` and all that follows it, none of which is decoded.
pub fn pass_unread(
    exchange: EngineExchange,
    start: BodyStart,
    error_class: Option<ErrorClass>,
) -> Reply {
    let body = MeteredBody {
        exchange,
        is_metering: false,
        usage_filter: None,
        id_finder: None,
        error_class,
    };
    body.into_reply(start)
}

fn may_have_counts(headers: &HeaderMap) -> bool {
    let content_type = headers.get(CONTENT_TYPE);
    content_type.is_some_and(|name| name.as_bytes().starts_with(b"application/json"))
        || BodyFormat::of(headers) == BodyFormat::EventStream
}

/// The body of an engine's reply, whose frames are decoded and counted as its bytes pass.
struct MeteredBody {
    exchange: EngineExchange,
    /// Whether frames are still being decoded. That stops at an error or at anything unreadable,
    /// and the bytes still pass.
    is_metering: bool,
    /// Set if usher has asked for a usage event that the client must not get.
    usage_filter: Option<UsageEventFilter>,
    /// Set if the engine may store the response under the id in this body.
    id_finder: Option<ResponseIdFinder>,
    /// Whose fault it is, if the engine has reported an error.
    error_class: Option<ErrorClass>,
}

impl MeteredBody {
    /// Makes the reply whose body is `start`, and then all that has not been read yet.
    fn into_reply(mut self, start: BodyStart) -> Reply {
        let status = self.exchange.upstream.status;
        let mut headers = std::mem::take(&mut self.exchange.upstream.headers);
        drop_cors_headers(&mut headers);
        let error_class = self
            .error_class
            .filter(|_| !self.exchange.slot.has_output());
        let body = if start.is_whole_body {
            ReplyBody::Complete(start.bytes)
        } else {
            let rest =
                stream::poll_fn(move |context| self.poll_next(context).map(Result::transpose));
            ReplyBody::Streamed(stream::iter([Ok(start.bytes)]).chain(rest).boxed())
        };
        Reply {
            status,
            headers,
            body,
            error_class,
        }
    }

    /// Tells whether to read more before the response starts.
    fn should_hold(&self, held_bytes: usize) -> bool {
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
        awaits_first_output && held_bytes < MAX_HELD_BYTES
    }

    /// Polls for the next bytes to pass on, or `None` at the end.
    fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Bytes>, ApiError>> {
        let chunk = ready!(self.exchange.poll_read(context))?;
        if let (Some(finder), Some(chunk)) = (&mut self.id_finder, &chunk)
            && let Some(id) = finder.push(chunk)
        {
            self.exchange.slot.record_response_id(&id);
        }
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
        Poll::Ready(Ok(match (&mut self.usage_filter, chunk) {
            (Some(filter), Some(chunk)) => Some(filter.push(chunk)),
            (Some(filter), None) => Some(filter.finish()).filter(|rest| !rest.is_empty()),
            (None, chunk) => chunk,
        }))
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

    /// Tells whether an error event that reads as the engine's failure may be the client's mistake.
    /// The request then stays open, and [`respond`] asks the engine.
    fn may_be_hidden_mistake(&self, event: &EngineError) -> bool {
        let is_engine_idle = false;
        self.exchange.defers_blame
            && !self.exchange.slot.has_output()
            && event.class(is_engine_idle) == ErrorClass::Failure
    }

    /// Stops metering if the reply can still be passed on, and fails if it has to be broken off.
    fn handle_bad_reply(&mut self, error: ReplyError) -> Result<(), ApiError> {
        match error {
            // The client may understand what usher does not.
            ReplyError::Malformed(_) => {}
            // A reply that is not streamed still passes, unmetered. Its limit is sized for
            // requests, and a batch of embeddings is far larger than its request.
            ReplyError::TooLarge(_) if !self.exchange.reader.is_streamed() => {}
            ReplyError::Engine(ref event) | ReplyError::Aborted(ref event)
                if self.may_be_hidden_mistake(event) =>
            {
                let client = &self.exchange.slot.driver.client;
                return Err(client.error_for_client(event, ErrorClass::Failure));
            }
            // The present chunk is dropped, since it may hold the end marker.
            ReplyError::Unfinished | ReplyError::TooLarge(_) | ReplyError::Aborted(_) => {
                return Err(self.exchange.fail(error));
            }
            // The request has failed, and the client learns it from the engine's own error event.
            // Such an event blames the client, and may quote the worker's key.
            ReplyError::Engine(ref event) if event.is_about_engine_key() => {
                return Err(self.exchange.fail(error));
            }
            ReplyError::Engine(_) => {
                self.error_class = Some(self.exchange.fail(error).cause.class());
            }
        }
        self.is_metering = false;
        Ok(())
    }
}

/// Drops a reply's CORS headers, because usher's own settings decide which web pages may read it.
pub(super) fn drop_cors_headers(headers: &mut HeaderMap) {
    drop_headers(headers, "access-control-");
}

/// Drops the headers whose names start with `prefix`.
pub(super) fn drop_headers(headers: &mut HeaderMap, prefix: &str) {
    while let Some(name) = headers
        .keys()
        .find(|name| name.as_str().starts_with(prefix))
        .cloned()
    {
        headers.remove(name);
    }
}

//! Passes the reply of an HTTP service on to the client, with its own status and an unread body.

use http::StatusCode;

use super::{
    exchange::EngineExchange,
    passthrough::{MAX_HELD_BYTES, drop_headers, pass_unread},
    reply::Reply,
};
use crate::{
    dialect::EngineError,
    protocol::{control::Outcome, error::ApiError, error_class::ErrorClass},
};

/// Makes the client's reply. A 5xx or a 429 counts against the worker, as an engine's does. Any other
/// error is the service's answer to that request, such as a 404 for a file.
pub async fn respond(mut exchange: EngineExchange) -> Result<Reply, ApiError> {
    // No cookie ever comes back to the service, and one that it set would count for the whole
    // gateway. A gateway would believe usher's own headers.
    drop_headers(&mut exchange.upstream.headers, "set-cookie");
    drop_headers(&mut exchange.upstream.headers, "x-usher-");

    let status = exchange.upstream.status;
    let is_error = status.is_client_error() || status.is_server_error();
    // A stream's headers are passed on at once, since its first event may be far off.
    let start = exchange
        .read_start(if is_error { MAX_HELD_BYTES } else { 0 })
        .await?;
    if !is_error {
        return Ok(pass_unread(exchange, start, None));
    }
    let class = if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS {
        let error = EngineError::from_reply(status, &start.bytes);
        exchange.slot.fail_by_engine(&error).cause.class()
    } else {
        exchange.slot.release(Outcome::Invalid);
        ErrorClass::Client
    };
    Ok(pass_unread(exchange, start, Some(class)))
}

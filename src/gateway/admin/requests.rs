//! The routes that show how recent requests were routed, and what happened to them.

use std::{sync::Arc, time::Instant};

use axum::{Json, extract::State};
use serde::Serialize;
use utoipa::ToSchema;

use super::refusals::{Invalid, NotFound};
use crate::{
    clock::unix_ms,
    gateway::{
        Gateway,
        requests::{MAX_ERRORS, MAX_SUCCESSES},
    },
    http::request::PathParam,
    protocol::{
        decision::{Decision, request_path},
        error::{ApiError, Cause},
        ids::TicketId,
        trouble::{RECENT_REQUESTS_PATH, RecentRequests},
    },
    text::excerpt,
};

/// The routing decisions about one request.
#[derive(Serialize, ToSchema)]
#[schema(min_items = 1)]
pub struct Decisions(Vec<Decision>);

/// Lists the recent requests that have failed or been slow.
#[utoipa::path(
    get,
    path = RECENT_REQUESTS_PATH,
    operation_id = "listRequests",
    tag = "pool",
    responses((status = 200, description = "The requests, which are kept in memory.", body = RecentRequests)),
)]
pub async fn list(State(gateway): State<Arc<Gateway>>) -> Json<RecentRequests> {
    Json(gateway.requests.recent(unix_ms()))
}

/// Tells why a request went to the worker that it did, and what happened to it.
///
/// A gateway remembers its open requests, its last 20,000 without an error, and its last 10,000
/// with one.
#[utoipa::path(
    get,
    path = request_path("{id}"),
    operation_id = "explainRequest",
    tag = "pool",
    params(
        ("id" = String, Path, pattern = "^[A-Za-z0-9._-]{1,64}$", example = "8113270659470261",
            description = "The `X-Request-Id` of the gateway's reply, or a ticket's `jti`."),
    ),
    responses(
        (status = 200, description = "A decision for each attempt.", body = inline(Decisions)),
        (status = 400, response = Invalid),
        (status = 404, response = NotFound),
    ),
)]
pub async fn explain(
    State(gateway): State<Arc<Gateway>>,
    PathParam(id): PathParam,
) -> Result<Json<Decisions>, ApiError> {
    let ticket = u128::from_str_radix(&id, 16).ok().map(TicketId);
    let mut decisions = Vec::new();
    for endpoint in gateway.endpoints.snapshot().pools() {
        decisions.extend(endpoint.requests.lock().find(&id, ticket, Instant::now()));
    }
    // A request that has closed meanwhile is in both places.
    let closed = gateway.requests.find(&id, ticket);
    decisions.retain(|open| closed.iter().all(|closed| closed.ticket != open.ticket));
    decisions.extend(closed);
    decisions.sort_by_key(|decision| decision.unix_ms);
    if decisions.is_empty() {
        return Err(Cause::NotFound.because(format!(
            "no recent request at this gateway has the id `{}`; give the X-Request-Id of the \
             gateway's reply, which for a ticket is that of /route/. The gateway remembers \
             {MAX_SUCCESSES} requests without an error, and {MAX_ERRORS} with one",
            excerpt(&id, 64)
        )));
    }
    Ok(Json(Decisions(decisions)))
}

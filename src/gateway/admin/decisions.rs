//! The route that explains how a recent request was routed.

use std::sync::Arc;

use axum::{Json, extract::State};
use serde::Serialize;
use utoipa::ToSchema;

use super::refusals::{Invalid, NotFound};
use crate::{
    gateway::{Gateway, endpoints::MAX_DECISIONS},
    http::request::PathParam,
    protocol::{
        decision::{Decision, request_path},
        error::{ApiError, Cause},
    },
    text::excerpt,
};

/// The routing decisions about one request.
#[derive(Serialize, ToSchema)]
#[schema(min_items = 1)]
pub struct Decisions(Vec<Decision>);

/// Tells why a request went to the worker that it did.
///
/// Each endpoint remembers its last 10,000 decisions.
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
    let snapshot = gateway.endpoints.snapshot();
    let decisions: Vec<_> = snapshot
        .endpoints
        .values()
        .flat_map(|endpoint| endpoint.decisions.find(&id))
        .collect();
    if decisions.is_empty() {
        return Err(Cause::NotFound.because(format!(
            "no recent request that reached a queue has the id `{}`; give the X-Request-Id of the \
             gateway's reply. Each endpoint remembers its last {MAX_DECISIONS}",
            excerpt(&id, 64)
        )));
    }
    Ok(Json(Decisions(decisions)))
}

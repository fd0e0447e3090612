//! The routes with which an operator takes a worker out of service, and puts it back.

use std::sync::Arc;

use axum::{Json, extract::State};

use super::refusals::{Invalid, NotFound};
use crate::{
    gateway::Gateway,
    http::request::PathParam,
    protocol::{
        error::{ApiError, Cause},
        ids::WorkerId,
        status::{WorkerStatus, drain_path},
    },
    text::excerpt,
};

/// Lets a worker finish its requests, and gives it no new ones.
#[utoipa::path(
    put,
    path = drain_path("{worker}"),
    operation_id = "drain",
    tag = "pool",
    params(("worker" = WorkerId, Path)),
    responses(
        (status = 200, description = "The worker after the change.", body = WorkerStatus),
        (status = 400, response = Invalid),
        (status = 404, response = NotFound),
    ),
)]
pub async fn drain(
    State(gateway): State<Arc<Gateway>>,
    PathParam(id): PathParam,
) -> Result<Json<WorkerStatus>, ApiError> {
    let worker = gateway.registry.get(&id);
    let status = worker.and_then(|worker| worker.endpoint.set_drained(&worker.spec.id, true));
    status.map(Json).ok_or_else(|| no_such_worker(&id))
}

/// Undoes a drain that was made at this gateway.
#[utoipa::path(
    delete,
    path = drain_path("{worker}"),
    operation_id = "undrain",
    tag = "pool",
    params(("worker" = WorkerId, Path)),
    responses(
        (status = 200, description = "The worker after the change.", body = WorkerStatus),
        (status = 400, response = Invalid),
        (status = 404, response = NotFound),
    ),
)]
pub async fn undrain(
    State(gateway): State<Arc<Gateway>>,
    PathParam(id): PathParam,
) -> Result<Json<WorkerStatus>, ApiError> {
    let worker = gateway.registry.get(&id);
    let status = worker.and_then(|worker| worker.endpoint.set_drained(&worker.spec.id, false));
    status.map(Json).ok_or_else(|| no_such_worker(&id))
}

fn no_such_worker(id: &str) -> ApiError {
    Cause::NotFound.because(format!(
        "there is no worker `{}`; `usher status` lists them",
        excerpt(id, 64)
    ))
}

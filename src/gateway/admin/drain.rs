//! The routes with which an operator takes a worker out of service, and puts it back.

use std::{sync::Arc, time::Duration};

use axum::{Json, extract::State};
use tokio::time::timeout;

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

/// The longest that an answer waits for the change to be saved. The saving goes on after that.
const MAX_SAVE_WAIT: Duration = Duration::from_secs(5);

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
    set_drained(gateway, &id, true).await.map(Json)
}

/// Undoes a drain. A launched worker that the scaler has begun to stop is not brought back.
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
    set_drained(gateway, &id, false).await.map(Json)
}

/// Makes the change at once, and saves it if the store works. Otherwise it is saved later.
async fn set_drained(
    gateway: Arc<Gateway>,
    id: &str,
    drained: bool,
) -> Result<WorkerStatus, ApiError> {
    let status = gateway.registry.set_drained(id, drained)?;
    let status = status.ok_or_else(|| no_such_worker(id))?;
    let saving = tokio::spawn(async move { gateway.sync_drain_marks().await });
    let _ = timeout(MAX_SAVE_WAIT, saving).await;
    Ok(status)
}

fn no_such_worker(id: &str) -> ApiError {
    Cause::NotFound.because(format!(
        "there is no worker `{}`; `usher status` lists them",
        excerpt(id, 64)
    ))
}

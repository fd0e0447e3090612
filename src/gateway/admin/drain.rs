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
    params(("worker" = WorkerId, Path,
        description = "The worker's `id`, or a `name` that no other worker has.")),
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
    params(("worker" = WorkerId, Path,
        description = "The worker's `id`, or a `name` that no other worker has.")),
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
    id_or_name: &str,
    drained: bool,
) -> Result<WorkerStatus, ApiError> {
    let id = find_worker(&gateway, id_or_name)?;
    let status = gateway.registry.set_drained(id.as_str(), drained)?;
    let status = status.ok_or_else(|| no_such_worker(id_or_name))?;
    let saving = tokio::spawn(async move { gateway.sync_drain_marks().await });
    let _ = timeout(MAX_SAVE_WAIT, saving).await;
    Ok(status)
}

/// Returns the id of the worker that has this id, or else of the only one with this short name.
fn find_worker(gateway: &Gateway, id_or_name: &str) -> Result<WorkerId, ApiError> {
    if let Some(worker) = gateway.registry.get(id_or_name) {
        return Ok(worker.spec.id.clone());
    }
    let workers = gateway.registry.all();
    let mut named = workers.iter().map(|worker| &worker.spec).filter(|spec| {
        let launch = spec.launch.as_ref();
        launch.is_some_and(|launch| launch.display_name() == id_or_name)
    });
    match (named.next(), named.next()) {
        (Some(only), None) => Ok(only.id.clone()),
        (Some(first), Some(second)) => Err(Cause::InvalidRequest.because(format!(
            "`{id_or_name}` is the name of several workers, such as {} and {}; give an id",
            first.id, second.id
        ))),
        (None, _) => Err(no_such_worker(id_or_name)),
    }
}

fn no_such_worker(id: &str) -> ApiError {
    Cause::NotFound.because(format!(
        "there is no worker `{}`; `usher status` lists them",
        excerpt(id, 64)
    ))
}

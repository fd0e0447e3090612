//! The routes on the admin address.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{Path, Request, State},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::{get, put},
};
use http::{Method, Uri, header::CONTENT_TYPE};

use super::Gateway;
use crate::{
    net::{request::bearer, server::no_such_route},
    wire::{
        decision::{Decision, request_path},
        error::{ApiError, Cause},
        excerpt,
        status::{STATUS_PATH, Status, WorkerStatus, drain_path},
    },
};

pub fn router(gateway: Arc<Gateway>) -> Router {
    Router::new()
        .route("/metrics", get(metrics))
        .route(STATUS_PATH, get(status))
        .route(&request_path("{id}"), get(decisions))
        // Not POST, which any web page could send to a loopback address.
        .route(&drain_path("{worker}"), put(drain).delete(drain))
        .fallback(async |uri: Uri| {
            no_such_route(uri.path(), "this is the admin address, with /metrics and /api/status")
        })
        .layer(from_fn_with_state(gateway.clone(), require_token))
        .with_state(gateway)
}

async fn require_token(
    State(gateway): State<Arc<Gateway>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    if gateway.config.admin_token.is_some_and(|token| !token.matches(bearer(request.headers()))) {
        return Err(Cause::InvalidKey.because("the admin address needs the admin_token, as a Bearer token"));
    }
    Ok(next.run(request).await)
}

async fn metrics(State(gateway): State<Arc<Gateway>>) -> impl IntoResponse {
    // With thousands of workers this takes long enough to hold up routing on the same thread.
    let page = tokio::task::spawn_blocking(move || gateway.metrics.render(&gateway.status().endpoints)).await;
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page.unwrap_or_default())
}

async fn status(State(gateway): State<Arc<Gateway>>) -> Json<Status> {
    Json(gateway.status())
}

async fn decisions(
    State(gateway): State<Arc<Gateway>>,
    Path(id): Path<String>,
) -> Result<Json<Vec<Decision>>, ApiError> {
    let decisions: Vec<_> = gateway.endpoints.values().flat_map(|endpoint| endpoint.decisions_about(&id)).collect();
    if decisions.is_empty() {
        let hint = "give the X-Request-Id of the gateway's reply. Each endpoint remembers its last 10000";
        return Err(Cause::NotFound
            .because(format!("no recent request that reached a queue has the id `{}`; {hint}", excerpt(&id, 64))));
    }
    Ok(Json(decisions))
}

async fn drain(
    State(gateway): State<Arc<Gateway>>,
    Path(id): Path<String>,
    method: Method,
) -> Result<Json<WorkerStatus>, ApiError> {
    let status =
        gateway.members.get(&id).and_then(|member| member.endpoint.drain(&member.spec.id, method == Method::PUT));
    let unknown = || format!("there is no worker `{}`; `usher status` lists them", excerpt(&id, 64));
    status.map(Json).ok_or_else(|| Cause::NotFound.because(unknown()))
}

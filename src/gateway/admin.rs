//! The routes on the admin address.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{Request, State},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::get,
};
use http::{Uri, header::CONTENT_TYPE};

use super::Gateway;
use crate::{
    net::{request::bearer, server::no_such_route},
    wire::{
        error::{ApiError, Cause},
        status::{STATUS_PATH, Status},
    },
};

pub fn router(gateway: Arc<Gateway>) -> Router {
    Router::new()
        .route("/metrics", get(metrics))
        .route(STATUS_PATH, get(status))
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

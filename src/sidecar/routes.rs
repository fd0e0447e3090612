//! A sidecar's HTTP routes: inference requests, health checks and the gateway's address check.

use std::{sync::Arc, time::Instant};

use axum::{
    Extension, Json, Router,
    extract::{Request, State},
    routing::get,
};
use http::{Method, Uri};
use serde_json::{Value, json};

use super::Sidecar;
use crate::{
    engine::{Reply, check_route},
    http::request::{Caller, bearer, read_body},
    protocol::{
        control::Hello,
        error::{ApiError, Cause},
    },
    request::RequestKind,
};

pub fn router(sidecar: Arc<Sidecar>) -> Router {
    Router::new()
        .route("/usher/hello/{nonce}", get(hello))
        .route("/healthz", get(async || Json(json!({"status": "ok"}))))
        .route("/readyz", get(ready))
        .fallback(infer)
        .with_state(sidecar)
}

/// Checks an inference request's route and ticket, and runs it on the engine.
async fn infer(
    State(sidecar): State<Arc<Sidecar>>,
    Extension(caller): Extension<Caller>,
    request: Request,
) -> Result<Reply, ApiError> {
    let (head, body) = request.into_parts();
    let path = head.uri.path();
    check_route(path)?;
    if head.method != Method::POST {
        return Err(Cause::MethodNotAllowed.because(format!("{path} takes POST")));
    }
    let body = read_body(body, sidecar.driver.limits().max_body).await;
    let unix_seconds = sidecar.clock.unix_ms(Instant::now()) / 1000;
    let (authorized, _) =
        sidecar
            .auth
            .authorize(path, bearer(&head.headers), body, unix_seconds)?;
    if authorized.info.kind() != RequestKind::Benchmark {
        sidecar.stop_benchmark.cancel();
    }
    sidecar.driver.forward(authorized, caller).await
}

/// Answers with the worker's id and the nonce, which is the random text that ends the path. A
/// gateway calls this to check that the worker's URL leads to this sidecar.
async fn hello(State(sidecar): State<Arc<Sidecar>>, uri: Uri) -> Json<Hello> {
    let nonce = uri.path().rsplit('/').next().unwrap_or_default().into();
    Json(Hello {
        worker: sidecar.id.clone(),
        nonce,
    })
}

/// Answers whether the worker is ready by its own account. A drain or an ejection at a gateway does
/// not show here. A refusal gives the state but not its reason, which may name private addresses.
async fn ready(State(sidecar): State<Arc<Sidecar>>) -> Result<Json<Value>, ApiError> {
    let condition = sidecar.driver.condition();
    if !condition.is_ready() {
        return Err(Cause::NoWorkers.because(format!(
            "this worker is {}; its log says why",
            condition.state.name()
        )));
    }
    Ok(Json(json!({"status": "ok"})))
}

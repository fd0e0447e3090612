//! A sidecar's HTTP routes: inference requests, health checks and the gateway's address check.

use std::{sync::Arc, time::Instant};

use axum::{
    Extension, Json, Router,
    body::Body,
    extract::{Request, State},
    response::Response,
    routing::get,
};
use http::{Uri, request::Parts};
use serde_json::{Value, json};

use super::Sidecar;
use crate::{
    config::default_body_memory,
    engine::{AuthorizedRequest, Responder, check_route, read_worker_body},
    http::request::{Caller, bearer, refuse_compressed},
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
) -> Response {
    let (head, body) = request.into_parts();
    let responder = Responder::new(head.uri.path());
    let request = match authorize(&sidecar, &head, body, &caller).await {
        Ok(request) => request,
        Err(error) => return responder.respond(Err(error)),
    };
    if request.info.kind() != RequestKind::Benchmark {
        sidecar.stop_benchmark.cancel();
    }
    let driver = sidecar.driver.clone();
    // The gateway sends the keep-alives of a proxied request, which it may still move elsewhere.
    if request.info.is_proxied() || !request.expects_event_stream() {
        return responder.respond(driver.forward(request, caller).await);
    }
    let responder = responder.with_keep_alive(driver.limits().keep_alive);
    let answer = Box::pin(async move { driver.forward(request, caller).await });
    responder.respond_when_due(answer, async {}).await
}

async fn authorize(
    sidecar: &Sidecar,
    head: &Parts,
    body: Body,
    caller: &Caller,
) -> Result<AuthorizedRequest, ApiError> {
    let path = head.uri.path();
    check_route(&head.method, path)?;
    refuse_compressed(&head.headers)?;
    let max_body = sidecar.driver.limits().max_body;
    // The gateway can change the largest body at any time.
    sidecar.body_memory.set_limit(default_body_memory(max_body));
    let unix_seconds = || sidecar.clock.unix_ms(Instant::now()) / 1000;
    let auth = &sidecar.auth;
    let in_header = auth.check_header(bearer(&head.headers), unix_seconds());
    let mut reader = caller.body_reader(in_header.principal());
    let body = read_worker_body(&mut reader, path, body, max_body).await;
    let (mut request, claims) = auth.authorize(path, in_header, body, unix_seconds())?;
    request.keep_body(reader);
    request.info.method = head.method.clone();
    if let (Some(claims), Ok(body)) = (claims, &mut request.body) {
        claims.follow_split(body);
    }
    Ok(request)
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

//! A sidecar's HTTP routes: inference requests, health checks and the gateway's address check.

use std::{sync::Arc, time::Instant};

use axum::{
    Extension, Json, Router,
    body::Body,
    extract::{Request, State},
    response::Response,
    routing::get,
};
use http::{HeaderValue, Uri, request::Parts};
use serde_json::{Value, json};

use super::Sidecar;
use crate::{
    config::default_body_memory,
    engine::{
        AuthorizedRequest, Reply, Responder, check_route, read_worker_body, ticketed_body_type,
    },
    http::{
        FALLBACK, NOT_STARTED,
        request::{Caller, bearer},
        set_name,
    },
    protocol::{
        control::{EndpointLimits, Hello},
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
    let (request, fallback) = match authorize(&sidecar, &head, body, &caller).await {
        Ok(authorized) => authorized,
        Err(error) => return respond(responder, Err(error)),
    };
    if request.info.kind() != RequestKind::Benchmark {
        sidecar.stop_benchmark.cancel();
    }
    let driver = sidecar.driver.clone();
    // The gateway sends the keep-alives of a proxied request, which it may still move elsewhere.
    let mut response = if request.info.is_proxied() || !request.expects_event_stream() {
        respond(responder, driver.forward(request, caller).await)
    } else {
        let responder = responder.with_keep_alive(driver.limits().keep_alive);
        let answer = Box::pin(async move { driver.forward(request, caller).await });
        responder.respond_when_due(answer, async {}).await
    };
    if let Some(name) = fallback {
        set_name(response.headers_mut(), FALLBACK, &name);
    }
    response
}

/// Responds, and says so if the request has had no effect, so that it is safe to send it elsewhere.
fn respond(responder: Responder, answer: Result<Reply, ApiError>) -> Response {
    let is_before_start = answer.as_ref().is_err_and(ApiError::is_before_start);
    let mut response = responder.respond(answer);
    if is_before_start {
        let headers = response.headers_mut();
        headers.insert(NOT_STARTED, HeaderValue::from_static("1"));
    }
    response
}

/// Returns the request, and the name of the fallback that its ticket was issued for, if any.
async fn authorize(
    sidecar: &Sidecar,
    head: &Parts,
    body: Body,
    caller: &Caller,
) -> Result<(AuthorizedRequest, Option<Arc<str>>), ApiError> {
    let path = head.uri.path();
    let EndpointLimits {
        max_body, service, ..
    } = sidecar.driver.limits();
    match &service {
        Some(service) => service.check(&head.method, path)?,
        None => check_route(&head.method, path)?,
    }
    let body_type = ticketed_body_type(service.as_deref(), head, path)?;
    // The gateway can change the largest body at any time.
    sidecar.body_memory.set_limit(default_body_memory(max_body));
    let unix_seconds = || sidecar.clock.unix_ms(Instant::now()) / 1000;
    let auth = &sidecar.auth;
    let in_header = auth.check_header(bearer(&head.headers), unix_seconds());
    let mut reader = caller.body_reader(in_header.principal());
    let body = read_worker_body(&mut reader, path, &body_type, body, max_body).await;
    let (mut request, claims) = auth.authorize(path, in_header, body_type, body, unix_seconds())?;
    request.keep_body(reader);
    request.info.method = head.method.clone();
    if let Some(claims) = &claims {
        request.apply_claims(claims);
    }
    Ok((request, claims.and_then(|claims| claims.fallback)))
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

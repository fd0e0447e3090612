//! The routes on the public address.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::State,
    response::IntoResponse,
    routing::{get, post},
};
use http::{Uri, header::CONTENT_TYPE};
use serde_json::{Value, json};

use super::{Gateway, control, proxy, relay, route, vast};
use crate::{
    http::server::no_such_route,
    protocol::{
        control::{AUTHORITY_PATH, JOIN_PATH},
        error::{ApiError, Cause},
        jwks::KeySet,
    },
};

pub fn router(gateway: Arc<Gateway>) -> Router {
    proxy::router()
        .merge(vast::router())
        .route("/route/", post(route::route))
        .route("/route", post(route::route))
        .route("/w/{worker}/{*route}", post(relay::relay))
        .route(JOIN_PATH, post(control::join))
        .route("/workers/{worker}/report", post(control::report))
        .route("/.well-known/jwks.json", get(jwks))
        .route("/pubkey/", get(pem))
        .route("/pubkey", get(pem))
        .route(AUTHORITY_PATH, get(authority))
        .route(
            "/openapi.json",
            get((
                [(CONTENT_TYPE, "application/json")],
                include_str!("openapi/public.json"),
            )),
        )
        .route("/healthz", get(ok))
        // Not tied to workers: behind a load balancer, they could not join a gateway that waits for them.
        .route("/readyz", get(ready))
        .route("/readyz/{*endpoint}", get(endpoint_ready))
        .fallback(unknown)
        .with_state(gateway)
}

async fn ok() -> Json<Value> {
    Json(json!({"status": "ok"}))
}

async fn ready(State(gateway): State<Arc<Gateway>>) -> Result<Json<Value>, ApiError> {
    gateway.check_serving()?;
    Ok(ok().await)
}

async fn endpoint_ready(
    State(gateway): State<Arc<Gateway>>,
    uri: Uri,
) -> Result<Json<Value>, ApiError> {
    let endpoint = gateway
        .directory()
        .endpoints
        .get(uri.path().trim_start_matches("/readyz/"))
        .cloned();
    // An unknown name gets the same answer, since this route takes no key.
    if endpoint.is_some_and(|endpoint| endpoint.read_pool(|pool, _| pool.has_ready_worker())) {
        return ready(State(gateway)).await;
    }
    Err(Cause::NoWorkers
        .because("no endpoint of this name has a ready worker; `usher status` says why"))
}

async fn jwks(State(gateway): State<Arc<Gateway>>) -> Json<Arc<KeySet>> {
    Json(gateway.signing.trusted())
}

async fn pem(State(gateway): State<Arc<Gateway>>) -> impl IntoResponse {
    (
        [(CONTENT_TYPE, "text/plain; charset=utf-8")],
        gateway.public_pem(),
    )
}

async fn authority(State(gateway): State<Arc<Gateway>>) -> impl IntoResponse {
    (
        [(CONTENT_TYPE, "application/x-pem-file")],
        gateway.authority.pem.clone(),
    )
}

async fn unknown(uri: Uri) -> ApiError {
    let hint = match uri.path() {
        "/metrics" | crate::protocol::status::STATUS_PATH => {
            "that is on the admin address (admin_listen)"
        }
        _ => "OpenAI clients need a base URL that ends in /v1, and /route/ gives out tickets",
    };
    no_such_route(uri.path(), hint)
}

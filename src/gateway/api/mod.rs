//! The routes on the public address.
//!
//! A handler reads its request, calls the component that does the work, and turns the result into
//! HTTP.

mod binary;
mod early_refusal;
mod health;
mod key_limits;
mod models;
mod ollama;
mod proxy;
mod proxy_path;
mod proxy_request;
mod relay;
mod route;
mod service_request;
mod sidecars;
mod tunnel;
mod unknown_route;

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::State,
    response::IntoResponse,
    routing::{any, get, post},
};
use http::{HeaderMap, header::CONTENT_TYPE};

use super::Gateway;
use crate::{
    config::KeyConfig,
    dialect::ollama::{TAGS_PATH, VERSION_PATH},
    http::request::{Caller, Principal, bearer},
    protocol::{
        control::{BINARY_PATH, CA_CERT_PATH, JOIN_PATH, tunnel::TUNNEL_PATH},
        error::ApiError,
        jwks::KeySet,
    },
    request::conversation::ConversationId,
};

pub fn router(gateway: Arc<Gateway>) -> Router {
    let openapi = (
        [(CONTENT_TYPE, "application/json")],
        include_str!("openapi.json"),
    );
    proxy::router()
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*model}", get(models::describe))
        .route("/v1/usage", get(key_limits::usage))
        .route(TAGS_PATH, get(ollama::tags))
        .route(VERSION_PATH, get(ollama::version))
        .route("/route/", post(route::route))
        .route("/route", post(route::route))
        .route("/w/{worker}/", any(relay::relay))
        .route("/w/{worker}/{*route}", any(relay::relay))
        .route(JOIN_PATH, post(sidecars::join))
        .route("/workers/{worker}/report", post(sidecars::report))
        .route(TUNNEL_PATH, get(tunnel::open))
        .route(BINARY_PATH, get(binary::download))
        .route("/.well-known/jwks.json", get(trusted_keys))
        .route("/pubkey/", get(signing_key))
        .route("/pubkey", get(signing_key))
        .route(CA_CERT_PATH, get(authority_certificate))
        .route("/openapi.json", get(openapi))
        // Benchmark tools call `/health` before they start, and Ollama's clients call `/`.
        .route("/", get(health::alive))
        .route("/health", get(health::alive))
        .route("/healthz", get(health::alive))
        .route("/readyz", get(health::ready))
        .route("/readyz/{*endpoint}", get(health::endpoint_ready))
        .merge(gateway.vast.router())
        .fallback(unknown_route::unknown_route)
        .with_state(gateway)
}

/// Checks the API key of a call to the proxy, and marks the caller's connection as that key's.
fn authenticate(
    gateway: &Gateway,
    caller: &Caller,
    headers: &HeaderMap,
) -> Result<Arc<KeyConfig>, ApiError> {
    // Anthropic's SDKs send the key in a header of their own.
    let secret = bearer(headers).or_else(|| headers.get("x-api-key")?.to_str().ok());
    let key = gateway.api_keys.authenticate(secret)?;
    caller.identify(&Principal::Key(key.name.clone()));
    Ok(key)
}

/// Answers with the public keys that verify usher's own tickets, as a JSON Web Key Set.
async fn trusted_keys(State(gateway): State<Arc<Gateway>>) -> Json<Arc<KeySet>> {
    Json(gateway.signing_keys.trusted())
}

/// Answers with the public half of the key that signs tickets now.
async fn signing_key(State(gateway): State<Arc<Gateway>>) -> impl IntoResponse {
    let pem = gateway.signing_keys.public_pem();
    ([(CONTENT_TYPE, "text/plain; charset=utf-8")], pem)
}

/// Answers with the certificate of the authority that signs sidecars' TLS certificates.
async fn authority_certificate(State(gateway): State<Arc<Gateway>>) -> impl IntoResponse {
    let pem = gateway.sidecars.authority.pem.clone();
    ([(CONTENT_TYPE, "application/x-pem-file")], pem)
}

/// Returns the conversation that a client has named in a header, if it has.
fn named_conversation(headers: &HeaderMap) -> Option<ConversationId> {
    let name = headers.get("x-usher-conversation")?.as_bytes();
    (!name.is_empty()).then(|| ConversationId::named(name))
}

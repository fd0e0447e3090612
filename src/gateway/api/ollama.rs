//! The GET routes by which Ollama's clients find out what a server has.

use std::sync::Arc;

use axum::{
    Extension, Json,
    extract::State,
    response::{IntoResponse, Response},
};
use http::HeaderMap;
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_128;

use super::{authenticate, unknown_route::missing_route};
use crate::{
    dialect::ollama::{TAGS_PATH, VERSION_PATH},
    engine::Responder,
    gateway::Gateway,
    http::request::Caller,
    protocol::{backend::Backend, error::ApiError},
};

/// Lists the names that the key may ask for, as `/v1/models` does. An engine's own list would show
/// models that the gateway does not offer.
pub async fn tags(
    State(gateway): State<Arc<Gateway>>,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
) -> Response {
    let list = authenticate(&gateway, &caller, &headers).map(|key| {
        let snapshot = gateway.endpoints.snapshot();
        let models: Value = snapshot
            .names_for(&key)
            .iter()
            .map(|name| tag(name))
            .collect();
        json!({"models": models})
    });
    respond(TAGS_PATH, list)
}

/// Gives the version of an Ollama that the key may use. Clients choose their features by it.
pub async fn version(
    State(gateway): State<Arc<Gateway>>,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
) -> Response {
    respond(VERSION_PATH, find_version(&gateway, &caller, &headers))
}

fn find_version(
    gateway: &Gateway,
    caller: &Caller,
    headers: &HeaderMap,
) -> Result<Value, ApiError> {
    let key = authenticate(gateway, caller, headers)?;
    let snapshot = gateway.endpoints.snapshot();
    let version = snapshot.endpoints_for(&key).find_map(|endpoint| {
        endpoint.read_pool(|pool, _| {
            let mut ollamas = pool
                .engines()
                .filter(|engine| engine.backend == Backend::Ollama.name());
            ollamas.find_map(|engine| engine.version.clone())
        })
    });
    let version = version.ok_or_else(|| missing_route(VERSION_PATH, None))?;
    Ok(json!({"version": version}))
}

/// Describes one name. Clients expect the fields about a model's file, which an endpoint does not
/// have, so those are empty and the digest is only a hash of the name.
fn tag(name: &str) -> Value {
    json!({
        "name": name,
        "model": name,
        "modified_at": "1970-01-01T00:00:00Z",
        "size": 0,
        "digest": format!("{:032x}", xxh3_128(name.as_bytes())),
        "details": {},
    })
}

fn respond(route: &str, answer: Result<Value, ApiError>) -> Response {
    match answer {
        Ok(json) => Json(json).into_response(),
        Err(error) => Responder::new(route).respond(Err(error)),
    }
}

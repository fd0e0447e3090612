//! `GET /v1/models`: the endpoints and models that a key may ask for, in OpenAI's shape.

use std::sync::Arc;

use axum::{Extension, Json, extract::State};
use http::HeaderMap;
use serde_json::{Value, json};

use super::authenticate;
use crate::{
    gateway::{Gateway, endpoints::Target},
    http::request::{Caller, PathParam},
    protocol::error::ApiError,
};

pub async fn list(
    State(gateway): State<Arc<Gateway>>,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
) -> Result<Json<Value>, ApiError> {
    let key = authenticate(&gateway, &caller, &headers)?;
    let snapshot = gateway.endpoints.snapshot();
    let models: Value = snapshot
        .names_for(&key)
        .iter()
        .filter_map(|name| Some(model_object(name, snapshot.resolve(name, &key).ok()?)))
        .collect();
    Ok(Json(json!({"object": "list", "data": models})))
}

/// Handles `GET /v1/models/NAME`, which fails unless the key may use that endpoint or model.
pub async fn describe(
    State(gateway): State<Arc<Gateway>>,
    Extension(caller): Extension<Caller>,
    PathParam(name): PathParam,
    headers: HeaderMap,
) -> Result<Json<Value>, ApiError> {
    let key = authenticate(&gateway, &caller, &headers)?;
    let snapshot = gateway.endpoints.snapshot();
    Ok(Json(model_object(&name, snapshot.resolve(&name, &key)?)))
}

/// Describes one name. As in vLLM, `max_model_len` is the context length. It is the largest that a
/// worker with that model has, and is left out if none has stated any.
fn model_object(name: &str, Target { endpoint, model }: Target) -> Value {
    let mut object = json!({"id": name, "object": "model", "created": 0, "owned_by": "usher"});
    if let Some(length) = endpoint.read_pool(|pool, _| pool.largest_context(model.as_deref())) {
        object["max_model_len"] = length.into();
    }
    object
}

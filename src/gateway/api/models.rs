//! `GET /v1/models`: the endpoints and models that a key may ask for, in OpenAI's shape.

use std::sync::Arc;

use axum::{Extension, Json, extract::State};
use http::HeaderMap;
use serde_json::{Value, json};

use super::authenticate;
use crate::{
    gateway::Gateway,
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
        .into_iter()
        .map(model_object)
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
    gateway.endpoints.snapshot().endpoint_for(&name, &key)?;
    Ok(Json(model_object(&name)))
}

fn model_object(name: &str) -> Value {
    json!({"id": name, "object": "model", "created": 0, "owned_by": "usher"})
}

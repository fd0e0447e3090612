//! `GET /v1/models`: the endpoints that a key may use.

use std::sync::Arc;

use axum::{Json, extract::State};
use http::HeaderMap;
use serde_json::{Value, json};

use super::{Gateway, api_key};
use crate::{http::request::Named, protocol::error::ApiError};

pub async fn list(
    State(gateway): State<Arc<Gateway>>,
    headers: HeaderMap,
) -> Result<Json<Value>, ApiError> {
    let (key, directory) = (
        gateway.accounts.authenticate(api_key(&headers))?,
        gateway.directory(),
    );
    let names = directory.names_for(&key);
    Ok(Json(
        json!({"object": "list", "data": names.into_iter().map(card).collect::<Value>()}),
    ))
}

pub async fn describe(
    State(gateway): State<Arc<Gateway>>,
    Named(name): Named,
    headers: HeaderMap,
) -> Result<Json<Value>, ApiError> {
    gateway
        .directory()
        .endpoint_for(&name, &*gateway.accounts.authenticate(api_key(&headers))?)?;
    Ok(Json(card(&name)))
}

fn card(name: &str) -> Value {
    json!({"id": name, "object": "model", "created": 0, "owned_by": "usher"})
}

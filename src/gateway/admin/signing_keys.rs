//! The route that replaces the key with which gateways sign tickets.

use std::sync::Arc;

use axum::{Json, extract::State};
use http::StatusCode;

use super::refusals::{Conflict, StoreDown, store_down};
use crate::{
    gateway::Gateway,
    protocol::{
        error::{ApiError, Cause},
        keys::{Rotation, SIGNING_KEYS_PATH},
    },
};

/// Rotates the key that signs tickets.
///
/// Workers learn of the new key before it signs, and trust the earlier keys until their last
/// tickets have expired.
#[utoipa::path(
    post,
    path = SIGNING_KEYS_PATH,
    operation_id = "rotateSigningKey",
    tag = "keys",
    responses(
        (status = 201, description = "The rotation has begun.", body = Rotation),
        (status = 409, response = Conflict),
        (status = 503, response = StoreDown),
    ),
)]
pub async fn rotate(
    State(gateway): State<Arc<Gateway>>,
) -> Result<(StatusCode, Json<Rotation>), ApiError> {
    let snapshot = gateway.endpoints.snapshot();
    let rotation = gateway
        .signing_keys
        .rotate(&gateway.store, &snapshot.config)
        .await
        .map_err(store_down)?;
    let Some(rotation) = rotation else {
        let message = "the last new signing key has not begun to sign; try again in a few seconds";
        return Err(Cause::Conflict.because(message));
    };
    tracing::info!(
        kid = rotation.kid,
        "a new signing key signs from {}",
        rotation.signs_from
    );
    Ok((StatusCode::CREATED, Json(rotation)))
}

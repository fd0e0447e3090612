//! The route with which an operator retries or accepts a group's new definition.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Request, State},
};
use http::StatusCode;

use super::refusals::{Conflict, Invalid, NotFound, StoreDown, TooLarge, TooSlow, store_down};
use crate::{
    gateway::Gateway,
    http::request::read_body,
    protocol::{
        error::{ApiError, Cause},
        scaling::{ROLLOUTS_PATH, RolloutAction, RolloutDecision, RolloutState, RolloutStatus},
    },
    store::PendingDecision,
    text::excerpt,
};

/// The largest body of a request, which is far more than two names need.
const MAX_BODY_BYTES: usize = 16 << 10;
/// How much of a name that the caller gave is quoted in an error.
const MAX_NAME_CHARS: usize = 64;

/// Retries a halted rollout, or accepts a group's new definition without proof.
///
/// Any gateway takes the decision. The one that scales carries it out within about a second.
#[utoipa::path(
    post,
    path = ROLLOUTS_PATH,
    operation_id = "decideRollout",
    tag = "pool",
    request_body = RolloutDecision,
    responses(
        (status = 202, description = "The rollout as it was before the decision.",
            body = RolloutStatus),
        (status = 400, response = Invalid),
        (status = 404, response = NotFound),
        (status = 408, response = TooSlow),
        (status = 409, response = Conflict),
        (status = 413, response = TooLarge),
        (status = 503, response = StoreDown),
    ),
)]
pub async fn decide(
    State(gateway): State<Arc<Gateway>>,
    request: Request,
) -> Result<(StatusCode, Json<RolloutStatus>), ApiError> {
    let body = read_body(request.into_body(), MAX_BODY_BYTES).await?;
    let decision: RolloutDecision = serde_json::from_slice(&body).map_err(|error| {
        Cause::InvalidRequest.because(format!(
            "the body must be a JSON object with `endpoint`, `group` and `action`: {}",
            excerpt(&error.to_string(), 200)
        ))
    })?;
    let rollout = find_rollout(&gateway, &decision)?;
    if decision.action == RolloutAction::Retry && rollout.state != RolloutState::Halted {
        let message = format!("the rollout of group {} is not halted", decision.group);
        return Err(Cause::Conflict.because(message));
    }

    let pending = PendingDecision {
        revision: rollout.revision.clone(),
        action: decision.action,
    };
    gateway
        .store
        .add_rollout_decision(&decision.endpoint, &decision.group, &pending)
        .await
        .map_err(store_down)?;
    Ok((StatusCode::ACCEPTED, Json(rollout)))
}

fn find_rollout(gateway: &Gateway, decision: &RolloutDecision) -> Result<RolloutStatus, ApiError> {
    let endpoint = gateway.endpoints.get(&decision.endpoint);
    let scaling = endpoint.and_then(|endpoint| endpoint.status().scaling);
    let mut groups = scaling.into_iter().flat_map(|scaling| scaling.groups);
    let Some(group) = groups.find(|group| group.name == decision.group) else {
        return Err(Cause::NotFound.because(format!(
            "no gateway scales a group `{}` of an endpoint `{}`; `usher status` lists the groups",
            excerpt(&decision.group, MAX_NAME_CHARS),
            excerpt(&decision.endpoint, MAX_NAME_CHARS)
        )));
    };
    group.rollout.ok_or_else(|| {
        Cause::Conflict.because(format!("group {} has no rollout under way", group.name))
    })
}

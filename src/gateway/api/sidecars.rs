//! The routes at which sidecars join and report.

use std::sync::Arc;

use axum::{
    Extension, Json,
    body::Body,
    extract::{Request, State},
};
use http::HeaderMap;
use serde::de::DeserializeOwned;

use crate::{
    gateway::Gateway,
    http::request::{Caller, Principal, bearer},
    json::Object,
    protocol::{
        control::{
            JoinRequest, JoinResponse, MAX_REPORT_BYTES, PROTOCOL_VERSION, ReportResponse,
            is_compatible,
        },
        error::{ApiError, Cause},
    },
    text::excerpt,
};

/// The largest join request in bytes. It is small because it is read before its token is checked.
pub(super) const MAX_JOIN: usize = 16 << 10;

/// Handles `POST /workers/join`.
pub async fn join(
    State(gateway): State<Arc<Gateway>>,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<JoinResponse>, ApiError> {
    let mut reader = caller.body_reader(Principal::Unknown);
    let body = Object::parse(reader.read(body, MAX_JOIN).await?)?;
    // The version is checked first, since the other fields may have changed with it.
    check_can_join(&gateway, body.peek("protocol"))?;
    let request: JoinRequest = decode(&body.into_bytes())?;
    let snapshot = gateway.endpoints.snapshot();
    let worker = Principal::Worker(request.worker.clone());
    let response = gateway
        .sidecars
        .join(&snapshot, request, bearer(&headers), caller.peer)
        .await?;
    caller.identify(&worker);
    Ok(Json(response))
}

/// Checks that this process takes a join from a sidecar that speaks this version of the protocol.
pub(super) fn check_can_join(gateway: &Gateway, protocol: Option<u32>) -> Result<(), ApiError> {
    if let Some(protocol) = protocol
        && !is_compatible(protocol)
    {
        return Err(Cause::InvalidRequest.because(format!(
            "the sidecar speaks protocol {protocol} and the gateway {PROTOCOL_VERSION}; upgrade \
             the older one"
        )));
    }
    if gateway.handover.has_closed_books() {
        return Err(Cause::Starting.because("a new gateway process is taking over; try again"));
    }
    Ok(())
}

/// Handles `POST /workers/ID/report`.
pub async fn report(
    State(gateway): State<Arc<Gateway>>,
    Extension(caller): Extension<Caller>,
    request: Request,
) -> Result<Json<ReportResponse>, ApiError> {
    let (head, body) = request.into_parts();
    let worker_id = head.uri.path().split('/').nth(2).unwrap_or_default();
    // The secret is checked first, so that a stranger's body takes no memory.
    let worker = gateway
        .sidecars
        .authenticate(worker_id, bearer(&head.headers))?;
    let mut reader = caller.body_reader(Principal::Worker(worker.spec.id.clone()));
    let report = decode(&reader.read(body, MAX_REPORT_BYTES).await?)?;
    Ok(Json(gateway.sidecars.report(&worker, report)?))
}

pub(super) fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T, ApiError> {
    serde_json::from_slice(body).map_err(|error| {
        let detail = excerpt(&error.to_string(), 200);
        Cause::InvalidRequest.because(format!("this is not a sidecar's message: {detail}"))
    })
}

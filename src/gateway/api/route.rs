//! `POST /route/`: picks a worker for a client, and answers with a ticket for it.

use std::{sync::Arc, time::Instant};

use axum::{
    Extension, Json,
    body::Body,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use http::HeaderMap;

use crate::{
    config::KeyConfig,
    gateway::{
        Gateway,
        dispatch::{OnRefusal, RouteCall},
        endpoints::ConfigSnapshot,
        vast::{SdkAnswer, SdkFields},
    },
    http::request::{Caller, bearer, read_body},
    json::Object,
    protocol::{
        error::{ApiError, Cause},
        route::RouteRequest,
    },
};

/// The body of a call.
struct RouteBody {
    request: RouteRequest,
    /// The further fields that show the caller to be the Python SDK of Vast serverless, which needs
    /// other answers.
    sdk: Option<SdkFields>,
}

/// A 200 response.
struct Answer {
    response: Response,
    /// The refusal that the response stands for, if it tells Vast's SDK to wait. The metrics then
    /// count the call as refused.
    refusal: Option<Cause>,
}

pub async fn route(
    State(gateway): State<Arc<Gateway>>,
    Extension(caller): Extension<Caller>,
    request: Request,
) -> Result<Response, ApiError> {
    let started = Instant::now();
    let (head, body) = request.into_parts();
    let snapshot = gateway.endpoints.snapshot();
    let mut counters = &gateway.unknown_endpoint_counters;
    let result = match read(body, snapshot.config.max_route_body).await {
        Ok(body) => {
            if let Some(endpoint) = snapshot.by_model.get(body.request.endpoint.as_str()) {
                counters = &endpoint.counters.outcomes;
            }
            answer(&gateway, &snapshot, &body, &head.headers, &caller).await
        }
        Err(error) => Err(error),
    };
    counters.routed.record(match &result {
        Ok(answer) => answer.refusal,
        Err(error) => Some(error.cause),
    });
    gateway.metrics.record_route_duration(started.elapsed());
    result.map(|answer| answer.response)
}

async fn read(body: Body, limit: usize) -> Result<RouteBody, ApiError> {
    let object = Object::parse(read_body(body, limit).await?)?;
    Ok(RouteBody {
        request: RouteRequest::parse(&object)?,
        sdk: SdkFields::read(&object)?,
    })
}

async fn answer(
    gateway: &Gateway,
    snapshot: &ConfigSnapshot,
    body: &RouteBody,
    headers: &HeaderMap,
    caller: &Caller,
) -> Result<Answer, ApiError> {
    // The key is checked first, so that a stranger cannot learn which endpoints exist.
    let key = authenticate(gateway, &body.request, headers)?;
    let call = RouteCall {
        endpoint: snapshot.endpoint_for(&body.request.endpoint, &key)?,
        key: &key,
        request: &body.request,
        headers,
        caller,
    };
    if let Some(sdk) = &body.sdk {
        // The future is boxed so that other callers' futures stay small.
        let SdkAnswer { response, refusal } =
            Box::pin(gateway.vast.answer_route(&call, sdk)).await?;
        return Ok(Answer { response, refusal });
    }
    let dispatcher = &gateway.dispatcher;
    let mut request = dispatcher.slot_request_for(&call);
    let assignment = dispatcher
        .reserve(&call, &mut request, OnRefusal::Charge)
        .await?;
    let ticket = dispatcher.issue_ticket(&call, &request.info, &assignment);
    Ok(Answer {
        response: Json(ticket).into_response(),
        refusal: None,
    })
}

/// Finds the caller's key. The secret is in the body or the `Authorization` header, and is either
/// an API key or a route key, which Vast's SDK is given in place of one and which is good only for
/// `/route/` at one endpoint.
fn authenticate(
    gateway: &Gateway,
    request: &RouteRequest,
    headers: &HeaderMap,
) -> Result<Arc<KeyConfig>, ApiError> {
    let in_body = request
        .api_key
        .as_deref()
        .filter(|secret| !secret.is_empty());
    let secret = in_body.or(bearer(headers));
    gateway.api_keys.authenticate(secret).or_else(|error| {
        let key =
            secret.and_then(|secret| gateway.vast.resolve_route_key(secret, &request.endpoint));
        key.ok_or(error)
    })
}

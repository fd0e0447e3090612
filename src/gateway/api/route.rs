//! `POST /route/`: picks a worker for a client, and answers with a ticket for it.

use std::{sync::Arc, time::Instant};

use axum::{
    Extension, Json,
    body::Body,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use http::HeaderMap;

use super::{early_refusal, key_limits, named_conversation};
use crate::{
    config::KeyConfig,
    gateway::{
        Gateway,
        dispatch::{OnRefusal, RouteCall},
        endpoints::{ConfigSnapshot, Endpoint, Target},
        vast::{SdkAnswer, SdkFields},
    },
    http::request::{Caller, Principal, bearer},
    json::Object,
    protocol::{
        error::{ApiError, Cause},
        ids::WorkerId,
        route::RouteRequest,
    },
    request::conversation::ConversationId,
};

/// The body of a call.
struct RouteBody {
    request: RouteRequest,
    /// The further fields that show the caller to be the Python SDK of Vast serverless, which needs
    /// other answers.
    sdk: Option<SdkFields>,
}

/// The model that a call asks for.
struct AskedModel<'a, 's> {
    /// The name that the client has used for it.
    name: &'a str,
    target: Target<'s>,
    /// Whether the ticket is to open no other.
    is_only_model: bool,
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
) -> Response {
    let started = Instant::now();
    let (head, body) = request.into_parts();
    let snapshot = gateway.endpoints.snapshot();
    let mut counters = &gateway.unknown_endpoint_counters;
    let mut known_key = None;
    let mut is_dispatched = false;
    let result = async {
        let body = read(&caller, body, snapshot.config.max_route_body).await?;
        if let Some(endpoint) = snapshot.by_model.get(body.request.endpoint.as_str()) {
            counters = &endpoint.counters.outcomes;
        }
        // The key is checked first, so that a stranger cannot learn which endpoints exist.
        let key = known_key.insert(authenticate(&gateway, &body.request, &head.headers)?);
        caller.identify(&Principal::Key(key.name.clone()));
        let asked = choose_model(&snapshot, key, &body.request)?;
        let (endpoint, worker) =
            choose_endpoint(&gateway, &snapshot, key, &asked, &body, &head.headers)?;
        counters = &snapshot
            .endpoints
            .get(&endpoint.name)
            .unwrap_or(asked.target.endpoint)
            .counters
            .outcomes;
        is_dispatched = true;
        let call = RouteCall {
            endpoint: &endpoint,
            asked_endpoint: asked.target.endpoint,
            asked_name: asked.name,
            model: asked.target.model,
            opens_only_model: asked.is_only_model,
            worker,
            key,
            request: &body.request,
            headers: &head.headers,
            caller: &caller,
        };
        answer(&gateway, call, body.sdk.as_ref()).await
    }
    .await;
    counters.routed.record(match &result {
        Ok(answer) => answer.refusal,
        Err(error) => Some(error.cause),
    });
    gateway.metrics.record_route_duration(started.elapsed());

    let key_name = known_key.as_ref().map(|key| &key.name);
    if !is_dispatched && let Err(error) = &result {
        early_refusal::record(&gateway, &caller, key_name, started, error);
    }
    let mut response = result.map(|answer| answer.response).into_response();
    if let Some(key_name) = key_name {
        key_limits::add_headers(&gateway, key_name, &mut response);
    }
    response
}

async fn read(caller: &Caller, body: Body, limit: usize) -> Result<RouteBody, ApiError> {
    let mut reader = caller.body_reader(Principal::Unknown);
    let object = Object::parse(reader.read(body, limit).await?)?;
    Ok(RouteBody {
        request: RouteRequest::parse(&object)?,
        sdk: SdkFields::read(&object)?,
    })
}

/// Finds the endpoint and the model that a call asks for. A `model` that the endpoint does not have is
/// ignored, as Vast's clients expect, unless the endpoint has `strict_models`.
fn choose_model<'a, 's>(
    snapshot: &'s ConfigSnapshot,
    key: &KeyConfig,
    request: &'a RouteRequest,
) -> Result<AskedModel<'a, 's>, ApiError> {
    let target = snapshot.resolve(&request.endpoint, key)?;
    let endpoint = target.endpoint;
    if let Some(name) = &request.model {
        let names = &endpoint.settings().limits.names;
        let is_listed = endpoint.has_model(name);
        let only = |model| AskedModel {
            name,
            target: Target { endpoint, model },
            is_only_model: true,
        };
        if **name == *endpoint.name || names.is_alias(name, is_listed) {
            return Ok(only(None));
        }
        if names.has_model(name, is_listed) || (is_listed && !names.is_strict) {
            return Ok(only(Some(name.as_str().into())));
        }
        if names.is_strict {
            return Err(snapshot.unknown_name(name, key));
        }
    }
    Ok(AskedModel {
        name: &request.endpoint,
        target,
        is_only_model: false,
    })
}

/// Returns the endpoint that is to serve a call of `key`, and the worker if the call names one.
fn choose_endpoint(
    gateway: &Gateway,
    snapshot: &ConfigSnapshot,
    key: &KeyConfig,
    AskedModel { target, .. }: &AskedModel,
    body: &RouteBody,
    headers: &HeaderMap,
) -> Result<(Arc<Endpoint>, Option<WorkerId>), ApiError> {
    let asked = target.endpoint;
    if let Some(id) = &body.request.worker
        && asked.settings().limits.service.is_some()
    {
        let (endpoint, worker) = gateway.dispatcher.locate_worker(asked, key, id)?;
        return Ok((endpoint, Some(worker)));
    }
    let by_prefix = || {
        Some(ConversationId::named(
            body.request.prefix.as_ref()?.as_bytes(),
        ))
    };
    let conversation = || named_conversation(headers).or_else(by_prefix);
    let side = snapshot.side_of(asked, target.model.as_deref(), conversation);

    // The SDK calls several times for one request, which has to keep its side while that can serve.
    let sdk = body.sdk.as_ref();
    let earlier = sdk.and_then(|sdk| gateway.vast.endpoint_of_earlier_call(sdk, key));
    let earlier = earlier.and_then(|name| {
        let mut sides = snapshot.with_linked_pools(vec![asked], key).into_iter();
        sides.find(|side| side.id == name)
    });
    let is_ready = |side: &Endpoint| side.read_pool(|pool, _| pool.has_ready_worker());
    let kept = earlier.filter(|earlier| is_ready(earlier) || !is_ready(side));
    Ok((kept.unwrap_or(side).clone(), None))
}

async fn answer(
    gateway: &Gateway,
    call: RouteCall<'_>,
    sdk: Option<&SdkFields>,
) -> Result<Answer, ApiError> {
    if let Some(sdk) = sdk {
        // The future is boxed so that other callers' futures stay small.
        let SdkAnswer { response, refusal } =
            Box::pin(gateway.vast.answer_route(&call, sdk)).await?;
        return Ok(Answer { response, refusal });
    }
    let dispatcher = &gateway.dispatcher;
    let mut request = dispatcher.slot_request_for(&call);
    let placement = dispatcher
        .reserve(&call, &mut request, OnRefusal::Charge)
        .await?;
    let ticket = dispatcher.issue_ticket(&call, &request.info, &placement);
    let mut response = Json(ticket).into_response();
    placement.add_origin_headers(response.headers_mut());
    Ok(Answer {
        response,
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

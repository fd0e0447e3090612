//! Reads a request to the proxy: checks its body, and finds its endpoint.

use std::{borrow::Cow, sync::Arc};

use axum::body::Body;
use http::{HeaderMap, Method, request::Parts};

use super::{
    named_conversation,
    proxy_path::{BY_NAME_PREFIX, ProxyPath},
    unknown_route::missing_route,
};
use crate::{
    config::{KeyConfig, values},
    dialect::{
        auxiliary::is_auxiliary,
        naming::refuse_adapter_fields,
        output_limit::likely_limit,
        prompt, public_api, reserved_fields, responses, tgi,
        unit_work::{Unit, takes_forms},
        usage_event::ask_for_usage,
    },
    engine::{check_route, read_worker_body},
    gateway::{
        Gateway,
        dispatch::{ProxyRequest, slot_request},
        endpoints::{ConfigSnapshot, Endpoint, Target},
    },
    http::request::{Caller, Principal, decompress},
    protocol::{
        error::{ApiError, Cause},
        ids::WorkerId,
        route::QueueOptions,
    },
    request::{
        Flow, RequestInfo,
        body::{BodyType, RequestBody},
        conversation::ConversationId,
    },
    routing::{Needs, SlotRequest},
};

/// A request that has been read and authorized.
pub struct Accepted {
    pub endpoint: Arc<Endpoint>,
    pub request: ProxyRequest,
}

impl Accepted {
    pub fn new(
        endpoint: Arc<Endpoint>,
        slot: SlotRequest,
        body: RequestBody,
        caller: &Caller,
    ) -> Self {
        let request = ProxyRequest {
            slot,
            body,
            caller: caller.clone(),
            on_assigned: None,
        };
        Self { endpoint, request }
    }
}

/// Reads the body of a request with a valid `key`, finds the endpoint and describes the request.
///
/// The body may be edited on the way: its `model` becomes the name of the model or of the endpoint
/// that is to answer, and with `ask_for_usage` a streamed chat or completion is made to ask for token
/// counts.
pub async fn accept(
    gateway: &Gateway,
    key: &KeyConfig,
    head: &Parts,
    path: &ProxyPath<'_>,
    body: Body,
    caller: &Caller,
) -> Result<Accepted, ApiError> {
    let snapshot = gateway.endpoints.snapshot();
    check_path(&snapshot, key, head, path)?;
    let mut reader = caller.body_reader(Principal::Key(key.name.clone()));
    let body = decompress(&mut reader, &head.headers, body, snapshot.max_body).await?;
    let named_route = path.route.unwrap_or_default();
    let body_type = BodyType::for_engine(head, takes_forms(named_route));
    let bytes = read_worker_body(
        &mut reader,
        named_route,
        &body_type,
        body,
        snapshot.max_body,
    )
    .await?;
    let body_bytes = bytes.len();
    let mut body = body_type.parse(bytes)?;
    let route = path
        .route
        .or(body.json().map(public_api::resolve_root))
        .unwrap_or_default();
    reader.keep_for(
        &key.name,
        body.field_names(),
        public_api::copies_of_prompt(route),
    )?;
    let mut stored_response = None;
    if let Some(object) = body.json() {
        reserved_fields::check(route, object)?;
        stored_response = responses::needed_id(route, object)?;
    }

    let mut named_model = body.model()?;
    let name = path.endpoint.or(named_model.as_deref());
    let (Target { endpoint, model }, required_worker) = match stored_response {
        Some(id) => locate_response(gateway, &snapshot, key, name, &id).await?,
        None => {
            let Target { endpoint, model } = choose_target(&snapshot, name, key)?;
            let conversation =
                || named_conversation(&head.headers).or_else(|| ConversationId::of(body.json()?));
            let endpoint = snapshot.side_of(endpoint, model.as_deref(), conversation);
            (Target { endpoint, model }, None)
        }
    };
    let settings = endpoint.settings();
    if settings.limits.service.is_some() {
        return Err(missing_route(route, Some(endpoint)));
    }
    if settings.limits.names.is_strict {
        refuse_adapter_fields(&body)?;
    }
    // The body's own name would reach the engine, which may not know an alias, or may have a model of
    // that name that this key may not use.
    let name = model.as_ref().unwrap_or(&endpoint.name);
    if named_model.as_deref() != Some(name) && (named_model.is_some() || model.is_some()) {
        body.set_model(name);
        named_model = Some((**name).into());
    }
    if let RequestBody::Json(object) = &mut body
        && settings.ask_for_usage
    {
        ask_for_usage(route, object)?;
    }

    let listed_route = public_api::listed_route(route);
    let mut info = RequestInfo {
        method: head.method.clone(),
        route: listed_route.map_or_else(|| route.to_owned().into(), Cow::from),
        model: named_model,
        body_bytes,
        ..gateway.dispatcher.new_request(key, Flow::Proxy, 0)
    };
    let mut needs = Needs {
        model,
        route: listed_route,
        ..Needs::default()
    };
    measure(&body, &mut info, &mut needs);
    let mut slot = slot_request(info, endpoint, key, queue_options(&head.headers)?);
    slot.needs = needs;
    slot.required_worker = required_worker;
    Ok(Accepted::new(endpoint.clone(), slot, body, caller))
}

/// Fills in a request's cost and its other sizes.
fn measure(body: &RequestBody, info: &mut RequestInfo, needs: &mut Needs) {
    let route = &*info.route;
    if let Some(unit) = Unit::of_route(route) {
        info.cost = unit.count_in(body);
        let documents = body.json().filter(|_| unit.has_prompt_tokens());
        info.prompt_tokens = documents.map_or(0, prompt::estimate_tokens);
        return;
    }
    let Some(body) = body.json() else {
        return;
    };
    info.cost = public_api::expected_output(route, body);
    if is_auxiliary(route) {
        return;
    }
    info.prompt_tokens = prompt::estimate_tokens(body);
    info.sequences = prompt::sequences(body);
    info.prefix = public_api::cacheable_prefix(route, body).for_model(needs.model.as_deref());
    // Each text of a batch has the context to itself, so there only the engine can tell what fits.
    if !public_api::is_embedding(route) && prompt::prompt_count(body) <= 1 {
        let output = likely_limit(body).unwrap_or(0);
        needs.likely_context = info.prompt_tokens.saturating_add(output);
    }
}

/// Refuses what the router has let through under a variable path: a route that an endpoint does not
/// have, or a method or query that the route does not take.
fn check_path(
    snapshot: &ConfigSnapshot,
    key: &KeyConfig,
    head: &Parts,
    path: &ProxyPath,
) -> Result<(), ApiError> {
    // What follows an endpoint's name was meant as a route, though it reads as part of a name.
    if let Some(name) = path.endpoint
        && !snapshot.by_model.contains_key(name)
        && let Some((known, endpoint)) = snapshot.by_model.iter().find(|(known, endpoint)| {
            let rest = name.strip_prefix(&***known);
            rest.is_some_and(|rest| rest.starts_with('/')) && key.may_use(&endpoint.name)
        })
        && !snapshot
            .resolve(name, key)
            .is_ok_and(|target| target.model.is_some())
    {
        let route = [&name[known.len()..], path.route.unwrap_or_default()].concat();
        return Err(missing_route(&route, Some(endpoint)));
    }
    let route = path.route.unwrap_or(tgi::PLAIN_PATH);
    if public_api::listed_route(route).is_some() && head.method == Method::POST {
        return Ok(());
    }
    check_route(&head.method, route)?;
    if head
        .uri
        .query()
        .is_some_and(|query| query.to_lowercase().contains("stream=true"))
    {
        let message =
            "a stored response cannot be streamed through usher; fetch it without `stream`";
        return Err(Cause::InvalidRequest.because(message));
    }
    Ok(())
}

/// Finds the endpoint that a request names. A request that names none gets the only endpoint that
/// its key may use.
fn choose_target<'a>(
    snapshot: &'a ConfigSnapshot,
    name: Option<&str>,
    key: &KeyConfig,
) -> Result<Target<'a>, ApiError> {
    if let Some(name) = name {
        return snapshot.resolve(name, key);
    }
    snapshot
        .only_endpoint_for(key)
        .map(Target::usual_model_of)
        .ok_or_else(|| {
            Cause::InvalidRequest.because(format!(
                "this key may use several endpoints, or none: name one as `model`, or call TGI's \
             routes under {BY_NAME_PREFIX}NAME; /v1/models lists them"
            ))
        })
}

/// Finds the endpoint that has a key's stored response, and the worker that the request must go to.
/// Without a `name`, every endpoint that the key may use is searched. So are the pools
/// that their splits and fallbacks lead to.
async fn locate_response<'a>(
    gateway: &Gateway,
    snapshot: &'a ConfigSnapshot,
    key: &KeyConfig,
    name: Option<&str>,
    id: &str,
) -> Result<(Target<'a>, Option<WorkerId>), ApiError> {
    let (asked, model) = match name.map(|name| snapshot.resolve(name, key)).transpose()? {
        Some(Target { endpoint, model }) => (vec![endpoint], model),
        None => (snapshot.endpoints_for(key).collect(), None),
    };
    let asked_count = asked.len();
    let mut pools = snapshot.with_linked_pools(asked, key);
    let mut linked = pools.split_off(asked_count);
    linked.retain(|pool| model.as_deref().is_none_or(|model| pool.has_model(model)));
    pools.extend(linked);
    // The future is boxed so that other requests' futures stay small.
    let located = Box::pin(gateway.dispatcher.locate_response(&pools, &key.name, id));
    let (endpoint, worker) = located.await?;
    Ok((Target { endpoint, model }, worker))
}

/// Reads the priority and the longest wait that a client asks for in its headers.
pub fn queue_options(headers: &HeaderMap) -> Result<QueueOptions, ApiError> {
    Ok(QueueOptions {
        priority: parse_header(headers, "x-usher-priority", values::priority)?,
        max_wait: parse_header(headers, "x-usher-max-wait", values::duration)?,
    })
}

pub fn parse_header<T>(
    headers: &HeaderMap,
    name: &str,
    parse: fn(&str) -> Result<T, String>,
) -> Result<Option<T>, ApiError> {
    let Some(value) = headers.get(name) else {
        return Ok(None);
    };
    match parse(value.to_str().unwrap_or_default()) {
        Ok(value) => Ok(Some(value)),
        Err(reason) => Err(Cause::InvalidRequest.because(format!("the header {name}: {reason}"))),
    }
}

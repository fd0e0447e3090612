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
        auxiliary::is_auxiliary, ollama::DEFAULT_TAG, prompt, public_api, reserved_fields,
        responses, tgi, usage_event::ask_for_usage,
    },
    engine::{check_route, read_worker_body},
    gateway::{
        Gateway,
        dispatch::{ProxyRequest, slot_request},
        endpoints::{ConfigSnapshot, Endpoint},
    },
    http::request::{Caller, Principal, decompress},
    json::Object,
    protocol::{
        error::{ApiError, Cause},
        ids::WorkerId,
        route::QueueOptions,
    },
    request::{Flow, RequestInfo, conversation::ConversationId},
};

/// A request that has been read and authorized.
pub struct Accepted {
    pub endpoint: Arc<Endpoint>,
    pub request: ProxyRequest,
}

/// Reads the body of a request with a valid `key`, finds the endpoint and describes the request.
///
/// The body may be edited on the way: an endpoint that the path names or a split chooses replaces
/// its `model`, and with `ask_for_usage` a streamed chat or completion is made to ask for token
/// counts.
pub async fn accept(
    gateway: &Gateway,
    key: Arc<KeyConfig>,
    head: &Parts,
    path: &ProxyPath<'_>,
    body: Body,
    caller: &Caller,
) -> Result<Accepted, ApiError> {
    let snapshot = gateway.endpoints.snapshot();
    check_path(&snapshot, &key, head, path)?;
    let mut reader = caller.body_reader(Principal::Key(key.name.clone()));
    let body = decompress(&mut reader, &head.headers, body, snapshot.max_body).await?;
    let named_route = path.route.unwrap_or_default();
    let bytes = read_worker_body(&mut reader, named_route, body, snapshot.max_body).await?;
    let body_bytes = bytes.len();
    let mut body = Object::parse(bytes)?;
    let route = path
        .route
        .unwrap_or_else(|| public_api::resolve_root(&body));
    reader.keep_for(&key.name, &body, public_api::copies_of_prompt(route))?;
    reserved_fields::check(route, &body)?;

    let mut model = body.get::<Box<str>>("model", "a string")?;
    let name = path.endpoint.or(model.as_deref());
    let name = name.map(|name| offered_name(&snapshot, name));
    let (endpoint, required_worker) = match responses::needed_id(route, &body)? {
        Some(id) => locate_response(gateway, &snapshot, &key, name, &id).await?,
        None => {
            let asked = choose_endpoint(&snapshot, name, &key)?;
            let conversation =
                || named_conversation(&head.headers).or_else(|| ConversationId::of(&body));
            (snapshot.side_of(asked, name, conversation), None)
        }
    };
    // After a split, the name of the endpoint that was asked for would mean nothing to the worker.
    let name = name.map(|name| match snapshot.endpoints.get(name) {
        Some(_) => &*endpoint.name,
        None => name,
    });
    if let Some(name) = name
        && model.as_deref().is_some_and(|asked| asked != name)
    {
        // The body's name would reach the engine, which may have a model of that name that this
        // key may not use.
        body.set("model", name);
        model = Some(name.into());
    }
    if endpoint.settings().ask_for_usage {
        ask_for_usage(route, &mut body)?;
    }

    let cost = public_api::expected_output(route, &body);
    let mut info = RequestInfo {
        method: head.method.clone(),
        route: static_if_listed(route),
        model,
        body_bytes,
        ..gateway.dispatcher.new_request(&key, Flow::Proxy, cost)
    };
    if !is_auxiliary(route) {
        info.prompt_tokens = prompt::estimate_tokens(&body);
        info.sequences = prompt::sequences(&body);
        info.prefix = public_api::cacheable_prefix(route, &body);
    }
    let mut slot = slot_request(info, endpoint, &key, queue_options(&head.headers)?);
    slot.required_worker = required_worker;
    Ok(Accepted {
        endpoint: endpoint.clone(),
        request: ProxyRequest {
            slot,
            body,
            caller: caller.clone(),
            on_assigned: None,
        },
    })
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
        && let Some(known) = snapshot.names_for(key).into_iter().find(|known| {
            name.strip_prefix(known)
                .is_some_and(|rest| rest.starts_with('/'))
        })
    {
        let route = [&name[known.len()..], path.route.unwrap_or_default()].concat();
        return Err(missing_route(
            &route,
            snapshot.by_model.get(known).map(Arc::as_ref),
        ));
    }
    let route = path.route.unwrap_or(tgi::PLAIN_PATH);
    if public_api::PROXY_ROUTES.contains(&route) && head.method == Method::POST {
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

/// Returns the name under which the gateway offers what a client has asked for. Ollama's clients
/// may add its default tag to a name.
fn offered_name<'a>(snapshot: &ConfigSnapshot, asked: &'a str) -> &'a str {
    match asked.strip_suffix(DEFAULT_TAG) {
        Some(untagged)
            if !snapshot.by_model.contains_key(asked)
                && snapshot.by_model.contains_key(untagged) =>
        {
            untagged
        }
        _ => asked,
    }
}

/// Returns a route without copying it, unless it holds the id of a stored response.
fn static_if_listed(route: &str) -> Cow<'static, str> {
    match public_api::PROXY_ROUTES
        .into_iter()
        .find(|listed| *listed == route)
    {
        Some(listed) => listed.into(),
        None => route.to_owned().into(),
    }
}

/// Finds the endpoint that a request names. A request that names none gets the only endpoint that
/// its key may use.
fn choose_endpoint<'a>(
    snapshot: &'a ConfigSnapshot,
    name: Option<&str>,
    key: &KeyConfig,
) -> Result<&'a Arc<Endpoint>, ApiError> {
    if let Some(name) = name {
        return snapshot.endpoint_for(name, key);
    }
    snapshot.only_endpoint_for(key).ok_or_else(|| {
        Cause::InvalidRequest.because(format!(
            "this key may use several endpoints, or none: name one as `model`, or call TGI's \
             routes under {BY_NAME_PREFIX}NAME; /v1/models lists them"
        ))
    })
}

/// Finds the endpoint that has a key's stored response, and the worker that the request must go to.
/// Without a `name`, every endpoint that the key may use is searched. So are the endpoints
/// that their splits lead to.
async fn locate_response<'a>(
    gateway: &Gateway,
    snapshot: &'a ConfigSnapshot,
    key: &KeyConfig,
    name: Option<&str>,
    id: &str,
) -> Result<(&'a Arc<Endpoint>, Option<WorkerId>), ApiError> {
    let endpoints = match name {
        Some(name) => vec![snapshot.endpoint_for(name, key)?],
        None => snapshot.endpoints_for(key).collect(),
    };
    let asked_count = endpoints.len();
    let mut endpoints = snapshot.with_split_targets(endpoints);
    let mut targets = endpoints.split_off(asked_count);
    targets.retain(|target| snapshot.may_answer(target, name));
    endpoints.extend(targets);
    // The future is boxed so that other requests' futures stay small.
    Box::pin(
        gateway
            .dispatcher
            .locate_response(&endpoints, &key.name, id),
    )
    .await
}

/// Reads the priority and the longest wait that a client asks for in its headers.
fn queue_options(headers: &HeaderMap) -> Result<QueueOptions, ApiError> {
    Ok(QueueOptions {
        priority: parse_header(headers, "x-usher-priority", values::priority)?,
        max_wait: parse_header(headers, "x-usher-max-wait", values::duration)?,
    })
}

fn parse_header<T>(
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

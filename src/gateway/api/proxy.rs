//! The proxy: the routes of OpenAI, Anthropic and TGI (Hugging Face's Text Generation Inference),
//! answered by a worker that the gateway picks.

use std::sync::Arc;

use axum::{
    Extension, Router,
    body::Body,
    extract::{Request, State},
    response::{IntoResponse, Response},
    routing::post,
};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, request::Parts};

use super::api_key;
use crate::{
    config::{KeyConfig, values},
    dialect::{prompt, public_api},
    gateway::{
        Gateway,
        dispatch::{ProxyRequest, slot_request},
        endpoints::{ConfigSnapshot, Endpoint},
    },
    http::request::{Caller, read_body},
    json::Object,
    protocol::{
        error::{ApiError, Cause},
        route::QueueOptions,
    },
    request::{Flow, RequestInfo},
};

/// TGI's clients name no model, so every route is also served under this prefix and an endpoint's
/// name.
const BY_NAME_PREFIX: &str = "/models/";

pub fn router() -> Router<Arc<Gateway>> {
    let mut router = Router::new();
    for path in public_api::PROXY_ROUTES
        .into_iter()
        .chain(["/", "/models/{*endpoint}"])
    {
        router = router.route(path, post(proxy));
    }
    router
}

/// A request that has been read and authorized.
struct Accepted<'a> {
    endpoint: &'a Arc<Endpoint>,
    request: ProxyRequest,
    /// Whether the reply goes in a JSON list of one, as TGI answers a request to `/` that does not
    /// stream.
    wraps_reply_in_list: bool,
}

/// What a request's path says.
#[derive(Debug, PartialEq)]
struct ProxyPath<'a> {
    /// The endpoint that the path names, if it is under [`BY_NAME_PREFIX`].
    endpoint: Option<&'a str>,
    /// The inference route, or `None` for the root, where the body's `stream` field chooses between
    /// TGI's two routes.
    route: Option<&'static str>,
}

async fn proxy(
    State(gateway): State<Arc<Gateway>>,
    Extension(caller): Extension<Caller>,
    request: Request,
) -> Result<Response, ApiError> {
    let (head, body) = request.into_parts();
    let snapshot = gateway.endpoints.snapshot();
    let accepted = match accept(&gateway, &snapshot, &head, body, caller).await {
        Ok(accepted) => accepted,
        Err(error) => {
            gateway
                .unknown_endpoint_counters
                .proxied
                .record(Some(error.cause));
            return Err(error);
        }
    };
    let result = gateway
        .dispatcher
        .proxy(accepted.endpoint, accepted.request)
        .await;
    let refusal = result.as_ref().err().map(|error| error.cause);
    accepted.endpoint.counters.outcomes.proxied.record(refusal);

    let response = result?.into_response();
    if accepted.wraps_reply_in_list && response.status().is_success() {
        return Ok(response.map(wrap_in_list));
    }
    Ok(response)
}

/// Checks the key, reads the body, finds the endpoint and describes the request.
///
/// The body may be edited on the way: an endpoint named in the path replaces its `model`, and with
/// `ask_for_usage` a streamed chat or completion is made to ask for token counts.
async fn accept<'a>(
    gateway: &Gateway,
    snapshot: &'a ConfigSnapshot,
    head: &Parts,
    body: Body,
    caller: Caller,
) -> Result<Accepted<'a>, ApiError> {
    // The key is checked first, so that a stranger's body takes no memory.
    let key = gateway.api_keys.authenticate(api_key(&head.headers))?;
    let bytes = read_body(body, snapshot.max_body).await?;
    let body_bytes = bytes.len();
    let mut body = Object::parse(bytes)?;

    let target = ProxyPath::of(head.uri.path());
    let mut model = body.get::<Box<str>>("model", "a string")?;
    let endpoint = choose_endpoint(snapshot, target.endpoint.or(model.as_deref()), &key)?;
    if let Some(name) = target.endpoint
        && model.is_some()
    {
        // The body's name would reach the engine, which may have a model of that name that this
        // key may not use.
        body.set("model", name);
        model = Some(name.into());
    }
    let route = target
        .route
        .unwrap_or_else(|| public_api::resolve_root(&body));
    if endpoint.settings().ask_for_usage {
        public_api::ask_for_usage(route, &mut body)?;
    }

    let cost = public_api::expected_output(route, &body);
    let info = RequestInfo {
        route: route.into(),
        model,
        prompt_tokens: prompt::estimate_tokens(&body),
        body_bytes,
        prefix: public_api::cacheable_prefix(route, &body),
        ..gateway.dispatcher.new_request(&key, Flow::Proxy, cost)
    };
    let slot = slot_request(info, endpoint, &key, queue_options(&head.headers)?);
    Ok(Accepted {
        endpoint,
        wraps_reply_in_list: target.route.is_none() && body.peek("stream") != Some(true),
        request: ProxyRequest { slot, body, caller },
    })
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

impl<'a> ProxyPath<'a> {
    fn of(path: &'a str) -> Self {
        let mut routes = public_api::PROXY_ROUTES.into_iter();
        let Some(rest) = path.strip_prefix(BY_NAME_PREFIX) else {
            return Self {
                endpoint: None,
                route: routes.find(|route| *route == path),
            };
        };
        // An endpoint's name may contain slashes, so the route is matched at the path's end.
        let rest = rest.trim_end_matches('/');
        let route = routes.find(|route| rest.ends_with(route));
        Self {
            endpoint: rest.strip_suffix(route.unwrap_or_default()),
            route,
        }
    }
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

fn wrap_in_list(body: Body) -> Body {
    let bracket = |text: &'static str| stream::iter([Ok(Bytes::from(text))]);
    Body::from_stream(
        bracket("[")
            .chain(body.into_data_stream())
            .chain(bracket("]")),
    )
}

#[cfg(test)]
mod tests {
    use super::ProxyPath;

    #[test]
    fn a_path_names_an_endpoint_a_route_or_both() {
        for (path, endpoint, route) in [
            ("/", None, None),
            ("/v1/completions", None, Some("/v1/completions")),
            ("/models/org/llm/", Some("org/llm"), None),
            (
                "/models/org/llm/generate",
                Some("org/llm"),
                Some("/generate"),
            ),
        ] {
            assert_eq!(ProxyPath::of(path), ProxyPath { endpoint, route });
        }
    }
}

//! The proxy: the routes of OpenAI, Anthropic, Ollama and TGI (Hugging Face's Text Generation
//! Inference), and those of HTTP services, answered by a worker that the gateway picks.

use std::{sync::Arc, time::Instant};

use axum::{
    Extension, Router,
    body::Body,
    extract::{Request, State},
    response::Response,
    routing::{any, get, post},
};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tokio::sync::oneshot;

use super::{
    authenticate, early_refusal, key_limits,
    proxy_path::ProxyPath,
    proxy_request::{Accepted, accept},
    service_request::{self, ServicePath},
    unknown_route::unknown_route,
};
use crate::{
    dialect::public_api,
    engine::{Reply, Responder},
    gateway::Gateway,
    http::request::Caller,
    protocol::error::ApiError,
};

pub fn router() -> Router<Arc<Gateway>> {
    let mut router = Router::new()
        .route("/", post(proxy))
        .route("/models/{*endpoint}", any(proxy))
        .route(
            "/v1/responses/{id}",
            get(proxy).delete(proxy).post(unknown_route),
        )
        .route("/v1/responses/{id}/cancel", post(proxy));
    for path in public_api::proxy_routes() {
        router = router.route(path, post(proxy));
    }
    router
}

async fn proxy(
    State(gateway): State<Arc<Gateway>>,
    Extension(caller): Extension<Caller>,
    request: Request,
) -> Response {
    let arrived = Instant::now();
    let (head, body) = request.into_parts();
    let path = ProxyPath::of(head.uri.path());
    let refuse = |key, error: ApiError| {
        let counters = &gateway.unknown_endpoint_counters;
        counters.proxied.record(Some(error.cause));
        early_refusal::record(&gateway, &caller, key, arrived, &error);
        Responder::new(path.route.unwrap_or_default()).respond(Err(error))
    };
    // The key is checked first, so that a stranger's body takes no memory.
    let key = match authenticate(&gateway, &caller, &head.headers) {
        Ok(key) => key,
        Err(error) => return refuse(None, error),
    };
    let accepted = match ServicePath::of(&gateway, head.uri.path()) {
        // The future is boxed so that other requests' futures stay small.
        Some(path) => {
            Box::pin(service_request::accept(
                &gateway, &key, &head, path, body, &caller,
            ))
            .await
        }
        None => accept(&gateway, &key, &head, &path, body, &caller).await,
    };
    let mut response = match accepted {
        Ok(accepted) => answer(gateway.clone(), &path, accepted).await,
        Err(error) => refuse(Some(&key.name), error),
    };
    key_limits::add_headers(&gateway, &key.name, &mut response);
    response
}

async fn answer(gateway: Arc<Gateway>, path: &ProxyPath<'_>, mut accepted: Accepted) -> Response {
    let route = &accepted.request.slot.info.route;
    let responder = Responder::new(route);
    let json = accepted.request.body.json();
    if !json.is_some_and(|body| public_api::expects_event_stream(route, body)) {
        // TGI answers a request to `/` that does not stream with a JSON list of one.
        let wraps_reply =
            path.route.is_none() && json.is_some_and(|body| body.peek("stream") != Some(true));
        // The future is boxed because it takes kilobytes, and axum copies this handler's twice.
        let response = responder.respond(Box::pin(dispatch(gateway, accepted)).await);
        if wraps_reply && response.status().is_success() {
            return response.map(wrap_in_list);
        }
        return response;
    }

    let (keep_alive, keep_alive_in_queue) = {
        let settings = accepted.endpoint.settings();
        (settings.limits.keep_alive, settings.keep_alive_in_queue)
    };
    let (on_assigned, assigned) = oneshot::channel();
    accepted.request.on_assigned = Some(on_assigned);
    let may_begin = async {
        if !keep_alive_in_queue {
            let _ = assigned.await;
        }
    };
    responder
        .with_keep_alive(keep_alive)
        .respond_when_due(Box::pin(dispatch(gateway, accepted)), may_begin)
        .await
}

async fn dispatch(gateway: Arc<Gateway>, accepted: Accepted) -> Result<Reply, ApiError> {
    let Accepted { endpoint, request } = accepted;
    gateway.dispatcher.proxy(&endpoint, request).await
}

fn wrap_in_list(body: Body) -> Body {
    let bracket = |text: &'static str| stream::iter([Ok(Bytes::from(text))]);
    Body::from_stream(
        bracket("[")
            .chain(body.into_data_stream())
            .chain(bracket("]")),
    )
}

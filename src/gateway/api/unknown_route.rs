//! The 404 for a route that the gateway does not have, which names the routes that it does.

use std::{sync::Arc, time::Instant};

use axum::{
    Extension,
    extract::State,
    response::{IntoResponse, Response},
};
use http::{HeaderMap, Uri};

use super::{authenticate, early_refusal, proxy_path::BY_NAME_PREFIX};
use crate::{
    dialect::public_api::{listed_route, proxy_routes},
    engine::Responder,
    gateway::{Gateway, endpoints::Endpoint},
    http::{request::Caller, server::no_such_route},
    protocol::{backend::Backend, error::ApiError, status::STATUS_PATH},
};

pub async fn unknown_route(
    State(gateway): State<Arc<Gateway>>,
    Extension(caller): Extension<Caller>,
    uri: Uri,
    headers: HeaderMap,
) -> Response {
    let path = uri.path();
    if matches!(path, "/metrics" | STATUS_PATH) {
        return no_such_route(path, "that is on the admin address (admin_listen)").into_response();
    }
    let snapshot = gateway.endpoints.snapshot();
    let key = authenticate(&gateway, &caller, &headers).ok();
    let endpoint = key.as_ref().and_then(|key| snapshot.only_endpoint_for(key));
    let error = missing_route(path, endpoint.map(Arc::as_ref));
    if let Some(key) = &key {
        early_refusal::record(&gateway, &caller, Some(&key.name), Instant::now(), &error);
    }
    Responder::new(path).respond(Err(error))
}

/// Makes the error for `route`. It lists the routes of `endpoint` if that is known, and otherwise
/// all that the proxy has.
pub fn missing_route(route: &str, endpoint: Option<&Endpoint>) -> ApiError {
    let service = endpoint.and_then(|endpoint| endpoint.settings().limits.service.clone());
    if let Some((endpoint, service)) = endpoint.zip(service) {
        let name = &endpoint.name;
        let routes = service.describe_routes();
        let hint =
            format!("`{name}` is an HTTP service, with {routes} under {BY_NAME_PREFIX}{name}");
        return no_such_route(route, &hint);
    }
    let served = match endpoint {
        Some(endpoint) => format!(
            "`{}` serves {}",
            endpoint.name,
            routes_of(endpoint).join(", ")
        ),
        None => format!(
            "the proxy serves {}",
            proxy_routes().collect::<Vec<_>>().join(", ")
        ),
    };
    let is_known = |path: &str| listed_route(path).is_some() || path == "/v1/models";
    let advice = if is_known(&format!("/v1{route}")) {
        "OpenAI clients need a base URL that ends in /v1; "
    } else if route.strip_prefix("/v1").is_some_and(is_known) {
        "this client needs a base URL without /v1; "
    } else {
        ""
    };
    no_such_route(
        route,
        &format!("{advice}{served}, and /route/ gives out tickets"),
    )
}

/// Lists the proxy's routes that any of an endpoint's engines has, or all if it has no engine yet.
fn routes_of(endpoint: &Endpoint) -> Vec<&'static str> {
    let backends: Vec<Backend> = endpoint.read_pool(|pool, _| {
        let is_in_pool = |backend: &Backend| {
            pool.engines()
                .any(|engine| engine.backend == backend.name())
        };
        Backend::ALL.into_iter().filter(is_in_pool).collect()
    });
    let served: Vec<_> = backends
        .iter()
        .flat_map(|backend| backend.served_paths(None))
        .collect();
    proxy_routes()
        .filter(|route| served.is_empty() || served.iter().any(|path| path == route))
        .collect()
}

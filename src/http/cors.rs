//! CORS: lets web pages from the configured origins call a gateway or a sidecar.

use std::time::Duration;

use axum::Router;
use http::{Method, header::RETRY_AFTER};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use super::{FALLBACK, RATE_LIMIT_HEADERS, REQUEST_ID, WORKER, error_response::wrong_method};
use crate::config::CorsOrigin;

/// How long a browser may cache the answer to a preflight request.
const PREFLIGHT_MAX_AGE: Duration = Duration::from_secs(3600);

/// Wraps `router` so that pages from `origins` may call it. With no origins, it is left as it is.
///
/// Cookies are never allowed, since usher has no use for them.
pub fn allow(origins: &[CorsOrigin], router: Router) -> Router {
    if origins.is_empty() {
        return router;
    }
    // Any requested header is allowed by name, because SDKs send headers of their own and a
    // wildcard would not cover `Authorization`.
    let layer = CorsLayer::new()
        .allow_origin(allowed_origins(origins))
        .allow_methods([
            Method::GET,
            Method::POST,
            Method::PUT,
            Method::PATCH,
            Method::DELETE,
        ])
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers(
            [
                &[REQUEST_ID, RETRY_AFTER, FALLBACK, WORKER],
                RATE_LIMIT_HEADERS.as_flattened(),
            ]
            .concat(),
        )
        .max_age(PREFLIGHT_MAX_AGE);
    // The outer router makes the layer run before routing. The server's own JSON answer to a wrong
    // method reaches only the outer router, so that answer is set on the inner one here.
    Router::new()
        .fallback_service(router.method_not_allowed_fallback(wrong_method))
        .layer(layer)
}

fn allowed_origins(origins: &[CorsOrigin]) -> AllowOrigin {
    let mut listed = Vec::new();
    for origin in origins {
        match origin {
            CorsOrigin::Any => return AllowOrigin::any(),
            CorsOrigin::Exactly(origin) => listed.push(origin.clone()),
        }
    }
    AllowOrigin::list(listed)
}

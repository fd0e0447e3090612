//! Lets web pages of the configured origins call a gateway or a sidecar.

use std::time::Duration;

use axum::Router;
use http::{Method, header::RETRY_AFTER};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use super::REQUEST_ID;
use crate::config::Origin;

/// Cookies are never allowed: usher has no use for them.
pub fn allow(origins: &[Origin], router: Router) -> Router {
    let exact = origins.iter().map(|origin| match origin {
        Origin::Any => None,
        Origin::Exactly(origin) => Some(origin.clone()),
    });
    let origins = match exact.collect::<Option<Vec<_>>>() {
        Some(origins) if origins.is_empty() => return router,
        Some(origins) => AllowOrigin::list(origins),
        None => AllowOrigin::any(),
    };
    // SDKs send headers of their own, and a wildcard would not cover Authorization.
    let layer = CorsLayer::new()
        .allow_origin(origins)
        .allow_methods([Method::GET, Method::POST])
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([REQUEST_ID, RETRY_AFTER])
        .max_age(Duration::from_secs(3600));
    Router::new()
        .fallback_service(router.method_not_allowed_fallback(super::server::wrong_method))
        .layer(layer)
}

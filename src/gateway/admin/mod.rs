//! The routes on the admin address, which serves operators, the dashboard and Prometheus.
//!
//! A handler reads its request, calls the component that does the work, and turns the result into
//! HTTP. Its `#[utoipa::path]` attribute gives its method and path, both to the router and to the
//! OpenAPI document. A handler's doc comment is published in that document too.

mod dashboard;
mod drain;
mod guard;
mod key_rotation;
mod key_schemas;
mod key_settings;
mod keys;
mod monitoring;
mod openapi;
mod query;
mod refusals;
mod requests;
mod rollouts;
mod signing_keys;
mod usage;

use std::sync::Arc;

use axum::{Router, middleware::from_fn_with_state};
use http::Uri;
use utoipa_axum::{router::OpenApiRouter, routes};

use super::Gateway;
use crate::{http::server::no_such_route, protocol::error::ApiError};

pub fn router(gateway: Arc<Gateway>) -> Router {
    Router::from(documented_routes())
        .fallback(unknown_route)
        .layer(from_fn_with_state(gateway.clone(), guard::authorize))
        .with_state(gateway)
}

/// Returns every route, with its OpenAPI description. Handlers that share a path share a line.
fn documented_routes() -> OpenApiRouter<Arc<Gateway>> {
    OpenApiRouter::with_openapi(openapi::without_routes())
        .routes(routes!(monitoring::status))
        .routes(routes!(monitoring::history))
        .routes(routes!(requests::list))
        .routes(routes!(requests::explain))
        .routes(routes!(drain::drain, drain::undrain))
        .routes(routes!(rollouts::decide))
        .routes(routes!(keys::list, keys::create))
        .routes(routes!(
            keys::show,
            keys::update,
            keys::revoke,
            key_rotation::rotate
        ))
        .routes(routes!(usage::export))
        .routes(routes!(usage::spend))
        .routes(routes!(signing_keys::rotate))
        .routes(routes!(monitoring::metrics))
        .routes(routes!(openapi::document))
        .merge(dashboard::routes())
}

async fn unknown_route(uri: Uri) -> ApiError {
    let hint = "this is the admin address; /openapi.json lists its routes";
    no_such_route(uri.path(), hint)
}

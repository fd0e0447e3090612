//! Stands in for Vast serverless, for its SDK and for its stock workers. Nothing outside this module knows their ways.

mod account;
mod indexes;
mod keys;
mod route;
mod stock;

use std::{collections::HashMap, sync::Arc};

use axum::{
    Router,
    extract::State,
    response::IntoResponse,
    routing::{get, post},
};
use http::header::CONTENT_TYPE;
use parking_lot::Mutex;

use self::{indexes::Indexes, stock::Depot};
pub use self::{keys::VastKeys, route::Caller as SdkCaller};
use super::Gateway;
use crate::{config::Config, net::unix_ms};

pub struct Vast {
    keys: VastKeys,
    indexes: Mutex<Indexes>,
    /// For each endpoint that takes stock workers.
    depots: HashMap<Arc<str>, Depot>,
}

impl Vast {
    pub fn new(mut keys: VastKeys, config: &Config) -> Self {
        let depot = |endpoint: &crate::config::Endpoint| {
            Some((endpoint.name.clone(), Depot::new(endpoint.vast.clone()?, keys.for_workers.remove(&endpoint.name)?)))
        };
        let depots = config.endpoints.iter().filter_map(depot).collect();
        Self { keys, depots, indexes: Mutex::new(Indexes::new(rising_start())) }
    }
}

/// Where a count starts that has to stay above those of earlier starts. It fits a JSON number in any language.
fn rising_start() -> u64 {
    unix_ms() * 1000
}

pub fn router() -> Router<Arc<Gateway>> {
    Router::new()
        .route("/ca.pem", get(certificate))
        .route("/api/v0/endptjobs/", get(account::list))
        .route("/api/v0/endptjobs/{id}/", get(account::describe))
        .route("/get_endpoint_workers/", post(account::workers))
        .route("/vast/{*endpoint_and_route}", get(stock::public_key).post(stock::report))
        .route("/worker_status/", post(stock::misdirected))
        .route("/delete_requests/", post(stock::misdirected))
}

/// The SDK fetches it before its first call, even if nothing uses TLS.
async fn certificate(State(gateway): State<Arc<Gateway>>) -> impl IntoResponse {
    ([(CONTENT_TYPE, "application/x-pem-file")], gateway.vast.keys.authority.clone())
}

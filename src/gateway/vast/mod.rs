//! Stands in for Vast serverless, for its SDK and for its stock workers. Nothing outside this module knows their ways.

mod account;
mod indexes;
mod keys;
mod route;
mod stock;

use std::{collections::HashMap, sync::Arc};

use axum::{
    Router,
    routing::{get, post},
};

use parking_lot::Mutex;

pub use self::route::Caller as SdkCaller;
use self::{indexes::Indexes, keys::VastKeys, stock::Depot};
use super::Gateway;
use crate::{config::Config, http::unix_ms, store::Store};

pub struct Vast {
    keys: VastKeys,
    indexes: Mutex<Indexes>,
    /// For each endpoint that takes stock workers.
    depots: HashMap<Arc<str>, Depot>,
}

impl Vast {
    pub async fn load(store: &Store, config: &Config) -> anyhow::Result<Self> {
        let mut keys = VastKeys::load(store, config).await?;
        let depot = |endpoint: &crate::config::Endpoint| {
            Some((
                endpoint.name.clone(),
                Depot::new(
                    endpoint.vast.clone()?,
                    keys.for_workers.remove(&endpoint.name)?,
                ),
            ))
        };
        let depots = config.endpoints.iter().filter_map(depot).collect();
        Ok(Self {
            keys,
            depots,
            indexes: Mutex::new(Indexes::new(rising_start())),
        })
    }
}

/// Where a count starts that has to stay above those of earlier starts. It fits a JSON number in any language.
fn rising_start() -> u64 {
    unix_ms() * 1000
}

pub fn router() -> Router<Arc<Gateway>> {
    Router::new()
        .route("/api/v0/endptjobs/", get(account::list))
        .route("/api/v0/endptjobs/{id}/", get(account::describe))
        .route("/get_endpoint_workers/", post(account::workers))
        .route(
            "/vast/{*endpoint_and_route}",
            get(stock::public_key).post(stock::report),
        )
        .route("/worker_status/", post(stock::misdirected))
        .route("/delete_requests/", post(stock::misdirected))
}

//! Stands in for Vast serverless, for its Python SDK and for PyWorker, its own sidecar.
//!
//! Their protocols are all in this module. `/route/` hands the SDK's calls to
//! [`Vast::answer_route`]. To the rest of the gateway, a PyWorker looks like an engine without a
//! sidecar, which is reached through a `Transport` of its own.

mod account;
mod indexes;
mod keys;
mod pyworker;
mod route;

use std::{collections::HashMap, sync::Arc};

use axum::{
    Router,
    routing::{get, post},
};
use parking_lot::Mutex;

use self::{
    indexes::RequestIndexes,
    keys::RouteKeys,
    pyworker::{PyWorkers, routes},
};
pub use self::{
    keys::VastKeys,
    pyworker::PyWorkerRecord,
    route::{SdkAnswer, SdkFields},
};
use super::{
    dispatch::Dispatcher,
    endpoints::Endpoints,
    keys::ApiKeys,
    workers::{LaunchTokens, Registry},
};
use crate::{clock::unix_ms, transport::Connector};

/// What the Vast support uses of the rest of the gateway.
pub struct VastContext {
    pub api_keys: Arc<ApiKeys>,
    pub endpoints: Arc<Endpoints>,
    pub registry: Arc<Registry>,
    pub launch_tokens: Arc<LaunchTokens>,
    pub dispatcher: Arc<Dispatcher>,
    pub connector: Connector,
}

/// The state of the Vast support.
pub struct Vast {
    context: VastContext,
    route_keys: RouteKeys,
    indexes: Mutex<RequestIndexes>,
    /// The PyWorkers of each endpoint that has an `[endpoints.vast]` table, by the endpoint's name.
    /// A reload cannot change those tables of the config.
    pyworkers: HashMap<Arc<str>, Arc<PyWorkers>>,
}

impl Vast {
    pub fn new(context: VastContext, mut keys: VastKeys) -> Self {
        let mut pyworkers = HashMap::new();
        for endpoint in &context.endpoints.snapshot().config.endpoints {
            if let Some(settings) = &endpoint.vast
                && let Some(key) = keys.ticket_keys.remove(&endpoint.name)
            {
                let workers = PyWorkers::new(settings.clone(), key);
                pyworkers.insert(endpoint.name.clone(), Arc::new(workers));
            }
        }
        Self {
            context,
            route_keys: keys.route_keys,
            indexes: Mutex::new(RequestIndexes::new(counter_start())),
            pyworkers,
        }
    }

    /// Returns the routes that only the SDK and PyWorkers call, for the public address.
    pub fn router<S>(self: &Arc<Self>) -> Router<S> {
        Router::new()
            .route("/api/v0/endptjobs/", get(account::list_endpoints))
            .route("/api/v0/endptjobs/{id}/", get(account::describe_endpoint))
            .route("/get_endpoint_workers/", post(account::list_workers))
            .route(
                "/vast/{*endpoint_and_route}",
                get(routes::public_key).post(routes::report),
            )
            .route("/worker_status/", post(routes::endpoint_missing))
            .route("/delete_requests/", post(routes::endpoint_missing))
            .with_state(self.clone())
    }
}

/// Returns the first value of a counter that has to stay above its values before a restart.
///
/// This is the Unix time in microseconds, which no counter outruns, and which fits a JSON number in
/// any language.
fn counter_start() -> u64 {
    unix_ms() * 1000
}

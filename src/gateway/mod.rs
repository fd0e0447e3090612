//! The gateway: hands out tickets, proxies requests, keeps track of workers and scales them.
//!
//! It is made of components that each own their state. `setup.rs` builds them for
//! `startup.rs`, and `server.rs` runs and stops them. A component imports only those below it in this list:
//!
//! | module | job |
//! | --- | --- |
//! | `api`, `admin` | the handlers of the public and the admin address |
//! | `handover` | passes the gateway from one process to the next |
//! | `vast` | support for Vast serverless: its Python SDK, and PyWorker, its sidecar |
//! | `dispatch` | a request's life: its key's limits, the queue, attempts and tickets |
//! | `autoscaler` | starts and stops workers, as each endpoint's scaler decides |
//! | `cluster` | the other gateways, and which of them leads |
//! | `workers` | the registry of workers, and how they join and are reached |
//! | `endpoints` | the config, and each endpoint's pool |
//! | `requests` | what happens to each request, and the recent errors |
//! | `keys` | API keys, budgets, usage and signing keys |
//!
//! # Lock order
//!
//! Most locks are taken alone, and no synchronous lock is held across an `await`. Where a lock is
//! taken while another is held, the one on the left comes first:
//!
//! - Workers: an endpoint's table of PyWorkers or one worker's `departure`, then the registry's
//!   `verified_urls`, then the drain marks or one pool.
//! - PyWorkers: that table, then one worker's direct tickets, then its engine driver.
//! - Scaling: an endpoint's `ScalingState`, then its scaler, then the GPU allocator.
//! - Reloads: `reload_error`, then either one pool, or the API keys' `sources` and then one quota
//!   or the budgets.
//! - Requests: an endpoint's open requests, then its errors, its corrections, one quota or the
//!   budgets.
//! - The relay: a worker's `trusted_keys`, then its ticket verifier.
//! - Handovers: `borrowers`, then `unconfirmed`, then any of the locks above or the billing marks.
//!
//! No further lock is taken while a pool's is held, so no two pools are locked together. Nor is one
//! taken under the lock of a watch channel, of `LaunchTokens` or of a PyWorker's transport. Those
//! three may therefore be locked under any of the locks above.

mod admin;
mod api;
mod autoscaler;
mod background;
mod cluster;
mod dispatch;
mod endpoints;
mod handover;
mod index_bounds;
mod keys;
mod last_usage;
mod requests;
mod server;
mod setup;
mod startup;
mod store_errors;
#[cfg(test)]
mod testing;
mod ticks;
mod vast;
mod workers;

use std::{sync::Arc, time::Instant};

use parking_lot::Mutex;

use self::{
    cluster::Cluster,
    dispatch::Dispatcher,
    endpoints::Endpoints,
    handover::HandoverState,
    keys::{ApiKeys, KeyLoader, SigningKeys, UsageMeter},
    requests::{OutcomesByKey, RequestLog},
    store_errors::StoreErrors,
    vast::Vast,
    workers::{JoinCommands, Registry, Sidecars},
};
pub use self::{
    handover::{InvitationCode, tell_inviter_of_error},
    server::Server,
};
use crate::{
    config::Config,
    http::server::ConnectionStats,
    protocol::status::{EndpointStatus, GatewayStatus, Status},
    store::Store,
    telemetry::metrics::{Metrics, OutcomeCounters},
};

/// The components of a gateway, as its handlers and background tasks see them.
pub struct Gateway {
    /// The gateway's id, which its tickets name as their issuer.
    id: Arc<str>,
    api_keys: Arc<ApiKeys>,
    signing_keys: Arc<SigningKeys>,
    key_loader: KeyLoader,
    usage: Arc<UsageMeter>,
    requests: Arc<RequestLog>,
    /// Counts the requests that were refused before they had reached an endpoint.
    early_refusals: Mutex<OutcomesByKey>,
    endpoints: Arc<Endpoints>,
    registry: Arc<Registry>,
    sidecars: Sidecars,
    join_commands: JoinCommands,
    cluster: Arc<Cluster>,
    dispatcher: Arc<Dispatcher>,
    vast: Arc<Vast>,
    pub handover: HandoverState,
    /// The database. Only background tasks and the admin API wait for it.
    store: Store,
    store_errors: Arc<StoreErrors>,
    metrics: Arc<Metrics>,
    /// Counts the proxy's refusals before dispatch, such as for a wrong key, and the calls to
    /// `/route/` that are unreadable or name no known endpoint.
    unknown_endpoint_counters: OutcomeCounters,
    /// The connections to the public address.
    connections: ConnectionStats,
}

impl Gateway {
    /// Describes the gateway and all its endpoints, as `usher status` shows them.
    pub fn status(&self) -> Status {
        let snapshot = self.endpoints.snapshot();
        let early_refusals = self.early_refusals.lock().key_errors(Instant::now());
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            gateway: GatewayStatus {
                id: self.id.clone(),
                pid: Some(std::process::id()),
                role: self.cluster.role(Instant::now()),
                store_error: self.store_errors.first(),
                reload_error: self.endpoints.reload_error(),
                handover_error: self.handover.last_error(),
                peers: self.cluster.peers(),
                early_refusals,
                unknown_teams: self.api_keys.unknown_teams(),
            },
            endpoints: snapshot
                .endpoints
                .values()
                .map(|endpoint| EndpointStatus {
                    fallbacks: snapshot.fallback_statuses(endpoint),
                    join_command: self.join_command(&endpoint.name),
                    ..endpoint.status()
                })
                .collect(),
        }
    }

    /// Returns the shell command with which a machine joins an endpoint, if that has a join token.
    pub fn join_command(&self, endpoint: &str) -> Option<String> {
        let snapshot = self.endpoints.snapshot();
        snapshot.endpoints.get(endpoint)?.settings().join_token?;
        self.join_commands.for_endpoint(&snapshot.config, endpoint)
    }

    /// Saves this gateway's drains in the store, and applies those that other gateways have saved.
    async fn sync_drain_marks(&self) {
        let synced = self.registry.sync_drain_marks(&self.store).await;
        self.store_errors
            .record("read or save the drain marks", synced);
    }

    /// Switches to the config that has just been read. If it could not be read or cannot be
    /// applied, the old config stays and the status says why.
    pub fn reload(&self, config: anyhow::Result<Config>) {
        if self.handover.has_given_way() {
            return tracing::warn!(
                "no reload, since a new process is taking over; signal that one"
            );
        }
        let may_launch = || self.cluster.claim_right_to_launch(&self.store);
        self.endpoints.reload(config, may_launch);
        let body_memory = self.endpoints.snapshot().config.max_body_memory;
        self.connections.body_memory.set_limit(body_memory);
        // Leadership, the right to start and stop workers, is taken only after the new config is in
        // place. The old config may have no groups (kinds of worker to start), and under it the
        // autoscaler would stop every worker on record.
        if self.endpoints.snapshot().config.has_groups() {
            self.cluster.lead_by_file_lock();
        }
    }
}

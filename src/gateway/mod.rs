//! The gateway: hands out tickets, proxies requests, keeps track of workers, and relays to those that clients cannot reach.

mod accounts;
mod acquire;
mod admin;
mod authority;
mod bare;
mod chores;
mod cluster;
mod control;
mod dashboard;
mod directory;
mod endpoint;
mod fleet;
mod helm;
mod history;
mod members;
mod pace;
mod proxy;
mod public;
mod relay;
mod reload;
mod route;
mod search;
mod server;
mod signing;
mod usage;
mod vast;
mod watch;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::time::{Interval, MissedTickBehavior, interval};

pub use self::server::Server;
use self::{
    accounts::Accounts, authority::Authority, chores::Troubles, cluster::Cluster,
    directory::Directory, fleet::Roll, members::Members, pace::Pace, signing::Signing, vast::Vast,
};
use crate::{
    http::{server::ConnectionStats, unix_ms},
    protocol::{
        base_url::BaseUrl,
        error::{ApiError, Cause},
        status::{GatewayStatus, Status},
    },
    routing::TICK,
    store::Store,
    telemetry::metrics::{Doors, Metrics},
    ticket::ForwardClock,
};

fn every(period: Duration) -> Interval {
    let mut ticks = interval(period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}

pub struct Gateway {
    /// The `iss` of its tickets. It survives a restart, so requests that span one are still recorded.
    id: Arc<str>,
    /// New at each start. It names the rows of usage that this process writes.
    boot: u64,
    /// Where this machine reaches it, without TLS.
    local_url: BaseUrl,
    /// Replaced whole by a reload.
    directory: ArcSwap<Directory>,
    reload_error: Mutex<Option<String>>,
    /// No request waits for it, other than those of the admin API.
    store: Store,
    troubles: Troubles,
    cluster: Cluster,
    signing: Signing,
    authority: Authority,
    clock: ForwardClock,
    accounts: Arc<Accounts>,
    members: Members,
    pace: Pace,
    roll: Mutex<Roll>,
    /// Raised after anything in a sidecar's briefing has changed.
    briefing: AtomicU64,
    vast: Vast,
    tickets: AtomicU64,
    stopping: AtomicBool,
    metrics: Metrics,
    unrouted: Doors,
    crowd: ConnectionStats,
    /// Calls only the allowed addresses.
    http: crate::transport::Connector,
}

impl Gateway {
    pub fn status(&self) -> Status {
        let endpoints = self
            .directory()
            .endpoints
            .values()
            .map(|endpoint| endpoint.status())
            .collect();
        let gateway = GatewayStatus {
            id: self.id.clone(),
            role: self.role(),
            store_error: self.troubles.first(),
            reload_error: self.reload_error.lock().clone(),
            peers: self.cluster.peers(),
        };
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            gateway,
            endpoints,
        }
    }

    fn directory(&self) -> Arc<Directory> {
        self.directory.load_full()
    }

    fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Relaxed)
    }

    fn check_serving(&self) -> Result<(), ApiError> {
        if self.is_stopping() {
            return Err(Cause::NoRoom
                .because("this gateway is shutting down; try again")
                .retry_after(TICK));
        }
        Ok(())
    }

    fn brief_again(&self) {
        self.briefing.fetch_add(1, Ordering::Release);
    }

    fn now_ms(&self) -> u64 {
        self.clock.follow(unix_ms(), Instant::now())
    }
}

//! The gateway: hands out tickets, proxies requests, keeps track of workers, and relays to those that clients cannot reach.

mod accounts;
mod acquire;
mod admin;
mod control;
mod directory;
mod endpoint;
mod fleet;
mod members;
mod proxy;
mod public;
mod relay;
mod route;
mod vast;
mod watch;

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use sha2::{Digest as _, Sha256};
use tokio::{
    task::JoinSet,
    time::{MissedTickBehavior, interval},
};
use tokio_util::sync::CancellationToken;

use self::{accounts::Accounts, endpoint::Endpoint, fleet::Fleet, members::Members, vast::Vast};
pub use self::{fleet::Launcher, vast::VastKeys};
use crate::{
    config::Config,
    net::{client::guarded_client, cors, server::Listener, unix_ms},
    pool::Silence,
    telemetry::metrics::{Doors, Metrics, NO_ENDPOINT},
    ticket::{ForwardClock, Signer},
    wire::{
        base_url::BaseUrl,
        error::{ApiError, Cause},
        status::Status,
    },
};

const TICK: Duration = Duration::from_millis(100);

pub struct Gateway {
    config: Config,
    /// The `iss` of its tickets. It survives a restart, so requests that span one are still recorded.
    id: Arc<str>,
    /// New at each start. Tickets for the relay carry it, since the memory of spent ones is lost with the process.
    boot: u64,
    /// Where it listens, for a client that sent no usable `Host`.
    local_url: BaseUrl,
    signer: Signer,
    clock: Mutex<ForwardClock>,
    accounts: Arc<Accounts>,
    endpoints: BTreeMap<Arc<str>, Arc<Endpoint>>,
    /// The same, by every name that a client may ask for.
    by_model: BTreeMap<Arc<str>, Arc<Endpoint>>,
    max_body: usize,
    members: Members,
    vast: Vast,
    tickets: AtomicU64,
    stopping: AtomicBool,
    metrics: Metrics,
    unrouted: Doors,
    /// Calls only the allowed addresses.
    http: reqwest::Client,
}

/// A gateway that has its ports, and is ready to run.
pub struct Server {
    gateway: Arc<Gateway>,
    public: Listener,
    admin: Listener,
    fleets: Vec<Arc<Fleet>>,
}

impl Server {
    pub fn bind(
        config: Config,
        signing_seed: &[u8; 32],
        vast_keys: VastKeys,
        launcher: Option<Launcher>,
    ) -> anyhow::Result<Self> {
        config.check_addresses().map_err(anyhow::Error::msg)?;
        let public = Listener::bind(config.listen, "--listen")?;
        let admin = Listener::bind(config.admin_listen, "--admin-listen")?;
        let metrics = Metrics::new()?;
        let place = Sha256::digest(format!("{:?} {}", nix::unistd::gethostname(), public.address));
        let id: Arc<str> = format!("usher-{:02x}{:02x}{:02x}{:02x}", place[0], place[1], place[2], place[3]).into();
        let accounts = Arc::new(Accounts::new(&config.keys));
        let fleets = launcher.map(|launcher| launcher.fleets(&config, &public)).transpose()?.unwrap_or_default();
        let (mut endpoints, mut by_model) = (BTreeMap::new(), BTreeMap::new());
        for settings in &config.endpoints {
            let fleet = fleets.get(&settings.name).cloned();
            let endpoint = Arc::new(Endpoint::new(settings, id.clone(), accounts.clone(), &metrics, fleet));
            by_model
                .extend(settings.models.iter().chain([&settings.name]).map(|name| (name.clone(), endpoint.clone())));
            endpoints.insert(settings.name.clone(), endpoint);
        }
        let gateway = Gateway {
            max_body: config.endpoints.iter().map(|settings| settings.terms.max_body).max().unwrap_or(0),
            http: guarded_client(&config.worker_networks)?,
            unrouted: metrics.doors(NO_ENDPOINT),
            boot: rand::random(),
            local_url: public.local_url(),
            signer: Signer::new(signing_seed),
            clock: Mutex::new(ForwardClock::unset(Instant::now())),
            members: Members::default(),
            vast: Vast::new(vast_keys, &config),
            tickets: AtomicU64::new(0),
            stopping: AtomicBool::new(false),
            id,
            accounts,
            endpoints,
            by_model,
            metrics,
            config,
        };
        Ok(Self { gateway: Arc::new(gateway), public, admin, fleets: fleets.into_values().collect() })
    }

    pub fn url(&self) -> BaseUrl {
        self.public.local_url()
    }

    pub fn admin_url(&self) -> BaseUrl {
        self.admin.local_url()
    }

    pub fn gateway(&self) -> Arc<Gateway> {
        self.gateway.clone()
    }

    /// Serves until `stop`, and then until relayed requests have finished or `drain_timeout` is up.
    pub async fn run(self, stop: CancellationToken) {
        let Self { gateway, public, admin, fleets } = self;
        tracing::info!(listen = %public.address, admin = %admin.address, id = &*gateway.id, "the gateway is up");
        gateway.add_bare_workers();
        let fleets: JoinSet<_> = fleets.into_iter().map(|fleet| fleet.run(gateway.clone(), stop.clone())).collect();
        let close = CancellationToken::new();
        let overdue = async {
            stop.cancelled().await;
            tracing::info!("stopping once proxied and relayed requests have finished");
            gateway.stopping.store(true, Ordering::Relaxed);
            let deadline = tokio::time::Instant::now() + gateway.config.drain_timeout;
            // Launched workers report to the public address until they have drained.
            fleets.join_all().await;
            let last_tickets = async {
                gateway.relay_tickets_spent().await;
                close.cancel();
                std::future::pending::<()>().await;
            };
            let _ = tokio::time::timeout_at(deadline.max(tokio::time::Instant::now() + TICK), last_tickets).await;
        };
        // Metrics stay up while streams drain.
        let admin_stop = CancellationToken::new();
        let _stop_admin = admin_stop.drop_guard_ref();
        tokio::spawn(admin.serve(admin::router(gateway.clone()), admin_stop.clone()));
        let _stop_watchers = gateway.members.all_gone.drop_guard_ref();
        tokio::select! {
            () = public.serve(cors::allow(&gateway.config.cors_origins, public::router(gateway.clone())), close.clone()) => {}
            () = gateway.keep_time() => {}
            () = overdue => tracing::warn!("drain_timeout is up; cutting the requests that are left"),
        }
    }
}

impl Gateway {
    pub fn status(&self) -> Status {
        let endpoints = self.endpoints.values().map(|endpoint| endpoint.status()).collect();
        Status { version: env!("CARGO_PKG_VERSION").into(), endpoints }
    }

    fn check_serving(&self) -> Result<(), ApiError> {
        if self.stopping.load(Ordering::Relaxed) {
            return Err(Cause::NoRoom.because("this gateway is shutting down; try again").retry_after(TICK));
        }
        Ok(())
    }

    /// Returns once no ticket that points at this gateway reserves a slot any more.
    async fn relay_tickets_spent(&self) {
        while self
            .status()
            .endpoints
            .iter()
            .flat_map(|e| &e.workers)
            .any(|worker| worker.relayed && worker.reserved > 0)
        {
            tokio::time::sleep(TICK).await;
        }
    }

    fn now_ms(&self) -> u64 {
        let (mut clock, now) = (self.clock.lock(), Instant::now());
        clock.follow(unix_ms(), now);
        clock.unix_ms(now)
    }

    async fn keep_time(&self) {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            for silence in self.endpoints.values().flat_map(|endpoint| endpoint.with_pool(|pool, now| pool.tick(now))) {
                match silence {
                    Silence::Began(worker) => tracing::warn!(%worker, "unhealthy: its sidecar has stopped reporting"),
                    Silence::Lasted(worker) => self.members.remove(&worker, "it has been silent for a minute"),
                }
            }
            self.metrics.upkeep();
        }
    }
}

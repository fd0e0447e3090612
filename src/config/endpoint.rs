//! An endpoint's settings: how it queues and routes requests, and which workers it has besides the
//! ones that usher starts. A *bare engine* is a worker with no sidecar, which the gateway calls
//! itself. A *ticket* is the gateway's signed answer to `/route/`, with which a client calls a
//! worker directly.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use xxhash_rust::xxh3::xxh3_64;

use super::{
    engine::EngineSettings, fallback::Fallback, kubernetes::DiscoveryConfig,
    scaling::ScalingConfig, split::Split,
};
use crate::protocol::{
    control::EndpointLimits, ids::WorkerId, policy::Policy, secret::Digest, usage::TokenPrices,
};

/// The `stall_timeout` of a hosted API, unless its endpoint sets one. A model may reason for minutes
/// before it sends anything.
const HOSTED_STALL_TIMEOUT: Duration = Duration::from_secs(300);

/// One `[[endpoints]]` table: a named service with its own pool of workers.
#[derive(Debug, Clone)]
pub struct EndpointConfig {
    /// The endpoint's name, which OpenAI clients also ask for as `model`.
    pub name: Arc<str>,
    /// The digest of the token with which sidecars join. With `None`, the only sidecars that can
    /// join are those that usher itself started.
    pub join_token: Option<Digest>,
    /// Whether to leave the workers' prices out of tickets.
    pub hide_prices: bool,
    /// What usage is charged at. With `None` it is charged by the workers' time.
    pub token_prices: Option<TokenPrices>,
    /// The shares of this endpoint's conversations that other endpoints serve.
    pub split: Split,
    /// Where requests go that the pool cannot start in time or has failed, in order of preference.
    pub fallbacks: Vec<Fallback>,
    /// The most further workers that the proxy tries for a request that fails before its first
    /// output. The endpoint's retry budget may allow fewer.
    pub retries: u32,
    /// Whether a proxied stream that breaks off goes on at another worker.
    pub resume: bool,
    /// Whether the proxy asks the engine for token counts on every streamed chat or completion,
    /// and passes them on even to a client that did not ask. [`EndpointLimits::automatic_usage`] is
    /// what happens if the file does not set this.
    pub ask_for_usage: bool,
    /// Whether a stream also gets keep-alive comments while it waits for a worker.
    pub keep_alive_in_queue: bool,
    pub scheduling: SchedulingConfig,
    /// The limits that the endpoint's workers enforce, with its further names and any service.
    pub limits: EndpointLimits,
    /// The bare engines that the config lists by URL.
    pub workers: Vec<BareWorker>,
    /// The searches for Kubernetes pods to use as bare engines.
    pub discover: Vec<DiscoveryConfig>,
    pub scaling: ScalingConfig,
    /// The settings for PyWorkers (Vast.ai's own sidecars). `None` lets no PyWorker join.
    pub vast: Option<PyWorkerSettings>,
    /// Set if these are not the settings of a table in the file, but those of the pool in which one
    /// hosted fallback is the only worker.
    pub hosted: Option<Fallback>,
}

impl EndpointConfig {
    /// Makes an endpoint with the default settings and no workers.
    pub fn new(name: Arc<str>) -> Self {
        Self {
            name,
            join_token: None,
            hide_prices: false,
            token_prices: None,
            split: Split::default(),
            fallbacks: Vec::new(),
            retries: 2,
            resume: true,
            ask_for_usage: false,
            keep_alive_in_queue: false,
            scheduling: SchedulingConfig::default(),
            limits: EndpointLimits::default(),
            workers: Vec::new(),
            discover: Vec::new(),
            scaling: ScalingConfig::default(),
            vast: None,
            hosted: None,
        }
    }

    /// Lists the names that clients may ask for and that the config spells out: the endpoint's own,
    /// its `models`, and its aliases that are no patterns.
    pub fn exact_names(&self) -> impl Iterator<Item = &Arc<str>> {
        let names = &self.limits.names;
        let aliases = names.aliases.iter().filter(|alias| !alias.is_pattern());
        let aliases = aliases.map(|alias| &alias.0);
        [&self.name].into_iter().chain(&names.models).chain(aliases)
    }

    /// Returns the name that tells this pool from all others. Only for a hosted fallback is that not
    /// the endpoint's name.
    pub fn pool_id(&self) -> Arc<str> {
        match &self.hosted {
            Some(fallback) => fallback.pool_id(&self.name),
            None => self.name.clone(),
        }
    }

    /// Makes the settings of a pool for each hosted fallback.
    ///
    /// In such a pool the API is an ordinary bare engine, so requests to it are relayed, metered and
    /// billed like any others. The pool has the endpoint's name, under which their usage is recorded.
    pub fn hosted_pools(&self) -> impl Iterator<Item = Self> {
        self.fallbacks.iter().filter_map(|fallback| {
            let api = fallback.hosted()?;
            let suffix = xxh3_64(fallback.pool_id(&self.name).as_bytes());
            let worker = BareWorker {
                id: WorkerId::sanitized(&format!("fallback-{}", fallback.name)).with_suffix(suffix),
                price: 0.0,
                engine: EngineSettings {
                    url: api.url.clone(),
                    key: api.key.clone(),
                    model: Some(api.model.to_string()),
                    ..EngineSettings::new(&api.url)
                },
            };
            Some(Self {
                token_prices: Some(api.prices),
                resume: false,
                scheduling: SchedulingConfig {
                    eject: false,
                    ..self.scheduling
                },
                limits: EndpointLimits {
                    stall_timeout: self.limits.stall_timeout.or(Some(HOSTED_STALL_TIMEOUT)),
                    automatic_usage: true,
                    backend: None,
                    ..self.limits.clone()
                },
                workers: vec![worker],
                hosted: Some(fallback.clone()),
                ..Self::new(self.name.clone())
            })
        })
    }

    /// Lists the other endpoints that this one's split and fallbacks lead to.
    pub fn linked_endpoints(&self) -> impl Iterator<Item = &Arc<str>> {
        let fallbacks = self.fallbacks.iter().filter_map(Fallback::endpoint);
        self.split.endpoints().chain(fallbacks)
    }

    /// Returns the default id for the next entry of `workers`, such as `llama-1`.
    pub fn next_worker_id(&self) -> WorkerId {
        WorkerId::sanitized(&format!("{}-{}", self.name, self.workers.len() + 1))
    }
}

/// How an endpoint queues requests and assigns them to workers.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct SchedulingConfig {
    pub policy: Policy,
    /// For `cheapest`, how much later than on an idle worker a request may finish.
    ///
    /// For `balanced`, it shapes the soft limit on how long a request waits for a better worker
    /// while another is free. If the better worker has the prompt cached, that limit is at least
    /// this long. If it is merely faster, the limit is at most this long. See `routing::policy`.
    ///
    /// Under any policy, it is also the default of the scaler's `target_queue_time`.
    pub latency_target: Duration,
    /// The longest that a request may wait for a slot at the gateway. The workers get the same
    /// value in [`EndpointLimits`], for their own queues. A call to `/route/` waits at the gateway
    /// for 2.5 s at most.
    pub max_queue_time: Duration,
    /// The most requests that may wait in the endpoint's queue at the gateway. Its key in the file
    /// is `limits.waiting`.
    pub max_waiting: usize,
    /// The most bytes that the bodies of all waiting requests may take together. Its key in the
    /// file is `limits.waiting_bodies`.
    pub max_waiting_bytes: usize,
    /// How long an unused ticket reserves a slot, and a PyWorker's direct ticket may go unreported.
    pub ticket_hold: Duration,
    /// How long a sidecar may send no report and still get requests. The longest among the
    /// endpoints also delays the first use of a new signing key.
    pub report_timeout: Duration,
    /// Whether a worker may be ejected (given no requests until it recovers) for failing, hanging
    /// or slowing down on real requests. Even then, it is ejected only while another worker is
    /// ready. For failing or slowing down, that other worker must also be free of the same fault,
    /// and about half of the pool at most is ejected.
    pub eject: bool,
}

impl Default for SchedulingConfig {
    fn default() -> Self {
        Self {
            policy: Policy::Balanced,
            latency_target: Duration::from_secs(2),
            max_queue_time: EndpointLimits::default().max_queue_time,
            max_waiting: 10_000,
            max_waiting_bytes: 1 << 30,
            ticket_hold: Duration::from_secs(5),
            report_timeout: Duration::from_secs(4),
            eject: true,
        }
    }
}

/// An `[[endpoints.workers]]` table: an engine with no sidecar, which the gateway calls itself.
#[derive(Debug, Clone, PartialEq)]
pub struct BareWorker {
    pub id: WorkerId,
    /// The worker's price, in dollars per hour.
    pub price: f64,
    pub engine: EngineSettings,
}

/// An `[endpoints.vast]` table, which lets PyWorkers (Vast.ai's own sidecars) join an endpoint.
#[derive(Debug, Clone, PartialEq)]
pub struct PyWorkerSettings {
    /// The digest of the token with which PyWorkers join. `None` admits only those that usher
    /// itself started.
    pub master_token: Option<Digest>,
    /// The price of a worker that `prices` does not list, in dollars per hour. A worker that usher
    /// started has its group's price instead of either.
    pub price: f64,
    /// The prices of single workers in dollars per hour, by their `CONTAINER_ID`.
    pub prices: BTreeMap<u64, f64>,
    /// The number of requests that each worker runs at once. `None` means 64 for a PyWorker up to
    /// version 1.0, and no limit for a later one.
    pub slots: Option<u32>,
    /// The engines' name for the model, which replaces the endpoint's name in requests.
    pub model: Option<String>,
    /// Whether Vast's SDK gets tickets that a PyWorker itself accepts, so that its requests bypass
    /// the gateway. Such tickets never expire.
    pub direct_tickets: bool,
    /// Selects the key that signs tickets for PyWorkers. A new number makes a new key, which voids
    /// every direct ticket.
    pub key_version: u32,
}

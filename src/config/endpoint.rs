//! An endpoint: how it schedules its requests, and the workers that usher does not start.

use std::{collections::BTreeMap, str::FromStr, sync::Arc, time::Duration};

use super::{Discovery, EngineSettings, Scaling};
use crate::{
    protocol::{control::EndpointLimits, ids::WorkerId, secret::Digest},
    text::choose,
};

#[derive(Debug, Clone)]
pub struct Endpoint {
    pub name: Arc<str>,
    /// `None` lets no sidecar join.
    pub join_token: Option<Digest>,
    /// Keeps workers' prices out of tickets.
    pub hide_prices: bool,
    /// Further names that clients may ask for as `model`. They reach the engine unchanged.
    pub models: Vec<Arc<str>>,
    /// How many more workers the proxy may try for one request.
    pub retries: u32,
    /// Has the proxy ask for usage on streams that do not.
    pub ask_for_usage: bool,
    pub scheduling: Scheduling,
    pub terms: EndpointLimits,
    pub workers: Vec<BareWorker>,
    pub discover: Vec<Discovery>,
    pub scaling: Scaling,
    /// `None` lets none of Vast's stock workers join.
    pub vast: Option<PyWorkerSettings>,
}

impl Endpoint {
    pub fn new(name: Arc<str>) -> Self {
        Self {
            name,
            join_token: None,
            hide_prices: false,
            models: Vec::new(),
            retries: 2,
            ask_for_usage: false,
            scheduling: Scheduling::default(),
            terms: EndpointLimits::default(),
            workers: Vec::new(),
            discover: Vec::new(),
            scaling: Scaling::default(),
            vast: None,
        }
    }

    /// The name of the next bare worker, if it is given none.
    pub fn next_worker_id(&self) -> WorkerId {
        WorkerId::lossy(&format!("{}-{}", self.name, self.workers.len() + 1))
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Scheduling {
    pub policy: Policy,
    /// The delay from other requests that `cheapest` accepts, and the scale of any wait for a better worker.
    pub latency_target: Duration,
    pub max_queue_time: Duration,
    pub max_waiting: usize,
    /// The bodies of the waiting requests, together.
    pub max_waiting_bytes: usize,
    /// How long an unused ticket reserves capacity.
    pub ticket_hold: Duration,
    /// How long a sidecar may be silent and still get tickets.
    pub report_timeout: Duration,
    /// Whether real traffic can take a worker out.
    pub eject: bool,
}

impl Default for Scheduling {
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

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Policy {
    Balanced,
    Cheapest,
    LeastLoad,
    RoundRobin,
}

impl Policy {
    pub fn name(self) -> &'static str {
        match self {
            Self::Balanced => "balanced",
            Self::Cheapest => "cheapest",
            Self::LeastLoad => "least-load",
            Self::RoundRobin => "round-robin",
        }
    }
}

impl FromStr for Policy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        choose(
            "policy",
            text,
            &[
                Self::Balanced,
                Self::Cheapest,
                Self::LeastLoad,
                Self::RoundRobin,
            ],
            Self::name,
        )
    }
}

/// An engine that has no sidecar.
#[derive(Debug, Clone, PartialEq)]
pub struct BareWorker {
    pub id: WorkerId,
    pub price: f64,
    pub engine: EngineSettings,
}

/// Vast's own workers, in one endpoint.
#[derive(Debug, Clone, PartialEq)]
pub struct PyWorkerSettings {
    /// `None` admits only launched ones.
    pub master_token: Option<Digest>,
    pub price: f64,
    /// By `CONTAINER_ID`.
    pub prices: BTreeMap<u64, f64>,
    pub slots: Option<u32>,
    pub model: Option<String>,
    pub direct_tickets: bool,
    /// Another number is another key.
    pub key_version: u32,
}

//! The state of a pool, as the admin API tells it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    base_url::BaseUrl,
    ids::{LaunchId, WorkerId},
    scaling::ScalingStatus,
};

pub const STATUS_PATH: &str = "/api/status";

pub fn drain_path(worker: &str) -> String {
    format!("/api/workers/{worker}/drain")
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WorkerState {
    Starting,
    Ready,
    Draining,
    Stopped,
    #[serde(other)]
    Unhealthy,
}

impl WorkerState {
    pub const ALL: [Self; 5] = [
        Self::Starting,
        Self::Ready,
        Self::Draining,
        Self::Unhealthy,
        Self::Stopped,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Ready => "ready",
            Self::Draining => "draining",
            Self::Unhealthy => "unhealthy",
            Self::Stopped => "stopped",
        }
    }
}

/// A state, and why the worker is in it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Condition {
    pub state: WorkerState,
    pub reason: String,
}

impl Condition {
    pub const READY: Self = Self {
        state: WorkerState::Ready,
        reason: String::new(),
    };

    pub fn new(state: WorkerState, reason: impl Into<String>) -> Self {
        Self {
            state,
            reason: reason.into(),
        }
    }

    pub fn is_ready(&self) -> bool {
        self.state == WorkerState::Ready
    }
}

/// What was configured for an engine, or else found out from it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct EngineFacts {
    pub backend: String,
    pub model: Option<String>,
    pub slots: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub gateway: GatewayStatus,
    pub endpoints: Vec<EndpointStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GatewayStatus {
    pub id: Arc<str>,
    pub role: Role,
    /// Why the state cannot be read or written just now.
    pub store_error: Option<String>,
    /// Why the last reload was refused.
    pub reload_error: Option<String>,
    /// The other live gateways.
    pub peers: Vec<PeerStatus>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Its state is not shared.
    Alone,
    Leader,
    Follower,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PeerStatus {
    pub id: Arc<str>,
    pub url: Option<BaseUrl>,
    pub is_leader: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct EndpointStatus {
    pub name: String,
    pub policy: String,
    pub queue_depth: usize,
    pub price_per_hour: f64,
    /// How often real traffic has taken a worker out, since the gateway started.
    pub ejections: u64,
    pub workers: Vec<WorkerStatus>,
    /// `None` for an endpoint that starts no workers. On a follower it is the leader's word, while there is one.
    #[serde(default)]
    pub scaling: Option<ScalingStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct WorkerStatus {
    pub id: WorkerId,
    pub url: BaseUrl,
    /// Set if usher started it.
    #[serde(default)]
    pub launch: Option<LaunchId>,
    /// Clients reach it through the gateway.
    pub relayed: bool,
    #[serde(flatten)]
    pub condition: Condition,
    pub engine: Option<EngineFacts>,
    pub price: f64,
    /// Open requests, unused tickets included.
    pub in_flight: u32,
    /// Tickets that the worker has not seen yet.
    pub reserved: u32,
    /// Requests that its engine has from elsewhere.
    pub foreign: u32,
    /// It has just become ready, and gets less than its share while the others are busy.
    pub easing_in: bool,
    /// An operator has drained it at this gateway, which can be undone.
    #[serde(default)]
    pub drained: bool,
    /// The tokens that its open requests have left.
    pub open_cost: u64,
    pub completed: u64,
    /// Learned output speed of a request that runs alone.
    pub tokens_per_second: Option<f64>,
}

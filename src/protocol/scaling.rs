//! What an endpoint's scaler has decided and why, as the admin API tells it.

use serde::{Deserialize, Serialize};

use super::{ids::LaunchId, status::WorkerState};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ScalingStatus {
    /// How many launched workers should be running, bounds and budget aside.
    pub wanted: u32,
    pub reason: String,
    /// The output tokens a second that are planned for, and that the ready and starting workers can make.
    pub load: f64,
    pub capacity: f64,
    /// Requests without a slot, those of callers who were told to come back included.
    pub waiting: u32,
    /// Of every launch, in whatever state.
    pub price_per_hour: f64,
    pub max_price_per_hour: Option<f64>,
    pub groups: Vec<GroupStatus>,
    pub launches: Vec<LaunchStatus>,
    /// The latest, oldest first.
    pub decisions: Vec<ScalingDecision>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GroupStatus {
    pub name: String,
    pub provider: String,
    pub price: f64,
    pub max_workers: u32,
    /// One worker's output tokens a second when it is full. `None` until one has been measured.
    pub capacity: Option<f64>,
    pub start_seconds: Option<f64>,
    /// These three count from the gateway's start.
    pub launched: u64,
    pub failed: u64,
    pub dollars_spent: f64,
    /// Until a worker of the group has run for a minute.
    pub last_failure: Option<String>,
    /// What the engine last printed before that.
    pub last_output: Option<String>,
    pub retry_in_seconds: Option<f64>,
    /// Why the provider's list cannot be had.
    pub list_error: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LaunchStatus {
    pub id: LaunchId,
    pub group: String,
    pub state: WorkerState,
    pub reason: String,
    /// In that state.
    pub seconds: f64,
    pub price: f64,
    /// It is among the endpoint's `workers` too.
    pub in_pool: bool,
    /// Its group's definition has changed since.
    pub outdated: bool,
}

impl LaunchStatus {
    /// As a gateway that does not scale knows it: from its pool.
    pub fn ready(id: &LaunchId, price: f64) -> Self {
        let (group, state, reason) = (id.group().into(), WorkerState::Ready, String::new());
        Self {
            id: id.clone(),
            group,
            state,
            reason,
            seconds: 0.0,
            price,
            in_pool: true,
            outdated: false,
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ScalingDecision {
    pub seconds_ago: f64,
    pub text: String,
}

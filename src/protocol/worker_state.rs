//! A worker's state and its engine's description. Sidecars' reports and the admin API share them.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Where a worker is in its life. Only a ready worker gets new requests.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum WorkerState {
    /// The worker has not become ready yet, as while its engine loads the model.
    Starting,
    /// The worker takes requests.
    Ready,
    /// The worker finishes its open requests and gets no new ones.
    Draining,
    /// The worker is not running. A launched worker in this state is a spare that can be resumed.
    Stopped,
    /// The worker fails, or cannot be reached. A state from a later release also reads as this.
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

    /// Returns the state's name, as JSON and metric labels spell it.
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

/// A worker's state, with the reason for it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Condition {
    /// The worker's state.
    pub state: WorkerState,
    /// Why the worker is in that state. It is empty if there is nothing to explain.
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

/// A description of an engine. Each value was either configured or asked of the engine.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = Engine)]
pub struct EngineInfo {
    /// The name of the kind of engine, such as `vllm`.
    pub backend: String,
    /// The engine's name for the model that it serves, or `null` if that is not known.
    #[schema(required)]
    pub model: Option<String>,
    /// The number of requests that the engine runs at once, or `null` if no bound is known.
    #[schema(required, format = Int64)]
    pub slots: Option<u32>,
    /// The most tokens that a request may have, prompt and output together, or `null` if the engine
    /// does not say.
    #[serde(default)]
    #[schema(required, format = Int64)]
    pub max_model_len: Option<u32>,
    /// The engine's version, or `null` if the engine has not told it.
    #[serde(default)]
    #[schema(required)]
    pub version: Option<String>,
    /// What usher had to guess about the engine and how to settle that, or `null` if nothing.
    #[serde(default)]
    #[schema(required)]
    pub warning: Option<String>,
}

impl EngineInfo {
    /// Tells whether another engine has the same backend and model, and so can take over this one's
    /// streams.
    pub fn is_like(&self, other: &Self) -> bool {
        self.backend == other.backend && self.model == other.model
    }
}

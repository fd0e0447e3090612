//! The heartbeat that each gateway writes to a shared store (database) every second, for the other
//! gateways to read.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{base_url::BaseUrl, scaling::ScalingStatus};

/// What one gateway tells the other gateways about itself.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Heartbeat {
    /// The URL at which workers reach the gateway.
    pub url: Option<BaseUrl>,
    /// Whether the gateway's config has groups (kinds of worker that usher can start). A gateway
    /// without groups seeks to lead only if no other has any, to stop the workers that are left
    /// over.
    pub has_groups: bool,
    /// Whether the gateway is the leader, which alone starts and stops workers.
    pub is_leader: bool,
    /// Whether the gateway is shutting down.
    pub is_stopping: bool,
    /// The gateway's figures for each endpoint, by the endpoint's name.
    pub endpoints: BTreeMap<Arc<str>, EndpointHeartbeat>,
}

/// One gateway's demand for one endpoint and, from the leader, what its scaler is doing.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct EndpointHeartbeat {
    /// The number of requests that wait at this gateway, including callers who are expected back
    /// when a starting worker is ready. The leader sees running requests in the sidecars' reports.
    pub waiting: u32,
    /// Whether a request for the endpoint has reached this gateway in the last few seconds.
    #[serde(rename = "was_asked")]
    pub had_recent_request: bool,
    /// The requests that this gateway has sent to fallbacks in a second, since its last heartbeat.
    pub spills_per_second: Spills,
    /// The context lengths, in tokens, of the last few seconds' requests that no running worker could
    /// hold.
    pub asked_contexts: Vec<u32>,
    /// The scaler's status. Only the leader sends it.
    #[serde(rename = "word")]
    pub leader_status: Option<LeaderStatus>,
}

/// The status of the leader's scaler for one endpoint, which the other gateways show as their own.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LeaderStatus {
    /// The scaler's status, whose list of launches (workers that the scaler ordered) leaves out the
    /// ready ones. Every gateway has those workers in its own pool.
    pub scaling: ScalingStatus,
    /// The expected time until the next worker is ready, if one is starting or has only just become
    /// ready. It is the `Retry-After` of a request that finds no ready worker.
    pub ready_in: Option<Duration>,
    /// The longest request, in tokens, that a worker of each group may be able to hold.
    #[serde(default)]
    pub context_limits: Vec<u32>,
}

/// Sums over requests that went to a fallback because the pool could not start them. The tokens are
/// the most that the clients' claims allow.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Spills {
    pub requests: u64,
    pub prompt_tokens: u64,
    pub output_tokens: u64,
}

impl Spills {
    /// No request counts for more prompt or output tokens than this, so the sums cannot fill up.
    const MAX_CLAIM: u32 = 1 << 20;

    /// Describes one request. A size of 0 is unknown, and so may be anything.
    pub fn one(prompt_tokens: u32, output_limit: u32) -> Self {
        let at_most = |claim: u32| match claim {
            0 => Self::MAX_CLAIM,
            _ => claim.min(Self::MAX_CLAIM),
        };
        Self {
            requests: 1,
            prompt_tokens: at_most(prompt_tokens).into(),
            output_tokens: at_most(output_limit).into(),
        }
    }

    pub fn add(&mut self, more: Self) {
        self.requests = self.requests.saturating_add(more.requests);
        self.prompt_tokens = self.prompt_tokens.saturating_add(more.prompt_tokens);
        self.output_tokens = self.output_tokens.saturating_add(more.output_tokens);
    }

    /// Returns what has been added since these sums were at `earlier`.
    pub fn since(self, earlier: Self) -> Self {
        Self {
            requests: self.requests.saturating_sub(earlier.requests),
            prompt_tokens: self.prompt_tokens.saturating_sub(earlier.prompt_tokens),
            output_tokens: self.output_tokens.saturating_sub(earlier.output_tokens),
        }
    }
}

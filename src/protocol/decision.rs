//! Why a request went where it did, as the admin API tells it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::ids::{TicketId, WorkerId};

pub fn request_path(id: &str) -> String {
    format!("/api/requests/{id}")
}

/// One attempt to place a request. A retry is another.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Decision {
    pub request_id: String,
    pub ticket: TicketId,
    pub endpoint: Arc<str>,
    pub key: Arc<str>,
    pub policy: std::borrow::Cow<'static, str>,
    pub unix_ms: u64,
    pub queued_ms: u64,
    /// Expected tokens.
    pub prompt_tokens: u32,
    pub output_tokens: u32,
    /// `None` if the request was refused.
    pub worker: Option<WorkerId>,
    pub reason: std::borrow::Cow<'static, str>,
    /// The winner, and then the runners-up.
    pub candidates: Vec<Candidate>,
    /// Set if the proxy saw this attempt fail before its first output.
    pub failure: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Candidate {
    pub worker: WorkerId,
    pub tier: Tier,
    /// Lower is better within a tier. The unit is the policy's own.
    pub score: f64,
    /// Predicted seconds until a slot is free, and until the request ends.
    pub wait: f64,
    pub finish: f64,
    pub in_flight: u32,
    /// The prompt tokens that its engine is thought to have cached.
    pub warm_tokens: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Tier {
    Free,
    /// A slot is free, but the request would miss the latency target.
    Crowded,
    /// The request would wait for a slot.
    Full,
}

impl Tier {
    pub fn name(self) -> &'static str {
        match self {
            Self::Free => "free",
            Self::Crowded => "crowded",
            Self::Full => "full",
        }
    }
}

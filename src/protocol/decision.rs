//! The admin API's account of why a request went to the worker that it did, and what happened there.

use std::{borrow::Cow, sync::Arc};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    ids::{TicketId, WorkerId},
    schema::Count,
    trouble::{RequestOutcome, UsedTokens},
};

/// Returns the admin route that lists the decisions for a request id or a ticket's `jti`.
pub fn request_path(id: &str) -> String {
    format!("/api/requests/{id}")
}

/// One attempt to place a request on a worker, and its outcome. Each retry has a decision of its own,
/// and so has a refusal.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Decision {
    /// The request's id, as in the `X-Request-Id` header of the gateway's reply.
    pub request_id: String,
    /// The id of the request's ticket, which is its `jti` claim.
    #[schema(value_type = String, pattern = "^[0-9a-f]{32}$")]
    pub ticket: TicketId,
    /// The endpoint's name, or an empty string if the request was refused before that was known.
    pub endpoint: Arc<str>,
    /// The name of the request's API key, or an empty string if it had no valid one.
    pub key: Arc<str>,
    /// The name of the routing policy that made the decision.
    pub policy: Cow<'static, str>,
    /// When the decision was made, in Unix milliseconds.
    pub unix_ms: u64,
    /// How long the request waited in the gateway's queue, in milliseconds.
    #[schema(value_type = Count)]
    pub queued_ms: u64,
    /// The expected length of the prompt, in tokens. A call to `/route/` shows no prompt, so it has
    /// 0, or an assumed length if it names a `prefix`.
    #[schema(value_type = Count)]
    pub prompt_tokens: u32,
    /// The expected length of the output, in tokens.
    #[schema(value_type = Count)]
    pub output_tokens: u32,
    /// The worker that was chosen, or `null` if the request was refused.
    #[schema(required)]
    pub worker: Option<WorkerId>,
    /// Why that worker was chosen, or why the request was refused.
    pub reason: Cow<'static, str>,
    /// The chosen worker, followed by the runners-up. It is empty if the request was refused.
    pub candidates: Vec<Candidate>,
    /// What went wrong, or `null` if nothing did.
    #[schema(required)]
    pub failure: Option<String>,
    /// How the attempt has ended.
    #[serde(default)]
    #[schema(required)]
    pub outcome: RequestOutcome,
    /// The time from the request's arrival to this attempt's first token, in milliseconds, or `null`
    /// if it has streamed none. For a ticket it leaves out the client's way to the worker.
    #[serde(default)]
    #[schema(required)]
    pub ttft_ms: Option<u64>,
    /// The time from the request's arrival to this attempt's end, in milliseconds, or `null` while
    /// that is not known.
    #[serde(default)]
    #[schema(required)]
    pub duration_ms: Option<u64>,
    /// The tokens that the attempt has used, or `null` until its worker has reported them.
    #[serde(default)]
    #[schema(required)]
    pub usage: Option<UsedTokens>,
}

/// A worker that was considered for a request, as it stood at that moment.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Candidate {
    /// The worker's id.
    pub worker: WorkerId,
    /// How much room the worker had. Workers are ranked by tier first, and then by score.
    pub tier: Tier,
    /// The policy's score for the worker, in the policy's own unit. Lower is better within a tier.
    /// A full worker's score is its wait in seconds.
    pub score: f64,
    /// The predicted time until a slot is free, in seconds.
    pub wait: f64,
    /// The predicted time until the request would end, in seconds.
    pub finish: f64,
    /// The number of open requests on the worker.
    #[schema(value_type = Count)]
    pub in_flight: u32,
    /// The number of prompt tokens that the worker's engine is thought to have cached.
    #[serde(rename = "warm_tokens")]
    #[schema(value_type = Count)]
    pub cached_tokens: u32,
}

/// How much room a worker has for a request, from best to worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Tier {
    /// A slot is free.
    Free,
    /// The worker can take the request, but only if no better one can. Under `cheapest`, the request
    /// would miss the latency target there, or the worker's error rate is 50% or more. Under
    /// `least-load` and `round-robin`, the worker is far away and about to have a free slot.
    Crowded,
    /// The request would wait for a slot.
    Full,
}

impl Tier {
    /// Returns the tier's name, as JSON spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Free => "free",
            Self::Crowded => "crowded",
            Self::Full => "full",
        }
    }
}

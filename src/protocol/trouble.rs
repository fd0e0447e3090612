//! The admin API's account of what has gone wrong lately: by endpoint, worker, key and request.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{control::Outcome, ids::WorkerId, schema::Count};

/// The admin route that lists recent failed and slow requests.
pub const RECENT_REQUESTS_PATH: &str = "/api/requests";

/// Whether an endpoint serves its requests, and if not, why.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct EndpointHealth {
    /// The verdict.
    pub state: HealthState,
    /// The reason in one sentence, or an empty string if the state is `ok`.
    pub reason: String,
}

/// The verdict on an endpoint, from best to worst.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum HealthState {
    /// Workers are ready, and requests succeed.
    Ok,
    /// No worker runs and none is needed. The next request starts one.
    Idle,
    /// No worker is ready yet, but one is starting.
    Starting,
    /// Requests succeed, but some workers are unhealthy or some attempts fail.
    Degraded,
    /// A twentieth or more of the recent requests have failed, or found no room.
    Failing,
    /// Requests wait, and nothing moves.
    Stuck,
    /// No worker is ready, and none is starting.
    Down,
    /// The gateway gave no verdict that this release knows.
    #[default]
    #[serde(other)]
    Unknown,
}

/// How the requests ended that this gateway has seen end in the last minute.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RecentOutcomes {
    /// The number of requests, however they ended.
    #[schema(value_type = Count)]
    pub requests: u32,
    /// The number that workers failed, in spite of any retries.
    #[schema(value_type = Count)]
    pub failed: u32,
    /// The number that found no ready worker, or no room.
    #[schema(value_type = Count)]
    pub refused: u32,
    /// The number that were refused because of their key's limits or budgets.
    #[schema(value_type = Count)]
    pub limited: u32,
    /// The number that were the client's mistake.
    #[schema(value_type = Count)]
    pub invalid: u32,
    /// The latest error of that minute, or `null` if there was none. A failure or a refusal is shown
    /// in preference to a later error for which the client is to blame.
    #[schema(required)]
    pub last_error: Option<LastError>,
}

/// The latest of some errors.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct LastError {
    /// What went wrong. It may quote an engine.
    pub message: Arc<str>,
    /// When it went wrong, in Unix milliseconds.
    pub unix_ms: u64,
    /// The request's id, or `null` if this gateway does not know it.
    #[schema(required)]
    pub request_id: Option<Arc<str>>,
}

/// How one key's recent requests have ended.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct KeyErrors {
    /// The key's name.
    pub key: Arc<str>,
    /// The counts, and the latest error.
    #[serde(flatten)]
    pub recent: RecentOutcomes,
}

/// How long an endpoint's latest completed requests took, from their arrival at the gateway. It
/// covers up to 512 requests of the last minute.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = Latency)]
pub struct RecentLatency {
    /// The median time to the end, in milliseconds, or `null` if no request completed.
    #[schema(required)]
    pub duration_p50_ms: Option<u64>,
    /// The 95th percentile of the same time.
    #[schema(required)]
    pub duration_p95_ms: Option<u64>,
    /// The median time to the first token, in milliseconds, or `null` if no stream completed.
    #[schema(required)]
    pub ttft_p50_ms: Option<u64>,
    /// The 95th percentile of the same time.
    #[schema(required)]
    pub ttft_p95_ms: Option<u64>,
}

/// The attempts that have failed on one worker.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct WorkerErrors {
    /// The number of attempts that this gateway has seen fail on the worker.
    #[schema(required, value_type = Count)]
    pub failed: u64,
    /// How many of those failed in the last minute.
    #[schema(required, value_type = Count)]
    pub failed_recently: u32,
    /// The latest of those failures, however old, or `null` if there has been none.
    #[schema(required)]
    pub last_error: Option<LastError>,
}

/// How a request, or one attempt at it, has ended.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum RequestOutcome {
    /// It has not ended yet.
    Open,
    /// The engine gave a whole answer.
    Completed,
    /// The client left before the end.
    Cancelled,
    /// It was rejected as the client's mistake, such as a wrong key or a malformed body.
    Invalid,
    /// It was refused, for lack of room or because of its key's limits or budgets.
    Refused,
    /// The engine hung.
    Stalled,
    /// The worker failed in another way, or was lost.
    Failed,
    /// The client got a ticket, and has not used it.
    Unused,
    /// The gateway gave no outcome that this release knows.
    #[default]
    #[serde(other)]
    Unknown,
}

impl From<Outcome> for RequestOutcome {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Completed => Self::Completed,
            Outcome::Cancelled => Self::Cancelled,
            Outcome::Invalid => Self::Invalid,
            Outcome::Refused => Self::Refused,
            Outcome::Stalled => Self::Stalled,
            Outcome::Failed => Self::Failed,
        }
    }
}

impl RequestOutcome {
    /// Returns the outcome's name, as JSON spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Open => "open",
            Self::Completed => "completed",
            Self::Cancelled => "cancelled",
            Self::Invalid => "invalid",
            Self::Refused => "refused",
            Self::Stalled => "stalled",
            Self::Failed => "failed",
            Self::Unused => "unused",
            Self::Unknown => "unknown",
        }
    }
}

/// The recent requests that an operator may want to look at.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct RecentRequests {
    /// Up to 100 requests that ended in an error or had an attempt fail, newest first. The keys take
    /// turns for the places, so that one key's errors cannot hide another's.
    pub failed: Vec<RequestSummary>,
    /// Up to 50 requests that took longest, slowest first. They are chosen from the remembered
    /// requests of the last five minutes that completed or were cancelled.
    pub slow: Vec<RequestSummary>,
}

/// What happened to one request, over all its attempts.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct RequestSummary {
    /// The request's id, as in the `X-Request-Id` header of the gateway's reply.
    pub request_id: String,
    /// When the request arrived, in Unix milliseconds.
    pub unix_ms: u64,
    /// The endpoint's name, or an empty string if the request was refused before that was known.
    pub endpoint: Arc<str>,
    /// The key's name, or an empty string if the request had no valid key.
    pub key: Arc<str>,
    /// The worker of the last attempt that had one, or `null` if none had.
    #[schema(required)]
    pub worker: Option<WorkerId>,
    /// How the request ended.
    pub outcome: RequestOutcome,
    /// The number of times that it was given a worker.
    #[schema(value_type = Count)]
    pub attempts: u32,
    /// The time that it waited in the gateway's queue, in milliseconds.
    #[schema(value_type = Count)]
    pub queued_ms: u64,
    /// The time from its arrival to its first token, in milliseconds, or `null` if it did not stream.
    #[schema(required)]
    pub ttft_ms: Option<u64>,
    /// The time from its arrival to its end, in milliseconds.
    #[schema(value_type = Count)]
    pub duration_ms: u64,
    /// The tokens that it used, or `null` if no worker has reported any.
    #[schema(required)]
    pub usage: Option<UsedTokens>,
    /// The error of its last attempt that had one, or `null` if none had.
    #[schema(required)]
    pub error: Option<String>,
}

/// The tokens that a worker has counted for a request.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct UsedTokens {
    /// The length of the prompt.
    #[schema(value_type = Count)]
    pub prompt_tokens: u32,
    /// The length of the output.
    #[schema(value_type = Count)]
    pub completion_tokens: u32,
    /// The part of the prompt that the engine had cached, or `null` if it did not say.
    #[schema(required)]
    pub cached_tokens: Option<u32>,
    /// Whether a length is usher's estimate, because the engine gave no count.
    pub estimated: bool,
}

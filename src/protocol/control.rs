//! The protocol between a sidecar and a gateway: join, prove the address, report, leave.
//!
//! Both sides ignore unknown fields, so a release may add optional ones. Anything else raises [`PROTOCOL`].

use std::{net::SocketAddr, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    base_url::BaseUrl,
    ids::{TicketId, WorkerId},
    secret::Secret,
    status::{Condition, EngineFacts},
};
use crate::protocol::{backend::Backend, jwks::KeySet};

pub const PROTOCOL: u32 = 1;
pub const JOIN_PATH: &str = "/workers/join";
pub const AUTHORITY_PATH: &str = "/ca.pem";
pub const REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// The most requests that one worker holds, even with unbounded slots. It keeps a report under [`MAX_REPORT`].
pub const MAX_OPEN: u32 = 65_536;
pub const MAX_REPORT: usize = 16 << 20;
/// The `issuer` and key of a worker's own one-token requests. No gateway and no key can have this name.
pub const TRIAL: &str = "(trial)";
/// The same for the requests with which a new worker measures itself. They give way to real ones, so they are no load.
pub const BENCHMARK: &str = "(benchmark)";
/// A launched sidecar gives its engine this variable, by which the engine can be found if the sidecar is killed.
pub const LAUNCH_VARIABLE: &str = "USHER_LAUNCH";

/// Changes that come closer together than this share a report. The gap grows with the snapshot, which keeps a busy
/// worker's reports to a fixed share of the gateway's time.
pub fn report_gap(open_requests: usize) -> Duration {
    Duration::from_micros(5000 + 200 * open_requests as u64).min(REPORT_INTERVAL)
}

pub fn report_path(worker: &str) -> String {
    format!("/workers/{worker}/report")
}

pub fn hello_path(nonce: &str) -> String {
    format!("/usher/hello/{nonce}")
}

/// Whether a peer's protocol is at most one release away from ours.
pub fn speaks(protocol: u32) -> bool {
    protocol.abs_diff(PROTOCOL) <= 1
}

/// Sent with the endpoint's join token as the bearer.
#[derive(Debug, Serialize, Deserialize)]
pub struct JoinRequest {
    pub protocol: u32,
    pub endpoint: String,
    pub worker: WorkerId,
    /// Known only to this sidecar. Worker ids are public, and this keeps a neighbour from joining under one.
    pub claim: Secret,
    pub listen: SocketAddr,
    pub advertise: Option<BaseUrl>,
    pub relay: bool,
    pub price: f64,
    /// It calls the URL that this gateway has published, so no load balancer hides its address.
    #[serde(default)]
    pub is_direct: bool,
    /// It speaks TLS.
    #[serde(default)]
    pub tls: bool,
    /// A P-256 point in base64, if it wants a certificate from the gateway's authority.
    #[serde(default)]
    pub public_key: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct JoinResponse {
    /// The `iss` of this gateway's tickets.
    pub gateway: Arc<str>,
    /// The bearer for this worker's reports.
    pub secret: Secret,
    pub url: BaseUrl,
    pub now_ms: u64,
    /// In PEM.
    #[serde(default)]
    pub certificate: Option<String>,
    #[serde(flatten)]
    pub briefing: SidecarConfig,
}

/// What a sidecar has to know, and is told again when it changes.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SidecarConfig {
    #[serde(default)]
    pub version: u64,
    /// The same for gateways that share their keys.
    #[serde(default)]
    pub state: u64,
    pub keys: KeySet,
    pub terms: EndpointLimits,
    /// Every gateway that shares this one's state, itself included.
    #[serde(default)]
    pub gateways: Vec<BaseUrl>,
}

/// The endpoint's settings that a worker has to follow.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct EndpointLimits {
    pub ticket_ttl: Duration,
    pub max_queue_time: Duration,
    /// `None` leaves it to what the worker has learned of its speed.
    pub stall_timeout: Option<Duration>,
    pub probe_interval: Duration,
    pub max_body: usize,
    pub max_event: usize,
    /// For a worker that names none.
    #[serde(default, deserialize_with = "known_backend")]
    pub backend: Option<Backend>,
}

/// A backend from a later release is left to detection.
fn known_backend<'de, D: serde::Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Backend>, D::Error> {
    Ok(Option::<String>::deserialize(deserializer)?.and_then(|name| name.parse().ok()))
}

impl Default for EndpointLimits {
    fn default() -> Self {
        Self {
            ticket_ttl: Duration::from_secs(60),
            max_queue_time: Duration::from_secs(30),
            stall_timeout: None,
            probe_interval: Duration::from_secs(1),
            max_body: 32 << 20,
            max_event: 8 << 20,
            backend: None,
        }
    }
}

/// A sidecar's answer at its advertised URL.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    pub worker: WorkerId,
    pub nonce: String,
}

/// A snapshot, not a list of changes, so the next one mends whatever became of this one.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Report {
    pub number: u64,
    pub condition: Condition,
    pub engine: Option<EngineFacts>,
    /// How many requests the worker holds beyond its slots.
    pub max_waiting: u32,
    /// Requests that the engine's own gauges show, and that did not come through this worker.
    #[serde(default)]
    pub foreign: u32,
    pub open: Vec<OpenRequest>,
    /// Every finished request that this gateway has not acknowledged, oldest first.
    pub finished: Vec<FinishedRequest>,
    /// The version that the sidecar has.
    #[serde(default)]
    pub briefing: u64,
    #[serde(default)]
    pub elsewhere: Stance,
    /// Finished requests of a gateway that has gone, whose usage this one is to record.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bequeathed: Vec<FinishedRequest>,
}

impl Report {
    /// Of a ready worker that has nothing else to tell.
    pub fn new(
        number: u64,
        engine: Option<EngineFacts>,
        max_waiting: u32,
        (open, finished): (Vec<OpenRequest>, Vec<FinishedRequest>),
    ) -> Self {
        let (foreign, briefing, elsewhere, bequeathed) = Default::default();
        Self {
            number,
            condition: Condition::READY,
            engine,
            max_waiting,
            foreign,
            open,
            finished,
            briefing,
            elsewhere,
            bequeathed,
        }
    }
}

/// How gateways treat a worker. Its sidecar tells each one what the others do, sooner than their database could.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stance {
    pub drained: bool,
    pub retired: bool,
    /// More requests may come.
    pub may_send: bool,
}

impl Stance {
    pub fn or(self, other: Self) -> Self {
        Self {
            drained: self.drained || other.drained,
            retired: self.retired || other.retired,
            may_send: self.may_send || other.may_send,
        }
    }
}

/// A request that is running or waiting, with the work that it has left.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct OpenRequest {
    pub ticket: TicketId,
    pub key: Arc<str>,
    pub prompt_left: u32,
    pub output_left: u32,
    /// It came through a gateway's proxy, not on a client's ticket.
    #[serde(default)]
    pub proxied: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FinishedRequest {
    /// Counts the worker's finished requests, from 1.
    pub number: u64,
    pub ticket: TicketId,
    pub key: Arc<str>,
    /// The gateway that records this request's usage.
    pub issuer: Arc<str>,
    pub outcome: Outcome,
    pub measure: Measure,
    /// What went wrong, if the worker may be to blame.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<Arc<str>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Completed,
    /// The client left.
    Cancelled,
    /// The client's mistake.
    Invalid,
    /// The worker had no room.
    Refused,
    /// The engine has stopped making tokens, for this request and all others.
    Stalled,
    #[serde(other)]
    Failed,
}

impl Outcome {
    pub const ALL: [Self; 6] = [
        Self::Completed,
        Self::Cancelled,
        Self::Invalid,
        Self::Refused,
        Self::Stalled,
        Self::Failed,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Completed => "completed",
            Self::Cancelled => "cancelled",
            Self::Invalid => "invalid",
            Self::Refused => "refused",
            Self::Stalled => "stalled",
            Self::Failed => "failed",
        }
    }
}

/// What a request used, and how long it took.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Measure {
    pub prompt_tokens: u32,
    /// `None` if the engine did not say.
    pub cached_tokens: Option<u32>,
    pub output_tokens: u32,
    /// The engine did not give this count.
    pub prompt_estimated: bool,
    pub output_estimated: bool,
    /// The output that the request was expected to make.
    pub output_limit: u32,
    /// Microseconds spent waiting for a slot.
    pub waited_us: u64,
    /// Microseconds from getting the slot to the first output, if it was streamed.
    pub first_output_us: Option<u64>,
    /// Microseconds from getting the slot to the end.
    pub ran_us: u64,
    /// The mean number of requests that ran meanwhile, this one included.
    pub batch: f32,
    /// No other prompt was being read when it started, or at any time until its first output.
    pub read_first: bool,
    pub read_alone: bool,
    /// The tokens that came while no prompt was being read, and the microseconds that they took.
    pub quiet_tokens: u32,
    pub quiet_us: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ReportResponse {
    /// The highest finished request that need not be sent again.
    pub acknowledged: u64,
    pub now_ms: u64,
    /// How the gateway sees the worker.
    pub condition: Condition,
    /// Tickets that are on their way to the worker. A draining sidecar waits for them.
    pub reserved: u32,
    /// The worker has been ejected, and may now prove itself with a one-token request.
    #[serde(default)]
    pub wants_trial: bool,
    /// The scaler is draining the worker, and keeps the time limit for that. A signal to stop then means at once.
    #[serde(default)]
    pub retired: bool,
    /// An operator has drained it at this gateway.
    #[serde(default)]
    pub drained: bool,
    /// The least gap before the next report, while the gateway gets too many.
    #[serde(default)]
    pub pace_ms: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub briefing: Option<SidecarConfig>,
}

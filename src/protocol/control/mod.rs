//! The messages between a sidecar and a gateway.
//!
//! A sidecar joins with a [`JoinRequest`] and gets a [`JoinResponse`]. The gateway then calls the
//! sidecar's URL and expects a [`Hello`], which proves that the URL leads to that worker. From then
//! on the sidecar sends a [`Report`] every second, or sooner after a change, and gets a
//! [`ReportResponse`] for each. It leaves by reporting the state `Stopped`. A sidecar that the
//! gateway cannot call sends the same messages through a [`tunnel`].
//!
//! Where a field has `#[serde(rename)]`, that older name is the one on the wire. Both sides ignore
//! unknown fields, so a release may add optional ones. Any other change must raise
//! [`PROTOCOL_VERSION`], and must still work with the version before: a gateway accepts a sidecar
//! that is one version older or newer.

mod requests;
pub mod tunnel;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

pub use self::requests::{FinishedRequest, Measurement, OpenRequest, Outcome};
use super::{
    backend::Backend,
    base_url::BaseUrl,
    gpu::GpuInfo,
    ids::{TicketId, WorkerId},
    jwks::KeySet,
    models::ModelList,
    names::ModelNames,
    secret::Secret,
    service::Service,
    worker_state::{Condition, EngineInfo},
};

/// The version of the protocol that this release speaks.
pub const PROTOCOL_VERSION: u32 = 1;
/// The gateway's route that takes a [`JoinRequest`].
pub const JOIN_PATH: &str = "/workers/join";
/// The gateway's route that serves its own executable, to the bearer of a join token.
pub const BINARY_PATH: &str = "/workers/binary";
/// The header of that route's reply that has the executable's SHA-256, in hex.
pub const SHA256_HEADER: &str = "x-usher-sha256";
/// The gateway's route that serves the certificate of its own certificate authority (CA).
pub const CA_CERT_PATH: &str = "/ca.pem";
/// The time between the reports of a worker on which nothing changes.
pub const REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// A gateway bills nothing from a report that it reads this long after the answer before it. The
/// sidecar may have given up on that report, and have asked another gateway to bill its requests.
pub const MAX_REPORT_AGE: Duration = Duration::from_secs(5);
/// The most finished requests in one report, and also the most orphaned ones.
pub const MAX_REPORTED_REQUESTS: usize = 8192;
/// The most requests that one worker holds, even with unbounded slots. This bound keeps a report's
/// list of them under [`MAX_REPORT_BYTES`].
pub const MAX_OPEN_REQUESTS: u32 = 65_536;
/// The largest report that a gateway accepts.
pub const MAX_REPORT_BYTES: usize = 16 << 20;
/// The [`FinishedRequest::issuer`] and key name of a trial: a one-token request with which a worker
/// shows that its engine works. The brackets keep any real gateway or key from having this name.
pub const TRIAL: &str = "(trial)";
/// The `issuer` and key name of the requests with which a new worker measures its speed. They give
/// way to clients' requests, so they do not count as load.
pub const BENCHMARK: &str = "(benchmark)";
/// The environment variable that a sidecar which the scaler started sets on its engine, with the
/// launch's id as its value. `provider::process` looks for it, to find the engine even after the
/// sidecar has been killed.
pub const LAUNCH_VARIABLE: &str = "USHER_LAUNCH";
/// The environment variable in which a sidecar or a gateway in Kubernetes gets its pod's address.
pub const POD_IP_VARIABLE: &str = "USHER_POD_IP";

/// Returns the shortest time between two reports. Changes within that time share one report.
///
/// The gap grows with the size of the report, which holds a busy worker's reports to a fixed share
/// of the gateway's time: 5 ms for an idle worker, and 25 ms with 100 open requests. It is at most
/// [`REPORT_INTERVAL`].
pub fn report_gap(open_requests: usize) -> Duration {
    const BASE_GAP_US: u64 = 5000;
    const GAP_PER_REQUEST_US: u64 = 200;
    let gap_us = BASE_GAP_US + GAP_PER_REQUEST_US * open_requests as u64;
    Duration::from_micros(gap_us).min(REPORT_INTERVAL)
}

/// Returns the gateway's route that takes this worker's reports.
pub fn report_path(worker: &str) -> String {
    format!("/workers/{worker}/report")
}

/// Returns the sidecar's route that answers with a [`Hello`].
pub fn hello_path(nonce: &str) -> String {
    format!("/usher/hello/{nonce}")
}

/// Tells whether a peer's protocol version is at most one away from ours.
pub fn is_compatible(protocol: u32) -> bool {
    protocol.abs_diff(PROTOCOL_VERSION) <= 1
}

/// A sidecar's request to join an endpoint's pool. The bearer token is the endpoint's join token,
/// or the launch token that the scaler made for this one worker.
#[derive(Debug, Serialize, Deserialize)]
pub struct JoinRequest {
    /// The sidecar's protocol version.
    pub protocol: u32,
    /// The name of the endpoint to join.
    pub endpoint: String,
    /// The id under which the worker wants to be known.
    pub worker: WorkerId,
    /// A random secret that only this sidecar knows. Worker ids are public, so without it anyone
    /// who has the join token could join under another worker's id.
    #[serde(rename = "claim")]
    pub id_secret: Secret,
    /// The address on which the sidecar listens.
    pub listen: SocketAddr,
    /// The URL at which others reach the sidecar. If it is absent, the gateway builds one from the
    /// caller's address and `listen`.
    pub advertise: Option<BaseUrl>,
    /// Whether clients cannot reach the worker, so that the gateway must relay their requests.
    pub relay: bool,
    /// The worker's price, in dollars per hour. With a launch token, the launch's price is used.
    pub price: f64,
    /// Whether the sidecar is calling a URL that a gateway published or that `--peer` gave. If so,
    /// no load balancer is taken to hide its address, so this join may correct an unverified URL.
    #[serde(default)]
    pub is_direct: bool,
    /// Whether the sidecar serves TLS.
    #[serde(default)]
    pub tls: bool,
    /// The sidecar's public key, as a P-256 point in base64, if it wants a certificate from the
    /// gateway's certificate authority.
    #[serde(default)]
    pub public_key: Option<String>,
    /// The GPUs that the worker's engine can use, if the sidecar could find that out.
    #[serde(default)]
    pub gpus: Vec<GpuInfo>,
}

/// A gateway's answer to an accepted [`JoinRequest`].
#[derive(Debug, Serialize, Deserialize)]
pub struct JoinResponse {
    /// The gateway's id, which is the `iss` claim of its tickets.
    pub gateway: Arc<str>,
    /// The bearer token for this worker's reports.
    pub secret: Secret,
    /// The URL under which the gateway has registered the worker.
    pub url: BaseUrl,
    /// The gateway's clock, in Unix milliseconds. A sidecar checks the expiry of tickets against
    /// the gateway clock that is furthest ahead, and never against its own machine's date.
    pub now_ms: u64,
    /// The certificate for the request's `public_key`, in PEM.
    #[serde(default)]
    pub certificate: Option<String>,
    /// Whether the gateway bills a repeated orphaned request only once, and sets
    /// [`ReportResponse::has_taken_orphans`].
    #[serde(default)]
    pub drops_repeats: bool,
    /// The settings that the sidecar starts with.
    #[serde(flatten)]
    pub config: SidecarConfig,
}

/// The settings that a sidecar gets from a gateway when it joins, and again whenever they change.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SidecarConfig {
    /// A number that the gateway changes whenever these settings change. Each report echoes it.
    #[serde(default)]
    pub version: u64,
    /// A hash of the id of the gateway's store (its database). Gateways that share a store, and
    /// therefore their signing keys, send the same value.
    #[serde(default)]
    #[serde(rename = "state")]
    pub store_fingerprint: u64,
    /// The public keys whose tickets the worker must accept.
    pub keys: KeySet,
    /// The endpoint's limits.
    #[serde(rename = "terms")]
    pub limits: EndpointLimits,
    /// The known URLs of the live gateways that share this gateway's store, including its own.
    #[serde(default)]
    pub gateways: Vec<BaseUrl>,
}

/// The settings of an endpoint that its workers enforce.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct EndpointLimits {
    /// How long a ticket is valid after it was issued. The gateway rounds it down to whole seconds,
    /// and allows at least two.
    pub ticket_ttl: Duration,
    /// The longest that a request may wait for a slot. A worker allows at least a second.
    pub max_queue_time: Duration,
    /// The shortest time without any token after which the engine counts as hung. It is 20 s if
    /// absent, and long prompts or unstreamed requests extend it. If it is set, it also limits each
    /// stream's own silence, even before the first token. See `slots::hang`.
    pub stall_timeout: Option<Duration>,
    /// The time between probes of a healthy engine. A fault brings the next probe forward.
    pub probe_interval: Duration,
    /// The largest request body, in bytes. The larger of this and `max_event` also limits an
    /// unstreamed reply.
    pub max_body: usize,
    /// The size of the largest single event in an engine's stream, in bytes. It also limits the
    /// whole text of a reply that the worker translates.
    pub max_event: usize,
    /// The backend (kind of engine) to assume for a worker that was not configured with one.
    #[serde(default, deserialize_with = "backend_if_known")]
    pub backend: Option<Backend>,
    /// Whether a worker asks its engine for a stream's token counts if the client has not, and
    /// keeps the event that has them from the client.
    #[serde(default)]
    pub automatic_usage: bool,
    /// The silence after which a stream gets a comment that keeps its connection open, or `None`
    /// for no such comments.
    #[serde(default)]
    pub keep_alive: Option<Duration>,
    /// The endpoint's further names.
    #[serde(default)]
    pub names: Arc<ModelNames>,
    /// Set if the workers stand in front of an HTTP service, and not an inference engine.
    #[serde(default)]
    pub service: Option<Arc<Service>>,
}

/// Reads a backend's name. A name from a later release becomes `None`, so the sidecar detects the
/// backend and does not reject the whole message.
fn backend_if_known<'de, D: serde::Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Backend>, D::Error> {
    let name = Option::<String>::deserialize(deserializer)?;
    Ok(name.and_then(|name| name.parse().ok()))
}

impl EndpointLimits {
    /// Tells whether a worker under the `other` limits stands in front of the same kind of server.
    pub fn has_backend_of(&self, other: &Self) -> bool {
        self.backend == other.backend && self.service.is_some() == other.service.is_some()
    }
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
            automatic_usage: true,
            // Load balancers commonly close a connection after 60 s of silence.
            keep_alive: Some(Duration::from_secs(45)),
            names: Arc::default(),
            service: None,
        }
    }
}

/// A sidecar's answer when a gateway calls its URL to check that the URL leads to this worker.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    /// The id of the worker that answered.
    pub worker: WorkerId,
    /// The random text from the call's path, echoed to show that the answer is fresh.
    pub nonce: String,
}

/// A worker's snapshot of its open and finished requests.
///
/// A report holds the whole picture and not a list of changes, so the next report makes up for a
/// lost one.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Report {
    /// The report's sequence number, by which a gateway ignores a report that arrives late.
    pub number: u64,
    /// The worker's state, as the worker itself sees it.
    pub condition: Condition,
    /// What the worker knows about its engine, once the engine has answered.
    pub engine: Option<EngineInfo>,
    /// The engine's models. The list may be long, so it is left out while the gateway's
    /// [`ReportResponse::models_digest`] shows that it has this one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub models: Option<ModelList>,
    /// The most requests that the worker will queue while all its slots are taken.
    pub max_waiting: u32,
    /// The number of requests that the engine has but that did not come through this worker. The
    /// engine's metrics tell it, or the status of a PyWorker (Vast's own sidecar).
    #[serde(default)]
    pub foreign: u32,
    /// Whether all the engine's slots are lent to gateway processes that have handed over. Only a
    /// gateway's own drivers set this, so it is never sent.
    #[serde(skip)]
    pub is_fully_lent: bool,
    /// The requests that are running or waiting, apart from those of [`BENCHMARK`].
    pub open: Vec<OpenRequest>,
    /// The finished requests that this gateway has not acknowledged, oldest first.
    pub finished: Vec<FinishedRequest>,
    /// The `version` of the [`SidecarConfig`] that the sidecar has from this gateway.
    #[serde(default)]
    #[serde(rename = "briefing")]
    pub config_version: u64,
    /// How the worker's other gateways treat it, merged into one view.
    #[serde(default)]
    #[serde(rename = "elsewhere")]
    pub other_gateways: GatewayView,
    /// Finished requests whose own gateway has gone. The gateway that gets this report records
    /// their usage instead. They are sent only once, unless [`JoinResponse::drops_repeats`] is set.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[serde(rename = "bequeathed")]
    pub orphaned: Vec<FinishedRequest>,
    /// The `now_ms` of this gateway's latest answer to the sidecar. See [`MAX_REPORT_AGE`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_answer_ms: Option<u64>,
    /// The shortest time that the sidecar's recent reports to this gateway have taken, in
    /// milliseconds. It is 0 if that is not known.
    #[serde(default)]
    pub round_trip_ms: u32,
}

impl Report {
    /// Makes the report of a ready worker that has nothing to tell but its requests.
    pub fn new(
        number: u64,
        engine: Option<EngineInfo>,
        max_waiting: u32,
        (open, finished): (Vec<OpenRequest>, Vec<FinishedRequest>),
    ) -> Self {
        Self {
            number,
            condition: Condition::READY,
            engine,
            models: None,
            max_waiting,
            foreign: 0,
            is_fully_lent: false,
            open,
            finished,
            config_version: 0,
            other_gateways: GatewayView::default(),
            orphaned: Vec::new(),
            last_answer_ms: None,
            round_trip_ms: 0,
        }
    }
}

/// How one or more gateways treat a worker. The sidecar passes each gateway's view on to the
/// others, which is faster than going through their store.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct GatewayView {
    /// Whether an operator has drained the worker.
    pub drained: bool,
    /// Whether the scaler is draining the worker in order to release it.
    pub retired: bool,
    /// Whether the worker may still get requests, because a gateway sees it as ready or has issued
    /// tickets that have not arrived.
    pub may_send: bool,
}

impl GatewayView {
    /// Combines two views. A flag is set if either view has it set.
    pub fn merge(self, other: Self) -> Self {
        Self {
            drained: self.drained || other.drained,
            retired: self.retired || other.retired,
            may_send: self.may_send || other.may_send,
        }
    }
}

/// A gateway's answer to a [`Report`].
#[derive(Debug, Serialize, Deserialize)]
pub struct ReportResponse {
    /// The highest `number` of a finished request that the sidecar need not send again.
    pub acknowledged: u64,
    /// Unused tickets that the sidecar must no longer accept.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub revoked_tickets: Vec<TicketId>,
    /// Whether the sidecar need not send the report's orphaned requests again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_taken_orphans: bool,
    /// The gateway's clock, in Unix milliseconds.
    pub now_ms: u64,
    /// The worker's state, as the gateway sees it.
    pub condition: Condition,
    /// The number of tickets that were issued for the worker and have not reached it yet. A
    /// draining sidecar waits for them.
    pub reserved: u32,
    /// Whether the worker has been ejected (gets no requests because of its faults) and should run
    /// a trial (a one-token request) to return to the pool.
    #[serde(default)]
    pub wants_trial: bool,
    /// Whether the sidecar should open a tunnel, because the gateway has no other way to it. A
    /// sidecar that was given `--advertise` does not.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub wants_tunnel: bool,
    /// Whether the scaler is draining the worker. The scaler then enforces the drain timeout, so
    /// the sidecar obeys a stop signal at once.
    #[serde(default)]
    pub retired: bool,
    /// Whether an operator has drained the worker at this gateway.
    #[serde(default)]
    pub drained: bool,
    /// The least time to wait before the next report, in milliseconds. It is 0 unless the gateway
    /// is getting too many reports.
    #[serde(default)]
    #[serde(rename = "pace_ms")]
    pub min_report_gap_ms: u64,
    /// The digest of the list of models that the gateway has for this worker. It is `None` from a
    /// gateway that is too old to route by model.
    #[serde(default)]
    pub models_digest: Option<u64>,
    /// The current settings, if the report named another version of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "briefing")]
    pub config: Option<SidecarConfig>,
}

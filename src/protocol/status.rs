//! The admin API's view of a gateway, its endpoints and their workers.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use super::worker_state::{Condition, EngineInfo, WorkerState};
use super::{
    base_url::BaseUrl,
    gpu::GpuInfo,
    ids::{LaunchId, WorkerId},
    models::{ModelInfo, ModelList},
    policy::Policy,
    scaling::ScalingStatus,
    schema::Count,
    trouble::{EndpointHealth, KeyErrors, RecentLatency, RecentOutcomes, WorkerErrors},
};

pub const STATUS_PATH: &str = "/api/status";

/// Returns the admin route that drains a worker, or undoes the drain.
pub fn drain_path(worker: &str) -> String {
    format!("/api/workers/{worker}/drain")
}

/// Everything that one gateway knows at this moment.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Status {
    /// The gateway's release of usher.
    pub version: String,
    /// The gateway itself.
    pub gateway: GatewayStatus,
    /// The endpoints that the gateway serves.
    pub endpoints: Vec<EndpointStatus>,
}

/// The status of the gateway that answered.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Gateway, examples(json!({
    "id": "usher-5d41402abc4b", "pid": 4242, "role": "alone", "store_error": null,
    "reload_error": null, "handover_error": null, "peers": [], "early_refusals": [],
    "unknown_teams": []
})))]
pub struct GatewayStatus {
    /// The gateway's id, which is the `iss` claim of its tickets.
    pub id: Arc<str>,
    /// The id of the gateway's process, to which signals go. A handover changes it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = u32, required, format = Int64)]
    pub pid: Option<u32>,
    /// The gateway's role. It is `alone` if its state is not shared. Of several gateways, only the
    /// leader scales.
    pub role: Role,
    /// Why the state cannot be read or written at the moment, or `null` if it can.
    #[schema(required)]
    pub store_error: Option<String>,
    /// Why the last reload of the config was refused, or `null` if it was not.
    #[schema(required)]
    pub reload_error: Option<String>,
    /// Why this process's last handover to a new one did not happen, or `null` if none has failed.
    #[serde(default)]
    #[schema(required)]
    pub handover_error: Option<String>,
    /// The other live gateways that share this gateway's state.
    pub peers: Vec<PeerStatus>,
    /// The last minute's requests that were refused before they had reached an endpoint, for the 20
    /// keys with the most. The key is empty for requests without a valid one.
    #[serde(default)]
    #[schema(required)]
    pub early_refusals: Vec<KeyErrors>,
    /// The teams that stored keys are in, and that the config does not have. No team's budget limits
    /// those keys.
    #[serde(default)]
    #[schema(required)]
    pub unknown_teams: Vec<Arc<str>>,
}

/// A gateway's role among the gateways that share its state.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// The gateway's state is not shared.
    Alone,
    /// The gateway starts and stops the workers for all the gateways.
    Leader,
    /// The gateway serves requests, and leaves scaling to the leader.
    Follower,
}

/// Another live gateway that shares the same state.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = Peer)]
pub struct PeerStatus {
    /// The other gateway's id.
    pub id: Arc<str>,
    /// The URL at which workers reach the other gateway, or `null` if it has published none.
    #[schema(required, value_type = Option<String>)]
    pub url: Option<BaseUrl>,
    /// Whether the other gateway is the leader.
    pub is_leader: bool,
}

/// The status of one endpoint and its pool of workers.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Endpoint)]
pub struct EndpointStatus {
    /// The endpoint's name.
    pub name: String,
    /// The name of the routing policy: `balanced`, `cheapest`, `least-load` or `round-robin`.
    #[schema(value_type = Policy)]
    pub policy: String,
    /// The number of requests in this gateway's queue.
    #[schema(value_type = Count)]
    pub queue_depth: usize,
    /// The price of all the endpoint's workers and launches, in dollars per hour.
    pub price_per_hour: f64,
    /// How many times a worker has been ejected for its results on real requests, since the gateway
    /// started.
    #[schema(value_type = Count)]
    pub ejections: u64,
    /// Whether the endpoint serves its requests.
    #[serde(default)]
    #[schema(required)]
    pub health: EndpointHealth,
    /// How its requests have ended in the last minute.
    #[serde(default)]
    #[schema(required)]
    pub recent: RecentOutcomes,
    /// How long its requests take.
    #[serde(default)]
    #[schema(required)]
    pub latency: RecentLatency,
    /// The 20 keys with the most errors in the last minute, worst first.
    #[serde(default)]
    #[schema(required)]
    pub key_errors: Vec<KeyErrors>,
    /// The endpoints that get a share of this one's conversations, each with its percentage.
    #[serde(default)]
    #[schema(required)]
    pub split: BTreeMap<String, f64>,
    /// Where requests go that the pool cannot start in time or has failed, in order of preference.
    #[serde(default)]
    #[schema(required)]
    pub fallbacks: Vec<FallbackStatus>,
    /// The workers in the pool, ordered by id.
    pub workers: Vec<WorkerStatus>,
    /// A shell command that downloads usher from this gateway and joins the endpoint, with a
    /// placeholder for the join token. It is `null` if the endpoint has no join token.
    #[serde(default)]
    #[schema(required)]
    pub join_command: Option<String>,
    /// The scaler's status, or `null` if the endpoint starts no workers. A follower shows what the
    /// leader has published, for as long as there is a leader.
    #[serde(default)]
    #[schema(required)]
    pub scaling: Option<ScalingStatus>,
}

/// The status of one of an endpoint's fallbacks.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Fallback)]
pub struct FallbackStatus {
    /// The fallback's name, which replies have as `X-Usher-Fallback`.
    pub name: Arc<str>,
    /// Whether it is a hosted API. If not, it is another endpoint.
    pub hosted: bool,
    /// The number of requests that this gateway has sent there since it started.
    #[schema(value_type = Count)]
    pub requests: u64,
    /// The daily cap in dollars, or `null` if there is none.
    #[schema(required)]
    pub dollars_per_day: Option<f64>,
    /// What all gateways have spent or reserved of that cap today, or `null` if there is none.
    #[schema(required)]
    pub dollars_today: Option<f64>,
    /// What keeps a hosted API from serving at the moment, or `null` if nothing is known to.
    #[schema(required)]
    pub problem: Option<String>,
}

/// The status of one worker, as this gateway sees it.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Worker, examples(json!({
    "id": "w-3fa85f64c2d1", "name": "w-3fa85f64c2d1", "url": "http://10.0.0.5:9001", "launch": null,
    "relayed": false, "tunnel": false, "round_trip_ms": 0,
    "failed": 0, "failed_recently": 0, "last_error": null,
    "state": "ready", "reason": "",
    "engine": {
        "backend": "vllm", "model": "Qwen/Qwen3-8B", "slots": 16, "max_model_len": 32768,
        "version": null, "warning": null
    },
    "price": 0.8, "in_flight": 3, "reserved": 1, "foreign": 0, "easing_in": false, "drained": false,
    "open_cost": 412, "completed": 9120, "tokens_per_second": 78.1, "seconds_per_unit": null,
    "models": [{"name": "Qwen/Qwen3-8B", "base": null, "max_model_len": 32768, "loaded": true}],
    "lacks": [], "gpus": [{"name": "NVIDIA L40S", "memory_mib": 46068}]
})))]
pub struct WorkerStatus {
    /// The worker's id.
    pub id: WorkerId,
    /// A name to show to people. For a worker that usher started, it is the group's name and a
    /// serial number, such as `a100-00002a`. For any other it is the id.
    #[serde(default)]
    #[schema(required)]
    pub name: String,
    /// The URL at which the gateway calls the worker.
    #[schema(value_type = String)]
    pub url: BaseUrl,
    /// The id of the worker's launch, or `null` if usher did not start the worker.
    #[serde(default)]
    #[schema(required, value_type = Option<String>)]
    pub launch: Option<LaunchId>,
    /// Whether clients reach the worker through the gateway.
    pub relayed: bool,
    /// Whether the gateway reaches the worker through a tunnel that the worker has opened. Its
    /// `url` then leads nowhere.
    #[serde(default)]
    #[schema(required)]
    pub tunnel: bool,
    /// The time of a round trip between the worker's sidecar and this gateway, in milliseconds. It
    /// is 0 if that is under 10 ms, or is not known.
    #[serde(default)]
    #[schema(required, value_type = Count)]
    pub round_trip_ms: u32,
    /// The worker's state, and the reason for it.
    #[serde(flatten)]
    pub condition: Condition,
    /// A description of the worker's engine, or `null` until the engine has answered.
    #[schema(required)]
    pub engine: Option<EngineInfo>,
    /// The GPUs that the worker's sidecar has found with `nvidia-smi`.
    #[serde(default)]
    #[schema(required, value_type = Vec<GpuInfo>)]
    pub gpus: Arc<[GpuInfo]>,
    /// The models and adapters that the engine lists, ordered by name.
    #[serde(default)]
    #[schema(required, value_type = Vec<ModelInfo>)]
    pub models: ModelList,
    /// The routes and models that the worker keeps answering 404 for while other workers serve
    /// them. Those requests go elsewhere.
    #[serde(default)]
    #[schema(required)]
    pub lacks: Vec<String>,
    /// The worker's price, in dollars per hour.
    pub price: f64,
    /// The number of open requests, including unused tickets.
    #[schema(value_type = Count)]
    pub in_flight: u32,
    /// The number of tickets that have been issued for the worker and that it has not seen yet.
    #[schema(value_type = Count)]
    pub reserved: u32,
    /// The number of requests that the worker's engine shows in its own gauges, or that a PyWorker
    /// lists, and that usher did not send or has lost track of.
    #[schema(value_type = Count)]
    pub foreign: u32,
    /// Whether the worker has only just become ready, and so gets less than its share while the
    /// other workers are busy.
    pub easing_in: bool,
    /// Whether an operator has drained the worker at this gateway, which can be undone. It is false
    /// once the scaler has chosen to stop the worker.
    #[serde(default)]
    #[schema(required)]
    pub drained: bool,
    /// The work that the open requests have left, in prompt and output tokens.
    #[schema(value_type = Count)]
    pub open_cost: u64,
    /// The number of requests that this gateway has seen the worker complete.
    #[schema(value_type = Count)]
    pub completed: u64,
    /// The attempts that have failed on the worker.
    #[serde(flatten)]
    pub errors: WorkerErrors,
    /// The measured output speed of a request that runs alone, in tokens a second, or `null` until
    /// it has been measured.
    #[schema(required)]
    pub tokens_per_second: Option<f64>,
    /// For a worker that generates no text, the measured seconds for each unit of a request that runs
    /// alone. It is `null` for any other worker, and until it has been measured.
    #[serde(default)]
    #[schema(required)]
    pub seconds_per_unit: Option<f64>,
}

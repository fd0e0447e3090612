//! The admin API's account of what an endpoint's scaler has decided, and why.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{ids::LaunchId, schema::Count, worker_state::WorkerState};

/// The admin route that takes an operator's decision about a group's rollout.
pub const ROLLOUTS_PATH: &str = "/api/rollouts";

/// The status of one endpoint's scaler.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[schema(as = Scaling)]
pub struct ScalingStatus {
    /// The number of launched workers that should be running, before the bounds and the budget are
    /// applied.
    #[schema(value_type = Count)]
    pub wanted: u32,
    /// Why the scaler wants that number of workers.
    pub reason: String,
    /// The load that the scaler plans for, in output tokens a second.
    pub load: f64,
    /// What the ready and starting workers can make together, in output tokens a second.
    pub capacity: f64,
    /// The number of requests that have no slot, including callers who were told to retry.
    #[schema(value_type = Count)]
    pub waiting: u32,
    /// The price of all launches, whatever their state, in dollars per hour.
    pub price_per_hour: f64,
    /// The budget for all launches, in dollars per hour, or `null` if there is none.
    #[schema(required)]
    pub max_price_per_hour: Option<f64>,
    /// The groups from which the scaler can launch workers.
    pub groups: Vec<GroupStatus>,
    /// The workers that the scaler has ordered and that are not gone yet, ordered by id. A follower
    /// lists the ready ones last.
    pub launches: Vec<LaunchStatus>,
    /// The scaler's latest decisions, oldest first.
    pub decisions: Vec<ScalingDecision>,
    /// The launches, of any endpoint, that hold GPUs which this endpoint's groups list. They are
    /// ordered by host and GPU, and there are at most 256.
    #[serde(default)]
    #[schema(required)]
    pub gpu_holders: Vec<GpuHolderStatus>,
    /// What to change if this endpoint waits for GPUs that another would never give up, or `null`.
    #[serde(default)]
    #[schema(required)]
    pub gpu_advice: Option<String>,
}

/// The GPUs of one launch, and how long it keeps them.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[schema(as = GpuHolder)]
pub struct GpuHolderStatus {
    /// The `ssh` host that has the GPUs, or `null` for the gateway's own machine.
    #[schema(required)]
    pub host: Option<String>,
    /// The GPUs, as the config names them.
    pub gpus: Vec<String>,
    /// The endpoint that holds them.
    pub endpoint: String,
    /// The id of the launch that holds them.
    #[schema(value_type = String)]
    pub launch: LaunchId,
    /// What has to happen before the launch gives them up. The text follows the word "until".
    pub until: String,
    /// The time until the launch can give them up if it gets no more requests, in seconds, or `null`
    /// if that is not known.
    #[schema(required)]
    pub seconds_left: Option<f64>,
    /// The waiting endpoint that gets the GPUs next, or `null`.
    #[schema(required)]
    pub promised_to: Option<String>,
}

/// The status of a group, which is one kind of worker that usher can start.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[schema(as = Group)]
pub struct GroupStatus {
    /// The group's name.
    pub name: String,
    /// The name of the provider that runs the group's workers.
    pub provider: String,
    /// The price of one running worker, in dollars per hour.
    pub price: f64,
    /// The most workers that the group may have.
    #[schema(value_type = Count)]
    pub max_workers: u32,
    /// What one fully loaded worker makes, in output tokens a second, or `null` until a worker has
    /// been measured.
    #[schema(required)]
    pub capacity: Option<f64>,
    /// The time that a new worker is expected to take to become ready, in seconds, or `null` if it
    /// is not known.
    #[schema(required)]
    pub start_seconds: Option<f64>,
    /// The number of workers launched since the scaler started. It starts anew with the gateway,
    /// and with each new leader.
    #[schema(value_type = Count)]
    pub launched: u64,
    /// The number of launches that have failed since the scaler started.
    #[schema(value_type = Count)]
    pub failed: u64,
    /// What the group's workers have cost since the scaler started, in dollars.
    pub dollars_spent: f64,
    /// Why the group's last failed launch failed. It is cleared once a worker of the group has run
    /// for a minute.
    #[schema(required)]
    pub last_failure: Option<String>,
    /// What the engine last printed before the failure in `last_failure`.
    #[schema(required)]
    pub last_output: Option<String>,
    /// The time until the group may launch again after a failure, in seconds, or `null` if it is
    /// not paused.
    #[schema(required)]
    pub retry_in_seconds: Option<f64>,
    /// Why the provider cannot list its workers, or `null` if it can.
    #[schema(required)]
    pub list_error: Option<String>,
    /// A sentence for each of the group's `ssh` hosts that cannot be reached, or on which the last
    /// worker failed.
    #[serde(default)]
    #[schema(required)]
    pub host_errors: Vec<String>,
    /// The rollout of the group's new definition, or `null` if none is under way or halted.
    #[serde(default)]
    #[schema(required)]
    pub rollout: Option<RolloutStatus>,
}

/// The status of a rollout, in which a group's new definition replaces its previous one.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[schema(as = Rollout)]
pub struct RolloutStatus {
    /// How far the rollout has come.
    pub state: RolloutState,
    /// What the new definition is waiting for, or why it has failed.
    pub reason: String,
    /// A hash of the new definition.
    pub revision: String,
    /// Whether the previous definition is known, so that a halted group starts its workers from it.
    /// If not, a halted group keeps its old workers and starts none.
    pub can_roll_back: bool,
    /// What a worker of a halted definition last printed before it failed.
    #[schema(required)]
    pub last_output: Option<String>,
}

/// The state of a rollout.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum RolloutState {
    /// The new definition is being compared with the old, and replaces workers while it passes.
    Proving,
    /// The new definition has long seemed worse for some API keys, but not certainly for most. It
    /// keeps its workers, and replaces no more.
    Undecided,
    /// The new definition has failed, and no worker is started from it.
    Halted,
}

/// An operator's decision about one group's rollout.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RolloutDecision {
    /// The name of the group's endpoint.
    pub endpoint: String,
    /// The group's name.
    pub group: String,
    /// What to do.
    pub action: RolloutAction,
}

/// What an operator can do about a rollout.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum RolloutAction {
    /// End a halt, and let the new definition prove itself again.
    Retry,
    /// Roll the new definition out without comparing it with the old. It still has to start.
    Accept,
}

/// The status of a launch, which is one worker that the scaler has ordered.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[schema(as = Launch)]
pub struct LaunchStatus {
    /// The launch's id.
    #[schema(value_type = String)]
    pub id: LaunchId,
    /// The name of the launch's group.
    pub group: String,
    /// The state of the launched worker.
    pub state: WorkerState,
    /// Why the worker is in that state.
    pub reason: String,
    /// How long the launch has been in its present phase, such as starting or serving, in seconds.
    /// A change of health does not reset it. A follower shows 0 for a ready launch.
    pub seconds: f64,
    /// The launch's price, in dollars per hour.
    pub price: f64,
    /// Whether the worker is also listed among the endpoint's `workers`.
    pub in_pool: bool,
    /// Whether the group's definition has changed since the worker was launched.
    pub outdated: bool,
}

impl LaunchStatus {
    /// Describes a ready launch as a follower knows it: from its own pool, without the scaler.
    pub fn ready(id: &LaunchId, price: f64) -> Self {
        Self {
            id: id.clone(),
            group: id.group().into(),
            state: WorkerState::Ready,
            reason: String::new(),
            seconds: 0.0,
            price,
            in_pool: true,
            outdated: false,
        }
    }
}

/// One thing that the scaler decided to do.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ScalingDecision {
    /// The time since the decision, in seconds.
    pub seconds_ago: f64,
    /// What was decided and why, for people to read.
    pub text: String,
}

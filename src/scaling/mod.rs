//! The scaler: decides how many workers one endpoint should have, of which groups, and what to do
//! with each of them.
//!
//! A *group* is a kind of worker that usher can start, a *provider* is what starts it (Docker, for
//! example), and a *launch* is one worker that the scaler has ordered. The scaler reads no clock
//! and does no I/O. Its caller passes in the time, a snapshot of the pool and the providers'
//! results, and carries out the [`Order`]s that come back. In the gateway that caller is the
//! controller, and `usher plan` does the same in virtual time.
//!
//! A *step* is one call to [`Scaler::step`], made four times a second. It goes through these
//! stages:
//!
//! | stage | files |
//! | --- | --- |
//! | measure each group's capacity | `observe`, `capacity`, `group` |
//! | move each launch through its life cycle | `events`, `launch` |
//! | estimate the load to plan for | `demand`, `arrivals`, `bursts`, `break_even` |
//! | see which context lengths are needed | `context`, `request_lengths` |
//! | turn that load into a capacity target | `target` |
//! | judge the groups' new definitions | `rollout`, `versions` |
//! | start, replace and release workers | `grow`, `update`, `shrink`, `mix`, `bounds` |
//! | give new workers a host and GPUs, and give GPUs up | `gpus`, `hosts` |
//! | explain the result | `reason`, `status` |
//!
//! `configure` applies a reload, and `prices` what a cloud charges. `election` stands apart: it
//! decides which of several gateways runs the scalers.

mod arrivals;
mod bounds;
mod break_even;
mod bursts;
mod capacity;
mod configure;
mod context;
mod demand;
mod election;
mod events;
mod gpus;
mod group;
mod grow;
mod hosts;
mod launch;
mod mix;
mod observe;
mod order;
mod prices;
mod reason;
mod request_lengths;
mod rollout;
mod shrink;
mod snapshot;
mod status;
mod target;
mod update;
mod versions;

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    time::{Duration, Instant},
};

use self::{
    capacity::CapacityModel,
    context::ContextDemand,
    demand::Demand,
    gpus::GpuSharing,
    group::GroupState,
    launch::{Launch, LaunchPhase, REJOIN_TIMEOUT, StartKind},
    reason::Reason,
};
pub use self::{
    configure::{AdoptedLaunch, Placement},
    election::{Election, GatewayLiveness, LEASE_TERM, Lease},
    gpus::GpuLedger,
    order::{ListedState, Order, ProviderCall, ProviderError},
    request_lengths::RecentContexts,
    snapshot::{PoolSnapshot, TrafficTotals, WorkerSnapshot},
    versions::{
        Comparison, Definition, Evidence, GroupSetup, KeyEvidence, Sides, Tally, TrialResult,
        VersionRecord, is_in_doubt,
    },
};
use crate::{config::ScalingConfig, protocol::ids::LaunchId};

/// How often the caller must call [`Scaler::step`].
pub const STEP_INTERVAL: Duration = Duration::from_millis(250);
/// How many of its latest decisions the scaler keeps for `usher status`.
const MAX_DECISIONS: usize = 50;
const SECONDS_PER_HOUR: f64 = 3600.0;

/// Makes the scaling decisions for one endpoint.
#[derive(Debug)]
pub struct Scaler {
    /// The endpoint's scaling settings. Their list of groups has been moved to `groups`.
    settings: ScalingConfig,
    /// The groups in config order. Throughout this module, a `group: usize` is an index here.
    groups: Vec<GroupState>,
    /// Every launch, from its order until its provider confirms that it is gone.
    launches: BTreeMap<LaunchId, Launch>,
    /// A number that is part of every [`LaunchId`] that this scaler makes. It tells
    /// this endpoint's launches from others at the same provider.
    owner_tag: u32,
    /// The serial number in the latest launch id.
    last_serial: u32,
    capacity_model: CapacityModel,
    demand: Demand,
    context_demand: ContextDemand,
    sharing: GpuSharing,
    /// Output tokens a second that the ready workers which this scaler did not launch can make.
    unmanaged_capacity: f64,

    /// The pool's count of requests at the last step, to notice new ones.
    request_count: u64,
    /// Requests that were waiting for a slot at the last step.
    waiting: u32,
    /// Requests that held a slot at the last step.
    running: u32,
    /// When a step last found that a request had finished.
    last_finished_at: Option<Instant>,
    /// When the endpoint was last in use, or `None` if it never was. `idle_after` counts from here.
    last_active_at: Option<Instant>,
    /// Since when the pool has had a ready worker without a break.
    serving_since: Option<Instant>,
    /// When this scaler adopted launches from an earlier one, if it did.
    adopted_at: Option<Instant>,
    /// Since when another mix of groups has been cheap enough to be worth a swap.
    cheaper_mix_since: Option<Instant>,
    /// When each provider last confirmed that a launch was gone, by provider index.
    last_stop_at: HashMap<usize, Instant>,
    /// Why a provider's latest attempt to list its launches failed, by provider index.
    list_errors: HashMap<usize, String>,
    /// Whether the caller passes in its providers' lists, which then have to confirm each stop.
    /// `usher plan` does not.
    has_lists: bool,
    /// The id of the latest attempt to roll a definition out.
    last_proof_id: u64,
    /// What the pool was last told to compare, or `None` if it has to be told again.
    comparisons: Option<Vec<Comparison>>,
    /// Whether the gateway is stopping, so that every worker has to go.
    is_closing: bool,
    last_step_at: Instant,
    /// How many launched workers there would be if no bound or failure stood in the way.
    wanted_workers: u32,
    /// Why the pool has its present size.
    reason: Reason,
    /// What [`Self::ready_in`] returns, as of the last step.
    next_ready_in: Option<Duration>,
    /// The latest decisions with their times, oldest first.
    decisions: VecDeque<(Instant, String)>,
    /// The orders that the next step will return.
    orders: Vec<Order>,
}

impl Scaler {
    /// Creates a scaler with no launches.
    ///
    /// `provider_indexes` has the caller's index of each group's provider. `owner_tag` goes into
    /// every launch id. `last_serial` should be random, so that ids do not repeat after a restart.
    pub fn new(
        mut settings: ScalingConfig,
        provider_indexes: &[usize],
        owner_tag: u32,
        last_serial: u32,
        now: Instant,
    ) -> Self {
        let groups = std::mem::take(&mut settings.groups)
            .into_iter()
            .zip(provider_indexes)
            .map(|(config, &provider_index)| {
                let setup = GroupSetup {
                    provider_index,
                    ..GroupSetup::default()
                };
                GroupState::new(config, setup)
            })
            .collect();
        Self {
            settings,
            groups,
            launches: BTreeMap::new(),
            owner_tag,
            last_serial,
            capacity_model: CapacityModel::new(),
            demand: Demand::default(),
            context_demand: ContextDemand::default(),
            sharing: GpuSharing::default(),
            unmanaged_capacity: 0.0,

            request_count: 0,
            waiting: 0,
            running: 0,
            last_finished_at: None,
            last_active_at: None,
            serving_since: None,
            adopted_at: None,
            cheaper_mix_since: None,
            last_stop_at: HashMap::new(),
            list_errors: HashMap::new(),
            has_lists: false,
            // The pool may still have the evidence of an earlier scaler's rollout.
            last_proof_id: u64::from(last_serial),
            comparisons: None,
            is_closing: false,
            last_step_at: now,
            wanted_workers: 0,
            reason: Reason::New,
            next_ready_in: None,
            decisions: VecDeque::new(),
            orders: Vec::new(),
        }
    }

    /// Makes one round of decisions, and returns the orders to carry out. GPUs set no limit here;
    /// see [`Self::step_with_gpus`].
    pub fn step(&mut self, snapshot: PoolSnapshot, now: Instant) -> Vec<Order> {
        self.decide(snapshot, now);
        self.take_orders(now)
    }

    fn decide(&mut self, snapshot: PoolSnapshot, now: Instant) {
        self.add_up_spending(now);
        self.observe_contexts(&snapshot, now);
        let sample = self.observe_pool(snapshot, now);
        self.advance_launches(now);

        let reason = if self.is_waiting_for_adopted_workers(now) {
            Reason::Rejoining
        } else if self.is_closing {
            self.release_all(now);
            Reason::Closing
        } else {
            self.demand
                .observe(sample, &self.capacity_model, &self.settings, now);
            self.advance_rollouts(now);
            self.resize(now)
        };
        if !reason.is_same_kind(&self.reason) {
            self.log_info(reason.to_string(), now);
        }
        self.reason = reason;
    }

    /// Ends a step, and returns the orders that follow from its decisions.
    fn take_orders(&mut self, now: Instant) -> Vec<Order> {
        self.next_ready_in = self.estimate_next_ready(now);
        self.queue_comparisons();
        self.queue_launch_orders(now);
        std::mem::take(&mut self.orders)
    }

    /// Returns how long a client that found no ready worker should wait before it retries (1 to
    /// 15 s), or `None` if no worker that is likely to work is on its way.
    pub fn ready_in(&self) -> Option<Duration> {
        self.next_ready_in
    }

    /// Makes every later step drain and stop all workers.
    pub fn close(&mut self) {
        self.is_closing = true;
    }

    /// Sets both `min_workers` and `max_workers` to this count, so the demand cannot change it.
    /// The budget and the groups' own limits still apply.
    pub fn set_fixed_size(&mut self, workers: u32) {
        self.settings.min_workers = workers;
        self.settings.max_workers = workers;
    }

    /// Returns whether no launch is left, in any phase.
    pub fn is_empty(&self) -> bool {
        self.launches.is_empty()
    }

    /// Starts and releases workers to meet the target, and returns why the pool has its size.
    fn resize(&mut self, now: Instant) -> Reason {
        let target = self.target(now);
        self.enforce_bounds(now);
        let shortfall = self.grow(&target, now);
        self.replace_outdated(now);
        self.shrink(&target, now);
        self.maintain_spares(now);

        let missing_workers = self.missing_workers(shortfall, now);
        let missing_context = self.explain_missing_context(now);
        let missing = missing_workers.max(missing_context.is_some().into());
        self.wanted_workers = self.usable(now).workers.saturating_add(missing);
        missing_context.unwrap_or_else(|| self.explain_size(&target, missing_workers, now))
    }

    /// Charges each group for what its launches have cost since the last step.
    fn add_up_spending(&mut self, now: Instant) {
        let hours = (now - self.last_step_at).as_secs_f64() / SECONDS_PER_HOUR;
        self.last_step_at = now;
        for launch in self.launches.values() {
            if let Some(group) = launch.group {
                self.groups[group].dollars_spent += launch.current_price() * hours;
            }
        }
    }

    /// Returns whether an adopted worker has yet to join and still has time to. Until it has, the
    /// pool's true size is unknown.
    fn is_waiting_for_adopted_workers(&self, now: Instant) -> bool {
        let is_missing = |launch: &Launch| {
            launch.phase == LaunchPhase::Starting(StartKind::Adopted) && launch.worker.is_none()
        };
        self.has_just_adopted(now) && self.launches.values().any(is_missing)
    }

    /// Returns whether adopted workers may still be joining this gateway.
    fn has_just_adopted(&self, now: Instant) -> bool {
        self.adopted_at.is_some_and(|at| now - at < REJOIN_TIMEOUT)
    }

    /// Queues the orders that bring the pool and the providers in line with each launch's phase.
    fn queue_launch_orders(&mut self, now: Instant) {
        for (id, launch) in &mut self.launches {
            let should_be_retired = !launch.is_active();
            if let Some(worker) = &launch.worker
                && worker.retired != should_be_retired
            {
                self.orders.push(Order::SetRetired {
                    worker: worker.id.clone(),
                    retired: should_be_retired,
                });
            }
            if let Some(call) = launch.begin_due_call(now) {
                self.orders.push(Order::Call {
                    call,
                    id: id.clone(),
                    provider_index: launch.provider_index,
                    group: launch.group,
                    is_rolled_back: launch
                        .group
                        .is_some_and(|group| self.groups[group].versions.is_rolled_back()),
                });
            }
        }
    }

    /// Returns the group that a launch id names, unless the id is another owner's or the group has
    /// left the config.
    fn group_of(&self, id: &LaunchId) -> Option<usize> {
        let name = id.group_if_owned_by(self.owner_tag)?;
        self.groups
            .iter()
            .position(|group| *group.config.name == *name)
    }

    /// Logs a decision, and keeps it for `usher status`.
    fn log_info(&mut self, text: String, now: Instant) {
        self.remember_decision(&text, now);
        self.orders.push(Order::info(text));
    }

    /// Logs a problem, and keeps it for `usher status`.
    fn log_warning(&mut self, text: String, now: Instant) {
        self.remember_decision(&text, now);
        self.orders.push(Order::warning(text));
    }

    fn remember_decision(&mut self, text: &str, now: Instant) {
        if self.decisions.len() == MAX_DECISIONS {
            self.decisions.pop_front();
        }
        self.decisions.push_back((now, text.into()));
    }
}

#[cfg(test)]
mod tests;

//! Runs a scaler against a simulated cloud, with one provider for each group. Traffic is modelled
//! as a continuous flow and not as single requests, so an hour takes only a moment.
//!
//! A *group* is a kind of worker that the scaler can start, and a *launch* is one worker that it
//! has ordered. A *provider* is what starts a group's workers. A *step* is one round of the
//! scaler's decisions, made four times a second.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    evidence::EvidenceLog,
    machine::{Behavior, Machine, TIME_TO_FAILURE},
};
use crate::{
    config::{Group, ProviderConfig, ScalingConfig},
    protocol::{
        cluster::Spills,
        ids::LaunchId,
        scaling::ScalingStatus,
        status::{Condition, WorkerState},
    },
    scaling::{
        self, AdoptedLaunch, GroupSetup, ListedState, Order, Placement, PoolSnapshot, ProviderCall,
        ProviderError, STEP_INTERVAL, Scaler, TrafficTotals, VersionRecord, WorkerSnapshot,
    },
    speed::Speed,
};

/// The number in a launch id that names the scaler under test as its owner.
pub const OWNER_TAG: u32 = 7;
/// Requests that each worker runs at once.
const SLOTS: u32 = 4;
/// Output tokens of every request. A slot of a group with `speed` 1 serves one request a second.
const TOKENS_PER_REQUEST: f64 = 100.0;
const STEPS_PER_SECOND: u32 = 4;
/// The providers list their machines every 2 s.
const STEPS_PER_LIST: u32 = 8;
/// A request gives up after waiting this long, which bounds the backlog.
const MAX_WAIT_SECONDS: f64 = 30.0;
/// A resume is this many times as quick as a start.
const RESUME_SPEEDUP: u32 = 10;
/// A start time that no test outlasts.
const NEVER: Duration = Duration::from_secs(1 << 20);
/// Traffic at a rate has this many more requests open at every other step, so that it does not look
/// like closed-loop clients.
const RIPPLE: u32 = 9;

/// Whether a gateway finds its groups defined as before, when it restarts or reloads.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Redefinition {
    Unchanged,
    /// Every group has a new definition, whose workers behave like this.
    Changed(Behavior),
}

/// A scaler, and everything around it.
pub struct Simulation {
    pub settings: ScalingConfig,
    pub scaler: Scaler,
    pub now: Instant,
    /// How long a new machine takes to become ready.
    pub start_time: Duration,
    /// The present behavior of each group.
    pub behaviors: Vec<Behavior>,
    pub machines: BTreeMap<LaunchId, Machine>,
    /// The launches that the gateway has in its store.
    pub stored_launches: BTreeSet<LaunchId>,
    /// The revision of each launch's definition.
    launch_revisions: BTreeMap<LaunchId, Arc<str>>,
    /// The revision of every group's definition in the config.
    pub revision: Arc<str>,
    /// The behavior of each definition that is not healthy, by its group and revision. It applies while
    /// the group's own behavior is healthy.
    flaws: BTreeMap<(usize, Arc<str>), Behavior>,
    /// Whether the gateway can restore a group's proven definition after the config has changed.
    pub knows_previous_definition: bool,
    /// The providers' own template. A machine that was made from another is listed as outdated.
    pub template: &'static str,
    recorder: EvidenceLog,
    /// The share of the requests that fail on any worker.
    pub client_error_share: f64,
    /// Provider calls, each with its group, that the next step will answer.
    pending_calls: VecDeque<(ProviderCall, LaunchId, usize)>,
    /// Requests a second that arrive whether or not earlier ones were answered.
    pub rate: f64,
    /// Closed-loop clients, each of which waits for an answer before it sends again.
    pub clients: u32,
    /// Requests from `rate` that are waiting for a slot.
    pub backlog: f64,
    /// The sizes that each request claims, while a fallback takes those that find no slot.
    pub spills_as: Option<Spills>,
    /// The context length that each group's workers report. Groups beyond the list report none.
    pub context_lengths: Vec<u32>,
    /// The length of a request that comes at every step, beside the other traffic.
    pub long_request: Option<u32>,
    pub traffic: TrafficTotals,
    steps: u32,
    /// How many start calls the providers have had, refused ones included.
    pub starts: u32,
    /// How many machines the providers have removed.
    pub stops: u32,
}

/// Returns the config of a group whose workers have [`SLOTS`] slots.
pub fn group(name: &str, price: f64, speed: f64, max_workers: u32) -> Group {
    let mut group = Group::new(name.into(), ProviderConfig::Process, max_workers);
    group.price = price;
    group.speed = speed;
    group.template.slots = Some(SLOTS);
    group
}

fn new_scaler(settings: &ScalingConfig, serial: u32, now: Instant) -> Scaler {
    let provider_indexes = Vec::from_iter(0..settings.groups.len());
    Scaler::new(settings.clone(), &provider_indexes, OWNER_TAG, serial, now)
}

/// Returns the speed of a worker that is `factor` times as fast as one of a group with `speed` 1.
fn speed(factor: f64) -> Speed {
    Speed {
        step_alone: 1.0 / TOKENS_PER_REQUEST / factor,
        step_per_extra_request: 0.0,
        prefill_per_token: 0.0,
    }
}

impl Simulation {
    /// Creates a simulation from groups and from settings like `min_workers=1 idle_after=10s`.
    pub fn new(groups: &[Group], settings: &str) -> Self {
        let mut scaling = ScalingConfig {
            groups: groups.into(),
            ..ScalingConfig::default()
        };
        for pair in settings.split_whitespace() {
            let (key, value) = pair.split_once('=').unwrap();
            scaling.set(key, value).unwrap();
        }
        Self::with_settings(scaling)
    }

    pub fn with_settings(settings: ScalingConfig) -> Self {
        let now = Instant::now();
        Self {
            scaler: new_scaler(&settings, 0, now),
            behaviors: vec![Behavior::Healthy; settings.groups.len()],
            start_time: Duration::from_secs(30),
            machines: BTreeMap::new(),
            stored_launches: BTreeSet::new(),
            launch_revisions: BTreeMap::new(),
            revision: Arc::default(),
            flaws: BTreeMap::new(),
            knows_previous_definition: true,
            template: "",
            recorder: EvidenceLog::default(),
            client_error_share: 0.0,
            pending_calls: VecDeque::new(),
            rate: 0.0,
            clients: 0,
            backlog: 0.0,
            spills_as: None,
            context_lengths: Vec::new(),
            long_request: None,
            traffic: TrafficTotals::default(),
            steps: 0,
            starts: 0,
            stops: 0,
            settings,
            now,
        }
    }

    /// Restarts the gateway as after `kill -9`. Only half of the calls in progress take effect.
    pub fn restart(&mut self, definition: Redefinition) {
        self.pending_calls.truncate(self.pending_calls.len() / 2);
        self.answer_calls();
        let setups = self.group_setups(definition);
        // Each restart gets a range of serial numbers of its own.
        self.scaler = new_scaler(&ScalingConfig::default(), self.steps * 1000, self.now);
        self.configure(setups);
        self.recorder = EvidenceLog::default();
        for id in self.stored_launches.clone() {
            let group = self.scaler.group_of(&id).unwrap();
            let adopted = AdoptedLaunch {
                placement: Placement {
                    provider_index: group,
                    gpus: None,
                },
                price: self.settings.groups[group].price,
                revision: self.launch_revisions.get(&id).cloned().unwrap_or_default(),
                may_be_starting_until: None,
                id,
            };
            self.scaler.adopt(adopted, self.now);
        }
        for machine in self.machines.values_mut() {
            machine.is_retired = false;
        }
        self.traffic = TrafficTotals::default();
    }

    /// Makes the gateway read `settings` again.
    pub fn reload(&mut self, definition: Redefinition) {
        let setups = self.group_setups(definition);
        self.configure(setups);
    }

    /// Reloads with one more group, whose workers behave as given.
    pub fn add_group(&mut self, group: Group, behavior: Behavior) {
        self.settings.groups.push(group);
        self.behaviors.push(behavior);
        self.reload(Redefinition::Unchanged);
    }

    fn configure(&mut self, setups: Vec<GroupSetup>) {
        let place = |_: &LaunchId, provider_index| Placement {
            provider_index,
            gpus: None,
        };
        self.scaler
            .configure(self.settings.clone(), setups, place, self.now);
    }

    /// Changes the groups' definitions if asked to, and returns what the gateway then knows of them.
    fn group_setups(&mut self, definition: Redefinition) -> Vec<GroupSetup> {
        if let Redefinition::Changed(behavior) = definition {
            self.revision = format!("{}+", self.revision).into();
            for group in 0..self.behaviors.len() {
                self.flaws.insert((group, self.revision.clone()), behavior);
            }
            self.flaws
                .retain(|_, behavior| *behavior != Behavior::Healthy);
        }
        let mut records = self.scaler.version_records().cloned();
        let mut setups = Vec::new();
        for (provider_index, config) in self.settings.groups.iter().enumerate() {
            let record = records.next().unwrap_or(VersionRecord {
                is_added: true,
                ..VersionRecord::default()
            });
            let proven = record.proven.clone();
            let previous = proven
                .filter(|proven| *proven != self.revision && self.knows_previous_definition)
                .map(|revision| scaling::Definition {
                    config: config.clone(),
                    revision,
                    provider_index,
                    host_providers: Vec::new(),
                });
            setups.push(GroupSetup {
                revision: self.revision.clone(),
                provider_index,
                host_providers: Vec::new(),
                previous,
                record,
            });
        }
        setups
    }

    pub fn run(&mut self, seconds: u32) {
        self.run_checking(seconds, |_| {});
    }

    /// Runs for a time, and calls `check` after every step.
    pub fn run_checking(&mut self, seconds: u32, mut check: impl FnMut(&Self)) {
        for _ in 0..STEPS_PER_SECOND * seconds {
            self.step();
            check(self);
        }
    }

    /// Advances the clock by one step of the scaler, and carries out its orders.
    pub fn step(&mut self) {
        self.step_by(Scaler::step);
    }

    /// Like [`Self::step`], with `step` in place of [`Scaler::step`].
    pub fn step_by(&mut self, step: impl FnOnce(&mut Scaler, PoolSnapshot, Instant) -> Vec<Order>) {
        self.now += STEP_INTERVAL;
        self.steps += 1;
        self.answer_calls();
        for group in 0..self.behaviors.len() {
            if self.steps % STEPS_PER_LIST == 1 || self.scaler.has_stop_to_confirm(group) {
                self.list_machines(group);
            }
        }
        let snapshot = self.serve_traffic();
        for order in step(&mut self.scaler, snapshot, self.now) {
            match order {
                Order::Call {
                    call,
                    id,
                    provider_index: group,
                    ..
                } => {
                    if call == ProviderCall::Start {
                        self.stored_launches.insert(id.clone());
                        let revision = self.scaler.launches[&id].revision.clone();
                        self.launch_revisions.insert(id.clone(), revision);
                    }
                    self.pending_calls.push_back((call, id, group));
                }
                Order::SetRetired { worker, retired } => {
                    if let Some(machine) = self.machines.get_mut(&LaunchId(worker)) {
                        machine.is_retired = retired;
                    }
                }
                Order::Forget(id) => {
                    self.stored_launches.remove(&id);
                }
                Order::Compare(comparisons) => self.recorder.set_comparisons(comparisons),
                Order::Log { .. } => {}
            }
        }
    }

    /// Gives every machine this many requests that do not end by themselves.
    pub fn hold_requests(&mut self, count: u32) {
        for machine in self.machines.values_mut() {
            machine.held_requests = count;
        }
    }

    /// Counts the running machines that have become ready and are not retired. Those that have
    /// turned unhealthy or fail every request still count, and still serve the simulated traffic.
    pub fn serving(&self) -> u32 {
        self.serving_machines().count() as u32
    }

    /// Counts the serving machines that have no flaw.
    pub fn good_workers(&self) -> u32 {
        let machines = self.serving_machines();
        machines
            .filter(|machine| machine.behavior == Behavior::Healthy)
            .count() as u32
    }

    /// Counts each group's machines that are not suspended.
    pub fn running_by_group(&self) -> Vec<usize> {
        let mut counts = vec![0; self.behaviors.len()];
        for machine in self.machines.values() {
            if !machine.is_suspended {
                counts[machine.group] += 1;
            }
        }
        counts
    }

    pub fn status(&self) -> ScalingStatus {
        self.scaler.status(self.now)
    }

    fn serving_machines(&self) -> impl Iterator<Item = &Machine> {
        self.machines
            .values()
            .filter(|machine| self.is_serving(machine))
    }

    fn is_serving(&self, machine: &Machine) -> bool {
        self.listed_state(machine) == ListedState::Running
            && machine.ready_at <= self.now
            && !machine.is_retired
    }

    fn listed_state(&self, machine: &Machine) -> ListedState {
        if machine.exits_at.is_some_and(|at| at <= self.now) {
            ListedState::Exited
        } else if machine.is_suspended {
            ListedState::Suspended
        } else {
            ListedState::Running
        }
    }

    fn list_machines(&mut self, group: usize) {
        let list = if self.behaviors[group] == Behavior::ProviderDown {
            Err("down".into())
        } else {
            Ok(self
                .machines
                .iter()
                .filter(|(_, machine)| machine.group == group)
                .map(|(id, machine)| match self.listed_state(machine) {
                    ListedState::Running if machine.template != self.template => {
                        (id.clone(), ListedState::Outdated(self.template.into()))
                    }
                    state => (id.clone(), state),
                })
                .collect())
        };
        self.scaler
            .handle_provider_list(group, list, self.now, self.now);
    }

    fn answer_calls(&mut self) {
        while let Some((call, id, group)) = self.pending_calls.pop_front() {
            self.starts += u32::from(call == ProviderCall::Start);
            let result = self.call_provider(call, &id, group);
            self.scaler.handle_call_result(&id, result, self.now);
        }
    }

    fn call_provider(
        &mut self,
        call: ProviderCall,
        id: &LaunchId,
        group: usize,
    ) -> Result<String, ProviderError> {
        let revision = self.launch_revisions.get(id).cloned().unwrap_or_default();
        let behavior = match (self.behaviors[group], self.flaws.get(&(group, revision))) {
            (Behavior::Healthy, Some(&flaw)) => flaw,
            (behavior, _) => behavior,
        };
        let no_answer = Err(ProviderError::OutcomeUnknown("no answer".into()));
        match (call, behavior) {
            (_, Behavior::ProviderDown) => no_answer,
            (ProviderCall::Start | ProviderCall::Resume, Behavior::SoldOut) => {
                Err(ProviderError::Refused("sold out".into()))
            }
            (ProviderCall::Start | ProviderCall::Resume, _) => {
                let delay = if behavior == Behavior::NeverReady {
                    NEVER
                } else if call == ProviderCall::Start {
                    self.start_time
                } else {
                    self.start_time / RESUME_SPEEDUP
                };
                let machine = Machine {
                    template: self.template,
                    ..Machine::new(group, behavior, self.now + delay)
                };
                let earlier = self.machines.insert(id.clone(), machine);
                assert!(
                    call == ProviderCall::Resume || earlier.is_none(),
                    "{id} was started twice"
                );
                if behavior == Behavior::StartTimesOut {
                    return no_answer;
                }
                Ok(String::new())
            }
            (ProviderCall::Suspend, _) => {
                if let Some(machine) = self.machines.get_mut(id) {
                    machine.is_suspended = true;
                }
                Ok(String::new())
            }
            (ProviderCall::Stop, Behavior::StopLies) => Ok(String::new()),
            (ProviderCall::Stop, _) => {
                if self.machines.remove(id).is_some() {
                    self.stops += 1;
                }
                let last_output = "out of memory";
                Ok(last_output.into())
            }
        }
    }

    /// Serves one step's traffic, the closed-loop clients first, and returns the pool's snapshot.
    fn serve_traffic(&mut self) -> PoolSnapshot {
        let slots = self.serving() * SLOTS;
        let seconds = STEP_INTERVAL.as_secs_f64();
        // This and the following amounts are in requests.
        let can_serve: f64 = self
            .serving_machines()
            .map(|machine| self.settings.groups[machine.group].speed * f64::from(SLOTS) * seconds)
            .sum();
        let for_clients = can_serve * f64::from(self.clients.min(slots)) / f64::from(slots.max(1));
        let offered = self.backlog + self.rate * seconds;
        let for_rate = offered.min(can_serve - for_clients);
        let served = for_clients + for_rate;

        self.backlog = (offered - for_rate).min(MAX_WAIT_SECONDS * self.rate);
        while let Some(spill) = self.spills_as
            && self.backlog >= 1.0
        {
            self.backlog -= 1.0;
            self.traffic.spills.add(spill);
        }
        let asked_contexts = self.serve_long_request();
        self.traffic.requests += u64::from(self.rate > 0.0 || self.clients > 0);
        self.traffic.finished += served;
        self.traffic.output_tokens += served * TOKENS_PER_REQUEST;

        let machines = self.machines.iter();
        let serving: Vec<_> = machines
            .filter(|(_, machine)| self.is_serving(machine))
            .collect();
        for (id, machine) in &serving {
            let requests = served / serving.len() as f64;
            self.recorder
                .record(id, machine.behavior, requests, self.client_error_share);
        }

        let utilization = served / can_serve.max(1e-9);
        let ripple = if self.rate > 0.0 {
            self.steps % 2 * RIPPLE
        } else {
            0
        };
        let workers = self
            .machines
            .iter()
            .filter(|(_, machine)| self.listed_state(machine) == ListedState::Running)
            .map(|(id, machine)| self.worker_snapshot(id, machine));
        PoolSnapshot {
            traffic: self.traffic,
            running: (utilization * f64::from(slots)).round() as u32 + ripple,
            waiting: self.backlog as u32 + self.clients.saturating_sub(slots),
            speed: speed(1.0),
            workers: workers.collect(),
            evidence: self.recorder.evidence(),
            asked_contexts,
        }
    }

    /// Serves the long request if a machine can hold it, and otherwise returns its length.
    fn serve_long_request(&mut self) -> Vec<u32> {
        let Some(tokens) = self.long_request else {
            return Vec::new();
        };
        self.traffic.requests += 1;
        if !self.can_hold(tokens) {
            return vec![tokens];
        }
        self.traffic.longest.record(tokens);
        Vec::new()
    }

    /// Returns whether a serving machine has a context of this length.
    pub fn can_hold(&self, tokens: u32) -> bool {
        self.serving_machines()
            .any(|machine| self.context_lengths.get(machine.group) >= Some(&tokens))
    }

    fn worker_snapshot(&self, id: &LaunchId, machine: &Machine) -> WorkerSnapshot {
        let is_ready = machine.ready_at <= self.now;
        let condition = if !is_ready {
            Condition::new(WorkerState::Starting, "loading")
        } else if machine.behavior == Behavior::TurnsUnhealthy
            && self.now > machine.ready_at + TIME_TO_FAILURE
        {
            Condition::new(WorkerState::Unhealthy, "hung")
        } else {
            Condition::READY
        };
        WorkerSnapshot {
            id: id.0.clone(),
            launch: Some(id.clone()),
            condition,
            only_fails: is_ready && machine.behavior == Behavior::FailsEveryRequest,
            drained: false,
            retired: machine.is_retired,
            silent: false,
            open: machine.held_requests,
            slots: Some(SLOTS),
            max_model_len: self
                .context_lengths
                .get(machine.group)
                .copied()
                .filter(|_| is_ready),
            speed: is_ready.then_some(speed(self.settings.groups[machine.group].speed)),
        }
    }
}

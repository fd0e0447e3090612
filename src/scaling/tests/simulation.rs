//! Runs a scaler against a simulated cloud, with one provider for each group. Traffic is modelled
//! as a continuous flow and not as single requests, so an hour takes only a moment.
//!
//! A *group* is a kind of worker that the scaler can start, and a *launch* is one worker that it
//! has ordered. A *provider* is what starts a group's workers. A *step* is one round of the
//! scaler's decisions, made four times a second.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use crate::{
    config::{Group, ProviderConfig, ScalingConfig},
    protocol::{
        ids::LaunchId,
        scaling::ScalingStatus,
        status::{Condition, WorkerState},
    },
    scaling::{
        AdoptedLaunch, ListedState, Order, PoolSnapshot, ProviderCall, ProviderError,
        STEP_INTERVAL, Scaler, TrafficTotals, WorkerSnapshot,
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
/// How long a worker that is going to crash or turn unhealthy works first.
const TIME_TO_FAILURE: Duration = Duration::from_secs(1);
/// Traffic at a rate has this many more requests open at every other step, so that it does not look
/// like closed-loop clients.
const RIPPLE: u32 = 9;

/// How a group's provider, or the workers that it starts, behave.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Behavior {
    Healthy,
    /// The provider refuses every start and resume.
    SoldOut,
    /// The provider creates the machine, but its answer is lost.
    StartTimesOut,
    /// Every call to the provider fails.
    ProviderDown,
    /// Each new worker exits a second after it is ready.
    Crashes,
    NeverReady,
    /// Each new worker turns unhealthy a second after it is ready.
    TurnsUnhealthy,
    /// Each new worker passes its probes, but its snapshot says that every request has failed.
    FailsEveryRequest,
}

/// One worker in the simulated cloud.
#[derive(Debug)]
pub struct Machine {
    pub group: usize,
    /// The group's behavior when this machine was started.
    pub behavior: Behavior,
    pub ready_at: Instant,
    pub exits_at: Option<Instant>,
    pub is_suspended: bool,
    /// Whether the scaler has taken the machine out of routing.
    pub is_retired: bool,
    /// Open requests that end only when a test says so.
    pub held_requests: u32,
}

impl Machine {
    pub fn new(group: usize, behavior: Behavior, ready_at: Instant) -> Self {
        Self {
            group,
            behavior,
            ready_at,
            exits_at: (behavior == Behavior::Crashes).then_some(ready_at + TIME_TO_FAILURE),
            is_suspended: false,
            is_retired: false,
            held_requests: 0,
        }
    }
}

/// Whether a restarted gateway finds its groups defined as before.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Definition {
    Unchanged,
    Changed,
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
    /// Provider calls, each with its group, that the next step will answer.
    pending_calls: VecDeque<(ProviderCall, LaunchId, usize)>,
    /// Requests a second that arrive whether or not earlier ones were answered.
    pub rate: f64,
    /// Closed-loop clients, each of which waits for an answer before it sends again.
    pub clients: u32,
    /// Requests from `rate` that are waiting for a slot.
    pub backlog: f64,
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
            pending_calls: VecDeque::new(),
            rate: 0.0,
            clients: 0,
            backlog: 0.0,
            traffic: TrafficTotals::default(),
            steps: 0,
            starts: 0,
            stops: 0,
            settings,
            now,
        }
    }

    /// Restarts the gateway as after `kill -9`. Only half of the calls in progress take effect.
    pub fn restart(&mut self, definition: Definition) {
        self.pending_calls.truncate(self.pending_calls.len() / 2);
        self.answer_calls();
        // Each restart gets a range of serial numbers of its own.
        self.scaler = new_scaler(&self.settings, self.steps * 1000, self.now);
        for id in self.stored_launches.clone() {
            let group = self.scaler.group_of(&id).unwrap();
            let adopted = AdoptedLaunch {
                id,
                provider_index: group,
                price: self.settings.groups[group].price,
                is_outdated: definition == Definition::Changed,
            };
            self.scaler.adopt(adopted, self.now);
        }
        for machine in self.machines.values_mut() {
            machine.is_retired = false;
        }
        self.traffic = TrafficTotals::default();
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
        self.now += STEP_INTERVAL;
        self.steps += 1;
        self.answer_calls();
        if self.steps % STEPS_PER_LIST == 1 {
            for group in 0..self.behaviors.len() {
                self.list_machines(group);
            }
        }
        let snapshot = self.serve_traffic();
        for order in self.scaler.step(snapshot, self.now) {
            match order {
                Order::Call {
                    call,
                    id,
                    provider_index: group,
                    ..
                } => {
                    if call == ProviderCall::Start {
                        self.stored_launches.insert(id.clone());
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
        self.machines.values().filter(|machine| {
            self.listed_state(machine) == ListedState::Running
                && machine.ready_at <= self.now
                && !machine.is_retired
        })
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
                .map(|(id, machine)| (id.clone(), self.listed_state(machine)))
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
        let behavior = self.behaviors[group];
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
                let machine = Machine::new(group, behavior, self.now + delay);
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
        self.traffic.requests += u64::from(self.rate > 0.0 || self.clients > 0);
        self.traffic.finished += served;
        self.traffic.output_tokens += served * TOKENS_PER_REQUEST;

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
        }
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
            speed: is_ready.then_some(speed(self.settings.groups[machine.group].speed)),
        }
    }
}

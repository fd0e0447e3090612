//! Replays traffic against usher's own scaler and scheduler in virtual time, to learn what a config
//! would cost. The scaler decides which workers to have, and orders them from a provider. A launch
//! is one such worker, and a group is a kind of worker that it may order. A bare engine is always
//! on, and not the scaler's.
//!
//! A formula cannot predict the bill, because the scaler reacts to queues that depend on its own
//! earlier orders. So a replay runs the production scaler and pool, and simulates the clients,
//! workers and provider. The simulated provider never fails, stops a worker at once, and has a
//! worker ready exactly its group's start time (or resume time) after the order.
//!
//! Once in each [`STEP_INTERVAL`] of the scaler, the replay adds the workers that have become
//! ready, shows the scaler the pool, carries out its orders, and bills every worker for the step. A
//! worker is billed from its order, and a spare (a suspended worker) at its group's `cold_price`.
//! The traffic begins after a warm-up that is not billed, in which the scaler starts its
//! `min_workers` and spares.
//!
//! For example, with a start time of 90 s and steps of 250 ms, the warm-up lasts 90 s + 20 steps =
//! 95 s. A worker at $3.60 an hour that is ordered 10 s into the traffic gets requests from 100 s
//! on. If it is stopped at 400 s, it has cost 390 s × $0.001 = $0.39.
//!
//! The start and resume times come from the config, or else from the defaults in `setup.rs`.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    time::Duration,
};

use super::{
    fallbacks::Fallbacks,
    request::Request,
    scheduler::{CacheReporting, Scheduler, Spillover},
    setup::PoolSetup,
    simulation::{Dispatch, Router, simulate},
    totals::{BilledWorker, ReplayTotals, RequestTiming},
};
use crate::{
    protocol::ids::LaunchId,
    scaling::{Order, ProviderCall, STEP_INTERVAL, Scaler},
    sim::model::{Hardware, TokenEvent},
};

/// The warm-up lasts this many scaler steps beyond the longest start time, so that the first
/// workers have reported and the spares have been suspended when the traffic begins.
const WARM_UP_EXTRA_STEPS: u32 = 20;

/// Chooses the number of workers in place of usher's scaler, for comparisons. Its arguments are the
/// time since the traffic began, the open requests, and the workers in the pool that are not
/// draining.
pub type SizingRule<'a> = &'a mut dyn FnMut(Duration, u32, u32) -> u32;

impl PoolSetup {
    /// Plays `arrivals` for `duration`, and on until the last request has ended.
    ///
    /// `is_good` is called once for each request that finishes. With a `sizing_rule`, the rule
    /// chooses the number of workers, and usher's scaler only starts and stops them.
    pub fn replay(
        &self,
        arrivals: impl Iterator<Item = (Duration, Request)>,
        duration: Duration,
        is_good: &dyn Fn(&RequestTiming) -> bool,
        sizing_rule: Option<SizingRule>,
    ) -> ReplayTotals {
        // The cast shortens the rule's lifetime to that of the other borrows.
        let sizing_rule = sizing_rule.map(|rule| rule as SizingRule);
        let mut replay = Replay::new(self, duration, is_good, sizing_rule);
        let warm_up = replay.warm_up;
        let arrivals = arrivals.map(|(at, request)| (warm_up + at, request));
        let fleet: Vec<_> = self.bare_engines.iter().map(|bare| bare.hardware).collect();
        simulate(&fleet, arrivals, &mut replay, |_, _| {});
        replay.totals
    }
}

/// A router that wraps the [`Scheduler`], and adds the scaler, the provider and the accounting.
struct Replay<'a> {
    setup: &'a PoolSetup,
    scheduler: Scheduler,
    scaler: Scaler,
    sizing_rule: Option<SizingRule<'a>>,
    is_good: &'a dyn Fn(&RequestTiming) -> bool,
    /// The workers that the scaler has ordered and not stopped.
    launches: BTreeMap<LaunchId, Launch>,
    /// Engines that are in the scheduler's pool, but that the simulation has yet to poll for.
    new_engines: VecDeque<Hardware>,
    /// Ids of requests that failed or went to a fallback, which the simulation has yet to poll for.
    failed_requests: Vec<usize>,
    /// The timing so far of each request that has not ended, by its id.
    open_requests: HashMap<usize, RequestTiming>,
    totals: ReplayTotals,
    /// The virtual time before the traffic begins.
    warm_up: Duration,
    /// When the traffic ends.
    traffic_end: Duration,
    /// When the scaler runs next.
    next_step: Duration,
}

/// One worker at the simulated provider.
#[derive(Debug, Clone, Copy)]
struct Launch {
    /// The index of the worker's group.
    group: usize,
    state: LaunchState,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum LaunchState {
    Starting { ready_at: Duration },
    Running,
    Suspended,
}

impl<'a> Replay<'a> {
    fn new(
        setup: &'a PoolSetup,
        duration: Duration,
        is_good: &'a dyn Fn(&RequestTiming) -> bool,
        sizing_rule: Option<SizingRule<'a>>,
    ) -> Self {
        let groups = &setup.scaling.groups;
        let longest_start = groups.iter().map(PoolSetup::start_time).max();
        let warm_up = longest_start.unwrap_or_default() + WARM_UP_EXTRA_STEPS * STEP_INTERVAL;

        let mut scheduler = Scheduler::empty(setup.scheduling, CacheReporting::Hidden);
        let fallbacks = Fallbacks::new(&setup.fallbacks, setup.fallback_hardware(), warm_up);
        scheduler.spillover = Spillover::new(fallbacks);
        for bare in &setup.bare_engines {
            let slots = bare.hardware.slots;
            let launch = None;
            scheduler.add_worker(bare.id.clone(), slots, bare.price, launch, Duration::ZERO);
        }
        // All groups share provider 0.
        let providers = vec![0; groups.len()];
        let start = scheduler.instant(Duration::ZERO);
        // `owner_tag` and `last_serial` go into the launch ids, and are fixed so that replays
        // repeat.
        let owner_tag = 0;
        let last_serial = 0;
        let scaler = Scaler::new(
            setup.scaling.clone(),
            &providers,
            owner_tag,
            last_serial,
            start,
        );

        Self {
            setup,
            scheduler,
            scaler,
            sizing_rule,
            is_good,
            launches: BTreeMap::new(),
            new_engines: VecDeque::new(),
            failed_requests: Vec::new(),
            open_requests: HashMap::new(),
            totals: ReplayTotals::new(duration, groups.iter().map(|group| group.name.to_string())),
            warm_up,
            traffic_end: warm_up + duration,
            next_step: Duration::ZERO,
        }
    }

    /// Does all that happens once in each step of the scaler.
    fn step(&mut self, now: Duration) {
        self.next_step = now + STEP_INTERVAL;
        self.add_ready_workers(now);
        self.run_scaler(now);
        self.count_failed_requests();
        self.count_spilled_requests();
        if now >= self.warm_up {
            self.bill_step(now - self.warm_up);
        }
    }

    fn add_ready_workers(&mut self, now: Duration) {
        for (id, launch) in &mut self.launches {
            if let LaunchState::Starting { ready_at } = launch.state
                && ready_at <= now
            {
                let hardware = self.setup.group_hardware[launch.group];
                let price = self.setup.scaling.groups[launch.group].price;
                self.scheduler.add_worker(
                    id.0.clone(),
                    hardware.slots,
                    price,
                    Some(id.clone()),
                    now,
                );
                self.new_engines.push_back(hardware);
                launch.state = LaunchState::Running;
            }
        }
    }

    /// Shows the scaler the pool, and carries out its orders.
    fn run_scaler(&mut self, now: Duration) {
        let mut snapshot = self.scheduler.pool.snapshot();
        snapshot.traffic.spills = self.scheduler.spillover.totals;
        if let Some(rule) = &mut self.sizing_rule {
            let traffic_time = now.saturating_sub(self.warm_up);
            let open_requests = snapshot.running + snapshot.waiting;
            let ready_workers = snapshot
                .workers
                .iter()
                .filter(|worker| !worker.retired)
                .count();
            self.scaler
                .set_fixed_size(rule(traffic_time, open_requests, ready_workers as u32));
        }
        for order in self.scaler.step(snapshot, self.scheduler.instant(now)) {
            match order {
                Order::Call {
                    call,
                    id,
                    group: Some(group),
                    ..
                } => self.call_provider(call, id, group, now),
                Order::SetRetired { worker, retired } => {
                    self.scheduler.pool.set_retired(&worker, retired)
                }
                // A replay keeps no records and writes no log, and no group leaves its config.
                _ => {}
            }
        }
    }

    /// Plays the provider's part in a call from the scaler. Every call succeeds at once.
    fn call_provider(&mut self, call: ProviderCall, id: LaunchId, group: usize, now: Duration) {
        // After any call the worker is not running, so it leaves the pool if it was in it.
        self.scheduler.remove_worker(&id.0);
        self.scaler
            .handle_call_result(&id, Ok(String::new()), self.scheduler.instant(now));

        let group_config = &self.setup.scaling.groups[group];
        let state = match call {
            ProviderCall::Start => {
                if now >= self.warm_up {
                    self.totals.cold_starts += 1;
                }
                let ready_at = now + PoolSetup::start_time(group_config);
                LaunchState::Starting { ready_at }
            }
            ProviderCall::Resume => {
                self.totals.resumes += 1;
                let ready_at = now + PoolSetup::resume_time(group_config);
                LaunchState::Starting { ready_at }
            }
            ProviderCall::Suspend => LaunchState::Suspended,
            ProviderCall::Stop => {
                self.launches.remove(&id);
                return;
            }
        };
        self.launches.insert(id, Launch { group, state });
    }

    fn count_failed_requests(&mut self) {
        for request_id in self.scheduler.take_failed_requests() {
            if let Some(timing) = self.open_requests.remove(&request_id) {
                self.totals.count_failed(timing.arrived_at);
            }
            self.failed_requests.push(request_id);
        }
    }

    /// Counts the requests that have gone to a fallback, whose whole course is known by then.
    fn count_spilled_requests(&mut self) {
        for spilled in std::mem::take(&mut self.scheduler.spillover.spilled) {
            if let Some(RequestTiming { arrived_at, .. }) =
                self.open_requests.remove(&spilled.request_id)
            {
                let waited = spilled.at - self.warm_up - arrived_at;
                let timing = RequestTiming {
                    arrived_at,
                    slot_wait: waited,
                    first_token: waited + spilled.first_token,
                    last_token: waited + spilled.last_token,
                    output_tokens: spilled.output_tokens,
                };
                self.totals.count_finished(&timing, (self.is_good)(&timing));
                self.totals.bill_spill(arrived_at, spilled.dollars);
            }
            self.failed_requests.push(spilled.request_id);
        }
    }

    /// Bills every worker for the step that begins `traffic_time` after the warm-up.
    fn bill_step(&mut self, traffic_time: Duration) {
        let launched = self.launches.values().map(|launch| {
            let group = &self.setup.scaling.groups[launch.group];
            let is_on = launch.state != LaunchState::Suspended;
            BilledWorker {
                group: Some(launch.group),
                is_on,
                price: if is_on { group.price } else { group.cold_price },
            }
        });
        let bare = self.setup.bare_engines.iter().map(|bare| BilledWorker {
            group: None,
            is_on: true,
            price: bare.price,
        });
        self.totals
            .bill(traffic_time, STEP_INTERVAL, launched.chain(bare));
    }
}

impl Router for Replay<'_> {
    fn on_arrival(&mut self, request_id: usize, request: &Request, now: Duration) {
        if !self.scheduler.pool.has_ready_worker() {
            self.totals.found_no_worker += 1;
        }
        let timing = RequestTiming {
            arrived_at: now - self.warm_up,
            ..RequestTiming::default()
        };
        self.open_requests.insert(request_id, timing);
        self.scheduler.on_arrival(request_id, request, now);
    }

    fn on_token(&mut self, engine: usize, token: TokenEvent, now: Duration) {
        self.scheduler.on_token(engine, token, now);
        if !token.is_first() && !token.is_last {
            return;
        }
        let request_id = token.job_id as usize;
        let Some(timing) = self.open_requests.get_mut(&request_id) else {
            return;
        };
        let since_arrival = now - self.warm_up - timing.arrived_at;
        if token.is_first() {
            timing.first_token = since_arrival;
        }
        if token.is_last {
            timing.last_token = since_arrival;
            timing.output_tokens = token.output_tokens;
            self.totals.count_finished(timing, (self.is_good)(timing));
            self.open_requests.remove(&request_id);
        }
    }

    fn poll_dispatch(&mut self, now: Duration) -> Option<Dispatch> {
        if self.next_step <= now {
            self.step(now);
        }
        let dispatch = self.scheduler.poll_dispatch(now)?;
        if let Some(timing) = self.open_requests.get_mut(&dispatch.request_id) {
            timing.slot_wait = now - self.warm_up - timing.arrived_at;
        }
        Some(dispatch)
    }

    fn next_wakeup(&self) -> Option<Duration> {
        let keeps_stepping = self.next_step < self.traffic_end || !self.open_requests.is_empty();
        let next_step = keeps_stepping.then_some(self.next_step);
        [next_step, self.scheduler.next_wakeup()]
            .into_iter()
            .flatten()
            .min()
    }

    fn poll_new_engine(&mut self) -> Option<Hardware> {
        self.new_engines.pop_front()
    }

    fn poll_failed_request(&mut self) -> Option<usize> {
        self.failed_requests.pop()
    }
}

//! The production scaler over the production scheduler, with a provider whose workers come after a fixed time.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use super::{
    Hardware, Output, Request, Router, Scheduler,
    outcome::{Outcome, Timing},
    run,
};
use crate::{
    config::{self, Endpoint, Group, Scaling, Scheduling},
    protocol::ids::{LaunchId, WorkerId},
    scaling::{Call, Order, STEP, Scaler},
};

/// For a group that names none.
const START_TIME: Duration = Duration::from_secs(90);
const RESUME_TIME: Duration = Duration::from_secs(15);

/// In the scaler's place: from the time, the open requests and the ready workers to a number of workers.
pub type Rule<'a> = &'a mut dyn FnMut(Duration, u32, u32) -> u32;

/// An endpoint, and what its engines are made of.
#[derive(Debug, Clone)]
pub struct Setup {
    pub(crate) scheduling: Scheduling,
    pub(crate) scaling: Scaling,
    /// For each group.
    pub(crate) hardware: Vec<Hardware>,
    /// The engines that are there anyway, with their prices.
    pub(crate) bare: Vec<(WorkerId, Hardware, f64)>,
}

impl Setup {
    pub(crate) fn of(
        Endpoint {
            scheduling,
            scaling,
            workers,
            ..
        }: &Endpoint,
    ) -> Self {
        let engine = |speed, slots: Option<u32>| Hardware {
            speed,
            slots: slots.unwrap_or(Hardware::REFERENCE.slots),
            ..Hardware::REFERENCE
        };
        Self {
            scheduling: *scheduling,
            hardware: scaling
                .groups
                .iter()
                .map(|group| engine(group.speed, group.recipe.slots))
                .collect(),
            bare: workers
                .iter()
                .map(|bare| (bare.id.clone(), engine(1.0, bare.engine.slots), bare.price))
                .collect(),
            scaling: scaling.clone(),
        }
    }

    /// Of a config file's first endpoint.
    pub fn parse(config: &str) -> Result<Self, String> {
        let config =
            config::parse(config.as_bytes(), &|_, _| None).map_err(|error| error.to_string())?;
        config
            .endpoints
            .first()
            .map(Self::of)
            .ok_or_else(String::new)
    }

    pub(crate) fn delays(group: &Group) -> (Duration, Duration) {
        let start = group.start_time.unwrap_or(START_TIME);
        (start, group.resume_time.unwrap_or(RESUME_TIME.min(start)))
    }

    /// Plays the arrivals, for `duration` at least. The pool has its `min_workers` and spares when they begin.
    pub fn replay(
        &self,
        arrivals: impl Iterator<Item = (Duration, Request)>,
        duration: Duration,
        is_good: &dyn Fn(&Timing) -> bool,
        rule: Option<Rule>,
    ) -> Outcome {
        let lead = self
            .scaling
            .groups
            .iter()
            .map(|group| Self::delays(group).0)
            .max()
            .unwrap_or_default()
            + 20 * STEP;
        let mut scheduler = Scheduler::with(self.scheduling, false);
        for (id, hardware, price) in &self.bare {
            scheduler.add(id.clone(), hardware.slots, *price, None, Duration::ZERO);
        }
        let sites = vec![0; self.hardware.len()];
        let mut replay = Replay {
            scaler: Scaler::new(
                self.scaling.clone(),
                &sites,
                0,
                0,
                scheduler.instant(Duration::ZERO),
            ),
            outcome: Outcome::new(
                duration,
                self.scaling
                    .groups
                    .iter()
                    .map(|group| group.name.to_string()),
            ),
            launches: BTreeMap::new(),
            new_engines: Vec::new(),
            given_up: Vec::new(),
            open: HashMap::new(),
            next_step: Duration::ZERO,
            end: lead + duration,
            setup: self,
            scheduler,
            lead,
            is_good,
            rule: rule.map(|rule| rule as Rule),
        };
        let bare: Vec<_> = self.bare.iter().map(|&(_, hardware, _)| hardware).collect();
        run(
            &bare,
            arrivals.map(|(at, request)| (lead + at, request)),
            &mut replay,
            |_, _| {},
        );
        replay.outcome
    }
}

struct Replay<'a> {
    setup: &'a Setup,
    scheduler: Scheduler,
    scaler: Scaler,
    rule: Option<Rule<'a>>,
    /// Each with its group.
    launches: BTreeMap<LaunchId, (usize, Machine)>,
    new_engines: Vec<Hardware>,
    given_up: Vec<usize>,
    open: HashMap<usize, Timing>,
    is_good: &'a dyn Fn(&Timing) -> bool,
    outcome: Outcome,
    /// Nothing before this counts.
    lead: Duration,
    end: Duration,
    next_step: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Machine {
    ReadyAt(Duration),
    Running,
    Stopped,
}

impl Replay<'_> {
    fn step(&mut self, now: Duration) {
        self.next_step = now + STEP;
        for (id, (group, machine)) in &mut self.launches {
            if matches!(*machine, Machine::ReadyAt(at) if at <= now) {
                let (hardware, price) = (
                    self.setup.hardware[*group],
                    self.setup.scaling.groups[*group].price,
                );
                self.scheduler
                    .add(id.0.clone(), hardware.slots, price, Some(id.clone()), now);
                self.new_engines.insert(0, hardware);
                *machine = Machine::Running;
            }
        }
        let census = self.scheduler.pool.census();
        if let Some(rule) = &mut self.rule {
            let ready = census
                .workers
                .iter()
                .filter(|worker| !worker.retired)
                .count() as u32;
            self.scaler.pin(rule(
                now.saturating_sub(self.lead),
                census.running + census.waiting,
                ready,
            ));
        }
        for order in self.scaler.step(census, self.scheduler.instant(now)) {
            match order {
                Order::Call {
                    call,
                    id,
                    group: Some(group),
                    ..
                } => self.call(call, id, group, now),
                Order::Retire(worker, retired) => self.scheduler.pool.retire(&worker, retired),
                _ => {}
            }
        }
        for request in std::mem::take(&mut self.scheduler.lost) {
            self.open
                .remove(&request)
                .inspect(|timing| self.outcome.count(timing.arrived, None, false));
            self.given_up.push(request);
        }
        if let Some(at) = now.checked_sub(self.lead) {
            let launched = self.launches.values().map(|&(index, machine)| {
                let (group, is_on) = (
                    &self.setup.scaling.groups[index],
                    machine != Machine::Stopped,
                );
                (
                    Some(index),
                    is_on,
                    if is_on { group.price } else { group.cold_price },
                )
            });
            self.outcome.bill(
                at,
                STEP,
                launched.chain(
                    self.setup
                        .bare
                        .iter()
                        .map(|&(.., price)| (None, true, price)),
                ),
            );
        }
    }

    fn call(&mut self, call: Call, id: LaunchId, group: usize, now: Duration) {
        let (start, resume) = Setup::delays(&self.setup.scaling.groups[group]);
        self.scheduler.remove(&id.0);
        self.scaler
            .answered(&id, Ok(String::new()), self.scheduler.instant(now));
        self.outcome.cold_starts += u64::from(call == Call::Start && now >= self.lead);
        self.outcome.resumes += u64::from(call == Call::Resume);
        match call {
            Call::Start => self
                .launches
                .insert(id, (group, Machine::ReadyAt(now + start))),
            Call::Resume => self
                .launches
                .insert(id, (group, Machine::ReadyAt(now + resume))),
            Call::Suspend => self.launches.insert(id, (group, Machine::Stopped)),
            Call::Stop => self.launches.remove(&id),
        };
    }
}

impl Router for Replay<'_> {
    fn arrive(&mut self, request: usize, body: &Request, now: Duration) {
        self.outcome.found_no_worker += u64::from(!self.scheduler.pool.has_ready_worker());
        self.open.insert(
            request,
            Timing {
                arrived: now - self.lead,
                ..Timing::default()
            },
        );
        self.scheduler.arrive(request, body, now);
    }

    fn output(&mut self, engine: usize, output: Output, now: Duration) {
        self.scheduler.output(engine, output, now);
        if (output.written == 1 || output.is_last)
            && let Some(timing) = self.open.get_mut(&(output.job as usize))
        {
            (timing.last_token, timing.tokens) = (now - self.lead - timing.arrived, output.written);
            if output.written == 1 {
                timing.first_token = timing.last_token;
            }
            if output.is_last {
                self.outcome
                    .count(timing.arrived, Some(*timing), (self.is_good)(timing));
                self.open.remove(&(output.job as usize));
            }
        }
    }

    fn send(&mut self, now: Duration) -> Option<(usize, usize)> {
        if self.next_step <= now {
            self.step(now);
        }
        let (request, engine) = self.scheduler.send(now)?;
        self.open
            .entry(request)
            .and_modify(|timing| timing.started = now - self.lead - timing.arrived);
        Some((request, engine))
    }

    fn alarm(&self) -> Option<Duration> {
        let step = Some(self.next_step).filter(|&step| step < self.end || !self.open.is_empty());
        step.into_iter().chain(self.scheduler.alarm()).min()
    }

    fn new_engine(&mut self) -> Option<Hardware> {
        self.new_engines.pop()
    }

    fn given_up(&mut self) -> Option<usize> {
        self.given_up.pop()
    }
}

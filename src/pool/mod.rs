//! One endpoint's workers, and every decision about them.
//!
//! Nothing here reads a clock or touches a socket: time is an argument, so the same code runs in virtual time.

mod forecast;
mod health;
mod journal;
mod ledger;
mod pick;
mod policy;
mod queue;
mod speed;
mod worker;

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    time::{Duration, Instant},
};

pub use self::{
    health::Health,
    journal::{Admission, Entry, Journal, Subscriber},
    pick::{Assignment, Demand, Refusal},
    queue::Place,
    worker::{WorkerKind, WorkerSpec},
};
use self::{
    policy::{Norms, Rank},
    queue::FairQueue,
    speed::Speed,
    worker::Worker,
};
use crate::config::Scheduling;
use crate::wire::{
    control::{FinishedRequest, Outcome, Report},
    ids::{TicketId, WorkerId},
    route::DEFAULT_COST,
    status::{Condition, WorkerStatus},
};

/// A silent sidecar is dropped after this long. If it was only cut off, it joins again.
const FORGET_AFTER: Duration = Duration::from_secs(60);

/// What the ledger tells a worker in return for a report.
#[derive(Debug)]
pub struct Standing {
    pub condition: Condition,
    pub acknowledged: u64,
    pub reserved: u32,
}

/// A worker whose sidecar has not been heard from.
#[derive(Debug, PartialEq, Eq)]
pub enum Silence {
    Began(WorkerId),
    /// Time to remove it.
    Lasted(WorkerId),
}

/// `W` is whatever the caller needs to wake a request that waited.
#[derive(Debug)]
pub struct Pool<W> {
    settings: Scheduling,
    norms: Norms,
    workers: HashMap<WorkerId, Worker>,
    /// The workers that can take work, ranked for a request of the default cost. A pick looks only at the first few,
    /// so it takes about the same time in a pool of any size.
    ranking: BTreeMap<Rank, WorkerId>,
    /// When each ticket's reservation lapses, soonest first.
    holds: VecDeque<(Instant, WorkerId, TicketId)>,
    queue: FairQueue<(Demand, W)>,
    /// An idle worker whose speed is unknown or old news.
    neglected: Option<WorkerId>,
    last_trial_turn: u64,
    turns: u64,
}

impl<W> Pool<W> {
    pub fn new(settings: Scheduling) -> Self {
        let latency_target = settings.latency_target;
        Self {
            settings,
            norms: Norms { speed: Speed::ASSUMED, price_per_token: 0.0, fill: 1.0, latency_target },
            workers: HashMap::new(),
            ranking: BTreeMap::new(),
            holds: VecDeque::new(),
            queue: FairQueue::default(),
            neglected: None,
            last_trial_turn: 0,
            turns: 0,
        }
    }

    pub fn add(&mut self, spec: WorkerSpec, now: Instant) {
        self.remove(&spec.id);
        self.turns += 1;
        self.workers.insert(spec.id.clone(), Worker::new(spec, self.turns, now));
    }

    pub fn remove(&mut self, id: &WorkerId) {
        if let Some(rank) = self.workers.remove(id).and_then(|worker| worker.rank) {
            self.ranking.remove(&rank);
        }
    }

    /// Takes in a worker's report, and returns the finished requests that are news.
    pub fn report<'r>(&mut self, id: &WorkerId, report: &'r Report, now: Instant) -> &'r [FinishedRequest] {
        let finished = self.update(id, |worker| worker.hear(report, now)).unwrap_or_default();
        for done in finished.iter().filter(|done| done.outcome == Outcome::Completed) {
            let fill = f64::from(done.measure.output_tokens) / f64::from(done.measure.output_limit.max(1));
            self.norms.fill += (fill.min(1.0) - self.norms.fill) * 0.05;
        }
        // The first measurement replaces a guess that may be tenfold off, so it cannot wait for the next tick.
        if self.norms.speed == Speed::ASSUMED && self.workers.get(id).is_some_and(|w| w.speed.measured().is_some()) {
            self.survey();
        }
        finished
    }

    /// Takes in the result of a call to a sidecar's advertised URL.
    pub fn reached(&mut self, id: &WorkerId, result: Result<(), String>) {
        self.update(id, |worker| match result {
            // An engine may take minutes to start, but a sidecar listens before it joins.
            Err(reason) if !worker.reach.condition().is_ready() => worker.reach.condemn(reason),
            result => worker.reach.observe(result),
        });
    }

    /// Gives up a ticket that will never reach its worker.
    pub fn release(&mut self, id: &WorkerId, ticket: TicketId) {
        self.update(id, |worker| worker.ledger.release(ticket));
    }

    /// Lets time pass. Call it several times a second.
    pub fn tick(&mut self, now: Instant) -> Vec<Silence> {
        while let Some((_, id, ticket)) = self.holds.pop_front_if(|(lapses, ..)| *lapses <= now) {
            self.release(&id, ticket);
        }
        let mut silences = Vec::new();
        for worker in self.workers.values_mut().filter(|worker| worker.spec.kind != WorkerKind::Bare) {
            let overdue = now.saturating_duration_since(worker.last_heard).checked_sub(self.settings.report_timeout);
            if overdue.is_some() && !worker.silent {
                worker.silent = true;
                worker.rank.take().and_then(|rank| self.ranking.remove(&rank));
                silences.push(Silence::Began(worker.spec.id.clone()));
            } else if overdue.is_some_and(|overdue| overdue >= FORGET_AFTER) {
                silences.push(Silence::Lasted(worker.spec.id.clone()));
            }
        }
        self.survey();
        self.find_neglected(now);
        silences
    }

    pub fn standing(&self, id: &WorkerId) -> Option<Standing> {
        let worker = self.workers.get(id)?;
        let (acknowledged, reserved) = (worker.ledger.acknowledged(), worker.ledger.reserved());
        Some(Standing { condition: worker.condition(), acknowledged, reserved })
    }

    pub fn has_ready_worker(&self) -> bool {
        !self.ranking.is_empty() || self.workers.values().any(Worker::is_ready)
    }

    pub fn queue_depth(&self) -> usize {
        self.queue.len()
    }

    pub fn statuses(&self) -> Vec<WorkerStatus> {
        self.workers.values().map(Worker::status).collect()
    }

    /// Changes a worker, and moves it to its new place in the ranking.
    fn update<T>(&mut self, id: &WorkerId, change: impl FnOnce(&mut Worker) -> T) -> Option<T> {
        let worker = self.workers.get_mut(id)?;
        let result = change(worker);
        let rank = worker.has_room().then(|| {
            let forecast = worker.forecast(self.norms.speed);
            self.settings.policy.rank(&forecast, worker.turn, DEFAULT_COST.into(), &self.norms)
        });
        if rank != worker.rank {
            std::mem::replace(&mut worker.rank, rank).and_then(|old| self.ranking.remove(&old));
            self.ranking.extend(rank.map(|rank| (rank, id.clone())));
        }
        Some(result)
    }

    /// Works out the norms anew. Ranks follow with each worker's next report, at most a second later.
    fn survey(&mut self) {
        for (seen, speed) in self.workers.values().filter_map(|worker| worker.speed.measured()).enumerate() {
            self.norms.speed = self.norms.speed.toward(speed, 1.0 / (seen + 1) as f64);
        }
        let ready = self.workers.values().filter(|worker| worker.is_ready());
        let prices = ready.map(|worker| worker.forecast(self.norms.speed).price_per_token());
        let (sum, count) = prices.fold((0.0, 0.0), |(sum, count), price| (sum + price, count + 1.0));
        self.norms.price_per_token = sum / f64::max(count, 1.0);
    }
}

#[cfg(test)]
mod tests;

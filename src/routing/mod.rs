//! One endpoint's workers, and every decision about them.
//!
//! Nothing here reads a clock or touches a socket: time is an argument, so the same code runs in virtual time.

mod breaker;
mod ejection;
mod forecast;
mod health;
mod ledger;
mod overbook;
mod pick;
mod policy;
mod prefix_cache;
mod snapshot;
mod waiting;
mod worker;

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use foldhash::HashMap;

use self::{
    forecast::PoolAverages, ledger::Tally, policy::Rank, prefix_cache::PrefixCache,
    waiting::Waiter, worker::Worker,
};
pub use self::{
    health::Health,
    pick::{Assignment, SlotRequest},
    waiting::Refusal,
    worker::WorkerSpec,
};
use crate::{
    config::Scheduling,
    limits::{OpenRequestCounts, Place, queue::FairQueue},
    protocol::{
        control::{FinishedRequest, Outcome, Report},
        ids::{TicketId, WorkerId},
        status::{Condition, WorkerStatus},
    },
    speed::Speed,
};

/// How often a pool is told that time has passed.
pub const TICK: Duration = Duration::from_millis(100);

/// A silent sidecar is dropped after this long. If it was only cut off, it joins again.
const FORGET_AFTER: Duration = Duration::from_secs(60);

/// A survey holds the pool while it visits every worker, so each worker puts the next one off by this much.
const SURVEY_PAUSE: Duration = Duration::from_micros(100);

/// What the ledger tells a worker in return for a report.
#[derive(Debug)]
pub struct Standing {
    pub condition: Condition,
    pub acknowledged: u64,
    pub reserved: u32,
    pub wants_trial: bool,
    /// At this gateway.
    pub retired: bool,
    pub drained: bool,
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
    norms: PoolAverages,
    workers: HashMap<WorkerId, Worker>,
    /// The workers that can take work, ranked for a typical request. A pick looks only at the first few and at the warm
    /// ones, so it takes about the same time in a pool of any size.
    ranking: BTreeMap<Rank, WorkerId>,
    /// When each ticket's reservation lapses, soonest first.
    holds: VecDeque<(Instant, WorkerId, TicketId)>,
    queue: FairQueue<Waiter<W>>,
    prefix_cache: PrefixCache,
    tally: Tally,
    ejections: u64,
    /// An idle worker whose speed is unknown or old news.
    neglected: Option<WorkerId>,
    next_survey: Option<Instant>,
    last_refresh_turn: u64,
    turns: u64,
}

impl<W> Pool<W> {
    pub fn new(settings: Scheduling) -> Self {
        Self {
            settings,
            norms: PoolAverages::new(settings.latency_target),
            workers: HashMap::default(),
            ranking: BTreeMap::new(),
            holds: VecDeque::new(),
            queue: FairQueue::default(),
            prefix_cache: PrefixCache::default(),
            tally: Tally::default(),
            ejections: 0,
            neglected: None,
            next_survey: None,
            last_refresh_turn: 0,
            turns: 0,
        }
    }

    /// Keeps all that has been learned. Waiting requests keep their deadlines.
    pub fn configure(&mut self, settings: Scheduling) {
        self.settings = settings;
        self.norms.latency_target = settings.latency_target;
        self.workers
            .keys()
            .cloned()
            .collect::<Vec<_>>()
            .iter()
            .for_each(|id| self.rerank(id));
    }

    pub fn add(&mut self, spec: WorkerSpec, now: Instant) {
        self.remove(&spec.id);
        self.turns += 1;
        self.workers
            .insert(spec.id.clone(), Worker::new(spec, self.turns, now));
    }

    pub fn remove(&mut self, id: &WorkerId) {
        let Some(worker) = self.workers.remove(id) else {
            return;
        };
        worker.rank.and_then(|rank| self.ranking.remove(&rank));
        self.tally.merge(worker.ledger.tally(), -1);
        self.prefix_cache.forget(id);
    }

    /// Takes in a worker's report, and returns the finished requests that are news.
    pub fn report<'r>(
        &mut self,
        id: &WorkerId,
        report: &'r Report,
        now: Instant,
    ) -> &'r [FinishedRequest] {
        let Some(worker) = self.workers.get_mut(id) else {
            return &[];
        };
        let (finished, fault) = worker.hear(
            report,
            &mut self.prefix_cache,
            &mut self.norms,
            &mut self.tally,
            now,
        );
        let cancelled = finished
            .iter()
            .filter(|done| done.outcome == Outcome::Cancelled);
        cancelled.for_each(|done| self.queue.note_cancel(&done.key));
        if let Some(fault) = fault {
            self.consider_ejecting(id, &fault, now);
        }
        self.rerank(id);
        // The first measurement replaces a guess that may be tenfold off, so it cannot wait for the next tick.
        if self.norms.speed == Speed::ASSUMED
            && self
                .workers
                .get(id)
                .is_some_and(|w| w.speed.measured().is_some())
        {
            self.survey();
        }
        finished
    }

    /// Takes in the result of a call to a sidecar's advertised URL.
    pub fn reached(&mut self, id: &WorkerId, result: Result<(), String>) {
        let Some(Worker { reach, .. }) = self.workers.get_mut(id) else {
            return;
        };
        match result {
            // An engine may take minutes to start, but a sidecar listens before it joins.
            Err(reason) if !reach.condition().is_ready() => reach.condemn(reason),
            result => reach.observe(result),
        }
        self.rerank(id);
    }

    /// Takes a worker out, so that it only finishes what it has, or puts it back.
    pub fn drain(&mut self, id: &WorkerId, drained: bool) {
        self.workers
            .entry(id.clone())
            .and_modify(|worker| worker.drained = drained);
        self.rerank(id);
    }

    /// The same, on the scaler's word.
    pub fn retire(&mut self, id: &WorkerId, retired: bool) {
        self.workers
            .entry(id.clone())
            .and_modify(|worker| worker.retired = retired);
        self.rerank(id);
    }

    /// Gives up a ticket that will never reach its worker.
    pub fn release(&mut self, id: &WorkerId, ticket: TicketId) {
        let Some(worker) = self.workers.get_mut(id) else {
            return;
        };
        worker.ledger.release(ticket, &mut self.tally);
        self.rerank(id);
    }

    /// Lets time pass. Call it once a [`TICK`].
    pub fn tick(&mut self, now: Instant) -> Vec<Silence> {
        while let Some((_, id, ticket)) = self.holds.pop_front_if(|(lapses, ..)| *lapses <= now) {
            self.release(&id, ticket);
        }
        let mut silences = Vec::new();
        for worker in self
            .workers
            .values_mut()
            .filter(|worker| worker.spec.has_sidecar)
        {
            let overdue = now
                .saturating_duration_since(worker.last_heard)
                .checked_sub(self.settings.report_timeout);
            if overdue.is_some() && !worker.silent {
                worker.silent = true;
                worker
                    .rank
                    .take()
                    .and_then(|rank| self.ranking.remove(&rank));
                silences.push(Silence::Began(worker.spec.id.clone()));
            } else if overdue.is_some_and(|overdue| overdue >= FORGET_AFTER) {
                silences.push(Silence::Lasted(worker.spec.id.clone()));
            }
        }
        self.readmit_if_none_is_left(now);
        if self.next_survey.is_none_or(|due| now >= due) {
            self.next_survey = Some(now + SURVEY_PAUSE * self.workers.len() as u32);
            self.survey();
            self.find_neglected(now);
        }
        silences
    }

    pub fn standing(&self, id: &WorkerId, now: Instant) -> Option<Standing> {
        let worker = self.workers.get(id)?;
        let (acknowledged, reserved) = (worker.ledger.acknowledged(), worker.ledger.reserved());
        let wants_trial = worker.is_up() && worker.breaker.wants_trial(now);
        let Worker {
            retired, drained, ..
        } = *worker;
        Some(Standing {
            condition: worker.condition(),
            acknowledged,
            reserved,
            wants_trial,
            retired,
            drained,
        })
    }

    /// How long it is since a worker's last report.
    pub fn silence(&self, id: &WorkerId, now: Instant) -> Option<Duration> {
        self.workers
            .get(id)
            .map(|worker| now.saturating_duration_since(worker.last_heard))
    }

    pub fn holdings(&self, key: &str) -> OpenRequestCounts {
        self.tally.of(key)
    }

    pub fn ejections(&self) -> u64 {
        self.ejections
    }

    pub fn has_ready_worker_but(&self, tried: &[WorkerId]) -> bool {
        self.workers
            .values()
            .any(|worker| worker.is_ready() && !tried.contains(&worker.spec.id))
    }

    pub fn has_free_worker_but(&self, tried: &[WorkerId]) -> bool {
        self.ranking
            .range(..Rank::FIRST_FULL)
            .any(|(_, id)| !tried.contains(id))
    }

    pub fn has_ready_worker(&self) -> bool {
        !self.ranking.is_empty() || self.workers.values().any(Worker::is_ready)
    }

    pub fn queue_depth(&self) -> usize {
        self.queue.len()
    }

    pub fn status(&self, id: &WorkerId) -> Option<WorkerStatus> {
        self.workers.get(id).map(Worker::status)
    }

    pub fn statuses(&self) -> Vec<WorkerStatus> {
        self.workers.values().map(Worker::status).collect()
    }

    /// Moves a worker that has changed to its new place in the ranking.
    fn rerank(&mut self, id: &WorkerId) {
        let Some(worker) = self.workers.get_mut(id) else {
            return;
        };
        let rank = worker.has_room().then(|| {
            let forecast = worker.forecast(&self.norms);
            self.settings.policy.rank(
                &forecast,
                self.norms.typical_work(),
                worker.turn,
                &self.norms,
            )
        });
        if rank != worker.rank {
            std::mem::replace(&mut worker.rank, rank).and_then(|old| self.ranking.remove(&old));
            self.ranking.extend(rank.map(|rank| (rank, id.clone())));
        }
    }

    /// Works out the norms anew. Ranks follow with each worker's next report, at most a second later.
    fn survey(&mut self) {
        for (seen, speed) in self
            .workers
            .values()
            .filter_map(|worker| worker.speed.measured())
            .enumerate()
        {
            self.norms.speed = self.norms.speed.toward(speed, 1.0 / (seen + 1) as f64);
        }
        let ready = || self.workers.values().filter(|worker| worker.is_ready());
        self.norms.price_per_token =
            mean(ready().map(|worker| worker.forecast(&self.norms).price_per_token()));
        self.norms.waiting = self.queue.len() as f64 / ready().count().max(1) as f64;
        self.norms.scarcity = self.prefix_cache.scarcity();
        let established = ready().filter(|worker| worker.is_established());
        self.norms.established_load =
            mean(established.map(|worker| worker.ledger.load().requests.into()));
    }
}

fn mean(values: impl Iterator<Item = f64>) -> f64 {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    sum / f64::max(count, 1.0)
}

#[cfg(test)]
mod tests;

//! Finds a worker for a request: at once, after a wait, or behind other work on a full worker.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Place, Pool, WorkerSpec,
    ledger::MAX_BOOKED_OUTPUT,
    policy::{Rank, Tier},
    worker::Worker,
};
use crate::{
    config::Policy,
    wire::ids::{TicketId, WorkerId},
};

/// How many of the best-ranked workers are weighed for the request at hand.
const SHORTLIST: usize = 4;
/// `balanced` spends at most one pick in this many on a neglected worker, to learn whether it deserves more.
const TRIAL_EVERY: u64 = 20;
const NEGLECTED_AFTER: Duration = Duration::from_secs(60);

#[derive(Debug, Clone)]
pub struct Demand {
    pub ticket: TicketId,
    pub key: Arc<str>,
    pub cost: u32,
}

#[derive(Debug, Clone)]
pub struct Assignment {
    pub worker: WorkerSpec,
    /// Counts the worker's tickets.
    pub reqnum: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    NoWorkerReady,
    QueueFull,
    /// Every worker holds all the requests that it will.
    WorkersFull,
    /// The work could not start within `max_queue_time`.
    TooLong(Duration),
    /// It could, but only by crowding out other keys.
    OverFairShare(Duration),
}

impl<W> Pool<W> {
    /// Books a free slot, unless others are waiting for one.
    pub fn assign(&mut self, demand: &Demand, now: Instant) -> Option<Assignment> {
        if self.queue.is_empty() { self.book_free_slot(demand, now) } else { None }
    }

    pub fn enqueue(&mut self, demand: Demand, waiter: W) -> Result<Place, Refusal> {
        if self.queue.len() >= self.settings.max_waiting {
            return Err(Refusal::QueueFull);
        }
        Ok(self.queue.push(demand.key.clone(), (demand, waiter)))
    }

    /// Takes a request out of the queue. `None` means that it has been dispatched.
    pub fn withdraw(&mut self, place: &Place) -> Option<W> {
        self.queue.remove(place).map(|(_, waiter)| waiter)
    }

    /// Books a free slot for the next waiting request. Call it until `None` after anything that may free one.
    pub fn dispatch(&mut self, now: Instant) -> Option<(W, Assignment)> {
        self.ranking.first_key_value().filter(|(rank, _)| rank.tier != Tier::Full)?;
        let (demand, waiter) = self.queue.pop()?;
        Some((waiter, self.book_free_slot(&demand, now)?))
    }

    /// Books a place in a full worker's own queue, for a request that can wait here no longer.
    pub fn overbook(&mut self, demand: &Demand, now: Instant) -> Result<Assignment, Refusal> {
        let Some((_, worker)) = self.best(demand) else {
            return Err(if self.has_ready_worker() { Refusal::WorkersFull } else { Refusal::NoWorkerReady });
        };
        let wait = worker.forecast(self.norms.speed).wait(self.norms.fill);
        let wait = Duration::try_from_secs_f64(wait).unwrap_or(Duration::MAX);
        if wait > self.settings.max_queue_time {
            return Err(Refusal::TooLong(wait));
        }
        // Of two keys, each may cause half of the longest wait, so the lighter one always finds room.
        let own: u32 = worker.ledger.keys().filter(|(key, _)| **key == *demand.key).map(|(_, count)| count).sum();
        let keys = worker.ledger.keys().map(|(key, _)| key).chain(self.queue.keys()).chain([&*demand.key]);
        let own_wait = wait.mul_f64(f64::from(own) / f64::from(worker.ledger.load().requests.max(1)));
        if own_wait > self.settings.max_queue_time / keys.collect::<HashSet<_>>().len() as u32 {
            return Err(Refusal::OverFairShare(wait));
        }
        self.book(&worker.spec.id.clone(), demand, now).ok_or(Refusal::NoWorkerReady)
    }

    pub(super) fn find_neglected(&mut self, now: Instant) {
        let is_neglected = |worker: &&Worker| {
            let unpicked = worker.last_picked.is_none_or(|at| now.saturating_duration_since(at) >= NEGLECTED_AFTER);
            unpicked && worker.is_ready() && worker.ledger.load().requests == 0
        };
        if self.settings.policy == Policy::Balanced {
            let longest = self.workers.values().filter(is_neglected).min_by_key(|worker| worker.turn);
            self.neglected = longest.map(|worker| worker.spec.id.clone());
        }
    }

    fn book_free_slot(&mut self, demand: &Demand, now: Instant) -> Option<Assignment> {
        let id = match self.take_trial() {
            Some(id) => id,
            None => self.best(demand).filter(|(rank, _)| rank.tier != Tier::Full)?.1.spec.id.clone(),
        };
        self.book(&id, demand, now)
    }

    fn take_trial(&mut self) -> Option<WorkerId> {
        let id = self.neglected.take_if(|_| self.turns >= self.last_trial_turn + TRIAL_EVERY)?;
        self.workers.get(&id).filter(|worker| worker.is_ready() && worker.ledger.load().requests == 0)?;
        self.last_trial_turn = self.turns;
        Some(id)
    }

    fn best(&self, demand: &Demand) -> Option<(Rank, &Worker)> {
        let cost = demand.cost.clamp(1, MAX_BOOKED_OUTPUT).into();
        let shortlist = self.ranking.values().take(SHORTLIST).filter_map(|id| self.workers.get(id));
        let rank = |w: &Worker| self.settings.policy.rank(&w.forecast(self.norms.speed), w.turn, cost, &self.norms);
        shortlist.map(|worker| (rank(worker), worker)).min_by_key(|(rank, _)| *rank)
    }

    fn book(&mut self, id: &WorkerId, demand: &Demand, now: Instant) -> Option<Assignment> {
        self.turns += 1;
        self.holds.push_back((now + self.settings.ticket_hold, id.clone(), demand.ticket));
        let turn = self.turns;
        self.update(id, |worker| {
            worker.ledger.reserve(demand.ticket, demand.key.clone(), demand.cost);
            (worker.turn, worker.last_picked) = (turn, Some(now));
            worker.tickets += 1;
            Assignment { worker: worker.spec.clone(), reqnum: worker.tickets }
        })
    }
}

//! When a request is bound to a worker: at once, or when a slot frees.
//!
//! A waiting request belongs to no worker. It may let a free slot go to another request, if a warm or much faster worker
//! is about to have one, but that is weighed anew at every change.

use std::time::{Duration, Instant};

use super::{
    Assignment, Place, Pool, SlotRequest,
    ledger::MAX_BOOKED_PROMPT,
    pick::{Offer, Weighing},
    policy::Wait,
};
use crate::{
    limits::queue::Claim,
    protocol::{decision::Tier, ids::WorkerId, route::DEFAULT_COST},
};

/// A free slot is offered to this many requests. If all would rather wait, the first has to take it.
pub(super) const WINDOW: usize = 64;
/// A worker saves work if it has this many more tokens cached, or reads the prompt sooner by this share of a request.
const WARMER_BY: f64 = 200.0;
const SOONER_BY: f64 = 0.05;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    NoWorkerReady,
    QueueFull,
    /// Every worker holds all the requests that it will.
    WorkersFull,
    /// The work could not start by its deadline.
    TooLong(Duration),
    /// It could, but only by crowding out other keys or earlier requests.
    OverFairShare(Duration),
}

#[derive(Debug)]
pub(super) struct Waiter<W> {
    pub demand: SlotRequest,
    waker: W,
}

impl<W> Pool<W> {
    /// Books a free slot, unless others are waiting for one or this request had better wait.
    pub fn assign(&mut self, demand: &SlotRequest, now: Instant) -> Option<Assignment> {
        self.norms.traffic.asked += 1;
        let weighing = self.queue.is_empty().then(|| self.weigh(demand))?;
        let takes_it = weighing.has_free_slot()
            && self
                .worth_waiting_for(demand, &weighing, &[], false, now)
                .is_none();
        takes_it.then(|| self.book(demand, weighing, now))?
    }

    /// Refuses a request that would wait in vain, if it can wait here for `patience`.
    pub fn check_hope(&self, demand: &SlotRequest, patience: Duration) -> Result<(), Refusal> {
        let wait =
            self.queue
                .hopeless_wait(&demand.info.key, demand.priority, demand.deadline, patience);
        // A retry has waited once already.
        wait.filter(|_| demand.tried.is_empty())
            .map_or(Ok(()), |wait| Err(Refusal::TooLong(wait)))
    }

    /// Returns the request's place, and the requests that have to go to make room, which may be that very one.
    pub fn enqueue(&mut self, demand: SlotRequest, waker: W) -> (Place, Vec<W>) {
        let SlotRequest {
            priority, deadline, ..
        } = demand;
        let (prompt, cost) = (demand.info.prompt_tokens, demand.info.cost);
        // A high limit is more often a habit than a plan.
        let output = cost.min(DEFAULT_COST.max(2 * self.norms.typical_work().output as u32));
        let (tokens, bytes) = (
            prompt.min(MAX_BOOKED_PROMPT) + output,
            demand.info.body_bytes,
        );
        let claim = Claim {
            key: demand.info.key.clone(),
            priority,
            deadline,
            tokens,
            bytes,
        };
        let place = self.queue.push(claim, Waiter { demand, waker });
        let shed = std::iter::from_fn(|| match self.queue.len() > self.settings.max_waiting {
            true => self.queue.shed(|len, _| len),
            false => (self.queue.bytes() > self.settings.max_waiting_bytes)
                .then(|| self.queue.shed(|_, bytes| bytes))?,
        });
        (place, shed.map(|waiter| waiter.waker).collect())
    }

    /// Takes out a request whose client has left. `None` means that it has been dispatched or shed.
    pub fn withdraw(&mut self, place: &Place) -> Option<W> {
        self.queue.abandon(place).map(|waiter| waiter.waker)
    }

    /// Books the next waiting request that can go. Call it until `None` after anything that may free a slot.
    pub fn dispatch(&mut self, now: Instant) -> Option<(W, Assignment)> {
        let (best, _) = self
            .ranking
            .first_key_value()
            .filter(|_| !self.queue.is_empty())?;
        let (place, weighing) = if best.tier == Tier::Full {
            self.light_key_past_backlog(now)
        } else {
            self.first_taker(now)
        }?;
        let Waiter { demand, waker } = self.queue.serve(&place)?;
        Some((waker, self.book(&demand, weighing, now)?))
    }

    /// The first request that a free slot suits. Failing that, the first that had better take one than leave it idle.
    fn first_taker(&self, now: Instant) -> Option<(Place, Weighing)> {
        let (mut awaited, mut impatient, mut first) = (Vec::new(), None, None);
        for (place, Waiter { demand, .. }) in self.queue.iter(WINDOW).take(WINDOW) {
            let weighing = self.weigh(demand);
            if !weighing.has_free_slot() {
                continue;
            }
            let Some(worker) = self
                .worth_waiting_for(demand, &weighing, &awaited, true, now)
                .cloned()
            else {
                return Some((place, weighing));
            };
            if impatient.is_none()
                && self
                    .worth_waiting_for(demand, &weighing, &awaited, false, now)
                    .is_none()
            {
                impatient = Some((place, weighing));
            } else {
                first.get_or_insert((place, weighing));
            }
            awaited.push(worker);
        }
        impatient.or(first.filter(|_| self.queue.len() > WINDOW))
    }

    /// The full worker that would serve a request better than the best free one. `awaited` has an entry for each
    /// request before it that waits for a worker.
    fn worth_waiting_for<'w>(
        &self,
        demand: &SlotRequest,
        weighing: &'w Weighing,
        awaited: &[WorkerId],
        is_contested: bool,
        now: Instant,
    ) -> Option<&'w WorkerId> {
        let free = weighing.offers.first()?;
        // Under overload every request is late. If that made each take any slot, the caches would thrash.
        let since = if is_contested { demand.arrived } else { now };
        let so_far = since
            .saturating_duration_since(demand.arrived)
            .as_secs_f64();
        let time_left = demand
            .deadline
            .saturating_duration_since(since)
            .as_secs_f64();
        let full = weighing
            .offers
            .iter()
            .filter(|offer| offer.rank.tier == Tier::Full);
        let ranked = full.filter_map(
            |Offer {
                 worker,
                 forecast,
                 work,
                 ..
             }| {
                let ahead = awaited.iter().filter(|id| *id == worker).count();
                let more = Some(forecast.wait(ahead as u32, &self.norms))
                    .filter(|more| 2.0 * more < time_left)?;
                let reading_saved = free.forecast.reading(free.work) - forecast.reading(*work);
                let saves_work = work.unread + WARMER_BY < free.work.unread
                    || reading_saved > self.norms.service_time() * SOONER_BY;
                let wait = Wait {
                    so_far,
                    more,
                    saves_work,
                    is_contested,
                };
                Some((
                    self.settings
                        .policy
                        .rank_after(forecast, *work, wait, &self.norms)?,
                    worker,
                ))
            },
        );
        let (rank, worker) = ranked.min_by_key(|(rank, _)| *rank)?;
        (rank < free.rank).then_some(worker)
    }
}

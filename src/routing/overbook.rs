//! Binding a request to a full worker, which will hold it. `/route/` has to answer within 3 s, slot or no slot.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use super::{
    Assignment, Place, Pool, Refusal, SlotRequest,
    pick::{Offer, Weighing},
    waiting::{WINDOW, Waiter},
};
use crate::protocol::ids::WorkerId;

impl<W> Pool<W> {
    /// For a request that can wait here no longer. It gets any free slot, or if `overbook` a place in a full worker's
    /// own queue. `None` means that it has been dispatched or shed.
    pub fn last_call(
        &mut self,
        place: &Place,
        overbook: bool,
        now: Instant,
    ) -> Option<Result<Assignment, Refusal>> {
        let demand = self.queue.get(place)?.demand.clone();
        let weighing = self.weigh(&demand);
        let verdict = match weighing.offers.first() {
            None if self.has_ready_worker_but(&demand.tried) => Err(Refusal::WorkersFull),
            None => Err(Refusal::NoWorkerReady),
            Some(_) if weighing.has_free_slot() => Ok(()),
            Some(best) if !overbook => Err(Refusal::TooLong(self.wait_at(best))),
            Some(best) if self.would_jump_the_queue(&demand) => {
                Err(Refusal::OverFairShare(self.wait_at(best)))
            }
            Some(best) => self.may_overbook(&demand, best, now),
        };
        // A ticket that is refused for its own haste does not show that the workers' queues are full.
        let is_hasty = overbook && demand.deadline < demand.arrived + self.settings.max_queue_time;
        if verdict.is_ok() {
            self.queue.serve(place)
        } else if is_hasty {
            self.queue.remove(place)
        } else {
            self.queue
                .expire(place, now.saturating_duration_since(demand.arrived))
        };
        Some(verdict.and_then(|()| {
            self.book(&demand, weighing, now)
                .ok_or(Refusal::NoWorkerReady)
        }))
    }

    /// Tickets that wait at a worker get its slots before anything in this queue. Keys take turns there too, so a key
    /// with little at that worker joins them and need not sit out another's backlog.
    pub(super) fn light_key_past_backlog(&self, now: Instant) -> Option<(Place, Weighing)> {
        let is_light = |demand: &SlotRequest, worker: &WorkerId| {
            let Some(worker) = self
                .workers
                .get(worker)
                .filter(|worker| worker.ledger.load().requests > worker.slots())
            else {
                return false;
            };
            let own = worker.ledger.tally().of(&demand.info.key).requests;
            worker
                .ledger
                .tally()
                .iter()
                .any(|(_, other)| other.tickets > 2 * own + 1)
        };
        let shortest = self.ranking.values().next()?;
        let (place, Waiter { demand, .. }) = self
            .queue
            .iter(1)
            .take(WINDOW)
            .find(|(_, waiter)| is_light(&waiter.demand, shortest))?;
        let weighing = self.weigh(demand);
        let best = weighing
            .offers
            .first()
            .filter(|best| is_light(demand, &best.worker))?;
        // It gets the next slot, whatever the backlog.
        let wait = self.wait_at(best)
            / (best
                .forecast
                .load
                .requests
                .saturating_sub(best.forecast.slots)
                + 1);
        (wait <= demand.deadline.saturating_duration_since(now)).then_some((place, weighing))
    }

    /// Whether the proxy holds an older request whose turn comes first. Tickets that went on taking places at the
    /// workers would starve it.
    fn would_jump_the_queue(&self, demand: &SlotRequest) -> bool {
        let before = self
            .queue
            .iter(WINDOW)
            .take(WINDOW)
            .map(|(_, waiter)| &waiter.demand);
        before
            .take_while(|other| other.info.ticket != demand.info.ticket)
            .any(|other| other.info.is_proxied() && other.arrived < demand.arrived)
    }

    fn may_overbook(
        &self,
        demand: &SlotRequest,
        offer: &Offer,
        now: Instant,
    ) -> Result<(), Refusal> {
        let (wait, longest) = (self.wait_at(offer), self.settings.max_queue_time);
        if wait > demand.deadline.saturating_duration_since(now) {
            return Err(Refusal::TooLong(wait));
        }
        // Of two keys, each may cause half of the longest wait, so the lighter one always finds room.
        let tally = self
            .workers
            .get(&offer.worker)
            .ok_or(Refusal::NoWorkerReady)?
            .ledger
            .tally();
        let keys = tally
            .iter()
            .map(|(key, _)| key)
            .chain(self.queue.keys())
            .collect::<HashSet<_>>()
            .len()
            .max(1);
        let share = f64::from(tally.of(&demand.info.key).requests)
            / f64::from(offer.forecast.load.requests.max(1));
        if wait.mul_f64(share) > longest / keys as u32 {
            Err(Refusal::OverFairShare(wait))
        } else {
            Ok(())
        }
    }

    fn wait_at(&self, offer: &Offer) -> Duration {
        Duration::try_from_secs_f64(offer.forecast.wait(0, &self.norms)).unwrap_or(Duration::MAX)
    }
}

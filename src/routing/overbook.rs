//! Decides when a request may be assigned to a full worker, to wait in that worker's own queue.
//!
//! A call to `/route/` has to be answered within 3 s, whether or not a slot is free, but its
//! request may be willing to wait much longer. So such a request can get a ticket for a full worker
//! (overbooking). The requests that wait at a worker are its *backlog*. Tickets that wait at a
//! worker get its slots before anything in the gateway's queue, so three rules keep that fair:
//!
//! 1. The expected wait must be within the request's deadline, and the request's API key must not
//!    account for more of that wait than `max_queue_time` divided among the keys that are at the
//!    worker or in the gateway's queue.
//! 2. A ticket must not overtake a proxied request that is ahead of it in the queue, if that is
//!    older or another key's.
//! 3. A key with few requests at a worker may join another key's backlog there at once, even with a
//!    proxied request, and regardless of rules 1 and 2. Keys take turns at a worker too, so it only
//!    needs the next free slot to come within its deadline.
//!
//! For example, a worker has one slot, each request takes 5 s, and `max_queue_time` is 30 s. Key A
//! has one request there and key B has four, so a new request would wait 25 s. Each key may account
//! for 30 / 2 = 15 s. B accounts for 25 × 4/5 = 20 s and is refused, while A, at 5 s, gets a
//! ticket.

use std::{collections::HashSet, time::Instant};

use super::{
    Pool,
    pick::{Evaluation, Shortlist},
    slot_request::{Refusal, SlotRequest},
    waiting::LOOKAHEAD,
    worker::Worker,
};
use crate::{limits::QueueHandle, protocol::ids::WorkerId};

impl<W> Pool<W> {
    /// Checks that a request may wait at the `full` worker (rules 1 and 2).
    pub(super) fn check_overbooking(
        &self,
        request: &SlotRequest,
        full: &Evaluation,
        now: Instant,
    ) -> Result<(), Refusal> {
        let wait = full.wait(&self.averages);
        let Some(worker) = self.workers.get(&full.worker) else {
            return Err(Refusal::NoWorkerReady);
        };
        if self.would_overtake_proxied(request, worker) {
            return Err(Refusal::OverFairShare(wait));
        }
        if wait > request.deadline.saturating_duration_since(now) {
            return Err(Refusal::WaitTooLong(wait));
        }

        let counts = worker.ledger.counts_by_key();
        let keys_at_worker = counts.iter().map(|(key, _)| key);
        let competing_keys: HashSet<&str> = keys_at_worker.chain(self.queue.keys()).collect();
        // With two keys, each may account for half of the longest wait, so the lighter key always
        // finds room.
        let fair_wait = self.settings.max_queue_time / competing_keys.len().max(1) as u32;
        let own_share = f64::from(counts.get(&request.info.key).requests)
            / f64::from(full.forecast.load.requests.max(1));
        if wait.mul_f64(own_share) > fair_wait {
            return Err(Refusal::OverFairShare(wait));
        }
        Ok(())
    }

    /// Chooses a waiting request that may join another key's backlog while all workers are full
    /// (rule 3), and returns it with its shortlist (the workers that were scored for it). Only each
    /// key's next request is considered.
    pub(super) fn request_to_pass_backlog(&self, now: Instant) -> Option<(QueueHandle, Shortlist)> {
        // Full workers are ranked by their wait.
        let shortest_wait_worker = self.ranking.values().next()?;
        let (handle, waiter) = self
            .waiting_requests(1)
            .filter(|(_, waiter)| !self.is_at_ticket_limit(&waiter.request, now))
            .take(LOOKAHEAD)
            .find(|(_, waiter)| self.is_light_key_at(&waiter.request, shortest_wait_worker))?;
        let request = &waiter.request;
        let shortlist = self.shortlist(request);
        let best = shortlist.best()?;
        if !self.is_light_key_at(request, &best.worker) {
            return None;
        }
        // The request gets the worker's next free slot, however long the backlog is.
        let backlog = best
            .forecast
            .load
            .requests
            .saturating_sub(best.forecast.slots);
        let wait = best.wait(&self.averages) / (backlog + 1);
        let time_left = request.deadline.saturating_duration_since(now);
        (wait <= time_left).then_some((handle, shortlist))
    }

    /// Tells whether a worker has a backlog, and some key has at least 2n + 2 tickets there, where
    /// n is the number of requests that this request's key has there.
    fn is_light_key_at(&self, request: &SlotRequest, id: &WorkerId) -> bool {
        let Some(worker) = self.workers.get(id) else {
            return false;
        };
        if worker.ledger.load().requests <= worker.slots() {
            return false;
        }
        let counts = worker.ledger.counts_by_key();
        let own_requests = counts.get(&request.info.key).requests;
        counts
            .iter()
            .any(|(_, other)| other.tickets > 2 * own_requests + 1)
    }

    /// Tells whether a proxied request that is older or another key's is ahead of this request, among
    /// the first [`LOOKAHEAD`] in the queue, and could run on `worker`. That request would starve if tickets kept filling the workers'
    /// queues.
    fn would_overtake_proxied(&self, request: &SlotRequest, worker: &Worker) -> bool {
        self.waiting_requests(LOOKAHEAD)
            .take(LOOKAHEAD)
            .map(|(_, waiter)| &waiter.request)
            .take_while(|other| other.info.ticket != request.info.ticket)
            .filter(|other| other.info.is_proxied())
            .filter(|other| {
                self.catalog
                    .able(&other.needs)
                    .admit(worker.class)
                    .is_some()
            })
            .any(|other| other.arrived < request.arrived || other.info.key != request.info.key)
    }
}

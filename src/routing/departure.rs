//! How a worker leaves a pool when a reload has removed it, or its endpoint, from the config.
//!
//! Normally the worker gets no more requests from that moment. But the requests in the queue were
//! accepted while it was there, and would all time out if it was the last ready worker. In that
//! case it goes on serving until they have left the queue, or another worker is ready.
//!
//! For example, a reload moves an endpoint's only engine, which has 4 slots, while 4 requests run
//! and 3 wait. The engine also runs those 3, then drains, and is removed when the last has ended.

use std::time::Instant;

use super::{Pool, track_record::TrackRecord};
use crate::protocol::ids::WorkerId;

/// How far a worker has got in leaving.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Departure {
    /// The worker still gets requests, for the sake of those that were waiting at this time.
    ServingQueue { since: Instant },
    /// The worker only finishes its open requests.
    Draining,
}

impl<W> Pool<W> {
    /// Marks a worker as no longer in the config. Follow this with [`Self::advance_departure`].
    pub fn begin_departure(&mut self, id: &WorkerId, now: Instant) {
        if let Some(worker) = self.workers.get_mut(id) {
            let serving = Departure::ServingQueue { since: now };
            worker.departure.get_or_insert(serving);
        }
    }

    /// Puts a departing worker back into service, because the config has it again.
    pub fn cancel_departure(&mut self, id: &WorkerId) {
        if let Some(worker) = self.workers.get_mut(id) {
            worker.departure = None;
        }
        self.rerank(id);
    }

    /// Drains a departing worker once the queue no longer needs it. Returns whether the worker
    /// still has work to do.
    pub fn advance_departure(&mut self, id: &WorkerId) -> bool {
        let Some(worker) = self.workers.get(id) else {
            return false;
        };
        let is_busy = worker.ledger.load().requests > 0;
        if let Some(Departure::ServingQueue { since }) = worker.departure {
            if worker.is_ready() && self.queue_needs_departing_workers(since) {
                return true;
            }
            if let Some(worker) = self.workers.get_mut(id) {
                worker.departure = Some(Departure::Draining);
            }
            self.rerank(id);
        }
        is_busy
    }

    /// Returns the most requests that a departing worker may still have its engine run at once.
    pub fn slots_still_needed(&self, id: &WorkerId) -> u32 {
        let Some(worker) = self.workers.get(id) else {
            return 0;
        };
        let open = worker.ledger.load().requests;
        match (worker.departure, worker.engine()) {
            (Some(Departure::ServingQueue { .. }), Some(engine)) => {
                open.max(engine.slots.unwrap_or(0))
            }
            _ => open,
        }
    }

    /// Returns what the pool has learned of a worker's speed and reliability.
    pub fn track_record(&self, id: &WorkerId) -> Option<TrackRecord> {
        Some(self.workers.get(id)?.record.clone())
    }

    /// Gives a new worker what was learned of its engine under an earlier worker.
    pub fn set_track_record(&mut self, id: &WorkerId, record: TrackRecord) {
        if let Some(worker) = self.workers.get_mut(id) {
            worker.record = record;
        }
        self.rerank(id);
    }

    pub fn set_endpoint_removed(&mut self, is_removed: bool) {
        self.is_endpoint_removed = is_removed;
    }

    pub fn is_endpoint_removed(&self) -> bool {
        self.is_endpoint_removed
    }

    /// Empties the queue if nothing can serve it any more, and returns the requests' wakers.
    pub fn shed_hopeless_requests(&mut self) -> Vec<W> {
        if !self.is_endpoint_removed || self.has_ready_worker() {
            return Vec::new();
        }
        let waiters = std::iter::from_fn(|| self.queue.pop(|_| 0));
        waiters.map(|waiter| waiter.waker).collect()
    }

    /// Tells whether a request that arrived by `since` still waits, with no ready worker that stays.
    fn queue_needs_departing_workers(&self, since: Instant) -> bool {
        let mut waiting = self.waiting_requests(usize::MAX);
        let mut workers = self.workers.values();
        waiting.any(|(_, waiter)| waiter.request.arrived <= since)
            && !workers.any(|worker| worker.departure.is_none() && worker.is_ready())
    }
}

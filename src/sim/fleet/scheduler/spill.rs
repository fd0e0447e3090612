//! Moves requests from the simulated pool's queue to the endpoint's fallbacks, as the gateway does.
//!
//! A request is *spilled* to a fallback once it has waited for that fallback's `after`, or at once
//! if the pool refuses it. If no fallback is available, it stays with the pool.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use super::Scheduler;
use crate::{
    limits::QueueHandle,
    protocol::cluster::Spills,
    routing::SlotRequest,
    sim::fleet::fallbacks::{Fallbacks, RequestTokens, Spilled},
};

/// The wait that a refused request counts as having had, which is enough for any fallback.
const REFUSED: Duration = Duration::MAX;

/// The fallbacks, and the requests that may go or have gone to them.
pub(in crate::sim::fleet) struct Spillover {
    fallbacks: Fallbacks,
    /// The queued requests by their ids. It stays empty if there is no fallback.
    queued: HashMap<usize, QueuedRequest>,
    /// When a request will have waited long enough for a fallback, with its id. An entry stays after
    /// its request has left the queue.
    due: BTreeSet<(Duration, usize)>,
    /// The spilled requests that have yet to be counted in the results.
    pub spilled: Vec<Spilled>,
    /// All spills so far, as the scaler is told of them.
    pub totals: Spills,
}

struct QueuedRequest {
    arrived_at: Duration,
    queue_position: QueueHandle,
    size: RequestTokens,
}

impl Spillover {
    pub fn new(fallbacks: Fallbacks) -> Self {
        Self {
            fallbacks,
            queued: HashMap::new(),
            due: BTreeSet::new(),
            spilled: Vec::new(),
            totals: Spills::default(),
        }
    }

    /// Notes that a request has begun to wait in the pool's queue.
    pub(super) fn watch(
        &mut self,
        request_id: usize,
        queue_position: &QueueHandle,
        size: RequestTokens,
        now: Duration,
    ) {
        if self.fallbacks.is_empty() {
            return;
        }
        let times = self.fallbacks.waits().map(|after| now + after);
        self.due.extend(times.map(|at| (at, request_id)));
        let request = QueuedRequest {
            arrived_at: now,
            queue_position: queue_position.clone(),
            size,
        };
        self.queued.insert(request_id, request);
    }

    /// Notes that a request has been given a worker.
    pub(super) fn forget(&mut self, request_id: usize) {
        self.queued.remove(&request_id);
    }

    /// Returns when a request may next have waited long enough.
    pub(super) fn next_due(&self) -> Duration {
        self.due.first().map_or(Duration::MAX, |&(at, _)| at)
    }
}

impl Scheduler {
    /// Spills a new request that the pool refuses to queue, and returns whether it has.
    pub(super) fn spill_if_rejected(
        &mut self,
        request_id: usize,
        request: &SlotRequest,
        size: RequestTokens,
        now: Duration,
    ) -> bool {
        let max_wait = self.settings.max_queue_time;
        !self.spillover.fallbacks.is_empty()
            && self.pool.reject_early(request, max_wait).is_err()
            && self.try_spill(request_id, size, REFUSED, now)
    }

    /// Spills a request that the queue has dropped, or else fails it.
    pub(super) fn spill_or_fail(&mut self, request_id: usize, now: Duration) {
        let queued = self.spillover.queued.remove(&request_id);
        if !queued.is_some_and(|request| self.try_spill(request_id, request.size, REFUSED, now)) {
            self.fail(request_id);
        }
    }

    /// Spills the queued requests that have waited long enough.
    pub(super) fn spill_due_requests(&mut self, now: Duration) {
        while self.spillover.next_due() <= now
            && let Some((_, request_id)) = self.spillover.due.pop_first()
        {
            if let Some(request) = self.spillover.queued.get(&request_id)
                && self.try_spill(request_id, request.size, now - request.arrived_at, now)
                && let Some(request) = self.spillover.queued.remove(&request_id)
            {
                self.pool.withdraw(&request.queue_position);
            }
        }
    }

    /// Gives a request to the first fallback that is available, and returns whether one was.
    fn try_spill(
        &mut self,
        request_id: usize,
        size: RequestTokens,
        waited: Duration,
        now: Duration,
    ) -> bool {
        let spillover = &mut self.spillover;
        let Some(index) = spillover.fallbacks.choose(size, waited, now) else {
            return false;
        };
        let spilled = spillover.fallbacks.run(index, request_id, size, now);
        spillover.spilled.push(spilled);
        let claims = Spills::one(size.prompt_tokens, size.output_limit);
        spillover.totals.add(claims);
        self.open_requests.remove(&request_id);
        true
    }
}

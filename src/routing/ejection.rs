//! Whether a worker's fault is its own. One that all share, such as a bad deployment, is no reason to eject any.

use std::time::Instant;

use super::{Pool, breaker::Fault, worker::Worker};
use crate::protocol::ids::WorkerId;

impl<W> Pool<W> {
    /// Takes in a failure that the worker cannot report itself: the gateway did not get through to it.
    pub fn blame(&mut self, id: &WorkerId, error: String, now: Instant) {
        let Some(worker) = self.workers.get_mut(id) else {
            return;
        };
        worker.breaker.note_answer(true, now);
        worker.age(now);
        if let Some(fault) = worker.breaker.fail(error) {
            self.consider_ejecting(id, &fault, now);
        }
        self.rerank(id);
    }

    pub(super) fn consider_ejecting(&mut self, id: &WorkerId, fault: &Fault, now: Instant) {
        let others = || {
            self.workers
                .values()
                .filter(|worker| worker.spec.id != *id && worker.is_up())
        };
        let does_better = |other: &Worker| other.is_ready() && other.breaker.is_free_of(fault);
        // Requests that fail on any engine could take out one worker after another. A hang is surer.
        let (out, all) = (
            others().filter(|other| !other.is_ready()).count(),
            others().count() + 1,
        );
        let may_go = matches!(fault, Fault::Hung(_)) || 2 * out < all;
        if self.settings.eject
            && may_go
            && others().any(does_better)
            && let Some(worker) = self
                .workers
                .get_mut(id)
                .filter(|worker| worker.breaker.ejected().is_none())
        {
            worker.breaker.eject(fault, now);
            self.ejections += 1;
        }
    }

    /// The workers for whose sake others were ejected may be gone since. A doubtful worker is better than none.
    pub(super) fn readmit_if_none_is_left(&mut self, now: Instant) {
        if !self.has_ready_worker() {
            self.workers
                .values_mut()
                .filter(|worker| worker.is_up())
                .for_each(|worker| worker.breaker.readmit(now));
        }
    }
}

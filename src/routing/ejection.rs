//! Decides whether a worker with a fault is ejected, which means that it gets no requests until it
//! is readmitted (outlier detection). Each worker's circuit breaker finds the faults: the worker
//! hangs, fails too many requests, or has become far slower.
//!
//! A fault is not always the worker's own. A bad deployment, or requests that fail on any engine,
//! would have one worker after another ejected until none was left. Only the gateway sees all of
//! the workers, so it decides, by these rules:
//!
//! - A worker is ejected only while another ready worker shows no sign of the same fault, which is
//!   also true of one that has had no requests. So the last ready worker is never ejected. A hang
//!   counts as one worker's own, so any other ready worker is enough.
//! - Failures and slowness eject no more workers once half of the pool is ejected, not counting
//!   workers that are out for another reason. A hang is surer evidence, and has no such limit.
//! - If no worker is ready all the same, the ejected workers are readmitted.
//!
//! For example, in a pool of four, A and B fail and are ejected. When C fails too, it stays,
//! because half of the pool is out. If C hangs, it is ejected, since D is ready. If D is then
//! drained, A, B and C are readmitted.
//!
//! The endpoint's `eject = false` turns ejection off.

use std::time::Instant;

use super::{Pool, breaker::Fault};
use crate::protocol::ids::WorkerId;

impl<W> Pool<W> {
    /// Records a failure that the worker cannot report itself: the gateway could not get a request
    /// through to its sidecar. Enough such failures are a fault.
    pub fn record_connection_failure(&mut self, id: &WorkerId, error: String, now: Instant) {
        let Some(worker) = self.workers.get_mut(id) else {
            return;
        };
        let fault = worker.record.breaker.record_connection_failure(error, now);
        worker.update_penalties(now);
        if let Some(fault) = fault {
            self.consider_ejecting(id, &fault, now);
        }
        self.rerank(id);
    }

    /// Ejects a worker for `fault`, if the rules allow it.
    pub(super) fn consider_ejecting(&mut self, id: &WorkerId, fault: &Fault, now: Instant) {
        if self.may_eject(id, fault)
            && let Some(worker) = self.workers.get_mut(id)
            && !worker.record.breaker.is_ejected()
        {
            worker.record.breaker.eject(fault, now);
            self.ejections += 1;
        }
    }

    /// Readmits the ejected workers if no worker is ready. The healthy workers that justified their
    /// ejection may have left since, and a doubtful worker is better than none. Each gets requests
    /// from its next report, which ranks it again.
    pub(super) fn readmit_if_none_is_ready(&mut self, now: Instant) {
        if self.has_ready_worker() {
            return;
        }
        for worker in self.workers.values_mut() {
            if worker.is_ready_unless_ejected() {
                worker.record.breaker.readmit(now);
            }
        }
    }

    fn may_eject(&self, id: &WorkerId, fault: &Fault) -> bool {
        let others = || {
            self.workers
                .values()
                .filter(|worker| worker.spec.id != *id && worker.is_ready_unless_ejected())
        };
        let ejected = others().filter(|other| !other.is_ready()).count();
        let pool_size = others().count() + 1;
        let is_within_limit = matches!(fault, Fault::Hung(_)) || 2 * ejected < pool_size;
        self.settings.eject
            && is_within_limit
            && others()
                .any(|other| other.is_ready() && other.record.breaker.shows_no_sign_of(fault))
    }
}

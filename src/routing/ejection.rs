//! Decides whether a worker with a fault is ejected, which means that it gets no requests until it
//! is readmitted (outlier detection). Each worker's circuit breaker finds the faults: the worker
//! hangs, fails too many requests, or has become far slower.
//!
//! A fault is not always the worker's own. A bad deployment, or requests that fail on any engine,
//! would have one worker after another ejected until none was left. Only the gateway sees all of
//! the workers, so it decides, by these rules:
//!
//! - The last ready worker is never ejected. A hang counts as one worker's own, so any other ready
//!   worker is enough. For slowness, one of them must not be slow.
//! - An API key's failures count only if its requests work elsewhere: half of the other ready
//!   workers show no sign of failing them, which is also true of a worker that has had none, or one
//!   that shows no sign has completed several requests since those failures began.
//! - While several keys use the pool, failures and slowness have to be seen by two of them. A worker
//!   that fails only one key's requests is avoided by that key, and stays for the others. It is
//!   ejected all the same if it then fails a trial (a one-token request of its own), or serves
//!   nobody for 10 s.
//! - Failures and slowness eject no more workers once half of the pool is ejected, not counting
//!   workers that are out for another reason. A hang is surer evidence, and has no such limit.
//! - If no worker is ready all the same, the ejected workers are readmitted.
//!
//! For example, in a pool of four, A and B fail and are ejected. When C fails too, it stays,
//! because half of the pool is out. If C hangs, it is ejected, since D is ready. If D is then
//! drained, A, B and C are readmitted.
//!
//! The endpoint's `eject = false` turns ejection off.

use std::{sync::Arc, time::Instant};

use super::{Pool, breaker::Fault, failures::NO_KEY, worker::Worker};
use crate::protocol::ids::WorkerId;

impl<W> Pool<W> {
    /// Records a failure that the worker cannot report itself: the gateway could not get a request
    /// through to its sidecar. Enough such failures are a fault.
    pub fn record_connection_failure(&mut self, id: &WorkerId, error: String, now: Instant) {
        let Some(worker) = self.workers.get_mut(id) else {
            return;
        };
        let fault = worker.record.breaker.record_connection_failure(error, now);
        worker.update_penalties(&self.recent_keys, now);
        if let Some(fault) = fault {
            self.consider_ejecting(id, &fault, now);
        }
        self.rerank(id);
    }

    /// Ejects a worker for `fault` if the rules allow it, or else has the keys that it fails avoid it.
    pub(super) fn consider_ejecting(&mut self, id: &WorkerId, fault: &Fault, now: Instant) {
        let Some(worker) = self.workers.get(id) else {
            return;
        };
        if !self.settings.eject || worker.record.breaker.is_ejected() {
            return;
        }
        let failing_keys = self.keys_that_fail_mainly_on(worker);
        let ejects = self.may_eject(worker, fault, &failing_keys, now);
        let Some(worker) = self.workers.get_mut(id) else {
            return;
        };
        let breaker = &mut worker.record.breaker;
        if ejects {
            breaker.eject(fault, now);
            self.ejections += 1;
            return;
        }
        for key in failing_keys {
            if breaker.failures.is_fault_for(&key) && self.recent_keys.has_other_than(&key, now) {
                breaker.failures.avoid(&key, now);
                if *key != *NO_KEY && breaker.failures.is_fault() {
                    breaker.ask_for_confirming_trial();
                }
            }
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

    /// `failing_keys` are the keys whose requests fail on the worker, and work elsewhere.
    fn may_eject(
        &self,
        worker: &Worker,
        fault: &Fault,
        failing_keys: &[Arc<str>],
        now: Instant,
    ) -> bool {
        let ready = self.ready_besides(worker).count();
        let others = self
            .workers
            .values()
            .filter(|other| other.spec.id != worker.spec.id && other.is_ready_unless_ejected())
            .count();
        let ejected = others - ready;
        let is_within_limit = 2 * ejected < others + 1;
        let is_alone = |key: &str| !self.recent_keys.has_other_than(key, now);
        let breaker = &worker.record.breaker;
        match fault {
            Fault::Hung(_) => ready > 0,
            Fault::Failing(_) => {
                let is_confirmed = match failing_keys {
                    [] => false,
                    [key] => {
                        **key == *NO_KEY
                            || is_alone(key)
                            || breaker.failures.has_served_nobody_while_failing(key, now)
                    }
                    _ => true,
                };
                is_within_limit && is_confirmed && breaker.failures.is_fault()
            }
            Fault::Slow(_) => {
                let is_fast =
                    |other: &Worker| !other.record.breaker.slowdown.last_request_was_slow();
                is_within_limit
                    && breaker.slowdown.only_slow_key().is_none_or(is_alone)
                    && self.ready_besides(worker).any(is_fast)
            }
        }
    }

    /// Lists the keys whose requests fail on a worker, and work elsewhere.
    fn keys_that_fail_mainly_on(&self, worker: &Worker) -> Vec<Arc<str>> {
        let ready = self.ready_besides(worker).count();
        let works_elsewhere = |&(key, failing_since): &(&Arc<str>, Instant)| {
            let others = self
                .ready_besides(worker)
                .filter(|other| !is_first_result_on_its_way(other))
                .map(|other| &other.record.breaker.failures);
            let mut working = others
                .filter(|other| other.seems_to_work_for(key))
                .enumerate();
            working.any(|(index, other)| {
                2 * (index + 1) >= ready || other.has_worked_since(failing_since)
            })
        };
        let failing = worker.record.breaker.failures.failing_keys();
        failing
            .filter(works_elsewhere)
            .map(|(key, _)| key.clone())
            .collect()
    }

    fn ready_besides<'a>(&'a self, worker: &'a Worker) -> impl Iterator<Item = &'a Worker> {
        let workers = self.workers.values();
        workers.filter(|other| other.spec.id != worker.spec.id && other.is_ready())
    }
}

/// Tells whether a worker has completed nothing, and has not reported since it was given a request.
/// It may have failed that request already, so its clean record shows nothing.
fn is_first_result_on_its_way(worker: &Worker) -> bool {
    worker.record.completed == 0 && worker.last_picked_at > Some(worker.last_report_at)
}

//! Describes a pool to its scaler, which decides how many workers the pool should have.

use super::{Pool, worker::Worker};
use crate::scaling::{Comparison, Evidence, PoolSnapshot};

impl<W> Pool<W> {
    /// Returns how many requests have asked for a worker since the pool was created. Each retry
    /// counts again.
    pub fn request_count(&self) -> u64 {
        self.averages.traffic.requests
    }

    /// Returns the pool's present workers, load and traffic totals.
    pub fn snapshot(&self) -> PoolSnapshot {
        let workers: Vec<_> = self.workers.values().map(Worker::snapshot).collect();
        let mut running = 0;
        let mut waiting = self.waiting_demand() as u32;
        // The load of a silent worker is out of date, so it does not count.
        for worker in workers.iter().filter(|worker| !worker.silent) {
            let in_slots = worker.open.min(worker.slots.unwrap_or(u32::MAX));
            running += in_slots;
            waiting += worker.open - in_slots;
        }
        // Tickets that will probably lapse are no demand, and nor is the wait that they cause for
        // other requests.
        let uncredited = self.unused_tickets_without_credit();
        running -= uncredited.saturating_sub(waiting).min(running);
        waiting = waiting.saturating_sub(uncredited);
        PoolSnapshot {
            traffic: self.averages.traffic,
            waiting,
            running,
            speed: self.averages.speed,
            workers,
            evidence: self.evidence(),
            asked_contexts: Vec::new(),
        }
    }

    /// Makes the pool gather evidence for these comparisons of new and old workers, and no others.
    pub fn set_comparisons(&mut self, comparisons: Vec<Comparison>) {
        self.comparisons.set(comparisons);
    }

    fn evidence(&self) -> Vec<Evidence> {
        let mut all_evidence = self.comparisons.evidence();
        for evidence in &mut all_evidence {
            for worker in self.workers.values() {
                if let Some(id) = &worker.spec.launch
                    && let Some(launch) = evidence.launches.get_mut(id)
                {
                    launch.is_ejected = worker.is_ready_unless_ejected() && !worker.is_ready();
                }
            }
        }
        all_evidence
    }
}

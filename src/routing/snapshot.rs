//! Describes a pool to its scaler.

use super::{Pool, worker::Worker};
use crate::scaling::PoolSnapshot;

impl<W> Pool<W> {
    /// Returns how many requests have asked for a worker since the pool was created.
    #[deprecated(note = "rename:request_count")]
    pub fn asked(&self) -> u64 {
        self.averages.traffic.asked
    }

    /// Returns the pool's present workers, load and traffic totals.
    #[deprecated(note = "rename:snapshot")]
    pub fn census(&self) -> PoolSnapshot {
        let workers: Vec<_> = self.workers.values().map(Worker::snapshot).collect();
        let mut running = 0;
        let mut waiting = self.queue.len() as u32;
        // The load of a silent worker is out of date, so it does not count.
        for worker in workers.iter().filter(|worker| !worker.silent) {
            let in_slots = worker.open.min(worker.slots.unwrap_or(u32::MAX));
            running += in_slots;
            waiting += worker.open - in_slots;
        }
        PoolSnapshot {
            traffic: self.averages.traffic,
            waiting,
            running,
            speed: self.averages.speed,
            workers,
        }
    }
}

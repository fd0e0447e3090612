//! Describes a pool to its scaler.

use super::Pool;
use crate::scaling::PoolSnapshot;

impl<W> Pool<W> {
    /// How many requests have asked for a worker so far.
    pub fn asked(&self) -> u64 {
        self.norms.traffic.asked
    }

    pub fn census(&self) -> PoolSnapshot {
        let workers: Vec<_> = self
            .workers
            .values()
            .map(|worker| worker.sighting())
            .collect();
        let heard = || workers.iter().filter(|worker| !worker.silent);
        let running: u32 = heard()
            .map(|worker| worker.open.min(worker.slots.unwrap_or(u32::MAX)))
            .sum();
        let waiting =
            heard().map(|worker| worker.open).sum::<u32>() - running + self.queue.len() as u32;
        PoolSnapshot {
            traffic: self.norms.traffic,
            waiting,
            running,
            speed: self.norms.speed,
            workers,
        }
    }
}

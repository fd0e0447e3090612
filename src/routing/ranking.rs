//! Keeps a pool's ranking of its workers up to date, with the averages that the ranks depend on.

use super::{Pool, catalog::Absence, forecast::Work, policy::Rank, worker::Worker};
use crate::protocol::ids::WorkerId;

impl<W> Pool<W> {
    /// Moves a worker to the class of its present abilities, where it has no rank yet.
    pub(super) fn reclassify(&mut self, id: &WorkerId) {
        let Some(worker) = self.workers.get(id) else {
            return;
        };
        let old_class = worker.class;
        let known = self.catalog.class(old_class);
        if known.is_some_and(|class| worker.has_abilities(&class.abilities)) {
            return;
        }
        // The new class comes first, so that a model that stays is never absent.
        let new_class = self.catalog.join(worker.abilities());
        self.set_rank(id, None);
        self.catalog.leave(old_class, Absence::Unloaded);
        if let Some(worker) = self.workers.get_mut(id) {
            worker.class = new_class;
        }
    }

    /// Updates a worker's position in the ranking, which does not follow its changes by itself.
    pub(super) fn rerank(&mut self, id: &WorkerId) {
        let Some(worker) = self.workers.get(id) else {
            return;
        };
        let new_rank = worker.has_room().then(|| {
            let forecast = worker.forecast(&self.averages);
            let work = Work::typical(&self.averages);
            let policy = self.settings.policy;
            policy.rank(&forecast, work, worker.last_pick_number, &self.averages)
        });
        if new_rank != worker.rank {
            self.set_rank(id, new_rank);
        }
    }

    /// Puts a worker at a position in the pool's ranking and its class's, or takes it out of both.
    pub(super) fn set_rank(&mut self, id: &WorkerId, new_rank: Option<Rank>) {
        let Some(worker) = self.workers.get_mut(id) else {
            return;
        };
        self.catalog.rerank(worker.class, id, worker.rank, new_rank);
        if let Some(old_rank) = worker.rank {
            self.ranking.remove(&old_rank);
        }
        if let Some(new_rank) = new_rank {
            self.ranking.insert(new_rank, id.clone());
        }
        worker.rank = new_rank;
    }

    /// Recomputes the averages that depend on all workers. Each worker's rank follows with its next
    /// report, at most a second later.
    pub(super) fn update_averages(&mut self) {
        // This is a running mean, in which the first measured speed replaces the previous value.
        let workers = self.workers.values();
        let speeds = workers.filter_map(|worker| worker.record.speed.measured());
        for (index, speed) in speeds.enumerate() {
            self.averages.speed = self.averages.speed.blend(speed, 1.0 / (index + 1) as f64);
        }

        let ready = || self.workers.values().filter(|worker| worker.is_ready());
        let prices =
            ready().map(|worker| worker.forecast(&self.averages).price_per_million_tokens());
        self.averages.price_per_million_tokens = mean(prices);
        self.averages.queued_per_worker = self.queue.len() as f64 / ready().count().max(1) as f64;
        self.ready_slots = ready().map(Worker::slots).fold(0, u32::saturating_add);
        self.averages.eviction_rate = self.prefix_cache.eviction_rate();
        let loads = ready()
            .filter(|worker| worker.is_past_slow_start())
            .map(|worker| worker.ledger.load().requests.into());
        self.averages.open_per_worker = mean(loads);
    }
}

/// Returns the mean of the values, or 0 if there are none.
fn mean(values: impl Iterator<Item = f64>) -> f64 {
    let mut sum = 0.0;
    let mut count = 0.0;
    for value in values {
        sum += value;
        count += 1.0;
    }
    sum / f64::max(count, 1.0)
}

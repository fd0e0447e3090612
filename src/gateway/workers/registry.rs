//! The workers of all endpoints, by id. Adding or removing one here does the same in its pool.

use std::{collections::HashMap, sync::Arc, time::Duration};

use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuardRef};

use super::handle::WorkerHandle;
use crate::{
    gateway::endpoints::ConfigSnapshot,
    protocol::{
        base_url::BaseUrl,
        error::{ApiError, Cause},
        ids::WorkerId,
    },
    routing::TICK,
};

/// All workers that this gateway knows.
#[derive(Default)]
pub struct Registry {
    by_id: DashMap<WorkerId, Arc<WorkerHandle>>,
    /// The sidecar that last passed the gateway's reachability check at each URL. Adding and
    /// removing a worker hold this lock, which keeps `by_id` and the pools consistent with each
    /// other.
    verified_urls: Mutex<HashMap<BaseUrl, WorkerId>>,
    /// The parent of every handle's `removed` token.
    shutdown: CancellationToken,
}

/// The result of adding a worker.
pub enum Insertion {
    Added(Arc<WorkerHandle>),
    /// Nothing was added, because the id is taken. The handle is that of the worker that has it.
    IdTaken(Arc<WorkerHandle>),
}

impl Registry {
    pub fn get(&self, id: &str) -> Option<Arc<WorkerHandle>> {
        self.by_id.get(id).map(|worker| worker.clone())
    }

    /// Makes the `removed` token for a worker that is about to be added.
    pub fn removal_token(&self) -> CancellationToken {
        self.shutdown.child_token()
    }

    /// Returns a guard that ends the tasks of all workers when it is dropped.
    pub fn stop_tasks_on_drop(&self) -> DropGuardRef<'_> {
        self.shutdown.drop_guard_ref()
    }

    /// Adds a worker here and to its endpoint's pool, unless its id is taken. This fails if all
    /// endpoints together have `limit` workers already.
    pub fn add(&self, worker: WorkerHandle, limit: usize) -> Result<Insertion, ApiError> {
        let _membership_lock = self.verified_urls.lock();
        if let Some(existing) = self.get(worker.spec.id.as_str()) {
            return Ok(Insertion::IdTaken(existing));
        }
        if self.by_id.len() >= limit {
            let message = format!("the gateway has its limit of {limit} workers; raise [limits]");
            return Err(Cause::NoRoom.because(message));
        }
        let worker = Arc::new(worker);
        worker
            .endpoint
            .update_pool(|pool, now| pool.add(worker.spec.clone(), now));
        self.by_id.insert(worker.spec.id.clone(), worker.clone());
        Ok(Insertion::Added(worker))
    }

    /// Removes a worker at once, ends its tasks, and logs the reason.
    pub fn remove(&self, id: &WorkerId, reason: &str) {
        let mut verified_urls = self.verified_urls.lock();
        let Some((_, worker)) = self.by_id.remove(id) else {
            return;
        };
        if verified_urls.get(&worker.spec.url) == Some(id) {
            verified_urls.remove(&worker.spec.url);
        }
        worker.removed.cancel();
        worker.endpoint.update_pool(|pool, _| pool.remove(id));
        tracing::info!(endpoint = &*worker.endpoint.name, worker = %id, "removed: {reason}");
    }

    /// Gives a worker no new requests, and removes it when it has finished its open ones or
    /// `drain_timeout` has passed.
    pub(super) fn drain_and_remove(
        self: &Arc<Self>,
        worker: Arc<WorkerHandle>,
        drain_timeout: Duration,
        reason: &'static str,
    ) {
        if !drain_and_check_busy(&worker) {
            self.remove(&worker.spec.id, reason);
            return;
        }
        let registry = self.clone();
        let removed = worker.removed.clone();
        tokio::spawn(removed.run_until_cancelled_owned(async move {
            let finished = async {
                while drain_and_check_busy(&worker) {
                    sleep(TICK).await;
                }
            };
            let _ = timeout(drain_timeout, finished).await;
            registry.remove(&worker.spec.id, reason);
        }));
    }

    /// Follows a reloaded config: removes the workers of endpoints that it no longer has, and gives
    /// the engines without a sidecar their endpoint's new limits. A removed worker may first finish
    /// its open requests.
    pub fn apply_config(self: &Arc<Self>, snapshot: &ConfigSnapshot) {
        let workers: Vec<_> = self.by_id.iter().map(|worker| worker.clone()).collect();
        for worker in workers {
            // An endpoint that has left the config and come back has a new pool under its old name.
            let current = snapshot.endpoints.get(&worker.endpoint.name);
            if !current.is_some_and(|current| Arc::ptr_eq(current, &worker.endpoint)) {
                let drain_timeout = snapshot.config.drain_timeout;
                self.drain_and_remove(worker, drain_timeout, "its endpoint has left the config");
            } else if let Some(driver) = worker.local_driver() {
                driver.set_limits(worker.endpoint.settings().limits);
            }
        }
    }

    /// Records that a sidecar has answered at its URL, and removes the one that was there before.
    pub(super) fn mark_verified(&self, worker: &WorkerHandle) {
        let id = &worker.spec.id;
        let mut verified_urls = self.verified_urls.lock();
        if worker.removed.is_cancelled() {
            return;
        }
        let previous = verified_urls.insert(worker.spec.url.clone(), id.clone());
        drop(verified_urls);
        if let Some(previous) = previous
            && previous != *id
        {
            self.remove(&previous, &format!("{id} has taken over its URL"));
        }
    }

    /// Tells whether this sidecar is the last one that has answered at its URL.
    pub(super) fn is_verified(&self, worker: &WorkerHandle) -> bool {
        self.verified_urls.lock().get(&worker.spec.url) == Some(&worker.spec.id)
    }

    /// Finds another sidecar that has answered at this one's URL and still reports.
    pub(super) fn successor_at_url(&self, worker: &WorkerHandle) -> Option<WorkerId> {
        let id = self.verified_urls.lock().get(&worker.spec.url).cloned()?;
        let is_successor = id != worker.spec.id && !self.get(id.as_str())?.is_silent();
        is_successor.then_some(id)
    }
}

/// Drains a worker, and tells whether it still has open requests. The drain is repeated at each
/// check because an operator may have lifted it.
fn drain_and_check_busy(worker: &WorkerHandle) -> bool {
    let status = worker.endpoint.set_drained(&worker.spec.id, true);
    status.is_some_and(|status| status.in_flight > 0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gateway::testing::{Components, config_with};

    #[test]
    fn a_taken_id_and_a_full_registry_add_nothing() {
        let gateway = Components::new(config_with(&["chat"]));
        let add = |id| gateway.registry.add(gateway.sidecar_handle(id), 1);
        assert!(matches!(add("a"), Ok(Insertion::Added(_))));
        assert!(matches!(add("a"), Ok(Insertion::IdTaken(_))));
        assert_eq!(add("b").err().unwrap().cause, Cause::NoRoom);
        assert_eq!(gateway.worker_ids(), ["a"]);
    }

    #[test]
    fn a_sidecar_that_answers_at_a_url_replaces_the_one_before_it() {
        let gateway = Components::new(config_with(&["chat"]));
        let old = gateway.add_ready_sidecar("old");
        let new = gateway.add_ready_sidecar("new");
        gateway.registry.mark_verified(&old);
        assert_eq!(gateway.worker_ids(), ["new", "old"]);

        gateway.registry.mark_verified(&new);
        assert_eq!(gateway.worker_ids(), ["new"]);
        assert!(old.removed.is_cancelled());
    }

    #[test]
    fn the_workers_of_an_endpoint_that_left_are_removed_even_if_it_is_back() {
        let gateway = Components::new(config_with(&["chat"]));
        let worker = gateway.add_ready_sidecar("a");
        for names in [["other"], ["chat"]] {
            gateway
                .endpoints
                .reload(Ok(config_with(&names)), || Ok(true));
        }
        gateway.registry.apply_config(&gateway.endpoints.snapshot());
        assert!(worker.removed.is_cancelled());
    }
}

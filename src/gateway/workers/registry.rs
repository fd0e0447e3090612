//! The workers of all endpoints, by id. Adding or removing one here does the same in its pool.

use std::{collections::HashMap, sync::Arc, time::Duration};

use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuardRef};

use super::{
    drain_marks::{self, DrainMarks},
    handle::WorkerHandle,
};
use crate::{
    gateway::endpoints::ConfigSnapshot,
    protocol::{
        base_url::BaseUrl,
        error::{ApiError, Cause},
        ids::WorkerId,
        status::WorkerStatus,
    },
    routing::TICK,
    store::{DrainMark, Store},
};

/// All workers that this gateway knows.
#[derive(Default)]
pub struct Registry {
    by_id: DashMap<WorkerId, Arc<WorkerHandle>>,
    /// The sidecar that last passed the gateway's reachability check at each URL. Adding,
    /// removing and draining a worker hold this lock, which keeps `by_id`, the drain marks and the
    /// pools consistent with each other.
    verified_urls: Mutex<HashMap<BaseUrl, WorkerId>>,
    drain_marks: DrainMarks,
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
    /// endpoints together have `limit` workers already. A worker with a drain mark starts drained.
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
        if self.drain_marks.contains(&worker.drain_mark) {
            worker.endpoint.set_drained(&worker.spec.id, true);
        }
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

    /// Drains a worker for an operator, or undoes that. Returns the worker's status, or `None` if
    /// there is no such worker. [`Self::sync_drain_marks`] makes the change last.
    pub fn set_drained(&self, id: &str, drained: bool) -> Result<Option<WorkerStatus>, ApiError> {
        let _membership_lock = self.verified_urls.lock();
        let Some(worker) = self.get(id) else {
            return Ok(None);
        };
        self.drain_marks.set(&worker.drain_mark, drained)?;
        Ok(worker.endpoint.set_drained(&worker.spec.id, drained))
    }

    /// Saves this gateway's drains in the store, and applies the ones that it finds there.
    pub async fn sync_drain_marks(&self, store: &Store) -> anyhow::Result<()> {
        if self.drain_marks.sync(store).await? {
            self.apply_drain_marks();
        }
        Ok(())
    }

    /// Lists the drains and undoings that the store has not taken yet.
    pub fn unsaved_drains(&self) -> Vec<(DrainMark, bool)> {
        self.drain_marks.unsaved()
    }

    /// Takes over the [`Self::unsaved_drains`] of the process that this one replaces.
    pub fn inherit_drains(&self, changes: &[(DrainMark, bool)]) {
        for (mark, drained) in changes {
            if let Err(error) = self.drain_marks.set(mark, *drained) {
                tracing::warn!("cannot keep a drain: {error}");
            }
        }
        self.apply_drain_marks();
    }

    fn apply_drain_marks(&self) {
        for worker in self.all() {
            let _membership_lock = self.verified_urls.lock();
            if !worker.removed.is_cancelled() {
                let drained = self.drain_marks.contains(&worker.drain_mark);
                worker.endpoint.set_drained(&worker.spec.id, drained);
            }
        }
    }

    /// Deletes from the store the drain marks of workers that have long been absent.
    pub async fn delete_unused_drain_marks(&self, store: &Store) -> anyhow::Result<()> {
        let mut in_use: Vec<_> = self
            .all()
            .iter()
            .map(|worker| worker.drain_mark.clone())
            .collect();
        in_use.retain(|mark| self.drain_marks.contains(mark));
        drain_marks::delete_unused(store, &in_use).await
    }

    pub(super) fn drain_marks(&self) -> &DrainMarks {
        &self.drain_marks
    }

    /// Lets workers that have left the config finish their work, and removes each when it is done
    /// or `drain_timeout` has passed. A worker that is already leaving keeps its own deadline.
    pub(super) fn drain_and_remove(
        self: &Arc<Self>,
        mut workers: Vec<Arc<WorkerHandle>>,
        drain_timeout: Duration,
        reason: &'static str,
    ) {
        workers
            .retain(|worker| !worker.removed.is_cancelled() && worker.departure.lock().is_none());
        // All are marked first, so that none of them counts on another to serve the queue.
        for worker in &workers {
            let endpoint = &worker.endpoint;
            endpoint.update_pool(|pool, now| pool.begin_departure(&worker.spec.id, now));
        }
        for worker in workers {
            if !advance_departure(&worker) {
                self.remove(&worker.spec.id, reason);
                continue;
            }
            let cancelled = worker.removed.child_token();
            *worker.departure.lock() = Some(cancelled.clone());
            let registry = self.clone();
            tokio::spawn(cancelled.clone().run_until_cancelled_owned(async move {
                let finished = async {
                    while advance_departure(&worker) {
                        sleep(TICK).await;
                    }
                };
                let _ = timeout(drain_timeout, finished).await;
                // The lock keeps a reload from taking the worker back while it is being removed.
                let _departure_lock = worker.departure.lock();
                if !cancelled.is_cancelled() {
                    registry.remove(&worker.spec.id, reason);
                }
            }));
        }
    }

    /// Ends any departure of a worker, because the config has it. Returns `false` if it is too
    /// late, and the worker has been removed.
    pub(super) fn keep(&self, worker: &WorkerHandle) -> bool {
        let mut departure = worker.departure.lock();
        if worker.removed.is_cancelled() {
            return false;
        }
        if let Some(task) = departure.take() {
            task.cancel();
            let endpoint = &worker.endpoint;
            endpoint.update_pool(|pool, _| pool.cancel_departure(&worker.spec.id));
        }
        true
    }

    /// Follows a reloaded config: gives the engines without a sidecar their endpoint's new limits,
    /// and has the workers that joined by themselves leave or stay with their endpoint.
    pub fn apply_config(self: &Arc<Self>, snapshot: &ConfigSnapshot) {
        let mut leaving = Vec::new();
        for worker in self.all() {
            if let Some(driver) = worker.local_driver() {
                driver
                    .current()
                    .set_limits(worker.endpoint.settings().limits.clone());
            }
            if worker.is_listed {
                continue;
            }
            if snapshot.endpoints.contains_key(&worker.endpoint.name) {
                self.keep(&worker);
            } else {
                leaving.push(worker);
            }
        }
        let drain_timeout = snapshot.config.drain_timeout;
        self.drain_and_remove(leaving, drain_timeout, "its endpoint has left the config");
    }

    pub fn all(&self) -> Vec<Arc<WorkerHandle>> {
        self.by_id.iter().map(|worker| worker.clone()).collect()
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

/// Drains a departing worker once it can be spared, and tells whether it still has work.
fn advance_departure(worker: &WorkerHandle) -> bool {
    let endpoint = &worker.endpoint;
    endpoint.update_pool(|pool, _| pool.advance_departure(&worker.spec.id))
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
    fn a_worker_leaves_with_its_endpoint_unless_that_is_back_in_time() {
        let gateway = Components::new(config_with(&["chat"]));
        let worker = gateway.add_ready_sidecar("a");
        for names in [["other"], ["chat"]] {
            gateway
                .endpoints
                .reload(Ok(config_with(&names)), || Ok(true));
        }
        gateway.registry.apply_config(&gateway.endpoints.snapshot());
        assert_eq!(gateway.worker_ids(), ["a"]);

        let without_chat = config_with(&["other"]);
        gateway.endpoints.reload(Ok(without_chat), || Ok(true));
        gateway.registry.apply_config(&gateway.endpoints.snapshot());
        assert!(worker.removed.is_cancelled());
    }
}

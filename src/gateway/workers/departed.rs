//! The bare engines that are no longer listed, in case one is listed again.
//!
//! A reload can remove an engine and a later one put it back, or one reload can move it to another
//! endpoint. The engine is the same, and may still be running requests. So:
//!
//! - If its worker is still in the same pool, finishing requests, that worker is taken back.
//! - Otherwise the new worker gets the old one's track record and drain mark, and leaves it the
//!   slots that it still needs.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
};

use super::{
    handle::WorkerHandle,
    held_slots::{DepartingWorker, PreviousDriver},
    registry::Registry,
};
use crate::{
    config::BareWorker, engine::EngineDriver, gateway::endpoints::Endpoint, routing::TrackRecord,
    store::DrainMark,
};

/// The most departed engines that are remembered, apart from those that still have work.
const MAX_REMEMBERED: usize = 256;

/// An engine as the config or a discovery lists it.
pub(super) struct Listing {
    pub settings: BareWorker,
    /// Whether the engine is a Kubernetes pod that a discovery has found.
    pub is_discovered: bool,
}

impl Listing {
    /// Returns a name that this engine keeps across restarts, and that no other engine gets.
    ///
    /// A pod's id will do, while its address is given to other pods later. In the config it is the
    /// other way round, since the default id is a position in a list. A loopback URL means another
    /// engine on each gateway's machine.
    pub fn lasting_name(&self) -> String {
        let url = &self.settings.engine.url;
        let is_loopback = url.ip().is_some_and(|ip| ip.is_loopback())
            || url.host().is_some_and(|host| host == "localhost");
        if self.is_discovered {
            self.settings.id.to_string()
        } else if is_loopback {
            let machine = nix::unistd::gethostname().unwrap_or_default();
            format!("{url} on {}", machine.display())
        } else {
            url.to_string()
        }
    }
}

/// The departed engines, oldest first.
#[derive(Default)]
pub(super) struct DepartedEngines(VecDeque<DepartedEngine>);

struct DepartedEngine {
    listing: Listing,
    worker: Weak<WorkerHandle>,
    /// The engine's driver at its departure. Its requests may outlast the worker.
    driver: Arc<EngineDriver>,
    /// What the pool knew of the engine at its departure.
    track_record: Option<TrackRecord>,
    drain_mark: DrainMark,
}

impl DepartedEngines {
    /// Remembers an engine whose worker is about to leave its pool.
    pub fn record(&mut self, listing: Listing, worker: &Arc<WorkerHandle>) {
        let Some(driver) = worker.local_driver() else {
            return;
        };
        self.0.push_back(DepartedEngine {
            listing,
            worker: Arc::downgrade(worker),
            driver: driver.current(),
            track_record: track_record_of(worker),
            drain_mark: worker.drain_mark.clone(),
        });
    }

    /// Puts the engine's worker back into service, if it is still in this endpoint's pool. Returns
    /// the worker with its earlier listing.
    pub fn take_back(
        &mut self,
        listing: &Listing,
        endpoint: &Arc<Endpoint>,
        registry: &Registry,
    ) -> Option<(Listing, Arc<WorkerHandle>)> {
        let position = self.position_of(listing)?;
        let worker = self.0[position].worker.upgrade()?;
        let is_kept = Arc::ptr_eq(&worker.endpoint, endpoint)
            && worker.drain_mark.worker == listing.lasting_name()
            && registry.keep(&worker);
        if !is_kept {
            return None;
        }
        Some((self.0.remove(position)?.listing, worker))
    }

    /// Has a new worker take over from the departed one with its URL, if there is one. Call this
    /// before the new worker's driver starts.
    pub fn pass_on(&mut self, listing: &Listing, successor: &WorkerHandle, registry: &Registry) {
        let departed = self.position_of(listing).and_then(|at| self.0.remove(at));
        let (Some(departed), Some(new_driver)) = (departed, successor.local_driver()) else {
            return;
        };
        let old_worker = departed.worker.upgrade();
        let latest_driver = old_worker.as_ref().and_then(|old| old.local_driver());
        let predecessor = PreviousDriver {
            driver: latest_driver.map_or(departed.driver, |driver| driver.current()),
            worker: old_worker.as_ref().map(|old| DepartingWorker {
                id: old.spec.id.clone(),
                endpoint: old.endpoint.clone(),
                removed: old.removed.clone(),
            }),
        };
        predecessor.hold_slots_of(new_driver.current());

        // A pod may have only got the address of another.
        if departed.drain_mark.worker != successor.drain_mark.worker {
            return;
        }
        let id = &successor.spec.id;
        let latest_record = old_worker.and_then(|old| track_record_of(&old));
        if let Some(record) = latest_record.or(departed.track_record) {
            let endpoint = &successor.endpoint;
            endpoint.update_pool(|pool, _| pool.set_track_record(id, record));
        }
        let marks = registry.drain_marks();
        let was_drained = marks.contains(&departed.drain_mark);
        let mut kept = Ok(());
        if was_drained != marks.contains(&successor.drain_mark) {
            kept = registry.set_drained(id.as_str(), was_drained).map(drop);
        }
        // A mark that stayed with the old endpoint would outlast the drain's undoing.
        if was_drained && departed.drain_mark != successor.drain_mark {
            kept = kept.and_then(|()| marks.set(&departed.drain_mark, false));
        }
        if let Err(error) = kept {
            tracing::warn!(worker = %id, "cannot keep its drain: {error}");
        }
    }

    /// Keeps the memory within its bound.
    pub fn forget_oldest(&mut self) {
        let mut excess = self.0.len().saturating_sub(MAX_REMEMBERED);
        self.0.retain(|engine| {
            let has_work = engine.worker.strong_count() > 0 || engine.driver.open_requests() > 0;
            let is_forgotten = excess > 0 && !has_work;
            excess -= usize::from(is_forgotten);
            !is_forgotten
        });
    }

    /// Finds the engine that last departed from the listing's URL.
    fn position_of(&self, listing: &Listing) -> Option<usize> {
        let url = &listing.settings.engine.url;
        let mut engines = self.0.iter();
        engines.rposition(|engine| engine.listing.settings.engine.url == *url)
    }
}

/// Returns `None` for a worker that has been removed, whose id may be another's by now.
fn track_record_of(worker: &WorkerHandle) -> Option<TrackRecord> {
    let endpoint = &worker.endpoint;
    let record = endpoint.read_pool(|pool, _| pool.track_record(&worker.spec.id));
    record.filter(|_| !worker.removed.is_cancelled())
}

//! PyWorkers as members of a pool.
//!
//! A PyWorker is Vast's own sidecar in front of an engine. It joins by posting its status, and
//! takes requests only in an envelope, a JSON wrapper that holds an RSA-signed ticket. The rest of
//! the gateway treats it as a bare engine (one without a sidecar) whose transport makes those
//! envelopes, so routing and scaling need not know of it.

mod direct_tickets;
mod messages;
mod records;
pub(super) mod routes;
mod signing;
mod transport;
mod worker;

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::sleep;
use xxhash_rust::xxh3::xxh3_64;

use self::{
    messages::{Deletions, PyWorkerStatus},
    signing::{RsaSigner, SignedFields},
    transport::PyWorkerTransport,
};
pub use self::{records::PyWorkerRecord, worker::PyWorker};
use super::{VastContext, keys::RsaKey};
use crate::{
    config::{EngineSettings, PyWorkerSettings},
    engine::{EngineClient, EngineDriver},
    gateway::{
        endpoints::Endpoint,
        workers::{Insertion, NewWorker, Registry, TokenLaunch, WorkerHandle},
    },
    protocol::{
        error::{ApiError, Cause},
        ids::{LaunchId, WorkerId},
    },
};

/// A PyWorker that has posted no status for this long is removed.
const REMOVE_AFTER_SILENCE: Duration = Duration::from_secs(90);
/// How often each PyWorker's silence and unused tickets are checked.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A PyWorker's id in the pool is this prefix, its `CONTAINER_ID`, a dash and a hash.
const ID_PREFIX: &str = "vast-";

/// The PyWorkers of one endpoint.
pub struct PyWorkers {
    settings: PyWorkerSettings,
    signer: Arc<RsaSigner>,
    /// The workers by their `CONTAINER_ID`, the number by which they name themselves.
    workers: Mutex<HashMap<u64, Arc<PyWorker>>>,
}

/// Reads a PyWorker's `CONTAINER_ID` out of its id in the pool. Other workers have none.
pub fn container_id_of(worker: &WorkerId) -> Option<u64> {
    let (number, _) = worker.as_str().strip_prefix(ID_PREFIX)?.split_once('-')?;
    number.parse().ok()
}

impl PyWorkers {
    pub fn new(settings: PyWorkerSettings, key: RsaKey) -> Self {
        Self {
            settings,
            signer: Arc::new(RsaSigner::new(key)),
            workers: Mutex::default(),
        }
    }

    /// Finds a PyWorker by its id in the pool.
    pub fn get(&self, id: &WorkerId) -> Option<Arc<PyWorker>> {
        let worker = self.workers.lock().get(&container_id_of(id)?).cloned()?;
        (worker.handle.spec.id == *id).then_some(worker)
    }

    /// Passes on a worker's list of finished requests, if it came with the token that the worker
    /// joined with. If the scaler started the worker, it has a token of its own, and `launch` names
    /// the scaler's order. For the endpoint's shared `master_token`, `launch` is `None`.
    fn apply_deletions(&self, deletions: &Deletions, launch: Option<LaunchId>) {
        let worker = self.workers.lock().get(&deletions.worker_id).cloned();
        if let Some(worker) = worker
            && worker.handle.spec.launch == launch
        {
            worker.apply_deletions(deletions);
        }
    }

    /// Passes a status on to its worker, which is added to the pool if it is new.
    ///
    /// A new worker replaces any earlier one with its URL or its `CONTAINER_ID`. It is refused if
    /// that id belongs to a ready worker at another URL.
    fn apply_status(
        self: &Arc<Self>,
        context: &VastContext,
        endpoint: &Arc<Endpoint>,
        status: &PyWorkerStatus,
        launch: Option<TokenLaunch>,
    ) -> Result<(), ApiError> {
        let registry = &context.registry;
        let mut workers = self.workers.lock();
        if let Some(known) = workers.get(&status.id).filter(|known| !known.is_removed()) {
            let spec = &known.handle.spec;
            let launch_id = launch.as_ref().map(|launch| &launch.id);
            if spec.url == status.url && spec.launch.as_ref() == launch_id {
                known.apply_status(status);
                return Ok(());
            }
            if spec.url != status.url && known.is_ready() {
                return Err(Cause::WorkerIdTaken.because(format!(
                    "the worker at {} has CONTAINER_ID {} too; give each its own",
                    spec.url, status.id
                )));
            }
            registry.remove(&spec.id, "another has its CONTAINER_ID");
        }

        let worker = self.add_to_registry(context, endpoint, status, launch)?;
        worker.apply_status(status);
        // A PyWorker's URL is not verified, so it may replace only PyWorkers of its own endpoint.
        for earlier in workers.values() {
            if earlier.handle.spec.url == status.url && !earlier.is_removed() {
                let reason = format!("{} has taken over its URL", worker.handle.spec.id);
                registry.remove(&earlier.handle.spec.id, &reason);
            }
        }
        workers.insert(status.id, worker.clone());
        context.launch_tokens.record_join(&worker.handle);
        let probe_delay = Duration::ZERO;
        worker.handle.start_local_driver(probe_delay);
        tokio::spawn(self.clone().watch(registry.clone(), worker, status.id));
        Ok(())
    }

    fn add_to_registry(
        &self,
        context: &VastContext,
        endpoint: &Arc<Endpoint>,
        status: &PyWorkerStatus,
        launch: Option<TokenLaunch>,
    ) -> Result<Arc<PyWorker>, ApiError> {
        let config = &context.endpoints.snapshot().config;
        let allowed = config.worker_networks.check_url(&status.url);
        allowed.map_err(|reason| Cause::AddressNotAllowed.because(reason))?;

        let transport = Arc::new(PyWorkerTransport::new(
            context.connector.clone(),
            endpoint.name.clone(),
            self.signer.clone(),
            status,
        ));
        let default_slots = SignedFields::of_version(status.version.as_deref()).default_slots();
        let engine_settings = EngineSettings {
            slots: self.settings.slots.or(default_slots),
            model: self.settings.model.clone(),
            ..EngineSettings::new(&status.url)
        };
        let engine = EngineClient::with_transport(transport.clone(), engine_settings);
        let driver = EngineDriver::new(
            engine,
            endpoint.name.clone(),
            endpoint.settings().limits.clone(),
        );

        // The hash keeps the ids of different endpoints' workers apart.
        let hash = xxh3_64(format!("{} {}", endpoint.name, status.url).as_bytes()) as u32;
        let listed_price = self.settings.prices.get(&status.id).copied();
        let launch_price = launch.as_ref().map(|launch| launch.price);
        let new_worker = NewWorker {
            id: WorkerId::sanitized(&format!("{ID_PREFIX}{}-{hash:08x}", status.id)),
            url: status.url.clone(),
            price: launch_price.or(listed_price).unwrap_or(self.settings.price),
            launch: launch.map(|launch| launch.id),
            endpoint: endpoint.clone(),
            removed: context.registry.removal_token(),
        };
        let handle = WorkerHandle::bare(new_worker, driver.clone());
        match context.registry.add(handle, config.max_workers)? {
            Insertion::Added(handle) => Ok(Arc::new(PyWorker::new(
                handle,
                driver,
                transport,
                &self.settings,
            ))),
            Insertion::IdTaken(other) => {
                let message = format!("another worker is named {}", other.spec.id);
                Err(Cause::WorkerIdTaken.because(message))
            }
        }
    }

    /// Expires a worker's tickets at intervals, and removes the worker if it falls silent. Once it
    /// has left the registry for any reason, this forgets it here too.
    async fn watch(
        self: Arc<Self>,
        registry: Arc<Registry>,
        worker: Arc<PyWorker>,
        container_id: u64,
    ) {
        let handle = &worker.handle;
        while handle
            .removed
            .run_until_cancelled(sleep(CHECK_INTERVAL))
            .await
            .is_some()
        {
            worker.expire_tickets();
            if worker.silence() >= REMOVE_AFTER_SILENCE {
                let reason = format!("it has been silent for {REMOVE_AFTER_SILENCE:?}");
                registry.remove(&handle.spec.id, &reason);
            }
        }
        // Another worker may have taken the `CONTAINER_ID` by now.
        let mut workers = self.workers.lock();
        if workers
            .get(&container_id)
            .is_some_and(|current| Arc::ptr_eq(current, &worker))
        {
            workers.remove(&container_id);
        }
    }
}

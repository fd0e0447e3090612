//! Adds and removes bare engines as the config and discovery list them.
//!
//! A bare engine has no sidecar, so it cannot join by itself. A discovery is the task that lists
//! Kubernetes pods for one `[[endpoints.discover]]` table of the config.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};

use super::{
    discovery::DiscoveryTask,
    handle::{NewWorker, WorkerHandle},
    registry::{Insertion, Registry},
};
use crate::{
    config::{BareWorker, Config},
    engine::{EngineClient, EngineDriver},
    gateway::endpoints::{ConfigSnapshot, Endpoint},
    protocol::base_url::BaseUrl,
    transport::Connector,
};

/// The time between the first probes of engines that are added together. A thousand probes at once
/// would all time out, and then all be repeated at once.
const FIRST_PROBE_SPACING: Duration = Duration::from_millis(2);

/// An engine is identified by its endpoint's name and its URL. Its id will not do, because the
/// default id is the engine's position in the config's list.
type EngineKey = (Arc<str>, BaseUrl);

/// The bare engines of all endpoints.
pub struct BareEngines {
    registry: Arc<Registry>,
    connector: Connector,
    added: HashMap<EngineKey, AddedEngine>,
    discoveries: Vec<DiscoveryTask>,
}

struct AddedEngine {
    /// The settings with which the engine was added.
    settings: BareWorker,
    handle: Arc<WorkerHandle>,
}

impl BareEngines {
    /// Makes an empty set of engines. [`Self::reconcile`] adds them.
    pub fn new(registry: Arc<Registry>, connector: Connector) -> Self {
        Self {
            registry,
            connector,
            added: HashMap::new(),
            discoveries: Vec::new(),
        }
    }

    /// Waits until some discovery lists other engines than at the last [`Self::reconcile`].
    pub async fn discovery_changed(&mut self) {
        let discoveries = self.discoveries.iter_mut();
        let mut changes: FuturesUnordered<_> = discoveries
            .map(|discovery| discovery.engines.changed())
            .collect();
        // An error means that one discovery's task has ended, which must not hide the others.
        while let Some(change) = changes.next().await {
            if change.is_ok() {
                return;
            }
        }
        std::future::pending().await
    }

    /// Makes the registry match what the config and the discoveries list. An engine is replaced if
    /// a setting other than its id has changed. One that leaves may first finish its open requests,
    /// within `drain_timeout`.
    pub fn reconcile(&mut self, snapshot: &ConfigSnapshot) {
        self.update_discoveries(&snapshot.config);

        let mut unlisted = std::mem::take(&mut self.added);
        let mut seen = HashSet::new();
        let mut missing = Vec::new();
        for endpoint in snapshot.endpoints.values() {
            for settings in self.listed_engines(endpoint) {
                let key = (endpoint.name.clone(), settings.engine.url.clone());
                if !seen.insert(key.clone()) {
                    continue;
                }
                if unlisted
                    .get(&key)
                    .is_some_and(|added| added.matches(&settings, endpoint))
                {
                    self.added.extend(unlisted.remove_entry(&key));
                } else {
                    missing.push((key, settings, endpoint));
                }
            }
        }

        for engine in unlisted.into_values() {
            let drain_timeout = snapshot.config.drain_timeout;
            self.registry
                .drain_and_remove(engine.handle, drain_timeout, "it is no longer listed");
        }
        let mut probe_delay = Duration::ZERO;
        for (key, settings, endpoint) in missing {
            if let Some(handle) = self.add(&settings, endpoint, snapshot.config.max_workers) {
                handle.start_local_driver(probe_delay);
                self.added.insert(key, AddedEngine { settings, handle });
            }
            probe_delay += FIRST_PROBE_SPACING;
        }
    }

    /// Lists an endpoint's engines: first those of the config, then the discovered ones.
    fn listed_engines(&mut self, endpoint: &Endpoint) -> Vec<BareWorker> {
        let mut engines = endpoint.settings().workers.clone();
        for discovery in &mut self.discoveries {
            if discovery.settings.endpoint == endpoint.name {
                engines.extend_from_slice(&discovery.engines.borrow_and_update());
            }
        }
        engines
    }

    /// Ends the discoveries that the config no longer has, and starts its new ones.
    fn update_discoveries(&mut self, config: &Config) {
        let wanted: Vec<_> = config
            .endpoints
            .iter()
            .flat_map(|endpoint| &endpoint.discover)
            .collect();
        let ended: Vec<_> = self
            .discoveries
            .extract_if(.., |task| !wanted.contains(&&task.settings))
            .collect();
        for settings in wanted {
            if self
                .discoveries
                .iter()
                .any(|task| task.settings == *settings)
            {
                continue;
            }
            // A new discovery starts with the engines of its endpoint's ended ones, so that editing
            // a table removes no engine before the first listing.
            let inherited = ended
                .iter()
                .filter(|task| task.settings.endpoint == settings.endpoint)
                .flat_map(|task| task.engines.borrow().clone())
                .collect();
            self.discoveries.push(DiscoveryTask::start(
                settings,
                &config.worker_networks,
                inherited,
            ));
        }
    }

    /// Adds one engine to the registry, or logs why it is left out.
    fn add(
        &self,
        settings: &BareWorker,
        endpoint: &Arc<Endpoint>,
        max_workers: usize,
    ) -> Option<Arc<WorkerHandle>> {
        let url = &settings.engine.url;
        // The worker that this one replaces may still be draining under the same id.
        let id = match self.registry.get(settings.id.as_str()) {
            Some(_) => settings.id.with_suffix(rand::random()),
            None => settings.id.clone(),
        };
        let worker = NewWorker {
            id,
            url: url.clone(),
            price: settings.price,
            launch: None,
            endpoint: endpoint.clone(),
            removed: self.registry.removal_token(),
        };
        let engine = EngineClient::new(self.connector.clone(), settings.engine.clone());
        let driver = EngineDriver::new(engine, endpoint.name.clone(), endpoint.settings().limits);
        match self
            .registry
            .add(WorkerHandle::bare(worker, driver), max_workers)
        {
            Ok(Insertion::Added(handle)) => Some(handle),
            Ok(Insertion::IdTaken(other)) => {
                tracing::warn!(
                    "leaving out the engine at {url}: another worker is named {}",
                    other.spec.id
                );
                None
            }
            Err(error) => {
                tracing::warn!("leaving out the engine at {url}: {error}");
                None
            }
        }
    }
}

impl AddedEngine {
    /// Tells whether this engine can stay as it is, given how it is listed now.
    fn matches(&self, settings: &BareWorker, endpoint: &Arc<Endpoint>) -> bool {
        self.settings.engine == settings.engine
            && self.settings.price == settings.price
            && Arc::ptr_eq(&self.handle.endpoint, endpoint)
    }
}

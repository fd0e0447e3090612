//! Adds and removes bare engines as the config and discovery list them.
//!
//! A bare engine has no sidecar, so it cannot join by itself. A discovery is the task that lists
//! Kubernetes pods for one `[[endpoints.discover]]` table of the config.
//!
//! No reload may put an engine over its slots, or forget what is known of it. An engine whose
//! settings change stays the same worker (`local_driver.rs`). One that is listed again after it has
//! left, in any endpoint, takes over from its earlier worker (`departed.rs`).

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};

use super::{
    departed::{DepartedEngines, Listing},
    discovery::DiscoveryTask,
    handle::{NewWorker, WorkerHandle},
    hosted_transport::HostedTransport,
    registry::{Insertion, Registry},
};
use crate::{
    config::{AllowList, BareWorker, Config},
    engine::{EngineClient, EngineDriver},
    gateway::endpoints::{ConfigSnapshot, Endpoint},
    protocol::base_url::BaseUrl,
    transport::Connector,
};

/// The time between the first probes of engines that are added together. A thousand probes at once
/// would all time out, and then all be repeated at once.
const FIRST_PROBE_SPACING: Duration = Duration::from_millis(2);

/// An engine is identified by its pool's id and its URL. Its id will not do, because the
/// default id is the engine's position in the config's list.
type EngineKey = (Arc<str>, BaseUrl);

/// The bare engines of all endpoints.
pub struct BareEngines {
    registry: Arc<Registry>,
    connector: Connector,
    /// The connector for hosted APIs, which `worker_networks` does not limit.
    hosted_connector: Connector,
    added: HashMap<EngineKey, AddedEngine>,
    departed: DepartedEngines,
    discoveries: Vec<DiscoveryTask>,
}

struct AddedEngine {
    listing: Listing,
    handle: Arc<WorkerHandle>,
}

impl BareEngines {
    /// Makes an empty set of engines. [`Self::reconcile`] adds them.
    pub fn new(registry: Arc<Registry>, connector: Connector) -> Self {
        Self {
            registry,
            hosted_connector: connector.with_allowed(AllowList::default()),
            connector,
            added: HashMap::new(),
            departed: DepartedEngines::default(),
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

    /// Makes the registry match what the config and the discoveries list. An engine that leaves may
    /// first finish its work, within `drain_timeout`.
    pub fn reconcile(&mut self, snapshot: &ConfigSnapshot) {
        self.update_discoveries(&snapshot.config);

        let mut unlisted = std::mem::take(&mut self.added);
        let mut seen = HashSet::new();
        let mut missing = Vec::new();
        for endpoint in snapshot.pools() {
            for listing in self.listed_engines(endpoint) {
                let key = (endpoint.id.clone(), listing.settings.engine.url.clone());
                if !seen.insert(key.clone()) {
                    continue;
                }
                let existing = unlisted.remove(&key).or_else(|| {
                    let (listing, handle) =
                        self.departed
                            .take_back(&listing, endpoint, &self.registry)?;
                    Some(AddedEngine { listing, handle })
                });
                match existing {
                    Some(mut engine) => {
                        self.update(&mut engine, listing);
                        self.added.insert(key, engine);
                    }
                    None => missing.push((key, listing, endpoint)),
                }
            }
        }

        let mut leaving = Vec::new();
        for engine in unlisted.into_values() {
            self.departed.record(engine.listing, &engine.handle);
            leaving.push(engine.handle);
        }
        let drain_timeout = snapshot.config.drain_timeout;
        self.registry
            .drain_and_remove(leaving, drain_timeout, "it is no longer listed");

        let mut probe_delay = Duration::ZERO;
        for (key, listing, endpoint) in missing {
            if let Some(handle) = self.add(&listing, endpoint, snapshot.config.max_workers) {
                handle.start_local_driver(probe_delay);
                self.added.insert(key, AddedEngine { listing, handle });
            }
            probe_delay += FIRST_PROBE_SPACING;
        }
        self.departed.forget_oldest();
    }

    /// Lists an endpoint's engines: first those of the config, then the discovered ones.
    fn listed_engines(&mut self, endpoint: &Endpoint) -> Vec<Listing> {
        let listing = |settings: &BareWorker, is_discovered| Listing {
            settings: settings.clone(),
            is_discovered,
        };
        let configured = &endpoint.settings().workers;
        let mut engines: Vec<_> = configured.iter().map(|one| listing(one, false)).collect();
        for discovery in &mut self.discoveries {
            if discovery.settings.endpoint == endpoint.id {
                let discovered = discovery.engines.borrow_and_update();
                engines.extend(discovered.iter().map(|one| listing(one, true)));
            }
        }
        engines
    }

    /// Gives an engine that stays the settings with which it is listed now. It keeps its id.
    fn update(&self, engine: &mut AddedEngine, listing: Listing) {
        let old = &engine.listing.settings;
        let new = &listing.settings;
        if let Some(driver) = engine.handle.local_driver() {
            if new.price != old.price {
                driver.set_price(new.price);
            }
            if new.engine != old.engine {
                driver.replace(self.new_driver(new, &engine.handle.endpoint));
            }
        }
        engine.listing = listing;
    }

    fn new_driver(&self, settings: &BareWorker, endpoint: &Arc<Endpoint>) -> Arc<EngineDriver> {
        let engine = settings.engine.clone();
        let client = if endpoint.settings().hosted.is_some() {
            let connector = self.hosted_connector.clone();
            let transport = HostedTransport::new(connector, &engine, endpoint.clone());
            EngineClient::for_hosted_api(Arc::new(transport), engine)
        } else {
            EngineClient::new(self.connector.clone(), engine)
        };
        EngineDriver::new(
            client,
            endpoint.name.clone(),
            endpoint.settings().limits.clone(),
        )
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
        &mut self,
        listing: &Listing,
        endpoint: &Arc<Endpoint>,
        max_workers: usize,
    ) -> Option<Arc<WorkerHandle>> {
        let settings = &listing.settings;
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
        let mut worker = WorkerHandle::bare(worker, self.new_driver(settings, endpoint));
        worker.is_listed = true;
        worker.drain_mark.worker = listing.lasting_name();
        match self.registry.add(worker, max_workers) {
            Ok(Insertion::Added(handle)) => {
                self.departed.pass_on(listing, &handle, &self.registry);
                Some(handle)
            }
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

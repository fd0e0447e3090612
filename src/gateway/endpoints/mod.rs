//! The current config, and the endpoints that it names.
//!
//! The config is an immutable [`ConfigSnapshot`] on a watch channel. A request keeps the snapshot
//! that it started with, and tasks that follow the config wait on the channel. A reload replaces
//! the snapshot whole or not at all.
//!
//! An [`Endpoint`] that stays in the config outlives the snapshots, with its workers and its queue.
//! Its settings are replaced in place, so a request under way may see both old and new ones.
//! One that leaves the config lasts while it has workers or requests, and a later reload can take it
//! back.

mod billing;
mod corrections;
mod deliveries;
mod delivery_guard;
mod endpoint;
mod fallbacks;
mod history;
mod hosted;
mod names;
mod outcomes;
mod pricing;
mod responses;
mod scaling_state;
mod split;
mod unserved_demand;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::{Arc, Weak},
};

use anyhow::{bail, ensure};
use parking_lot::Mutex;
use tokio::sync::watch;

pub use self::{
    corrections::Correction,
    delivery_guard::Delivery,
    endpoint::{Accounting, Endpoint},
    fallbacks::FallbackPool,
    history::SAMPLE_INTERVAL,
    hosted::HostedState,
    names::Target,
};
use crate::{
    config::{Config, EndpointConfig, KeyConfig},
    telemetry::metrics::Metrics,
};

/// Holds the current config, and takes new ones.
pub struct Endpoints {
    snapshot: watch::Sender<Arc<ConfigSnapshot>>,
    /// Why the last reload was refused. Holding this lock makes reloads take turns.
    reload_error: Mutex<Option<String>>,
    /// The endpoints that have left the config, and may still be in use.
    removed: Mutex<Vec<Weak<Endpoint>>>,
    accounting: Accounting,
    metrics: Arc<Metrics>,
}

/// One version of the config, with its endpoints.
pub struct ConfigSnapshot {
    pub config: Config,
    /// The endpoints by their own names.
    pub endpoints: BTreeMap<Arc<str>, Arc<Endpoint>>,
    /// A pool for each hosted fallback, by its id.
    pub hosted: BTreeMap<Arc<str>, Arc<Endpoint>>,
    /// The endpoints by every name that the config spells out: their own, their `models` and their
    /// aliases.
    pub by_model: BTreeMap<Arc<str>, Arc<Endpoint>>,
    /// The names of the endpoints that some split or fallback leads to. Any key may have requests
    /// there.
    pub linked_endpoints: BTreeSet<Arc<str>>,
    /// Whether any endpoint is an HTTP service.
    has_services: bool,
    /// The largest request body that any endpoint takes, in bytes.
    pub max_body: usize,
}

impl Endpoints {
    /// Makes the endpoints of the first config, and gives its API keys to `accounting`.
    pub fn new(config: Config, accounting: Accounting, metrics: Arc<Metrics>) -> Self {
        accounting.api_keys.set_teams(&config.teams);
        accounting.api_keys.set_configured(&config.keys);
        let snapshot = ConfigSnapshot::new(config, &BTreeMap::new(), &accounting, &metrics);
        Self {
            snapshot: watch::Sender::new(Arc::new(snapshot)),
            reload_error: Mutex::default(),
            removed: Mutex::default(),
            accounting,
            metrics,
        }
    }

    /// Returns the current config.
    pub fn snapshot(&self) -> Arc<ConfigSnapshot> {
        self.snapshot.borrow().clone()
    }

    /// Returns a receiver that is woken by each later reload that succeeds.
    pub fn subscribe(&self) -> watch::Receiver<Arc<ConfigSnapshot>> {
        self.snapshot.subscribe()
    }

    /// Finds an endpoint of the current config by its own name.
    pub fn get(&self, name: &str) -> Option<Arc<Endpoint>> {
        self.snapshot.borrow().endpoints.get(name).cloned()
    }

    /// Lists the endpoints that have left the config, but still have workers or requests.
    pub fn removed(&self) -> Vec<Arc<Endpoint>> {
        let removed = self.removed.lock();
        removed.iter().filter_map(Weak::upgrade).collect()
    }

    /// Tells why the last reload was refused, if it was.
    pub fn reload_error(&self) -> Option<String> {
        self.reload_error.lock().clone()
    }

    /// Switches to a new config, or keeps the old one and remembers why.
    ///
    /// `config` is the result of reading the file, so that an unreadable file shows in the status
    /// too. `may_launch` is called if the config has groups (kinds of worker to start), and tells
    /// whether this gateway may start and stop workers, now or once it is elected. If it returns
    /// `false`, the config is refused.
    pub fn reload(
        &self,
        config: anyhow::Result<Config>,
        may_launch: impl FnOnce() -> io::Result<bool>,
    ) {
        let mut reload_error = self.reload_error.lock();
        match config.and_then(|config| self.switch_to(config, may_launch)) {
            Ok(()) => {
                tracing::info!("the config has been reloaded");
                *reload_error = None;
            }
            Err(error) => {
                tracing::error!("the new config is refused, and the old one stays: {error:#}");
                *reload_error = Some(format!("{error:#}"));
            }
        }
    }

    fn switch_to(
        &self,
        config: Config,
        may_launch: impl FnOnce() -> io::Result<bool>,
    ) -> anyhow::Result<()> {
        let old = self.snapshot();
        config.check_addresses().map_err(anyhow::Error::msg)?;
        if let Some(key) = old.config.needs_restart_for(&config) {
            bail!("{key} cannot change while usher runs; change it back, or restart");
        }
        ensure!(
            !config.has_groups() || may_launch()?,
            "it has groups, but another usher is starting and stopping this state's workers"
        );
        for warning in config.warnings() {
            tracing::warn!("{warning}");
        }

        self.accounting.api_keys.set_teams(&config.teams);
        self.accounting.api_keys.set_configured(&config.keys);
        let pools = old.pools().cloned().chain(self.removed());
        let existing = pools.map(|pool| (pool.id.clone(), pool)).collect();
        let new = ConfigSnapshot::new(config, &existing, &self.accounting, &self.metrics);
        let mut removed = Vec::new();
        for (id, endpoint) in &existing {
            let is_removed = new.pool(id).is_none();
            endpoint.update_pool(|pool, _| pool.set_endpoint_removed(is_removed));
            if is_removed {
                removed.push(Arc::downgrade(endpoint));
            }
        }
        *self.removed.lock() = removed;
        self.snapshot.send_replace(Arc::new(new));
        Ok(())
    }
}

impl ConfigSnapshot {
    /// Makes the snapshot of `config`. An endpoint that is among the `existing` ones is kept, and
    /// gets its new settings.
    fn new(
        config: Config,
        existing: &BTreeMap<Arc<str>, Arc<Endpoint>>,
        accounting: &Accounting,
        metrics: &Metrics,
    ) -> Self {
        let pool_with = |settings: &EndpointConfig| match existing.get(&settings.pool_id()) {
            Some(endpoint) => {
                endpoint.configure(settings);
                endpoint.clone()
            }
            None => Arc::new(Endpoint::new(settings, accounting.clone(), metrics)),
        };
        let mut endpoints = BTreeMap::new();
        let mut hosted = BTreeMap::new();
        let mut by_model = BTreeMap::new();
        let mut linked_endpoints = BTreeSet::new();
        let mut max_body = 0;
        for settings in &config.endpoints {
            let endpoint = pool_with(settings);
            for name in settings.exact_names() {
                by_model.insert(name.clone(), endpoint.clone());
            }
            endpoints.insert(settings.name.clone(), endpoint);
            for pool in settings.hosted_pools() {
                hosted.insert(pool.pool_id(), pool_with(&pool));
            }
            linked_endpoints.extend(settings.linked_endpoints().cloned());
            max_body = max_body.max(settings.limits.max_body);
        }
        let mut all_settings = config.endpoints.iter();
        Self {
            has_services: all_settings.any(|settings| settings.limits.service.is_some()),
            config,
            endpoints,
            hosted,
            by_model,
            linked_endpoints,
            max_body,
        }
    }

    /// Lists the endpoints, and then the pools of the hosted fallbacks.
    pub fn pools(&self) -> impl Iterator<Item = &Arc<Endpoint>> {
        self.endpoints.values().chain(self.hosted.values())
    }

    /// Finds one of [`Self::pools`] by its id.
    pub fn pool(&self, id: &str) -> Option<&Arc<Endpoint>> {
        self.endpoints.get(id).or_else(|| self.hosted.get(id))
    }

    /// Lists the endpoints that a key may use.
    pub fn endpoints_for<'a>(&'a self, key: &KeyConfig) -> impl Iterator<Item = &'a Arc<Endpoint>> {
        self.endpoints
            .values()
            .filter(|endpoint| key.may_use(&endpoint.name))
    }

    /// Returns the endpoint that a key may use, if there is exactly one.
    pub fn only_endpoint_for(&self, key: &KeyConfig) -> Option<&Arc<Endpoint>> {
        let mut usable = self.endpoints_for(key);
        match (usable.next(), usable.next()) {
            (Some(only), None) => Some(only),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        config::{Group, ProviderConfig},
        gateway::testing::{Components, config_with},
    };

    #[test]
    fn a_reload_wakes_subscribers_and_keeps_the_endpoints_that_stay() {
        let endpoints = Components::new(config_with(&["chat", "old"])).endpoints;
        let chat = endpoints.get("chat").unwrap();
        let subscriber = endpoints.subscribe();

        let mut config = config_with(&["chat", "new"]);
        config.endpoints[0].retries = 7;
        endpoints.reload(Ok(config), || Ok(true));

        assert!(subscriber.has_changed().unwrap());
        assert!(Arc::ptr_eq(&chat, &endpoints.get("chat").unwrap()));
        assert_eq!(chat.settings().retries, 7);
        assert!(endpoints.get("old").is_none() && endpoints.get("new").is_some());
    }

    #[test]
    fn a_refused_reload_changes_nothing_and_says_why() {
        let endpoints = Components::new(config_with(&["chat"])).endpoints;
        let subscriber = endpoints.subscribe();

        let mut moved = config_with(&["other"]);
        moved.listen.set_port(1);
        endpoints.reload(Ok(moved), || Ok(true));
        assert!(
            endpoints
                .reload_error()
                .unwrap()
                .starts_with("listen cannot change")
        );

        let mut with_group = config_with(&["other"]);
        let group = Group::new("gpu".into(), ProviderConfig::Process, 1);
        with_group.endpoints[0].scaling.groups.push(group);
        endpoints.reload(Ok(with_group), || Ok(false));
        assert!(endpoints.reload_error().unwrap().contains("another usher"));

        assert!(!subscriber.has_changed().unwrap());
        endpoints.reload(Ok(config_with(&["chat"])), || Ok(false));
        assert_eq!(endpoints.reload_error(), None);
    }
}

//! The config that the gateway gives to its sidecars: the public keys that verify tickets, the
//! endpoint's limits and the URLs of all gateways.
//!
//! The config has a version number. Each report names the version that its sidecar has, and the
//! answer carries the config only if that version is out of date.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    gateway::{endpoints::Endpoint, keys::SigningKeys},
    protocol::{base_url::BaseUrl, control::SidecarConfig, jwks::KeySet},
};

/// Makes each sidecar's config, and keeps the version number that they all share.
pub struct SidecarConfigs {
    version: AtomicU64,
    /// A hash of the id of the store (the database), by which a sidecar tells which gateways share
    /// their keys. In the config's JSON it is named `state`.
    store_fingerprint: u64,
    signing_keys: Arc<SigningKeys>,
    /// Where sidecars reach this gateway, if it is one of several.
    own_url: Option<BaseUrl>,
    /// Where sidecars reach the other gateways.
    peer_urls: Mutex<Vec<BaseUrl>>,
}

impl SidecarConfigs {
    pub fn new(store_id: &str, signing_keys: Arc<SigningKeys>, own_url: Option<BaseUrl>) -> Self {
        Self {
            // A sidecar reports version 0 to ask for the config again, so no config has that one.
            version: AtomicU64::new(1),
            // 48 bits fit a JSON number in any language.
            store_fingerprint: xxh3_64(store_id.as_bytes()) >> 16,
            signing_keys,
            own_url,
            peer_urls: Mutex::default(),
        }
    }

    /// Makes every sidecar get its config again. Call this after the keys or limits have changed.
    pub fn bump_version(&self) {
        self.version.fetch_add(1, Ordering::Release);
    }

    /// Returns the URL that this gateway advertises, if it is one of several.
    pub fn own_url(&self) -> Option<&BaseUrl> {
        self.own_url.as_ref()
    }

    pub fn version(&self) -> u64 {
        self.version.load(Ordering::Acquire)
    }

    /// Moves past the version of a predecessor, so that its sidecars get this gateway's config.
    pub fn continue_after(&self, version: u64) {
        self.version.fetch_add(version, Ordering::Release);
    }

    /// Sets the other gateways' URLs, and bumps the version if they have changed.
    pub fn set_peer_urls(&self, urls: Vec<BaseUrl>) {
        let mut peer_urls = self.peer_urls.lock();
        if *peer_urls != urls {
            *peer_urls = urls;
            self.bump_version();
        }
    }

    /// Returns the config for a sidecar that has `version`, or `None` if that is up to date.
    pub(super) fn if_changed_from(
        &self,
        version: u64,
        endpoint: &Endpoint,
    ) -> Option<SidecarConfig> {
        let is_current = version == self.version.load(Ordering::Relaxed);
        (!is_current).then(|| self.current(endpoint))
    }

    /// Returns the config for the sidecars of one endpoint.
    pub(super) fn current(&self, endpoint: &Endpoint) -> SidecarConfig {
        // The version is read first, so that it is never newer than the content.
        let version = self.version.load(Ordering::Acquire);
        let peer_urls = self.peer_urls.lock().clone();
        SidecarConfig {
            version,
            store_fingerprint: self.store_fingerprint,
            keys: KeySet::clone(&self.signing_keys.trusted()),
            limits: endpoint.settings().limits.clone(),
            gateways: self.own_url.iter().cloned().chain(peer_urls).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gateway::testing::{Components, config_with};

    #[test]
    fn a_sidecar_gets_its_config_again_only_after_a_change() {
        let gateway = Components::new(config_with(&["chat"]));
        let endpoint = gateway.endpoint();
        let configs = SidecarConfigs::new("store", gateway.signing_keys.clone(), None);
        let peer: BaseUrl = "http://peer.invalid".parse().unwrap();

        let first = configs.current(&endpoint).version;
        configs.set_peer_urls(vec![peer.clone()]);
        let second = configs.if_changed_from(first, &endpoint).unwrap();
        assert_eq!(second.gateways, std::slice::from_ref(&peer));

        configs.set_peer_urls(vec![peer]);
        assert!(configs.if_changed_from(second.version, &endpoint).is_none());
    }
}

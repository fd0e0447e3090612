//! The gateway's signing keys, and their rotation.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use arc_swap::ArcSwap;
use jiff::Timestamp;

use super::Gateway;
use crate::{
    config::Endpoint,
    protocol::{jwks::KeySet, keys::Rotation},
    ticket::{Claims, Keyring, Signer, SigningSeed},
};

/// For every gateway to read a new key, and for their clocks to differ.
const MARGIN: Duration = Duration::from_secs(6);

pub struct Signing {
    ring: ArcSwap<Keyring>,
    /// What sidecars have been told of.
    trusted: ArcSwap<KeySet>,
}

impl Signing {
    pub fn new(seeds: &[SigningSeed]) -> anyhow::Result<Self> {
        Ok(Self {
            ring: ArcSwap::new(ring_of(seeds)?),
            trusted: ArcSwap::default(),
        })
    }

    pub fn set_seeds(&self, seeds: &[SigningSeed]) -> anyhow::Result<()> {
        ring_of(seeds).map(|ring| self.ring.store(ring))
    }

    pub fn sign(&self, claims: &Claims) -> String {
        self.ring.load().signer(claims.iat).sign(claims)
    }

    pub fn trusted(&self) -> Arc<KeySet> {
        self.trusted.load_full()
    }
}

fn ring_of(seeds: &[SigningSeed]) -> anyhow::Result<Arc<Keyring>> {
    Keyring::new(seeds)
        .map(Arc::new)
        .context("it has no signing key")
}

impl Gateway {
    pub(super) fn public_pem(&self) -> String {
        self.signing
            .ring
            .load()
            .signer(self.now_ms() / 1000)
            .public_pem()
    }

    /// Lets time pass for the keys.
    pub(super) fn turn_keys(&self) {
        let keys = self
            .signing
            .ring
            .load()
            .trusted(self.now_ms() / 1000, self.key_overlap());
        if keys != **self.signing.trusted.load() {
            self.signing.trusted.store(Arc::new(keys));
            self.brief_again();
        }
    }

    /// So that neither a longer `ticket_ttl` nor a later backup brings one back.
    pub(super) async fn delete_old_signing_keys(&self) -> anyhow::Result<()> {
        let long_ago = (self.now_ms() / 1000).saturating_sub(self.key_overlap());
        if self.signing.ring.load().has_one_that_stopped_by(long_ago) {
            self.store.forget_signing_seeds(long_ago).await?;
        }
        Ok(())
    }

    /// `None` while the last new key has not begun to sign.
    pub(super) async fn rotate_signing_key(&self) -> anyhow::Result<Option<Rotation>> {
        let (now, overlap) = (self.now_ms() / 1000, self.key_overlap());
        if self
            .store
            .signing_seeds()
            .await?
            .iter()
            .any(|key| key.signs_from > now)
        {
            return Ok(None);
        }
        // A sidecar that has not heard of the key by then has been silent for so long that it gets no tickets.
        let signs_from = now + self.longest(|endpoint| endpoint.scheduling.report_timeout);
        let new = SigningSeed {
            seed: rand::random(),
            signs_from,
        };
        self.store.add_signing_seed(&new).await?;
        let time = |seconds: u64| Timestamp::from_second(seconds.cast_signed());
        let kid = Signer::new(&new.seed).id();
        Ok(Some(Rotation {
            kid,
            signs_from: time(signs_from)?,
            earlier_keys_end: time(signs_from + overlap)?,
        }))
    }

    fn key_overlap(&self) -> u64 {
        self.longest(|endpoint| endpoint.terms.ticket_ttl)
    }

    /// In seconds, with the margin.
    fn longest(&self, setting: fn(&Endpoint) -> Duration) -> u64 {
        (self
            .directory()
            .config
            .endpoints
            .iter()
            .map(setting)
            .max()
            .unwrap_or_default()
            + MARGIN)
            .as_secs()
    }
}

//! The keys that sign usher's own tickets, their rotation, and the clock by which tickets expire.
//!
//! A rotation fails no request, if every gateway can load the new key. They then trust it within
//! about a second. It signs only after every sidecar that still reports has had the time to hear of
//! it. The old key stays trusted until its last ticket has expired.
//!
//! The store (the database) keeps each key as a seed: its secret bytes, and when it begins to sign.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context;
use arc_swap::ArcSwap;
use jiff::Timestamp;

use crate::{
    clock::unix_ms,
    config::{Config, EndpointConfig},
    protocol::{jwks::KeySet, keys::Rotation},
    store::Store,
    ticket::{Claims, ForwardClock, Keyring, Signer, SigningSeed},
};

/// Extra time in each step of a rotation, for every gateway to load the new key and for their
/// clocks to differ.
const ROTATION_MARGIN: Duration = Duration::from_secs(6);

/// This gateway's copy of the signing keys.
pub struct SigningKeys {
    keyring: ArcSwap<Keyring>,
    /// The public keys that sidecars and clients are given.
    trusted: ArcSwap<KeySet>,
    clock: ForwardClock,
}

impl SigningKeys {
    /// Makes the keys from their seeds. None is trusted until [`Self::refresh_trusted`] is called.
    pub fn new(seeds: &[SigningSeed]) -> anyhow::Result<Self> {
        Ok(Self {
            keyring: ArcSwap::new(keyring_of(seeds)?),
            trusted: ArcSwap::default(),
            clock: ForwardClock::unset(Instant::now()),
        })
    }

    /// Replaces all keys. [`Self::trusted`] follows at the next [`Self::refresh_trusted`].
    pub fn set_seeds(&self, seeds: &[SigningSeed]) -> anyhow::Result<()> {
        self.keyring.store(keyring_of(seeds)?);
        Ok(())
    }

    /// Returns the Unix time in milliseconds. It never steps back, which would revive old tickets.
    pub fn now_ms(&self) -> u64 {
        self.clock.follow(unix_ms(), Instant::now())
    }

    /// Returns the same time as [`Self::now_ms`] in whole seconds, as tickets have it.
    pub fn now_seconds(&self) -> u64 {
        self.now_ms() / 1000
    }

    /// Returns the whole signed ticket for `claims`, made with the key that signs at their `iat`.
    pub fn sign(&self, claims: &Claims) -> String {
        self.keyring.load().signer(claims.iat).sign(claims)
    }

    /// Returns the public keys that a ticket may be signed with.
    pub fn trusted(&self) -> Arc<KeySet> {
        self.trusted.load_full()
    }

    /// Returns the public half of the key that signs now, in PEM.
    pub fn public_pem(&self) -> String {
        self.keyring.load().signer(self.now_seconds()).public_pem()
    }

    /// Works out which keys are trusted at this time, and returns whether that has changed.
    pub fn refresh_trusted(&self, config: &Config) -> bool {
        let keyring = self.keyring.load();
        let keys = keyring.trusted(self.now_seconds(), overlap_seconds(config));
        let has_changed = keys != **self.trusted.load();
        if has_changed {
            self.trusted.store(Arc::new(keys));
        }
        has_changed
    }

    /// Deletes the keys that are no longer trusted from the store, so that neither a longer
    /// `ticket_ttl` nor a later backup brings one back.
    pub async fn delete_expired(&self, store: &Store, config: &Config) -> anyhow::Result<()> {
        let cutoff = self.now_seconds().saturating_sub(overlap_seconds(config));
        if self.keyring.load().has_key_superseded_by(cutoff) {
            store.remove_seeds_superseded_by(cutoff).await?;
        }
        Ok(())
    }

    /// Adds a new key to the store. If the last new key has not begun to sign, this adds none and
    /// returns `None`.
    pub async fn rotate(&self, store: &Store, config: &Config) -> anyhow::Result<Option<Rotation>> {
        let now = self.now_seconds();
        let seeds = store.signing_seeds().await?;
        if seeds.iter().any(|seed| seed.signs_from > now) {
            return Ok(None);
        }
        // A sidecar that has not heard of the key after `report_timeout` gets no tickets anyway.
        let delay = longest_with_margin(config, |endpoint| endpoint.scheduling.report_timeout);
        let new = SigningSeed {
            seed: rand::random(),
            signs_from: now + delay.as_secs(),
        };
        store.add_signing_seed(&new).await?;

        let timestamp = |seconds: u64| Timestamp::from_second(seconds.cast_signed());
        Ok(Some(Rotation {
            kid: Signer::new(&new.seed).key_id(),
            signs_from: timestamp(new.signs_from)?,
            earlier_keys_end: timestamp(new.signs_from + overlap_seconds(config))?,
        }))
    }
}

fn keyring_of(seeds: &[SigningSeed]) -> anyhow::Result<Arc<Keyring>> {
    // "It" is the store. At the start, this text follows "cannot use PATH as the --state".
    let keyring = Keyring::new(seeds).context("it has no signing key")?;
    Ok(Arc::new(keyring))
}

/// Returns how long a key stays trusted after it has stopped signing.
fn overlap_seconds(config: &Config) -> u64 {
    longest_with_margin(config, |endpoint| endpoint.limits.ticket_ttl).as_secs()
}

/// Returns the largest value that any endpoint has for a setting, plus [`ROTATION_MARGIN`].
fn longest_with_margin(config: &Config, setting: fn(&EndpointConfig) -> Duration) -> Duration {
    let longest = config.endpoints.iter().map(setting).max();
    longest.unwrap_or_default() + ROTATION_MARGIN
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_key_is_trusted_before_it_signs() {
        let seed = |byte, signs_from| SigningSeed {
            seed: [byte; 32],
            signs_from,
        };
        let config = Config::default();
        let keys = SigningKeys::new(&[seed(1, 0)]).unwrap();
        assert!(keys.refresh_trusted(&config));
        assert!(!keys.refresh_trusted(&config));
        let old_pem = keys.public_pem();

        keys.set_seeds(&[seed(1, 0), seed(2, u64::MAX)]).unwrap();
        assert!(keys.refresh_trusted(&config));
        assert_eq!(keys.trusted().ed25519_keys().count(), 2);
        assert_eq!(keys.public_pem(), old_pem);
    }
}

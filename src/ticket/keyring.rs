//! Decides which key signs tickets and which keys are trusted, so that a rotation fails no request.
//!
//! A key is trusted before it starts to sign, and until its last ticket has expired. For example,
//! if a new key signs from second 100 and the overlap is 60 seconds, workers trust both keys until
//! second 160, and then only the new one.

use std::sync::Arc;

use super::signer::Signer;
use crate::protocol::jwks::KeySet;

/// A signing key, in the form that the store keeps.
#[derive(Clone, PartialEq, Eq)]
pub struct SigningSeed {
    /// The Ed25519 private key.
    pub seed: [u8; 32],
    /// When the key starts to sign, in Unix seconds.
    pub signs_from: u64,
}

/// The signing keys, oldest first. There is always at least one.
pub struct Keyring(Vec<ScheduledKey>);

struct ScheduledKey {
    /// When the key takes over from the one before it, in Unix seconds.
    signs_from: u64,
    signer: Arc<Signer>,
}

impl Keyring {
    /// Makes the keys from their seeds, which must be oldest first. Returns `None` if there are
    /// none.
    pub fn new(seeds: &[SigningSeed]) -> Option<Self> {
        if seeds.is_empty() {
            return None;
        }
        let keys = seeds.iter().map(|seed| ScheduledKey {
            signs_from: seed.signs_from,
            signer: Arc::new(Signer::new(&seed.seed)),
        });
        Some(Self(keys.collect()))
    }

    /// Returns the key that signs at `now`, in Unix seconds.
    pub fn signer(&self, now: u64) -> &Arc<Signer> {
        &self.0[self.index_of_signer(now)].signer
    }

    /// Returns the public keys that workers must trust at `now`: first the key that signs, then any
    /// that will sign later, and then any that stopped signing less than `overlap` seconds ago.
    pub fn trusted(&self, now: u64, overlap: u64) -> KeySet {
        let oldest = self.index_of_signer(now.saturating_sub(overlap));
        let current = self.index_of_signer(now);
        self.0[current..]
            .iter()
            .chain(&self.0[oldest..current])
            .map(|key| key.signer.key_set())
            .collect()
    }

    /// Tells whether a newer key had taken over from the oldest one by `time`, in Unix seconds.
    pub fn has_key_superseded_by(&self, time: u64) -> bool {
        self.index_of_signer(time) > 0
    }

    /// Returns the index of the newest key whose turn has come by `time`, or else of the oldest
    /// key.
    fn index_of_signer(&self, time: u64) -> usize {
        self.0
            .iter()
            .rposition(|key| key.signs_from <= time)
            .unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_trusted_before_it_signs_and_after_it_has_stopped() {
        let seeds = [(1, 50), (2, 100)].map(|(byte, signs_from)| SigningSeed {
            seed: [byte; 32],
            signs_from,
        });
        let keyring = Keyring::new(&seeds).unwrap();
        let [old, new] = seeds.map(|key| Signer::new(&key.seed).key_id());
        let cases = [
            (0, &old, vec![&old, &new]),
            (99, &old, vec![&old, &new]),
            (100, &new, vec![&new, &old]),
            (159, &new, vec![&new, &old]),
            (160, &new, vec![&new]),
        ];
        for (now, signer, trusted) in cases {
            assert_eq!(&keyring.signer(now).key_id(), signer, "at {now}");
            let ids: Vec<_> = keyring
                .trusted(now, 60)
                .ed25519_keys()
                .map(|(id, _)| id)
                .collect();
            assert_eq!(Vec::from_iter(&ids), trusted, "at {now}");
        }
    }
}

//! Which key signs, and which are trusted. A key is trusted before it signs and until its last ticket has expired, so
//! a rotation fails no request.

use std::sync::Arc;

use super::Signer;
use crate::protocol::jwks::KeySet;

#[derive(Clone, PartialEq, Eq)]
pub struct SigningSeed {
    pub seed: [u8; 32],
    /// Unix seconds.
    pub signs_from: u64,
}

/// Oldest first, and never empty.
pub struct Keyring(Vec<(u64, Arc<Signer>)>);

impl Keyring {
    pub fn new(seeds: &[SigningSeed]) -> Option<Self> {
        let signers = seeds
            .iter()
            .map(|key| (key.signs_from, Arc::new(Signer::new(&key.seed))));
        (!seeds.is_empty()).then(|| Self(signers.collect()))
    }

    pub fn signer(&self, now: u64) -> &Arc<Signer> {
        &self.0[self.signing_at(now)].1
    }

    /// `overlap` is how many seconds a key stays after it has stopped signing. The key that signs comes first.
    pub fn trusted(&self, now: u64, overlap: u64) -> KeySet {
        let (oldest, signing) = (
            self.signing_at(now.saturating_sub(overlap)),
            self.signing_at(now),
        );
        self.0[signing..]
            .iter()
            .chain(&self.0[oldest..signing])
            .map(|(_, signer)| signer.keys())
            .collect()
    }

    pub fn has_one_that_stopped_by(&self, time: u64) -> bool {
        self.signing_at(time) > 0
    }

    fn signing_at(&self, time: u64) -> usize {
        self.0
            .iter()
            .rposition(|(from, _)| *from <= time)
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
        let (ring, [old, new]) = (
            Keyring::new(&seeds).unwrap(),
            seeds.map(|key| Signer::new(&key.seed).id()),
        );
        let at = |now| {
            (
                ring.signer(now).id(),
                ring.trusted(now, 60)
                    .usable()
                    .map(|(id, _)| id)
                    .collect::<Vec<_>>(),
            )
        };
        assert_eq!(
            [at(0), at(99)],
            [0; 2].map(|_| (old.clone(), vec![old.clone(), new.clone()]))
        );
        assert_eq!(
            [at(100), at(159)],
            [0; 2].map(|_| (new.clone(), vec![new.clone(), old.clone()]))
        );
        assert_eq!(at(160), (new.clone(), vec![new.clone()]));
    }
}

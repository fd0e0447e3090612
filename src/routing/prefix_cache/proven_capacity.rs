//! Remembers how large an engine's cache has proved to be, so that misses cannot lower its
//! estimated capacity below that.
//!
//! A prompt's *reuse distance* is the number of tokens that the engine has cached since its last use.
//! A hit at some distance is a *proof* that the cache holds that many tokens. Not every engine
//! evicts its least recently used prompts first, so misses wear a proof down slowly. But a key can
//! miss at will, for example by giving one name to different prefixes. So a key's misses wear down
//! only its own proof, and those that no hit has renewed for a while.

use std::time::Instant;

use super::IDLE_AFTER;

/// Factor by which each unexpected miss lowers a proof.
const DECAY_PER_MISS: f64 = 0.995;

/// A hash of an API key's name.
pub(super) type KeyHash = u64;

/// The two largest proofs by different keys. Whichever key misses, one of them is another's.
#[derive(Debug, Default)]
pub(super) struct ProvenCapacity([Option<Proof>; 2]);

#[derive(Debug, Clone, Copy)]
struct Proof {
    key: KeyHash,
    /// The longest reuse distance at which the key has hit, less what misses have worn off.
    tokens: f64,
    last_hit_at: Instant,
}

impl ProvenCapacity {
    pub fn tokens(&self) -> f64 {
        self.0.iter().map(tokens_of).fold(0.0, f64::max)
    }

    /// Returns what the keys other than `key` have proved.
    pub fn tokens_without(&self, key: KeyHash) -> f64 {
        let others = self.0.iter().flatten().filter(|proof| proof.key != key);
        others.map(|proof| proof.tokens).fold(0.0, f64::max)
    }

    pub fn record_hit(&mut self, key: KeyHash, distance: f64, now: Instant) {
        if let Some(own) = self.0.iter_mut().flatten().find(|proof| proof.key == key) {
            own.tokens = own.tokens.max(distance);
            own.last_hit_at = now;
            return;
        }
        let smaller = usize::from(tokens_of(&self.0[1]) < tokens_of(&self.0[0]));
        if distance > tokens_of(&self.0[smaller]) {
            self.0[smaller] = Some(Proof {
                key,
                tokens: distance,
                last_hit_at: now,
            });
        }
    }

    pub fn record_miss(&mut self, key: KeyHash, now: Instant) {
        for proof in self.0.iter_mut().flatten() {
            if proof.key == key || now.saturating_duration_since(proof.last_hit_at) > IDLE_AFTER {
                proof.tokens *= DECAY_PER_MISS;
            }
        }
    }
}

fn tokens_of(proof: &Option<Proof>) -> f64 {
    proof.map_or(0.0, |proof| proof.tokens)
}

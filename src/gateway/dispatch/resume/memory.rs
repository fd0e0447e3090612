//! Bounds the memory that a gateway keeps in order to resume streams: their requests' bodies, and
//! their output so far.
//!
//! A key may take more only while it has no more than is left free (a dynamic threshold). So one
//! key gets half of the memory at most, two busy keys come to have a third each, and a key
//! with small requests always finds room.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;

/// A stream claims memory in steps of this size, so that few tokens have to take the lock.
const STEP_BYTES: usize = 8 << 10;

/// The bytes that all streams have claimed.
#[derive(Default)]
pub struct ResumeMemory(Mutex<Claimed>);

#[derive(Default)]
struct Claimed {
    total: usize,
    /// Only keys that have claimed something are listed.
    by_key: HashMap<Arc<str>, usize>,
}

/// One stream's share of the memory. Dropping it gives that back.
pub struct MemoryClaim {
    memory: Arc<ResumeMemory>,
    key: Arc<str>,
    /// The most bytes that all streams may claim together.
    limit: usize,
    bytes: usize,
}

impl ResumeMemory {
    /// Starts a claim, of no bytes so far, for a stream of `key`.
    pub fn open_claim(self: &Arc<Self>, key: &Arc<str>, limit: usize) -> MemoryClaim {
        MemoryClaim {
            memory: self.clone(),
            key: key.clone(),
            limit,
            bytes: 0,
        }
    }
}

impl MemoryClaim {
    /// Raises the claim to at least `needed` bytes. Returns `false` if the key may not have them.
    pub fn cover(&mut self, needed: usize) -> bool {
        if needed <= self.bytes {
            return true;
        }
        let more = (needed - self.bytes).next_multiple_of(STEP_BYTES);
        let mut claimed = self.memory.0.lock();
        let of_key = claimed.by_key.get(&self.key).unwrap_or(&0) + more;
        let left_free = self.limit.saturating_sub(claimed.total + more);
        if of_key > left_free {
            return false;
        }
        claimed.total += more;
        claimed.by_key.insert(self.key.clone(), of_key);
        self.bytes += more;
        true
    }
}

impl Drop for MemoryClaim {
    fn drop(&mut self) {
        let mut claimed = self.memory.0.lock();
        claimed.total -= self.bytes;
        if let Some(of_key) = claimed.by_key.get_mut(&self.key) {
            *of_key -= self.bytes;
            if *of_key == 0 {
                claimed.by_key.remove(&self.key);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: usize = 64 * STEP_BYTES;

    /// Opens claims of one step each until one is refused.
    fn claim_all(memory: &Arc<ResumeMemory>, key: &str) -> Vec<MemoryClaim> {
        let claim_one = || {
            let mut claim = memory.open_claim(&key.into(), LIMIT);
            claim.cover(1).then_some(claim)
        };
        std::iter::from_fn(claim_one).collect()
    }

    #[test]
    fn a_greedy_key_leaves_room_for_others_and_gives_all_back() {
        let memory = Arc::new(ResumeMemory::default());
        let first = claim_all(&memory, "first");
        let second = claim_all(&memory, "second");
        assert_eq!((first.len(), second.len()), (32, 16));

        drop((first, second));
        assert!(memory.0.lock().by_key.is_empty());
        assert_eq!(claim_all(&memory, "second").len(), 32);
    }
}

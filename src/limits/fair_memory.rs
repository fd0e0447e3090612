//! Divides a bounded amount of memory among owners, such as API keys, without knowing how many of
//! them there will be.
//!
//! An owner may take more only while it has no more than is left free (a dynamic threshold). So one
//! owner gets half of the memory at most, and two busy owners come to have a third each.
//!
//! Owners that never give anything back would each halve the rest, and ten of them would leave a
//! thousandth. So in the last eighth of the memory, an owner may have only a sixteenth of what is
//! left free. For example, of 512 MiB the first three such owners get 256, 128 and 64 MiB. The
//! fourth gets under 4 MiB, and after thirty more a new owner still finds room for 500 KiB.

use std::{hash::Hash, sync::Arc};

use foldhash::HashMap;
use parking_lot::Mutex;

/// The memory divided by this is the reserve, which is kept for owners that need little.
const RESERVE_DIVISOR: usize = 8;
/// Within the reserve, an owner may have the free memory divided by this.
const RESERVE_SHARE_DIVISOR: usize = 16;

/// The bytes that each owner has claimed.
pub struct FairMemory<Owner>(Mutex<Claimed<Owner>>);

struct Claimed<Owner> {
    total: usize,
    /// Only owners that have claimed something are listed.
    by_owner: HashMap<Owner, usize>,
}

/// One part of an owner's share. Dropping it gives that part back.
pub struct MemoryClaim<Owner: Hash + Eq> {
    memory: Arc<FairMemory<Owner>>,
    owner: Owner,
    /// The most bytes that all owners may claim together.
    limit: usize,
    bytes: usize,
}

/// The refusal of a claim that would take its owner past its share.
#[derive(Debug, PartialEq)]
pub struct ShareExceeded {
    /// The bytes that the owner has in all its claims.
    pub held: usize,
}

impl<Owner> Default for FairMemory<Owner> {
    fn default() -> Self {
        Self(Mutex::new(Claimed {
            total: 0,
            by_owner: HashMap::default(),
        }))
    }
}

impl<Owner: Hash + Eq> FairMemory<Owner> {
    /// Starts a claim of no bytes so far. `limit` is the most that all owners may have together.
    pub fn open_claim(self: &Arc<Self>, owner: Owner, limit: usize) -> MemoryClaim<Owner> {
        MemoryClaim {
            memory: self.clone(),
            owner,
            limit,
            bytes: 0,
        }
    }

    /// Returns the bytes of all claims.
    pub fn claimed(&self) -> usize {
        self.0.lock().total
    }
}

impl<Owner: Hash + Eq + Clone> MemoryClaim<Owner> {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Raises the claim to at least `needed` bytes. It takes no lock if it has them already.
    pub fn cover(&mut self, needed: usize) -> Result<(), ShareExceeded> {
        self.cover_within(needed, usize::MAX)
    }

    /// Does what [`Self::cover`] does, unless the owner would then have more than `max_share`.
    pub fn cover_within(&mut self, needed: usize, max_share: usize) -> Result<(), ShareExceeded> {
        if needed <= self.bytes {
            return Ok(());
        }
        let more = needed - self.bytes;
        let mut claimed = self.memory.0.lock();
        let held = claimed.by_owner.get(&self.owner).copied().unwrap_or(0);
        let left_free = self
            .limit
            .saturating_sub(claimed.total.saturating_add(more));
        let share = if left_free >= self.limit / RESERVE_DIVISOR {
            left_free
        } else {
            left_free / RESERVE_SHARE_DIVISOR
        };
        if held.saturating_add(more) > share.min(max_share) {
            return Err(ShareExceeded { held });
        }
        claimed.total += more;
        claimed.by_owner.insert(self.owner.clone(), held + more);
        self.bytes = needed;
        Ok(())
    }
}

impl<Owner: Hash + Eq> Drop for MemoryClaim<Owner> {
    fn drop(&mut self) {
        if self.bytes == 0 {
            return;
        }
        let mut claimed = self.memory.0.lock();
        claimed.total -= self.bytes;
        if let Some(held) = claimed.by_owner.get_mut(&self.owner) {
            *held -= self.bytes;
            if *held == 0 {
                claimed.by_owner.remove(&self.owner);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KIB: usize = 1 << 10;
    const MIB: usize = 1 << 20;
    const LIMIT: usize = 512 * MIB;

    /// Opens claims of `size` bytes each until one is refused.
    fn claim_all(memory: &Arc<FairMemory<u32>>, owner: u32, size: usize) -> Vec<MemoryClaim<u32>> {
        let claim_one = || {
            let mut claim = memory.open_claim(owner, LIMIT);
            claim.cover(size).is_ok().then_some(claim)
        };
        std::iter::from_fn(claim_one).collect()
    }

    #[test]
    fn a_greedy_owner_leaves_room_for_others_and_gives_all_back() {
        let memory = Arc::default();
        let claims = [0, 1, 2, 3].map(|owner| claim_all(&memory, owner, MIB));
        assert_eq!(claims.each_ref().map(Vec::len), [256, 128, 64, 3]);

        drop(claims);
        assert!(memory.0.lock().by_owner.is_empty());
        assert_eq!(memory.claimed(), 0);
        assert_eq!(claim_all(&memory, 1, MIB).len(), 256);
    }

    #[test]
    fn many_greedy_owners_leave_room_for_an_ordinary_one() {
        let memory = Arc::default();
        let _held: Vec<_> = (0..34)
            .map(|owner| claim_all(&memory, owner, 16 * KIB))
            .collect();
        assert_eq!(memory.open_claim(99, LIMIT).cover(500 * KIB), Ok(()));
    }

    #[test]
    fn a_refused_claim_keeps_what_it_had() {
        let memory = Arc::new(FairMemory::default());
        let mut claim = memory.open_claim(0, LIMIT);
        claim.cover(MIB).unwrap();
        assert_eq!(claim.cover(usize::MAX), Err(ShareExceeded { held: MIB }));
        assert!(claim.cover_within(3 * MIB, 2 * MIB).is_err());
        assert_eq!((claim.bytes(), memory.claimed()), (MIB, MIB));
    }
}

//! Bounds the memory of all bodies at one listener, with a fair share for each API key.
//!
//! A request's body counts from its first byte until its last copy is dropped, wherever it is by
//! then: in a queue, at a worker, or kept for a retry or a resume. A large reply that is complete
//! counts until its client has read it.
//!
//! A key or a ticket may be anywhere in a body, so some bodies are read before their principal is
//! known. All of those have one share, which is smaller than a key's.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use bytesize::ByteSize;
use parking_lot::Mutex;

use super::principal::Principal;
use crate::{
    config::DEFAULT_BODY_MEMORY,
    limits::{FairMemory, MemoryClaim, ShareExceeded},
    protocol::error::{ApiError, Cause},
};

/// Unknown principals may fill the memory divided by this with large bodies.
const UNKNOWN_SHARE_DIVISOR: usize = 4;
/// They may add the memory divided by this in small bodies, so that a flood of large uploads does
/// not lock out calls to `/route/` and sidecars' joins.
const UNKNOWN_SMALL_SHARE_DIVISOR: usize = 16;
/// The largest claim that counts as small: a body of 64 KiB, and its list of fields.
const SMALL_CLAIM_BYTES: usize = 68 << 10;
/// When a client is told to try again if its share is used up.
const RETRY_AFTER: Duration = Duration::from_secs(2);

/// The memory for the bodies at one listener.
pub struct BodyMemory {
    shares: Arc<FairMemory<Principal>>,
    limit: AtomicUsize,
}

/// The memory that one body takes. It is given back when the last clone is dropped.
#[derive(Clone)]
pub(super) struct BodyClaim(Arc<Mutex<Claim>>);

struct Claim {
    memory: MemoryClaim<Principal>,
    principal: Principal,
    limit: usize,
}

/// Bytes that keep their claim for as long as any slice of them is in memory.
struct ClaimedBytes {
    bytes: Bytes,
    _claim: BodyClaim,
}

impl AsRef<[u8]> for ClaimedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Default for BodyMemory {
    fn default() -> Self {
        Self {
            shares: Arc::default(),
            limit: DEFAULT_BODY_MEMORY.into(),
        }
    }
}

impl BodyMemory {
    /// Returns the most bytes that all bodies may take together.
    pub fn limit(&self) -> usize {
        self.limit.load(Ordering::Relaxed)
    }

    /// Sets the limit for the bodies that come from now on.
    pub fn set_limit(&self, bytes: usize) {
        self.limit.store(bytes, Ordering::Relaxed);
    }

    /// Returns the bytes that all bodies take now.
    pub fn in_use(&self) -> usize {
        self.shares.claimed()
    }

    /// Starts a claim of no bytes so far.
    pub(super) fn open_claim(&self, principal: Principal) -> BodyClaim {
        BodyClaim(Arc::new(Mutex::new(self.new_claim(principal))))
    }

    /// Moves a claim to the share of `principal`, and raises it to at least `needed` bytes. If that
    /// share has no room, the claim stays as it was.
    pub(super) fn reassign(
        &self,
        claim: &BodyClaim,
        principal: Principal,
        needed: usize,
    ) -> Result<(), ApiError> {
        let mut claim = claim.0.lock();
        if claim.principal == principal {
            return claim.cover(needed);
        }
        let mut moved = self.new_claim(principal);
        moved.cover(needed.max(claim.memory.bytes()))?;
        *claim = moved;
        Ok(())
    }

    fn new_claim(&self, principal: Principal) -> Claim {
        let limit = self.limit();
        Claim {
            memory: self.shares.open_claim(principal.clone(), limit),
            principal,
            limit,
        }
    }
}

impl BodyClaim {
    /// Raises the claim to at least `needed` bytes, or returns the refusal for the client.
    pub fn cover(&self, needed: usize) -> Result<(), ApiError> {
        self.0.lock().cover(needed)
    }

    /// Returns the same bytes, made to keep this claim.
    pub fn attach_to(self, bytes: Bytes) -> Bytes {
        Bytes::from_owner(ClaimedBytes {
            bytes,
            _claim: self,
        })
    }
}

impl Claim {
    fn cover(&mut self, needed: usize) -> Result<(), ApiError> {
        let unknown_share = self.limit / UNKNOWN_SHARE_DIVISOR;
        let max_share = match self.principal {
            Principal::Unknown if needed > SMALL_CLAIM_BYTES => unknown_share,
            Principal::Unknown => unknown_share + self.limit / UNKNOWN_SMALL_SHARE_DIVISOR,
            Principal::Key(_) | Principal::Worker(_) => usize::MAX,
        };
        let covered = self.memory.cover_within(needed, max_share);
        covered.map_err(|exceeded| self.refusal(needed, &exceeded))
    }

    fn refusal(&self, needed: usize, exceeded: &ShareExceeded) -> ApiError {
        let owner = match &self.principal {
            Principal::Key(name) => format!("key `{name}`"),
            Principal::Worker(id) => format!("worker `{id}`"),
            Principal::Unknown => "callers with no valid key or ticket in a header".into(),
        };
        let [needed, held, limit] =
            [needed, exceeded.held, self.limit].map(|bytes| ByteSize(bytes as u64));
        Cause::WorkerBusy
            .because(format!(
                "a body of {needed} does not fit the share of {owner} in the {limit} of memory \
                 for bodies, with {held} in use; try again, or raise a gateway's \
                 limits.body_memory"
            ))
            .retry_after(RETRY_AFTER)
    }
}

//! Remembers the attempts that the gateway has seen fail, so that each is counted once.
//!
//! A worker usually reports such an attempt a moment later. A sidecar that has died never does, so
//! the gateway counts the failure itself after a short wait. A sidecar that was only cut off may
//! report it much later.

use std::time::{Duration, Instant};

use hashlink::LinkedHashMap;

use crate::protocol::ids::{TicketId, WorkerId};

/// How long the report of a failed attempt is waited for.
pub(super) const FAILURE_REPORT_WAIT: Duration = Duration::from_secs(1);
/// The most attempts that are remembered. Those of dead workers are never taken out, so the oldest
/// make room.
const CAPACITY: usize = 8192;

/// What has become of an attempt that the gateway has seen fail.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Breakage {
    /// It did not reach its worker, and so counts only if a driver in this process reports it.
    Unsent,
    /// It failed at this time, and has not been counted.
    Since(Instant),
    /// The gateway has counted it as failed.
    Counted,
}

/// One endpoint's failed attempts, oldest first.
#[derive(Default)]
pub struct BrokenAttempts(LinkedHashMap<(WorkerId, TicketId), Breakage>);

impl BrokenAttempts {
    pub fn insert(&mut self, worker: WorkerId, ticket: TicketId, breakage: Breakage) {
        self.0.insert((worker, ticket), breakage);
        if self.0.len() > CAPACITY {
            self.0.pop_front();
        }
    }

    pub fn contains(&self, worker: &WorkerId, ticket: TicketId) -> bool {
        self.0.contains_key(&(worker.clone(), ticket))
    }

    /// Forgets an attempt that its worker has now reported, and returns what was known of it.
    pub fn take(&mut self, worker: &WorkerId, ticket: TicketId) -> Option<Breakage> {
        if self.0.is_empty() {
            return None;
        }
        self.0.remove(&(worker.clone(), ticket))
    }

    /// Marks the attempts whose reports are overdue as counted, and returns how many they are.
    pub fn count_overdue(&mut self, now: Instant) -> u64 {
        let mut count = 0;
        for breakage in self.0.values_mut().rev() {
            match *breakage {
                // All earlier attempts have been counted too.
                Breakage::Counted => break,
                Breakage::Since(failed_at) if now >= failed_at + FAILURE_REPORT_WAIT => {
                    *breakage = Breakage::Counted;
                    count += 1;
                }
                Breakage::Since(_) | Breakage::Unsent => {}
            }
        }
        count
    }
}

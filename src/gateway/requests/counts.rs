//! Counts requests by how they ended, and by who is to blame.

use std::ops::AddAssign;

use super::RequestRecord;
use crate::protocol::{error::Cause, trouble::RequestOutcome};

/// Numbers of requests, by how they ended.
#[derive(Debug, Clone, Copy, Default)]
pub struct OutcomeCounts {
    pub requests: u32,
    pub failed: u32,
    /// The requests that found no room or no worker, apart from those in `told_to_wait`.
    pub refused: u32,
    /// The requests that were told that a worker is starting, or would not wait for a slot. That is no
    /// fault of the pool.
    pub told_to_wait: u32,
    /// The requests that their key's limits or budgets have refused.
    pub limited: u32,
    /// The requests that were rejected as the client's mistake.
    pub invalid: u32,
}

impl AddAssign for OutcomeCounts {
    fn add_assign(&mut self, more: Self) {
        self.requests += more.requests;
        self.failed += more.failed;
        self.refused += more.refused;
        self.told_to_wait += more.told_to_wait;
        self.limited += more.limited;
        self.invalid += more.invalid;
    }
}

impl OutcomeCounts {
    pub fn of(record: &RequestRecord) -> Self {
        let mut counts = Self {
            requests: 1,
            ..Self::default()
        };
        match (record.outcome(), record.refusal) {
            (RequestOutcome::Failed | RequestOutcome::Stalled, _) => counts.failed = 1,
            (RequestOutcome::Invalid, _) => counts.invalid = 1,
            (RequestOutcome::Refused, Some(Cause::OverLimit | Cause::BudgetExceeded)) => {
                counts.limited = 1;
            }
            (RequestOutcome::Refused, Some(Cause::Starting)) => counts.told_to_wait = 1,
            (RequestOutcome::Refused, Some(Cause::NoRoom)) if record.declines_to_wait => {
                counts.told_to_wait = 1;
            }
            (RequestOutcome::Refused, _) => counts.refused = 1,
            _ => {}
        }
        counts
    }

    /// Counts the requests that the pool should have served, and has not.
    pub fn unserved(&self) -> u32 {
        self.failed + self.refused
    }

    /// Counts the errors for which the pool is not to blame.
    pub fn excused(&self) -> u32 {
        self.told_to_wait + self.limited + self.invalid
    }

    /// Counts the requests that the pool should have served.
    pub fn servable(&self) -> u32 {
        self.requests - self.excused()
    }
}

//! Counts open requests by API key, for the keys' limits and for fairness between keys.

use std::sync::Arc;

use foldhash::HashMap;

use crate::limits::OpenRequestCounts;

/// Most sequences that one request counts as, so that no sum can overflow.
const MAX_COUNTED_SEQUENCES: u32 = 128;

/// Whether an amount is added to a total or subtracted from it.
#[derive(Debug, Clone, Copy)]
pub enum Change {
    Add,
    Subtract,
}

impl Change {
    /// Applies the change to `total`, which stops at 0.
    pub fn apply(self, total: &mut u32, amount: u32) {
        *total = match self {
            Self::Add => total.saturating_add(amount),
            Self::Subtract => total.saturating_sub(amount),
        };
    }

    /// Applies the change to a 64-bit `total`, which stops at 0.
    pub fn apply_u64(self, total: &mut u64, amount: u32) {
        *total = match self {
            Self::Add => total.saturating_add(amount.into()),
            Self::Subtract => total.saturating_sub(amount.into()),
        };
    }
}

/// The three kinds of open request, as a key's limits tell them apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OpenKind {
    Proxied,
    /// A request on a client's ticket, which a worker has reported.
    UsedTicket,
    /// A client's ticket that no worker has reported yet.
    UnusedTicket,
}

/// The open requests of each key. A key that has none has no entry.
#[derive(Debug, Default)]
pub struct CountsByKey(HashMap<Arc<str>, OpenRequestCounts>);

impl CountsByKey {
    pub fn get(&self, key: &str) -> OpenRequestCounts {
        self.0.get(key).copied().unwrap_or_default()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, OpenRequestCounts)> {
        self.0.iter().map(|(key, &counts)| (&**key, counts))
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Adds or subtracts all of the counts in `other`.
    pub fn merge(&mut self, change: Change, other: &Self) {
        for (key, &counts) in &other.0 {
            self.update(change, key, counts);
        }
    }

    /// Adds or subtracts one request.
    pub fn count(&mut self, change: Change, key: &Arc<str>, kind: OpenKind, sequences: u32) {
        let one_request = OpenRequestCounts {
            requests: 1,
            sequences: sequences.clamp(1, MAX_COUNTED_SEQUENCES),
            tickets: (kind != OpenKind::Proxied).into(),
            unused_tickets: (kind == OpenKind::UnusedTicket).into(),
        };
        self.update(change, key, one_request);
    }

    fn update(&mut self, change: Change, key: &Arc<str>, amounts: OpenRequestCounts) {
        let counts = self.0.entry(key.clone()).or_default();
        change.apply(&mut counts.requests, amounts.requests);
        change.apply(&mut counts.sequences, amounts.sequences);
        change.apply(&mut counts.tickets, amounts.tickets);
        change.apply(&mut counts.unused_tickets, amounts.unused_tickets);
        if counts.requests == 0 {
            self.0.remove(key);
        }
    }
}

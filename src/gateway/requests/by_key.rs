//! Counts how the last minute's requests have ended, in all and by API key, with the latest errors.

use std::{
    cmp::Reverse,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;

use super::{
    RequestRecord,
    counts::OutcomeCounts,
    window::{MINUTE, Window},
};
use crate::protocol::trouble::{KeyErrors, LastError, RecentOutcomes, RequestSummary};

/// The most keys that are followed at a time. Further ones count only in the total.
const MAX_KEYS: usize = 2000;
const LISTED_KEYS: usize = 20;

/// The outcomes of one endpoint's requests, or of those that have reached no endpoint.
#[derive(Default)]
pub struct OutcomesByKey {
    total: Outcomes,
    by_key: HashMap<Arc<str>, Outcomes>,
}

impl OutcomesByKey {
    /// Counts a closed request. `summary` is the record's.
    pub fn add(&mut self, record: &RequestRecord, summary: &RequestSummary, now: Instant) {
        let counts = OutcomeCounts::of(record);
        let error = summary.error.as_deref().map(|message| LastError {
            message: message.into(),
            unix_ms: summary.unix_ms + summary.duration_ms,
            request_id: Some(record.request_id.clone()),
        });
        if self.by_key.len() < MAX_KEYS || self.by_key.contains_key(&record.key) {
            let of_key = self.by_key.entry(record.key.clone()).or_default();
            of_key.add(counts, error.clone(), now);
        }
        self.total.add(counts, error, now);
    }

    /// Forgets the keys that have had no request for a minute. Call it every few seconds.
    pub fn forget_idle_keys(&mut self, now: Instant) {
        self.by_key.retain(|_, key| !key.counts.is_empty(now));
    }

    /// Sums all keys' requests of the last `span`.
    pub(super) fn counts(&self, span: Duration, now: Instant) -> OutcomeCounts {
        self.total.counts.sum(span, now)
    }

    pub(super) fn total(&self, now: Instant) -> RecentOutcomes {
        self.total.describe(now)
    }

    /// Lists the keys that have had the most errors, worst first.
    pub fn key_errors(&self, now: Instant) -> Vec<KeyErrors> {
        let describe = |(key, outcomes): (&Arc<str>, &Outcomes)| KeyErrors {
            key: key.clone(),
            recent: outcomes.describe(now),
        };
        let mut keys: Vec<_> = self.by_key.iter().map(describe).collect();
        keys.retain(|key| key.recent.last_error.is_some());
        keys.sort_unstable_by_key(|KeyErrors { key, recent }| {
            let errors = (
                recent.failed + recent.refused,
                recent.limited + recent.invalid,
            );
            (Reverse(errors), key.clone())
        });
        keys.truncate(LISTED_KEYS);
        keys
    }
}

/// The outcomes of all keys' requests, or of one key's.
#[derive(Default)]
struct Outcomes {
    counts: Window<OutcomeCounts>,
    /// The latest error for which the pool is to blame.
    last_unserved: Option<LastError>,
    /// The latest of the other errors.
    last_excused: Option<LastError>,
}

impl Outcomes {
    fn add(&mut self, counts: OutcomeCounts, error: Option<LastError>, now: Instant) {
        self.counts.add(counts, now);
        if counts.unserved() > 0 {
            self.last_unserved = error;
        } else if counts.excused() > 0 {
            self.last_excused = error;
        }
    }

    fn describe(&self, now: Instant) -> RecentOutcomes {
        let counts = self.counts.sum(MINUTE, now);
        RecentOutcomes {
            requests: counts.requests,
            failed: counts.failed,
            refused: counts.refused + counts.told_to_wait,
            limited: counts.limited,
            invalid: counts.invalid,
            last_error: match (counts.unserved(), counts.excused()) {
                (0, 0) => None,
                (0, _) => self.last_excused.clone(),
                _ => self.last_unserved.clone(),
            },
        }
    }
}

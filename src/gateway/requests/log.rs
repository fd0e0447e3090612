//! Keeps the records of the gateway's latest closed requests, and logs one line for each.
//!
//! The bounds hold for the whole gateway. Errors have room of their own, so that successes do not
//! push them out. Within each, a key that has more than an equal share gives up its records first.

use std::{cmp::Reverse, collections::VecDeque, fmt::Write, sync::Arc};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::RequestRecord;
use crate::protocol::{
    decision::Decision,
    ids::{TicketId, WorkerId},
    trouble::{RecentRequests, RequestOutcome, RequestSummary},
};

/// How many requests without an error are remembered. A record takes about 600 bytes.
pub const MAX_SUCCESSES: usize = 20_000;
/// How many requests with an error are remembered.
pub const MAX_ERRORS: usize = 10_000;
const LISTED_ERRORS: usize = 100;
const LISTED_SLOW: usize = 50;
/// How long after its end a request can be listed as slow, in milliseconds.
const SLOW_LIST_MS: u64 = 5 * 60 * 1000;

/// The latest closed requests of all endpoints.
#[derive(Default)]
pub struct RequestLog {
    successes: Mutex<RecordsByKey>,
    errors: Mutex<RecordsByKey>,
}

/// Each key's records, oldest first. A key that has none has no entry.
#[derive(Default)]
struct RecordsByKey {
    by_key: HashMap<Arc<str>, VecDeque<RequestRecord>>,
    total: usize,
    /// A key that had at least an equal share when one was last looked for.
    over_share: Arc<str>,
}

impl RequestLog {
    /// Logs a closed request, and remembers it. `summary` is the record's.
    pub fn add(&self, record: RequestRecord, summary: &RequestSummary) {
        log_closing_line(&record, summary);
        if record.has_error() {
            self.errors.lock().push(record, MAX_ERRORS);
        } else {
            self.successes.lock().push(record, MAX_SUCCESSES);
        }
    }

    /// Lists the entries of the requests that have this id or ticket.
    pub fn find(&self, id: &str, ticket: Option<TicketId>) -> Vec<Decision> {
        let mut found = Vec::new();
        for records in [&self.errors, &self.successes] {
            let records = records.lock();
            let named = records.all().filter(|record| record.is_named(id, ticket));
            found.extend(named.flat_map(RequestRecord::decisions));
        }
        found
    }

    /// Lists the latest errors, and the slowest requests of the minutes before `unix_ms`.
    pub fn recent(&self, unix_ms: u64) -> RecentRequests {
        let mut failed = self.errors.lock().newest_in_turns(LISTED_ERRORS);
        failed.sort_by_key(|request| Reverse(request.unix_ms + request.duration_ms));

        let since = unix_ms.saturating_sub(SLOW_LIST_MS);
        let mut slow = self.successes.lock().slowest(since);
        slow.extend(self.errors.lock().slowest(since));
        slow.sort_by_key(|request| Reverse(request.duration_ms));
        slow.truncate(LISTED_SLOW);
        RecentRequests { failed, slow }
    }
}

impl RecordsByKey {
    fn push(&mut self, record: RequestRecord, capacity: usize) {
        if self.total >= capacity {
            self.drop_one(capacity);
        }
        self.total += 1;
        let records = self.by_key.entry(record.key.clone()).or_default();
        records.push_back(record);
    }

    /// Drops the oldest record of a key that has at least an equal share. There always is one.
    fn drop_one(&mut self, capacity: usize) {
        let share = (capacity / self.by_key.len().max(1)).max(1);
        if self.by_key.get(&self.over_share).map_or(0, VecDeque::len) < share {
            let mut keys = self.by_key.iter();
            let found = keys.find(|(_, records)| records.len() >= share);
            self.over_share = found.map(|(key, _)| key.clone()).unwrap_or_default();
        }
        let Some(records) = self.by_key.get_mut(&self.over_share) else {
            return;
        };
        records.pop_front();
        self.total -= 1;
        if records.is_empty() {
            self.by_key.remove(&self.over_share);
        } else if records.capacity() > 4 * records.len() {
            records.shrink_to(2 * records.len());
        }
    }

    fn all(&self) -> impl Iterator<Item = &RequestRecord> {
        self.by_key.values().flatten()
    }

    /// Takes each key's newest record, then each key's second newest, and so on up to `count`.
    fn newest_in_turns(&self, count: usize) -> Vec<RequestSummary> {
        let newest = self.by_key.values();
        let mut ranked: Vec<_> = newest
            .flat_map(|records| records.iter().rev().take(count).enumerate())
            .collect();
        ranked.sort_unstable_by_key(|(turn, record)| (*turn, Reverse(record.unix_ms)));
        let listed = ranked.into_iter().take(count);
        listed.map(|(_, record)| record.summary()).collect()
    }

    /// Returns the slowest of the answered requests that have ended since this Unix time.
    fn slowest(&self, since_ms: u64) -> Vec<RequestSummary> {
        let mut answered: Vec<_> = self
            .all()
            .filter(|record| {
                use RequestOutcome::{Cancelled, Completed};
                matches!(record.outcome(), Completed | Cancelled)
            })
            .map(|record| (record.duration_ms(), record))
            .filter(|(duration_ms, record)| record.unix_ms + duration_ms >= since_ms)
            .collect();
        if answered.len() > LISTED_SLOW {
            answered
                .select_nth_unstable_by_key(LISTED_SLOW, |(duration_ms, _)| Reverse(*duration_ms));
        }
        let listed = answered.into_iter().take(LISTED_SLOW);
        listed.map(|(_, record)| record.summary()).collect()
    }
}

fn log_closing_line(record: &RequestRecord, summary: &RequestSummary) {
    let if_known = |name| Some(name).filter(|name: &&str| !name.is_empty());
    tracing::info!(
        request_id = summary.request_id,
        endpoint = if_known(&*summary.endpoint),
        key = if_known(&*summary.key),
        worker = summary.worker.as_ref().map(WorkerId::as_str),
        outcome = summary.outcome.name(),
        attempts = summary.attempts,
        queued_ms = summary.queued_ms,
        ttft_ms = summary.ttft_ms,
        duration_ms = summary.duration_ms,
        prompt_tokens = summary.usage.map(|usage| usage.prompt_tokens),
        output_tokens = summary.usage.map(|usage| usage.completion_tokens),
        cached_tokens = summary.usage.and_then(|usage| usage.cached_tokens),
        estimated = summary.usage.map(|usage| usage.estimated),
        errors = if_known(&list_errors(record)),
        "request ended"
    );
}

/// Joins the errors of all attempts, each after its worker's id.
fn list_errors(record: &RequestRecord) -> String {
    let mut list = String::new();
    for attempt in &record.attempts {
        let Some(failure) = &attempt.failure else {
            continue;
        };
        if !list.is_empty() {
            list.push_str(" | ");
        }
        if let Some(worker) = &attempt.worker {
            let _ = write!(list, "{worker}: ");
        }
        list.push_str(failure);
    }
    list
}

//! The ledger: the gateway's account of the open work on one worker.
//!
//! Routing needs each worker's load at all times. But reports come late, get lost or are repeated,
//! and a client may never use its ticket. A counter that went up and down with each event would
//! drift for good after one lost message.
//!
//! So the load is the open requests in the worker's latest report, whoever sent them, plus the
//! *reservations*: requests that this gateway has assigned and that no report has shown yet. Each
//! report is a numbered, full snapshot, and the load is rebuilt from it. The next report thus makes
//! up for a lost one, and also informs a gateway that has restarted.
//!
//! For example, report 7 lists the requests A and B, and the gateway then reserves C: the load is
//! 3. A finishes and C arrives, but report 8, which says so, is lost. Report 9 lists B and C as
//! open, and repeats that A has finished. C's reservation is dropped, and the load is 2.
//!
//! Only a reservation expires with time: the pool releases it after `ticket_hold`. A request that a
//! report has shown stays until a later report leaves it out, or until its worker is removed.

use std::sync::Arc;

use foldhash::HashMap;

use super::{
    key_counts::{Change, CountsByKey, OpenKind},
    prefix_cache::ExpectedHit,
};
use crate::{
    protocol::{
        control::{FinishedRequest, MAX_OPEN_REQUESTS, OpenRequest, Report},
        ids::TicketId,
    },
    request::RequestInfo,
};

/// Most output tokens that one request counts as in routing, so that a client cannot block a worker
/// merely by stating a huge limit.
pub const MAX_COUNTED_OUTPUT: u32 = 4096;
/// Most prompt tokens that one request counts as in routing, so that it cannot block a worker.
pub const MAX_COUNTED_PROMPT: u32 = 131_072;

/// The open work on one worker.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Load {
    /// Number of requests that are reserved, waiting or running.
    pub requests: u32,
    /// Prompt tokens that still need prefill.
    pub prompt_tokens: u64,
    /// Output tokens that are still to come, if every request runs to its limit. Each request
    /// counts for at least 1 and at most [`MAX_COUNTED_OUTPUT`].
    pub output_tokens: u64,
}

impl Load {
    pub fn total_tokens(&self) -> u64 {
        self.prompt_tokens + self.output_tokens
    }

    /// Adds or subtracts one request.
    fn count(&mut self, change: Change, prompt_tokens: u32, output_tokens: u32) {
        let prompt_tokens = prompt_tokens.min(MAX_COUNTED_PROMPT);
        let output_tokens = output_tokens.clamp(1, MAX_COUNTED_OUTPUT);
        change.apply(&mut self.requests, 1);
        change.apply_u64(&mut self.prompt_tokens, prompt_tokens);
        change.apply_u64(&mut self.output_tokens, output_tokens);
    }
}

/// A request that this gateway has assigned to the worker, and that no report has shown yet.
#[derive(Debug)]
pub struct Reservation {
    key: Arc<str>,
    kind: OpenKind,
    /// Prompt tokens that are expected to need prefill.
    uncached_tokens: u32,
    /// Most output tokens that the request is expected to make.
    output_tokens: u32,
    sequences: u32,
    expected_hit: ExpectedHit,
}

impl Reservation {
    pub fn new(info: &RequestInfo, expected_hit: ExpectedHit) -> Self {
        let (kind, uncached_tokens) = if info.is_proxied() {
            // `PrefixCache::record_sent` caps the cached tokens at the prompt's length.
            let uncached_tokens = info.prompt_tokens - expected_hit.cached_tokens;
            (OpenKind::Proxied, uncached_tokens)
        } else {
            // A ticket's prompt is only a guess and may never come, so it adds no prefill.
            (OpenKind::UnusedTicket, 0)
        };
        Self {
            key: info.key.clone(),
            kind,
            uncached_tokens,
            output_tokens: info.cost.saturating_mul(info.sequences),
            sequences: info.sequences,
            expected_hit,
        }
    }

    /// Adds this reservation to a worker's totals, or subtracts it from them.
    fn count(&self, change: Change, load: &mut Load, counts: &mut CountsByKey) {
        load.count(change, self.uncached_tokens, self.output_tokens);
        counts.count(change, &self.key, self.kind, self.sequences);
    }
}

/// One worker's open work. Every method that changes it also takes `pool_counts`, the counts for
/// all workers together, and keeps them in step.
#[derive(Debug, Default)]
pub struct Ledger {
    reservations: HashMap<TicketId, Reservation>,
    /// For each open request in the latest report, how much of its prompt the engine was expected
    /// to have cached. A request is missing if this gateway had no reservation for it.
    expected_hits: HashMap<TicketId, ExpectedHit>,
    /// The work in the latest report and in the reservations together.
    load: Load,
    /// The requests in `load`, by key.
    counts_by_key: CountsByKey,
    /// Number of the latest report that was applied.
    last_report_number: u64,
    /// Number of the latest finished request that was received.
    last_finished_number: u64,
}

impl Ledger {
    pub fn load(&self) -> Load {
        self.load
    }

    pub fn reservation_count(&self) -> u32 {
        self.reservations.len() as u32
    }

    /// Returns the number of the last finished request that the worker need not send again.
    pub fn acknowledged(&self) -> u64 {
        self.last_finished_number
    }

    pub fn counts_by_key(&self) -> &CountsByKey {
        &self.counts_by_key
    }

    /// Returns the API key that was given this ticket, if the ticket is reserved here and unused.
    pub fn holder_of(&self, ticket: TicketId) -> Option<&Arc<str>> {
        let reservation = self.reservations.get(&ticket)?;
        (reservation.kind == OpenKind::UnusedTicket).then_some(&reservation.key)
    }

    /// Adds a reservation, in place of any with the same ticket.
    pub fn reserve(
        &mut self,
        ticket: TicketId,
        reservation: Reservation,
        pool_counts: &mut CountsByKey,
    ) {
        self.release(ticket, pool_counts);
        reservation.count(Change::Add, &mut self.load, &mut self.counts_by_key);
        pool_counts.count(
            Change::Add,
            &reservation.key,
            reservation.kind,
            reservation.sequences,
        );
        self.reservations.insert(ticket, reservation);
    }

    /// Drops a ticket's reservation. It does nothing if a report has already shown the request.
    pub fn release(&mut self, ticket: TicketId, pool_counts: &mut CountsByKey) {
        if let Some(reservation) = self.reservations.remove(&ticket) {
            reservation.count(Change::Subtract, &mut self.load, &mut self.counts_by_key);
            pool_counts.count(
                Change::Subtract,
                &reservation.key,
                reservation.kind,
                reservation.sequences,
            );
        }
    }

    /// Rebuilds the load from a report, and returns the finished requests that no earlier report
    /// had. `on_finished` is called for each of them, with its expected cache hit if this gateway
    /// had a reservation for it. Returns `None` for a report that is a repeat or older than the
    /// latest.
    pub fn apply_report<'r>(
        &mut self,
        report: &'r Report,
        pool_counts: &mut CountsByKey,
        mut on_finished: impl FnMut(&FinishedRequest, Option<ExpectedHit>),
    ) -> Option<&'r [FinishedRequest]> {
        if report.number <= self.last_report_number {
            return None;
        }
        self.last_report_number = report.number;
        pool_counts.merge(Change::Subtract, &self.counts_by_key);
        self.counts_by_key.clear();
        self.load = Load::default();
        let mut earlier_hits = std::mem::take(&mut self.expected_hits);

        for open in report.open.iter().take(MAX_OPEN_REQUESTS as usize) {
            let expected_hit = self.mark_reported(open.ticket, &mut earlier_hits);
            self.count_open(open, expected_hit);
        }

        // A report lists its finished requests in order of their numbers.
        let first_new = report
            .finished
            .partition_point(|finished| finished.number <= self.last_finished_number);
        let newly_finished = &report.finished[first_new..];
        for finished in newly_finished {
            let expected_hit = self.mark_reported(finished.ticket, &mut earlier_hits);
            on_finished(finished, expected_hit);
            self.last_finished_number = self.last_finished_number.max(finished.number);
        }

        for reservation in self.reservations.values() {
            reservation.count(Change::Add, &mut self.load, &mut self.counts_by_key);
        }
        pool_counts.merge(Change::Add, &self.counts_by_key);
        Some(newly_finished)
    }

    /// Returns the expected cache hit of a request that a report shows. If the previous report did
    /// not show the request, this ends its reservation.
    fn mark_reported(
        &mut self,
        ticket: TicketId,
        earlier_hits: &mut HashMap<TicketId, ExpectedHit>,
    ) -> Option<ExpectedHit> {
        if let Some(expected_hit) = earlier_hits.remove(&ticket) {
            return Some(expected_hit);
        }
        let reservation = self.reservations.remove(&ticket)?;
        Some(reservation.expected_hit)
    }

    /// Adds one of a report's open requests to the load.
    fn count_open(&mut self, open: &OpenRequest, expected_hit: Option<ExpectedHit>) {
        let mut uncached_tokens = open.prompt_left;
        if let Some(expected_hit) = expected_hit {
            // The worker does not know how much of the prompt its engine has cached.
            uncached_tokens = uncached_tokens.saturating_sub(expected_hit.cached_tokens);
            self.expected_hits.insert(open.ticket, expected_hit);
        }
        self.load
            .count(Change::Add, uncached_tokens, open.output_left);
        let kind = if open.proxied {
            OpenKind::Proxied
        } else {
            OpenKind::UsedTicket
        };
        self.counts_by_key
            .count(Change::Add, &open.key, kind, open.sequences.unwrap_or(1));
    }
}

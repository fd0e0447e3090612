//! Tracks whether each API key uses the tickets that it asks for.
//!
//! A ticket holds a slot until it is used or `ticket_hold` has passed, when it *lapses*. An unused
//! one is not billed. So unused tickets could fill a pool, and make the scaler buy workers that then
//! run nothing. Two rules prevent that:
//!
//! - For the scaler, a key's unused tickets and waiting calls to `/route/` count by its *credit*.
//!   That is 1 if the key has left no recent ticket unused, as is true of a new key. It is 0 if the
//!   unused ones are half or more of its tickets, by number or by the time that they held slots.
//! - While other keys use the pool, a key that has let tickets lapse may hold only so many unused
//!   ones: a tenth of the slots if it is *wasteful* (half of its tickets lapse), and half of them if
//!   its lapsed tickets have held over a quarter. A wasteful key's calls also count as large requests
//!   in the fair queue.
//!
//! For example, a key has lately used 90 tickets, let 6 lapse and holds 4. By number, its credit is
//! (90 − 10) / 100 = 0.8, so those 4 tickets and 16 waiting calls count as 16 requests. But the
//! unused ones count for 6 × 5 + 4 × 1 = 34 s. If the used ones held slots for no longer than that
//! in all, its credit is 0.

use std::{
    hash::BuildHasher,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;

use super::{Pool, key_counts::CountsByKey, slot_request::SlotRequest};
use crate::protocol::{
    control::{Outcome, Report},
    ids::{TicketId, WorkerId},
};

/// Time in which a ticket's weight falls to 1/e. A count divided by this is a rate.
const MEMORY: Duration = Duration::from_secs(45);
const DECAY_INTERVAL: Duration = Duration::from_secs(1);
/// A key is forgotten once its counts have faded below this, which also bounds the map.
const MIN_WEIGHT: f64 = 0.01;
/// A key is limited only from this many lapsed tickets, since any client may lose one.
const MIN_LAPSED_TO_LIMIT: f64 = 1.5;
/// A wasteful key's unused tickets may hold one in this many of the pool's slots.
const SLOTS_PER_WASTEFUL_TICKET: u32 = 10;
/// The slot time that a ticket counts for while it is neither used nor lapsed.
const SECONDS_PER_HELD_TICKET: f64 = 1.0;
/// The slot time that a used ticket counts for besides its run time. Without it, a key with very
/// short requests would have no credit while its next tickets are on their way.
const SECONDS_TO_REACH_WORKER: f64 = 0.1;

/// The fading counts of one key's recent tickets.
#[derive(Debug, Clone, Copy, Default)]
struct Counts {
    used: f64,
    lapsed: f64,
    /// The time for which the requests on the used tickets have run.
    run_seconds: f64,
}

impl Counts {
    /// Returns the key's credit from 0 to 1, if it now holds `unused` more tickets.
    fn credit(self, unused: u32, ticket_hold: Duration) -> f64 {
        let unused = f64::from(unused);
        let unused_seconds =
            self.lapsed * ticket_hold.as_secs_f64() + unused * SECONDS_PER_HELD_TICKET;
        let used_seconds = self.run_seconds + self.used * SECONDS_TO_REACH_WORKER;
        let by_number = net_share_used(self.used, self.lapsed + unused);
        by_number.min(net_share_used(used_seconds, unused_seconds))
    }

    fn is_wasteful(self) -> bool {
        self.lapsed >= MIN_LAPSED_TO_LIMIT && self.lapsed >= self.used
    }
}

/// Returns 1 if nothing is unused, falling to 0 when as much is unused as used.
fn net_share_used(used: f64, unused: f64) -> f64 {
    if unused <= 0.0 {
        return 1.0;
    }
    ((used - unused) / (used + unused)).max(0.0)
}

#[derive(Debug, Default)]
pub(super) struct TicketUse {
    by_key: HashMap<Arc<str>, Counts>,
    decayed_at: Option<Instant>,
}

impl TicketUse {
    pub fn record_lapse(&mut self, key: &Arc<str>) {
        self.by_key.entry(key.clone()).or_default().lapsed += 1.0;
    }

    /// Adds the run time of the `open` requests, and lets the counts fade. Call it at least once a
    /// second.
    pub fn tick(&mut self, open: &CountsByKey, now: Instant) {
        let elapsed = now.saturating_duration_since(*self.decayed_at.get_or_insert(now));
        if elapsed < DECAY_INTERVAL {
            return;
        }
        self.decayed_at = Some(now);
        let factor = (-elapsed.div_duration_f64(MEMORY)).exp();
        self.by_key.retain(|key, counts| {
            let open = open.get(key);
            let running = open.tickets.saturating_sub(open.unused_tickets);
            counts.run_seconds += f64::from(running) * elapsed.as_secs_f64();
            counts.run_seconds *= factor;
            counts.used *= factor;
            counts.lapsed *= factor;
            counts.used + counts.lapsed >= MIN_WEIGHT
        });
    }
}

impl<W> Pool<W> {
    /// Returns the id under which the scaler counts a refused request as waiting. It is the same for
    /// all calls of a key without credit, so that they count as one.
    pub fn demand_id(&self, request: &SlotRequest) -> TicketId {
        let info = &request.info;
        if info.is_proxied() || self.credit_of(&info.key) > 0.0 {
            info.ticket
        } else {
            TicketId(self.ticket_use.by_key.hasher().hash_one(&info.key).into())
        }
    }

    /// Returns the number of requests in the gateway's queue that the scaler should count.
    pub fn waiting_demand(&self) -> usize {
        let mut proxied = 0;
        let mut calls_by_key: HashMap<&str, f64> = HashMap::default();
        for (_, waiter) in self.waiting_requests(usize::MAX) {
            if self.needs_larger_worker(&waiter.request.needs) {
                continue;
            }
            let info = &waiter.request.info;
            if info.is_proxied() {
                proxied += 1;
            } else {
                *calls_by_key.entry(&info.key).or_default() += 1.0;
            }
        }
        let counted = calls_by_key
            .into_iter()
            .map(|(key, calls)| calls * self.credit_of(key));
        proxied + counted.sum::<f64>().round() as usize
    }

    /// Returns the number of unused tickets that the scaler should not count.
    pub(super) fn unused_tickets_without_credit(&self) -> u32 {
        let uncredited = self
            .counts_by_key
            .iter()
            .map(|(key, counts)| f64::from(counts.unused_tickets) * (1.0 - self.credit_of(key)));
        uncredited.sum::<f64>().round() as u32
    }

    /// Counts the reserved tickets that a worker's report shows to have been used for real work.
    /// Call it before the report is applied.
    pub(super) fn record_used_tickets(&mut self, id: &WorkerId, report: &Report) {
        let Some(ledger) = self.workers.get(id).map(|worker| &worker.ledger) else {
            return;
        };
        if ledger.reservation_count() == 0 {
            return;
        }
        // The run time of an open request is added as it passes, by `TicketUse::tick`.
        let open = report.open.iter().filter(|open| !open.proxied);
        let completed = report.finished.iter().filter(|finished| {
            finished.outcome == Outcome::Completed && finished.measurement.ran_us > 0
        });
        let tickets = open
            .map(|open| (open.ticket, 0))
            .chain(completed.map(|finished| (finished.ticket, finished.measurement.ran_us)));
        for (ticket, ran_us) in tickets {
            if let Some(key) = ledger.holder_of(ticket) {
                let counts = self.ticket_use.by_key.entry(key.clone()).or_default();
                counts.used += 1.0;
                counts.run_seconds += Duration::from_micros(ran_us).as_secs_f64();
            }
        }
    }

    /// Tells whether a request asks for a ticket, and its key lets at least half of them lapse.
    pub(super) fn is_wasteful(&self, request: &SlotRequest) -> bool {
        self.counts_behind(request).is_some_and(Counts::is_wasteful)
    }

    /// Tells whether a request asks for a ticket, and its key holds all the unused ones that it may.
    pub(super) fn is_at_ticket_limit(&self, request: &SlotRequest, now: Instant) -> bool {
        let Some(counts) = self.counts_behind(request) else {
            return false;
        };
        let mean_slots_held = counts.lapsed * self.settings.ticket_hold.div_duration_f64(MEMORY);
        let limit = if counts.is_wasteful() {
            self.ready_slots / SLOTS_PER_WASTEFUL_TICKET
        } else if counts.lapsed >= MIN_LAPSED_TO_LIMIT
            && mean_slots_held > f64::from(self.ready_slots) / 4.0
        {
            self.ready_slots / 2
        } else {
            return false;
        };
        let key = &request.info.key;
        self.unused_tickets_of(key) >= limit.max(1) && self.recent_keys.has_other_than(key, now)
    }

    /// Returns the counts of a request's key, if the request asks for a ticket.
    fn counts_behind(&self, request: &SlotRequest) -> Option<Counts> {
        if request.info.is_proxied() {
            return None;
        }
        self.ticket_use.by_key.get(&request.info.key).copied()
    }

    fn credit_of(&self, key: &str) -> f64 {
        let counts = self.ticket_use.by_key.get(key).copied();
        let unused = self.unused_tickets_of(key);
        counts
            .unwrap_or_default()
            .credit(unused, self.settings.ticket_hold)
    }

    fn unused_tickets_of(&self, key: &str) -> u32 {
        self.counts_by_key.get(key).unused_tickets
    }
}

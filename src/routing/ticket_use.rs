//! Tracks whether each API key uses the tickets that it asks for.
//!
//! A ticket holds a slot until it is used or `ticket_hold` has passed, and costs its key nothing. So
//! unused tickets could fill a pool, and make the scaler buy workers that then run nothing. Two rules
//! prevent that:
//!
//! - For the scaler, a key's unused tickets and waiting calls to `/route/` count by its *credit*.
//!   That is 1 if the key has used all of its recent tickets, and 0 if it has used half or fewer. A
//!   key that has had no ticket yet counts as one waiting request, however many calls it makes.
//! - While other keys use the pool, a key that has let tickets lapse may hold only so many unused
//!   ones: a tenth of the slots if it has no credit, and half of them if its lapsed tickets have held
//!   over a quarter. With no credit, its calls also count as large requests in the fair queue.
//!
//! For example, a key has lately used 90 tickets, let 6 lapse and holds 4. Its credit is
//! (90 − 10) / 100 = 0.8, so those 4 tickets and 16 waiting calls count as 16 requests.

use std::{
    hash::BuildHasher,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;

use super::{Pool, slot_request::SlotRequest};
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
/// A key with no credit may hold one in this many of the pool's slots.
const SLOTS_PER_TICKET_WITHOUT_CREDIT: u32 = 10;

/// The fading counts of one key's recent tickets.
#[derive(Debug, Clone, Copy, Default)]
struct Counts {
    used: f64,
    lapsed: f64,
}

impl Counts {
    /// Returns the key's credit from 0 to 1, if it now holds `unused` more tickets.
    fn credit(self, unused: u32) -> f64 {
        let not_used = self.lapsed + f64::from(unused);
        if self.used <= not_used {
            return 0.0;
        }
        (self.used - not_used) / (self.used + not_used)
    }

    fn is_wasteful(self) -> bool {
        self.lapsed >= MIN_LAPSED_TO_LIMIT && self.lapsed >= self.used
    }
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

    /// Lets the counts fade. Call it at least once a second.
    pub fn tick(&mut self, now: Instant) {
        let elapsed = now.saturating_duration_since(*self.decayed_at.get_or_insert(now));
        if elapsed < DECAY_INTERVAL {
            return;
        }
        self.decayed_at = Some(now);
        let factor = (-elapsed.div_duration_f64(MEMORY)).exp();
        self.by_key.retain(|_, counts| {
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
            let info = &waiter.request.info;
            if info.is_proxied() {
                proxied += 1;
            } else {
                *calls_by_key.entry(&info.key).or_default() += 1.0;
            }
        }
        let counted = calls_by_key.into_iter().map(|(key, calls)| {
            let is_new =
                !self.ticket_use.by_key.contains_key(key) && self.unused_tickets_of(key) == 0;
            if is_new {
                1.0
            } else {
                calls * self.credit_of(key)
            }
        });
        proxied + counted.sum::<f64>().round() as usize
    }

    /// Returns the number of unused tickets that the scaler should not count.
    pub(super) fn doubtful_tickets(&self) -> u32 {
        let doubtful = self
            .counts_by_key
            .iter()
            .map(|(key, counts)| f64::from(counts.unused_tickets) * (1.0 - self.credit_of(key)));
        doubtful.sum::<f64>().round() as u32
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
        let open = report.open.iter().filter(|open| !open.proxied);
        let completed = report.finished.iter().filter(|finished| {
            finished.outcome == Outcome::Completed && finished.measurement.ran_us > 0
        });
        let tickets = open
            .map(|open| open.ticket)
            .chain(completed.map(|finished| finished.ticket));
        for key in tickets.filter_map(|ticket| ledger.holder_of(ticket)) {
            self.ticket_use.by_key.entry(key.clone()).or_default().used += 1.0;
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
            self.ready_slots / SLOTS_PER_TICKET_WITHOUT_CREDIT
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
        let counts = self.ticket_use.by_key.get(key);
        counts.map_or(0.0, |counts| counts.credit(self.unused_tickets_of(key)))
    }

    fn unused_tickets_of(&self, key: &str) -> u32 {
        self.counts_by_key.get(key).unused_tickets
    }
}

//! Tracks the direct tickets of one PyWorker, Vast's own sidecar. With such a ticket a client calls
//! the worker itself, so the gateway knows of the request only from the worker's messages.
//!
//! There are two messages. A status lists the requests that are running, and a deletion names one
//! that has ended. Either may be lost, late or repeated. So each ticket is closed exactly once, by
//! whichever comes first: a deletion, its client asking `/route/` again, or `ticket_hold` passing
//! while no status lists it.
//!
//! Requests are named by the index that Vast's SDK keeps across its retries.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use hashlink::LinkedHashMap;

use super::messages::GATEWAY_REQUEST_INDEX;
use crate::protocol::{control::Outcome, ids::TicketId};

/// How many closed indexes are remembered, to recognise retries and statuses that are out of date.
const MAX_RECENTLY_CLOSED: usize = 1024;
/// A status may have been written this long before a deletion that arrived ahead of it.
const MAX_STATUS_DELAY: Duration = Duration::from_secs(2);

/// A direct ticket whose request is not known to have ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct OpenTicket {
    pub id: TicketId,
    /// The client's estimate of the output in tokens.
    pub cost: u32,
    /// Whether any status has listed the request, which shows that the ticket was used.
    pub was_listed: bool,
    /// Whether the index was in `recently_closed`, so the worker may yet report an earlier end.
    is_retry: bool,
    /// Since when no status has listed the request, or `None` if the last one did.
    unlisted_since: Option<Instant>,
}

/// The direct tickets of one PyWorker, by their index.
#[derive(Debug, Default)]
pub struct DirectTickets {
    open: HashMap<u64, OpenTicket>,
    /// When each recent index was closed, other than by expiry, oldest first.
    recently_closed: LinkedHashMap<u64, Instant>,
    /// Requests that the worker lists and that have no open ticket: the ticket has expired, has
    /// been used twice, or is from before the gateway restarted.
    unknown: HashSet<u64>,
}

impl DirectTickets {
    /// Opens a ticket, whose `cost` is the expected output in tokens. If its index had an open
    /// ticket already, that one is closed and returned.
    pub fn issue(
        &mut self,
        index: u64,
        id: TicketId,
        cost: u32,
        now: Instant,
    ) -> Option<OpenTicket> {
        let is_retry = self.recently_closed.remove(&index).is_some();
        let ticket = OpenTicket {
            id,
            cost,
            was_listed: false,
            is_retry,
            unlisted_since: Some(now),
        };
        self.open.insert(index, ticket)
    }

    /// Takes in the indexes that a status lists as running.
    pub fn apply_status(&mut self, running: &HashSet<u64>, now: Instant) {
        for (index, ticket) in &mut self.open {
            if running.contains(index) {
                ticket.was_listed = true;
                ticket.unlisted_since = None;
            } else {
                ticket.unlisted_since.get_or_insert(now);
            }
        }
        let has_just_closed = |index: &u64| {
            let closed_at = self.recently_closed.get(index);
            closed_at.is_some_and(|at| now.saturating_duration_since(*at) < MAX_STATUS_DELAY)
        };
        let is_unknown = |index: &u64| {
            *index != GATEWAY_REQUEST_INDEX
                && !self.open.contains_key(index)
                && !has_just_closed(index)
        };
        self.unknown = running.iter().copied().filter(is_unknown).collect();
    }

    /// Takes in that the worker has ended a request, and returns the ticket that this closes.
    pub fn apply_deletion(
        &mut self,
        index: u64,
        outcome: Outcome,
        now: Instant,
    ) -> Option<OpenTicket> {
        let is_retry = self.open.get(&index).is_some_and(|ticket| ticket.is_retry);
        if is_retry && outcome == Outcome::Cancelled {
            // The cancelled request is probably the earlier one. If it was the retry, that expires
            // once the statuses no longer list it.
            return None;
        }
        self.close(index, now)
    }

    /// Closes an index and returns its ticket. If the worker goes on with the request, it counts
    /// among the [`Self::unknown_requests`].
    pub fn close(&mut self, index: u64, now: Instant) -> Option<OpenTicket> {
        self.unknown.remove(&index);
        self.recently_closed.insert(index, now);
        if self.recently_closed.len() > MAX_RECENTLY_CLOSED {
            self.recently_closed.pop_front();
        }
        self.open.remove(&index)
    }

    /// Closes and returns the tickets whose requests no status has listed for `hold`.
    pub fn expire(&mut self, hold: Duration, now: Instant) -> Vec<OpenTicket> {
        let has_expired = |ticket: &OpenTicket| {
            ticket
                .unlisted_since
                .is_some_and(|since| now.saturating_duration_since(since) >= hold)
        };
        let expired = self.open.extract_if(|_, ticket| has_expired(ticket));
        expired.map(|(_, ticket)| ticket).collect()
    }

    /// Counts the requests that the worker is running without an open ticket.
    pub fn unknown_requests(&self) -> u32 {
        self.unknown.len() as u32
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection, prelude::*};

    use super::*;
    use crate::testing::seeded;

    const HOLD: Duration = Duration::from_secs(5);

    #[test]
    fn only_a_ticket_that_the_worker_does_not_list_expires() {
        let mut tickets = DirectTickets::default();
        let now = Instant::now();
        for index in 1..=3 {
            tickets.issue(index, TicketId(index.into()), 1, now);
        }
        tickets.apply_deletion(3, Outcome::Completed, now);
        tickets.apply_status(&[GATEWAY_REQUEST_INDEX, 1, 3, 9].into(), now);

        let expired = tickets.expire(HOLD, now + 100 * HOLD);
        let expired: Vec<_> = expired.iter().map(|ticket| ticket.id).collect();
        assert_eq!(expired, [TicketId(2)]);
        // Index 9 never had a ticket. Index 3 does not count, because it has only just closed.
        assert_eq!(tickets.unknown_requests(), 1);
    }

    #[test]
    fn a_retry_on_the_same_worker_outlasts_the_end_of_its_first_attempt() {
        let mut tickets = DirectTickets::default();
        let now = Instant::now();
        tickets.issue(1, TicketId(1), 1, now);
        tickets.apply_status(&[1].into(), now);
        assert!(tickets.close(1, now).unwrap().was_listed);

        tickets.issue(1, TicketId(2), 1, now);
        assert_eq!(tickets.apply_deletion(1, Outcome::Cancelled, now), None);
        let closed = tickets.apply_deletion(1, Outcome::Completed, now).unwrap();
        assert_eq!(closed.id, TicketId(2));
    }

    #[derive(Debug, Clone)]
    enum Event {
        Issue(u64),
        Status(HashSet<u64>),
        Deletion(u64),
        Close(u64),
        Expire,
    }

    /// Makes events about a few indexes, so that they often meet. Statuses also list unknown ones.
    fn any_event() -> impl Strategy<Value = Event> {
        let index = || 0..6u64;
        prop_oneof![
            index().prop_map(Event::Issue),
            collection::hash_set(0..8u64, 0..5).prop_map(Event::Status),
            index().prop_map(Event::Deletion),
            index().prop_map(Event::Close),
            Just(Event::Expire),
        ]
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn whatever_a_worker_says_each_ticket_is_closed_exactly_once(
            events in collection::vec(any_event(), 0..60),
        ) {
            let mut tickets = DirectTickets::default();
            let mut now = Instant::now();
            let mut issued = Vec::new();
            let mut closed = Vec::new();
            for (id, event) in (0..).map(TicketId).zip(events) {
                now += Duration::from_secs(1);
                match event {
                    Event::Issue(index) => {
                        issued.push(id);
                        closed.extend(tickets.issue(index, id, 1, now));
                    }
                    Event::Status(running) => tickets.apply_status(&running, now),
                    Event::Deletion(index) => {
                        closed.extend(tickets.apply_deletion(index, Outcome::Cancelled, now));
                    }
                    Event::Close(index) => closed.extend(tickets.close(index, now)),
                    Event::Expire => closed.extend(tickets.expire(HOLD, now)),
                }
            }
            tickets.apply_status(&HashSet::new(), now);
            closed.extend(tickets.expire(HOLD, now + HOLD));

            let mut closed: Vec<_> = closed.iter().map(|ticket| ticket.id).collect();
            closed.sort_unstable();
            prop_assert_eq!(closed, issued);
            prop_assert_eq!(tickets.unknown_requests(), 0);
        }
    }
}

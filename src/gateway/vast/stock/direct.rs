//! One worker's requests on direct tickets, of which the gateway knows only what that worker says.
//!
//! Its messages may be lost, late or repeated, so each index is closed once, by whatever first says that it is over.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use hashlink::LinkedHashMap;

use crate::protocol::{control::Outcome, ids::TicketId};

/// The index of every relayed request. The gateway sees those itself.
pub const RELAYED: u64 = 0;
const RECENTLY_CLOSED: usize = 1024;
/// A status may be this much older than the deletions that came before it.
const OVERTAKEN_BY: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Open {
    pub ticket: TicketId,
    pub cost: u32,
    pub was_seen: bool,
    /// The worker may yet tell of the end of an earlier attempt under this index.
    is_retry: bool,
    /// Since it was issued, or since a status first left it out.
    missing_since: Option<Instant>,
}

#[derive(Debug, Default)]
pub struct Book {
    open: HashMap<u64, Open>,
    closed: LinkedHashMap<u64, Instant>,
    /// Work on tickets that have lapsed, have been used again, or are from before a restart.
    unknown: HashSet<u64>,
}

impl Book {
    /// Returns the earlier ticket of that index.
    pub fn issue(&mut self, index: u64, ticket: TicketId, cost: u32, now: Instant) -> Option<Open> {
        let is_retry = self.closed.remove(&index).is_some();
        self.open.insert(
            index,
            Open {
                ticket,
                cost,
                was_seen: false,
                is_retry,
                missing_since: Some(now),
            },
        )
    }

    pub fn hear(&mut self, working: &HashSet<u64>, now: Instant) {
        for (index, open) in &mut self.open {
            open.was_seen |= working.contains(index);
            open.missing_since =
                (!working.contains(index)).then(|| open.missing_since.unwrap_or(now));
        }
        let is_unknown = |index: &u64| {
            *index != RELAYED
                && !self.open.contains_key(index)
                && self
                    .closed
                    .get(index)
                    .is_none_or(|at| now.saturating_duration_since(*at) >= OVERTAKEN_BY)
        };
        self.unknown = working.iter().copied().filter(is_unknown).collect();
    }

    /// A retry that was itself cancelled lapses, once the statuses leave it out.
    pub fn delete(&mut self, index: u64, outcome: Outcome, now: Instant) -> Option<Open> {
        let may_be_earlier = outcome == Outcome::Cancelled
            && self.open.get(&index).is_some_and(|open| open.is_retry);
        if may_be_earlier {
            None
        } else {
            self.withdraw(index, now)
        }
    }

    /// For a client that has asked again. If the worker is still at it, that shows as unknown work.
    pub fn withdraw(&mut self, index: u64, now: Instant) -> Option<Open> {
        self.unknown.remove(&index);
        self.closed.insert(index, now);
        if self.closed.len() > RECENTLY_CLOSED {
            self.closed.pop_front();
        }
        self.open.remove(&index)
    }

    pub fn lapse(&mut self, hold: Duration, now: Instant) -> Vec<Open> {
        let has_lapsed = |open: &Open| {
            open.missing_since
                .is_some_and(|since| now.saturating_duration_since(since) >= hold)
        };
        self.open
            .extract_if(|_, open| has_lapsed(open))
            .map(|(_, open)| open)
            .collect()
    }

    pub fn unknown(&self) -> u32 {
        self.unknown.len() as u32
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    const HOLD: Duration = Duration::from_secs(5);

    #[test]
    fn only_what_the_worker_does_not_show_lapses() {
        let (mut book, now) = (Book::default(), Instant::now());
        (1..=3).for_each(|index| _ = book.issue(index, TicketId(index.into()), 1, now));
        book.delete(3, Outcome::Completed, now);
        book.hear(&[RELAYED, 1, 3, 9].into(), now);
        let lapsed: Vec<_> = book
            .lapse(HOLD, now + 100 * HOLD)
            .iter()
            .map(|open| open.ticket.0)
            .collect();
        assert_eq!((lapsed, book.unknown()), (vec![2], 1));
    }

    #[test]
    fn a_retry_on_the_same_worker_outlasts_the_end_of_its_first_attempt() {
        let (mut book, now) = (Book::default(), Instant::now());
        book.issue(1, TicketId(1), 1, now);
        book.hear(&[1].into(), now);
        assert!(book.withdraw(1, now).is_some_and(|open| open.was_seen));
        book.issue(1, TicketId(2), 1, now);
        let closed = [Outcome::Cancelled, Outcome::Completed]
            .map(|outcome| book.delete(1, outcome, now).map(|open| open.ticket.0));
        assert_eq!(closed, [None, Some(2)]);
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn whatever_a_worker_says_each_ticket_is_closed_exactly_once(
            events in prop::collection::vec((0..5u8, 0..6u64, prop::collection::hash_set(0..8u64, 0..5)), 0..60),
        ) {
            let (mut book, mut now, mut issued, mut closed) = (Book::default(), Instant::now(), Vec::new(), Vec::new());
            for (number, (kind, index, working)) in (0..).zip(events) {
                now += Duration::from_secs(1);
                match kind {
                    0 => (issued.push(number), closed.extend(book.issue(index, TicketId(number), 1, now))).1,
                    1 => book.hear(&working, now),
                    2 => closed.extend(book.delete(index, Outcome::Cancelled, now)),
                    3 => closed.extend(book.withdraw(index, now)),
                    _ => closed.extend(book.lapse(HOLD, now)),
                }
            }
            book.hear(&HashSet::new(), now);
            closed.extend(book.lapse(HOLD, now + HOLD));
            let mut closed: Vec<_> = closed.iter().map(|open| open.ticket.0).collect();
            closed.sort_unstable();
            prop_assert_eq!((closed, book.unknown()), (issued, 0));
        }
    }
}

//! Spaces out one account's calls to a cloud, so that they stay within its rate limits.
//!
//! Each call books the next free turn of its kind. For example, with a gap of 4.5 s, three orders
//! that come together are sent at 0 s, 4.5 s and 9 s. A limit with a *burst* of 10 lets the first
//! ten go at once. This is the generic cell rate algorithm.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

/// The longest pause that a call waits for after a 429. A longer one is a quota that has run out.
pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// A 429 that asks for a longer pause than this is tested again sooner, in case it was a mistake.
const LONGEST_PAUSE: Duration = Duration::from_secs(900);

/// The kinds of call that a cloud may limit separately.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum CallKind {
    Search,
    Create,
    List,
    Destroy,
    Logs,
}

/// How often calls may be made.
#[derive(Debug, Clone, Copy)]
pub(super) struct CallLimit {
    /// The kind of call that the limit counts, or `None` if it counts all calls together.
    pub counts: Option<CallKind>,
    pub gap: Duration,
    /// How many calls may be made at once after a quiet time.
    pub burst: u32,
}

#[derive(Default)]
pub(super) struct CallPacer {
    /// When each limit will have made up for the calls that are booked.
    busy_until: HashMap<Option<CallKind>, Instant>,
    /// The end of the pause that the cloud has asked for, for one kind of call or for all.
    paused_until: HashMap<Option<CallKind>, Instant>,
}

impl CallPacer {
    /// Books a call, and returns how long it has to wait.
    pub fn book(&mut self, limit: CallLimit, now: Instant) -> Duration {
        let busy_until = self.busy_until.entry(limit.counts).or_insert(now);
        let backlog = busy_until.saturating_duration_since(now);
        *busy_until = now + backlog + limit.gap;
        backlog.saturating_sub(limit.gap * limit.burst.saturating_sub(1))
    }

    /// Takes in a 429. A short pause holds back every call. A long one holds back only its own kind,
    /// so that machines can still be removed when the day's searches are used up.
    pub fn pause(&mut self, kind: CallKind, pause: Duration, now: Instant) {
        let scope = (pause > LONGEST_WAIT).then_some(kind);
        let until = self.paused_until.entry(scope).or_insert(now);
        *until = (*until).max(now + pause.min(LONGEST_PAUSE));
    }

    /// Returns what is left of any pause that applies to a kind of call.
    pub fn pause_left(&self, kind: CallKind, now: Instant) -> Duration {
        let scopes = [None, Some(kind)];
        let ends = scopes
            .iter()
            .filter_map(|scope| self.paused_until.get(scope));
        ends.max()
            .map_or(Duration::ZERO, |end| end.saturating_duration_since(now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn limit(kind: CallKind, burst: u32) -> CallLimit {
        CallLimit {
            counts: Some(kind),
            gap: 2 * SECOND,
            burst,
        }
    }

    #[test]
    fn a_burst_goes_at_once_and_later_calls_keep_the_gap() {
        let now = Instant::now();
        let mut pacer = CallPacer::default();
        let mut wait = |limit, at| pacer.book(limit, at).as_secs();
        let creates = [0; 3].map(|_| wait(limit(CallKind::Create, 1), now));
        assert_eq!(creates, [0, 2, 4]);
        let lists = [0; 5].map(|_| wait(limit(CallKind::List, 3), now));
        assert_eq!(lists, [0, 0, 0, 2, 4]);
        assert_eq!(wait(limit(CallKind::Create, 1), now + 60 * SECOND), 0);
    }

    #[test]
    fn a_used_up_quota_of_searches_does_not_hold_back_a_removal() {
        let now = Instant::now();
        let mut pacer = CallPacer::default();
        pacer.pause(CallKind::Search, Duration::MAX, now);
        assert_eq!(pacer.pause_left(CallKind::Search, now), LONGEST_PAUSE);
        assert_eq!(pacer.pause_left(CallKind::Destroy, now), Duration::ZERO);
        pacer.pause(CallKind::List, 3 * SECOND, now);
        let left = pacer.pause_left(CallKind::Destroy, now + SECOND);
        assert_eq!(left, 2 * SECOND);
    }
}

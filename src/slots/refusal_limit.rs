//! Learns how many requests an engine takes at once, from its refusals.
//!
//! A full engine refuses a request in place of queueing it. The limit then falls to the number of
//! requests that the engine is running, so later ones wait at usher, where any worker can get them.
//!
//! What an engine takes may depend on the prompts, or on other users of it, so the limit has to
//! rise again. It does so every two seconds while it is reached, without waiting for a request to
//! end, since answers may take minutes. Each step is twice the last, and a refusal starts the steps
//! again at 1.
//!
//! For example, a refusal beside 6 running requests sets a limit of 6. If the engine really takes
//! 6, the limit becomes 7 after 2 s, and one more refusal sets it back. If it takes 200 by then,
//! the limit goes through 7, 9, 13, 21 and so on, and passes 200 after 16 s.
//!
//! A request may also be refused for what it asks. So while several API keys use the engine, the
//! limit falls only once two of them have been refused. For a minute after that, one key's refusal
//! can bring the limit back down to that level, but no further.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

/// The least time between a change of the limit and its next rise. An engine that stays full
/// refuses about one request in this time.
const RISE_INTERVAL: Duration = Duration::from_secs(2);
/// The refusals of two keys confirm each other if they are at most this far apart.
const CONFIRMATION_WINDOW: Duration = Duration::from_secs(10);
/// How long a level that two keys have confirmed is remembered.
const CONFIRMED_FOR: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub(super) struct RefusalLimit {
    /// The limit, which does not exist until the first refusal.
    learned: Option<LearnedLimit>,
    /// The key of the latest refusal that needed confirming, and what that refusal showed.
    last_refusal: Option<(Arc<str>, Level)>,
    confirmed: Option<Level>,
}

/// How many requests the engine took at some time.
#[derive(Debug, Clone, Copy)]
struct Level {
    requests: u32,
    seen_at: Instant,
}

#[derive(Debug)]
struct LearnedLimit {
    requests: u32,
    /// The amount of the next rise.
    step: u32,
    changed_at: Instant,
}

impl RefusalLimit {
    pub fn get(&self) -> Option<u32> {
        Some(self.learned.as_ref()?.requests)
    }

    /// Records a refusal that came while the engine had `others` requests besides the refused one.
    /// The limit is never below 1.
    pub fn lower_to(&mut self, others: u32, now: Instant) {
        self.learned = Some(LearnedLimit {
            requests: others.clamp(1, self.get().unwrap_or(u32::MAX)),
            step: 1,
            changed_at: now,
        });
    }

    /// Records a refusal as [`Self::lower_to`] does, but only as far as another key confirms it.
    pub fn lower_if_confirmed(&mut self, key: &Arc<str>, others: u32, now: Instant) {
        let age = |level: &Level| now.saturating_duration_since(level.seen_at);
        let level = Level {
            requests: others,
            seen_at: now,
        };
        if let Some((earlier_key, earlier)) = self.last_refusal.replace((key.clone(), level))
            && earlier_key != *key
            && age(&earlier) <= CONFIRMATION_WINDOW
        {
            self.confirmed = Some(Level {
                requests: others.max(earlier.requests),
                seen_at: now,
            });
        }
        if let Some(confirmed) = self.confirmed.filter(|level| age(level) <= CONFIRMED_FOR) {
            self.lower_to(others.max(confirmed.requests), now);
        }
    }

    /// Raises the limit if the `running` requests reach it, and it has not just changed.
    pub fn raise_if_reached(&mut self, running: u32, now: Instant) {
        if let Some(limit) = &mut self.learned
            && running >= limit.requests
            && now.saturating_duration_since(limit.changed_at) >= RISE_INTERVAL
        {
            limit.requests = limit.requests.saturating_add(limit.step);
            limit.step = limit.step.saturating_mul(2);
            limit.changed_at = now;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_key_cannot_lower_the_limit_below_what_another_has_confirmed() {
        let now = Instant::now();
        let mut limit = RefusalLimit::default();
        for (key, others, expected) in [
            ("a", 1, None),
            ("a", 1, None),
            ("b", 6, Some(6)),
            ("a", 1, Some(6)),
            ("a", 1, Some(6)),
        ] {
            limit.lower_if_confirmed(&key.into(), others, now);
            assert_eq!(limit.get(), expected);
        }
    }

    #[test]
    fn a_refusal_sets_the_limit_and_reaching_it_raises_it_ever_faster() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut limit = RefusalLimit::default();
        for running in [11, 6, 8] {
            limit.lower_to(running, start);
        }
        for (seconds, running, expected) in [(1, 6, 6), (2, 5, 6), (2, 6, 7), (4, 7, 9), (6, 9, 13)]
        {
            limit.raise_if_reached(running, at(seconds));
            assert_eq!(limit.get(), Some(expected), "at {seconds} s");
        }
        limit.lower_to(0, at(7));
        limit.raise_if_reached(1, at(9));
        assert_eq!(limit.get(), Some(2));
    }
}

//! Two bounded records of how long recent requests were, in tokens of context.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

/// How many requests [`LongestRequests`] keeps. It loses the longest only if more than this many
/// finish between two readings, each shorter than the one before.
const MAX_PEAKS: usize = 16;

/// The context lengths that requests have needed lately.
///
/// Lengths share an entry if the same workers can hold them and they have the same highest bit. So
/// there are few entries, and no flood of one length can push another out.
#[derive(Debug, Default)]
pub struct RecentContexts {
    /// The longest length and the time of the latest request, by limit and highest bit.
    entries: BTreeMap<(u32, u32), (u32, Instant)>,
}

impl RecentContexts {
    /// Records a length, unless it is above all `limits`, which are the context lengths that workers
    /// can have. Returns whether it was recorded.
    pub fn record(&mut self, tokens: u32, limits: &[u32], now: Instant) -> bool {
        let Some(&limit) = limits.iter().filter(|&&limit| limit >= tokens).min() else {
            return false;
        };
        let key = (limit, tokens.leading_zeros());
        let entry = self.entries.entry(key).or_insert((tokens, now));
        *entry = (entry.0.max(tokens), now);
        true
    }

    pub fn forget_older_than(&mut self, max_age: Duration, now: Instant) {
        self.entries
            .retain(|_, (_, at)| now.saturating_duration_since(*at) < max_age);
    }

    /// Returns the lengths, the longest first.
    pub fn lengths(&self) -> Vec<u32> {
        let mut lengths: Vec<_> = self.entries.values().map(|&(tokens, _)| tokens).collect();
        lengths.sort_unstable_by(|a, b| b.cmp(a));
        lengths
    }
}

/// Tells a reader the longest request that has finished since its last reading (a sliding maximum).
#[derive(Debug, Clone, Copy, Default)]
pub struct LongestRequests {
    /// How many requests have been recorded.
    count: u64,
    /// The number and the length of each request that no later one has matched, oldest first.
    peaks: [(u64, u32); MAX_PEAKS],
    /// How many of `peaks` are in use.
    len: usize,
}

impl LongestRequests {
    pub fn record(&mut self, tokens: u32) {
        self.count += 1;
        self.len = self.peaks[..self.len].partition_point(|&(_, peak)| peak > tokens);
        if self.len == MAX_PEAKS {
            self.peaks.rotate_left(1);
            self.len -= 1;
        }
        self.peaks[self.len] = (self.count, tokens);
        self.len += 1;
    }

    /// Returns the longest request that was recorded after the copy `earlier` was made.
    pub fn since(&self, earlier: &Self) -> Option<u32> {
        self.peaks[..self.len]
            .iter()
            .find(|&&(number, _)| number > earlier.count)
            .map(|&(_, tokens)| tokens)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_lengths_takes_few_entries_and_hides_no_other_need() {
        let limits = [6000, 100_000];
        let now = Instant::now();
        let mut recent = RecentContexts::default();
        assert!(recent.record(5000, &limits, now));
        for tokens in 6001..200_000 {
            assert_eq!(recent.record(tokens, &limits, now), tokens <= 100_000);
        }
        assert_eq!(recent.lengths(), [100_000, 65535, 32767, 16383, 8191, 5000]);

        let second = Duration::from_secs(1);
        recent.record(4500, &limits, now + second);
        recent.forget_older_than(second, now + second);
        assert_eq!(recent.lengths(), [5000]);
    }

    #[test]
    fn each_reading_gets_the_longest_request_since_the_last() {
        let mut longest = LongestRequests::default();
        for (lengths, expected) in [
            (vec![10, 900, 20], Some(900)),
            (vec![], None),
            (vec![5, 7, 6], Some(7)),
            (Vec::from_iter((101..=120).rev()), Some(116)),
        ] {
            let earlier = longest;
            for tokens in lengths {
                longest.record(tokens);
            }
            assert_eq!(longest.since(&earlier), expected);
        }
    }
}

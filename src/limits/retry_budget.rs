//! How many retries an endpoint may make, so that they cannot feed an overload.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

const WINDOW: Duration = Duration::from_secs(10);
const SLICE: Duration = Duration::from_secs(1);
/// Within the window: one retry for this many requests, and this many more.
const REQUESTS_PER_RETRY: u64 = 5;
const ALLOWANCE: u64 = 10;

#[derive(Debug, Default)]
pub struct RetryBudget {
    /// Oldest first.
    slices: VecDeque<Slice>,
}

#[derive(Debug)]
struct Slice {
    began: Instant,
    requests: u64,
    retries: u64,
}

impl RetryBudget {
    pub fn note_request(&mut self, now: Instant) {
        self.count(now, |slice| slice.requests += 1);
    }

    /// Takes one retry, if there is one left.
    pub fn spend(&mut self, now: Instant) -> bool {
        self.count(now, |_| {});
        // Requests earn retries for less long than those retries count, so that no request pays twice.
        let fresh = self
            .slices
            .iter()
            .filter(|slice| now.saturating_duration_since(slice.began) < WINDOW);
        let earned =
            fresh.map(|slice| slice.requests).sum::<u64>() / REQUESTS_PER_RETRY + ALLOWANCE;
        let has_one = self.slices.iter().map(|slice| slice.retries).sum::<u64>() < earned;
        self.count(now, |slice| slice.retries += u64::from(has_one));
        has_one
    }

    fn count(&mut self, now: Instant, change: impl FnOnce(&mut Slice)) {
        let age = |slice: &Slice| now.saturating_duration_since(slice.began);
        while self
            .slices
            .pop_front_if(|slice| age(slice) >= WINDOW + SLICE)
            .is_some()
        {}
        if self.slices.back().is_none_or(|slice| age(slice) >= SLICE) {
            self.slices.push_back(Slice {
                began: now,
                requests: 0,
                retries: 0,
            });
        }
        self.slices.back_mut().map(change);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retries_are_a_fifth_of_the_traffic_and_ten_more_in_every_ten_seconds() {
        let (mut budget, start) = (RetryBudget::default(), Instant::now());
        let retries: Vec<usize> = (0..6000)
            .map(|n| {
                let now = start + Duration::from_millis(10 * n);
                budget.note_request(now);
                (0..2).filter(|_| budget.spend(now)).count()
            })
            .collect();
        let sums: Vec<usize> = retries
            .windows(1000)
            .map(|window| window.iter().sum())
            .collect();
        assert_eq!((sums[0], sums.iter().max()), (210, Some(&210)));
        assert!(sums.iter().all(|&sum| sum >= 150));
    }
}

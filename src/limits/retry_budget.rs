//! Limits how many retries an endpoint makes, so that retries cannot feed an overload.
//!
//! A retry is allowed while those of the last 10 s are fewer than a fifth of the proxied requests
//! of that time, plus 10. So 100 requests a second allow 1,000 / 5 + 10 = 210 retries in 10 s.
//!
//! The requests of a worker that is lost need no budget, so a request that finds none left waits a
//! moment to hear of that. A worker that has failed requests, and yet stayed ready, is remembered
//! as a *survivor* for 10 s, so that its next failures do not wait.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use crate::protocol::ids::WorkerId;

/// Length of the sliding window over which requests earn retries.
const WINDOW: Duration = Duration::from_secs(10);
/// Length of the intervals in which the window is counted.
const INTERVAL: Duration = Duration::from_secs(1);
/// Number of requests that earn one retry.
const REQUESTS_PER_RETRY: u64 = 5;
/// Retries that every window allows in addition, so that a quiet endpoint can still retry.
const FREE_RETRIES: u64 = 10;

/// One endpoint's recent requests and retries.
#[derive(Debug, Default)]
pub struct RetryBudget {
    /// The counts for each recent interval, oldest first.
    intervals: VecDeque<Interval>,
    /// When each recent survivor was found to be still ready.
    survivors: HashMap<WorkerId, Instant>,
}

#[derive(Debug)]
struct Interval {
    began: Instant,
    requests: u64,
    retries: u64,
}

impl Interval {
    fn age(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.began)
    }
}

impl RetryBudget {
    /// Counts a new request, which earns a part of a retry.
    pub fn record_request(&mut self, now: Instant) {
        self.advance(now);
        if let Some(current) = self.intervals.back_mut() {
            current.requests += 1;
        }
    }

    /// Takes one retry from the budget. Returns `false` if none is left.
    pub fn try_spend(&mut self, now: Instant) -> bool {
        self.advance(now);
        // Retries count for one interval longer than the requests that earned them, so that no
        // request earns its share twice.
        let requests: u64 = self
            .intervals
            .iter()
            .filter(|interval| interval.age(now) < WINDOW)
            .map(|interval| interval.requests)
            .sum();
        let retries: u64 = self.intervals.iter().map(|interval| interval.retries).sum();
        if retries >= requests / REQUESTS_PER_RETRY + FREE_RETRIES {
            return false;
        }
        if let Some(current) = self.intervals.back_mut() {
            current.retries += 1;
        }
        true
    }

    /// Records that a worker has stayed ready, although it has failed a request.
    pub fn record_survivor(&mut self, worker: &WorkerId, now: Instant) {
        self.survivors
            .retain(|_, found_at| now < *found_at + WINDOW);
        self.survivors.insert(worker.clone(), now);
    }

    pub fn is_survivor(&self, worker: &WorkerId, now: Instant) -> bool {
        let found_at = self.survivors.get(worker);
        found_at.is_some_and(|found_at| now < *found_at + WINDOW)
    }

    /// Drops the intervals that no longer count, and makes sure that the last one covers `now`.
    fn advance(&mut self, now: Instant) {
        while let Some(oldest) = self.intervals.front()
            && oldest.age(now) >= WINDOW + INTERVAL
        {
            self.intervals.pop_front();
        }
        let newest = self.intervals.back();
        if newest.is_none_or(|interval| interval.age(now) >= INTERVAL) {
            self.intervals.push_back(Interval {
                began: now,
                requests: 0,
                retries: 0,
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retries_are_a_fifth_of_the_traffic_and_ten_more_in_every_ten_seconds() {
        let mut budget = RetryBudget::default();
        let start = Instant::now();
        // A request comes every 10 ms for a minute, and each asks for two retries.
        let mut granted = Vec::new();
        for request in 0..6000 {
            let now = start + Duration::from_millis(10 * request);
            budget.record_request(now);
            let first = budget.try_spend(now);
            let second = budget.try_spend(now);
            granted.push(usize::from(first) + usize::from(second));
        }
        let per_window: Vec<usize> = granted
            .windows(1000)
            .map(|window| window.iter().sum())
            .collect();
        assert_eq!(per_window[0], 210);
        assert_eq!(per_window.iter().max(), Some(&210));
        assert!(per_window.iter().all(|&retries| retries >= 150));
    }
}

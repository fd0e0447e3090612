//! Limits how many retries an endpoint makes, so that retries cannot feed an overload.
//!
//! Each API key has a budget of its own, so that one key's failing requests cannot use up the retries
//! of the others. A retry is allowed while the key's retries of the last 10 s are fewer than a fifth
//! of its proxied requests of that time, plus 10. So 100 requests a second allow 1,000 / 5 + 10 = 210
//! retries in 10 s. If more than two keys are retrying, they share 20 in place of having 10 each,
//! but each has at least one.
//!
//! A retry is free if its worker has died or hung, so a request that finds no budget left waits a
//! moment to hear of that. A worker that has failed a key's requests, and yet stayed ready, is
//! remembered as a *survivor* for 10 s, so that the key's next failures there do not wait.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use crate::protocol::ids::WorkerId;

/// Length of the sliding window over which requests earn retries.
const WINDOW: Duration = Duration::from_secs(10);
/// Length of the intervals in which the window is counted.
const INTERVAL: Duration = Duration::from_secs(1);
/// Number of requests that earn one retry.
const REQUESTS_PER_RETRY: u64 = 5;
/// Retries that every window allows a key in addition, so that a quiet key can still retry.
const FREE_RETRIES: u64 = 10;
/// The free retries of all keys together, unless that leaves less than one for each.
const SHARED_FREE_RETRIES: u64 = 20;

/// One endpoint's recent requests and retries.
#[derive(Debug, Default)]
pub struct RetryBudget {
    /// The keys that have had a recent request.
    by_key: HashMap<Arc<str>, KeyBudget>,
    /// The keys that have asked for a retry within the window, each with the time of its latest.
    retrying: HashMap<Arc<str>, Instant>,
    /// When the keys without a recent request were last dropped.
    pruned_at: Option<Instant>,
}

impl RetryBudget {
    /// Counts a new request, which earns its key a part of a retry.
    pub fn record_request(&mut self, key: &Arc<str>, now: Instant) {
        if self.pruned_at.is_none_or(|at| now >= at + WINDOW) {
            self.pruned_at = Some(now);
            self.by_key.retain(|_, budget| budget.is_in_use(now));
        }
        self.by_key
            .entry(key.clone())
            .or_default()
            .record_request(now);
    }

    /// Takes one retry from a key's budget. Returns `false` if none is left.
    pub fn try_spend(&mut self, key: &Arc<str>, now: Instant) -> bool {
        self.retrying
            .retain(|other, at| other != key && now < *at + WINDOW);
        self.retrying.insert(key.clone(), now);
        let free_retries =
            (SHARED_FREE_RETRIES / self.retrying.len() as u64).clamp(1, FREE_RETRIES);
        self.by_key
            .entry(key.clone())
            .or_default()
            .try_spend(free_retries, now)
    }

    /// Records that a worker has stayed ready, although it has failed a request of this key.
    pub fn record_survivor(&mut self, key: &Arc<str>, worker: &WorkerId, now: Instant) {
        let survivors = &mut self.by_key.entry(key.clone()).or_default().survivors;
        survivors.retain(|_, found_at| now < *found_at + WINDOW);
        survivors.insert(worker.clone(), now);
    }

    pub fn is_survivor(&self, key: &str, worker: &WorkerId, now: Instant) -> bool {
        let found_at = self
            .by_key
            .get(key)
            .and_then(|budget| budget.survivors.get(worker));
        found_at.is_some_and(|found_at| now < *found_at + WINDOW)
    }
}

/// One key's recent requests and retries.
#[derive(Debug, Default)]
struct KeyBudget {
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

impl KeyBudget {
    fn is_in_use(&self, now: Instant) -> bool {
        let newest = self.intervals.back();
        newest.is_some_and(|interval| interval.age(now) < WINDOW + INTERVAL)
    }

    fn record_request(&mut self, now: Instant) {
        self.advance(now);
        if let Some(current) = self.intervals.back_mut() {
            current.requests += 1;
        }
    }

    fn try_spend(&mut self, free_retries: u64, now: Instant) -> bool {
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
        if retries >= requests / REQUESTS_PER_RETRY + free_retries {
            return false;
        }
        if let Some(current) = self.intervals.back_mut() {
            current.retries += 1;
        }
        true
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
    fn one_keys_retries_leave_those_of_another_alone() {
        let mut budget = RetryBudget::default();
        let now = Instant::now();
        let mut retries_after = |key: &str, requests| {
            let key = key.into();
            for _ in 0..requests {
                budget.record_request(&key, now);
            }
            (0..1000).filter(|_| budget.try_spend(&key, now)).count()
        };
        assert_eq!(retries_after("failing", 500), 110);
        assert_eq!(retries_after("quiet", 5), 11);
        assert_eq!(retries_after("third", 0), 6);
    }

    #[test]
    fn retries_are_a_fifth_of_the_traffic_and_ten_more_in_every_ten_seconds() {
        let mut budget = RetryBudget::default();
        let start = Instant::now();
        let key = "app".into();
        // A request comes every 10 ms for a minute, and each asks for two retries.
        let mut granted = Vec::new();
        for request in 0..6000 {
            let now = start + Duration::from_millis(10 * request);
            budget.record_request(&key, now);
            let first = budget.try_spend(&key, now);
            let second = budget.try_spend(&key, now);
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

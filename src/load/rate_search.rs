//! The search behind `--find-max`, for the highest request rate at which enough requests meet the
//! SLO (the latency limits of `--slo`).
//!
//! Each rate takes a whole stage (a period of load, 20 s by default) to try, and the answer may be
//! anywhere from a fraction of a request to thousands a second. So the search doubles the rate
//! until one fails, or halves it until one passes, and then bisects at the geometric mean of the
//! best pass and the lowest failure.
//!
//! Starting at 1 against a server that can take 10 a second: 1, 2, 4 and 8 pass, and 16 and 11.3
//! fail. Then 9.51 passes, 10.4 fails and 9.95 passes. 10.4 is within 6% of 9.95, so the answer is
//! 9.95.

/// The search ends when the lowest failed rate is at most this multiple of the highest passed rate.
/// Halving the margin would cost one more stage.
const RESOLUTION: f64 = 1.06;
/// Ends a search in which every rate passes.
const MAX_STAGES: usize = 24;
/// Halving stops before it goes below this many requests a second. A slower stage would hold too
/// few requests to judge.
const MIN_RATE: f64 = 0.05;

/// The state of a search. All rates are in requests per second.
#[derive(Debug)]
pub struct RateSearch {
    first_rate: f64,
    highest_passed: Option<f64>,
    lowest_failed: Option<f64>,
    /// Whether the tester was the bottleneck at `lowest_failed`.
    limited_by_tester: bool,
    stages_run: usize,
}

/// What a search found. The JSON result holds it under `find_max`.
#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize)]
pub struct SearchResult {
    /// The highest rate that met the SLO, in requests per second.
    pub max_rate: Option<f64>,
    /// The lowest rate that missed the SLO, in requests per second.
    pub failed_rate: Option<f64>,
    /// Whether the tester was the bottleneck at `failed_rate`, so that the server may manage more.
    pub limited_by_tester: bool,
    /// Whether the search ran to its end, and was not stopped early.
    #[serde(rename = "settled")]
    pub finished: bool,
    /// The share of requests, from 0 to 1, that had to meet the SLO for a rate to pass.
    #[serde(rename = "target")]
    pub slo_target: f64,
}

impl RateSearch {
    pub fn new(first_rate: f64) -> Self {
        Self {
            first_rate,
            highest_passed: None,
            lowest_failed: None,
            limited_by_tester: false,
            stages_run: 0,
        }
    }

    /// Returns the rate to try next, or `None` when the search is over.
    pub fn next_rate(&self) -> Option<f64> {
        if self.stages_run >= MAX_STAGES {
            return None;
        }
        let rate = match (self.highest_passed, self.lowest_failed) {
            (None, None) => return Some(self.first_rate),
            (Some(passed), None) => passed * 2.0,
            (None, Some(failed)) if failed / 2.0 >= MIN_RATE => failed / 2.0,
            (Some(passed), Some(failed)) if failed > passed * RESOLUTION => {
                (passed * failed).sqrt()
            }
            _ => return None,
        };
        // Round to three significant digits, because the rate is also the stage's name.
        format!("{rate:.2e}").parse().ok()
    }

    pub fn record_pass(&mut self, rate: f64) {
        self.stages_run += 1;
        self.highest_passed = Some(rate);
    }

    /// Records that the server missed the SLO at `rate`.
    pub fn record_failure(&mut self, rate: f64) {
        self.stages_run += 1;
        self.lowest_failed = Some(rate);
        self.limited_by_tester = false;
    }

    /// Records that the SLO was missed at `rate` while the tester itself could not keep up.
    pub fn record_tester_limit(&mut self, rate: f64) {
        self.record_failure(rate);
        self.limited_by_tester = true;
    }

    /// Returns whether any rate has passed.
    pub fn has_passed(&self) -> bool {
        self.highest_passed.is_some()
    }

    pub fn result(&self, slo_target: f64) -> SearchResult {
        SearchResult {
            max_rate: self.highest_passed,
            failed_rate: self.lowest_failed,
            limited_by_tester: self.limited_by_tester,
            finished: self.next_rate().is_none(),
            slo_target,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    /// Searches against a server that passes every rate up to `capacity`.
    fn search(first_rate: f64, capacity: f64) -> SearchResult {
        let mut search = RateSearch::new(first_rate);
        while let Some(rate) = search.next_rate() {
            if rate <= capacity {
                search.record_pass(rate);
            } else {
                search.record_failure(rate);
            }
        }
        search.result(0.95)
    }

    #[test]
    fn the_search_ends_when_no_rate_or_every_rate_passes() {
        assert_eq!(search(1.0, 0.0).max_rate, None);
        assert_eq!(search(1.0, f64::MAX).failed_rate, None);
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn the_search_ends_just_under_the_capacity_from_either_side(
            first_rate in 0.1..1000.0,
            capacity in 0.2..5000.0,
        ) {
            let found = search(first_rate, capacity).max_rate.unwrap();
            prop_assert!(found <= capacity && found * RESOLUTION >= capacity);
        }
    }
}

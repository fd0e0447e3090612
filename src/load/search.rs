//! Finds the highest rate that passes: doubles or halves until it has one on each side, then closes in.

/// The search ends when a pass and a failure are this close.
const RESOLUTION: f64 = 1.06;
const MAX_STAGES: usize = 24;
/// Below this, a stage would hold too few requests to tell anything.
const MIN_RATE: f64 = 0.05;

#[derive(Debug)]
pub struct Search {
    start: f64,
    passed: Option<f64>,
    failed: Option<f64>,
    /// The lowest failure was the tester's, so the server may do more.
    limited_by_tester: bool,
    stages: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize)]
pub struct Finding {
    /// The highest rate that met the SLO, in requests per second.
    pub max_rate: Option<f64>,
    /// The lowest that did not.
    pub failed_rate: Option<f64>,
    pub limited_by_tester: bool,
    /// The search came to its own end.
    pub settled: bool,
    /// The share of requests that had to meet it.
    pub target: f64,
}

impl Search {
    pub fn new(start: f64) -> Self {
        Self {
            start,
            passed: None,
            failed: None,
            limited_by_tester: false,
            stages: 0,
        }
    }

    pub fn next_rate(&self) -> Option<f64> {
        let rate = match (self.passed, self.failed) {
            (None, None) => return Some(self.start),
            (Some(passed), None) => passed * 2.0,
            (None, Some(failed)) => Some(failed / 2.0).filter(|&rate| rate >= MIN_RATE)?,
            (Some(passed), Some(failed)) => {
                (failed > passed * RESOLUTION).then(|| (passed * failed).sqrt())?
            }
        };
        // Three significant digits, so that stages have names that people can read.
        format!("{rate:.2e}")
            .parse()
            .ok()
            .filter(|_| self.stages < MAX_STAGES)
    }

    pub fn record(&mut self, rate: f64, passed: bool) {
        self.stages += 1;
        if passed {
            self.passed = Some(rate);
        } else {
            (self.failed, self.limited_by_tester) = (Some(rate), false);
        }
    }

    pub fn tester_gave_out(&mut self, rate: f64) {
        self.record(rate, false);
        self.limited_by_tester = true;
    }

    pub fn has_passed(&self) -> bool {
        self.passed.is_some()
    }

    pub fn finding(&self, target: f64) -> Finding {
        Finding {
            max_rate: self.passed,
            failed_rate: self.failed,
            limited_by_tester: self.limited_by_tester,
            settled: self.next_rate().is_none(),
            target,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn search(start: f64, capacity: f64) -> Finding {
        let mut search = Search::new(start);
        while let Some(rate) = search.next_rate() {
            search.record(rate, rate <= capacity);
        }
        search.finding(0.95)
    }

    #[test]
    fn it_ends_when_nothing_passes_or_everything_does() {
        assert_eq!(search(1.0, 0.0).max_rate, None);
        assert_eq!(search(1.0, f64::MAX).failed_rate, None);
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn it_ends_just_under_the_capacity_from_either_side(start in 0.1..1000.0, capacity in 0.2..5000.0) {
            let found = search(start, capacity).max_rate.unwrap();
            prop_assert!(found <= capacity && found * RESOLUTION >= capacity);
        }
    }
}

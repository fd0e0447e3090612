//! Estimates the network's round trip to a gateway, from the time that reports take.

use std::{collections::VecDeque, time::Duration};

/// The number of latest reports that count. An idle worker sends that many in 16 s.
const WINDOW: usize = 16;
/// The fewest reports that make an estimate. A single one may have met a busy moment.
const MIN_SAMPLES: usize = 2;

/// The times of the latest reports. The shortest is the estimate, since the others also include a
/// new connection, a queue or a busy process.
#[derive(Default)]
pub struct RoundTrips(VecDeque<Duration>);

impl RoundTrips {
    pub fn record(&mut self, time: Duration) {
        if self.0.len() == WINDOW {
            self.0.pop_front();
        }
        self.0.push_back(time);
    }

    /// Returns the estimate in milliseconds, or 0 if there is none yet.
    pub fn estimate_ms(&self) -> u32 {
        let shortest = self.0.iter().min().filter(|_| self.0.len() >= MIN_SAMPLES);
        shortest.map_or(0, |time| time.as_millis() as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slow_reports_count_only_once_the_fast_ones_have_left_the_window() {
        let mut round_trips = RoundTrips::default();
        let mut estimate_after = |milliseconds| {
            round_trips.record(Duration::from_millis(milliseconds));
            round_trips.estimate_ms()
        };
        assert_eq!(estimate_after(900), 0);
        assert_eq!(estimate_after(20), 20);
        for _ in 1..WINDOW {
            assert_eq!(estimate_after(300), 20);
        }
        assert_eq!(estimate_after(300), 300);
    }
}

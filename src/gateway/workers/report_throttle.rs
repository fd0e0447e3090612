//! Slows the sidecars' reports while there are too many, so that they take a bounded share of the
//! gateway's time.
//!
//! Each answer to a report names the least gap before the next. For example, 1,000 busy sidecars
//! that would report 16 times a second are slowed to one report each 200 ms. The gap never passes a
//! second. In return, the gateway hears of a freed slot up to one gap later.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use crate::{
    protocol::control::{REPORT_INTERVAL, report_gap},
    routing::TICK,
};

/// On a slow core a report takes 90 µs, so this many in a second take less than half of the core.
/// Above this rate the gap grows, and below it the gap shrinks.
const MAX_REPORTS_PER_SECOND: f64 = 5000.0;
/// The bounds on the factor by which the gap changes in one tick. The steps are small because a
/// sidecar follows a new gap only from its next report on.
const MIN_STEP: f64 = 0.8;
const MAX_STEP: f64 = 1.25;

/// The least gap that each sidecar is asked to leave between two reports.
#[derive(Default)]
pub struct ReportThrottle {
    gap_micros: AtomicU64,
    reports_this_tick: AtomicU64,
}

impl ReportThrottle {
    /// Returns the gap, which is zero while there are few reports.
    pub fn gap(&self) -> Duration {
        Duration::from_micros(self.gap_micros.load(Ordering::Relaxed))
    }

    pub(super) fn count_report(&self) {
        self.reports_this_tick.fetch_add(1, Ordering::Relaxed);
    }

    /// Adjusts the gap to the rate of reports since the last call. Call it once every [`TICK`].
    pub fn adjust(&self) {
        let reports = self.reports_this_tick.swap(0, Ordering::Relaxed);
        let gap = next_gap(self.gap(), reports as f64 / TICK.as_secs_f64());
        self.gap_micros
            .store(gap.as_micros() as u64, Ordering::Relaxed);
    }
}

fn next_gap(mut gap: Duration, reports_per_second: f64) -> Duration {
    let factor = (reports_per_second / MAX_REPORTS_PER_SECOND).clamp(MIN_STEP, MAX_STEP);
    if factor > 1.0 {
        // A gap of zero could not grow, so growth starts from the gap that even idle sidecars keep.
        let open_requests = 0;
        gap = gap.max(report_gap(open_requests));
    }
    gap.mul_f64(factor).min(REPORT_INTERVAL)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the gap in milliseconds after five seconds in which each worker would report 16
    /// times a second.
    fn settled_gap(mut gap: Duration, busy_workers: f64) -> u128 {
        for _ in 0..50 {
            gap = next_gap(gap, busy_workers / gap.as_secs_f64().max(1.0 / 16.0));
        }
        gap.as_millis()
    }

    #[test]
    fn only_a_pool_that_reports_too_much_is_slowed_and_never_below_once_a_second() {
        assert_eq!(settled_gap(Duration::ZERO, 300.0), 0);
        assert_eq!(settled_gap(Duration::ZERO, 20_000.0), 1000);
        assert!((192..=210).contains(&settled_gap(Duration::ZERO, 1000.0)));
        assert_eq!(settled_gap(REPORT_INTERVAL, 10.0), 0);
    }
}

//! Slows the sidecars' reports while there are too many, so that they take a bounded share of the gateway's time.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use super::TICK;
use crate::protocol::control::{REPORT_INTERVAL, report_gap};

/// On a slow core a report takes 90 µs, so this many stay under half of it.
const REPORTS_A_SECOND: f64 = 5000.0;

/// The least gap that each sidecar is asked to leave between two reports.
#[derive(Default)]
pub struct Pace {
    micros: AtomicU64,
    reports: AtomicU64,
}

impl Pace {
    pub fn get(&self) -> Duration {
        Duration::from_micros(self.micros.load(Ordering::Relaxed))
    }

    pub fn count_report(&self) {
        self.reports.fetch_add(1, Ordering::Relaxed);
    }

    /// Call it once a [`TICK`].
    pub fn adjust(&self) {
        let rate = self.reports.swap(0, Ordering::Relaxed) as f64 / TICK.as_secs_f64();
        self.micros
            .store(next(self.get(), rate).as_micros() as u64, Ordering::Relaxed);
    }
}

/// In small steps, since a sidecar follows only from its next report on.
fn next(pace: Duration, rate: f64) -> Duration {
    let excess = (rate / REPORTS_A_SECOND).clamp(0.8, 1.25);
    if excess > 1.0 {
        pace.max(report_gap(0))
    } else {
        pace
    }
    .mul_f64(excess)
    .min(REPORT_INTERVAL)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After five seconds of this many workers, each with news 16 times a second.
    fn settled(start: Duration, busy: f64) -> u128 {
        (0..50)
            .fold(start, |pace, _| {
                next(pace, busy / pace.as_secs_f64().max(1.0 / 16.0))
            })
            .as_millis()
    }

    #[test]
    fn only_a_pool_that_reports_too_much_is_slowed_and_never_below_once_a_second() {
        assert_eq!(
            [300.0, 20_000.0].map(|busy| settled(Duration::ZERO, busy)),
            [0, 1000]
        );
        assert!((192..=210).contains(&settled(Duration::ZERO, 1000.0)));
        assert_eq!(settled(REPORT_INTERVAL, 10.0), 0);
    }
}

//! The clock that tickets expire by.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::Instant,
};

/// Follows another clock forward, never backward, and keeps running when that one is out of reach.
///
/// A gateway's follows the system clock, and a sidecar's follows its gateways.
#[derive(Debug)]
pub struct ForwardClock {
    start: Instant,
    start_unix_ms: AtomicU64,
}

impl ForwardClock {
    /// A clock that will follow the first reading that it gets.
    pub fn unset(now: Instant) -> Self {
        Self {
            start: now,
            start_unix_ms: AtomicU64::new(0),
        }
    }

    /// Returns its own reading.
    pub fn follow(&self, unix_ms: u64, now: Instant) -> u64 {
        let own = self.unix_ms(now);
        if unix_ms > own {
            self.start_unix_ms
                .fetch_max(unix_ms - self.elapsed_ms(now), Ordering::Relaxed);
        }
        own.max(unix_ms)
    }

    pub fn unix_ms(&self, now: Instant) -> u64 {
        self.start_unix_ms
            .load(Ordering::Relaxed)
            .saturating_add(self.elapsed_ms(now))
    }

    fn elapsed_ms(&self, now: Instant) -> u64 {
        now.saturating_duration_since(self.start).as_millis() as u64
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn it_steps_forward_but_not_back() {
        let start = Instant::now();
        let after = |seconds| start + Duration::from_secs(seconds);
        let clock = ForwardClock::unset(start);
        clock.follow(50_000, start);
        assert_eq!(clock.unix_ms(after(2)), 52_000);
        clock.follow(10_000, after(3));
        assert_eq!(clock.unix_ms(after(4)), 54_000);
        clock.follow(90_000, after(5));
        assert_eq!(clock.unix_ms(after(6)), 91_000);
    }
}

//! The clock by which tickets expire. It never runs backward, since that would revive expired
//! tickets.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::Instant,
};

/// A Unix clock that follows another clock forward but never backward, and keeps running on the
/// monotonic clock while the other is out of reach.
///
/// A gateway's `ForwardClock` follows the system clock, and a sidecar's follows its gateways.
#[derive(Debug)]
pub struct ForwardClock {
    /// The instant at which this clock was made.
    start: Instant,
    /// The Unix time that `start` is taken to be, in milliseconds. It only ever rises.
    start_unix_ms: AtomicU64,
}

impl ForwardClock {
    /// Makes a clock that starts in 1970, so the first call to `follow` sets it.
    pub fn unset(now: Instant) -> Self {
        Self {
            start: now,
            start_unix_ms: AtomicU64::new(0),
        }
    }

    /// Moves this clock forward to `unix_ms`, the other clock's reading at `now`, if it is behind.
    /// Returns this clock's reading afterwards.
    pub fn follow(&self, unix_ms: u64, now: Instant) -> u64 {
        let own = self.unix_ms(now);
        if unix_ms > own {
            self.start_unix_ms
                .fetch_max(unix_ms - self.elapsed_ms(now), Ordering::Relaxed);
        }
        own.max(unix_ms)
    }

    /// Returns this clock's reading at `now`, in Unix milliseconds.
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
    fn the_clock_steps_forward_but_not_back() {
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

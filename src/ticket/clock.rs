//! The clock that tickets expire by.

use std::time::Instant;

/// Follows another clock forward, never backward, and keeps running when that one is out of reach.
///
/// A gateway's follows the system clock, and a sidecar's follows its gateways.
#[derive(Debug, Clone, Copy)]
pub struct ForwardClock {
    unix_ms: u64,
    at: Instant,
}

impl ForwardClock {
    /// A clock that will follow the first reading that it gets.
    pub fn unset(now: Instant) -> Self {
        Self { unix_ms: 0, at: now }
    }

    pub fn follow(&mut self, unix_ms: u64, now: Instant) {
        if unix_ms > self.unix_ms(now) {
            *self = Self { unix_ms, at: now };
        }
    }

    pub fn unix_ms(&self, now: Instant) -> u64 {
        self.unix_ms.saturating_add(now.saturating_duration_since(self.at).as_millis() as u64)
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
        let mut clock = ForwardClock::unset(start);
        clock.follow(50_000, start);
        assert_eq!(clock.unix_ms(after(2)), 52_000);
        clock.follow(10_000, after(3));
        assert_eq!(clock.unix_ms(after(4)), 54_000);
        clock.follow(90_000, after(5));
        assert_eq!(clock.unix_ms(after(6)), 91_000);
    }
}

//! A token bucket for a limit per minute, on either requests or tokens.

use std::time::{Duration, Instant};

const SECONDS_PER_MINUTE: f64 = 60.0;

/// A bucket that holds one minute's allowance and refills at an even rate.
#[derive(Debug)]
pub(super) struct TokenBucket {
    per_minute: u32,
    /// The allowance that was left at `updated_at`. It can be negative, because a request's real
    /// size is known only when the request ends.
    level: f64,
    updated_at: Instant,
}

impl TokenBucket {
    pub fn full(per_minute: u32, now: Instant) -> Self {
        Self {
            per_minute,
            level: per_minute.into(),
            updated_at: now,
        }
    }

    /// Returns a bucket for a new limit. What has been used of the `old` bucket counts against it.
    pub fn replacing(old: Option<Self>, per_minute: u32, now: Instant) -> Self {
        let mut bucket = Self::full(per_minute, now);
        if let Some(mut old) = old {
            old.refill(now);
            bucket.level -= f64::from(old.per_minute) - old.level;
        }
        bucket
    }

    pub fn per_minute(&self) -> u32 {
        self.per_minute
    }

    /// Returns how much of the allowance is used up.
    pub fn used(&mut self, now: Instant) -> f64 {
        self.refill(now);
        f64::from(self.per_minute) - self.level
    }

    /// Adds `amount` to the allowance, up to the bucket's capacity. A negative amount is a charge.
    pub fn add(&mut self, amount: f64, now: Instant) {
        self.refill(now);
        self.level = (self.level + amount).min(self.per_minute.into());
    }

    /// Returns how long it will be until `amount` is available, or `None` if it is available now.
    /// An amount above the capacity needs only a full bucket, or it would never be available.
    pub fn wait_for(&mut self, amount: u32, now: Instant) -> Option<Duration> {
        self.refill(now);
        let missing = f64::from(amount.min(self.per_minute)) - self.level;
        if missing <= 0.0 {
            return None;
        }
        let seconds = missing * SECONDS_PER_MINUTE / f64::from(self.per_minute);
        Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
    }

    fn refill(&mut self, now: Instant) {
        let capacity = f64::from(self.per_minute);
        let seconds = now.saturating_duration_since(self.updated_at).as_secs_f64();
        self.level = (self.level + seconds * capacity / SECONDS_PER_MINUTE).min(capacity);
        self.updated_at = self.updated_at.max(now);
    }
}

//! Weighs a worker's price against that of a fallback: a hosted API that takes the requests which
//! the pool cannot start in time. Such a request is *spilled*.
//!
//! With a fallback, a pool that is too small costs money and not waiting. If the API charges three
//! times what a full worker does for the same tokens, a worker pays for itself while it is busy for
//! a third of the time. That is its *break-even share*. The cheapest pool then covers the load for
//! two thirds of the time, and spills the peaks (the newsvendor rule).
//!
//! This holds only while the fallback does take the overflow. It may be down or at its daily cap,
//! or the waiting keys may be barred from it. So its price counts only from a spill on, and a
//! request that waits too long ends that for at least `scale_down_after`.

use std::time::{Duration, Instant};

use super::{SECONDS_PER_HOUR, Scaler};
use crate::config::PricedFallback;

/// The pool is preferred even to a fallback that is cheaper, so it covers at least the median load.
const MAX_SHARE: f64 = 0.5;
/// Workers that cost nothing are still not kept for the one highest second.
const MIN_SHARE: f64 = 0.01;

/// Tracks whether the fallback takes the requests that the pool cannot start in time.
#[derive(Debug, Default)]
pub struct FallbackTrust {
    is_trusted: bool,
    /// When a request was last seen to wait for too long.
    overdue_at: Option<Instant>,
}

impl FallbackTrust {
    /// Takes in what the last seconds have shown, and returns whether to rely on the fallback.
    pub fn observe(
        &mut self,
        has_spilled: bool,
        has_overdue_requests: bool,
        distrust_for: Duration,
        now: Instant,
    ) -> bool {
        if has_overdue_requests {
            self.overdue_at = Some(now);
            self.is_trusted = false;
        } else if has_spilled && self.overdue_at.is_none_or(|at| now - at >= distrust_for) {
            self.is_trusted = true;
        }
        self.is_trusted
    }
}

impl Scaler {
    /// Returns the share of the time for which a worker must be busy to cost less than the fallback.
    /// It is `None` without a fallback that has a price and takes requests before they are late.
    pub(super) fn break_even_share(&self) -> Option<f64> {
        let PricedFallback { prices, after } = self.settings.fallback?;
        if after > self.settings.target_queue_time {
            return None;
        }
        let group = &self.groups[self.cheapest_group(|_| true)?];
        let per_output_token = self.capacity_model.price_per_output_token(prices);
        let fallback_per_hour = per_output_token * group.capacity * SECONDS_PER_HOUR;
        (fallback_per_hour > 0.0)
            .then(|| (group.expected_price() / fallback_per_hour).clamp(MIN_SHARE, MAX_SHARE))
    }
}

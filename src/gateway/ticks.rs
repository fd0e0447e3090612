//! The timer of the gateway's periodic tasks.

use std::time::Duration;

use tokio::time::{Interval, MissedTickBehavior, interval};

/// Makes a timer that ticks at once and then every `period`.
///
/// After a delay it does not catch up with a burst of ticks, as tokio's default would.
pub fn every(period: Duration) -> Interval {
    let mut ticks = interval(period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}

//! Reads the system's clock.

use std::time::{SystemTime, UNIX_EPOCH};

/// Returns the Unix time in milliseconds. It can step back when the system's clock is set.
pub fn unix_ms() -> u64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .map_or(0, |since| since.as_millis() as u64)
}

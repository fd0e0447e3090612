//! Remembers whether more than one API key is using a worker or a pool.
//!
//! What a single key's requests show may be that key's own doing. If no other key is there, it does
//! no harm to believe it. Otherwise it has to be confirmed before it affects the others.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

/// A key is active for this long after one of its requests has begun or ended.
const ACTIVE_FOR: Duration = Duration::from_secs(60);

/// The two keys that were seen last, which is all that it takes to know if there is another.
#[derive(Debug, Clone, Default)]
pub struct RecentKeys {
    latest: Option<(Arc<str>, Instant)>,
    previous: Option<(Arc<str>, Instant)>,
}

impl RecentKeys {
    pub fn record(&mut self, key: &Arc<str>, now: Instant) {
        match &mut self.latest {
            Some((latest, seen_at)) if latest == key => *seen_at = now,
            _ => self.previous = self.latest.replace((key.clone(), now)),
        }
    }

    /// Tells whether any key but this one is active.
    pub fn has_other_than(&self, key: &str, now: Instant) -> bool {
        let mut seen = self.latest.iter().chain(&self.previous);
        seen.any(|(other, at)| **other != *key && now.saturating_duration_since(*at) < ACTIVE_FOR)
    }
}

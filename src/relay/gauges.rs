//! Reads the engine's own gauges, for load that did not come through this relay.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::Relay;

/// Writing the page costs a Python engine some milliseconds of the thread that streams its tokens.
const INTERVAL: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(30);

impl Relay {
    /// Never returns.
    pub(super) async fn follow_gauges(&self) {
        let (mut last_excess, mut last_progress, mut last_peak) = (0, None, 0);
        loop {
            let is_healthy = self.is_healthy();
            let gauges = if is_healthy { self.engine.gauges().await } else { None };
            let progress = gauges.map(|gauges| gauges.progress);
            let has_changed = {
                let mut state = self.state.lock();
                let running = state.journal.running();
                // Gauges lag, so any request that was here lately may still be in them, and one reading is not trusted.
                let peak = std::mem::replace(&mut state.peak_running, running);
                let excess = gauges.map_or(0, |gauges| gauges.requests.saturating_sub(peak.max(last_peak)));
                let foreign = excess.min(last_excess);
                (last_excess, last_peak) = (excess, peak);
                if last_progress.is_some() && progress > last_progress {
                    state.journal.saw_output(Instant::now());
                }
                std::mem::replace(&mut state.foreign, foreign) != foreign
            };
            if has_changed {
                self.change(|_| ());
            }
            last_progress = progress;
            sleep(if is_healthy && gauges.is_none() { RETRY } else { INTERVAL }).await;
        }
    }
}

//! Reads the engine's own gauges, for what its replies do not show: load from elsewhere, its size, and progress on
//! requests that do not stream.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::{EngineDriver, State};
use crate::dialect::Gauges;

/// Writing the page costs a Python engine some milliseconds of the thread that streams its tokens.
const INTERVAL: Duration = Duration::from_secs(2);
/// For an engine that has never shown any.
const RETRY: Duration = Duration::from_secs(30);

#[derive(Default)]
struct Readings {
    last: Option<Gauges>,
    /// At the last reading: the most requests of this relay, and how many the gauges had beyond that.
    peak: u32,
    excess: u32,
    /// The progress counter has been seen to move.
    counts_progress: bool,
}

impl EngineDriver {
    /// Never returns.
    pub(super) async fn follow_gauges(&self) {
        let mut readings = Readings::default();
        loop {
            let is_healthy = self.is_healthy();
            let gauges = if is_healthy {
                self.engine.gauges().await
            } else {
                None
            };
            let has_changed = {
                let state = &mut *self.state.lock();
                let before = (state.foreign, state.slot_guess.slots());
                readings.take(gauges, state, Instant::now());
                before != (state.foreign, state.slot_guess.slots())
            };
            if has_changed {
                self.change(|_| ());
            }
            sleep(if is_healthy && readings.last.is_none() {
                RETRY
            } else {
                INTERVAL
            })
            .await;
        }
    }
}

impl Readings {
    fn take(&mut self, gauges: Option<Gauges>, state: &mut State, now: Instant) {
        let peak = std::mem::replace(&mut state.peak_running, state.journal.running());
        // Gauges lag, so any request that was here lately may still be in them, and one reading is not trusted.
        let requests = gauges.map_or(0, |gauges| gauges.running.saturating_add(gauges.waiting));
        let excess = requests.saturating_sub(peak.max(self.peak));
        state.foreign = excess.min(self.excess);
        (self.excess, self.peak) = (excess, peak);

        let has_moved = gauges
            .zip(self.last)
            .map(|(now, before)| now.progress != before.progress);
        self.counts_progress |= has_moved == Some(true);
        match has_moved {
            Some(true) => state.journal.saw_output(now),
            // A page that does not come proves nothing, unless the engine fails its probes too.
            None if state.health.condition().is_ready() => {}
            _ if self.counts_progress => state.journal.saw_no_output(now),
            _ => {}
        }
        if let Some(gauges) = gauges {
            state
                .slot_guess
                .observe(gauges.running, gauges.waiting, peak.saturating_add(excess));
            self.last = Some(gauges);
        }
    }
}

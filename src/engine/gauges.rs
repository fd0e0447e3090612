//! Polls the engine's own metrics page, for four things that its replies do not show:
//!
//! - *Foreign* requests, which someone sends to the engine without going through this
//!   [`EngineDriver`].
//! - The engine's slots, if it does not state them.
//! - Whether it makes progress on requests that do not stream, which helps to detect a hang.
//! - Whether it is asleep.
//!
//! Ollama has no such page, and is asked which models it has in memory.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::{EngineDriver, State};
use crate::dialect::{EngineIdentity, Gauges};

/// The pause between readings. Writing the page costs a Python engine some milliseconds on the
/// thread that streams its tokens.
const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// The pause between readings for a healthy engine that has never shown a known gauge.
const POLL_INTERVAL_WITHOUT_GAUGES: Duration = Duration::from_secs(30);

impl EngineDriver {
    /// Reads the engine's gauges again and again. Never returns: drop the future to stop it.
    pub(super) async fn poll_gauges(&self) {
        let mut history = GaugeHistory::default();
        loop {
            let identity = self.state.lock().identity.clone();
            if let Some(ollama) = identity
                .as_ref()
                .filter(|identity| identity.quirks.is_ollama)
            {
                self.poll_models_in_memory(ollama).await;
                sleep(POLL_INTERVAL).await;
                continue;
            }
            let is_healthy = self.is_healthy();
            if identity.as_deref().is_some_and(EngineIdentity::is_service) {
                // A service has no known gauges, so failing its probes is its only sign of a hang.
                if !is_healthy {
                    let journal = &mut self.state.lock().journal;
                    journal.record_idle_counter(Instant::now());
                }
                sleep(POLL_INTERVAL).await;
                continue;
            }
            let gauges = match identity {
                Some(identity) if is_healthy => self.client.gauges(&identity).await,
                _ => None,
            };
            if let Some(gauges) = gauges {
                self.set_asleep(gauges.is_asleep);
            }
            let has_changed = {
                let state = &mut *self.state.lock();
                let before = (state.foreign_requests, state.slot_estimator.slots());
                history.apply(gauges, state, Instant::now());
                before != (state.foreign_requests, state.slot_estimator.slots())
            };
            if has_changed {
                self.publish_change();
            }
            let has_no_gauges = is_healthy && history.last_gauges.is_none();
            let pause = if has_no_gauges {
                POLL_INTERVAL_WITHOUT_GAUGES
            } else {
                POLL_INTERVAL
            };
            sleep(pause).await;
        }
    }

    /// Records whether the engine is asleep, and reports a change.
    pub(super) fn set_asleep(&self, is_asleep: bool) {
        let was_asleep = std::mem::replace(&mut self.state.lock().is_asleep, is_asleep);
        if was_asleep != is_asleep {
            self.publish_change();
        }
    }

    async fn poll_models_in_memory(&self, ollama: &EngineIdentity) {
        if !self.is_healthy() {
            // Ollama answers its probes while it generates, so no request is making progress.
            let journal = &mut self.state.lock().journal;
            journal.record_idle_counter(Instant::now());
        } else if let Some(in_memory) = self.client.models_in_memory().await {
            let mut state = self.state.lock();
            state.loaded_models.retain_listed(&in_memory);
            // The engine may have been identified again during the call.
            let identity = state.identity.clone();
            let identity = identity.as_deref().unwrap_or(ollama);
            let has_changed = state.models.set_in_memory(identity, in_memory);
            drop(state);
            if has_changed {
                self.publish_change();
            }
        }
    }
}

/// What is kept from earlier readings, to compare the next one with.
#[derive(Default)]
struct GaugeHistory {
    /// The last reading that succeeded.
    last_gauges: Option<Gauges>,
    /// The most requests that the driver ran at once, in the interval that ended with the previous
    /// reading.
    previous_peak: u32,
    /// The requests in the previous reading that the driver's own could not explain.
    previous_excess: u32,
}

impl GaugeHistory {
    /// Updates the driver's state from a reading, which is `None` if no gauges could be read.
    fn apply(&mut self, gauges: Option<Gauges>, state: &mut State, now: Instant) {
        let peak = state.peak_running;
        state.peak_running = state.journal.running();

        // Gauges lag, so they may still count any request that the driver ran in the last two
        // intervals. An excess is believed only if two readings in a row show it. With peaks of 4
        // and 6, a reading of 9 is an excess of 3; if the previous excess was 2, then 2 requests
        // are foreign.
        let engine_requests =
            gauges.map_or(0, |gauges| gauges.running.saturating_add(gauges.waiting));
        let excess = engine_requests.saturating_sub(peak.max(self.previous_peak));
        state.foreign_requests = excess.min(self.previous_excess);
        self.previous_excess = excess;
        self.previous_peak = peak;

        self.record_progress(gauges, state, now);
        if let Some(gauges) = gauges {
            let peak_with_foreign = peak.saturating_add(excess);
            let waiting = gauges
                .waiting
                .saturating_sub(state.journal.waiting_due_to_unusual_requests(now));
            state
                .slot_estimator
                .observe(gauges.running, waiting, peak_with_foreign);
            self.last_gauges = Some(gauges);
        }
    }

    /// Tells the journal (the driver's record of requests, which judges hangs) whether the engine
    /// has generated tokens since the last reading.
    fn record_progress(&self, gauges: Option<Gauges>, state: &mut State, now: Instant) {
        let Some(last_count) = self.last_gauges.and_then(|gauges| gauges.progress) else {
            return;
        };
        match gauges.and_then(|gauges| gauges.progress) {
            Some(count) if count != last_count => {
                state.journal.record_engine_output(now);
                if gauges.is_some_and(|gauges| gauges.running == 0 && gauges.waiting == 0) {
                    state.emptied_at = Some(now);
                }
            }
            // A missing page proves nothing, unless the engine fails its probes too.
            None if state.health.condition().is_ready() => {}
            Some(_) | None => state.journal.record_idle_counter(now),
        }
    }
}

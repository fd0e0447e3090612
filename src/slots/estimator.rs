//! Estimates the slots of an engine that does not state them, from its running and waiting gauges.
//!
//! Without a limit, every request would go straight into the engine's own queue, where keys do not
//! take turns and no faster worker can take over. Gateways apply the limit; the worker does not.
//!
//! When two readings in a row show a queue inside the engine, the limit becomes an eighth more than
//! the most that the engine ran at those readings, plus 1: 19 for an engine that ran 16. When the
//! limit is reached and the engine has no queue, the limit grows by half, plus 1: from 19 to 29.

/// Ratio of the limit to what the engine runs. A little extra keeps a request ready for the engine
/// to start.
const HEADROOM: f64 = 1.125;

#[derive(Debug, Default)]
pub struct SlotEstimator {
    slots: Option<u32>,
    /// Number of requests that the engine ran at the last reading, if it had a queue then.
    running_with_queue: Option<u32>,
}

impl SlotEstimator {
    /// Returns the estimated slots, or `None` if the engine has never shown a lasting queue.
    pub fn slots(&self) -> Option<u32> {
        self.slots
    }

    /// Updates the estimate with a reading of the engine's `running` and `waiting` gauges. `peak`
    /// is the most requests that the engine was given at once since the last reading.
    pub fn observe(&mut self, running: u32, waiting: u32, peak: u32) {
        if waiting == 0 {
            self.running_with_queue = None;
            // What fits depends on the prompts, so a limit that no longer causes a queue must rise.
            if let Some(slots) = self.slots
                && peak >= slots
            {
                self.slots = Some(slots.saturating_add(slots / 2 + 1));
            }
            return;
        }
        // One reading is not enough: it may have caught a burst that was still in prefill.
        if let Some(running_before) = self.running_with_queue {
            let with_headroom = (f64::from(running_before.max(running)) * HEADROOM) as u32;
            self.slots = Some(with_headroom.saturating_add(1));
        }
        self.running_with_queue = Some(running);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lasting_queue_sets_the_limit_and_a_limit_that_causes_none_rises() {
        let mut estimator = SlotEstimator::default();
        for (running, waiting, peak, expected_slots) in [
            (3, 9, 12, None),
            (12, 0, 12, None),
            (16, 84, 100, None),
            (15, 85, 100, Some(19)),
            (4, 0, 6, Some(19)),
            (19, 0, 19, Some(29)),
            (24, 5, 29, Some(29)),
            (24, 5, 29, Some(28)),
        ] {
            estimator.observe(running, waiting, peak);
            assert_eq!(estimator.slots(), expected_slots);
        }
    }
}

//! Slots for an engine that does not tell them, from its gauges. Without a limit, every request would go straight into
//! the engine's own queue, where no key takes turns and no faster worker can take over.

/// A little more than the engine runs, so that it always has a request to start.
const HEADROOM: f64 = 1.125;

#[derive(Debug, Default)]
pub struct SlotGuess {
    slots: Option<u32>,
    /// What the engine ran at the last reading, if it had a queue then.
    ran_with_queue: Option<u32>,
}

impl SlotGuess {
    pub fn slots(&self) -> Option<u32> {
        self.slots
    }

    /// `peak` is the most requests that it was given at once since the last reading.
    pub fn observe(&mut self, running: u32, waiting: u32, peak: u32) {
        let ran_before =
            std::mem::replace(&mut self.ran_with_queue, (waiting > 0).then_some(running));
        self.slots = match (ran_before, self.ran_with_queue) {
            // One reading may have caught a burst that was just being read.
            (Some(before), Some(now)) => {
                Some((f64::from(before.max(now)) * HEADROOM) as u32).map(|n| n.saturating_add(1))
            }
            // What fits depends on the prompts, so a limit that no longer causes a queue has to give way.
            (_, None) => self.slots.map(|slots| {
                if peak >= slots {
                    slots.saturating_add(slots / 2 + 1)
                } else {
                    slots
                }
            }),
            (None, Some(_)) => self.slots,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lasting_queue_sets_the_limit_and_a_limit_that_causes_none_rises() {
        let mut guess = SlotGuess::default();
        let readings = [
            (3, 9, 12),
            (12, 0, 12),
            (16, 84, 100),
            (15, 85, 100),
            (4, 0, 6),
            (19, 0, 19),
            (24, 5, 29),
            (24, 5, 29),
        ];
        let slots = readings.map(|(running, waiting, peak)| {
            guess.observe(running, waiting, peak);
            guess.slots().unwrap_or(0)
        });
        assert_eq!(slots, [0, 0, 0, 19, 19, 29, 29, 28]);
    }
}

//! Turns a series of probes into a verdict that one odd result does not flip.

use crate::protocol::status::{Condition, WorkerState};

/// Probes in a row that it takes to change the verdict.
const STREAK: u8 = 2;

#[derive(Debug)]
pub struct Health {
    condition: Condition,
    /// Probes in a row that disagreed with the verdict.
    streak: u8,
}

impl Health {
    pub fn starting(reason: impl Into<String>) -> Self {
        Self {
            condition: Condition::new(WorkerState::Starting, reason),
            streak: 0,
        }
    }

    pub fn condition(&self) -> &Condition {
        &self.condition
    }

    pub fn observe(&mut self, probe: Result<(), String>) {
        let disagrees = probe.is_ok() != self.condition.is_ready();
        self.streak = if disagrees { self.streak + 1 } else { 0 };
        match (probe, self.condition.state) {
            // There is no history to doubt, so the first pass is believed.
            (Ok(()), WorkerState::Starting) => self.settle(Condition::READY),
            (Ok(()), _) if self.streak == STREAK => self.settle(Condition::READY),
            (Err(reason), _) if self.streak == STREAK => {
                self.settle(Condition::new(WorkerState::Unhealthy, reason))
            }
            (Err(reason), WorkerState::Starting | WorkerState::Unhealthy) => {
                self.condition.reason = reason
            }
            _ => {}
        }
    }

    /// A failure that needs no second opinion.
    pub fn condemn(&mut self, reason: String) {
        self.settle(Condition::new(WorkerState::Unhealthy, reason));
    }

    fn settle(&mut self, condition: Condition) {
        *self = Self {
            condition,
            streak: 0,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `+` passes and `-` fails; the answer has the first letter of the state after each probe.
    fn states(probes: &str) -> String {
        let mut health = Health::starting("new");
        let state_after = |probe| {
            health.observe(if probe == '+' {
                Ok(())
            } else {
                Err("down".into())
            });
            &health.condition().state.name()[..1]
        };
        probes.chars().map(state_after).collect()
    }

    #[test]
    fn a_slow_start_is_not_a_failure() {
        assert_eq!(states("-----+"), "sssssr");
    }

    #[test]
    fn it_takes_two_in_a_row_to_fall_or_rise() {
        assert_eq!(states("+-+-+--+-+-++"), "rrrrrruuuuuur");
    }
}

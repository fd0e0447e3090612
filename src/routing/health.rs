//! Turns the results of a series of probes (health calls) into a health state that one odd result
//! does not flip.

use crate::protocol::status::{Condition, WorkerState};

/// Number of probes in a row that it takes to change between ready and unhealthy.
const PROBES_TO_CHANGE: u8 = 2;

/// The state of something that is probed: starting, ready or unhealthy.
#[derive(Debug)]
pub struct Health {
    condition: Condition,
    /// Number of the latest probes in a row whose result contradicts `condition`.
    contrary_probes: u8,
}

impl Health {
    /// Creates the starting state, which lasts until a probe passes or [`Self::mark_unhealthy`] is
    /// called. Failed probes do not end it.
    pub fn starting(reason: impl Into<String>) -> Self {
        Self {
            condition: Condition::new(WorkerState::Starting, reason),
            contrary_probes: 0,
        }
    }

    pub fn condition(&self) -> &Condition {
        &self.condition
    }

    /// Records a probe's result. An error holds the reason to show to operators.
    pub fn observe(&mut self, probe: Result<(), String>) {
        if probe.is_ok() == self.condition.is_ready() {
            self.contrary_probes = 0;
        } else {
            self.contrary_probes += 1;
        }
        let is_confirmed = self.contrary_probes == PROBES_TO_CHANGE;
        // While starting, there are no earlier results to contradict, so the first pass is enough.
        let is_starting = self.condition.state == WorkerState::Starting;
        match probe {
            Ok(()) if is_confirmed || is_starting => self.change_to(Condition::READY),
            Err(reason) if is_confirmed => self.mark_unhealthy(reason),
            Err(reason) if !self.condition.is_ready() => self.condition.reason = reason,
            Ok(()) | Err(_) => {}
        }
    }

    /// Changes to unhealthy at once, even while starting. It then takes two passed probes in a row
    /// to become ready.
    pub fn mark_unhealthy(&mut self, reason: String) {
        self.change_to(Condition::new(WorkerState::Unhealthy, reason));
    }

    pub fn mark_ready(&mut self) {
        self.change_to(Condition::READY);
    }

    fn change_to(&mut self, condition: Condition) {
        self.condition = condition;
        self.contrary_probes = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs the probes, where `+` passes and `-` fails. Returns the first letter of the state after
    /// each of them: starting, ready or unhealthy.
    fn states_after(probes: &str) -> String {
        let mut health = Health::starting("new");
        let mut states = String::new();
        for probe in probes.chars() {
            health.observe(match probe {
                '+' => Ok(()),
                _ => Err("down".into()),
            });
            states += &health.condition().state.name()[..1];
        }
        states
    }

    #[test]
    fn failed_probes_while_starting_are_not_unhealthy() {
        assert_eq!(states_after("-----+"), "sssssr");
    }

    #[test]
    fn two_probes_in_a_row_change_the_state() {
        assert_eq!(states_after("+-+-+--+-+-++"), "rrrrrruuuuuur");
    }
}

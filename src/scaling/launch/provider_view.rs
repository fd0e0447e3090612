//! The provider's side of a launch (one ordered worker): which call to make next, and what the
//! result of a call or an entry in the provider's list means for the launch's phase.
//!
//! A *provider* is what runs the worker, such as Docker. A *spare* is a suspended launch, and an
//! *adopted* launch is one that an earlier scaler ordered.
//!
//! A provider may say that it has stopped a worker that still runs and is paid for. So a stopped
//! launch is gone only once a list lacks it, and is stopped again for as long as one has it.

use std::time::Instant;

use super::{CallState, Event, Launch, LaunchPhase, REJOIN_TIMEOUT, StartKind};
use crate::scaling::{
    group::next_pause,
    order::{ListedState, ProviderCall, ProviderError},
};

/// The reason that status output gives for a suspended launch.
const IS_A_SPARE: &str = "it is a spare";

impl Launch {
    /// Returns the provider call to make now, if one is due, and marks it as in progress.
    pub fn begin_due_call(&mut self, now: Instant) -> Option<ProviderCall> {
        let is_due = self.call_due_at.is_some_and(|due_at| due_at <= now);
        if !is_due || self.call_in_progress().is_some() {
            return None;
        }
        let call = match self.phase {
            LaunchPhase::Starting(StartKind::New) => ProviderCall::Start,
            LaunchPhase::Starting(_) => ProviderCall::Resume,
            LaunchPhase::Suspending => ProviderCall::Suspend,
            _ => ProviderCall::Stop,
        };
        self.call_due_at = None;
        self.call_state = CallState::InProgress(call);
        Some(call)
    }

    pub fn call_in_progress(&self) -> Option<ProviderCall> {
        match self.call_state {
            CallState::InProgress(call) => Some(call),
            CallState::Idle { .. } => None,
        }
    }

    /// Takes in the result of the call in progress, and returns what has happened. The phase may
    /// have changed since the call began.
    pub fn finish_call(
        &mut self,
        result: Result<(), ProviderError>,
        now: Instant,
    ) -> Option<Event> {
        let call = self.call_in_progress();
        self.call_state = CallState::Idle { since: now };
        match (call?, result) {
            (ProviderCall::Start | ProviderCall::Resume, Ok(())) => {
                self.is_start_confirmed = true;
                None
            }
            (ProviderCall::Start | ProviderCall::Resume, Err(error)) => {
                if !matches!(self.phase, LaunchPhase::Starting(_)) {
                    return None;
                }
                Some(self.give_up(LaunchPhase::Stopping, error.to_string(), now))
            }
            (ProviderCall::Suspend, Ok(())) => {
                if self.phase == LaunchPhase::Suspending {
                    self.enter(LaunchPhase::Spare, IS_A_SPARE, now);
                }
                None
            }
            (ProviderCall::Suspend, Err(error)) => {
                let why = format!("suspending it failed: {error}");
                self.enter(LaunchPhase::Stopping, why.clone(), now);
                Some(Event::Lost {
                    why,
                    ready_for: None,
                })
            }
            (ProviderCall::Stop, Ok(())) => {
                self.is_stop_unconfirmed = true;
                None
            }
            (ProviderCall::Stop, Err(error)) => Some(self.retry_stop(&error.to_string(), now)),
        }
    }

    /// Takes the provider's word for a stop, because no list can confirm it. That is not done for a
    /// launch that a list has already shown after a stop.
    pub fn trust_stop(&self) -> Option<Event> {
        (self.is_stop_unconfirmed && !self.has_outlived_a_stop).then_some(Event::Gone)
    }

    /// Makes the next attempt at a failing stop due at once.
    pub fn hasten_stop(&mut self, now: Instant) {
        if self.is_stop_failing() && self.call_due_at.is_some() {
            self.call_due_at = Some(now);
        }
    }

    /// Schedules another attempt to stop the launch, after a pause that doubles each time.
    fn retry_stop(&mut self, error: &str, now: Instant) -> Event {
        let pause = next_pause(self.stop_retry_pause);
        self.is_stop_unconfirmed = false;
        self.stop_retry_pause = Some(pause);
        self.call_due_at = Some(now + pause);
        self.phase_reason = format!("stopping it failed: {error}");
        Event::Warning(format!(
            "could not be stopped, and is tried again in {pause:?}: {error}"
        ))
    }

    /// Takes in the launch's state in a list that its provider was asked for at `requested_at`, and
    /// returns what has happened. `listed` is `None` if the launch is not in the list.
    pub fn apply_listed_state(
        &mut self,
        listed: Option<&ListedState>,
        requested_at: Instant,
        now: Instant,
    ) -> Option<Event> {
        if !self.is_list_current(requested_at) {
            return None;
        }
        let is_reporting = self.worker.as_ref().is_some_and(|worker| !worker.silent);
        let why = match (self.phase, listed) {
            (LaunchPhase::Stopping, None) if self.is_stop_unconfirmed || !is_reporting => {
                return Some(Event::Gone);
            }
            (LaunchPhase::Stopping, Some(_)) if self.is_stop_unconfirmed => {
                self.has_outlived_a_stop = true;
                let error = "its provider reported success, but still lists it";
                return Some(self.retry_stop(error, now));
            }
            (LaunchPhase::Stopping | LaunchPhase::Suspending, _) => return None,
            (LaunchPhase::Spare, Some(ListedState::Suspended)) => return None,
            // A spare that runs costs the full price, so it is suspended again.
            (LaunchPhase::Spare, Some(ListedState::Running)) => {
                self.enter(LaunchPhase::Suspending, IS_A_SPARE, now);
                return None;
            }
            (_, Some(state @ (ListedState::Running | ListedState::Outdated(_)))) => {
                self.was_listed_running = true;
                self.has_old_template = *state != ListedState::Running;
                return None;
            }
            (_, Some(ListedState::Failed(why))) => why,
            (_, Some(ListedState::Exited)) if !self.is_healthy() => "it has exited",
            // From here on the list says that the worker is not running, but a sidecar that still
            // reports to the gateway is better evidence than a list.
            _ if is_reporting => return None,
            (LaunchPhase::Starting(StartKind::Adopted), Some(ListedState::Suspended)) => {
                self.enter(LaunchPhase::Spare, IS_A_SPARE, now);
                return None;
            }
            // An adopted worker gets time to join this gateway before the list is believed.
            (LaunchPhase::Starting(StartKind::Adopted), _)
                if now - self.phase_since < REJOIN_TIMEOUT =>
            {
                return None;
            }
            // The gateway that ordered the worker may have ended in the middle of that call.
            (LaunchPhase::Starting(StartKind::Adopted), None)
                if !self.was_listed_running
                    && self.may_be_starting_until.is_some_and(|until| now < until) =>
            {
                return None;
            }
            // A cloud's list may lag behind its own answer to a start or a resume.
            (LaunchPhase::Starting(StartKind::New), None)
            | (LaunchPhase::Starting(StartKind::Resumed), _)
                if !self.was_listed_running =>
            {
                return None;
            }
            (_, Some(_)) => "its provider has stopped it",
            (_, None) => "its provider no longer lists it",
        };
        Some(self.give_up(LaunchPhase::Stopping, why.into(), now))
    }

    /// Returns whether a list from `requested_at` reflects every call about this launch. It does
    /// not if it began before the last call ended, or if a call is in progress or about to be made.
    /// The retry of a failed stop is an exception, since the launch may vanish meanwhile.
    fn is_list_current(&self, requested_at: Instant) -> bool {
        let CallState::Idle { since } = self.call_state else {
            return false;
        };
        requested_at >= since && (self.call_due_at.is_none() || self.is_stop_failing())
    }
}

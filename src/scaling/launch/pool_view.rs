//! Moves a launch (one ordered worker) through its phases from what the pool shows of that worker:
//! it becomes ready, turns unhealthy, leaves the pool, or finishes draining.
//!
//! A launch is *active* while it is starting or serving. A *lost* launch may count against its
//! group (its kind of worker), and a *spare* is a worker that is suspended for later use.

use std::time::{Duration, Instant};

use super::{DrainReason, Event, Launch, LaunchPhase, SEEN_TO_WORK_AFTER, StartKind};
use crate::{config::ScalingConfig, protocol::status::WorkerState};

impl Launch {
    /// Updates the phase from `self.worker` and the timeouts, and returns what has happened.
    pub fn advance(
        &mut self,
        start_timeout: Duration,
        settings: &ScalingConfig,
        now: Instant,
    ) -> Option<Event> {
        let is_unhealthy =
            self.phase == LaunchPhase::Serving && self.worker_state() != Some(WorkerState::Ready);
        self.unhealthy_since = is_unhealthy.then_some(self.unhealthy_since.unwrap_or(now));
        self.has_joined |= self.worker.is_some();

        if self.is_active()
            && let Some(event) = self.notice_departure(now)
        {
            return Some(event);
        }
        match self.phase {
            LaunchPhase::Starting(kind) => self.advance_starting(kind, start_timeout, now),
            LaunchPhase::Serving => self.advance_serving(settings.unhealthy_timeout, now),
            LaunchPhase::Draining(reason) => {
                self.advance_draining(reason, settings.drain_timeout, now)
            }
            LaunchPhase::Suspending | LaunchPhase::Spare | LaunchPhase::Stopping => None,
        }
    }

    /// Drains the launch as lost if it is unhealthy and does not count as capacity (see
    /// [`Self::is_usable`]). `Scaler::release` calls this first. Without it, a group whose workers
    /// always hang would never back off, and would have them replaced for ever.
    pub fn fail_if_unhealthy(&mut self, now: Instant) -> Option<Event> {
        if self.phase != LaunchPhase::Serving
            || self.unhealthy_since.is_none()
            || self.is_usable(now)
        {
            return None;
        }
        let worker = self.worker.as_ref()?;
        let why = format!("it became unhealthy: {}", worker.condition.reason);
        Some(self.drain_as_lost(why, now))
    }

    /// Starts the drain of an active launch whose worker has left the pool, is shutting down by
    /// itself, or was drained by an operator.
    fn notice_departure(&mut self, now: Instant) -> Option<Event> {
        let Some(worker) = &self.worker else {
            if self.has_joined {
                return Some(self.drain_as_lost("it has exited".into(), now));
            }
            return None;
        };
        if worker.condition.state == WorkerState::Draining {
            return Some(self.drain_as_lost(self.worker_reason().into(), now));
        }
        if worker.drained {
            let phase = LaunchPhase::Draining(DrainReason::Unwanted);
            self.enter(phase, "an operator has drained it", now);
            let text = "will be stopped, since an operator has drained it";
            return Some(Event::Warning(text.into()));
        }
        None
    }

    fn advance_starting(
        &mut self,
        kind: StartKind,
        start_timeout: Duration,
        now: Instant,
    ) -> Option<Event> {
        let took = now - self.phase_since;
        if self.worker_state() == Some(WorkerState::Ready) {
            self.enter(LaunchPhase::Serving, "", now);
            return Some(Event::Ready { kind, took });
        }
        if took >= start_timeout {
            let why = format!(
                "it was not ready within start_timeout ({start_timeout:?}): {}",
                self.worker_reason()
            );
            return Some(self.drain_as_lost(why, now));
        }
        None
    }

    fn advance_serving(&mut self, unhealthy_timeout: Duration, now: Instant) -> Option<Event> {
        if let Some(since) = self.unhealthy_since
            && now - since >= unhealthy_timeout
        {
            let why = format!(
                "it was unhealthy for {unhealthy_timeout:?}: {}",
                self.worker_reason()
            );
            return Some(self.drain_as_lost(why, now));
        }
        // In a rolling update, a successor that cannot serve must not take over from one that can.
        // The errors of a new definition are left to `rollout`, which allows for clients' mistakes.
        let is_successor = self.replaces.is_some() && !self.has_yet_to_pass;
        if is_successor && self.only_fails() && now - self.phase_since >= SEEN_TO_WORK_AFTER {
            let why = "it passes its probes, but every request on it has failed";
            return Some(self.drain_as_lost(why.into(), now));
        }
        None
    }

    /// Stops the worker once it is empty, or at `drain_timeout`. A worker that is to become a spare
    /// is suspended instead, if it is empty and healthy.
    fn advance_draining(
        &mut self,
        reason: DrainReason,
        drain_timeout: Duration,
        now: Instant,
    ) -> Option<Event> {
        let open = match &self.worker {
            None => 0,
            Some(worker) if worker.retired => worker.open,
            // Until the pool has retired the worker (taken it out of routing), it may get more
            // requests.
            Some(_) => return None,
        };
        if open > 0 && now - self.phase_since < drain_timeout {
            return None;
        }
        let next_phase = if reason == DrainReason::BecomingSpare && open == 0 && self.is_healthy() {
            LaunchPhase::Suspending
        } else {
            LaunchPhase::Stopping
        };
        let why = std::mem::take(&mut self.phase_reason);
        self.enter(next_phase, why, now);
        if open == 0 {
            return None;
        }
        Some(Event::Warning(format!(
            "is at its drain_timeout; cutting {open} open request(s)"
        )))
    }

    /// Gives up on the launch, but lets any requests that it still has finish.
    pub fn drain_as_lost(&mut self, why: String, now: Instant) -> Event {
        self.give_up(LaunchPhase::Draining(DrainReason::Unwanted), why, now)
    }

    fn worker_state(&self) -> Option<WorkerState> {
        self.worker.as_ref().map(|worker| worker.condition.state)
    }

    /// Returns why the worker is in its state, in words.
    fn worker_reason(&self) -> &str {
        match &self.worker {
            Some(worker) => &worker.condition.reason,
            None => "its sidecar has not joined",
        }
    }
}

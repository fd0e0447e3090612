//! One launched worker, from the order to start it until its provider has confirmed that it is gone.

use std::time::{Duration, Instant};

use super::record::next_pause;
use crate::{
    config::Scaling,
    protocol::{ids::LaunchId, status::WorkerState},
    scaling::WorkerSnapshot,
};

/// An unhealthy worker still counts as capacity for this long, since most are back sooner than a new one could start.
const BLIP: Duration = Duration::from_secs(10);
/// An engine that crashes on its first requests has done so by then.
const PROVEN_AFTER: Duration = Duration::from_secs(10);
/// How long the workers of a restarted gateway get to join it again.
pub const REJOIN: Duration = Duration::from_secs(5);

/// What is asked of a provider.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Call {
    Start,
    Resume,
    Suspend,
    Stop,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum CallFailure {
    /// Nothing was made.
    #[error("{0}")]
    Refused(String),
    /// Something may have been.
    #[error("{0}")]
    InDoubt(String),
}

/// How a provider lists a launch.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Presence {
    Running,
    /// It runs, but the provider's own template for it has changed.
    Outdated,
    Stopped,
    Exited,
    /// It will never serve again, for this reason.
    Failed(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Starting(Origin),
    Serving,
    Draining(DrainReason),
    Suspending,
    /// A spare.
    Stopped,
    Stopping,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Fresh,
    Resumed,
    /// From before the gateway's start.
    Adopted,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DrainReason {
    /// Both of these go back to work if demand returns.
    Spare,
    Surplus,
    Unwanted,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Event {
    Started(Origin, Duration),
    /// `ready_for` is `None` if it never was ready.
    Lost {
        why: String,
        ready_for: Option<Duration>,
    },
    Note(String),
    Gone,
}

#[derive(Debug)]
pub struct Launch {
    /// `None` if its group has left the config.
    pub group: Option<usize>,
    pub site: usize,
    pub price: f64,
    pub cold_price: f64,
    pub capacity: f64,
    pub is_outdated: bool,
    /// The outdated worker that goes once this one has proved itself.
    pub replaces: Option<LaunchId>,
    pub phase: Phase,
    pub since: Instant,
    pub ordered: Instant,
    /// Why it is in its phase.
    pub why: String,
    /// It failed, so its last output is of interest.
    pub is_blamed: bool,
    /// Its provider has said that it is on its way.
    pub is_confirmed: bool,
    pub sighting: Option<WorkerSnapshot>,
    was_sighted: bool,
    unhealthy_since: Option<Instant>,
    was_listed: bool,
    /// The call that is under way, or else when the last one ended. A list from before that says nothing.
    calling: Result<Instant, Call>,
    due: Option<Instant>,
    pause: Option<Duration>,
}

impl Launch {
    pub fn new(group: Option<usize>, site: usize, price: f64, phase: Phase, now: Instant) -> Self {
        let mut launch = Self {
            group,
            site,
            price,
            cold_price: 0.0,
            capacity: 0.0,
            is_outdated: false,
            replaces: None,
            phase,
            since: now,
            ordered: now,
            why: String::new(),
            is_blamed: false,
            is_confirmed: false,
            sighting: None,
            was_sighted: false,
            unhealthy_since: None,
            was_listed: false,
            calling: Ok(now),
            due: None,
            pause: None,
        };
        launch.enter(phase, "", now);
        launch
    }

    pub fn enter(&mut self, phase: Phase, why: impl Into<String>, now: Instant) {
        (self.phase, self.since, self.why, self.pause) = (phase, now, why.into(), None);
        let needs_call = matches!(
            phase,
            Phase::Starting(Origin::Fresh | Origin::Resumed) | Phase::Suspending | Phase::Stopping
        );
        self.due = needs_call.then_some(now);
        if let Phase::Starting(_) = phase {
            (
                self.ordered,
                self.was_sighted,
                self.was_listed,
                self.is_confirmed,
            ) = (now, false, false, false);
        }
    }

    pub fn is_active(&self) -> bool {
        matches!(self.phase, Phase::Starting(_) | Phase::Serving)
    }

    /// Whether its capacity can be planned with.
    pub fn counts(&self, now: Instant) -> bool {
        self.is_active()
            && self.replaces.is_none()
            && self.unhealthy_since.is_none_or(|since| now - since < BLIP)
    }

    pub fn is_proven(&self, now: Instant) -> bool {
        self.phase == Phase::Serving
            && now - self.since >= PROVEN_AFTER
            && self.is_healthy()
            && !self.only_fails()
    }

    pub fn only_fails(&self) -> bool {
        self.sighting.as_ref().is_some_and(|seen| seen.only_fails)
    }

    pub fn cannot_be_stopped(&self) -> bool {
        self.pause.is_some()
    }

    /// A worker that is released while it is unhealthy has failed, or one that always hangs would be replaced forever.
    pub fn give_up_if_sick(&mut self, now: Instant) -> Option<Event> {
        self.unhealthy_since
            .filter(|_| self.phase == Phase::Serving && !self.counts(now))?;
        let why = format!(
            "it became unhealthy: {}",
            self.sighting.as_ref()?.condition.reason
        );
        Some(self.lose(Phase::Draining(DrainReason::Unwanted), why, now))
    }

    pub fn is_healthy(&self) -> bool {
        self.sighting
            .as_ref()
            .is_some_and(|seen| seen.condition.is_ready() && !seen.drained)
    }

    pub fn price_now(&self) -> f64 {
        if self.phase == Phase::Stopped {
            self.cold_price
        } else {
            self.price
        }
    }

    /// Takes in how the pool sees it.
    pub fn follow(
        &mut self,
        start_timeout: Duration,
        settings: &Scaling,
        now: Instant,
    ) -> Option<Event> {
        let (age, seen) = (now - self.since, self.sighting.as_ref());
        let (state, is_drained) = (
            seen.map(|seen| seen.condition.state),
            seen.is_some_and(|seen| seen.drained),
        );
        let reason = || seen.map_or("its sidecar has not joined", |seen| &seen.condition.reason);
        let is_sick = self.phase == Phase::Serving && state != Some(WorkerState::Ready);
        self.unhealthy_since = is_sick.then(|| self.unhealthy_since.unwrap_or(now));
        self.was_sighted |= seen.is_some();

        let why = match (self.phase, state) {
            (Phase::Starting(_) | Phase::Serving, None) if self.was_sighted => {
                "it has exited".into()
            }
            (Phase::Starting(_) | Phase::Serving, Some(WorkerState::Draining)) => reason().into(),
            (Phase::Starting(_) | Phase::Serving, _) if is_drained => {
                self.enter(
                    Phase::Draining(DrainReason::Unwanted),
                    "an operator has drained it",
                    now,
                );
                return Some(Event::Note(
                    "will be stopped, since an operator has drained it".into(),
                ));
            }
            (Phase::Starting(origin), Some(WorkerState::Ready)) => {
                self.enter(Phase::Serving, "", now);
                return Some(Event::Started(origin, age));
            }
            (Phase::Starting(_), _) if age >= start_timeout => {
                format!(
                    "it was not ready within start_timeout ({start_timeout:?}): {}",
                    reason()
                )
            }
            (Phase::Serving, _)
                if self
                    .unhealthy_since
                    .is_some_and(|at| now - at >= settings.unhealthy_timeout) =>
            {
                format!(
                    "it was unhealthy for {:?}: {}",
                    settings.unhealthy_timeout,
                    reason()
                )
            }
            (Phase::Serving, _)
                if self.replaces.is_some() && self.only_fails() && age >= PROVEN_AFTER =>
            {
                "it passes its probes, but every request on it has failed".into()
            }
            (Phase::Draining(fate), _) => {
                return self.drain(fate, age >= settings.drain_timeout, now);
            }
            _ => return None,
        };
        Some(self.lose(Phase::Draining(DrainReason::Unwanted), why, now))
    }

    fn drain(&mut self, fate: DrainReason, is_overdue: bool, now: Instant) -> Option<Event> {
        // Until the pool has retired it, it may get more.
        let open = self
            .sighting
            .as_ref()
            .map_or(Some(0), |seen| seen.retired.then_some(seen.open))?;
        if open > 0 && !is_overdue {
            return None;
        }
        let is_kept = fate == DrainReason::Spare && open == 0 && self.is_healthy();
        let why = std::mem::take(&mut self.why);
        self.enter(
            if is_kept {
                Phase::Suspending
            } else {
                Phase::Stopping
            },
            why,
            now,
        );
        (open > 0).then(|| {
            Event::Note(format!(
                "is at its drain_timeout; cutting {open} open request(s)"
            ))
        })
    }

    /// Takes in a list that its provider began at `asked`.
    pub fn listed(
        &mut self,
        presence: Option<&Presence>,
        asked: Instant,
        now: Instant,
    ) -> Option<Event> {
        self.calling.ok().filter(|answered| {
            asked >= *answered && (self.due.is_none() || self.pause.is_some())
        })?;
        // A worker that reports is better proof than a list.
        let is_heard = self.sighting.as_ref().is_some_and(|seen| !seen.silent);
        let why = match (self.phase, presence) {
            (Phase::Stopping, None) if !is_heard => return Some(Event::Gone),
            (Phase::Stopping | Phase::Suspending, _)
            | (Phase::Stopped, Some(Presence::Stopped)) => return None,
            (Phase::Stopped, Some(Presence::Running)) => {
                self.enter(Phase::Suspending, "it is a spare", now);
                return None;
            }
            (_, Some(presence @ (Presence::Running | Presence::Outdated))) => {
                self.was_listed = true;
                self.is_outdated |= *presence == Presence::Outdated;
                return None;
            }
            (_, Some(Presence::Failed(why))) => why,
            (_, Some(Presence::Exited)) if !self.is_healthy() => "it has exited",
            _ if is_heard => return None,
            (Phase::Starting(Origin::Adopted), Some(Presence::Stopped)) => {
                self.enter(Phase::Stopped, "it is a spare", now);
                return None;
            }
            (Phase::Starting(Origin::Adopted), _) if now - self.since < REJOIN => return None,
            // A cloud's list may lag behind its own answer.
            (Phase::Starting(Origin::Fresh), None) | (Phase::Starting(Origin::Resumed), _)
                if !self.was_listed =>
            {
                return None;
            }
            (_, Some(_)) => "its provider has stopped it",
            (_, None) => "its provider no longer lists it",
        };
        Some(self.lose(Phase::Stopping, why.into(), now))
    }

    /// The call to make now, if any.
    pub fn next_call(&mut self, now: Instant) -> Option<Call> {
        self.due
            .take_if(|due| *due <= now && self.calling.is_ok())?;
        let call = match self.phase {
            Phase::Starting(Origin::Fresh) => Call::Start,
            Phase::Starting(_) => Call::Resume,
            Phase::Suspending => Call::Suspend,
            _ => Call::Stop,
        };
        self.calling = Err(call);
        Some(call)
    }

    pub fn call_under_way(&self) -> Option<Call> {
        self.calling.err()
    }

    pub fn answered(&mut self, result: Result<(), CallFailure>, now: Instant) -> Option<Event> {
        let call = std::mem::replace(&mut self.calling, Ok(now)).err()?;
        self.is_confirmed |= matches!(call, Call::Start | Call::Resume) && result.is_ok();
        match (call, result) {
            (Call::Stop, Ok(())) => Some(Event::Gone),
            (Call::Stop, Err(failure)) => {
                let pause = next_pause(self.pause);
                (self.pause, self.due, self.why) = (
                    Some(pause),
                    Some(now + pause),
                    format!("stopping it failed: {failure}"),
                );
                Some(Event::Note(format!(
                    "could not be stopped, and is tried again in {pause:?}: {failure}"
                )))
            }
            (Call::Suspend, Ok(())) if self.phase == Phase::Suspending => {
                self.enter(Phase::Stopped, "it is a spare", now);
                None
            }
            (Call::Suspend, Err(failure)) => {
                let why = format!("suspending it failed: {failure}");
                self.enter(Phase::Stopping, why.clone(), now);
                Some(Event::Lost {
                    why,
                    ready_for: None,
                })
            }
            (_, Err(failure)) if matches!(self.phase, Phase::Starting(_)) => {
                Some(self.lose(Phase::Stopping, failure.to_string(), now))
            }
            _ => None,
        }
    }

    fn lose(&mut self, next: Phase, why: String, now: Instant) -> Event {
        let event = match self.phase {
            Phase::Starting(Origin::Adopted) | Phase::Draining(_) | Phase::Stopped
                if next == Phase::Stopping =>
            {
                Event::Note(format!("is cleaned up: {why}"))
            }
            phase => Event::Lost {
                why: why.clone(),
                ready_for: (phase == Phase::Serving)
                    .then(|| self.unhealthy_since.unwrap_or(now) - self.since),
            },
        };
        self.enter(next, why, now);
        event
    }
}

//! A circuit breaker for one worker, which judges it by its real requests.
//!
//! A worker can pass every probe and still fail, hang or crawl on real requests. The breaker finds
//! a [`Fault`] when five requests in a row fail, when a moving average of its failure rate reaches
//! 50%, when the worker reports a hang, or when it has become far slower (see [`super::slowdown`]).
//! A refusal for lack of room is no failure, and nor is a client's mistake or hang-up. The pool
//! then decides on ejection (see [`super::ejection`]).
//!
//! An ejected worker stays in the pool, but gets no requests. After a backoff it is asked for a
//! trial, which is a one-token request to its own engine, and passing that readmits it. The backoff
//! doubles with each failed trial and with each ejection soon after a readmission, so that a
//! flapping worker stays out longer.
//!
//! For example, a worker that hangs is tried after 1 s, and then after 2, 4, 8, 16, 28 and 28 s. If
//! it then passes and hangs again 5 s later, its next trial is 28 s away. Only after a minute in
//! service does the backoff start at 1 s again. A worker that is ejected as slow waits at least 9 s
//! for its first trial.
//!
//! The breaker also keeps error rates (see [`super::failures`]), by which the `balanced` and
//! `cheapest` policies avoid a worker that is not ejected. A refusal because the worker's own queue
//! is full does not count in them.

use std::time::{Duration, Instant};

use super::{
    failures::{Failures, Finding, NO_KEY},
    slowdown::SlowdownDetector,
};
use crate::{
    protocol::control::{FinishedRequest, Outcome},
    request::RequestKind,
    text::excerpt,
};

/// Time from an ejection to the first trial.
const MIN_BACKOFF: Duration = Duration::from_secs(1);
/// Longest time between trials. With a second for the worker to be told, it stays under 30 s.
const MAX_BACKOFF: Duration = Duration::from_secs(28);
/// Time in service after which the backoff starts again from [`MIN_BACKOFF`].
const BACKOFF_RESET_AFTER: Duration = Duration::from_secs(60);
/// Characters to which a worker's error message is cut for the reason of an ejection.
const MAX_ERROR_LEN: usize = 300;

/// A reason to eject a worker.
#[derive(Debug, Clone, PartialEq)]
pub enum Fault {
    /// The engine has stopped making tokens. The value is the error message.
    Hung(String),
    /// Too many requests fail. The value is the last error message.
    Failing(String),
    /// Tokens take far longer than usual. The value is how many times as long.
    Slow(f64),
}

#[derive(Debug, Clone, Default)]
pub struct Breaker {
    pub failures: Failures,
    pub slowdown: SlowdownDetector,
    /// `Some` while the worker is ejected.
    ejection: Option<Ejection>,
    /// The present time between trials. It outlasts an ejection, so that the next can double it.
    backoff: Duration,
    readmitted_at: Option<Instant>,
    /// Whether a trial is to show if one key's failures are the worker's own fault.
    awaits_confirming_trial: bool,
}

#[derive(Debug, Clone)]
struct Ejection {
    reason: String,
    next_trial_at: Instant,
}

impl Breaker {
    pub fn is_ejected(&self) -> bool {
        self.ejection.is_some()
    }

    /// Returns why the worker is ejected, or `None` if it is not.
    pub fn ejection_reason(&self) -> Option<&str> {
        Some(&self.ejection.as_ref()?.reason)
    }

    /// Tells whether the worker should now make a trial.
    pub fn wants_trial(&self, now: Instant) -> bool {
        match &self.ejection {
            Some(ejection) => now >= ejection.next_trial_at,
            None => self.awaits_confirming_trial,
        }
    }

    /// Asks a worker in service for a trial, whose failure will count like that of a second key.
    pub fn ask_for_confirming_trial(&mut self) {
        self.awaits_confirming_trial = true;
    }

    /// Records a finished request or trial, and returns the fault that it shows, if any. On an
    /// ejected worker, a trial's result readmits the worker or schedules its next trial.
    pub fn record_finished(&mut self, finished: &FinishedRequest, now: Instant) -> Option<Fault> {
        let is_trial = RequestKind::of_issuer(&finished.issuer) == RequestKind::Trial;
        if self.is_ejected() {
            // Other requests date from before the ejection, and prove nothing.
            if is_trial {
                self.record_trial(finished, now);
            }
            return None;
        }
        let error = || {
            let message = finished.error.as_deref().unwrap_or("no reason given");
            excerpt(message, MAX_ERROR_LEN)
        };
        let is_confirming = is_trial && std::mem::take(&mut self.awaits_confirming_trial);
        let finding = match finished.outcome {
            Outcome::Completed => Finding::Success,
            // Any other trial of a worker in service ejects it only by finding a hang.
            Outcome::Failed if !is_trial || is_confirming => Finding::Failure,
            _ if finished.error.is_some() => Finding::Error,
            Outcome::Stalled => Finding::Error,
            _ => return None,
        };
        if !is_trial {
            self.failures.record(&finished.key, finding, now);
        } else if finding != Finding::Success {
            self.failures.record(&NO_KEY.into(), finding, now);
        }
        if finished.outcome == Outcome::Stalled {
            return Some(Fault::Hung(error()));
        }
        let is_fault = self.failures.is_fault() || self.failures.is_fault_for(&finished.key);
        (finding == Finding::Failure && is_fault).then(|| Fault::Failing(error()))
    }

    /// Records that the gateway could not get a request through to a sidecar, and returns the
    /// fault that this shows, if any.
    pub fn record_connection_failure(&mut self, error: String, now: Instant) -> Option<Fault> {
        self.failures.record(&NO_KEY.into(), Finding::Failure, now);
        self.failures.is_fault().then_some(Fault::Failing(error))
    }

    /// Ejects the worker, and schedules its first trial.
    pub fn eject(&mut self, fault: &Fault, now: Instant) {
        let was_just_readmitted = self
            .readmitted_at
            .is_some_and(|at| now.saturating_duration_since(at) < BACKOFF_RESET_AFTER);
        if was_just_readmitted {
            self.double_backoff();
        } else {
            self.backoff = MIN_BACKOFF;
        }
        // One token cannot show a speed, so a slow worker will pass its trial. Keep it out for at
        // least 9 s first.
        if matches!(fault, Fault::Slow(_)) {
            self.backoff = self.backoff.max(MAX_BACKOFF / 3);
        }
        let reason = match fault {
            Fault::Hung(error) => format!("ejected as hung: {error}"),
            Fault::Failing(error) => {
                format!("ejected for failing requests, the last with: {error}")
            }
            Fault::Slow(factor) => {
                format!("ejected as slow: tokens take {factor:.0} times as long as they did")
            }
        };
        self.awaits_confirming_trial = false;
        self.ejection = Some(Ejection {
            reason,
            next_trial_at: now + self.backoff,
        });
    }

    /// Puts the worker back in service with a clean record. Its backoff and usual speed are kept.
    pub fn readmit(&mut self, now: Instant) {
        self.ejection = None;
        self.readmitted_at = Some(now);
        self.failures = Failures::default();
        self.slowdown.forget_slow_requests();
    }

    /// Readmits an ejected worker that has passed a trial, or schedules its next trial.
    fn record_trial(&mut self, trial: &FinishedRequest, now: Instant) {
        match trial.outcome {
            Outcome::Completed => self.readmit(now),
            // An engine that has no route for the trial can never pass it. It gets real requests
            // again, but only after the longest backoff.
            Outcome::Invalid if self.backoff == MAX_BACKOFF => self.readmit(now),
            Outcome::Failed | Outcome::Stalled | Outcome::Refused | Outcome::Invalid => {
                self.double_backoff();
                // The backoff counts from the start of the trial.
                let trial_time = Duration::from_micros(trial.measurement.ran_us);
                if let Some(ejection) = &mut self.ejection {
                    ejection.next_trial_at = now + self.backoff.saturating_sub(trial_time);
                }
            }
            Outcome::Cancelled => {}
        }
    }

    fn double_backoff(&mut self) {
        self.backoff = (self.backoff * 2).min(MAX_BACKOFF);
    }
}

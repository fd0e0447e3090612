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
//! The breaker also keeps an error rate, by which the `balanced` and `cheapest` policies avoid a
//! worker that is not ejected. It counts every error for which the worker may be to blame, such as
//! its engine's refusal or a 404. A refusal because the worker's own queue is full does
//! not count.

use std::time::{Duration, Instant};

use super::slowdown::SlowdownDetector;
use crate::{
    protocol::control::{FinishedRequest, Measurement, Outcome},
    request::RequestKind,
    speed::Speed,
    text::excerpt,
};

/// Number of failures in a row that is a fault.
const MAX_CONSECUTIVE_FAILURES: u32 = 5;
/// Failure rate that is a fault. It catches a worker that fails often, but not often in a row.
const MAX_FAILURE_RATE: f64 = 0.5;
/// Weight of each request in the failure rate. The last twenty then make up four fifths of it.
const FAILURE_RATE_STEP: f64 = 0.08;
/// Weight of each request in the error rate. It is high, so that routing reacts before ejection.
const ERROR_RATE_STEP: f64 = 0.2;
/// Time in which the error rate halves by itself. A worker that routing avoids gets no requests
/// with which to lower it.
const ERROR_RATE_HALF_LIFE: Duration = Duration::from_secs(10);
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
    consecutive_failures: u32,
    /// Moving average of the share of requests that failed. It decides on ejection.
    failure_rate: f64,
    /// Moving average of the share of requests with an error, refusals by the engine included. It
    /// steers routing.
    error_rate: Option<ErrorRate>,
    slowdown: SlowdownDetector,
    /// `Some` while the worker is ejected.
    ejection: Option<Ejection>,
    /// The present time between trials. It outlasts an ejection, so that the next can double it.
    backoff: Duration,
    readmitted_at: Option<Instant>,
}

/// An error rate, as it was when it last changed.
#[derive(Debug, Clone, Copy)]
struct ErrorRate {
    value: f64,
    updated_at: Instant,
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

    /// Tells whether the worker is ejected and its next trial is due.
    pub fn wants_trial(&self, now: Instant) -> bool {
        self.ejection
            .as_ref()
            .is_some_and(|ejection| now >= ejection.next_trial_at)
    }

    /// Tells whether this worker's recent requests show no sign of another worker's `fault`. A hang
    /// always counts as the other worker's own.
    pub fn shows_no_sign_of(&self, fault: &Fault) -> bool {
        match fault {
            Fault::Hung(_) => true,
            Fault::Failing(_) => {
                self.consecutive_failures == 0 && self.failure_rate < MAX_FAILURE_RATE / 2.0
            }
            Fault::Slow(_) => !self.slowdown.last_request_was_slow(),
        }
    }

    /// Returns the share of the worker's recent requests that ended in an error for which it may be
    /// to blame, from 0 to 1. The share also fades with time.
    pub fn error_rate(&self, now: Instant) -> f64 {
        let Some(rate) = self.error_rate else {
            return 0.0;
        };
        let age = now.saturating_duration_since(rate.updated_at);
        rate.value * 0.5f64.powf(age.div_duration_f64(ERROR_RATE_HALF_LIFE))
    }

    /// Records a finished request or trial, and returns the fault that it shows, if any. On an
    /// ejected worker, a trial's result readmits the worker or schedules its next trial.
    pub fn record_finished(&mut self, finished: &FinishedRequest, now: Instant) -> Option<Fault> {
        if finished.error.is_some() {
            self.move_error_rate_toward(1.0, now);
        } else if finished.outcome == Outcome::Completed {
            self.move_error_rate_toward(0.0, now);
        }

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
        match finished.outcome {
            Outcome::Stalled => Some(Fault::Hung(error())),
            // A worker in service sends itself a trial only to find out whether it has hung.
            _ if is_trial => None,
            Outcome::Failed => self.count_failure(error()),
            Outcome::Completed => {
                self.consecutive_failures = 0;
                self.failure_rate *= 1.0 - FAILURE_RATE_STEP;
                None
            }
            Outcome::Cancelled | Outcome::Invalid | Outcome::Refused => None,
        }
    }

    /// Records that the gateway could not get a request through to a sidecar, and returns the
    /// fault that this shows, if any.
    pub fn record_connection_failure(&mut self, error: String, now: Instant) -> Option<Fault> {
        self.move_error_rate_toward(1.0, now);
        self.count_failure(error)
    }

    /// Records a completed request's step time (seconds per output token), and returns a fault if
    /// the worker has become far slower. `learned` is the worker's speed, with that request
    /// included.
    pub fn record_step_time(
        &mut self,
        step_time: f64,
        measurement: &Measurement,
        learned: Speed,
        now: Instant,
    ) -> Option<Fault> {
        let slowdown = self.slowdown.observe(step_time, measurement, learned, now);
        slowdown.map(Fault::Slow)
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
        self.ejection = Some(Ejection {
            reason,
            next_trial_at: now + self.backoff,
        });
    }

    /// Puts the worker back in service with a clean record. Its backoff and usual speed are kept.
    pub fn readmit(&mut self, now: Instant) {
        self.ejection = None;
        self.readmitted_at = Some(now);
        self.consecutive_failures = 0;
        self.failure_rate = 0.0;
        self.error_rate = None;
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

    fn count_failure(&mut self, error: String) -> Option<Fault> {
        self.consecutive_failures += 1;
        self.failure_rate += (1.0 - self.failure_rate) * FAILURE_RATE_STEP;
        let is_fault = self.consecutive_failures >= MAX_CONSECUTIVE_FAILURES
            || self.failure_rate >= MAX_FAILURE_RATE;
        is_fault.then_some(Fault::Failing(error))
    }

    /// Adds one request to the error rate. `sample` is 1 for an error and 0 for a success.
    fn move_error_rate_toward(&mut self, sample: f64, now: Instant) {
        let current = self.error_rate(now);
        self.error_rate = Some(ErrorRate {
            value: current + (sample - current) * ERROR_RATE_STEP,
            updated_at: now,
        });
    }

    fn double_backoff(&mut self) {
        self.backoff = (self.backoff * 2).min(MAX_BACKOFF);
    }
}

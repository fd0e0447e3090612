//! A worker's health as its real traffic shows it: failures, hangs and slowness that a probe does not see.

use std::time::{Duration, Instant};

use crate::{
    protocol::control::{FinishedRequest, Measure, Outcome, TRIAL},
    speed::Speed,
    text::excerpt,
};

const FAILURES_IN_A_ROW: u32 = 5;
/// Each request moves the failure rate by this share, so half of some twenty have to fail.
const RATE_STEP: f64 = 0.08;
const MAX_FAILURE_RATE: f64 = 0.5;
const RELUCTANCE_STEP: f64 = 0.2;
const RELUCTANCE_HALF_LIFE: Duration = Duration::from_secs(10);
/// Far slower is this many times the usual time per token, and this much more, for this many requests in a row.
const SLOWDOWN: f64 = 4.0;
const MIN_SLOWDOWN_SECONDS: f64 = 0.02;
const SLOW_IN_A_ROW: u32 = 3;
/// How many requests it takes to know what is usual.
const USUAL_SAMPLES: u32 = 8;
const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// With a second for the worker to hear of it, trials are under 30 s apart.
const LONGEST_PAUSE: Duration = Duration::from_secs(28);
/// Passing a trial does not reset the pause. Staying in for this long does.
const FORGIVEN_AFTER: Duration = Duration::from_secs(60);

/// A reason to eject a worker.
#[derive(Debug, Clone, PartialEq)]
pub enum Fault {
    Hung(String),
    Failing(String),
    Slow(f64),
}

#[derive(Debug, Default)]
pub struct Breaker {
    failures: u32,
    failure_rate: f64,
    /// The share of its last requests that it turned away or failed, and when that last changed.
    reluctance: Option<(f64, Instant)>,
    slow_requests: u32,
    last_slow: Option<Instant>,
    usual: Option<Usual>,
    ejection: Option<Ejection>,
    pause: Duration,
    returned: Option<Instant>,
}

/// The speed of a worker while it was well. It follows the learned speed slowly.
#[derive(Debug)]
struct Usual {
    speed: Speed,
    largest_batch: f64,
    samples: u32,
}

#[derive(Debug)]
struct Ejection {
    reason: String,
    next_trial: Instant,
}

impl Breaker {
    /// Why the worker is out, if it is.
    pub fn ejected(&self) -> Option<&str> {
        self.ejection
            .as_ref()
            .map(|ejection| ejection.reason.as_str())
    }

    pub fn wants_trial(&self, now: Instant) -> bool {
        self.ejection
            .as_ref()
            .is_some_and(|ejection| now >= ejection.next_trial)
    }

    /// Whether its last request was free of this kind of fault. A hang is never shared out of sympathy.
    pub fn is_free_of(&self, fault: &Fault) -> bool {
        match fault {
            Fault::Hung(_) => true,
            Fault::Failing(_) => self.failures == 0 && self.failure_rate < MAX_FAILURE_RATE / 2.0,
            Fault::Slow(_) => self.slow_requests == 0,
        }
    }

    /// It fades by itself, since a worker that is avoided gets no chance to lower it.
    pub fn reluctance(&self, now: Instant) -> f64 {
        self.reluctance.map_or(0.0, |(share, at)| {
            share
                * 0.5f64.powf(
                    now.saturating_duration_since(at)
                        .div_duration_f64(RELUCTANCE_HALF_LIFE),
                )
        })
    }

    /// Takes in a finished request, and returns what it proves. A client's mistake, or its leaving, proves nothing.
    pub fn hear(&mut self, done: &FinishedRequest, now: Instant) -> Option<Fault> {
        let error = || excerpt(done.error.as_deref().unwrap_or("no reason given"), 300);
        let is_trial = *done.issuer == *TRIAL;
        if done.error.is_some() || done.outcome == Outcome::Completed {
            self.note_answer(done.error.is_some(), now);
        }
        match (done.outcome, &mut self.ejection) {
            (Outcome::Completed, Some(_)) if is_trial => self.readmit(now),
            // A worker that has no route for the trial can never pass it, so it gets real requests again, but late.
            (Outcome::Invalid, Some(_)) if is_trial && self.pause == LONGEST_PAUSE => {
                self.readmit(now)
            }
            (
                Outcome::Failed | Outcome::Stalled | Outcome::Refused | Outcome::Invalid,
                Some(ejection),
            ) if is_trial => {
                self.pause = (self.pause * 2).min(LONGEST_PAUSE);
                ejection.next_trial = now
                    + self
                        .pause
                        .saturating_sub(Duration::from_micros(done.measure.ran_us));
            }
            (Outcome::Stalled, None) => return Some(Fault::Hung(error())),
            (_, Some(_)) => {}
            _ if is_trial => {}
            (Outcome::Completed, None) => {
                (self.failures, self.failure_rate) = (0, self.failure_rate * (1.0 - RATE_STEP))
            }
            (Outcome::Failed, None) => return self.fail(error()),
            (Outcome::Cancelled | Outcome::Invalid | Outcome::Refused, None) => {}
        }
        None
    }

    pub fn note_answer(&mut self, is_bad: bool, now: Instant) {
        let share = self.reluctance(now);
        self.reluctance = Some((
            share + (f64::from(u8::from(is_bad)) - share) * RELUCTANCE_STEP,
            now,
        ));
    }

    pub fn fail(&mut self, error: String) -> Option<Fault> {
        self.failures += 1;
        self.failure_rate += (1.0 - self.failure_rate) * RATE_STEP;
        (self.failures >= FAILURES_IN_A_ROW || self.failure_rate >= MAX_FAILURE_RATE)
            .then_some(Fault::Failing(error))
    }

    /// Takes in a request's seconds per token. `learned` is the worker's speed with that request.
    pub fn time(
        &mut self,
        step: f64,
        measure: &Measure,
        learned: Speed,
        now: Instant,
    ) -> Option<Fault> {
        let batch = f64::from(measure.batch);
        let usual = self.usual.get_or_insert(Usual {
            speed: learned,
            largest_batch: batch.max(1.0),
            samples: 0,
        });
        // Beyond the batches that it has been seen at, the worst is that requests simply take turns.
        let expected = usual.speed.step(batch.min(usual.largest_batch))
            * (batch / usual.largest_batch).max(1.0);
        if usual.samples >= USUAL_SAMPLES
            && step > (expected * SLOWDOWN).max(expected + MIN_SLOWDOWN_SECONDS)
        {
            // Requests that ran side by side may have shared one pause, so they count once.
            if self.last_slow.is_some_and(|at| {
                now.saturating_duration_since(at) < Duration::from_micros(measure.ran_us)
            }) {
                return None;
            }
            (self.slow_requests, self.last_slow) = (self.slow_requests + 1, Some(now));
            // What lasts becomes usual, so a worker that stays slower is let back in as a slow one.
            usual.speed = usual.speed.toward(learned, 0.03);
            return (self.slow_requests >= SLOW_IN_A_ROW).then_some(Fault::Slow(step / expected));
        }
        self.slow_requests = 0;
        usual.samples = usual.samples.saturating_add(1);
        usual.speed = usual
            .speed
            .toward(learned, f64::from(usual.samples).recip().max(0.05));
        usual.largest_batch = usual.largest_batch.max(batch);
        None
    }

    pub fn eject(&mut self, fault: &Fault, now: Instant) {
        let relapsed = self
            .returned
            .is_some_and(|at| now.saturating_duration_since(at) < FORGIVEN_AFTER);
        self.pause = if relapsed {
            (self.pause * 2).min(LONGEST_PAUSE)
        } else {
            FIRST_PAUSE
        };
        let reason = match fault {
            Fault::Hung(error) => format!("ejected as hung: {error}"),
            Fault::Failing(error) => {
                format!("ejected for failing requests, the last with: {error}")
            }
            Fault::Slow(factor) => {
                format!("ejected as slow: tokens take {factor:.0} times as long as they did")
            }
        };
        // One token cannot show a speed, so a slow worker would pass its trial at once.
        self.pause = if matches!(fault, Fault::Slow(_)) {
            self.pause.max(LONGEST_PAUSE / 3)
        } else {
            self.pause
        };
        self.ejection = Some(Ejection {
            reason,
            next_trial: now + self.pause,
        });
    }

    pub fn readmit(&mut self, now: Instant) {
        *self = Self {
            usual: self.usual.take(),
            pause: self.pause,
            returned: Some(now),
            ..Self::default()
        };
    }
}

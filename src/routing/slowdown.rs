//! Detects that a worker has become far slower than it usually is.
//!
//! A worker that has always been slow is no problem, since routing allows for its speed. So each
//! worker is compared only with its own baseline. A request is slow if its *step time* (the time
//! per output token) is over four times the usual one, and also over 20 ms longer. Three slow
//! requests in a row that did not overlap are a *fault*: a reason to take the worker out of
//! service. For a worker that usually takes 10 ms a token the threshold is 40 ms, and for a worker
//! at 2 ms it is 22 ms. Nothing is judged until the baseline has eight requests. A request is left
//! out altogether unless `SpeedLearner::learn` finds its step time reliable. So is a slow
//! one whose prompt is far longer than any before it, since each step reads the whole context.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{protocol::control::Measurement, speed::Speed};

/// A request is slow only if its step time is over this many times the usual one.
const SLOW_FACTOR: f64 = 4.0;
/// A request is slow only if its step time is also this many seconds over the usual one. On a very
/// fast engine, mere noise could otherwise reach the factor.
const MIN_SLOW_EXCESS_SECONDS: f64 = 0.02;
/// Number of slow requests in a row that is a fault.
const MAX_CONSECUTIVE_SLOW: u32 = 3;
/// Number of requests that the baseline needs before any request is judged by it.
const MIN_BASELINE_SAMPLES: u32 = 8;
/// Least share of the way that the baseline moves to the learned speed with a normal request.
const BASELINE_STEP: f64 = 0.05;
/// Share of the way that the baseline moves with a slow request. A lasting slowdown thus becomes
/// the baseline, and the worker ends up in the pool as a slow worker.
const BASELINE_STEP_WHEN_SLOW: f64 = 0.03;
/// A prompt of up to this many tokens is too short to make steps slow.
const MAX_SHORT_PROMPT_TOKENS: u32 = 8192;

#[derive(Debug, Clone, Default)]
pub struct SlowdownDetector {
    baseline: Option<Baseline>,
    consecutive_slow: u32,
    /// When the last request that was counted as slow finished.
    last_slow_at: Option<Instant>,
    /// The API keys of the slow requests in a row. Two are enough to know.
    slow_keys: Vec<Arc<str>>,
}

/// A worker's usual speed. It follows the learned speed with a lag, so that a sudden change shows.
#[derive(Debug, Clone)]
struct Baseline {
    speed: Speed,
    /// The largest mean batch size among the normal requests so far.
    largest_batch: f64,
    /// The longest prompt among the normal requests so far, in tokens.
    longest_prompt: u32,
    /// Number of normal requests so far.
    samples: u32,
}

impl Baseline {
    /// Returns the usual seconds per step at a batch size. Beyond the largest batch seen, it
    /// assumes the worst: that the extra requests simply take turns.
    fn step_time(&self, batch: f64) -> f64 {
        let turns = (batch / self.largest_batch).max(1.0);
        self.speed.step_time(batch.min(self.largest_batch)) * turns
    }
}

impl SlowdownDetector {
    pub fn last_request_was_slow(&self) -> bool {
        self.consecutive_slow > 0
    }

    /// Returns the key of the latest slow requests, if they all had the same.
    pub fn only_slow_key(&self) -> Option<&str> {
        match self.slow_keys.as_slice() {
            [key] => Some(key),
            _ => None,
        }
    }

    /// Starts the count of slow requests again, and keeps the baseline.
    pub fn forget_slow_requests(&mut self) {
        self.consecutive_slow = 0;
        self.last_slow_at = None;
        self.slow_keys.clear();
    }

    /// Records a completed request's step time in seconds. If that makes a fault, returns how many
    /// times the usual step time it was. `learned` is the worker's speed, with that request
    /// included.
    pub fn observe(
        &mut self,
        key: &Arc<str>,
        step_time: f64,
        measurement: &Measurement,
        learned: Speed,
        now: Instant,
    ) -> Option<f64> {
        let batch = f64::from(measurement.mean_batch_size);
        let baseline = self.baseline.get_or_insert(Baseline {
            speed: learned,
            largest_batch: batch.max(1.0),
            longest_prompt: 0,
            samples: 0,
        });
        let usual = baseline.step_time(batch);
        let threshold = (usual * SLOW_FACTOR).max(usual + MIN_SLOW_EXCESS_SECONDS);
        let is_slow = baseline.samples >= MIN_BASELINE_SAMPLES && step_time > threshold;
        if !is_slow {
            self.consecutive_slow = 0;
            self.slow_keys.clear();
            baseline.longest_prompt = baseline.longest_prompt.max(measurement.prompt_tokens);
            baseline.samples = baseline.samples.saturating_add(1);
            let share = f64::from(baseline.samples).recip().max(BASELINE_STEP);
            baseline.speed = baseline.speed.blend(learned, share);
            baseline.largest_batch = baseline.largest_batch.max(batch);
            return None;
        }

        let usual_prompt = baseline
            .longest_prompt
            .saturating_mul(2)
            .max(MAX_SHORT_PROMPT_TOKENS);
        if measurement.prompt_tokens > usual_prompt {
            return None;
        }
        if self.slow_keys.len() < 2 && !self.slow_keys.contains(key) {
            self.slow_keys.push(key.clone());
        }

        // Requests that ran side by side may have shared one pause, so they count only once.
        let run_time = Duration::from_micros(measurement.ran_us);
        let overlaps_last_slow = self
            .last_slow_at
            .is_some_and(|at| now.saturating_duration_since(at) < run_time);
        if overlaps_last_slow {
            return None;
        }
        self.consecutive_slow += 1;
        self.last_slow_at = Some(now);
        baseline.speed = baseline.speed.blend(learned, BASELINE_STEP_WHEN_SLOW);
        (self.consecutive_slow >= MAX_CONSECUTIVE_SLOW).then_some(step_time / usual)
    }
}

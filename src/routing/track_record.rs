//! What a pool learns from each request that a worker finishes.
//!
//! Besides clients' requests, a worker finishes two kinds of its own. A *trial* is a one-token
//! request that shows whether its engine works, and a *benchmark* request measures its speed. A
//! *fault* is a reason to take the worker out of service, which its circuit breaker finds.

use std::{sync::Arc, time::Instant};

use super::{
    averages::PoolAverages,
    breaker::{Breaker, Fault},
    prefix_cache::{ExpectedHit, PrefixCache},
};
use crate::{
    protocol::{
        control::{FinishedRequest, Measurement, Outcome},
        ids::WorkerId,
    },
    request::RequestKind,
    slots::RecentKeys,
    speed::{Source, SpeedLearner},
};

/// How fast and how reliable one worker has been.
#[derive(Debug, Clone, Default)]
pub struct TrackRecord {
    pub speed: SpeedLearner,
    pub breaker: Breaker,
    /// Number of client requests that the worker has completed.
    pub completed: u64,
    /// Whether any request other than a trial has completed.
    has_succeeded: bool,
    failed_for: FailedFor,
}

/// Whose requests have failed on a worker or been ended as hung, trials aside.
#[derive(Debug, Clone, Default)]
enum FailedFor {
    #[default]
    Nobody,
    /// They were all of one API key, which may itself be the cause.
    OneKey(Arc<str>),
    /// They were of several keys, or the worker's own.
    Anybody,
}

impl TrackRecord {
    /// Tells whether requests have failed on the worker, and none has ever succeeded. One key's
    /// failures are not enough while `pool_keys` has others.
    pub fn has_only_failed(&self, pool_keys: &RecentKeys, now: Instant) -> bool {
        !self.has_succeeded
            && match &self.failed_for {
                FailedFor::Nobody => false,
                FailedFor::OneKey(key) => !pool_keys.has_other_than(key, now),
                FailedFor::Anybody => true,
            }
    }

    /// Learns from a request that `worker` has finished, and passes it on to the pool's prefix
    /// cache and averages. Returns the fault that the request shows, if any.
    pub fn record_finished(
        &mut self,
        worker: &WorkerId,
        finished: &FinishedRequest,
        expected_hit: Option<ExpectedHit>,
        prefix_cache: &mut PrefixCache,
        averages: &mut PoolAverages,
        now: Instant,
    ) -> Option<Fault> {
        let kind = RequestKind::of_issuer(&finished.issuer);
        // A worker that also generates text has its speed in tokens, which units would distort.
        let measurement = &if self.speed.is_in_tokens() {
            Measurement {
                units: 0,
                ..finished.measurement
            }
        } else {
            finished.measurement.with_units_as_output()
        };
        let is_completed = finished.outcome == Outcome::Completed;
        // A ticket that was spent on counting tokens took no slot, and shows nothing of the engine.
        if is_completed && *measurement == Measurement::default() {
            return None;
        }
        if kind != RequestKind::Trial {
            self.has_succeeded |= is_completed;
            if matches!(finished.outcome, Outcome::Failed | Outcome::Stalled) {
                self.failed_for = match &self.failed_for {
                    FailedFor::Nobody if kind == RequestKind::Client => {
                        FailedFor::OneKey(finished.key.clone())
                    }
                    FailedFor::OneKey(key) if *key == finished.key => {
                        FailedFor::OneKey(key.clone())
                    }
                    _ => FailedFor::Anybody,
                };
            }
        }
        // A benchmark request shows the worker's speed, but is not part of the pool's traffic.
        if kind == RequestKind::Benchmark {
            if is_completed {
                let cached_tokens = measurement.cached_tokens.unwrap_or(0);
                self.speed.learn(measurement, cached_tokens, now);
            }
            return None;
        }

        let fault = self.breaker.record_finished(finished, now);
        let expected_speed = self.speed.expected(averages.speed);
        // A request that was cancelled while it ran has used a slot, so the scaler has to count it.
        if finished.outcome == Outcome::Cancelled && measurement.ran_us > 0 {
            let cached_tokens = expected_hit.map_or(0, |hit| hit.cached_tokens);
            averages
                .traffic
                .record_finished(measurement, cached_tokens, expected_speed);
        }
        if !is_completed || kind == RequestKind::Trial {
            return fault;
        }

        self.completed += 1;
        let cached_tokens =
            prefix_cache.record_completed(worker, expected_hit, measurement, self.speed.measured());
        averages.record_completed(measurement, cached_tokens);
        averages
            .traffic
            .record_finished(measurement, cached_tokens, expected_speed);
        // The only fault that a completed request can show is slowness.
        let key = &finished.key;
        let source = Source {
            key,
            pool_speed: Some(averages.speed),
        };
        let step_time = self
            .speed
            .learn_from(source, measurement, cached_tokens, now)?;
        let learned = self.speed.measured()?;
        let slowdown = &mut self.breaker.slowdown;
        slowdown
            .observe(key, step_time, measurement, learned, now)
            .map(Fault::Slow)
    }
}

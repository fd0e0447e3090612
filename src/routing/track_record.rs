//! What a pool learns from each request that a worker finishes.
//!
//! Besides clients' requests, a worker finishes two kinds of its own. A *trial* is a one-token
//! request that shows whether its engine works, and a *benchmark* request measures its speed. A
//! *fault* is a reason to take the worker out of service, which its circuit breaker finds.

use std::time::Instant;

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
    speed::SpeedLearner,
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
    /// Whether any request other than a trial has failed or been ended as hung.
    has_failed: bool,
}

impl TrackRecord {
    /// Tells whether requests have failed on the worker, and none has ever succeeded.
    pub fn has_only_failed(&self) -> bool {
        self.has_failed && !self.has_succeeded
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
        let measurement = &finished.measurement;
        let is_completed = finished.outcome == Outcome::Completed;
        // A ticket that was spent on counting tokens took no slot, and shows nothing of the engine.
        if is_completed && *measurement == Measurement::default() {
            return None;
        }
        if kind != RequestKind::Trial {
            self.has_succeeded |= is_completed;
            self.has_failed |= matches!(finished.outcome, Outcome::Failed | Outcome::Stalled);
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
        let step_time = self.speed.learn(measurement, cached_tokens, now)?;
        let learned = self.speed.measured()?;
        self.breaker
            .record_step_time(step_time, measurement, learned, now)
    }
}

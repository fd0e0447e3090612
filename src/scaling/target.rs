//! The scaling target: turns the estimated load into the capacity that the launched workers (those
//! that the scaler has ordered) should have, in output tokens a second.
//!
//! A pool that is sized exactly for its load queues at every ripple, and one with a single
//! threshold starts and stops workers as the load crosses it. So each load is divided by
//! `target_util` for headroom, and there are two thresholds (hysteresis):
//!
//! - The pool *grows* to cover the current load. Rates can mislead, so growth stops at the ceiling,
//!   where every open request has a slot. The ceiling does not limit `min_load`.
//! - The pool *shrinks* no further than the load's recent peak, or than `min_load` with a margin if
//!   that is higher.
//!
//! Workers that the scaler did not launch are used first, so their capacity is taken off both.
//! Until a request has finished or a worker has been ready for 3 s, the load means little, and any
//! number of requests starts just one worker. After `idle_after` without a request, the load counts
//! as zero.
//!
//! For example, the load is 900 tokens a second, its recent peak 1,080 and the ceiling 1,800, with
//! a `target_util` of 0.9. A worker that was started by hand makes 300. The launched workers then
//! grow to 900 / 0.9 − 300 = 700, and shrink no further than 1,080 / 0.9 − 300 = 900. With a
//! ceiling of 720, they would grow no further than 720 / 0.9 − 300 = 500.
//!
//! The loads come from `demand`, and `target_util`, `min_load` and `idle_after` are settings.

use std::time::{Duration, Instant};

use super::Scaler;

/// The pool keeps this multiple of `min_load` before it shrinks. Learned speeds wobble, and each
/// wobble would otherwise start or release a worker.
const MIN_LOAD_MARGIN: f64 = 1.15;
/// How long after the first worker is ready the scaler waits for a request to finish. If none has,
/// the requests are long, and the pool is sized without knowing their length.
const FIRST_RESPONSE_WAIT: Duration = Duration::from_secs(3);

/// What the launched workers have to cover. Capacities and loads are in output tokens a second.
#[derive(Debug, Clone, Copy)]
pub struct ScalingTarget {
    /// Workers are added while the launched capacity is below this.
    pub grow_to: f64,
    /// A worker is released only if the others have at least this capacity.
    pub shrink_to: f64,
    /// The fewest launched workers, whatever their capacity. It is the `min_workers` setting, but
    /// at least 1 if the endpoint is in use or has a `min_load`, and only launches can serve it.
    pub min_workers: u32,
    /// The whole endpoint's load, or `min_load` if that is higher. It is only for display.
    pub load: f64,
    /// The recent peak of `load`. It is only for messages.
    pub recent_peak_load: f64,
    /// Whether there has been no request for `idle_after`.
    pub is_idle: bool,
}

impl Scaler {
    /// Computes the target from the latest estimate of the load.
    pub(super) fn target(&self, now: Instant) -> ScalingTarget {
        let model = &self.capacity_model;
        let is_idle = self.is_idle(now);
        let to_tokens_per_second = |standard_workers: f64| {
            if is_idle {
                0.0
            } else {
                standard_workers * model.standard_capacity
            }
        };
        let load = to_tokens_per_second(self.demand.estimate.current);
        let recent_peak = to_tokens_per_second(self.demand.estimate.recent_peak);
        let ceiling = to_tokens_per_second(self.demand.estimate.ceiling);

        // The setting is in tokens decoded with no prompts, but capacities allow for prompts.
        let min_load_in_workers = self.settings.min_load / model.standard_decode_capacity;
        let min_load = min_load_in_workers * model.standard_capacity;

        let with_headroom = |load: f64| load / self.settings.target_util;
        let grow_to;
        let shrink_to;
        if self.can_trust_load(now) {
            // The ceiling only stops growth, so the limit is never below what the pool has.
            let growth_limit = self.total_capacity(now).max(with_headroom(ceiling));
            let for_load = with_headroom(load).min(growth_limit);
            grow_to = for_load.max(with_headroom(min_load));
            shrink_to = with_headroom(recent_peak.max(min_load * MIN_LOAD_MARGIN));
        } else {
            // How many workers `min_load` takes is unknown until one has been measured.
            let knows_a_speed = self.groups.iter().any(|group| group.speed.is_some());
            grow_to = if knows_a_speed {
                with_headroom(min_load)
            } else {
                0.0
            };
            shrink_to = with_headroom(min_load * MIN_LOAD_MARGIN);
        }

        let needs_a_worker = (!is_idle || min_load > 0.0) && self.unmanaged_capacity == 0.0;
        ScalingTarget {
            grow_to: grow_to - self.unmanaged_capacity,
            shrink_to: shrink_to - self.unmanaged_capacity,
            min_workers: self.settings.min_workers.max(needs_a_worker.into()),
            load: load.max(min_load),
            recent_peak_load: recent_peak.max(min_load),
            is_idle,
        }
    }

    /// Returns whether the endpoint has gone unused for `idle_after`, or has never been used.
    pub(super) fn is_idle(&self, now: Instant) -> bool {
        self.last_active_at
            .is_none_or(|at| now - at >= self.settings.idle_after)
    }

    /// Returns whether the pool has served enough for the estimate of the load to mean something.
    fn can_trust_load(&self, now: Instant) -> bool {
        let has_waited = self
            .serving_since
            .is_some_and(|since| now - since >= FIRST_RESPONSE_WAIT);
        has_waited || self.capacity_model.has_seen_a_request_finish()
    }
}

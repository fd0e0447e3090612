//! Estimates how much load to plan for, in standard workers: workers of the endpoint's first group,
//! where a group is a kind of worker that the scaler can start.
//!
//! A worker comes one *start time* (here, that of the quickest group) after it is ordered, when the
//! spike that called for it is often over. Following the present load would buy workers too late
//! and release them too soon. So each second the estimate is the highest of four loads:
//!
//! 1. *Usual:* the 80th percentile of the arrivals in the last four fifths of `scale_down_after`.
//! 2. *Surge:* present arrivals, plus the backlog (the requests that wait for a slot) spread over
//!    one start time, or 30 s if that is longer. This counts only while the wait for a slot is
//!    above `target_queue_time`, and no burst load is in use.
//! 3. *Closed loop:* a slot for each client that waits for an answer before it sends again.
//! 4. *Burst:* the load of bursts that keep coming back (see `bursts`).
//!
//! The pool grows for that estimate at once (up to [`LoadEstimate::ceiling`]), but shrinks only to
//! the estimate's peak over the last fifth of `scale_down_after`, and never below the slots that
//! requests steadily held or waited for in that time. A drop in load thus takes up to
//! `scale_down_after` to free workers, or longer while a burst load is in use.
//!
//! For example, with the defaults the percentile covers 240 s. Arrivals jump from 2 workers' worth
//! to 5, with 3 workers ready. The usual load stays at 2 for about 48 s. But once the backlog is
//! over 3 workers × 2 s (`target_queue_time`), the surge counts. With a backlog of 12
//! worker-seconds and a start time of 60 s, it is 5 + 12 / 60 = 5.2.
//!
//! Requests that go to a fallback count as arrivals, and as a wait that is too long. But while a
//! hosted API with a known price takes them in time, nobody waits, and only the cost is left to
//! weigh (see `break_even`). Then there is no surge, and the percentile is the one at which a worker
//! pays for itself.
//!
//! The constants trade the price of idle workers against late requests. `benches/scaling` measures
//! both.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{
    arrivals::{ArrivalMeter, ArrivalRate, PoolSample},
    break_even::FallbackTrust,
    bursts::{BurstDetector, BurstSettings},
    capacity::CapacityModel,
};
use crate::config::ScalingConfig;

/// The quantile of recent arrivals that the pool is sized for. Rarer spikes have to queue.
const QUANTILE: f64 = 0.8;
/// The share of `scale_down_after` for which a lower estimate must hold before the pool shrinks.
/// The rest is the window of the quantile.
const HOLD_SHARE: f64 = 0.2;
/// A backlog is planned to clear in one start time, but in no less than this many seconds.
/// Otherwise a group that starts quickly would get many workers for a small backlog.
const MIN_CATCH_UP_SECONDS: f64 = 30.0;
/// A surge averages arrivals over this many of the usual windows, since no quantile smooths it.
const SURGE_WINDOWS: f64 = 2.0;

/// The load to plan for, in standard workers.
#[derive(Debug, Clone, Copy, Default)]
pub struct LoadEstimate {
    /// The load that the pool grows for.
    pub current: f64,
    /// The load below which the pool does not shrink: the recent peak of `current` and of the slots
    /// that requests held or waited for.
    pub recent_peak: f64,
    /// The load if every open request had a slot, or the burst load if that is higher. It takes the
    /// fewest requests that were open in the last 2 s, or that figure's 80th percentile if higher.
    pub ceiling: f64,
    /// Whether `current` comes from bursts that keep coming back.
    pub is_for_bursts: bool,
}

/// Keeps the history of a pool's arrivals, and the estimate that follows from it.
#[derive(Debug, Default)]
pub struct Demand {
    meter: ArrivalMeter,
    /// Each second's arrivals within the window of the quantile, oldest first.
    history: VecDeque<(Instant, ArrivalRate)>,
    bursts: BurstDetector,
    fallback_trust: FallbackTrust,
    /// Each second's load within the hold time, oldest first.
    recent_loads: VecDeque<(Instant, f64)>,
    pub estimate: LoadEstimate,
}

impl Demand {
    /// Takes in the sample from one step of the scaler, and updates the estimate about once a
    /// second.
    pub fn observe(
        &mut self,
        sample: PoolSample,
        model: &CapacityModel,
        settings: &ScalingConfig,
        now: Instant,
    ) {
        let has_second_ended = self.meter.observe(&sample, now);
        if !has_second_ended {
            return;
        }
        // One request after an idle spell must not bring back the load from before it. Only the
        // burst detector keeps its history.
        if sample.is_idle {
            self.history.clear();
            self.recent_loads.clear();
        }
        let target_queue_seconds = settings.target_queue_time.as_secs_f64();
        let hold_time = settings.scale_down_after.mul_f64(HOLD_SHARE);

        // Free slots absorb a spike for about as long as a request runs, and the queue may absorb
        // it for its target time. Anything briefer is averaged away.
        let window_seconds = model.typical_run_seconds() + target_queue_seconds;
        let arrivals = self.meter.arrivals(window_seconds);
        drop_older_than(
            &mut self.history,
            settings.scale_down_after - hold_time,
            now,
        );
        self.history.push_back((now, arrivals));

        let can_rely_on_fallback = self.fallback_trust.observe(
            arrivals.has_spills(),
            self.meter
                .has_overdue_requests(&sample, settings.target_queue_time),
            settings.scale_down_after,
            now,
        );
        let break_even_share = sample.break_even_share.filter(|_| can_rely_on_fallback);
        let quantile = break_even_share.map_or(QUANTILE, |share| 1.0 - share);

        let usual_load = self.quantile_of(quantile, |arrivals| arrivals.load(model));
        let burst_settings = BurstSettings {
            scale_down_after: settings.scale_down_after,
            start_time: sample.start_time,
            break_even_share,
        };
        let burst_load = self
            .bursts
            .observe(arrivals, usual_load, model, burst_settings, now);
        let surge_load = if burst_load.is_none() && break_even_share.is_none() {
            self.surge_load(&sample, model, window_seconds, target_queue_seconds)
        } else {
            0.0
        };
        let closed_loop_clients = self.meter.closed_loop_clients(window_seconds);
        let closed_loop_load = model.load_of_concurrent(closed_loop_clients.into());
        let current = usual_load
            .max(surge_load)
            .max(closed_loop_load)
            .max(burst_load.unwrap_or(0.0));

        // Slots that are in use, or that requests are waiting for, are not given up.
        let load_to_keep = current.max(arrivals.open_load(model));
        drop_older_than(&mut self.recent_loads, hold_time, now);
        self.recent_loads.push_back((now, load_to_keep));
        let recent_loads = self.recent_loads.iter().map(|&(_, load)| load);

        let usual_open_load = self.quantile_of(quantile, |arrivals| arrivals.open_load(model));
        let open_load = usual_open_load.max(arrivals.open_load(model));
        self.estimate = LoadEstimate {
            current,
            recent_peak: recent_loads.fold(0.0, f64::max),
            ceiling: open_load.max(burst_load.unwrap_or(0.0)),
            is_for_bursts: burst_load == Some(current),
        };
    }

    /// Returns the load that keeps up with arrivals and also clears the backlog, or 0 if the ready
    /// workers can clear the backlog within the target queue time and nothing goes to a fallback.
    fn surge_load(
        &self,
        sample: &PoolSample,
        model: &CapacityModel,
        window_seconds: f64,
        target_queue_seconds: f64,
    ) -> f64 {
        // Each waiting request counts as a typical request, so no tokens are given.
        let backlog_worker_seconds = model.load(0.0, 0.0, sample.waiting.into());
        let is_late = backlog_worker_seconds > sample.ready_capacity * target_queue_seconds;
        if !is_late && !self.meter.arrivals(window_seconds).has_spills() {
            return 0.0;
        }
        let arrivals = self.meter.arrivals(SURGE_WINDOWS * window_seconds);
        let catch_up_seconds = sample.start_time.as_secs_f64().max(MIN_CATCH_UP_SECONDS);
        arrivals.load(model) + backlog_worker_seconds / catch_up_seconds
    }

    /// Returns a quantile (0 to 1) of one figure over the history, or 0 if the history is empty.
    fn quantile_of(&self, quantile: f64, figure: impl Fn(&ArrivalRate) -> f64) -> f64 {
        let mut values: Vec<_> = self
            .history
            .iter()
            .map(|(_, arrivals)| figure(arrivals))
            .collect();
        let Some(last_index) = values.len().checked_sub(1) else {
            return 0.0;
        };
        let rank = (last_index as f64 * quantile).round() as usize;
        let (_, value, _) = values.select_nth_unstable_by(rank, f64::total_cmp);
        *value
    }
}

fn drop_older_than<T>(samples: &mut VecDeque<(Instant, T)>, max_age: Duration, now: Instant) {
    while samples.front().is_some_and(|(at, _)| now - *at > max_age) {
        samples.pop_front();
    }
}

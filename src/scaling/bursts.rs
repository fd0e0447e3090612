//! Detects bursts of traffic that keep coming back, so that the pool stays large between them.
//!
//! The usual estimate of the load (see `demand`) forgets a burst after `scale_down_after`. If the
//! lulls are longer than that, every burst meets a pool that has just shrunk.
//!
//! So a second estimate, the *burst load*, is made from a history 12 times as long, but an hour at
//! most (as it is by default). It is the load at or below which 90% of the work arrived. Both
//! estimates are then backtested: each second's load is compared with what they said one start time
//! earlier (the time that a worker takes to start), when a worker would have had to be ordered. The
//! burst load is used only while it would have been ready for over 15% more of the work. A rise
//! that is new surprises both alike, and counts for neither.
//!
//! For example, take a load of 10 workers for 30 s in every 10 minutes, and 0.2 in between. That is
//! 300 worker-seconds of work in the burst and 114 outside it, so the burst load is 10, while the
//! usual estimate stays at 0.2. From the second burst on, only the burst load is ready for
//! (10 − 0.2) × 30 = 294 of every 414 worker-seconds. That is 71%, so the pool is sized for 10.
//!
//! While a hosted fallback takes the bursts, they cost money and not waiting. The burst load is then
//! the load that the long history exceeds for a worker's *break-even share* of the time (see
//! `break_even`). It is used while its extra workers would have been busy for more than that share.
//! In the example they are busy for 5% of the time, so a fallback at three times their price is
//! cheaper, and one at 50 times is not.
//!
//! The constants trade the price of idle workers against late requests. `benches/scaling` measures
//! both.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{arrivals::ArrivalRate, capacity::CapacityModel};

/// The history is this many times as long as `scale_down_after`, up to [`MAX_SAMPLES`].
const HISTORY_FACTOR: u32 = 12;
/// Bounds each history to an hour of one-second samples, whatever the settings.
const MAX_SAMPLES: usize = 3600;
/// The burst load takes a sort of the whole history, so it is computed only this often.
const RECOMPUTE_INTERVAL: Duration = Duration::from_secs(15);
/// With a short history, the burst load is still computed this many times in its length.
const MIN_RECOMPUTES_PER_HISTORY: u32 = 20;
/// The quantile is weighted by work and not by time, since bursts are brief but hold most work.
const WORK_QUANTILE: f64 = 0.9;
/// The burst load is used while it alone would have been ready for more than this share of work.
const MIN_SHARE_SAVED: f64 = 0.15;

/// What the detector needs to know besides the load.
#[derive(Debug, Clone, Copy)]
pub struct BurstSettings {
    pub scale_down_after: Duration,
    /// How long the quickest kind of worker takes to start.
    pub start_time: Duration,
    /// The share of the time for which a worker must be busy to cost less than the fallback, while
    /// one with a price takes the overflow.
    pub break_even_share: Option<f64>,
}

/// What the two estimates said at one time, in standard workers (workers of the first kind that the
/// endpoint's config lists).
#[derive(Debug, Clone, Copy)]
struct Estimates {
    made_at: Instant,
    usual_load: f64,
    burst_load: f64,
}

/// Keeps the long history, and the score of the burst load against the usual estimate.
#[derive(Debug, Default)]
pub struct BurstDetector {
    /// Each second's arrivals, oldest first.
    history: VecDeque<(Instant, ArrivalRate)>,
    /// When the burst load was last computed, and its value.
    cached_burst_load: Option<(Instant, f64)>,
    /// Each second's estimates, back to one start time ago, oldest first.
    past_estimates: VecDeque<Estimates>,
    /// An exponentially decaying sum of all work, in worker-seconds.
    total_work: f64,
    /// The part of `total_work` that the burst load was ready for and the usual estimate was not.
    saved_work: f64,
    /// A sum that decays likewise, of the worker-seconds by which the burst load was the higher.
    extra_capacity: f64,
}

impl BurstDetector {
    /// Takes in one second's arrivals, and returns the load to plan for if bursts keep coming back.
    pub fn observe(
        &mut self,
        arrivals: ArrivalRate,
        usual_load: f64,
        model: &CapacityModel,
        settings: BurstSettings,
        now: Instant,
    ) -> Option<f64> {
        let history_length = settings.scale_down_after * HISTORY_FACTOR;
        self.history.push_back((now, arrivals));
        while let Some(&(oldest_at, _)) = self.history.front()
            && (self.history.len() > MAX_SAMPLES || now - oldest_at > history_length)
        {
            self.history.pop_front();
        }
        let burst_load = self.burst_load(model, history_length, settings.break_even_share, now);

        self.past_estimates.push_back(Estimates {
            made_at: now,
            usual_load,
            burst_load,
        });
        let earlier = self.estimates_a_start_time_ago(settings.start_time, now)?;

        let load = arrivals.load(model);
        let only_burst_load_covered = (load.min(earlier.burst_load) - earlier.usual_load).max(0.0);
        // This runs once a second, so the sums fade with the history's length as their time
        // constant. The cap of an hour does not apply to them.
        let decay = (-history_length.as_secs_f64().recip()).exp();
        self.total_work = self.total_work * decay + load;
        self.saved_work = self.saved_work * decay + only_burst_load_covered;
        let extra_workers = (earlier.burst_load - earlier.usual_load).max(0.0);
        self.extra_capacity = self.extra_capacity * decay + extra_workers;
        let work_to_save = match settings.break_even_share {
            Some(share) => share * self.extra_capacity,
            None => MIN_SHARE_SAVED * self.total_work,
        };
        (self.saved_work > work_to_save).then_some(burst_load)
    }

    /// Returns the burst load, computing it again if the cached value is too old.
    fn burst_load(
        &mut self,
        model: &CapacityModel,
        history_length: Duration,
        break_even_share: Option<f64>,
        now: Instant,
    ) -> f64 {
        let max_age = RECOMPUTE_INTERVAL.min(history_length / MIN_RECOMPUTES_PER_HISTORY);
        if let Some((computed_at, load)) = self.cached_burst_load
            && now - computed_at < max_age
        {
            return load;
        }
        let loads = self
            .history
            .iter()
            .map(|(_, arrivals)| arrivals.load(model));
        let load = match break_even_share {
            Some(share) => load_exceeded_for(share, loads.collect()),
            None => work_weighted_quantile(loads.collect()),
        };
        self.cached_burst_load = Some((now, load));
        load
    }

    /// Returns the newest estimates that are at least `start_time` old, or else the oldest, and
    /// drops those before them.
    fn estimates_a_start_time_ago(
        &mut self,
        start_time: Duration,
        now: Instant,
    ) -> Option<Estimates> {
        let is_old_enough = |estimates: &Estimates| now - estimates.made_at >= start_time;
        while self.past_estimates.len() > MAX_SAMPLES
            || self.past_estimates.get(1).is_some_and(is_old_enough)
        {
            self.past_estimates.pop_front();
        }
        self.past_estimates.front().copied()
    }
}

/// Returns the load that this share of `loads` is above.
fn load_exceeded_for(share: f64, mut loads: Vec<f64>) -> f64 {
    loads.sort_unstable_by(|a, b| b.total_cmp(a));
    let rank = (loads.len() as f64 * share) as usize;
    loads.get(rank).copied().unwrap_or(0.0)
}

/// Returns the load at or below which [`WORK_QUANTILE`] of the work arrived.
fn work_weighted_quantile(mut loads: Vec<f64>) -> f64 {
    loads.sort_unstable_by(f64::total_cmp);
    let mut work_left = WORK_QUANTILE * loads.iter().sum::<f64>();
    for load in loads {
        work_left -= load;
        if work_left <= 0.0 {
            return load;
        }
    }
    0.0
}

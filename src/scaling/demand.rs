//! How much load to plan for.
//!
//! A worker that is ordered now comes a start time later, when the burst that called for it is over. So the pool is
//! sized for a high quantile of recent arrivals, and the backlog counts only once it breaks the latency target.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{
    arrivals::{Arrivals, Meter},
    bursts::Bursts,
    capacity::CapacityModel,
};
use crate::{config::Scaling, scaling::Traffic};

const QUANTILE: f64 = 0.8;
/// Of the time to scale down, this share is spent making sure of a lower quantile, and the rest on the quantile itself.
const CALM_SHARE: f64 = 0.2;
/// A backlog is to be worked off within a start time, but no faster than this.
const SHORTEST_CATCH_UP: f64 = 30.0;

/// In standard workers.
#[derive(Debug, Clone, Copy, Default)]
pub struct Load {
    /// To grow for, and to shrink no further than.
    pub now: f64,
    pub lately: f64,
    /// What the open requests would be if each had a slot. No more can be needed, whatever the rates seem to say.
    pub ceiling: f64,
    /// It is that of bursts that have kept coming back.
    pub is_for_bursts: bool,
}

/// The pool at one moment.
#[derive(Debug, Clone, Copy)]
pub struct Moment {
    pub traffic: Traffic,
    pub running: u32,
    pub waiting: u32,
    /// Of the ready workers, in standard workers.
    pub capacity: f64,
    pub start_time: Duration,
    pub is_idle: bool,
}

#[derive(Debug, Default)]
pub struct Demand {
    meter: Meter,
    history: VecDeque<(Instant, Arrivals)>,
    bursts: Bursts,
    recent_loads: VecDeque<(Instant, f64)>,
    pub load: Load,
}

impl Demand {
    pub fn observe(
        &mut self,
        moment: Moment,
        yardstick: &CapacityModel,
        settings: &Scaling,
        now: Instant,
    ) {
        if !self.meter.observe(&moment, now) {
            return;
        }
        // One request after a pause is not the return of what came before it.
        if moment.is_idle {
            self.history.clear();
            self.recent_loads.clear();
        }
        let (target, memory) = (
            settings.target_queue_time.as_secs_f64(),
            settings.scale_down_after,
        );
        // Free slots take up a burst for about as long as a request runs.
        let (span, calm) = (yardstick.run_time() + target, memory.mul_f64(CALM_SHARE));
        let arrivals = self.meter.arrivals(span);
        while self
            .history
            .pop_front_if(|(at, _)| now - *at > memory - calm)
            .is_some()
        {}
        self.history.push_back((now, arrivals));
        let usual = quantile(
            self.history
                .iter()
                .map(|(_, arrivals)| arrivals.load(yardstick)),
        );
        let open = quantile(
            self.history
                .iter()
                .map(|(_, arrivals)| arrivals.open.into()),
        )
        .max(arrivals.open.into());
        let bursts =
            self.bursts
                .observe(arrivals, usual, yardstick, memory, moment.start_time, now);

        let backlog = yardstick.load(0.0, 0.0, moment.waiting.into());
        let catch_up = moment.start_time.as_secs_f64().max(SHORTEST_CATCH_UP);
        let is_late = backlog > moment.capacity * target && bursts.is_none();
        let surge = if is_late {
            self.meter.arrivals(2.0 * span).load(yardstick) + backlog / catch_up
        } else {
            0.0
        };
        let callers = yardstick.at_once(self.meter.level(span).into());
        let load = usual.max(surge).max(callers).max(bursts.unwrap_or(0.0));

        while self
            .recent_loads
            .pop_front_if(|(at, _)| now - *at > calm)
            .is_some()
        {}
        // Slots that are in use, or that requests are waiting for, are not given up.
        self.recent_loads
            .push_back((now, load.max(yardstick.at_once(arrivals.open.into()))));
        self.load = Load {
            now: load,
            lately: self
                .recent_loads
                .iter()
                .map(|&(_, load)| load)
                .fold(0.0, f64::max),
            ceiling: yardstick.at_once(open).max(bursts.unwrap_or(0.0)),
            is_for_bursts: bursts == Some(load),
        };
    }
}

fn quantile(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    let Some(last) = values.len().checked_sub(1) else {
        return 0.0;
    };
    *values
        .select_nth_unstable_by((last as f64 * QUANTILE).round() as usize, f64::total_cmp)
        .1
}

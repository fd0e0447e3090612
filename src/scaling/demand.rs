//! How much load to plan for.
//!
//! A worker that is ordered now comes a start time later, when the burst that called for it is over. So the pool is
//! sized for a high quantile of recent arrivals, and the backlog counts only once it breaks the latency target.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::yardstick::Yardstick;
use crate::{config::Scaling, pool::Traffic};

const SECOND: Duration = Duration::from_secs(1);
/// Free slots take up a burst for about as long as a request runs, so arrivals are averaged over that, within these.
const SHORTEST_SPAN: usize = 3;
const LONGEST_SPAN: usize = 60;
const QUANTILE: f64 = 0.8;
/// Of `scale_down_after`, this share is spent making sure of a lower quantile, and the rest on the quantile itself.
const CALM_SHARE: f64 = 0.2;
/// A backlog is to be worked off within a start time, but no faster than this.
const SHORTEST_CATCH_UP: f64 = 30.0;
/// Open requests that stay level for a span, or for this many seconds, come from callers who wait for their answers.
const LEVEL_FOR: usize = 10;

/// Output tokens a second.
#[derive(Debug, Clone, Copy, Default)]
pub struct Load {
    /// To grow for, and to shrink no further than.
    pub now: f64,
    pub lately: f64,
    /// What the open requests would be if each had a slot. No more can be needed, whatever the rates seem to say.
    pub ceiling: f64,
}

/// The pool at one moment.
#[derive(Debug, Clone, Copy)]
pub struct Moment {
    pub traffic: Traffic,
    pub running: u32,
    pub waiting: u32,
    /// Output tokens a second, of the ready workers.
    pub capacity: f64,
    pub start_time: Duration,
}

#[derive(Debug, Clone, Copy)]
struct Second {
    ended: Instant,
    traffic: Traffic,
    open: u32,
    fewest: u32,
    most: u32,
    was_served: bool,
}

/// Arrivals a second over one span: the tokens of the requests that ended, and the growth in open requests.
#[derive(Debug, Clone, Copy, Default)]
struct Arrivals {
    read: f64,
    written: f64,
    opened: f64,
}

#[derive(Debug, Default)]
pub struct Demand {
    seconds: VecDeque<Second>,
    /// The fewest and the most open requests in the second that is under way.
    range: Option<(u32, u32)>,
    /// Each with the requests that stayed open.
    history: VecDeque<(Instant, Arrivals, u32)>,
    recent_loads: VecDeque<(Instant, f64)>,
    pub load: Load,
}

impl Demand {
    pub fn observe(&mut self, moment: Moment, yardstick: &Yardstick, settings: &Scaling, now: Instant) {
        let open = moment.running + moment.waiting;
        let (fewest, most) = self.range.map_or((open, open), |(fewest, most)| (fewest.min(open), most.max(open)));
        if self.seconds.back().is_some_and(|last| now < last.ended + SECOND) {
            self.range = Some((fewest, most));
            return;
        }
        self.range = None;
        let was_served = moment.capacity > 0.0;
        self.seconds.push_back(Second { ended: now, traffic: moment.traffic, open, fewest, most, was_served });
        self.seconds.drain(..self.seconds.len().saturating_sub(LONGEST_SPAN + 1));
        self.load = self.reckon(moment, yardstick, settings, now);
    }

    /// After `idle_after`, what went before says nothing of what is to come.
    pub fn forget(&mut self) {
        self.history.clear();
        self.recent_loads.clear();
        self.load = Load::default();
    }

    fn reckon(&mut self, moment: Moment, yardstick: &Yardstick, settings: &Scaling, now: Instant) -> Load {
        let target = settings.target_queue_time.as_secs_f64();
        let span = ((yardstick.run_time() + target) as usize).clamp(SHORTEST_SPAN, LONGEST_SPAN);
        let calm = settings.scale_down_after.mul_f64(CALM_SHARE);
        let tokens = |arrivals: Arrivals| yardstick.load(arrivals.read, arrivals.written, arrivals.opened).max(0.0);

        let (arrivals, lasting) = (self.arrivals(span), self.last(2).map(|second| second.fewest).min().unwrap_or(0));
        while self.history.pop_front_if(|(at, ..)| now - *at > settings.scale_down_after - calm).is_some() {}
        self.history.push_back((now, arrivals, lasting));
        let mut load = quantile(self.history.iter().map(|&(_, arrivals, _)| tokens(arrivals)));

        let backlog = yardstick.load(0.0, 0.0, moment.waiting.into());
        if backlog > moment.capacity * target {
            let catch_up = moment.start_time.as_secs_f64().max(SHORTEST_CATCH_UP);
            load = load.max(tokens(self.arrivals((2 * span).min(LONGEST_SPAN))) + backlog / catch_up);
        }
        load = load.max(yardstick.per_slot * f64::from(self.level(span.min(LEVEL_FOR))));

        while self.recent_loads.pop_front_if(|(at, _)| now - *at > calm).is_some() {}
        self.recent_loads.push_back((now, load));
        let open = quantile(self.history.iter().map(|&(.., open)| open.into())).max(lasting.into());
        let lately = self.recent_loads.iter().map(|&(_, load)| load).fold(0.0, f64::max);
        Load { now: load, lately, ceiling: yardstick.per_slot * open }
    }

    fn last(&self, seconds: usize) -> impl Iterator<Item = &Second> {
        self.seconds.iter().rev().take(seconds)
    }

    /// What came is what ended plus what is newly open, so a retry or an inflated `cost` adds nothing.
    fn arrivals(&self, span: usize) -> Arrivals {
        let Some((end, start)) = self.seconds.back().zip(self.last(span + 1).last()) else {
            return Arrivals::default();
        };
        let seconds = (end.ended - start.ended).as_secs_f64().max(span as f64);
        Arrivals {
            read: (end.traffic.read - start.traffic.read) / seconds,
            written: (end.traffic.written - start.traffic.written) / seconds,
            opened: (f64::from(end.open) - f64::from(start.open)) / seconds,
        }
    }

    /// Callers who wait for each answer never arrive faster than they are served. Only their number shows their demand.
    fn level(&self, span: usize) -> u32 {
        let Some((end, start)) = self.seconds.back().zip(self.last(span + 1).nth(span)) else { return 0 };
        let (fewest, most) =
            self.last(span).fold((u32::MAX, 0), |(low, high), s| (low.min(s.fewest), high.max(s.most)));
        // A caller is briefly counted twice or not at all between two requests.
        let blur = 2.0 + 0.03 * (end.traffic.served - start.traffic.served);
        let is_level = self.last(span).all(|second| second.was_served) && f64::from(most - fewest) <= blur;
        if is_level { fewest } else { 0 }
    }
}

fn quantile(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    let Some(last) = values.len().checked_sub(1) else { return 0.0 };
    *values.select_nth_unstable_by((last as f64 * QUANTILE).round() as usize, f64::total_cmp).1
}

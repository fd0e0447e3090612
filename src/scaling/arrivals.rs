//! What has been asked of the pool in the last seconds.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{capacity::CapacityModel, demand::Moment};
use crate::scaling::Traffic;

/// Every span is kept within so many seconds.
const SHORTEST_SPAN: usize = 3;
const LONGEST_SPAN: usize = 120;
/// Open requests that stay level for a span, or for this many seconds, come from callers who wait for their answers.
const LEVEL_FOR: usize = 10;

/// What came is what ended plus what is newly open, so a retry or an inflated `cost` adds nothing. The parts are kept
/// apart, since what a typical request weighs may be learned only later.
#[derive(Debug, Clone, Copy, Default)]
pub struct Arrivals {
    /// Each second: the tokens of the requests that ended, and the growth in open requests.
    read: f64,
    written: f64,
    opened: f64,
    /// Throughout the last two seconds.
    pub open: u32,
}

impl Arrivals {
    pub fn load(&self, yardstick: &CapacityModel) -> f64 {
        yardstick
            .load(self.read, self.written, self.opened)
            .max(0.0)
    }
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

#[derive(Debug, Default)]
pub struct Meter {
    seconds: VecDeque<Second>,
    /// The fewest and the most open requests in the second that is under way.
    range: Option<(u32, u32)>,
}

impl Meter {
    /// Returns whether a second has ended.
    pub fn observe(&mut self, moment: &Moment, now: Instant) -> bool {
        let open = moment.running + moment.waiting;
        let (fewest, most) = self.range.take().map_or((open, open), |(fewest, most)| {
            (fewest.min(open), most.max(open))
        });
        // Short of a second, or a step that comes a moment early would stretch it by a quarter.
        if self
            .seconds
            .back()
            .is_some_and(|last| now - last.ended < Duration::from_millis(900))
        {
            self.range = Some((fewest, most));
            return false;
        }
        let was_served = moment.capacity > 0.0;
        self.seconds.push_back(Second {
            ended: now,
            traffic: moment.traffic,
            open,
            fewest,
            most,
            was_served,
        });
        self.seconds
            .drain(..self.seconds.len().saturating_sub(LONGEST_SPAN + 1));
        true
    }

    pub fn arrivals(&self, seconds: f64) -> Arrivals {
        let span = (seconds as usize).clamp(SHORTEST_SPAN, LONGEST_SPAN);
        let Some((end, start)) = self.seconds.back().zip(self.last(span + 1).last()) else {
            return Arrivals::default();
        };
        let seconds = (end.ended - start.ended).as_secs_f64().max(span as f64);
        Arrivals {
            read: (end.traffic.read - start.traffic.read) / seconds,
            written: (end.traffic.written - start.traffic.written) / seconds,
            opened: (f64::from(end.open) - f64::from(start.open)) / seconds,
            open: self.last(2).map(|second| second.fewest).min().unwrap_or(0),
        }
    }

    /// Callers who wait for each answer never arrive faster than they are served, so only their number shows their
    /// demand. This is that number, or 0.
    pub fn level(&self, seconds: f64) -> u32 {
        let span = (seconds as usize).clamp(SHORTEST_SPAN, LEVEL_FOR);
        let Some((end, start)) = self.seconds.back().zip(self.last(span + 1).nth(span)) else {
            return 0;
        };
        let (fewest, most) = self.last(span).fold((u32::MAX, 0), |(low, high), s| {
            (low.min(s.fewest), high.max(s.most))
        });
        // A caller is briefly counted twice or not at all between two requests.
        let blur = 2.0 + 0.03 * (end.traffic.served - start.traffic.served);
        let is_level =
            self.last(span).all(|second| second.was_served) && f64::from(most - fewest) <= blur;
        if is_level { fewest } else { 0 }
    }

    fn last(&self, seconds: usize) -> impl Iterator<Item = &Second> {
        self.seconds.iter().rev().take(seconds)
    }
}

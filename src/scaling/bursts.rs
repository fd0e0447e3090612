//! Traffic that comes in bursts, with lulls longer than the time to scale down, would meet each with a shrunken pool.
//!
//! So a second plan is kept, from a longer memory, and both are tested against what then came. The second is used only
//! while it would have saved many requests. A rise that is new surprises both alike, and so counts for neither.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{arrivals::Arrivals, capacity::CapacityModel};

/// The longer memory is this many times the usual one.
const MEMORY_FACTOR: u32 = 12;
const MAX_SAMPLES: usize = 3600;
const REPLAN_EVERY: Duration = Duration::from_secs(15);
/// Of the work, not of the time: nearly all of it comes during the bursts.
const QUANTILE: f64 = 0.9;
/// The share of the work that it has to have saved.
const WORTH_IT: f64 = 0.15;

#[derive(Debug, Default)]
pub struct Bursts {
    history: VecDeque<(Instant, Arrivals)>,
    plan: Option<(Instant, f64)>,
    /// The usual plan and this one, back to a start time ago.
    plans: VecDeque<(Instant, f64, f64)>,
    /// Fading sums: all work, and the part that only this plan was ready for.
    work: f64,
    saved: f64,
}

impl Bursts {
    /// Call it each second. Returns the load to plan for, if the traffic is of this kind.
    pub fn observe(
        &mut self,
        arrivals: Arrivals,
        usual: f64,
        yardstick: &CapacityModel,
        memory: Duration,
        start_time: Duration,
        now: Instant,
    ) -> Option<f64> {
        let memory = memory * MEMORY_FACTOR;
        self.history.push_back((now, arrivals));
        self.history
            .drain(..self.history.len().saturating_sub(MAX_SAMPLES));
        while self
            .history
            .pop_front_if(|(at, _)| now - *at > memory)
            .is_some()
        {}
        self.plan
            .take_if(|(made, _)| now - *made >= REPLAN_EVERY.min(memory / 20));
        let (_, plan) = *self.plan.get_or_insert_with(|| {
            (
                now,
                busy_load(self.history.iter().map(|(_, it)| it.load(yardstick))),
            )
        });

        self.plans.push_back((now, usual, plan));
        while self.plans.len() > MAX_SAMPLES
            || self
                .plans
                .get(1)
                .is_some_and(|(at, ..)| now - *at >= start_time)
        {
            self.plans.pop_front();
        }
        let (load, &(_, usual_then, plan_then)) = (arrivals.load(yardstick), self.plans.front()?);
        let keep = (-memory.as_secs_f64().recip()).exp();
        self.work = self.work * keep + load;
        self.saved = self.saved * keep + (load.min(plan_then) - usual_then).max(0.0);
        (self.saved > WORTH_IT * self.work).then_some(plan)
    }
}

fn busy_load(loads: impl Iterator<Item = f64>) -> f64 {
    let mut loads: Vec<_> = loads.collect();
    loads.sort_unstable_by(f64::total_cmp);
    let mut left = QUANTILE * loads.iter().sum::<f64>();
    loads
        .into_iter()
        .find(|load| {
            left -= load;
            left <= 0.0
        })
        .unwrap_or(0.0)
}

//! Two ways to size a pool with perfect knowledge of the day's traffic. The cheaper of them shows
//! roughly how much any real scaler could still save.
//!
//! Each returns a schedule: the number of workers for each minute of the day.

use std::time::Duration;

use crate::{
    START_TIME,
    trace::{MINUTES_PER_DAY, minute_of},
};

/// Returns the schedule that best trades workers against late requests, by dynamic programming over
/// the minutes (the Viterbi algorithm).
///
/// `on_time[n][minute]` is how many of that minute's requests got a slot within 2 s from a fixed
/// pool of `n + 1` workers. Costs are counted in requests: a worker's minute costs
/// `worker_minute_cost`, so it is worth having if it brings at least that many more requests on
/// time. A new worker also pays for its start time.
pub fn cheapest_schedule(on_time: &[&[u32]], worker_minute_cost: f64) -> Vec<u32> {
    let sizes = on_time.len();
    let start_cost = worker_minute_cost * START_TIME.as_secs_f64() / 60.0;
    // `costs[n]` is the least cost of a schedule so far that ends with `n + 1` workers.
    let mut costs = vec![0.0; sizes];
    // `predecessors[minute][n]` is the `n` that such a schedule had in the minute before.
    let mut predecessors = Vec::new();
    for minute in 0..MINUTES_PER_DAY {
        let mut next_costs = Vec::new();
        let mut best_previous = Vec::new();
        for (size, on_time_at_size) in on_time.iter().enumerate() {
            let cost_from = |previous: usize| {
                costs[previous] + start_cost * size.saturating_sub(previous) as f64
            };
            let previous = index_of_least(sizes, cost_from);
            let served = f64::from(on_time_at_size[minute]);
            next_costs.push(cost_from(previous) + worker_minute_cost * size as f64 - served);
            best_previous.push(previous);
        }
        costs = next_costs;
        predecessors.push(best_previous);
    }

    // The schedule is read backwards, from its cheapest end.
    let mut size = index_of_least(sizes, |size| costs[size]);
    let mut schedule = Vec::new();
    for best_previous in predecessors.iter().rev() {
        schedule.push(size as u32 + 1);
        size = best_previous[size];
    }
    schedule.reverse();
    schedule
}

/// Returns the first index below `count` that has the least cost.
fn index_of_least(count: usize, cost: impl Fn(usize) -> f64) -> usize {
    (0..count)
        .min_by(|&a, &b| cost(a).total_cmp(&cost(b)))
        .unwrap_or(0)
}

/// Returns the schedule that keeps workers busy for the share `utilization` of their time. `work`
/// is the fully busy engines that each minute needs, and is averaged with the minutes before and
/// after.
pub fn proportional_schedule(work: &[f64], utilization: f64) -> Vec<u32> {
    let workers_for = |minute: usize| {
        let window = &work[minute.saturating_sub(1)..work.len().min(minute + 2)];
        let mean_work = window.iter().sum::<f64>() / window.len() as f64;
        (mean_work / utilization).ceil().max(1.0) as u32
    };
    (0..work.len()).map(workers_for).collect()
}

/// Returns the workers to have ordered at `now`. It looks one start time ahead in the schedule, so
/// that each worker is ready when it is needed.
pub fn workers_at(schedule: &[u32], now: Duration) -> u32 {
    let minute = |time| minute_of(time).min(schedule.len() - 1);
    let upcoming = &schedule[minute(now)..=minute(now + START_TIME)];
    upcoming.iter().copied().max().unwrap_or(1)
}

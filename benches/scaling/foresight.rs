//! A scaler that knows the future: it has seen how each size of pool fares in each minute, and picks the cheapest path.

use std::time::Duration;

use super::START_TIME;

/// The size for each minute. `on_time[n]` is what `n + 1` workers served in time, and a worker's minute has to win
/// `price` requests to be worth it.
pub fn schedule(on_time: &[&[u32]], price: f64) -> Vec<u32> {
    let (sizes, start) = (on_time.len(), price * START_TIME.as_secs_f64() / 60.0);
    let (mut costs, mut origins) = (vec![0.0; sizes], Vec::new());
    for minute in 0..on_time[0].len() {
        let step = |to: usize| {
            let ways = (0..sizes).map(|from| (costs[from] + start * to.saturating_sub(from) as f64, from));
            let (cost, from) = ways.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default();
            (cost + price * to as f64 - f64::from(on_time[to][minute]), from)
        };
        let from: Vec<usize>;
        (costs, from) = (0..sizes).map(step).unzip();
        origins.push(from);
    }
    let mut size = (0..sizes).min_by(|&a, &b| costs[a].total_cmp(&costs[b])).unwrap_or(0);
    let mut path: Vec<_> =
        origins.iter().rev().map(|from| std::mem::replace(&mut size, from[size]) as u32 + 1).collect();
    path.reverse();
    path
}

/// It orders each worker a start time before it is needed.
pub fn size_at(schedule: &[u32], now: Duration) -> u32 {
    let minute = |at: Duration| (at.as_secs() as usize / 60).min(schedule.len() - 1);
    schedule[minute(now)..=minute(now + START_TIME)].iter().copied().max().unwrap_or(1)
}

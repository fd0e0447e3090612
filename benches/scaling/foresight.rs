//! Two scalers that know the future. The benchmark counts the cheaper.

use std::time::Duration;

use super::{MINUTES, START_TIME};

/// The cheapest path through the minutes, knowing how each size of pool fares in each.
///
/// `on_time[n]` is what `n + 1` workers served in time, and a worker's minute has to win
/// `price` requests to be worth it.
pub fn cheapest_path(on_time: &[&[u32]], price: f64) -> Vec<u32> {
    let (sizes, start) = (on_time.len(), price * START_TIME.as_secs_f64() / 60.0);
    let (mut costs, mut origins) = (vec![0.0; sizes], Vec::new());
    for minute in 0..MINUTES {
        let served: Vec<_> = on_time
            .iter()
            .map(|minutes| f64::from(minutes[minute]))
            .collect();
        let step = |to: usize| {
            let ways =
                (0..sizes).map(|from| (costs[from] + start * to.saturating_sub(from) as f64, from));
            let (cost, from) = ways.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default();
            (cost + price * to as f64 - served[to], from)
        };
        let from: Vec<usize>;
        (costs, from) = (0..sizes).map(step).unzip();
        origins.push(from);
    }
    let mut size = (0..sizes)
        .min_by(|&a, &b| costs[a].total_cmp(&costs[b]))
        .unwrap_or(0);
    let mut path = Vec::new();
    for from in origins.iter().rev() {
        path.push(size as u32 + 1);
        size = from[size];
    }
    path.reverse();
    path
}

/// Follows the work of the minutes around each, with workers that are `busy` for that share of the time.
pub fn following(work: &[f64], busy: f64) -> Vec<u32> {
    let around = |minute: usize| &work[minute.saturating_sub(1)..work.len().min(minute + 2)];
    let size = |minutes: &[f64]| {
        (minutes.iter().sum::<f64>() / minutes.len() as f64 / busy)
            .ceil()
            .max(1.0) as u32
    };
    (0..work.len()).map(around).map(size).collect()
}

/// It orders each worker a start time before it is needed.
pub fn size_at(schedule: &[u32], now: Duration) -> u32 {
    let minute = |at: Duration| (at.as_secs() as usize / 60).min(schedule.len() - 1);
    schedule[minute(now)..=minute(now + START_TIME)]
        .iter()
        .copied()
        .max()
        .unwrap_or(1)
}

//! Knative's rule: open requests over a target for each worker, on a stable window and a panic window.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use super::Played;

const STABLE: Duration = Duration::from_secs(60);
const PANIC: Duration = Duration::from_secs(6);
const PANIC_AT: f64 = 2.0;
const TICK: Duration = Duration::from_secs(2);

const DELAYS: [u64; 8] = [0, 60, 120, 180, 300, 600, 1200, 3600];
/// The targets are powers of this, from 1 to 21.
const TARGET_STEP: f64 = 1.1;

/// The cheapest target and scale-down delay that pass. A higher target may cost more, since it panics more often, so
/// this tries a coarse grid and then every neighbour of the best so far.
pub fn tune(play: impl Fn(f64, Duration) -> Played) -> Option<(f64, Duration, Played)> {
    let setting = |(power, delay): (i32, usize)| {
        (TARGET_STEP.powi(power), Duration::from_secs(DELAYS[delay]))
    };
    let mut untried: Vec<_> = [8, 16, 22, 26, 30]
        .into_iter()
        .flat_map(|power| [2, 4, 6].map(|delay| (power, delay)))
        .collect();
    let mut tried = BTreeMap::new();
    loop {
        tried.extend(
            untried
                .into_iter()
                .map(|place| (place, play(setting(place).0, setting(place).1))),
        );
        let passing = tried.iter().filter(|(_, played)| played.passes());
        let (&(power, delay), _) =
            passing.min_by(|a, b| a.1.outcome.dollars.total_cmp(&b.1.outcome.dollars))?;
        let near = (power - 2..=power + 2).flat_map(|power| {
            (delay.saturating_sub(1)..=delay + 1).map(move |delay| (power, delay))
        });
        untried = near
            .filter(|place| {
                (0..=32).contains(&place.0) && place.1 < DELAYS.len() && !tried.contains_key(place)
            })
            .collect();
        if untried.is_empty() {
            let (target, pause) = setting((power, delay));
            return Some((target, pause, tried.remove(&(power, delay))?));
        }
    }
}

#[derive(Default)]
pub struct Knative {
    target: f64,
    delay: Duration,
    open: VecDeque<(Duration, u32)>,
    /// When the panic window was last over its threshold, and the most that this panic has asked for.
    panic: Option<(Duration, u32)>,
    decisions: VecDeque<(Duration, u32)>,
}

impl Knative {
    pub fn new(target: f64, delay: Duration) -> Self {
        Self {
            target,
            delay,
            ..Self::default()
        }
    }

    pub fn size(&mut self, now: Duration, open: u32, ready: u32) -> u32 {
        self.open.push_back((now, open));
        while self
            .open
            .pop_front_if(|(at, _)| now - *at >= STABLE)
            .is_some()
        {}
        if self
            .decisions
            .back()
            .is_none_or(|(at, _)| now - *at >= TICK)
        {
            let decision = self.decide(now, ready.max(1));
            while self
                .decisions
                .pop_front_if(|(at, _)| now - *at >= self.delay)
                .is_some()
            {}
            // Only a decision that is above all later ones can still be the highest.
            while self
                .decisions
                .pop_back_if(|(_, size)| *size <= decision)
                .is_some()
            {}
            self.decisions.push_back((now, decision));
        }
        self.decisions.front().map_or(0, |&(_, size)| size)
    }

    fn decide(&mut self, now: Duration, ready: u32) -> u32 {
        let needed = |window: Duration| {
            let samples = self.open.iter().filter(|(at, _)| now - *at < window);
            let (sum, count) = samples.fold((0.0, 0.0), |(sum, count), &(_, open)| {
                (sum + f64::from(open), count + 1.0)
            });
            // It halves at most, and keeps one worker, since this traffic never ends.
            ((sum / count / self.target).ceil() as u32)
                .max(ready / 2)
                .max(1)
        };
        let (stable, panic) = (needed(STABLE), needed(PANIC));
        let is_over = f64::from(panic) >= PANIC_AT * f64::from(ready);
        self.panic = match self.panic {
            before if is_over => Some((now, before.map_or(0, |(_, most)| most))),
            before => before.filter(|(at, _)| now - *at <= STABLE),
        };
        let Some((_, most)) = &mut self.panic else {
            return stable;
        };
        *most = stable.max(panic).max(*most);
        *most
    }
}

//! Knative's rule: open requests over a target for each worker, on a stable window and a panic window.

use std::{collections::VecDeque, time::Duration};

const STABLE: Duration = Duration::from_secs(60);
const PANIC: Duration = Duration::from_secs(6);
const PANIC_AT: f64 = 2.0;
const TICK: Duration = Duration::from_secs(2);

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
        Self { target, delay, ..Self::default() }
    }

    pub fn size(&mut self, now: Duration, open: u32, ready: u32) -> u32 {
        self.open.push_back((now, open));
        while self.open.pop_front_if(|(at, _)| now - *at >= STABLE).is_some() {}
        if self.decisions.back().is_none_or(|(at, _)| now - *at >= TICK) {
            let decision = self.decide(now, ready.max(1));
            while self.decisions.pop_front_if(|(at, _)| now - *at >= self.delay).is_some() {}
            self.decisions.push_back((now, decision));
        }
        self.decisions.iter().map(|&(_, size)| size).max().unwrap_or(0)
    }

    fn decide(&mut self, now: Duration, ready: u32) -> u32 {
        let needed = |window: Duration| {
            let samples = self.open.iter().filter(|(at, _)| now - *at < window);
            let (sum, count) =
                samples.fold((0.0, 0.0), |(sum, count), &(_, open)| (sum + f64::from(open), count + 1.0));
            // It halves at most, and keeps one worker, since this traffic never ends.
            ((sum / count / self.target).ceil() as u32).max(ready / 2).max(1)
        };
        let (stable, panic) = (needed(STABLE), needed(PANIC));
        let is_over = f64::from(panic) >= PANIC_AT * f64::from(ready);
        self.panic = match self.panic {
            before if is_over => Some((now, before.map_or(0, |(_, most)| most))),
            before => before.filter(|(at, _)| now - *at <= STABLE),
        };
        let Some((_, most)) = &mut self.panic else { return stable };
        *most = stable.max(panic).max(*most);
        *most
    }
}

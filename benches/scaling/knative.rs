//! A model of Knative's autoscaler, and a search for its cheapest settings.
//!
//! Knative divides the mean number of open requests by a target for each worker. It normally
//! averages over a long stable window. When a short panic window asks for twice the ready workers,
//! it panics: it follows the short window too, and does not scale down until the panic is over.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use crate::trace::DayResult;

// These four are Knative's defaults.
const STABLE_WINDOW: Duration = Duration::from_secs(60);
const PANIC_WINDOW: Duration = Duration::from_secs(6);
const PANIC_THRESHOLD: f64 = 2.0;
const DECISION_INTERVAL: Duration = Duration::from_secs(2);

/// The scale-down delays that the search may try, in seconds.
const DELAY_SECONDS: [u64; 8] = [0, 60, 120, 180, 300, 600, 1200, 3600];
/// The targets that the search may try are the powers of this base up to `MAX_TARGET_POWER`, so
/// from 1 to 21 requests.
const TARGET_BASE: f64 = 1.1;
const MAX_TARGET_POWER: i32 = 32;

/// The parameters of Knative's scaling rule.
#[derive(Clone, Copy)]
pub struct KnativeSettings {
    /// The open requests that each worker should have.
    pub target: f64,
    /// The pool keeps the highest size that was decided within this time.
    pub scale_down_delay: Duration,
}

/// One point of the search's grid of settings.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct GridPoint {
    /// The target is `TARGET_BASE` to this power.
    target_power: i32,
    /// An index into `DELAY_SECONDS`.
    delay_index: usize,
}

impl GridPoint {
    fn settings(self) -> KnativeSettings {
        KnativeSettings {
            target: TARGET_BASE.powi(self.target_power),
            scale_down_delay: Duration::from_secs(DELAY_SECONDS[self.delay_index]),
        }
    }

    /// Returns the points within two targets and one delay of this point.
    fn neighbours(self) -> Vec<Self> {
        let powers = (self.target_power - 2).max(0)..=(self.target_power + 2).min(MAX_TARGET_POWER);
        let delays =
            self.delay_index.saturating_sub(1)..(self.delay_index + 2).min(DELAY_SECONDS.len());
        Self::grid(powers, delays)
    }

    /// Returns every combination of these targets and delays.
    fn grid(
        target_powers: impl IntoIterator<Item = i32>,
        delay_indexes: impl IntoIterator<Item = usize> + Clone,
    ) -> Vec<Self> {
        let mut points = Vec::new();
        for target_power in target_powers {
            for delay_index in delay_indexes.clone() {
                points.push(Self {
                    target_power,
                    delay_index,
                });
            }
        }
        points
    }
}

/// Returns the cheapest settings that it finds whose simulated day passes (95% of requests get a
/// slot within 2 s), with that day's result.
///
/// Bisection would not do, because a higher target panics more often and so may cost more. The
/// search tries a coarse grid, and then climbs through the neighbours of the best point so far.
pub fn tune(play: impl Fn(KnativeSettings) -> DayResult) -> Option<(KnativeSettings, DayResult)> {
    let mut untried = GridPoint::grid([8, 16, 22, 26, 30], [2, 4, 6]);
    let mut results = BTreeMap::new();
    loop {
        for point in untried {
            results.insert(point, play(point.settings()));
        }
        let (&best, _) = results
            .iter()
            .filter(|(_, result)| result.passes())
            .min_by(|(_, a), (_, b)| a.cmp_cost(b))?;
        untried = best.neighbours();
        untried.retain(|point| !results.contains_key(point));
        if untried.is_empty() {
            return Some((best.settings(), results.remove(&best)?));
        }
    }
}

/// The state of Knative's autoscaler.
pub struct Knative {
    settings: KnativeSettings,
    /// The time and the open requests of each sample in the stable window, oldest first.
    samples: VecDeque<(Duration, u32)>,
    panic: Option<Panic>,
    /// The time and the workers of recent decisions, as a monotonic queue: the oldest comes first,
    /// and is the highest within the scale-down delay.
    decisions: VecDeque<(Duration, u32)>,
}

struct Panic {
    /// When the panic window was last over its threshold. The panic ends a stable window later.
    last_over_threshold: Duration,
    /// The most workers that this panic has asked for.
    peak_workers: u32,
}

impl Knative {
    pub fn new(settings: KnativeSettings) -> Self {
        Self {
            settings,
            samples: VecDeque::new(),
            panic: None,
            decisions: VecDeque::new(),
        }
    }

    /// Takes a sample of the open requests, and returns the number of workers to have.
    pub fn desired_workers(
        &mut self,
        now: Duration,
        open_requests: u32,
        ready_workers: u32,
    ) -> u32 {
        self.samples.push_back((now, open_requests));
        drop_expired(&mut self.samples, now, STABLE_WINDOW);

        let is_due = self
            .decisions
            .back()
            .is_none_or(|&(at, _)| now - at >= DECISION_INTERVAL);
        if is_due {
            let workers = self.decide(now, ready_workers.max(1));
            drop_expired(&mut self.decisions, now, self.settings.scale_down_delay);
            // Only a decision that is above all later decisions can still be the highest.
            while self
                .decisions
                .back()
                .is_some_and(|&(_, earlier)| earlier <= workers)
            {
                self.decisions.pop_back();
            }
            self.decisions.push_back((now, workers));
        }
        self.decisions.front().map_or(0, |&(_, workers)| workers)
    }

    /// Returns the number of workers before the scale-down delay is applied.
    fn decide(&mut self, now: Duration, ready_workers: u32) -> u32 {
        let stable_workers = self.workers_needed(now, STABLE_WINDOW, ready_workers);
        let panic_workers = self.workers_needed(now, PANIC_WINDOW, ready_workers);
        if f64::from(panic_workers) >= PANIC_THRESHOLD * f64::from(ready_workers) {
            self.panic = Some(Panic {
                last_over_threshold: now,
                peak_workers: self.panic.as_ref().map_or(0, |panic| panic.peak_workers),
            });
        } else if let Some(panic) = &self.panic
            && now - panic.last_over_threshold > STABLE_WINDOW
        {
            self.panic = None;
        }

        let Some(panic) = &mut self.panic else {
            return stable_workers;
        };
        panic.peak_workers = panic.peak_workers.max(stable_workers).max(panic_workers);
        panic.peak_workers
    }

    /// Returns the workers that the mean open requests within `window` call for.
    fn workers_needed(&self, now: Duration, window: Duration, ready_workers: u32) -> u32 {
        let mut sum = 0.0;
        let mut count = 0.0;
        for &(at, open_requests) in &self.samples {
            if now - at < window {
                sum += f64::from(open_requests);
                count += 1.0;
            }
        }
        let workers = (sum / count / self.settings.target).ceil() as u32;
        // Knative at most halves the pool at once. One worker stays, since this traffic never ends.
        workers.max(ready_workers / 2).max(1)
    }
}

/// Removes the entries that are at least `max_age` old from a queue that is sorted by time.
fn drop_expired(entries: &mut VecDeque<(Duration, u32)>, now: Duration, max_age: Duration) {
    while entries.front().is_some_and(|&(at, _)| now - at >= max_age) {
        entries.pop_front();
    }
}

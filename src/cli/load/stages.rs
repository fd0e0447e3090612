//! Turns the timing flags of `usher load` into a [`StageSpec`] for each stage (a period at one
//! level of load): when its requests are sent, how many may be open at once, and when the stage
//! ends.

use std::time::Duration;

use super::args::{Args, Spacing, TimingArgs};
use crate::load::{ArrivalPattern, StageSpec};

/// A stage that has no other end sends this many requests, or `REQUESTS_PER_CLIENT` times its
/// concurrency if that is more.
const DEFAULT_REQUESTS: u64 = 100;
const REQUESTS_PER_CLIENT: u64 = 4;
/// The length of each stage of `--find-max` (a search for the highest rate that meets `--slo`),
/// unless `--duration` or `--requests` is given.
const SEARCH_STAGE_DURATION: Duration = Duration::from_secs(20);
/// The requests a second with which `--find-max` starts, unless `--rate` is given.
const SEARCH_START_RATE: f64 = 1.0;
/// One thread can read about this many streams, at 100 tokens a second each.
const STREAMS_PER_THREAD: usize = 512;

impl Args {
    /// Returns the number of runtime threads. `--threads` sets it. Otherwise it is what
    /// `--concurrency` needs, or all cores without that flag. More is not better, because threads
    /// with little to do spend more time on waking each other than on the work.
    pub fn threads(&self, cores: usize) -> usize {
        if let Some(threads) = self.timing.threads {
            return threads as usize;
        }
        let Some(&max_concurrency) = self.timing.concurrency.iter().max() else {
            return cores;
        };
        let parallel_stages = if self.timing.split_stages {
            self.target.urls.len()
        } else {
            1
        };
        let streams = max_concurrency as usize * parallel_stages;
        streams.div_ceil(STREAMS_PER_THREAD).clamp(1, cores)
    }
}

impl TimingArgs {
    /// Returns the stages for prompts that have no times of their own.
    pub(super) fn stage_specs(&self) -> Vec<StageSpec> {
        if !self.rate.is_empty() {
            let at_each_rate = self.rate.iter().map(|&rate| self.open_loop(rate));
            return at_each_rate
                .flat_map(|arrivals| self.for_each_concurrency(arrivals, None))
                .collect();
        }
        if self.find_max {
            return self.for_each_concurrency(self.open_loop(SEARCH_START_RATE), None);
        }
        let closed_loop = ArrivalPattern::Closed {
            stagger: self.stagger.unwrap_or_default(),
        };
        self.for_each_concurrency(closed_loop, Some(StageSpec::DEFAULT_CONCURRENCY))
    }

    /// Returns the stages for a trace (a recording of requests), which is replayed at its own times
    /// unless `--no-replay`, `--find-max`, `--rate` or `--stagger` is given.
    pub(super) fn stage_specs_for_trace(&self) -> Vec<StageSpec> {
        if self.no_replay || self.find_max || !self.rate.is_empty() || self.stagger.is_some() {
            return self.stage_specs();
        }
        let replay = ArrivalPattern::Replay {
            speed: self.speed.unwrap_or(1.0),
        };
        self.for_each_concurrency(replay, None)
    }

    /// Returns arrivals at `rate` requests a second, which do not wait for earlier replies.
    fn open_loop(&self, rate: f64) -> ArrivalPattern {
        ArrivalPattern::Open {
            rate,
            ramp_to: self.ramp_to,
            burstiness: self
                .burstiness
                .or(self.arrivals.and_then(Spacing::burstiness)),
        }
    }

    /// Returns a stage for each value of `--concurrency`. Without that flag, returns one stage
    /// whose cap on open requests is `default`, where `None` is no cap.
    fn for_each_concurrency(
        &self,
        arrivals: ArrivalPattern,
        default: Option<u32>,
    ) -> Vec<StageSpec> {
        if self.concurrency.is_empty() {
            return vec![self.stage_spec(arrivals, default)];
        }
        self.concurrency
            .iter()
            .map(|&concurrency| self.stage_spec(arrivals, Some(concurrency)))
            .collect()
    }

    fn stage_spec(&self, arrivals: ArrivalPattern, concurrency: Option<u32>) -> StageSpec {
        let duration = match self.duration {
            None if self.find_max && self.requests.is_none() => Some(SEARCH_STAGE_DURATION),
            duration => duration,
        };
        let ends_by_itself =
            duration.is_some() || matches!(arrivals, ArrivalPattern::Replay { .. });
        let requests = match self.requests {
            Some(requests) => Some(requests.into()),
            None if ends_by_itself => None,
            None => {
                let clients = u64::from(concurrency.unwrap_or(0));
                Some(DEFAULT_REQUESTS.max(REQUESTS_PER_CLIENT * clients))
            }
        };
        StageSpec {
            arrivals,
            concurrency,
            requests,
            duration,
        }
    }
}

impl Spacing {
    /// Returns the value of `--burstiness` that this name stands for, or `None` for equal gaps.
    fn burstiness(self) -> Option<f64> {
        match self {
            Self::Even => None,
            Self::Poisson => Some(1.0),
            Self::Bursty => Some(0.25),
        }
    }
}

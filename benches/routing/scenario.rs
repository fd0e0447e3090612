//! One row of the routing benchmark: a fleet, a kind of prompts and latency limits, and the search
//! for the highest request rate at which a router keeps to those limits.
//!
//! The prompts are made up, or come from Mooncake's trace, a public recording of a chat service.

use std::{env, error::Error, time::Duration};

use usher::bench::{CacheReporting, Hardware, Request, Router, Scheduler, Served, play};

use crate::{
    baselines::{BaselinePolicy, BaselineRouter},
    workloads::{self, OutputLengths, Prompts, Workload},
};

/// A rate is sustained if this share of the requests meets the latency limits.
const REQUIRED_ATTAINMENT: f64 = 0.95;
/// The number of requests divided by this is the warm-up: the first tenth, which fills the caches
/// and is not counted.
const WARM_UP_DIVISOR: usize = 10;
/// The search ends when the rate is known to within this factor.
const PRECISION: f64 = 1.01;
/// The requests a second at which a search starts that has no rate to beat.
const FIRST_RATE: f64 = 0.125;
/// The factor by which a search raises the rate when it has a rate to beat. It is small because one
/// setting of a policy is seldom far better than another.
const FINE_GROWTH: f64 = 1.15;

/// The highest sustained rate of each router, in requests a second.
#[derive(Default)]
pub struct Rates {
    /// Each baseline at its best setting, in the order of [`BaselinePolicy::all`].
    pub baselines: [f64; 5],
    pub usher: f64,
}

#[derive(Clone)]
pub struct Scenario {
    pub name: String,
    fleet: Vec<Hardware>,
    prompts: Prompts,
    /// The limit on a request's time to first token.
    max_first_token: Duration,
    /// The limit on a request's mean time for each further token.
    max_per_token: Duration,
    output_lengths: OutputLengths,
    cache_reporting: CacheReporting,
}

impl Scenario {
    /// Makes a scenario with one reference engine at each of `speeds`.
    pub fn new(fleet_name: &str, speeds: [f64; 8], prompts: Prompts) -> Self {
        let prompts_name = format!("{prompts:?}").to_lowercase();
        // Mooncake's prompts are so long that prefill alone takes many seconds.
        let first_token_seconds = if prompts == Prompts::Mooncake { 30 } else { 2 };
        Self {
            name: format!("{fleet_name}, {prompts_name}"),
            fleet: speeds
                .map(|speed| Hardware {
                    speed,
                    ..Hardware::REFERENCE
                })
                .into(),
            prompts,
            max_first_token: Duration::from_secs(first_token_seconds),
            max_per_token: Duration::from_millis(60),
            output_lengths: OutputLengths::Hidden,
            cache_reporting: CacheReporting::Hidden,
        }
    }

    /// Returns copies of this scenario that each change one assumption, to show whether the result
    /// depends on it. In the last, requests state their output lengths and engines report their
    /// cache hits. A step is an engine's round of one token for each running request, and "per
    /// request" is the time that each request adds to it.
    pub fn variations(&self) -> [Self; 13] {
        // The number after each name multiplies the latency limits. A step's fixed time and its
        // time per request are each only part of the step, so four times either gets a factor of 2.
        [
            self.vary("all times × 4", 4.0, |engine| engine.speed /= 4.0),
            self.vary("all times ÷ 4", 0.25, |engine| engine.speed *= 4.0),
            self.vary("step × 4", 2.0, |engine| engine.step *= 4),
            self.vary("step ÷ 4", 1.0, |engine| engine.step /= 4),
            self.vary("per request × 4", 2.0, |engine| engine.per_request *= 4),
            self.vary("per request ÷ 4", 1.0, |engine| engine.per_request /= 4),
            self.vary("prefill × 4", 4.0, |engine| engine.per_prefill_token *= 4),
            self.vary("prefill ÷ 4", 1.0, |engine| engine.per_prefill_token /= 4),
            self.vary("slots × 4", 1.0, |engine| engine.slots *= 4),
            self.vary("slots ÷ 4", 1.0, |engine| engine.slots /= 4),
            self.vary("cache × 4", 1.0, |engine| engine.cache_tokens *= 4),
            self.vary("cache ÷ 4", 1.0, |engine| engine.cache_tokens /= 4),
            Self {
                name: format!("{}: with lengths and usage", self.name),
                output_lengths: OutputLengths::Stated,
                cache_reporting: CacheReporting::Reported,
                ..self.clone()
            },
        ]
    }

    /// Returns a copy with `change` applied to every engine. The latency limits are multiplied by
    /// `limit_factor`, so that they stay in proportion to slower or faster engines.
    fn vary(&self, name: &str, limit_factor: f64, change: impl Fn(&mut Hardware)) -> Self {
        let mut varied = Self {
            name: format!("{}: {name}", self.name),
            max_first_token: self.max_first_token.mul_f64(limit_factor),
            max_per_token: self.max_per_token.mul_f64(limit_factor),
            ..self.clone()
        };
        for engine in &mut varied.fleet {
            change(engine);
        }
        varied
    }

    /// Returns the mean rates over `seeds` made-up workloads, or the rates for Mooncake's trace.
    /// Returns `None` if the scenario needs that trace and `MOONCAKE` is not set.
    pub fn measure(&self, seeds: u64) -> Result<Option<Rates>, Box<dyn Error>> {
        if self.prompts == Prompts::Mooncake {
            let Some(path) = env::var_os("MOONCAKE") else {
                return Ok(None);
            };
            return Ok(Some(self.rates(&workloads::mooncake(path.as_ref())?)));
        }
        let mut means = Rates::default();
        for seed in 1..=seeds {
            let rates = self.rates(&workloads::made_up(
                self.prompts,
                self.output_lengths,
                seed,
            )?);
            for (mean, rate) in means.baselines.iter_mut().zip(rates.baselines) {
                *mean += rate / seeds as f64;
            }
            means.usher += rates.usher / seeds as f64;
        }
        Ok(Some(means))
    }

    fn rates(&self, workload: &Workload) -> Rates {
        let no_rate_to_beat = 0.0;
        let usher = self.highest_rate(workload, no_rate_to_beat, || {
            let slots = self.fleet.iter().map(|engine| engine.slots);
            Scheduler::new(slots, self.cache_reporting)
        });
        let baselines = BaselinePolicy::all().map(|(_, settings)| {
            let mut best = 0.0;
            for policy in settings {
                best =
                    self.highest_rate(workload, best, || BaselineRouter::new(policy, &self.fleet));
            }
            best
        });
        Rates { baselines, usher }
    }

    /// Returns the highest rate that a router sustains, or `rate_to_beat` if that is higher. A
    /// `rate_to_beat` of 0 means that there is none. Each try gets a new router.
    fn highest_rate<R: Router>(
        &self,
        workload: &Workload,
        rate_to_beat: f64,
        new_router: impl Fn() -> R,
    ) -> f64 {
        let sustains = |rate| self.sustains(workload, rate, &mut new_router());
        let (mut high, growth) = if rate_to_beat > 0.0 {
            (rate_to_beat * PRECISION, FINE_GROWTH)
        } else {
            (FIRST_RATE, 2.0)
        };
        let mut low = rate_to_beat;
        // Climbing from below finds the first rate that fails, and not a higher rate that happens
        // to pass.
        while sustains(high) {
            low = high;
            high *= growth;
        }
        // Bisection on a logarithmic scale narrows the interval.
        while low > 0.0 && high > low * PRECISION {
            let middle = f64::sqrt(low * high);
            if sustains(middle) {
                low = middle;
            } else {
                high = middle;
            }
        }
        low
    }

    /// Plays the workload at `rate` requests a second, and returns whether enough requests met the
    /// limits.
    fn sustains(&self, workload: &Workload, rate: f64, router: &mut dyn Router) -> bool {
        let served = play(&self.fleet, &arrivals_at_rate(workload, rate), router);
        let counted = &served[served.len() / WARM_UP_DIVISOR..];
        let good = counted
            .iter()
            .flatten()
            .filter(|served| self.meets_limits(served))
            .count();
        good as f64 >= REQUIRED_ATTAINMENT * counted.len() as f64
    }

    fn meets_limits(&self, served: &Served) -> bool {
        let decode_time = served.last_token - served.first_token;
        served.first_token <= self.max_first_token
            && decode_time <= self.max_per_token * (served.output_tokens - 1)
    }
}

/// Scales a workload's times, which average one request a second, to `rate` requests a second. The
/// first half of the warm-up arrives at half that rate, because the caches are still empty.
fn arrivals_at_rate(workload: &Workload, rate: f64) -> Vec<(Duration, &Request)> {
    let (half_rate_until, _) = workload[workload.len() / WARM_UP_DIVISOR / 2];
    workload
        .iter()
        .map(|(arrival, request)| {
            // Times up to `half_rate_until` are doubled, and later ones are shifted to follow.
            let stretched = arrival + arrival.min(half_rate_until);
            (Duration::from_secs_f64(stretched / rate), request)
        })
        .collect()
}

//! The highest request rate that each way of routing sustains on eight simulated engines, in virtual time.
//!
//! `cargo bench --bench routing [-- FILTER]`. `MOONCAKE` is the path of Mooncake's conversation trace.

mod baselines;
mod workloads;

use std::{env, error::Error, time::Duration};

use usher::bench::{Hardware, Request, Router, Scheduler, Served, play};

use self::{
    baselines::{Baseline, Rule},
    workloads::{Prompts, Workload},
};

const EQUAL: [f64; 8] = [1.0; 8];
const MIXED: [f64; 8] = [2.0, 2.0, 1.0, 1.0, 1.0, 0.5, 0.5, 0.5];
/// This share of the requests has to meet the limits. The first tenth, while caches fill, is not counted.
const ATTAINMENT: f64 = 0.95;
const WARM_UP: usize = 10;
/// The search ends when the rate is known to within this factor.
const PRECISION: f64 = 1.01;

type Failure = Box<dyn Error>;

#[derive(Clone)]
struct Scenario {
    name: String,
    fleet: Vec<Hardware>,
    prompts: Prompts,
    first_token: Duration,
    per_token: Duration,
    tells_length: bool,
    reports_usage: bool,
}

impl Scenario {
    fn new(fleet: &str, speeds: [f64; 8], prompts: Prompts) -> Self {
        Self {
            name: format!("{fleet}, {}", format!("{prompts:?}").to_lowercase()),
            fleet: speeds
                .map(|speed| Hardware {
                    speed,
                    ..Hardware::REFERENCE
                })
                .into(),
            prompts,
            first_token: Duration::from_secs(if prompts == Prompts::Mooncake { 30 } else { 2 }),
            per_token: Duration::from_millis(60),
            tells_length: false,
            reports_usage: false,
        }
    }

    fn with(&self, name: &str, change: impl Fn(&mut Self)) -> Self {
        let mut changed = Self {
            name: format!("{}: {name}", self.name),
            ..self.clone()
        };
        change(&mut changed);
        changed
    }

    /// With a change to every engine that makes it up to `slower` times slower, and limits as much longer.
    fn on(&self, name: &str, slower: f64, change: impl Fn(&mut Hardware)) -> Self {
        self.with(name, |scenario| {
            scenario.fleet.iter_mut().for_each(&change);
            (scenario.first_token, scenario.per_token) = (
                self.first_token.mul_f64(slower),
                self.per_token.mul_f64(slower),
            );
        })
    }

    fn variations(&self) -> [Self; 13] {
        [
            self.on("all times × 4", 4.0, |engine| engine.speed /= 4.0),
            self.on("all times ÷ 4", 0.25, |engine| engine.speed *= 4.0),
            self.on("step × 4", 2.0, |engine| engine.step *= 4),
            self.on("step ÷ 4", 1.0, |engine| engine.step /= 4),
            self.on("per request × 4", 2.0, |engine| engine.per_request *= 4),
            self.on("per request ÷ 4", 1.0, |engine| engine.per_request /= 4),
            self.on("prefill × 4", 4.0, |engine| engine.per_prefill_token *= 4),
            self.on("prefill ÷ 4", 1.0, |engine| engine.per_prefill_token /= 4),
            self.on("slots × 4", 1.0, |engine| engine.slots *= 4),
            self.on("slots ÷ 4", 1.0, |engine| engine.slots /= 4),
            self.on("cache × 4", 1.0, |engine| engine.cache_tokens *= 4),
            self.on("cache ÷ 4", 1.0, |engine| engine.cache_tokens /= 4),
            self.with("with lengths and usage", |scenario| {
                (scenario.tells_length, scenario.reports_usage) = (true, true)
            }),
        ]
    }

    fn sustains(&self, workload: &Workload, rate: f64, router: &mut dyn Router) -> bool {
        let arrivals = at_rate(workload, rate);
        let served = play(&self.fleet, &arrivals, router);
        let is_good = |Served {
                           first,
                           last,
                           tokens: (tokens, _),
                       }: Served| {
            first <= self.first_token && last - first <= self.per_token * (tokens - 1)
        };
        let counted = &served[served.len() / WARM_UP..];
        counted
            .iter()
            .filter(|served| served.is_some_and(is_good))
            .count() as f64
            >= ATTAINMENT * counted.len() as f64
    }

    /// The highest rate that a router sustains, or `floor` if that is not above it.
    fn highest_rate(
        &self,
        workload: &Workload,
        floor: f64,
        router: impl Fn() -> Box<dyn Router>,
    ) -> f64 {
        let sustains = |rate| self.sustains(workload, rate, &mut *router());
        // Doubling from below finds the first rate that fails, and no rate beyond it that happens to pass.
        let (mut low, mut high) = (
            floor,
            if floor > 0.0 {
                floor * PRECISION
            } else {
                0.125
            },
        );
        while sustains(high) {
            (low, high) = (high, high * if floor > 0.0 { 1.15 } else { 2.0 });
        }
        while low > 0.0 && high > low * PRECISION {
            let middle = f64::sqrt(low * high);
            *(if sustains(middle) {
                &mut low
            } else {
                &mut high
            }) = middle;
        }
        low
    }

    /// The rate of each baseline at its best setting, and then usher's.
    fn rates(&self, workload: &Workload) -> [f64; 6] {
        let best_of = |rules: Vec<Rule>| {
            let rate = |floor, rule| {
                self.highest_rate(workload, floor, || {
                    Box::new(Baseline::new(rule, &self.fleet))
                })
            };
            rules.into_iter().fold(0.0, rate)
        };
        let scheduler = || {
            Scheduler::new(
                self.fleet.iter().map(|engine| engine.slots),
                self.reports_usage,
            )
        };
        let balanced = self.highest_rate(workload, 0.0, || Box::new(scheduler()));
        let [a, b, c, d, e] = Rule::all().map(|(_, rules)| best_of(rules));
        [a, b, c, d, e, balanced]
    }

    /// The mean rates over some seeds. `None` without the trace that it needs.
    fn measure(&self, seeds: u64) -> Result<Option<[f64; 6]>, Failure> {
        if self.prompts == Prompts::Mooncake {
            let trace = env::var_os("MOONCAKE")
                .map(|path| workloads::mooncake(path.as_ref()))
                .transpose()?;
            return Ok(trace.map(|trace| self.rates(&trace)));
        }
        let mut means = [0.0; 6];
        for seed in 1..=seeds {
            let rates = self.rates(&workloads::made_up(self.prompts, self.tells_length, seed)?);
            means
                .iter_mut()
                .zip(rates)
                .for_each(|(mean, rate)| *mean += rate / seeds as f64);
        }
        Ok(Some(means))
    }
}

/// The first half of the warm-up comes at half the rate.
fn at_rate(workload: &Workload, rate: f64) -> Vec<(Duration, &Request)> {
    let eased_in = workload[workload.len() / WARM_UP / 2].0;
    workload
        .iter()
        .map(|(at, request)| {
            (
                Duration::from_secs_f64((at + at.min(eased_in)) / rate),
                request,
            )
        })
        .collect()
}

fn main() -> Result<(), Failure> {
    let filter = env::args()
        .skip(1)
        .find(|argument| !argument.starts_with("--"))
        .unwrap_or_default();
    let on_both = |prompts| {
        [
            Scenario::new("equal", EQUAL, prompts),
            Scenario::new("mixed", MIXED, prompts),
        ]
    };
    let main = [Prompts::Unrelated, Prompts::Shared, Prompts::Mooncake]
        .map(on_both)
        .concat();
    let mut others = on_both(Prompts::Popular).to_vec();
    others.extend(
        [&main[1], &main[2], &main[3]]
            .into_iter()
            .flat_map(Scenario::variations),
    );

    for (mut scenarios, seeds) in [(main, 3), (others, 1)] {
        scenarios.retain(|scenario| scenario.name.contains(&filter));
        if scenarios.is_empty() {
            continue;
        }
        let names = Rule::all().map(|(name, _)| name).join(" | ");
        println!(
            "| requests a second | {names} | balanced | ÷ best |\n|{}",
            " --- |".repeat(8)
        );
        let mut ratios = Vec::new();
        for scenario in scenarios {
            let Some(rates @ [.., balanced]) = scenario.measure(seeds)? else {
                println!("| {} | NOT RUN: set MOONCAKE |", scenario.name);
                continue;
            };
            let ratio = balanced / rates.into_iter().take(5).fold(0.0, f64::max);
            println!(
                "| {} | {} | {ratio:.2} |",
                scenario.name,
                rates.map(|rate| format!("{rate:.2}")).join(" | ")
            );
            ratios.push(ratio.ln());
        }
        println!(
            "\nGeometric mean: {:.3}\n",
            (ratios.iter().sum::<f64>() / ratios.len() as f64).exp()
        );
    }
    Ok(())
}

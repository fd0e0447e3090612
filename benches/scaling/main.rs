//! Compares what a day of traffic costs under usher's scaler and under other rules, on simulated
//! engines in virtual time. The rules that are not usher's are tuned to the least cost at which 95%
//! of requests get a slot within 2 s.
//!
//! Run it with `TRACES=FOLDER cargo bench --bench scaling [-- FILTER]`. The folder holds Azure's
//! two LLM inference traces, which are recordings of requests' times and lengths. FILTER is a trace
//! (`conv`, `code`), a comparison (`usher`, `mix`, `foresight`, `knative`, `fallback`), or both,
//! as in `"conv mix"`.

mod fallback;
mod foresight;
mod knative;
mod trace;

use std::{env, error::Error, ops::Range, path::Path, time::Duration};

use usher::bench::PoolSetup;

use self::{
    knative::Knative,
    trace::{DayResult, Trace},
};

/// How long a worker takes from its order until it is ready.
const START_TIME: Duration = Duration::from_secs(90);
const MAX_WORKERS: u32 = 40;
/// Ever larger fixed pools are tried until one gives this share of requests a slot within 2 s. A
/// larger pool could gain next to nothing.
const NEAR_PERFECT_ATTAINMENT: f64 = 0.998;

/// A kind of worker.
#[derive(Clone, Copy)]
struct Group {
    name: &'static str,
    /// The speed as a multiple of the reference engine's.
    speed: f64,
    /// Dollars per hour.
    price: f64,
}

const MEDIUM: Group = Group {
    name: "medium",
    speed: 1.0,
    price: 1.0,
};
const SMALL: Group = Group {
    name: "small",
    speed: 0.4,
    price: 0.45,
};
const LARGE: Group = Group {
    name: "large",
    speed: 3.0,
    price: 2.4,
};

fn main() -> Result<(), Box<dyn Error>> {
    let folder = env::var("TRACES")
        .map_err(|_| "set TRACES to the folder with AzureLLMInferenceTrace_conv.csv")?;
    let filter = env::args()
        .skip(1)
        .find(|argument| !argument.starts_with("--"))
        .unwrap_or_default();
    for name in ["conv", "code"] {
        let is_wanted = |comparison: &str| format!("{name} {comparison}").contains(&filter);
        if ["usher", "mix", "foresight", "knative", "fallback"]
            .into_iter()
            .any(is_wanted)
        {
            println!("\nAzure's {name} trace\n");
            let path = Path::new(&folder).join(format!("AzureLLMInferenceTrace_{name}.csv"));
            print_table(&Trace::read(&path)?, is_wanted)?;
        }
    }
    Ok(())
}

/// Prints a Markdown table with usher's result, and the rows of each wanted comparison.
fn print_table(trace: &Trace, is_wanted: impl Fn(&str) -> bool) -> Result<(), Box<dyn Error>> {
    println!(
        "| rule | $ a day | slot in 2 s, % | first token in 2 s, % | starts | most workers \
         | to the fallback, % | usher ÷ it |"
    );
    println!("| --- | --- | --- | --- | --- | --- | --- | --- |");
    let medium_pool = pool_of(&[MEDIUM])?;
    let usher = play_usher(trace, &medium_pool);
    print_row("usher, default settings", &usher, &usher);

    if is_wanted("mix") {
        let mixed = play_usher(trace, &pool_of(&[MEDIUM, SMALL, LARGE])?);
        print_row("usher, three kinds", &mixed, &usher);
        for group in [SMALL, LARGE] {
            let result = play_usher(trace, &pool_of(&[group])?);
            print_row(&format!("usher, {} only", group.name), &result, &usher);
        }
    }
    if is_wanted("foresight") {
        let fixed_pools = play_fixed_pools(trace, &medium_pool);
        if let Some(smallest) = fixed_pools.iter().find(|result| result.passes()) {
            print_row("the best fixed fleet", smallest, &usher);
        }
        if let Some(result) = play_with_foresight(trace, &medium_pool, &fixed_pools) {
            print_row("knows the future", &result, &usher);
        }
    }
    if is_wanted("fallback") {
        print_fallback_rows(trace, &usher)?;
    }
    if is_wanted("knative")
        && let Some((settings, result)) =
            knative::tune(|settings| play_knative(trace, &medium_pool, settings))
    {
        let name = format!(
            "Knative, target {:.1}, delay {:?}",
            settings.target, settings.scale_down_delay
        );
        print_row(&name, &result, &usher);
    }
    Ok(())
}

/// Prints usher's results with a fallback at several prices, and the cheapest fixed pool with one.
fn print_fallback_rows(trace: &Trace, usher: &DayResult) -> Result<(), String> {
    let pool_with_fallback = |price_factor| {
        PoolSetup::parse(&(config_of(&[MEDIUM]) + &fallback::config(price_factor * MEDIUM.price)))
    };
    for price_factor in [3.0, 1.5, 10.0] {
        let result = play_usher(trace, &pool_with_fallback(price_factor)?);
        let name = format!("usher, a fallback at {price_factor} times the price");
        print_row(&name, &result, usher);
    }
    let fixed = fallback::cheapest_fixed_pool(trace, &pool_with_fallback(3.0)?);
    print_row(
        "the best fixed fleet, a fallback at 3 times the price",
        &fixed,
        usher,
    );
    Ok(())
}

fn print_row(name: &str, result: &DayResult, usher: &DayResult) {
    let totals = &result.totals;
    println!(
        "| {name} | {:.1} | {:.1} | {:.1} | {} | {} | {:.1} | {:.2} |",
        totals.dollars,
        100.0 * totals.attainment(),
        100.0 * result.first_token_attainment,
        totals.cold_starts,
        totals.peak_workers,
        100.0 * totals.spilled_share(),
        usher.totals.dollars / totals.dollars,
    );
}

/// Returns a pool with these groups and usher's default scaling settings.
fn pool_of(groups: &[Group]) -> Result<PoolSetup, String> {
    PoolSetup::parse(&config_of(groups))
}

fn config_of(groups: &[Group]) -> String {
    let mut config = String::from("[[endpoints]]\nname = 'llm'\n[endpoints.scaling]\n");
    for Group { name, speed, price } in groups {
        config += &format!(
            "[[endpoints.groups]]\n\
             name = '{name}'\n\
             provider = 'process'\n\
             command = ['engine']\n\
             slots = 16\n\
             speed = {speed}\n\
             price = {price}\n\
             max_workers = {MAX_WORKERS}\n\
             start_time = '{START_TIME:?}'\n"
        );
    }
    config
}

/// Plays the day with usher's own scaler.
fn play_usher(trace: &Trace, setup: &PoolSetup) -> DayResult {
    let sizing_rule = None;
    trace.play(setup, sizing_rule)
}

/// Returns the results of fixed pools of one worker, two workers, and so on.
fn play_fixed_pools(trace: &Trace, setup: &PoolSetup) -> Vec<DayResult> {
    let mut results = Vec::new();
    for workers in 1..=MAX_WORKERS {
        let result = trace.play(setup, Some(&mut |_, _, _| workers));
        let is_large_enough = result.totals.attainment() >= NEAR_PERFECT_ATTAINMENT;
        results.push(result);
        if is_large_enough {
            break;
        }
    }
    results
}

/// Tunes both schedules that know the future, and returns the cheapest day that passes.
fn play_with_foresight(
    trace: &Trace,
    setup: &PoolSetup,
    fixed_pools: &[DayResult],
) -> Option<DayResult> {
    let play = |schedule: Vec<u32>| {
        let mut rule = |now, _, _| foresight::workers_at(&schedule, now).min(MAX_WORKERS);
        trace.play(setup, Some(&mut rule))
    };
    let on_time: Vec<_> = fixed_pools
        .iter()
        .map(|result| &result.on_time_by_minute[..])
        .collect();
    // Each round replays a whole day. Eight narrow this range to about 2%, as seven do the next.
    let rounds = 8;
    let optimised = bisect(0.5..200.0, rounds, |worker_minute_cost| {
        play(foresight::cheapest_schedule(&on_time, worker_minute_cost))
    });
    let work = trace.work_by_minute();
    let rounds = 7;
    let proportional = bisect(0.1..1.5, rounds, |utilization| {
        play(foresight::proportional_schedule(&work, utilization))
    });
    [optimised, proportional]
        .into_iter()
        .flatten()
        .min_by(DayResult::cmp_cost)
}

fn play_knative(trace: &Trace, setup: &PoolSetup, settings: knative::KnativeSettings) -> DayResult {
    let mut knative = Knative::new(settings);
    let mut rule = |now, open_requests, ready_workers| {
        knative
            .desired_workers(now, open_requests, ready_workers)
            .min(MAX_WORKERS)
    };
    trace.play(setup, Some(&mut rule))
}

/// Bisects a setting that passes at the start of `range` and fails at its end, on a logarithmic
/// scale. Returns the cheapest day that passed in any of the `rounds`.
fn bisect(range: Range<f64>, rounds: u32, play: impl Fn(f64) -> DayResult) -> Option<DayResult> {
    let mut low = range.start;
    let mut high = range.end;
    let mut passed = Vec::new();
    for _ in 0..rounds {
        let middle = f64::sqrt(low * high);
        let result = play(middle);
        if result.passes() {
            low = middle;
            passed.push(result);
        } else {
            high = middle;
        }
    }
    passed.into_iter().min_by(DayResult::cmp_cost)
}

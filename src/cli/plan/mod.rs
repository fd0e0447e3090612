//! `usher plan`: replays traffic against a config in virtual time, and reports what the pool would
//! cost and how well it would serve. The simulation itself is `crate::sim::fleet`. A scenario is
//! one config, or a variant of it from `--compare`.

mod args;
mod report;
mod scenarios;
mod speeds;
mod traffic;

use std::{io::Write, process::ExitCode, thread};

use anyhow::{Context, anyhow};

pub use self::args::Args;
use self::{
    report::{PlanReport, ScenarioResult, describe_engines},
    scenarios::Scenario,
    traffic::PlannedTraffic,
};
use super::output_file::{check_writable, save};
use crate::{load::Slo, sim::fleet::RequestTiming};

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let scenarios = scenarios::from_args(args)?;
    let traffic = PlannedTraffic::from_args(&args.traffic)?;
    for path in [&args.json, &args.html].into_iter().flatten() {
        check_writable(path)?;
    }

    let first_setup = &scenarios.first().context("there is no --config")?.setup;
    // All scenarios are judged by the first scenario's target. Otherwise a longer
    // `target_queue_time` would look like better service.
    let max_slot_wait = first_setup.scaling.target_queue_time;
    let is_good = |timing: &RequestTiming| match args.slo {
        Some(slo) => meets_slo(timing, slo),
        None => timing.slot_wait <= max_slot_wait,
    };
    let goal = match args.slo {
        Some(slo) => slo.to_string(),
        None => format!("a slot within {max_slot_wait:?}"),
    };
    let engines = describe_engines(first_setup);
    print_line!(
        "Simulating {}\n{}\nA request is good with {goal}.\n",
        traffic.description,
        engines.join("\n")
    );

    let report = PlanReport {
        traffic: &traffic,
        goal,
        engines,
        has_fallbacks: scenarios
            .iter()
            .any(|scenario| !scenario.setup.fallbacks.is_empty()),
        results: replay_all(&scenarios, &traffic, &is_good)?,
    };
    print_line!("{}", report.table());
    // Both files are tried before an error is returned.
    let json_saved = save(args.json.as_deref(), |file| {
        Ok(serde_json::to_writer_pretty(file, &report.json())?)
    });
    let html_saved = save(args.html.as_deref(), |file| {
        file.write_all(report.page().as_bytes())
    });
    json_saved.and(html_saved)?;
    Ok(ExitCode::SUCCESS)
}

fn meets_slo(timing: &RequestTiming, slo: Slo) -> bool {
    let decode_time = timing.last_token - timing.first_token;
    // An answer of one token has no time per token.
    let per_token = decode_time.checked_div(timing.output_tokens - 1);
    slo.is_met(timing.first_token, per_token, timing.last_token)
}

/// Replays the same traffic in every scenario, as many at once as there are cores. The results are
/// in the scenarios' order.
fn replay_all(
    scenarios: &[Scenario],
    traffic: &PlannedTraffic,
    is_good: &(dyn Fn(&RequestTiming) -> bool + Sync),
) -> anyhow::Result<Vec<ScenarioResult>> {
    let replay = |scenario: &Scenario| {
        // Without a rule of its own, a replay sizes the pool with usher's scaler.
        let sizing_rule = None;
        ScenarioResult {
            name: scenario.name.clone(),
            totals: scenario.setup.replay(
                traffic.arrivals(),
                traffic.duration(),
                is_good,
                sizing_rule,
            ),
        }
    };
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let mut results = Vec::new();
    for batch in scenarios.chunks(cores) {
        let batch_results: Result<Vec<_>, _> = thread::scope(|scope| {
            let threads: Vec<_> = batch
                .iter()
                .map(|scenario| scope.spawn(|| replay(scenario)))
                .collect();
            threads.into_iter().map(|thread| thread.join()).collect()
        });
        results.extend(batch_results.map_err(|_| anyhow!("a replay has crashed"))?);
    }
    Ok(results)
}

//! `usher load`: runs a load test against a gateway's pool or an engine, and reports the results.
//!
//! The tester itself is `crate::load`. This module turns flags into its inputs: the `workload`
//! (which prompts), the `stages` (each a period at one level of load: how many requests, and how
//! fast), the `targets` (where they go) and the `plan` (how each is made). The flags are checked
//! before any load is sent.

mod args;
mod output;
mod plan;
mod stages;
mod targets;
mod terminal;
mod verdict;
mod workload;

use std::{process::ExitCode, sync::Arc};

use anyhow::{Context, ensure};
use futures_util::future::join_all;
use rand::{SeedableRng, rngs::Xoshiro256PlusPlus, seq::SliceRandom};
use tokio_util::sync::CancellationToken;

pub use self::{args::Args, terminal::TerminalObserver, verdict::ensure_any_succeeded};
use super::signals::{OnTerminalClosed, run_with_shutdown};
use crate::{
    load::{
        LoadPlan, Runner, StageResult, StageSpec,
        report::{LoadReport, table},
        target::LoadTarget,
        workload::Prompts,
    },
    text::excerpt,
};

/// `--dry-run` shows this many conversations, and this many characters of each prompt.
const PREVIEW_CONVERSATIONS: usize = 10;
const PREVIEW_CHARS: usize = 70;

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let tokenizer = args.load_tokenizer().await?;
    // A random seed has only 32 bits, which keeps it short to print and to type again.
    let seed = args
        .timing
        .seed
        .unwrap_or_else(|| rand::random::<u32>().into());
    let (workload, prompts_description) = args.workload(tokenizer.as_ref(), seed)?;
    let specs = match workload.prompts {
        Prompts::Trace { .. } => args.timing.stage_specs_for_trace(),
        _ => args.timing.stage_specs(),
    };
    let base_plan = LoadPlan {
        tokenizer,
        ..LoadPlan::new(workload, seed)
    };
    if args.output.dry_run {
        print_preview(&base_plan, &prompts_description, &specs);
        return Ok(ExitCode::SUCCESS);
    }
    ensure!(
        !args.timing.find_max || specs.len() == 1,
        "--find-max chooses its own stages; give one --rate and one --concurrency at most"
    );

    // Signals are caught only from here on. Before, they simply end the process, because a long
    // read of a dataset would not notice a request to stop.
    run_with_shutdown(OnTerminalClosed::Stop, |stop| {
        run_test(&args, base_plan, &prompts_description, specs, stop)
    })
    .await
}

/// Connects to the targets, runs the stages, and prints and writes the results.
async fn run_test(
    args: &Args,
    base_plan: LoadPlan,
    prompts_description: &str,
    specs: Vec<StageSpec>,
    stop: CancellationToken,
) -> anyhow::Result<ExitCode> {
    let seed = base_plan.seed;
    let baseline = args.checks.read_baseline()?;
    let targets = args.prepare_targets().await?;
    let plan = Arc::new(args.complete_plan(base_plan, &targets)?);
    let targets: Vec<_> = targets.into_iter().map(Arc::new).collect();
    let first_target = targets.first().context("there is nothing to test")?;
    let mut report = LoadReport {
        plan: &plan,
        target: first_target,
        prompts: prompts_description,
        stages: &[],
        search_result: None,
        checks: Vec::new(),
    };
    args.checks.validate_thresholds(&report)?;
    let terminal = Arc::new(args.output.prepare()?);

    let addresses: Vec<_> = targets.iter().map(|target| &*target.description).collect();
    print_line!(
        "Testing {} as {}, with seed {seed}.\nPrompts: {prompts_description}\n",
        addresses.join(", "),
        first_target.backend
    );
    let runner_for = |target: &Arc<LoadTarget>| Runner {
        plan: plan.clone(),
        sender: target.clone(),
        observer: terminal.clone(),
        label: if targets.len() > 1 {
            format!("{}, ", target.description)
        } else {
            String::new()
        },
        stop: stop.clone(),
    };
    // Only `--split-stages` makes several targets. Without it, all URLs form one target.
    let stages = if args.timing.find_max {
        let search = runner_for(first_target);
        let (stages, search_result) = search.find_max_rate(specs[0], args.checks.slo_target).await;
        report.search_result = Some(search_result);
        stages
    } else if targets.len() == 1 {
        let run_index = 0;
        runner_for(first_target).run_stages(&specs, run_index).await
    } else {
        run_split_stages(specs, targets.iter().map(runner_for).collect(), seed).await
    };
    let request_file_written = terminal
        .finish()
        .context("cannot write the --per-request file");

    report.stages = &stages;
    report.checks = args.checks.evaluate(&report, baseline.as_ref());
    if stop.is_cancelled() {
        verdict::mark_interrupted(&mut report);
    }
    for paragraph in table::conclusion(&report) {
        print_line!("{paragraph}\n");
    }
    // The results are written before any other error is returned.
    args.output.write_results(&report)?;
    request_file_written?;
    ensure_any_succeeded(&stages)?;
    Ok(verdict::exit_code(&report))
}

/// Runs `--split-stages`, and returns all stages, the lightest first.
///
/// There is one runner for each URL. The stages are dealt to the runners in turn, lightest first,
/// and the runners go at the same time. Each takes its stages in random order, so that a machine
/// whose speed drifts over time does not look like an effect of the load.
async fn run_split_stages(
    mut specs: Vec<StageSpec>,
    runners: Vec<Runner<LoadTarget>>,
    seed: u64,
) -> Vec<StageResult> {
    // Rates are positive, so their bits sort as the numbers do.
    let by_load = |spec: &StageSpec| (spec.arrivals.rate().map(f64::to_bits), spec.concurrency);
    specs.sort_by_key(by_load);

    let mut running = Vec::new();
    for (index, runner) in runners.iter().enumerate() {
        let mut own_specs: Vec<StageSpec> = specs
            .iter()
            .copied()
            .skip(index)
            .step_by(runners.len())
            .collect();
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed.wrapping_add(index as u64));
        own_specs.shuffle(&mut rng);
        // The index gives each runner different generated text. Prompts from a file or `--prompt`
        // are the same for all.
        running.push(async move { runner.run_stages(&own_specs, index as u64).await });
    }
    let mut stages: Vec<StageResult> = join_all(running).await.into_iter().flatten().collect();
    stages.sort_by_key(|stage| by_load(&stage.spec));
    stages
}

/// Prints the stages and the first few requests, for `--dry-run`.
fn print_preview(plan: &LoadPlan, prompts_description: &str, specs: &[StageSpec]) {
    let stages: Vec<_> = specs.iter().map(StageSpec::to_string).collect();
    print_line!(
        "Prompts: {prompts_description}\nStages: {}",
        stages.join("; ")
    );
    let run_index = 0;
    let mut source = plan.workload.source(plan.seed, run_index);
    // A short trace is shown once, even if the real stages would repeat it.
    let stop_at_trace_end = true;
    source.begin_stage(stop_at_trace_end);
    for conversation in std::iter::from_fn(|| source.next()).take(PREVIEW_CONVERSATIONS) {
        let time = match conversation.trace_time {
            Some(at) => format!("at {:.3} s, ", at.as_secs_f64()),
            None => String::new(),
        };
        for turn in conversation.turns {
            print_line!(
                "  {time}{} in, up to {} out: {}",
                turn.tokens,
                turn.max_tokens,
                excerpt(&turn.text, PREVIEW_CHARS)
            );
        }
    }
}

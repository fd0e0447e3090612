//! `usher load`.

mod args;
mod output;
mod plan;
mod terminal;

use std::{process::ExitCode, sync::Arc};

use anyhow::{Context, bail, ensure};
use futures_util::future::join_all;
use rand::{SeedableRng, rngs::Xoshiro256PlusPlus, seq::SliceRandom};
use tokio_util::sync::CancellationToken;

pub use self::{
    args::Args,
    output::{check_writable, save},
    plan::read_dataset,
    terminal::Terminal,
};
use crate::{
    load::{
        Pace, Plan, Run, Stage, checks,
        report::{Report, json, table},
        target::Target,
        workload::{Prompts, Tokenizer},
    },
    text::excerpt,
};

/// The run worked, but missed a threshold or its baseline, or no rate met its SLO. 1 is an error, and 2 a wrong flag.
const MISSED: u8 = 3;

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let tokenizer = match &args.prompts.tokenizer {
        Some(name) => Some(
            Tokenizer::load(name)
                .await
                .with_context(|| format!("cannot use {name} as the --tokenizer"))?,
        ),
        None => None,
    };
    let seed = args
        .timing
        .seed
        .unwrap_or_else(|| rand::random::<u32>().into());
    let (workload, prompts) = args.workload(tokenizer.as_ref(), seed)?;
    let paces = args.paces(matches!(workload.prompts, Prompts::Trace { .. }));
    let base = Plan {
        tokenizer,
        ..Plan::new(workload, seed)
    };
    if args.output.dry_run {
        return Ok(preview(&base, &prompts, &paces));
    }
    ensure!(
        !args.timing.find_max || paces.len() == 1,
        "--find-max chooses its own stages; give one --rate and one --concurrency at most"
    );

    // Until here a signal simply ends the process, which a long read of a dataset would otherwise not notice.
    super::signals::until_stopped(|stop| measure(&args, base, &prompts, paces, stop)).await
}

async fn measure(
    args: &Args,
    base: Plan,
    prompts: &str,
    paces: Vec<Pace>,
    stop: CancellationToken,
) -> anyhow::Result<ExitCode> {
    let (seed, baseline, targets) = (base.seed, args.baseline()?, args.targets().await?);
    let (plan, targets) = (
        Arc::new(args.plan(base, &targets)?),
        targets.into_iter().map(Arc::new).collect::<Vec<_>>(),
    );
    let target = targets.first().context("there is nothing to test")?;
    let mut report = Report {
        plan: &plan,
        target,
        prompts,
        stages: &[],
        finding: None,
        checks: Vec::new(),
    };
    let example = json::example(&report);
    args.verdicts
        .thresholds
        .iter()
        .try_for_each(|rule| rule.check_key(&example))
        .map_err(anyhow::Error::msg)
        .context("--require")?;
    let terminal = Arc::new(args.output.prepare()?);

    say!(
        "Testing {} as {}, with seed {seed}.\nPrompts: {prompts}\n",
        targets
            .iter()
            .map(|t| &*t.place)
            .collect::<Vec<_>>()
            .join(", "),
        target.backend
    );
    let run = |target: &Arc<Target>| Run {
        plan: plan.clone(),
        sender: target.clone(),
        observer: terminal.clone(),
        label: if targets.len() > 1 {
            format!("{}, ", target.place)
        } else {
            String::new()
        },
        stop: stop.clone(),
    };
    let stages = if args.timing.find_max {
        let (stages, finding) = run(target)
            .find_max(paces[0], args.verdicts.slo_target)
            .await;
        report.finding = Some(finding);
        stages
    } else if let [target] = &targets[..] {
        run(target).stages(&paces, 0).await
    } else {
        split(paces, targets.iter().map(run).collect(), seed).await
    };
    let requests_written = terminal
        .finish()
        .context("cannot write the --per-request file");

    report.stages = &stages;
    // A search goes past the limit on purpose, so only the stage that it settled on is judged.
    let judged = stages.iter().filter(|stage| {
        report
            .finding
            .is_none_or(|finding| finding.max_rate == stage.pace.arrivals.rate())
    });
    let figures: Vec<_> = judged.map(|stage| json::figures(&report, stage)).collect();
    report.checks = checks::run(&figures, &args.verdicts.thresholds, baseline.as_ref());
    if stop.is_cancelled() && (!report.checks.is_empty() || report.finding.is_some()) {
        let (stage, check, found) = (
            "all".into(),
            "the run came to its end".into(),
            "interrupted".into(),
        );
        report.checks.push(checks::Check {
            stage,
            check,
            found,
            passed: false,
        });
    }
    table::conclusion(&report)
        .iter()
        .for_each(|part| say!("{part}\n"));
    args.output
        .write(&report)
        .and(requests_written)
        .and(any_succeeded(&stages))?;
    let missed = report.checks.iter().any(|check| !check.passed)
        || report.finding.is_some_and(|found| found.max_rate.is_none());
    Ok(if missed {
        MISSED.into()
    } else {
        ExitCode::SUCCESS
    })
}

/// Deals the stages out in turn, lightest first. Each run takes its own in random order, so that drift is not a trend.
async fn split(mut paces: Vec<Pace>, runs: Vec<Run<Target>>, seed: u64) -> Vec<Stage> {
    let load = |pace: &Pace| (pace.arrivals.rate().map(f64::to_bits), pace.concurrency);
    paces.sort_by_key(load);
    let lanes = (0..).zip(&runs).map(|(lane, run)| {
        let mut own: Vec<Pace> = paces
            .iter()
            .copied()
            .skip(lane as usize)
            .step_by(runs.len())
            .collect();
        own.shuffle(&mut Xoshiro256PlusPlus::seed_from_u64(
            seed.wrapping_add(lane),
        ));
        async move { run.stages(&own, lane).await }
    });
    let mut stages: Vec<Stage> = join_all(lanes).await.into_iter().flatten().collect();
    stages.sort_by_key(|stage| load(&stage.pace));
    stages
}

fn preview(plan: &Plan, prompts: &str, paces: &[Pace]) -> ExitCode {
    say!(
        "Prompts: {prompts}\nStages: {}",
        paces
            .iter()
            .map(Pace::to_string)
            .collect::<Vec<_>>()
            .join("; ")
    );
    let mut source = plan.workload.source(plan.seed, 0);
    source.begin_stage(true);
    for conversation in std::iter::from_fn(|| source.next()).take(10) {
        let at = conversation
            .at
            .map(|at| format!("at {:.3} s, ", at.as_secs_f64()))
            .unwrap_or_default();
        for turn in conversation.turns {
            say!(
                "  {at}{} in, up to {} out: {}",
                turn.tokens,
                turn.max_tokens,
                excerpt(&turn.text, 70)
            );
        }
    }
    ExitCode::SUCCESS
}

pub fn any_succeeded(stages: &[Stage]) -> anyhow::Result<()> {
    let commonest = stages
        .iter()
        .flat_map(|stage| stage.stats.failures.values())
        .max_by_key(|failures| failures.count);
    match commonest {
        _ if stages
            .iter()
            .any(|stage| stage.stats.completed + stage.stats.output_tokens > 0) =>
        {
            Ok(())
        }
        Some(failures) => bail!("no request succeeded: {}", failures.example),
        None => bail!("no request had finished"),
    }
}

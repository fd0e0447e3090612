//! Decides whether a load test has passed, by `--require`, `--baseline` and `--find-max`. A stage
//! is a period of the test at one level of load.

use std::{fs::File, io::BufReader, process::ExitCode};

use anyhow::{Context, bail};

use super::args::CheckArgs;
use crate::load::{
    StageResult,
    checks::{self, Baseline, Check},
    report::{LoadReport, json},
};

/// The exit code of a test that ran but missed a threshold or its baseline, or found no rate that
/// meets its `--slo`. An error exits with 1, or with 2 if it comes from clap.
const EXIT_CHECK_FAILED: u8 = 3;

impl CheckArgs {
    /// Reads the earlier result that `--baseline` names, if the flag was given.
    pub(super) fn read_baseline(&self) -> anyhow::Result<Option<Baseline>> {
        let Some(path) = &self.baseline else {
            return Ok(None);
        };
        let read = || {
            let text = encoding_rs_io::DecodeReaderBytesBuilder::new()
                .strip_bom(true)
                .build(File::open(path)?);
            Baseline::read(BufReader::new(text), self.tolerance)
        };
        let baseline =
            read().with_context(|| format!("cannot use {} as the --baseline", path.display()))?;
        Ok(Some(baseline))
    }

    /// Fails if a `--require` rule names no numeric key of a stage's JSON. It can be called before
    /// the test, while `report` has no stages.
    pub(super) fn validate_thresholds(&self, report: &LoadReport) -> anyhow::Result<()> {
        let example_summary = json::empty_stage_summary(report);
        for threshold in &self.thresholds {
            threshold
                .check_key(&example_summary)
                .map_err(anyhow::Error::msg)
                .context("--require")?;
        }
        Ok(())
    }

    /// Checks the report's stages against the thresholds and the baseline.
    pub(super) fn evaluate(&self, report: &LoadReport, baseline: Option<&Baseline>) -> Vec<Check> {
        // `--find-max` overloads the target on purpose, so only the stage at the rate that it found
        // is judged.
        let is_judged = |stage: &&StageResult| {
            report
                .search_result
                .is_none_or(|search| search.max_rate == stage.spec.arrivals.rate())
        };
        let summaries: Vec<_> = report
            .stages
            .iter()
            .filter(is_judged)
            .map(|stage| json::stage_summary(report, stage))
            .collect();
        checks::run(&summaries, &self.thresholds, baseline)
    }
}

/// Adds a failed check to the report of an interrupted test, so that part of a test cannot pass for
/// the whole. A test with nothing to check is left as it is.
pub fn mark_interrupted(report: &mut LoadReport) {
    if report.checks.is_empty() && report.search_result.is_none() {
        return;
    }
    report.checks.push(Check {
        stage: "all".into(),
        check: "the run came to its end".into(),
        found: "interrupted".into(),
        passed: false,
    });
}

/// Returns the exit code of a test that ran without an error.
pub fn exit_code(report: &LoadReport) -> ExitCode {
    let a_check_failed = report.checks.iter().any(|check| !check.passed);
    let search_failed = report
        .search_result
        .is_some_and(|search| search.max_rate.is_none());
    if a_check_failed || search_failed {
        EXIT_CHECK_FAILED.into()
    } else {
        ExitCode::SUCCESS
    }
}

/// Fails unless some request completed or produced a token. The error quotes the commonest failure.
pub fn ensure_any_succeeded(stages: &[StageResult]) -> anyhow::Result<()> {
    if stages
        .iter()
        .any(|stage| stage.stats.completed + stage.stats.output_tokens > 0)
    {
        return Ok(());
    }
    let commonest = stages
        .iter()
        .flat_map(|stage| stage.stats.failures.values())
        .max_by_key(|failures| failures.count);
    match commonest {
        Some(failures) => bail!("no request succeeded: {}", failures.example),
        None => bail!("no request had finished"),
    }
}

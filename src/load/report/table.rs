//! A load test's results as text and tables for the terminal. A stage is a period of the test at
//! one level of load. A request is cut when the tester drops it, as on Ctrl-C. A heading that
//! starts with `>` aligns its column to the right.

use super::{
    LoadReport,
    rows::{
        LATENCY_HEADINGS, OVERVIEW_HEADINGS, latency_rows, number_or_dash, overview_row,
        worker_rows,
    },
    sentences,
};
use crate::{
    load::{checks::Check, stage::StageResult, stats::StageStats},
    report::table::{format_number, table},
};

/// The most workers that are listed, to fit a screen. The JSON result has them all.
const MAX_WORKER_ROWS: usize = 20;

/// "tokens/s" is the worker's whole output, and "per request" is the tokens a second that one
/// request saw.
const WORKER_HEADINGS: [&str; 7] = [
    "worker",
    ">share",
    ">completed",
    ">failed",
    ">tokens/s",
    ">per request",
    ">$/M tokens",
];

/// Returns the text that is printed when a stage ends.
pub fn stage_summary(stage: &StageResult) -> String {
    let stats = &stage.stats;
    let mut lines = vec![format!("{}: {}", stage.name, sentences::headline(stage))];
    lines.extend(sentences::details(stage));
    if stats.completed + stats.cut > 0 {
        lines.push(table(LATENCY_HEADINGS, latency_rows(stats)));
    }
    // With tickets, even one row is useful: it names the chosen worker and gives its cost.
    let used_tickets = stats.route_time.mean_ms().is_some();
    if stats.workers.len() > 1 || used_tickets {
        lines.push(workers_table(stage));
    }
    if stats.failed > 0 {
        lines.push(failures_table(stats));
    }
    if let Some(reason) = stage.invalid_reason() {
        lines.push(format!("INVALID: {reason}"));
    }
    lines.join("\n")
}

/// Returns the paragraphs that are printed after the last stage: a comparison of the stages, what
/// `--find-max` found, and the checks of `--require` and `--baseline`. Each is left out if there is
/// nothing to say.
pub fn conclusion(report: &LoadReport) -> Vec<String> {
    let mut paragraphs = Vec::new();
    if report.stages.len() > 1 {
        let overview = table(OVERVIEW_HEADINGS, report.stages.iter().map(overview_row));
        paragraphs.push(format!("All stages, with times in ms:\n{overview}"));
    }
    if let Some(result) = &report.search_result {
        paragraphs.push(sentences::search_conclusion(result));
    }
    if !report.checks.is_empty() {
        paragraphs.push(checks_table(&report.checks));
    }
    paragraphs
}

fn workers_table(stage: &StageResult) -> String {
    let workers = worker_rows(stage);
    let rows = workers.iter().take(MAX_WORKER_ROWS).map(|row| {
        [
            row.worker.into(),
            format!("{:.0}%", 100.0 * row.share),
            row.completed.to_string(),
            row.failed.to_string(),
            format_number(row.output_throughput),
            number_or_dash(row.request_tokens_per_s),
            number_or_dash(row.dollars_per_million_tokens),
        ]
    });
    let text = table(WORKER_HEADINGS, rows);
    match workers.len().saturating_sub(MAX_WORKER_ROWS) {
        0 => text,
        more => format!("{text}\nand {more} more workers; --json has them all"),
    }
}

fn failures_table(stats: &StageStats) -> String {
    let failures = stats.failures.iter();
    let rows = failures.map(|(cause, group)| {
        [
            cause.clone(),
            group.count.to_string(),
            group.example.clone(),
        ]
    });
    table(["failure", ">count", "example"], rows)
}

fn checks_table(checks: &[Check]) -> String {
    let rows = checks.iter().map(|check| {
        let result = if check.passed { "ok" } else { "FAILED" };
        [
            check.stage.clone(),
            check.check.clone(),
            check.found.clone(),
            result.into(),
        ]
    });
    table(["stage", "check", "found", ""], rows)
}

//! The report in the terminal.

use super::{LATENCY_HEADINGS, Report, optional};
use crate::{
    load::Stage,
    report::table::{figure, table},
};

/// A large pool's other workers are in the JSON.
const MAX_WORKER_ROWS: usize = 20;

pub(super) const OVERVIEW: [&str; 8] = [
    "stage",
    ">requests/s",
    ">tokens/s",
    ">first token p50",
    ">p99",
    ">per token p50",
    ">end to end p99",
    ">failed",
];

pub fn stage(stage: &Stage) -> String {
    let stats = &stage.stats;
    let mut lines = vec![format!("{}: {}", stage.name, stage.outcome())];
    lines.extend(stage.facts());
    if stats.completed + stats.cut > 0 {
        lines.push(table(LATENCY_HEADINGS, stage.latency_rows()));
    }
    if stats.workers.len() > 1 || stats.route.mean_ms().is_some() {
        lines.push(workers(stage));
    }
    if stats.failed > 0 {
        let rows = stats
            .failures
            .iter()
            .map(|(cause, all)| [cause.clone(), all.count.to_string(), all.example.clone()]);
        lines.push(table(["failure", ">count", "example"], rows));
    }
    lines.extend(
        stage
            .invalid_because()
            .map(|reason| format!("INVALID: {reason}")),
    );
    lines.join("\n")
}

/// What follows the last stage.
pub fn conclusion(report: &Report) -> Vec<String> {
    let mut parts = Vec::new();
    if report.stages.len() > 1 {
        parts.push(format!(
            "All stages, with times in ms:\n{}",
            table(OVERVIEW, report.stages.iter().map(overview))
        ));
    }
    parts.extend(report.finding.map(|finding| finding.sentence()));
    if !report.checks.is_empty() {
        let verdict = |passed| if passed { "ok" } else { "FAILED" }.to_owned();
        let rows = report.checks.iter().map(|c| {
            [
                c.stage.clone(),
                c.check.clone(),
                c.found.clone(),
                verdict(c.passed),
            ]
        });
        parts.push(table(["stage", "check", "found", ""], rows));
    }
    parts
}

pub(super) fn overview(stage: &Stage) -> [String; 8] {
    let stats = &stage.stats;
    [
        format!(
            "{}{}",
            stage.name,
            if stage.invalid_because().is_some() {
                " (invalid)"
            } else {
                ""
            }
        ),
        figure(stage.per_second(stats.completed)),
        format!(
            "{}{}",
            stage.roughly(),
            figure(stage.per_second(stats.output_tokens))
        ),
        optional(stats.ttft.percentile_ms(50.0)),
        optional(stats.ttft.percentile_ms(99.0)),
        optional(stats.tpot.percentile_ms(50.0)),
        optional(stats.end_to_end.percentile_ms(99.0)),
        stats.failed.to_string(),
    ]
}

fn workers(stage: &Stage) -> String {
    let workers = stage.workers();
    let rows = workers.iter().take(MAX_WORKER_ROWS).map(|row| {
        [
            row.worker.into(),
            format!("{:.0}%", 100.0 * row.share),
            row.completed.to_string(),
            row.failed.to_string(),
            figure(row.output_throughput),
            optional(row.request_tokens_per_s),
            optional(row.dollars_per_million_tokens),
        ]
    });
    let table = table(
        [
            "worker",
            ">share",
            ">completed",
            ">failed",
            ">tokens/s",
            ">per request",
            ">$/M tokens",
        ],
        rows,
    );
    match workers.len().saturating_sub(MAX_WORKER_ROWS) {
        0 => table,
        more => format!("{table}\nand {more} more workers; --json has them all"),
    }
}

//! The report in the terminal.

use std::cmp::Reverse;

use crate::{
    load::Stage,
    telemetry::table::{figure, table},
};

/// A large pool's other workers are in the JSON.
const MAX_WORKER_ROWS: usize = 20;

pub fn render(stage: &Stage) -> String {
    let stats = &stage.stats;
    let estimated = |requests| if requests > 0 { " (estimated)" } else { "" };
    let mut lines = vec![format!(
        "{}: {} completed, {} failed, in {:.1} s{}",
        stage.pace,
        stats.completed,
        stats.failed,
        stage.duration.as_secs_f64(),
        if stage.interrupted { " (interrupted)" } else { "" },
    )];
    if stats.completed > 0 {
        lines.push(format!(
            "{} requests/s, {} output tokens/s; {} tokens in{}, {} out{}",
            figure(stage.per_second(stats.completed)),
            figure(stage.per_second(stats.output_tokens)),
            stats.input_tokens,
            estimated(stats.input_estimated),
            stats.output_tokens,
            estimated(stats.output_estimated),
        ));
        lines.push(latencies(stage));
    }
    if !stats.workers.is_empty() {
        lines.push(workers(stage));
    }
    if stats.failed > 0 {
        let rows =
            stats.failures.iter().map(|(cause, all)| [cause.clone(), all.count.to_string(), all.example.clone()]);
        lines.push(table(["failure", ">count", "example"], rows));
    }
    lines.join("\n")
}

fn latencies(stage: &Stage) -> String {
    let rows = stage.latencies().into_iter().filter_map(|(_, name, summary)| {
        let at = |percent| summary.percentile_ms(percent).map(figure);
        Some([name.into(), figure(summary.mean_ms()?), at(50.0)?, at(90.0)?, at(99.0)?])
    });
    table(["ms", ">mean", ">p50", ">p90", ">p99"], rows)
}

fn workers(stage: &Stage) -> String {
    let mut workers: Vec<_> = stage.stats.workers.iter().collect();
    workers.sort_by_key(|(_, worker)| Reverse(worker.completed));
    let rows = workers.iter().take(MAX_WORKER_ROWS).map(|(name, worker)| {
        [
            name.to_string(),
            worker.completed.to_string(),
            format!("{:.0}%", 100.0 * worker.completed as f64 / stage.stats.completed.max(1) as f64),
            worker.failed.to_string(),
            figure(stage.per_second(worker.output_tokens)),
        ]
    });
    let table = table(["worker", ">completed", ">share", ">failed", ">tokens/s"], rows);
    match workers.len().saturating_sub(MAX_WORKER_ROWS) {
        0 => table,
        more => format!("{table}\nand {more} more workers; --json has them all"),
    }
}

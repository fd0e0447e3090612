//! The page that `--html` writes: a whole load test, with charts, in one self-contained file.
//!
//! A stage is a period of the test at one level of load. The SLO is the latency limits of `--slo`.
//! Goodput is the rate of requests that met the SLO. A stage is invalid if it had no success and no
//! output, or if the tester, and not the server, limited it.

mod charts;

use maud::{Markup, html};

use super::{
    LoadReport,
    rows::{
        LATENCY_HEADINGS, OVERVIEW_HEADINGS, WorkerRow, latency_rows, number_or_dash, overview_row,
        worker_rows,
    },
    sentences,
};
use crate::{
    load::{sample::CountSource, stage::StageResult},
    report::{
        page::{document, table},
        table::format_number,
    },
};

/// The most workers that are listed, to keep the page small. The JSON result has them all.
const MAX_WORKER_ROWS: usize = 100;
/// The length of the bar that shows the busiest worker's share of requests.
const LONGEST_BAR_PX: f64 = 200.0;

/// Returns the whole HTML document.
pub fn page(report: &LoadReport) -> String {
    let LoadReport { target, stages, .. } = report;
    let model = target.model.as_deref().unwrap_or(target.backend.name());
    let has_many_stages = stages.len() > 1;
    let featured = featured_stage(report);
    let body = html! {
        header {
            h1 { "Load test of " (model) }
            p {
                (target.description)
                @if let Some(first) = stages.first() {
                    " · " (first.started_at.strftime("%Y-%m-%d %H:%M UTC"))
                }
            }
        }
        (notices(report))
        @if let Some(stage) = featured {
            h2 {
                @if has_many_stages {
                    "The highest "
                    @if stage.stats.met_slo > 0 { "goodput" } @else { "throughput" }
                    ": "
                }
                (stage.name)
            }
            (tiles(stage))
        }

        h2 { "Latency against throughput" }
        div.charts { (charts::latency_against_throughput(stages)) }
        div.card {
            (table(OVERVIEW_HEADINGS, stages.iter().map(overview_row)))
            p.note { "Times are in ms, from when a request was due." }
        }

        h2 { "Percentiles" }
        (charts::stage_legend(stages))
        div.charts { (charts::percentiles(stages)) }

        h2 { "Timeline" }
        (charts::stage_legend(stages))
        div.charts { (charts::timelines(stages, report.started_at())) }

        @if let Some(stage) = featured.filter(|stage| !stage.stats.workers.is_empty()) {
            h2 { "Workers" @if has_many_stages { " at " (stage.name) } }
            div.card { (workers_table(stage)) }
        }
        (failures_section(stages))
        (details_section(report))
    };
    document(&format!("usher load: {model}"), &body)
}

/// Returns the stage that heads the page. After `--find-max`, it is the stage of the rate found.
/// Otherwise it is the best stage: valid if any is, then by goodput, then by output throughput.
fn featured_stage<'a>(report: &LoadReport<'a>) -> Option<&'a StageResult> {
    let stages = report.stages;
    if let Some(max_rate) = report.search_result.and_then(|result| result.max_rate)
        && let Some(stage) = stages
            .iter()
            .find(|stage| stage.spec.arrivals.rate() == Some(max_rate))
    {
        return Some(stage);
    }
    stages.iter().max_by_key(|stage| {
        let is_valid = stage.invalid_reason().is_none();
        // Floats that are not negative sort in the same order as their bits.
        let goodput = stage.per_second(stage.stats.met_slo).to_bits();
        let throughput = stage.per_second(stage.stats.output_tokens).to_bits();
        (is_valid, goodput, throughput)
    })
}

/// Renders what a reader must not miss: what the search found, invalid stages and failed checks.
fn notices(report: &LoadReport) -> Markup {
    html! {
        @if let Some(result) = &report.search_result {
            p.card { b { (sentences::search_conclusion(result)) } }
        }
        @for stage in report.stages {
            @if let Some(reason) = stage.invalid_reason() {
                p.card.bad { b { (stage.name) " is invalid: " } (reason) }
            }
        }
        @for check in report.checks.iter().filter(|check| !check.passed) {
            p.card.bad {
                b { "Failed at " (check.stage) ": " }
                (check.check) ", but found " (check.found)
            }
        }
    }
}

/// Renders a stage's main numbers, each in a tile. A number that was not measured gets none.
fn tiles(stage: &StageResult) -> Markup {
    let stats = &stage.stats;
    let tokens_label = match stats.output_source {
        CountSource::Estimate => "output tokens/s, estimated",
        CountSource::Engine | CountSource::Tokenizer => "output tokens/s",
    };
    let slo_percent = stats.has_slo().then(|| stats.slo_attainment() * 100.0);
    let dollars = stage.pool_dollars_per_million_tokens();
    let tiles = [
        (Some(stage.per_second(stats.output_tokens)), tokens_label),
        (Some(stage.per_second(stats.completed)), "requests/s"),
        (stats.ttft.percentile_ms(50.0), "ms to first token, p50"),
        (stats.tpot.percentile_ms(50.0), "ms per token, p50"),
        (stats.end_to_end.percentile_ms(99.0), "ms end to end, p99"),
        (slo_percent, "% met the SLO"),
        (dollars, "$ per million tokens"),
    ];
    html! {
        div.tiles {
            @for (value, label) in tiles {
                @if let Some(value) = value {
                    div { b { (format_number(value)) } span { (label) } }
                }
            }
            div { b.bad[stats.failed > 0] { (stats.failed) } span { "failed, of " (stats.sent) } }
        }
    }
}

/// Renders a row for each of the busiest workers. The column "per request" is in tokens/s: the
/// speed that one request saw.
fn workers_table(stage: &StageResult) -> Markup {
    let rows = worker_rows(stage);
    // `worker_rows` sorts by completed requests, so the first row has the largest share.
    let largest_share = rows.first().map_or(1.0, |row| row.share).max(f64::EPSILON);
    html! {
        table {
            tr {
                th { "worker" }
                th { "share of requests" }
                th.number { "failed" }
                th.number { "tokens/s" }
                th.number { "per request" }
                th.number { "$/h" }
                th.number { "$ per million tokens" }
            }
            @for row in rows.iter().take(MAX_WORKER_ROWS) {
                (worker_table_row(row, largest_share))
            }
        }
        @if rows.len() > MAX_WORKER_ROWS {
            p.note { "The busiest " (MAX_WORKER_ROWS) " of " (rows.len()) "." }
        }
    }
}

fn worker_table_row(row: &WorkerRow, largest_share: f64) -> Markup {
    let bar_px = (row.share / largest_share * LONGEST_BAR_PX).round();
    let percent = (row.share * 100.0).round();
    // The bar's class `c0` is the first chart colour in `page.css`.
    html! {
        tr {
            td { (row.worker) }
            td { span.bar.c0 style={ "width:" (bar_px) "px" } {} (percent) "%" }
            td.number { (row.failed) }
            td.number { (format_number(row.output_throughput)) }
            td.number { (number_or_dash(row.request_tokens_per_s)) }
            td.number { (number_or_dash(row.price_per_hour)) }
            td.number { (number_or_dash(row.dollars_per_million_tokens)) }
        }
    }
}

/// Renders each stage's failures by cause, or nothing if there were none.
fn failures_section(stages: &[StageResult]) -> Markup {
    let mut rows = Vec::new();
    for stage in stages {
        for (cause, group) in &stage.stats.failures {
            rows.push([
                stage.name.clone(),
                cause.clone(),
                group.count.to_string(),
                group.example.clone(),
            ]);
        }
    }
    // The `>` before a heading aligns its column to the right.
    html! {
        @if !rows.is_empty() {
            h2 { "Failures" }
            div.card { (table(["stage", "cause", ">count", "example"], rows.into_iter())) }
        }
    }
}

/// Renders each stage's totals and latencies, and then the settings of the run.
fn details_section(report: &LoadReport) -> Markup {
    let plan = report.plan;
    html! {
        h2 { "Details" }
        @for stage in report.stages {
            details open[report.stages.len() == 1] {
                summary { (stage.name) ": " (sentences::headline(stage)) }
                @for line in sentences::details(stage) { p { (line) } }
                (table(LATENCY_HEADINGS, latency_rows(&stage.stats)))
            }
        }
        dl.card {
            dt { "Backend" } dd { (report.target.backend) }
            dt { "Prompts" } dd { (report.prompts) }
            @if let Some(slo) = plan.slo { dt { "SLO" } dd { (slo) } }
            @if let Some(tokenizer) = &plan.tokenizer { dt { "Tokenizer" } dd { (tokenizer.name) } }
            dt { "Seed" } dd { (plan.seed) }
            dt { "usher" } dd { (env!("CARGO_PKG_VERSION")) }
        }
    }
}

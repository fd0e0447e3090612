//! The rows of the tables that a load test's terminal, HTML and JSON outputs share. A heading that
//! starts with `>` is that of a right-aligned column. A stage is a period of the test at one level
//! of load.

use std::cmp::Reverse;

use crate::{
    load::{
        histogram::DurationHistogram,
        sample::CountSource,
        stage::StageResult,
        stats::{StageStats, WorkerStats},
    },
    report::table::format_number,
};

/// The headings for [`latency_rows`].
pub const LATENCY_HEADINGS: [&str; 5] = ["ms", ">mean", ">p50", ">p90", ">p99"];

/// The headings for [`overview_row`].
pub const OVERVIEW_HEADINGS: [&str; 8] = [
    "stage",
    ">requests/s",
    ">tokens/s",
    ">first token p50",
    ">p99",
    ">per token p50",
    ">end to end p99",
    ">failed",
];

/// One of the latencies that a stage measures.
pub struct Latency<'a> {
    /// The latency's part of a JSON key, such as the `ttft` of `p99_ttft_ms`.
    pub key: &'static str,
    /// The latency's name in tables.
    pub label: &'static str,
    pub histogram: &'a DurationHistogram,
}

/// One worker's part in a stage. The field names are the keys of the JSON result.
#[derive(serde::Serialize)]
pub struct WorkerRow<'a> {
    /// The worker's name or URL.
    pub worker: &'a str,
    pub completed: u64,
    pub failed: u64,
    /// The worker's share of the stage's completed requests, from 0 to 1.
    pub share: f64,
    pub output_tokens: u64,
    /// The worker's output tokens per second of the stage.
    pub output_throughput: f64,
    /// The speed that one request saw: the output tokens of completed requests, divided by their
    /// total time from sending to end. Tables head it "per request".
    pub request_tokens_per_s: Option<f64>,
    pub price_per_hour: Option<f64>,
    pub dollars_per_million_tokens: Option<f64>,
}

/// Returns every latency, whether or not the stage has values of it.
pub fn latencies(stats: &StageStats) -> [Latency<'_>; 8] {
    let latency = |key, label, histogram| Latency {
        key,
        label,
        histogram,
    };
    [
        latency("route", "route", &stats.route_time),
        latency("ttft", "first token", &stats.ttft),
        latency("tpot", "per token", &stats.tpot),
        latency("itl", "between frames", &stats.itl),
        latency("e2el", "end to end", &stats.end_to_end),
        latency(
            "service_ttft",
            "first token, from sending",
            &stats.service_ttft,
        ),
        latency("service", "service time", &stats.service_time),
        latency("send_lag", "tester's send lag", &stats.send_lag),
    ]
}

/// Returns a row with the mean, p50, p90 and p99 of each latency that has values.
pub fn latency_rows(stats: &StageStats) -> impl Iterator<Item = [String; 5]> {
    latencies(stats).into_iter().filter_map(|latency| {
        let histogram = latency.histogram;
        Some([
            latency.label.into(),
            format_number(histogram.mean_ms()?),
            format_number(histogram.percentile_ms(50.0)?),
            format_number(histogram.percentile_ms(90.0)?),
            format_number(histogram.percentile_ms(99.0)?),
        ])
    })
}

/// Returns a stage's row in the table that compares all stages.
pub fn overview_row(stage: &StageResult) -> [String; 8] {
    let stats = &stage.stats;
    let name = match stage.invalid_reason() {
        Some(_) => format!("{} (invalid)", stage.name),
        None => stage.name.clone(),
    };
    let tokens_per_second = format_number(stage.per_second(stats.output_tokens));
    [
        name,
        format_number(stage.per_second(stats.completed)),
        format!("{}{tokens_per_second}", estimate_mark(stats.output_source)),
        number_or_dash(stats.ttft.percentile_ms(50.0)),
        number_or_dash(stats.ttft.percentile_ms(99.0)),
        number_or_dash(stats.tpot.percentile_ms(50.0)),
        number_or_dash(stats.end_to_end.percentile_ms(99.0)),
        stats.failed.to_string(),
    ]
}

/// Returns a row for each worker, starting with the worker that completed the most requests.
pub fn worker_rows(stage: &StageResult) -> Vec<WorkerRow<'_>> {
    let workers = stage.stats.workers.iter();
    let mut rows: Vec<_> = workers
        .map(|(name, worker)| worker_row(stage, name, worker))
        .collect();
    rows.sort_by_key(|row| Reverse(row.completed));
    rows
}

fn worker_row<'a>(stage: &StageResult, name: &'a str, worker: &WorkerStats) -> WorkerRow<'a> {
    let service_seconds = worker.completed_service_time.as_secs_f64();
    WorkerRow {
        worker: name,
        completed: worker.completed,
        failed: worker.failed,
        share: worker.completed as f64 / stage.stats.completed.max(1) as f64,
        output_tokens: worker.output_tokens,
        output_throughput: stage.per_second(worker.output_tokens),
        request_tokens_per_s: (worker.completed > 0)
            .then(|| worker.completed_output_tokens as f64 / service_seconds),
        price_per_hour: worker.price,
        dollars_per_million_tokens: worker
            .price
            .and_then(|price| stage.dollars_per_million_tokens(price, worker.output_tokens)),
    }
}

/// Returns the mark that goes before a number that rests on estimated token counts.
pub fn estimate_mark(source: CountSource) -> &'static str {
    match source {
        CountSource::Estimate => "≈",
        CountSource::Engine | CountSource::Tokenizer => "",
    }
}

/// Formats a number, or a dash if it was not measured.
pub fn number_or_dash(value: Option<f64>) -> String {
    value.map_or("–".into(), format_number)
}

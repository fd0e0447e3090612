//! The file that `--result-dir` writes: a timestamped JSON file with the arrival time of every
//! frame (event) of a streamed reply that has output. Its name and keys are those that
//! concurrency-sweep benchmark scripts write. A stage is a period of the test at one level of load.

use serde::Serialize;

use super::LoadReport;
use crate::load::{sample::CountSource, stage::StageResult, stats::RequestTimes};

/// The most characters of the model's name that go into the file name, whose length is limited.
const MAX_MODEL_CHARS: usize = 100;

#[derive(Serialize)]
struct SweepFile<'a> {
    model: Option<&'a str>,
    backend: &'a str,
    /// When the run started, as in the file name.
    time: String,
    /// The time limit of a stage, in seconds.
    duration: Option<f64>,
    results: Vec<SweepStage<'a>>,
}

/// One stage. Latencies are in seconds, and a "token latency" is the gap between two frames.
#[derive(Serialize)]
struct SweepStage<'a> {
    /// The stage's concurrency.
    batch: Option<u32>,
    /// The stage's output tokens.
    total_token: u64,
    total_token_source: CountSource,
    token_per_s: f64,
    avg_first_token_latency: Option<f64>,
    min_token_latency: Option<f64>,
    max_token_latency: Option<f64>,
    median_token_latency: Option<f64>,
    avg_token_latency: Option<f64>,
    failed: u64,
    valid: bool,
    /// For each client, and each of its requests: the send time and then each frame's arrival, in
    /// seconds from the stage's start.
    raw_ticks: Vec<&'a Vec<RequestTimes>>,
}

/// Returns the file's name, such as `2025_01_31_09_30_00_Qwen2.5-7B_openai.json`.
pub fn file_name(report: &LoadReport) -> String {
    let model = report.target.model.as_deref().unwrap_or("model");
    let last_segment = model.trim_end_matches('/').rsplit('/').next();
    let is_safe = |c: char| c.is_ascii_alphanumeric() || c == '.';
    let model: String = last_segment
        .unwrap_or_default()
        .chars()
        .take(MAX_MODEL_CHARS)
        .map(|c| if is_safe(c) { c } else { '-' })
        .collect();
    let backend = report.target.backend;
    format!("{}_{model}_{backend}.json", start_time(report))
}

/// Returns the file's content, ready to serialize.
pub fn document<'a>(report: &'a LoadReport) -> impl Serialize + 'a {
    let time_limit = report.stages.first().and_then(|stage| stage.spec.duration);
    SweepFile {
        model: report.target.model.as_deref(),
        backend: report.target.backend.name(),
        time: start_time(report),
        duration: time_limit.map(|limit| limit.as_secs_f64()),
        results: report.stages.iter().map(sweep_stage).collect(),
    }
}

fn start_time(report: &LoadReport) -> String {
    let started_at = report.started_at();
    started_at.strftime("%Y_%m_%d_%H_%M_%S").to_string()
}

fn sweep_stage(stage: &StageResult) -> SweepStage<'_> {
    let stats = &stage.stats;
    let to_seconds = |millis: Option<f64>| Some(millis? / 1e3);
    SweepStage {
        batch: stage.spec.concurrency,
        total_token: stats.output_tokens,
        total_token_source: stats.output_source,
        token_per_s: stage.per_second(stats.output_tokens),
        avg_first_token_latency: to_seconds(stats.ttft.mean_ms()),
        min_token_latency: to_seconds(stats.itl.percentile_ms(0.0)),
        max_token_latency: to_seconds(stats.itl.percentile_ms(100.0)),
        median_token_latency: to_seconds(stats.itl.percentile_ms(50.0)),
        avg_token_latency: to_seconds(stats.itl.mean_ms()),
        failed: stats.failed,
        valid: stage.invalid_reason().is_none(),
        raw_ticks: match &stats.frame_times {
            Some(clients) => clients.values().collect(),
            None => Vec::new(),
        },
    }
}

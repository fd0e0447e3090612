//! `--result-dir`: a timestamped file in the form that concurrency-sweep scripts write, with every frame's time.

use serde::Serialize;

use super::Report;
use crate::load::{Stage, sample::CountedBy};

#[derive(Serialize)]
struct Sweep<'a> {
    model: Option<&'a str>,
    backend: &'a str,
    time: String,
    duration: Option<f64>,
    results: Vec<Level<'a>>,
}

/// Times are in seconds. A token latency is a gap between frames.
#[derive(Serialize)]
struct Level<'a> {
    batch: Option<u32>,
    total_token: u64,
    total_token_source: CountedBy,
    token_per_s: f64,
    avg_first_token_latency: Option<f64>,
    min_token_latency: Option<f64>,
    max_token_latency: Option<f64>,
    median_token_latency: Option<f64>,
    avg_token_latency: Option<f64>,
    failed: u64,
    valid: bool,
    raw_ticks: Vec<&'a Vec<Vec<f64>>>,
}

pub fn file_name(report: &Report) -> String {
    let model = report
        .target
        .model
        .as_deref()
        .unwrap_or("model")
        .trim_end_matches('/')
        .rsplit('/')
        .next()
        .unwrap_or_default();
    let model: String = model
        .chars()
        .take(100)
        .map(|c| {
            if c.is_ascii_alphanumeric() || c == '.' {
                c
            } else {
                '-'
            }
        })
        .collect();
    format!("{}_{model}_{}.json", time(report), report.target.backend)
}

pub fn document<'a>(report: &'a Report) -> impl Serialize + 'a {
    Sweep {
        model: report.target.model.as_deref(),
        backend: report.target.backend.name(),
        time: time(report),
        duration: report
            .stages
            .first()
            .and_then(|stage| stage.pace.duration)
            .map(|span| span.as_secs_f64()),
        results: report.stages.iter().map(level).collect(),
    }
}

fn time(report: &Report) -> String {
    report
        .stages
        .iter()
        .map(|stage| stage.began)
        .min()
        .unwrap_or_default()
        .strftime("%Y_%m_%d_%H_%M_%S")
        .to_string()
}

fn level(stage: &Stage) -> Level<'_> {
    let (stats, seconds) = (&stage.stats, |millis: Option<f64>| Some(millis? / 1e3));
    Level {
        batch: stage.pace.concurrency,
        total_token: stats.output_tokens,
        total_token_source: stats.output_source,
        token_per_s: stage.per_second(stats.output_tokens),
        avg_first_token_latency: seconds(stats.ttft.mean_ms()),
        min_token_latency: seconds(stats.itl.percentile_ms(0.0)),
        max_token_latency: seconds(stats.itl.percentile_ms(100.0)),
        median_token_latency: seconds(stats.itl.percentile_ms(50.0)),
        avg_token_latency: seconds(stats.itl.mean_ms()),
        failed: stats.failed,
        valid: stage.invalid_because().is_none(),
        raw_ticks: stats
            .raw_ticks
            .iter()
            .flat_map(|clients| clients.values())
            .collect(),
    }
}

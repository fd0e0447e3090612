//! `--json`: each stage under the keys of `vllm bench serve`, and then usher's own.

use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};

use super::Report;
use crate::load::{Arrivals, Finding, Pace, Stage, checks::Check, sample::CountedBy};

const PERCENTILES: [(&str, f64); 6] = [
    ("median", 50.0),
    ("p50", 50.0),
    ("p75", 75.0),
    ("p90", 90.0),
    ("p95", 95.0),
    ("p99", 99.0),
];

#[derive(Serialize)]
struct Document<'a> {
    stages: Vec<StageWithLists<'a>>,
    find_max: Option<Finding>,
    checks: &'a [Check],
}

/// The lists stay out of `Value`, where each number would take twenty times the room.
#[derive(Serialize)]
struct StageWithLists<'a> {
    #[serde(flatten)]
    figures: Value,
    latencies: &'a [f32],
    queue_times: &'a [f32],
}

pub fn document<'a>(report: &'a Report) -> impl Serialize + 'a {
    let stages = report.stages.iter().map(|stage| StageWithLists {
        figures: figures(report, stage),
        latencies: &stage.stats.latencies,
        queue_times: &stage.stats.queue_times,
    });
    Document {
        stages: stages.collect(),
        find_max: report.finding,
        checks: &report.checks,
    }
}

/// The figures of a stage in which nothing happened, which has every key.
pub fn example(report: &Report) -> Value {
    let pace = Pace {
        arrivals: Arrivals::CLOSED,
        concurrency: None,
        requests: None,
        duration: None,
    };
    let (name, stats, strain, began, duration) = <(_, _, _, _, Duration)>::default();
    figures(
        report,
        &Stage {
            name,
            pace,
            stats,
            strain,
            began,
            duration,
            sending: duration,
            interrupted: false,
        },
    )
}

pub fn figures(
    Report {
        plan,
        target,
        prompts,
        ..
    }: &Report,
    stage: &Stage,
) -> Value {
    let Stage {
        pace,
        stats,
        strain,
        ..
    } = stage;
    let (ramp_to, burstiness) = match pace.arrivals {
        Arrivals::Open {
            ramp_to,
            burstiness,
            ..
        } => (ramp_to, burstiness.map_or(json!("inf"), Value::from)),
        _ => (None, Value::Null),
    };
    let mut json = json!({
        "date": stage.began.strftime("%Y%m%d-%H%M%S").to_string(),
        "endpoint_type": target.backend,
        "backend": target.backend,
        "label": null,
        "model_id": target.model,
        "tokenizer_id": plan.tokenizer.as_ref().map(|tokenizer| &tokenizer.name),
        "num_prompts": stats.sent,
        "request_rate": pace.arrivals.rate().map_or(json!("inf"), Value::from),
        "burstiness": burstiness,
        "max_concurrency": pace.concurrency,
        "duration": stage.duration.as_secs_f64(),
        "completed": stats.completed,
        "failed": stats.failed,
        "total_input_tokens": stats.input_tokens,
        "total_output_tokens": stats.output_tokens,
        "request_throughput": stage.per_second(stats.completed),
        "request_goodput": plan.slo.map(|_| stage.per_second(stats.good)),
        "output_throughput": stage.per_second(stats.output_tokens),
        "total_token_throughput": stage.per_second(stats.input_tokens + stats.output_tokens),
        "max_output_tokens_per_s": stage.peak_tokens_per_second(),
        "max_concurrent_requests": stats.peak_open,
        "rtfx": null,
    });
    if let Some(end) = ramp_to {
        json["ramp_up_strategy"] = "linear".into();
        (json["ramp_up_start_rps"], json["ramp_up_end_rps"]) =
            (pace.arrivals.rate().into(), end.into());
    }
    for (name, _, summary) in stage.latencies() {
        let percentiles =
            PERCENTILES.map(|(figure, percent)| (figure, summary.percentile_ms(percent)));
        for (figure, value) in [("mean", summary.mean_ms()), ("std", summary.std_ms())]
            .into_iter()
            .chain(percentiles)
        {
            json[format!("{figure}_{name}_ms")] = value.into();
        }
    }
    let invalid_reason = stage.invalid_because();
    let own = json!({
           "name": stage.name,
           "valid": invalid_reason.is_none(),
           "invalid_reason": invalid_reason,
           "interrupted": stage.interrupted,
           "seed": plan.seed,
           "prompts": prompts,
           "achieved_request_rate": stage.achieved_rate(),
           "cut": stats.cut,
    "cut_before_first_token": stats.starved,
    "empty_replies": stats.empty,
           "unsent": stats.unsent,
           "slo": plan.slo.map(|slo| slo.to_string()),
           "slo_attainment": plan.slo.map(|_| stats.attainment()),
           "input_tokens_estimated": stats.input_source == CountedBy::Estimate,
           "output_tokens_estimated": stats.output_source == CountedBy::Estimate,
           "input_tokens_source": stats.input_source,
           "output_tokens_source": stats.output_source,
           "cached_share": stage.cached_share(),
           "dollars_per_million_tokens": stage.pool_token_price(),
           "tester_cpu_seconds": strain.cpu.as_secs_f64(),
           "p90_read_lag_ms": strain.read_lag.percentile_ms(90.0),
           "failures": stats.failures,
           "workers": stage.workers(),
       });
    if let (Value::Object(json), Value::Object(own)) = (&mut json, own) {
        json.extend(own);
    }
    json
}

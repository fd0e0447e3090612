//! The result file that `--json` writes. Each stage has the keys of `vllm bench serve`, so that
//! tools for vLLM's results can read it, and then usher's own keys.
//!
//! A stage is a period of the test at one level of load. A request is cut when the tester drops it,
//! as on Ctrl-C. The fields of [`StageStats`] define the counts.

use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};

use super::{
    LoadReport,
    rows::{Latency, latencies, worker_rows},
};
use crate::load::{
    arrivals::{ArrivalPattern, StageSpec},
    checks::Check,
    rate_search::SearchResult,
    sample::CountSource,
    self_monitor::TesterLoad,
    stage::StageResult,
    stats::StageStats,
};

/// The percentiles that are written of each latency, each with the start of its key.
const PERCENTILES: [(&str, f64); 6] = [
    ("median", 50.0),
    ("p50", 50.0),
    ("p75", 75.0),
    ("p90", 90.0),
    ("p95", 95.0),
    ("p99", 99.0),
];

#[derive(Serialize)]
struct ResultFile<'a> {
    stages: Vec<StageWithLists<'a>>,
    find_max: Option<SearchResult>,
    checks: &'a [Check],
}

/// A stage's summary, and its lists with a number for each request: the seconds from when it was
/// due until it ended (`latencies`) and until it was sent (`queue_times`), for the first two
/// million requests. The lists stay out of the `Value`, where each number would take twenty times
/// the memory.
#[derive(Serialize)]
struct StageWithLists<'a> {
    #[serde(flatten)]
    summary: Value,
    latencies: &'a [f32],
    queue_times: &'a [f32],
}

/// Returns the file's content, ready to serialize.
pub fn document<'a>(report: &'a LoadReport) -> impl Serialize + 'a {
    let stages = report.stages.iter().map(|stage| StageWithLists {
        summary: stage_summary(report, stage),
        latencies: &stage.stats.latencies,
        queue_times: &stage.stats.queue_times,
    });
    ResultFile {
        stages: stages.collect(),
        find_max: report.search_result,
        checks: &report.checks,
    }
}

/// Returns the summary of a stage in which nothing happened, to show before a run which keys exist.
pub fn empty_stage_summary(report: &LoadReport) -> Value {
    let stage = StageResult {
        name: String::new(),
        spec: StageSpec {
            arrivals: ArrivalPattern::CLOSED,
            concurrency: None,
            requests: None,
            duration: None,
        },
        stats: StageStats::default(),
        tester_load: TesterLoad::default(),
        started_at: jiff::Timestamp::UNIX_EPOCH,
        duration: Duration::ZERO,
        send_duration: Duration::ZERO,
        interrupted: false,
    };
    stage_summary(report, &stage)
}

/// Returns a stage as a JSON object, without its lists of a number for each request.
pub fn stage_summary(report: &LoadReport, stage: &StageResult) -> Value {
    let mut summary = vllm_fields(report, stage);
    for Latency { key, histogram, .. } in latencies(&stage.stats) {
        summary[format!("mean_{key}_ms")] = histogram.mean_ms().into();
        summary[format!("std_{key}_ms")] = histogram.std_dev_ms().into();
        for (prefix, percent) in PERCENTILES {
            summary[format!("{prefix}_{key}_ms")] = histogram.percentile_ms(percent).into();
        }
    }
    if let Value::Object(fields) = &mut summary
        && let Value::Object(more_fields) = usher_fields(report, stage)
    {
        fields.extend(more_fields);
    }
    summary
}

/// Returns the fields that `vllm bench serve` also writes, apart from the latencies.
fn vllm_fields(report: &LoadReport, stage: &StageResult) -> Value {
    let LoadReport { plan, target, .. } = report;
    let stats = &stage.stats;
    let arrivals = stage.spec.arrivals;
    // vLLM writes "inf" as the rate of a closed loop, and as the burstiness of even spacing. A
    // replayed trace has no set rate either.
    let number_or_inf = |number: Option<f64>| number.map_or(json!("inf"), Value::from);
    let burstiness = match arrivals {
        ArrivalPattern::Open { burstiness, .. } => number_or_inf(burstiness),
        ArrivalPattern::Closed { .. } | ArrivalPattern::Replay { .. } => Value::Null,
    };
    // `label` and `rtfx` (a speed for audio models) mean nothing here, and are null so that vLLM's
    // keys are all present.
    let mut fields = json!({
        "date": stage.started_at.strftime("%Y%m%d-%H%M%S").to_string(),
        "endpoint_type": target.backend,
        "backend": target.backend,
        "label": null,
        "model_id": target.model,
        "tokenizer_id": plan.tokenizer.as_ref().map(|tokenizer| &tokenizer.name),
        "num_prompts": stats.sent,
        "request_rate": number_or_inf(arrivals.rate()),
        "burstiness": burstiness,
        "max_concurrency": stage.spec.concurrency,
        "duration": stage.duration.as_secs_f64(),
        "completed": stats.completed,
        "failed": stats.failed,
        "total_input_tokens": stats.input_tokens,
        "total_output_tokens": stats.output_tokens,
        "request_throughput": stage.per_second(stats.completed),
        "request_goodput": plan.slo.map(|_| stage.per_second(stats.met_slo)),
        "output_throughput": stage.per_second(stats.output_tokens),
        "total_token_throughput": stage.per_second(stats.input_tokens + stats.output_tokens),
        "max_output_tokens_per_s": stage.peak_tokens_per_second(),
        "max_concurrent_requests": stats.peak_open,
        "rtfx": null,
    });
    if let ArrivalPattern::Open {
        rate,
        ramp_to: Some(end_rate),
        ..
    } = arrivals
    {
        fields["ramp_up_strategy"] = "linear".into();
        fields["ramp_up_start_rps"] = rate.into();
        fields["ramp_up_end_rps"] = end_rate.into();
    }
    fields
}

/// Returns the fields that only usher writes.
fn usher_fields(report: &LoadReport, stage: &StageResult) -> Value {
    let plan = report.plan;
    let stats = &stage.stats;
    let invalid_reason = stage.invalid_reason();
    json!({
        "name": stage.name,
        "valid": invalid_reason.is_none(),
        "invalid_reason": invalid_reason,
        "interrupted": stage.interrupted,
        "seed": plan.seed,
        "prompts": report.prompts,
        "achieved_request_rate": stage.achieved_rate(),
        "cut": stats.cut,
        "cut_before_first_token": stats.cut_before_first_token,
        "empty_replies": stats.empty_replies,
        "unsent": stats.unsent,
        "slo": plan.slo.map(|slo| slo.to_string()),
        "slo_attainment": plan.slo.map(|_| stats.slo_attainment()),
        "input_tokens_estimated": stats.input_source == CountSource::Estimate,
        "output_tokens_estimated": stats.output_source == CountSource::Estimate,
        "input_tokens_source": stats.input_source,
        "output_tokens_source": stats.output_source,
        "cached_share": stats.cached_share(),
        "dollars_per_million_tokens": stage.pool_dollars_per_million_tokens(),
        "tester_cpu_seconds": stage.tester_load.cpu_time.as_secs_f64(),
        "p90_read_lag_ms": stage.tester_load.read_lag.percentile_ms(90.0),
        "failures": stats.failures,
        "workers": worker_rows(stage),
    })
}

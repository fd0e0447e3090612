//! `--json`: each stage under the keys of `vllm bench serve`, and then usher's own.

use serde_json::{Value, json};

use crate::load::{Plan, Stage};

pub fn render(plan: &Plan, stages: &[Stage]) -> Value {
    json!({"stages": stages.iter().map(|stage| render_stage(plan, stage)).collect::<Vec<_>>()})
}

fn render_stage(plan: &Plan, stage: &Stage) -> Value {
    let Stage { pace, stats, .. } = stage;
    let backend = plan.target.backend.name();
    let mut json = json!({
        "date": stage.began.strftime("%Y%m%d-%H%M%S").to_string(),
        "endpoint_type": backend,
        "backend": backend,
        "label": null,
        "model_id": plan.target.model,
        "tokenizer_id": null,
        "num_prompts": stats.completed + stats.failed,
        "request_rate": pace.rate.map_or(json!("inf"), Value::from),
        "burstiness": null,
        "max_concurrency": pace.concurrency,
        "duration": stage.duration.as_secs_f64(),
        "completed": stats.completed,
        "failed": stats.failed,
        "total_input_tokens": stats.input_tokens,
        "total_output_tokens": stats.output_tokens,
        "request_throughput": stage.per_second(stats.completed),
        "request_goodput": null,
        "output_throughput": stage.per_second(stats.output_tokens),
        "total_token_throughput": stage.per_second(stats.input_tokens + stats.output_tokens),
        "max_output_tokens_per_s": stats.tokens_by_second.iter().copied().reduce(f64::max),
        "max_concurrent_requests": stats.peak_open,
        "rtfx": null,
    });
    for (name, _, summary) in stage.latencies() {
        let percentiles = [("median", 50.0), ("p50", 50.0), ("p90", 90.0), ("p99", 99.0)];
        let figures = [("mean", summary.mean_ms()), ("std", summary.std_ms())];
        for (figure, value) in figures.into_iter().chain(percentiles.map(|(p, at)| (p, summary.percentile_ms(at)))) {
            json[format!("{figure}_{name}_ms")] = value.into();
        }
    }
    let workers = stats.workers.iter().map(|(name, worker)| {
        let share = worker.completed as f64 / stats.completed as f64;
        json!({"worker": name, "completed": worker.completed, "failed": worker.failed, "share": share, "output_tokens": worker.output_tokens})
    });
    json["valid"] = (stats.completed > 0).into();
    json["interrupted"] = stage.interrupted.into();
    json["seed"] = plan.seed.into();
    json["input_tokens_estimated"] = (stats.input_estimated > 0).into();
    json["output_tokens_estimated"] = (stats.output_estimated > 0).into();
    json["failures"] = json!(stats.failures);
    json["workers"] = workers.collect();
    json
}

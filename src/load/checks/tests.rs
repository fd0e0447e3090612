//! Tests of `--require` and `--baseline`, on the JSON of a made-up stage.

use serde_json::json;

use super::*;

fn stage() -> Value {
    json!({
        "valid": true,
        "request_rate": "inf",
        "max_concurrency": 8,
        "completed": 100,
        "failed": 0,
        "output_throughput": 1000.0,
        "p99_ttft_ms": 200.0,
        "median_tpot_ms": null,
    })
}

/// Returns [`stage`] with one field changed.
fn stage_with(key: &str, value: Value) -> Value {
    let mut stage = stage();
    stage[key] = value;
    stage
}

/// Returns the requirements that `stage` fails. The baseline has a tolerance of 10%.
fn failed_checks(stage: Value, thresholds: &[&str], baseline: Option<Value>) -> Vec<String> {
    let thresholds: Vec<Threshold> = thresholds
        .iter()
        .map(|text| text.parse().unwrap())
        .collect();
    let baseline =
        baseline.map(|result| Baseline::read(result.to_string().as_bytes(), 0.1).unwrap());
    run(&[stage], &thresholds, baseline.as_ref())
        .into_iter()
        .filter(|check| !check.passed)
        .map(|check| check.check)
        .collect()
}

#[test]
fn a_threshold_fails_on_a_number_that_misses_it_or_was_not_measured() {
    let thresholds = [
        "p99_ttft_ms<=200",
        "failed=0",
        "output_throughput > 1000",
        "median_tpot_ms<50",
    ];
    assert_eq!(
        failed_checks(stage(), &thresholds, None),
        ["output_throughput > 1000", "median_tpot_ms < 50"]
    );
}

#[test]
fn an_invalid_stage_fails_even_if_it_meets_its_thresholds() {
    assert_eq!(
        failed_checks(stage_with("valid", json!(false)), &["failed=0"], None),
        ["the run is valid"]
    );
}

#[test]
fn only_a_change_for_the_worse_beyond_the_tolerance_fails() {
    for (key, value, expected_failures) in [
        ("output_throughput", 901, 0),
        ("output_throughput", 899, 1),
        ("output_throughput", 5000, 0),
        ("p99_ttft_ms", 219, 0),
        ("p99_ttft_ms", 221, 1),
        ("p99_ttft_ms", 1, 0),
        ("failed", 5, 1),
        // The baseline has no stage with this concurrency.
        ("max_concurrency", 16, 1),
    ] {
        let baseline = json!({"stages": [stage()]});
        let failed = failed_checks(stage_with(key, json!(value)), &[], Some(baseline));
        assert_eq!(failed.len(), expected_failures, "{key} = {value}");
    }
}

#[test]
fn a_vllm_baseline_has_one_top_level_stage_whose_zeros_are_ignored() {
    let baseline = stage_with("median_tpot_ms", json!(0));
    assert!(failed_checks(stage(), &[], Some(baseline)).is_empty());
}

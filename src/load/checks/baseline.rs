//! `--baseline`: fails a stage that is worse than the same stage of an earlier result. A stage is a
//! period of the test at one level of load. Stages match by their rate and concurrency.

use serde_json::Value;

use super::Check;
use crate::report::table::format_number;

/// The keys of the JSON result that are compared. Each is also a field of [`SavedStage`].
const COMPARED: [(&str, Better); 8] = [
    ("output_throughput", Better::Higher),
    ("request_goodput", Better::Higher),
    ("median_ttft_ms", Better::Lower),
    ("p99_ttft_ms", Better::Lower),
    ("median_tpot_ms", Better::Lower),
    ("p99_tpot_ms", Better::Lower),
    ("median_e2el_ms", Better::Lower),
    ("p99_e2el_ms", Better::Lower),
];

/// How far the share of failed requests may rise, in percentage points. A relative tolerance would
/// not do, because the earlier share is usually zero.
const FAILURE_TOLERANCE_POINTS: f64 = 1.0;

/// The direction in which a measurement improves.
#[derive(Clone, Copy)]
enum Better {
    Higher,
    Lower,
}

/// An earlier result of `usher load --json` or of `vllm bench serve`.
pub struct Baseline {
    /// Each is a [`SavedStage`] as JSON, so that it is read by key like the stage under test.
    stages: Vec<Value>,
    /// How much worse a measurement may get, as a share: 0.1 is 10%.
    tolerance: f64,
}

/// A result file. usher writes a list of stages, and vLLM writes one stage at the top level.
#[derive(serde::Deserialize)]
#[serde(expecting = "a result of `usher load --json`")]
struct SavedResult {
    stages: Option<Vec<SavedStage>>,
    #[serde(flatten)]
    top_level: SavedStage,
}

/// The fields of a stage that a comparison needs. Naming them lets serde skip a long run's lists of
/// latencies without holding them in memory. That does not hold for a vLLM result, because serde
/// buffers everything at the top level for a flattened field.
#[derive(serde::Deserialize, serde::Serialize)]
// serde's error for a stage that is not an object quotes this text, which need not match the type's
// name.
#[serde(expecting = "struct Figures")]
struct SavedStage {
    name: Option<String>,
    /// False if the stage had no success and no output, or the tester limited it. vLLM omits it.
    valid: Option<bool>,
    /// A number, or `"inf"` for a stage without a fixed rate.
    request_rate: Option<Value>,
    max_concurrency: Option<f64>,
    completed: Option<f64>,
    failed: Option<f64>,
    output_throughput: Option<f64>,
    request_goodput: Option<f64>,
    median_ttft_ms: Option<f64>,
    p99_ttft_ms: Option<f64>,
    median_tpot_ms: Option<f64>,
    p99_tpot_ms: Option<f64>,
    median_e2el_ms: Option<f64>,
    p99_e2el_ms: Option<f64>,
}

impl Baseline {
    /// Reads a result file. The caller puts the file's name before an error. `tolerance` is the
    /// share by which a measurement may get worse.
    pub fn read(json: impl std::io::Read, tolerance: f64) -> anyhow::Result<Self> {
        let saved: SavedResult = serde_json::from_reader(json)?;
        let stages = saved.stages.unwrap_or(vec![saved.top_level]);
        let stages: Vec<Value> = stages
            .iter()
            .map(|stage| serde_json::json!(stage))
            .collect();
        anyhow::ensure!(
            !stages.is_empty() && stages.iter().all(|stage| stage["completed"].is_number()),
            "it is not a result of `usher load --json` or of `vllm bench serve`"
        );
        Ok(Self { stages, tolerance })
    }

    /// Compares `stage` with the baseline's stage of the same load. Without a valid stage of that
    /// load, the result is a single failed check.
    pub(super) fn compare(&self, stage: &Value) -> Vec<Check> {
        let earlier = match self.matching_stage(stage) {
            Some(earlier) if earlier["valid"] != false => earlier,
            _ => {
                let required = "the baseline has a valid stage with this rate and concurrency";
                return vec![Check::new(stage, required.into(), "none".into(), false)];
            }
        };
        let mut checks: Vec<Check> = COMPARED
            .into_iter()
            .filter_map(|(key, better)| self.compare_key(earlier, stage, key, better))
            .collect();
        checks.push(compare_failures(earlier, stage));
        checks
    }

    /// Finds the earlier stage with the same rate and concurrency. Among several, it prefers a
    /// stage that also has the same name.
    fn matching_stage(&self, stage: &Value) -> Option<&Value> {
        let has_same_load = |earlier: &&Value| {
            earlier["request_rate"].as_f64() == stage["request_rate"].as_f64()
                && earlier["max_concurrency"].as_f64() == stage["max_concurrency"].as_f64()
        };
        let candidates = || self.stages.iter().filter(has_same_load);
        candidates()
            .find(|earlier| earlier["name"] == stage["name"])
            .or_else(|| candidates().next())
    }

    /// Compares one measurement. `None` if the earlier stage did not measure it.
    fn compare_key(
        &self,
        earlier: &Value,
        stage: &Value,
        key: &str,
        better: Better,
    ) -> Option<Check> {
        // vLLM writes 0 for a measurement of which it has no samples.
        let before = earlier[key].as_f64().filter(|&before| before > 0.0)?;
        let tolerance_percent = self.tolerance * 100.0;
        let required = format!(
            "{key} within {tolerance_percent}% of {}",
            format_number(before)
        );
        let Some(current) = stage[key].as_f64() else {
            return Some(Check::new(stage, required, "not measured".into(), false));
        };
        let change = current / before - 1.0;
        let worsening = match better {
            Better::Higher => -change,
            Better::Lower => change,
        };
        let found = format!("{} ({:+.1}%)", format_number(current), change * 100.0);
        let passed = worsening <= self.tolerance;
        Some(Check::new(stage, required, found, passed))
    }
}

fn compare_failures(earlier: &Value, stage: &Value) -> Check {
    let before = failure_percent(earlier);
    let current = failure_percent(stage);
    Check::new(
        stage,
        format!("failures within a point of {before:.1}%"),
        format!("{current:.1}%"),
        current <= before + FAILURE_TOLERANCE_POINTS,
    )
}

fn failure_percent(stage: &Value) -> f64 {
    let failed = stage["failed"].as_f64().unwrap_or(0.0);
    let completed = stage["completed"].as_f64().unwrap_or(0.0);
    100.0 * failed / (failed + completed).max(1.0)
}

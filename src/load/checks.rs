//! Holds a result against fixed thresholds and against an earlier result. Both work on the JSON that is written.

use std::str::FromStr;

use serde_json::Value;

use crate::{report::table::figure, text::suggest};

/// What is compared with a baseline, and whether more is better.
const COMPARED: [(&str, bool); 8] = [
    ("output_throughput", true),
    ("request_goodput", true),
    ("median_ttft_ms", false),
    ("p99_ttft_ms", false),
    ("median_tpot_ms", false),
    ("p99_tpot_ms", false),
    ("median_e2el_ms", false),
    ("p99_e2el_ms", false),
];

#[derive(Debug, PartialEq, serde::Serialize)]
pub struct Check {
    pub stage: String,
    pub check: String,
    pub found: String,
    pub passed: bool,
}

/// `p99_ttft_ms<=500`.
#[derive(Debug, Clone)]
pub struct Threshold {
    key: String,
    sign: &'static str,
    limit: f64,
}

impl FromStr for Threshold {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parsed = ["<=", ">=", "==", "<", ">", "="]
            .into_iter()
            .find_map(|sign| {
                let (key, limit) = text.split_once(sign)?;
                Some(Self {
                    key: key.trim().to_lowercase(),
                    sign,
                    limit: limit.trim().parse().ok().filter(|n: &f64| n.is_finite())?,
                })
            });
        parsed.ok_or("write it like 'p99_ttft_ms<=500', in quotes, with a key of the JSON result and a bare number")
    }
}

impl Threshold {
    /// Refuses a key that no result has, so that a typing mistake does not cost a run.
    pub fn check_key(&self, example_stage: &Value) -> Result<(), String> {
        let keys = example_stage.as_object().into_iter().flatten();
        let numeric: Vec<&str> = keys
            .filter(|(_, v)| v.is_number() || v.is_null())
            .map(|(key, _)| key.as_str())
            .collect();
        match numeric.contains(&self.key.as_str()) {
            true => Ok(()),
            false => Err(format!(
                "a result has no number `{}`; {}",
                self.key,
                suggest(&self.key, &numeric)
            )),
        }
    }

    fn apply(&self, stage: &Value) -> Check {
        let value = stage[&self.key].as_f64();
        let passed = value.is_some_and(|value| match self.sign {
            "<=" => value <= self.limit,
            ">=" => value >= self.limit,
            "<" => value < self.limit,
            ">" => value > self.limit,
            _ => value == self.limit,
        });
        let found = value.map_or("not measured".into(), figure);
        Check {
            stage: name_of(stage),
            check: format!("{} {} {}", self.key, self.sign, self.limit),
            found,
            passed,
        }
    }
}

/// The stages of an earlier result of usher's, or the one of `vllm bench serve`'s.
pub struct Baseline {
    stages: Vec<Value>,
    /// How much worse a figure may get, as a share.
    tolerance: f64,
}

#[derive(serde::Deserialize)]
#[serde(expecting = "a result of `usher load --json`")]
struct Saved {
    stages: Option<Vec<Figures>>,
    #[serde(flatten)]
    top: Figures,
}

/// Only what is compared. A long run's lists of latencies are passed over, not held.
#[derive(serde::Deserialize, serde::Serialize)]
struct Figures {
    name: Option<String>,
    valid: Option<bool>,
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
    pub fn read(json: impl std::io::Read, tolerance: f64) -> anyhow::Result<Self> {
        let Saved { stages, top } = serde_json::from_reader(json)?;
        let stages: Vec<Value> = stages
            .unwrap_or(vec![top])
            .iter()
            .map(|stage| serde_json::json!(stage))
            .collect();
        let is_result =
            !stages.is_empty() && stages.iter().all(|stage| stage["completed"].is_number());
        anyhow::ensure!(
            is_result,
            "it is not a result of `usher load --json` or of `vllm bench serve`"
        );
        Ok(Self { stages, tolerance })
    }

    fn compare(&self, stage: &Value) -> Vec<Check> {
        let check = |check: String, found: String, passed| Check {
            stage: name_of(stage),
            check,
            found,
            passed,
        };
        let load = |stage: &Value| {
            (
                stage["request_rate"].as_f64(),
                stage["max_concurrency"].as_f64(),
            )
        };
        let mut alike = self
            .stages
            .iter()
            .filter(|earlier| load(earlier) == load(stage));
        let earlier = alike
            .clone()
            .find(|earlier| earlier["name"] == stage["name"])
            .or(alike.next());
        let Some(earlier) = earlier.filter(|earlier| earlier["valid"] != false) else {
            return vec![check(
                "the baseline has a valid stage with this rate and concurrency".into(),
                "none".into(),
                false,
            )];
        };
        let figures = COMPARED.into_iter().filter_map(|(key, more_is_better)| {
            // vLLM writes 0 for a figure that it has no samples of.
            let before = earlier[key].as_f64().filter(|&before| before > 0.0)?;
            let (rule, now) = (
                format!(
                    "{key} within {}% of {}",
                    self.tolerance * 100.0,
                    figure(before)
                ),
                stage[key].as_f64(),
            );
            let Some(now) = now else {
                return Some(check(rule, "not measured".into(), false));
            };
            let change = now / before - 1.0;
            let passed = if more_is_better { -change } else { change } <= self.tolerance;
            Some(check(
                rule,
                format!("{} ({:+.1}%)", figure(now), change * 100.0),
                passed,
            ))
        });
        let failures = |stage: &Value| {
            let [failed, completed] =
                ["failed", "completed"].map(|key| stage[key].as_f64().unwrap_or(0.0));
            100.0 * failed / (failed + completed).max(1.0)
        };
        let (before, now) = (failures(earlier), failures(stage));
        let failures = check(
            format!("failures within a point of {before:.1}%"),
            format!("{now:.1}%"),
            now <= before + 1.0,
        );
        figures.chain([failures]).collect()
    }
}

/// Every check of every stage. With any check at all, a stage also has to be valid.
pub fn run(stages: &[Value], thresholds: &[Threshold], baseline: Option<&Baseline>) -> Vec<Check> {
    let mut checks = Vec::new();
    for stage in stages
        .iter()
        .filter(|_| !thresholds.is_empty() || baseline.is_some())
    {
        checks.extend(thresholds.iter().map(|threshold| threshold.apply(stage)));
        checks.extend(
            baseline
                .into_iter()
                .flat_map(|baseline| baseline.compare(stage)),
        );
        if stage["valid"] != true {
            let found = stage["invalid_reason"].as_str().unwrap_or_default().into();
            checks.push(Check {
                stage: name_of(stage),
                check: "the run is valid".into(),
                found,
                passed: false,
            });
        }
    }
    checks
}

fn name_of(stage: &Value) -> String {
    stage["name"].as_str().unwrap_or_default().into()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn stage() -> Value {
        json!({"valid": true, "request_rate": "inf", "max_concurrency": 8, "completed": 100, "failed": 0,
               "output_throughput": 1000.0, "p99_ttft_ms": 200.0, "median_tpot_ms": null})
    }

    fn failing(stage: Value, thresholds: &[&str], baseline: Option<Value>) -> Vec<String> {
        let thresholds: Vec<Threshold> = thresholds
            .iter()
            .map(|text| text.parse().unwrap())
            .collect();
        let baseline =
            baseline.map(|result| Baseline::read(result.to_string().as_bytes(), 0.1).unwrap());
        run(&[stage], &thresholds, baseline.as_ref())
            .into_iter()
            .filter(|check| !check.passed)
            .map(|c| c.check)
            .collect()
    }

    fn with(key: &str, value: Value) -> Value {
        let mut stage = stage();
        stage[key] = value;
        stage
    }

    #[test]
    fn a_figure_that_is_over_or_absent_or_untrustworthy_fails() {
        let thresholds = [
            "p99_ttft_ms<=200",
            "failed=0",
            "output_throughput > 1000",
            "median_tpot_ms<50",
        ];
        assert_eq!(
            failing(stage(), &thresholds, None),
            ["output_throughput > 1000", "median_tpot_ms < 50"]
        );
        assert_eq!(
            failing(with("valid", json!(false)), &["failed=0"], None),
            ["the run is valid"]
        );
    }

    #[test]
    fn only_a_change_for_the_worse_beyond_the_tolerance_fails() {
        let against =
            |key, value| failing(with(key, value), &[], Some(json!({"stages": [stage()]}))).len();
        assert_eq!(
            [json!(901), json!(899), json!(5000)].map(|value| against("output_throughput", value)),
            [0, 1, 0]
        );
        assert_eq!(
            [json!(219), json!(221), json!(1)].map(|value| against("p99_ttft_ms", value)),
            [0, 1, 0]
        );
        assert_eq!(
            (
                against("failed", json!(5)),
                against("max_concurrency", json!(16))
            ),
            (1, 1)
        );
        assert_eq!(
            failing(stage(), &[], Some(with("median_tpot_ms", json!(0)))),
            [""; 0],
            "vLLM's flat file and its zeros"
        );
    }
}

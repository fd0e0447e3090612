//! Passes or fails the stages of a load test (its periods at one level of load), against fixed
//! thresholds (`--require`) and against an earlier result (`--baseline`). Both read a stage as the
//! JSON that `--json` writes, so users name a measurement by its key in that file.

mod baseline;
mod threshold;

use serde_json::Value;

pub use self::{baseline::Baseline, threshold::Threshold};

/// The result of one check of one stage.
#[derive(Debug, PartialEq, serde::Serialize)]
pub struct Check {
    /// The stage's name.
    pub stage: String,
    /// What was required, such as `p99_ttft_ms <= 500`.
    pub check: String,
    /// What was measured, as text for the user.
    pub found: String,
    pub passed: bool,
}

impl Check {
    fn new(stage: &Value, required: String, found: String, passed: bool) -> Self {
        Self {
            stage: stage["name"].as_str().unwrap_or_default().into(),
            check: required,
            found,
            passed,
        }
    }
}

/// Applies every threshold and the baseline to every stage. If there is anything to check, a stage
/// that is marked invalid (no success and no output, or limited by the tester) fails too.
pub fn run(stages: &[Value], thresholds: &[Threshold], baseline: Option<&Baseline>) -> Vec<Check> {
    let mut checks = Vec::new();
    if thresholds.is_empty() && baseline.is_none() {
        return checks;
    }
    for stage in stages {
        checks.extend(thresholds.iter().map(|threshold| threshold.apply(stage)));
        if let Some(baseline) = baseline {
            checks.extend(baseline.compare(stage));
        }
        if stage["valid"] != true {
            let reason = stage["invalid_reason"].as_str().unwrap_or_default().into();
            checks.push(Check::new(stage, "the run is valid".into(), reason, false));
        }
    }
    checks
}

#[cfg(test)]
mod tests;

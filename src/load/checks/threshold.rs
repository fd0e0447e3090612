//! `--require`: a fixed limit on one number of a stage's JSON result. A stage is a period of the
//! test at one level of load.

use std::str::FromStr;

use serde_json::Value;

use super::Check;
use crate::{report::table::format_number, text::suggest};

/// Longer operators come first, so that `<=` is not read as `<`.
const OPERATORS: [&str; 6] = ["<=", ">=", "==", "<", ">", "="];

const USAGE: &str =
    "write it like 'p99_ttft_ms<=500', in quotes, with a key of the JSON result and a bare number";

/// A rule such as `p99_ttft_ms<=500`.
#[derive(Debug, Clone)]
pub struct Threshold {
    /// A key of a stage's JSON result.
    key: String,
    /// One of [`OPERATORS`].
    operator: &'static str,
    limit: f64,
}

impl FromStr for Threshold {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        for operator in OPERATORS {
            if let Some((key, limit)) = text.split_once(operator)
                && let Ok(limit) = limit.trim().parse::<f64>()
                && limit.is_finite()
            {
                return Ok(Self {
                    key: key.trim().to_lowercase(),
                    operator,
                    limit,
                });
            }
        }
        Err(USAGE)
    }
}

impl Threshold {
    /// Refuses a key that is not a number in `example_stage`, the JSON of a stage in which nothing
    /// happened. Calling this before the run means that a typing mistake does not cost a run.
    pub fn check_key(&self, example_stage: &Value) -> Result<(), String> {
        let fields = example_stage.as_object().into_iter().flatten();
        // A number that was not measured is `null`.
        let numeric_keys: Vec<&str> = fields
            .filter(|(_, value)| value.is_number() || value.is_null())
            .map(|(key, _)| key.as_str())
            .collect();
        if numeric_keys.contains(&self.key.as_str()) {
            return Ok(());
        }
        let suggestion = suggest(&self.key, &numeric_keys);
        Err(format!(
            "a result has no number `{}`; {suggestion}",
            self.key
        ))
    }

    /// Checks one stage. A number that was not measured fails.
    pub(super) fn apply(&self, stage: &Value) -> Check {
        let required = format!("{} {} {}", self.key, self.operator, self.limit);
        let Some(value) = stage[&self.key].as_f64() else {
            return Check::new(stage, required, "not measured".into(), false);
        };
        let passed = match self.operator {
            "<=" => value <= self.limit,
            ">=" => value >= self.limit,
            "<" => value < self.limit,
            ">" => value > self.limit,
            _ => value == self.limit,
        };
        Check::new(stage, required, format_number(value), passed)
    }
}

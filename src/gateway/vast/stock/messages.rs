//! What a stock worker sends. Older ones leave fields out.

use serde::Deserialize;

use crate::protocol::{base_url::BaseUrl, control::Outcome};

#[derive(Debug, Clone, Deserialize)]
pub struct Status {
    pub id: u64,
    pub url: BaseUrl,
    pub version: Option<String>,
    pub error_msg: Option<String>,
    /// Its benchmark's score, which it has once its model is loaded.
    pub max_perf: Option<f64>,
    /// A client chooses what the index of a reused ticket is, so any JSON may stand here.
    #[serde(default)]
    pub working_request_idxs: Vec<serde_json::Value>,
}

/// Version 1.0.0 sends `request_idxs` and `success`, and 1.1.0 sends `requests`.
#[derive(Debug, Deserialize)]
pub struct Deletions {
    pub worker_id: u64,
    #[serde(default)]
    request_idxs: Vec<serde_json::Value>,
    #[serde(default)]
    success: bool,
    #[serde(default)]
    requests: Vec<Deletion>,
}

#[derive(Debug, Deserialize)]
struct Deletion {
    request_idx: serde_json::Value,
    status: Option<String>,
}

impl Deletions {
    pub fn outcomes(&self) -> impl Iterator<Item = (u64, Outcome)> {
        // The older version does not tell a refusal from a failure, and only a failure is held against a worker.
        let outcome = if self.success {
            Outcome::Completed
        } else {
            Outcome::Refused
        };
        let newer = self.requests.iter().map(
            |Deletion {
                 request_idx,
                 status,
             }| {
                let outcome = match status.as_deref() {
                    Some("Success") => Outcome::Completed,
                    Some("Rejected") => Outcome::Refused,
                    Some("Error") => Outcome::Failed,
                    _ => Outcome::Cancelled,
                };
                (request_idx, outcome)
            },
        );
        let all = self
            .request_idxs
            .iter()
            .map(move |index| (index, outcome))
            .chain(newer);
        all.filter_map(|(index, outcome)| Some((index.as_u64()?, outcome)))
    }
}

//! The messages that a PyWorker, Vast's own sidecar, posts to the gateway. Older versions leave
//! some fields out.
//!
//! They name each request by its index, the `request_idx` of its ticket. From version 1.1 the
//! signature does not cover that field, so a client can put any JSON there. Indexes are therefore
//! read as JSON values, and any that is not a `u64` is ignored.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    protocol::{
        base_url::BaseUrl,
        control::{MAX_OPEN_REQUESTS, Outcome},
    },
    text::excerpt,
};

/// The index of every request that the gateway itself sends to a worker. The gateway sees those
/// requests end, and so ignores what the worker says about them.
pub const GATEWAY_REQUEST_INDEX: u64 = 0;

/// The body of `worker_status`, which a PyWorker posts whenever its load changes and when it is
/// idle.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PyWorkerStatus {
    /// The worker's `CONTAINER_ID`.
    pub id: u64,
    /// Where the worker says that it can be reached.
    pub url: BaseUrl,
    /// The version of PyWorker, which decides how tickets are signed.
    pub version: Option<String>,
    /// Why the worker's engine has failed. It is empty or absent if the engine has not.
    error_msg: Option<String>,
    /// The score of the worker's own benchmark, which it has only once its model is loaded.
    max_perf: Option<f64>,
    /// The indexes of the requests that the worker is working on.
    #[serde(default)]
    working_request_idxs: Vec<Value>,
}

/// The body of `delete_requests`, which lists requests that have ended.
#[derive(Debug, Deserialize)]
pub struct Deletions {
    /// The worker's `CONTAINER_ID`.
    pub worker_id: u64,
    /// The requests as version 1.0.0 lists them, with one result for all in `success`.
    #[serde(default)]
    request_idxs: Vec<Value>,
    #[serde(default)]
    success: bool,
    /// The requests as version 1.1.0 lists them, each with its own result.
    #[serde(default)]
    requests: Vec<Deletion>,
}

#[derive(Debug, Deserialize)]
struct Deletion {
    request_idx: Value,
    status: Option<String>,
}

impl PyWorkerStatus {
    /// Tells why the worker cannot serve, as the rest of a sentence that starts "the engine at
    /// URL".
    pub fn problem(&self) -> Option<String> {
        if let Some(error) = self.error_msg.as_deref().filter(|error| !error.is_empty()) {
            let error = excerpt(error, 300);
            Some(format!(
                "has failed, until its worker is restarted: {error}"
            ))
        } else if self.max_perf.is_none_or(|score| score <= 0.0) {
            Some("is loading, says its worker".into())
        } else {
            None
        }
    }

    /// Returns the indexes of the requests that the worker is working on, up to
    /// [`MAX_OPEN_REQUESTS`].
    pub fn working_indexes(&self) -> HashSet<u64> {
        let indexes = self.working_request_idxs.iter().filter_map(Value::as_u64);
        indexes.take(MAX_OPEN_REQUESTS as usize).collect()
    }
}

impl Deletions {
    /// Lists the index and the outcome of each request, whichever version sent the message.
    pub fn outcomes(&self) -> impl Iterator<Item = (u64, Outcome)> {
        // The older version does not tell a refusal from a failure. Both are taken as refusals,
        // since only a failure counts against a worker's health.
        let shared_outcome = if self.success {
            Outcome::Completed
        } else {
            Outcome::Refused
        };
        let older = self
            .request_idxs
            .iter()
            .map(move |index| (index, shared_outcome));
        let newer = self
            .requests
            .iter()
            .map(|deletion| (&deletion.request_idx, deletion.outcome()));
        older
            .chain(newer)
            .filter_map(|(index, outcome)| Some((index.as_u64()?, outcome)))
    }
}

impl Deletion {
    fn outcome(&self) -> Outcome {
        match self.status.as_deref() {
            Some("Success") => Outcome::Completed,
            Some("Rejected") => Outcome::Refused,
            Some("Error") => Outcome::Failed,
            _ => Outcome::Cancelled,
        }
    }
}

//! What a pool records about a group's new definition during a rollout, for the scaler to judge.
//!
//! A *group* is a kind of worker that the scaler can start, and a *launch* is one worker that it
//! has ordered. The launches of the new definition are the *new side*, and those that they are
//! compared with are the *old side*. A *trial* is a one-token request that a worker sends itself.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{
    protocol::{
        control::{FinishedRequest, Measurement, Outcome},
        ids::LaunchId,
    },
    speed::Speed,
};

/// An unstreamed request is timed only if its prompt has at most this many tokens for each output
/// token. A new worker's cache is cold, so a long prompt would make it look slow.
const MAX_PROMPT_PER_OUTPUT_TOKEN: u32 = 10;

/// The scaler's request to a pool to compare two sets of launches.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Comparison {
    /// A number that tells this comparison from earlier ones. A new number starts a new record.
    pub id: u64,
    /// The name of the group whose definition is new.
    pub group: Arc<str>,
    pub new: BTreeSet<LaunchId>,
    pub old: BTreeSet<LaunchId>,
    /// Whether both sides have a serving worker, so that they can be given the same traffic.
    pub is_side_by_side: bool,
}

/// What a pool has recorded for one [`Comparison`].
#[derive(Debug, Clone, Default)]
pub struct Evidence {
    /// The comparison's id.
    pub id: u64,
    /// The results of each API key's requests, by the key's name.
    pub keys: BTreeMap<Arc<str>, KeyEvidence>,
    /// The results of all requests on the new side.
    pub total: Tally,
    /// The latest error message from the new side.
    pub last_error: Option<Arc<str>>,
    /// What is known of each launch of the new side.
    pub launches: BTreeMap<LaunchId, LaunchEvidence>,
    /// The result of a trial on the old side, which shows what to expect of a trial.
    pub old_trial: Option<TrialResult>,
}

/// What is known of one launch of the new side.
#[derive(Debug, Clone, Default)]
pub struct LaunchEvidence {
    pub trial: Option<TrialResult>,
    /// Whether a client's request has completed on the worker.
    pub has_completed: bool,
    /// Whether the pool has taken the worker out of routing for its faults.
    pub is_ejected: bool,
}

/// How a worker's trials ended.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum TrialResult {
    Passed,
    /// The trials completed with no output, as an embedding does.
    Empty,
    /// The engine called the trials the client's mistake. It may just lack the route for them.
    Rejected,
    /// The trials failed, the last with this message.
    Failed(Arc<str>),
}

/// The results of one API key's requests.
#[derive(Debug, Clone, Copy, Default)]
pub struct KeyEvidence {
    /// Every request on the new side, and those on the old side while the two ran side by side.
    pub all: Sides,
    /// The proxied requests whose side was chosen at random. The client had sent them by then, so
    /// it cannot have given one side worse requests than the other.
    pub random: Sides,
    /// The key's latest requests on the group's old workers, whenever they ran.
    pub earlier: Tally,
    /// Whether the key has had a request in the last minute.
    pub is_active: bool,
}

/// A tally for each side of a comparison.
#[derive(Debug, Clone, Copy, Default)]
pub struct Sides {
    pub new: Tally,
    pub old: Tally,
}

impl Sides {
    /// Returns the number of requests of the side that has had fewer.
    pub fn fewest_requests(&self) -> f64 {
        self.new.requests.min(self.old.requests)
    }
}

/// Counts of finished requests. They are floats, so that old requests can be given less weight.
#[derive(Debug, Clone, Copy, Default)]
pub struct Tally {
    /// All requests, including those that their clients cancelled.
    pub requests: f64,
    /// Requests that ended in an error of any class, the client's mistakes included.
    pub failed: f64,
    /// Failed requests that were the worker's fault: it broke off or stalled.
    pub faults: f64,
    pub completed: f64,
    /// Completed requests that had no output.
    pub empty: f64,
    /// Completed requests whose time per output token is known.
    pub timed: f64,
    /// The sum of the logarithms of those times, in seconds. With logarithms, one very slow request
    /// has little effect on the mean.
    pub log_time_sum: f64,
    /// The sum of the squares of those logarithms.
    pub log_time_squares: f64,
}

impl Tally {
    /// Counts a finished request, unless it says nothing about the engine.
    pub fn record(&mut self, request: &FinishedRequest) {
        let measurement = &request.measurement;
        match request.outcome {
            // The worker's own queue was full.
            Outcome::Refused if request.error.is_none() => return,
            // A ticket was spent on counting tokens.
            Outcome::Completed if *measurement == Measurement::default() => return,
            Outcome::Completed => {
                self.completed += 1.0;
                self.empty += f64::from(measurement.output_tokens == 0);
                if let Some(seconds) = seconds_per_token(measurement) {
                    self.record_time(seconds, 1.0);
                }
            }
            Outcome::Cancelled => {}
            Outcome::Invalid | Outcome::Refused => self.failed += 1.0,
            Outcome::Stalled | Outcome::Failed => {
                self.failed += 1.0;
                self.faults += 1.0;
            }
        }
        self.requests += 1.0;
    }

    /// Returns the number of requests whose clients left before the end, as they do at a timeout.
    pub fn cancelled(&self) -> f64 {
        (self.requests - self.failed - self.completed).max(0.0)
    }

    /// Tells whether there have been requests, and none of them has completed.
    pub fn has_completed_none(&self) -> bool {
        self.requests > 0.0 && self.completed == 0.0
    }

    /// Adds the time per output token of a number of requests.
    pub fn record_time(&mut self, seconds: f64, requests: f64) {
        self.timed += requests;
        self.log_time_sum += requests * seconds.ln();
        self.log_time_squares += requests * seconds.ln().powi(2);
    }

    /// Adds another tally, each of whose requests counts as `weight`.
    pub fn add(&mut self, other: &Self, weight: f64) {
        self.requests += weight * other.requests;
        self.failed += weight * other.failed;
        self.faults += weight * other.faults;
        self.completed += weight * other.completed;
        self.empty += weight * other.empty;
        self.timed += weight * other.timed;
        self.log_time_sum += weight * other.log_time_sum;
        self.log_time_squares += weight * other.log_time_squares;
    }
}

/// Returns the time per output token that a request would have taken alone on its engine, or
/// `None` if the time for its prompt cannot be left out.
fn seconds_per_token(measurement: &Measurement) -> Option<f64> {
    let tokens = measurement.output_tokens;
    let has_short_prompt =
        measurement.prompt_tokens <= tokens.saturating_mul(MAX_PROMPT_PER_OUTPUT_TOKEN);
    let (microseconds, steps) = match measurement.first_output_us {
        _ if measurement.decode_only_tokens > 0 => {
            (measurement.decode_only_us, measurement.decode_only_tokens)
        }
        _ if !has_short_prompt => return None,
        Some(first_us) => (
            measurement.ran_us.saturating_sub(first_us),
            tokens.saturating_sub(1),
        ),
        None => (measurement.ran_us, tokens),
    };
    let batch = f64::from(measurement.mean_batch_size);
    let batch_slowdown = Speed::ASSUMED.step_time(batch) / Speed::ASSUMED.step_alone;
    let seconds = microseconds as f64 / 1e6 / f64::from(steps) / batch_slowdown;
    seconds.is_normal().then_some(seconds)
}

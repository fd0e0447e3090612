//! The scaler's input: a snapshot of one endpoint's pool of workers and of its traffic.

use super::{request_lengths::LongestRequests, versions::Evidence};
use crate::{
    protocol::{
        cluster::Spills,
        control::{MAX_OPEN_REQUESTS, Measurement},
        ids::{LaunchId, WorkerId},
        status::Condition,
    },
    speed::Speed,
};

/// Running totals of a pool's requests since the pool was created.
///
/// Work is counted when a request finishes, since only then is its size known and not merely
/// claimed by the client.
#[derive(Debug, Clone, Copy, Default)]
pub struct TrafficTotals {
    /// Requests that asked for a worker, whatever came of it. Each retry counts again, and the
    /// gateway raises the count for activity at other gateways. The scaler only looks at whether it
    /// has changed.
    pub requests: u64,
    /// Requests that held a slot, and then completed or were cancelled. Failed requests do not
    /// count.
    pub finished: f64,
    /// Prompt tokens of the finished requests.
    pub prompt_tokens: f64,
    /// Prompt tokens of the finished requests, less those that were cached.
    pub prefill_tokens: f64,
    /// Output tokens of the finished requests. Each request counts for at least one.
    pub output_tokens: f64,
    /// Seconds that the finished requests ran.
    pub run_seconds: f64,
    /// Seconds that the finished requests should have run, by their workers' learned speeds.
    pub predicted_seconds: f64,
    /// The longest of the latest finished requests, by prompt and output together.
    pub longest: LongestRequests,
    /// Requests that went to a fallback at any gateway. `Endpoint::pool_snapshot` fills this in.
    pub spills: Spills,
}

impl TrafficTotals {
    /// Adds a finished request, which ran on a worker of the given speed.
    pub fn record_finished(&mut self, measurement: &Measurement, cached_tokens: u32, speed: Speed) {
        let prefill_tokens = f64::from(measurement.prompt_tokens.saturating_sub(cached_tokens));
        let output_tokens = f64::from(measurement.output_tokens.max(1));
        // A worker reports the batch size, so it may be anything. This comparison also catches NaN.
        let batch = if measurement.mean_batch_size >= 1.0 {
            f64::from(measurement.mean_batch_size).min(MAX_OPEN_REQUESTS.into())
        } else {
            1.0
        };
        self.finished += 1.0;
        self.longest.record(
            measurement
                .prompt_tokens
                .saturating_add(measurement.output_tokens),
        );
        self.prompt_tokens += f64::from(measurement.prompt_tokens);
        self.prefill_tokens += prefill_tokens;
        self.output_tokens += output_tokens;
        // A client that reads slowly must not make the workers look slow.
        self.run_seconds += measurement
            .ran_us
            .saturating_sub(measurement.client_wait_us) as f64
            / 1e6;
        self.predicted_seconds += speed.run_time(prefill_tokens, output_tokens, batch);
    }
}

/// A pool at one moment.
#[derive(Debug, Clone)]
pub struct PoolSnapshot {
    pub traffic: TrafficTotals,
    /// Requests that have no slot yet, whether they are queued at the gateway or at a worker.
    /// `Endpoint::pool_snapshot` adds those that wait at other gateways, and refused requests that
    /// are expected back.
    pub waiting: u32,
    /// Requests that hold a slot. Neither count includes the requests on silent workers, or the
    /// tickets of a key that leaves its tickets unused.
    pub running: u32,
    /// The mean speed of the measured workers, or an assumed speed if none has been measured.
    pub speed: Speed,
    /// Every worker in the pool, whether or not the scaler launched it.
    pub workers: Vec<WorkerSnapshot>,
    /// What the pool has recorded for each comparison that the scaler has asked for.
    pub evidence: Vec<Evidence>,
    /// The context lengths, in tokens, of the last few seconds' requests that no running worker could
    /// hold. `Endpoint::pool_snapshot` fills this in.
    pub asked_contexts: Vec<u32>,
}

/// One worker of a pool at one moment.
#[derive(Debug, Clone)]
pub struct WorkerSnapshot {
    pub id: WorkerId,
    /// The id of the order for this worker (its launch), if a scaler ordered it.
    pub launch: Option<LaunchId>,
    /// The worker's state as the pool sees it, ejection included, but not `drained` or `retired`.
    pub condition: Condition,
    /// Whether an operator has taken the worker out of routing.
    pub drained: bool,
    /// Whether this gateway's scaler has taken the worker out of routing.
    pub retired: bool,
    /// Whether the worker's sidecar has stopped reporting, which makes `open` stale.
    pub silent: bool,
    /// Whether requests have failed on the worker and none has ever succeeded.
    pub only_fails: bool,
    /// Requests that are running or waiting on the worker, or are on their way to it. It is at
    /// least 1 for a retired worker to which another gateway may still send requests.
    pub open: u32,
    /// Requests that the worker runs at once, or `None` if that is unlimited or unknown.
    pub slots: Option<u32>,
    /// The worker's speed, once it has been measured.
    pub speed: Option<Speed>,
    /// The context length in tokens, if the worker's engine states it.
    pub max_model_len: Option<u32>,
}

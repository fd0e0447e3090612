//! Averages over a pool's workers and recent requests. The forecasts of a request's time on each
//! worker use them for what is not known, such as the speed of a new worker or the size of the
//! requests that will come next.

use std::time::Duration;

use super::ledger::{MAX_COUNTED_OUTPUT, MAX_COUNTED_PROMPT};
use crate::{
    protocol::{control::Measurement, route::DEFAULT_COST},
    scaling::TrafficTotals,
    speed::Speed,
};

/// The means over requests follow about this many of the latest. More would be steadier, and slower
/// to follow a change in the traffic.
const REQUEST_WINDOW: f64 = 200.0;

/// What a pool's workers and requests are like as a whole.
#[derive(Debug, Clone, Copy)]
pub struct PoolAverages {
    /// Mean speed of the measured workers, or [`Speed::ASSUMED`] until there is one. A worker is
    /// expected to have this speed at first, and its own as its measurements add up.
    pub speed: Speed,
    /// Mean dollars per million output tokens, over the ready workers.
    pub price_per_million_tokens: f64,
    /// Mean number of open requests on the ready workers that are past their slow start: the first
    /// 10 s after a worker becomes ready, in which its forecast counts it as busier than it is.
    pub open_per_worker: f64,
    /// Number of requests in the gateway's queue for each ready worker.
    pub queued_per_worker: f64,
    /// Share of repeated prompt tokens that the engines had evicted from their prefix caches before
    /// they came again.
    pub eviction_rate: f64,
    /// The endpoint's `latency_target`, kept here because the policies need it with the averages.
    pub latency_target: Duration,
    /// Totals of the pool's requests, for the scaler.
    pub traffic: TrafficTotals,
    /// Mean length of a prompt.
    pub prompt_tokens: f64,
    /// Mean number of a prompt's tokens that were not cached, and so needed prefill.
    pub uncached_tokens: f64,
    /// Mean length of a request's output.
    pub output_tokens: f64,
    /// Mean of the requests' output limits. A request that states none counts with the output that
    /// was assumed for it.
    output_limit: f64,
    /// Number of requests in the means so far, up to [`REQUEST_WINDOW`].
    sample_count: f64,
}

impl PoolAverages {
    /// Creates the averages of a pool that has served nothing. Until a request completes, the
    /// typical output is [`DEFAULT_COST`]: the output tokens assumed for a request that does not
    /// state its size.
    pub fn new(latency_target: Duration) -> Self {
        Self {
            speed: Speed::ASSUMED,
            price_per_million_tokens: 0.0,
            open_per_worker: 0.0,
            queued_per_worker: 0.0,
            eviction_rate: 0.0,
            latency_target,
            traffic: TrafficTotals::default(),
            prompt_tokens: 0.0,
            uncached_tokens: 0.0,
            output_tokens: DEFAULT_COST.into(),
            output_limit: DEFAULT_COST.into(),
            sample_count: 0.0,
        }
    }

    /// Adds a completed request to the means. They are plain means until the window is full, and
    /// exponential moving averages from then on. Huge token counts are capped first.
    pub fn record_completed(&mut self, measurement: &Measurement, cached_tokens: u32) {
        self.sample_count = (self.sample_count + 1.0).min(REQUEST_WINDOW);
        let sample_count = self.sample_count;
        let update = |mean: &mut f64, sample: u32| {
            *mean += (f64::from(sample) - *mean) / sample_count;
        };
        let prompt = measurement.prompt_tokens.min(MAX_COUNTED_PROMPT);
        let uncached = prompt.saturating_sub(cached_tokens);
        let output = measurement.output_tokens.clamp(1, MAX_COUNTED_OUTPUT);
        let limit = measurement
            .output_limit
            .saturating_mul(measurement.sequences.max(1));
        let limit = limit.clamp(1, MAX_COUNTED_OUTPUT);
        update(&mut self.prompt_tokens, prompt);
        update(&mut self.uncached_tokens, uncached);
        update(&mut self.output_tokens, output);
        update(&mut self.output_limit, limit);
    }

    /// Returns the share of their output limit that requests really use. Multiplying a limit by it
    /// gives the output to expect.
    pub fn share_of_limit_used(&self) -> f64 {
        self.output_tokens / self.output_limit
    }

    /// Returns the seconds that a typical request spends decoding, at the present load.
    pub fn typical_decode_time(&self) -> f64 {
        self.output_tokens * self.speed.step_time(self.open_per_worker)
    }
}

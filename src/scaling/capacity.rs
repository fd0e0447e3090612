//! Converts between tokens, requests and workers, so that load and capacity can be compared.
//!
//! How much a worker can do depends on the requests: long prompts take time in which it makes no
//! output. So the model learns the *typical request*, the mean of about the last 500.
//!
//! A worker's *capacity* is the output tokens a second that it makes with every slot running a
//! typical request. That figure moves with the prompts and with each wobble of a learned speed, so
//! a load that has to be remembered is kept in *standard workers*: workers of the endpoint's first
//! group, where a group is a kind of worker that the scaler can start.
//!
//! For example, a worker has 16 slots. It prefills a prompt token in 0.25 ms, and takes 40 ms for a
//! decode step when full. The typical request has 1,000 uncached prompt tokens and 200 output
//! tokens. A full batch then runs for 16 × 1,000 × 0.25 ms + 200 × 40 ms = 12 s, so the capacity is
//! 16 × 200 / 12 = 267 tokens a second. If this is the standard worker, 4 such requests a second
//! are a load of 4 × 200 / 267 = 3 standard workers.
//!
//! The speeds are learned from finished requests, in `crate::speed`. A capacity is also divided by
//! the ratio of true to predicted run time, which the example takes to be 1.

use super::snapshot::TrafficTotals;
use crate::{
    protocol::{route::DEFAULT_COST, usage::TokenPrices},
    speed::Speed,
};

/// The batch size at which a worker with unlimited or unknown slots counts as full.
pub const ASSUMED_SLOTS: u32 = 32;
/// The typical request is the mean of about this many. More would be steadier, but slower to
/// follow a change in the prompts.
const REQUESTS_AVERAGED: f64 = 500.0;
/// Bounds on the ratio of true to predicted run time, which keep a capacity finite and above zero.
const MIN_CORRECTION: f64 = 1e-3;
const MAX_CORRECTION: f64 = 1e3;

/// The size of one worker.
#[derive(Debug, Clone, Copy)]
pub struct WorkerSize {
    /// Output tokens a second.
    pub capacity: f64,
    pub slots: u32,
}

/// The size of a request.
struct RequestSize {
    /// Prompt tokens that are not cached.
    prefill_tokens: f64,
    output_tokens: f64,
}

/// What a pool's typical request and typical worker are like.
#[derive(Debug)]
pub struct CapacityModel {
    /// The pool's running totals at the scaler's last step.
    last_totals: TrafficTotals,
    /// Exponentially decaying sums over about the last [`REQUESTS_AVERAGED`] requests.
    recent: TrafficTotals,
    /// The speed of the pool's typical worker.
    typical_speed: Speed,
    /// The mean number of slots of the pool's workers.
    typical_slots: f64,
    /// Output tokens a second that one slot of the typical worker makes.
    slot_capacity: f64,
    /// Output tokens a second that a standard worker makes.
    pub standard_capacity: f64,
    /// Output tokens a second that a standard worker would make with no prompts to prefill.
    /// `min_load` is measured against this figure, because no odd request can change it.
    pub standard_decode_capacity: f64,
}

impl CapacityModel {
    pub fn new() -> Self {
        Self {
            last_totals: TrafficTotals::default(),
            recent: TrafficTotals::default(),
            typical_speed: Speed::ASSUMED,
            typical_slots: ASSUMED_SLOTS.into(),
            slot_capacity: 1.0,
            standard_capacity: 1.0,
            standard_decode_capacity: 1.0,
        }
    }

    /// Updates the typical request from the pool's running totals.
    pub fn learn_requests(&mut self, totals: TrafficTotals) {
        let previous = std::mem::replace(&mut self.last_totals, totals);
        let newly_finished = totals.finished - previous.finished;
        let decay = (-newly_finished / REQUESTS_AVERAGED).exp();
        let decayed_sum = |field: fn(&TrafficTotals) -> f64| {
            field(&self.recent) * decay + field(&totals) - field(&previous)
        };
        self.recent = TrafficTotals {
            finished: decayed_sum(|traffic| traffic.finished),
            prompt_tokens: decayed_sum(|traffic| traffic.prompt_tokens),
            prefill_tokens: decayed_sum(|traffic| traffic.prefill_tokens),
            output_tokens: decayed_sum(|traffic| traffic.output_tokens),
            run_seconds: decayed_sum(|traffic| traffic.run_seconds),
            predicted_seconds: decayed_sum(|traffic| traffic.predicted_seconds),
            ..TrafficTotals::default()
        };
    }

    /// Returns how many requests had finished in the pool at the scaler's last step.
    pub fn finished_requests(&self) -> f64 {
        self.last_totals.finished
    }

    pub fn has_seen_a_request_finish(&self) -> bool {
        self.recent.finished > 0.0
    }

    /// Takes the mean of these workers as the typical worker. With no workers, nothing changes.
    pub fn set_typical_worker(&mut self, speed: Speed, workers: &[WorkerSize]) {
        if workers.is_empty() {
            return;
        }
        let total_capacity: f64 = workers.iter().map(|worker| worker.capacity).sum();
        let total_slots: f64 = workers.iter().map(|worker| f64::from(worker.slots)).sum();
        self.typical_speed = speed;
        self.typical_slots = total_slots / workers.len() as f64;
        self.slot_capacity = total_capacity / total_slots;
    }

    /// Returns the output tokens a second that a worker makes when full of typical requests.
    pub fn capacity(&self, speed: Speed, slots: u32) -> f64 {
        let request = self.typical_request();
        let slots = f64::from(slots.max(1));
        let predicted_seconds =
            speed.run_time(request.prefill_tokens, request.output_tokens, slots);
        request.output_tokens * slots / (predicted_seconds * self.run_time_correction())
    }

    /// Returns how many standard workers it takes to serve this much in each second: the prompt
    /// tokens, the output tokens, and on top of them a number of typical `requests`.
    pub fn load(&self, prefill_tokens: f64, output_tokens: f64, requests: f64) -> f64 {
        let typical = self.typical_request();
        let run_seconds = |prefill, output| {
            self.typical_speed
                .run_time(prefill, output, self.typical_slots)
        };
        let tokens_as_requests = run_seconds(prefill_tokens, output_tokens)
            / run_seconds(typical.prefill_tokens, typical.output_tokens);
        (tokens_as_requests + requests) * typical.output_tokens / self.standard_capacity
    }

    /// Returns how many standard workers it takes to give each of these requests a slot.
    pub fn load_of_concurrent(&self, requests: f64) -> f64 {
        requests * self.slot_capacity / self.standard_capacity
    }

    /// Returns the seconds that a typical request runs on a full worker.
    pub fn typical_run_seconds(&self) -> f64 {
        self.typical_request().output_tokens / self.slot_capacity
    }

    /// Returns what a hosted API charges for a typical request, in dollars for each output token.
    pub fn price_per_output_token(&self, prices: TokenPrices) -> f64 {
        let prompt_per_output = if self.has_seen_a_request_finish() {
            self.recent.prompt_tokens / self.recent.output_tokens
        } else {
            0.0
        };
        prices.of(1, 0) * prompt_per_output + prices.of(0, 1)
    }

    /// Returns the ratio of true to predicted run time. It makes up for whatever the learned speeds
    /// leave out, such as a fixed delay or an engine that only embeds.
    fn run_time_correction(&self) -> f64 {
        if self.recent.predicted_seconds > 0.0 {
            (self.recent.run_seconds / self.recent.predicted_seconds)
                .clamp(MIN_CORRECTION, MAX_CORRECTION)
        } else {
            1.0
        }
    }

    /// Returns the mean of the recent requests. Until one has finished, it is a request with no
    /// prompt and the output that is assumed by default.
    fn typical_request(&self) -> RequestSize {
        if self.has_seen_a_request_finish() {
            RequestSize {
                prefill_tokens: self.recent.prefill_tokens / self.recent.finished,
                output_tokens: self.recent.output_tokens / self.recent.finished,
            }
        } else {
            RequestSize {
                prefill_tokens: 0.0,
                output_tokens: DEFAULT_COST.into(),
            }
        }
    }
}

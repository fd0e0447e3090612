//! Predicts what one more request would experience on a worker, and how much it would delay the
//! others.
//!
//! A count of open requests is a poor guide to where a request runs best. Workers differ in speed,
//! each request in a batch slows every decode step, and each prefill pauses the whole batch. So
//! from a worker's open work and learned [`Speed`], the forecast gives three times, all in seconds:
//!
//! - The *wait* until the worker has a slot.
//! - The *run time*: the request's prefill, and then one decode step for each output token, with
//!   pauses for the prefills of the requests that arrive meanwhile.
//! - The *delay to others*: its prefill and its share of each step, for every request beside it.
//!   Caching a prompt a second time is charged here too, because that evicts other prompts.
//!
//! For example, a worker takes 25 ms a step, 1.25 ms more for each extra request, and 0.25 ms a
//! prompt token. It has a free slot, and is decoding 8 long requests. A typical request has 400
//! uncached and 200 output tokens. The new request has 1,000 uncached and 200 output tokens, so its
//! prefill takes 0.25 s. Each of its steps takes 25 + 8 × 1.25 = 35 ms, plus
//! 8 × 400 × 0.25 / 200 = 4 ms of pauses. So it runs for 0.25 + 200 × 0.039 = 8.05 s, and delays
//! others by 8 × (0.25 + 200 × 0.00125) = 4 s.
//!
//! The constants are tuning values. `benches/routing` shows the effect of changing one.

use super::{averages::PoolAverages, ledger::Load};
use crate::speed::Speed;

pub const SECONDS_PER_HOUR: f64 = 3600.0;
/// The `ahead` argument of [`Forecast::wait`] for a request that is first in line at the gateway.
pub const NO_REQUESTS_AHEAD: u32 = 0;
/// Largest batch at which a price per token is computed. Without a cap, a worker with very many or
/// unknown slots would be priced at a batch that it never runs.
const MAX_PRICING_BATCH: u32 = 32;
/// Number of extra prefills that a second cached copy of a prompt is charged as while the caches
/// have room. The copy takes the room of other prompts, which may then need prefill again.
const MIN_EXTRA_PREFILLS: f64 = 0.3;
/// Most extra prefills that a second copy is charged as.
const MAX_EXTRA_PREFILLS: f64 = 3.0;
/// Growth of that charge with the eviction rate. The maximum is reached at a rate of 1.35%.
const EXTRA_PREFILLS_PER_EVICTION_RATE: f64 = 200.0;

/// The tokens that one request is expected to need on one worker.
#[derive(Debug, Clone, Copy)]
pub struct Work {
    /// Prompt tokens that this worker does not have cached, and so has to prefill.
    pub uncached_tokens: f64,
    /// The uncached tokens that another worker has cached, and that would so be cached twice. They
    /// count several times if the client named the prefix in a call to `/route/`.
    pub duplicated_tokens: f64,
    pub output_tokens: f64,
}

impl Work {
    /// Returns the work of the pool's mean request.
    pub fn typical(averages: &PoolAverages) -> Self {
        Self {
            uncached_tokens: averages.uncached_tokens,
            duplicated_tokens: 0.0,
            output_tokens: averages.output_tokens,
        }
    }
}

/// The facts about one worker from which its times are predicted.
#[derive(Debug, Clone, Copy)]
pub struct Forecast {
    /// The worker's open work, from the gateway's account of it (the ledger).
    pub load: Load,
    /// Number of requests that the engine's gauges show, and that did not come through usher.
    pub foreign_requests: u32,
    /// Number of imaginary requests that a newly ready worker counts as having, so that it is not
    /// flooded.
    pub slow_start_load: f64,
    /// Number of requests that the worker runs at once, which is at least 1.
    pub slots: u32,
    pub speed: Speed,
    /// The worker's price, in dollars per hour.
    pub price: f64,
    /// Share of the worker's recent requests that ended in an error for which it may be to blame,
    /// from 0 to 1.
    pub error_rate: f64,
    /// Seconds of a round trip to the worker, or 0 if it is near.
    pub round_trip: f64,
    /// Whether the worker is far, and takes a request though its slots all seem to be taken. See
    /// [`super::distance`].
    pub is_sent_ahead: bool,
}

impl Forecast {
    /// Tells whether the worker has a free slot, or should have one when a request gets there.
    ///
    /// Foreign requests are left out, because their senders do not queue for a slot. If they counted,
    /// they could keep every slot taken, and usher's own requests would never get a turn.
    pub fn has_free_slot(&self) -> bool {
        self.load.requests < self.slots || self.is_sent_ahead
    }

    /// Returns the seconds until the worker has a slot for a new request, if `ahead` more requests
    /// at the gateway get one first. Foreign requests do count here, so a worker with a free slot
    /// can have a wait.
    pub fn wait(&self, ahead: u32, averages: &PoolAverages) -> f64 {
        let slots = f64::from(self.slots);
        let contenders = self.load.requests + self.foreign_requests + ahead + 1;
        let must_finish_first = f64::from(contenders) - slots;
        if must_finish_first <= 0.0 {
            return 0.0;
        }
        let mean_output_left = self.output_left(averages) / f64::from(self.load.requests.max(1));
        // Count at least half of a typical output, which a running request has left on average.
        let mean_output_left = mean_output_left.max(averages.output_tokens / 2.0);
        // A full worker frees its slots one by one, and prefills a new prompt for each of them.
        let decode_per_freed_slot = mean_output_left * self.speed.step_time(slots) / slots;
        let prefill_per_freed_slot = averages.uncached_tokens * self.speed.prefill_per_token;
        let time_per_freed_slot = decode_per_freed_slot + prefill_per_freed_slot;
        self.prefill_backlog() + must_finish_first * time_per_freed_slot
    }

    /// Returns the seconds that the request's own prefill takes.
    pub fn prefill_time(&self, work: Work) -> f64 {
        work.uncached_tokens * self.speed.prefill_per_token
    }

    /// Returns the seconds from getting a slot until the request's last token.
    pub fn run_time(&self, work: Work, averages: &PoolAverages) -> f64 {
        let others = self.concurrent_requests(work, averages);
        // Each of the other requests is replaced when it ends, and the new one's prefill pauses the
        // whole batch.
        let pause_per_step = others * averages.uncached_tokens * self.speed.prefill_per_token
            / averages.output_tokens;
        let decode_time =
            work.output_tokens * (self.speed.step_time(1.0 + others) + pause_per_step);
        // On a full worker, the backlog is already part of the wait.
        let backlog = if self.load.requests < self.slots {
            self.prefill_backlog()
        } else {
            0.0
        };
        backlog + self.prefill_time(work) + decode_time
    }

    /// Returns the seconds of [`Self::run_time`] that are due to other requests.
    pub fn delay_from_others(&self, work: Work, averages: &PoolAverages) -> f64 {
        let decode_time_alone = work.output_tokens * self.speed.step_alone;
        self.run_time(work, averages) - self.prefill_time(work) - decode_time_alone
    }

    /// Returns the total seconds by which the request would delay all other requests, including
    /// future ones whose cached prompts it would evict.
    pub fn delay_to_others(&self, work: Work, averages: &PoolAverages) -> f64 {
        let delay_to_each =
            self.prefill_time(work) + work.output_tokens * self.speed.step_per_extra_request;
        let delay_in_batch = self.concurrent_requests(work, averages) * delay_to_each;

        let extra_prefills = (MIN_EXTRA_PREFILLS
            + EXTRA_PREFILLS_PER_EVICTION_RATE * averages.eviction_rate)
            .min(MAX_EXTRA_PREFILLS);
        let extra_prefill_time =
            work.duplicated_tokens * self.speed.prefill_per_token * extra_prefills;
        // An extra prefill holds up its own request, and all that run on or wait for its worker.
        let requests_held_up = 1.0 + averages.open_per_worker + averages.queued_per_worker;
        delay_in_batch + requests_held_up * extra_prefill_time
    }

    /// Returns the dollars per million output tokens, with the worker's slots kept full, up to
    /// [`MAX_PRICING_BATCH`]. Prefill time is left out.
    pub fn price_per_million_tokens(&self) -> f64 {
        let batch = f64::from(self.slots.min(MAX_PRICING_BATCH));
        let dollars_per_step = self.price / SECONDS_PER_HOUR * self.speed.step_time(batch);
        dollars_per_step / batch * 1e6
    }

    /// Returns the mean number of other requests that would run beside the new one.
    fn concurrent_requests(&self, work: Work, averages: &PoolAverages) -> f64 {
        // A request with 10 tokens left overlaps only a tenth of a new request for 100. But on a
        // busy worker another request is likely to replace it. So take the midpoint between the
        // overlap and the plain count.
        let open = f64::from(self.load.requests);
        let overlapping = open.min(self.output_left(averages) / work.output_tokens);
        let others = open.midpoint(overlapping) + f64::from(self.foreign_requests);
        others.min(f64::from(self.slots - 1)) + self.slow_start_load
    }

    /// Returns the output tokens that the worker's open requests are still expected to make.
    fn output_left(&self, averages: &PoolAverages) -> f64 {
        self.load.output_tokens as f64 * averages.share_of_limit_used()
    }

    /// Returns the seconds of prefill that the worker's open requests still need.
    fn prefill_backlog(&self) -> f64 {
        self.load.prompt_tokens as f64 * self.speed.prefill_per_token
    }
}

//! What one more request can expect of a worker, and what it would cost the others. Times are in seconds.

use std::time::Duration;

use super::ledger::{Load, MAX_BOOKED_OUTPUT, MAX_BOOKED_PROMPT};
use crate::{
    protocol::{control::Measure, route::DEFAULT_COST},
    scaling::Traffic,
    speed::Speed,
};

/// The batch at which prices per token are compared, for a worker with more slots than that.
const PRICING_BATCH: u32 = 32;
/// A second copy of a prefix pushes something else out of a cache. It is charged as this many readings of it, each of
/// which holds up a worker's requests: few while the caches have room, and the most once 1.35% of reuse is lost.
const MIN_REREADS: f64 = 0.3;
const MAX_REREADS: f64 = 3.0;
const REREADS_PER_SCARCITY: f64 = 200.0;
/// The norms follow about this many of the last requests.
const MEMORY: f64 = 200.0;

/// What the pool and its requests are like as a whole.
#[derive(Debug, Clone, Copy)]
pub struct PoolAverages {
    /// The mean of the measured workers, assumed of the others.
    pub speed: Speed,
    /// The mean of [`Forecast::price_per_token`].
    pub price_per_token: f64,
    /// The mean of open requests on the workers that have been eased in.
    pub established_load: f64,
    /// Requests in the queue, for each worker.
    pub waiting: f64,
    /// Of the prompt tokens that come again, the share that no cache has kept.
    pub scarcity: f64,
    pub latency_target: Duration,
    pub traffic: Traffic,
    /// Mean tokens of a request: its prompt, the part of that which was read, its output, and its booked output.
    pub prompt: f64,
    read: f64,
    output: f64,
    booked: f64,
    samples: f64,
}

impl PoolAverages {
    pub fn new(latency_target: Duration) -> Self {
        let cost = DEFAULT_COST.into();
        Self {
            speed: Speed::ASSUMED,
            price_per_token: 0.0,
            established_load: 0.0,
            waiting: 0.0,
            scarcity: 0.0,
            latency_target,
            traffic: Traffic::default(),
            prompt: 0.0,
            read: 0.0,
            output: cost,
            booked: cost,
            samples: 0.0,
        }
    }

    pub fn learn(&mut self, measure: &Measure, cached: u32) {
        self.samples = (self.samples + 1.0).min(MEMORY);
        let prompt = measure.prompt_tokens.min(MAX_BOOKED_PROMPT);
        for (mean, sample) in [
            (&mut self.prompt, prompt),
            (&mut self.read, prompt.saturating_sub(cached)),
            (
                &mut self.output,
                measure.output_tokens.clamp(1, MAX_BOOKED_OUTPUT),
            ),
            (
                &mut self.booked,
                measure.output_limit.clamp(1, MAX_BOOKED_OUTPUT),
            ),
        ] {
            *mean += (f64::from(sample) - *mean) / self.samples;
        }
    }

    /// The share of their booked output that requests write.
    pub fn fill(&self) -> f64 {
        self.output / self.booked
    }

    /// How long a typical request writes, at the present load.
    pub fn service_time(&self) -> f64 {
        self.output * self.speed.step(self.established_load)
    }

    pub fn typical_work(&self) -> Work {
        Work {
            unread: self.read,
            copied: 0.0,
            output: self.output,
        }
    }
}

/// A request's expected tokens on one worker.
#[derive(Debug, Clone, Copy)]
pub struct Work {
    /// The part of its prompt that the worker has not cached, and the part of that which another worker has.
    pub unread: f64,
    pub copied: f64,
    pub output: f64,
}

#[derive(Debug, Clone, Copy)]
pub struct Forecast {
    pub load: Load,
    /// Requests that the engine has from elsewhere.
    pub foreign: u32,
    /// Requests that it only counts as having, while it is eased in.
    pub handicap: f64,
    pub slots: u32,
    pub speed: Speed,
    /// Dollars per hour.
    pub price: f64,
    /// The share of its last requests that it turned away or failed.
    pub reluctance: f64,
}

impl Forecast {
    /// Foreign requests take no slot here: their senders do not wait their turn, so usher's would never get one.
    pub fn has_free_slot(&self) -> bool {
        self.load.requests < self.slots
    }

    /// Until a slot is free, behind `ahead` more requests that wait for this worker.
    pub fn wait(&self, ahead: u32, norms: &PoolAverages) -> f64 {
        let before =
            f64::from(self.load.requests + self.foreign + ahead + 1) - f64::from(self.slots);
        if before <= 0.0 {
            return 0.0;
        }
        let slots = f64::from(self.slots);
        let output = self.load.output as f64 * norms.fill() / f64::from(self.load.requests.max(1));
        let turnover = output.max(norms.output / 2.0) * self.speed.step(slots) / slots
            + norms.read * self.speed.prefill;
        self.prefill_backlog() + before * turnover
    }

    pub fn reading(&self, work: Work) -> f64 {
        work.unread * self.speed.prefill
    }

    /// From getting a slot until the last token.
    pub fn run(&self, work: Work, norms: &PoolAverages) -> f64 {
        let neighbours = self.neighbours(work, norms);
        // For each neighbour that ends, another comes, and all stand still while its prompt is read.
        let pauses = neighbours * norms.read * self.speed.prefill / norms.output;
        let backlog = if self.has_free_slot() {
            self.prefill_backlog()
        } else {
            0.0
        };
        backlog + self.reading(work) + work.output * (self.speed.step(1.0 + neighbours) + pauses)
    }

    /// The part of [`Self::run`] that is due to other requests.
    pub fn delay(&self, work: Work, norms: &PoolAverages) -> f64 {
        self.run(work, norms) - self.reading(work) - work.output * self.speed.alone
    }

    /// How much later all other requests would finish, those of the future included.
    pub fn harm(&self, work: Work, norms: &PoolAverages) -> f64 {
        let occupies = self.reading(work) + work.output * self.speed.per_neighbour;
        let rereads = (MIN_REREADS + REREADS_PER_SCARCITY * norms.scarcity).min(MAX_REREADS);
        let rereading = work.copied * self.speed.prefill * rereads;
        self.neighbours(work, norms) * occupies
            + (1.0 + norms.established_load + norms.waiting) * rereading
    }

    /// Dollars per million output tokens, with the worker kept full.
    pub fn price_per_token(&self) -> f64 {
        let batch = f64::from(self.slots.min(PRICING_BATCH));
        self.price / 3600.0 * self.speed.step(batch) / batch * 1e6
    }

    /// The mean number of requests that would run beside this one.
    fn neighbours(&self, work: Work, norms: &PoolAverages) -> f64 {
        // A neighbour with 10 tokens left slows only a tenth of a request for 100. It still counts by half, because
        // on a busy worker another is likely to take its place.
        let requests = f64::from(self.load.requests);
        let own =
            requests.midpoint(requests.min(self.load.output as f64 * norms.fill() / work.output));
        (own + f64::from(self.foreign)).min(f64::from(self.slots - 1)) + self.handicap
    }

    fn prefill_backlog(&self) -> f64 {
        self.load.prompt as f64 * self.speed.prefill
    }
}

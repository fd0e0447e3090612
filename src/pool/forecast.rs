//! What one more request can expect of a worker.

use super::{ledger::Load, speed::Speed};

/// The batch at which prices per token are compared, for a worker with more slots than that.
const PRICING_BATCH: u32 = 32;

#[derive(Debug, Clone, Copy)]
pub struct Forecast {
    pub load: Load,
    pub slots: u32,
    pub speed: Speed,
    /// Dollars per hour.
    pub price: f64,
}

impl Forecast {
    pub fn has_free_slot(&self) -> bool {
        self.load.requests < self.slots
    }

    /// Seconds until a slot is free, if requests write `fill` of the output that they are booked at.
    pub fn wait(&self, fill: f64) -> f64 {
        if self.has_free_slot() {
            return 0.0;
        }
        let (requests, slots) = (f64::from(self.load.requests), f64::from(self.slots));
        let backlog = self.load.output as f64 * fill * self.speed.step(slots) / slots + self.prefill_backlog();
        // With 6 requests on 4 slots, 3 of the 6 have to finish first.
        backlog * (requests - slots + 1.0) / requests
    }

    /// Seconds from now until a request that starts at once has written `cost` tokens.
    pub fn finish(&self, cost: f64) -> f64 {
        // A neighbour with 10 tokens left slows only a tenth of a request for 100. It still counts by half, because
        // on a busy worker another is likely to take its place.
        let requests = f64::from(self.load.requests);
        let neighbours = requests.midpoint(requests.min(self.load.output as f64 / cost));
        self.prefill_backlog() + cost * self.speed.step(1.0 + neighbours)
    }

    /// The seconds of [`Self::finish`] that are due to other requests.
    pub fn delay(&self, cost: f64) -> f64 {
        self.finish(cost) - cost * self.speed.alone
    }

    /// Dollars per million output tokens, with the worker kept full.
    pub fn price_per_token(&self) -> f64 {
        let batch = f64::from(self.slots.min(PRICING_BATCH));
        self.price / 3600.0 * self.speed.step(batch) / batch * 1e6
    }

    fn prefill_backlog(&self) -> f64 {
        self.load.prompt as f64 * self.speed.prefill
    }
}

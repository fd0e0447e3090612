//! The rules that order workers. The lowest rank wins.

use std::time::Duration;

use super::{forecast::Forecast, speed::Speed};
use crate::config::Policy;

/// `balanced` weighs time by price to this power: a third of the price is worth 20% more time.
const PRICE_EXPONENT: f64 = 0.17;
/// Price moves a worker's time by at most this factor either way, so it decides only between near equals.
const MAX_PRICE_EFFECT: f64 = 1.15;

/// What the pool as a whole is like.
#[derive(Debug, Clone, Copy)]
pub struct Norms {
    /// The mean of the measured workers, assumed of the others.
    pub speed: Speed,
    /// The mean of [`Forecast::price_per_token`].
    pub price_per_token: f64,
    /// The share of their output limit that requests write.
    pub fill: f64,
    pub latency_target: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    Free,
    /// A slot is free, but the request would miss the latency target.
    Crowded,
    /// The request would wait for a slot.
    Full,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub tier: Tier,
    /// The bits of a float that is not negative, which order as it does.
    score: u64,
    tie_break: u64,
    /// When the worker was last picked, as a count. No two share one, so equals take turns.
    turn: u64,
}

impl Policy {
    /// Ranks a worker for a request of `cost` tokens.
    pub(super) fn rank(self, worker: &Forecast, turn: u64, cost: f64, norms: &Norms) -> Rank {
        let open_cost = worker.load.prompt + worker.load.output;
        let (tier, score, tie_break) = match self {
            _ if !worker.has_free_slot() => (Tier::Full, worker.wait(norms.fill), open_cost),
            Self::Balanced => (Tier::Free, worker.finish(cost) * price_effect(worker, norms), open_cost),
            // Between equal prices the busier wins, which leaves the other empty and free to be stopped.
            Self::Cheapest if worker.delay(cost) <= norms.latency_target.as_secs_f64() => {
                (Tier::Free, worker.price_per_token(), u64::MAX - open_cost)
            }
            Self::Cheapest => (Tier::Crowded, worker.finish(cost), open_cost),
            Self::LeastLoad => (Tier::Free, worker.load.requests.into(), open_cost),
            Self::RoundRobin => (Tier::Free, 0.0, 0),
        };
        Rank { tier, score: score.abs().to_bits(), tie_break, turn }
    }
}

/// A smooth weight, not a threshold: learned speeds wobble, and with them the price per token of equal workers.
fn price_effect(worker: &Forecast, norms: &Norms) -> f64 {
    if norms.price_per_token == 0.0 {
        return 1.0;
    }
    let ratio = worker.price_per_token() / norms.price_per_token;
    ratio.powf(PRICE_EXPONENT).clamp(MAX_PRICE_EFFECT.recip(), MAX_PRICE_EFFECT)
}

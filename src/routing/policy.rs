//! The rules that order workers. The lowest rank wins.

use super::forecast::{Forecast, PoolAverages, Work};
use crate::{config::Policy, protocol::decision::Tier};

/// `balanced` weighs time by price to this power: a third of the price is worth 20% more time.
const PRICE_EXPONENT: f64 = 0.17;
/// Price moves a worker's time by at most this factor either way, so it decides only between near equals.
const MAX_PRICE_EFFECT: f64 = 1.15;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub tier: Tier,
    /// The bits of a float that is not negative, which order as it does.
    score: u64,
    tie_break: u64,
    /// When the worker was last picked, as a count. No two share one, so equals take turns.
    turn: u64,
}

impl Rank {
    /// Sorts before every full worker.
    pub const FIRST_FULL: Self = Self {
        tier: Tier::Full,
        score: 0,
        tie_break: 0,
        turn: 0,
    };

    pub fn score(&self) -> f64 {
        f64::from_bits(self.score)
    }
}

impl Policy {
    pub(super) fn rank(
        self,
        worker: &Forecast,
        work: Work,
        turn: u64,
        norms: &PoolAverages,
    ) -> Rank {
        let (open_cost, wait) = (
            worker.load.prompt + worker.load.output,
            worker.wait(0, norms),
        );
        let (tier, score, tie_break) = match self {
            _ if !worker.has_free_slot() => (Tier::Full, wait, open_cost),
            Self::Balanced => (Tier::Free, burden(worker, work, wait, norms), open_cost),
            // Between equal prices the busier wins, which leaves the other empty and free to be stopped.
            Self::Cheapest if meets_target(worker, work, wait, norms) => {
                (Tier::Free, dollars(worker, work), u64::MAX - open_cost)
            }
            Self::Cheapest => (Tier::Crowded, burden(worker, work, wait, norms), open_cost),
            Self::LeastLoad => (
                Tier::Free,
                (worker.load.requests + worker.foreign).into(),
                open_cost,
            ),
            Self::RoundRobin => (Tier::Free, 0.0, 0),
        };
        Rank {
            tier,
            score: score.abs().to_bits(),
            tie_break,
            turn,
        }
    }

    /// Ranks a full worker as if it were free, for a request that would wait for it. `None` if this policy would not.
    pub(super) fn rank_after(
        self,
        worker: &Forecast,
        work: Work,
        wait: Wait,
        norms: &PoolAverages,
    ) -> Option<Rank> {
        let (tier, score) = match self {
            Self::Balanced => (
                Tier::Free,
                burden(worker, work, wait.more * wait.weight(norms), norms),
            ),
            Self::Cheapest if meets_target(worker, work, wait.so_far + wait.more, norms) => {
                (Tier::Free, dollars(worker, work))
            }
            _ => return None,
        };
        Some(Rank {
            tier,
            score: score.abs().to_bits(),
            tie_break: u64::MAX,
            turn: u64::MAX,
        })
    }
}

/// Seconds that a request waits for a full worker, while another has a free slot.
#[derive(Debug, Clone, Copy)]
pub struct Wait {
    pub so_far: f64,
    pub more: f64,
    /// The full worker would spend much less on the prompt.
    pub saves_work: bool,
    /// Another request can take the free slot.
    pub is_contested: bool,
}

impl Wait {
    /// A second of waiting weighs more than a second of running, and more and more as the first token gets late.
    fn weight(self, norms: &PoolAverages) -> f64 {
        let (target, service) = (norms.latency_target.as_secs_f64(), norms.service_time());
        // Waiting for a worker that is merely faster leaves a slot idle for nothing, so it has to be brief.
        let patience = if self.saves_work {
            target.max(service / 2.0)
        } else {
            target.min(service / 8.0)
        };
        let lateness = (self.so_far + self.more) / patience.max(1e-6);
        // Letting another request go first idles no slot, and under overload it is what keeps the caches warm.
        if self.saves_work && self.is_contested {
            1.0 + 0.7 * lateness
        } else {
            2.0 + 6.0 * lateness * lateness
        }
    }
}

/// The seconds that a request would take on this worker and add to all others, weighted by its price and its failures.
fn burden(worker: &Forecast, work: Work, wait: f64, norms: &PoolAverages) -> f64 {
    let seconds = wait + worker.run(work, norms) + worker.harm(work, norms);
    // A worker that turns requests away at once always looks idle.
    seconds * price_effect(worker, norms) / (1.0 - 0.99 * worker.reluctance).powi(2)
}

fn meets_target(worker: &Forecast, work: Work, wait: f64, norms: &PoolAverages) -> bool {
    worker.reluctance < 0.5
        && wait + worker.delay(work, norms) <= norms.latency_target.as_secs_f64()
}

/// What the request would cost on a worker that is kept full, in millionths.
fn dollars(worker: &Forecast, work: Work) -> f64 {
    worker.price_per_token() * work.output + worker.price / 3600.0 * worker.reading(work) * 1e6
}

/// A smooth weight, not a threshold: learned speeds wobble, and with them the price per token of equal workers.
fn price_effect(worker: &Forecast, norms: &PoolAverages) -> f64 {
    if norms.price_per_token == 0.0 {
        return 1.0;
    }
    let ratio = worker.price_per_token() / norms.price_per_token;
    ratio
        .powf(PRICE_EXPONENT)
        .clamp(MAX_PRICE_EFFECT.recip(), MAX_PRICE_EFFECT)
}

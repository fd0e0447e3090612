//! The routing policies, which turn a worker's forecast (the times predicted for a request on it)
//! into a rank. The lowest rank wins.
//!
//! Workers differ in speed, load, cached prompts and price, and a policy reduces all that to one
//! score. Under every policy, free workers rank before full ones, and full ones rank by their wait.
//! A request may still pass up a free worker to wait for a full one (see [`OptionalWait`]).
//!
//! - `balanced` scores in seconds: the request's own time with its round trip, plus the delay that it
//!   causes to other requests. Price multiplies or divides that by up to 1.15, and recent errors
//!   raise it steeply.
//! - `cheapest` scores in millionths of a dollar, among the workers on which waiting and other
//!   requests delay the request by at most `latency_target`, and whose error rate is under 50%. The
//!   other free workers follow as [`Tier::Crowded`], in `balanced` order.
//! - `least-load` scores in open requests, including those that reached the engine some other way
//!   (foreign requests).
//! - `round-robin` gives all the same score, so that the least recently picked worker wins.
//!
//! For example, under `balanced` a request would run for 8 s on a fast, busy worker and delay
//! others by 4 s in all, which scores 12. On an idle worker of half the speed it would run for
//! 10.5 s and delay nobody, so that worker wins. But if the busy worker's price per token is 0.5
//! times the mean and the idle worker's is 1.5 times, the scores are 12 × 0.5^0.17 = 10.7 and
//! 10.5 × 1.5^0.17 = 11.2, and the busy worker wins.
//!
//! The constants are tuning values. `benches/routing` shows the effect of changing one.

use super::{
    averages::PoolAverages,
    forecast::{Forecast, NO_REQUESTS_AHEAD, SECONDS_PER_HOUR, Work},
};
use crate::protocol::{decision::Tier, policy::Policy};

/// `balanced` multiplies time by the relative price to this power. So a third of the price is worth
/// 20% more time.
const PRICE_EXPONENT: f64 = 0.17;
/// Most that price scales a score either way, so that it decides only between near equals. No
/// difference in price is worth more than 1.15² times the time, which is 32% more.
const MAX_PRICE_FACTOR: f64 = 1.15;
/// Scale on the error rate in `balanced`'s penalty. It is under 1 so that the score stays finite
/// for a worker that fails every request.
const ERROR_RATE_SCALE: f64 = 0.99;
/// Error rate from which `cheapest` no longer counts a worker as meeting the latency target.
const MAX_ERROR_RATE_FOR_TARGET: f64 = 0.5;

/// Lower bound on the soft limit of an [`OptionalWait`], in seconds. It prevents a division by
/// zero.
const MIN_WAIT_LIMIT: f64 = 1e-6;
/// An optional wait that saves prefill and idles no slot starts at a weight of 1, and has gained
/// this much when it reaches its soft limit.
const USEFUL_WAIT_GROWTH: f64 = 0.7;
/// Weight at which any other optional wait starts.
const COSTLY_WAIT_WEIGHT: f64 = 2.0;
/// Weight that any other optional wait has gained when it reaches its soft limit. The gain is
/// quadratic in the wait.
const COSTLY_WAIT_GROWTH: f64 = 6.0;

/// A worker's position in a policy's order. Ranks compare field by field, and lower is better.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub tier: Tier,
    /// The bits of the score. For floats that are not negative, the bits order as the values do.
    score_bits: u64,
    /// Decides between equal scores. It is the tokens that the worker's open requests have left, so
    /// that the less loaded worker wins. `cheapest` reverses that within its latency target, and
    /// `round-robin` gives every free worker 0.
    tie_break: u64,
    /// The pool's running count of picks when the worker was last picked. No two workers share one,
    /// so every rank is unique, and workers that are otherwise equal take turns.
    last_pick_number: u64,
}

impl Rank {
    /// The boundary in a ranking: after every free worker, and before every full one.
    pub const FIRST_FULL: Self = Self {
        tier: Tier::Full,
        score_bits: 0,
        tie_break: 0,
        last_pick_number: 0,
    };

    fn new(tier: Tier, score: f64, tie_break: u64, last_pick_number: u64) -> Self {
        Self {
            tier,
            score_bits: score.abs().to_bits(),
            tie_break,
            last_pick_number,
        }
    }

    /// Returns the score in the policy's own unit. A full worker's score is its wait in seconds.
    pub fn score(&self) -> f64 {
        f64::from_bits(self.score_bits)
    }
}

impl Policy {
    /// Ranks a worker for a request that would be `work` on it.
    pub(super) fn rank(
        self,
        worker: &Forecast,
        work: Work,
        last_pick_number: u64,
        averages: &PoolAverages,
    ) -> Rank {
        let rank = |tier, score, tie_break| Rank::new(tier, score, tie_break, last_pick_number);
        let open_tokens = worker.load.total_tokens();
        let wait = worker.wait(NO_REQUESTS_AHEAD, averages);
        if !worker.has_free_slot() {
            return rank(Tier::Full, wait, open_tokens);
        }
        // The last two policies do not weigh the wait, so they have to prefer a slot that is really free.
        let tier = if worker.is_sent_ahead {
            Tier::Crowded
        } else {
            Tier::Free
        };
        match self {
            Self::Balanced => {
                let score = balanced_score(worker, work, wait, averages);
                rank(Tier::Free, score, open_tokens)
            }
            Self::Cheapest if meets_latency_target(worker, work, wait, averages) => {
                // Between equal prices the busier worker wins. That leaves the other one empty, so
                // that it can be stopped.
                let busiest_first = u64::MAX - open_tokens;
                rank(Tier::Free, microdollars(worker, work), busiest_first)
            }
            Self::Cheapest => {
                let score = balanced_score(worker, work, wait, averages);
                rank(Tier::Crowded, score, open_tokens)
            }
            Self::LeastLoad => {
                let requests = worker.load.requests + worker.foreign_requests;
                rank(tier, requests.into(), open_tokens)
            }
            Self::RoundRobin => rank(tier, 0.0, 0),
        }
    }

    /// Ranks a full worker as if it were free, for a request that would `wait` for it. It loses any
    /// tie with a worker that is really free. Returns `None` if this policy would not wait.
    pub(super) fn rank_with_wait(
        self,
        worker: &Forecast,
        work: Work,
        wait: OptionalWait,
        averages: &PoolAverages,
    ) -> Option<Rank> {
        let score = match self {
            Self::Balanced => {
                let weighted_wait = wait.remaining * wait.weight(averages);
                balanced_score(worker, work, weighted_wait, averages)
            }
            Self::Cheapest if meets_latency_target(worker, work, wait.total(), averages) => {
                microdollars(worker, work)
            }
            Self::Cheapest | Self::LeastLoad | Self::RoundRobin => return None,
        };
        Some(Rank::new(Tier::Free, score, u64::MAX, u64::MAX))
    }
}

/// A request's wait for a full worker, while another worker has a free slot.
#[derive(Debug, Clone, Copy)]
pub struct OptionalWait {
    /// Seconds that the request has already waited. It is given as 0 with
    /// [`PassedSlot::GoesToAnother`].
    pub so_far: f64,
    /// Expected seconds until the full worker has a slot for the request.
    pub remaining: f64,
    /// Whether the full worker would spend much less on the prompt than the free one.
    pub saves_prefill: bool,
    pub passed_slot: PassedSlot,
}

/// What becomes of a free slot if a request passes it up.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PassedSlot {
    /// Another waiting request can take the slot.
    GoesToAnother,
    StaysIdle,
}

impl OptionalWait {
    fn total(self) -> f64 {
        self.so_far + self.remaining
    }

    /// Returns how many seconds of running one second of this wait counts as. The weight grows as
    /// the first token gets late, which is measured against a soft limit:
    ///
    /// - For a worker that saves prefill, the limit is `latency_target`, or half of a typical
    ///   request's decode time if that is longer.
    /// - Waiting for a worker that is merely faster saves no work, so it has to be brief. The limit
    ///   is an eighth of a typical request's decode time, and at most `latency_target`.
    fn weight(self, averages: &PoolAverages) -> f64 {
        let latency_target = averages.latency_target.as_secs_f64();
        let decode_time = averages.typical_decode_time();
        let limit = if self.saves_prefill {
            latency_target.max(decode_time / 2.0)
        } else {
            latency_target.min(decode_time / 8.0)
        };
        let lateness = self.total() / limit.max(MIN_WAIT_LIMIT);
        // Letting another request go first idles no slot, and under overload it is what keeps the
        // prefix caches useful.
        if self.saves_prefill && self.passed_slot == PassedSlot::GoesToAnother {
            1.0 + USEFUL_WAIT_GROWTH * lateness
        } else {
            COSTLY_WAIT_WEIGHT + COSTLY_WAIT_GROWTH * lateness * lateness
        }
    }
}

/// Returns the seconds that a request would take on a worker and add to all other requests,
/// weighted by the worker's price and error rate.
fn balanced_score(worker: &Forecast, work: Work, wait: f64, averages: &PoolAverages) -> f64 {
    let own_time = worker.round_trip + wait + worker.run_time(work, averages);
    let seconds = own_time + worker.delay_to_others(work, averages);
    // A worker that fails or refuses requests at once always looks idle, so errors must count. An
    // error rate of 50% makes the score about four times as high.
    let success_rate = 1.0 - ERROR_RATE_SCALE * worker.error_rate;
    seconds * price_factor(worker, averages) / success_rate.powi(2)
}

/// Tells whether the round trip, `wait` and the delay from other requests stay within the latency
/// target, on a worker that mostly succeeds.
fn meets_latency_target(worker: &Forecast, work: Work, wait: f64, averages: &PoolAverages) -> bool {
    let delay = worker.round_trip + wait + worker.delay_from_others(work, averages);
    worker.error_rate < MAX_ERROR_RATE_FOR_TARGET && delay <= averages.latency_target.as_secs_f64()
}

/// Returns a request's price in millionths of a dollar, on a worker that is kept full. Its decoding
/// shares the worker with the batch, while its prefill takes all of the worker.
fn microdollars(worker: &Forecast, work: Work) -> f64 {
    let for_decode = worker.price_per_million_tokens() * work.output_tokens;
    let for_prefill = worker.price / SECONDS_PER_HOUR * worker.prefill_time(work) * 1e6;
    for_decode + for_prefill
}

/// Returns the factor by which a worker's price scales its `balanced` score. It is smooth and not a
/// threshold, because learned speeds fluctuate, and so does the price per token of equal workers.
fn price_factor(worker: &Forecast, averages: &PoolAverages) -> f64 {
    if averages.price_per_million_tokens == 0.0 {
        return 1.0;
    }
    let relative_price = worker.price_per_million_tokens() / averages.price_per_million_tokens;
    relative_price
        .powf(PRICE_EXPONENT)
        .clamp(MAX_PRICE_FACTOR.recip(), MAX_PRICE_FACTOR)
}

//! Estimates the most that a request to an endpoint can cost, which is what it holds of a budget.

use std::time::{Duration, Instant};

use super::Endpoint;
use crate::protocol::budget::Spend;

/// How long the dearest worker's price is used before it is looked up again.
const PRICE_LIFE: Duration = Duration::from_secs(1);
/// The speed that is assumed of a worker that has not been measured, in tokens a second. It is low,
/// since a hold that is too large only delays requests near the end of a budget.
const ASSUMED_SPEED: f64 = 2.0;
/// How many times as long as on an idle worker a token may take. A batch is slower, but its requests
/// share the price, so this only has to cover noise.
const SLOWNESS_MARGIN: f64 = 2.0;
/// The prompt tokens that take no longer than one output token, on any engine.
const PROMPT_TOKENS_PER_STEP: f64 = 10.0;

impl Endpoint {
    /// Returns the most that a request with this many tokens spends here.
    pub fn max_spend(&self, prompt_tokens: u64, output_tokens: u64) -> Spend {
        let token_prices = self.settings().token_prices;
        let dollars = match token_prices {
            Some(prices) => prices.of(prompt_tokens, output_tokens),
            None => {
                let steps = output_tokens as f64 + prompt_tokens as f64 / PROMPT_TOKENS_PER_STEP;
                steps * self.price_of_token_time() * SLOWNESS_MARGIN
            }
        };
        Spend {
            tokens: prompt_tokens.saturating_add(output_tokens),
            dollars,
        }
    }

    /// Returns what the time for one output token costs on the dearest worker, in dollars.
    fn price_of_token_time(&self) -> f64 {
        let known = *self.token_time_price.lock();
        if let Some((dollars, _)) = known.filter(|(_, found_at)| found_at.elapsed() < PRICE_LIFE) {
            return dollars;
        }
        let workers = self.read_pool(|pool, _| pool.statuses());
        let mut offers: Vec<_> = workers
            .iter()
            .map(|worker| {
                let units_per_second = worker.seconds_per_unit.map(f64::recip);
                (worker.price, worker.tokens_per_second.or(units_per_second))
            })
            .collect();
        if offers.is_empty() {
            let settings = self.settings();
            offers.extend(
                settings
                    .scaling
                    .groups
                    .iter()
                    .map(|group| (group.price, None)),
            );
        }
        let per_token = |(price_per_hour, speed): (f64, Option<f64>)| {
            price_per_hour / 3600.0 / speed.unwrap_or(ASSUMED_SPEED)
        };
        let prices = offers.into_iter().map(per_token);
        let dollars = prices.filter(|price| price.is_finite()).fold(0.0, f64::max);
        *self.token_time_price.lock() = Some((dollars, Instant::now()));
        dollars
    }
}

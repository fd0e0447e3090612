//! The fallbacks of a simulated endpoint, which take the requests that its pool cannot start in
//! time. Such a request is *spilled*.
//!
//! A simulated fallback never fails or queues, and runs each request as an idle worker would. A
//! hosted API charges its prices up to its daily cap. Another endpoint is not simulated, so it takes
//! any number of requests and charges nothing.

use std::time::Duration;

use super::request::Request;
use crate::{config::Fallback, protocol::route::DEFAULT_COST, sim::model::Hardware};

const SECONDS_PER_DAY: u64 = 24 * 3600;

/// The sizes of a request, in tokens.
#[derive(Debug, Clone, Copy)]
pub(super) struct RequestTokens {
    pub prompt_tokens: u32,
    /// The most output that the gateway expects.
    pub output_limit: u32,
    /// The true length of the answer.
    pub output_tokens: u32,
}

impl RequestTokens {
    pub fn of(request: &Request) -> Self {
        Self {
            prompt_tokens: request.prompt_tokens(),
            output_limit: request.max_tokens.unwrap_or(DEFAULT_COST),
            output_tokens: request.job.output_tokens,
        }
    }
}

/// What became of a request that a fallback took.
#[derive(Debug, Clone, Copy)]
pub(super) struct Spilled {
    pub request_id: usize,
    /// When the request left the pool.
    pub at: Duration,
    /// Time from `at` to the first token.
    pub first_token: Duration,
    /// Time from `at` to the last token.
    pub last_token: Duration,
    pub output_tokens: u32,
    pub dollars: f64,
}

/// An endpoint's fallbacks, and what each has charged today.
#[derive(Debug)]
pub(super) struct Fallbacks {
    /// The fallbacks in the config's order, each with the dollars spent on it today.
    accounts: Vec<(Fallback, f64)>,
    /// The engine whose speed every fallback has.
    hardware: Hardware,
    /// The virtual time at which the first day begins.
    first_midnight: Duration,
    /// The number of the present day, from 0.
    today: u64,
}

impl Fallbacks {
    pub fn new(fallbacks: &[Fallback], hardware: Hardware, first_midnight: Duration) -> Self {
        Self {
            accounts: fallbacks.iter().map(|one| (one.clone(), 0.0)).collect(),
            hardware,
            first_midnight,
            today: 0,
        }
    }

    pub fn none() -> Self {
        Self::new(&[], Hardware::REFERENCE, Duration::ZERO)
    }

    pub fn is_empty(&self) -> bool {
        self.accounts.is_empty()
    }

    /// Lists how long a request must have waited for each fallback.
    pub fn waits(&self) -> impl Iterator<Item = Duration> {
        self.accounts.iter().map(|(fallback, _)| fallback.after)
    }

    /// Returns the index of the first fallback that the request has waited long enough for, and
    /// whose cap has room for the most that it may cost.
    pub fn choose(
        &mut self,
        size: RequestTokens,
        waited: Duration,
        now: Duration,
    ) -> Option<usize> {
        let day = now.saturating_sub(self.first_midnight).as_secs() / SECONDS_PER_DAY;
        if day != self.today {
            self.today = day;
            for (_, spent) in &mut self.accounts {
                *spent = 0.0;
            }
        }
        let most_output = size.output_limit.max(size.output_tokens);
        self.accounts.iter().position(|(fallback, spent)| {
            let most = price(fallback, size.prompt_tokens, most_output);
            let cap = fallback.hosted().and_then(|api| api.dollars_per_day);
            fallback.after <= waited && cap.is_none_or(|cap| spent + most <= cap)
        })
    }

    /// Runs a request on the fallback that [`Self::choose`] has returned, and charges for it.
    pub fn run(
        &mut self,
        index: usize,
        request_id: usize,
        size: RequestTokens,
        now: Duration,
    ) -> Spilled {
        let (fallback, spent) = &mut self.accounts[index];
        let dollars = price(fallback, size.prompt_tokens, size.output_tokens);
        *spent += dollars;

        let engine = &self.hardware;
        let step = engine.step + engine.per_request;
        let prefill_steps = size.prompt_tokens.div_ceil(engine.prefill_chunk);
        let prefill = step * prefill_steps + engine.per_prefill_token * size.prompt_tokens;
        let decode = step * size.output_tokens.saturating_sub(1);
        Spilled {
            request_id,
            at: now,
            first_token: prefill.div_f64(engine.speed),
            last_token: (prefill + decode).div_f64(engine.speed),
            output_tokens: size.output_tokens,
            dollars,
        }
    }
}

fn price(fallback: &Fallback, prompt_tokens: u32, output_tokens: u32) -> f64 {
    let prices = fallback.hosted().map(|api| api.prices).unwrap_or_default();
    prices.of(prompt_tokens.into(), output_tokens.into())
}

//! The result of one stage of a load test, and the rates and costs that follow from it. A request
//! is cut when the tester drops it, at the deadline or on Ctrl-C.

use std::time::Duration;

use super::{arrivals::StageSpec, self_monitor::TesterLoad, stats::StageStats};

/// The shortest time that a count is divided by, so that an empty stage has finite rates.
const MIN_SECONDS: f64 = 1e-6;

/// What was measured in one stage, which is a period of one level of load.
pub struct StageResult {
    /// The name in reports, such as `concurrency 8`.
    pub name: String,
    /// The load that was asked for.
    pub spec: StageSpec,
    pub stats: StageStats,
    /// How busy the tester itself was.
    pub tester_load: TesterLoad,
    pub started_at: jiff::Timestamp,
    /// The time from the stage's start until it had stopped sending and had no request open.
    pub duration: Duration,
    /// The time for which the stage was sending: from its start to its last send, or to its
    /// deadline if that is what ended the sending.
    pub send_duration: Duration,
    /// Whether the run was told to stop, as by Ctrl-C, before the stage ended.
    pub interrupted: bool,
}

impl StageResult {
    /// Returns why the stage's measurements cannot be trusted, or `None` if they can.
    pub fn invalid_reason(&self) -> Option<String> {
        if self.stats.completed == 0 && self.stats.output_tokens == 0 {
            return Some("no request succeeded".into());
        }
        self.tester_bottleneck()
    }

    /// Explains how the tester, and not the server, limited the stage. `None` if it did not.
    pub(super) fn tester_bottleneck(&self) -> Option<String> {
        self.tester_load.bottleneck(&self.stats)
    }

    /// Divides `count` by the stage's duration.
    pub(super) fn per_second(&self, count: u64) -> f64 {
        count as f64 / self.duration.as_secs_f64().max(MIN_SECONDS)
    }

    /// Returns the output tokens of the stage's busiest second.
    pub(super) fn peak_tokens_per_second(&self) -> Option<f64> {
        let seconds = self.stats.timeline.seconds().iter();
        seconds
            .map(|second| second.output_tokens.into())
            .reduce(f64::max)
    }

    /// Returns the requests sent per second, for comparison with the rate that was asked for.
    pub(super) fn achieved_rate(&self) -> f64 {
        let sent = self.stats.sent;
        // A stage that ends on its request count stops at the last send, so its n requests span
        // only n - 1 intervals.
        let intervals = if self.spec.requests == Some(sent) {
            sent.saturating_sub(1)
        } else {
            sent
        };
        intervals as f64 / self.send_duration.as_secs_f64().max(MIN_SECONDS)
    }

    /// Returns the dollars per million output tokens, if `price_per_hour` was paid throughout the
    /// stage to get `output_tokens`. `None` if there was no output.
    pub(super) fn dollars_per_million_tokens(
        &self,
        price_per_hour: f64,
        output_tokens: u64,
    ) -> Option<f64> {
        if output_tokens == 0 {
            return None;
        }
        let dollars_per_second = price_per_hour / 3600.0;
        Some(dollars_per_second / self.per_second(output_tokens) * 1e6)
    }

    /// Returns the dollars per million output tokens over all workers that got a request. `None`
    /// unless every such worker has a price.
    pub(super) fn pool_dollars_per_million_tokens(&self) -> Option<f64> {
        if self.stats.workers.is_empty() {
            return None;
        }
        let prices = self.stats.workers.values().map(|worker| worker.price);
        let total_price = prices.sum::<Option<f64>>()?;
        self.dollars_per_million_tokens(total_price, self.stats.output_tokens)
    }
}

//! The results of a run, for people and for programs.

pub mod html;
pub mod json;
pub mod requests;
pub mod sweep;
pub mod table;

use std::cmp::Reverse;

use super::{
    Finding, Plan, Stage, checks::Check, sample::CountedBy, summary::Summary, target::Target,
};
use crate::report::table::figure;

/// Over [`Stage::latency_rows`].
const LATENCY_HEADINGS: [&str; 5] = ["ms", ">mean", ">p50", ">p90", ">p99"];

pub struct Report<'a> {
    pub plan: &'a Plan,
    pub target: &'a Target,
    /// Where the prompts came from, in words.
    pub prompts: &'a str,
    pub stages: &'a [Stage],
    pub finding: Option<Finding>,
    pub checks: Vec<Check>,
}

/// One worker's part in a stage.
#[derive(serde::Serialize)]
struct WorkerRow<'a> {
    worker: &'a str,
    completed: u64,
    failed: u64,
    share: f64,
    output_tokens: u64,
    output_throughput: f64,
    /// What one of its requests saw, from being sent to its end.
    request_tokens_per_s: Option<f64>,
    price_per_hour: Option<f64>,
    dollars_per_million_tokens: Option<f64>,
}

impl Stage {
    pub(super) fn per_second(&self, count: u64) -> f64 {
        count as f64 / self.duration.as_secs_f64().max(1e-6)
    }

    pub(super) fn peak_tokens_per_second(&self) -> Option<f64> {
        self.stats
            .timeline
            .iter()
            .map(|second| second.output_tokens.into())
            .reduce(f64::max)
    }

    /// Requests sent per second, to hold against the rate that was asked for.
    fn achieved_rate(&self) -> f64 {
        // Without a deadline, n requests span n - 1 gaps.
        let gaps = self
            .stats
            .sent
            .saturating_sub(u64::from(self.pace.requests == Some(self.stats.sent)));
        gaps as f64 / self.sending.as_secs_f64().max(1e-6)
    }

    fn cached_share(&self) -> Option<f64> {
        self.stats
            .cached
            .map(|(hits, all)| hits as f64 / all.max(1) as f64)
    }

    /// Dollars per million output tokens, for workers of this price that were paid for all through the stage.
    fn token_price(&self, price_per_hour: f64, tokens: u64) -> Option<f64> {
        (tokens > 0).then(|| price_per_hour / 3600.0 / self.per_second(tokens) * 1e6)
    }

    fn pool_token_price(&self) -> Option<f64> {
        let prices = self.stats.workers.values().map(|worker| worker.price);
        self.token_price(
            prices.reduce(|a, b| Some(a? + b?))??,
            self.stats.output_tokens,
        )
    }

    /// Each latency with its name in JSON and its name for people.
    fn latencies(&self) -> [(&'static str, &'static str, &Summary); 8] {
        let stats = &self.stats;
        [
            ("route", "route", &stats.route),
            ("ttft", "first token", &stats.ttft),
            ("tpot", "per token", &stats.tpot),
            ("itl", "between frames", &stats.itl),
            ("e2el", "end to end", &stats.end_to_end),
            (
                "service_ttft",
                "first token, from sending",
                &stats.service_ttft,
            ),
            ("service", "service time", &stats.service),
            ("send_lag", "tester's send lag", &stats.send_lag),
        ]
    }

    /// The latencies that there are, as mean, p50, p90 and p99.
    fn latency_rows(&self) -> impl Iterator<Item = [String; 5]> {
        self.latencies()
            .into_iter()
            .filter_map(|(_, name, summary)| {
                let at = |percent| summary.percentile_ms(percent).map(figure);
                Some([
                    name.into(),
                    figure(summary.mean_ms()?),
                    at(50.0)?,
                    at(90.0)?,
                    at(99.0)?,
                ])
            })
    }

    /// The busiest first.
    fn workers(&self) -> Vec<WorkerRow<'_>> {
        let rows = self.stats.workers.iter().map(|(name, worker)| WorkerRow {
            worker: name,
            completed: worker.completed,
            failed: worker.failed,
            share: worker.completed as f64 / self.stats.completed.max(1) as f64,
            output_tokens: worker.output_tokens,
            output_throughput: self.per_second(worker.output_tokens),
            request_tokens_per_s: (worker.completed > 0)
                .then(|| worker.completed_tokens as f64 / worker.service_time.as_secs_f64()),
            price_per_hour: worker.price,
            dollars_per_million_tokens: worker
                .price
                .and_then(|price| self.token_price(price, worker.output_tokens)),
        });
        let mut rows: Vec<_> = rows.collect();
        rows.sort_by_key(|row| Reverse(row.completed));
        rows
    }

    /// The stage's totals, as sentences.
    fn facts(&self) -> Vec<String> {
        let stats = &self.stats;
        let source = |source| match source {
            CountedBy::Engine => "",
            CountedBy::Tokenizer => " (by tokenizer)",
            CountedBy::Estimate => " (estimated)",
        };
        let (input, output) = (source(stats.input_source), source(stats.output_source));
        let [requests, tokens, good] =
            [stats.completed, stats.output_tokens, stats.good].map(|n| figure(self.per_second(n)));
        let facts = [
            (stats.output_tokens + stats.completed > 0).then(|| {
                let (tokens_in, tokens_out) = (stats.input_tokens, stats.output_tokens);
                format!("{requests} requests/s, {tokens} output tokens/s; {tokens_in} tokens in{input}, {tokens_out} out{output}")
            }),
            self.pace.arrivals.rate().map(|_| format!("sent {} requests/s, with at most {} open", figure(self.achieved_rate()), stats.peak_open)),
            (self.pace.arrivals.rate().is_none() && self.pace.concurrency.is_some_and(|cap| stats.peak_open < cap.into())).then(|| format!("only {} were ever open at once", stats.peak_open)),
            (stats.starved > 0).then(|| format!("{} were cut before a first token, so the latencies understate", stats.starved)),
            (stats.empty > 0).then(|| format!("{} replies had no output", stats.empty)),
            (stats.unsent > 0).then(|| format!("{} more were due but never sent, so the latencies understate", stats.unsent)),
            stats.has_slo().then(|| format!("goodput {good} requests/s: {:.1}% met the SLO", stats.attainment() * 100.0)),
            self.cached_share().filter(|&share| share > 0.0).map(|share| format!("{:.1}% of prompt tokens were cached", share * 100.0)),
            self.pool_token_price().map(|dollars| format!("${} per million output tokens, over the workers used", figure(dollars))),
        ];
        facts.into_iter().flatten().collect()
    }

    /// What stands before a figure that rests on estimated output counts.
    fn roughly(&self) -> &'static str {
        if self.stats.output_source == CountedBy::Estimate {
            "≈"
        } else {
            ""
        }
    }

    fn outcome(&self) -> String {
        let stats = &self.stats;
        let cut = if stats.cut > 0 {
            format!(", {} cut short", stats.cut)
        } else {
            String::new()
        };
        let (seconds, interrupted) = (
            self.duration.as_secs_f64(),
            if self.interrupted {
                " (interrupted)"
            } else {
                ""
            },
        );
        format!(
            "{} completed, {} failed{cut}, in {seconds:.1} s{interrupted}",
            stats.completed, stats.failed
        )
    }
}

impl Finding {
    fn sentence(&self) -> String {
        let share = format!("{}% of requests", self.target * 100.0);
        match (self.max_rate, self.failed_rate) {
            (None, _) => format!("No rate that was tried had {share} within the SLO."),
            (Some(rate), Some(failed)) if !self.limited_by_tester && self.settled => {
                format!(
                    "The highest rate with {share} within the SLO is {rate} requests/s; {failed} was too many."
                )
            }
            (Some(rate), _) if self.limited_by_tester => {
                format!(
                    "At least {rate} requests/s have {share} within the SLO; the tester could not go higher."
                )
            }
            (Some(rate), _) => {
                format!(
                    "At least {rate} requests/s have {share} within the SLO; the search ended there."
                )
            }
        }
    }
}

fn optional(value: Option<f64>) -> String {
    value.map_or("–".into(), figure)
}

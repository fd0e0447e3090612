//! What was seen of one request.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::failure::Failure;
use crate::dialect::Tokens;

#[derive(Debug)]
pub struct Sample {
    /// Its place in the stage's order of sending.
    pub number: u64,
    /// Which of the concurrent clients sent it.
    pub client: u32,
    pub stage_start: Instant,
    /// When it should have been sent. Every latency counts from here, so no wait is hidden.
    pub due: Instant,
    /// When it could have been: later than `due` if the concurrency cap held it back.
    pub allowed: Instant,
    pub sent: Instant,
    pub routed: Option<Instant>,
    pub worker: Option<Arc<str>>,
    /// That worker's dollars per hour.
    pub price: Option<f64>,
    /// When each frame with output came, in microseconds after `sent`. Empty unless the reply was streamed.
    pub ticks: Vec<u64>,
    pub ended: Instant,
    pub input: Count,
    pub cached: Option<u32>,
    pub output: Count,
    /// The reply's text, if it is wanted.
    pub text: Option<String>,
    pub ending: Ending,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Ending {
    Completed,
    Failed(Failure),
    /// Dropped by the tester, at the deadline or on Ctrl-C.
    Cut,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Count {
    pub tokens: u32,
    pub source: CountedBy,
}

/// From the most to the least trustworthy.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CountedBy {
    #[default]
    Engine,
    Tokenizer,
    Estimate,
}

impl From<Tokens> for Count {
    fn from(Tokens { count, estimated }: Tokens) -> Self {
        Self {
            tokens: count,
            source: if estimated {
                CountedBy::Estimate
            } else {
                CountedBy::Engine
            },
        }
    }
}

impl Sample {
    pub fn tick(&mut self, now: Instant) {
        self.ticks.push((now - self.sent).as_micros() as u64);
    }

    /// How late the tester itself was.
    pub fn send_lag(&self) -> Duration {
        self.sent - self.allowed
    }

    pub fn route_time(&self) -> Option<Duration> {
        Some(self.routed? - self.sent)
    }

    pub fn ttft(&self) -> Option<Duration> {
        Some(self.sent - self.due + self.service_ttft()?)
    }

    pub fn service_ttft(&self) -> Option<Duration> {
        self.ticks.first().map(|&tick| Duration::from_micros(tick))
    }

    pub fn tpot(&self) -> Option<Duration> {
        let [first, .., last] = self.ticks[..] else {
            return None;
        };
        Duration::from_micros(last - first).checked_div(self.output.tokens.checked_sub(1)?)
    }

    pub fn gaps(&self) -> impl Iterator<Item = Duration> {
        self.ticks
            .array_windows()
            .map(|[before, after]| Duration::from_micros(after - before))
    }

    pub fn end_to_end(&self) -> Duration {
        self.ended - self.due
    }

    pub fn service_time(&self) -> Duration {
        self.ended - self.sent
    }
}

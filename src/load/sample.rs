//! The load tester's record of one request: its times, its token counts and its outcome. A stage is
//! a period of the test at one level of load.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::failure::Failure;
use crate::dialect::TokenCount;

/// Everything that was measured of one request.
#[derive(Debug)]
pub struct RequestSample {
    /// The request's position, from 0, in the order in which the stage sent its requests.
    pub number: u64,
    /// The index of the simulated client that sent the request.
    pub client: u32,
    pub stage_start: Instant,
    /// When the request should have been sent. Latencies count from here, so no wait is hidden.
    pub due_at: Instant,
    /// When the request could have been sent: later than `due_at` if no client was free.
    pub allowed_at: Instant,
    pub sent_at: Instant,
    /// When the request's ticket arrived from the gateway. `None` outside the ticket flow.
    pub routed_at: Option<Instant>,
    /// The name or URL of the worker that got the request.
    pub worker: Option<Arc<str>>,
    /// The worker's price in dollars per hour, if the ticket gave one.
    pub price: Option<f64>,
    /// When each frame with output arrived, in microseconds after `sent_at`. A frame is one event
    /// of a streamed reply, so this is empty for a reply that was not streamed.
    pub frame_times_us: Vec<u64>,
    pub ended_at: Instant,
    /// The length of the prompt, with a conversation's earlier turns.
    pub input: MeasuredTokens,
    /// The prompt tokens that the engine found in its prefix cache, if it said.
    pub cached_tokens: Option<u32>,
    /// The length of the reply.
    pub output: MeasuredTokens,
    /// The reply's text. It is collected only if this is `Some` when the request is sent.
    pub text: Option<String>,
    pub outcome: SampleOutcome,
}

/// How a request ended.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum SampleOutcome {
    Completed,
    Failed(Failure),
    /// The tester dropped the request, on Ctrl-C or because of `--cut-at-deadline`.
    Cut,
}

/// A number of tokens, and where that number came from.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct MeasuredTokens {
    pub tokens: u32,
    pub source: CountSource,
}

/// Where a token count came from, ordered from the most to the least accurate.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CountSource {
    /// The engine's reply gave the count. It is also the source of the 0 before any reply.
    #[default]
    Engine,
    /// The tester counted with the user's `--tokenizer`.
    Tokenizer,
    /// Nothing counted the tokens, so the tester estimated them.
    Estimate,
}

impl From<TokenCount> for MeasuredTokens {
    fn from(tokens: TokenCount) -> Self {
        let source = if tokens.estimated {
            CountSource::Estimate
        } else {
            CountSource::Engine
        };
        Self {
            tokens: tokens.count,
            source,
        }
    }
}

impl RequestSample {
    /// Records that a frame with output arrived at `now`.
    pub fn record_frame(&mut self, now: Instant) {
        let since_send = now - self.sent_at;
        self.frame_times_us.push(since_send.as_micros() as u64);
    }

    /// Returns how late the tester itself was in sending the request.
    pub fn send_lag(&self) -> Duration {
        self.sent_at - self.allowed_at
    }

    /// Returns the time from when the request was due until it was sent.
    pub fn queue_time(&self) -> Duration {
        self.sent_at - self.due_at
    }

    /// Returns how long it took to get the ticket, with any wait in the gateway's queue or for
    /// workers to start.
    pub fn route_time(&self) -> Option<Duration> {
        Some(self.routed_at? - self.sent_at)
    }

    /// Returns the time to first token, from when the request was due.
    pub fn ttft(&self) -> Option<Duration> {
        Some(self.queue_time() + self.service_ttft()?)
    }

    /// Returns the time to first token, from when the request was sent.
    pub fn service_ttft(&self) -> Option<Duration> {
        let first_frame = *self.frame_times_us.first()?;
        Some(Duration::from_micros(first_frame))
    }

    /// Returns TPOT, the mean time per output token after the first. `None` unless the reply had at
    /// least two frames and two tokens.
    pub fn tpot(&self) -> Option<Duration> {
        let [first_frame, .., last_frame] = self.frame_times_us[..] else {
            return None;
        };
        let tokens_after_first = self.output.tokens.checked_sub(1)?;
        Duration::from_micros(last_frame - first_frame).checked_div(tokens_after_first)
    }

    /// Returns the gaps between consecutive frames, which other tools call inter-token latency.
    pub fn frame_gaps(&self) -> impl Iterator<Item = Duration> {
        self.frame_times_us
            .array_windows()
            .map(|[before, after]| Duration::from_micros(after - before))
    }

    /// Returns the time from when the request was due until it ended.
    pub fn end_to_end(&self) -> Duration {
        self.ended_at - self.due_at
    }

    /// Returns the time from when the request was sent until it ended.
    pub fn service_time(&self) -> Duration {
        self.ended_at - self.sent_at
    }
}

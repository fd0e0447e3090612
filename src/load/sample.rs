//! What was seen of one request.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::failure::Failure;
use crate::dialect::Tokens;

#[derive(Debug)]
pub struct Sample {
    /// When it should have been sent. Every latency counts from here, so a tester that is held up hides nothing.
    pub due: Instant,
    pub sent: Instant,
    pub routed: Option<Instant>,
    pub worker: Option<Arc<str>>,
    /// When each frame with output came, in microseconds after `sent`. Empty unless the reply was streamed.
    pub ticks: Vec<u64>,
    pub ended: Instant,
    pub prompt: Tokens,
    pub cached: Option<u32>,
    pub output: Tokens,
    pub failure: Option<Failure>,
}

impl Sample {
    pub fn new(due: Instant, sent: Instant) -> Self {
        let (prompt, output) = Default::default();
        Self {
            due,
            sent,
            routed: None,
            worker: None,
            ticks: Vec::new(),
            ended: sent,
            prompt,
            cached: None,
            output,
            failure: None,
        }
    }

    pub fn tick(&mut self, now: Instant) {
        self.ticks.push((now - self.sent).as_micros() as u64);
    }

    pub fn route_time(&self) -> Option<Duration> {
        Some(self.routed? - self.sent)
    }

    pub fn ttft(&self) -> Option<Duration> {
        Some(self.sent - self.due + Duration::from_micros(*self.ticks.first()?))
    }

    pub fn tpot(&self) -> Option<Duration> {
        let [first, .., last] = self.ticks[..] else { return None };
        Duration::from_micros(last - first).checked_div(self.output.count.checked_sub(1)?)
    }

    pub fn gaps(&self) -> impl Iterator<Item = Duration> {
        self.ticks.array_windows().map(|[before, after]| Duration::from_micros(after - before))
    }

    pub fn end_to_end(&self) -> Duration {
        self.ended - self.due
    }
}

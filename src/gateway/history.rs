//! An endpoint's last hour, for the dashboard. Prometheus keeps the rest.

use std::{collections::VecDeque, time::Duration};

use super::endpoint::Endpoint;
use crate::protocol::{
    control::{BENCHMARK, FinishedRequest, Outcome, TRIAL},
    history::{EndpointHistory, Sample},
};

pub const STEP: Duration = Duration::from_secs(2);
const KEPT: usize = 1800;
/// Of one step. Quantiles get no better from more.
const MAX_TIMINGS: usize = 4096;

#[derive(Default)]
pub struct Recorder {
    samples: VecDeque<Sample>,
    /// Since the last sample.
    requests: u64,
    tokens: u64,
    first_tokens: Vec<f32>,
}

impl Recorder {
    pub fn count(
        &mut self,
        FinishedRequest {
            issuer,
            outcome,
            measure,
            ..
        }: &FinishedRequest,
    ) {
        if [TRIAL, BENCHMARK].contains(&&**issuer) {
            return;
        }
        self.requests += u64::from(*outcome == Outcome::Completed);
        self.tokens += u64::from(measure.output_tokens);
        let first = measure
            .first_output_us
            .filter(|_| self.first_tokens.len() < MAX_TIMINGS);
        self.first_tokens
            .extend(first.map(|first| first.saturating_add(measure.waited_us) as f32 / 1e6));
    }

    /// `sample` has the gauges.
    fn finish(&mut self, sample: Sample) {
        let since_last = self
            .samples
            .back()
            .map(|last| Duration::from_millis(sample.unix_ms.saturating_sub(last.unix_ms)));
        let rate = |count: &mut u64| {
            std::mem::take(count) as f32 / since_last.unwrap_or(STEP).max(STEP / 2).as_secs_f32()
        };
        let mut times = std::mem::take(&mut self.first_tokens);
        times.sort_unstable_by(f32::total_cmp);
        let percentile = |percent| times.get(times.len() * percent / 100).copied();
        self.samples
            .drain(..(self.samples.len() + 1).saturating_sub(KEPT));
        self.samples.push_back(Sample {
            ttft_p50: percentile(50),
            ttft_p95: percentile(95),
            tokens_per_second: rate(&mut self.tokens),
            requests_per_second: rate(&mut self.requests),
            ..sample
        });
    }
}

impl Endpoint {
    pub fn take_sample(&self, unix_ms: u64) {
        let status = self.status();
        self.history.lock().finish(Sample {
            unix_ms,
            queue_depth: status.queue_depth as u32,
            in_flight: status.workers.iter().map(|worker| worker.in_flight).sum(),
            ready: status
                .workers
                .iter()
                .filter(|worker| worker.condition.is_ready())
                .count() as u32,
            price_per_hour: status.price_per_hour as f32,
            ..Sample::default()
        });
    }

    pub fn history_after(&self, unix_ms: u64) -> EndpointHistory {
        let samples = self
            .history
            .lock()
            .samples
            .iter()
            .filter(|sample| sample.unix_ms > unix_ms)
            .copied()
            .collect();
        EndpointHistory {
            name: self.name.clone(),
            samples,
        }
    }
}

//! An endpoint's last hour as a series of samples, for the dashboard's charts.

use std::{collections::VecDeque, time::Duration};

use parking_lot::Mutex;

use crate::{
    protocol::{
        control::{FinishedRequest, Outcome},
        history::Sample,
        status::EndpointStatus,
    },
    request::RequestKind,
};

/// The time between two samples.
pub const SAMPLE_INTERVAL: Duration = Duration::from_secs(2);
/// One hour of samples.
const MAX_SAMPLES: usize = 1800;
/// The most times of each kind that are kept for one sample. Later ones are left out of its
/// percentiles.
const MAX_TIMINGS: usize = 4096;

/// Counts an endpoint's finished requests, and turns the counts into samples.
#[derive(Default)]
pub struct HistoryRecorder(Mutex<State>);

#[derive(Default)]
struct State {
    /// The samples, oldest first.
    samples: VecDeque<Sample>,
    since_last_sample: Counts,
}

#[derive(Default)]
struct Counts {
    completed_requests: u64,
    output_tokens: u64,
    /// Each streamed request's time from reaching its worker to its first token, in seconds. The
    /// wait in the gateway's queue is not included.
    first_token_times: Vec<f32>,
    /// Each completed request's time from reaching its worker to its end, in seconds.
    durations: Vec<f32>,
}

impl HistoryRecorder {
    /// Counts a finished request toward the next sample, whether or not this gateway routed it. A
    /// worker's own test requests are left out.
    pub(super) fn count(&self, request: &FinishedRequest) {
        if RequestKind::of_issuer(&request.issuer) != RequestKind::Client {
            return;
        }
        let measurement = &request.measurement;
        let counts = &mut self.0.lock().since_last_sample;
        if request.outcome == Outcome::Completed {
            counts.completed_requests += 1;
            if counts.durations.len() < MAX_TIMINGS {
                let micros = measurement.ran_us.saturating_add(measurement.waited_us);
                counts.durations.push(micros as f32 / 1e6);
            }
        }
        counts.output_tokens += u64::from(measurement.output_tokens);
        if let Some(first_output_us) = measurement.first_output_us
            && counts.first_token_times.len() < MAX_TIMINGS
        {
            let micros = first_output_us.saturating_add(measurement.waited_us);
            counts.first_token_times.push(micros as f32 / 1e6);
        }
    }

    /// Adds a sample of the endpoint's `status` and of the requests since the last sample, of which
    /// `unserved` have failed or found no room.
    pub fn take_sample(&self, status: &EndpointStatus, unserved: u32, unix_ms: u64) {
        let mut state = self.0.lock();
        let elapsed = match state.samples.back() {
            Some(last) => Duration::from_millis(unix_ms.saturating_sub(last.unix_ms)),
            None => SAMPLE_INTERVAL,
        };
        // The lower bound keeps a step of the system clock from showing as a huge rate.
        let seconds = elapsed.max(SAMPLE_INTERVAL / 2).as_secs_f32();

        let counts = std::mem::take(&mut state.since_last_sample);
        let [ttft_p50, ttft_p95] = median_and_p95(counts.first_token_times);
        let [duration_p50, duration_p95] = median_and_p95(counts.durations);
        let ready = status
            .workers
            .iter()
            .filter(|worker| worker.condition.is_ready());

        if state.samples.len() == MAX_SAMPLES {
            state.samples.pop_front();
        }
        state.samples.push_back(Sample {
            unix_ms,
            queue_depth: status.queue_depth as u32,
            in_flight: status.workers.iter().map(|worker| worker.in_flight).sum(),
            ready: ready.count() as u32,
            price_per_hour: status.price_per_hour as f32,
            ttft_p50,
            ttft_p95,
            duration_p50,
            duration_p95,
            errors_per_second: unserved as f32 / seconds,
            tokens_per_second: counts.output_tokens as f32 / seconds,
            requests_per_second: counts.completed_requests as f32 / seconds,
        });
    }

    /// Returns the samples that were taken after a Unix time in milliseconds, oldest first.
    pub fn samples_after(&self, unix_ms: u64) -> Vec<Sample> {
        let state = self.0.lock();
        let later = state
            .samples
            .iter()
            .filter(|sample| sample.unix_ms > unix_ms);
        later.copied().collect()
    }
}

fn median_and_p95(mut times: Vec<f32>) -> [Option<f32>; 2] {
    times.sort_unstable_by(f32::total_cmp);
    [50, 95].map(|percent| times.get(times.len() * percent / 100).copied())
}

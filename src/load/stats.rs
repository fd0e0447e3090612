//! Adds up the requests of one load-test stage: counts, latencies, tokens, failures and workers.
//!
//! A stage is a period of the test at one level of load. A [`RequestSample`] is the record of one
//! request. The SLO is the latency limits of `--slo`. A frame is one event of a streamed reply.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::{
    histogram::DurationHistogram,
    plan::LoadPlan,
    sample::{CountSource, RequestSample, SampleOutcome},
    slo::Slo,
    timeline::Timeline,
};

/// The most causes of failure that are counted apart. A cause may come from the server's answer, so
/// their number needs a bound. Further causes count as `other`.
const MAX_FAILURE_CAUSES: usize = 32;
/// The most workers that are counted apart. Their names come from the gateway's tickets, so their
/// number needs a bound. Further workers count as `other`.
const MAX_WORKERS: usize = 20_000;
/// The most requests whose latencies the JSON result lists one by one, at 8 bytes of memory each.
const MAX_LISTED_REQUESTS: u64 = 2_000_000;

/// The statistics of one stage.
///
/// The latency histograms and token counts leave out failed requests. A request that the tester cut
/// (dropped at the deadline or on Ctrl-C) counts with the output that it had by then, except in
/// `end_to_end` and `service_time`. If it had no output yet, it is left out like a failed request.
#[derive(Debug, Default)]
pub struct StageStats {
    slo: Option<Slo>,

    /// The number of requests that were sent. Each is then open, completed, failed or cut.
    pub sent: u64,
    pub open: u64,
    pub completed: u64,
    pub failed: u64,
    pub cut: u64,
    /// The most requests that were open at once.
    pub peak_open: u64,
    /// The number of cut requests that had no output yet.
    pub cut_before_first_token: u64,
    /// The number of cut requests that had already missed the SLO.
    cut_after_missing_slo: u64,
    /// The number of completed requests that had no output.
    pub empty_replies: u64,
    /// The number of completed requests that met the SLO.
    pub met_slo: u64,
    /// The number of conversations that were due before the deadline, but never started. `dispatch`
    /// sets this and `tester_missed_deadline` when it stops.
    pub unsent: u64,
    /// When the latest request was sent, from the stage's start.
    pub last_send_time: Duration,
    /// Whether the tester did not get to run until well after the deadline. `send_lag` cannot show
    /// that, because nothing more was sent.
    pub tester_missed_deadline: bool,

    /// The time that the gateway took to issue a ticket.
    pub route_time: DurationHistogram,
    /// The time to first token, from when a request was due.
    pub ttft: DurationHistogram,
    /// Each request's mean time per output token.
    pub tpot: DurationHistogram,
    /// The inter-token latency: every gap between two frames of a streamed reply.
    pub itl: DurationHistogram,
    /// The time of a completed request, from when it was due.
    pub end_to_end: DurationHistogram,
    /// The time to first token, from when a request was sent.
    pub service_ttft: DurationHistogram,
    /// The time of a completed request, from when it was sent.
    pub service_time: DurationHistogram,
    /// How late the tester was in sending. This histogram includes failed requests.
    pub send_lag: DurationHistogram,

    pub input_tokens: u64,
    pub output_tokens: u64,
    /// The least accurate source of any count in `input_tokens`.
    pub input_source: CountSource,
    /// The least accurate source of any count in `output_tokens`.
    pub output_source: CountSource,
    /// `None` until an engine says how much of a prompt it had cached.
    cache_use: Option<CacheUse>,

    /// The failed requests, by cause.
    pub failures: BTreeMap<String, FailureGroup>,
    /// Each worker's totals, by its name or URL.
    pub workers: BTreeMap<Arc<str>, WorkerStats>,
    pub timeline: Timeline,
    /// Each request's end-to-end latency in seconds, in the order of sending, failures included.
    /// This list and `queue_times` stop at [`MAX_LISTED_REQUESTS`].
    pub latencies: Vec<f32>,
    /// Each request's seconds from due to sent, in the order of sending, failures included.
    pub queue_times: Vec<f32>,
    /// The requests of each client, by its index. `None` unless the plan keeps frame times.
    pub frame_times: Option<BTreeMap<u32, Vec<RequestTimes>>>,
}

/// A request's send time and then the arrival time of each frame, in seconds from the stage's
/// start.
pub type RequestTimes = Vec<f64>;

/// Totals over the requests for which the engine reported its use of the prefix cache.
#[derive(Debug, Default)]
struct CacheUse {
    cached_tokens: u64,
    prompt_tokens: u64,
}

/// The failures that have one cause.
#[derive(Debug, serde::Serialize)]
pub struct FailureGroup {
    pub count: u64,
    /// The full message of the first such failure.
    pub example: String,
}

/// The totals of the requests that went to one worker.
#[derive(Debug, Default)]
pub struct WorkerStats {
    /// The worker's price in dollars per hour.
    pub price: Option<f64>,
    pub completed: u64,
    pub failed: u64,
    /// The output tokens of completed and cut requests.
    pub output_tokens: u64,
    /// The total time of completed requests, each from when it was sent.
    pub completed_service_time: Duration,
    /// The output tokens of completed requests.
    pub completed_output_tokens: u64,
}

impl StageStats {
    pub fn new(plan: &LoadPlan) -> Self {
        Self {
            slo: plan.slo,
            frame_times: plan.keep_frame_times.then(BTreeMap::new),
            ..Self::default()
        }
    }

    /// Counts a request as sent at `offset` from the stage's start, and returns its number, from 0.
    pub fn record_send(&mut self, offset: Duration) -> u64 {
        let number = self.sent;
        self.sent += 1;
        self.open += 1;
        self.peak_open = self.peak_open.max(self.open);
        self.last_send_time = offset;
        self.timeline.extend_to(offset);
        number
    }

    /// Adds a request that has ended, and returns the number of requests that are still open.
    pub fn record_end(&mut self, sample: &RequestSample) -> u64 {
        self.open -= 1;
        self.send_lag.record(sample.send_lag());
        self.list_latencies(sample);
        self.list_frame_times(sample);
        self.add_to_worker(sample);
        self.timeline.record(sample);
        match &sample.outcome {
            SampleOutcome::Completed => self.add_completed(sample),
            SampleOutcome::Cut => self.add_cut(sample),
            SampleOutcome::Failed(failure) => {
                self.failed += 1;
                let cause = key_or_other(&self.failures, failure.cause.clone(), MAX_FAILURE_CAUSES);
                let group = self.failures.entry(cause).or_insert_with(|| FailureGroup {
                    count: 0,
                    example: failure.detail.clone(),
                });
                group.count += 1;
            }
        }
        self.open
    }

    /// Returns the share of requests that met the SLO. Failed and unsent requests count as misses.
    /// A cut request is a miss if it was already over a limit. Any other cut request is left out,
    /// since it might have been good.
    pub fn slo_attainment(&self) -> f64 {
        let judged = self.completed + self.failed + self.unsent + self.cut_after_missing_slo;
        self.met_slo as f64 / judged.max(1) as f64
    }

    pub fn has_slo(&self) -> bool {
        self.slo.is_some()
    }

    /// Returns the share of prompt tokens that were in a prefix cache, if any engine reported that.
    pub fn cached_share(&self) -> Option<f64> {
        let cache_use = self.cache_use.as_ref()?;
        Some(cache_use.cached_tokens as f64 / cache_use.prompt_tokens.max(1) as f64)
    }

    fn add_completed(&mut self, sample: &RequestSample) {
        self.completed += 1;
        if sample.output.tokens == 0 {
            self.empty_replies += 1;
        }
        if self.slo.is_some_and(|slo| slo.is_met_by(sample)) {
            self.met_slo += 1;
        }
        self.end_to_end.record(sample.end_to_end());
        self.service_time.record(sample.service_time());
        self.add_output(sample);
    }

    fn add_cut(&mut self, sample: &RequestSample) {
        self.cut += 1;
        if self.slo.is_some_and(|slo| !slo.is_met_by(sample)) {
            self.cut_after_missing_slo += 1;
        }
        if sample.frame_times_us.is_empty() {
            self.cut_before_first_token += 1;
        } else {
            self.add_output(sample);
        }
    }

    /// Adds the latencies and token counts that even a partial reply has.
    fn add_output(&mut self, sample: &RequestSample) {
        self.route_time.extend(sample.route_time());
        self.ttft.extend(sample.ttft());
        self.service_ttft.extend(sample.service_ttft());
        self.tpot.extend(sample.tpot());
        self.itl.extend(sample.frame_gaps());
        self.input_tokens += u64::from(sample.input.tokens);
        self.output_tokens += u64::from(sample.output.tokens);
        self.input_source = self.input_source.max(sample.input.source);
        self.output_source = self.output_source.max(sample.output.source);
        if let Some(cached_tokens) = sample.cached_tokens {
            let cache_use = self.cache_use.get_or_insert_default();
            cache_use.cached_tokens += u64::from(cached_tokens);
            cache_use.prompt_tokens += u64::from(sample.input.tokens);
        }
    }

    fn list_latencies(&mut self, sample: &RequestSample) {
        if sample.number >= MAX_LISTED_REQUESTS {
            return;
        }
        // Requests end out of order, so the lists grow with zeros that later ends fill in.
        let index = sample.number as usize;
        if self.latencies.len() <= index {
            self.latencies.resize(index + 1, 0.0);
            self.queue_times.resize(index + 1, 0.0);
        }
        self.latencies[index] = sample.end_to_end().as_secs_f32();
        self.queue_times[index] = sample.queue_time().as_secs_f32();
    }

    fn list_frame_times(&mut self, sample: &RequestSample) {
        let Some(clients) = &mut self.frame_times else {
            return;
        };
        let sent_us = (sample.sent_at - sample.stage_start).as_micros() as u64;
        let frames_us = sample.frame_times_us.iter().map(|micros| sent_us + micros);
        let times = std::iter::once(sent_us)
            .chain(frames_us)
            .map(|micros| micros as f64 / 1e6)
            .collect();
        clients.entry(sample.client).or_default().push(times);
    }

    fn add_to_worker(&mut self, sample: &RequestSample) {
        let Some(name) = sample.worker.clone() else {
            return;
        };
        let name = key_or_other(&self.workers, name, MAX_WORKERS);
        let worker = self.workers.entry(name).or_default();
        worker.price = sample.price;
        let output_tokens = u64::from(sample.output.tokens);
        match sample.outcome {
            SampleOutcome::Failed(_) => worker.failed += 1,
            SampleOutcome::Cut => worker.output_tokens += output_tokens,
            SampleOutcome::Completed => {
                worker.completed += 1;
                worker.output_tokens += output_tokens;
                worker.completed_service_time += sample.service_time();
                worker.completed_output_tokens += output_tokens;
            }
        }
    }
}

/// Returns `key`, or `other` if the key is new and `map` already has `max_keys` keys.
fn key_or_other<K: Ord + From<&'static str>, V>(
    map: &BTreeMap<K, V>,
    key: K,
    max_keys: usize,
) -> K {
    if map.len() < max_keys || map.contains_key(&key) {
        key
    } else {
        "other".into()
    }
}

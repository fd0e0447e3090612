//! The results of a replay: what the simulated workers cost, and how well they served the requests.
//! A replay plays traffic against a config in virtual time. The traffic begins after an unbilled
//! warm-up, in which the first workers start. A request is good if it finishes and passes the
//! `is_good` test given to `PoolSetup::replay`. A group is a kind of worker that the scaler may
//! start.

use std::time::Duration;

use hdrhistogram::Histogram;

/// The timeline has about this many slices, so a day gets one for every five minutes.
const TIMELINE_SLICES: u32 = 288;
/// The precision of the latency histogram.
const SIGNIFICANT_DIGITS: u8 = 3;
const SECONDS_PER_HOUR: f64 = 3600.0;

/// The timing of one request in a replay.
#[derive(Debug, Clone, Copy, Default)]
pub struct RequestTiming {
    /// When the request arrived, counted from the start of the traffic.
    pub arrived_at: Duration,
    /// Time from the request's arrival until it had a slot, or went to a fallback.
    pub slot_wait: Duration,
    /// Time from the request's arrival to its first token.
    pub first_token: Duration,
    /// Time from the request's arrival to its last token.
    pub last_token: Duration,
    /// The length of the answer.
    pub output_tokens: u32,
}

/// The totals of a replay, and their course over time.
#[derive(Debug)]
pub struct ReplayTotals {
    /// Dollars spent on all workers once the traffic had begun, each from when it was ordered until
    /// it was stopped. Suspended workers count at their `cold_price`. It includes
    /// `fallback_dollars`.
    pub dollars: f64,
    /// Dollars that hosted fallbacks charged.
    pub fallback_dollars: f64,
    /// Requests that went to a fallback.
    pub(crate) spilled: u64,
    /// How often a new worker was started once the traffic had begun. Resumes do not count.
    pub cold_starts: u64,
    /// The most workers that were starting or running at once.
    pub peak_workers: u32,
    pub(crate) requests: u64,
    /// Requests that were good.
    pub(crate) good: u64,
    /// Requests that were refused, or were still open when the scaler stopped or suspended their
    /// worker.
    pub(crate) failed: u64,
    /// Requests that arrived while no worker was ready. They may still have been served later.
    pub(crate) found_no_worker: u64,
    /// How often a spare (a suspended worker) was resumed.
    pub(crate) resumes: u64,
    pub(crate) output_tokens: u64,
    /// Hours that workers were starting or running, summed over the workers.
    pub(crate) worker_hours: f64,
    /// What each group cost, in the config's order. Engines listed by URL count only in `dollars`.
    pub(crate) groups: Vec<GroupSpend>,
    /// The length of each slice of the timeline.
    pub(crate) slice_length: Duration,
    pub(crate) timeline: Vec<TimeSlice>,
    /// Times to first token in milliseconds. It is `None` only if the histogram could not be made.
    first_token_histogram: Option<Histogram<u64>>,
}

/// The dollars spent on the workers of one group.
#[derive(Debug)]
pub(crate) struct GroupSpend {
    pub name: String,
    pub dollars: f64,
}

/// The totals of one slice of a replay's timeline.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct TimeSlice {
    /// Requests that arrived in this slice.
    pub requests: u64,
    /// How many of `requests` were good.
    pub good: u64,
    /// How many of `requests` went to a fallback.
    pub spilled: u64,
    /// Simulated seconds in this slice. The last slice also takes the time that the last requests
    /// need to finish.
    pub seconds: f64,
    /// Seconds that workers were starting or running, summed over the workers.
    pub worker_seconds: f64,
    pub dollars: f64,
}

impl TimeSlice {
    /// Returns the mean number of workers that were starting or running.
    pub fn mean_workers(&self) -> f64 {
        self.worker_seconds / self.seconds
    }
}

/// A worker that costs money.
pub(super) struct BilledWorker {
    /// The index of the worker's group, or `None` for an engine that the config lists by URL.
    pub group: Option<usize>,
    /// Whether the worker is starting or running, as opposed to suspended.
    pub is_on: bool,
    /// Dollars per hour in the worker's present state.
    pub price: f64,
}

impl ReplayTotals {
    pub(super) fn new(duration: Duration, group_names: impl Iterator<Item = String>) -> Self {
        let slice_length = Duration::from_secs((duration / TIMELINE_SLICES).as_secs().max(1));
        let slices = duration.div_duration_f64(slice_length).ceil() as usize;
        Self {
            dollars: 0.0,
            fallback_dollars: 0.0,
            spilled: 0,
            cold_starts: 0,
            peak_workers: 0,
            requests: 0,
            good: 0,
            failed: 0,
            found_no_worker: 0,
            resumes: 0,
            output_tokens: 0,
            worker_hours: 0.0,
            groups: group_names
                .map(|name| GroupSpend { name, dollars: 0.0 })
                .collect(),
            slice_length,
            timeline: vec![TimeSlice::default(); slices.max(1)],
            first_token_histogram: Histogram::new(SIGNIFICANT_DIGITS).ok(),
        }
    }

    /// Returns the share of all requests that were good, from 0 to 1.
    pub fn attainment(&self) -> f64 {
        self.good as f64 / self.requests.max(1) as f64
    }

    /// Returns the share of all requests that went to a fallback, from 0 to 1.
    pub fn spilled_share(&self) -> f64 {
        self.spilled as f64 / self.requests.max(1) as f64
    }

    /// Returns a quantile (0 to 1) of the time to first token, or `None` if no request finished.
    pub(crate) fn first_token_ms(&self, quantile: f64) -> Option<u64> {
        self.first_token_histogram
            .as_ref()
            .filter(|histogram| !histogram.is_empty())
            .map(|histogram| histogram.value_at_quantile(quantile))
    }

    /// Counts a request that got its last token.
    pub(super) fn count_finished(&mut self, timing: &RequestTiming, is_good: bool) {
        self.count_request(timing.arrived_at);
        if is_good {
            self.good += 1;
            self.slice_at(timing.arrived_at).good += 1;
        }
        self.output_tokens += u64::from(timing.output_tokens);
        if let Some(histogram) = &mut self.first_token_histogram {
            let _ = histogram.record(timing.first_token.as_millis() as u64);
        }
    }

    /// Adds a request that a fallback served for this price.
    pub(super) fn bill_spill(&mut self, arrived_at: Duration, dollars: f64) {
        self.spilled += 1;
        self.fallback_dollars += dollars;
        self.dollars += dollars;
        let slice = self.slice_at(arrived_at);
        slice.spilled += 1;
        slice.dollars += dollars;
    }

    /// Counts a request that was refused or cut off.
    pub(super) fn count_failed(&mut self, arrived_at: Duration) {
        self.count_request(arrived_at);
        self.failed += 1;
    }

    fn count_request(&mut self, arrived_at: Duration) {
        self.requests += 1;
        self.slice_at(arrived_at).requests += 1;
    }

    /// Adds what `workers` cost during the `span` that begins at `start`.
    pub(super) fn bill(
        &mut self,
        start: Duration,
        span: Duration,
        workers: impl Iterator<Item = BilledWorker>,
    ) {
        let seconds = span.as_secs_f64();
        let mut workers_on = 0;
        let mut dollars = 0.0;
        for worker in workers {
            let worker_dollars = worker.price * seconds / SECONDS_PER_HOUR;
            dollars += worker_dollars;
            if let Some(group) = worker.group {
                self.groups[group].dollars += worker_dollars;
            }
            if worker.is_on {
                workers_on += 1;
            }
        }
        let worker_seconds = f64::from(workers_on) * seconds;
        self.peak_workers = self.peak_workers.max(workers_on);
        self.worker_hours += worker_seconds / SECONDS_PER_HOUR;
        self.dollars += dollars;

        let slice = self.slice_at(start);
        slice.seconds += seconds;
        slice.worker_seconds += worker_seconds;
        slice.dollars += dollars;
    }

    /// Returns the slice that `time` falls in, or the last slice for a time past the end.
    fn slice_at(&mut self, time: Duration) -> &mut TimeSlice {
        let index = time.div_duration_f64(self.slice_length) as usize;
        let last = self.timeline.len() - 1;
        &mut self.timeline[index.min(last)]
    }
}

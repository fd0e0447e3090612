//! What a replay cost, and how its requests fared.

use std::time::Duration;

use hdrhistogram::Histogram;

/// The timeline has about this many slices, however long the replay.
const SLICES: u32 = 288;

/// One request's times, from its arrival.
#[derive(Debug, Clone, Copy, Default)]
pub struct Timing {
    /// From the start of the replay.
    pub arrived: Duration,
    /// Until it had a slot.
    pub started: Duration,
    /// Until its first token.
    pub first_token: Duration,
    /// Until its last.
    pub last_token: Duration,
    /// Its output.
    pub tokens: u32,
}

/// The sums of a replay.
#[derive(Debug)]
pub struct Outcome {
    /// For all workers, from order to end.
    pub dollars: f64,
    /// Workers that were started from nothing.
    pub cold_starts: u64,
    /// The most that were on at once.
    pub peak_workers: u32,
    pub(crate) requests: u64,
    pub(crate) good: u64,
    /// Refused, or cut at the end of a drain.
    pub(crate) failed: u64,
    pub(crate) found_no_worker: u64,
    pub(crate) resumes: u64,
    pub(crate) output_tokens: u64,
    pub(crate) worker_hours: f64,
    /// Each with its dollars.
    pub(crate) groups: Vec<(String, f64)>,
    pub(crate) slice: Duration,
    pub(crate) timeline: Vec<Slice>,
    /// Milliseconds.
    first_tokens: Option<Histogram<u64>>,
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Slice {
    pub requests: u64,
    pub good: u64,
    pub seconds: f64,
    pub worker_seconds: f64,
    pub dollars: f64,
}

impl Outcome {
    pub(super) fn new(duration: Duration, groups: impl Iterator<Item = String>) -> Self {
        let slice = Duration::from_secs((duration / SLICES).as_secs().max(1));
        Self {
            dollars: 0.0,
            cold_starts: 0,
            peak_workers: 0,
            requests: 0,
            good: 0,
            failed: 0,
            found_no_worker: 0,
            resumes: 0,
            output_tokens: 0,
            worker_hours: 0.0,
            groups: groups.map(|name| (name, 0.0)).collect(),
            timeline: vec![
                Slice::default();
                (duration.div_duration_f64(slice).ceil() as usize).max(1)
            ],
            slice,
            first_tokens: Histogram::new(3).ok(),
        }
    }

    /// The share of all requests that were good.
    pub fn attainment(&self) -> f64 {
        self.good as f64 / self.requests.max(1) as f64
    }

    pub(crate) fn first_token_ms(&self, quantile: f64) -> Option<u64> {
        self.first_tokens
            .as_ref()
            .filter(|all| !all.is_empty())
            .map(|all| all.value_at_quantile(quantile))
    }

    pub(super) fn count(&mut self, arrived: Duration, timing: Option<Timing>, is_good: bool) {
        (self.requests, self.good) = (self.requests + 1, self.good + u64::from(is_good));
        self.failed += u64::from(timing.is_none());
        if let Some((timing, all)) = timing.zip(self.first_tokens.as_mut()) {
            self.output_tokens += u64::from(timing.tokens);
            let _ = all.record(timing.first_token.as_millis() as u64);
        }
        let slice = self.slice_at(arrived);
        (slice.requests, slice.good) = (slice.requests + 1, slice.good + u64::from(is_good));
    }

    /// Each worker comes with its group, whether it is on, and its price.
    pub(super) fn bill(
        &mut self,
        at: Duration,
        span: Duration,
        workers: impl Iterator<Item = (Option<usize>, bool, f64)>,
    ) {
        let (seconds, mut on, mut dollars) = (span.as_secs_f64(), 0, 0.0);
        for (group, is_on, price) in workers {
            (on, dollars) = (on + u32::from(is_on), dollars + price * seconds / 3600.0);
            group.inspect(|&group| self.groups[group].1 += price * seconds / 3600.0);
        }
        self.peak_workers = self.peak_workers.max(on);
        self.worker_hours += f64::from(on) * seconds / 3600.0;
        self.dollars += dollars;
        let slice = self.slice_at(at);
        slice.seconds += seconds;
        slice.worker_seconds += f64::from(on) * seconds;
        slice.dollars += dollars;
    }

    fn slice_at(&mut self, at: Duration) -> &mut Slice {
        let index = (at.div_duration_f64(self.slice) as usize).min(self.timeline.len() - 1);
        &mut self.timeline[index]
    }
}

//! One endpoint's errors and latency over the last minute: in all, by key and by worker.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::{HashMap, HashSet};

use super::{
    RequestRecord,
    by_key::OutcomesByKey,
    counts::OutcomeCounts,
    health::{self, RequestEvidence},
    window::{MINUTE, Window},
};
use crate::protocol::{
    ids::WorkerId,
    status::EndpointStatus,
    trouble::{LastError, RecentLatency, RequestOutcome, RequestSummary, WorkerErrors},
};

/// The short span over which errors are judged too, so that they show soon after a good minute.
const LATEST: Duration = Duration::from_secs(10);
/// How many of the latest completed requests the latency is taken from.
const MAX_TIMINGS: usize = 512;

#[derive(Default)]
struct WorkerFailures {
    total: u64,
    recent: Window<u32>,
    last_error: Option<LastError>,
}

struct Timing {
    ended_at: Instant,
    duration_ms: u64,
    ttft_ms: Option<u64>,
}

/// What has lately gone wrong at one endpoint.
#[derive(Default)]
pub struct Trouble {
    outcomes: OutcomesByKey,
    by_worker: HashMap<WorkerId, WorkerFailures>,
    timings: VecDeque<Timing>,
    /// The clients that have left with no output, since a request last had any.
    abandoned: Window<u32>,
    /// The requests that went unserved since [`Self::sample`] was last called.
    unserved_since_sample: u32,
    /// The workers' finished requests and open tokens while requests wait, and since when those
    /// have been the same.
    standstill: Option<((u64, u64), Instant)>,
    /// Since when there have been starting workers, and no ready one.
    starting_since: Option<Instant>,
}

impl Trouble {
    /// Counts a closed request. `summary` is the record's.
    pub fn record_request(
        &mut self,
        record: &RequestRecord,
        summary: &RequestSummary,
        now: Instant,
    ) {
        if summary.outcome == RequestOutcome::Completed || summary.ttft_ms.is_some() {
            self.abandoned = Window::default();
        } else if summary.outcome == RequestOutcome::Cancelled {
            self.abandoned.add(1, now);
        }
        self.unserved_since_sample += OutcomeCounts::of(record).unserved();
        self.outcomes.add(record, summary, now);
        // A call that only counts tokens has no usage, and would lower the latency.
        if summary.outcome == RequestOutcome::Completed && summary.usage.is_some() {
            if self.timings.len() == MAX_TIMINGS {
                self.timings.pop_front();
            }
            self.timings.push_back(Timing {
                ended_at: now,
                duration_ms: summary.duration_ms,
                ttft_ms: summary.ttft_ms,
            });
        }
    }

    /// Counts an attempt that has failed on `worker`.
    pub fn record_failure(&mut self, worker: &WorkerId, error: LastError, now: Instant) {
        let failures = self.by_worker.entry(worker.clone()).or_default();
        failures.total += 1;
        failures.recent.add(1, now);
        failures.last_error = Some(error);
    }

    /// Returns the message of a worker's latest failure.
    pub fn last_message(&self, worker: &WorkerId) -> Option<Arc<str>> {
        let error = self.by_worker.get(worker)?.last_error.as_ref()?;
        Some(error.message.clone())
    }

    /// Puts a worker's own account of a failure in place of the gateway's, which knows less.
    pub fn reword_failure(&mut self, worker: &WorkerId, message: Arc<str>) {
        let failures = self.by_worker.get_mut(worker);
        if let Some(error) = failures.and_then(|failures| failures.last_error.as_mut()) {
            error.message = message;
        }
    }

    /// Notes whether the pool makes progress, and forgets the keys and workers that have gone. Call
    /// it every few seconds. Returns the number of unserved requests since the last call.
    pub fn sample(&mut self, status: &EndpointStatus, now: Instant) -> u32 {
        let workers = || status.workers.iter();
        let progress = (
            workers().map(|worker| worker.completed).sum(),
            workers().map(|worker| worker.open_cost).sum(),
        );
        self.standstill = match self.standstill {
            _ if status.queue_depth == 0 => None,
            Some((before, since)) if before == progress => Some((before, since)),
            _ => Some((progress, now)),
        };
        self.starting_since =
            health::is_starting(status).then(|| self.starting_since.unwrap_or(now));
        self.outcomes.forget_idle_keys(now);
        if !self.by_worker.is_empty() {
            let present: HashSet<_> = workers().map(|worker| &worker.id).collect();
            self.by_worker.retain(|id, _| present.contains(id));
        }
        std::mem::take(&mut self.unserved_since_sample)
    }

    /// Fills in the errors, the latency and the health of an endpoint's status.
    pub fn describe(&self, status: &mut EndpointStatus, now: Instant) {
        for worker in &mut status.workers {
            if let Some(failures) = self.by_worker.get(&worker.id) {
                worker.errors = WorkerErrors {
                    failed: failures.total,
                    failed_recently: failures.recent.sum(MINUTE, now),
                    last_error: failures.last_error.clone(),
                };
            }
        }
        status.recent = self.outcomes.total(now);
        status.latency = self.latency(now);
        status.key_errors = self.outcomes.key_errors(now);
        let failures = self.by_worker.values();
        let evidence = RequestEvidence {
            last_minute: self.outcomes.counts(MINUTE, now),
            latest: self.outcomes.counts(LATEST, now),
            latest_failed_attempts: failures.map(|worker| worker.recent.sum(LATEST, now)).sum(),
            abandoned: self.abandoned.sum(MINUTE, now),
            standstill: self
                .standstill
                .map_or(Duration::ZERO, |(_, since)| now - since),
            starting_for: self
                .starting_since
                .map_or(Duration::ZERO, |since| now - since),
        };
        status.health = health::judge(status, &evidence);
    }

    fn latency(&self, now: Instant) -> RecentLatency {
        let percentiles = |of: fn(&Timing) -> Option<u64>| {
            let timings = self.timings.iter();
            let recent = timings.filter(|timing| now < timing.ended_at + MINUTE);
            let mut times: Vec<_> = recent.filter_map(of).collect();
            times.sort_unstable();
            [50, 95].map(|percent| times.get(times.len() * percent / 100).copied())
        };
        let [duration_p50_ms, duration_p95_ms] = percentiles(|timing| Some(timing.duration_ms));
        let [ttft_p50_ms, ttft_p95_ms] = percentiles(|timing| timing.ttft_ms);
        RecentLatency {
            duration_p50_ms,
            duration_p95_ms,
            ttft_p50_ms,
            ttft_p95_ms,
        }
    }
}

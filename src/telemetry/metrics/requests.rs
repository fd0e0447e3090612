//! The metrics that are counted as requests pass through the gateway.
//!
//! Each series is looked up once, when its endpoint is configured. Counting a request then takes
//! only atomic additions.

use std::time::Duration;

use prometheus::{Histogram, HistogramVec, IntCounter, IntCounterVec, Result};

use super::families::Families;
use crate::{
    dialect::resume::Obstacle,
    protocol::{
        control::{FinishedRequest, Outcome},
        error::Cause,
    },
};

/// The causes that have a series of their own, beside [`Cause::InvalidRequest`].
const REFUSALS: [Cause; 9] = [
    Cause::TooLarge,
    Cause::InvalidKey,
    Cause::KeyNotAllowed,
    Cause::EndpointNotFound,
    Cause::NoWorkers,
    Cause::Starting,
    Cause::NoRoom,
    Cause::OverLimit,
    Cause::BudgetExceeded,
];
/// The further causes that have a series for the proxy, but not for `/route/`.
const WORKER_FAILURES: [Cause; 3] = [Cause::WorkerBusy, Cause::WorkerFailed, Cause::WorkerStalled];

/// The families from which each endpoint's counters are made.
pub(super) struct RequestFamilies {
    routed: IntCounterVec,
    proxied: IntCounterVec,
    retries: IntCounterVec,
    resumes: IntCounterVec,
    finished: IntCounterVec,
    tokens: IntCounterVec,
    estimated_tokens: IntCounterVec,
    cached_tokens: IntCounterVec,
    queue_wait: HistogramVec,
    time_to_first_token: HistogramVec,
    request_duration: HistogramVec,
}

impl RequestFamilies {
    pub fn register(families: &Families) -> Result<Self> {
        Ok(Self {
            routed: families.counter(
                "usher_route_requests_total",
                "Calls to /route/, by outcome.",
                &["endpoint", "outcome"],
            )?,
            proxied: families.counter(
                "usher_proxy_requests_total",
                "Requests to the proxy, by outcome. Any whole answer of a worker counts as ok.",
                &["endpoint", "outcome"],
            )?,
            retries: families.counter(
                "usher_retries_total",
                "Attempts that the proxy made on another worker, or had no budget for.",
                &["endpoint", "outcome"],
            )?,
            resumes: families.counter(
                "usher_resumed_streams_total",
                "Streams that broke off: ok if another worker went on, or else the reason why not.",
                &["endpoint", "outcome"],
            )?,
            finished: families.counter(
                "usher_requests_total",
                "Requests that reached a worker, by outcome.",
                &["endpoint", "outcome"],
            )?,
            tokens: families.counter(
                "usher_tokens_total",
                "Tokens that workers read (prompt) and wrote (completion).",
                &["endpoint", "kind"],
            )?,
            estimated_tokens: families.counter(
                "usher_estimated_tokens_total",
                "The part of usher_tokens_total for which the engine gave no count.",
                &["endpoint", "kind"],
            )?,
            cached_tokens: families.counter(
                "usher_cached_tokens_total",
                "The prompt tokens that engines said they had cached.",
                &["endpoint"],
            )?,
            queue_wait: families.histogram(
                "usher_queue_wait_seconds",
                "Time that a request waited at the gateway for a worker or a refusal.",
                &["endpoint"],
            )?,
            time_to_first_token: families.histogram(
                "usher_time_to_first_token_seconds",
                "Time from a streamed request reaching its worker to its first output.",
                &["endpoint"],
            )?,
            request_duration: families.histogram(
                "usher_request_duration_seconds",
                "Time from a completed request reaching its worker to its end.",
                &["endpoint"],
            )?,
        })
    }

    pub fn outcome_counters(&self, endpoint: &str) -> OutcomeCounters {
        let proxy_causes = [&REFUSALS[..], &WORKER_FAILURES].concat();
        OutcomeCounters {
            routed: OutcomeCounter::new(&self.routed, endpoint, &REFUSALS),
            proxied: OutcomeCounter::new(&self.proxied, endpoint, &proxy_causes),
        }
    }

    pub fn endpoint_counters(&self, endpoint: &str) -> EndpointCounters {
        let token_counters = |kind| TokenCounters {
            total: self.tokens.with_label_values(&[endpoint, kind]),
            estimated: self.estimated_tokens.with_label_values(&[endpoint, kind]),
        };
        let finished = Outcome::ALL.map(|outcome| {
            let counter = self.finished.with_label_values(&[endpoint, outcome.name()]);
            (outcome, counter)
        });
        let resumes = |outcome| self.resumes.with_label_values(&[endpoint, outcome]);
        EndpointCounters {
            outcomes: self.outcome_counters(endpoint),
            retries_made: self.retries.with_label_values(&[endpoint, "made"]),
            retries_over_budget: self.retries.with_label_values(&[endpoint, "over_budget"]),
            resumed: resumes("ok"),
            not_resumed: Obstacle::ALL.map(|obstacle| (obstacle, resumes(obstacle.name()))),
            finished,
            prompt_tokens: token_counters("prompt"),
            output_tokens: token_counters("completion"),
            cached_tokens: self.cached_tokens.with_label_values(&[endpoint]),
            queue_wait: self.queue_wait.with_label_values(&[endpoint]),
            time_to_first_token: self.time_to_first_token.with_label_values(&[endpoint]),
            request_duration: self.request_duration.with_label_values(&[endpoint]),
        }
    }
}

/// Counts how the gateway answered one endpoint's requests, for each of the two ways in.
pub struct OutcomeCounters {
    /// Calls to `/route/`, which ask for a ticket.
    pub routed: OutcomeCounter,
    /// Requests to the proxy.
    pub proxied: OutcomeCounter,
}

/// Counts requests as `ok`, or by the cause of their error.
pub struct OutcomeCounter {
    ok: IntCounter,
    by_cause: Vec<(Cause, IntCounter)>,
    /// Counts invalid requests, and every other cause that `by_cause` lacks.
    invalid_request: IntCounter,
}

impl OutcomeCounter {
    fn new(family: &IntCounterVec, endpoint: &str, causes: &[Cause]) -> Self {
        let series = |outcome| family.with_label_values(&[endpoint, outcome]);
        Self {
            ok: series("ok"),
            by_cause: causes
                .iter()
                .map(|&cause| (cause, series(cause.code())))
                .collect(),
            invalid_request: series(Cause::InvalidRequest.code()),
        }
    }

    /// Counts one request. `error` is `None` for a ticket, or a worker's reply of any status.
    pub fn record(&self, error: Option<Cause>) {
        let counter = match error {
            None => &self.ok,
            Some(cause) => find(&self.by_cause, cause).unwrap_or(&self.invalid_request),
        };
        counter.inc();
    }
}

/// All the counters and histograms of one endpoint.
pub struct EndpointCounters {
    /// How the gateway answered the endpoint's requests.
    pub outcomes: OutcomeCounters,
    retries_made: IntCounter,
    retries_over_budget: IntCounter,
    resumed: IntCounter,
    not_resumed: [(Obstacle, IntCounter); Obstacle::ALL.len()],
    /// Requests that reached a worker, by how they ended there.
    finished: [(Outcome, IntCounter); Outcome::ALL.len()],
    prompt_tokens: TokenCounters,
    output_tokens: TokenCounters,
    cached_tokens: IntCounter,
    queue_wait: Histogram,
    time_to_first_token: Histogram,
    request_duration: Histogram,
}

impl EndpointCounters {
    /// Records how long a request waited in the gateway's queue.
    pub fn record_queue_wait(&self, waited: Duration) {
        self.queue_wait.observe(waited.as_secs_f64());
    }

    /// Counts a further attempt that the retry budget allowed. It may still find no slot.
    pub fn record_retry(&self) {
        self.retries_made.inc();
    }

    /// Counts a further attempt that the retry budget did not allow.
    pub fn record_retry_over_budget(&self) {
        self.retries_over_budget.inc();
    }

    /// Counts a stream that has broken off, by whether another worker has taken it over.
    pub fn record_resume(&self, result: std::result::Result<(), Obstacle>) {
        let counter = match result {
            Ok(()) => Some(&self.resumed),
            Err(obstacle) => find(&self.not_resumed, obstacle),
        };
        if let Some(counter) = counter {
            counter.inc();
        }
    }

    /// Counts requests that have ended on a worker with this outcome.
    pub fn record_outcome(&self, outcome: Outcome, requests: u64) {
        if let Some(counter) = find(&self.finished, outcome) {
            counter.inc_by(requests);
        }
    }

    /// Records the tokens and the times of a finished request. Among several gateways, only the one
    /// that charges the request's key calls this.
    pub fn record_measurement(&self, request: &FinishedRequest) {
        let measurement = &request.measurement;
        self.prompt_tokens
            .add(measurement.prompt_tokens, measurement.prompt_estimated);
        self.output_tokens
            .add(measurement.output_tokens, measurement.output_estimated);
        self.cached_tokens
            .inc_by(measurement.cached_tokens.unwrap_or(0).into());

        // The worker measures from when the request got a slot, so its wait there is added.
        let seconds_since_arrival = |micros| {
            Duration::from_micros(measurement.waited_us.saturating_add(micros)).as_secs_f64()
        };
        if let Some(first_output_us) = measurement.first_output_us {
            self.time_to_first_token
                .observe(seconds_since_arrival(first_output_us));
        }
        if request.outcome == Outcome::Completed {
            self.request_duration
                .observe(seconds_since_arrival(measurement.ran_us));
        }
    }
}

/// Counts one kind of token: prompt or output.
struct TokenCounters {
    total: IntCounter,
    /// The part of `total` that usher estimated, because the engine gave no count.
    estimated: IntCounter,
}

impl TokenCounters {
    fn add(&self, tokens: u32, is_estimate: bool) {
        self.total.inc_by(tokens.into());
        if is_estimate {
            self.estimated.inc_by(tokens.into());
        }
    }
}

fn find<K: PartialEq>(counters: &[(K, IntCounter)], wanted: K) -> Option<&IntCounter> {
    let (_, counter) = counters.iter().find(|(key, _)| *key == wanted)?;
    Some(counter)
}

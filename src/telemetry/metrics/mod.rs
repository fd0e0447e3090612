//! The gateway's metrics.
//!
//! Counters and histograms are made once, from the configuration, so no request can add a series. Gauges are made
//! anew for each scrape from the pool as it stands, so a worker's series leave with it.

use std::{collections::HashSet, time::Duration};

use metrics::{Counter, Histogram, counter, gauge, histogram, with_local_recorder};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};

use crate::{
    http::server::ConnectionStats,
    protocol::{
        control::{FinishedRequest, Outcome},
        error::Cause,
        status::{EndpointStatus, GatewayStatus, Role, Status, WorkerState},
    },
};

/// The `endpoint` label of requests that named none that exists. No endpoint can have this name.
pub const NO_ENDPOINT: &str = "(unknown)";

const BUCKETS: [f64; 19] = [
    0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 3.0, 5.0, 10.0,
    30.0, 60.0, 120.0, 300.0,
];

const COUNTERS: [(&str, &str); 7] = [
    (
        "usher_route_requests_total",
        "Calls to /route/, by outcome.",
    ),
    (
        "usher_proxy_requests_total",
        "Requests to the proxy, by outcome. Any answer of a worker counts as ok.",
    ),
    (
        "usher_retries_total",
        "Attempts that the proxy made on another worker, or had no budget for.",
    ),
    (
        "usher_cached_tokens_total",
        "The prompt tokens that engines said they had cached.",
    ),
    (
        "usher_requests_total",
        "Requests that reached a worker, by outcome.",
    ),
    (
        "usher_tokens_total",
        "Tokens that workers read (prompt) and wrote (completion).",
    ),
    (
        "usher_estimated_tokens_total",
        "The part of usher_tokens_total for which the engine gave no count.",
    ),
];
const HISTOGRAMS: [(&str, &str); 4] = [
    (
        "usher_queue_wait_seconds",
        "Time that a request waited at the gateway for a worker or a refusal.",
    ),
    (
        "usher_route_duration_seconds",
        "Time to answer /route/, waiting for a slot included.",
    ),
    (
        "usher_time_to_first_token_seconds",
        "Time from a streamed request reaching its worker to its first output.",
    ),
    (
        "usher_request_duration_seconds",
        "Time from a completed request reaching its worker to its end.",
    ),
];
const GAUGES: [(&str, &str); 7] = [
    (
        "usher_worker_foreign_requests",
        "Requests that the worker's engine has from elsewhere.",
    ),
    ("usher_workers", "Workers, by state."),
    (
        "usher_queue_depth",
        "Requests that are waiting at the gateway for a slot.",
    ),
    (
        "usher_price_per_hour",
        "The summed price of the endpoint's workers, in dollars.",
    ),
    (
        "usher_worker_in_flight",
        "Requests that are running, waiting or ticketed on the worker.",
    ),
    (
        "usher_worker_open_tokens",
        "The tokens that the worker's open requests have left.",
    ),
    (
        "usher_worker_tokens_per_second",
        "The learned output speed of a request that runs alone.",
    ),
];

/// How a request can be refused. Any other cause counts as the first. Only the proxy has the last three.
const REFUSALS: [Cause; 12] = [
    Cause::InvalidRequest,
    Cause::TooLarge,
    Cause::InvalidKey,
    Cause::KeyNotAllowed,
    Cause::EndpointNotFound,
    Cause::NoWorkers,
    Cause::Starting,
    Cause::NoRoom,
    Cause::OverLimit,
    Cause::WorkerBusy,
    Cause::WorkerFailed,
    Cause::WorkerStalled,
];

pub struct Metrics {
    recorder: PrometheusRecorder,
    pub route_duration: Histogram,
}

impl Metrics {
    pub fn new() -> anyhow::Result<Self> {
        let recorder = PrometheusBuilder::new()
            .set_buckets(&BUCKETS)?
            .build_recorder();
        let route_duration = with_local_recorder(&recorder, || {
            COUNTERS
                .iter()
                .for_each(|&(name, help)| metrics::describe_counter!(name, help));
            HISTOGRAMS
                .iter()
                .for_each(|&(name, help)| metrics::describe_histogram!(name, help));
            histogram!("usher_route_duration_seconds")
        });
        Ok(Self {
            recorder,
            route_duration,
        })
    }

    pub fn doors(&self, endpoint: &str) -> Doors {
        let door = |name: &'static str, refusals: &[Cause]| {
            let count = |outcome: &'static str| {
                with_local_recorder(
                    &self.recorder,
                    || counter!(name, "endpoint" => endpoint.to_owned(), "outcome" => outcome),
                )
            };
            Door {
                ok: count("ok"),
                refused: refusals.iter().map(|cause| count(cause.code())).collect(),
            }
        };
        Doors {
            routed: door(
                "usher_route_requests_total",
                &REFUSALS[..REFUSALS.len() - 3],
            ),
            proxied: door("usher_proxy_requests_total", &REFUSALS),
        }
    }

    pub fn endpoint_counters(&self, endpoint: &str) -> EndpointCounters {
        let doors = self.doors(endpoint);
        let endpoint = || endpoint.to_owned();
        with_local_recorder(&self.recorder, || {
            let tokens = |name| {
                ["prompt", "completion"]
                    .map(|k| counter!(name, "endpoint" => endpoint(), "kind" => k))
            };
            EndpointCounters {
                doors,
                retries: ["over_budget", "made"]
                    .map(|o| counter!("usher_retries_total", "endpoint" => endpoint(), "outcome" => o)),
                queue_wait: histogram!("usher_queue_wait_seconds", "endpoint" => endpoint()),
                cached: counter!("usher_cached_tokens_total", "endpoint" => endpoint()),
                requests: Outcome::ALL
                    .map(|o| (o, counter!("usher_requests_total", "endpoint" => endpoint(), "outcome" => o.name()))),
                tokens: tokens("usher_tokens_total"),
                estimated: tokens("usher_estimated_tokens_total"),
                first_token: histogram!("usher_time_to_first_token_seconds", "endpoint" => endpoint()),
                duration: histogram!("usher_request_duration_seconds", "endpoint" => endpoint()),
            }
        })
    }

    /// Folds raw samples into buckets. Without this, they pile up until the next scrape.
    pub fn upkeep(&self) {
        self.recorder.handle().run_upkeep();
    }

    pub fn render(
        &self,
        Status {
            gateway, endpoints, ..
        }: &Status,
        crowd: &ConnectionStats,
    ) -> String {
        let gauges = PrometheusBuilder::new().build_recorder();
        with_local_recorder(&gauges, || {
            GAUGES
                .iter()
                .for_each(|&(name, help)| metrics::describe_gauge!(name, help));
            metrics::describe_counter!(
                "usher_ejections_total",
                "Times that real traffic took a worker out."
            );
            endpoints.iter().for_each(set_gauges);
            set_own_gauges(gateway, crowd);
        });
        // From the leader alone, or a sum over the gateways would count each dollar several times.
        let scaling = super::scaling::render(if gateway.role == Role::Follower {
            &[]
        } else {
            endpoints
        });
        // The recorder cannot forget an endpoint that a reload has removed.
        let names: HashSet<_> = endpoints
            .iter()
            .map(|endpoint| &*endpoint.name)
            .chain([NO_ENDPOINT])
            .collect();
        let is_current = |line: &&str| {
            line.split_once("endpoint=\"")
                .and_then(|(_, rest)| rest.split_once('"'))
                .is_none_or(|(name, _)| names.contains(name))
        };
        let counters: String = self
            .recorder
            .handle()
            .render()
            .split_inclusive('\n')
            .filter(is_current)
            .collect();
        counters + &gauges.handle().render() + &scaling
    }
}

fn set_own_gauges(gateway: &GatewayStatus, crowd: &ConnectionStats) {
    for (name, help, value) in [
        (
            "usher_store_up",
            "1 while the state can be read and written.",
            gateway.store_error.is_none().into(),
        ),
        (
            "usher_leader",
            "1 on the gateway that scales, and on one that is alone.",
            (gateway.role != Role::Follower).into(),
        ),
        (
            "usher_gateways",
            "Live gateways that share this one's state, itself included.",
            gateway.peers.len() + 1,
        ),
        (
            "usher_config_reload_failed",
            "1 if the last reload was refused.",
            gateway.reload_error.is_some().into(),
        ),
        (
            "usher_connections",
            "Open connections to the public address.",
            crowd.open(),
        ),
        (
            "usher_tasks",
            "Live async tasks.",
            tokio::runtime::Handle::current()
                .metrics()
                .num_alive_tasks(),
        ),
        ("usher_max_connections", "Their limit.", crowd.limit),
    ] {
        metrics::describe_gauge!(name, help);
        gauge!(name).set(value as f64);
    }
    metrics::describe_counter!(
        "usher_connections_refused_total",
        "Connections that came past that limit."
    );
    counter!("usher_connections_refused_total").absolute(crowd.refused());
}

fn set_gauges(endpoint: &EndpointStatus) {
    let name = || endpoint.name.clone();
    gauge!("usher_queue_depth", "endpoint" => name()).set(endpoint.queue_depth as f64);
    gauge!("usher_price_per_hour", "endpoint" => name()).set(endpoint.price_per_hour);
    counter!("usher_ejections_total", "endpoint" => name()).absolute(endpoint.ejections);
    for state in WorkerState::ALL {
        let joined = endpoint.workers.iter().map(|worker| worker.condition.state);
        let launches = endpoint
            .scaling
            .iter()
            .flat_map(|scaling| &scaling.launches);
        let count = joined
            .chain(
                launches
                    .filter(|launch| !launch.in_pool)
                    .map(|launch| launch.state),
            )
            .filter(|&other| other == state)
            .count();
        gauge!("usher_workers", "endpoint" => name(), "state" => state.name()).set(count as f64);
    }
    for worker in &endpoint.workers {
        let labels = [("endpoint", name()), ("worker", worker.id.to_string())];
        gauge!("usher_worker_in_flight", &labels).set(worker.in_flight);
        gauge!("usher_worker_open_tokens", &labels).set(worker.open_cost as f64);
        if worker.foreign > 0 {
            gauge!("usher_worker_foreign_requests", &labels).set(worker.foreign);
        }
        if let Some(speed) = worker.tokens_per_second {
            gauge!("usher_worker_tokens_per_second", &labels).set(speed);
        }
    }
}

/// Requests by the way that they came in.
pub struct Doors {
    pub routed: Door,
    pub proxied: Door,
}

pub struct Door {
    ok: Counter,
    /// In the order of [`REFUSALS`].
    refused: Vec<Counter>,
}

impl Door {
    pub fn record(&self, refusal: Option<Cause>) {
        let index = |cause| {
            REFUSALS
                .iter()
                .take(self.refused.len())
                .position(|&known| known == cause)
                .unwrap_or(0)
        };
        refusal
            .map_or(&self.ok, |cause| &self.refused[index(cause)])
            .increment(1);
    }
}

pub struct EndpointCounters {
    pub doors: Doors,
    retries: [Counter; 2],
    queue_wait: Histogram,
    cached: Counter,
    requests: [(Outcome, Counter); Outcome::ALL.len()],
    /// Prompt, then completion.
    tokens: [Counter; 2],
    estimated: [Counter; 2],
    first_token: Histogram,
    duration: Histogram,
}

impl EndpointCounters {
    pub fn queued(&self, waited: Duration) {
        self.queue_wait.record(waited);
    }

    pub fn retry(&self, made: bool) {
        self.retries[usize::from(made)].increment(1);
    }

    pub fn finished(
        &self,
        FinishedRequest {
            outcome,
            measurement: measure,
            ..
        }: &FinishedRequest,
    ) {
        self.cached
            .increment(measure.cached_tokens.unwrap_or(0).into());
        self.requests
            .iter()
            .filter(|(known, _)| known == outcome)
            .for_each(|(_, counter)| counter.increment(1));
        let counts = [
            (measure.prompt_tokens, measure.prompt_estimated),
            (measure.output_tokens, measure.output_estimated),
        ];
        for (kind, (count, estimated)) in counts.into_iter().enumerate() {
            self.tokens[kind].increment(count.into());
            self.estimated[kind].increment(if estimated { count.into() } else { 0 });
        }
        let since_arrival =
            |micros| Duration::from_micros(measure.waited_us.saturating_add(micros));
        if let Some(first) = measure.first_output_us {
            self.first_token.record(since_arrival(first));
        }
        if *outcome == Outcome::Completed {
            self.duration.record(since_arrival(measure.ran_us));
        }
    }
}

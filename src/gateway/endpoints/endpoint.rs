//! One endpoint: its pool of workers behind a lock, and what is recorded about its requests.
//!
//! The pool makes the decisions, and has no clock and no sockets. This file gives it events and the
//! time, and wakes the waiting requests for which it has found a slot.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{
    corrections::Corrections, deliveries::Deliveries, history::HistoryRecorder,
    hosted::HostedState, responses::StoredResponses, scaling_state::ScalingState,
};
use crate::{
    clock::unix_ms,
    config,
    gateway::{
        keys::{ApiKeys, UsageMeter},
        requests::{OpenRequests, RequestLog, Trouble},
    },
    limits::RetryBudget,
    protocol::{
        cluster::EndpointHeartbeat,
        control::Report,
        ids::{TicketId, WorkerId},
        status::{EndpointStatus, WorkerState, WorkerStatus},
    },
    routing::{Assignment, Pool, WorkerFeedback, WorkerSpec},
    scaling::PoolSnapshot,
    telemetry::metrics::{EndpointCounters, Metrics},
};

/// A pool whose waiting requests are each woken through a channel.
type EndpointPool = Pool<oneshot::Sender<Assignment>>;

/// Where finished requests are charged to their API keys' limits and usage, and recorded.
#[derive(Clone)]
pub struct Accounting {
    /// This gateway's id. A sidecar reports each request to every gateway, and the gateway that
    /// issued its ticket charges it. If that gateway has gone, the sidecar asks another to.
    pub gateway_id: Arc<str>,
    pub api_keys: Arc<ApiKeys>,
    pub usage: Arc<UsageMeter>,
    pub requests: Arc<RequestLog>,
}

/// A named service that clients ask for, with one pool of workers and one queue.
///
/// Each of its hosted fallbacks is kept as another `Endpoint` with the same name, whose only worker is
/// that API. No client can ask for that one.
pub struct Endpoint {
    pub name: Arc<str>,
    /// The name or, for a hosted fallback, a text that tells it from its endpoint.
    pub id: Arc<str>,
    pub counters: EndpointCounters,
    pub retry_budget: Mutex<RetryBudget>,
    pub requests: Mutex<OpenRequests>,
    pub(super) trouble: Mutex<Trouble>,
    /// The dollars that one token's time costs on the dearest worker, and when that was found.
    pub(super) token_time_price: Mutex<Option<(f64, Instant)>>,
    pub scaling: ScalingState,
    pub history: HistoryRecorder,
    pub responses: StoredResponses,
    pub corrections: Corrections,
    /// The number of requests that have been sent to each fallback, by its name.
    pub(super) fallback_counts: Mutex<BTreeMap<Arc<str>, u64>>,
    /// It is used only for a hosted fallback.
    pub hosted: HostedState,
    pub(super) deliveries: Deliveries,
    settings: ArcSwap<config::EndpointConfig>,
    pub(super) accounting: Accounting,
    pool: Mutex<EndpointPool>,
}

impl Endpoint {
    pub(super) fn new(
        settings: &config::EndpointConfig,
        accounting: Accounting,
        metrics: &Metrics,
    ) -> Self {
        Self {
            name: settings.name.clone(),
            id: settings.pool_id(),
            counters: metrics.endpoint_counters(&settings.name),
            retry_budget: Mutex::default(),
            requests: Mutex::default(),
            trouble: Mutex::default(),
            token_time_price: Mutex::default(),
            scaling: ScalingState::default(),
            history: HistoryRecorder::default(),
            responses: StoredResponses::default(),
            corrections: Corrections::default(),
            fallback_counts: Mutex::default(),
            hosted: HostedState::default(),
            deliveries: Deliveries::default(),
            settings: ArcSwap::from_pointee(settings.clone()),
            accounting,
            pool: Mutex::new(Pool::new(settings.scheduling)),
        }
    }

    /// Returns the current settings. Do not keep the guard across an `await`: a thread has only a
    /// few cheap guards, and further ones are slower.
    pub fn settings(&self) -> Guard<Arc<config::EndpointConfig>> {
        self.settings.load()
    }

    /// Applies the settings of a reloaded config.
    pub(super) fn configure(&self, settings: &config::EndpointConfig) {
        self.settings.store(Arc::new(settings.clone()));
        self.update_pool(|pool, _| pool.configure(settings.scheduling));
    }

    /// Calls `read` with the locked pool and the current time.
    pub fn read_pool<T>(&self, read: impl FnOnce(&EndpointPool, Instant) -> T) -> T {
        read(&self.pool.lock(), Instant::now())
    }

    /// Calls `update` with the locked pool and the current time, and then gives any free slots to
    /// waiting requests. Every change goes through here, so no freed slot is overlooked.
    pub fn update_pool<T>(&self, update: impl FnOnce(&mut EndpointPool, Instant) -> T) -> T {
        let mut pool = self.pool.lock();
        let now = Instant::now();
        let result = update(&mut pool, now);
        while let Some((waiter, assignment)) = pool.dispatch(now) {
            // This cannot fail: a request leaves the queue, under this lock, before it drops its
            // receiver.
            let _ = waiter.send(assignment);
        }
        result
    }

    /// Tells whether a worker lists this model, or has it as its usual one.
    pub fn has_model(&self, model: &str) -> bool {
        self.read_pool(|pool, _| pool.has_model(model) || pool.is_usual_model(model))
    }

    /// Applies a worker's report to the pool. For a bare engine this also charges the newly finished
    /// requests. A sidecar may repeat those, so they are charged by [`Self::bill_report`].
    ///
    /// Returns what to answer the worker, or `None` if the worker is not in the pool.
    pub fn apply_report(&self, worker: &WorkerSpec, report: &Report) -> Option<WorkerFeedback> {
        let (newly_finished, feedback) = self.update_worker(&worker.id, |pool, now| {
            pool.apply_report(&worker.id, report, now)
        })?;
        for request in newly_finished {
            self.history.count(request);
            if let Some(id) = &request.response_id {
                self.responses.record(&request.key, id, &worker.id);
            }
        }
        self.record_worker_failures(&worker.id, newly_finished);
        if !worker.has_sidecar {
            self.bill_bare_report(worker, report, newly_finished);
        }
        Some(feedback)
    }

    /// Records whether a call to a sidecar's URL reached that sidecar.
    pub fn record_reachability(&self, worker: &WorkerId, result: Result<(), String>) {
        self.update_worker(worker, |pool, _| pool.record_reachability(worker, result));
    }

    /// Records that a worker has a tunnel, or why it has none.
    pub fn record_tunnel(&self, worker: &WorkerId, state: Result<(), String>) {
        self.update_worker(worker, |pool, _| pool.record_tunnel(worker, state));
    }

    /// Records that the gateway could not send a request to a sidecar.
    pub fn record_send_failure(&self, worker: &WorkerId, error: String) {
        self.update_worker(worker, |pool, now| {
            pool.record_connection_failure(worker, error, now)
        });
    }

    /// Frees the slot that a ticket reserves, unless the worker's reports already show the request.
    pub fn release(&self, worker: &WorkerId, ticket: TicketId) {
        self.update_pool(|pool, _| pool.release_reservation(worker, ticket));
    }

    /// Stops or resumes sending new requests to a worker. Returns the worker's status, or `None` if
    /// it is not in the pool.
    pub fn set_drained(&self, worker: &WorkerId, drained: bool) -> Option<WorkerStatus> {
        self.update_worker(worker, |pool, _| pool.set_drained(worker, drained))?;
        self.read_pool(|pool, _| pool.status(worker))
    }

    /// Stops or resumes sending new requests to a worker that the scaler, which starts and stops
    /// workers, wants to stop or suspend.
    pub fn set_retired(&self, worker: &WorkerId, retired: bool) {
        self.update_worker(worker, |pool, _| pool.set_retired(worker, retired));
    }

    /// Returns the time since a worker's last report, or `None` if the worker is not in the pool.
    pub fn silence_of(&self, worker: &WorkerId) -> Option<Duration> {
        self.read_pool(|pool, now| pool.time_since_report(worker, now))
    }

    /// Makes the scaler count a refused caller as waiting until `within` has passed, since it will
    /// retry. This replaces any earlier time for the same ticket, so a `within` of zero cancels the
    /// count.
    pub fn expect_retry(&self, ticket: TicketId, within: Duration) {
        // An endpoint without groups (kinds of worker to start) has no use for the count.
        if !self.settings().scaling.groups.is_empty() {
            self.scaling.expect_retry(ticket, Instant::now() + within);
        }
    }

    /// Describes the pool for the scaler. Its count of waiting requests includes the expected
    /// retries and the requests that wait at other gateways.
    pub fn pool_snapshot(&self) -> PoolSnapshot {
        let mut snapshot = self.read_pool(|pool, _| pool.snapshot());
        self.scaling
            .add_outside_demand(&mut snapshot, Instant::now());
        snapshot
    }

    /// Describes this endpoint's waiting requests and its scaler for the other gateways.
    pub fn heartbeat(&self) -> EndpointHeartbeat {
        let (queued, request_count) =
            self.read_pool(|pool, _| (pool.waiting_demand(), pool.request_count()));
        self.scaling
            .heartbeat(queued, request_count, Instant::now())
    }

    /// Describes the endpoint for the admin API.
    pub fn status(&self) -> EndpointStatus {
        let (mut workers, queue_depth, ejections) =
            self.read_pool(|pool, _| (pool.statuses(), pool.queue_depth(), pool.ejections()));
        workers.sort_unstable_by(|a, b| a.id.cmp(&b.id));
        let scaling = self.scaling.status(&workers, Instant::now());

        // The scaler's figure covers every launched worker, including those that have not joined.
        // So only the other workers are added, or all of them if there is no such figure.
        let mut price_per_hour = scaling
            .as_ref()
            .map_or(0.0, |scaling| scaling.price_per_hour);
        for worker in &workers {
            if worker.launch.is_none() || scaling.is_none() {
                price_per_hour += worker.price;
            }
        }
        let settings = self.settings();
        let split = settings.split.0.iter();
        let mut status = EndpointStatus {
            name: self.name.to_string(),
            policy: settings.scheduling.policy.name().into(),
            join_command: None,
            queue_depth,
            price_per_hour,
            ejections,
            health: Default::default(),
            recent: Default::default(),
            latency: Default::default(),
            key_errors: Vec::new(),
            split: split
                .map(|target| (target.endpoint.to_string(), target.share.percent()))
                .collect(),
            // The config's snapshot fills these in, since it knows their pools.
            fallbacks: Vec::new(),
            workers,
            scaling,
        };
        self.trouble.lock().describe(&mut status, Instant::now());
        status
    }

    /// Adds a sample to the endpoint's history.
    pub fn take_sample(&self) {
        let status = self.status();
        let unserved = self.trouble.lock().sample(&status, Instant::now());
        self.history.take_sample(&status, unserved, unix_ms());
    }

    /// Updates the pool, and logs the worker's new state if the update has changed it.
    ///
    /// Returns `None` if the worker is not in the pool.
    fn update_worker<T>(
        &self,
        worker: &WorkerId,
        update: impl FnOnce(&mut EndpointPool, Instant) -> T,
    ) -> Option<(T, WorkerFeedback)> {
        let (before, result, after) = self.update_pool(|pool, now| {
            let before = pool.feedback_for(worker, now)?;
            let result = update(pool, now);
            let after = pool.feedback_for(worker, now)?;
            Some((before, result, after))
        })?;
        let state = after.condition.state;
        if state != before.condition.state {
            let endpoint = &*self.name;
            let reason = &after.condition.reason;
            match state {
                WorkerState::Ready => tracing::info!(endpoint, %worker, "ready"),
                WorkerState::Unhealthy => tracing::warn!(endpoint, %worker, "unhealthy: {reason}"),
                _ => tracing::info!(endpoint, %worker, "{}: {reason}", state.name()),
            }
        }
        Some((result, after))
    }
}

//! One endpoint's pool behind its lock: feeds it events and the time, and wakes the requests that it has served.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{accounts::Accounts, fleet::Fleet};
use crate::{
    config::{self, Scheduling},
    pool::{Assignment, Pool, RetryBudget, Standing},
    telemetry::metrics::{EndpointCounters, Metrics},
    wire::{
        control::{Report, Terms},
        decision::Decision,
        ids::WorkerId,
        secret::Digest,
        status::{EndpointStatus, WorkerState, WorkerStatus},
    },
};

type WaitingPool = Pool<oneshot::Sender<Assignment>>;

pub struct Endpoint {
    pub name: Arc<str>,
    pub join_token: Option<Digest>,
    pub hide_prices: bool,
    pub ask_for_usage: bool,
    pub retries: u32,
    pub terms: Terms,
    pub scheduling: Scheduling,
    pub counters: EndpointCounters,
    pub retry_budget: Mutex<RetryBudget>,
    /// The latest, oldest first.
    pub decisions: Mutex<VecDeque<Decision>>,
    /// `None` if it starts no workers.
    pub fleet: Option<Arc<Fleet>>,
    gateway_id: Arc<str>,
    accounts: Arc<Accounts>,
    pool: Mutex<WaitingPool>,
}

impl Endpoint {
    pub fn new(
        settings: &config::Endpoint,
        gateway_id: Arc<str>,
        accounts: Arc<Accounts>,
        metrics: &Metrics,
        fleet: Option<Arc<Fleet>>,
    ) -> Self {
        let config::Endpoint { join_token, hide_prices, ask_for_usage, retries, terms, scheduling, .. } = *settings;
        Self {
            name: settings.name.clone(),
            counters: metrics.endpoint_counters(&settings.name),
            retry_budget: Mutex::default(),
            decisions: Mutex::default(),
            pool: Mutex::new(Pool::new(scheduling)),
            join_token,
            hide_prices,
            ask_for_usage,
            retries,
            terms,
            scheduling,
            fleet,
            gateway_id,
            accounts,
        }
    }

    pub fn read_pool<T>(&self, look: impl FnOnce(&WaitingPool, Instant) -> T) -> T {
        look(&self.pool.lock(), Instant::now())
    }

    /// Every change to the pool goes through here, so none can free a slot without the queue getting it.
    pub fn with_pool<T>(&self, change: impl FnOnce(&mut WaitingPool, Instant) -> T) -> T {
        let (mut pool, now) = (self.pool.lock(), Instant::now());
        let result = change(&mut pool, now);
        while let Some((waiter, assignment)) = pool.dispatch(now) {
            // A `Waiting` withdraws under this lock before its receiver goes, so the receiver is there.
            let _ = waiter.send(assignment);
        }
        result
    }

    /// Takes in a report. `None` if the worker is not in the pool.
    pub fn report(&self, worker: &WorkerId, report: &Report) -> Option<Standing> {
        let (finished, standing) = self.observe(worker, |pool, now| pool.report(worker, report, now))?;
        for done in finished.iter().filter(|done| done.issuer == self.gateway_id) {
            self.counters.finished(done);
            let tokens = u64::from(done.measure.prompt_tokens) + u64::from(done.measure.output_tokens);
            self.accounts.settle(&done.key, done.ticket, tokens);
        }
        Some(standing)
    }

    pub fn reached(&self, worker: &WorkerId, result: Result<(), String>) {
        self.observe(worker, |pool, _| pool.reached(worker, result));
    }

    /// The gateway did not get a request through to a sidecar.
    pub fn blame(&self, worker: &WorkerId, error: String) {
        self.observe(worker, |pool, now| pool.blame(worker, error, now));
    }

    pub fn drain(&self, worker: &WorkerId, drained: bool) -> Option<WorkerStatus> {
        self.observe(worker, |pool, _| pool.drain(worker, drained))?;
        self.read_pool(|pool, _| pool.status(worker))
    }

    pub fn retire(&self, worker: &WorkerId, retired: bool) {
        self.observe(worker, |pool, _| pool.retire(worker, retired));
    }

    pub fn status(&self) -> EndpointStatus {
        let (mut workers, queue_depth, ejections) =
            self.read_pool(|pool, _| (pool.statuses(), pool.queue_depth(), pool.ejections()));
        workers.sort_unstable_by(|a, b| a.id.cmp(&b.id));
        let scaling = self.fleet.as_ref().map(|fleet| fleet.scaler.lock().status(Instant::now()));
        let launched = scaling.as_ref().map_or(0.0, |scaling| scaling.price_per_hour);
        let others = workers.iter().filter(|worker| worker.launch.is_none());
        let price_per_hour = others.fold(launched, |sum, worker| sum + worker.price);
        let (name, policy) = (self.name.to_string(), self.scheduling.policy.name().into());
        EndpointStatus { name, policy, queue_depth, price_per_hour, ejections, workers, scaling }
    }

    /// Applies news of a worker, and logs it if that changes its state.
    fn observe<T>(
        &self,
        worker: &WorkerId,
        news: impl FnOnce(&mut WaitingPool, Instant) -> T,
    ) -> Option<(T, Standing)> {
        let (before, result, after) = self
            .with_pool(|pool, now| Some((pool.standing(worker, now)?, news(pool, now), pool.standing(worker, now)?)))?;
        let (endpoint, state, reason) = (&*self.name, after.condition.state, &after.condition.reason);
        match state {
            _ if state == before.condition.state => {}
            WorkerState::Ready => tracing::info!(endpoint, %worker, "ready"),
            WorkerState::Unhealthy => tracing::warn!(endpoint, %worker, "unhealthy: {reason}"),
            _ => tracing::info!(endpoint, %worker, "{}: {reason}", state.name()),
        }
        Some((result, after))
    }
}

//! One endpoint's pool behind its lock: feeds it events and the time, and wakes the requests that it has served.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{accounts::Accounts, helm::Helm, history::Recorder};
use crate::{
    config,
    limits::RetryBudget,
    protocol::{
        control::Report,
        decision::Decision,
        ids::WorkerId,
        status::{EndpointStatus, WorkerState, WorkerStatus},
    },
    routing::{Assignment, Pool, Standing, WorkerSpec},
    telemetry::metrics::{EndpointCounters, Metrics},
};

type WaitingPool = Pool<oneshot::Sender<Assignment>>;

pub struct Endpoint {
    pub name: Arc<str>,
    settings: ArcSwap<config::Endpoint>,
    pub counters: EndpointCounters,
    pub retry_budget: Mutex<RetryBudget>,
    /// The latest, oldest first.
    pub decisions: Mutex<VecDeque<Decision>>,
    pub helm: Mutex<Helm>,
    pub history: Mutex<Recorder>,
    pub gateway_id: Arc<str>,
    accounts: Arc<Accounts>,
    pool: Mutex<WaitingPool>,
}

impl Endpoint {
    pub fn new(
        settings: &config::Endpoint,
        gateway_id: Arc<str>,
        accounts: Arc<Accounts>,
        metrics: &Metrics,
    ) -> Self {
        Self {
            name: settings.name.clone(),
            settings: ArcSwap::from_pointee(settings.clone()),
            counters: metrics.endpoint_counters(&settings.name),
            retry_budget: Mutex::default(),
            decisions: Mutex::default(),
            helm: Mutex::default(),
            history: Mutex::default(),
            pool: Mutex::new(Pool::new(settings.scheduling)),
            gateway_id,
            accounts,
        }
    }

    /// Not to be held across an `await`.
    pub fn settings(&self) -> Guard<Arc<config::Endpoint>> {
        self.settings.load()
    }

    pub fn configure(&self, settings: &config::Endpoint) {
        self.settings.store(Arc::new(settings.clone()));
        self.with_pool(|pool, _| pool.configure(settings.scheduling));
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
    pub fn report(&self, worker: &WorkerSpec, report: &Report) -> Option<Standing> {
        let (finished, standing) =
            self.observe(&worker.id, |pool, now| pool.report(&worker.id, report, now))?;
        for done in finished {
            self.history.lock().count(done);
        }
        for done in finished
            .iter()
            .filter(|done| done.issuer == self.gateway_id)
            .chain(&report.bequeathed)
        {
            self.counters.finished(done);
            self.accounts.settle(done, &self.name, worker.price);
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
        let scaling = self.scaling_status(&workers);
        let launched = scaling
            .as_ref()
            .map_or(0.0, |scaling| scaling.price_per_hour);
        let others = workers
            .iter()
            .filter(|worker| worker.launch.is_none() || scaling.is_none());
        let price_per_hour = others.fold(launched, |sum, worker| sum + worker.price);
        let (name, policy) = (
            self.name.to_string(),
            self.settings().scheduling.policy.name().into(),
        );
        EndpointStatus {
            name,
            policy,
            queue_depth,
            price_per_hour,
            ejections,
            workers,
            scaling,
        }
    }

    /// Applies news of a worker, and logs it if that changes its state.
    fn observe<T>(
        &self,
        worker: &WorkerId,
        news: impl FnOnce(&mut WaitingPool, Instant) -> T,
    ) -> Option<(T, Standing)> {
        let (before, result, after) = self.with_pool(|pool, now| {
            Some((
                pool.standing(worker, now)?,
                news(pool, now),
                pool.standing(worker, now)?,
            ))
        })?;
        let (endpoint, state, reason) =
            (&*self.name, after.condition.state, &after.condition.reason);
        match state {
            _ if state == before.condition.state => {}
            WorkerState::Ready => tracing::info!(endpoint, %worker, "ready"),
            WorkerState::Unhealthy => tracing::warn!(endpoint, %worker, "unhealthy: {reason}"),
            _ => tracing::info!(endpoint, %worker, "{}: {reason}", state.name()),
        }
        Some((result, after))
    }
}

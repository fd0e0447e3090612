//! One endpoint's pool behind its lock: feeds it events and the time, and wakes the requests that it has served.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{sync::oneshot, time::timeout};

use crate::{
    config::{self, Policy},
    pool::{Assignment, Demand, Place, Pool, Refusal, Standing},
    telemetry::metrics::{Metrics, RouteCounters, UsageCounters},
    wire::{
        control::{Report, Terms},
        ids::{TicketId, WorkerId},
        secret::Digest,
        status::{EndpointStatus, WorkerState},
    },
};

/// Clients give up on `/route/` after 4 s and never retry, so it answers within 3.
const ROUTE_WAIT: Duration = Duration::from_millis(2500);

type WaitingPool = Pool<oneshot::Sender<Assignment>>;

pub struct Endpoint {
    pub name: Arc<str>,
    pub join_token: Option<Digest>,
    pub hide_prices: bool,
    pub terms: Terms,
    pub routed: RouteCounters,
    pub max_waiting: usize,
    policy: Policy,
    gateway_id: Arc<str>,
    usage: UsageCounters,
    pool: Mutex<WaitingPool>,
}

impl Endpoint {
    pub fn new(settings: &config::Endpoint, gateway_id: Arc<str>, metrics: &Metrics) -> Self {
        Self {
            name: settings.name.clone(),
            join_token: settings.join_token,
            hide_prices: settings.hide_prices,
            terms: settings.terms,
            routed: metrics.route_counters(&settings.name),
            max_waiting: settings.scheduling.max_waiting,
            policy: settings.scheduling.policy,
            gateway_id,
            usage: metrics.usage_counters(&settings.name),
            pool: Mutex::new(Pool::new(settings.scheduling)),
        }
    }

    /// Every use of the pool goes through here, so no change can free a slot without the queue getting it.
    pub fn with_pool<T>(&self, change: impl FnOnce(&mut WaitingPool, Instant) -> T) -> T {
        let (mut pool, now) = (self.pool.lock(), Instant::now());
        let result = change(&mut pool, now);
        while let Some((waiter, assignment)) = pool.dispatch(now) {
            // A `Waiting` withdraws under this lock before its receiver goes, so the receiver is there.
            let _ = waiter.send(assignment);
        }
        result
    }

    pub async fn acquire(&self, demand: &Demand) -> Result<Assignment, Refusal> {
        if let Some(assignment) = self.with_pool(|pool, now| pool.assign(demand, now)) {
            return Ok(assignment);
        }
        let (waiter, answer) = oneshot::channel();
        let place = self.with_pool(|pool, _| pool.enqueue(demand.clone(), waiter))?;
        let mut waiting = Waiting { endpoint: self, place, ticket: demand.ticket, answer };
        match timeout(ROUTE_WAIT.min(self.terms.max_queue_time), &mut waiting.answer).await {
            Ok(Ok(assignment)) => Ok(assignment),
            _ => self.with_pool(|pool, now| waiting.leave(pool).map_or_else(|| pool.overbook(demand, now), Ok)),
        }
    }

    /// Takes in a report. `None` if the worker is not in the pool.
    pub fn report(&self, worker: &WorkerId, report: &Report) -> Option<Standing> {
        let (finished, standing) = self.observe(worker, |pool, now| pool.report(worker, report, now))?;
        finished.iter().filter(|done| done.issuer == self.gateway_id).for_each(|done| self.usage.record(done));
        Some(standing)
    }

    pub fn reached(&self, worker: &WorkerId, result: Result<(), String>) {
        self.observe(worker, |pool, _| pool.reached(worker, result));
    }

    pub fn status(&self) -> EndpointStatus {
        let (mut workers, queue_depth) = self.with_pool(|pool, _| (pool.statuses(), pool.queue_depth()));
        workers.sort_unstable_by(|a, b| a.id.cmp(&b.id));
        let price_per_hour = workers.iter().fold(0.0, |sum, worker| sum + worker.price);
        let (name, policy) = (self.name.to_string(), self.policy.name().into());
        EndpointStatus { name, policy, queue_depth, price_per_hour, workers }
    }

    /// Applies news of a worker, and logs it if that changes its state.
    fn observe<T>(
        &self,
        worker: &WorkerId,
        news: impl FnOnce(&mut WaitingPool, Instant) -> T,
    ) -> Option<(T, Standing)> {
        let (before, result, after) =
            self.with_pool(|pool, now| Some((pool.standing(worker)?, news(pool, now), pool.standing(worker)?)))?;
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

/// A place in the queue. A client that hangs up drops it, and so gives up the place and any slot that it just got.
struct Waiting<'a> {
    endpoint: &'a Endpoint,
    place: Place,
    ticket: TicketId,
    answer: oneshot::Receiver<Assignment>,
}

impl Waiting<'_> {
    /// Leaves the queue. Returns the assignment if one came at the last moment.
    fn leave(&mut self, pool: &mut WaitingPool) -> Option<Assignment> {
        pool.withdraw(&self.place);
        self.answer.try_recv().ok()
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.endpoint.with_pool(|pool, _| {
            if let Some(unwanted) = self.leave(pool) {
                pool.release(&unwanted.worker.id, self.ticket);
            }
        });
    }
}

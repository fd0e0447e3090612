//! The life of a request at the gateway, from its key's limits to its outcome.
//!
//! Every request is charged to its key, that is, counted against the API key's limits. If need be
//! it then waits in its endpoint's queue for a slot on a worker. For a call to `/route/` that is
//! all: the client gets a ticket for the slot. In the proxy the gateway makes an attempt on the
//! worker, and may make another on a different worker if that one fails before its first output.

mod attempt;
mod queue;
#[cfg(test)]
mod tests;
mod tickets;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use http::HeaderMap;
use tokio::time::sleep;

use self::attempt::{Attempt, AttemptResult};
pub use self::{attempt::ProxyRequest, tickets::TicketIssuer};
use super::{
    endpoints::{Endpoint, Endpoints},
    keys::{ApiKeys, QuotaGuard},
    workers::{Registry, ReportThrottle},
};
use crate::{
    config::KeyConfig,
    engine::Reply,
    http::request::Caller,
    limits::OpenRequestCounts,
    protocol::{
        error::{ApiError, Cause},
        ids::{TicketId, WorkerId},
        route::{QueueOptions, RouteRequest, Ticket},
    },
    request::{Flow, RequestInfo},
    routing::{Assignment, SlotRequest, TICK},
};

/// A retry may wait this long for a slot, even if the failed attempt used up the request's time. If
/// the request's own maximum wait is shorter, the retry gets that instead.
const RETRY_WAIT: Duration = Duration::from_secs(5);
/// A client may see a request end just before the gateway does. So a request that finds its key at
/// `max_concurrent` or `max_unused_tickets` waits up to this long before it is refused. Any gap
/// that [`ReportThrottle`] puts between sidecars' reports is added.
const CONCURRENCY_GRACE: Duration = Duration::from_millis(100);
/// How often the key's open requests are counted again during [`CONCURRENCY_GRACE`].
const CONCURRENCY_RECHECK: Duration = Duration::from_millis(10);

/// Gets requests their workers.
pub struct Dispatcher {
    /// This gateway's id, which each request carries as its issuer.
    gateway_id: Arc<str>,
    tickets: TicketIssuer,
    api_keys: Arc<ApiKeys>,
    endpoints: Arc<Endpoints>,
    registry: Arc<Registry>,
    throttle: Arc<ReportThrottle>,
    is_stopping: AtomicBool,
}

/// A call to `/route/` by a valid key, for an endpoint that the key may use.
pub struct RouteCall<'a> {
    pub endpoint: &'a Endpoint,
    pub key: &'a KeyConfig,
    pub request: &'a RouteRequest,
    pub headers: &'a HeaderMap,
    pub caller: &'a Caller,
}

/// Whether a call that gets no worker counts toward its key's `requests_per_minute`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnRefusal {
    Charge,
    /// The caller polls until it gets a worker, and all its calls count as one request.
    Refund,
}

impl Dispatcher {
    pub fn new(
        gateway_id: Arc<str>,
        tickets: TicketIssuer,
        api_keys: Arc<ApiKeys>,
        endpoints: Arc<Endpoints>,
        registry: Arc<Registry>,
        throttle: Arc<ReportThrottle>,
    ) -> Self {
        Self {
            gateway_id,
            tickets,
            api_keys,
            endpoints,
            registry,
            throttle,
            is_stopping: AtomicBool::new(false),
        }
    }

    /// Refuses new calls to `/route/` and the proxy from now on. Open requests go on, and the relay
    /// still takes the tickets that have been issued.
    pub fn stop(&self) {
        self.is_stopping.store(true, Ordering::Relaxed);
    }

    /// Returns the refusal that new requests get, once the gateway is stopping.
    pub fn check_serving(&self) -> Result<(), ApiError> {
        if self.is_stopping.load(Ordering::Relaxed) {
            let refusal = Cause::NoRoom.because("this gateway is shutting down; try again");
            return Err(refusal.retry_after(TICK));
        }
        Ok(())
    }

    /// Starts the description of a new request, with a new ticket id. `cost` is its expected output
    /// in tokens.
    pub fn new_request(&self, key: &KeyConfig, flow: Flow, cost: u32) -> RequestInfo {
        let ticket = TicketId(rand::random());
        RequestInfo::new(
            ticket,
            key.name.clone(),
            self.gateway_id.clone(),
            flow,
            cost,
        )
    }

    /// Makes the request for a slot that a call to `/route/` stands for.
    pub fn slot_request_for(&self, call: &RouteCall) -> SlotRequest {
        let info = self.new_request(call.key, Flow::Ticket, call.request.cost);
        slot_request(info, call.endpoint, call.key, call.request.queue_options)
    }

    /// Charges a call to `/route/` to its key, and waits for a slot for it. If the call names a
    /// prompt prefix, that and an assumed prompt length are added to `request`. Follow this with
    /// [`Self::issue_ticket`].
    pub async fn reserve(
        &self,
        call: &RouteCall<'_>,
        request: &mut SlotRequest,
        on_refusal: OnRefusal,
    ) -> Result<Assignment, ApiError> {
        let endpoint = call.endpoint;
        let request_id = call.caller.request_id();
        let mut charge = self.charge_key(request).await?;
        if let Some(prefix_name) = &call.request.prefix {
            endpoint.read_pool(|pool, _| pool.set_named_prefix(request, prefix_name));
        }
        let result = queue::wait_for_slot(endpoint, request, request_id).await;
        if result.is_err() && on_refusal == OnRefusal::Refund {
            charge.refund_request();
        }
        let assignment = result?;
        charge.commit();
        tracing::info!(
            request_id,
            endpoint = &*endpoint.name,
            key = &*call.key.name,
            worker = assignment.worker.id.as_str(),
            ticket = %request.info.ticket,
            "routed"
        );
        Ok(assignment)
    }

    /// Makes the ticket for a slot that [`Self::reserve`] has returned.
    pub fn issue_ticket(
        &self,
        call: &RouteCall,
        request: &RequestInfo,
        assignment: &Assignment,
    ) -> Ticket {
        // A reload may have changed `public_url` while the call waited, so the config is read now.
        let config = &self.endpoints.snapshot().config;
        self.tickets
            .issue(call.endpoint, request, assignment, config, call.headers)
    }

    /// Runs a request on one worker after another, until one answers without a fault of its own.
    ///
    /// The attempts end early when the endpoint's `retries` or its retry budget are used up, or no
    /// other worker has a slot in time. The result is then the last worker's failure as it came.
    pub async fn proxy(
        &self,
        endpoint: &Arc<Endpoint>,
        mut request: ProxyRequest,
    ) -> Result<Reply, ApiError> {
        let request_id = request.caller.request_id();
        let mut charge = self.charge_key(&request.slot).await?;
        let mut worker = queue::wait_for_slot(endpoint, &request.slot, request_id)
            .await?
            .worker;
        charge.commit();
        endpoint.retry_budget.lock().record_request(Instant::now());

        let max_wait = request.slot.deadline - request.slot.arrived;
        loop {
            let attempt = Attempt::new(endpoint, &worker.id, request.slot.info.ticket, charge);
            let failed = match attempt.run(&request, &self.registry, &self.tickets).await {
                AttemptResult::Final(answer) => return answer,
                AttemptResult::WorkerFailed(failed) => failed,
            };
            charge = failed.charge;

            request.slot.tried.push(worker.id);
            if !spend_retry(endpoint, &request.slot.tried) {
                return failed.answer;
            }
            let retry_deadline = Instant::now() + RETRY_WAIT.min(max_wait);
            request.slot.deadline = request.slot.deadline.max(retry_deadline);
            match queue::wait_for_slot(endpoint, &request.slot, request_id).await {
                Ok(assignment) => worker = assignment.worker,
                Err(_) => return failed.answer,
            }
        }
    }

    /// Counts a request against its key's limits. This refuses the request if the key is over a
    /// limit, or the gateway is stopping.
    async fn charge_key(&self, request: &SlotRequest) -> Result<QuotaGuard, ApiError> {
        self.check_serving()?;
        let key = &request.info.key;
        loop {
            let exceeded = match self
                .api_keys
                .charge(&request.info, || self.open_requests_of(key))
            {
                Ok(charge) => return Ok(charge),
                Err(exceeded) => exceeded,
            };
            // While the gateway slows the sidecars' reports, it hears of a finished request that
            // much later.
            let grace_end = request.arrived + CONCURRENCY_GRACE + self.throttle.gap();
            let is_concurrency_limit = exceeded.retry_after.is_none();
            if !is_concurrency_limit || Instant::now() >= grace_end {
                let refusal = Cause::OverLimit.because(format!(
                    "key `{key}` is at its {} of {}; try again later, or raise it",
                    exceeded.limit, exceeded.value
                ));
                return Err(refusal.retry_after(exceeded.retry_after.unwrap_or(CONCURRENCY_GRACE)));
            }
            sleep(CONCURRENCY_RECHECK).await;
        }
    }

    /// Counts a key's open requests. This locks one pool at a time, and only the pools of the
    /// endpoints that the key may use.
    fn open_requests_of(&self, key_name: &str) -> OpenRequestCounts {
        let key = self.api_keys.active_key(key_name);
        let snapshot = self.endpoints.snapshot();
        snapshot
            .endpoints
            .values()
            .filter(|endpoint| key.as_ref().is_none_or(|key| key.may_use(&endpoint.name)))
            .map(|endpoint| endpoint.read_pool(|pool, _| pool.open_requests_of(key_name)))
            .fold(OpenRequestCounts::default(), OpenRequestCounts::plus)
    }
}

/// Makes a request for a slot. The wait that the client asks for is capped at its endpoint's
/// `max_queue_time`, and the priority at its key's. Those are also the defaults.
pub fn slot_request(
    info: RequestInfo,
    endpoint: &Endpoint,
    key: &KeyConfig,
    options: QueueOptions,
) -> SlotRequest {
    let max_queue_time = endpoint.settings().limits.max_queue_time;
    let max_wait = options
        .max_wait
        .map_or(max_queue_time, |asked| asked.min(max_queue_time));
    let max_priority = key.settings.priority;
    SlotRequest {
        priority: options
            .priority
            .map_or(max_priority, |asked| asked.min(max_priority)),
        ..SlotRequest::new(info, Instant::now(), max_wait)
    }
}

/// Decides whether a request that has failed on the `tried` workers gets another attempt, and if so
/// takes it out of the endpoint's retry budget, which keeps retries to a share of recent requests.
fn spend_retry(endpoint: &Endpoint, tried: &[WorkerId]) -> bool {
    if tried.len() > endpoint.settings().retries as usize
        || !endpoint.read_pool(|pool, _| pool.has_ready_worker_except(tried))
    {
        return false;
    }
    let is_within_budget = endpoint.retry_budget.lock().try_spend(Instant::now());
    if is_within_budget {
        endpoint.counters.record_retry();
    } else {
        endpoint.counters.record_retry_over_budget();
    }
    is_within_budget
}

//! The life of a request at the gateway, from its key's limits to its outcome.
//!
//! Every request is charged to its key, that is, counted against the API key's limits and budgets. If need be
//! it then waits in its endpoint's queue for a slot on a worker. For a call to `/route/` that is
//! all: the client gets a ticket for the slot. In the proxy the gateway makes an attempt on the
//! worker, and may make another on a different worker if that one fails before its first output.
//! A stream that breaks off later is resumed on another worker, where that can be done faithfully.

mod attempt;
mod auxiliary;
mod budget;
mod proxy;
mod queue;
mod request_size;
mod resume;
#[cfg(test)]
mod tests;
mod tickets;
mod tracker;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use http::HeaderMap;
use parking_lot::Mutex;
use tokio::time::sleep;

pub use self::{attempt::ProxyRequest, tickets::TicketIssuer};
use self::{
    budget::BudgetWaiters,
    resume::ResumeMemory,
    tracker::{Tracker, Wait},
};
use super::{
    endpoints::{Endpoint, Endpoints},
    keys::{ApiKeys, QuotaGuard},
    requests::TicketLife,
    workers::{Registry, ReportThrottle},
};
use crate::{
    config::KeyConfig,
    dialect::responses,
    http::request::Caller,
    json::Object,
    limits::{AuxiliaryCalls, LimitExceeded, OpenRequestCounts, REVOCATION_DELAY},
    protocol::{
        error::{ApiError, Cause},
        ids::{TicketId, WorkerId},
        route::{QueueOptions, RouteRequest, Ticket},
    },
    request::{Flow, RequestInfo},
    routing::{Assignment, SlotRequest, TICK},
};

/// A client may see a request end just before the gateway does. So a request that finds its key at
/// `max_concurrent` or `max_unused_tickets`, or names an unknown response, waits up to this long
/// before it is refused. Any gap that [`ReportThrottle`] puts between sidecars' reports is added.
const REPORT_GRACE: Duration = Duration::from_millis(100);
/// How often such a request is checked again during [`REPORT_GRACE`].
const REPORT_RECHECK: Duration = Duration::from_millis(10);

/// Gets requests their workers.
pub struct Dispatcher {
    /// This gateway's id, which each request carries as its issuer.
    gateway_id: Arc<str>,
    tickets: TicketIssuer,
    api_keys: Arc<ApiKeys>,
    endpoints: Arc<Endpoints>,
    registry: Arc<Registry>,
    throttle: Arc<ReportThrottle>,
    auxiliary_calls: Mutex<AuxiliaryCalls>,
    budget_waiters: BudgetWaiters,
    resume_memory: Arc<ResumeMemory>,
    is_stopping: AtomicBool,
}

/// A call to `/route/` by a valid key, for an endpoint that the key may use.
pub struct RouteCall<'a> {
    /// The endpoint that serves the call, which a split may have chosen.
    pub endpoint: &'a Arc<Endpoint>,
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
            auxiliary_calls: Mutex::default(),
            budget_waiters: BudgetWaiters::default(),
            resume_memory: Arc::default(),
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
        let tracker = Tracker::new(endpoint, request, call.caller);
        let mut charge = self.admit(&tracker, request, None).await?;
        if let Some(prefix_name) = &call.request.prefix {
            endpoint.read_pool(|pool, _| pool.set_named_prefix(request, prefix_name));
        }
        let result = queue::wait_for_slot(&tracker, request, None).await;
        if result.is_err() && on_refusal == OnRefusal::Refund {
            charge.refund_request();
        }
        let assignment = result?;
        charge.commit();
        let now = Instant::now();
        let (hold, ttl) = {
            let settings = endpoint.settings();
            (settings.scheduling.ticket_hold, settings.limits.ticket_ttl)
        };
        tracker.await_ticket(TicketLife {
            // The ticket has to be known as lapsed by the time that the pool frees its slot.
            lapses_at: now + hold.saturating_sub(TICK),
            expires_at: now + ttl,
            is_relayed: assignment.worker.relayed,
        });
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
        let snapshot = self.endpoints.snapshot();
        let asked = snapshot.endpoints.get(call.request.endpoint.as_str());
        let asked = asked.map(|endpoint| endpoint.name.clone());
        let split_from = asked.filter(|name| *name != call.endpoint.name);
        let config = &snapshot.config;
        self.tickets
            .issue(call, split_from, request, assignment, config)
    }

    /// Finds which of `endpoints` has the stored response `id`, if `key` made it. Also returns the
    /// worker that has it, unless that is gone or leaving. Any other worker may then be asked,
    /// since the engine may have only got a new sidecar, or may share its store.
    pub async fn locate_response<'a>(
        &self,
        endpoints: &[&'a Arc<Endpoint>],
        key: &str,
        id: &str,
    ) -> Result<(&'a Arc<Endpoint>, Option<WorkerId>), ApiError> {
        // The report that tells of a response from another gateway may be on its way.
        let grace_end = Instant::now() + REPORT_GRACE + self.throttle.gap();
        loop {
            for &endpoint in endpoints {
                if let Some(worker) = endpoint.responses.worker_of(key, id) {
                    let is_staying = endpoint.read_pool(|pool, _| pool.is_staying(&worker));
                    return Ok((endpoint, is_staying.then_some(worker)));
                }
            }
            if Instant::now() >= grace_end {
                return Err(responses::not_found(id));
            }
            sleep(REPORT_RECHECK).await;
        }
    }

    /// Counts a request against its budgets and its key's limits. This refuses the request if it is
    /// over one of them, or the gateway is stopping. `body` is that of a proxied request.
    async fn admit(
        &self,
        tracker: &Tracker,
        request: &SlotRequest,
        body: Option<&Object>,
    ) -> Result<QuotaGuard, ApiError> {
        let wait = Wait::begin(tracker);
        let charge = async {
            self.check_serving()?;
            self.hold_budgets(tracker, request, body).await?;
            let charge = self.charge_key(request).await?;
            if !self.wait_for_revocations(&request.info.key).await {
                return Ok(charge);
            }
            // The key may have used a revoked ticket before its sidecar heard of that.
            charge.refund_request();
            drop(charge);
            self.charge_key(request).await
        };
        let charge = charge.await;
        wait.end();
        charge.inspect_err(|refusal| tracker.record_refusal(refusal))
    }

    /// Waits until the sidecars know of the tickets that were revoked to make room for `key`. Returns
    /// whether there were any.
    async fn wait_for_revocations(&self, key: &str) -> bool {
        let lapsed = &self.api_keys.lapsed_tickets;
        let overdue_at = Instant::now() + REVOCATION_DELAY;
        let mut has_waited = false;
        while lapsed.lock().is_revocation_pending(key, Instant::now())
            && Instant::now() < overdue_at
        {
            has_waited = true;
            sleep(REPORT_RECHECK).await;
        }
        if has_waited {
            // The answer to the report has yet to reach the sidecar.
            sleep(REPORT_GRACE).await;
        }
        has_waited
    }

    /// Counts a request against its key's limits, or refuses it.
    async fn charge_key(&self, request: &SlotRequest) -> Result<QuotaGuard, ApiError> {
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
            let grace_end = request.arrived + REPORT_GRACE + self.throttle.gap();
            let is_concurrency_limit = exceeded.retry_after.is_none();
            if !is_concurrency_limit || Instant::now() >= grace_end {
                return Err(over_limit(key, &exceeded));
            }
            sleep(REPORT_RECHECK).await;
        }
    }

    /// Counts a key's open requests. This locks one pool at a time, and only the pools of the
    /// endpoints that the key may use or be sent to.
    fn open_requests_of(&self, key_name: &str) -> OpenRequestCounts {
        let key = self.api_keys.active_key(key_name);
        let snapshot = self.endpoints.snapshot();
        snapshot
            .endpoints
            .values()
            .filter(|endpoint| {
                key.as_ref().is_none_or(|key| key.may_use(&endpoint.name))
                    || snapshot.split_targets.contains(&endpoint.name)
            })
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

fn over_limit(key: &str, exceeded: &LimitExceeded) -> ApiError {
    let refusal = Cause::OverLimit.because(format!(
        "key `{key}` is at its {} of {}; try again later, or raise it",
        exceeded.limit, exceeded.value
    ));
    refusal.retry_after(exceeded.retry_after.unwrap_or(REPORT_GRACE))
}

//! The life of a request at the gateway, from its key's limits to its outcome.
//!
//! Every request is charged to its key, that is, counted against the API key's limits and budgets. If need be
//! it then waits in its endpoint's queue for a slot on a worker. For a call to `/route/` that is
//! all: the client gets a ticket for the slot. In the proxy the gateway makes an attempt on the
//! worker, and may make another on a different worker if that one fails before its first output.
//! Either kind of request goes to a fallback if the endpoint's own pool cannot serve it.
//! A stream that breaks off later is resumed on another worker, where that can be done faithfully.

mod attempt;
mod auxiliary;
mod budget;
mod cap;
mod placement;
mod proxy;
mod queue;
mod request_size;
mod resume;
mod retry;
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

pub use self::{attempt::ProxyRequest, placement::PlacedSlot, tickets::TicketIssuer};
use self::{
    budget::BudgetWaiters,
    cap::FallbackCaps,
    resume::ResumeMemory,
    retry::surely_needed_context,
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
    limits::{AuxiliaryCalls, LimitExceeded, OpenRequestCounts, REVOCATION_DELAY},
    protocol::{
        error::{ApiError, Cause},
        ids::{TicketId, WorkerId},
        route::{DEFAULT_COST, QueueOptions, RouteRequest, Ticket},
        service::DEFAULT_SERVICE_COST,
    },
    request::{Flow, RequestInfo, body::RequestBody},
    routing::{Needs, SlotRequest, TICK},
    store::Store,
    text::excerpt,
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
    pub caps: FallbackCaps,
    is_stopping: AtomicBool,
}

/// A call to `/route/` by a valid key, for an endpoint that the key may use.
pub struct RouteCall<'a> {
    /// The endpoint that serves the call, which a split may have chosen.
    pub endpoint: &'a Arc<Endpoint>,
    /// The endpoint that the client has asked for.
    pub asked_endpoint: &'a Endpoint,
    /// The name that the client has asked for, and will probably use as its request's `model`.
    pub asked_name: &'a str,
    /// The model that this stands for, or `None` for the endpoint's usual one.
    pub model: Option<Arc<str>>,
    /// Whether the client has asked for a ticket that opens no other model.
    pub opens_only_model: bool,
    /// The worker that a follow-up call to an HTTP service is for.
    pub worker: Option<WorkerId>,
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
        store: Option<Store>,
    ) -> Self {
        Self {
            caps: FallbackCaps::new(store, endpoints.clone(), api_keys.clone()),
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
        let default_cost = match call.endpoint.settings().limits.service {
            Some(_) => DEFAULT_SERVICE_COST,
            None => DEFAULT_COST,
        };
        let cost = call.request.cost.unwrap_or(default_cost);
        let info = self.new_request(call.key, Flow::Ticket, cost);
        let stated_prompt = call.request.prompt_tokens;
        SlotRequest {
            needs: Needs {
                model: call.model.clone(),
                likely_context: stated_prompt.map_or(0, |tokens| tokens.saturating_add(cost)),
                ..Needs::default()
            },
            required_worker: call.worker.clone(),
            ..slot_request(info, call.endpoint, call.key, call.request.queue_options)
        }
    }

    /// Charges a call to `/route/` to its key, and waits for a slot for it. If the call names a
    /// prompt prefix, that and an assumed prompt length are added to `request`. Follow this with
    /// [`Self::issue_ticket`].
    pub async fn reserve(
        &self,
        call: &RouteCall<'_>,
        request: &mut SlotRequest,
        on_refusal: OnRefusal,
    ) -> Result<PlacedSlot, ApiError> {
        let endpoint = call.endpoint;
        let request_id = call.caller.request_id();
        let mut tracker = Tracker::new(endpoint, request, call.caller);
        self.check_needs(endpoint, &tracker, request)?;
        let mut charge = self.admit(&tracker, request, None).await?;
        if let Some(prefix_name) = &call.request.prefix {
            endpoint.read_pool(|pool, _| pool.set_named_prefix(request, prefix_name));
        }
        let mut choices = self.pool_choices(endpoint, request);
        let result = self
            .place(&mut tracker, &mut choices, request, None, None)
            .await;
        if result.is_err() && on_refusal == OnRefusal::Refund {
            charge.refund_request();
        }
        let placement = result?;
        let PlacedSlot {
            endpoint,
            assignment,
            ..
        } = &placement;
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
        Ok(placement)
    }

    /// Makes the ticket for a slot that [`Self::reserve`] has returned.
    pub fn issue_ticket(
        &self,
        call: &RouteCall,
        request: &RequestInfo,
        placement: &PlacedSlot,
    ) -> Ticket {
        // A reload may have changed `public_url` while the call waited, so the config is read now.
        let snapshot = self.endpoints.snapshot();
        self.tickets
            .issue(call, request, placement, &snapshot.config)
    }

    /// Finds the pool of the worker that a follow-up call to the HTTP service `endpoint` names.
    pub fn locate_worker(
        &self,
        endpoint: &Arc<Endpoint>,
        key: &KeyConfig,
        id: &str,
    ) -> Result<(Arc<Endpoint>, WorkerId), ApiError> {
        let snapshot = self.endpoints.snapshot();
        let pools = snapshot.with_linked_pools(vec![endpoint], key);
        let worker = self.registry.get(id).filter(|worker| {
            let pool = &worker.endpoint;
            pools.iter().any(|other| Arc::ptr_eq(other, pool))
                && pool.read_pool(|pool, _| pool.is_staying(&worker.spec.id))
        });
        let worker = worker.ok_or_else(|| {
            Cause::NotFound.because(format!(
                "`{}` has no worker `{}`, or that worker is leaving; start again without naming one",
                endpoint.name,
                excerpt(id, 64)
            ))
        })?;
        Ok((worker.endpoint.clone(), worker.spec.id.clone()))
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

    /// Refuses a request for a model that has been unloaded. If no running worker can hold the request
    /// and a group could, this asks for that group, and makes the request wait for it.
    fn check_needs(
        &self,
        endpoint: &Endpoint,
        tracker: &Tracker,
        request: &mut SlotRequest,
    ) -> Result<(), ApiError> {
        let model = request.needs.model.as_deref();
        if let Some(model) = model
            && endpoint.read_pool(|pool, _| pool.has_unloaded(model))
        {
            let hint = match self.api_keys.active_key(&request.info.key) {
                Some(key) => self.endpoints.snapshot().suggest_other_names(model, &key),
                None => "ask for another model".into(),
            };
            let refusal = Cause::ModelNotFound.because(format!(
                "no worker of `{}` has `{model}` any more; {hint}",
                endpoint.name
            ));
            tracker.record_refusal(&refusal);
            return Err(refusal);
        }
        let tokens = surely_needed_context(request);
        if tokens == 0 || endpoint.settings().scaling.groups.is_empty() {
            return Ok(());
        }
        let (is_too_long, has_ready_worker) = endpoint
            .read_pool(|pool, _| (pool.is_too_long(model, tokens), pool.has_ready_worker()));
        // A pool at zero asks too, so that the first worker that it starts is large enough.
        if is_too_long || !has_ready_worker {
            let is_coming = endpoint.scaling.ask_for_context(tokens, Instant::now());
            if is_coming && is_too_long {
                request.needs.min_context = tokens;
            }
        }
        Ok(())
    }

    /// Counts a request against its budgets and its key's limits. This refuses the request if it is
    /// over one of them, or the gateway is stopping. `body` is that of a proxied request.
    async fn admit(
        &self,
        tracker: &Tracker,
        request: &SlotRequest,
        body: Option<&RequestBody>,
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
            .pools()
            .filter(|endpoint| {
                key.as_ref().is_none_or(|key| key.may_use(&endpoint.name))
                    || snapshot.linked_endpoints.contains(&endpoint.name)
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

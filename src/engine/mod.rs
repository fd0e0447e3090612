//! The engine driver, which stands in front of one inference engine. It holds requests to the
//! engine's stated slots, forwards them, meters their replies and probes the engine's health.
//!
//! A sidecar runs one [`EngineDriver`]. A gateway runs one for each bare engine (an engine with no
//! sidecar) and each of Vast's PyWorkers, and reads its reports as it would a sidecar's. What is
//! specific to a kind of engine is in `dialect`, and not here.
//!
//! The driver's *journal* is its record of the open and finished requests, from which reports are
//! made. To *meter* a reply is to count its tokens and time it for the journal.
//!
//! A request passes through these files:
//!
//! 1. `auth` checks its ticket, unless the gateway's proxy hands it straight to one of that
//!    gateway's own drivers.
//! 2. `forward` has `dialect` plan what to send. `auxiliary` takes over a call that generates
//!    nothing, and such a call needs no slot.
//! 3. `runner` leads it through the next steps. `slot_guard` waits for a slot, and holds it until
//!    the reply ends.
//! 4. `exchange` sends the request through `client`, and meters the reply.
//! 5. `passthrough`, `translate`, `background` or `service` makes the [`Reply`] for the client.
//! 6. A [`Responder`] turns that into HTTP.
//!
//! In the background, `monitor` probes the engine, `gauges` reads its metrics and `models` follows
//! its list of models. `trial` sends
//! one-token requests that show whether the engine still generates. A [`Reporter`] makes the
//! reports for one gateway.
//!
//! # Lock order
//!
//! The driver has one lock, `EngineDriver::state`, and it is innermost: a caller may hold locks of
//! its own, and the driver takes no other lock while it holds this one. It is never held across an
//! `await`, and `changed` is signalled only after it is released.

mod auth;
mod auxiliary;
mod background;
mod client;
mod examine;
mod exchange;
mod external;
mod forward;
mod gauges;
mod hidden_error;
mod models;
mod monitor;
mod passthrough;
mod reply;
mod reporter;
mod respond;
mod runner;
mod service;
mod sidecar_reply;
mod slot_guard;
mod streaming_body;
mod task;
mod translate;
mod trial;

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::{Duration, Instant},
};

use http::StatusCode;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot, watch};

pub use self::{
    auth::{AuthorizedRequest, TicketAuth, check_route, read_worker_body, ticketed_body_type},
    client::{EngineClient, ProbeError},
    reply::{Chunks, Reply, ReplyBody},
    reporter::Reporter,
    respond::Responder,
    sidecar_reply::pass_unmetered,
    streaming_body::BodyFormat,
};
use crate::{
    dialect::EngineIdentity,
    limits::{AuxiliaryCalls, ResponseIndex},
    protocol::{
        control::EndpointLimits,
        error::{ApiError, Cause},
        status::{Condition, EngineInfo, WorkerState},
    },
    request::RequestInfo,
    routing::Health,
    slots::{Journal, LoadedModels, RequestEnd, SlotEstimator},
    transport::Transport,
};

/// The least time between two warnings about failed requests. An engine that dies fails all its
/// requests at once, and a warning for each would bury the engine's own last lines in the log.
const MIN_WARNING_INTERVAL: Duration = Duration::from_secs(1);
/// The `Retry-After` of a request that is refused because the worker is starting or stopping.
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// The most times that one request is sent again because an engine was full.
pub const MAX_RESENDS: u32 = 64;
/// The most stored responses whose owner a worker remembers, for requests with a ticket.
const MAX_STORED_RESPONSES: usize = 10_000;

/// Tells whether a refusal with this status is worth waiting out. An engine that says it is full
/// will have room later, whoever has filled it. A 429 may instead be a quota that lasts, so it
/// counts only if the engine has had other requests from usher.
pub fn is_worth_waiting_out(status: StatusCode, has_had_other_requests: bool) -> bool {
    status != StatusCode::TOO_MANY_REQUESTS || has_had_other_requests
}

/// Returns the pause before a request that a full engine has refused is sent again. It doubles from
/// 25 ms, the time in which a worker usually reports its lowered slots, up to 800 ms.
pub fn resend_pause(earlier_resends: u32) -> Duration {
    Duration::from_millis(25 << earlier_resends.min(5))
}

/// Runs requests on one engine, and keeps track of its health and its load.
pub struct EngineDriver {
    client: EngineClient,
    /// The name of the endpoint that the engine serves.
    endpoint: Arc<str>,
    state: Mutex<State>,
    /// Signalled on each change that is worth an early report. The progress of a reply's tokens is
    /// not such a change, and waits for the next report.
    changed: watch::Sender<()>,
    is_trial_running: AtomicBool,
    /// Whether the engine's models have changed, so that the next probe has to identify it again.
    is_identity_stale: AtomicBool,
    /// Wakes the monitor for an early probe.
    probe_requested: Notify,
}

/// All that the driver's lock protects.
struct State {
    /// The open and finished requests. A request that waits for a slot is woken through its sender.
    journal: Journal<oneshot::Sender<()>>,
    health: Health,
    /// What the engine was last identified as, or `None` until it has answered once.
    identity: Option<Arc<EngineIdentity>>,
    limits: EndpointLimits,
    phase: DriverPhase,
    /// The number of reports made so far. All reporters share this count, because one may take over
    /// reporting to a gateway from another.
    report_count: u64,
    /// The most requests that ran at once since the engine's gauges were last read.
    peak_running: u32,
    /// The requests that the engine has, but that did not come through this driver.
    foreign_requests: u32,
    /// An estimate of the slots, for an engine that does not state them. It goes into the reports,
    /// but the driver does not enforce it.
    slot_estimator: SlotEstimator,
    /// What clients' requests have shown of the kinds of work that the engine can do.
    known_tasks: task::KnownTasks,
    /// Whether the engine's metrics say that it has put its model aside.
    is_asleep: bool,
    /// When the engine's gauges last showed that it had made tokens, and then had no request left.
    emptied_at: Option<Instant>,
    /// The models that are ready, if the engine loads them on demand.
    loaded_models: LoadedModels,
    /// The engine's models as they are reported.
    models: models::ReportedModels,
    /// The responses that the engine may have stored, by the key that made each. Each has the
    /// tokens of its whole conversation, or 0 until it has ended.
    responses: ResponseIndex<u32>,
    /// The open auxiliary calls that came with a ticket. A gateway counts the proxied ones.
    auxiliary_calls: AuxiliaryCalls,
    /// When a failed request was last logged as a warning.
    last_warning_at: Option<Instant>,
}

/// How far a driver has got in shutting down.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DriverPhase {
    Serving,
    /// Reports tell the gateways to issue no more tickets, but those already issued are accepted.
    Draining,
    /// New requests are refused, and the open ones run to their end.
    Closed,
}

impl EngineDriver {
    /// Makes a driver that refuses requests until [`Self::monitor`] has identified the engine.
    pub fn new(client: EngineClient, endpoint: Arc<str>, limits: EndpointLimits) -> Arc<Self> {
        let settings = client.settings();
        let state = State {
            journal: Journal::new(settings.max_waiting, Instant::now()),
            health: Health::starting(format!(
                "the engine at {} has not answered yet",
                settings.url
            )),
            identity: None,
            limits,
            phase: DriverPhase::Serving,
            report_count: 0,
            peak_running: 0,
            foreign_requests: 0,
            slot_estimator: SlotEstimator::default(),
            known_tasks: task::KnownTasks::default(),
            is_asleep: false,
            emptied_at: None,
            loaded_models: LoadedModels::default(),
            models: models::ReportedModels::default(),
            responses: ResponseIndex::new(MAX_STORED_RESPONSES),
            auxiliary_calls: AuxiliaryCalls::default(),
            last_warning_at: None,
        };
        Arc::new(Self {
            client,
            endpoint,
            state: Mutex::new(state),
            changed: watch::Sender::new(()),
            is_trial_running: AtomicBool::new(false),
            is_identity_stale: AtomicBool::new(false),
            probe_requested: Notify::new(),
        })
    }

    /// Returns the transport by which the engine is reached.
    pub fn transport(&self) -> &Arc<dyn Transport> {
        self.client.transport()
    }

    /// Returns the worker's state and the reason for it, as a report would give them.
    pub fn condition(&self) -> Condition {
        self.state.lock().condition()
    }

    /// Returns the engine's slots, if the engine or its settings state them.
    pub fn slots(&self) -> Option<u32> {
        self.state.lock().identity.as_ref()?.slots
    }

    /// Returns the endpoint's limits that the driver follows.
    pub fn limits(&self) -> EndpointLimits {
        self.state.lock().limits.clone()
    }

    /// Replaces the endpoint's limits, and has the engine probed soon. If the limits name another
    /// backend, the worker is reported as starting until the engine has been identified again.
    pub fn set_limits(&self, limits: EndpointLimits) {
        self.update(|state| {
            if !state.limits.has_backend_of(&limits) {
                state.health = Health::starting(
                    "the engine is being looked at again, with the endpoint's backend",
                );
            }
            state.limits = limits;
        });
        self.probe_soon();
    }

    /// Asks the monitor to probe the engine before the usual interval is over.
    pub fn probe_soon(&self) {
        self.probe_requested.notify_one();
    }

    /// Makes every reporter's next report due, for a change that happened outside the driver.
    pub fn request_reports(&self) {
        self.changed.send_replace(());
    }

    pub fn set_phase(&self, phase: DriverPhase) {
        self.update(|state| state.phase = phase);
    }

    /// Has the worker reported as unhealthy at once, without waiting for probes to fail.
    pub fn mark_engine_exited(&self, reason: String) {
        self.update(|state| state.health.mark_unhealthy(reason));
    }

    /// Returns the number of requests that are running or waiting for a slot.
    pub fn open_requests(&self) -> usize {
        self.state.lock().journal.open_count()
    }

    /// Waits until no request is open.
    pub async fn wait_until_idle(&self) {
        let mut changes = self.changed.subscribe();
        while self.open_requests() > 0 && changes.changed().await.is_ok() {}
    }

    /// Reports a request that has ended without taking a slot.
    fn record_unadmitted(&self, info: &RequestInfo, ending: impl Into<RequestEnd>) {
        let entry = self.journal_entry(info);
        self.update(|state| state.journal.record_unadmitted(entry, ending));
    }

    /// Returns the engine's identity, or the refusal for a client if the driver accepts no
    /// requests.
    fn identity_if_accepting(&self) -> Result<Arc<EngineIdentity>, ApiError> {
        let state = self.state.lock();
        let refusal = if state.phase == DriverPhase::Closed {
            Cause::WorkerBusy.because("this worker is shutting down; ask /route/ for another")
        } else if let Some(identity) = &state.identity {
            return Ok(identity.clone());
        } else {
            Cause::NoWorkers.because("this worker's engine is still starting; try again shortly")
        };
        Err(refusal.retry_after(RETRY_AFTER))
    }

    /// Changes the state, gives any slots that have come free to waiting requests, and makes a
    /// report due.
    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        while let Some(waiter) = state.journal.start_next(Instant::now()) {
            // This fails if the request has just left. Its guard then gives the slot back.
            let _ = waiter.send(());
        }
        state.peak_running = state.peak_running.max(state.journal.running());
        drop(state);
        self.changed.send_replace(());
        result
    }

    /// Hands out free slots and makes a report due, after a change that was made under the lock and
    /// not through [`Self::update`].
    fn publish_change(&self) {
        self.update(|_| ());
    }

    fn is_healthy(&self) -> bool {
        self.state.lock().health.condition().is_ready()
    }
}

impl State {
    fn condition(&self) -> Condition {
        match self.phase {
            DriverPhase::Serving if self.is_asleep && self.health.condition().is_ready() => {
                let reason = "the engine is asleep; wake it with POST /wake_up";
                Condition::new(WorkerState::Unhealthy, reason)
            }
            DriverPhase::Serving => self.health.condition().clone(),
            DriverPhase::Draining | DriverPhase::Closed => {
                Condition::new(WorkerState::Draining, "it was asked to stop")
            }
        }
    }

    /// Describes the engine with all that has been learned of it, once it has been identified.
    fn engine_info(&self, endpoint: &str) -> Option<EngineInfo> {
        let identity = self.identity.as_ref()?;
        let trusts_stated_slots =
            identity.slots.is_some() && !identity.quirks.may_run_fewer_than_slots;
        let estimated_slots = self.slot_estimator.slots().filter(|_| !trusts_stated_slots);
        // A gateway counts foreign requests against the slots, and the refusals' limit does not.
        let refusal_limit = self.journal.refusal_limit();
        let accepted = refusal_limit.map(|own| own.saturating_add(self.foreign_requests));
        let limits = [identity.slots, estimated_slots, accepted];
        Some(EngineInfo {
            slots: limits.into_iter().flatten().min(),
            max_model_len: identity
                .context_length
                .or_else(|| self.models.context_length_of(identity.model.as_deref()?)),
            ..identity.describe(endpoint)
        })
    }

    /// Tells whether a failed request may be logged as a warning, and if so, counts that warning.
    fn try_claim_warning(&mut self, now: Instant) -> bool {
        let is_due = self
            .last_warning_at
            .is_none_or(|at| now.duration_since(at) >= MIN_WARNING_INTERVAL);
        if is_due {
            self.last_warning_at = Some(now);
        }
        is_due
    }
}

//! Stands in front of one engine: holds requests to its slots, forwards them, meters them and watches its health.
//!
//! A sidecar runs one relay. A gateway runs one for each bare engine, and reads its reports like a sidecar's.

mod auth;
mod body;
mod call;
mod engine;
mod exchange;
mod external;
mod gauges;
mod lease;
mod monitor;
mod pass;
mod reporter;
mod translate;
mod trial;

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::{Duration, Instant},
};

use axum::response::Response;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot, watch};

pub use self::{
    auth::{AuthorizedRequest, TicketAuth},
    call::check_route,
    engine::{Engine, Identity, ProbeError},
    pass::pass_unread,
    reporter::Reporter,
};
use self::{call::EngineRequest, exchange::Exchange, lease::SlotGuard};
use crate::{
    dialect::EMBEDDINGS_PATH,
    http::request::Caller,
    protocol::{
        control::{EndpointLimits, Outcome},
        error::{ApiError, Cause},
        status::{Condition, WorkerState},
    },
    request::RequestKind,
    routing::Health,
    slots::{Entry, Journal, SlotGuess},
    transport::Transport,
};

const WARNING_GAP: Duration = Duration::from_secs(1);

pub struct EngineDriver {
    engine: Engine,
    endpoint: Arc<str>,
    state: Mutex<State>,
    /// Rung on every change that a report would show.
    changed: watch::Sender<()>,
    /// A trial is running.
    trying: AtomicBool,
    probe_now: Notify,
}

struct State {
    journal: Journal<oneshot::Sender<()>>,
    health: Health,
    identity: Option<Arc<Identity>>,
    terms: EndpointLimits,
    phase: Phase,
    /// One count for all reporters, since one may take over a gateway from another.
    reports: u64,
    /// The most requests that ran since the engine's gauges were read, and those that the gauges had beyond that.
    peak_running: u32,
    foreign: u32,
    slot_guess: SlotGuess,
    /// Whether all requests so far were for embeddings. Such an engine may be unable to write.
    only_embeds: Option<bool>,
    /// When a failed request was last logged as a warning.
    warned_at: Option<Instant>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Serving,
    /// Asks for no more tickets, but honours those that are on their way.
    Draining,
    /// Only finishes what it has.
    Closed,
}

impl EngineDriver {
    pub fn new(engine: Engine, endpoint: Arc<str>, terms: EndpointLimits) -> Arc<Self> {
        let settings = &engine.settings;
        let state = State {
            journal: Journal::new(settings.max_waiting, Instant::now()),
            health: Health::starting(format!(
                "the engine at {} has not answered yet",
                settings.url
            )),
            identity: None,
            terms,
            phase: Phase::Serving,
            reports: 0,
            peak_running: 0,
            foreign: 0,
            slot_guess: SlotGuess::default(),
            only_embeds: None,
            warned_at: None,
        };
        Arc::new(Self {
            engine,
            endpoint,
            state: Mutex::new(state),
            changed: watch::Sender::new(()),
            trying: AtomicBool::new(false),
            probe_now: Notify::new(),
        })
    }

    /// Runs a request that the door has let in. However it ends, its ticket appears in a report as finished.
    pub async fn forward(
        self: &Arc<Self>,
        entrant: AuthorizedRequest,
        caller: Caller,
    ) -> Result<Response, ApiError> {
        let AuthorizedRequest { info, body } = entrant;
        let (path, cost, proxied) = (&*info.route, info.cost, info.is_proxied());
        let entry = Entry::of(&info);
        let prepared = self.identity().and_then(|identity| {
            let call = EngineRequest::plan(&identity, &self.endpoint, &info, body?)?;
            Ok((identity, call))
        });
        let (identity, mut call) = prepared.inspect_err(|error| {
            self.change(|state| {
                state
                    .journal
                    .turn_away(entry.clone(), outcome_of(error.cause))
            });
        })?;
        if info.kind() == RequestKind::Client {
            *self.state.lock().only_embeds.get_or_insert(true) &= path == EMBEDDINGS_PATH;
        }
        let limit = if path == EMBEDDINGS_PATH {
            Some(1)
        } else {
            call.output_limit
        };
        let (output, bounded) = (limit.unwrap_or(cost), limit.is_some());
        let entry = Entry {
            prompt: call.prompt_estimate,
            output,
            bounded,
            streamed: call.stream,
            ..entry
        };
        let lease = SlotGuard::acquire(self, entry, caller).await?;
        let exchange = Exchange::open(lease, &identity, &mut call).await?;
        match call.translation {
            None => pass::respond(exchange, proxied).await,
            Some(translation) => translate::respond(exchange, translation, proxied).await,
        }
    }

    /// Returns the way by which the engine is reached.
    pub fn transport(&self) -> &Arc<dyn Transport> {
        self.engine.transport()
    }

    pub fn condition(&self) -> Condition {
        self.state.lock().condition()
    }

    pub fn slots(&self) -> Option<u32> {
        self.state.lock().identity.as_ref()?.slots
    }

    pub fn terms(&self) -> EndpointLimits {
        self.state.lock().terms
    }

    pub fn set_terms(&self, terms: EndpointLimits) {
        self.change(|state| {
            if std::mem::replace(&mut state.terms, terms).backend != terms.backend {
                state.health = Health::starting(
                    "the engine is being looked at again, with the endpoint's backend",
                );
            }
        });
        self.probe_now.notify_one();
    }

    /// For news that the relay itself does not have.
    pub fn call_for_reports(&self) {
        self.changed.send_replace(());
    }

    pub fn enter(&self, phase: Phase) {
        self.change(|state| state.phase = phase);
    }

    /// Takes the engine out of service without waiting for probes to fail.
    pub fn engine_exited(&self, reason: String) {
        self.change(|state| state.health.condemn(reason));
    }

    pub fn open_requests(&self) -> usize {
        self.state.lock().journal.open_count()
    }

    pub fn has_open_from(&self, issuer: &str) -> bool {
        self.state.lock().journal.has_open_from(issuer)
    }

    pub async fn idle(&self) {
        let mut changes = self.changed.subscribe();
        while self.open_requests() > 0 && changes.changed().await.is_ok() {}
    }

    fn identity(&self) -> Result<Arc<Identity>, ApiError> {
        let state = self.state.lock();
        let refusal = match &state.identity {
            _ if state.phase == Phase::Closed => {
                Cause::WorkerBusy.because("this worker is shutting down; ask /route/ for another")
            }
            Some(identity) => return Ok(identity.clone()),
            None => Cause::NoWorkers
                .because("this worker's engine is still starting; try again shortly"),
        };
        Err(refusal.retry_after(Duration::from_secs(1)))
    }

    /// Changes the state, hands any slot that is now free to a waiting request, and calls for a report.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        while let Some(waiter) = state.journal.promote(Instant::now()) {
            // If the request has just left, its lease is about to give the slot back.
            let _ = waiter.send(());
        }
        state.peak_running = state.peak_running.max(state.journal.running());
        drop(state);
        self.changed.send_replace(());
        result
    }
}

impl State {
    fn condition(&self) -> Condition {
        match self.phase {
            Phase::Serving => self.health.condition().clone(),
            Phase::Draining | Phase::Closed => {
                Condition::new(WorkerState::Draining, "it was asked to stop")
            }
        }
    }

    /// An engine that dies fails all its requests at once, and a warning for each would bury its last words.
    fn may_warn(&mut self, now: Instant) -> bool {
        let is_due = self
            .warned_at
            .is_none_or(|at| now.duration_since(at) >= WARNING_GAP);
        if is_due {
            self.warned_at = Some(now);
        }
        is_due
    }
}

fn outcome_of(cause: Cause) -> Outcome {
    match (cause, cause.status().as_u16()) {
        (Cause::NoRoom | Cause::NoWorkers, _) | (_, 429) => Outcome::Refused,
        // llama.cpp answers 501 to a request for what it was not started to do.
        (_, 400..=499 | 501) => Outcome::Invalid,
        _ => Outcome::Failed,
    }
}

//! A request's hold on one of the engine's slots.
//!
//! The response body owns the [`SlotGuard`], so the slot is given back whether the reply completes,
//! fails or is dropped by a client that hangs up. The guard also collects the request's token
//! counts for the journal (the worker's record of its requests), and `hang_watch` has it end a
//! request whose engine has hung.

mod hang_watch;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{sync::oneshot, time::timeout};

use self::hang_watch::Silence;
use super::{EngineDriver, task::Task};
use crate::{
    dialect::{EngineError, TokenCount, ollama::ModelInstance, says_unsupported},
    http::request::Caller,
    protocol::{
        control::{Measurement, Outcome},
        error::{ApiError, Cause},
        error_class::ErrorClass,
        ids::TicketId,
    },
    slots::{Admission, JournalEntry, RequestEnd},
    text::excerpt,
};

/// A request is allowed to wait this long for a slot, even if `max_queue_time` is shorter. A ticket
/// for a free slot can arrive just before that slot is given back.
const MIN_QUEUE_TIME: Duration = Duration::from_secs(1);
/// The `Retry-After` of a request that got no slot.
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// From this many prompt tokens, the end of the prefill (the engine's reading of the prompt)
/// changes the worker's load enough to be worth a report of its own.
const LONG_PROMPT_TOKENS: u32 = 256;
/// The longest excerpt of an error's message that goes into a report, in characters.
const MAX_REPORTED_ERROR: usize = 300;

/// Keeps one request open in the driver's journal. Dropping the guard ends the request as
/// cancelled, unless it has ended already.
pub struct SlotGuard {
    pub driver: Arc<EngineDriver>,
    pub caller: Caller,
    /// The request's ticket, or `None` once the slot has been given back.
    ticket: Option<TicketId>,
    /// The token counts and the waits for the client so far. The journal fills in the other timings
    /// when the request ends.
    counts: Measurement,
    /// The output tokens so far, counting at least one for each frame (event of the reply) with
    /// output.
    output_progress: u32,
    silence: Silence,
    /// The name of the API key that the request counts against.
    key: Arc<str>,
    /// The model that the engine may have to load first, until the request's first output.
    model_to_load: Option<Box<ModelInstance>>,
    /// The kind of work that the request asks for, if it is a client's.
    task: Option<Task>,
    /// The id under which the engine may have stored the response.
    response_id: Option<Box<str>>,
}

impl SlotGuard {
    /// Opens a request in the journal, and waits until it has a slot. Waiting requests of different
    /// API keys take turns. Fails if the worker's queue is full, or if no slot comes free in time.
    pub async fn acquire(
        driver: &Arc<EngineDriver>,
        entry: JournalEntry,
        caller: Caller,
    ) -> Result<Self, ApiError> {
        let (waker, slot_granted) = oneshot::channel();
        let ticket = entry.ticket;
        let key = entry.key.clone();
        let now = Instant::now();
        let admission = driver.update(|state| state.journal.admit(entry, waker, now));
        if admission == Admission::Full {
            let message = "this worker's slots and queue are full; ask /route/ for another";
            return Err(Cause::WorkerBusy.because(message).retry_after(RETRY_AFTER));
        }
        // The guard exists before the wait, so that a client that leaves is taken out of the queue.
        let mut guard = Self {
            driver: driver.clone(),
            caller,
            ticket: Some(ticket),
            counts: Measurement::default(),
            output_progress: 0,
            silence: Silence::new(),
            key,
            model_to_load: None,
            task: None,
            response_id: None,
        };
        if admission == Admission::Waiting {
            let max_wait = driver.limits().max_queue_time.max(MIN_QUEUE_TIME);
            if timeout(max_wait, slot_granted).await.is_err() {
                let message = format!(
                    "no slot came free within max_queue_time ({max_wait:?}); ask /route/ again"
                );
                return Err(guard.fail(Cause::NoRoom.because(message).retry_after(RETRY_AFTER)));
            }
        }
        Ok(guard)
    }

    /// Records a frame of output, with which the reply has reached at least `total_tokens`.
    pub fn record_output(&mut self, total_tokens: u32) {
        self.output_progress = total_tokens.max(self.output_progress.saturating_add(1));
        self.silence.reset();
        let Some(ticket) = self.ticket else { return };
        let mut state = self.driver.state.lock();
        let is_first_output =
            state
                .journal
                .record_progress(ticket, self.output_progress, Instant::now());
        if let Some(model) = self.model_to_load.take() {
            state.loaded_models.record_output(*model);
        }
        drop(state);
        if is_first_output && self.counts.prompt_tokens >= LONG_PROMPT_TOKENS {
            self.driver.publish_change();
        }
    }

    /// Tells whether the request has yet to end.
    pub fn is_open(&self) -> bool {
        self.ticket.is_some()
    }

    /// Tells whether the engine has produced any output for this request.
    pub fn has_output(&self) -> bool {
        self.output_progress > 0
    }

    /// Names the model that the request needs, on an engine that loads models on demand.
    pub fn set_model_to_load(&mut self, model: Option<ModelInstance>) {
        self.model_to_load = model.map(Box::new);
    }

    /// Names the kind of work that a client asks for, so that trials can ask for the same.
    pub(super) fn set_task(&mut self, task: Task) {
        self.task = Some(task);
    }

    /// Records that the request's key owns the response that the engine stores under `id`.
    pub fn record_response_id(&mut self, id: &str) {
        self.driver.state.lock().responses.insert(&self.key, id, 0);
        self.response_id = Some(id.into());
    }

    /// Replaces the token counts that will be reported when the request ends.
    pub fn set_counts(&mut self, prompt: TokenCount, cached: Option<u32>, output: TokenCount) {
        self.counts.prompt_tokens = prompt.count;
        self.counts.prompt_estimated = prompt.estimated;
        self.counts.cached_tokens = cached;
        self.counts.output_tokens = output.count;
        self.counts.output_estimated = output.estimated;
    }

    /// Replaces the request's own estimate of its units with the engine's count.
    pub fn set_units(&mut self, units: u32) {
        self.counts.units = units;
    }

    /// Ends the request with the outcome that fits `error`, and returns `error` for the client. A
    /// request that has had no output is reported with no tokens at all.
    pub fn fail(&mut self, error: ApiError) -> ApiError {
        self.fail_as(error.cause.class().into(), error)
    }

    /// Ends the request with an error that the engine has reported, and returns the error for the
    /// client, whose cause has the class that was decided here. A refusal lowers the worker's
    /// slots.
    pub fn fail_by_engine(&mut self, error: &EngineError) -> ApiError {
        let mut state = self.driver.state.lock();
        let is_engine_idle = state.journal.running() <= 1;
        let class = match error.class(is_engine_idle) {
            // A request that has had output cannot wait for another slot.
            ErrorClass::Refusal if self.has_output() => ErrorClass::Failure,
            class => class,
        };
        if let Some(ticket) = self.ticket
            && class == ErrorClass::Refusal
        {
            state.journal.record_refusal(ticket, Instant::now());
        }
        drop(state);
        let error = self.driver.client.error_for_client(error, class);
        self.fail(error)
    }

    fn fail_as(&mut self, outcome: Outcome, error: ApiError) -> ApiError {
        if matches!(outcome, Outcome::Failed | Outcome::Stalled) {
            self.log_failure(&error);
        }
        // A request that fails before any output counts as no usage, not even for its prompt.
        if !self.has_output() {
            self.counts = Measurement::default();
        }
        // A 404 looks like the client's mistake, but may mean that the worker has the wrong model.
        // The report has an error's message only if the worker may be at fault.
        let may_be_misconfigured = error.cause.status() == http::StatusCode::NOT_FOUND;
        let may_be_workers_fault = outcome != Outcome::Invalid || may_be_misconfigured;
        self.release(RequestEnd {
            outcome,
            error: may_be_workers_fault.then(|| excerpt(&error.message, MAX_REPORTED_ERROR).into()),
            response_id: None,
            is_unsupported: is_unsupported(&error),
        });
        error
    }

    /// Logs a failure as a warning, or only as information if there has just been a warning.
    fn log_failure(&self, error: &ApiError) {
        let request_id = self.caller.request_id();
        let now = Instant::now();
        if self.driver.state.lock().try_claim_warning(now) {
            tracing::warn!(request_id, "{error}");
        } else {
            tracing::info!(request_id, "{error}");
        }
    }

    /// Ends the request in the journal, gives its slot back and logs it. A request that has already
    /// ended keeps its first ending.
    pub fn release(&mut self, ending: impl Into<RequestEnd>) {
        self.silence.reset();
        let Some(ticket) = self.ticket.take() else {
            return;
        };
        let mut ending = ending.into();
        ending.response_id = self.response_id.take();
        let outcome = ending.outcome;
        let measurement = self.driver.update(|state| {
            if let Some(id) = &ending.response_id {
                let counts = &self.counts;
                let tokens = counts.prompt_tokens.saturating_add(counts.output_tokens);
                state.responses.insert(&self.key, id, tokens);
            }
            if let Some(task) = self.task {
                state
                    .known_tasks
                    .record(task, outcome == Outcome::Completed);
            }
            // An embedding completes without any output.
            if outcome == Outcome::Completed
                && let Some(model) = self.model_to_load.take()
            {
                state.loaded_models.record_output(*model);
            }
            state
                .journal
                .finish(ticket, ending, self.counts, Instant::now())
        });
        let measurement = measurement.unwrap_or_default();
        let Measurement {
            prompt_tokens,
            output_tokens,
            ..
        } = measurement;
        let waited_ms = measurement.waited_us / 1000;
        let ran_ms = measurement.ran_us / 1000;
        let request_id = self.caller.request_id();
        tracing::info!(
            request_id,
            %ticket,
            prompt_tokens,
            output_tokens,
            waited_ms,
            ran_ms,
            "{}",
            outcome.name()
        );
    }
}

/// Tells whether a request has ended with `error` because the engine lacks its route or model.
pub(super) fn is_unsupported(error: &ApiError) -> bool {
    // The one other thing that a request can name is a stored response.
    error.cause.class() == ErrorClass::Client
        && says_unsupported(error.cause.status(), &error.message)
        && error.cause != Cause::NotFound
        && !error.message.contains("Response with id")
}

impl Drop for SlotGuard {
    fn drop(&mut self) {
        self.release(Outcome::Cancelled);
    }
}

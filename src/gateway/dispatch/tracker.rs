//! Writes what the gateway does with one request into that request's record.

use std::{
    sync::Arc,
    task::Poll,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};

use crate::{
    clock::unix_ms,
    engine::{BodyFormat, Reply, ReplyBody},
    gateway::{
        endpoints::Endpoint,
        keys::BudgetHold,
        requests::{AttemptEnd, RequestInProgress, RequestRecord, TicketLife},
    },
    http::request::Caller,
    protocol::{
        decision::Decision,
        error::{ApiError, Cause},
        error_class::ErrorClass,
        ids::{TicketId, WorkerId},
        trouble::RequestOutcome,
    },
    routing::{Assignment, SlotRequest},
    telemetry::spans::RequestSpans,
};

/// A client that allows less waiting than this is often refused by a pool that is merely busy.
const SHORT_WAIT: Duration = Duration::from_secs(1);

/// Keeps one request's record open. Dropping it says that the gateway has finished answering.
pub struct Tracker {
    endpoint: Arc<Endpoint>,
    /// The request's first ticket, under which its record is filed.
    id: TicketId,
    /// Set once the client has been given a ticket.
    ticket_life: Option<TicketLife>,
    /// Whether the request is a stream that the proxy's metric has yet to count.
    is_uncounted_stream: bool,
}

impl Tracker {
    pub fn new(endpoint: &Arc<Endpoint>, request: &SlotRequest, caller: &Caller) -> Self {
        let age = request.arrived.elapsed();
        let mut record = RequestRecord::new(
            caller.request_id(),
            endpoint.name.clone(),
            request.info.key.clone(),
            request.arrived,
            unix_ms().saturating_sub(age.as_millis() as u64),
        );
        let max_wait = request.deadline - request.arrived;
        record.declines_to_wait =
            max_wait < SHORT_WAIT.min(endpoint.settings().limits.max_queue_time);
        let spans = RequestSpans::start(age, || caller.headers());
        let tracked = Box::new(RequestInProgress::new(record, spans));
        let id = request.info.ticket;
        endpoint.requests.lock().insert(id, tracked);
        Self {
            endpoint: endpoint.clone(),
            id,
            ticket_life: None,
            is_uncounted_stream: false,
        }
    }

    pub fn endpoint(&self) -> &Arc<Endpoint> {
        &self.endpoint
    }

    /// Files the record at the endpoint that is to serve the request, whose workers will report it.
    pub fn move_to(&mut self, endpoint: &Arc<Endpoint>) {
        if Arc::ptr_eq(endpoint, &self.endpoint) {
            return;
        }
        let request = self.endpoint.requests.lock().remove(self.id);
        if let Some(mut request) = request {
            request.record.endpoint = endpoint.name.clone();
            endpoint.requests.lock().insert(self.id, Box::new(request));
        }
        self.endpoint = endpoint.clone();
    }

    /// Keeps the request's hold on its budgets until it has been billed.
    pub fn keep(&self, hold: BudgetHold) {
        self.update(|request| request.hold = Some(hold));
    }

    /// Records that the request has been refused before it could wait for a slot.
    pub fn record_refusal(&self, error: &ApiError) {
        self.update(|RequestInProgress { record, spans, .. }| {
            let now = Instant::now();
            let waited = now - record.arrived;
            let decision = record.new_decision(self.id, waited, now);
            spans.record_decision(&decision, waited, record.attempts.last());
            record.push_refusal(decision, error, now);
        });
    }

    /// Records how a wait for a slot has ended. If spans are on, `caller` is made to name the new attempt
    /// as the parent of the worker's.
    pub fn record_decision(
        &self,
        request: &SlotRequest,
        waited: Duration,
        result: &mut Result<Assignment, ApiError>,
        caller: Option<&mut Caller>,
    ) {
        let now = Instant::now();
        let policy = self.endpoint.settings().scheduling.policy.name();
        let mut requests = self.endpoint.requests.lock();
        let Some(RequestInProgress { record, spans, .. }) = requests.get_mut(self.id) else {
            return;
        };
        // The first attempt may have waited for a budget before it waited for a slot.
        let waited = match record.attempts.is_empty() {
            true => now - record.arrived,
            false => waited,
        };
        let mut decision = Decision {
            policy: policy.into(),
            prompt_tokens: request.info.prompt_tokens,
            output_tokens: request.info.cost,
            ..record.new_decision(request.info.ticket, waited, now)
        };
        if let Ok(assignment) = result {
            decision.worker = Some(assignment.worker.id.clone());
            decision.reason = assignment.reason.into();
            decision.candidates = std::mem::take(&mut assignment.candidates);
        }
        let trace_parent = spans.record_decision(&decision, waited, record.attempts.last());
        match result {
            Ok(_) => requests.begin_attempt(self.id, decision, now),
            Err(refusal) => record.push_refusal(decision, refusal, now),
        }
        if let Some((caller, parent)) = caller.zip(trace_parent) {
            caller.set_trace_parent(parent);
        }
    }

    /// Records that the client has left after waiting this long for a slot or a budget.
    pub fn record_leaving(&self, waited: Duration) {
        self.update(|RequestInProgress { record, .. }| {
            record.push(Decision {
                reason: "the client left while it waited".into(),
                outcome: RequestOutcome::Cancelled,
                ..record.new_decision(self.id, waited, Instant::now())
            });
        });
    }

    /// Records a call that takes no slot, and that no worker reports, with its answer.
    pub fn record_auxiliary(&self, worker: &WorkerId, answer: &Result<Reply, ApiError>) {
        self.update(|RequestInProgress { record, .. }| {
            record.push(Decision {
                worker: Some(worker.clone()),
                reason: "it generates nothing, and needs no slot".into(),
                ..record.new_decision(self.id, Duration::ZERO, Instant::now())
            });
        });
        match error_of(answer) {
            Some((class, error)) => self.end_attempt(AttemptEnd::Error(class, &error)),
            None => self.end_attempt(AttemptEnd::Answered),
        }
    }

    /// Records how the latest attempt's answer has begun, and has the end of its body recorded too.
    pub fn watch(&self, answer: Result<Reply, ApiError>) -> Result<Reply, ApiError> {
        if let Some((class, error)) = error_of(&answer) {
            self.end_attempt(AttemptEnd::Error(class, &error));
            return answer;
        }
        let mut reply = answer?;
        if BodyFormat::of(&reply.headers) != BodyFormat::Other {
            self.update(|request| request.record_first_output(Instant::now()));
        }
        let ReplyBody::Streamed(mut chunks) = reply.body else {
            self.end_attempt(AttemptEnd::Answered);
            return Ok(reply);
        };
        let endpoint = self.endpoint.clone();
        let id = self.id;
        let watched = stream::poll_fn(move |context| {
            let polled = chunks.poll_next_unpin(context);
            match &polled {
                Poll::Ready(None) => endpoint.end_attempt(id, AttemptEnd::Answered),
                Poll::Ready(Some(Err(error))) => {
                    endpoint.end_attempt(id, AttemptEnd::Error(error.cause.class(), error));
                }
                Poll::Ready(Some(Ok(_))) | Poll::Pending => {}
            }
            polled
        });
        reply.body = ReplyBody::Streamed(watched.boxed());
        Ok(reply)
    }

    pub fn end_attempt(&self, end: AttemptEnd) {
        self.endpoint.end_attempt(self.id, end);
    }

    /// Leaves the request open after this is dropped, until its ticket has been used or has expired.
    pub fn await_ticket(mut self, life: TicketLife) {
        self.ticket_life = Some(life);
    }

    /// Has the proxy's metric count the request when it ends, since a stream may yet break off.
    pub fn count_at_end(&mut self) {
        self.is_uncounted_stream = true;
    }

    fn update(&self, change: impl FnOnce(&mut RequestInProgress)) {
        if let Some(request) = self.endpoint.requests.lock().get_mut(self.id) {
            change(request);
        }
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        let mut requests = self.endpoint.requests.lock();
        if self.is_uncounted_stream
            && let Some(request) = requests.get_mut(self.id)
        {
            let error = match request.record.outcome() {
                RequestOutcome::Failed => Some(Cause::WorkerFailed),
                RequestOutcome::Stalled => Some(Cause::WorkerStalled),
                _ => None,
            };
            self.endpoint.counters.outcomes.proxied.record(error);
        }
        let closed = requests.finish_answering(self.id, self.ticket_life, Instant::now());
        drop(requests);
        if let Some(request) = closed {
            self.endpoint.close(request);
        }
    }
}

/// Has a wait recorded as the client's leaving, if it is dropped before [`Self::end`].
pub struct Wait<'a> {
    tracker: Option<&'a Tracker>,
    started: Instant,
}

impl<'a> Wait<'a> {
    pub fn begin(tracker: &'a Tracker) -> Self {
        Self {
            tracker: Some(tracker),
            started: Instant::now(),
        }
    }

    /// Returns how long the wait has lasted.
    pub fn end(mut self) -> Duration {
        self.tracker = None;
        self.started.elapsed()
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        if let Some(tracker) = self.tracker {
            tracker.record_leaving(self.started.elapsed());
        }
    }
}

/// Returns whose fault it is that an answer has no output, and an error that says what happened.
fn error_of(answer: &Result<Reply, ApiError>) -> Option<(ErrorClass, ApiError)> {
    let class = Reply::error_class_of(answer)?;
    let error = match answer {
        Ok(reply) if reply.status.is_success() => {
            Cause::WorkerFailed.because("the engine sent an error in place of its first output")
        }
        Ok(reply) => Cause::EngineRefused(reply.status)
            .because(format!("the worker answered {}", reply.status)),
        Err(error) => error.clone(),
    };
    Some((class, error))
}

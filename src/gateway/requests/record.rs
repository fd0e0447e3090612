//! The record of one request: who sent it, and each attempt's forecast and outcome.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    protocol::{
        control::Outcome,
        decision::Decision,
        error::{ApiError, Cause},
        error_class::ErrorClass,
        ids::TicketId,
        trouble::{RequestOutcome, RequestSummary},
    },
    text::excerpt,
};

/// The most attempts that a record lists. A request that full engines keep refusing has more, of
/// which the first and the latest are kept.
const MAX_ATTEMPTS: usize = 16;
/// The longest error message that a record keeps, in characters.
const MAX_ERROR_CHARS: usize = 300;

/// What is known of one request.
#[derive(Debug, Clone)]
pub struct RequestRecord {
    pub request_id: Arc<str>,
    /// The id of the second call, in which the client has spent its ticket at the gateway's relay.
    pub relay_request_id: Option<Box<str>>,
    /// The endpoint's name, which is empty if the request was refused before that was known.
    pub endpoint: Arc<str>,
    /// The API key's name, which is empty if the request had no valid key.
    pub key: Arc<str>,
    pub arrived: Instant,
    /// The time of `arrived`, in Unix milliseconds.
    pub unix_ms: u64,
    /// The attempts and refusals, oldest first. Their `request_id` is left empty.
    pub attempts: Vec<Decision>,
    /// Why the gateway has refused the request, if it has.
    pub refusal: Option<Cause>,
    /// Whether the client has asked not to wait, so that a refusal says nothing about the pool.
    pub declines_to_wait: bool,
}

impl RequestRecord {
    /// Starts the record of a request that arrived at `arrived`, which is `unix_ms` by the calendar.
    pub fn new(
        request_id: &str,
        endpoint: Arc<str>,
        key: Arc<str>,
        arrived: Instant,
        unix_ms: u64,
    ) -> Self {
        Self {
            request_id: request_id.into(),
            relay_request_id: None,
            endpoint,
            key,
            arrived,
            unix_ms,
            attempts: Vec::with_capacity(1),
            refusal: None,
            declines_to_wait: false,
        }
    }

    /// Returns the time from the request's arrival until `time`, in milliseconds.
    pub fn millis_at(&self, time: Instant) -> u64 {
        time.saturating_duration_since(self.arrived).as_millis() as u64
    }

    /// Makes an open entry that has no worker and no forecast yet.
    pub fn new_decision(&self, ticket: TicketId, waited: Duration, now: Instant) -> Decision {
        Decision {
            request_id: String::new(),
            ticket,
            endpoint: self.endpoint.clone(),
            key: self.key.clone(),
            policy: "".into(),
            unix_ms: self.unix_ms + self.millis_at(now),
            queued_ms: waited.as_millis() as u64,
            prompt_tokens: 0,
            output_tokens: 0,
            worker: None,
            reason: "".into(),
            candidates: Vec::new(),
            failure: None,
            outcome: RequestOutcome::Open,
            ttft_ms: None,
            duration_ms: None,
            usage: None,
        }
    }

    pub fn push(&mut self, decision: Decision) {
        if self.attempts.len() == MAX_ATTEMPTS {
            self.attempts.remove(1);
        }
        self.attempts.push(decision);
    }

    /// Adds an entry for which the gateway has answered with `error` and found no worker.
    pub fn push_refusal(&mut self, decision: Decision, error: &ApiError, now: Instant) {
        let message = short_error(&error.message);
        self.refusal = Some(error.cause);
        self.push(Decision {
            outcome: outcome_of_error(error.cause.class(), error.cause),
            reason: message.clone().into(),
            failure: Some(message),
            duration_ms: Some(self.millis_at(now)),
            ..decision
        });
    }

    /// Returns the entry that says how the request has ended. If a retry finds no worker, the client
    /// gets the error of the attempt before it.
    fn deciding_entry(&self) -> Option<&Decision> {
        let last = self.attempts.last()?;
        if last.outcome == RequestOutcome::Cancelled {
            return Some(last);
        }
        let mut attempts = self.attempts.iter();
        attempts
            .rfind(|attempt| attempt.worker.is_some())
            .or(Some(last))
    }

    pub fn outcome(&self) -> RequestOutcome {
        self.deciding_entry()
            .map_or(RequestOutcome::Open, |entry| entry.outcome)
    }

    /// Tells whether a worker has failed any attempt, even if another has then answered.
    pub fn has_failed_attempt(&self) -> bool {
        self.attempts.iter().any(|attempt| {
            matches!(
                attempt.outcome,
                RequestOutcome::Failed | RequestOutcome::Stalled
            )
        })
    }

    /// Tells whether the request has ended in an error, or had an attempt fail.
    pub fn has_error(&self) -> bool {
        let outcome = self.outcome();
        matches!(outcome, RequestOutcome::Invalid | RequestOutcome::Refused)
            || self.has_failed_attempt()
    }

    /// Tells whether `id` is the request's id, or `ticket` is that of one of its attempts.
    pub fn is_named(&self, id: &str, ticket: Option<TicketId>) -> bool {
        let has_ticket = |attempt: &Decision| Some(attempt.ticket) == ticket;
        *self.request_id == *id
            || self.relay_request_id.as_deref() == Some(id)
            || self.attempts.iter().any(has_ticket)
    }

    /// Lists the entries as the admin API shows them.
    pub fn decisions(&self) -> impl Iterator<Item = Decision> {
        self.attempts.iter().map(|attempt| Decision {
            request_id: self.request_id.to_string(),
            ..attempt.clone()
        })
    }

    /// Returns the time from the request's arrival to its end, in milliseconds.
    pub fn duration_ms(&self) -> u64 {
        let ends = self.attempts.iter().filter_map(|entry| entry.duration_ms);
        ends.max().unwrap_or(0)
    }

    /// Sums up all attempts.
    pub fn summary(&self) -> RequestSummary {
        let attempts = || self.attempts.iter();
        let on_workers = || attempts().filter(|attempt| attempt.worker.is_some());
        let error = self
            .deciding_entry()
            .and_then(|entry| entry.failure.clone());
        RequestSummary {
            request_id: self.request_id.to_string(),
            unix_ms: self.unix_ms,
            endpoint: self.endpoint.clone(),
            key: self.key.clone(),
            worker: on_workers()
                .next_back()
                .and_then(|attempt| attempt.worker.clone()),
            outcome: self.outcome(),
            attempts: on_workers().count() as u32,
            queued_ms: attempts().map(|attempt| attempt.queued_ms).sum(),
            ttft_ms: attempts().find_map(|attempt| attempt.ttft_ms),
            duration_ms: self.duration_ms(),
            usage: attempts().rev().find_map(|attempt| attempt.usage),
            error: error.or_else(|| attempts().rev().find_map(|entry| entry.failure.clone())),
        }
    }
}

/// Cuts an error's message to one short line.
pub(super) fn short_error(message: &str) -> String {
    excerpt(message, MAX_ERROR_CHARS)
}

/// Returns the outcome for an error of this class and cause.
pub(super) fn outcome_of_error(class: ErrorClass, cause: Cause) -> RequestOutcome {
    if cause.status() == Cause::WorkerStalled.status() {
        RequestOutcome::Stalled
    } else {
        Outcome::from(class).into()
    }
}

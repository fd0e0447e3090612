//! An endpoint's requests that have not been closed.
//!
//! A proxied request closes when the gateway has finished answering it, and its worker has reported
//! it. Those come in either order. A request with a ticket closes at its report. Nothing waits for
//! ever: a dead worker sends no report, and a client may never use its ticket.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use smallvec::SmallVec;

use super::{
    broken::{Breakage, BrokenAttempts, FAILURE_REPORT_WAIT},
    record::{RequestRecord, outcome_of_error, short_error},
};
use crate::{
    gateway::keys::BudgetHold,
    protocol::{
        control::{FinishedRequest, OpenRequest, Outcome},
        decision::Decision,
        error::ApiError,
        error_class::ErrorClass,
        ids::{TicketId, WorkerId},
        trouble::{RequestOutcome, UsedTokens},
    },
    telemetry::spans::RequestSpans,
};

/// How long a request that has been answered waits for its report. Reports come at least every
/// second, unless the gateway has asked for fewer.
const REPORT_WAIT: Duration = Duration::from_secs(5);
/// A request with a ticket counts as lost once no report has listed it for this long.
const MAX_SILENCE: Duration = Duration::from_secs(15);
/// While this many requests are open, an unused ticket is closed as soon as its hold is over. Its
/// record then misses a late use, which is billed all the same.
const MAX_OPEN_WITH_LAPSED_TICKETS: usize = 20_000;

/// How long an issued ticket counts.
#[derive(Debug, Clone, Copy)]
pub struct TicketLife {
    /// When an unused ticket stops holding its slot, its estimated tokens and its budgets.
    pub lapses_at: Instant,
    /// When it can no longer be used.
    pub expires_at: Instant,
}

/// What the gateway has seen of an attempt's end.
pub enum AttemptEnd<'a> {
    /// The whole reply has come.
    Answered,
    /// The worker has answered with an error, or the call to it has ended with one.
    Error(ErrorClass, &'a ApiError),
    /// The gateway has given the attempt up for this reason, and leaves any blame to the report.
    GivenUp(&'a str),
}

/// What a request is waiting for.
#[derive(Debug, Clone, Copy)]
enum Phase {
    /// The gateway is still answering it.
    Answering,
    /// The gateway has answered, and waits for the worker's report until this time.
    AwaitingReport(Instant),
    /// The client has a ticket that no worker has reported.
    Issued(TicketLife),
    /// That ticket has lapsed, but can be used until this time.
    Lapsed(Instant),
    /// A report at this time listed the ticket as open.
    Running(Instant),
}

/// One open request.
pub struct TrackedRequest {
    pub record: RequestRecord,
    /// What the request holds of its budgets, until it has been billed.
    pub hold: Option<BudgetHold>,
    pub spans: RequestSpans,
    phase: Phase,
    /// When the latest attempt got its worker.
    assigned_at: Instant,
    /// Whether a worker has yet to report the latest attempt.
    expects_report: bool,
    /// The tickets of its attempts, apart from the one under which it is filed.
    later_tickets: SmallVec<[TicketId; 1]>,
}

impl TrackedRequest {
    pub fn new(record: RequestRecord, spans: RequestSpans) -> Self {
        Self {
            assigned_at: record.arrived,
            record,
            hold: None,
            spans,
            phase: Phase::Answering,
            expects_report: false,
            later_tickets: SmallVec::new(),
        }
    }

    /// Notes that the latest attempt has begun to stream.
    pub fn record_first_output(&mut self, now: Instant) {
        let millis = self.record.millis_at(now);
        if let Some(attempt) = self.record.attempts.last_mut() {
            attempt.ttft_ms.get_or_insert(millis);
        }
    }

    /// Ends the latest attempt with `outcome`, unless it has ended.
    fn end_if_open(&mut self, outcome: RequestOutcome, now: Instant) {
        let millis = self.record.millis_at(now);
        if let Some(attempt) = self.record.attempts.last_mut() {
            attempt.duration_ms.get_or_insert(millis);
            if attempt.outcome == RequestOutcome::Open {
                attempt.outcome = outcome;
            }
        }
    }

    /// Ends the latest attempt with an error, unless it has one.
    fn end_with_error(&mut self, outcome: RequestOutcome, message: &str, now: Instant) {
        self.end_if_open(outcome, now);
        if let Some(attempt) = self.record.attempts.last_mut()
            && attempt.failure.is_none()
        {
            attempt.outcome = outcome;
            attempt.failure = Some(short_error(message));
        }
    }

    /// Adds what `worker` has reported to the attempt that it is about.
    fn apply(&mut self, worker: &WorkerId, finished: &FinishedRequest) {
        let assigned_ms = self.record.millis_at(self.assigned_at);
        let is_reported = |attempt: &Decision| {
            attempt.ticket == finished.ticket && attempt.worker.as_ref() == Some(worker)
        };
        let attempts = &mut self.record.attempts;
        let Some(index) = attempts.iter().rposition(is_reported) else {
            return;
        };
        let is_latest = index + 1 == attempts.len();
        let attempt = &mut attempts[index];
        // A worker that has lost its connection to the gateway takes that for the client leaving.
        let is_error = !matches!(finished.outcome, Outcome::Completed | Outcome::Cancelled);
        if is_error || attempt.failure.is_none() {
            attempt.outcome = finished.outcome.into();
        }
        if let Some(error) = &finished.error {
            attempt.failure = Some(short_error(error));
        }
        let measurement = &finished.measurement;
        attempt.usage = (measurement.prompt_tokens > 0 || measurement.output_tokens > 0).then_some(
            UsedTokens {
                prompt_tokens: measurement.prompt_tokens,
                completion_tokens: measurement.output_tokens,
                cached_tokens: measurement.cached_tokens,
                estimated: measurement.prompt_estimated || measurement.output_estimated,
            },
        );
        if !is_latest {
            return;
        }
        self.expects_report = false;
        if !matches!(self.phase, Phase::Answering | Phase::AwaitingReport(_)) {
            // The gateway does not see the reply to a ticket, so the times are the worker's.
            let since_arrival =
                |micros: u64| assigned_ms + measurement.waited_us / 1000 + micros / 1000;
            attempt.ttft_ms = measurement.first_output_us.map(since_arrival);
            attempt.duration_ms = Some(since_arrival(measurement.ran_us));
        }
    }

    /// Moves on if what the request waits for is overdue. Returns whether it is to be closed.
    fn expire(&mut self, keeps_lapsed: bool, now: Instant) -> bool {
        match self.phase {
            Phase::Answering => false,
            Phase::AwaitingReport(until) | Phase::Lapsed(until) => now >= until,
            Phase::Issued(life) if now >= life.lapses_at => {
                self.end_if_open(RequestOutcome::Unused, self.assigned_at);
                self.hold = None;
                self.phase = Phase::Lapsed(life.expires_at + FAILURE_REPORT_WAIT);
                !keeps_lapsed
            }
            Phase::Running(listed_at) if now >= listed_at + MAX_SILENCE => {
                let message = "the worker has stopped reporting";
                self.end_with_error(RequestOutcome::Failed, message, listed_at);
                true
            }
            Phase::Issued(_) | Phase::Running(_) => false,
        }
    }

    /// Tells whether the request's estimated tokens are to stay charged until a worker reports it.
    fn awaits_worker(&self) -> bool {
        self.expects_report && !matches!(self.phase, Phase::Lapsed(_))
    }
}

/// The open requests of one endpoint. Each is named by the ticket that it had at first.
#[derive(Default)]
pub struct OpenRequests {
    requests: HashMap<TicketId, Box<TrackedRequest>>,
    /// The first ticket of the request that each later ticket belongs to.
    first_tickets: HashMap<TicketId, TicketId>,
    pub broken: BrokenAttempts,
}

impl OpenRequests {
    pub fn insert(&mut self, id: TicketId, request: Box<TrackedRequest>) {
        self.requests.insert(id, request);
    }

    pub fn get_mut(&mut self, id: TicketId) -> Option<&mut TrackedRequest> {
        self.requests.get_mut(&id).map(Box::as_mut)
    }

    /// Adds an attempt that has been given a worker.
    pub fn begin_attempt(&mut self, id: TicketId, attempt: Decision, now: Instant) {
        let Some(request) = self.requests.get_mut(&id) else {
            return;
        };
        if attempt.ticket != id && self.first_tickets.insert(attempt.ticket, id).is_none() {
            request.later_tickets.push(attempt.ticket);
        }
        request.record.push(attempt);
        request.assigned_at = now;
        request.expects_report = true;
    }

    /// Records how the latest attempt has ended. Returns its worker if that has failed, and has not
    /// reported so yet.
    pub fn end_attempt(&mut self, id: TicketId, end: AttemptEnd, now: Instant) -> Option<WorkerId> {
        let request = self.requests.get_mut(&id)?;
        let (class, error) = match end {
            AttemptEnd::Answered => {
                request.end_if_open(RequestOutcome::Completed, now);
                return None;
            }
            AttemptEnd::GivenUp(reason) => {
                request.end_with_error(RequestOutcome::Failed, reason, now);
                return None;
            }
            AttemptEnd::Error(class, error) => (class, error),
        };
        request.end_with_error(outcome_of_error(class, error.cause), &error.message, now);
        let attempt = request.record.attempts.last()?;
        let has_failed = class == ErrorClass::Failure && request.expects_report;
        request.expects_report &= !error.is_unsent;
        let worker = attempt.worker.clone().filter(|_| has_failed)?;
        if self.broken.contains(&worker, attempt.ticket) {
            return None;
        }
        let breakage = if error.is_unsent {
            Breakage::Unsent
        } else {
            Breakage::Since(now)
        };
        self.broken.insert(worker.clone(), attempt.ticket, breakage);
        Some(worker)
    }

    /// Records that the gateway has finished answering a request, with a ticket if `life` is given.
    /// Returns the request if that closes it.
    pub fn finish_answering(
        &mut self,
        id: TicketId,
        life: Option<TicketLife>,
        now: Instant,
    ) -> Option<TrackedRequest> {
        let request = self.requests.get_mut(&id)?;
        if let Some(life) = life {
            request.phase = Phase::Issued(life);
            return None;
        }
        request.end_if_open(RequestOutcome::Cancelled, now);
        if !request.expects_report {
            return self.remove(id);
        }
        let wait = match request.record.outcome() {
            RequestOutcome::Completed | RequestOutcome::Cancelled => REPORT_WAIT,
            _ => FAILURE_REPORT_WAIT,
        };
        request.phase = Phase::AwaitingReport(now + wait);
        None
    }

    fn remove(&mut self, id: TicketId) -> Option<TrackedRequest> {
        let request = self.requests.remove(&id)?;
        for ticket in &request.later_tickets {
            self.first_tickets.remove(ticket);
        }
        Some(*request)
    }

    /// Notes the tickets that a report lists as open.
    pub fn apply_open(&mut self, open: &[OpenRequest], now: Instant) {
        for listed in open.iter().filter(|listed| !listed.proxied) {
            if let Some(request) = self.requests.get_mut(&listed.ticket)
                && !matches!(request.phase, Phase::Answering | Phase::AwaitingReport(_))
                && let Some(attempt) = request.record.attempts.last_mut()
            {
                attempt.outcome = RequestOutcome::Open;
                attempt.duration_ms = None;
                request.phase = Phase::Running(now);
            }
        }
    }

    /// Adds a request that `worker` reports as finished to its record, and returns the request's id.
    pub fn mark_reported(
        &mut self,
        worker: &WorkerId,
        finished: &FinishedRequest,
    ) -> Option<Arc<str>> {
        let request = self.get_mut(self.first_ticket(finished.ticket))?;
        request.apply(worker, finished);
        Some(request.record.request_id.clone())
    }

    fn first_ticket(&self, ticket: TicketId) -> TicketId {
        self.first_tickets.get(&ticket).copied().unwrap_or(ticket)
    }

    /// Adds a request that `worker` reports as finished to its record. Returns the request if that
    /// closes it.
    pub fn apply_finished(
        &mut self,
        worker: &WorkerId,
        finished: &FinishedRequest,
    ) -> Option<TrackedRequest> {
        let id = self.first_ticket(finished.ticket);
        let request = self.requests.get_mut(&id)?;
        request.apply(worker, finished);
        if request.expects_report || matches!(request.phase, Phase::Answering) {
            return None;
        }
        self.remove(id)
    }

    /// Closes and returns the requests whose time is up. `on_lapsed` is called for each ticket that
    /// has just lapsed.
    pub fn close_overdue(
        &mut self,
        now: Instant,
        mut on_lapsed: impl FnMut(&RequestRecord),
    ) -> Vec<TrackedRequest> {
        let keeps_lapsed = self.requests.len() < MAX_OPEN_WITH_LAPSED_TICKETS;
        let mut overdue = Vec::new();
        for (id, request) in &mut self.requests {
            let awaited_worker = request.awaits_worker();
            if request.expire(keeps_lapsed, now) {
                overdue.push(*id);
            } else if awaited_worker && !request.awaits_worker() {
                on_lapsed(&request.record);
            }
        }
        overdue
            .into_iter()
            .filter_map(|id| self.remove(id))
            .collect()
    }

    /// Closes and returns all requests, as they stand.
    pub fn close_all(&mut self) -> Vec<TrackedRequest> {
        self.first_tickets.clear();
        self.requests.drain().map(|(_, request)| *request).collect()
    }

    /// Lists the entries of the requests that have this id or ticket. One that still waits for its
    /// first worker gets an entry that says so.
    pub fn find(&self, id: &str, ticket: Option<TicketId>, now: Instant) -> Vec<Decision> {
        let mut found = Vec::new();
        for (first_ticket, request) in &self.requests {
            if !request.record.is_named(id, ticket) {
                continue;
            }
            let mut record = request.record.clone();
            if record.attempts.is_empty() {
                let waited = now.saturating_duration_since(record.arrived);
                record.push(Decision {
                    reason: "it is still waiting".into(),
                    ..record.new_decision(*first_ticket, waited, now)
                });
            }
            found.extend(record.decisions());
        }
        found
    }
}

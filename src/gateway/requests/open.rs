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

use super::{
    broken::{Breakage, BrokenAttempts, FAILURE_REPORT_WAIT},
    in_progress::{Phase, RequestInProgress, TicketLife},
    record::outcome_of_error,
};
use crate::protocol::{
    control::{FinishedRequest, OpenRequest},
    decision::Decision,
    error::ApiError,
    error_class::ErrorClass,
    ids::{TicketId, WorkerId},
    trouble::RequestOutcome,
};

/// How long a request that has been answered waits for its report. Reports come at least every
/// second, unless the gateway has asked for fewer.
const REPORT_WAIT: Duration = Duration::from_secs(5);
/// While this many requests are open, an unused ticket is closed as soon as its hold is over. Its
/// record then misses a late use, which is billed all the same.
/// A ticket that holds part of a budget is revoked instead, because closing it gives that hold back.
const MAX_OPEN_WITH_LAPSED_TICKETS: usize = 20_000;

/// What the gateway has seen of an attempt's end.
pub enum AttemptEnd<'a> {
    /// The whole reply has come.
    Answered,
    /// The worker has answered with an error, or the call to it has ended with one.
    Error(ErrorClass, &'a ApiError),
    /// The gateway has given the attempt up for this reason, and leaves any blame to the report.
    GivenUp(&'a str),
}

/// The open requests of one endpoint. Each is named by the ticket that it had at first.
#[derive(Default)]
pub struct OpenRequests {
    requests: HashMap<TicketId, Box<RequestInProgress>>,
    /// The first ticket of the request that each later ticket belongs to.
    first_tickets: HashMap<TicketId, TicketId>,
    pub broken: BrokenAttempts,
}

impl OpenRequests {
    pub fn insert(&mut self, id: TicketId, request: Box<RequestInProgress>) {
        for &ticket in &request.later_tickets {
            self.first_tickets.insert(ticket, id);
        }
        self.requests.insert(id, request);
    }

    pub fn get_mut(&mut self, id: TicketId) -> Option<&mut RequestInProgress> {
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
    ) -> Option<RequestInProgress> {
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

    pub fn remove(&mut self, id: TicketId) -> Option<RequestInProgress> {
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
    ) -> Option<RequestInProgress> {
        let id = self.first_ticket(finished.ticket);
        let request = self.requests.get_mut(&id)?;
        request.apply(worker, finished);
        if request.expects_report || matches!(request.phase, Phase::Answering) {
            return None;
        }
        self.remove(id)
    }

    /// Closes and returns the requests whose time is up. `on_lapsed` is called for each ticket that
    /// has just lapsed, and is told whether its request stays open.
    pub fn close_overdue(
        &mut self,
        now: Instant,
        mut on_lapsed: impl FnMut(&mut RequestInProgress, TicketLife, bool),
    ) -> Vec<RequestInProgress> {
        let keeps_lapsed = self.requests.len() < MAX_OPEN_WITH_LAPSED_TICKETS;
        let mut overdue = Vec::new();
        for (id, request) in &mut self.requests {
            let before = request.phase;
            if request.expire(keeps_lapsed, now) {
                overdue.push(*id);
            }
            if let (Phase::Issued(life), Phase::Lapsed(_)) = (before, request.phase) {
                on_lapsed(request, life, keeps_lapsed);
            }
        }
        overdue
            .into_iter()
            .filter_map(|id| self.remove(id))
            .collect()
    }

    /// Closes and returns all requests, as they stand.
    pub fn close_all(&mut self) -> Vec<RequestInProgress> {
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

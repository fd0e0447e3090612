//! Brings what the gateway and the workers have seen of an endpoint's requests into their records,
//! and closes those records.

use std::time::Instant;

use super::Endpoint;
use crate::{
    clock::unix_ms,
    gateway::requests::{AttemptEnd, RequestInProgress, RequestRecord, TicketLife},
    limits::{LapsedTicket, REVOCATION_DELAY},
    protocol::{
        control::{FinishedRequest, Outcome, Report},
        decision::Decision,
        error::Cause,
        ids::{TicketId, WorkerId},
        trouble::LastError,
    },
    request::RequestKind,
    text::excerpt,
};

/// The longest error message that is shown for a worker, in characters.
const MAX_ERROR_CHARS: usize = 300;

impl Endpoint {
    /// Records what the gateway has seen of the end of a request's latest attempt.
    pub fn end_attempt(&self, id: TicketId, end: AttemptEnd) {
        let now = Instant::now();
        let has_only_status = matches!(end, AttemptEnd::Error(_, error) if matches!(error.cause, Cause::EngineRefused(_)));
        let mut requests = self.requests.lock();
        let Some(worker) = requests.end_attempt(id, end, now) else {
            return;
        };
        let record = requests.get_mut(id).map(|request| &request.record);
        let failure = record.and_then(|record| record.attempts.last()?.failure.as_deref());
        let mut trouble = self.trouble.lock();
        // The report will bring the engine's message. Until then the previous one says more than a status.
        let previous = trouble.last_message(&worker).filter(|_| has_only_status);
        let error = LastError {
            message: previous.unwrap_or_else(|| failure.unwrap_or_default().into()),
            unix_ms: unix_ms(),
            request_id: record.map(|record| record.request_id.clone()),
        };
        trouble.record_failure(&worker, error, now);
    }

    /// Counts the failures in a worker's report, apart from those that the gateway has seen itself.
    pub(super) fn record_worker_failures(&self, worker: &WorkerId, finished: &[FinishedRequest]) {
        let failures = finished.iter().filter(|request| {
            matches!(request.outcome, Outcome::Failed | Outcome::Stalled)
                && RequestKind::of_issuer(&request.issuer) == RequestKind::Client
        });
        for request in failures {
            let message = request.error.as_deref().unwrap_or("no reason given");
            let message = excerpt(message, MAX_ERROR_CHARS).into();
            let mut requests = self.requests.lock();
            if requests.broken.contains(worker, request.ticket) {
                self.trouble.lock().reword_failure(worker, message);
                continue;
            }
            // Marking the attempt as reported here keeps the gateway from counting it too.
            let error = LastError {
                message,
                unix_ms: unix_ms(),
                request_id: requests.mark_reported(worker, request),
            };
            self.trouble
                .lock()
                .record_failure(worker, error, Instant::now());
        }
    }

    /// Adds a worker's report to the records. Returns the requests that are to be closed.
    pub(super) fn apply_to_requests(
        &self,
        worker: &WorkerId,
        report: &Report,
    ) -> Vec<RequestInProgress> {
        let mut requests = self.requests.lock();
        requests.apply_open(&report.open, Instant::now());
        let finished = report.finished.iter();
        finished
            .map(|finished| self.corrections.as_billed(finished))
            .filter_map(|finished| requests.apply_finished(worker, &finished))
            .collect()
    }

    /// Closes the requests that no worker will report, and counts the failed attempts among them.
    pub fn close_overdue_requests(&self) {
        let now = Instant::now();
        let mut requests = self.requests.lock();
        let overdue = requests.close_overdue(now, |request, life, stays_open| {
            self.lapse(request, life, stays_open, now)
        });
        let lost_attempts = requests.broken.count_overdue(now);
        drop(requests);
        // A successor counts what the sidecars report, so this process cannot tell what is lost.
        if lost_attempts > 0 && self.bills_sidecars() {
            self.counters.record_outcome(Outcome::Failed, lost_attempts);
        }
        overdue.into_iter().for_each(|request| self.close(request));
    }

    /// Frees the place of an unused ticket whose client has asked for another, as if it had lapsed.
    pub fn lapse_early(&self, ticket: TicketId) {
        let mut requests = self.requests.lock();
        if let Some(request) = requests.get_mut(ticket) {
            request.lapse_early(Instant::now());
            drop(requests);
            self.close_overdue_requests();
        }
    }

    /// Gives back the estimated tokens of a ticket that has lapsed. The ticket stays valid unless its
    /// hold on its budgets has to end, or until its key's `max_concurrent` needs its place.
    fn lapse(
        &self,
        request: &mut RequestInProgress,
        life: TicketLife,
        stays_open: bool,
        now: Instant,
    ) {
        self.refund_estimates(&request.record);
        let Some(Decision {
            ticket,
            worker: Some(worker),
            key,
            ..
        }) = request.record.attempts.last()
        else {
            return;
        };
        let lapsed = LapsedTicket {
            ticket: *ticket,
            worker: worker.clone(),
            is_relayed: life.is_relayed,
            expires_at: life.expires_at,
        };
        let api_keys = &self.accounting.api_keys;
        let limits = api_keys.active_key(key).map(|key| key.settings.limits);
        if request
            .hold
            .as_ref()
            .is_some_and(|hold| !stays_open || !hold.is_affordable())
        {
            api_keys.lapsed_tickets.lock().revoke(lapsed);
            request.expire_by(now + REVOCATION_DELAY);
        } else if limits.is_some_and(|limits| limits.max_concurrent.is_some()) {
            api_keys.lapsed_tickets.lock().add(key, lapsed, now);
        }
    }

    /// Returns the tickets that a sidecar is to be told have been revoked.
    pub fn revoked_tickets(&self, worker: &WorkerId) -> Vec<TicketId> {
        let mut lapsed = self.accounting.api_keys.lapsed_tickets.lock();
        lapsed.announce_revocations(worker, Instant::now())
    }

    /// Closes the requests that are still open as the process exits, so that each has its log line.
    pub fn close_all_requests(&self) {
        let open = self.requests.lock().close_all();
        open.into_iter().for_each(|request| self.close(request));
    }

    /// Ends a request: gives back what it still holds, and has it counted, traced and logged.
    pub fn close(&self, request: RequestInProgress) {
        let RequestInProgress {
            record,
            spans,
            hold,
            ..
        } = request;
        drop(hold);
        self.refund_estimates(&record);
        let summary = record.summary();
        spans.finish(&summary, record.attempts.last());
        self.trouble
            .lock()
            .record_request(&record, &summary, Instant::now());
        self.accounting.requests.add(record, &summary);
    }

    /// Takes the attempts for which no worker has counted any tokens off `tokens_per_minute`.
    fn refund_estimates(&self, record: &RequestRecord) {
        for attempt in &record.attempts {
            if attempt.worker.is_some() && attempt.usage.is_none() {
                self.accounting.api_keys.refund(&record.key, attempt.ticket);
            }
        }
    }
}

//! One open request: its record, what it holds, and what it is waiting for.

use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::{
    broken::FAILURE_REPORT_WAIT,
    record::{RequestRecord, short_error},
};
use crate::{
    gateway::keys::BudgetHold,
    protocol::{
        control::{FinishedRequest, Outcome},
        decision::Decision,
        ids::{TicketId, WorkerId},
        trouble::{RequestOutcome, UsedTokens},
    },
    telemetry::spans::RequestSpans,
};

/// A request with a ticket counts as lost once no report has listed it for this long.
const MAX_SILENCE: Duration = Duration::from_secs(15);

/// How long an issued ticket counts.
#[derive(Debug, Clone, Copy)]
pub struct TicketLife {
    /// When an unused ticket stops holding its slot and its estimated tokens.
    pub lapses_at: Instant,
    /// When it can no longer be used.
    pub expires_at: Instant,
    /// Whether it is spent at this gateway's relay, and not at a sidecar.
    pub is_relayed: bool,
}

/// What a request is waiting for.
#[derive(Debug, Clone, Copy)]
pub(super) enum Phase {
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
pub struct RequestInProgress {
    pub record: RequestRecord,
    /// What the request holds of its budgets, until it has been billed.
    pub hold: Option<BudgetHold>,
    pub spans: RequestSpans,
    pub(super) phase: Phase,
    /// When the latest attempt got its worker.
    pub(super) assigned_at: Instant,
    /// Whether a worker has yet to report the latest attempt.
    pub(super) expects_report: bool,
    /// The tickets of its attempts, apart from the one under which it is filed.
    pub(super) later_tickets: SmallVec<[TicketId; 1]>,
}

impl RequestInProgress {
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
    pub(super) fn end_if_open(&mut self, outcome: RequestOutcome, now: Instant) {
        let millis = self.record.millis_at(now);
        if let Some(attempt) = self.record.attempts.last_mut() {
            attempt.duration_ms.get_or_insert(millis);
            if attempt.outcome == RequestOutcome::Open {
                attempt.outcome = outcome;
            }
        }
    }

    /// Ends the latest attempt with an error, unless it has one.
    pub(super) fn end_with_error(&mut self, outcome: RequestOutcome, message: &str, now: Instant) {
        self.end_if_open(outcome, now);
        if let Some(attempt) = self.record.attempts.last_mut()
            && attempt.failure.is_none()
        {
            attempt.outcome = outcome;
            attempt.failure = Some(short_error(message));
        }
    }

    /// Adds what `worker` has reported to the attempt that it is about.
    pub(super) fn apply(&mut self, worker: &WorkerId, finished: &FinishedRequest) {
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
        let has_tokens = measurement.prompt_tokens > 0 || measurement.output_tokens > 0;
        // A request that is measured in units may have no tokens, and still counts for the latency.
        let has_usage = has_tokens || measurement.units > 0;
        // Only the first report has a resumed stream's billed counts, so a repeat changes nothing.
        if has_usage && attempt.usage.is_none() {
            attempt.usage = Some(UsedTokens {
                prompt_tokens: measurement.prompt_tokens,
                completion_tokens: measurement.output_tokens,
                cached_tokens: measurement.cached_tokens,
                estimated: measurement.prompt_estimated || measurement.output_estimated,
            });
        }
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
    pub(super) fn expire(&mut self, keeps_lapsed: bool, now: Instant) -> bool {
        match self.phase {
            Phase::Answering => false,
            Phase::AwaitingReport(until) | Phase::Lapsed(until) => now >= until,
            Phase::Issued(life) if now >= life.lapses_at => {
                self.end_if_open(RequestOutcome::Unused, self.assigned_at);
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

    /// Has a lapsed ticket closed at `time` at the latest, because it has been revoked.
    pub fn expire_by(&mut self, time: Instant) {
        if let Phase::Lapsed(until) = &mut self.phase {
            *until = time.min(*until);
        }
    }

    /// Has an unused ticket lapse at `now`, because its client has asked for another in its place.
    pub fn lapse_early(&mut self, now: Instant) {
        if let Phase::Issued(life) = &mut self.phase {
            life.lapses_at = now;
        }
    }
}

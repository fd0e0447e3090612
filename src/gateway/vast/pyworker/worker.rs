//! One PyWorker (Vast's own sidecar) in the pool, and the accounting of its requests on direct
//! tickets.
//!
//! With a direct ticket, a client calls the PyWorker itself, and the gateway never sees the
//! request. The gateway runs an engine driver for the worker, whose journal records its requests. A
//! direct request is opened there with its ticket, and closed from what the PyWorker posts. So the
//! pool counts it like any other.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    direct_tickets::{DirectTickets, OpenTicket},
    messages::{Deletions, GATEWAY_REQUEST_INDEX, PyWorkerStatus},
    transport::{MAX_SILENCE, PyWorkerTransport},
};
use crate::{
    config::PyWorkerSettings,
    engine::EngineDriver,
    gateway::workers::WorkerHandle,
    protocol::{
        control::{Measurement, Outcome},
        error::{ApiError, Cause},
        route::Ticket,
    },
    request::RequestInfo,
    slots::{JournalEntry, RequestEnd},
};

/// A PyWorker that has joined.
pub struct PyWorker {
    pub(super) handle: Arc<WorkerHandle>,
    driver: Arc<EngineDriver>,
    transport: Arc<PyWorkerTransport>,
    /// Whether the config lets clients call this worker directly.
    allows_direct_tickets: bool,
    /// How long a direct ticket stays open while the worker does not list its request. This is the
    /// endpoint's setting when the worker joined, and a reload does not change it.
    ticket_hold: Duration,
    direct_tickets: Mutex<DirectTickets>,
    /// The worker's latest status, from which a successor of this gateway adds the worker.
    pub(super) last_status: Mutex<Option<PyWorkerStatus>>,
}

impl PyWorker {
    pub(super) fn new(
        handle: Arc<WorkerHandle>,
        driver: Arc<EngineDriver>,
        transport: Arc<PyWorkerTransport>,
        settings: &PyWorkerSettings,
    ) -> Self {
        let ticket_hold = handle.endpoint.settings().scheduling.ticket_hold;
        Self {
            handle,
            driver,
            transport,
            allows_direct_tickets: settings.direct_tickets,
            ticket_hold,
            direct_tickets: Mutex::default(),
            last_status: Mutex::default(),
        }
    }

    /// Tells whether clients should be sent straight to this worker, and not through the gateway's
    /// relay.
    pub fn takes_direct_tickets(&self) -> bool {
        self.allows_direct_tickets && !self.transport.refuses_direct_tickets()
    }

    /// Turns a ticket for the relay into one for the PyWorker itself, and opens its request. Any
    /// earlier ticket with the same index is closed.
    pub async fn make_direct_ticket(
        &self,
        ticket: Ticket,
        request: &RequestInfo,
    ) -> Result<Ticket, ApiError> {
        let index = ticket.request_idx;
        let Some(signed) = self.transport.sign_ticket(ticket.cost, index).await else {
            return Err(Cause::WorkerFailed.because("signing failed"));
        };
        self.update_tickets(Outcome::Cancelled, |tickets| {
            self.driver.open_external(JournalEntry::of(request));
            tickets.issue(index, request.ticket, request.cost, Instant::now())
        });
        Ok(Ticket {
            url: signed.fields.url.to_string(),
            reqnum: signed.fields.reqnum,
            signature: signed.signature,
            ..ticket
        })
    }

    /// Closes the request of a client that has given up on this worker and asked `/route/` again.
    pub fn withdraw_ticket(&self, index: u64) {
        // The client may have found the worker dead.
        self.transport.suspect_unreachable();
        self.update_tickets(Outcome::Cancelled, |tickets| {
            tickets.close(index, Instant::now())
        });
    }

    pub(super) fn is_removed(&self) -> bool {
        self.handle.removed.is_cancelled()
    }

    pub(super) fn is_ready(&self) -> bool {
        self.driver.condition().is_ready()
    }

    /// Returns the time since the worker's last status.
    pub(super) fn silence(&self) -> Duration {
        self.transport.silence()
    }

    /// Takes in the worker's health and the requests that it is working on.
    pub(super) fn apply_status(&self, status: &PyWorkerStatus) {
        *self.last_status.lock() = Some(status.clone());
        let has_health_changed = self.transport.apply_status(status);
        if has_health_changed {
            self.driver.probe_soon();
        }
        let mut tickets = self.direct_tickets.lock();
        tickets.apply_status(&status.working_indexes(), Instant::now());
        self.driver.set_foreign_requests(tickets.unknown_requests());
    }

    /// Closes the requests that the worker has reported as finished.
    pub(super) fn apply_deletions(&self, deletions: &Deletions) {
        for (index, outcome) in deletions.outcomes() {
            if index == GATEWAY_REQUEST_INDEX {
                continue;
            }
            if outcome == Outcome::Refused {
                self.transport.note_direct_ticket_refused();
            }
            self.update_tickets(outcome, |tickets| {
                tickets.apply_deletion(index, outcome, Instant::now())
            });
        }
    }

    /// Closes the requests that the worker has not listed for `ticket_hold`.
    pub(super) fn expire_tickets(&self) {
        let is_silent = self.silence() >= MAX_SILENCE;
        let now = Instant::now();
        self.update_tickets(Outcome::Cancelled, |tickets| {
            if is_silent {
                // A worker that has stopped reporting is taken to be working on nothing.
                tickets.apply_status(&HashSet::new(), now);
            }
            tickets.expire(self.ticket_hold, now)
        });
    }

    /// Calls `update` with the locked tickets, and gives `outcome` to the tickets that it closes.
    /// Then tells the driver how many requests the worker is running without a ticket.
    fn update_tickets<Closed>(
        &self,
        outcome: Outcome,
        update: impl FnOnce(&mut DirectTickets) -> Closed,
    ) where
        Closed: IntoIterator<Item = OpenTicket>,
    {
        let mut tickets = self.direct_tickets.lock();
        for closed in update(&mut tickets) {
            self.end_request(closed, outcome);
        }
        self.driver.set_foreign_requests(tickets.unknown_requests());
    }

    fn end_request(&self, ticket: OpenTicket, mut outcome: Outcome) {
        if outcome == Outcome::Cancelled && !ticket.was_listed {
            // No status listed the request, so its ticket is taken to be unused. It is not billed,
            // and says nothing of the worker's speed.
            outcome = Outcome::Refused;
        }
        // A PyWorker reports no token counts, so the client's estimate has to do.
        let measurement = Measurement {
            output_tokens: if outcome == Outcome::Completed {
                ticket.cost
            } else {
                0
            },
            output_estimated: true,
            ..Measurement::default()
        };
        let error =
            (outcome == Outcome::Failed).then(|| "its worker could not reach the engine".into());
        self.driver.close_external(
            ticket.id,
            RequestEnd {
                error,
                ..outcome.into()
            },
            measurement,
        );
    }
}

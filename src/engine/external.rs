//! Accounts for requests that reach the engine without passing through its [`EngineDriver`].
//!
//! Another vendor's sidecar, such as Vast's PyWorker, takes requests straight from clients and
//! tells the gateway about them. Entering them in the driver's journal (its record of requests,
//! from which reports are made) makes them count as load and as usage.

use std::time::Instant;

use tokio::sync::oneshot;

use super::EngineDriver;
use crate::{
    protocol::{control::Measurement, ids::TicketId},
    slots::{JournalEntry, RequestEnd},
};

impl EngineDriver {
    /// Opens a request when a client is issued a ticket for the other sidecar.
    pub fn open_external(&self, entry: JournalEntry) {
        // No task here waits for this request's slot, so the receiver is not kept.
        let (waker, _) = oneshot::channel();
        self.update(|state| state.journal.admit(entry, waker, Instant::now()));
    }

    /// Records the end of an external request, with the token counts in `counts`.
    pub fn close_external(&self, ticket: TicketId, ending: RequestEnd, counts: Measurement) {
        self.update(|state| state.journal.finish(ticket, ending, counts, Instant::now()));
    }

    /// Sets the number of requests that the engine has beyond those in the journal.
    pub fn set_foreign_requests(&self, requests: u32) {
        let previous = std::mem::replace(&mut self.state.lock().foreign_requests, requests);
        if previous != requests {
            self.publish_change();
        }
    }
}

//! Accounts for requests that reach the engine without passing through its [`EngineDriver`].
//!
//! Another vendor's sidecar, such as Vast's PyWorker, takes requests straight from clients and
//! tells the gateway about them. Entering them in the driver's journal (its record of requests,
//! from which reports are made) makes them count as load and as usage.
//!
//! During a handover, another gateway process has requests on the engine too. The drivers of the two
//! then divide the slots, by the rule in `slots::share`.

use std::time::Instant;

use tokio::sync::oneshot;

use super::EngineDriver;
use crate::{
    limits::ResponseIndex,
    protocol::{control::Measurement, ids::TicketId},
    slots::{JournalEntry, Loan, RequestEnd, SlotShare},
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

    /// Leaves this many slots to other processes. Returns the number of slots that none of this
    /// driver's requests is running on.
    pub fn set_slots_aside(&self, slots: u32) -> u32 {
        self.set_share(SlotShare::AllBut(slots));
        let journal = &self.state.lock().journal;
        journal.slots().saturating_sub(journal.running())
    }

    /// Gives up the slots that this driver has no request for, and returns what it wants and keeps.
    pub fn trim_loan(&self) -> Loan {
        let journal = &mut self.state.lock().journal;
        let wanted = journal.open_count() as u32;
        let granted = journal.usable_slots().min(wanted).max(journal.running());
        journal.share = SlotShare::Borrowed(granted);
        Loan { wanted, granted }
    }

    pub fn share(&self) -> SlotShare {
        self.state.lock().journal.share
    }

    /// Sets the part of the engine's slots that this driver may use.
    pub fn set_share(&self, share: SlotShare) {
        let previous = std::mem::replace(&mut self.state.lock().journal.share, share);
        if previous != share {
            self.publish_change();
        }
    }

    /// Calls `access` with the locked index of stored responses, to copy it between processes.
    pub fn with_stored_responses<T>(&self, access: impl FnOnce(&mut ResponseIndex<u32>) -> T) -> T {
        access(&mut self.state.lock().responses)
    }
}

//! Accounts for requests that reach the engine without passing through its driver.

use tokio::sync::oneshot;

use super::EngineDriver;
use crate::{
    protocol::{control::Measure, ids::TicketId},
    slots::{Ending, Entry},
};

/// Another vendor's sidecar may take requests straight from clients, and then tells of them.
impl EngineDriver {
    pub fn open_unseen(&self, entry: Entry) {
        self.change(|state| {
            state
                .journal
                .admit(entry, oneshot::channel().0, std::time::Instant::now())
        });
    }

    pub fn close_unseen(&self, ticket: TicketId, ending: Ending, counts: Measure) {
        self.change(|state| {
            state
                .journal
                .finish(ticket, ending, counts, std::time::Instant::now())
        });
    }

    pub fn set_foreign(&self, requests: u32) {
        if std::mem::replace(&mut self.state.lock().foreign, requests) != requests {
            self.change(|_| ());
        }
    }

    pub fn probe_soon(&self) {
        self.probe_now.notify_one();
    }
}

//! For an engine behind somebody else's sidecar, which takes requests in its own way and may have routes of its own.

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::HeaderMap;
use tokio::sync::oneshot;

use super::Relay;
use crate::{
    net::{client::CallError, upstream::Upstream},
    pool::{Ending, Entry},
    wire::{control::Measure, ids::TicketId},
};

pub trait Courier: Send + Sync {
    /// The error follows "the engine at URL".
    fn probe(&self) -> BoxFuture<'_, Result<(), String>>;

    fn deliver<'a>(
        &'a self,
        path: &'a str,
        body: Vec<Bytes>,
        headers: HeaderMap,
    ) -> BoxFuture<'a, Result<Upstream, CallError>>;
}

/// Such a sidecar may also take requests straight from clients, and then tells of them.
impl Relay {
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

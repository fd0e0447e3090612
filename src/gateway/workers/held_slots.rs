//! Keeps an engine within its slots while it passes from one engine driver to the next.
//!
//! A driver runs no more requests at once than its engine has slots, but counts only its own. When
//! a reload gives an engine a new driver, the old one still has requests open. So the new driver
//! gets a placeholder for each of them, which takes a slot until one of those requests ends.
//!
//! For example, an engine with 4 slots runs 3 requests at the reload. The new driver opens 3
//! placeholders and can start 1 request. It can start another each time that an old request ends.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::{
    engine::EngineDriver,
    gateway::endpoints::Endpoint,
    protocol::{
        control::{Measurement, Outcome},
        ids::{TicketId, WorkerId},
    },
    request::{Flow, RequestInfo},
    slots::JournalEntry,
};

/// A placeholder has this in place of the name of an API key. No key can have that name.
pub(super) const PLACEHOLDER_KEY: &str = "(held slot)";
/// How often the old driver's requests are counted, and so the longest that a freed slot is idle.
const CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// The driver that an engine had before.
pub(super) struct PreviousDriver {
    pub driver: Arc<EngineDriver>,
    /// The departing worker that may still give that driver requests, if there is one.
    pub worker: Option<DepartingWorker>,
}

pub(super) struct DepartingWorker {
    pub id: WorkerId,
    pub endpoint: Arc<Endpoint>,
    /// Cancelled once the worker has been removed. Its id may then be another's.
    pub removed: CancellationToken,
}

impl PreviousDriver {
    /// Holds as many of `successor`'s slots as this driver needs, until it needs none. Call it
    /// before `successor` gets its first request.
    pub fn hold_slots_of(self, successor: Arc<EngineDriver>) {
        let mut held = HeldSlots {
            driver: successor,
            placeholders: Vec::new(),
        };
        held.resize(self.slots_needed());
        if held.placeholders.is_empty() {
            return;
        }
        tokio::spawn(async move {
            while !held.placeholders.is_empty() {
                sleep(CHECK_INTERVAL).await;
                held.resize(self.slots_needed());
            }
        });
    }

    /// Counts the open requests, and those that are on their way. The driver's own placeholders
    /// are among them, so the count also covers the drivers before it.
    fn slots_needed(&self) -> usize {
        let worker = self.worker.as_ref();
        let worker = worker.filter(|worker| !worker.removed.is_cancelled());
        let by_pool = worker.map_or(0, |worker| {
            let id = &worker.id;
            worker
                .endpoint
                .read_pool(|pool, _| pool.slots_still_needed(id))
        });
        self.driver.open_requests().max(by_pool as usize)
    }
}

struct HeldSlots {
    driver: Arc<EngineDriver>,
    /// The open placeholders, oldest first.
    placeholders: Vec<TicketId>,
}

impl HeldSlots {
    fn resize(&mut self, count: usize) {
        // The newest go first, because they may be waiting for a slot and not have one.
        while self.placeholders.len() > count
            && let Some(ticket) = self.placeholders.pop()
        {
            // A refused request teaches the driver nothing about its engine.
            let end = Outcome::Refused.into();
            self.driver
                .close_external(ticket, end, Measurement::default());
        }
        while self.placeholders.len() < count {
            let ticket = TicketId(rand::random());
            let no_issuer = "".into();
            let cost = 1;
            let info =
                RequestInfo::new(ticket, PLACEHOLDER_KEY.into(), no_issuer, Flow::Proxy, cost);
            self.driver.open_external(JournalEntry::of(&info));
            self.placeholders.push(ticket);
        }
    }
}

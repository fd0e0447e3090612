//! Makes one gateway's reports, and says when the next is due.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, sleep_until, timeout_at},
};

use super::Relay;
use crate::{
    pool::Subscriber,
    wire::control::{REPORT_INTERVAL, Report},
};

/// Changes that come closer together than this share a report. The gap grows with the snapshot, which keeps a busy
/// worker's reports to a fixed share of the gateway's time.
const MIN_GAP: Duration = Duration::from_millis(5);
const GAP_PER_OPEN_REQUEST: Duration = Duration::from_micros(200);

pub struct Reporter {
    relay: Arc<Relay>,
    subscriber: Subscriber,
    changes: watch::Receiver<()>,
    number: u64,
    last: Instant,
    gap: Duration,
}

impl Reporter {
    pub fn new(relay: Arc<Relay>) -> Self {
        let subscriber = relay.state.lock().journal.subscribe();
        Self { changes: relay.changed.subscribe(), relay, subscriber, number: 0, last: Instant::now(), gap: MIN_GAP }
    }

    pub fn report(&mut self) -> Report {
        self.changes.mark_unchanged();
        let state = self.relay.state.lock();
        let (open, finished) = state.journal.snapshot(self.subscriber);
        self.number += 1;
        self.last = Instant::now();
        self.gap = (MIN_GAP + GAP_PER_OPEN_REQUEST * open.len() as u32).min(REPORT_INTERVAL);
        Report {
            number: self.number,
            condition: state.condition(),
            engine: state.identity.as_ref().map(|identity| identity.facts()),
            max_waiting: state.journal.max_waiting(),
            open,
            finished,
        }
    }

    pub fn acknowledge(&self, number: u64) {
        self.relay.state.lock().journal.acknowledge(self.subscriber, number);
    }

    /// Returns once something has changed, or a second has passed since the last report.
    pub async fn due(&mut self) {
        let _ = timeout_at(self.last + REPORT_INTERVAL, self.changes.changed()).await;
        if self.last.elapsed() < self.gap {
            sleep_until(self.last + self.gap).await;
        }
    }
}

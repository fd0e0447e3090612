//! Makes one gateway's reports, and says when the next is due.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, sleep_until, timeout_at},
};

use super::EngineDriver;
use crate::{
    protocol::control::{REPORT_INTERVAL, Report, report_gap},
    slots::Subscriber,
};

pub struct Reporter {
    relay: Arc<EngineDriver>,
    subscriber: Subscriber,
    changes: watch::Receiver<()>,

    last: Instant,
    gap: Duration,
}

impl Reporter {
    pub fn new(relay: Arc<EngineDriver>) -> Self {
        let subscriber = relay.state.lock().journal.subscribe();
        Self {
            changes: relay.changed.subscribe(),
            relay,
            subscriber,
            last: Instant::now(),
            gap: report_gap(0),
        }
    }

    pub fn report(&mut self) -> Report {
        self.changes.mark_unchanged();
        let mut state = self.relay.state.lock();
        let (open, finished) = state
            .journal
            .snapshot(self.subscriber, Instant::now().into_std());
        state.reports += 1;
        self.last = Instant::now();
        self.gap = report_gap(open.len());
        let engine = state
            .identity
            .as_ref()
            .map(|identity| identity.facts(state.slot_guess.slots()));
        let report = Report::new(
            state.reports,
            engine,
            state.journal.max_waiting(),
            (open, finished),
        );
        Report {
            condition: state.condition(),
            foreign: state.foreign,
            ..report
        }
    }

    /// Takes in the gateway's answer to a report.
    pub fn follow(&self, acknowledged: u64, wants_trial: bool) {
        self.relay
            .state
            .lock()
            .journal
            .acknowledge(self.subscriber, acknowledged);
        if wants_trial {
            self.relay.start_trial();
        }
    }

    /// Puts the next report off until `pace` after the last.
    pub fn slow_to(&mut self, pace: Duration) {
        self.gap = self.gap.max(pace).min(REPORT_INTERVAL);
    }

    /// Returns once something has changed, or a second has passed since the last report.
    pub async fn due(&mut self) {
        let _ = timeout_at(self.last + REPORT_INTERVAL, self.changes.changed()).await;
        if self.last.elapsed() < self.gap {
            sleep_until(self.last + self.gap).await;
        }
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        self.relay.state.lock().journal.unsubscribe(self.subscriber);
    }
}

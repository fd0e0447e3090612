//! Makes the reports for one gateway, and says when the next one is due.
//!
//! A report is a snapshot of the worker: its state, its open requests, and the finished requests
//! that this gateway has not acknowledged yet. The requests come from the *journal*, which is the
//! [`EngineDriver`]'s record of them.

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

/// One gateway's subscription to a driver's journal. While it exists, the journal keeps finished
/// requests until they are acknowledged, or too many pile up.
pub struct Reporter {
    driver: Arc<EngineDriver>,
    subscriber: Subscriber,
    /// Signalled when the driver has something new to report.
    changes: watch::Receiver<()>,
    last_report_at: Instant,
    /// The least time from the last report to the next.
    min_gap: Duration,
    /// The digest of the list of models that the gateway is known to have.
    confirmed_models: Option<u64>,
    /// The digest of the engine's list at the last report.
    reported_models: u64,
}

impl Reporter {
    pub fn new(driver: Arc<EngineDriver>) -> Self {
        let subscriber = driver.state.lock().journal.subscribe();
        Self {
            changes: driver.changed.subscribe(),
            driver,
            subscriber,
            last_report_at: Instant::now(),
            min_gap: report_gap(0),
            confirmed_models: None,
            reported_models: 0,
        }
    }

    /// Makes a report of the worker as it is at this moment, and starts the wait for the next one.
    pub fn report(&mut self) -> Report {
        self.changes.mark_unchanged();
        let mut state = self.driver.state.lock();
        let (open, finished) = state
            .journal
            .snapshot(self.subscriber, Instant::now().into_std());
        state.report_count += 1;
        self.last_report_at = Instant::now();
        self.min_gap = report_gap(open.len());
        let engine = state.engine_info(&self.driver.endpoint);
        let max_waiting = state.journal.max_waiting();
        let mut report = Report::new(state.report_count, engine, max_waiting, (open, finished));
        report.condition = state.condition();
        let models = state.models.list();
        self.reported_models = models.digest();
        report.models = (self.confirmed_models != Some(models.digest())).then(|| models.clone());
        report.foreign = state.foreign_requests;
        state.journal.share.apply_to(&mut report);
        report
    }

    /// Acts on the gateway's response to a report: records its acknowledgement, and starts a trial
    /// (a one-token request that shows that the engine works) if the gateway asks for one.
    pub fn apply_response(&self, acknowledged: u64, wants_trial: bool) {
        self.acknowledge(acknowledged);
        if wants_trial {
            self.driver.start_trial();
        }
    }

    /// Leaves the list of models out of later reports while it has this digest. A gateway that gives
    /// no digest has no use for the list.
    pub fn confirm_models(&mut self, digest: Option<u64>) {
        self.confirmed_models = Some(digest.unwrap_or(self.reported_models));
    }

    /// Has the next report list the models, for a gateway that may have forgotten them.
    pub fn resend_models(&mut self) {
        self.confirmed_models = None;
    }

    /// Leaves the finished requests up to this number out of later reports.
    pub fn acknowledge(&self, number: u64) {
        let mut state = self.driver.state.lock();
        state.journal.acknowledge(self.subscriber, number);
    }

    /// Keeps the next report at least `gap` after the last one. A gap above [`REPORT_INTERVAL`] is
    /// cut to that interval.
    pub fn throttle(&mut self, gap: Duration) {
        self.min_gap = self.min_gap.max(gap).min(REPORT_INTERVAL);
    }

    /// Waits until the next report is due: after a change, or [`REPORT_INTERVAL`] after the last
    /// report, but never before the minimum gap is over.
    pub async fn wait_until_due(&mut self) {
        let _ = timeout_at(
            self.last_report_at + REPORT_INTERVAL,
            self.changes.changed(),
        )
        .await;
        if self.last_report_at.elapsed() < self.min_gap {
            sleep_until(self.last_report_at + self.min_gap).await;
        }
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        self.driver
            .state
            .lock()
            .journal
            .unsubscribe(self.subscriber);
    }
}

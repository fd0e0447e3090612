//! The usage of a gateway that has gone for good. Only a ticket's issuer records it, so another has to inherit that.

use std::time::Instant;

use parking_lot::Mutex;
use tokio::time::sleep;

use super::Sidecar;
use crate::{
    engine::Reporter,
    protocol::control::{FinishedRequest, REPORT_INTERVAL},
};

const MAX_KEPT: usize = 8192;

#[derive(Default)]
pub struct OrphanedUsage(Mutex<Vec<FinishedRequest>>);

impl OrphanedUsage {
    pub fn add(&self, requests: impl Iterator<Item = FinishedRequest>) {
        let mut kept = self.0.lock();
        let room = MAX_KEPT - kept.len();
        kept.extend(requests.take(room));
    }

    /// For one report. If that fails they are lost, which is better than billed twice.
    pub fn take(&self) -> Vec<FinishedRequest> {
        std::mem::take(&mut self.0.lock())
    }
}

impl Sidecar {
    /// Goes on reading in a gateway's place, until its last ticket has run or it is back. `reporter` was its own.
    pub(super) async fn wind_up(&self, issuer: &str, reporter: &mut Reporter) {
        let last_ticket = Instant::now() + self.relay.terms().ticket_ttl;
        while !self.links.borrow().reaches(issuer) {
            let is_over = Instant::now() >= last_ticket && !self.relay.has_open_from(issuer);
            let finished = reporter.report().finished;
            reporter.follow(finished.last().map_or(0, |done| done.number), false);
            self.estate
                .add(finished.into_iter().filter(|done| *done.issuer == *issuer));
            if is_over {
                return;
            }
            sleep(REPORT_INTERVAL).await;
        }
    }
}

//! Saves the usage of requests whose gateway has gone for good.
//!
//! Only the gateway that issued a ticket records its usage. If that gateway goes while its requests
//! are still running, the sidecar collects them as they finish and hands them to another gateway.

use std::time::Instant;

use parking_lot::Mutex;
use tokio::time::sleep;

use super::Sidecar;
use crate::{
    engine::Reporter,
    protocol::control::{FinishedRequest, REPORT_INTERVAL},
};

/// The most requests that are kept while no gateway answers. Later ones are dropped, to bound
/// memory.
const MAX_REQUESTS: usize = 8192;

/// Finished requests whose tickets came from a gateway that has gone, and which no other gateway
/// has been sent yet.
#[derive(Default)]
pub struct OrphanedUsage(Mutex<Vec<FinishedRequest>>);

impl OrphanedUsage {
    fn add(&self, requests: impl Iterator<Item = FinishedRequest>) {
        let mut kept = self.0.lock();
        let room = MAX_REQUESTS - kept.len();
        kept.extend(requests.take(room));
    }

    /// Takes all the requests out, for one report. If that report fails they are lost, which is
    /// better than billing them twice.
    pub fn take(&self) -> Vec<FinishedRequest> {
        std::mem::take(&mut self.0.lock())
    }
}

impl Sidecar {
    /// Collects the finished requests of a gateway that has gone, by reading the reports that its
    /// `reporter` would have sent it. It runs until all that gateway's tickets have run or expired,
    /// or until the gateway answers again.
    pub(super) async fn collect_orphaned_usage(&self, gateway_id: &str, reporter: &mut Reporter) {
        let tickets_expire_at = Instant::now() + self.driver.limits().ticket_ttl;
        while !self.links.borrow().is_gateway_answering(gateway_id) {
            // This is checked before the report is made, so that the last report misses no request.
            let is_last_report =
                Instant::now() >= tickets_expire_at && !self.driver.has_open_from(gateway_id);
            let finished = reporter.report().finished;
            reporter.acknowledge(finished.last().map_or(0, |request| request.number));
            let orphaned = finished
                .into_iter()
                .filter(|request| *request.issuer == *gateway_id);
            self.orphaned_usage.add(orphaned);
            if is_last_report {
                return;
            }
            sleep(REPORT_INTERVAL).await;
        }
    }
}

//! Feeds the sidecar's [`Unbilled`](super::unbilled::Unbilled) requests from the driver's reports,
//! logs any usage that is lost, and holds a stopping sidecar back until its usage is billed.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::time::sleep;

use super::{Sidecar, links::Links, unbilled::ORPHAN_DELAY};
use crate::{engine::Reporter, protocol::control::Report};

/// The longest that a stopping sidecar waits for its usage to be billed. It outlasts a gateway's
/// restart, and leaves time to give a lost gateway's requests to another.
const MAX_WAIT_FOR_BILLING: Duration = ORPHAN_DELAY.saturating_add(Duration::from_secs(5));
const POLL_INTERVAL: Duration = Duration::from_millis(10);

impl Sidecar {
    /// Keeps those of a report's finished requests that are new, until they are billed.
    pub(super) fn collect_unbilled(&self, report: &Report) {
        let links = self.links.borrow();
        let mut unbilled = self.unbilled.lock();
        unbilled.collect(&report.finished, self.static_issuer(&links));
        if let Some(requests) = unbilled.take_losses(Instant::now()) {
            tracing::error!(
                requests,
                "usage is lost: too many finished requests are waiting for a gateway to bill them"
            );
        }
    }

    /// Returns the gateway that bills the requests with the static token, which have no ticket. It
    /// is the first `--gateway` that has ever accepted this sidecar.
    pub(super) fn static_issuer<'a>(&self, links: &'a Links) -> Option<&'a Arc<str>> {
        let mut urls = self.settings.gateways.iter().chain(links.urls());
        urls.find_map(|url| links.get(url)?.gateway_id.as_ref())
    }

    /// Waits until every finished request is billed, for [`MAX_WAIT_FOR_BILLING`] at most. The
    /// uplinks have to be running meanwhile.
    pub(super) async fn wait_until_billed(&self) {
        let deadline = Instant::now() + MAX_WAIT_FOR_BILLING;
        let mut reporter = Reporter::new(self.driver.clone());
        loop {
            let report = reporter.report();
            self.collect_unbilled(&report);
            reporter.acknowledge(report.finished.last().map_or(0, |request| request.number));
            let has_ever_joined = self.static_issuer(&self.links.borrow()).is_some();
            if self.unbilled.lock().count() == 0 || !has_ever_joined || Instant::now() >= deadline {
                return;
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Logs the requests that will never be billed, now that the sidecar has sent its last report.
    pub(super) fn log_usage_left_behind(&self) {
        let requests = self.unbilled.lock().count_with_losses();
        if requests > 0 {
            tracing::error!(
                requests,
                "usage is lost: the sidecar stops, and no gateway has acknowledged these requests"
            );
        }
    }
}

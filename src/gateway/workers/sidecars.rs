//! The gateway's side of the sidecar protocol. This file answers reports, and `joins` lets sidecars in.

use std::{sync::Arc, time::Duration};

use tokio::sync::broadcast;

use super::{
    authority::Authority, handle::WorkerHandle, launch_tokens::LaunchTokens, registry::Registry,
    report_checks, report_throttle::ReportThrottle, session::SidecarSession,
    sidecar_config::SidecarConfigs,
};
use crate::{
    gateway::{endpoints::Endpoint, keys::SigningKeys},
    protocol::{
        control::{Report, ReportResponse},
        error::{ApiError, Cause},
        status::WorkerState,
    },
    routing::WorkerFeedback,
    transport::Connector,
};

/// The most reports that wait to be passed on to another process. They are taken every 10 ms.
pub const MAX_RELAYED_REPORTS: usize = 4096;
/// While a predecessor drains, requests are charged this long after their report. If it has resumed
/// a stream, it says how to bill that request in its next call, and those are 10 ms apart.
const CHARGE_DELAY: Duration = Duration::from_millis(40);

/// Handles the calls of all sidecars.
pub struct Sidecars {
    pub gateway_id: Arc<str>,
    /// Whether other gateways may share the store (the database), and so may start workers that
    /// this one has not heard of yet.
    pub is_store_shared: bool,
    pub registry: Arc<Registry>,
    pub launch_tokens: Arc<LaunchTokens>,
    /// The keys are here for their clock, which sidecars follow to check tickets.
    pub signing_keys: Arc<SigningKeys>,
    pub configs: Arc<SidecarConfigs>,
    pub throttle: Arc<ReportThrottle>,
    pub authority: Authority,
    /// Opens the connections to sidecars.
    pub connector: Connector,
    /// Passes the reports on to the other processes of a handover, while there are any.
    pub applied_reports: broadcast::Sender<(Arc<WorkerHandle>, Arc<Report>)>,
}

impl Sidecars {
    /// Finds the sidecar of this id, if `secret` is the one that it was given for its reports.
    pub fn authenticate(
        &self,
        id: &str,
        secret: Option<&str>,
    ) -> Result<Arc<WorkerHandle>, ApiError> {
        let worker = self.registry.get(id).ok_or_else(unknown_worker)?;
        match worker.session() {
            Some(session) if session.report_secret.digest().matches(secret) => Ok(worker),
            _ => Err(unknown_worker()),
        }
    }

    /// Applies a sidecar's report and answers it. A report in the state `stopped` is its last, and
    /// removes the worker.
    pub fn report(
        &self,
        worker: &Arc<WorkerHandle>,
        mut report: Report,
    ) -> Result<ReportResponse, ApiError> {
        self.throttle.count_report();
        report_checks::limit(&mut report);
        // A successor learns of the worker from a single report, so each has to have the models.
        if report.models.is_none() {
            let last = worker
                .session()
                .and_then(|session| session.last_report.load_full());
            report.models = last.and_then(|last| last.models.clone());
        }
        let report = Arc::new(report);
        let endpoint = &worker.endpoint;
        let config_version = report.config_version;
        // A handover may begin or be undone meanwhile, so this is asked before and after.
        let takes_orphans = || !report.orphaned.is_empty() && self.may_bill(endpoint, &report);
        let took_orphans_before = takes_orphans();
        let feedback = self
            .apply_and_publish(worker, report.clone())
            .ok_or_else(unknown_worker)?;
        // After a handover, the config that counts is the successor's.
        let config = self
            .configs
            .if_changed_from(config_version, endpoint)
            .filter(|_| endpoint.bills_sidecars());
        Ok(ReportResponse {
            acknowledged: feedback.acknowledged,
            revoked_tickets: endpoint.revoked_tickets(&worker.spec.id),
            has_taken_orphans: took_orphans_before && takes_orphans(),
            now_ms: self.signing_keys.now_ms(),
            condition: feedback.condition,
            reserved: feedback.reserved,
            wants_trial: feedback.wants_trial,
            wants_tunnel: worker.session().is_some_and(SidecarSession::wants_tunnel),
            retired: feedback.retired,
            drained: feedback.drained,
            models_digest: Some(feedback.models_digest),
            min_report_gap_ms: self.throttle.gap().as_millis() as u64,
            config,
        })
    }

    /// Does the same as [`Self::apply`], and passes the report on to any other process.
    pub(super) fn apply_and_publish(
        &self,
        worker: &Arc<WorkerHandle>,
        report: Arc<Report>,
    ) -> Option<WorkerFeedback> {
        let feedback = self.apply(worker, &report)?;
        // This fails if there is no other process.
        let _ = self.applied_reports.send((worker.clone(), report));
        Some(feedback)
    }

    /// Applies a report to the pool, and bills its requests. Returns `None` if the worker has left.
    pub(super) fn apply(
        &self,
        worker: &WorkerHandle,
        report: &Arc<Report>,
    ) -> Option<WorkerFeedback> {
        let session = worker.session()?;
        let endpoint = &worker.endpoint;
        let mut feedback = endpoint.apply_report(&worker.spec, report)?;
        session.keep_if_latest(report);
        let delay = (self.applied_reports.receiver_count() > 0).then_some(CHARGE_DELAY);
        // A request is acknowledged only once it is billed, which a process that has handed over
        // leaves to its successor.
        if report_checks::is_stale(report, self.signing_keys.now_ms()) {
            feedback.acknowledged = 0;
        } else if let Some(billed) =
            endpoint.bill_report(&session.billing_name, &worker.spec, report, delay)
        {
            feedback.acknowledged = feedback.acknowledged.min(billed);
        }
        if report.condition.state == WorkerState::Stopped {
            self.registry.remove(&worker.spec.id, "it has left");
        }
        Some(feedback)
    }

    /// Tells whether this process would bill a report's requests at this moment.
    fn may_bill(&self, endpoint: &Endpoint, report: &Report) -> bool {
        endpoint.bills_sidecars() && !report_checks::is_stale(report, self.signing_keys.now_ms())
    }
}

pub(super) fn unknown_worker() -> ApiError {
    Cause::UnknownWorker.because("the gateway does not know this worker; join again")
}

//! Bills the requests that an endpoint's workers report as finished: counts them in the metrics, and
//! against their keys' limits, budgets and usage.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Accounting, Correction, Endpoint};
use crate::{
    gateway::{keys::is_storable, requests::Breakage},
    protocol::{
        control::{FinishedRequest, Outcome, Report},
        usage::{MarkKey, Totals},
    },
    routing::WorkerSpec,
};

impl Endpoint {
    /// Charges the newly finished requests of a bare engine's report.
    pub(super) fn bill_bare_report(
        &self,
        worker: &WorkerSpec,
        report: &Report,
        newly_finished: &[FinishedRequest],
    ) {
        let closed = self.apply_to_requests(&worker.id, report);
        for request in newly_finished {
            if request.issuer == self.accounting.gateway_id {
                self.charge(request, worker, None);
            }
        }
        closed.into_iter().for_each(|request| self.close(request));
    }

    /// Charges those of a sidecar's finished requests that have not been charged before: the ones
    /// whose tickets this gateway issued, and the orphans, whose own gateway has gone. `sidecar`
    /// names its run. Returns the number up to which requests have been dealt with, if the report
    /// has any. With a `delay`, this gateway's own requests are charged that much later.
    pub fn bill_report(
        self: &Arc<Self>,
        sidecar: &Arc<str>,
        worker: &WorkerSpec,
        report: &Report,
        delay: Option<Duration>,
    ) -> Option<u64> {
        let Accounting {
            gateway_id, usage, ..
        } = &self.accounting;
        let mark_key = |issuer: &Arc<str>| MarkKey {
            sidecar: sidecar.clone(),
            issuer: issuer.clone(),
        };
        for orphans in report.orphaned.chunk_by(|a, b| a.issuer == b.issuer) {
            let issuer = &orphans[0].issuer;
            if is_storable(issuer) {
                let (unbilled, _) = usage.marks().claim(mark_key(issuer), orphans);
                for request in unbilled {
                    self.charge(request, worker, Some(mark_key(issuer)));
                }
            }
        }
        // A request holds its budgets until it is closed, so that comes after its charge.
        let closed = self.apply_to_requests(&worker.id, report);
        if report.finished.is_empty() {
            return None;
        }
        let (unbilled, mark) = usage.marks().claim(mark_key(gateway_id), &report.finished);
        let Some(delay) = delay.filter(|_| !unbilled.is_empty()) else {
            for request in unbilled {
                self.charge(request, worker, None);
            }
            closed.into_iter().for_each(|request| self.close(request));
            return Some(mark);
        };
        let endpoint = self.clone();
        let worker = worker.clone();
        let unbilled: Vec<_> = unbilled.into_iter().cloned().collect();
        let due = tokio::time::sleep(delay);
        tokio::spawn(async move {
            due.await;
            for request in &unbilled {
                endpoint.charge(request, &worker, None);
            }
            closed
                .into_iter()
                .for_each(|request| endpoint.close(request));
        });
        Some(mark)
    }

    /// Tells whether this process bills sidecars' requests, which it does until it hands over.
    pub fn bills_sidecars(&self) -> bool {
        !self.accounting.usage.marks().is_frozen
    }

    /// Counts a finished request in the metrics, and against its key's token limit and usage.
    /// `orphan_of` is set for another gateway's request.
    pub(super) fn charge(
        &self,
        request: &FinishedRequest,
        worker: &WorkerSpec,
        orphan_of: Option<MarkKey>,
    ) {
        let Some(request) = self.deliveries.check(request, worker) else {
            return;
        };
        let request = &*request;
        let correction = self.corrections.take(request.ticket);
        if matches!(correction, Some(Correction::Test)) {
            return;
        }
        let breakage = self.requests.lock().broken.take(&worker.id, request.ticket);
        if breakage != Some(Breakage::Counted) {
            self.counters.record_outcome(request.outcome, 1);
        }
        self.counters.record_measurement(request);

        let measurement = match correction {
            Some(correction) => correction.billed(request.measurement),
            None => Some(request.measurement),
        };
        // A cloud may name a launched worker's true price only after the worker has joined.
        let launch = worker.launch.as_ref();
        let present_price =
            launch.and_then(|_| self.read_pool(|pool, _| pool.price_of(&worker.id)));
        let mut used = Totals::of(
            &measurement.unwrap_or(request.measurement),
            present_price.unwrap_or(worker.price),
            self.settings().token_prices,
        );
        let Accounting {
            api_keys, usage, ..
        } = &self.accounting;
        if self.settings().hosted.is_some() {
            used.dollars = self.hosted.settle(request, used.dollars);
            if request.outcome == Outcome::Failed {
                self.hosted.record_failure(Instant::now());
            }
        }
        api_keys.settle(&request.key, request.ticket, &used);
        // A key is not billed for a request that a worker refused or failed.
        if measurement.is_some()
            && matches!(request.outcome, Outcome::Completed | Outcome::Cancelled)
        {
            match orphan_of {
                Some(source) => usage.add_orphan(source, request, &self.name, used),
                None => usage.add(&request.key, &self.name, used),
            }
        }
    }
}

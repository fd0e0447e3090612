//! Passes sidecars and their reports between the gateway processes of a handover.
//!
//! A sidecar reports to one address, and so to one of the processes. That process passes each report
//! on in a [`SidecarRecord`], with all that the other needs to add the sidecar if it does not know
//! it. The sidecar itself notices nothing, unless it has a tunnel. A tunnel cannot be passed on, so
//! that sidecar opens another to the new process.

use std::{net::SocketAddr, sync::Arc};

use serde::{Deserialize, Serialize};
use tokio::sync::broadcast::{self, error::TryRecvError};

use super::{
    handle::{NewWorker, WorkerHandle},
    registry::Insertion,
    session::SidecarSession,
    sidecars::Sidecars,
};
use crate::{
    gateway::endpoints::ConfigSnapshot,
    protocol::{
        base_url::BaseUrl,
        control::Report,
        gpu::GpuInfo,
        ids::{LaunchId, WorkerId},
        secret::Secret,
    },
};

/// One sidecar with one of its reports. Another release may read this, so no field may be renamed.
#[derive(Serialize, Deserialize)]
pub struct SidecarRecord {
    id: WorkerId,
    pub endpoint: Arc<str>,
    url: BaseUrl,
    listen: SocketAddr,
    price: f64,
    relayed: bool,
    #[serde(default)]
    gpus: Arc<[GpuInfo]>,
    pub launch: Option<LaunchId>,
    /// The digest of the secret with which the sidecar joins, in hex.
    join_proof: String,
    report_secret: Secret,
    /// Whether the sidecar has answered at its URL.
    is_verified: bool,
    /// Whether the sidecar is in the pool, and is not being drained.
    is_staying: bool,
    report: Arc<Report>,
}

/// The reports that this process has applied since [`Sidecars::subscribe`].
pub struct ReportFeed {
    receiver: broadcast::Receiver<(Arc<WorkerHandle>, Arc<Report>)>,
    registry: Arc<super::Registry>,
}

impl ReportFeed {
    /// Returns the reports since the last call. If some were dropped, later ones make up for them.
    pub fn take(&mut self) -> Vec<SidecarRecord> {
        let mut records = Vec::new();
        loop {
            match self.receiver.try_recv() {
                Ok((worker, report)) => {
                    records.extend(SidecarRecord::new(&worker, report, &self.registry))
                }
                Err(TryRecvError::Lagged(_)) => {}
                Err(TryRecvError::Empty | TryRecvError::Closed) => return records,
            }
        }
    }
}

impl SidecarRecord {
    fn new(worker: &WorkerHandle, report: Arc<Report>, registry: &super::Registry) -> Option<Self> {
        let session = worker.session()?;
        let spec = &worker.spec;
        Some(Self {
            id: spec.id.clone(),
            endpoint: worker.endpoint.name.clone(),
            url: spec.url.clone(),
            listen: session.listen,
            price: spec.price,
            relayed: spec.relayed,
            gpus: spec.gpus.clone(),
            launch: spec.launch.clone(),
            join_proof: session.join_proof.hex(),
            report_secret: session.report_secret.clone(),
            is_verified: registry.is_verified(worker),
            is_staying: worker
                .endpoint
                .read_pool(|pool, _| pool.is_staying(&spec.id)),
            report,
        })
    }
}

impl Sidecars {
    pub fn subscribe(&self) -> ReportFeed {
        ReportFeed {
            receiver: self.applied_reports.subscribe(),
            registry: self.registry.clone(),
        }
    }

    /// Lists the sidecars with their latest reports. A silent one is left out, because its report
    /// would look fresh to the other process.
    pub fn export(&self) -> Vec<SidecarRecord> {
        let record_of = |worker: Arc<WorkerHandle>| {
            let report = worker.session()?.last_report.load_full()?;
            SidecarRecord::new(&worker, report, &self.registry).filter(|_| !worker.is_silent())
        };
        self.registry
            .all()
            .into_iter()
            .filter_map(record_of)
            .collect()
    }

    /// Adds a sidecar that has joined another process, unless this one has it already, or its config
    /// has no place for it.
    pub fn adopt(&self, snapshot: &ConfigSnapshot, record: &SidecarRecord) {
        let is_allowed = || {
            let networks = &snapshot.config.worker_networks;
            record.url.is_tunnel() || networks.check_url(&record.url).is_ok()
        };
        if self.registry.get(record.id.as_str()).is_some() || !is_allowed() {
            return;
        }
        let endpoint = snapshot.endpoints.get(&record.endpoint);
        let Some((endpoint, join_proof)) = endpoint.zip(record.join_proof.parse().ok()) else {
            return;
        };
        let worker = NewWorker {
            id: record.id.clone(),
            url: record.url.clone(),
            price: record.price,
            launch: record.launch.clone(),
            endpoint: endpoint.clone(),
            removed: self.registry.removal_token(),
        };
        let session = SidecarSession::new(
            &record.id,
            join_proof,
            record.report_secret.clone(),
            record.listen,
            &record.gpus,
        );
        let Ok(Insertion::Added(worker)) = self.add(snapshot, worker, session, record.relayed)
        else {
            return;
        };
        if record.url.is_tunnel() {
            // Requests wait for the new tunnel, which is only a few round trips away.
            endpoint.record_tunnel(&record.id, Ok(()));
        } else if record.is_verified {
            self.registry.mark_verified(&worker);
            endpoint.record_reachability(&record.id, Ok(()));
        }
    }

    /// Waits up to a few seconds for the adopted sidecars' tunnels. A process that handed over before
    /// it had them would never get them, and could not finish its queue.
    pub async fn wait_for_adopted_tunnels(&self) {
        for worker in self.registry.all() {
            if let Some(tunnels) = worker
                .session()
                .and_then(|session| session.tunnels.as_ref())
            {
                tunnels.wait_for_first().await;
            }
        }
    }

    /// Applies a report that has reached a predecessor, as if it had come here.
    pub fn apply_relayed(&self, record: SidecarRecord) {
        if let Some(worker) = self.registry.get(record.id.as_str()) {
            self.apply_and_publish(&worker, record.report);
        }
    }

    /// Makes a draining process see a sidecar as the serving process does.
    pub fn follow(&self, snapshot: &ConfigSnapshot, record: SidecarRecord) {
        // A draining process accepts no connections, so it would never get a new sidecar's tunnel.
        if !record.url.is_tunnel() {
            self.adopt(snapshot, &record);
        }
        if let Some(worker) = self.registry.get(record.id.as_str()) {
            worker.endpoint.set_retired(&record.id, !record.is_staying);
            self.apply(&worker, &record.report);
        }
    }
}

//! What the gateway keeps about one run of a sidecar.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use arc_swap::ArcSwapOption;

use crate::{
    protocol::{
        control::Report,
        gpu::{self, GpuInfo},
        ids::WorkerId,
        secret::{Digest, Secret},
    },
    transport::tunnel::TunnelTransport,
};

/// What the gateway knows of a sidecar that has joined, with the secrets by which it recognises it.
pub struct SidecarSession {
    /// The digest of a secret that the sidecar chose. Only its holder may join under this id again.
    pub join_proof: Digest,
    /// The bearer token of the sidecar's reports, which the gateway chose.
    pub report_secret: Secret,
    /// The address on which the sidecar says that it listens.
    pub listen: SocketAddr,
    /// The GPUs that the sidecar says it has.
    pub gpus: Arc<[GpuInfo]>,
    /// The name of this run of the sidecar in the billing marks. Another run may have the same id.
    pub billing_name: Arc<str>,
    /// The report with the highest number, from which a successor learns the sidecar's load.
    pub last_report: ArcSwapOption<Report>,
    /// The sidecar's tunnels, if the gateway reaches it that way and not at a URL.
    pub tunnels: Option<Arc<TunnelTransport>>,
    /// Set while the gateway has tried for some time to reach the sidecar's URL, and never has.
    pub is_out_of_reach: AtomicBool,
}

impl SidecarSession {
    pub fn new(
        id: &WorkerId,
        join_proof: Digest,
        report_secret: Secret,
        listen: SocketAddr,
        gpus: &[GpuInfo],
    ) -> Self {
        Self {
            billing_name: format!("{id}@{:.16}", join_proof.hex()).into(),
            last_report: ArcSwapOption::empty(),
            join_proof,
            report_secret,
            listen,
            gpus: gpu::bounded(gpus),
            tunnels: None,
            is_out_of_reach: AtomicBool::new(false),
        }
    }

    /// Tells whether the gateway has no way to the sidecar, unless the sidecar opens a tunnel.
    pub fn wants_tunnel(&self) -> bool {
        match &self.tunnels {
            Some(tunnels) => !tunnels.is_connected(),
            None => self.is_out_of_reach.load(Ordering::Relaxed),
        }
    }

    pub fn keep_if_latest(&self, report: &Arc<Report>) {
        if self
            .last_report
            .load()
            .as_ref()
            .is_none_or(|last| last.number < report.number)
        {
            self.last_report.store(Some(report.clone()));
        }
    }
}

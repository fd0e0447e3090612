//! A Kubernetes cluster, the pods that usher starts in it, and those that it finds there.

use std::{path::PathBuf, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use crate::protocol::{backend::Backend, secret::Secret};

/// One namespace of a cluster. What is `None` is taken from the gateway's own pod, or else chosen as kubectl would.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cluster {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    pub namespace: Option<String>,
}

/// What only a group of pods has.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct PodTemplate {
    /// The name of a PodTemplate.
    pub template: Option<String>,
    /// `None` leaves the GPUs to the template.
    pub gpus: Option<u32>,
    /// Not serialized, since another timeout is no reason to replace workers.
    #[serde(skip)]
    pub schedule_timeout: Duration,
}

impl Default for PodTemplate {
    fn default() -> Self {
        Self {
            template: None,
            gpus: None,
            schedule_timeout: Duration::from_secs(30),
        }
    }
}

/// Pods that something else runs, each of which is a bare engine.
#[derive(Debug, Clone, PartialEq)]
pub struct Discovery {
    /// It goes into the workers' ids, since two endpoints may find the same pod.
    pub endpoint: Arc<str>,
    pub cluster: Cluster,
    pub selector: String,
    pub port: u16,
    pub price: f64,
    pub slots: Option<u32>,
    pub max_waiting: u32,
    pub backend: Option<Backend>,
    pub model: Option<String>,
    pub engine_key: Option<Secret>,
}

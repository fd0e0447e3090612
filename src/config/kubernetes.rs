//! The Kubernetes settings: which cluster to call, what the pods that usher starts look like, and
//! which existing pods to use as engines.

use std::{path::PathBuf, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use crate::protocol::{backend::Backend, secret::Secret};

/// One namespace of a Kubernetes cluster. A gateway in a pod uses that pod's cluster unless
/// `kubeconfig` or `context` is set. Otherwise a field that is `None` is chosen as by kubectl.
///
/// The database's record of each pod that usher started holds this as JSON, so the names of the
/// fields must never change.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KubernetesTarget {
    pub kubeconfig: Option<PathBuf>,
    /// The name of a context in the kubeconfig.
    pub context: Option<String>,
    pub namespace: Option<String>,
}

/// The settings that an `[[endpoints.groups]]` table has only with `provider = "kubernetes"`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PodSettings {
    /// The name of the PodTemplate object, in the cluster, from which pods are made.
    pub template: Option<String>,
    /// The number of GPUs that each pod asks for. `None` leaves that to the PodTemplate object.
    pub gpus: Option<u32>,
    /// The age from which an unschedulable pod counts as a failed start.
    pub schedule_timeout: Duration,
}

impl Default for PodSettings {
    fn default() -> Self {
        Self {
            template: None,
            gpus: None,
            schedule_timeout: Duration::from_secs(30),
        }
    }
}

/// An `[[endpoints.discover]]` table. It finds pods that something other than usher runs, and uses
/// each as a bare engine (one with no sidecar).
#[derive(Debug, Clone, PartialEq)]
pub struct DiscoveryConfig {
    /// The endpoint's name. It goes into the workers' ids, since two endpoints may find the same
    /// pod.
    pub endpoint: Arc<str>,
    /// Where to look for the pods.
    pub kubernetes: KubernetesTarget,
    /// The label selector that the pods must match.
    pub selector: String,
    /// The port on which each pod's engine listens.
    pub port: u16,
    /// The price of a pod, in dollars per hour, unless the pod's `usher.price` annotation overrides
    /// it.
    pub price: f64,
    /// The number of requests that an engine runs at once, unless the pod's `usher.slots`
    /// annotation overrides it. `None` asks the engine.
    pub slots: Option<u32>,
    /// The most requests that are queued for an engine while all its slots are taken.
    pub max_waiting: u32,
    /// The kind of engine. `None` takes the endpoint's, or else detects it.
    pub backend: Option<Backend>,
    /// The engines' name for the model. `None` asks each engine.
    pub model: Option<String>,
    /// The API key that the engines require.
    pub engine_key: Option<Secret>,
}

//! Finds the engines that something other than usher runs in a Kubernetes cluster, such as a
//! Deployment. Each running pod that matches a label selector becomes a bare engine: a worker that
//! has no sidecar.

use std::{
    collections::HashSet,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::timeout;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    LAUNCH_LABEL,
    api::{ApiClient, Pod},
};
use crate::{
    config::{BareWorker, DiscoveryConfig, EngineSettings, values},
    protocol::ids::WorkerId,
};

/// The timeout of one search, over all of its pages of pods.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(30);
/// The annotation with which a pod overrides the configured `slots`.
const SLOTS_ANNOTATION: &str = "usher.slots";
/// The annotation with which a pod overrides the configured `price`.
const PRICE_ANNOTATION: &str = "usher.price";

/// Searches for the pods of one `[[endpoints.discover]]` section.
pub struct PodDiscovery {
    api: ApiClient,
    settings: DiscoveryConfig,
    /// The last search's warnings about invalid annotations, so that each is logged only once.
    last_warnings: Mutex<HashSet<String>>,
}

impl PodDiscovery {
    pub fn new(settings: &DiscoveryConfig) -> Self {
        Self {
            api: ApiClient::new(&settings.kubernetes),
            settings: settings.clone(),
            last_warnings: Mutex::default(),
        }
    }

    /// Returns a worker for each running pod that the selector matches. An error says nothing about
    /// which pods are still there.
    pub async fn find(&self) -> Result<Vec<BareWorker>, String> {
        // Pods that usher started itself are left out, since they join through their sidecars.
        let selector = format!("{},!{LAUNCH_LABEL}", self.settings.selector);
        let mut warnings = HashSet::new();
        let search = self
            .api
            .list_pods(&selector, |pod| self.worker_of(&pod, &mut warnings));
        let workers = timeout(SEARCH_TIMEOUT, search)
            .await
            .map_err(|_| format!("Kubernetes listed no pods within {SEARCH_TIMEOUT:?}"))?
            .map_err(|error| error.to_string())?;

        let mut last_warnings = self.last_warnings.lock();
        for warning in warnings.difference(&last_warnings) {
            tracing::warn!(endpoint = &*self.settings.endpoint, "{warning}");
        }
        *last_warnings = warnings;
        Ok(workers)
    }

    /// Describes a pod as a worker, unless it has no address, is not running or is being deleted.
    fn worker_of(&self, pod: &Pod, warnings: &mut HashSet<String>) -> Option<BareWorker> {
        let settings = &self.settings;
        let ip: IpAddr = pod.status.pod_ip.as_ref()?.parse().ok()?;
        let is_running = pod.status.phase.as_deref() == Some("Running");
        if !is_running || pod.metadata.deletion_timestamp.is_some() {
            return None;
        }
        let address = SocketAddr::new(ip, settings.port);
        let slots = parse_annotation(pod, SLOTS_ANNOTATION, values::positive_count, warnings);
        let engine = EngineSettings {
            key: settings.engine_key.clone(),
            backend: settings.backend,
            model: settings.model.clone(),
            slots: slots.or(settings.slots),
            max_waiting: settings.max_waiting,
            ..EngineSettings::new(&address.into())
        };

        // A StatefulSet gives a new pod the old one's name, so the id needs more than the name.
        let uid = pod.metadata.uid.as_deref()?;
        let identity = format!("{} {uid} {address}", settings.endpoint);
        let id = WorkerId::sanitized(pod.name()).with_suffix(xxh3_64(identity.as_bytes()));

        let price = parse_annotation(pod, PRICE_ANNOTATION, values::price, warnings);
        Some(BareWorker {
            id,
            price: price.unwrap_or(settings.price),
            engine,
        })
    }
}

/// Returns the value of a pod's annotation. An invalid one only adds a warning, so that a typing
/// mistake does not take an engine out of the pool.
fn parse_annotation<T>(
    pod: &Pod,
    key: &str,
    parse: fn(&str) -> Result<T, String>,
    warnings: &mut HashSet<String>,
) -> Option<T> {
    match parse(pod.annotation(key)?) {
        Ok(value) => Some(value),
        Err(why) => {
            let name = pod.name();
            warnings.insert(format!(
                "the annotation {key} of pod {name} is ignored: {why}"
            ));
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::config::parse;

    const CONFIG: &str = "
        [[endpoints]]
        name = 'llm'
        [[endpoints.discover]]
        selector = 'app=vllm'
        price = 0.5
        slots = 7";

    /// Returns the worker that discovery makes of a pod, if any.
    fn discover(metadata: Value, phase: &str, ip: &str) -> Option<BareWorker> {
        let config = parse(CONFIG.as_bytes(), &|_, _| None).unwrap();
        let discovery = PodDiscovery::new(&config.endpoints[0].discover[0]);
        let pod = json!({"metadata": metadata, "status": {"phase": phase, "podIP": ip}});
        discovery.worker_of(&serde_json::from_value(pod).unwrap(), &mut HashSet::new())
    }

    #[test]
    fn only_a_running_pod_with_an_address_is_a_worker() {
        let metadata = || json!({"name": "a", "uid": "1"});
        let worker = discover(metadata(), "Running", "fd00::5").unwrap();
        assert_eq!(worker.engine.url.as_str(), "http://[fd00::5]:8000");
        assert!(discover(metadata(), "Running", "").is_none());
        assert!(discover(metadata(), "Failed", "10.0.0.5").is_none());

        let deleted = json!({"name": "a", "uid": "1", "deletionTimestamp": "2030-01-01T00:00:00Z"});
        assert!(discover(deleted, "Running", "10.0.0.5").is_none());
    }

    #[test]
    fn a_worker_id_is_valid_and_lasts_as_long_as_the_pod_and_its_address() {
        let id_of = |uid, ip| {
            let metadata = json!({"name": "vllm.a-".repeat(30), "uid": uid});
            discover(metadata, "Running", ip).unwrap().id
        };
        let first = id_of("1", "10.0.0.5");
        assert_eq!(first.as_str().parse(), Ok(id_of("1", "10.0.0.5")));
        assert_ne!(first, id_of("2", "10.0.0.5"));
        assert_ne!(first, id_of("1", "10.0.0.6"));
    }

    #[test]
    fn annotations_override_the_config_unless_they_are_invalid() {
        let annotations = json!({"usher.price": "2.5", "usher.slots": "0"});
        let metadata = json!({"name": "a", "uid": "1", "annotations": annotations});
        let worker = discover(metadata, "Running", "10.0.0.5").unwrap();
        assert_eq!(worker.price, 2.5);
        assert_eq!(worker.engine.slots, Some(7));
    }
}

//! Finds the engines that something else runs in a cluster.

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
    api::{Api, Pod},
};
use crate::{
    config::{BareWorker, Discovery, EngineSettings, values},
    protocol::ids::WorkerId,
};

const TIMEOUT: Duration = Duration::from_secs(30);

pub struct PodDiscovery {
    api: Api,
    settings: Discovery,
    /// About the annotations of the last search, so that each is logged once.
    complaints: Mutex<HashSet<String>>,
}

impl PodDiscovery {
    pub fn new(settings: &Discovery) -> Self {
        Self {
            api: Api::new(&settings.cluster),
            settings: settings.clone(),
            complaints: Mutex::default(),
        }
    }

    /// The running pods that the selector matches. An error says nothing about which are still there.
    pub async fn find(&self) -> Result<Vec<BareWorker>, String> {
        let (labels, mut complaints) = (
            format!("{},!{LAUNCH_LABEL}", self.settings.selector),
            HashSet::new(),
        );
        let search = self
            .api
            .pods(&labels, |pod| self.worker(&pod, &mut complaints));
        let found = timeout(TIMEOUT, search)
            .await
            .map_err(|_| format!("Kubernetes listed no pods within {TIMEOUT:?}"))?;
        let workers = found.map_err(|failure| failure.to_string())?;
        let mut earlier = self.complaints.lock();
        for complaint in complaints.difference(&earlier) {
            tracing::warn!(endpoint = &*self.settings.endpoint, "{complaint}");
        }
        *earlier = complaints;
        Ok(workers)
    }

    fn worker(&self, pod: &Pod, complaints: &mut HashSet<String>) -> Option<BareWorker> {
        let (settings, ip) = (
            &self.settings,
            pod.status.pod_ip.as_ref()?.parse::<IpAddr>().ok()?,
        );
        if pod.status.phase.as_deref() != Some("Running")
            || pod.metadata.deletion_timestamp.is_some()
        {
            return None;
        }
        let address = SocketAddr::new(ip, settings.port);
        let engine = EngineSettings {
            key: settings.engine_key.clone(),
            backend: settings.backend,
            model: settings.model.clone(),
            slots: annotated(pod, "usher.slots", values::positive_count, complaints)
                .or(settings.slots),
            max_waiting: settings.max_waiting,
            ..EngineSettings::at(&address.into())
        };
        // A StatefulSet gives a new pod the name of the old one, so the name alone would not tell them apart.
        let identity = format!(
            "{} {} {address}",
            settings.endpoint,
            pod.metadata.uid.as_deref()?
        );
        let id = WorkerId::lossy(pod.name()).with_suffix(xxh3_64(identity.as_bytes()));
        let price =
            annotated(pod, "usher.price", values::price, complaints).unwrap_or(settings.price);
        Some(BareWorker { id, price, engine })
    }
}

/// A mistake in an annotation does not take an engine out of the pool.
fn annotated<T>(
    pod: &Pod,
    key: &str,
    parse: fn(&str) -> Result<T, String>,
    complaints: &mut HashSet<String>,
) -> Option<T> {
    let complain = |why| {
        complaints.insert(format!(
            "the annotation {key} of pod {} is ignored: {why}",
            pod.name()
        ))
    };
    parse(pod.annotation(key)?).map_err(complain).ok()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::config::parse;

    fn finder(keys: &str) -> PodDiscovery {
        let file = format!(
            "[[endpoints]]\nname = 'llm'\n[[endpoints.discover]]\nselector = 'app=vllm'\n{keys}"
        );
        PodDiscovery::new(&parse(file.as_bytes(), &|_, _| None).unwrap().endpoints[0].discover[0])
    }

    fn found(metadata: Value, phase: &str, ip: &str) -> Option<BareWorker> {
        let pod = json!({"metadata": metadata, "status": {"phase": phase, "podIP": ip}});
        finder("price = 0.5\nslots = 7")
            .worker(&serde_json::from_value(pod).unwrap(), &mut HashSet::new())
    }

    #[test]
    fn only_a_running_pod_with_an_address_is_a_worker() {
        let metadata = || json!({"name": "a", "uid": "1"});
        assert_eq!(
            found(metadata(), "Running", "fd00::5")
                .unwrap()
                .engine
                .url
                .as_str(),
            "http://[fd00::5]:8000"
        );
        assert!(
            found(metadata(), "Running", "").is_none()
                && found(metadata(), "Failed", "10.0.0.5").is_none()
        );
        let leaving = json!({"name": "a", "uid": "1", "deletionTimestamp": "2030-01-01T00:00:00Z"});
        assert!(found(leaving, "Running", "10.0.0.5").is_none());
    }

    #[test]
    fn an_id_lasts_as_long_as_the_pod_and_its_address() {
        let id = |uid, ip| {
            found(
                json!({"name": "vllm.a-".repeat(30), "uid": uid}),
                "Running",
                ip,
            )
            .unwrap()
            .id
        };
        let first = id("1", "10.0.0.5");
        assert_eq!(first.as_str().parse(), Ok(id("1", "10.0.0.5")));
        assert!(first != id("2", "10.0.0.5") && first != id("1", "10.0.0.6"));
    }

    #[test]
    fn annotations_override_the_config_unless_they_are_wrong() {
        let metadata = json!({"name": "a", "uid": "1", "annotations": {"usher.price": "2.5", "usher.slots": "0"}});
        let worker = found(metadata, "Running", "10.0.0.5").unwrap();
        assert_eq!((worker.price, worker.engine.slots), (2.5, Some(7)));
    }
}

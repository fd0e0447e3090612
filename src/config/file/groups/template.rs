//! Checks the keys of an `[[endpoints.groups]]` table that say what each worker runs when usher
//! starts it.
//!
//! Those keys make up a [`WorkerTemplate`], whose [`PodSettings`] holds the settings that only
//! Kubernetes has. The config key `template` is a third thing: it names an object in the cluster.

use std::str::FromStr;

use super::{GroupTable, texts};
use crate::{
    config::{
        engine::EngineSettings,
        file::{kubernetes::object_name, scalar::read},
        group::{Group, WorkerTemplate},
        kubernetes::PodSettings,
        source::Problem,
        values,
    },
    protocol::{backend::Backend, base_url::BaseUrl, secret::Secret},
};

/// The default port of a sidecar in a pod. The pod's spec has to name a port, and a fixed one
/// cannot clash with another worker's, since each pod has its own ports.
const SIDECAR_PORT_IN_POD: u16 = 9001;

/// Parses a group's `backend`. `http` counts as not set, since the endpoint's own `backend` decides
/// whether its workers are plain HTTP services.
fn parse_backend(text: &str) -> Result<Option<Backend>, <Backend as FromStr>::Err> {
    (text != "http").then(|| text.parse()).transpose()
}

impl GroupTable {
    /// Parses the worker's template, apart from the settings that only a pod or a rented machine has.
    pub(super) fn check_template(&self) -> Result<WorkerTemplate, Problem> {
        for (name, value) in &self.env {
            if name.is_empty() || name.contains(['=', '\0']) {
                return Err(value.problem("env: a variable's name cannot be empty or hold `=`"));
            }
            if value.text().contains('\0') {
                return Err(value.problem("env: a variable cannot hold a NUL character; remove it"));
            }
        }
        if let Some(network) = &self.network
            && network.text() != "host"
            && self.gateway_url.is_none()
        {
            return Err(network.problem(
                "off the host's network, workers need a gateway_url that they can reach",
            ));
        }
        Ok(WorkerTemplate {
            command: texts(&self.command),
            env: self
                .env
                .iter()
                .map(|(name, value)| (name.clone(), value.text().into()))
                .collect(),
            port: read!(self.port, values::port),
            // Port 0 lets the sidecar take any free port.
            sidecar_port: read!(self.sidecar_port, values::port).unwrap_or(0),
            slots: read!(self.slots, values::positive_count),
            backend: read!(self.backend, parse_backend).flatten(),
            model: read!(self.model, String::from_str),
            engine_key: read!(self.engine_key, Secret::from_str),
            gateway_url: read!(self.gateway_url, BaseUrl::from_str),
            relay: self.relay,
            tls: self.tls,
            tunnel: false,
            image: read!(self.image, String::from_str),
            sidecar_image: read!(self.sidecar_image, String::from_str),
            volumes: texts(&self.volumes),
            network: read!(self.network, String::from_str).filter(|name| name != "host"),
            pod: None,
            rental: None,
        })
    }

    /// Adds the keys and the defaults of the Kubernetes provider to the group's worker template.
    pub(super) fn add_pod_settings(&self, group: &mut Group) -> Result<(), Problem> {
        let mut pod = PodSettings {
            template: read!(self.template, object_name),
            ..PodSettings::default()
        };
        if self.gpus_per_worker.is_some() {
            pod.gpus = Some(group.gpus_per_worker);
        }
        read!(self.schedule_timeout, values::duration => pod.schedule_timeout);

        let worker = &mut group.template;
        worker.pod = Some(pod);
        worker.sidecar_port = read!(self.sidecar_port, values::port).unwrap_or(SIDECAR_PORT_IN_POD);
        // Clients outside the cluster cannot reach a pod.
        worker.relay.get_or_insert(true);

        let engine_port = worker.port.unwrap_or(EngineSettings::DEFAULT_PORT);
        if engine_port == worker.sidecar_port
            && let Some(port) = self.fixed_port()
        {
            return Err(port.problem(
                "the engine and its sidecar share a pod, so port and sidecar_port must differ",
            ));
        }
        Ok(())
    }
}

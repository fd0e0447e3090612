//! Checks `[[endpoints.discover]]`, which finds existing Kubernetes pods to use as workers. Also
//! checks the keys that this table shares with an `[[endpoints.groups]]` table of pods.

use std::{str::FromStr, sync::Arc};

use serde::Deserialize;

use super::scalar::{Scalar, read};
use crate::{
    config::{
        engine::EngineSettings,
        kubernetes::{DiscoveryConfig, KubernetesTarget},
        source::Problem,
        values,
    },
    protocol::{backend::parse_worker_backend, secret::Secret},
};

/// An `[[endpoints.discover]]` table, as written in the file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an [[endpoints.discover]] table")]
pub struct DiscoverTable {
    selector: Scalar,
    namespace: Option<Scalar>,
    kubeconfig: Option<Scalar>,
    context: Option<Scalar>,
    port: Option<Scalar>,
    price: Option<Scalar>,
    slots: Option<Scalar>,
    max_waiting: Option<Scalar>,
    backend: Option<Scalar>,
    model: Option<Scalar>,
    engine_key: Option<Scalar>,
}

impl DiscoverTable {
    /// Parses the table's values. `endpoint` is the name of the endpoint that it belongs to.
    pub fn check(&self, endpoint: &Arc<str>) -> Result<DiscoveryConfig, Problem> {
        let keys = KubernetesKeys {
            kubeconfig: &self.kubeconfig,
            context: &self.context,
            namespace: &self.namespace,
        };
        Ok(DiscoveryConfig {
            endpoint: endpoint.clone(),
            kubernetes: keys.check()?,
            selector: self.selector.read("selector", selector)?,
            port: read!(self.port, values::port).unwrap_or(EngineSettings::DEFAULT_PORT),
            price: read!(self.price, values::price).unwrap_or(0.0),
            slots: read!(self.slots, values::positive_count),
            max_waiting: read!(self.max_waiting, values::count)
                .unwrap_or(EngineSettings::DEFAULT_MAX_WAITING),
            backend: read!(self.backend, parse_worker_backend).flatten(),
            model: read!(self.model, String::from_str),
            engine_key: read!(self.engine_key, Secret::from_str),
        })
    }
}

/// The keys that choose a Kubernetes cluster and namespace, borrowed from the table that has them.
pub struct KubernetesKeys<'a> {
    pub kubeconfig: &'a Option<Scalar>,
    pub context: &'a Option<Scalar>,
    pub namespace: &'a Option<Scalar>,
}

impl KubernetesKeys<'_> {
    pub fn check(&self) -> Result<KubernetesTarget, Problem> {
        Ok(KubernetesTarget {
            kubeconfig: read!(self.kubeconfig, str::parse),
            context: read!(self.context, String::from_str),
            namespace: read!(self.namespace, object_name),
        })
    }
}

/// Parses the name of a Kubernetes object. The name becomes part of a URL on the API server, so
/// anything else must be refused here.
pub fn object_name(text: &str) -> Result<String, &'static str> {
    /// Kubernetes's own limit, which is that of a DNS name.
    const MAX_LEN: usize = 253;
    let is_alphanumeric = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_valid = text.len() <= MAX_LEN
        && text.starts_with(is_alphanumeric)
        && text.ends_with(is_alphanumeric)
        && text.chars().all(|c| is_alphanumeric(c) || "-.".contains(c));
    if !is_valid {
        return Err(
            "a name in Kubernetes is lower-case letters and digits, with `-` or `.` between them",
        );
    }
    Ok(text.into())
}

/// Parses a label selector, leaving its grammar for the API server to check. An empty selector is
/// refused, because it would take every pod for an engine.
fn selector(text: &str) -> Result<String, &'static str> {
    let text = text.trim();
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_./=!,() ".contains(c);
    if text.is_empty() || !text.chars().all(is_allowed) {
        return Err(
            "write labels as `kubectl get pods -l` takes them, like \"app=vllm,model=llama\"",
        );
    }
    Ok(text.into())
}

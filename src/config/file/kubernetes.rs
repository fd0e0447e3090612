//! The keys of `[[endpoints.discover]]`, and those that it shares with a group of pods.

use std::{str::FromStr, sync::Arc};

use serde::Deserialize;

use super::scalar::{Scalar, read};
use crate::{
    config::{Cluster, Discovery, EngineSettings, source::Problem, values},
    protocol::secret::Secret,
};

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
    pub fn check(&self, endpoint: &Arc<str>) -> Result<Discovery, Problem> {
        let table = self;
        let keys = ClusterKeys {
            kubeconfig: &table.kubeconfig,
            context: &table.context,
            namespace: &table.namespace,
        };
        Ok(Discovery {
            endpoint: endpoint.clone(),
            cluster: keys.check()?,
            selector: table.selector.read("selector", selector)?,
            port: read!(table.port, values::port).unwrap_or(EngineSettings::USUAL_PORT),
            price: read!(table.price, values::price).unwrap_or(0.0),
            slots: read!(table.slots, values::positive_count),
            max_waiting: read!(table.max_waiting, values::count)
                .unwrap_or(EngineSettings::DEFAULT_MAX_WAITING),
            backend: read!(table.backend, str::parse),
            model: read!(table.model, String::from_str),
            engine_key: read!(table.engine_key, Secret::from_str),
        })
    }
}

pub struct ClusterKeys<'a> {
    pub kubeconfig: &'a Option<Scalar>,
    pub context: &'a Option<Scalar>,
    pub namespace: &'a Option<Scalar>,
}

impl ClusterKeys<'_> {
    pub fn check(&self) -> Result<Cluster, Problem> {
        let keys = self;
        Ok(Cluster {
            kubeconfig: read!(keys.kubeconfig, str::parse),
            context: read!(keys.context, String::from_str),
            namespace: read!(keys.namespace, object_name),
        })
    }
}

/// It becomes part of a URL.
pub fn object_name(text: &str) -> Result<String, &'static str> {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let fits = text.len() <= 253 && text.starts_with(is_plain) && text.ends_with(is_plain);
    (fits && text.chars().all(|c| is_plain(c) || "-.".contains(c)))
        .then(|| text.into())
        .ok_or(
            "a name in Kubernetes is lower-case letters and digits, with `-` or `.` between them",
        )
}

/// The API server checks its grammar. An empty one would take every pod for an engine.
fn selector(text: &str) -> Result<String, &'static str> {
    let text = text.trim();
    let is_plain = text
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "-_./=!,() ".contains(c));
    (is_plain && !text.is_empty())
        .then(|| text.into())
        .ok_or("write labels as `kubectl get pods -l` takes them, like \"app=vllm,model=llama\"")
}

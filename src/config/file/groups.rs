//! The keys of `[endpoints.scaling]` and `[[endpoints.groups]]`.

use std::{
    collections::{BTreeMap, HashSet},
    str::FromStr,
    time::Duration,
};

use serde::Deserialize;
use toml::Spanned;

use super::{
    kubernetes::{ClusterKeys, object_name},
    scalar::{Scalar, read},
};
use crate::{
    config::{
        EngineSettings, Group, Hooks, PodTemplate, ProviderConfig, Scaling, WorkerTemplate,
        source::Problem, values,
    },
    protocol::{base_url::BaseUrl, secret::Secret},
    text::choose,
};

/// Every mix of the groups may have to be weighed.
const MAX_GROUPS: usize = 32;
const SHORTEST_LOCAL_CALL: Duration = Duration::from_secs(30);
/// A pod has its ports to itself, and its spec has to name this one.
const SIDECAR_PORT_IN_POD: u16 = 9001;

pub type ScalingTable = Spanned<BTreeMap<Spanned<String>, toml::Value>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an [[endpoints.groups]] table")]
pub struct GroupTable {
    name: Scalar,
    provider: Scalar,
    price: Option<Scalar>,
    cold_price: Option<Scalar>,
    min_workers: Option<Scalar>,
    max_workers: Option<Scalar>,
    speed: Option<Scalar>,
    start_time: Option<Scalar>,
    resume_time: Option<Scalar>,
    start_timeout: Option<Scalar>,
    call_timeout: Option<Scalar>,
    command: Option<Vec<Scalar>>,
    #[serde(default)]
    env: BTreeMap<String, Scalar>,
    port: Option<Scalar>,
    sidecar_port: Option<Scalar>,
    slots: Option<Scalar>,
    backend: Option<Scalar>,
    model: Option<Scalar>,
    engine_key: Option<Scalar>,
    gateway_url: Option<Scalar>,
    relay: Option<bool>,
    #[serde(default)]
    tls: bool,
    gpus: Option<Vec<Scalar>>,
    gpus_per_worker: Option<Scalar>,
    image: Option<Scalar>,
    sidecar_image: Option<Scalar>,
    volumes: Option<Vec<Scalar>>,
    network: Option<Scalar>,
    socket: Option<Scalar>,
    template: Option<Scalar>,
    schedule_timeout: Option<Scalar>,
    namespace: Option<Scalar>,
    kubeconfig: Option<Scalar>,
    context: Option<Scalar>,
    start: Option<Vec<Scalar>>,
    stop: Option<Vec<Scalar>>,
    list: Option<Vec<Scalar>>,
    suspend: Option<Vec<Scalar>>,
    resume: Option<Vec<Scalar>>,
}

/// `scaling` comes with its defaults.
pub fn check(
    mut scaling: Scaling,
    table: Option<&ScalingTable>,
    groups: &[GroupTable],
) -> Result<Scaling, Problem> {
    for (key, value) in table.iter().flat_map(|table| table.get_ref()) {
        let text = value
            .as_str()
            .map_or_else(|| value.to_string(), String::from);
        scaling
            .set(key.get_ref(), &text)
            .map_err(|why| Problem::at(key.span(), why))?;
    }
    let mut names = HashSet::new();
    for table in groups {
        let group = table.check(&scaling)?;
        table.name.claim(
            &mut names,
            group.name.clone(),
            "another group of this endpoint has this name",
        )?;
        if names.len() > MAX_GROUPS {
            return Err(table
                .name
                .problem(format!("an endpoint has at most {MAX_GROUPS} groups")));
        }
        scaling.groups.push(group);
    }
    match (table, groups.first()) {
        (Some(table), _) => scaling
            .check()
            .map_err(|why| Problem::at(table.span(), why)),
        (None, Some(group)) => scaling.check().map_err(|why| group.name.problem(why)),
        (None, None) => Ok(()),
    }
    .map(|()| scaling)
}

impl GroupTable {
    fn check(&self, scaling: &Scaling) -> Result<Group, Problem> {
        let table = self;
        let mut group = Group::new(
            table.name.read("name", values::group_name)?,
            table.site()?,
            0,
        );
        read!(table.price, values::price => group.price);
        read!(table.cold_price, values::price => group.cold_price);
        read!(table.min_workers, values::workers => group.min_workers);
        read!(table.speed, values::positive_number => group.speed);
        read!(table.start_timeout, values::positive_duration => group.start_timeout);
        read!(table.call_timeout, values::positive_duration => group.call_timeout);
        read!(table.gpus_per_worker, values::positive_count => group.gpus_per_worker);
        group.start_time = read!(table.start_time, values::duration);
        group.resume_time = read!(table.resume_time, values::duration);
        group.recipe = table.recipe()?;
        if let ProviderConfig::Kubernetes(_) = group.site {
            table.fit_to_pods(&mut group)?;
        }

        let mut gpus = HashSet::new();
        for gpu in table.gpus.iter().flatten() {
            group.gpus.push(gpu.read("gpus", values::gpu)?);
            gpu.claim(&mut gpus, gpu.text(), "gpus: this one is listed twice")?;
        }
        let by_gpus = table
            .gpus
            .as_ref()
            .map(|gpus| gpus.len() as u32 / group.gpus_per_worker);
        let by_budget =
            Some(scaling.max_price_per_hour / group.price).filter(|count| count.is_finite());
        let implied = by_gpus.or(Some(scaling.max_workers).filter(|&most| most < u32::MAX));
        let implied =
            implied.or(by_budget.map(|count| (count.ceil() as u32).clamp(1, values::MAX_WORKERS)));
        group.max_workers = read!(table.max_workers, values::workers).or(implied).ok_or_else(|| {
            table.name.problem("nothing limits this group; give it max_workers, or a price under max_price_per_hour")
        })?;

        let Group {
            min_workers,
            max_workers,
            gpus_per_worker,
            ..
        } = group;
        let at = |key: &Option<Scalar>, why: String| {
            Err(key.as_ref().unwrap_or(&table.name).problem(why))
        };
        let shares_a_host = group.site.is_local() && group.recipe.network.is_none();
        let fixed_port = if table.port.is_some() {
            &table.port
        } else {
            &table.sidecar_port
        };
        match by_gpus {
            Some(fit) if fit < max_workers.max(1) => at(
                &table.max_workers,
                format!(
                    "its gpus hold {fit} workers of {gpus_per_worker} each; list more, or lower max_workers"
                ),
            ),
            None if table.gpus_per_worker.is_some()
                && !matches!(group.site, ProviderConfig::Kubernetes(_)) =>
            {
                at(
                    &table.gpus_per_worker,
                    "gpus_per_worker has no `gpus` to hand out; list them, or remove it".into(),
                )
            }
            _ if min_workers > max_workers => at(
                &table.min_workers,
                format!(
                    "min_workers is {min_workers} but max_workers is {max_workers}; lower one or raise the other"
                ),
            ),
            _ if shares_a_host && max_workers > 1 && fixed_port.is_some() => at(
                fixed_port,
                "its workers share a machine, so only one could have this port; use {port}".into(),
            ),
            _ if !matches!(group.site, ProviderConfig::Hook(_))
                && group.call_timeout < SHORTEST_LOCAL_CALL =>
            {
                at(
                    &table.call_timeout,
                    format!(
                        "call_timeout: an engine may take {SHORTEST_LOCAL_CALL:?} to stop; allow at least that"
                    ),
                )
            }
            _ if group.cold_price > group.price => {
                at(&table.cold_price, "cold_price is above price".into())
            }
            _ => Ok(group),
        }
    }

    fn site(&self) -> Result<ProviderConfig, Problem> {
        let providers = ["process", "docker", "kubernetes", "hook"];
        let provider = self.provider.read("provider", |text| {
            choose("provider", text, &providers, |name| name)
        })?;
        let owned: [(&str, bool, &[&str]); 16] = [
            ("gpus", self.gpus.is_some(), &["process", "docker"]),
            (
                "image",
                self.image.is_some(),
                &["docker", "kubernetes", "hook"],
            ),
            (
                "sidecar_image",
                self.sidecar_image.is_some(),
                &["docker", "kubernetes"],
            ),
            ("volumes", self.volumes.is_some(), &["docker"]),
            ("network", self.network.is_some(), &["docker"]),
            ("socket", self.socket.is_some(), &["docker"]),
            ("template", self.template.is_some(), &["kubernetes"]),
            (
                "schedule_timeout",
                self.schedule_timeout.is_some(),
                &["kubernetes"],
            ),
            ("namespace", self.namespace.is_some(), &["kubernetes"]),
            ("kubeconfig", self.kubeconfig.is_some(), &["kubernetes"]),
            ("context", self.context.is_some(), &["kubernetes"]),
            ("start", self.start.is_some(), &["hook"]),
            ("stop", self.stop.is_some(), &["hook"]),
            ("list", self.list.is_some(), &["hook"]),
            ("suspend", self.suspend.is_some(), &["hook"]),
            ("resume", self.resume.is_some(), &["hook"]),
        ];
        if let Some((key, _, owners)) = owned
            .iter()
            .find(|(_, is_set, owners)| *is_set && !owners.contains(&provider))
        {
            let message = format!(
                "`{key}` is for provider {}, not {provider}; remove it",
                owners.join(" or ")
            );
            return Err(self.provider.problem(message));
        }
        let lacks = |key: &str, example: &str| {
            self.provider.problem(format!(
                "provider {provider} needs `{key}`, like {key} = {example}"
            ))
        };
        let hook = |key: &str, words: &Option<Vec<Scalar>>| {
            Some(texts(words))
                .filter(|words| !words.is_empty())
                .ok_or_else(|| lacks(key, &format!("[\"./hook.py\", \"{key}\"]")))
        };
        let keeps_spares = self.suspend.is_some() || self.resume.is_some();
        match provider {
            "process" if texts(&self.command).is_empty() => {
                Err(lacks("command", r#"["vllm", "serve", "--port", "{port}"]"#))
            }
            "process" => Ok(ProviderConfig::Process),
            "docker" if self.image.is_none() => Err(lacks("image", r#""vllm/vllm-openai""#)),
            "docker" => {
                let socket = self
                    .socket
                    .as_ref()
                    .map_or("/var/run/docker.sock", Scalar::text);
                Ok(ProviderConfig::Docker {
                    socket: socket.trim_start_matches("unix://").into(),
                })
            }
            "kubernetes"
                if self.template.is_none()
                    && (self.image.is_none() || self.sidecar_image.is_none()) =>
            {
                Err(lacks(
                    "template",
                    r#""vllm" for a PodTemplate of that name, or `image` and `sidecar_image`"#,
                ))
            }
            "kubernetes" if self.gateway_url.is_none() => {
                Err(lacks("gateway_url", r#""http://usher.usher.svc:8080""#))
            }
            "kubernetes" => {
                let Self {
                    kubeconfig,
                    context,
                    namespace,
                    ..
                } = self;
                ClusterKeys {
                    kubeconfig,
                    context,
                    namespace,
                }
                .check()
                .map(ProviderConfig::Kubernetes)
            }
            _ => Ok(ProviderConfig::Hook(Hooks {
                start: hook("start", &self.start)?,
                stop: hook("stop", &self.stop)?,
                list: hook("list", &self.list)?,
                suspend: if keeps_spares {
                    hook("suspend", &self.suspend)?
                } else {
                    Vec::new()
                },
                resume: if keeps_spares {
                    hook("resume", &self.resume)?
                } else {
                    Vec::new()
                },
            })),
        }
    }

    fn recipe(&self) -> Result<WorkerTemplate, Problem> {
        let table = self;
        if let Some((_, value)) = table
            .env
            .iter()
            .find(|(name, _)| name.is_empty() || name.contains(['=', '\0']))
        {
            return Err(value.problem("env: a variable's name cannot be empty or hold `=`"));
        }
        if let Some(network) = table
            .network
            .as_ref()
            .filter(|name| name.text() != "host" && table.gateway_url.is_none())
        {
            return Err(network.problem(
                "off the host's network, workers need a gateway_url that they can reach",
            ));
        }
        Ok(WorkerTemplate {
            command: texts(&table.command),
            env: table
                .env
                .iter()
                .map(|(name, value)| (name.clone(), value.text().into()))
                .collect(),
            port: read!(table.port, values::port),
            sidecar_port: read!(table.sidecar_port, values::port).unwrap_or(0),
            slots: read!(table.slots, values::positive_count),
            backend: read!(table.backend, str::parse),
            model: read!(table.model, String::from_str),
            engine_key: read!(table.engine_key, Secret::from_str),
            gateway_url: read!(table.gateway_url, BaseUrl::from_str),
            relay: table.relay,
            tls: table.tls,
            image: read!(table.image, String::from_str),
            sidecar_image: read!(table.sidecar_image, String::from_str),
            volumes: texts(&table.volumes),
            network: read!(table.network, String::from_str).filter(|name| name != "host"),
            pod: None,
        })
    }

    fn fit_to_pods(&self, group: &mut Group) -> Result<(), Problem> {
        let (table, recipe) = (self, &mut group.recipe);
        let pod = recipe.pod.insert(PodTemplate::default());
        pod.template = read!(table.template, object_name);
        pod.gpus = table
            .gpus_per_worker
            .is_some()
            .then_some(group.gpus_per_worker);
        read!(table.schedule_timeout, values::duration => pod.schedule_timeout);
        recipe.sidecar_port =
            read!(table.sidecar_port, values::port).unwrap_or(SIDECAR_PORT_IN_POD);
        // Clients outside the cluster cannot reach a pod.
        recipe.relay.get_or_insert(true);
        match table.port.as_ref().or(table.sidecar_port.as_ref()) {
            Some(port)
                if recipe.port.unwrap_or(EngineSettings::USUAL_PORT) == recipe.sidecar_port =>
            {
                Err(port.problem(
                    "the engine and its sidecar share a pod, so port and sidecar_port must differ",
                ))
            }
            _ => Ok(()),
        }
    }
}

fn texts(list: &Option<Vec<Scalar>>) -> Vec<String> {
    list.iter()
        .flatten()
        .map(|word| word.text().into())
        .collect()
}

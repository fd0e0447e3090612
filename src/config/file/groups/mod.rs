//! Checks an `[[endpoints.groups]]` table, which defines a kind of worker that usher can start.

mod cloud;
mod provider;
mod ssh;
mod template;

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use serde::Deserialize;

use super::scalar::{Scalar, read};
use crate::config::{
    context_flag,
    group::{Group, ProviderConfig},
    scaling::ScalingConfig,
    source::Problem,
    values,
};

/// The shortest `call_timeout` for every provider but `hook`, as calls wait for engines to stop.
const MIN_CALL_TIMEOUT: Duration = Duration::from_secs(30);

/// An `[[endpoints.groups]]` table, as written in the file. It has the keys of every provider (the
/// code that starts the workers).
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an [[endpoints.groups]] table")]
pub struct GroupTable {
    pub name: Scalar,
    provider: Scalar,
    price: Option<Scalar>,
    cold_price: Option<Scalar>,
    min_workers: Option<Scalar>,
    max_workers: Option<Scalar>,
    speed: Option<Scalar>,
    max_model_len: Option<Scalar>,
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
    hosts: Option<Vec<Scalar>>,
    ssh_options: Option<Vec<Scalar>>,
    ssh_config: Option<Scalar>,
    api_key: Option<Scalar>,
    api_url: Option<Scalar>,
    call_gap: Option<Scalar>,
    list_lag: Option<Scalar>,
    gpu: Option<Scalar>,
    gpu_memory: Option<Scalar>,
    disk: Option<Scalar>,
    cuda: Option<Scalar>,
    secure: Option<bool>,
    glibc: Option<Scalar>,
    arch: Option<Scalar>,
    orphan_timeout: Option<Scalar>,
}

impl GroupTable {
    /// Parses the table. `scaling` is the endpoint's, whose limits may imply the group's.
    pub fn check(&self, scaling: &ScalingConfig) -> Result<Group, Problem> {
        let name = self.name.read("name", values::group_name)?;
        // `max_workers` depends on other keys, so it is filled in below.
        let mut group = Group::new(name, self.check_provider()?, 0);
        read!(self.price, values::price => group.price);
        read!(self.cold_price, values::price => group.cold_price);
        read!(self.min_workers, values::worker_count => group.min_workers);
        read!(self.speed, values::positive_number => group.speed);
        read!(self.start_timeout, values::positive_duration => group.start_timeout);
        read!(self.call_timeout, values::positive_duration => group.call_timeout);
        read!(self.gpus_per_worker, values::positive_count => group.gpus_per_worker);
        group.start_time = read!(self.start_time, values::duration);
        group.resume_time = read!(self.resume_time, values::duration);
        group.template = self.check_template()?;
        group.max_model_len = read!(self.max_model_len, values::positive_count)
            .or_else(|| context_flag::context_length(&group.template.command));
        match group.provider {
            ProviderConfig::Kubernetes(_) => self.add_pod_settings(&mut group)?,
            ProviderConfig::Ssh(_) => {
                group.template.tunnel = self.sidecar_port.is_none() && self.relay != Some(false);
            }
            _ => {}
        }
        self.add_rental_settings(&mut group)?;

        let mut seen_gpus = HashSet::new();
        for gpu in self.gpus.iter().flatten() {
            group.gpus.push(gpu.read("gpus", values::gpu)?);
            gpu.check_unique(&mut seen_gpus, gpu.text(), "gpus: this one is listed twice")?;
        }
        group.max_workers = match read!(self.max_workers, values::worker_count) {
            Some(max_workers) => max_workers,
            None => self.implied_max_workers(&group, scaling)?,
        };
        self.check_gpus(&group)?;
        self.check_host_ports(&group)?;
        self.check_other_rules(&group)?;
        Ok(group)
    }

    /// Returns how many workers the listed GPUs can hold, or `None` if the table has no `gpus`.
    fn workers_that_fit_gpus(&self, group: &Group) -> Option<u32> {
        let gpus = self.gpus.as_ref()?;
        let machines = group.provider.hosts().len().max(1) as u32;
        Some(gpus.len() as u32 / group.gpus_per_worker * machines)
    }

    /// Returns the default for `max_workers`: what the GPUs hold, or else one for each host, or else
    /// the endpoint's `max_workers`, or else what the endpoint's budget pays for, rounded up. Fails
    /// if none of these gives a limit.
    fn implied_max_workers(&self, group: &Group, scaling: &ScalingConfig) -> Result<u32, Problem> {
        if let Some(count) = self.workers_that_fit_gpus(group) {
            return Ok(count);
        }
        if let hosts @ 1.. = group.provider.hosts().len() {
            return Ok(hosts as u32);
        }
        if scaling.max_workers < u32::MAX {
            return Ok(scaling.max_workers);
        }
        // This is not finite without a budget, or without a price.
        let affordable = scaling.max_price_per_hour / group.price;
        if affordable.is_finite() {
            return Ok((affordable.ceil() as u32).clamp(1, values::MAX_WORKERS));
        }
        Err(self.name.problem(
            "nothing limits this group; give it max_workers, or a price under max_price_per_hour",
        ))
    }

    /// Checks that `gpus`, `gpus_per_worker` and `max_workers` agree.
    fn check_gpus(&self, group: &Group) -> Result<(), Problem> {
        if let Some(fit) = self.workers_that_fit_gpus(group) {
            if fit < group.max_workers.max(1) {
                let message = format!(
                    "its gpus hold {fit} workers of {} each; list more, or lower max_workers",
                    group.gpus_per_worker
                );
                return Err(self.problem_at(&self.max_workers, message));
            }
        } else if let Some(gpus_per_worker) = &self.gpus_per_worker
            && !matches!(group.provider, ProviderConfig::Kubernetes(_))
            && group.provider.cloud_account().is_none()
        {
            // Only Kubernetes and the clouds find GPUs by themselves.
            return Err(gpus_per_worker
                .problem("gpus_per_worker has no `gpus` to hand out; list them, or remove it"));
        }
        Ok(())
    }

    /// Checks the rules about the group's bounds, ports, call timeout and prices.
    fn check_other_rules(&self, group: &Group) -> Result<(), Problem> {
        let Group {
            min_workers,
            max_workers,
            ..
        } = *group;
        if min_workers > max_workers {
            let message = format!(
                "min_workers is {min_workers} but max_workers is {max_workers}; \
                 lower one or raise the other"
            );
            return Err(self.problem_at(&self.min_workers, message));
        }
        let shares_host_ports = group.provider.is_local() && group.template.network.is_none();
        if shares_host_ports
            && max_workers > 1
            && let Some(port) = self.fixed_port()
        {
            return Err(port.problem(
                "its workers share a machine, so only one could have this port; use {port}",
            ));
        }
        let is_hook = matches!(group.provider, ProviderConfig::Hook(_));
        if !is_hook && group.call_timeout < MIN_CALL_TIMEOUT {
            let message = format!(
                "call_timeout: an engine may take {MIN_CALL_TIMEOUT:?} to stop; allow at least that"
            );
            return Err(self.problem_at(&self.call_timeout, message));
        }
        if group.cold_price > group.price {
            return Err(self.problem_at(&self.cold_price, "cold_price is above price"));
        }
        Ok(())
    }

    /// Returns the table's `port`, or else its `sidecar_port`, if it sets either.
    fn fixed_port(&self) -> Option<&Scalar> {
        self.port.as_ref().or(self.sidecar_port.as_ref())
    }

    /// Makes a problem that points at `key`, or at the group's name if the key is not set.
    fn problem_at(&self, key: &Option<Scalar>, message: impl Into<String>) -> Problem {
        key.as_ref().unwrap_or(&self.name).problem(message)
    }
}

/// Returns the text of each item of a list. A list that is not set counts as empty.
fn texts(list: &Option<Vec<Scalar>>) -> Vec<String> {
    list.iter()
        .flatten()
        .map(|item| item.text().into())
        .collect()
}

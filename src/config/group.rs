//! Groups: the kinds of worker that usher can start, each with a price, a template for what the
//! worker runs, and a provider, which starts and stops it.
//!
//! A *launch* is one worker that usher has ordered from a provider. A *spare* is a launch that is
//! suspended, to be resumed when it is needed.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    cloud::{CloudAccount, RentalSettings},
    kubernetes::{KubernetesTarget, PodSettings},
    ssh::SshTarget,
};
use crate::protocol::{backend::Backend, base_url::BaseUrl, secret::Secret};

/// A kind of worker that usher can start: one `[[endpoints.groups]]` table.
#[derive(Debug, Clone, PartialEq)]
pub struct Group {
    pub name: Arc<str>,
    /// The price of a running worker, in dollars per hour. At a cloud, it is the most to pay.
    pub price: f64,
    /// The price of a spare (a suspended worker), in dollars per hour.
    pub cold_price: f64,
    /// The fewest workers of this group that are kept running.
    pub min_workers: u32,
    /// The most workers of this group, running and suspended together.
    pub max_workers: u32,
    /// A worker's speed relative to the other groups. The scaler uses it until one of this group's
    /// workers has been measured, and `usher plan` as a multiple of its reference engine's speed.
    pub speed: f64,
    /// The context length of a worker in tokens, as the key `max_model_len` or else a flag of the
    /// command gives it. The scaler uses it until one of this group's workers has reported its own.
    pub max_model_len: Option<u32>,
    /// How long a new worker is expected to take to become ready. This is the first value of an
    /// average that follows the measured times.
    pub start_time: Option<Duration>,
    /// How long a spare is expected to take to become ready. Like `start_time`, this is only the
    /// first value of an average.
    pub resume_time: Option<Duration>,
    /// How long a worker may take to become ready before its launch counts as failed.
    pub start_timeout: Duration,
    /// The timeout of one call to the provider. A group with the same `provider` as an earlier one
    /// gets that group's timeout if it is longer.
    pub call_timeout: Duration,
    /// The GPUs that are handed out to this group's workers, each by index or UUID. With several
    /// hosts, each host has all of them.
    pub gpus: Vec<String>,
    /// How many of `gpus` each worker gets. Kubernetes uses [`PodSettings::gpus`] instead. At a
    /// cloud, it is the number of GPUs of each rented machine.
    pub gpus_per_worker: u32,
    /// The provider that runs the workers.
    pub provider: ProviderConfig,
    /// What each worker runs.
    pub template: WorkerTemplate,
}

impl Group {
    /// Makes a group with the defaults for everything else.
    pub fn new(name: Arc<str>, provider: ProviderConfig, max_workers: u32) -> Self {
        let call_timeout = match provider {
            // Docker may have to pull an image first.
            ProviderConfig::Docker { .. } => Duration::from_secs(900),
            // Vast takes an order every 4.5 s, so the last of 32 starts waits for 144 s.
            ProviderConfig::Vast(_) | ProviderConfig::Runpod(_) => Duration::from_secs(300),
            // A call may have to upload usher's executable first.
            ProviderConfig::Ssh(_) => Duration::from_secs(300),
            _ => Duration::from_secs(60),
        };
        Self {
            name,
            price: 0.0,
            cold_price: 0.0,
            min_workers: 0,
            max_workers,
            speed: 1.0,
            max_model_len: None,
            start_time: None,
            resume_time: None,
            start_timeout: Duration::from_secs(900),
            call_timeout,
            gpus: Vec::new(),
            gpus_per_worker: 1,
            provider,
            template: WorkerTemplate::default(),
        }
    }
}

/// A provider, and how to reach it.
///
/// Each launch record stores this as JSON, so that its worker can still be stopped after the group
/// has left the config. The JSON names must therefore never change.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "provider", rename_all = "snake_case")]
pub enum ProviderConfig {
    /// Each worker is a process on the gateway's machine.
    Process,
    /// Each worker runs in containers on the gateway's machine.
    Docker {
        /// The path of the Docker daemon's socket.
        socket: PathBuf,
    },
    /// Each worker is a pod.
    Kubernetes(KubernetesTarget),
    /// The operator's own commands start and stop the workers.
    Hook(Hooks),
    /// Each worker is a process on one of the operator's own machines.
    Ssh(SshTarget),
    /// Each worker is a container that is rented at Vast.ai.
    Vast(CloudAccount),
    /// Each worker is a container that is rented at RunPod.
    Runpod(CloudAccount),
}

/// The commands of the hook provider. Each is a program followed by its arguments.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hooks {
    pub start: Vec<String>,
    pub stop: Vec<String>,
    /// Lists the workers that exist.
    pub list: Vec<String>,
    /// Turns a worker into a spare. This and `resume` are both empty if spares are not supported.
    pub suspend: Vec<String>,
    /// Starts a spare again.
    pub resume: Vec<String>,
}

impl ProviderConfig {
    /// Returns the provider's name, as the config spells it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Process => "process",
            Self::Docker { .. } => "docker",
            Self::Kubernetes(_) => "kubernetes",
            Self::Hook(_) => "hook",
            Self::Ssh(_) => "ssh",
            Self::Vast(_) => "vast",
            Self::Runpod(_) => "runpod",
        }
    }

    /// Returns the account that pays for the workers, if they are rented at a cloud.
    pub fn cloud_account(&self) -> Option<&CloudAccount> {
        match self {
            Self::Vast(account) | Self::Runpod(account) => Some(account),
            _ => None,
        }
    }

    /// Tells whether the provider can keep a worker as a spare.
    pub fn can_suspend(&self) -> bool {
        match self {
            Self::Hook(hooks) => !hooks.suspend.is_empty(),
            Self::Ssh(_) => true,
            _ => self.is_local(),
        }
    }

    /// Tells whether the provider's workers run on the gateway's machine.
    pub fn is_local(&self) -> bool {
        matches!(self, Self::Process | Self::Docker { .. })
    }
}

/// What each worker of a group runs, and how its sidecar is set up. A change to any of this, except
/// the few settings that [`Group::revision`] leaves out, replaces the group's workers.
///
/// The store keeps a group's last good template as JSON, so the names of the fields must not change.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct WorkerTemplate {
    /// The engine's program and arguments. `{port}` in an argument stands for the engine's port.
    pub command: Vec<String>,
    /// Environment variables for the engine.
    pub env: BTreeMap<String, String>,
    /// The engine's port, if it has to be a particular one. Workers that share the gateway's
    /// network cannot all have one port, so there this and `sidecar_port` need `max_workers` = 1.
    pub port: Option<u16>,
    /// The port on which the sidecar listens, or 0 for any free port.
    pub sidecar_port: u16,
    /// The number of requests that the engine runs at once. `None` asks the engine.
    pub slots: Option<u32>,
    /// The kind of engine. `None` takes the endpoint's, or else detects it.
    pub backend: Option<Backend>,
    /// The engine's name for the model. `None` asks the engine.
    pub model: Option<String>,
    /// The API key that the engine requires.
    pub engine_key: Option<Secret>,
    /// The URL at which workers reach the gateway. `None` lets the gateway work it out.
    pub gateway_url: Option<BaseUrl>,
    /// Whether tickets send clients to the gateway, which relays their requests to the workers.
    /// `None` relays if the workers are on a Docker network, or if they join over loopback while
    /// the gateway has remote clients. For Kubernetes, the file's default is `true`.
    pub relay: Option<bool>,
    /// Whether the sidecar serves TLS, with a certificate from the gateway.
    pub tls: bool,
    /// Whether the sidecar listens on no port, and gets its requests over a connection that it
    /// opens to the gateway. `sidecar_port`, `relay` and `tls` then have no effect.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub tunnel: bool,
    /// The engine's container image. Docker also runs the sidecar on it if `sidecar_image` is
    /// `None`.
    pub image: Option<String>,
    /// The container image from which the sidecar runs.
    pub sidecar_image: Option<String>,
    /// The volumes that Docker mounts in the engine's container.
    pub volumes: Vec<String>,
    /// The Docker network to attach to. `None` is the host's network.
    pub network: Option<String>,
    /// The settings that only Kubernetes uses. It is `None` for every other provider.
    pub pod: Option<PodSettings>,
    /// The kind of machine to rent. It is `None` unless the provider is a cloud.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rental: Option<RentalSettings>,
}

impl WorkerTemplate {
    /// Returns the texts that are meant for the engine: its command, its variables and its key.
    pub fn texts_for_engine(&self) -> Vec<&str> {
        let texts = self.command.iter().chain(self.env.values());
        let key = self.engine_key.as_ref().map(Secret::expose);
        texts.map(String::as_str).chain(key).collect()
    }
}

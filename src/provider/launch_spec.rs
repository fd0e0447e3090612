//! Everything that a provider needs to start one worker, and the command line and environment of
//! that worker's sidecar (the `usher worker` process in front of its engine).
//!
//! A *launch* is one worker that the scaler has ordered, and its *group* is the kind of worker,
//! whose `template` in the config says how to run it.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use tokio_util::sync::CancellationToken;

use crate::{
    config::{EngineSettings, Group, ProviderConfig},
    protocol::{base_url::BaseUrl, ids::LaunchId, secret::Secret},
};

/// The engine port that stands for "any free port".
pub(super) const ANY_PORT: u16 = 0;
/// Stands for the engine's port in a group's `command`.
const PORT_PLACEHOLDER: &str = "{port}";

/// The description of one worker to start.
pub struct LaunchSpec {
    pub id: LaunchId,
    /// The name of the endpoint whose pool the worker joins.
    pub endpoint: Arc<str>,
    pub group: Group,
    /// The gateway that the worker joins.
    pub gateway: BaseUrl,
    /// The gateways that the worker can join if `gateway` has died in the meantime.
    pub other_gateways: Vec<BaseUrl>,
    /// The token with which the worker joins the gateway. It admits this launch and no other.
    pub launch_token: Secret,
    /// The ids of the GPUs that are set aside for the worker. Empty if its group lists none.
    pub gpus: Vec<String>,
    /// Whether clients cannot reach the worker, so that the gateway must relay their requests.
    pub relay: bool,
    /// Whether the worker measures its own speed with a short load test once it is ready.
    pub benchmark: bool,
    /// Cancelled when the gateway is stopping or no longer leads. A provider that is still waiting
    /// for its turn at a cloud then orders nothing.
    pub withdrawn: CancellationToken,
}

impl LaunchSpec {
    /// Returns the engine's port. That is [`ANY_PORT`] if none is configured and the engine's
    /// command has `{port}`.
    pub(super) fn engine_port(&self) -> u16 {
        let template = &self.group.template;
        let has_placeholder = |argument: &String| argument.contains(PORT_PLACEHOLDER);
        match template.port {
            Some(port) => port,
            None if template.command.iter().any(has_placeholder) => ANY_PORT,
            None => EngineSettings::DEFAULT_PORT,
        }
    }

    /// Returns the engine's command with its port filled in.
    pub(super) fn engine_command(&self, engine_port: u16) -> Vec<String> {
        let port = engine_port.to_string();
        let command = &self.group.template.command;
        command
            .iter()
            .map(|argument| argument.replace(PORT_PLACEHOLDER, &port))
            .collect()
    }

    /// Returns the address that the sidecar listens on. It is on loopback if the gateway's URL has
    /// a loopback IP address, and on every interface otherwise. Port 0 means any free port. A
    /// Kubernetes pod overrides it.
    pub fn sidecar_address(&self) -> SocketAddr {
        let ip = match self.gateway.ip() {
            Some(ip) if ip.is_loopback() => ip,
            // The gateway calls back at the address from which the sidecar has joined.
            Some(IpAddr::V6(_)) => Ipv6Addr::UNSPECIFIED.into(),
            _ => Ipv4Addr::UNSPECIFIED.into(),
        };
        SocketAddr::new(ip, self.group.template.sidecar_port)
    }

    /// Returns the arguments of `usher` for a sidecar whose engine is started separately. They hold
    /// no secret, since other users can read a command line.
    pub(super) fn sidecar_arguments(&self, engine_port: u16) -> Vec<String> {
        let template = &self.group.template;
        let mut arguments = vec![
            // The process provider recognizes its sidecars by these first three arguments.
            "worker".into(),
            "--launch".into(),
            self.id.as_str().into(),
            format!("--gateway={}", self.gateway),
            format!("--endpoint={}", self.endpoint),
            format!("--engine=http://127.0.0.1:{engine_port}"),
        ];
        if let Some(slots) = template.slots {
            arguments.push(format!("--slots={slots}"));
        }
        if let Some(backend) = template.backend {
            arguments.push(format!("--backend={}", backend.name()));
        }
        if let Some(model) = &template.model {
            arguments.push(format!("--model={model}"));
        }
        if self.benchmark {
            arguments.push("--benchmark".into());
        }
        if template.tunnel {
            arguments.push("--tunnel".into());
        } else {
            arguments.extend(self.listener_arguments());
        }
        if let Some(rental) = &template.rental {
            let seconds = rental.orphan_timeout.as_secs();
            arguments.push(format!("--exit-without-gateway={seconds}s"));
            if self.gateway.is_tls() {
                arguments.push("--https-only".into());
            }
        }
        arguments
    }

    /// Returns the arguments that only a sidecar without a tunnel gets.
    fn listener_arguments(&self) -> Vec<String> {
        let mut arguments = vec![format!("--listen={}", self.sidecar_address())];
        for url in &self.other_gateways {
            arguments.push(format!("--peer={url}"));
        }
        for (flag, is_on) in [("--relay", self.relay), ("--tls", self.group.template.tls)] {
            if is_on {
                arguments.push(flag.into());
            }
        }
        arguments
    }

    /// Returns the arguments of `usher` for a supervisor: a sidecar that starts the engine itself.
    /// The sidecar fills in `{port}`, and picks a free port in place of [`ANY_PORT`].
    pub(super) fn supervisor_arguments(&self) -> Vec<String> {
        let mut arguments = self.sidecar_arguments(self.engine_port());
        let engine_command = &self.group.template.command;
        if !engine_command.is_empty() {
            arguments.push("--".into());
            arguments.extend_from_slice(engine_command);
        }
        arguments
    }

    /// Returns the sidecar's environment variables, which carry its secrets.
    pub(super) fn sidecar_env(&self) -> BTreeMap<String, String> {
        let mut env = BTreeMap::new();
        env.insert("USHER_JOIN_TOKEN".into(), self.launch_token.expose().into());
        // A log line for each request would bury the engine's last output.
        env.insert("USHER_LOG".into(), "warn".into());
        if let Some(key) = &self.group.template.engine_key {
            env.insert("USHER_ENGINE_KEY".into(), key.expose().into());
        }
        env
    }

    /// Returns a supervisor's environment variables: the sidecar's, and those for its engine.
    pub(super) fn supervisor_env(&self) -> BTreeMap<String, String> {
        let mut env = self.sidecar_env();
        env.extend(self.group.template.env.clone());
        if !self.gpus.is_empty() {
            env.insert("CUDA_VISIBLE_DEVICES".into(), self.gpus.join(","));
        }
        // This makes `gpus` mean what `nvidia-smi` shows. Local processes do without, since it would
        // move the workers of existing configs to other cards.
        if matches!(self.group.provider, ProviderConfig::Ssh(_)) {
            let order = env.entry("CUDA_DEVICE_ORDER".into());
            order.or_insert_with(|| "PCI_BUS_ID".into());
        }
        env
    }
}

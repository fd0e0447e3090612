//! Everything that one worker is started with.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use crate::{
    config::{EngineSettings, Group},
    protocol::{base_url::BaseUrl, ids::LaunchId, secret::Secret},
};

pub struct LaunchSpec {
    pub id: LaunchId,
    pub endpoint: Arc<str>,
    pub group: Group,
    pub gateway: BaseUrl,
    /// Where it can join if that gateway has died meanwhile.
    pub other_gateways: Vec<BaseUrl>,
    /// Its own join token.
    pub credential: Secret,
    pub gpus: Vec<String>,
    pub relay: bool,
    pub benchmark: bool,
}

impl LaunchSpec {
    /// 0 for any free one.
    pub(super) fn engine_port(&self) -> u16 {
        let recipe = &self.group.recipe;
        let takes_any = recipe.command.iter().any(|word| word.contains("{port}"));
        recipe.port.unwrap_or(if takes_any {
            0
        } else {
            EngineSettings::USUAL_PORT
        })
    }

    pub fn sidecar_address(&self) -> SocketAddr {
        let local = self.gateway.ip().filter(|ip| ip.is_loopback());
        (
            local.unwrap_or([0, 0, 0, 0].into()),
            self.group.recipe.sidecar_port,
        )
            .into()
    }

    /// What follows `usher`. They hold no secret.
    pub(super) fn sidecar_arguments(&self, engine_port: u16) -> Vec<String> {
        let recipe = &self.group.recipe;
        let values = [
            ("gateway", Some(self.gateway.to_string())),
            ("endpoint", Some(self.endpoint.to_string())),
            ("listen", Some(self.sidecar_address().to_string())),
            ("engine", Some(format!("http://127.0.0.1:{engine_port}"))),
            ("slots", recipe.slots.map(|slots| slots.to_string())),
            (
                "backend",
                recipe.backend.map(|backend| backend.name().into()),
            ),
            ("model", recipe.model.clone()),
        ];
        let values = values
            .into_iter()
            .filter_map(|(flag, value)| Some(format!("--{flag}={}", value?)));
        let values = values.chain(
            self.other_gateways
                .iter()
                .map(|url| format!("--peer={url}")),
        );
        let switches = [
            ("--relay", self.relay),
            ("--tls", recipe.tls),
            ("--benchmark", self.benchmark),
        ];
        let switches = switches
            .into_iter()
            .filter(|(_, is_on)| *is_on)
            .map(|(flag, _)| flag.into());
        ["worker", "--launch", self.id.as_str()]
            .map(String::from)
            .into_iter()
            .chain(values)
            .chain(switches)
            .collect()
    }

    /// The same, for a sidecar that starts the engine itself.
    pub(super) fn supervisor_arguments(&self) -> Vec<String> {
        let (mut arguments, command) = (
            self.sidecar_arguments(self.engine_port()),
            &self.group.recipe.command,
        );
        arguments.extend((!command.is_empty()).then(|| "--".into()));
        arguments.extend_from_slice(command);
        arguments
    }

    pub(super) fn sidecar_env(&self) -> BTreeMap<String, String> {
        let key = self
            .group
            .recipe
            .engine_key
            .as_ref()
            .map(|key| ("USHER_ENGINE_KEY", key.expose()));
        // A line for each request would bury the engine's last words.
        let own = [
            ("USHER_JOIN_TOKEN", self.credential.expose()),
            ("USHER_LOG", "warn"),
        ];
        own.into_iter()
            .chain(key)
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
    }

    pub(super) fn supervisor_env(&self) -> BTreeMap<String, String> {
        let mut env = self.sidecar_env();
        env.extend(self.group.recipe.env.clone());
        env.extend(
            (!self.gpus.is_empty()).then(|| ("CUDA_VISIBLE_DEVICES".into(), self.gpus.join(","))),
        );
        env
    }
}

//! Checks the keys of an `[[endpoints.groups]]` table that choose its provider (what starts and
//! stops the group's workers) and say how to reach that provider.

use super::{GroupTable, texts};
use crate::{
    config::{
        file::{kubernetes::KubernetesKeys, scalar::Scalar},
        group::{Hooks, ProviderConfig},
        source::Problem,
    },
    text::choose,
};

const PROVIDERS: [&str; 7] = [
    "process",
    "docker",
    "kubernetes",
    "hook",
    "ssh",
    "vast",
    "runpod",
];
const CLOUDS: &[&str] = &["vast", "runpod"];
const DEFAULT_DOCKER_SOCKET: &str = "/var/run/docker.sock";

impl GroupTable {
    /// Returns the group's provider, after checking that the table has every key that the provider
    /// needs and no key of another provider.
    pub(super) fn check_provider(&self) -> Result<ProviderConfig, Problem> {
        let provider = self.provider.read("provider", |text| {
            choose("provider", text, &PROVIDERS, |name| name)
        })?;
        self.refuse_keys_of_other_providers(provider)?;
        match provider {
            "process" => self.check_process(),
            "docker" => self.check_docker(),
            "kubernetes" => self.check_kubernetes(),
            "ssh" => self.check_ssh(),
            "vast" => self.check_vast(),
            "runpod" => self.check_runpod(),
            _ => self.check_hooks(),
        }
    }

    fn refuse_keys_of_other_providers(&self, provider: &str) -> Result<(), Problem> {
        // Each entry is a key, whether the table sets it, and the providers that accept it.
        let keys: [(&str, bool, &[&str]); _] = [
            ("gpus", self.gpus.is_some(), &["process", "docker", "ssh"]),
            (
                "image",
                self.image.is_some(),
                &["docker", "kubernetes", "hook", "vast", "runpod"],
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
            ("hosts", self.hosts.is_some(), &["ssh"]),
            ("ssh_options", self.ssh_options.is_some(), &["ssh"]),
            ("ssh_config", self.ssh_config.is_some(), &["ssh"]),
            ("api_key", self.api_key.is_some(), CLOUDS),
            ("api_url", self.api_url.is_some(), CLOUDS),
            ("call_gap", self.call_gap.is_some(), CLOUDS),
            ("list_lag", self.list_lag.is_some(), CLOUDS),
            ("gpu", self.gpu.is_some(), CLOUDS),
            ("gpu_memory", self.gpu_memory.is_some(), CLOUDS),
            ("disk", self.disk.is_some(), CLOUDS),
            ("cuda", self.cuda.is_some(), CLOUDS),
            ("secure", self.secure.is_some(), CLOUDS),
            ("glibc", self.glibc.is_some(), CLOUDS),
            ("arch", self.arch.is_some(), CLOUDS),
            ("orphan_timeout", self.orphan_timeout.is_some(), CLOUDS),
        ];
        for (key, is_set, accepted_by) in keys {
            if is_set && !accepted_by.contains(&provider) {
                return Err(self.provider.problem(format!(
                    "`{key}` is for provider {}, not {provider}; remove it",
                    accepted_by.join(" or ")
                )));
            }
        }
        Ok(())
    }

    fn check_process(&self) -> Result<ProviderConfig, Problem> {
        if texts(&self.command).is_empty() {
            let example = r#"["vllm", "serve", "--port", "{port}"]"#;
            return Err(self.missing_key("process", "command", example));
        }
        Ok(ProviderConfig::Process)
    }

    fn check_docker(&self) -> Result<ProviderConfig, Problem> {
        if self.image.is_none() {
            return Err(self.missing_key("docker", "image", r#""vllm/vllm-openai""#));
        }
        let socket = self
            .socket
            .as_ref()
            .map_or(DEFAULT_DOCKER_SOCKET, Scalar::text);
        Ok(ProviderConfig::Docker {
            socket: socket.trim_start_matches("unix://").into(),
        })
    }

    fn check_kubernetes(&self) -> Result<ProviderConfig, Problem> {
        let has_both_images = self.image.is_some() && self.sidecar_image.is_some();
        if self.template.is_none() && !has_both_images {
            let example =
                r#""vllm" for a PodTemplate of that name, or `image` and `sidecar_image`"#;
            return Err(self.missing_key("kubernetes", "template", example));
        }
        if self.gateway_url.is_none() {
            let example = r#""http://usher.usher.svc:8080""#;
            return Err(self.missing_key("kubernetes", "gateway_url", example));
        }
        let keys = KubernetesKeys {
            kubeconfig: &self.kubeconfig,
            context: &self.context,
            namespace: &self.namespace,
        };
        keys.check().map(ProviderConfig::Kubernetes)
    }

    fn check_hooks(&self) -> Result<ProviderConfig, Problem> {
        let required = |key: &str, words: &Option<Vec<Scalar>>| {
            let command = texts(words);
            if command.is_empty() {
                let example = format!(r#"["./hook.py", "{key}"]"#);
                return Err(self.missing_key("hook", key, &example));
            }
            Ok(command)
        };
        let mut hooks = Hooks {
            start: required("start", &self.start)?,
            stop: required("stop", &self.stop)?,
            list: required("list", &self.list)?,
            suspend: Vec::new(),
            resume: Vec::new(),
        };
        // `suspend` and `resume` are optional, but each needs the other.
        if self.suspend.is_some() || self.resume.is_some() {
            hooks.suspend = required("suspend", &self.suspend)?;
            hooks.resume = required("resume", &self.resume)?;
        }
        Ok(ProviderConfig::Hook(hooks))
    }

    /// Makes the error for a key that `provider` needs. `example` is a value for the key, in TOML.
    pub(super) fn missing_key(&self, provider: &str, key: &str, example: &str) -> Problem {
        self.provider.problem(format!(
            "provider {provider} needs `{key}`, like {key} = {example}"
        ))
    }
}

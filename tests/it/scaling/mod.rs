//! Tests of autoscaling, in which a gateway starts and stops its own workers. This file has the
//! helpers that those tests share.
//!
//! A launch is one worker that the gateway has ordered from a provider, and its id starts with the
//! name of its group, the config's description of one kind of worker. Tests learn what really runs
//! from the system (`/proc`, Docker or Kubernetes), and not from usher.

mod bad_providers;
mod conformance;
mod faults;
mod kubernetes;
mod machine;
mod mock_cloud;
mod plan;
mod process;
mod rollouts;
mod shared_gpus;
mod ssh;
mod unserved;

use std::{
    process::Command,
    sync::atomic::{AtomicU32, Ordering},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use self::mock_cloud::{MockAccount, MockCloud};
use crate::support::*;

const USHER: &str = env!("CARGO_BIN_EXE_usher");
/// The example script for the `hook` provider. It keeps a record of each of its "machines" under
/// `hook-machines` in the gateway's folder.
const HOOK: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/config/hook.py");

/// The providers that the conformance tests cover.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Provider {
    Process,
    Hook,
    Ssh,
    Docker,
    Kubernetes,
    Cloud(MockAccount),
}

impl Provider {
    /// Returns the TOML of a group in which this provider runs a simulated engine with these flags.
    /// The provider fills in `{port}`, and [`ScaledPool::start_named`] fills in `{gateway}`.
    fn group_toml(self, flags: &str) -> String {
        let quoted_flags: String = flags
            .split_whitespace()
            .map(|flag| format!("'{flag}', "))
            .collect();
        let engine_arguments = format!("'engine', '--listen', '{{port}}', {quoted_flags}");
        let hook_toml =
            |name| format!("{name} = ['env', 'HOOK_USHER={USHER}', '{HOOK}', '{name}']\n");
        match self {
            Self::Process => {
                format!("provider = 'process'\ncommand = ['{USHER}', {engine_arguments}]")
            }
            Self::Hook => {
                let hooks: String = ["start", "stop", "list", "suspend", "resume"]
                    .map(hook_toml)
                    .concat();
                format!("provider = 'hook'\n{hooks}command = ['{USHER}', {engine_arguments}]")
            }
            Self::Cloud(account) => {
                let keys = account.group_toml();
                format!("{keys}\ncommand = ['{USHER}', {engine_arguments}]")
            }
            Self::Ssh => {
                // Each test runs on a thread of its own, so it gets a server that ends with it.
                thread_local!(static SSHD: Sshd = Sshd::start(""));
                let host = SSHD.with(Sshd::group_keys);
                format!("provider = 'ssh'\n{host}\ncommand = ['{USHER}', {engine_arguments}]")
            }
            Self::Docker => {
                let image = std::env::var("USHER_TEST_IMAGE")
                    .expect("USHER_TEST_IMAGE names an image from .ci/engine-image");
                format!("provider = 'docker'\nimage = '{image}'\ncommand = [{engine_arguments}]")
            }
            Self::Kubernetes => {
                let kubeconfig_toml = kubernetes::kubeconfig_toml();
                let engine_arguments = engine_arguments.replace("{port}", "127.0.0.1:{port}");
                let pod = "image = 'usher'\nsidecar_image = 'usher'\ngateway_url = '{gateway}'";
                format!(
                    "provider = 'kubernetes'\n\
                     {kubeconfig_toml}\n\
                     {pod}\n\
                     command = [{engine_arguments}]"
                )
            }
        }
    }
}

/// A gateway with a group of workers. Dropping it kills the gateway and that group's launches, but
/// not those of any further group that a test adds to the config.
struct ScaledPool {
    gateway: Gateway,
    /// The group's name, which no other test's group has.
    group: String,
    /// Whether checks and clean-up have to look for containers.
    uses_docker: bool,
    /// Whether checks and clean-up have to look for pods.
    uses_kubernetes: bool,
    /// The mock cloud at which checks have to look for machines, if there is one.
    cloud: Option<MockAccount>,
}

impl ScaledPool {
    /// Starts a gateway whose group has a unique name. See [`Self::start_named`] for the arguments.
    async fn start(scaling_toml: &str, group_toml: &str) -> Self {
        Self::start_named(Self::unique_group(), scaling_toml, group_toml).await
    }

    /// Returns a name that no other test's group has. A further group whose name is this, `-` and
    /// more is cleaned up with the first.
    fn unique_group() -> String {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        format!("t{}x{number}", std::process::id())
    }

    /// Starts a gateway. `scaling_toml` is the body of its `[endpoints.scaling]` table, and
    /// `group_toml` continues the group's table. In both, `{gateway}` stands for the gateway's
    /// address.
    async fn start_named(group: String, scaling_toml: &str, group_toml: &str) -> Self {
        let tables = format!(
            "[endpoints.scaling]\n\
             {scaling_toml}\n\
             [[endpoints.groups]]\n\
             name = '{group}'\n\
             {group_toml}\n"
        );
        let listen = unique_address();
        let gateway = Gateway::start_at(
            listen,
            "",
            &tables.replace("{gateway}", &listen.to_string()),
        )
        .await;
        Self {
            gateway,
            group,
            uses_docker: group_toml.contains("'docker'"),
            uses_kubernetes: group_toml.contains("'kubernetes'"),
            cloud: MockAccount::named_in(group_toml),
        }
    }

    /// Replaces every `old` with `new` in the config, kills the gateway, and starts it again.
    async fn restart_with(&mut self, old: &str, new: &str) {
        let config = self.gateway.process.read_file("gateway.toml");
        assert!(config.contains(old));
        std::fs::write(self.path_of("gateway.toml"), config.replace(old, new)).unwrap();
        self.gateway.restart().await;
    }

    /// Returns the path of a file in the gateway's folder.
    fn path_of(&self, name: &str) -> std::path::PathBuf {
        self.gateway.process.folder.path().join(name)
    }

    /// Returns the endpoint's `scaling` object in `/api/status`.
    async fn scaling_status(&self) -> Value {
        self.gateway.endpoint_status().await["scaling"].take()
    }

    /// Returns one status field of the first group.
    async fn group_status(&self, field: &str) -> Value {
        self.scaling_status().await["groups"][0][field].take()
    }

    /// Returns one status field, which must be a string, of each launch.
    async fn launch_fields(&self, field: &str) -> Vec<String> {
        self.scaling_status().await["launches"]
            .as_array()
            .unwrap()
            .iter()
            .map(|launch| launch[field].as_str().unwrap().into())
            .collect()
    }

    /// Waits until there is one launch in each of `states`, in that order, and no other.
    async fn wait_for_launches(&self, states: &[&str]) {
        eventually(&format!("the launches are {states:?}"), async || {
            self.launch_fields("state").await == states
        })
        .await;
    }

    /// Waits until the group's `field`, such as `last_failure`, contains `message`.
    async fn wait_for_failure(&self, field: &str, message: &str) {
        let has_message = async || {
            self.group_status(field)
                .await
                .as_str()
                .is_some_and(|text| text.contains(message))
        };
        eventually(&format!("the group's {field} has {message:?}"), has_message).await;
    }

    /// Builds a proxied, streamed completion request.
    fn stream_request(&self, max_tokens: u32) -> reqwest::RequestBuilder {
        let body =
            json!({"model": "llm", "prompt": "Hi", "max_tokens": max_tokens, "stream": true});
        HTTP.post(format!("{}/v1/completions", self.gateway.url))
            .bearer_auth(API_KEY)
            .json(&body)
    }

    /// Returns the ids of all processes, engines included, of the launches whose ids start with
    /// `id_prefix`.
    fn processes(&self, id_prefix: &str) -> Vec<Pid> {
        // A sidecar has its launch's id in its command line, and puts that id in its engine's
        // environment.
        let markers = [
            ("cmdline", format!("--launch\0{id_prefix}")),
            ("environ", format!("USHER_LAUNCH={id_prefix}")),
        ];
        let pids = std::fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let is_marked = |pid: &i32| {
            let read = |file| std::fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
            markers
                .iter()
                .any(|(file, marker)| String::from_utf8_lossy(&read(file)).contains(marker))
        };
        pids.filter(is_marked).map(Pid::from_raw).collect()
    }

    /// Returns the ids of the Docker containers of the launches whose ids start with `id_prefix`.
    fn containers(&self, id_prefix: &str) -> Vec<String> {
        if !self.uses_docker {
            return Vec::new();
        }
        let listed = Command::new("docker")
            .args(["ps", "-aq", "--filter", &format!("name=usher-{id_prefix}")])
            .output();
        String::from_utf8(listed.unwrap().stdout)
            .unwrap()
            .lines()
            .map(String::from)
            .collect()
    }

    /// Returns whether no process, container, machine or pod is left of the launches whose ids
    /// start with `id_prefix`.
    fn is_gone(&self, id_prefix: &str) -> bool {
        let mut machines = std::fs::read_dir(self.path_of("hook-machines"))
            .into_iter()
            .flatten()
            .flatten();
        let has_machine =
            machines.any(|machine| machine.file_name().to_str().unwrap().starts_with(id_prefix));
        let has_pod =
            self.uses_kubernetes && !kubernetes::launch_objects("pods", id_prefix).is_empty();
        let mut rented = self.cloud.into_iter().flat_map(MockAccount::machines);
        self.processes(id_prefix).is_empty()
            && !rented.any(|(name, _)| name.starts_with(id_prefix))
            && self.containers(id_prefix).is_empty()
            && !has_machine
            && !has_pod
    }

    /// Waits until every launch of the group is gone from the system.
    async fn wait_until_all_gone(&self) {
        eventually("no worker is left", async || {
            self.is_gone(&format!("{}-", self.group))
        })
        .await;
    }

    /// Ends the launches whose ids start with `id_prefix` without warning, as a power cut would.
    fn kill_launches(&self, id_prefix: &str) {
        if self.uses_kubernetes {
            kubernetes::force_delete(id_prefix);
        }
        // Failures are ignored, because a container or process may have ended by itself meanwhile.
        for container in self.containers(id_prefix) {
            let _ = Command::new("docker")
                .args(["rm", "-f", &container])
                .output();
        }
        for pid in self.processes(id_prefix) {
            let _ = kill(pid, Signal::SIGKILL);
        }
    }
}

impl Drop for ScaledPool {
    fn drop(&mut self) {
        self.gateway.process.kill();
        self.kill_launches(&format!("{}-", self.group));
    }
}

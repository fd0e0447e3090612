//! Gateways that start their own workers. What runs is read from the system, not from usher.

mod bad_providers;
mod conformance;
mod faults;
mod kubernetes;
mod plan;
mod process;

use std::{
    process::Command,
    sync::atomic::{AtomicU32, Ordering},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::support::*;

const USHER: &str = env!("CARGO_BIN_EXE_usher");
const HOOK: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/config/hook.py");

#[derive(Debug, Clone, Copy, PartialEq)]
enum Provider {
    Process,
    Hook,
    Docker,
    Kubernetes,
}

impl Provider {
    /// A group's keys for a simulated engine with these flags.
    fn keys(self, flags: &str) -> String {
        let engine = format!(
            "'engine', '--listen', '{{port}}', {}",
            flags
                .split_whitespace()
                .map(|word| format!("'{word}', "))
                .collect::<String>()
        );
        let hook = |name| format!("{name} = ['env', 'HOOK_USHER={USHER}', '{HOOK}', '{name}']\n");
        match self {
            Self::Process => format!("provider = 'process'\ncommand = ['{USHER}', {engine}]"),
            Self::Hook => {
                let hooks: String = ["start", "stop", "list", "suspend", "resume"]
                    .map(hook)
                    .concat();
                format!("provider = 'hook'\n{hooks}command = ['{USHER}', {engine}]")
            }
            Self::Docker => {
                let image = std::env::var("USHER_TEST_IMAGE")
                    .expect("USHER_TEST_IMAGE names an image from .ci/engine-image");
                format!("provider = 'docker'\nimage = '{image}'\ncommand = [{engine}]")
            }
            Self::Kubernetes => {
                let (access, engine) = (
                    kubernetes::access(),
                    engine.replace("{port}", "127.0.0.1:{port}"),
                );
                let pod = "image = 'usher'\nsidecar_image = 'usher'\ngateway_url = '{gateway}'";
                format!("provider = 'kubernetes'\n{access}\n{pod}\ncommand = [{engine}]")
            }
        }
    }
}

/// A gateway with one group. When it is dropped, whatever it has left running is removed.
struct Scaled {
    gateway: Gateway,
    /// No other test's group has this name.
    group: String,
    uses_docker: bool,
    uses_kubernetes: bool,
}

impl Scaled {
    async fn start(scaling: &str, keys: &str) -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        Self::named(
            format!(
                "t{}x{}",
                std::process::id(),
                NEXT.fetch_add(1, Ordering::Relaxed)
            ),
            scaling,
            keys,
        )
        .await
    }

    /// In `keys`, `{gateway}` stands for its address.
    async fn named(group: String, scaling: &str, keys: &str) -> Self {
        let tables = format!(
            "[endpoints.scaling]\n{scaling}\n[[endpoints.groups]]\nname = '{group}'\n{keys}\n"
        );
        let listen = own_address();
        let gateway = Gateway::start_at(
            listen,
            "",
            &tables.replace("{gateway}", &listen.to_string()),
        )
        .await;
        Self {
            gateway,
            group,
            uses_docker: keys.contains("'docker'"),
            uses_kubernetes: keys.contains("'kubernetes'"),
        }
    }

    /// Kills the gateway, and starts it again with a change to its config.
    async fn restart_with(&mut self, old: &str, new: &str) {
        let config = self.gateway.process.read("gateway.toml");
        assert!(config.contains(old));
        std::fs::write(self.file("gateway.toml"), config.replace(old, new)).unwrap();
        self.gateway.restart().await;
    }

    fn file(&self, name: &str) -> std::path::PathBuf {
        self.gateway.process.folder.path().join(name)
    }

    async fn scaling(&self) -> Value {
        self.gateway.endpoint().await["scaling"].take()
    }

    async fn group_status(&self, field: &str) -> Value {
        self.scaling().await["groups"][0][field].take()
    }

    async fn launches(&self, field: &str) -> Vec<String> {
        self.scaling().await["launches"]
            .as_array()
            .unwrap()
            .iter()
            .map(|launch| launch[field].as_str().unwrap().into())
            .collect()
    }

    async fn until_launches(&self, states: &[&str]) {
        eventually(&format!("the launches are {states:?}"), async || {
            self.launches("state").await == states
        })
        .await;
    }

    async fn until_failure(&self, field: &str, words: &str) {
        let shows_it = async || {
            self.group_status(field)
                .await
                .as_str()
                .is_some_and(|text| text.contains(words))
        };
        eventually(&format!("the group's {field} has {words:?}"), shows_it).await;
    }

    fn chat(&self, max_tokens: u32) -> reqwest::RequestBuilder {
        let body =
            json!({"model": "llm", "prompt": "Hi", "max_tokens": max_tokens, "stream": true});
        HTTP.post(format!("{}/v1/completions", self.gateway.url))
            .bearer_auth(KEY)
            .json(&body)
    }

    /// The sidecars and engines of the launches whose ids start like this.
    fn processes(&self, launch: &str) -> Vec<Pid> {
        let marks = [
            ("cmdline", format!("--launch\0{launch}")),
            ("environ", format!("USHER_LAUNCH={launch}")),
        ];
        let pids = std::fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let is_marked = |pid: &i32| {
            let read = |file| std::fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
            marks
                .iter()
                .any(|(file, mark)| String::from_utf8_lossy(&read(file)).contains(mark))
        };
        pids.filter(is_marked).map(Pid::from_raw).collect()
    }

    fn containers(&self, launch: &str) -> Vec<String> {
        if !self.uses_docker {
            return Vec::new();
        }
        let listed = Command::new("docker")
            .args(["ps", "-aq", "--filter", &format!("name=usher-{launch}")])
            .output();
        String::from_utf8(listed.unwrap().stdout)
            .unwrap()
            .lines()
            .map(String::from)
            .collect()
    }

    fn is_gone(&self, launch: &str) -> bool {
        let machines = std::fs::read_dir(self.file("hook-machines"))
            .into_iter()
            .flatten()
            .flatten();
        let has_machine =
            { machines }.any(|machine| machine.file_name().to_str().unwrap().starts_with(launch));
        let has_pod = self.uses_kubernetes && !kubernetes::objects("pods", launch).is_empty();
        self.processes(launch).is_empty()
            && self.containers(launch).is_empty()
            && !has_machine
            && !has_pod
    }

    async fn until_nothing_is_left(&self) {
        eventually("no worker is left", async || {
            self.is_gone(&format!("{}-", self.group))
        })
        .await;
    }

    /// As a power cut would.
    fn kill(&self, launch: &str) {
        if self.uses_kubernetes {
            kubernetes::force_delete(launch);
        }
        self.containers(launch)
            .iter()
            .for_each(|id| drop(Command::new("docker").args(["rm", "-f", id]).output()));
        self.processes(launch)
            .into_iter()
            .for_each(|pid| _ = kill(pid, Signal::SIGKILL));
    }
}

impl Drop for Scaled {
    fn drop(&mut self) {
        self.gateway.process.kill();
        self.kill(&format!("{}-", self.group));
    }
}

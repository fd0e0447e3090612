//! Gateways, sidecars and simulated engines, ready to use.

use std::net::SocketAddr;

use futures_util::future::join_all;
use reqwest::RequestBuilder;

use super::{HTTP, Process, Value, eventually, get_json, json, own_address};

pub const KEY: &str = "the-api-key";
pub const JOIN_TOKEN: &str = "the-join-token";

pub struct Gateway {
    pub process: Process,
    pub url: String,
    pub admin: String,
}

impl Gateway {
    /// With an endpoint `llm`. `more` continues that endpoint's table.
    pub async fn start(more: &str) -> Self {
        Self::start_at(own_address(), "", more).await
    }

    /// `top` stands among the top-level keys.
    pub async fn start_at(listen: SocketAddr, top: &str, more: &str) -> Self {
        let admin = own_address();
        let config = format!(
            "listen = '{listen}'\nadmin_listen = '{admin}'\n{top}\n[[keys]]\nname = 'app'\nsecret = '{KEY}'\n\
             [[endpoints]]\nname = 'llm'\njoin_token = '{JOIN_TOKEN}'\n{more}"
        );
        let process = Process::start_with(
            ["serve", "--config", "gateway.toml"],
            &[("gateway.toml", &config)],
        );
        process.says("the gateway is up").await;
        Self {
            process,
            url: format!("http://{listen}"),
            admin: format!("http://{admin}"),
        }
    }

    pub async fn restart(&mut self) {
        self.process.restart();
        self.process.says("the gateway is up").await;
    }

    /// Changes its config file, and has it reload.
    pub fn reload_with(&self, old: &str, new: &str) {
        let config = self.process.read("gateway.toml");
        assert!(config.contains(old), "{config}");
        std::fs::write(
            self.process.folder.path().join("gateway.toml"),
            config.replace(old, new),
        )
        .unwrap();
        self.process.signal(nix::sys::signal::Signal::SIGHUP);
    }

    /// Runs a command against its admin address, and returns what that printed.
    pub async fn operate(&self, command: &str) -> String {
        let mut process = Process::start(&format!("{command} --admin {}", self.admin));
        assert_eq!(process.exit_code().await, Some(0));
        process.output()
    }

    pub async fn own_status(&self, field: &str) -> Value {
        get_json(format!("{}/api/status", self.admin)).await["gateway"][field].take()
    }

    pub fn route(&self, body: Value) -> RequestBuilder {
        HTTP.post(format!("{}/route/", self.url)).json(&body)
    }

    pub fn ask(&self) -> RequestBuilder {
        self.route(json!({"endpoint": "llm", "api_key": KEY}))
    }

    pub async fn ticket(&self) -> Value {
        let ticket: Value = self.ask().send().await.unwrap().json().await.unwrap();
        assert!(ticket["url"].is_string(), "{ticket}");
        ticket
    }

    pub async fn endpoint(&self) -> Value {
        let status = get_json(format!("{}/api/status", self.admin)).await;
        status["endpoints"]
            .as_array()
            .unwrap()
            .iter()
            .find(|endpoint| endpoint["name"] == "llm")
            .unwrap()
            .clone()
    }

    /// One field of each worker, in the order of their ids.
    pub async fn workers(&self, field: &str) -> Vec<Value> {
        self.endpoint().await["workers"]
            .as_array()
            .unwrap()
            .iter()
            .map(|worker| worker[field].clone())
            .collect()
    }

    pub async fn until<T>(&self, field: &str, values: &[T])
    where
        Value: PartialEq<T>,
        T: std::fmt::Debug,
    {
        eventually(&format!("the workers' {field} is {values:?}"), async || {
            self.workers(field).await == values
        })
        .await;
    }

    pub async fn until_ready(&self, workers: usize) {
        self.until("state", &vec!["ready"; workers]).await;
    }

    pub async fn metrics(&self) -> String {
        HTTP.get(format!("{}/metrics", self.admin))
            .send()
            .await
            .unwrap()
            .text()
            .await
            .unwrap()
    }

    pub async fn until_metric(&self, line: &str) {
        eventually(line, async || {
            self.metrics().await.lines().any(|actual| actual == line)
        })
        .await;
    }

    /// The arguments that aim `usher load` at this gateway.
    pub fn as_target(&self) -> String {
        format!("--gateway {} --endpoint llm --api-key {KEY}", self.url)
    }
}

pub struct Engine {
    pub process: Process,
    pub url: String,
}

impl Engine {
    pub async fn start(flags: &str) -> Self {
        Self::start_at(own_address(), flags).await
    }

    pub async fn start_at(listen: SocketAddr, flags: &str) -> Self {
        let process = Process::start(&format!("engine --listen {listen} {flags}"));
        process.says("the simulated engine is up").await;
        Self {
            process,
            url: format!("http://{listen}"),
        }
    }

    pub async fn stat(&self, name: &str) -> u64 {
        get_json(format!("{}/sim/stats", self.url)).await[name]
            .as_u64()
            .unwrap()
    }

    pub async fn until(&self, name: &str, value: u64) {
        eventually(&format!("the engine's {name} is {value}"), async || {
            self.stat(name).await == value
        })
        .await;
    }

    pub async fn misbehave(&self, faults: Value) {
        HTTP.post(format!("{}/sim/faults", self.url))
            .json(&faults)
            .send()
            .await
            .unwrap()
            .error_for_status()
            .unwrap();
    }

    /// Holds every request where it is, until [`Self::resume`].
    pub async fn pause(&self) {
        self.misbehave(json!({"hang": true})).await;
    }

    pub async fn resume(&self) {
        self.misbehave(json!({})).await;
    }
}

async fn open_at(engines: &[Engine]) -> Vec<u64> {
    join_all(engines.iter().map(|engine| engine.stat("open"))).await
}

pub async fn until_open(engines: &[Engine], total: u64) -> Vec<u64> {
    eventually(&format!("{total} requests are open"), async || {
        open_at(engines).await.iter().sum::<u64>() == total
    })
    .await;
    open_at(engines).await
}

pub struct Sidecar {
    pub process: Process,
    pub url: String,
}

impl Sidecar {
    pub fn start(gateway: &str, engine: &str, flags: &str) -> Self {
        let listen = own_address();
        let place = format!(
            "--gateway {gateway} --endpoint llm --join-token {JOIN_TOKEN} --listen {listen}"
        );
        Self {
            process: Process::start(&format!("worker {place} --engine {engine} {flags}")),
            url: format!("http://{listen}"),
        }
    }
}

/// The three ways to an engine.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Way {
    Sidecar,
    RelayedSidecar,
    Bare,
}

impl Way {
    pub const ALL: [Self; 3] = [Self::Sidecar, Self::RelayedSidecar, Self::Bare];

    /// A gateway whose one worker is this engine, and is ready. `settings` go in the endpoint's table.
    pub async fn to(self, engine: &str, settings: &str) -> (Gateway, Option<Sidecar>) {
        let bare = if self == Self::Bare {
            format!("[[endpoints.workers]]\nurl = '{engine}'")
        } else {
            String::new()
        };
        let gateway = Gateway::start(&format!("{settings}\n{bare}")).await;
        let flags = if self == Self::RelayedSidecar {
            "--relay"
        } else {
            ""
        };
        let sidecar = (self != Self::Bare).then(|| Sidecar::start(&gateway.url, engine, flags));
        gateway.until_ready(1).await;
        (gateway, sidecar)
    }
}

/// A ready pool of one engine behind a sidecar with these flags.
pub async fn behind_sidecar(engine: &str, flags: &str) -> (Gateway, Sidecar) {
    let gateway = Gateway::start("").await;
    let sidecar = Sidecar::start(&gateway.url, engine, flags);
    gateway.until_ready(1).await;
    (gateway, sidecar)
}

/// Runs `usher load` to its end. Returns the process and the stages of its JSON.
pub async fn load(arguments: &str) -> (Process, Vec<Value>) {
    load_with(arguments, &[], &[]).await
}

/// The same, with arguments that hold spaces, and with files in its folder.
pub async fn load_with(
    arguments: &str,
    more: &[&str],
    files: &[(&str, &str)],
) -> (Process, Vec<Value>) {
    let words = ["load", "--json", "result.json"]
        .into_iter()
        .chain(arguments.split_whitespace());
    let mut process = Process::start_with(words.chain(more.iter().copied()), files);
    process.exit_code().await;
    let result: Value = serde_json::from_str(&process.read("result.json")).unwrap();
    (process, result["stages"].as_array().unwrap().clone())
}

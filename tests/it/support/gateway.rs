//! Starts a gateway (`usher serve`), and talks to its public and admin addresses.

use std::{fmt::Debug, net::SocketAddr};

use nix::sys::signal::Signal;
use reqwest::RequestBuilder;
use serde_json::{Value, json};

use super::{
    client::{HTTP, get_json},
    process::{Process, unique_address},
    wait::eventually,
};

/// Secret of the API key `app`, which every test gateway has in its config.
pub const API_KEY: &str = "the-api-key";

/// Token with which a sidecar joins the endpoint `llm`.
pub const JOIN_TOKEN: &str = "the-join-token";

/// A running gateway with the API key `app` and the endpoint `llm`. Its config is the file
/// `gateway.toml` in the process's folder.
pub struct Gateway {
    pub process: Process,
    /// Base URL of the public address, which clients and sidecars use.
    pub url: String,
    /// Base URL of the admin API and the metrics.
    pub admin_url: String,
}

impl Gateway {
    /// Starts a gateway and waits until it is up. `endpoint_toml` ends the config, so it continues
    /// the table of the endpoint `llm` and may add further tables.
    pub async fn start(endpoint_toml: &str) -> Self {
        Self::start_at(unique_address(), "", endpoint_toml).await
    }

    /// Starts a gateway as [`Self::start`] does, on a given address. `top_level_toml` goes after
    /// the config's top-level keys and before its first table.
    pub async fn start_at(listen: SocketAddr, top_level_toml: &str, endpoint_toml: &str) -> Self {
        let admin = unique_address();
        let config = format!(
            "listen = '{listen}'\n\
             admin_listen = '{admin}'\n\
             {top_level_toml}\n\
             [[keys]]\n\
             name = 'app'\n\
             secret = '{API_KEY}'\n\
             [[endpoints]]\n\
             name = 'llm'\n\
             join_token = '{JOIN_TOKEN}'\n\
             {endpoint_toml}"
        );
        let process = Process::start_with_files(
            ["serve", "--config", "gateway.toml"],
            &[("gateway.toml", &config)],
        );
        process.wait_for_output("the gateway is up").await;
        Self {
            process,
            url: format!("http://{listen}"),
            admin_url: format!("http://{admin}"),
        }
    }

    /// Kills the gateway, starts it again on the same config and database, and waits until it is
    /// up.
    pub async fn restart(&mut self) {
        self.process.restart();
        self.process.wait_for_output("the gateway is up").await;
    }

    /// Replaces every `old` with `new` in the config file and sends SIGHUP. The reload may still be
    /// under way when this returns.
    pub fn reload_with(&self, old: &str, new: &str) {
        let config = self.process.read_file("gateway.toml");
        assert!(config.contains(old), "{config}");
        let path = self.process.folder.path().join("gateway.toml");
        std::fs::write(path, config.replace(old, new)).unwrap();
        self.process.signal(Signal::SIGHUP);
    }

    /// Starts a `usher` command, such as `status`, against this gateway's admin address.
    pub fn start_command(&self, command: &str) -> Process {
        Process::start(&format!("{command} --admin {}", self.admin_url))
    }

    /// Runs a `usher` command against the admin address, checks that it succeeds, and returns its
    /// output.
    pub async fn run_command(&self, command: &str) -> String {
        let mut process = self.start_command(command);
        assert_eq!(process.exit_code().await, Some(0));
        process.output()
    }

    /// Creates an API key with `usher keys create`, and returns its secret.
    pub async fn create_key(&self, arguments: &str) -> String {
        let output = self.run_command(&format!("keys create {arguments}")).await;
        output.lines().last().unwrap().into()
    }

    /// Returns the admin API's list of API keys.
    pub async fn keys(&self) -> Vec<Value> {
        serde_json::from_value(get_json(format!("{}/api/keys", self.admin_url)).await).unwrap()
    }

    /// Returns the admin API's usage rows, one for each key and endpoint.
    pub async fn usage(&self) -> Value {
        get_json(format!("{}/api/usage", self.admin_url)).await
    }

    /// Builds a proxied, unstreamed OpenAI completion request to the endpoint `llm`. `key` is an
    /// API key's secret.
    pub fn completion_request(&self, key: &str, max_tokens: u32) -> RequestBuilder {
        let body = json!({"model": "llm", "prompt": "one two three", "max_tokens": max_tokens});
        HTTP.post(format!("{}/v1/completions", self.url))
            .bearer_auth(key)
            .json(&body)
    }

    /// Builds a proxied, streamed OpenAI completion request for five tokens. `model` names the
    /// endpoint, and `key` is an API key's secret.
    pub fn short_stream_request(&self, model: &str, key: &str) -> RequestBuilder {
        let body = json!({"model": model, "prompt": "Hi", "max_tokens": 5, "stream": true});
        HTTP.post(format!("{}/v1/completions", self.url))
            .bearer_auth(key)
            .json(&body)
    }

    /// Builds a request to `/route/` with any body.
    pub fn route_request(&self, body: Value) -> RequestBuilder {
        HTTP.post(format!("{}/route/", self.url)).json(&body)
    }

    /// Builds a valid request for a ticket to the endpoint `llm`.
    pub fn ticket_request(&self) -> RequestBuilder {
        self.route_request(json!({"endpoint": "llm", "api_key": API_KEY}))
    }

    /// Gets a ticket to the endpoint `llm`, and panics if the gateway refuses.
    pub async fn ticket(&self) -> Value {
        let reply = self.ticket_request().send().await.unwrap();
        let ticket: Value = reply.json().await.unwrap();
        assert!(ticket["url"].is_string(), "{ticket}");
        ticket
    }

    /// Returns one field of the `gateway` object in `/api/status`.
    pub async fn status_field(&self, field: &str) -> Value {
        get_json(format!("{}/api/status", self.admin_url)).await["gateway"][field].take()
    }

    /// Returns the entry of the endpoint `llm` in `/api/status`.
    pub async fn endpoint_status(&self) -> Value {
        let status = get_json(format!("{}/api/status", self.admin_url)).await;
        status["endpoints"]
            .as_array()
            .unwrap()
            .iter()
            .find(|endpoint| endpoint["name"] == "llm")
            .unwrap()
            .clone()
    }

    /// Returns one status field of each worker of the endpoint `llm`, in the order of their ids.
    ///
    /// Among the fields, `in_flight` counts open requests and unused tickets, `reserved` only the
    /// tickets that the worker has not seen yet, and `foreign` the requests that bypassed usher.
    pub async fn worker_fields(&self, field: &str) -> Vec<Value> {
        self.endpoint_status().await["workers"]
            .as_array()
            .unwrap()
            .iter()
            .map(|worker| worker[field].clone())
            .collect()
    }

    /// Waits until the pool has one worker for each of `values`, whose `field` has that value.
    pub async fn wait_for_workers<T>(&self, field: &str, values: &[T])
    where
        Value: PartialEq<T>,
        T: Debug,
    {
        eventually(&format!("the workers' {field} is {values:?}"), async || {
            self.worker_fields(field).await == values
        })
        .await;
    }

    /// Waits until the pool has exactly `count` workers, and all of them are ready.
    pub async fn wait_for_ready(&self, count: usize) {
        self.wait_for_workers("state", &vec!["ready"; count]).await;
    }

    /// Returns the Prometheus metrics page.
    pub async fn metrics(&self) -> String {
        let request = HTTP.get(format!("{}/metrics", self.admin_url));
        request.send().await.unwrap().text().await.unwrap()
    }

    /// Waits until the metrics page has exactly this line.
    pub async fn wait_for_metric(&self, line: &str) {
        eventually(line, async || {
            self.metrics().await.lines().any(|actual| actual == line)
        })
        .await;
    }

    /// Returns the flags that make `usher load` use this gateway's ticket flow.
    pub fn load_flags(&self) -> String {
        format!("--gateway {} --endpoint llm --api-key {API_KEY}", self.url)
    }
}

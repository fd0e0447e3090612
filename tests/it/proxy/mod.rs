//! Tests of the proxy: the OpenAI, Anthropic and TGI routes on which the gateway itself forwards a
//! request to a worker. This file has the helpers that those tests share.

mod admin_commands;
mod budgets;
mod clients;
mod ejection;
mod engines;
mod error_classes;
mod fallbacks;
mod ledger;
mod model_routes;
mod models;
mod outcomes;
mod passthrough;
mod queue;
mod resume;
mod retries;
mod routes;
mod services;
mod split;
mod stored_responses;
mod streams;

use std::sync::Arc;

use futures_util::{StreamExt, future::join_all, stream};
use reqwest::{RequestBuilder, Response};
use tokio::sync::Notify;

use crate::support::*;

const CHAT_PATH: &str = "/v1/chat/completions";
/// Flags for an engine with more slots (256) than a test fills, which has no prefill time and takes
/// 1 ms for each output token.
const FAST_ENGINE: &str = "--slots 256 --per-request 0ms --step 1ms --per-prefill-token 0ms";

/// The topologies that differ for the proxy. It calls a relayed sidecar like any other sidecar.
const TOPOLOGIES: [Topology; 3] = [Topology::Bare, Topology::Sidecar, Topology::Tunnel];

/// A `max_tokens` that is beyond the simulated engine's limit, so that it answers 400.
const TOO_MANY_TOKENS: u32 = 2_000_000;

/// Returns an OpenAI chat request. `stream` is the body's field of that name.
fn chat_body(max_tokens: u32, stream: bool) -> Value {
    json!({
        "model": "llm",
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": max_tokens,
        "stream": stream,
    })
}

impl Gateway {
    /// Builds a request with no body that uses the secret `key`.
    fn post_as(&self, key: &str, path: &str) -> RequestBuilder {
        HTTP.post(format!("{}{path}", self.url)).bearer_auth(key)
    }

    /// Builds a request that uses [`API_KEY`].
    fn post(&self, path: &str, body: &Value) -> RequestBuilder {
        self.post_as(API_KEY, path).json(body)
    }

    /// Builds a streamed chat request.
    fn stream_request(&self, max_tokens: u32) -> RequestBuilder {
        self.post(CHAT_PATH, &chat_body(max_tokens, true))
    }

    /// Gets a ticket to the endpoint `llm`, with these further fields in the call to `/route/`.
    async fn ticket_with(&self, mut fields: Value) -> Value {
        fields["endpoint"] = "llm".into();
        let ticket = json_of(self.route_request(fields).bearer_auth(API_KEY)).await;
        assert!(ticket["url"].is_string(), "{ticket}");
        ticket
    }

    /// Waits until one field of the first row of usage has this value.
    async fn wait_for_usage(&self, field: &str, value: Value) {
        let has_value = async || self.usage().await[0][field] == value;
        eventually(&format!("the usage's {field} is {value}"), has_value).await;
    }

    /// Returns the value of one series, which is given by its name and labels.
    async fn metric(&self, series: &str) -> f64 {
        let page = self.metrics().await;
        page.lines()
            .find_map(|line| line.strip_prefix(series)?.trim().parse().ok())
            .unwrap()
    }

    /// Returns the gateway's routing decisions for the request that got this reply, one for each
    /// attempt (each try on a worker).
    async fn decisions(&self, reply: &Response) -> Value {
        get_json(format!(
            "{}/api/requests/{}",
            self.admin_url,
            reply.headers()["x-request-id"].to_str().unwrap()
        ))
        .await
    }
}

/// Returns the TOML that lists these bare engines as an endpoint's workers.
fn workers_toml<'a>(urls: impl IntoIterator<Item = &'a String>) -> String {
    let tables: Vec<_> = urls
        .into_iter()
        .map(|url| format!("{{ url = '{url}' }}"))
        .collect();
    format!("workers = [{}]\n", tables.join(", "))
}

/// Returns a server-sent event that carries `text` as one OpenAI chat delta.
fn delta_event(text: &str) -> Vec<u8> {
    let event = json!({"choices": [{"delta": {"content": text}}]});
    format!("data: {event}\n\n").into_bytes()
}

/// Reads a stream, and returns whether it ended cleanly and had no error event.
async fn is_whole(reply: Response) -> bool {
    let stream = read_stream(reply).await;
    stream.ended_cleanly
        && stream
            .events
            .iter()
            .all(|event| event.get("error").is_none())
}

/// An engine whose every stream has two parts, with a pause until the client has the first.
struct TwoPartEngine {
    mock: MockEngine,
    second_part: Arc<Notify>,
}

impl TwoPartEngine {
    async fn start(pages: Vec<(&'static str, Value)>, first: Vec<u8>, second: Vec<u8>) -> Self {
        let second_part = Arc::new(Notify::new());
        let go_on = second_part.clone();
        let mock = MockEngine::scripted(pages, move |_| {
            let (go_on, second) = (go_on.clone(), second.clone());
            let rest = stream::once(async move {
                go_on.notified().await;
                second
            });
            std::future::ready(event_stream(stream::iter([first.clone()]).chain(rest)))
        })
        .await;
        Self { mock, second_part }
    }

    /// Sends a request that leads to this engine, and reads both parts.
    async fn read(&self, request: RequestBuilder) -> EndedStream {
        let reply = request.send().await.unwrap();
        self.second_part.notify_one();
        read_stream(reply).await
    }
}

/// Starts a gateway in front of mock engines, and waits until all are ready. The caller must hold
/// on to the sidecars.
async fn start_mock_pool(
    topology: Topology,
    engines: &[MockEngine],
    endpoint_toml: &str,
) -> (Gateway, Vec<Sidecar>) {
    let urls: Vec<_> = engines.iter().map(|engine| engine.url.as_str()).collect();
    start_workers(topology, &urls, endpoint_toml).await
}

/// Starts a gateway whose workers, `w0`, `w1` and so on, have the engines at `urls`.
async fn start_workers(
    topology: Topology,
    urls: &[&str],
    endpoint_toml: &str,
) -> (Gateway, Vec<Sidecar>) {
    let mut toml = endpoint_toml.to_owned();
    if topology == Topology::Bare {
        for (index, url) in urls.iter().enumerate() {
            toml += &format!("\n[[endpoints.workers]]\nname = 'w{index}'\nurl = '{url}'");
        }
    }
    let gateway = Gateway::start(&toml).await;
    let mut sidecars = Vec::new();
    if topology != Topology::Bare {
        for (index, url) in urls.iter().enumerate() {
            sidecars.push(Sidecar::start(
                &gateway.url,
                url,
                &format!("--name w{index} {}", topology.sidecar_flags()),
            ));
        }
    }
    gateway.wait_for_ready(urls.len()).await;
    (gateway, sidecars)
}

/// A gateway with ready workers, which are named `w0`, `w1` and so on in the order of `engines`.
struct Pool {
    gateway: Gateway,
    engines: Vec<Engine>,
    /// One sidecar for each engine, or none with `Topology::Bare`.
    sidecars: Vec<Sidecar>,
}

impl Pool {
    /// Starts one engine for each of `engine_flags`, and waits until all workers are ready.
    /// `endpoint_toml` continues the endpoint's table in the config. Sidecars are never started
    /// with `--relay`, whatever the topology.
    async fn start(topology: Topology, engine_flags: &[&str], endpoint_toml: &str) -> Self {
        let engines = join_all(engine_flags.iter().map(|flags| Engine::start(flags))).await;
        let urls: Vec<_> = engines.iter().map(|engine| engine.url.as_str()).collect();
        let (gateway, sidecars) = start_workers(topology, &urls, endpoint_toml).await;
        Self {
            gateway,
            engines,
            sidecars,
        }
    }

    /// Returns one counter of each engine.
    async fn engine_stats(&self, stat: &str) -> Vec<u64> {
        join_all(self.engines.iter().map(|engine| engine.stat(stat))).await
    }

    /// Returns the sum of one counter over all engines.
    async fn total_stat(&self, stat: &str) -> u64 {
        self.engine_stats(stat).await.iter().sum()
    }

    /// Sends this many streamed requests at once, and checks that every reply is whole.
    async fn assert_serves(&self, requests: usize, max_tokens: u32) {
        for reply in
            join_all((0..requests).map(|_| self.gateway.stream_request(max_tokens).send())).await
        {
            assert!(is_whole(reply.unwrap()).await);
        }
    }
}

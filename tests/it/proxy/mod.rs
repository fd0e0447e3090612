//! The gateway's own OpenAI, Anthropic and TGI routes.

mod fidelity;
mod health;
mod load;
mod operators;
mod queue;

use futures_util::future::join_all;
use reqwest::{RequestBuilder, Response};

use crate::support::*;

const CHAT: &str = "/v1/chat/completions";
const ROOMY: &str = "--slots 256 --per-request 0ms --step 50ms";
const QUICK: &str = "--slots 256 --per-request 0ms --step 1ms --per-prefill-token 0ms";

fn chat(max_tokens: u32, stream: bool) -> Value {
    json!({"model": "llm", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": max_tokens, "stream": stream})
}

impl Gateway {
    fn post_as(&self, key: &str, path: &str) -> RequestBuilder {
        HTTP.post(format!("{}{path}", self.url)).bearer_auth(key)
    }

    fn post(&self, path: &str, body: &Value) -> RequestBuilder {
        self.post_as(KEY, path).json(body)
    }

    fn stream(&self, max_tokens: u32) -> RequestBuilder {
        self.post(CHAT, &chat(max_tokens, true))
    }

    async fn metric(&self, series: &str) -> f64 {
        let page = self.metrics().await;
        page.lines()
            .find_map(|line| line.strip_prefix(series)?.trim().parse().ok())
            .unwrap()
    }

    async fn decisions(&self, reply: &Response) -> Value {
        get_json(format!(
            "{}/api/requests/{}",
            self.admin,
            reply.headers()["x-request-id"].to_str().unwrap()
        ))
        .await
    }
}

/// A ready pool. Its workers are `w0`, `w1` and so on, in the order of `engines`.
struct Pool {
    gateway: Gateway,
    engines: Vec<Engine>,
    sidecars: Vec<Sidecar>,
}

impl Pool {
    /// `settings` continue the endpoint's table.
    async fn start(way: Way, engines: &[&str], settings: &str) -> Self {
        let engines = join_all(engines.iter().map(|flags| Engine::start(flags))).await;
        let named = || {
            engines
                .iter()
                .enumerate()
                .map(|(index, engine)| (format!("w{index}"), &engine.url))
        };
        let bare = named()
            .map(|(name, url)| format!("\n[[endpoints.workers]]\nname = '{name}'\nurl = '{url}'"));
        let gateway = Gateway::start(
            &(settings.to_owned() + &bare.filter(|_| way == Way::Bare).collect::<String>()),
        )
        .await;
        let sidecars = named().filter(|_| way != Way::Bare);
        let sidecars = sidecars
            .map(|(name, url)| Sidecar::start(&gateway.url, url, &format!("--name {name}")))
            .collect();
        gateway.until_ready(engines.len()).await;
        Self {
            gateway,
            engines,
            sidecars,
        }
    }

    async fn each(&self, stat: &str) -> Vec<u64> {
        join_all(self.engines.iter().map(|engine| engine.stat(stat))).await
    }

    async fn total(&self, stat: &str) -> u64 {
        self.each(stat).await.iter().sum()
    }
}

//! Tests of the bound on the memory for bodies, and of each key's share of it.

use axum::{Json, response::IntoResponse};
use reqwest::RequestBuilder;

use crate::support::*;

const OTHER_KEY: &str = "the-other-key";
const MIB: usize = 1 << 20;
/// A key's share is 2.5 MiB, which holds two of the largest bodies.
const SETTINGS: &str = "[limits]\nbody = '1MiB'\nbody_memory = '5MiB'\n\
                        [[keys]]\nname = 'other'\nsecret = 'the-other-key'";

/// Starts a gateway whose endpoints `llm` and `second` both have this engine as their worker.
async fn start_gateway(engine_url: &str) -> Gateway {
    let worker = format!("[[endpoints.workers]]\nurl = '{engine_url}'\nslots = 8");
    let endpoints = format!("{worker}\n[[endpoints]]\nname = 'second'\n{worker}");
    let gateway = Gateway::start_at(unique_address(), SETTINGS, &endpoints).await;
    gateway.wait_for_ready(1).await;
    gateway
}

fn large_body(model: &str) -> Value {
    json!({"model": model, "prompt": "x".repeat(MIB - 4096), "max_tokens": 1})
}

fn large_request(gateway: &Gateway, model: &str, key: &str) -> RequestBuilder {
    let request = HTTP.post(format!("{}/v1/completions", gateway.url));
    request.bearer_auth(key).json(&large_body(model))
}

async fn wait_for_memory(gateway: &Gateway, is_expected: impl Fn(usize) -> bool) {
    eventually("the bodies take the expected memory", async || {
        let metrics = gateway.metrics().await;
        let mut lines = metrics.lines();
        let value = lines.find_map(|line| line.strip_prefix("usher_body_memory_bytes "));
        is_expected(value.unwrap().parse().unwrap())
    })
    .await;
}

async fn answering_engine(text_bytes: usize) -> MockEngine {
    let reply = json!({
        "choices": [{"index": 0, "text": "x".repeat(text_bytes), "finish_reason": "length"}],
        "usage": {"prompt_tokens": 1, "completion_tokens": 1},
    });
    MockEngine::start(move |_| Json(reply.clone()).into_response()).await
}

#[tokio::test]
async fn running_bodies_count_over_all_endpoints_until_their_clients_leave() {
    let engine = MockEngine::scripted(vllm_pages(), |_| std::future::pending()).await;
    let gateway = start_gateway(&engine.url).await;
    let mut running = Vec::new();
    for (model, key) in [("llm", API_KEY), ("second", API_KEY), ("llm", OTHER_KEY)] {
        running.push(tokio::spawn(large_request(&gateway, model, key).send()));
        let count = running.len();
        eventually("it runs", async || engine.request_count() == count).await;
        if count == 2 {
            let third = large_request(&gateway, "second", API_KEY);
            assert_refused(third, 429, "share of key `app` in the 5.0 MiB").await;
            let status = gateway.run_command("status").await;
            assert!(status.contains("Key app: 1 request, 1 refused"), "{status}");
        }
    }

    gateway.reload_with("5MiB", "50MiB");
    let new_limit = format!("usher_max_body_memory_bytes {}", 50 * MIB);
    gateway.wait_for_metric(&new_limit).await;
    running.push(tokio::spawn(large_request(&gateway, "llm", API_KEY).send()));
    eventually("it runs", async || engine.request_count() == 4).await;

    running.iter().for_each(|request| request.abort());
    wait_for_memory(&gateway, |bytes| bytes == 0).await;
}

#[tokio::test]
async fn a_key_past_its_share_is_refused_before_it_has_sent_its_body() {
    let engine = answering_engine(1).await;
    let gateway = start_gateway(&engine.url).await;
    let mut uploads = Vec::new();
    for count in 0..3 {
        wait_for_memory(&gateway, |bytes| bytes >= count * MIB).await;
        let mut upload = Socket::connect(&gateway.url).await;
        upload.send_head("POST /v1/completions", API_KEY, MIB).await;
        uploads.push(upload);
    }
    assert_eq!(uploads[2].read_head().await.0, 429);
    assert_eq!(
        status_of(large_request(&gateway, "llm", OTHER_KEY)).await,
        200
    );
}

#[tokio::test]
async fn strangers_uploads_lock_out_no_ticket_in_a_header_and_no_short_call() {
    let engine = answering_engine(1).await;
    let gateway = start_gateway(&engine.url).await;
    let ticket = gateway.ticket().await;
    let relay_path = &ticket["url"].as_str().unwrap()[gateway.url.len()..];
    let mut stranger = Socket::connect(&gateway.url).await;
    let target = format!("POST {relay_path}/v1/completions");
    stranger.send_head(&target, "guess", MIB).await;
    stranger.send(&vec![b' '; MIB - 1]).await;
    wait_for_memory(&gateway, |bytes| bytes >= MIB).await;

    let in_envelope = |ticket: &Value| {
        let url = format!("{}/v1/completions", ticket["url"].as_str().unwrap());
        let body = json!({"auth_data": ticket, "payload": large_body("llm")});
        HTTP.post(url).json(&body)
    };
    let second_ticket = gateway.ticket().await;
    assert_refused(in_envelope(&second_ticket), 429, "no valid key or ticket").await;
    let in_header = post_with_ticket(&ticket, "/v1/completions", &large_body("llm"));
    assert_eq!(status_of(in_header).await, 200);

    drop(stranger);
    wait_for_memory(&gateway, |bytes| bytes == 0).await;
    assert_eq!(status_of(in_envelope(&second_ticket)).await, 200);
}

#[tokio::test]
async fn a_sidecar_counts_a_body_against_the_key_of_the_ticket_in_its_header() {
    let engine = answering_engine(1).await;
    let (gateway, sidecar) = gateway_and_sidecar(&engine.url, "").await;
    let ticket = gateway.ticket().await;
    let signature = ticket["signature"].as_str().unwrap();
    // A key's share of a sidecar's memory is 256 MiB.
    let mut uploads = Vec::new();
    for _ in 0..8 {
        let mut upload = Socket::connect(&sidecar.url).await;
        upload
            .send_head("POST /v1/completions", signature, 32 * MIB)
            .await;
        uploads.push(upload);
    }
    let replies = uploads
        .iter_mut()
        .map(|upload| Box::pin(upload.read_head()));
    let ((status, _), ..) = futures_util::future::select_all(replies).await;
    assert_eq!(status, 429);

    let other_key = gateway.create_key("other").await;
    eventually("the other key is served", async || {
        status_of(large_request(&gateway, "llm", &other_key)).await == 200
    })
    .await;
}

#[tokio::test]
async fn a_large_reply_counts_until_it_has_been_read() {
    // The reply is too large for the sockets' buffers, and a key's share holds one of them.
    let engine = answering_engine(24 * MIB).await;
    let settings = "[limits]\nbody = '8MiB'\nevent = '32MiB'\nbody_memory = '64MiB'";
    let worker = format!("[[endpoints.workers]]\nurl = '{}'", engine.url);
    let gateway = Gateway::start_at(unique_address(), settings, &worker).await;
    gateway.wait_for_ready(1).await;
    let body = tgi_body(1).to_string();
    let mut clients = Vec::new();
    for status in [200, 429] {
        let mut client = Socket::connect(&gateway.url).await;
        client
            .send_head("POST /generate", API_KEY, body.len())
            .await;
        client.send(body.as_bytes()).await;
        assert_eq!(client.read_head().await.0, status);
        clients.push(client);
    }
    drop(clients);
    wait_for_memory(&gateway, |bytes| bytes == 0).await;
}

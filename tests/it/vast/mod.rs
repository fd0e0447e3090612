//! Tests of Vast.ai's serverless protocol, message by message. Vast's real SDKs and workers are
//! tested in `tests/real`.
//!
//! A client's SDK polls `/route/` until it gets a ticket, and repeats the `request_idx` that the
//! first reply gave it. A PyWorker, which is Vast's stock worker, posts `worker_status` and
//! `delete_requests` messages to the gateway. Here a mock engine stands in for each PyWorker, and
//! the test posts its messages.

mod pyworkers;
mod sdk;

use axum::{Json, response::IntoResponse};

use crate::support::*;

/// The secret with which PyWorkers authenticate their messages.
const MASTER_TOKEN: &str = "the-master-token";

/// Sends a request that must succeed, and returns the reply's JSON.
async fn json_of(request: reqwest::RequestBuilder) -> Value {
    request
        .send()
        .await
        .unwrap()
        .error_for_status()
        .unwrap()
        .json()
        .await
        .unwrap()
}

/// Calls `/route/` as Vast's SDK does, and returns the reply. `request_idx` is 0 for a new request,
/// and is otherwise taken from an earlier reply.
async fn sdk_route(gateway: &Gateway, key: &str, request_idx: &Value) -> Value {
    json_of(gateway.route_request(json!({
        "endpoint": "llm",
        "api_key": key,
        "request_idx": request_idx,
        "replay_timeout": 60.0,
    })))
    .await
}

/// Builds the request with which a PyWorker posts `message` to one of the gateway's Vast routes.
fn worker_message(gateway: &Gateway, route: &str, message: Value) -> reqwest::RequestBuilder {
    HTTP.post(format!("{}/vast/llm/{route}/", gateway.url))
        .json(&message)
}

/// Returns the `worker_status` message of a ready PyWorker. `working` has the `request_idx` of each
/// request that it is running. `max_perf` is its benchmark's score, and any score above 0 tells
/// that the model is loaded.
fn status_message(id: u64, worker: &MockEngine, working: &[&Value]) -> Value {
    json!({
        "id": id,
        "mtoken": MASTER_TOKEN,
        "version": "1.1.0",
        "url": worker.url,
        "max_perf": 9.5,
        "working_request_idxs": working,
    })
}

/// Starts a gateway with `count` ready PyWorkers, whose ids count from 0. `vast_toml` continues the
/// `[endpoints.vast]` table. Each answers a client's request with `{"image": "…"}`.
async fn gateway_with_pyworkers(count: u64, vast_toml: &str) -> (Gateway, Vec<MockEngine>) {
    let gateway = Gateway::start(&format!(
        "ticket_hold = '1h'\n[endpoints.vast]\nmaster_token = '{MASTER_TOKEN}'\n{vast_toml}"
    ))
    .await;
    let mut workers = Vec::new();
    for id in 0..count {
        workers.push(MockEngine::start(|_| Json(json!({"image": "…"})).into_response()).await);
        assert_eq!(
            status_of(worker_message(
                &gateway,
                "worker_status",
                status_message(id, &workers[id as usize], &[])
            ))
            .await,
            204
        );
    }
    gateway.wait_for_ready(count as usize).await;
    (gateway, workers)
}

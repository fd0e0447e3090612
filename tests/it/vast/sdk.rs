//! Tests of the routes that Vast's client SDK calls.
//!
//! The SDK polls `/route/` until it gets a ticket, and repeats the `request_idx` that the first
//! reply gave it. A reservation is the slot that an unused ticket holds.

use super::{gateway_with_pyworkers, json_of, sdk_route};
use crate::support::*;

/// The SDK reads an `api_key` from the listing of endpoints. The gateway puts a derived key there,
/// which must survive a restart and must be good only for tickets to that endpoint.
#[tokio::test]
async fn the_key_in_the_endpoint_listing_only_gets_tickets_for_that_endpoint() {
    let engine = Engine::start("").await;
    let mut gateway = Gateway::start(&format!(
        "[[endpoints.workers]]\nurl = '{}'\n[[endpoints]]\nname = 'other'",
        engine.url
    ))
    .await;
    let listing_url = format!("{}/api/v0/endptjobs/", gateway.url);
    let row = get_json(format!("{listing_url}?client_id=me&api_key={API_KEY}")).await["results"][0]
        .take();
    let route_key = row["api_key"].as_str().unwrap();
    assert!(
        row["endpoint_name"] == "llm"
            && !route_key.contains(API_KEY)
            && !gateway.process.output().contains(API_KEY)
    );
    gateway.restart().await;
    gateway.wait_for_ready(1).await;
    assert_eq!(
        json_of(
            HTTP.get(format!("{listing_url}{}/", row["id"]))
                .bearer_auth(API_KEY)
        )
        .await["result"],
        row
    );
    assert!(sdk_route(&gateway, route_key, &json!(0)).await["url"].is_string());

    let list_workers = |key: &str| {
        HTTP.post(format!("{}/get_endpoint_workers/", gateway.url))
            .json(&json!({"id": row["id"], "api_key": key}))
    };
    assert_eq!(json_of(list_workers(API_KEY)).await[0]["reqs_working"], 1);
    for request in [
        list_workers(route_key),
        HTTP.get(&listing_url).bearer_auth(route_key),
        HTTP.post(format!("{}/v1/completions", gateway.url))
            .bearer_auth(route_key)
            .json(&json!({"model": "llm"})),
        gateway.route_request(json!({"endpoint": "other", "api_key": route_key})),
        gateway.route_request(json!({"endpoint": "llm", "api_key": format!("{route_key}x")})),
    ] {
        assert_eq!(status_of(request).await, 401);
    }
}

/// The key may make one request a minute. Polls that repeat one `request_idx` count as one request,
/// until it has its ticket.
#[tokio::test]
async fn a_poll_is_told_to_wait_and_is_charged_once() {
    let limited_key_toml = "[[keys]]\nname = 'few'\nsecret = 'few'\nrequests_per_minute = 1";
    let gateway =
        Gateway::start_at(unique_address(), limited_key_toml, "max_queue_time = '0s'").await;
    let first = sdk_route(&gateway, "few", &json!(0)).await;
    assert!(
        first.get("url").is_none()
            && first["request_idx"].as_u64() > Some(0)
            && first["status"].is_string()
    );
    assert_eq!(
        sdk_route(&gateway, "few", &first["request_idx"]).await,
        first
    );
    assert_eq!(status_of(gateway.ticket_request()).await, 503);

    let engine = Engine::start("").await;
    let _sidecar = Sidecar::start(&gateway.url, &engine.url, "");
    gateway.wait_for_ready(1).await;
    let ticket = sdk_route(&gateway, "few", &first["request_idx"]).await;
    assert!(ticket["url"].is_string() && ticket["request_idx"] == first["request_idx"]);
    let again = json!({
        "endpoint": "llm",
        "api_key": "few",
        "request_idx": first["request_idx"],
        "replay_timeout": 60,
    });
    assert_refused(gateway.route_request(again), 429, "requests_per_minute").await;
}

/// The SDK repeats a `request_idx` to retry, so the reservation moves to the other worker, even
/// though that one costs more: `prices` sets $9 an hour for PyWorker 1.
#[tokio::test]
async fn a_repeated_request_index_moves_its_reservation_unless_the_key_differs() {
    let (gateway, _workers) = gateway_with_pyworkers(
        2,
        "prices = { 1 = 9.0 }\n[[keys]]\nname = 'b'\nsecret = 'b'",
    )
    .await;
    let first = sdk_route(&gateway, API_KEY, &json!(0)).await;
    assert_eq!(gateway.worker_fields("in_flight").await, [1, 0]);
    let second = sdk_route(&gateway, API_KEY, &first["request_idx"]).await;
    assert!(second["url"] != first["url"] && second["request_idx"] == first["request_idx"]);
    assert_eq!(gateway.worker_fields("in_flight").await, [0, 1]);
    assert_ne!(
        sdk_route(&gateway, "b", &first["request_idx"]).await["request_idx"],
        first["request_idx"]
    );
    assert_eq!(gateway.worker_fields("in_flight").await, [1, 1]);
}

//! Tests of what a client gets when its request is bad, the worker is full or the engine fails, and
//! of a client that stops reading.
//!
//! A ticket is the gateway's permission to send one request to one worker. It reserves a slot there
//! until it is used or `ticket_hold` has passed.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use axum::response::IntoResponse;
use futures_util::stream;
use http::StatusCode;

use crate::support::*;

#[tokio::test]
async fn bad_requests_reach_no_engine_and_leak_no_slot() {
    let engine = MockEngine::start(|_| StatusCode::OK.into_response()).await;
    for topology in Topology::ALL {
        // With so long a `ticket_hold`, a slot that a refused ticket still reserved would not come
        // free during the test.
        let (gateway, _sidecar) = topology
            .start(&engine.url, "ticket_hold = '1h'\n[limits]\nbody = '8KiB'")
            .await;
        let cases = [
            ("/generate", json!("text"), 400, "JSON object"),
            ("/generate", json!({}), 400, "no prompt"),
            (
                "/generate",
                json!({"inputs": 5}),
                400,
                "`inputs` must be a string",
            ),
            (
                "/generate",
                json!({"inputs": "a", "parameters": {"max_new_tokens": 0}}),
                400,
                "above 0",
            ),
            (
                "/generate",
                json!({"inputs": "a", "parameters": {"best_of": 2}}),
                400,
                "best_of",
            ),
            (
                "/generate",
                json!({"inputs": format!("![](data:image/jpeg;base64,/9j/{})", "fox_".repeat(1500))}),
                400,
                "an image",
            ),
            (
                "/generate",
                json!({"inputs": "a".repeat(9000)}),
                413,
                "8.0 KiB",
            ),
            ("/completion", json!({}), 404, "this worker serves"),
        ];
        for (path, body, status, message) in cases {
            assert_refused(
                post_with_ticket(&gateway.ticket().await, path, &body),
                status,
                message,
            )
            .await;
        }
        gateway.wait_for_workers("in_flight", &[0]).await;
        // A ticket does not open the engine's own admin routes.
        for admin_route in [
            "/v1/load_lora_adapter",
            "/metrics",
            "/v1/completions/%2e%2e/models",
        ] {
            assert_refused(
                post_with_ticket(&gateway.ticket().await, admin_route, &json!({})),
                404,
                "no route",
            )
            .await;
        }
    }
    assert_eq!(engine.received.lock().len(), 0);
}

#[tokio::test]
async fn beyond_its_slots_and_queue_a_worker_answers_429() {
    let engine = Engine::start("").await;
    let gateway = Gateway::start("ticket_hold = '1ms'").await;
    let _sidecar = Sidecar::start(&gateway.url, &engine.url, "--slots 1 --max-waiting 2");
    gateway.wait_for_ready(1).await;
    // Each ticket's hold on the slot lapses before the next ticket is asked for, so the gateway
    // issues four tickets for a worker that has room for three requests.
    let mut tickets = Vec::new();
    for _ in 0..4 {
        tickets.push(gateway.ticket().await);
        gateway.wait_for_workers("reserved", &[0]).await;
    }
    engine.pause().await;
    let admitted: Vec<_> = tickets[..3]
        .iter()
        .map(|ticket| spawn_stream(post_with_ticket(ticket, "/generate_stream", &tgi_body(2))))
        .collect();
    gateway.wait_for_workers("in_flight", &[3]).await;
    assert_refused(
        post_with_ticket(&tickets[3], "/generate", &tgi_body(2)),
        429,
        "full",
    )
    .await;

    engine.resume().await;
    assert!(
        futures_util::future::join_all(admitted)
            .await
            .into_iter()
            .all(|reply| reply.unwrap().ended_cleanly)
    );
    assert_eq!(
        (
            engine.stat("completed").await,
            engine.stat("peak_open").await
        ),
        (3, 1)
    );
}

/// After two tokens the engine sends an error event, cuts the connection, or ends without its end
/// marker. In each case the client's last event must be an error. usher then also cuts the client's
/// connection, unless the error event is the engine's own and needed no translation.
#[tokio::test]
async fn a_stream_that_fails_cannot_pass_for_a_whole_one() {
    for (topology, api) in [
        (Topology::Sidecar, "openai"),
        (Topology::RelayedSidecar, "tgi"),
        (Topology::Bare, "tgi"),
    ] {
        let engine = Engine::start(&format!("--api {api}")).await;
        let (gateway, _sidecar) = topology.start(&engine.url, "").await;
        for fault in ["error_after", "cut_after", "truncate_after"] {
            engine.set_faults(json!({fault: 2})).await;
            let reply = post_with_ticket(&gateway.ticket().await, "/generate_stream", &tgi_body(9))
                .send()
                .await
                .unwrap();
            let EndedStream {
                events,
                ended_cleanly,
            } = read_stream(reply).await;
            assert!(
                token_text(&events) == " the pool" && events.last().unwrap().get("error").is_some(),
                "{events:?}"
            );
            assert_eq!(
                ended_cleanly,
                api == "tgi" && fault == "error_after",
                "only the engine's own ending passes as it is"
            );
        }
        gateway
            .wait_for_metric("usher_requests_total{endpoint=\"llm\",outcome=\"failed\"} 3")
            .await;
    }
}

#[tokio::test]
async fn a_failing_or_hung_engine_gives_502_or_504() {
    let mut engine = Engine::start("--api openai").await;
    let (gateway, _sidecar) = Topology::Sidecar
        .start(&engine.url, "stall_timeout = '1s'")
        .await;
    let tickets = [
        gateway.ticket().await,
        gateway.ticket().await,
        gateway.ticket().await,
    ];
    engine.set_faults(json!({"fail_every": 1})).await;
    assert_refused(
        post_with_ticket(&tickets[0], "/generate", &tgi_body(1)),
        502,
        "a simulated failure",
    )
    .await;
    engine.pause().await;
    assert_refused(
        post_with_ticket(&tickets[1], "/generate", &tgi_body(1)),
        504,
        "stall_timeout",
    )
    .await;
    engine.process.kill();
    assert_refused(
        post_with_ticket(&tickets[2], "/generate", &tgi_body(1)),
        502,
        "did not answer",
    )
    .await;
    gateway.wait_for_workers("in_flight", &[0]).await;
}

#[tokio::test]
async fn a_client_that_stops_reading_puts_back_pressure_on_the_engine() {
    const EVENT_PADDING_BYTES: usize = 64 * 1024;
    /// The engine counts as blocked once it has written nothing for this many readings.
    const STEADY_READINGS: usize = 20;

    let written = Arc::new(AtomicUsize::new(0));
    let counter = written.clone();
    let engine = MockEngine::start(move |_| {
        let counter = counter.clone();
        let event = format!(": {}\n\n", "x".repeat(EVENT_PADDING_BYTES)).into_bytes();
        event_stream(stream::repeat_with(move || {
            counter.fetch_add(event.len(), Ordering::Relaxed);
            event.clone()
        }))
    })
    .await;
    let (gateway, _sidecar) = gateway_and_sidecar(&engine.url, "").await;
    let body = json!({"prompt": "hi", "stream": true});
    let mut reply = post_with_ticket(&gateway.ticket().await, "/v1/completions", &body)
        .send()
        .await
        .unwrap();

    // The engine never ends, so only back-pressure can bring it to a halt.
    let mut readings = Vec::new();
    eventually("the engine is held back", async || {
        readings.push(written.load(Ordering::Relaxed));
        readings
            .last_chunk::<STEADY_READINGS>()
            .is_some_and(|last| last[0] == last[STEADY_READINGS - 1])
    })
    .await;
    let held_at = written.load(Ordering::Relaxed);
    assert!(
        held_at < 64 << 20,
        "{held_at} bytes is more than the sockets between can hold"
    );
    // Reading again lets the engine go on.
    while written.load(Ordering::Relaxed) == held_at {
        reply.chunk().await.unwrap().unwrap();
    }
}

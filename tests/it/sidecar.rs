//! What happens between the door and the engine.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use axum::{Json, response::IntoResponse};
use futures_util::stream;
use http::StatusCode;
use nix::sys::signal::Signal;

use crate::support::*;

const TEXT: &str = " the pool of workers hums along café while 日本語 tokens flow 🙂";

#[tokio::test]
async fn tgi_and_ooba_bodies_get_tgi_answers_over_every_backend() {
    for (backend, api) in [
        ("tgi", "tgi"),
        ("openai", "openai"),
        ("OpenAI-Chat", "openai"),
        ("vllm", "openai"),
    ] {
        let engine = Engine::start(&format!("--api {api} --tokens-per-event 4 --speed 10")).await;
        let (gateway, _sidecar) =
            behind_sidecar(&engine.url, &format!("--backend {backend}")).await;
        for body in [
            tgi(12),
            json!({"prompt": "one two three", "max_new_tokens": 12}),
        ] {
            let reply = spend(&gateway.ticket().await, "/generate", &body)
                .send()
                .await
                .unwrap();
            assert_eq!(reply.headers()["x-prompt-tokens"], "3");
            let reply: Value = reply.json().await.unwrap();
            assert_eq!(
                (
                    &reply["generated_text"],
                    &reply["details"]["generated_tokens"]
                ),
                (&json!(TEXT), &json!(12))
            );

            let reply = spend(&gateway.ticket().await, "/generate_stream", &body)
                .send()
                .await
                .unwrap();
            let (events, clean) = events(reply).await;
            let last = events.last().unwrap();
            assert!(
                clean && token_text(&events) == TEXT && last["generated_text"] == TEXT,
                "{backend}: {events:?}"
            );
            assert_eq!(
                (
                    &last["details"]["generated_tokens"],
                    &last["details"]["finish_reason"]
                ),
                (&json!(12), &json!("length"))
            );
        }
        // Three events a reply, but the engine's count of twelve is what is metered.
        gateway
            .until_metric("usher_tokens_total{endpoint=\"llm\",kind=\"completion\"} 48")
            .await;
        gateway
            .until_metric("usher_tokens_total{endpoint=\"llm\",kind=\"prompt\"} 12")
            .await;
    }
}

#[tokio::test]
async fn llama_cpps_own_stream_is_translated() {
    let capture = include_bytes!("../captures/native_stream.sse");
    let engine = Mock::start(|_| event_stream(stream::iter([capture.to_vec()]))).await;
    let (gateway, _sidecar) = behind_sidecar(&engine.url, "--backend llama.cpp").await;
    let body = json!({"inputs": "Once", "parameters": {"max_new_tokens": 8, "return_full_text": true, "stop": ["x"]}});
    let reply: Value = spend(&gateway.ticket().await, "/generate", &body)
        .send()
        .await
        .unwrap()
        .json()
        .await
        .unwrap();
    assert_eq!(reply["generated_text"], "Once, I was a young man, just");
    let sent = json!({"prompt": "Once", "n_predict": 8, "stream": true, "temperature": 0.0, "stop": ["x"]});
    assert_eq!(
        (engine.last().path, engine.last().body),
        ("/completion".into(), sent.to_string().into())
    );
}

#[tokio::test]
async fn the_engines_own_dialect_passes_with_its_own_model_name_and_key() {
    let refusal = json!({"error": {"message": "too long", "code": 400}});
    let answer = refusal.clone();
    let engine =
        Mock::start(move |_| (StatusCode::BAD_REQUEST, Json(answer.clone())).into_response()).await;
    let (gateway, _sidecar) = behind_sidecar(&engine.url, "--engine-key engine-secret").await;

    for path in ["/v1/chat/completions?api_key=x", "/generate"] {
        let reply = spend(
            &gateway.ticket().await,
            path,
            &json!({"messages": [], "model": "llm"}),
        )
        .send()
        .await
        .unwrap();
        assert_eq!(
            (
                reply.status().as_u16(),
                reply.json::<Value>().await.unwrap()
            ),
            (400, refusal.clone())
        );
        let Received {
            path,
            headers,
            body,
        } = engine.last();
        assert_eq!(
            (path.as_str(), body),
            (
                "/v1/chat/completions",
                r#"{"messages":[],"model":"engine-model"}"#.into()
            )
        );
        assert_eq!(headers["authorization"], "Bearer engine-secret");
    }
    assert_refused(
        spend(&gateway.ticket().await, "/generate_stream", &tgi(1)),
        400,
        "too long",
    )
    .await;
    assert_eq!(gateway.workers("state").await, ["ready"]);
}

#[tokio::test]
async fn bad_requests_reach_no_engine_and_leak_no_slot() {
    let engine = Mock::start(|_| StatusCode::OK.into_response()).await;
    for way in Way::ALL {
        let (gateway, _sidecar) = way
            .to(&engine.url, "ticket_hold = '1h'\n[limits]\nbody = '4KiB'")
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
                json!({"inputs": "a".repeat(5000)}),
                413,
                "4.0 KiB",
            ),
            ("/completion", json!({}), 404, "this worker serves"),
        ];
        for (path, body, status, words) in cases {
            assert_refused(spend(&gateway.ticket().await, path, &body), status, words).await;
        }
        gateway.until("in_flight", &[0]).await;
        for admin_route in [
            "/v1/load_lora_adapter",
            "/metrics",
            "/v1/completions/%2e%2e/models",
        ] {
            assert_refused(
                spend(&gateway.ticket().await, admin_route, &json!({})),
                404,
                "no route",
            )
            .await;
        }
    }
    assert_eq!(engine.received.lock().len(), 0);
}

#[tokio::test]
async fn beyond_its_slots_and_queue_a_worker_says_429() {
    let engine = Engine::start("").await;
    let gateway = Gateway::start("ticket_hold = '1ms'").await;
    let _sidecar = Sidecar::start(&gateway.url, &engine.url, "--slots 1 --max-waiting 2");
    gateway.until_ready(1).await;
    let mut tickets = Vec::new();
    for _ in 0..4 {
        tickets.push(gateway.ticket().await);
        gateway.until("reserved", &[0]).await;
    }
    engine.pause().await;
    let admitted: Vec<_> = tickets[..3]
        .iter()
        .map(|t| in_background(spend(t, "/generate_stream", &tgi(2))))
        .collect();
    gateway.until("in_flight", &[3]).await;
    assert_refused(spend(&tickets[3], "/generate", &tgi(2)), 429, "full").await;

    engine.resume().await;
    assert!(
        futures_util::future::join_all(admitted)
            .await
            .into_iter()
            .all(|reply| reply.unwrap().1)
    );
    assert_eq!(
        (
            engine.stat("completed").await,
            engine.stat("peak_open").await
        ),
        (3, 1)
    );
}

#[tokio::test]
async fn a_stream_that_fails_cannot_pass_for_a_whole_one() {
    for (way, api) in [
        (Way::Sidecar, "openai"),
        (Way::RelayedSidecar, "tgi"),
        (Way::Bare, "tgi"),
    ] {
        let engine = Engine::start(&format!("--api {api}")).await;
        let (gateway, _sidecar) = way.to(&engine.url, "").await;
        for fault in ["error_after", "cut_after", "truncate_after"] {
            engine.misbehave(json!({fault: 2})).await;
            let reply = spend(&gateway.ticket().await, "/generate_stream", &tgi(9))
                .send()
                .await
                .unwrap();
            let (events, clean) = events(reply).await;
            assert!(
                token_text(&events) == " the pool" && events.last().unwrap().get("error").is_some(),
                "{events:?}"
            );
            assert_eq!(
                clean,
                api == "tgi" && fault == "error_after",
                "only the engine's own ending passes as it is"
            );
        }
        gateway
            .until_metric("usher_requests_total{endpoint=\"llm\",outcome=\"failed\"} 3")
            .await;
    }
}

#[tokio::test]
async fn a_failing_or_stalled_engine_gives_502_or_504() {
    let mut engine = Engine::start("--api openai").await;
    let (gateway, _sidecar) = Way::Sidecar.to(&engine.url, "stall_timeout = '1s'").await;
    let tickets = [
        gateway.ticket().await,
        gateway.ticket().await,
        gateway.ticket().await,
    ];
    engine.misbehave(json!({"fail_every": 1})).await;
    assert_refused(
        spend(&tickets[0], "/generate", &tgi(1)),
        502,
        "a simulated failure",
    )
    .await;
    engine.pause().await;
    assert_refused(
        spend(&tickets[1], "/generate", &tgi(1)),
        504,
        "stall_timeout",
    )
    .await;
    engine.process.kill();
    assert_refused(
        spend(&tickets[2], "/generate", &tgi(1)),
        502,
        "did not answer",
    )
    .await;
    gateway.until("in_flight", &[0]).await;
}

#[tokio::test]
async fn a_client_that_stops_reading_holds_the_engine_back() {
    let written = Arc::new(AtomicUsize::new(0));
    let counter = written.clone();
    let engine = Mock::start(move |_| {
        let (counter, event) = (
            counter.clone(),
            format!(": {}\n\n", "x".repeat(1 << 16)).into_bytes(),
        );
        event_stream(stream::repeat_with(move || {
            counter.fetch_add(event.len(), Ordering::Relaxed);
            event.clone()
        }))
    })
    .await;
    let (gateway, _sidecar) = behind_sidecar(&engine.url, "").await;
    let body = json!({"prompt": "hi", "stream": true});
    let mut reply = spend(&gateway.ticket().await, "/v1/completions", &body)
        .send()
        .await
        .unwrap();

    // The engine never ends, so only back-pressure can bring it to a halt.
    let mut readings = Vec::new();
    eventually("the engine is held back", async || {
        readings.push(written.load(Ordering::Relaxed));
        readings
            .last_chunk::<20>()
            .is_some_and(|last| last[0] == last[19])
    })
    .await;
    let held_at = written.load(Ordering::Relaxed);
    assert!(
        held_at < 64 << 20,
        "{held_at} bytes is more than the sockets between can hold"
    );
    while written.load(Ordering::Relaxed) == held_at {
        reply.chunk().await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn sigterm_finishes_open_streams_and_tickets_on_their_way() {
    let engine = Engine::start("").await;
    let (gateway, sidecar) = Way::Sidecar.to(&engine.url, "max_queue_time = '0s'").await;
    let mut sidecar = sidecar.unwrap();
    engine.pause().await;
    let open = in_background(spend(&gateway.ticket().await, "/generate_stream", &tgi(12)));
    let unspent = gateway.ticket().await;
    engine.until("open", 1).await;

    sidecar.process.signal(Signal::SIGTERM);
    gateway.until("state", &["draining"]).await;
    let late = in_background(spend(&unspent, "/generate_stream", &tgi(12)));
    assert_refused(gateway.ask(), 503, "no ready worker").await;
    engine.until("open", 2).await;
    engine.resume().await;
    for stream in [open, late] {
        assert_eq!(token_text(&stream.await.unwrap().0), TEXT);
    }
    assert_eq!(sidecar.process.exit_code().await, Some(0));
    gateway.until_ready(0).await;
    gateway
        .until_metric("usher_requests_total{endpoint=\"llm\",outcome=\"completed\"} 2")
        .await;
    assert!(
        !gateway.metrics().await.contains("worker=\""),
        "a departed worker's series go with it"
    );
}

#[tokio::test]
async fn past_the_drain_timeout_a_stream_is_visibly_cut() {
    let engine = Engine::start("").await;
    let (gateway, mut sidecar) = behind_sidecar(&engine.url, "--drain-timeout 100ms").await;
    let reply = spend(&gateway.ticket().await, "/generate_stream", &tgi(100_000))
        .send()
        .await
        .unwrap();
    sidecar.process.signal(Signal::SIGTERM);
    assert!(!events(reply).await.1);
    assert_eq!(sidecar.process.exit_code().await, Some(0));
}

#[tokio::test]
async fn a_sidecar_starts_its_engine_restarts_it_and_takes_it_along() {
    let (gateway, address) = (Gateway::start("").await, own_address());
    let command = format!(
        "-- {} engine --listen {}:{{port}} --faults {{}}",
        env!("CARGO_BIN_EXE_usher"),
        address.ip()
    );
    let mut sidecar = Sidecar::start(&gateway.url, &format!("http://{address}"), &command);
    let engine_is_gone = async || std::net::TcpStream::connect(address).is_err();
    gateway.until_ready(1).await;

    sidecar.process.says("pid=").await;
    let pid = sidecar
        .process
        .output()
        .split("pid=")
        .nth(1)
        .unwrap()
        .lines()
        .next()
        .unwrap()
        .parse()
        .unwrap();
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), Signal::SIGKILL).unwrap();
    sidecar.process.says("starting it again").await;
    eventually("it is back", async || {
        sidecar
            .process
            .output()
            .matches("the simulated engine is up")
            .count()
            == 2
    })
    .await;
    gateway.until_ready(1).await;
    assert_eq!(
        status_of(spend(&gateway.ticket().await, "/generate", &tgi(1))).await,
        200
    );

    sidecar.process.signal(Signal::SIGTERM);
    assert_eq!(sidecar.process.exit_code().await, Some(0));
    assert!(engine_is_gone().await);

    if cfg!(target_os = "linux") {
        sidecar.process.restart();
        gateway.until_ready(1).await;
        sidecar.process.kill();
        eventually("even kill -9 leaves no engine behind", engine_is_gone).await;
    }
}

//! An engine's error is blamed on whoever caused it: the client, a full engine, or a broken one.

use axum::{Json, response::IntoResponse};
use http::StatusCode;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
    sync::{Semaphore, watch},
};

use super::*;

fn finished(outcome: &str, count: u32) -> String {
    format!(r#"usher_requests_total{{endpoint="llm",outcome="{outcome}"}} {count}"#)
}

#[tokio::test]
async fn a_clients_mistake_runs_once_whether_it_comes_as_a_status_or_an_event() {
    for (path, capture, status) in [
        ("/v1/messages", "sglang/error-too-long-messages", 200),
        ("/v1/responses", "sglang/error-option-responses-stream", 200),
        (CHAT_PATH, "sglang/error-too-long-generate-stream", 200),
        (
            "/generate_stream",
            "sglang/error-too-long-generate-stream",
            400,
        ),
        (CHAT_PATH, "ollama/error-api-chat-option", 400),
    ] {
        for topology in TOPOLOGIES {
            let start = || MockEngine::start(move |_| recorded_reply(capture));
            let engines = [start().await, start().await];
            let (gateway, _sidecars) = start_mock_pool(topology, &engines, "").await;
            let body = json!({"inputs": "Hi", "stream": true});
            let reply = gateway.post(path, &body).send().await.unwrap();
            assert_eq!(reply.status(), status, "{capture}");
            assert!(reply.headers().get("x-usher-error-class").is_none());
            let text = reply.text().await.unwrap();
            assert!(
                text.contains("exceeds") || text.contains("must be"),
                "{text}"
            );

            gateway.wait_for_metric(&finished("invalid", 1)).await;
            assert_eq!(
                engines.iter().map(MockEngine::request_count).sum::<usize>(),
                1
            );
        }
    }
}

#[tokio::test]
async fn a_full_engine_is_sent_less_and_fails_no_request() {
    const CLIENTS: usize = 12;
    for (topology, capture, uses_tickets) in [
        (Topology::Bare, "vllm/error-busy", false),
        (Topology::Sidecar, "sglang/chat-stream-busy", false),
        (Topology::Sidecar, "vllm/error-busy", true),
        (Topology::Bare, "sglang/chat-stream-busy", true),
    ] {
        let slots = Arc::new(Semaphore::new(3));
        let (finish, may_finish) = watch::channel(false);
        let engine = MockEngine::scripted(vllm_pages(), move |_| {
            let slot = slots.clone().try_acquire_owned();
            let mut may_finish = may_finish.clone();
            async move {
                let Ok(_slot) = slot else {
                    return recorded_reply(capture);
                };
                may_finish.wait_for(|may| *may).await.unwrap();
                recorded_reply("vllm/chat-stream")
            }
        })
        .await;
        let (gateway, _sidecar) = topology.start(&engine.url, "").await;
        let mut requests = Vec::new();
        for _ in 0..CLIENTS {
            requests.push(if uses_tickets {
                post_with_ticket(&gateway.ticket().await, CHAT_PATH, &chat_body(8, true))
            } else {
                gateway.stream_request(8)
            });
        }
        let streams: Vec<_> = requests.into_iter().map(spawn_stream).collect();

        eventually(
            "the slots have fallen to what the engine runs",
            async || gateway.worker_fields("engine").await[0]["slots"] == 3,
        )
        .await;
        finish.send_replace(true);
        for stream in join_all(streams).await {
            let events = stream.unwrap().events;
            assert!(
                events.iter().all(|event| event["choices"].is_array()),
                "{events:?}"
            );
        }
        gateway
            .wait_for_metric(&finished("completed", CLIENTS as u32))
            .await;
        gateway.wait_for_metric(&finished("failed", 0)).await;
    }
}

#[tokio::test]
async fn a_stream_that_the_engine_aborts_ends_with_an_error_and_no_end_marker() {
    for topology in TOPOLOGIES {
        let abort = r#"data: {"choices":[{"delta":{},"finish_reason":"abort"}]}"#;
        let end = format!("{abort}\n\ndata: [DONE]\n\n");
        let engine = TwoPartEngine::start(vllm_pages(), delta_event("Hi"), end.into()).await;
        let (gateway, _sidecar) = topology.start(&engine.mock.url, "").await;
        let stream = engine.read(gateway.stream_request(8)).await;
        assert!(!stream.ended_cleanly);
        assert_eq!(stream.events[1]["error"]["code"], "worker_failed");
        gateway.wait_for_metric(&finished("failed", 1)).await;
    }
}

#[tokio::test]
async fn an_engine_that_refuses_the_workers_key_does_not_blame_the_client() {
    let refusal = || {
        (
            StatusCode::UNAUTHORIZED,
            Json(json!({"error": "bad key sk-secret"})),
        )
    };
    let engine = MockEngine::start(move |_| refusal().into_response()).await;
    let (gateway, _sidecar) = Topology::Bare.start(&engine.url, "").await;
    assert_refused(gateway.stream_request(8), 502, "correct engine_key").await;
}

#[tokio::test]
async fn an_engine_key_that_an_error_quotes_reaches_no_client_and_no_log() {
    let failure = || {
        (
            StatusCode::INTERNAL_SERVER_ERROR,
            "bad header: Bearer sk-engine-secret",
        )
    };
    let engine = MockEngine::start(move |_| failure().into_response()).await;
    let worker = format!(
        "[[endpoints.workers]]\nurl = '{}'\nengine_key = 'sk-engine-secret'",
        engine.url
    );
    let gateway = Gateway::start(&worker).await;
    let reply = gateway.stream_request(8).send().await.unwrap();
    assert_eq!(reply.text().await.unwrap(), "bad header: Bearer [secret]");
    gateway
        .process
        .wait_for_output("bad header: Bearer [secret]")
        .await;
    assert!(!gateway.process.output().contains("sk-engine-secret"));
}

#[tokio::test]
async fn a_kept_connection_that_the_engine_closes_costs_no_request() {
    // This engine answers one inference request on each connection, and closes at the next.
    let dropped_requests = Arc::new(Semaphore::new(0));
    let counter = dropped_requests.clone();
    let listener = TcpListener::bind(unique_address()).await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            let counter = counter.clone();
            tokio::spawn(async move {
                let body = r#"{"data": [], "choices": [{"text": "Hi"}]}"#;
                let reply = format!(
                    "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}",
                    body.len()
                );
                let mut request = [0; 4096];
                let mut has_answered_post = false;
                while socket
                    .read(&mut request)
                    .await
                    .is_ok_and(|length| length > 0)
                {
                    if has_answered_post {
                        counter.add_permits(1);
                        break;
                    }
                    has_answered_post = request.starts_with(b"POST");
                    socket.write_all(reply.as_bytes()).await.unwrap();
                }
            });
        }
    });
    let (gateway, _sidecar) = Topology::Bare.start(&url, "").await;
    for _ in 0..3 {
        assert_eq!(status_of(gateway.completion_request(API_KEY, 1)).await, 200);
    }

    // The engine sees a request with a ticket only once.
    let dropped_before = dropped_requests.available_permits();
    for _ in 0..3 {
        let request = post_with_ticket(&gateway.ticket().await, CHAT_PATH, &chat_body(1, false));
        assert_eq!(status_of(request).await, 200);
    }
    assert_eq!(dropped_requests.available_permits(), dropped_before);
}

#[tokio::test]
async fn a_request_waits_for_an_engine_that_is_full_of_someone_elses_requests() {
    for (topology, uses_ticket) in [(Topology::Bare, false), (Topology::Sidecar, true)] {
        let refusals_left = Arc::new(Semaphore::new(3));
        let engine = MockEngine::scripted(vllm_pages(), move |_| {
            let reply = if refusals_left.forget_permits(1) == 1 {
                recorded_reply("vllm/error-busy")
            } else {
                recorded_reply("vllm/chat-stream")
            };
            std::future::ready(reply)
        })
        .await;
        let (gateway, _sidecar) = topology.start(&engine.url, "").await;
        let request = if uses_ticket {
            post_with_ticket(&gateway.ticket().await, CHAT_PATH, &chat_body(8, true))
        } else {
            gateway.stream_request(8)
        };
        assert!(is_whole(request.send().await.unwrap()).await);
    }
}

#[tokio::test]
async fn a_responses_stream_that_vllm_breaks_off_is_judged_by_the_plain_request() {
    for (plain_reply, status, outcome) in [
        ("vllm/error-too-long", 400, "invalid"),
        ("vllm/responses-get", 502, "failed"),
    ] {
        let engine = MockEngine::scripted(vllm_pages(), move |request| async move {
            if request.json()["stream"] == false {
                return recorded_reply(plain_reply);
            }
            let created = Ok("data: {\"type\":\"response.created\"}\n\n");
            let pieces = stream::iter([created, Err("broken")]).then(async |piece| {
                // Yielding lets the server flush the previous piece.
                tokio::task::yield_now().await;
                piece
            });
            axum::body::Body::from_stream(pieces).into_response()
        })
        .await;
        let (gateway, _sidecar) = Topology::Bare.start(&engine.url, "").await;
        let request = gateway.post("/v1/responses", &json!({"stream": true}));
        assert_eq!(status_of(request).await, status);
        gateway.wait_for_metric(&finished(outcome, 1)).await;
        assert_eq!(engine.last_request().json()["max_output_tokens"], 1);
    }
}

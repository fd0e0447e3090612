//! Every backend, three ways: direct, through a ticket, and behind a sidecar's translation.

use axum::{Json, Router, body::Bytes, response::IntoResponse};
use futures_util::{SinkExt, StreamExt};
use http::{StatusCode, Uri};
use tokio::net::TcpListener;

use crate::support::*;

fn written(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/tests/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

struct Case {
    backend: &'static str,
    /// Where it is probed, and what it says there.
    health: (&'static str, Value),
    /// Plain, then streamed.
    paths: [&'static str; 2],
    /// A field that only a body in its dialect has.
    field: &'static str,
    /// Flags for what cannot be detected.
    flags: &'static str,
}

fn cases() -> Vec<Case> {
    let case = |backend, health, paths, field, flags| Case {
        backend,
        health,
        paths,
        field,
        flags,
    };
    let lorax =
        json!({"model_id": "m", "max_concurrent_requests": 128, "request_logger_url": null});
    let triton = [
        "/v2/models/ensemble/generate",
        "/v2/models/ensemble/generate_stream",
    ];
    vec![
        case(
            "lorax",
            ("/info", lorax),
            ["/generate", "/generate_stream"],
            "inputs",
            "",
        ),
        case(
            "vllm-legacy",
            ("/health", json!({})),
            ["/generate"; 2],
            "max_tokens",
            "--backend vllm-legacy",
        ),
        case(
            "fastchat",
            ("/worker_get_status", json!({"model_names": ["m"]})),
            ["/worker_generate", "/worker_generate_stream"],
            "echo",
            "",
        ),
        case(
            "tensorrt-llm",
            ("/v2/health/ready", json!(null)),
            triton,
            "text_input",
            "",
        ),
        case(
            "deepspeed-mii",
            ("/healthz", json!("ok")),
            ["/mii/m"; 2],
            "prompts",
            "--backend deepspeed-mii --model m",
        ),
        case(
            "ooba",
            ("/api/v1/model", json!({"result": "m"})),
            ["/api/v1/generate", ""],
            "do_sample",
            "",
        ),
        case(
            "sglang",
            (
                "/v1/models",
                json!({"data": [{"id": "m", "owned_by": "sglang"}]}),
            ),
            ["/generate"; 2],
            "sampling_params",
            "",
        ),
    ]
}

/// Answers only on the engine's own routes, only to its own dialect, and with bytes written from its source.
async fn impersonate(
    Case {
        backend,
        health,
        paths,
        field,
        ..
    }: &Case,
) -> String {
    let (backend, health, paths, field) = (*backend, health.clone(), *paths, *field);
    let answer = move |uri: Uri, body: Bytes| async move {
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        let streams = if paths[0] == paths[1] {
            body["stream"] == true
        } else {
            uri.path() == paths[1]
        };
        match uri.path() {
            path if path == health.0 || (path == "/health" && backend == "lorax") => {
                Json(health.1).into_response()
            }
            path if !paths.contains(&path) => StatusCode::NOT_FOUND.into_response(),
            _ if body.get(field).is_none() => StatusCode::BAD_REQUEST.into_response(),
            _ => written(&format!(
                "replies/{backend}.{}",
                if streams { "stream" } else { "plain" }
            ))
            .into_response(),
        }
    };
    let address = own_address();
    let listener = TcpListener::bind(address).await.unwrap();
    tokio::spawn(async { axum::serve(listener, Router::new().fallback(answer)).await });
    if backend == "ooba" {
        tokio::spawn(stream_over_sockets(
            TcpListener::bind((address.ip(), address.port() + 5))
                .await
                .unwrap(),
        ));
    }
    format!("http://{address}")
}

/// Like oobabooga, it keeps each socket open after a reply.
async fn stream_over_sockets(listener: TcpListener) {
    while let Ok((stream, _)) = listener.accept().await {
        tokio::spawn(async {
            let mut socket = tokio_tungstenite::accept_async(stream).await.unwrap();
            while let Some(Ok(request)) = socket.next().await
                && request.to_text().unwrap().contains("max_new_tokens")
            {
                for message in String::from_utf8(written("replies/ooba.stream"))
                    .unwrap()
                    .lines()
                {
                    socket.send(message.into()).await.unwrap();
                }
            }
        });
    }
}

#[tokio::test]
async fn the_engines_that_are_known_only_from_their_source() {
    for case in cases() {
        let (engine, backend) = (impersonate(&case).await, case.backend);
        let (gateway, _sidecar) = behind_sidecar(&engine, case.flags).await;
        assert_eq!(gateway.workers("engine").await[0]["backend"], backend);
        let through = gateway.as_target();
        let ways = [
            format!("--url {engine} {}", case.flags),
            format!("{through} --backend {backend}"),
            through,
        ];
        for (way, mode) in ways
            .iter()
            .flat_map(|way| [(way, ""), (way, "--no-stream")])
        {
            let (process, stages) = load(&format!(
                "{way} {mode} --prompt Say --requests 2 --print text"
            ))
            .await;
            let (stage, context) = (&stages[0], format!("{backend}: {way} {mode}"));
            assert_eq!(
                [&stage["completed"], &stage["total_output_tokens"]],
                [2, 4],
                "{context}"
            );
            assert_eq!(
                process
                    .output()
                    .lines()
                    .filter(|line| *line == "Héllo")
                    .count(),
                2,
                "{context}"
            );
            let has_no_counts = ["vllm-legacy", "tensorrt-llm", "ooba"].contains(&backend);
            assert_eq!(stage["output_tokens_estimated"], has_no_counts, "{context}");
            if backend == "deepspeed-mii" && way.contains(backend) {
                assert!(
                    stage["mean_ttft_ms"].is_null() && stage["mean_itl_ms"].is_null(),
                    "absent, never 0"
                );
            }
        }
        gateway
            .until_metric("usher_requests_total{endpoint=\"llm\",outcome=\"completed\"} 8")
            .await;
    }
}

#[tokio::test]
async fn the_engines_that_the_simulator_speaks() {
    let engine = Engine::start("--speed 20").await;
    for backend in ["tgi", "openai", "openai-chat", "vllm"] {
        let (gateway, _sidecar) =
            behind_sidecar(&engine.url, &format!("--backend {backend}")).await;
        let through = gateway.as_target();
        for way in [
            format!("--url {} --backend {backend}", engine.url),
            format!("{through} --backend {backend}"),
            through,
        ] {
            let (_, stages) = load(&format!(
                "{way} --requests 2 --input-tokens 5 --max-tokens 3"
            ))
            .await;
            assert_eq!(
                [
                    &stages[0]["total_input_tokens"],
                    &stages[0]["total_output_tokens"]
                ],
                [10, 6],
                "{backend}: {way}"
            );
        }
    }
}

#[tokio::test]
async fn options_headers_and_extra_fields_reach_the_engine() {
    let engine = Mock::start(|_| written("captures/completions_stream.sse").into_response()).await;
    let flags = "--backend openai --requests 1 --prompt Hi --temperature 0.5 --top-p 0.9 --top-k 4 --stop a --stop b --best-of 2 \
                 --sampling-seed 7 --ignore-eos --api-key sk-1 --new-connections --print frames";
    let more = [
        "--header",
        "X-Team: blue",
        "--extra-body",
        r#"{"stream_options": {"x": 1}, "model": null}"#,
    ];
    let (process, _) = load_with(&format!("--url {} {flags}", engine.url), &more, &[]).await;
    let Received { headers, body, .. } = engine.last();
    let expected = json!({
        "prompt": "Hi", "max_tokens": 64, "stream": true, "stream_options": {"include_usage": true, "x": 1}, "temperature": 0.5,
        "top_p": 0.9, "top_k": 4, "stop": ["a", "b"], "best_of": 2, "seed": 7, "ignore_eos": true,
    });
    assert_eq!(serde_json::from_slice::<Value>(&body).unwrap(), expected);
    assert_eq!(
        [
            &headers["x-team"],
            &headers["authorization"],
            &headers["connection"]
        ],
        ["blue", "Bearer sk-1", "close"]
    );
    assert!(
        process.output().contains("sent: {")
            && process.output().contains("read: data: {")
            && !process.output().contains("sk-1")
    );
}

#[tokio::test]
async fn each_key_from_the_environment_goes_only_where_it_belongs() {
    let engine = Mock::start(|_| StatusCode::OK.into_response()).await;
    for (backend, expected) in [("openai", Some("Bearer for-openai")), ("lorax", None)] {
        let mut command = tokio::process::Command::new(env!("CARGO_BIN_EXE_usher"));
        command
            .args([
                "load",
                "--url",
                &engine.url,
                "--backend",
                backend,
                "--requests",
                "1",
            ])
            .env_clear();
        command
            .env("OPENAI_API_KEY", "for-openai")
            .env("USHER_API_KEY", "for-the-gateway")
            .output()
            .await
            .unwrap();
        assert_eq!(
            engine
                .last()
                .headers
                .get("authorization")
                .map(|key| key.to_str().unwrap()),
            expected
        );
    }
}

#[tokio::test]
async fn what_cannot_work_is_refused_before_the_first_request() {
    let engine = Engine::start("").await;
    let cases = [
        (
            "--backend tgi --ignore-eos",
            "the tgi backend cannot be asked for ignoring",
        ),
        ("--backend tgi --best-of 2", "in a stream"),
        ("--backend openai --best-of 2 --beam-search", "beam search"),
        (
            "--backend openai-chat --template qwen",
            "leave --template out",
        ),
        ("--backend deepspeed-mii", "needs --model"),
        ("--no-stream --slo ttft=1s", "only an e2el limit"),
        ("--require p99_tft_ms<5", "did you mean `p99_ttft_ms`?"),
        ("--baseline absent.json", "cannot use absent.json"),
        ("--html absent/page.html", "cannot write absent/page.html"),
        ("--tokenizer absent.json", "cannot read absent.json"),
        ("--extra-body [1]", "JSON object"),
    ];
    for (flags, words) in cases {
        Process::start(&format!("load --url {} {flags}", engine.url))
            .fails_with(words)
            .await;
    }
    assert_eq!(engine.stat("received").await, 0);
}

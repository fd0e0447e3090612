//! Tests of how a sidecar translates between the client's dialect and the engine's, and passes the
//! engine's own dialect through.
//!
//! A dialect is an engine's API, such as OpenAI's or that of TGI (Text Generation Inference). A
//! backend is a kind of engine.

use axum::{Json, response::IntoResponse};
use futures_util::stream;
use http::StatusCode;

use super::TWELVE_TOKENS;
use crate::support::*;

/// `/generate` and `/generate_stream` take TGI's body or oobabooga's (`prompt` and
/// `max_new_tokens`), and answer both as TGI does.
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
            gateway_and_sidecar(&engine.url, &format!("--backend {backend}")).await;
        for body in [
            tgi_body(12),
            json!({"prompt": "one two three", "max_new_tokens": 12}),
        ] {
            let reply = post_with_ticket(&gateway.ticket().await, "/generate", &body)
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
                (&json!(TWELVE_TOKENS), &json!(12))
            );

            let reply = post_with_ticket(&gateway.ticket().await, "/generate_stream", &body)
                .send()
                .await
                .unwrap();
            let EndedStream {
                events,
                ended_cleanly,
            } = read_stream(reply).await;
            let last = events.last().unwrap();
            assert!(
                ended_cleanly
                    && token_text(&events) == TWELVE_TOKENS
                    && last["generated_text"] == TWELVE_TOKENS,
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
        // In each of the four replies the engine sent its twelve tokens in three events. The
        // metrics must count the tokens, and not the events.
        gateway
            .wait_for_metric("usher_tokens_total{endpoint=\"llm\",kind=\"completion\"} 48")
            .await;
        gateway
            .wait_for_metric("usher_tokens_total{endpoint=\"llm\",kind=\"prompt\"} 12")
            .await;
    }
}

#[tokio::test]
async fn the_native_stream_of_llama_cpp_is_translated() {
    let capture = include_bytes!("../../captures/native_stream.sse");
    let engine = MockEngine::start(|_| event_stream(stream::iter([capture.to_vec()]))).await;
    let (gateway, _sidecar) = gateway_and_sidecar(&engine.url, "--backend llama.cpp").await;
    let body = json!({
        "inputs": "Once",
        "parameters": {"max_new_tokens": 8, "return_full_text": true, "stop": ["x"]},
    });
    let reply = json_of(post_with_ticket(
        &gateway.ticket().await,
        "/generate",
        &body,
    ))
    .await;
    assert_eq!(reply["generated_text"], "Once, I was a young man, just");
    let sent = json!({
        "prompt": "Once",
        "n_predict": 8,
        "stream": true,
        "temperature": 0.0,
        "stop": ["x"],
    });
    assert_eq!(
        (engine.last_request().path, engine.last_request().body),
        ("/completion".into(), sent.to_string().into())
    );
}

/// A chat body goes to the engine's chat route, even if it was sent to `/generate`. The sidecar
/// puts in the engine's key and model name (`engine-model`, from `MockEngine`), and drops the
/// query. The engine's refusal reaches the client and does not count against the worker.
#[tokio::test]
async fn the_engines_own_dialect_passes_with_its_own_model_name_and_key() {
    let refusal = json!({"error": {"message": "too long", "code": 400}});
    let answer = refusal.clone();
    let engine =
        MockEngine::start(move |_| (StatusCode::BAD_REQUEST, Json(answer.clone())).into_response())
            .await;
    let (gateway, _sidecar) = gateway_and_sidecar(&engine.url, "--engine-key engine-secret").await;

    for path in ["/v1/chat/completions?api_key=x", "/generate"] {
        let reply = post_with_ticket(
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
        let ReceivedRequest {
            path,
            headers,
            body,
            ..
        } = engine.last_request();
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
        post_with_ticket(&gateway.ticket().await, "/generate_stream", &tgi_body(1)),
        400,
        "too long",
    )
    .await;
    assert_eq!(gateway.worker_fields("state").await, ["ready"]);
}

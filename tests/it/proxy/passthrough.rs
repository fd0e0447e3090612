//! Tests that the proxy passes requests and replies through byte for byte, apart from the few
//! changes that it is meant to make.

use axum::response::IntoResponse;
use futures_util::stream;
use http::StatusCode;

use super::*;

/// The bodies have odd spacing, number forms and unknown fields, which parsing and writing them
/// again would change. Their `signature` must not be taken for a ticket's field of that name. The
/// endpoint is `llm`, and `MockEngine` calls its model `engine-model`. The query, the client's
/// cookie and the engine's CORS header are dropped too.
#[tokio::test]
async fn every_byte_passes_except_the_model_name_and_the_clients_key() {
    let reply = r#"{"choices": [], "usage": {"prompt_tokens": 1}, "invented" : [1.50]}"#;
    let cors_header = "access-control-allow-origin";
    let headers = [
        ("content-type", "application/json"),
        ("x-engine", "yes"),
        (cors_header, "*"),
    ];
    let engine = MockEngine::start(move |_| (headers, reply).into_response()).await;
    let body = |model| {
        format!(
            "{{ \"top_k\" : 1e1,\r\n\"model\": \"{model}\", \"return_token_ids\":true, \
             \"signature\": \"mine\", \"messages\": [{{\"role\": \"user\", \"content\": \
             \"\\u00e9\", \"invented\": {{\"a\": [ ]}}}}] }}"
        )
    };
    for topology in TOPOLOGIES {
        let (gateway, _sidecar) = topology.start(&engine.url, "models = ['adapter']").await;
        for path in [
            CHAT_PATH,
            "/v1/completions",
            "/v1/embeddings",
            "/v1/responses",
            "/v1/messages",
        ] {
            let request = HTTP
                .post(format!("{}{path}?key={API_KEY}", gateway.url))
                .header("x-api-key", API_KEY);
            let request = request
                .header("cookie", API_KEY)
                .header("anthropic-version", "2023-06-01");
            let answer = request.body(body("llm")).send().await.unwrap();
            assert!(
                answer.headers()["x-engine"] == "yes"
                    && !answer.headers().contains_key(cors_header)
            );
            assert_eq!(answer.text().await.unwrap(), reply);

            let received = engine.last_request();
            assert_eq!(
                (received.path.as_str(), received.body),
                (path, body("engine-model").into())
            );
            assert_eq!(received.headers["anthropic-version"], "2023-06-01");
            assert!(
                !received.headers.contains_key("authorization")
                    && !format!("{:?}", received.headers).contains(API_KEY)
            );
        }
        // A name in the endpoint's `models` reaches the engine as it is. Under `/models/llm` the
        // path picks the endpoint, so the body may have an unlisted name, which is replaced.
        gateway
            .post_as(API_KEY, CHAT_PATH)
            .body(body("adapter"))
            .send()
            .await
            .unwrap();
        assert_eq!(engine.last_request().body, body("adapter"));
        gateway
            .post_as(API_KEY, &format!("/models/llm{CHAT_PATH}"))
            .body(body("private"))
            .send()
            .await
            .unwrap();
        assert_eq!(
            serde_json::from_slice::<Value>(&engine.last_request().body).unwrap()["model"],
            "engine-model"
        );
    }
}

#[tokio::test]
async fn the_engine_gets_its_own_key_and_ask_for_usage_edits_the_body() {
    let engine = MockEngine::start(|_| {
        event_stream(stream::iter([
            delta_event("a"),
            b"data: [DONE]\n\n".to_vec(),
        ]))
    })
    .await;
    let worker = format!(
        "ask_for_usage = true\n[[endpoints.workers]]\nurl = '{}'\nengine_key = 'own'",
        engine.url
    );
    let gateway = Gateway::start(&worker).await;
    for (options, expected) in [
        ("", r#","stream_options":{"include_usage":true}"#),
        (
            r#", "stream_options": {"x": 1 }"#,
            r#", "stream_options": {"x": 1 ,"include_usage":true}"#,
        ),
    ] {
        let body = |model, options| format!(r#"{{"model": "{model}", "stream": true{options}}}"#);
        assert_eq!(
            status_of(
                gateway
                    .post_as(API_KEY, CHAT_PATH)
                    .body(body("llm", options))
            )
            .await,
            200
        );
        assert_eq!(engine.last_request().body, body("engine-model", expected));
        assert_eq!(engine.last_request().headers["authorization"], "Bearer own");
    }
}

#[tokio::test]
async fn an_engines_refusal_passes_as_it_is() {
    let statuses = [400, 404, 422, 429, 501];
    let error = r#"{"error": {"message": "no", "param": "x"}}"#;
    // Each request names its status as its output limit, since a 429 may be sent again.
    let engine = MockEngine::scripted(vllm_pages(), move |request| {
        let status = request.json()["max_tokens"].as_u64().unwrap() as u16;
        let status = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_REQUEST);
        std::future::ready((status, error).into_response())
    })
    .await;
    for topology in TOPOLOGIES {
        let (gateway, _sidecar) = topology.start(&engine.url, "").await;
        for is_streamed in [true, false] {
            for status in statuses {
                let reply = gateway
                    .post(CHAT_PATH, &chat_body(status.into(), is_streamed))
                    .send()
                    .await
                    .unwrap();
                assert_eq!(
                    (reply.status().as_u16(), reply.text().await.unwrap()),
                    (status, error.into())
                );
            }
        }
    }
}

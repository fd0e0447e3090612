//! What goes in comes out, both ways.

use std::sync::Arc;

use axum::response::IntoResponse;
use futures_util::{StreamExt, stream};
use http::StatusCode;
use tokio::sync::Semaphore;

use super::*;

const BOTH: [Way; 2] = [Way::Bare, Way::Sidecar];

fn delta(text: &str) -> Vec<u8> {
    format!(
        "data: {}\n\n",
        json!({"choices": [{"delta": {"content": text}}]})
    )
    .into_bytes()
}

#[tokio::test]
async fn every_byte_passes_but_the_models_name_and_the_clients_key_never_does() {
    let reply = r#"{"choices": [], "usage": {"prompt_tokens": 1}, "invented" : [1.50]}"#;
    let headers = [
        ("content-type", "application/json"),
        ("x-engine", "yes"),
        ("access-control-allow-origin", "*"),
    ];
    let engine = Mock::start(move |_| (headers, reply).into_response()).await;
    let body = |model| {
        format!(
            "{{ \"top_k\" : 1e1,\r\n\"model\": \"{model}\", \"return_token_ids\":true, \"signature\": \"mine\", \
             \"messages\": [{{\"role\": \"user\", \"content\": \"\\u00e9\", \"invented\": {{\"a\": [ ]}}}}] }}"
        )
    };
    for way in BOTH {
        let (gateway, _sidecar) = way.to(&engine.url, "models = ['adapter']").await;
        for path in [
            CHAT,
            "/v1/completions",
            "/v1/embeddings",
            "/v1/responses",
            "/v1/messages",
        ] {
            let request = HTTP
                .post(format!("{}{path}?key={KEY}", gateway.url))
                .header("x-api-key", KEY);
            let request = request
                .header("cookie", KEY)
                .header("anthropic-version", "2023-06-01");
            let answer = request.body(body("llm")).send().await.unwrap();
            assert!(
                answer.headers()["x-engine"] == "yes"
                    && !answer.headers().contains_key(headers[2].0)
            );
            assert_eq!(answer.text().await.unwrap(), reply);

            let received = engine.last();
            assert_eq!(
                (received.path.as_str(), received.body),
                (path, body("engine-model").into())
            );
            assert_eq!(received.headers["anthropic-version"], "2023-06-01");
            assert!(
                !received.headers.contains_key("authorization")
                    && !format!("{:?}", received.headers).contains(KEY)
            );
        }
        gateway
            .post_as(KEY, CHAT)
            .body(body("adapter"))
            .send()
            .await
            .unwrap();
        assert_eq!(engine.last().body, body("adapter"));
        gateway
            .post_as(KEY, &format!("/models/llm{CHAT}"))
            .body(body("private"))
            .send()
            .await
            .unwrap();
        assert_eq!(
            serde_json::from_slice::<Value>(&engine.last().body).unwrap()["model"],
            "engine-model"
        );
    }
}

#[tokio::test]
async fn the_engine_gets_its_own_key_and_if_wanted_a_request_for_usage() {
    let engine =
        Mock::start(|_| event_stream(stream::iter([delta("a"), b"data: [DONE]\n\n".to_vec()])))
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
            status_of(gateway.post_as(KEY, CHAT).body(body("llm", options))).await,
            200
        );
        assert_eq!(engine.last().body, body("engine-model", expected));
        assert_eq!(engine.last().headers["authorization"], "Bearer own");
    }
}

#[tokio::test]
async fn an_engines_refusal_passes_as_it_is() {
    let (statuses, error) = (
        [400, 404, 422, 429, 501],
        r#"{"error": {"message": "no", "param": "x"}}"#,
    );
    let engine = Mock::start(move |n| {
        (StatusCode::from_u16(statuses[n % 5]).unwrap(), error).into_response()
    })
    .await;
    for way in BOTH {
        let (gateway, _sidecar) = way.to(&engine.url, "").await;
        for (streams, status) in [true, false]
            .into_iter()
            .flat_map(|streams| statuses.map(|status| (streams, status)))
        {
            let reply = gateway.post(CHAT, &chat(1, streams)).send().await.unwrap();
            assert_eq!(
                (reply.status().as_u16(), reply.text().await.unwrap()),
                (status, error.into())
            );
        }
    }
}

#[tokio::test]
async fn each_event_arrives_before_the_engine_writes_the_next() {
    for way in BOTH {
        let allowed = Arc::new(Semaphore::new(1));
        let gate = allowed.clone();
        let engine = Mock::start(move |_| {
            let gate = gate.clone();
            event_stream(stream::iter(0..).then(move |n| {
                let gate = gate.clone();
                async move {
                    gate.acquire().await.unwrap().forget();
                    delta(&n.to_string())
                }
            }))
        })
        .await;
        let (gateway, _sidecar) = way.to(&engine.url, "").await;
        let mut reply = gateway.stream(50).send().await.unwrap();
        for n in 0..50 {
            assert_eq!(reply.chunk().await.unwrap().unwrap(), delta(&n.to_string()));
            allowed.add_permits(1);
        }
    }
}

#[tokio::test]
async fn events_may_be_cut_inside_a_character() {
    let mut reply: Vec<u8> = ["é", "語", "🙂", "a"]
        .repeat(5)
        .into_iter()
        .flat_map(delta)
        .collect();
    reply.extend(b"data: [DONE]\n\n");
    // In two at every offset, and then a byte at a time.
    let (bytes, ways) = (reply.clone(), reply.len() + 1);
    let engine = Mock::start(move |number| {
        let cut = number % ways;
        let pieces = if cut < bytes.len() {
            vec![&bytes[..cut], &bytes[cut..]]
        } else {
            bytes.chunks(1).collect()
        };
        event_stream(stream::iter(
            pieces.into_iter().map(<[u8]>::to_vec).collect::<Vec<_>>(),
        ))
    })
    .await;
    for way in BOTH {
        let (gateway, _sidecar) = way.to(&engine.url, "").await;
        let passes = async |_| {
            assert_eq!(
                gateway
                    .stream(20)
                    .send()
                    .await
                    .unwrap()
                    .bytes()
                    .await
                    .unwrap(),
                reply
            )
        };
        stream::iter(0..ways).for_each_concurrent(4, passes).await;
    }
}

#[tokio::test]
async fn a_role_event_is_not_the_first_token() {
    let Pool {
        gateway,
        engines: _engines,
        ..
    } = Pool::start(Way::Bare, &["--first-token-delay 300ms"], "").await;
    let flags = format!(
        "--url {} --api-key {KEY} --backend openai-chat --requests 20 --max-tokens 2",
        gateway.url
    );
    let (_, stages) = load(&flags).await;
    assert!(
        stages[0]["completed"] == 20 && stages[0]["median_ttft_ms"].as_f64().unwrap() >= 300.0,
        "{}",
        stages[0]
    );
    gateway
        .until_metric("usher_time_to_first_token_seconds_count{endpoint=\"llm\"} 20")
        .await;
    assert_eq!(
        gateway
            .metric("usher_time_to_first_token_seconds_bucket{endpoint=\"llm\",le=\"0.25\"}")
            .await,
        0.0
    );
}

#[tokio::test]
async fn tgi_clients_are_served_over_any_engine_and_under_any_of_their_paths() {
    let others = "[[endpoints]]\nname = 'org/other'\n[[keys]]\nname = 'one'\nsecret = 'one'\nendpoints = ['llm']";
    let (gateway, engine) = (
        Gateway::start(others).await,
        Engine::start(&format!("{QUICK} --api openai")).await,
    );
    let _sidecar = Sidecar::start(&gateway.url, &engine.url, "");
    let plain = async |request: RequestBuilder| {
        request
            .json(&tgi(2))
            .send()
            .await
            .unwrap()
            .json::<Value>()
            .await
            .unwrap()
    };
    assert_eq!(
        plain(gateway.post_as("one", "/generate")).await["generated_text"],
        " the pool"
    );
    assert_eq!(
        plain(gateway.post_as(KEY, "/models/llm/generate")).await["generated_text"],
        " the pool"
    );
    assert_eq!(
        plain(gateway.post_as("one", "/")).await[0]["generated_text"],
        " the pool"
    );
    let streamed = json!({"inputs": "Hi", "parameters": {"max_new_tokens": 2}, "stream": true});
    for path in ["/models/llm", "/models/llm/generate_stream"] {
        assert_eq!(
            token_text(
                &events(gateway.post(path, &streamed).send().await.unwrap())
                    .await
                    .0
            ),
            " the pool"
        );
    }
    assert_refused(gateway.post("/generate", &tgi(1)), 400, "/models/NAME").await;
    assert_refused(
        gateway
            .post_as("one", "/models/org/other/generate")
            .json(&tgi(1)),
        403,
        "org/other",
    )
    .await;

    let get = async |key, path| {
        HTTP.get(format!("{}/v1/models{path}", gateway.url))
            .bearer_auth(key)
            .send()
            .await
            .unwrap()
    };
    let ids = |list: Value| {
        list["data"]
            .as_array()
            .unwrap()
            .iter()
            .map(|card| card["id"].clone())
            .collect::<Vec<_>>()
    };
    assert_eq!(
        ids(get(KEY, "").await.json().await.unwrap()),
        ["llm", "org/other"]
    );
    assert_eq!(ids(get("one", "").await.json().await.unwrap()), ["llm"]);
    assert_eq!(
        [
            get(KEY, "/org/other").await.status(),
            get("wrong", "").await.status()
        ],
        [200, 401]
    );
}

#[tokio::test]
async fn bad_requests_are_refused_with_their_cause() {
    let gateway = Gateway::start_at(own_address(), "[limits]\nbody = '1KiB'", "").await;
    assert_refused(
        gateway.post_as("wrong", CHAT).body(vec![b' '; 4 << 20]),
        401,
        "API key",
    )
    .await;
    assert_refused(
        gateway.post_as(KEY, CHAT).body(vec![b' '; 2000]),
        413,
        "1.0 KiB",
    )
    .await;
    assert_refused(
        gateway.post_as(KEY, CHAT).body("{\"model\": "),
        400,
        "not valid JSON",
    )
    .await;
    assert_refused(
        gateway.post(CHAT, &json!({"model": 7})),
        400,
        "`model` must be a string",
    )
    .await;
    assert_refused(gateway.post(CHAT, &json!({"model": "lllm"})), 404, "`llm`").await;
    assert_refused(
        gateway.post("/chat/completions", &chat(1, false)),
        404,
        "ends in /v1",
    )
    .await;
    assert_refused(
        gateway.stream(1).header("x-usher-priority", "high"),
        400,
        "-100 to 100",
    )
    .await;
    assert_refused(
        gateway.stream(1).header("x-usher-max-wait", "0"),
        503,
        "no ready worker",
    )
    .await;
}

#[tokio::test]
async fn only_the_listed_origins_may_call_from_a_browser() {
    let gateway =
        Gateway::start_at(own_address(), "cors_origins = ['https://app.test/']", "").await;
    let (engine, closed) = (Engine::start(QUICK).await, Gateway::start("").await);
    let sidecar = Sidecar::start(&gateway.url, &engine.url, "--cors-origin *");
    gateway.until_ready(1).await;
    let allowed = async |request: RequestBuilder, origin| {
        let request = request
            .header("origin", origin)
            .header("access-control-request-headers", "authorization");
        let reply = request
            .header("access-control-request-method", "POST")
            .send()
            .await
            .unwrap();
        reply
            .headers()
            .get("access-control-allow-origin")
            .map(|origin| origin.to_str().unwrap().to_owned())
    };
    let preflight = |url: &str| HTTP.request(http::Method::OPTIONS, format!("{url}{CHAT}"));
    for request in [
        preflight(&gateway.url),
        gateway.stream(1),
        gateway.post_as("wrong", CHAT),
        gateway.ask(),
    ] {
        assert_eq!(
            allowed(request, "https://app.test").await.as_deref(),
            Some("https://app.test")
        );
    }
    assert_eq!(
        allowed(preflight(&gateway.url), "https://other.test").await,
        None
    );
    assert_eq!(
        allowed(preflight(&closed.url), "https://app.test").await,
        None
    );
    assert_eq!(
        allowed(preflight(&sidecar.url), "https://other.test")
            .await
            .as_deref(),
        Some("*")
    );
}

#[tokio::test]
async fn an_event_above_the_limit_ends_its_stream_and_is_not_the_workers_fault() {
    let event = |size: usize| {
        format!(
            "data: {}\n\n",
            json!({"choices": [{"delta": {"content": "x".repeat(size)}}]})
        )
        .into_bytes()
    };
    for way in BOTH {
        let engine =
            Mock::start(move |_| event_stream(stream::iter([event(1), event(100_000), event(1)])))
                .await;
        let (gateway, _sidecar) = way.to(&engine.url, "[limits]\nevent = '16KiB'").await;
        let (events, clean) = events(gateway.stream(3).send().await.unwrap()).await;
        assert_eq!(
            (events.len(), clean, &events[1]["error"]["code"]),
            (2, false, &json!("too_large"))
        );
        assert!(
            events[1]["error"]["message"]
                .as_str()
                .unwrap()
                .contains("limits.event")
        );
        gateway
            .until_metric(r#"usher_requests_total{endpoint="llm",outcome="invalid"} 1"#)
            .await;
    }
}

#[tokio::test]
async fn a_stream_is_counted_however_it_came_to_be_one() {
    let reply = [delta("a"), delta("b"), b"data: [DONE]\n\n".into()];
    for way in BOTH {
        let reply = reply.clone();
        let engine = Mock::start(move |_| event_stream(stream::iter(reply.clone()))).await;
        let (gateway, _sidecar) = way.to(&engine.url, "").await;
        assert_refused(
            gateway.post(CHAT, &json!({"stream": 1})),
            400,
            "`stream` must be true or false",
        )
        .await;
        assert_eq!(
            events(gateway.post(CHAT, &chat(2, false)).send().await.unwrap())
                .await
                .0
                .len(),
            2
        );
        gateway
            .until_metric(r#"usher_tokens_total{endpoint="llm",kind="completion"} 2"#)
            .await;
    }
}

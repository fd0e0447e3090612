//! Work that a pool cannot start, or has failed, goes to another endpoint or a hosted API.

use axum::{Json, response::IntoResponse};
use http::StatusCode;

use super::*;

const HOSTED_KEY: &str = "sk-hosted-0123456789";
const OTHER_KEY: &str = "the-other-key";
const FALLBACK: &str = "x-usher-fallback";

/// Starts a hosted API whose every answer has 100 output tokens, and quotes the caller's key. A
/// request's `user` may name a status to answer with.
async fn hosted_api() -> MockEngine {
    MockEngine::scripted(Vec::new(), async |request| {
        let status = request.json()["user"].as_u64().unwrap_or(200) as u16;
        let key = request.headers["authorization"]
            .to_str()
            .unwrap()
            .to_owned();
        let answer = json!({
            "choices": [{"message": {"content": key}, "finish_reason": "stop"}],
            "usage": {"prompt_tokens": 10, "completion_tokens": 100},
        });
        let headers = [("retry-after", "3600".into()), ("x-account", key)];
        (StatusCode::from_u16(status).unwrap(), headers, Json(answer)).into_response()
    })
    .await
}

/// Returns the table of a fallback at which each answer costs a cent.
fn hosted_toml(api: &MockEngine, more: &str) -> String {
    format!(
        "[[endpoints.fallbacks]]\nurl = '{}/openai/v1'\nengine_key = '{HOSTED_KEY}'\nmodel = 'big'\n\
         input_price = 0\noutput_price = 100\n{more}\n",
        api.url
    )
}

/// Asks for 200 tokens without waiting for the pool, and returns the reply.
async fn ask_at_once(gateway: &Gateway, key: &str) -> Response {
    let request = gateway.post_as(key, CHAT_PATH).json(&chat_body(200, false));
    request
        .header("x-usher-max-wait", "0s")
        .send()
        .await
        .unwrap()
}

#[track_caller]
fn assert_answered_by(reply: &Response, fallback: &str) {
    assert_eq!(reply.status(), 200);
    assert_eq!(reply.headers()[FALLBACK], fallback);
}

async fn fallback_status(gateway: &Gateway, field: &str) -> Value {
    gateway.endpoint_status().await["fallbacks"][0][field].take()
}

/// Starts a gateway, and waits until its first fallback has answered one request.
async fn start_with_fallback(toml: &str) -> Gateway {
    let gateway = Gateway::start(toml).await;
    let reply = gateway
        .post(CHAT_PATH, &chat_body(200, false))
        .send()
        .await
        .unwrap();
    assert_answered_by(&reply, "big");
    gateway
}

#[tokio::test]
async fn a_hosted_api_gets_only_its_own_key_and_model_and_shows_neither_key_nor_account() {
    let api = hosted_api().await;
    let toml = format!(
        "models = ['sql']\n{}[[keys]]\nname = 'barred'\nsecret = '{OTHER_KEY}'\nallow_fallback = false",
        hosted_toml(&api, "after = '10ms'")
    );
    let gateway = start_with_fallback(&toml).await;
    let ticket = gateway.ticket().await;
    assert!(
        ticket["url"]
            .as_str()
            .unwrap()
            .starts_with(&format!("{}/w/", gateway.url))
    );
    let dearer = json!({"model": "dearest", "messages": [], "service_tier": "priority"});
    for request in [
        gateway.post(CHAT_PATH, &chat_body(200, false)),
        post_with_ticket(&ticket, CHAT_PATH, &dearer),
    ] {
        let reply = request.header("cookie", "session=1").send().await.unwrap();
        assert_eq!(reply.headers()[FALLBACK], "big");
        assert!(!reply.headers().contains_key("x-account"));
        let answer: Value = reply.json().await.unwrap();
        assert_eq!(
            answer["choices"][0]["message"]["content"],
            "Bearer [secret]"
        );

        let received = api.last_request();
        assert_eq!(received.path, "/openai/v1/chat/completions");
        assert_eq!(
            received.headers["authorization"],
            format!("Bearer {HOSTED_KEY}")
        );
        assert!(!received.headers.contains_key("cookie"));
        assert_eq!(
            (&received.json()["model"], &received.json()["service_tier"]),
            (&json!("big"), &Value::Null)
        );
    }
    gateway
        .wait_for_usage("completion_tokens", json!(300))
        .await;
    let dollars = gateway.usage().await[0]["dollars"].as_f64().unwrap();
    assert!((dollars - 0.03).abs() < 1e-9, "{dollars}");

    assert_eq!(ask_at_once(&gateway, OTHER_KEY).await.status(), 503);
    let barred_ticket = json!({"endpoint": "llm", "api_key": OTHER_KEY, "max_wait": 0.1});
    assert_eq!(status_of(gateway.route_request(barred_ticket)).await, 503);
    let for_adapter = gateway.post(CHAT_PATH, &json!({"model": "sql"}));
    assert_eq!(
        status_of(for_adapter.header("x-usher-max-wait", "100ms")).await,
        503
    );
    assert_eq!(api.request_count(), 3, "the API is never probed");
    assert_eq!(fallback_status(&gateway, "requests").await, 3);
    assert!(!gateway.process.output().contains(HOSTED_KEY));
}

#[tokio::test]
async fn the_pool_is_preferred_until_it_is_full_or_fails() {
    let engine = Engine::start(&format!("--api openai {MANY_SLOTS}")).await;
    let api = hosted_api().await;
    let worker = format!(
        "workers = [{{ url = '{}', slots = 1, price = 1000 }}]\n",
        engine.url
    );
    let gateway = Gateway::start(&(worker + &hosted_toml(&api, "after = '200ms'"))).await;
    gateway.wait_for_ready(1).await;
    let comes_from_fallback = async |max_tokens| {
        let reply = gateway
            .post(CHAT_PATH, &chat_body(max_tokens, false))
            .send()
            .await
            .unwrap();
        (
            reply.status().as_u16(),
            reply.headers().contains_key(FALLBACK),
        )
    };
    assert_eq!(comes_from_fallback(1).await, (200, false));
    gateway.wait_for_workers("in_flight", &[0]).await;
    assert_eq!(comes_from_fallback(TOO_MANY_TOKENS).await, (400, false));

    gateway.wait_for_workers("in_flight", &[0]).await;
    let endless = gateway.stream_request(ENDLESS_TOKENS).send().await.unwrap();
    assert_eq!(comes_from_fallback(1).await, (200, true));
    drop(endless);
    gateway.wait_for_workers("in_flight", &[0]).await;
    assert_eq!(comes_from_fallback(1).await, (200, false));

    engine.set_faults(json!({"fail_every": 1})).await;
    assert_eq!(comes_from_fallback(1).await, (200, true));
}

#[tokio::test]
async fn a_429_pauses_the_api_and_the_next_fallback_answers() {
    let api = hosted_api().await;
    let small = MockEngine::start(|_| Json(json!({"choices": []})).into_response()).await;
    let toml = format!(
        "{}[[endpoints.fallbacks]]\nendpoint = 'small'\nafter = '10s'\n[[endpoints]]\nname = 'small'\n{}\
         [[keys]]\nname = 'narrow'\nsecret = '{OTHER_KEY}'\nendpoints = ['llm']",
        hosted_toml(&api, "after = '10ms'"),
        workers_toml([&small.url])
    );
    let gateway = start_with_fallback(&toml).await;
    gateway
        .wait_for_metric(r#"usher_workers{endpoint="small",state="ready"} 1"#)
        .await;
    let limited = gateway.post(CHAT_PATH, &json!({"model": "llm", "user": 429}));
    let reply = limited
        .header("x-usher-max-wait", "0s")
        .send()
        .await
        .unwrap();
    assert_answered_by(&reply, "small");

    assert_eq!(
        ask_at_once(&gateway, OTHER_KEY).await.headers()[FALLBACK],
        "small"
    );
    let ticket = gateway.ticket_with(json!({"max_wait": 0})).await;
    let reply = post_with_ticket(&ticket, CHAT_PATH, &chat_body(1, false))
        .send()
        .await
        .unwrap();
    assert_eq!(reply.headers()[FALLBACK], "small");
    assert_eq!(small.last_request().json()["model"], "engine-model");
    assert_eq!(api.request_count(), 2);
    assert!(
        fallback_status(&gateway, "problem")
            .await
            .as_str()
            .unwrap()
            .contains("429")
    );
}

#[tokio::test]
async fn the_cap_holds_in_a_burst_and_after_a_kill_and_leaves_room_for_another_key() {
    let api = hosted_api().await;
    let toml = format!(
        "{}[[keys]]\nname = 'other'\nsecret = '{OTHER_KEY}'",
        hosted_toml(&api, "after = '10ms'\ndollars_per_day = 0.2")
    );
    let mut gateway = start_with_fallback(&toml).await;
    join_all((0..60).map(|_| ask_at_once(&gateway, API_KEY))).await;
    // A request reserves two cents and costs one, so the key's ten cents have room for nine.
    eventually("the key has used its half", async || {
        ask_at_once(&gateway, API_KEY).await;
        let spent = fallback_status(&gateway, "dollars_today").await;
        api.request_count() == 9
            && spent
                .as_f64()
                .is_some_and(|spent| (spent - 0.09).abs() < 1e-9)
    })
    .await;

    assert_eq!(fallback_status(&gateway, "requests").await, 9);

    gateway.restart().await;
    let other = gateway
        .post_as(OTHER_KEY, CHAT_PATH)
        .json(&chat_body(200, false));
    assert_eq!(status_of(other).await, 200);
    assert_eq!(ask_at_once(&gateway, API_KEY).await.status(), 503);
    let ticket = gateway.ticket_with(json!({"cost": 1})).await;
    assert_refused(
        post_with_ticket(&ticket, CHAT_PATH, &chat_body(200, false)),
        503,
        "dollars_per_day",
    )
    .await;
    assert_eq!(api.request_count(), 10);
}

#[tokio::test]
async fn a_key_that_hangs_up_pays_what_the_cap_has_counted() {
    let api = MockEngine::scripted(Vec::new(), |_| std::future::pending()).await;
    let gateway = Gateway::start(&hosted_toml(&api, "after = '10ms'\ndollars_per_day = 1")).await;
    tokio::select! {
        _ = gateway.post(CHAT_PATH, &chat_body(2500, false)).send() => panic!("the API is silent"),
        () = eventually("the API has the request", async || api.request_count() == 1) => {}
    }
    gateway.wait_for_usage("dollars", json!(0.25)).await;
}

//! An endpoint's `split` sends a share of its conversations to a canary, and keeps them there.

use axum::{Json, response::IntoResponse};

use super::*;

const CONVERSATIONS: usize = 60;
/// The secret of a key that may use only the endpoint `llm`.
const NARROW_KEY: &str = "the-narrow-key";

/// Starts a vLLM whose model is `name`. It refuses any other but `adapter`, and answers with its
/// own name and a new response id.
async fn engine_named(name: &'static str) -> MockEngine {
    let models = json!({"data": [{"id": name, "owned_by": "vllm"}]});
    let pages = vec![("/health", Value::Null), ("/v1/models", models)];
    let pages = [pages, vec![("/metrics", Value::Null)]].concat();
    MockEngine::scripted(pages, move |request| async move {
        let model = &request.json()["model"];
        if model != name && model != "adapter" && !model.is_null() {
            return (http::StatusCode::NOT_FOUND, "no such model").into_response();
        }
        let id = format!("resp_{:x}", rand::random::<u64>());
        Json(json!({"id": id, "side": name})).into_response()
    })
    .await
}

/// Starts a gateway whose endpoint `llm` has the engine `old`, and sends 30% to `canary`.
async fn gateway_with_split(old: &MockEngine, canary_toml: &str) -> Gateway {
    let gateway = Gateway::start(&format!(
        "split = {{ canary = 30 }}\nmodels = ['adapter']\nworkers = [{{ url = '{}' }}]\n\
         [[endpoints]]\nname = 'canary'\njoin_token = 'canary-token'\n{canary_toml}\n\
         [[keys]]\nname = 'narrow'\nsecret = '{NARROW_KEY}'\nendpoints = ['llm']",
        old.url
    ))
    .await;
    gateway.wait_for_ready(1).await;
    gateway
}

async fn wait_for_canary(gateway: &Gateway) {
    let ready = r#"usher_workers{endpoint="canary",state="ready"} 1"#;
    gateway.wait_for_metric(ready).await;
}

async fn answer_to(request: RequestBuilder) -> Value {
    let reply = request.send().await.unwrap();
    assert_eq!(reply.status(), 200);
    reply.json().await.unwrap()
}

/// Sends one turn of each conversation, and returns which of them the canary has answered. All
/// share a long system prompt.
async fn at_canary(gateway: &Gateway, model: &str, turn: usize) -> Vec<bool> {
    let answers = (0..CONVERSATIONS).map(async |number| {
        let mut messages = vec![
            json!({"role": "system", "content": "Be brief. ".repeat(500)}),
            json!({"role": "user", "content": format!("Question {number}")}),
        ];
        for _ in 0..turn {
            messages.push(json!({"role": "assistant", "content": "Well"}));
            messages.push(json!({"role": "user", "content": "Go on"}));
        }
        let body = json!({"model": model, "messages": messages});
        answer_to(gateway.post_as(NARROW_KEY, CHAT_PATH).json(&body)).await["side"] == "new"
    });
    join_all(answers).await
}

fn count(sides: &[bool]) -> usize {
    sides.iter().filter(|is_canary| **is_canary).count()
}

#[tokio::test]
async fn a_conversation_keeps_its_side_until_a_larger_share_takes_it_to_the_canary() {
    let (old, new) = (engine_named("old").await, engine_named("new").await);
    let canary_toml = format!("workers = [{{ url = '{}' }}]", new.url);
    let mut gateway = gateway_with_split(&old, &canary_toml).await;
    wait_for_canary(&gateway).await;
    let first = at_canary(&gateway, "llm", 0).await;
    assert!((10..=26).contains(&count(&first)), "{first:?}");
    assert_eq!(at_canary(&gateway, "llm", 1).await, first);
    assert_eq!(count(&at_canary(&gateway, "adapter", 0).await), 0);
    let by_own_name = gateway.post_as(NARROW_KEY, CHAT_PATH);
    assert_eq!(
        status_of(by_own_name.json(&json!({"model": "canary"}))).await,
        403
    );

    gateway.restart().await;
    gateway.wait_for_ready(1).await;
    wait_for_canary(&gateway).await;
    assert_eq!(at_canary(&gateway, "llm", 2).await, first);

    gateway.reload_with("canary = 30", "canary = 70");
    gateway.process.wait_for_output("has been reloaded").await;
    let raised = at_canary(&gateway, "llm", 3).await;
    assert!(count(&raised) > count(&first));
    assert!(first.iter().zip(raised).all(|(before, now)| now || !before));

    gateway.run_command("drain canary-1").await;
    assert_eq!(count(&at_canary(&gateway, "llm", 4).await), 0);
}

#[tokio::test]
async fn a_stored_response_is_continued_on_its_own_side() {
    let (old, new) = (engine_named("old").await, engine_named("new").await);
    let canary_toml = format!("workers = [{{ url = '{}' }}]", new.url);
    let gateway = gateway_with_split(&old, &canary_toml).await;
    wait_for_canary(&gateway).await;
    let ask = |body| answer_to(gateway.post_as(NARROW_KEY, "/v1/responses").json(&body));
    let mut sides = Vec::new();
    for number in 0..20 {
        let first = ask(json!({"model": "llm", "input": format!("Question {number}")})).await;
        let id = first["id"].as_str().unwrap();
        let second = ask(json!({"model": "llm", "input": "More", "previous_response_id": id}));
        assert_eq!(second.await["side"], first["side"]);
        let fetch = HTTP.get(format!("{}/v1/responses/{id}", gateway.url));
        let fetched = answer_to(fetch.bearer_auth(NARROW_KEY)).await;
        assert_eq!(fetched["side"], first["side"]);
        sides.push(first["side"] == "new");

        // The canary has no such adapter, and its base model must not answer in its place.
        let for_adapter = json!({"model": "adapter", "input": "More", "previous_response_id": id});
        let request = gateway.post_as(NARROW_KEY, "/v1/responses");
        let expected = if first["side"] == "new" { 404 } else { 200 };
        assert_eq!(status_of(request.json(&for_adapter)).await, expected);
    }
    assert!((1..20).contains(&count(&sides)));
}

#[tokio::test]
async fn a_ticket_for_the_canary_takes_the_name_that_the_client_asked_for() {
    let (old, new) = (engine_named("old").await, engine_named("new").await);
    for is_bare in [true, false] {
        let listed = format!("workers = [{{ url = '{}' }}]", new.url);
        let gateway = gateway_with_split(&old, if is_bare { &listed } else { "" }).await;
        let _sidecar = (!is_bare).then(|| {
            Process::start(&format!(
                "worker --gateway {} --endpoint canary --join-token canary-token \
                 --listen {} --engine {}",
                gateway.url,
                unique_address(),
                new.url
            ))
        });
        wait_for_canary(&gateway).await;

        let mut sides = Vec::new();
        for number in 0..20 {
            let name = format!("conversation {number}");
            let call = json!({"endpoint": "llm", "api_key": NARROW_KEY, "prefix": name});
            let ticket = answer_to(gateway.route_request(call)).await;
            let answer =
                answer_to(post_with_ticket(&ticket, CHAT_PATH, &chat_body(1, false))).await;
            assert_eq!(ticket["endpoint"] == "canary", answer["side"] == "new");

            let proxied = gateway.post(CHAT_PATH, &chat_body(1, false));
            let proxied = answer_to(proxied.header("x-usher-conversation", name)).await;
            assert_eq!(proxied["side"], answer["side"]);
            sides.push(answer["side"] == "new");
        }
        assert!((1..20).contains(&count(&sides)));
    }
}

#[tokio::test]
async fn the_canarys_requests_count_against_a_keys_limit() {
    let (old, new) = (engine_named("old").await, engine_named("new").await);
    let canary_toml = format!("ticket_hold = '1h'\nworkers = [{{ url = '{}' }}]", new.url);
    let gateway = gateway_with_split(&old, &canary_toml).await;
    wait_for_canary(&gateway).await;
    gateway.reload_with(
        "endpoints = ['llm']",
        "endpoints = ['llm']\nmax_unused_tickets = 1",
    );
    gateway.process.wait_for_output("has been reloaded").await;
    gateway.run_command("drain llm-1").await;
    gateway.reload_with("canary = 30", "canary = 100");
    let call = json!({"endpoint": "llm", "api_key": NARROW_KEY, "max_wait": 0});
    eventually("a ticket for the canary is issued", async || {
        status_of(gateway.route_request(call.clone())).await == 200
    })
    .await;
    assert_eq!(status_of(gateway.route_request(call)).await, 429);
}

#[tokio::test]
async fn a_request_of_vasts_sdk_keeps_its_side_when_it_asks_again() {
    let (old, new) = (engine_named("old").await, engine_named("new").await);
    let canary_toml = format!("workers = [{{ url = '{}' }}]", new.url);
    let gateway = gateway_with_split(&old, &canary_toml).await;
    wait_for_canary(&gateway).await;
    let ask = |index: &Value| {
        let call = json!({
            "endpoint": "llm", "api_key": API_KEY, "replay_timeout": 60, "request_idx": index,
        });
        answer_to(gateway.route_request(call))
    };
    join_all((0..20).map(async |_| {
        let first = ask(&json!(0)).await;
        let second = ask(&first["request_idx"]).await;
        for field in ["endpoint", "request_idx"] {
            assert_eq!(first[field], second[field]);
        }
    }))
    .await;
}

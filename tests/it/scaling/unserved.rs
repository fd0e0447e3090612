//! Tests that a pool grows for requests that none of its workers ever sees: those that spill to a
//! fallback, and those that are too long for every running worker.

use axum::{Json, response::IntoResponse};

use super::*;

const FALLBACK: &str = "x-usher-fallback";
const BARRED_KEY: &str = "the-barred-key";

/// Starts an engine that serves these pages, and answers every other request with one word.
async fn one_word_engine(pages: Vec<(&'static str, Value)>) -> MockEngine {
    MockEngine::scripted(pages, async |_| {
        let choice = json!({"text": "w", "finish_reason": "stop"});
        let usage = json!({"prompt_tokens": 1, "completion_tokens": 1});
        Json(json!({"choices": [choice], "usage": usage})).into_response()
    })
    .await
}

async fn complete(pool: &ScaledPool, key: &str, prompt: &str) -> reqwest::Response {
    let body = json!({"model": "llm", "prompt": prompt, "max_tokens": 3});
    let url = format!("{}/v1/completions", pool.gateway.url);
    let request = HTTP.post(url).bearer_auth(key).json(&body);
    let reply = request.send().await.unwrap();
    assert_eq!(reply.status(), 200);
    reply
}

#[tokio::test]
async fn a_pool_at_zero_spills_until_its_group_has_started_and_a_barred_key_waits() {
    let api = one_word_engine(Vec::new()).await;
    // The engine does not start until the test has made the file `go`.
    let group = format!(
        "provider = 'process'\n\
         command = ['sh', '-c', \"until [ -e go ]; do sleep 0.1; done; exec '{USHER}' engine \
         --listen {{port}}\"]\n\
         max_workers = 1\n\
         [[endpoints.fallbacks]]\n\
         url = '{}/v1'\n\
         model = 'big'\n\
         after = '1s'\n\
         [[keys]]\n\
         name = 'barred'\n\
         secret = '{BARRED_KEY}'\n\
         allow_fallback = false",
        api.url
    );
    let pool = ScaledPool::start("benchmark = false", &group).await;

    let first = complete(&pool, API_KEY, "Hi").await;
    assert_eq!(first.headers()[FALLBACK], "big");
    pool.wait_for_launches(&["starting"]).await;

    let (barred, ()) = tokio::join!(complete(&pool, BARRED_KEY, "Hi"), async {
        let second = complete(&pool, API_KEY, "Hi").await;
        assert_eq!(second.headers()[FALLBACK], "big");
        std::fs::write(pool.path_of("go"), "").unwrap();
    });
    assert!(!barred.headers().contains_key(FALLBACK));
    for _ in 0..5 {
        let reply = complete(&pool, API_KEY, "Hi").await;
        assert!(!reply.headers().contains_key(FALLBACK));
    }
    assert_eq!(api.request_count(), 2);
}

#[tokio::test]
async fn a_long_prompt_starts_the_group_that_can_hold_it_and_no_other() {
    let card = json!({"id": "simulated", "owned_by": "vllm", "max_model_len": 2048});
    let pages = vec![
        ("/health", Value::Null),
        ("/v1/models", json!({"data": [card]})),
    ];
    let small = one_word_engine(pages).await;
    let engine = Provider::Process.group_toml("--speed 50");
    let groups = format!(
        "{engine}\n\
         price = 2\n\
         max_workers = 1\n\
         max_model_len = 32768\n\
         [[endpoints.groups]]\n\
         name = 'cheap-and-small'\n\
         {engine}\n\
         price = 1\n\
         max_workers = 1\n\
         max_model_len = 2048\n\
         [[endpoints.workers]]\n\
         url = '{}'",
        small.url
    );
    let pool = ScaledPool::start("benchmark = false", &groups).await;
    pool.gateway.wait_for_ready(1).await;
    small.received.lock().clear();

    complete(&pool, API_KEY, &"word ".repeat(9000)).await;

    assert_eq!(small.request_count(), 0);
    let launches = pool.launch_fields("id").await;
    assert_eq!(launches.len(), 1, "{launches:?}");
    assert!(launches[0].starts_with(&pool.group), "{launches:?}");
}

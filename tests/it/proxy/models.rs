//! The model that was asked for is the one that answers, on a worker that has it and can hold the
//! prompt.

use axum::{Json, response::IntoResponse};
use http::{Method, StatusCode};
use parking_lot::Mutex;

use super::*;

/// An engine whose list of models a test can change. Like vLLM, it refuses a model that it does not
/// list, and a prompt with more words than its context has tokens.
struct ModelEngine {
    mock: MockEngine,
    /// The base model, and then the adapters.
    models: Arc<Mutex<Vec<&'static str>>>,
}

impl ModelEngine {
    async fn start(owner: &'static str, context: usize, models: &[&'static str]) -> Self {
        let models = Arc::new(Mutex::new(models.to_vec()));
        let listed = models.clone();
        let script = move |request: ReceivedRequest| {
            let models = listed.lock().clone();
            async move { Self::answer(&request, owner, context, &models) }
        };
        let mock = MockEngine::scripted(vec![("/health", Value::Null)], script).await;
        Self { mock, models }
    }

    async fn vllm(models: &[&'static str]) -> Self {
        Self::start("vllm", 4096, models).await
    }

    fn answer(
        request: &ReceivedRequest,
        owner: &str,
        context: usize,
        models: &[&str],
    ) -> axum::response::Response {
        if request.path == "/v1/models" {
            let card = |name: &&str| {
                let parent = (*name != models[0]).then_some(models[0]);
                json!({"id": name, "owned_by": owner, "max_model_len": context, "parent": parent})
            };
            return Json(json!({"data": models.iter().map(card).collect::<Value>()}))
                .into_response();
        }
        let body = request.json();
        let is_known = owner != "vllm" || models.iter().any(|name| body["model"] == *name);
        // An engine whose model is `embedder` has no route for chats.
        if request.method != Method::POST || !is_known || models[0] == "embedder" {
            return (StatusCode::NOT_FOUND, Json(json!({"detail": "Not Found"}))).into_response();
        }
        let prompt = body["messages"][0]["content"].as_str().unwrap_or_default();
        if prompt.split_whitespace().count() > context {
            let message = format!("This model's maximum context length is {context} tokens.");
            let error = Json(json!({"error": {"message": message}}));
            return (StatusCode::BAD_REQUEST, error).into_response();
        }
        let choice = json!({"text": "w", "message": {"content": "w"}, "finish_reason": "stop"});
        Json(json!({"model": body["model"], "choices": [choice], "text": "w"})).into_response()
    }

    /// Lists the bodies of the inference requests so far.
    fn bodies(&self) -> Vec<Value> {
        let received = self.mock.received.lock();
        let posts = received
            .iter()
            .filter(|request| request.method == Method::POST);
        posts.map(ReceivedRequest::json).collect()
    }

    fn last_body(&self) -> Value {
        self.bodies().pop().unwrap()
    }

    fn requests_for(&self, model: &str) -> usize {
        self.bodies()
            .iter()
            .filter(|body| body["model"] == model)
            .count()
    }
}

/// Starts a gateway with these engines, the first two bare and the others behind sidecars.
async fn pool_of(engines: &[ModelEngine], toml: &str) -> (Gateway, Vec<Sidecar>) {
    let (bare, others) = engines.split_at(engines.len().min(2));
    let workers = workers_toml(bare.iter().map(|engine| &engine.mock.url));
    let gateway = Gateway::start(&format!("{workers}{toml}")).await;
    let start = |engine: &ModelEngine| Sidecar::start(&gateway.url, &engine.mock.url, "");
    let sidecars = others.iter().map(start).collect();
    gateway.wait_for_ready(engines.len()).await;
    (gateway, sidecars)
}

fn chat(model: &str, prompt: &str) -> Value {
    json!({"model": model, "messages": [{"role": "user", "content": prompt}], "max_tokens": 8})
}

async fn offered_models(gateway: &Gateway) -> Vec<String> {
    let list = json_of(
        HTTP.get(format!("{}/v1/models", gateway.url))
            .bearer_auth(API_KEY),
    )
    .await;
    let cards = list["data"].as_array().unwrap().iter();
    cards
        .map(|card| card["id"].as_str().unwrap().into())
        .collect()
}

#[tokio::test]
async fn none_of_a_thousand_requests_for_an_adapter_goes_astray() {
    let lists: [&[_]; 4] = [&["base"], &["base"], &["base"], &["base", "sql"]];
    let engines = join_all(lists.map(ModelEngine::vllm)).await;
    let (gateway, _sidecars) = pool_of(&engines, "models = ['sql']").await;
    let ask = async |number: usize| {
        let model = if number.is_multiple_of(5) {
            "llm"
        } else {
            "sql"
        };
        let body = chat(model, &format!("Question {number}"));
        if number % 10 == 1 {
            let ticket = gateway.ticket_with(json!({"model": model})).await;
            return status_of(post_with_ticket(&ticket, CHAT_PATH, &body)).await;
        }
        status_of(gateway.post(CHAT_PATH, &body)).await
    };
    let statuses: Vec<_> = stream::iter(0..1250)
        .map(ask)
        .buffer_unordered(16)
        .collect()
        .await;
    assert!(statuses.iter().all(|status| *status == 200));
    let counts: Vec<_> = engines
        .iter()
        .map(|engine| engine.requests_for("sql"))
        .collect();
    assert_eq!(counts, [0, 0, 0, 1000]);
}

#[tokio::test]
async fn a_change_of_adapters_is_followed_also_after_a_restart() {
    let engines = join_all([&["base"]; 3].map(|list| ModelEngine::vllm(list))).await;
    let (mut gateway, _sidecars) = pool_of(&engines, "discover_models = true").await;
    assert_refused(
        gateway.post(CHAT_PATH, &chat("sql", "Hi")),
        404,
        "use one of base, llm",
    )
    .await;

    engines[2].models.lock().push("sql");
    for restarts in [false, true] {
        if restarts {
            gateway.restart().await;
        }
        let is_offered = async || offered_models(&gateway).await == ["base", "llm", "sql"];
        eventually("the adapter is offered", is_offered).await;
        assert_eq!(
            json_of(gateway.post(CHAT_PATH, &chat("sql", "Hi"))).await["model"],
            "sql"
        );
    }
    engines[2].models.lock().pop();
    eventually("the adapter is gone", async || {
        offered_models(&gateway).await == ["base", "llm"]
    })
    .await;
    assert_eq!(
        engines[0].requests_for("sql") + engines[1].requests_for("sql"),
        0
    );
}

#[tokio::test]
async fn an_unloaded_adapter_is_refused_with_the_other_names() {
    let engines = [ModelEngine::vllm(&["base", "sql"]).await];
    let (gateway, _sidecars) = pool_of(&engines, "models = ['sql']").await;
    json_of(gateway.post(CHAT_PATH, &chat("sql", "Hi"))).await;
    engines[0].models.lock().pop();
    eventually("the gateway knows that the adapter is gone", async || {
        let reply = gateway.post(CHAT_PATH, &chat("sql", "Hi")).send().await;
        let text = reply.unwrap().text().await.unwrap();
        text.contains("has `sql` any more") && text.contains("use one of llm\"")
    })
    .await;
}

#[tokio::test]
async fn any_name_may_have_ollamas_tag() {
    let engines = [ModelEngine::vllm(&["base", "sql", "found"]).await];
    let toml = "models = ['sql']\naliases = ['other']\ndiscover_models = true";
    let (gateway, _sidecars) = pool_of(&engines, toml).await;
    for (name, served) in [
        ("llm", "base"),
        ("other", "base"),
        ("sql", "sql"),
        ("found", "found"),
    ] {
        let name = format!("{name}:latest");
        let ticket = gateway.ticket_with(json!({"endpoint": name})).await;
        let body = chat(&name, "Hi");
        for request in [
            gateway.post(CHAT_PATH, &body),
            post_with_ticket(&ticket, CHAT_PATH, &body),
        ] {
            assert_eq!(json_of(request).await["model"], served, "{name}");
        }
    }
}

#[tokio::test]
async fn no_prompt_fails_that_fits_somewhere() {
    let contexts = [2048, 2048, 2048, 32_768];
    let engines =
        join_all(contexts.map(|context| ModelEngine::start("vllm", context, &["base"]))).await;
    let (gateway, _sidecars) = pool_of(&engines, "retries = 0").await;
    // usher takes four bytes for a token, so these words are under- and overestimated.
    for word in ["a ", "abc ", "abcdefghijk "] {
        let ask =
            |words: usize| status_of(gateway.post(CHAT_PATH, &chat("llm", &word.repeat(words))));
        let lengths = [10, 2000, 2048, 2049, 2500, 4000, 10_000, 32_768].repeat(4);
        assert!(
            join_all(lengths.into_iter().map(ask))
                .await
                .iter()
                .all(|status| *status == 200),
            "{word}"
        );
        assert_eq!(ask(32_769).await, 400);
    }
    assert!(engines.iter().all(|engine| engine.requests_for("base") > 0));
    assert_eq!(gateway.worker_fields("failed").await, [0; 4]);
    let card = HTTP
        .get(format!("{}/v1/models/llm", gateway.url))
        .bearer_auth(API_KEY);
    assert_eq!(json_of(card).await["max_model_len"], 32_768);

    let ticket = gateway.ticket_with(json!({"prompt_tokens": 9000})).await;
    let long = chat("llm", &"a ".repeat(9000));
    assert_eq!(
        status_of(post_with_ticket(&ticket, CHAT_PATH, &long)).await,
        200
    );
}

#[tokio::test]
async fn each_engine_is_asked_for_an_adapter_in_its_own_way() {
    let unnamed = json!({"messages": [{"role": "user", "content": "Hi"}]});
    let tgi = json!({"model": "sql", "inputs": "Hi"});
    for topology in TOPOLOGIES {
        let vllm = ModelEngine::vllm(&["base", "sql"]).await;
        let (gateway, _sidecar) = topology.start(&vllm.mock.url, "models = ['sql']").await;
        status_of(gateway.post("/models/sql/v1/chat/completions", &unnamed)).await;
        status_of(gateway.post("/generate", &tgi)).await;
        status_of(gateway.post("/models/sql/generate", &json!({"inputs": "Hi"}))).await;
        assert_eq!(vllm.requests_for("sql"), 3);

        let sglang = ModelEngine::start("sglang", 4096, &["base", "sql"]).await;
        let (gateway, _sidecar) = topology
            .start(&sglang.mock.url, "models = ['sql', 'gone']")
            .await;
        status_of(gateway.post(CHAT_PATH, &chat("sql", "Hi"))).await;
        assert_eq!(sglang.last_body()["model"], "base:sql");
        status_of(gateway.post("/generate", &tgi)).await;
        assert_eq!(sglang.last_body()["lora_path"], "sql");
        // SGLang's base model would answer both of these.
        let response = json!({"model": "sql", "input": "Hi"});
        assert_refused(
            gateway.post("/v1/responses", &response),
            400,
            "applies no adapter",
        )
        .await;
        assert_refused(
            gateway.post(CHAT_PATH, &chat("gone", "Hi")),
            404,
            "load that adapter",
        )
        .await;
        assert_eq!(sglang.bodies().len(), 2);
    }
}

#[tokio::test]
async fn the_config_wins_over_a_workers_names_and_exact_names_over_patterns() {
    let own = ModelEngine::vllm(&["base", "other", "claude-3", "gpt-4o", "mine"]).await;
    let other = ModelEngine::vllm(&["second"]).await;
    let toml = format!(
        "discover_models = true\naliases = ['claude-haiku', 'claude-opus-*']\n[[endpoints]]\n\
         name = 'other'\naliases = ['gpt-4o', 'claude-*', '*']\n{}",
        workers_toml([&other.mock.url])
    );
    let (gateway, _) = pool_of(std::slice::from_ref(&own), &toml).await;
    for (asked, answering) in [
        ("other", "second"),
        ("other:latest", "second"),
        ("gpt-4o", "second"),
        ("claude-3", "second"),
        ("anything", "second"),
        ("claude-haiku", "base"),
        ("claude-opus-4", "base"),
        ("mine", "mine"),
    ] {
        let answer = json_of(gateway.post(CHAT_PATH, &chat(asked, "Hi"))).await;
        assert_eq!(answer["model"], answering, "{asked}");
    }
    let offered = ["base", "claude-haiku", "gpt-4o", "llm", "mine", "other"];
    assert_eq!(offered_models(&gateway).await, offered);
}

#[tokio::test]
async fn a_ticket_opens_only_what_it_was_asked_for() {
    for (topology, is_strict) in Topology::ALL.into_iter().zip([true, false, true]) {
        let engine = ModelEngine::vllm(&["base", "sql", "private"]).await;
        let toml = format!("models = ['sql']\naliases = ['gpt-*']\nstrict_models = {is_strict}");
        let (gateway, _sidecar) = topology.start(&engine.mock.url, &toml).await;
        let answering = async |route_fields: Value, body: Value| {
            let ticket = gateway.ticket_with(route_fields).await;
            let answer = json_of(post_with_ticket(&ticket, CHAT_PATH, &body)).await;
            answer
                .get("model")
                .unwrap_or(&answer["error"]["code"])
                .clone()
        };
        let for_sql = || json!({"model": "sql"});
        assert_eq!(answering(for_sql(), json!({"messages": []})).await, "sql");
        assert_eq!(
            answering(for_sql(), chat("llm", "Hi")).await,
            "model_not_allowed"
        );
        assert_eq!(
            answering(for_sql(), json!({"lora_path": "private"})).await,
            "model_not_allowed"
        );
        assert_eq!(
            answering(json!({"model": "gpt-4"}), chat("gpt-4", "Hi")).await,
            "base"
        );
        assert_eq!(answering(json!({}), chat("gpt-5", "Hi")).await, "base");
        assert_eq!(answering(json!({}), chat("sql", "Hi")).await, "sql");
        if is_strict {
            assert_eq!(
                answering(json!({}), chat("private", "Hi")).await,
                "model_not_allowed"
            );
            let call = json!({"endpoint": "llm", "api_key": API_KEY, "model": "private"});
            assert_refused(gateway.route_request(call), 404, "use one of llm, sql").await;
        } else {
            assert_eq!(
                answering(json!({"model": "unknown"}), chat("private", "Hi")).await,
                "private"
            );
        }
    }
}

#[tokio::test]
async fn an_embedder_that_joins_a_chat_endpoint_is_flagged_and_fails_nobody() {
    let engines =
        join_all([&["base"], &["base"], &["embedder"]].map(|list| ModelEngine::vllm(list))).await;
    let (gateway, _sidecars) =
        pool_of(&engines, "policy = 'round-robin'\nmax_queue_time = '10m'").await;
    let ask = async || {
        assert_eq!(
            status_of(gateway.post(CHAT_PATH, &chat("llm", "Hi"))).await,
            200
        )
    };
    eventually("the embedder is flagged", async || {
        ask().await;
        gateway
            .worker_fields("lacks")
            .await
            .contains(&json!([CHAT_PATH]))
    })
    .await;
    let before = engines[2].bodies().len();
    for _ in 0..20 {
        ask().await;
        let ticket = gateway.ticket().await;
        assert_eq!(
            status_of(post_with_ticket(&ticket, CHAT_PATH, &chat("llm", "Hi"))).await,
            200
        );
    }
    assert_eq!(engines[2].bodies().len(), before);

    // Once the others have failed a request, it must not wait for the worker that it will never get.
    for engine in &engines[..2] {
        engine.models.lock()[0] = "embedder";
    }
    let reply = gateway.post(CHAT_PATH, &chat("llm", "Hi"));
    assert_eq!(status_of(reply).await, 404);
}

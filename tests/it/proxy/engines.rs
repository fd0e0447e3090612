//! The habits of particular engines: Ollama's models and loads, a sleeping vLLM, and tool calls
//! that are held back. Also `usher doctor`.

use std::time::Duration;

use axum::response::IntoResponse;
use tokio::{sync::watch, time::sleep};

use super::*;

/// The pages of an Ollama that has `pirate:latest` in memory, and also lists `smol:latest`.
fn ollama_pages() -> Vec<(&'static str, Value)> {
    vec![
        ("/v1/models", recorded_json("ollama/models")),
        // A real Ollama has neither of these two. They keep the calls out of a test's script.
        ("/health", Value::Null),
        ("/metrics", Value::Null),
        ("/api/version", recorded_json("ollama/api-version")),
        ("/api/ps", recorded_json("ollama/api-ps")),
    ]
}

#[tokio::test]
async fn ollamas_own_routes_pass_and_a_guessed_model_is_shown() {
    for topology in TOPOLOGIES {
        let engine = MockEngine::scripted(ollama_pages(), async |_| {
            recorded_reply("ollama/api-chat-stream")
        })
        .await;
        let (gateway, sidecar) = topology.start(&engine.url, "").await;
        let warning = "several models (pirate:latest, smol:latest) and none is named `llm`";
        assert!(gateway.run_command("status").await.contains(warning));
        let log = sidecar
            .as_ref()
            .map_or(&gateway.process, |sidecar| &sidecar.process);
        log.wait_for_output(warning).await;

        let body = json!({"model": "llm:latest", "keep_alive": 0});
        let reply = gateway.post("/api/chat", &body).send().await.unwrap();
        assert_eq!(reply.text().await.unwrap().lines().count(), 5);
        assert_eq!(
            engine.last_request().json(),
            json!({"model": "pirate:latest"})
        );
        eventually("Ollama's counts and context length are known", async || {
            gateway.usage().await[0]["prompt_tokens"] == 26
                && gateway.worker_fields("engine").await[0]["max_model_len"] == 512
        })
        .await;

        let disguised = gateway.post("/api/chat", &json!({"model": "llm", "Model": "smol"}));
        let refusal = json_of(disguised).await;
        assert_eq!(refusal["error"], "write the field `Model` in lower case");

        let get = async |path| -> Value {
            let request = HTTP
                .get(format!("{}{path}", gateway.url))
                .bearer_auth(API_KEY);
            request.send().await.unwrap().json().await.unwrap()
        };
        assert_eq!(get("/api/tags").await["models"][0]["name"], "llm");
        assert_eq!(get("/api/version").await["version"], "0.24.0");
    }
}

#[tokio::test]
async fn only_a_model_that_has_not_answered_yet_may_be_silent_for_long() {
    let engine = MockEngine::scripted(ollama_pages(), async |_| {
        sleep(Duration::from_secs(3)).await;
        recorded_reply("ollama/chat-stream")
    })
    .await;
    let (gateway, _sidecar) = Topology::Bare
        .start(&engine.url, "stall_timeout = '1s'")
        .await;
    assert!(is_whole(gateway.stream_request(8).send().await.unwrap()).await);
    assert_refused(gateway.stream_request(8), 504, "stall_timeout").await;
}

#[tokio::test]
async fn a_model_that_ollama_stops_for_repeating_itself_is_no_fault_of_the_worker() {
    for (path, event) in [
        (
            CHAT_PATH,
            json!({"choices": [{"delta": {"content": " again"}}]}),
        ),
        (
            CHAT_PATH,
            json!({"choices": [{"delta": {"reasoning": " again"}}]}),
        ),
        (
            "/v1/messages",
            json!({"type": "content_block_delta", "delta": {"text": " again"}}),
        ),
        (
            "/v1/responses",
            json!({"type": "response.output_text.delta", "delta": " again"}),
        ),
    ] {
        let again = format!("data: {event}\n\n").into_bytes();
        let engine = TwoPartEngine::start(ollama_pages(), again.clone(), again.repeat(30)).await;
        let (gateway, _sidecar) = Topology::Bare.start(&engine.mock.url, "").await;
        let stream = engine.read(gateway.post(path, &chat_body(100, true))).await;
        let last_event = stream.events.last().unwrap().to_string();
        assert!(last_event.contains("kept repeating"), "{last_event}");
        gateway
            .wait_for_metric(r#"usher_requests_total{endpoint="llm",outcome="invalid"} 1"#)
            .await;
    }
}

#[tokio::test]
async fn a_held_back_tool_call_lives_as_long_as_the_engine_answers_trials() {
    const TRIALS: usize = 4;
    let (trials, trials_seen) = watch::channel(0);
    let engine = MockEngine::scripted(vllm_pages(), move |request| {
        let is_trial = request.json()["max_tokens"] == 1;
        trials.send_modify(|count| *count += usize::from(is_trial));
        let mut trials_seen = trials_seen.clone();
        async move {
            if is_trial {
                return recorded_reply("vllm/completion-stream");
            }
            // A trial comes after half of the timeout, so these take twice the timeout.
            trials_seen
                .wait_for(|count| *count >= TRIALS)
                .await
                .unwrap();
            recorded_reply("vllm/tool-stream")
        }
    })
    .await;
    let toml = "stall_timeout = '2s'\nprobe_interval = '100ms'";
    let (gateway, _sidecar) = Topology::Bare.start(&engine.url, toml).await;
    let mut body = chat_body(100, true);
    body["tools"] = json!([{"type": "function"}]);
    assert!(is_whole(gateway.post(CHAT_PATH, &body).send().await.unwrap()).await);
}

#[tokio::test]
async fn a_sleeping_vllm_is_not_ready_until_it_wakes() {
    let (wake, awake) = watch::channel(0);
    let mut pages = vllm_pages();
    pages.retain(|(path, _)| *path != "/metrics");
    let engine = MockEngine::scripted(pages, move |_| {
        let page = format!(
            "vllm:num_requests_running 0\nvllm:engine_sleep_state{{sleep_state=\"awake\"}} {}",
            *awake.borrow()
        );
        async { page.into_response() }
    })
    .await;
    let gateway = Gateway::start(&format!("[[endpoints.workers]]\nurl = '{}'", engine.url)).await;
    let reason = "the engine is asleep; wake it with POST /wake_up";
    gateway.wait_for_workers("reason", &[reason]).await;
    wake.send_replace(1);
    gateway.wait_for_ready(1).await;
}

#[tokio::test]
async fn doctor_shows_what_it_found_and_what_would_help() {
    let engine =
        MockEngine::scripted(ollama_pages(), async |_| recorded_reply("ollama/chat")).await;
    let mut doctor = Process::start(&format!("doctor {} --endpoint pirate", engine.url));
    assert_eq!(doctor.exit_code().await, Some(0));
    let output = doctor.output();
    for expected in [
        "ollama",
        "0.24.0",
        "pirate:latest",
        "512 tokens",
        "OLLAMA_NUM_PARALLEL",
    ] {
        assert!(output.contains(expected), "{output}");
    }
    assert!(!output.contains("several models"), "{output}");
    assert_eq!(engine.request_count(), 0, "no model was made to load");

    let not_found = async |_| http::StatusCode::NOT_FOUND.into_response();
    let website = MockEngine::scripted(Vec::new(), not_found).await;
    let mut doctor = Process::start(&format!("doctor {}", website.url));
    assert_eq!(doctor.exit_code().await, Some(1));
    assert!(
        doctor.output().contains("(/v1/models: 404, /health: 404,"),
        "{}",
        doctor.output()
    );
}

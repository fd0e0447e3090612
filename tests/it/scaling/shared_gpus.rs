//! Tests of two endpoints, `llm` and `other`, whose workers need the same GPU.

use super::*;

/// Starts the two endpoints, each with `scaling_toml`. An engine holds a lock while it runs, as it
/// would hold the GPU's memory, and fails if the other's engine still has it.
async fn two_models(scaling_toml: &str) -> ScaledPool {
    let name = ScaledPool::unique_group();
    let group = format!(
        "provider = 'process'\ngpus = [0]\n\
         command = ['flock', '-n', 'gpu0', '{USHER}', 'engine', '--listen', '{{port}}']"
    );
    let tables = format!(
        "{group}\n[[endpoints]]\nname = 'other'\n[endpoints.scaling]\n{scaling_toml}\n\
         [[endpoints.groups]]\nname = '{name}-other'\n{group}"
    );
    ScaledPool::start_named(name, scaling_toml, &tables).await
}

async fn assert_answers(pool: &ScaledPool, model: &str) {
    let request = pool.gateway.short_stream_request(model, API_KEY);
    let reply = request.send().await.unwrap();
    assert!(reply.status().is_success() && read_stream(reply).await.ended_cleanly);
}

#[tokio::test]
async fn two_models_take_turns_on_one_gpu() {
    let pool = two_models("yield_after = '1s'").await;
    for model in ["llm", "other", "llm"] {
        assert_answers(&pool, model).await;
    }
    assert_eq!(pool.group_status("launched").await, 2);
    assert_eq!(pool.group_status("failed").await, 0);
    let log = pool.gateway.process.output();
    assert!(log.contains("it is idle, and other has requests waiting for its GPUs"));
}

#[tokio::test]
async fn status_names_the_holder_and_a_reload_can_follow_its_advice() {
    let pool = two_models("benchmark = false").await;
    assert_answers(&pool, "other").await;
    let waiting = spawn_stream(pool.stream_request(3));
    eventually("status suggests yield_after", async || {
        pool.scaling_status().await["gpu_advice"].is_string()
    })
    .await;
    let holder = pool.scaling_status().await["gpu_holders"][0].take();
    assert!(holder["endpoint"] == "other" && holder["gpus"] == json!(["0"]));
    let status = pool.gateway.run_command("status").await;
    assert!(status.contains("idle_after releases it, in") && status.contains("set yield_after"));

    pool.gateway
        .reload_with("benchmark = false", "yield_after = '1s'");
    assert!(waiting.await.unwrap().ended_cleanly);
}

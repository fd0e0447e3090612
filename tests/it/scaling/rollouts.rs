//! Tests of rollouts, in which a group's new definition replaces its old one or is halted. The
//! rules are tested on a stepped clock, in `src/scaling`.
//!
//! A launch is one worker that the gateway has ordered from a provider, and a group is the config's
//! description of one kind of such workers.

use super::*;

const OLD_FLAGS: &str = "'--model', 'old',";

/// Starts a pool of ready workers whose engines call their model `old`.
async fn start_pool(workers: usize, more_toml: &str) -> ScaledPool {
    let group_toml = Provider::Process.group_toml("--model old --speed 20");
    let scaling = format!("min_workers = {workers}\nbenchmark = false");
    let pool = ScaledPool::start(&scaling, &format!("{group_toml}\n{more_toml}")).await;
    pool.wait_for_launches(&vec!["ready"; workers]).await;
    pool
}

/// Returns the flags of an engine that calls its model `new`, and has these faults.
fn new_flags(faults: Value) -> String {
    format!("'--model', 'new', '--faults', '{faults}',")
}

async fn is_halted(pool: &ScaledPool) -> bool {
    pool.group_status("rollout").await["state"] == "halted"
}

/// Tells whether the pool has just these workers, all ready, given by their models' names.
async fn has_models(pool: &ScaledPool, models: &[&str]) -> bool {
    let status = pool.gateway.endpoint_status().await;
    let workers = status["workers"].as_array().unwrap().iter();
    let ready = workers.filter(|worker| worker["state"] == "ready");
    ready.map(|worker| &worker["engine"]["model"]).eq(models)
        && pool.launch_fields("id").await.len() == models.len()
}

/// Sends a request through the proxy, and returns whether it got a whole answer.
async fn ask(pool: &ScaledPool) -> bool {
    let reply = pool.stream_request(3).send().await.unwrap();
    reply.status() == 200 && read_stream(reply).await.ended_cleanly
}

/// The new definition passes its probes and its trial. One client sends one prompt after another,
/// which ordinary routing would keep on the old worker.
#[tokio::test]
async fn a_definition_that_rejects_some_requests_is_halted_and_everything_says_so() {
    let pool = start_pool(1, "max_workers = 2").await;
    let old_launch = pool.launch_fields("id").await;
    let faults = json!({"fail_every": 2, "fail_status": 400});
    pool.gateway.reload_with(OLD_FLAGS, &new_flags(faults));
    eventually("the rollout is halted", async || {
        for _ in 0..5 {
            ask(&pool).await;
        }
        is_halted(&pool).await
    })
    .await;
    pool.wait_for_launches(&["ready"]).await;
    assert_eq!(pool.launch_fields("id").await, old_launch);
    assert!(ask(&pool).await && ask(&pool).await);

    let labels = format!(r#"endpoint="llm",group="{}""#, pool.group);
    let metric = format!("usher_rollout_halted{{{labels}}} 1");
    pool.gateway.wait_for_metric(&metric).await;
    let mut status = pool.gateway.start_command("status");
    status.exit_code().await;
    for expected in ["is halted", "with an error", "usher rollout retry"] {
        assert!(status.output().contains(expected), "{}", status.output());
    }

    let mut retry = pool.gateway.start_command("rollout retry");
    assert_eq!(retry.exit_code().await, Some(0), "{}", retry.output());
    pool.wait_for_launches(&["ready"; 2]).await;
    let mut retry = pool.gateway.start_command("rollout retry");
    retry.assert_fails_with("no halted rollout fits").await;
    let mut accept = pool.gateway.start_command("rollout accept");
    assert_eq!(accept.exit_code().await, Some(0), "{}", accept.output());
    eventually("the comparison is waived", async || {
        let rollout = pool.group_status("rollout").await;
        rollout["reason"].to_string().contains("has accepted it")
    })
    .await;
}

/// There is no traffic and no room for a second worker, and the gateway knows the old definition
/// only from its store, which must not have the secret.
#[tokio::test]
async fn the_old_definition_comes_back_after_a_failed_trial_and_after_restarts() {
    let mut pool = start_pool(1, "max_workers = 1\nenv = { HF_TOKEN = 'hunter2' }").await;
    let faults = json!({"fail_every": 1, "fail_status": 400});
    pool.restart_with(OLD_FLAGS, &new_flags(faults)).await;
    eventually("an old worker serves again", async || {
        is_halted(&pool).await && has_models(&pool, &["old"]).await
    })
    .await;
    let rollout = pool.group_status("rollout").await;
    assert!(
        rollout["reason"]
            .as_str()
            .unwrap()
            .contains("rejected a trial request")
    );

    pool.gateway.process.signal(Signal::SIGTERM);
    assert_eq!(pool.gateway.process.exit_code().await, Some(0));
    pool.gateway.restart().await;
    eventually("an old worker is started", async || {
        has_models(&pool, &["old"]).await
    })
    .await;
    assert!(is_halted(&pool).await && ask(&pool).await);
}

#[tokio::test]
async fn a_definition_that_crashes_is_halted_with_its_last_output_and_a_reload_forgets_nothing() {
    let pool = start_pool(1, "max_workers = 3").await;
    pool.gateway.reload_with(OLD_FLAGS, "'--no-such-flag',");
    eventually("the halt shows the engine's output", async || {
        let rollout = pool.group_status("rollout").await;
        rollout["last_output"]
            .as_str()
            .is_some_and(|output| output.contains("--no-such-flag"))
    })
    .await;

    pool.gateway
        .reload_with("min_workers = 1", "min_workers = 2");
    eventually("two old workers serve", async || {
        has_models(&pool, &["old"; 2]).await
    })
    .await;
    let status = pool.scaling_status().await;
    let group = &status["groups"][0];
    assert_eq!(
        (&group["launched"], &group["failed"]),
        (&json!(3), &json!(1))
    );
    assert!(is_halted(&pool).await && status["decisions"].to_string().contains("halting"));
}

/// The second replacement needs the GPU that the first has just freed. Malformed requests go on
/// throughout.
#[tokio::test]
async fn a_good_definition_is_rolled_out_over_one_spare_gpu_despite_a_clients_mistakes() {
    let pool = start_pool(2, "gpus = [0, 1, 2]").await;
    let old_launches = pool.launch_fields("id").await;
    pool.gateway.reload_with(OLD_FLAGS, &new_flags(json!({})));
    eventually("the second successor is ready", async || {
        assert!(ask(&pool).await && !is_halted(&pool).await);
        let too_long = pool.stream_request(u32::MAX).send().await.unwrap();
        assert!(too_long.status().is_client_error());

        let states = pool.gateway.worker_fields("state").await;
        let ready = states.iter().filter(|state| *state == "ready").count();
        assert!(ready >= 2, "{states:?}");
        ready == 3 && pool.group_status("launched").await == 4
    })
    .await;
    assert_eq!(old_launches.iter().filter(|id| pool.is_gone(id)).count(), 1);
}

#[tokio::test]
async fn a_group_that_is_renamed_along_with_a_bad_change_goes_back_to_its_definition() {
    let pool = start_pool(1, "max_workers = 3").await;
    let old_table = format!(
        "name = '{}'\nprovider = 'process'\ncommand = ['{USHER}'",
        pool.group
    );
    let new_table = format!(
        "name = '{}-2'\nprovider = 'process'\ncommand = ['false'",
        pool.group
    );
    pool.gateway.reload_with(&old_table, &new_table);
    eventually("an old worker runs under the new name", async || {
        is_halted(&pool).await && has_models(&pool, &["old"; 2]).await
    })
    .await;
}

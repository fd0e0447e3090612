//! Tests that usher avoids the ways in which autoscalers go wrong: phantom load, cut streams,
//! double orders, crash loops and orphaned workers. The timing of a crash loop is tested on a
//! stepped clock, in `src/scaling`.
//!
//! A launch is one worker that the gateway has ordered from a provider, and a group is the config's
//! description of one kind of such workers.

use super::*;

/// Returns the TOML of a group of simulated engines with these flags. `more_toml` continues the
/// table.
fn process_group(flags: &str, more_toml: &str) -> String {
    format!("{}\n{more_toml}", Provider::Process.group_toml(flags))
}

#[tokio::test]
async fn failed_attempts_leave_no_load_that_prevents_scaling_down() {
    let group_toml = process_group(
        r#"--faults {"fail_every":3}"#,
        "min_workers = 1\nmax_workers = 3\nslots = 2",
    );
    let pool = ScaledPool::start("scale_down_after = '2s'", &group_toml).await;
    pool.wait_for_launches(&["ready"]).await;
    let url = &pool.gateway.url;
    let mut tester = Process::start(&format!(
        "load --url {url} --backend openai --model llm --api-key {API_KEY} --concurrency 12 \
         --duration 10m"
    ));
    let three_have_served = async || {
        let completed = pool.gateway.worker_fields("completed").await;
        completed.iter().filter(|count| **count != 0).count() == 3
    };
    eventually("three workers have served", three_have_served).await;
    tester.kill();
    eventually("the load is 0", async || {
        pool.gateway
            .worker_fields("in_flight")
            .await
            .iter()
            .all(|open| *open == 0)
    })
    .await;
    pool.wait_for_launches(&["ready"]).await;
}

/// Opens a stream of `tokens` on each of three workers, and restarts the gateway with a config that
/// allows only one worker. The streams use tickets, so they outlast the restart.
async fn shrink_under_streams(
    drain_timeout: &str,
    tokens: u32,
) -> (ScaledPool, Vec<tokio::task::JoinHandle<EndedStream>>) {
    let scaling = format!("min_workers = 3\nmax_workers = 3\ndrain_timeout = '{drain_timeout}'");
    let mut pool = ScaledPool::start(&scaling, &process_group("", "slots = 1")).await;
    let mut streams = Vec::new();
    pool.wait_for_launches(&["ready"; 3]).await;
    for _ in 0..3 {
        let reply = post_with_ticket(
            &pool.gateway.ticket().await,
            "/generate_stream",
            &tgi_body(tokens),
        )
        .send()
        .await
        .unwrap();
        streams.push(tokio::spawn(read_stream(reply)));
    }
    pool.restart_with("_workers = 3", "_workers = 1").await;
    (pool, streams)
}

#[tokio::test]
async fn scaling_down_lets_every_stream_finish() {
    let (pool, streams) = shrink_under_streams("30s", 700).await;
    eventually("two workers drain, and the third is ready", async || {
        let states = pool.gateway.worker_fields("state").await;
        let count = |wanted: &str| states.iter().filter(|state| *state == wanted).count();
        count("draining") == 2 && count("ready") == 1
    })
    .await;
    let staying = pool.gateway.endpoint_status().await["workers"]
        .as_array()
        .unwrap()
        .iter()
        .find(|worker| worker["state"] == "ready")
        .cloned();
    assert_eq!(pool.gateway.ticket().await["url"], staying.unwrap()["url"]);
    for stream in streams {
        let EndedStream {
            events,
            ended_cleanly,
        } = stream.await.unwrap();
        assert_eq!((events.len(), ended_cleanly), (700, true));
    }
    pool.wait_for_launches(&["ready"]).await;
}

#[tokio::test]
async fn at_the_drain_timeout_callers_can_tell_that_their_stream_was_cut() {
    let (pool, mut streams) = shrink_under_streams("1s", ENDLESS_TOKENS).await;
    pool.wait_for_launches(&["ready"]).await;
    eventually("two streams have ended", async || {
        streams.iter().filter(|stream| stream.is_finished()).count() == 2
    })
    .await;
    for stream in streams.extract_if(.., |stream| stream.is_finished()) {
        let EndedStream {
            events,
            ended_cleanly,
        } = stream.await.unwrap();
        assert!(!ended_cleanly || events.last().unwrap()["error"].is_string());
    }
}

/// Thirteen concurrent requests need four workers of four slots. Two are ready. The other two take
/// 6 s to start, and the scaler must not order more while it waits for them.
#[tokio::test]
async fn a_cold_start_is_ordered_once() {
    let pool = ScaledPool::start(
        "min_workers = 2",
        &process_group("--startup 6s", "max_workers = 20\nslots = 4"),
    )
    .await;
    pool.wait_for_launches(&["ready"; 2]).await;
    let _tester = Process::start(&format!(
        "load {} --concurrency 13 --duration 10m --max-tokens 60",
        pool.gateway.load_flags()
    ));
    let four_have_served = async || {
        let completed = pool.gateway.worker_fields("completed").await;
        completed
            .iter()
            .filter(|count| count.as_u64() > Some(15))
            .count()
            >= 4
    };
    eventually("four workers have served for a while", four_have_served).await;
    assert_eq!(pool.group_status("launched").await, 2 + 2);
}

/// Each engine gets ready and crashes 2 s later. The pause between launches must go on doubling.
#[tokio::test]
async fn passing_a_probe_does_not_end_a_crash_loop() {
    let script =
        format!("'{USHER}' engine --listen {{port}} & sleep 2; echo CUDA is out of memory; exit 3");
    let pool = ScaledPool::start(
        "min_workers = 1",
        &format!("provider = 'process'\nmax_workers = 5\ncommand = ['sh', '-c', \"{script}\"]"),
    )
    .await;
    pool.gateway.process.wait_for_output("pauses for 4 s").await;
    assert_eq!(pool.group_status("launched").await, 3);
    let mut status = pool.gateway.start_command("status");
    status.exit_code().await;
    for expected in [
        "has failed",
        "| CUDA is out of memory",
        "exit status: 3",
        "is failing, and is tried slowly",
    ] {
        assert!(status.output().contains(expected), "{expected}");
    }
}

#[tokio::test]
async fn a_worker_that_never_gets_ready_is_given_up() {
    let pool = ScaledPool::start(
        "min_workers = 1",
        &process_group("--startup 1h", "max_workers = 5\nstart_timeout = '1s'"),
    )
    .await;
    pool.wait_for_failure("last_failure", "not ready within start_timeout")
        .await;
    pool.gateway.process.wait_for_output("pauses for 2 s").await;
}

#[tokio::test]
async fn a_second_controller_on_the_same_store_is_refused() {
    let pool = ScaledPool::start("min_workers = 3", &process_group("", "max_workers = 9")).await;
    let config = pool.path_of("gateway.toml");
    let store = pool.path_of("usher.db");
    let listen_flags = format!(
        "--listen {} --admin-listen {}",
        unique_address(),
        unique_address()
    );
    let mut second = Process::start(&format!(
        "serve --config {} --state {} {listen_flags}",
        config.display(),
        store.display()
    ));
    second
        .assert_fails_with("another usher is starting and stopping its workers")
        .await;
    pool.wait_for_launches(&["ready"; 3]).await;
    assert_eq!(pool.group_status("launched").await, 3);
}

#[tokio::test]
async fn a_gateway_killed_at_any_point_of_a_launch_leaves_no_orphan_and_no_duplicate() {
    let mut pool =
        ScaledPool::start("min_workers = 2", &process_group("", "max_workers = 2")).await;
    for millis in [0, 1, 2, 4, 8, 16, 32, 64, 128] {
        // This sleep picks the moment of the kill, and the test must pass for any moment.
        tokio::time::sleep(std::time::Duration::from_millis(millis)).await;
        pool.gateway.restart().await;
    }
    pool.wait_for_launches(&["ready"; 2]).await;
    let known_processes: usize = pool
        .launch_fields("id")
        .await
        .iter()
        .map(|id| pool.processes(id).len())
        .sum();
    assert_eq!(
        pool.processes(&format!("{}-", pool.group)).len(),
        known_processes
    );
}

#[tokio::test]
async fn the_record_of_a_dead_worker_is_deleted_once_the_state_can_be_written() {
    let pool = ScaledPool::start("min_workers = 1", &process_group("", "max_workers = 1")).await;
    pool.wait_for_launches(&["ready"]).await;
    let id = pool.launch_fields("id").await.remove(0);
    let url = format!("sqlite://{}", pool.path_of("usher.db").display());
    let state = sqlx::SqlitePool::connect(&url).await.unwrap();
    let obstacle = "CREATE TRIGGER obstacle BEFORE DELETE ON launches \
                    BEGIN SELECT RAISE(ABORT, 'not now'); END";
    sqlx::raw_sql(obstacle).execute(&state).await.unwrap();

    pool.kill_launches(&id);
    pool.gateway.process.wait_for_output("not now").await;
    let repair = sqlx::raw_sql("DROP TRIGGER obstacle");
    repair.execute(&state).await.unwrap();
    eventually("the record is gone", async || {
        let select = sqlx::query("SELECT id FROM launches WHERE id = ?").bind(&id);
        select.fetch_optional(&state).await.unwrap().is_none()
    })
    .await;
}

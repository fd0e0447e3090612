//! The ways in which autoscalers go wrong. The rates of a crash loop are tested on a stepped clock, in `scaling/`.

use super::*;

fn group(flags: &str, more: &str) -> String {
    format!("{}\n{more}", Provider::Process.keys(flags))
}

#[tokio::test]
async fn refused_attempts_leave_no_load_to_hold_the_group_up() {
    let keys = group(
        r#"--faults {"fail_every":3}"#,
        "min_workers = 1\nmax_workers = 3\nslots = 2",
    );
    let pool = Scaled::start("scale_down_after = '2s'", &keys).await;
    pool.until_launches(&["ready"]).await;
    let url = &pool.gateway.url;
    let mut load = Process::start(&format!(
        "load --url {url} --backend openai --model llm --api-key {KEY} --concurrency 12 --duration 10m"
    ));
    let all_three = async || {
        pool.gateway
            .workers("completed")
            .await
            .iter()
            .filter(|done| **done != 0)
            .count()
            == 3
    };
    eventually("three workers have served", all_three).await;
    load.kill();
    eventually("the load is 0", async || {
        pool.gateway
            .workers("in_flight")
            .await
            .iter()
            .all(|open| *open == 0)
    })
    .await;
    pool.until_launches(&["ready"]).await;
}

/// Three workers with a stream each, on tickets, and then a gateway that allows only one.
async fn shrink_under_streams(
    drain_timeout: &str,
    tokens: u32,
) -> (Scaled, Vec<tokio::task::JoinHandle<(Vec<Value>, bool)>>) {
    let scaling = format!("min_workers = 3\nmax_workers = 3\ndrain_timeout = '{drain_timeout}'");
    let (mut pool, mut streams) = (
        Scaled::start(&scaling, &group("", "slots = 1")).await,
        Vec::new(),
    );
    pool.until_launches(&["ready"; 3]).await;
    for _ in 0..3 {
        let reply = spend(
            &pool.gateway.ticket().await,
            "/generate_stream",
            &tgi(tokens),
        )
        .send()
        .await
        .unwrap();
        streams.push(tokio::spawn(events(reply)));
    }
    pool.restart_with("_workers = 3", "_workers = 1").await;
    (pool, streams)
}

#[tokio::test]
async fn scaling_down_lets_every_stream_finish() {
    let (pool, streams) = shrink_under_streams("30s", 700).await;
    eventually("two drain, and the third has been greeted", async || {
        let states = pool.gateway.workers("state").await;
        ["draining", "ready"].map(|state| states.iter().filter(|it| *it == state).count()) == [2, 1]
    })
    .await;
    let staying = pool.gateway.endpoint().await["workers"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["state"] == "ready")
        .cloned();
    assert_eq!(pool.gateway.ticket().await["url"], staying.unwrap()["url"]);
    for stream in streams {
        let (events, is_whole) = stream.await.unwrap();
        assert_eq!((events.len(), is_whole), (700, true));
    }
    pool.until_launches(&["ready"]).await;
}

#[tokio::test]
async fn at_the_drain_limit_callers_can_tell_that_their_stream_was_cut() {
    let (pool, mut streams) = shrink_under_streams("1s", 100_000).await;
    pool.until_launches(&["ready"]).await;
    eventually("two have ended", async || {
        streams.iter().filter(|stream| stream.is_finished()).count() == 2
    })
    .await;
    for stream in streams.extract_if(.., |stream| stream.is_finished()) {
        let (events, is_whole) = stream.await.unwrap();
        assert!(!is_whole || events.last().unwrap()["error"].is_string());
    }
}

#[tokio::test]
async fn a_cold_start_is_ordered_once() {
    let pool = Scaled::start(
        "min_workers = 2",
        &group("--startup 6s", "max_workers = 20\nslots = 4"),
    )
    .await;
    pool.until_launches(&["ready"; 2]).await;
    let _load = Process::start(&format!(
        "load {} --concurrency 13 --duration 10m --max-tokens 60",
        pool.gateway.as_target()
    ));
    let all_four = async || {
        pool.gateway
            .workers("completed")
            .await
            .iter()
            .filter(|done| done.as_u64() > Some(15))
            .count()
            >= 4
    };
    eventually("four workers have served for a while", all_four).await;
    assert_eq!(pool.group_status("launched").await, 2 + 2);
}

#[tokio::test]
async fn passing_a_probe_does_not_end_a_crash_loop() {
    let script =
        format!("'{USHER}' engine --listen {{port}} & sleep 2; echo CUDA is out of memory; exit 3");
    let pool = Scaled::start(
        "min_workers = 1",
        &format!("provider = 'process'\nmax_workers = 5\ncommand = ['sh', '-c', \"{script}\"]"),
    )
    .await;
    pool.gateway.process.says("pauses for 4 s").await;
    assert_eq!(pool.group_status("launched").await, 3);
    let mut status = Process::start(&format!("status --admin {}", pool.gateway.admin));
    status.exit_code().await;
    for words in [
        "has failed",
        "| CUDA is out of memory",
        "exit status: 3",
        "is failing, and is tried slowly",
    ] {
        assert!(status.output().contains(words), "{words}");
    }
}

#[tokio::test]
async fn a_worker_that_never_gets_ready_is_given_up() {
    let pool = Scaled::start(
        "min_workers = 1",
        &group("--startup 1h", "max_workers = 5\nstart_timeout = '1s'"),
    )
    .await;
    pool.until_failure("last_failure", "not ready within start_timeout")
        .await;
    pool.gateway.process.says("pauses for 2 s").await;
}

#[tokio::test]
async fn a_second_controller_on_the_same_state_is_refused() {
    let pool = Scaled::start("min_workers = 3", &group("", "max_workers = 9")).await;
    let (config, state) = (pool.file("gateway.toml"), pool.file("usher.db"));
    let elsewhere = format!(
        "--listen {} --admin-listen {}",
        own_address(),
        own_address()
    );
    let mut second = Process::start(&format!(
        "serve --config {} --state {} {elsewhere}",
        config.display(),
        state.display()
    ));
    second
        .fails_with("another usher is starting and stopping its workers")
        .await;
    pool.until_launches(&["ready"; 3]).await;
    assert_eq!(pool.group_status("launched").await, 3);
}

#[tokio::test]
async fn a_gateway_that_is_killed_at_any_point_of_a_launch_leaves_no_orphan_and_no_double() {
    let mut pool = Scaled::start("min_workers = 2", &group("", "max_workers = 2")).await;
    for millis in [0, 1, 2, 4, 8, 16, 32, 64, 128] {
        // The moment of the kill is the input here, and any moment has to do.
        tokio::time::sleep(std::time::Duration::from_millis(millis)).await;
        pool.gateway.restart().await;
    }
    pool.until_launches(&["ready"; 2]).await;
    let own: usize = pool
        .launches("id")
        .await
        .iter()
        .map(|id| pool.processes(id).len())
        .sum();
    assert_eq!(pool.processes(&format!("{}-", pool.group)).len(), own);
}

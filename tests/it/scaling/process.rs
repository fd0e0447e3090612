//! Tests of a launched worker's life, from its start to its replacement or stop, with the `process`
//! provider.
//!
//! A launch is one worker that the gateway has ordered from a provider, and a group is the config's
//! description of one kind of such workers. The benchmark is the requests with which a new
//! worker's sidecar measures its engine.

use super::*;

/// Returns the TOML of a group whose engines each append a line to the file `launches` as they
/// start, with their GPUs (if any) and their port. `more_toml` continues the table.
fn logging_group(more_toml: &str) -> String {
    let script = format!(
        "echo $CUDA_VISIBLE_DEVICES {{port}} >> launches; exec '{USHER}' engine \
         --listen {{port}} --model $MODEL"
    );
    format!(
        "provider = 'process'\n\
         command = ['sh', '-c', \"{script}\"]\n\
         env = {{ MODEL = 'one' }}\n\
         {more_toml}"
    )
}

/// Returns the GPUs of every engine that a [`logging_group`] has started, sorted.
fn logged_gpus(pool: &ScaledPool) -> Vec<String> {
    logged_column_from_end(pool, 1)
}

/// Returns the port of every engine that a [`logging_group`] has started, sorted.
fn logged_ports(pool: &ScaledPool) -> Vec<String> {
    logged_column_from_end(pool, 0)
}

/// Returns one column of `launches`, sorted. Columns count from the end of the line, because an
/// engine without GPUs logs only its port.
fn logged_column_from_end(pool: &ScaledPool, column: usize) -> Vec<String> {
    let log = pool.gateway.process.read_file("launches");
    let mut values: Vec<String> = log
        .lines()
        .map(|line| line.split(' ').rev().nth(column).unwrap().into())
        .collect();
    values.sort();
    values
}

/// The start is expected to take a minute, but `Retry-After` is never more than 15 s.
#[tokio::test]
async fn during_a_cold_start_route_gives_retry_after_and_the_proxy_holds_its_request() {
    let pool = ScaledPool::start(
        "",
        &format!(
            "{}\nmax_workers = 1\nstart_time = '1m'",
            Provider::Process.group_toml("--startup 5s")
        ),
    )
    .await;
    let refusal = pool.gateway.ticket_request().send().await.unwrap();
    assert_eq!(
        (refusal.status().as_u16(), &refusal.headers()["retry-after"]),
        (503, &15.into())
    );
    assert_eq!(
        refusal.json::<Value>().await.unwrap()["error"]["code"],
        "starting"
    );
    assert!(
        read_stream(pool.stream_request(3).send().await.unwrap())
            .await
            .ended_cleanly
    );
}

#[tokio::test]
async fn the_benchmark_of_a_new_worker_counts_as_neither_load_nor_usage() {
    let pool = ScaledPool::start("min_workers = 1", &logging_group("max_workers = 1")).await;
    eventually("the group's capacity is known", async || {
        pool.group_status("capacity").await.is_number()
    })
    .await;
    assert_eq!(
        (
            pool.gateway.worker_fields("completed").await,
            pool.gateway.worker_fields("in_flight").await
        ),
        (vec![json!(0)], vec![json!(0)])
    );
    assert!(
        pool.gateway
            .metrics()
            .await
            .contains(r#"usher_tokens_total{endpoint="llm",kind="completion"} 0"#)
    );
}

#[tokio::test]
async fn a_real_request_ends_the_benchmark() {
    let port = unique_address().port();
    let group_toml = format!(
        "{}\nmax_workers = 1\nslots = 1\nport = {port}",
        Provider::Process.group_toml("--slots 1 --step 300ms")
    );
    let pool = ScaledPool::start("min_workers = 1", &group_toml).await;
    pool.wait_for_launches(&["ready"]).await;
    let stats = async || get_json(format!("http://127.0.0.1:{port}/sim/stats")).await;
    eventually("the benchmark runs", async || stats().await["open"] == 1).await;
    assert!(
        read_stream(pool.stream_request(2).send().await.unwrap())
            .await
            .ended_cleanly
    );
    assert_eq!(
        (
            stats().await["aborted"].take(),
            stats().await["received"].take()
        ),
        (json!(1), json!(2))
    );
}

#[tokio::test]
async fn a_gpu_has_one_worker_across_restarts_and_is_reused_when_that_worker_dies() {
    let mut pool = ScaledPool::start(
        "min_workers = 1",
        &logging_group("gpus = [0, 1, 2, 3]\ngpus_per_worker = 2"),
    )
    .await;
    pool.wait_for_launches(&["ready"]).await;
    let first = pool.launch_fields("id").await.remove(0);
    pool.restart_with("min_workers = 1", "min_workers = 2")
        .await;
    pool.wait_for_launches(&["ready"; 2]).await;
    assert_eq!(logged_gpus(&pool), ["0,1", "2,3"]);

    // Killing both of usher's processes above the engine leaves the engine behind. The gateway has
    // to stop it before it gives the GPUs to another worker.
    let is_engine = |pid: &Pid| {
        std::fs::read_to_string(format!("/proc/{pid}/cmdline"))
            .unwrap()
            .split('\0')
            .nth(1)
            == Some("engine")
    };
    let parents: Vec<_> = pool
        .processes(&first)
        .into_iter()
        .filter(|pid| !is_engine(pid))
        .collect();
    for &pid in parents.iter().rev() {
        let _ = kill(pid, Signal::SIGKILL);
    }
    eventually("a third engine has started", async || {
        logged_gpus(&pool) == ["0,1", "0,1", "2,3"]
    })
    .await;
    assert!(pool.is_gone(&first));
    // The test waits here because its clean-up could miss an engine that is just starting.
    pool.wait_for_launches(&["ready"; 2]).await;
}

#[tokio::test]
async fn each_worker_has_its_own_launch_token_that_ends_with_it() {
    let pool = ScaledPool::start("min_workers = 2", &logging_group("max_workers = 2")).await;
    pool.wait_for_launches(&["ready"; 2]).await;
    let ids = pool.launch_fields("id").await;
    let read_proc = |id: &str, file: &str| -> String {
        pool.processes(id)
            .iter()
            .map(|pid| std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap())
            .collect()
    };
    let tokens = |id: &str| -> Vec<String> {
        read_proc(id, "environ")
            .split('\0')
            .filter_map(|variable| variable.strip_prefix("USHER_JOIN_TOKEN="))
            .map(String::from)
            .collect()
    };
    // Of a launch's processes, only the sidecar may have its token.
    let [first_token] = &tokens(&ids[0])[..] else {
        panic!("exactly one process must have the first token")
    };
    let [second_token] = &tokens(&ids[1])[..] else {
        panic!("exactly one process must have the second token")
    };
    assert!(first_token != second_token && first_token != JOIN_TOKEN);
    let store =
        String::from_utf8_lossy(&std::fs::read(pool.path_of("usher.db")).unwrap()).into_owned();
    assert!(
        [
            read_proc(&ids[0], "cmdline"),
            pool.gateway.process.output(),
            store
        ]
        .iter()
        .all(|text| !text.contains(first_token))
    );

    let said = pool.gateway.run_command(&format!("drain {}", ids[0])).await;
    assert!(said.contains("for good") && !said.contains("--undo"));
    pool.gateway
        .process
        .wait_for_output(&format!("{} is gone", ids[0]))
        .await;
    let address_flags = format!(
        "--gateway {} --endpoint llm --engine {1} --listen {1}",
        pool.gateway.url,
        unique_address()
    );
    Process::start(&format!(
        "worker {address_flags} --join-token {first_token}"
    ))
    .assert_fails_with("the join token is wrong")
    .await;
}

#[tokio::test]
async fn a_changed_definition_is_rolled_out_under_load() {
    let mut pool = ScaledPool::start(
        "min_workers = 1\nstop_on_exit = false",
        &logging_group("max_workers = 2"),
    )
    .await;
    pool.wait_for_launches(&["ready"]).await;
    pool.gateway.process.signal(Signal::SIGTERM);
    assert_eq!(pool.gateway.process.exit_code().await, Some(0));
    pool.restart_with("MODEL = 'one'", "MODEL = 'two'").await;
    let is_done = async || {
        assert!(
            read_stream(pool.stream_request(3).send().await.unwrap())
                .await
                .ended_cleanly
        );
        matches!(&pool.gateway.worker_fields("engine").await[..], [only] if only["model"] == "two")
    };
    eventually("only the new worker is left", is_done).await;
    assert_eq!(logged_ports(&pool).len(), 2);
}

#[tokio::test]
async fn workers_of_an_endpoint_that_has_left_the_config_are_stopped() {
    let mut pool = ScaledPool::start("min_workers = 1", &logging_group("max_workers = 1")).await;
    pool.wait_for_launches(&["ready"]).await;
    let config = pool.gateway.process.read_file("gateway.toml");
    pool.restart_with(
        &config[config.find("name = 'llm'").unwrap()..],
        "name = 'other'",
    )
    .await;
    pool.wait_until_all_gone().await;
}

#[tokio::test]
async fn a_stopping_gateway_finishes_its_streams_and_then_stops_its_workers() {
    let mut pool = ScaledPool::start("", &logging_group("max_workers = 1")).await;
    let reply = pool.stream_request(200).send().await.unwrap();
    pool.gateway.process.signal(Signal::SIGTERM);
    let EndedStream {
        events,
        ended_cleanly,
    } = read_stream(reply).await;
    assert!(ended_cleanly && events.len() >= 200);
    assert!(
        pool.gateway.process.exit_code().await == Some(0)
            && pool.is_gone(&format!("{}-", pool.group))
    );
}

#[tokio::test]
async fn a_renamed_group_takes_over_the_gpus_of_the_old_one() {
    let mut pool = ScaledPool::start("min_workers = 1", &logging_group("gpus = [0]")).await;
    pool.wait_for_launches(&["ready"]).await;
    let old = pool.group.clone();
    let new = format!("{}-new", pool.group);
    pool.restart_with(&old, &new).await;
    eventually("the new group runs", async || {
        pool.launch_fields("group").await == [new.clone()]
    })
    .await;
    pool.wait_for_launches(&["ready"]).await;
    assert_eq!(
        (logged_gpus(&pool), pool.group_status("failed").await),
        (vec!["0".to_owned(); 2], json!(0))
    );
}

#[tokio::test]
async fn a_reload_resizes_the_pool_and_replaces_workers_only_if_their_group_has_changed() {
    let pool = ScaledPool::start(
        "min_workers = 1",
        &format!(
            "{}\nmax_workers = 2",
            Provider::Process.group_toml("--speed 1")
        ),
    )
    .await;
    pool.wait_for_launches(&["ready"]).await;
    let first = pool.launch_fields("id").await.remove(0);
    pool.gateway
        .reload_with("min_workers = 1", "min_workers = 2");
    pool.gateway.wait_for_ready(2).await;
    pool.wait_for_launches(&["ready"; 2]).await;
    assert!(pool.launch_fields("id").await.contains(&first));

    pool.gateway.reload_with("'--speed', '1'", "'--speed', '2'");
    eventually("the first worker has been replaced", async || {
        pool.is_gone(&first)
    })
    .await;
    assert!(
        read_stream(pool.stream_request(3).send().await.unwrap())
            .await
            .ended_cleanly
    );
}

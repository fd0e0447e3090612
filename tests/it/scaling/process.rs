//! A launched worker's life, with real processes.

use super::*;

/// Each engine notes its GPUs and its port in `launches`.
fn noting(more: &str) -> String {
    let script = format!(
        "echo $CUDA_VISIBLE_DEVICES {{port}} >> launches; exec '{USHER}' engine --listen {{port}} --model $MODEL"
    );
    format!(
        "provider = 'process'\ncommand = ['sh', '-c', \"{script}\"]\nenv = {{ MODEL = 'one' }}\n{more}"
    )
}

fn noted(pool: &Scaled, column: usize) -> Vec<String> {
    let mut values: Vec<String> = pool
        .gateway
        .process
        .read("launches")
        .lines()
        .map(|line| line.split(' ').rev().nth(column).unwrap().into())
        .collect();
    values.sort();
    values
}

#[tokio::test]
async fn route_says_when_to_come_back_and_the_proxy_holds_its_request() {
    let pool = Scaled::start(
        "",
        &format!(
            "{}\nmax_workers = 1\nstart_time = '1m'",
            Provider::Process.keys("--startup 5s")
        ),
    )
    .await;
    let refusal = pool.gateway.ask().send().await.unwrap();
    assert_eq!(
        (refusal.status().as_u16(), &refusal.headers()["retry-after"]),
        (503, &15.into())
    );
    assert_eq!(
        refusal.json::<Value>().await.unwrap()["error"]["code"],
        "starting"
    );
    assert!(events(pool.chat(3).send().await.unwrap()).await.1);
}

#[tokio::test]
async fn a_new_worker_measures_itself_at_no_ones_expense() {
    let pool = Scaled::start("min_workers = 1", &noting("max_workers = 1")).await;
    eventually("its speed is known", async || {
        pool.group_status("capacity").await.is_number()
    })
    .await;
    assert_eq!(
        (
            pool.gateway.workers("completed").await,
            pool.gateway.workers("in_flight").await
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
    let port = own_address().port();
    let keys = format!(
        "{}\nmax_workers = 1\nslots = 1\nport = {port}",
        Provider::Process.keys("--slots 1 --step 300ms")
    );
    let pool = Scaled::start("min_workers = 1", &keys).await;
    pool.until_launches(&["ready"]).await;
    let stats = async || get_json(format!("http://127.0.0.1:{port}/sim/stats")).await;
    eventually("the benchmark runs", async || stats().await["open"] == 1).await;
    assert!(events(pool.chat(2).send().await.unwrap()).await.1);
    assert_eq!(
        (
            stats().await["aborted"].take(),
            stats().await["received"].take()
        ),
        (json!(1), json!(2))
    );
}

#[tokio::test]
async fn gpus_are_handed_out_once_across_restarts_and_come_back() {
    let mut pool = Scaled::start(
        "min_workers = 1",
        &noting("gpus = [0, 1, 2, 3]\ngpus_per_worker = 2"),
    )
    .await;
    pool.until_launches(&["ready"]).await;
    let first = pool.launches("id").await.remove(0);
    pool.restart_with("min_workers = 1", "min_workers = 2")
        .await;
    pool.until_launches(&["ready"; 2]).await;
    assert_eq!(noted(&pool, 1), ["0,1", "2,3"]);

    // The engine is left behind when both of usher's processes above it are killed.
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
    parents
        .iter()
        .rev()
        .for_each(|&pid| _ = kill(pid, Signal::SIGKILL));
    eventually("a third has started", async || {
        noted(&pool, 1) == ["0,1", "0,1", "2,3"]
    })
    .await;
    assert!(pool.is_gone(&first));
    // The clean-up could miss an engine that is just starting.
    pool.until_launches(&["ready"; 2]).await;
}

#[tokio::test]
async fn each_worker_has_a_credential_of_its_own_that_ends_with_it() {
    let pool = Scaled::start("min_workers = 2", &noting("max_workers = 2")).await;
    pool.until_launches(&["ready"; 2]).await;
    let ids = pool.launches("id").await;
    let read = |id: &str, file: &str| -> String {
        pool.processes(id)
            .iter()
            .map(|pid| std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap())
            .collect()
    };
    let tokens = |id: &str| {
        Vec::from_iter(
            read(id, "environ")
                .split('\0')
                .filter_map(|it| it.strip_prefix("USHER_JOIN_TOKEN=").map(String::from)),
        )
    };
    let ([one], [other]) = (&tokens(&ids[0])[..], &tokens(&ids[1])[..]) else {
        panic!("only the sidecar has it")
    };
    assert!(one != other && one != JOIN_TOKEN);
    let state =
        String::from_utf8_lossy(&std::fs::read(pool.file("usher.db")).unwrap()).into_owned();
    assert!(
        [
            read(&ids[0], "cmdline"),
            pool.gateway.process.output(),
            state
        ]
        .iter()
        .all(|text| !text.contains(one))
    );

    assert_eq!(
        Process::start(&format!("drain {} --admin {}", ids[0], pool.gateway.admin))
            .exit_code()
            .await,
        Some(0)
    );
    pool.gateway
        .process
        .says(&format!("{} is gone", ids[0]))
        .await;
    let place = format!(
        "--gateway {} --endpoint llm --engine {1} --listen {1}",
        pool.gateway.url,
        own_address()
    );
    Process::start(&format!("worker {place} --join-token {one}"))
        .fails_with("the join token is wrong")
        .await;
}

#[tokio::test]
async fn a_changed_definition_is_rolled_out_under_load() {
    let mut pool = Scaled::start(
        "min_workers = 1\nstop_on_exit = false",
        &noting("max_workers = 2"),
    )
    .await;
    pool.until_launches(&["ready"]).await;
    pool.gateway.process.signal(Signal::SIGTERM);
    assert_eq!(pool.gateway.process.exit_code().await, Some(0));
    pool.restart_with("MODEL = 'one'", "MODEL = 'two'").await;
    let is_done = async || {
        assert!(events(pool.chat(3).send().await.unwrap()).await.1);
        matches!(&pool.gateway.workers("engine").await[..], [only] if only["model"] == "two")
    };
    eventually("only the new one is left", is_done).await;
    assert_eq!(noted(&pool, 0).len(), 2);
}

#[tokio::test]
async fn workers_of_an_endpoint_that_has_left_the_config_are_stopped() {
    let mut pool = Scaled::start("min_workers = 1", &noting("max_workers = 1")).await;
    pool.until_launches(&["ready"]).await;
    let config = pool.gateway.process.read("gateway.toml");
    pool.restart_with(
        &config[config.find("name = 'llm'").unwrap()..],
        "name = 'other'",
    )
    .await;
    pool.until_nothing_is_left().await;
}

#[tokio::test]
async fn a_stopping_gateway_finishes_its_streams_and_then_stops_its_workers() {
    let mut pool = Scaled::start("", &noting("max_workers = 1")).await;
    let reply = pool.chat(200).send().await.unwrap();
    pool.gateway.process.signal(Signal::SIGTERM);
    let (events, is_whole) = events(reply).await;
    assert!(is_whole && events.len() >= 200);
    assert!(
        pool.gateway.process.exit_code().await == Some(0)
            && pool.is_gone(&format!("{}-", pool.group))
    );
}

#[tokio::test]
async fn a_renamed_group_takes_over_the_gpus_of_the_old_one() {
    let mut pool = Scaled::start("min_workers = 1", &noting("gpus = [0]")).await;
    pool.until_launches(&["ready"]).await;
    let (old, new) = (pool.group.clone(), format!("{}-new", pool.group));
    pool.restart_with(&old, &new).await;
    eventually("the new group runs", async || {
        pool.launches("group").await == [new.clone()]
    })
    .await;
    pool.until_launches(&["ready"]).await;
    assert_eq!(
        (noted(&pool, 1), pool.group_status("failed").await),
        (vec!["0".to_owned(); 2], json!(0))
    );
}

#[tokio::test]
async fn a_reload_resizes_the_pool_and_replaces_workers_only_if_their_group_has_changed() {
    let pool = Scaled::start(
        "min_workers = 1",
        &format!("{}\nmax_workers = 2", Provider::Process.keys("--speed 1")),
    )
    .await;
    pool.until_launches(&["ready"]).await;
    let first = pool.launches("id").await.remove(0);
    pool.gateway
        .reload_with("min_workers = 1", "min_workers = 2");
    pool.gateway.until_ready(2).await;
    pool.until_launches(&["ready"; 2]).await;
    assert!(pool.launches("id").await.contains(&first));

    pool.gateway.reload_with("'--speed', '1'", "'--speed', '2'");
    eventually("the first worker has been replaced", async || {
        pool.is_gone(&first)
    })
    .await;
    assert!(events(pool.chat(3).send().await.unwrap()).await.1);
}

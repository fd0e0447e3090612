//! What every provider has to do.

use super::*;

macro_rules! conforms {
    ($module:ident, $provider:expr $(, $ignored:meta)?) => {
        conforms!(@module $module, $provider, [$($ignored)?], a_spare_outlasts_a_restart_and_resumes);
    };
    (@module $module:ident, $provider:expr, $ignored:tt $(, $more:ident)?) => {
        mod $module {
            conforms!(@each $provider, $ignored, it_goes_from_zero_to_two_and_back_with_no_failed_request);
            conforms!(@each $provider, $ignored, a_restart_adopts_what_runs_and_cleans_up_the_rest);
            conforms!(@each $provider, $ignored, a_crash_shows_the_engines_last_output);
            $(conforms!(@each $provider, $ignored, $more);)?
        }
    };
    (@each $provider:expr, [$($ignored:meta)?], $test:ident) => {
        #[tokio::test]
        $(#[$ignored])?
        async fn $test() {
            super::$test($provider).await
        }
    };
}

conforms!(process, super::Provider::Process);
conforms!(hook, super::Provider::Hook);
conforms!(
    docker,
    super::Provider::Docker,
    ignore = "needs Docker and USHER_TEST_IMAGE"
);
// A pod cannot be a spare.
conforms!(@module kubernetes, super::Provider::Kubernetes, [ignore = "needs .ci/kubernetes"]);

async fn it_goes_from_zero_to_two_and_back_with_no_failed_request(provider: Provider) {
    let keys = format!(
        "{}\nmax_workers = 2\nslots = 2\nprice = 1.5",
        provider.keys("--startup 3s")
    );
    let pool = Scaled::start("idle_after = '3s'", &keys).await;
    assert!(pool.is_gone(&pool.group));
    let mut load = Process::start(&format!(
        "load {} --concurrency 6 --duration 10m --max-tokens 20 --json r.json",
        pool.gateway.as_target()
    ));
    let both_have_served = async || matches!(&pool.gateway.workers("completed").await[..], [a, b] if *a != 0 && *b != 0);
    eventually("two workers have served", both_have_served).await;
    assert_eq!(pool.gateway.endpoint().await["price_per_hour"], 3.0);
    load.signal(Signal::SIGINT);
    load.exit_code().await;
    let stage = serde_json::from_str::<Value>(&load.read("r.json")).unwrap()["stages"][0].take();
    assert!(
        stage["failed"] == 0 && stage["completed"].as_u64() > Some(1),
        "{}",
        stage["failures"]
    );

    pool.until_launches(&[]).await;
    assert!(pool.is_gone(&format!("{}-", pool.group)));
    assert_eq!(
        (
            pool.group_status("launched").await,
            pool.group_status("failed").await
        ),
        (json!(2), json!(0))
    );
    assert!(pool.group_status("start_seconds").await.as_f64() >= Some(3.0));
}

async fn a_restart_adopts_what_runs_and_cleans_up_the_rest(provider: Provider) {
    let keys = format!("{}\nmax_workers = 3", provider.keys(""));
    let mut pool = Scaled::start("min_workers = 2", &keys).await;
    pool.until_launches(&["ready"; 2]).await;
    let [kept, dead] = &pool.launches("id").await[..] else {
        unreachable!()
    };
    // The third is then a worker of this state that the state has no record of.
    std::fs::copy(pool.file("usher.db"), pool.file("backup.db")).unwrap();
    pool.restart_with("min_workers = 2", "min_workers = 3")
        .await;
    pool.until_launches(&["ready"; 3]).await;
    let stray = pool
        .launches("id")
        .await
        .into_iter()
        .find(|id| id != kept && id != dead)
        .unwrap();
    let neighbour = Scaled::named(pool.group.clone(), "min_workers = 1", &keys).await;
    neighbour.until_launches(&["ready"]).await;

    pool.gateway.process.kill();
    pool.kill(dead);
    pool.restart_with("min_workers = 3", "min_workers = 1")
        .await;
    pool.gateway.process.kill();
    ["usher.db-wal", "usher.db-shm"]
        .iter()
        .for_each(|name| drop(std::fs::remove_file(pool.file(name))));
    std::fs::rename(pool.file("backup.db"), pool.file("usher.db")).unwrap();
    pool.gateway.restart().await;
    eventually("only the live one is left", async || {
        pool.launches("id").await == [kept.clone()]
    })
    .await;
    assert!(events(pool.chat(3).send().await.unwrap()).await.1);
    assert!(pool.is_gone(dead) && pool.is_gone(&stray) && pool.group_status("launched").await == 0);

    pool.gateway.process.signal(Signal::SIGTERM);
    assert!(pool.gateway.process.exit_code().await == Some(0) && pool.is_gone(kept));
    assert!(
        neighbour.launches("state").await == ["ready"]
            && neighbour.group_status("launched").await == 1
    );
}

async fn a_crash_shows_the_engines_last_output(provider: Provider) {
    let mut pool = Scaled::start(
        "min_workers = 1",
        &format!("{}\nmax_workers = 3", provider.keys("--speed ludicrous")),
    )
    .await;
    pool.until_failure("last_output", "invalid value 'ludicrous'")
        .await;
    pool.gateway.process.says("pauses for 2 s").await;
    assert_refused(pool.gateway.ask(), 503, "`usher status` says why").await;
    pool.gateway.process.signal(Signal::SIGTERM);
    assert_eq!(pool.gateway.process.exit_code().await, Some(0));
    pool.until_nothing_is_left().await;
}

async fn a_spare_outlasts_a_restart_and_resumes(provider: Provider) {
    let keys = format!(
        "{}\nmax_workers = 2\nprice = 1\ncold_price = 0.25",
        provider.keys("")
    );
    let mut pool = Scaled::start("cold_workers = 1\nidle_after = '1s'", &keys).await;
    pool.until_launches(&["stopped"]).await;
    let spare = pool.launches("id").await;
    pool.gateway
        .until_metric(r#"usher_workers{endpoint="llm",state="stopped"} 1"#)
        .await;
    pool.gateway
        .until_metric(r#"usher_price_per_hour{endpoint="llm"} 0.25"#)
        .await;
    pool.gateway.restart().await;
    pool.until_launches(&["stopped"]).await;
    assert!(events(pool.chat(3).send().await.unwrap()).await.1);
    pool.until_launches(&["stopped"]).await;
    assert_eq!(
        (
            pool.launches("id").await,
            pool.group_status("launched").await
        ),
        (spare, json!(0))
    );
}

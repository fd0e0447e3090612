//! The conformance tests, which check what every provider has to do.
//!
//! Each scenario is a function that takes the provider. `provider_tests!` makes a test of it in a
//! module for each provider, such as `conformance::docker`, and the CI scripts select tests by
//! those module names.
//!
//! A launch is one worker that the gateway has ordered from a provider, and a group is the config's
//! description of one kind of such workers. The store is the gateway's database.

use super::*;

/// Defines a test that runs one scenario with one provider, and has any further attributes. For a
/// cloud, the test starts a mock.
macro_rules! provider_test {
    ($(#[$attribute:meta])* Cloud($cloud:literal), $scenario:ident) => {
        #[tokio::test]
        $(#[$attribute])*
        async fn $scenario() {
            let cloud = super::MockCloud::start($cloud);
            super::$scenario(super::Provider::Cloud(cloud.account)).await
        }
    };
    ($(#[$attribute:meta])* $provider:ident, $scenario:ident) => {
        #[tokio::test]
        $(#[$attribute])*
        async fn $scenario() {
            super::$scenario(super::Provider::$provider).await
        }
    };
}

/// Defines the tests of the scenarios that apply to every provider.
macro_rules! provider_tests {
    ($(#[$attribute:meta])* $provider:ident $(($cloud:literal))?) => {
        provider_test!(
            $(#[$attribute])* $provider $(($cloud))?,
            scales_from_zero_to_two_and_back_with_no_failed_request
        );
        provider_test!(
            $(#[$attribute])* $provider $(($cloud))?,
            a_restart_adopts_what_runs_and_cleans_up_the_rest
        );
        provider_test!(
            $(#[$attribute])* $provider $(($cloud))?,
            a_crash_shows_the_engines_last_output
        );
    };
}

mod process {
    provider_tests!(Process);
    provider_test!(Process, a_spare_outlasts_a_restart_and_resumes);
}

mod hook {
    provider_tests!(Hook);
    provider_test!(Hook, a_spare_outlasts_a_restart_and_resumes);
}

mod ssh {
    provider_tests!(
        #[ignore = "needs sshd"]
        Ssh
    );
    provider_test!(
        #[ignore = "needs sshd"]
        Ssh,
        a_spare_outlasts_a_restart_and_resumes
    );
}

mod docker {
    provider_tests!(
        #[ignore = "needs Docker and USHER_TEST_IMAGE"]
        Docker
    );
    provider_test!(
        #[ignore = "needs Docker and USHER_TEST_IMAGE"]
        Docker,
        a_spare_outlasts_a_restart_and_resumes
    );
}

// A pod cannot be suspended, so this provider has no spares.
mod kubernetes {
    provider_tests!(
        #[ignore = "needs .ci/kubernetes"]
        Kubernetes
    );
}

// A rented machine cannot be a spare either.
mod vast {
    provider_tests!(
        #[ignore = "needs Python with jsonschema, and curl"]
        Cloud("vast")
    );
}

mod runpod {
    provider_tests!(
        #[ignore = "needs Python with jsonschema, and curl"]
        Cloud("runpod")
    );
}

async fn scales_from_zero_to_two_and_back_with_no_failed_request(provider: Provider) {
    let mut group_toml = provider.group_toml("--startup 3s") + "\nmax_workers = 2\nslots = 2";
    if !matches!(provider, Provider::Cloud(_)) {
        group_toml += "\nprice = 1.5";
    }
    let pool = ScaledPool::start("idle_after = '3s'", &group_toml).await;
    assert!(pool.is_gone(&pool.group));
    let mut tester = Process::start(&format!(
        "load {} --concurrency 6 --duration 10m --max-tokens 20 --json r.json",
        pool.gateway.load_flags()
    ));
    let both_have_served = async || {
        let completed = pool.gateway.worker_fields("completed").await;
        completed.len() == 2 && completed.iter().all(|count| *count != 0)
    };
    eventually("two workers have served", both_have_served).await;
    let true_price = match provider {
        Provider::Cloud(account) => account.machines().iter().map(|(_, price)| price).sum(),
        _ => 3.0,
    };
    let price = pool.gateway.endpoint_status().await["price_per_hour"].as_f64();
    assert!((price.unwrap() - true_price).abs() < 1e-6, "{price:?}");
    tester.signal(Signal::SIGINT);
    tester.exit_code().await;
    let stage = first_stage(&tester, "r.json");
    assert!(
        stage["failed"] == 0 && stage["completed"].as_u64() > Some(1),
        "{}",
        stage["failures"]
    );

    pool.wait_for_launches(&[]).await;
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

/// The gateway restarts on an old backup of its store, and finds four workers:
///
/// - `kept` is in the store and runs, so it is adopted.
/// - `dead` is in the store but has been killed, so it is cleaned up.
/// - `stray` runs but was launched after the backup, so it is stopped.
/// - The worker of `neighbour` has the same group name but another store, so it is left alone.
async fn a_restart_adopts_what_runs_and_cleans_up_the_rest(provider: Provider) {
    let group_toml = format!("{}\nmax_workers = 3", provider.group_toml(""));
    let mut pool = ScaledPool::start("min_workers = 2", &group_toml).await;
    pool.wait_for_launches(&["ready"; 2]).await;
    let [kept, dead] = &pool.launch_fields("id").await[..] else {
        unreachable!()
    };
    // The backup is made before the third launch, so it has no record of that worker.
    std::fs::copy(pool.path_of("usher.db"), pool.path_of("backup.db")).unwrap();
    pool.restart_with("min_workers = 2", "min_workers = 3")
        .await;
    pool.wait_for_launches(&["ready"; 3]).await;
    let stray = pool
        .launch_fields("id")
        .await
        .into_iter()
        .find(|id| id != kept && id != dead)
        .unwrap();
    let neighbour =
        ScaledPool::start_named(pool.group.clone(), "min_workers = 1", &group_toml).await;
    neighbour.wait_for_launches(&["ready"]).await;

    pool.gateway.process.kill();
    pool.kill_launches(dead);
    // This restart only rewrites the config. The gateway is then killed again, and its store and
    // SQLite's write-ahead log give way to the backup.
    pool.restart_with("min_workers = 3", "min_workers = 1")
        .await;
    pool.gateway.process.kill();
    for name in ["usher.db-wal", "usher.db-shm"] {
        let _ = std::fs::remove_file(pool.path_of(name));
    }
    std::fs::rename(pool.path_of("backup.db"), pool.path_of("usher.db")).unwrap();
    pool.gateway.restart().await;
    eventually("only the adopted launch is left", async || {
        pool.launch_fields("id").await == [kept.clone()]
    })
    .await;
    assert!(
        read_stream(pool.stream_request(3).send().await.unwrap())
            .await
            .ended_cleanly
    );
    assert!(pool.is_gone(dead) && pool.is_gone(&stray) && pool.group_status("launched").await == 0);

    pool.gateway.process.signal(Signal::SIGTERM);
    assert!(pool.gateway.process.exit_code().await == Some(0) && pool.is_gone(kept));
    assert!(
        neighbour.launch_fields("state").await == ["ready"]
            && neighbour.group_status("launched").await == 1
    );
}

async fn a_crash_shows_the_engines_last_output(provider: Provider) {
    let mut pool = ScaledPool::start(
        "min_workers = 1",
        &format!(
            "{}\nmax_workers = 3",
            provider.group_toml("--speed ludicrous")
        ),
    )
    .await;
    pool.wait_for_failure("last_output", "invalid value 'ludicrous'")
        .await;
    let kept_log = format!("usher.db.logs/{}.failed", pool.group);
    eventually("the log is kept", async || {
        pool.gateway
            .process
            .read_file(&kept_log)
            .contains("ludicrous")
    })
    .await;
    pool.gateway.process.wait_for_output("pauses for 2 s").await;
    assert_refused(
        pool.gateway.ticket_request(),
        503,
        "`usher status` says why",
    )
    .await;
    pool.gateway.process.signal(Signal::SIGTERM);
    assert_eq!(pool.gateway.process.exit_code().await, Some(0));
    pool.wait_until_all_gone().await;
}

/// A spare is a suspended launch, whose state is `stopped`. A request resumes it, and no new worker
/// is launched.
async fn a_spare_outlasts_a_restart_and_resumes(provider: Provider) {
    let group_toml = format!(
        "{}\nmax_workers = 2\nprice = 1\ncold_price = 0.25",
        provider.group_toml("")
    );
    let mut pool = ScaledPool::start("cold_workers = 1\nidle_after = '1s'", &group_toml).await;
    pool.wait_for_launches(&["stopped"]).await;
    let spare = pool.launch_fields("id").await;
    pool.gateway
        .wait_for_metric(r#"usher_workers{endpoint="llm",state="stopped"} 1"#)
        .await;
    pool.gateway
        .wait_for_metric(r#"usher_price_per_hour{endpoint="llm"} 0.25"#)
        .await;
    pool.gateway.restart().await;
    pool.wait_for_launches(&["stopped"]).await;
    assert!(
        read_stream(pool.stream_request(3).send().await.unwrap())
            .await
            .ended_cleanly
    );
    pool.wait_for_launches(&["stopped"]).await;
    assert_eq!(
        (
            pool.launch_fields("id").await,
            pool.group_status("launched").await
        ),
        (spare, json!(0))
    );
}

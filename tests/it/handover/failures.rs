//! A handover that fails changes nothing, and one that cannot work is refused.

use sqlx::{Connection, SqliteConnection};

use super::*;

impl Service {
    /// Sends SIGUSR2, and waits until the status has a new error with this text.
    async fn fail_to_hand_over(&self, reason: &str) {
        let failures = || self.process.output().matches("no handover, and").count();
        let earlier = failures();
        self.signal(Signal::SIGUSR2);
        eventually("the handover has failed", async || failures() > earlier).await;
        let error = self.status_field("handover_error").await;
        assert!(error.as_str().unwrap().contains(reason), "{error}");
        eventually("the new process has gone", async || {
            self.processes_with("serve") == [self.main_pid]
        })
        .await;
    }

    async fn open_state(&self) -> SqliteConnection {
        let url = format!("sqlite://{}", self.path_of("usher.db").display());
        SqliteConnection::connect(&url).await.unwrap()
    }

    /// Makes the state look as if this release had one more migration to run.
    async fn undo_a_migration(&self) {
        let undo = "DELETE FROM additive_migrations WHERE version = 7; DROP TABLE billing_marks";
        sqlx::raw_sql(undo)
            .execute(&mut self.open_state().await)
            .await
            .unwrap();
    }

    async fn is_migrated(&self) -> bool {
        let select = sqlx::query("SELECT name FROM sqlite_master WHERE name = 'billing_marks'");
        select
            .fetch_optional(&mut self.open_state().await)
            .await
            .unwrap()
            .is_some()
    }

    fn edit_config(&self, old: &str, new: &str) {
        let config = self.process.read_file("gateway.toml");
        assert!(config.contains(old));
        std::fs::write(self.path_of("gateway.toml"), config.replacen(old, new, 1)).unwrap();
    }
}

#[tokio::test]
async fn a_process_that_cannot_start_changes_nothing_and_a_later_one_migrates_the_state() {
    let engine = Engine::start(MANY_SLOTS).await;
    let mut service = Service::start(&worker_toml(&engine)).await;
    service.wait_for_ready(1).await;
    service.undo_a_migration().await;
    engine.pause().await;
    let stream = spawn_stream(service.stream_request(3));
    engine.wait_for_stat("open", 1).await;

    service.replace_executable("exit 3");
    service.fail_to_hand_over("exit status: 3").await;
    std::fs::remove_file(service.path_of(EXECUTABLE_FILE)).unwrap();
    service.fail_to_hand_over("cannot run").await;
    service.restore_executable();

    for (old, new, reason) in [
        ("[[keys]]", "nonsense = 1\n[[keys]]", "nonsense"),
        (
            "[[keys]]",
            "state = 'other.db'\n[[keys]]",
            "state cannot change",
        ),
        (
            "[[keys]]",
            "[tls]\ncert = 'no.pem'\nkey = 'no.pem'\n[[keys]]",
            "no.pem",
        ),
        (
            "listen = '",
            "listen = '127.0.0.1:0' # ",
            "listen cannot change",
        ),
    ] {
        service.edit_config(old, new);
        service.fail_to_hand_over(reason).await;
        service.edit_config(new, old);
    }
    let mut state = service.open_state().await;
    let obstacle = sqlx::raw_sql("CREATE VIEW Billing_Marks AS SELECT 1");
    obstacle.execute(&mut state).await.unwrap();
    service.fail_to_hand_over("the new process has ended").await;
    assert!(service.process.output().contains("already exists"));
    sqlx::raw_sql("DROP VIEW Billing_Marks")
        .execute(&mut state)
        .await
        .unwrap();
    let mut second = service.start_another();
    second.assert_fails_with("already in use").await;
    assert!(!service.is_migrated().await);

    let old = service.hand_over().await;
    assert!(service.is_migrated().await);
    assert_eq!(service.status_field("handover_error").await, Value::Null);
    engine.resume().await;
    assert_whole(&stream.await.unwrap(), 3);
    service.wait_for_exit(old).await;
    service.wait_for_bill(1, 3).await;
    assert_eq!(service.gateway.process.exit_code().await, Some(0));
}

#[tokio::test]
async fn a_script_that_hangs_is_killed_with_its_children() {
    let mut service = Service::start("").await;
    service.replace_executable("(sleep 600; true); true");
    service
        .fail_to_hand_over("has not asked to take over within 10s")
        .await;
    eventually("it is killed", async || {
        service.processes_with("sleep").is_empty()
    })
    .await;
    service.restore_executable();
    service.hand_over().await;
}

/// Starts a gateway with a launched worker and a frozen bare engine, and begins a handover. The new
/// process then waits for that engine's probe, with the ports and the state's lock in its hands.
async fn stuck_halfway() -> (Service, Engine, Pid) {
    let engine = Engine::start("").await;
    let tables = format!(
        "probe_interval = '1m'\n{}{}",
        worker_toml(&engine),
        group_toml("127.0.0.1:{port}", "")
    );
    let service = Service::start(&tables).await;
    service.wait_for_ready(2).await;
    engine.process.signal(Signal::SIGSTOP);
    service.signal(Signal::SIGUSR2);
    service.process.wait_for_output("probing the engines").await;
    let mut gateways = service.processes_with("serve");
    gateways.retain(|pid| *pid != service.main_pid);
    (service, engine, gateways[0])
}

#[tokio::test]
async fn a_successor_that_dies_halfway_leaves_the_old_process_in_charge_of_its_workers() {
    let (service, engine, successor) = stuck_halfway().await;
    kill(successor, Signal::SIGKILL).unwrap();
    engine.process.signal(Signal::SIGCONT);
    service.process.wait_for_output("no handover, and").await;
    assert_eq!(status_of(service.completion_request(API_KEY, 2)).await, 200);
    service.wait_for_bill(1, 2).await;

    service.signal(Signal::SIGTERM);
    service.wait_for_exit(service.main_pid).await;
    assert_eq!(service.processes_with("engine"), []);
}

#[tokio::test]
async fn sigterm_halfway_stops_both_processes_and_the_workers() {
    let (service, _engine, _) = stuck_halfway().await;
    service.signal(Signal::SIGTERM);
    eventually("nothing is left", async || {
        processes_in(service.process.folder.path()).is_empty()
    })
    .await;
}

#[tokio::test]
async fn a_successor_goes_on_alone_if_the_old_process_dies_halfway() {
    let (mut service, engine, successor) = stuck_halfway().await;
    let launched = service.processes_with("engine");
    service.gateway.process.kill();
    engine.process.signal(Signal::SIGCONT);
    service.wait_for_new_main_process().await;
    assert_eq!(service.main_pid, successor);
    service.wait_for_ready(2).await;
    assert_eq!(service.processes_with("engine"), launched);
    service.hand_over().await;
}

#[tokio::test]
async fn the_old_process_finishes_its_queue_and_saves_its_usage_if_its_successor_dies() {
    let engine = Engine::start("--slots 1").await;
    let mut service = Service::start(&worker_toml(&engine)).await;
    service.wait_for_ready(1).await;
    engine.pause().await;
    let streams = [0; 3].map(|_| spawn_stream(service.stream_request(4)));
    eventually("two requests wait", async || {
        service.endpoint_status().await["queue_depth"] == 2
    })
    .await;
    let old = service.hand_over().await;

    kill(old, Signal::SIGUSR2).unwrap();
    service
        .process
        .wait_for_output("has already handed over")
        .await;
    service.signal(Signal::SIGKILL);
    engine.resume().await;
    for stream in streams {
        assert_whole(&stream.await.unwrap(), 4);
    }
    service.wait_for_exit(old).await;
    service.gateway.restart().await;
    service.wait_for_bill(3, 12).await;
}

#[tokio::test]
async fn a_service_whose_main_process_cannot_change_refuses() {
    let mut service = Service::start("").await;
    service.replace_executable(&format!(
        "unset NOTIFY_SOCKET; SYSTEMD_EXEC_PID=$$ exec {USHER} \"$@\""
    ));
    service.gateway.restart().await;
    service.main_pid = service.process.pid();
    service.fail_to_hand_over("Type=notify").await;
}

#[tokio::test]
async fn a_script_at_the_path_starts_every_later_process() {
    let mut service = Service::start("").await;
    service.replace_executable(&format!(
        "echo ran >> runs; exec {USHER} \"$@\" --threads 1"
    ));
    service.hand_over().await;
    service.hand_over().await;
    assert_eq!(service.process.read_file("runs"), "ran\nran\n");
    let output = service.process.output();
    let line = output.lines().find(|line| line.contains("handed over;"));
    assert!(line.unwrap().contains(env!("CARGO_PKG_VERSION")));

    let pid = service.main_pid.as_raw();
    eventually("the status names the new process", async || {
        service.status_field("pid").await == pid
    })
    .await;
    let status = service.run_command("status").await;
    assert!(status.contains(&format!("process id is {pid}")), "{status}");
}

#[tokio::test]
async fn a_drain_and_usage_that_the_state_has_not_taken_outlast_a_handover() {
    let engine = Engine::start("").await;
    let mut service = Service::start(&worker_toml(&engine)).await;
    service.wait_for_ready(1).await;
    let mut state = service.open_state().await;
    let refuse = "CREATE TRIGGER no_drain BEFORE INSERT ON drain_marks \
                  BEGIN SELECT RAISE(FAIL, 'the disk is full'); END; \
                  CREATE TRIGGER no_usage BEFORE INSERT ON key_usage \
                  BEGIN SELECT RAISE(FAIL, 'the disk is full'); END";
    sqlx::raw_sql(refuse).execute(&mut state).await.unwrap();
    assert_eq!(status_of(service.completion_request(API_KEY, 3)).await, 200);
    service.run_command("drain llm-1").await;

    let old = service.hand_over().await;
    service.process.wait_for_output("waits for the state").await;
    assert_eq!(service.worker_fields("drained").await, [true]);

    let allow = sqlx::raw_sql("DROP TRIGGER no_drain; DROP TRIGGER no_usage");
    allow.execute(&mut state).await.unwrap();
    service.wait_for_exit(old).await;
    assert_eq!(service.usage().await[0]["completion_tokens"], 3);
    eventually("the drain is saved", async || {
        let select = sqlx::query("SELECT worker FROM drain_marks");
        let mut state = service.open_state().await;
        select.fetch_optional(&mut state).await.unwrap().is_some()
    })
    .await;
}

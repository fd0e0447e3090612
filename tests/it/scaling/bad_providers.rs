//! Tests of providers that hang, fail or print nonsense.
//!
//! A launch is one worker that the gateway has ordered from a provider, and a group is the config's
//! description of one kind of such workers. A hook is a command of the `hook` provider. A bare
//! engine is a worker with no sidecar.

use super::*;

/// Kills the hung hooks that a killed gateway has left behind. `pids` has one process id on each
/// line, and an id that has passed to another command is left alone.
fn kill_sleeping_hooks(pids: &str) {
    for pid in pids.lines() {
        let command_line = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        if command_line == b"sleep\x00600\0" {
            let _ = kill(Pid::from_raw(pid.parse().unwrap()), Signal::SIGKILL);
        }
    }
}

/// All three hooks run the same broken script, and a bare engine serves requests meanwhile.
#[tokio::test]
async fn a_broken_hook_neither_blocks_routing_nor_causes_repeated_launches() {
    let engine = Engine::start("").await;
    let cases = [
        ("echo $$ >> pids; exec sleep 600", "call_timeout"),
        (
            "echo quota exceeded >&2; exit 4",
            "exit status: 4): quota exceeded",
        ),
        ("cat; echo '<html>'", "must print a JSON"),
        (r#"echo '[\"i-0abc\", 1]'"#, "must print a JSON"),
        ("head -c 30000000 /dev/zero", "must print a JSON"),
        ("cat >&2; exit 1", "\"USHER_JOIN_TOKEN\":\"[secret]\""),
    ];
    for (script, message) in cases {
        let hook = |name| format!("{name} = ['sh', '-c', \"echo {name} >> calls; {script}\"]\n");
        let hooks = ["start", "stop", "list"].map(hook).concat();
        let timeout = if message == "call_timeout" {
            "500ms"
        } else {
            "1m"
        };
        let bare_engine_toml = format!("[[endpoints.workers]]\nurl = '{}'", engine.url);
        let group_toml = format!(
            "provider = 'hook'\n\
             max_workers = 50\n\
             call_timeout = '{timeout}'\n\
             {hooks}{bare_engine_toml}"
        );
        let mut pool = ScaledPool::start("min_workers = 1", &group_toml).await;
        pool.gateway.wait_for_ready(1).await;
        assert!(
            read_stream(pool.stream_request(3).send().await.unwrap())
                .await
                .ended_cleanly
        );
        pool.wait_for_failure("last_failure", message).await;
        // A failed start may still have made a machine, so the launch counts until it is known to
        // be gone. No second start is therefore made for `min_workers = 1`.
        pool.gateway
            .process
            .wait_for_output("is tried again in 2s")
            .await;
        assert_eq!(
            pool.gateway
                .process
                .read_file("calls")
                .matches("start")
                .count(),
            1
        );
        // Every launch's join token starts with `usher-launch-`, and none may be logged.
        assert!(
            pool.group_status("list_error").await.is_string()
                && !pool.gateway.process.output().contains("usher-launch-")
        );
        if let Some(first_pid) = pool.gateway.process.read_file("pids").lines().next() {
            eventually("the hung hook is killed", async || {
                !std::path::Path::new("/proc").join(first_pid).exists()
            })
            .await;
            pool.gateway.process.kill();
            kill_sleeping_hooks(&pool.gateway.process.read_file("pids"));
        }
    }
}

/// The broken group is cheaper, so it is tried first. The budget covers the working group's worker
/// only if the failed launch no longer counts against it.
#[tokio::test]
async fn a_group_that_cannot_start_is_skipped_even_on_a_tight_budget() {
    let sold_out = r#"['echo', '{"error": "sold out"}']"#;
    for (group_toml, message) in [
        (
            format!("provider = 'hook'\nstart = {sold_out}\nstop = ['false']\nlist = ['false']"),
            "the start hook says: sold out",
        ),
        (
            "provider = 'docker'\nimage = 'none'\nsocket = 'absent.sock'".into(),
            "no Docker answers at absent.sock",
        ),
        (
            "provider = 'process'\ncommand = ['no-such-engine']".into(),
            "cannot run `no-such-engine`",
        ),
    ] {
        let group = format!("t{}-fallback", std::process::id());
        let broken =
            format!("price = 2\n[[endpoints.groups]]\nname = 'broken'\nprice = 1\n{group_toml}");
        let mut pool = ScaledPool::start_named(
            group,
            "max_price_per_hour = 2",
            &format!("{}\n{broken}", Provider::Process.group_toml("")),
        )
        .await;
        // No container is ever made, so the clean-up must not need Docker.
        pool.uses_docker = false;
        assert!(
            read_stream(pool.stream_request(3).send().await.unwrap())
                .await
                .ended_cleanly
        );
        assert!(
            pool.scaling_status().await["groups"][1]["last_failure"]
                .as_str()
                .unwrap()
                .contains(message)
        );
    }
}

/// Starts a gateway on a cloud whose machines are the files in the folder `machines`. `start` and
/// `stop` are shell commands, in which `$id` is the launch's id. The `list` hook tells the truth.
async fn start_file_cloud(scaling_toml: &str, start: &str, stop: &str) -> ScaledPool {
    let list = r#"ls | sed 's/.*/{"id":"&"}/' | paste -sd, | sed 's/.*/[&]/'"#;
    let hook = |name: &str, command: &str| {
        let script = format!(
            r#"id=$(cut -d'"' -f4); echo {name} >> calls; mkdir -p machines; cd machines; {command}"#
        );
        format!("{name} = ['sh', '-c', {}]\n", json!(script))
    };
    let hooks = [hook("start", start), hook("stop", stop), hook("list", list)].concat();
    let group_toml = format!("provider = 'hook'\nprice = 2\ncommand = ['engine']\n{hooks}");
    let pool = ScaledPool::start(scaling_toml, &group_toml).await;
    eventually("a start has begun", async || {
        count_calls(&pool, "start") > 0
    })
    .await;
    pool
}

fn count_calls(pool: &ScaledPool, hook: &str) -> usize {
    let calls = pool.gateway.process.read_file("calls");
    calls.matches(hook).count()
}

fn count_machines(pool: &ScaledPool) -> usize {
    std::fs::read_dir(pool.path_of("machines")).unwrap().count()
}

/// The start goes on until the test creates the file `go`, or removes the gateway's folder.
#[tokio::test]
async fn neither_a_reload_nor_a_shutdown_cuts_a_start_or_strands_its_machine() {
    let start = "while [ -e ../calls -a ! -e ../go ]; do sleep 0.05; done; \
                 touch $id; echo made >> ../calls";
    let mut pool = start_file_cloud("min_workers = 1\nmax_workers = 1", start, "rm -f $id").await;
    pool.gateway.reload_with("price = 2", "price = 3");
    eventually("the reload has taken effect", async || {
        pool.group_status("price").await == 3.0
    })
    .await;
    pool.gateway.process.signal(Signal::SIGTERM);
    pool.gateway
        .process
        .wait_for_output("stopping every worker")
        .await;

    std::fs::write(pool.path_of("go"), "").unwrap();
    assert_eq!(pool.gateway.process.exit_code().await, Some(0));
    assert_eq!(
        ["start", "made"].map(|hook| count_calls(&pool, hook)),
        [1, 1]
    );
    assert_eq!(count_machines(&pool), 0);
}

#[tokio::test]
async fn a_machine_that_is_listed_after_its_stop_counts_against_the_budget() {
    let scaling_toml = "min_workers = 1\nmax_price_per_hour = 2";
    let stop = "if [ -e ../honest ]; then rm -f $id; fi";
    let pool = start_file_cloud(scaling_toml, "touch $id; exit 1", stop).await;
    let warning = "tried again in 2s: its provider reported success, but still lists it";
    pool.gateway.process.wait_for_output(warning).await;
    assert_eq!((count_calls(&pool, "start"), count_machines(&pool)), (1, 1));
    assert_eq!(pool.scaling_status().await["price_per_hour"], 2.0);

    std::fs::write(pool.path_of("honest"), "").unwrap();
    eventually("another start is made", async || {
        count_calls(&pool, "start") > 1
    })
    .await;
}

//! Providers that hang, fail or print nonsense.

use super::*;

#[tokio::test]
async fn a_broken_hook_neither_blocks_routing_nor_causes_a_storm() {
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
    for (script, words) in cases {
        let hook = |name| format!("{name} = ['sh', '-c', \"echo {name} >> calls; {script}\"]\n");
        let hooks = ["start", "stop", "list"].map(hook).concat();
        let timeout = if words == "call_timeout" {
            "500ms"
        } else {
            "1m"
        };
        let bare = format!("[[endpoints.workers]]\nurl = '{}'", engine.url);
        let keys = format!(
            "provider = 'hook'\nmax_workers = 50\ncall_timeout = '{timeout}'\n{hooks}{bare}"
        );
        let pool = Scaled::start("min_workers = 1", &keys).await;
        pool.gateway.until_ready(1).await;
        assert!(events(pool.chat(3).send().await.unwrap()).await.1);
        pool.until_failure("last_failure", words).await;
        // What it may have made counts until it is known to be gone.
        pool.gateway.process.says("is tried again in 2s").await;
        assert_eq!(
            pool.gateway.process.read("calls").matches("start").count(),
            1
        );
        assert!(
            pool.group_status("list_error").await.is_string()
                && !pool.gateway.process.output().contains("usher-launch-")
        );
        if let Some(first) = pool.gateway.process.read("pids").lines().next() {
            eventually("the hung hook is killed", async || {
                !std::path::Path::new("/proc").join(first).exists()
            })
            .await;
            let mut pool = pool;
            pool.gateway.process.kill();
            let sleeps = |pid: &&str| {
                std::fs::read(format!("/proc/{pid}/cmdline"))
                    .is_ok_and(|line| line == b"sleep\x00600\0")
            };
            pool.gateway
                .process
                .read("pids")
                .lines()
                .filter(sleeps)
                .for_each(|pid| _ = kill(Pid::from_raw(pid.parse().unwrap()), Signal::SIGKILL));
        }
    }
}

#[tokio::test]
async fn a_group_that_cannot_start_is_passed_over_even_on_a_tight_budget() {
    let sold_out = r#"['echo', '{"error": "sold out"}']"#;
    for (keys, words) in [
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
        let broken = format!("price = 2\n[[endpoints.groups]]\nname = 'broken'\nprice = 1\n{keys}");
        let mut pool = Scaled::named(
            group,
            "max_price_per_hour = 2",
            &format!("{}\n{broken}", Provider::Process.keys("")),
        )
        .await;
        pool.uses_docker = false;
        assert!(events(pool.chat(3).send().await.unwrap()).await.1);
        assert!(
            pool.scaling().await["groups"][1]["last_failure"]
                .as_str()
                .unwrap()
                .contains(words)
        );
    }
}

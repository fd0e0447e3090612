//! The commands that a newcomer runs first.

use crate::support::*;

fn addresses() -> String {
    format!(
        "--listen {} --admin-listen {}",
        own_address(),
        own_address()
    )
}

#[tokio::test]
async fn the_demo_grows_shrinks_and_leaves_nothing_behind() {
    let mut demo = Process::start(&format!("demo --exit {}", addresses()));
    assert_eq!(demo.exit_code().await, Some(0));
    for words in [
        " 0 failed, in ",
        "first token",
        "fast-",
        "medium-",
        "slow-",
        "3 of 3 workers ready",
        "extra-",
        "releasing extra-",
    ] {
        assert!(demo.output().contains(words), "{words}");
    }
    assert_eq!(
        demo.folder.path().read_dir().unwrap().count(),
        1,
        "only the test's own output file"
    );
}

#[tokio::test]
async fn serve_needs_no_config_and_prints_a_key_that_works() {
    let (engine, listen, admin) = (
        Engine::start("--api openai --model tiny").await,
        own_address(),
        own_address(),
    );
    let gateway = Process::start(&format!(
        "serve --worker {} --listen {listen} --admin-listen {admin}",
        engine.url
    ));
    gateway.says("/metrics").await;
    let key = gateway
        .output()
        .lines()
        .find_map(|line| line.strip_prefix("API key: ").map(String::from))
        .unwrap();
    assert!(gateway.output().contains(&format!(
        "curl -s http://{listen}/route/ -H \"Authorization: Bearer {key}\""
    )));

    gateway.says("is ready").await;
    let (_, stages) = load(&format!(
        "--gateway {listen} --endpoint default --api-key {key} --requests 2 --max-tokens 2"
    ))
    .await;
    assert_eq!(stages[0]["completed"], 2);

    let mut status = Process::start(&format!("status --admin {admin}"));
    assert_eq!(status.exit_code().await, Some(0));
    assert!(
        status.output().contains("1 of 1 workers ready") && status.output().contains("openai tiny")
    );
}

#[tokio::test]
async fn check_points_at_the_line() {
    let check = |text| Process::start_with(["check", "my.toml"], &[("my.toml", text)]);
    let mut good = check("[[endpoints]]\nname = 'a'");
    assert_eq!(good.exit_code().await, Some(0));
    assert!(
        good.output()
            .contains("warning: no key in the config may use endpoint `a`")
    );
    check("[[endpoints]]\nname = 'a'\npolcy = 1")
        .fails_with("my.toml:3:1: unknown key `polcy`; did you mean `policy`?")
        .await;
    Process::start("check absent.toml")
        .fails_with("cannot read the config file absent.toml")
        .await;
}

#[tokio::test]
async fn everyday_mistakes_get_one_sentence() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (taken, free) = (taken.local_addr().unwrap(), own_address());
    let sidecar = format!("worker --gateway {free} --engine {free} --endpoint e --join-token t");
    for command in ["serve", "demo", "engine", &sidecar] {
        Process::start(&format!("{command} --listen {taken}"))
            .fails_with(&format!("{taken} is already in use"))
            .await;
    }
    Process::start("serve --admin-listen 0.0.0.0:0")
        .fails_with("needs a token")
        .await;
    Process::start("serve --state absent/usher.db")
        .fails_with("cannot use absent/usher.db")
        .await;
    Process::start(&format!("status --admin {free}"))
        .fails_with("start `usher serve`")
        .await;

    let mut with_password = Process::start("load --url http://me:hunter2@127.0.0.1");
    assert_eq!(with_password.exit_code().await, Some(2));
    assert!(!with_password.output().contains("hunter2"));
}

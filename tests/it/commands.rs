//! Tests of the commands that a newcomer runs first (`demo`, `serve`, `check`, `status` and
//! `completions`), and of their error messages.

use crate::support::*;

/// Returns flags that give a gateway unused public and admin addresses.
fn listen_flags() -> String {
    format!(
        "--listen {} --admin-listen {}",
        unique_address(),
        unique_address()
    )
}

#[tokio::test]
async fn the_demo_scales_up_and_down_and_leaves_no_files() {
    let mut demo = Process::start(&format!("demo --exit {}", listen_flags()));
    assert_eq!(demo.exit_code().await, Some(0));
    for expected in [
        " 0 failed, in ",
        "first token",
        "fast-",
        "medium-",
        "slow-",
        "3 of 3 workers ready",
        "extra-",
        "releasing extra-",
    ] {
        assert!(demo.output().contains(expected), "{expected}");
    }
    assert_eq!(
        demo.folder.path().read_dir().unwrap().count(),
        1,
        "only the test's own output file"
    );
}

#[tokio::test]
async fn serve_needs_no_config_and_prints_a_key_that_works() {
    let engine = Engine::start("--api openai --model tiny").await;
    let listen = unique_address();
    let admin = unique_address();
    let gateway = Process::start(&format!(
        "serve --worker {} --listen {listen} --admin-listen {admin}",
        engine.url
    ));
    gateway.wait_for_output("/metrics").await;
    let key = gateway
        .output()
        .lines()
        .find_map(|line| line.strip_prefix("API key: ").map(String::from))
        .unwrap();
    assert!(gateway.output().contains(&format!(
        "curl -s http://{listen}/route/ -H \"Authorization: Bearer {key}\""
    )));

    gateway.wait_for_output("is ready").await;
    let (_, stages) = run_load(&format!(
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
async fn check_warns_and_names_the_line_of_an_error() {
    let check = |text| Process::start_with_files(["check", "my.toml"], &[("my.toml", text)]);
    let mut good = check("[[endpoints]]\nname = 'a'");
    assert_eq!(good.exit_code().await, Some(0));
    assert!(
        good.output()
            .contains("warning: no key in the config may use endpoint `a`")
    );
    check("[[endpoints]]\nname = 'a'\npolcy = 1")
        .assert_fails_with("my.toml:3:1: unknown key `polcy`; did you mean `policy`?")
        .await;
    Process::start("check absent.toml")
        .assert_fails_with("cannot read the config file absent.toml")
        .await;
}

#[tokio::test]
async fn common_mistakes_get_an_error_that_names_the_cause() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = listener.local_addr().unwrap();
    let free = unique_address();
    let sidecar_command =
        format!("worker --gateway {free} --engine {free} --endpoint e --join-token t");
    for command in ["serve", "demo", "engine", &sidecar_command] {
        Process::start(&format!("{command} --listen {taken}"))
            .assert_fails_with(&format!("{taken} is already in use"))
            .await;
    }
    Process::start("serve --admin-listen 0.0.0.0:0")
        .assert_fails_with("needs a token")
        .await;
    Process::start("serve --state absent/usher.db")
        .assert_fails_with("cannot use absent/usher.db")
        .await;
    Process::start(&format!("status --admin {free}"))
        .assert_fails_with("start `usher serve`")
        .await;

    // A URL with a password is a usage error (code 2), and the error must not repeat the password.
    let mut with_password = Process::start("load --url http://me:hunter2@127.0.0.1");
    assert_eq!(with_password.exit_code().await, Some(2));
    assert!(!with_password.output().contains("hunter2"));
}

#[tokio::test]
async fn shell_completions_include_subcommands_and_flags() {
    let mut bash = Process::start("completions bash");
    assert_eq!(bash.exit_code().await, Some(0));
    assert!(
        ["rotate-signing-key", "--admin-listen"]
            .iter()
            .all(|word| bash.output().contains(word))
    );
}

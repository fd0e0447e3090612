//! Keys that are made while the gateway runs, their usage, and the state that keeps them.

use std::collections::HashMap;

use nix::sys::signal::Signal;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use reqwest::RequestBuilder;
use sqlx::{Connection, SqliteConnection};

use crate::support::*;

impl Gateway {
    async fn new_key(&self, arguments: &str) -> String {
        self.operate(&format!("keys create {arguments}"))
            .await
            .lines()
            .last()
            .unwrap()
            .into()
    }

    fn complete(&self, key: &str, tokens: u32) -> RequestBuilder {
        let body = json!({"model": "llm", "prompt": "one two three", "max_tokens": tokens});
        HTTP.post(format!("{}/v1/completions", self.url))
            .bearer_auth(key)
            .json(&body)
    }

    async fn keys(&self) -> Vec<Value> {
        serde_json::from_value(get_json(format!("{}/api/keys", self.admin)).await).unwrap()
    }

    async fn usage(&self) -> Value {
        get_json(format!("{}/api/usage", self.admin)).await
    }
}

#[tokio::test]
async fn a_key_is_created_scoped_limited_expired_and_revoked_while_running() {
    let engine = Engine::start("").await;
    let mut gateway = Gateway::start(&format!(
        "workers = [{{ url = '{}' }}]\n[[endpoints]]\nname = 'other'",
        engine.url
    ))
    .await;
    let secret = gateway.new_key("team/a --endpoint other").await;
    assert_refused(gateway.complete(&secret, 1), 403, "may not use").await;
    gateway
        .operate("keys update team/a --all-endpoints --requests-per-minute 1")
        .await;
    assert_eq!(status_of(gateway.complete(&secret, 1)).await, 200);
    gateway.new_key("another").await;
    assert_refused(
        gateway.complete(&secret, 1),
        429,
        "requests_per_minute of 1",
    )
    .await;

    gateway
        .operate("keys update team/a --requests-per-minute none --expires now")
        .await;
    assert_refused(gateway.complete(&secret, 1), 401, "has expired").await;
    gateway.operate("keys update team/a --expires 30d").await;
    let seen = gateway.process.output() + &gateway.operate("keys list --json").await;
    gateway.restart().await;
    assert_eq!(status_of(gateway.complete(&secret, 1)).await, 200);

    gateway.operate("keys revoke team/a").await;
    assert_refused(gateway.complete(&secret, 1), 401, "has been revoked").await;
    let stored = std::fs::read(gateway.process.folder.path().join("usher.db")).unwrap();
    assert!(!seen.contains(&secret) && !String::from_utf8_lossy(&stored).contains(&secret));
    for (command, words) in [
        ("create team/a", "there is or was a key `team/a`"),
        ("update team/a --expires never", "revoked for good"),
        ("revoke app", "is in the config file"),
        (&format!("revoke {secret}"), "there is no key of this name"),
        ("create b --endpoint othr", "did you mean `other`?"),
        (
            "create b --max-concurrent 0",
            "max_concurrent: must be a whole number from 1",
        ),
        ("create =cmd", "name: a name is"),
    ] {
        Process::start(&format!("keys {command} --admin {}", gateway.admin))
            .fails_with(words)
            .await;
    }
    gateway.process.says("name: a name is").await;
    assert!(!gateway.process.output().contains(&secret));
}

#[tokio::test]
async fn usage_is_kept_for_each_key_across_restarts_and_exported() {
    let engine = Engine::start("").await;
    let (mut gateway, _sidecar) = behind_sidecar(&engine.url, "--price 3600").await;
    let secret = gateway.new_key("team").await;
    for round in 1..=2 {
        assert_eq!(status_of(gateway.complete(&secret, 20)).await, 200);
        assert_eq!(
            status_of(spend(&gateway.ticket().await, "/generate", &tgi(5))).await,
            200
        );
        gateway
            .until_metric(r#"usher_requests_total{endpoint="llm",outcome="completed"} 2"#)
            .await;
        gateway.process.signal(Signal::SIGTERM);
        assert_eq!(gateway.process.exit_code().await, Some(0));
        gateway.restart().await;
        let usage = gateway.usage().await;
        let counts = |row: &Value| json!([row["key"], row["requests"], row["completion_tokens"]]);
        assert_eq!(
            [counts(&usage[0]), counts(&usage[1])],
            [
                json!(["app", round, 5 * round]),
                json!(["team", round, 20 * round])
            ]
        );
        // The engine cannot make a token in less than 12 ms, and a second of it costs a dollar.
        assert!(
            usage[1]["dollars"].as_f64() >= Some(0.012 * 19.0 * f64::from(round)),
            "{usage}"
        );
        gateway.until_ready(1).await;
    }
    let csv = gateway.operate("keys usage team --csv").await;
    assert!(
        csv.starts_with(
            "start,key,endpoint,requests,prompt_tokens,completion_tokens,dollars\n,team,llm,2,"
        ),
        "{csv}"
    );
    assert_eq!(
        gateway.operate("keys usage --to 2h --json").await.trim(),
        "[]"
    );
    assert_refused(
        HTTP.get(format!("{}/api/usage?since=2027-01-01", gateway.admin)),
        400,
        "unknown parameter `since`",
    )
    .await;
}

#[tokio::test]
async fn the_signing_key_is_replaced_under_load_with_no_failed_request() {
    let engine = Engine::start("").await;
    let gateway = Gateway::start("ticket_ttl = '4s'").await;
    let _sidecars = ["", "--relay"].map(|flags| Sidecar::start(&gateway.url, &engine.url, flags));
    gateway.until_ready(2).await;
    let load = format!(
        "load {} --concurrency 4 --duration 10m --max-tokens 4 --ticket-delay 500ms --json r.json",
        gateway.as_target()
    );
    let mut load = Process::start(&load);
    let trusted = async || -> Vec<Value> {
        let keys = get_json(format!("{}/.well-known/jwks.json", gateway.url)).await;
        keys["keys"]
            .as_array()
            .unwrap()
            .iter()
            .map(|key| key["kid"].clone())
            .collect()
    };
    let new =
        serde_json::from_str::<Value>(&gateway.operate("keys rotate-signing-key --json").await)
            .unwrap()["kid"]
            .take();
    assert_refused(
        HTTP.post(format!("{}/api/signing-keys", gateway.admin)),
        409,
        "has not begun to sign",
    )
    .await;
    eventually("only the new key is trusted", async || {
        trusted().await == [new.clone()]
    })
    .await;

    load.signal(Signal::SIGINT);
    load.exit_code().await;
    let stage = serde_json::from_str::<Value>(&load.read("r.json")).unwrap()["stages"][0].take();
    assert!(
        stage["failed"] == 0 && stage["workers"].as_array().unwrap().len() == 2,
        "{stage}"
    );
}

#[tokio::test]
async fn a_hundred_kills_during_key_changes_lose_none_that_was_acknowledged() {
    let (mut gateway, mut random) = (Gateway::start("").await, SmallRng::seed_from_u64(7));
    // How far each key is known to have come: created, changed, revoked.
    let mut acknowledged = HashMap::new();
    for round in 0..100 {
        let (admin, (sender, mut news)) = (
            gateway.admin.clone(),
            tokio::sync::mpsc::unbounded_channel(),
        );
        let writer = |lane| {
            let (admin, sender) = (admin.clone(), sender.clone());
            tokio::spawn(async move {
                for name in (0..1000).map(|number| format!("k{round}-{lane}-{number}")) {
                    let url = format!("{admin}/api/keys/{name}");
                    let create = HTTP
                        .post(format!("{admin}/api/keys"))
                        .json(&json!({"name": name}));
                    for (step, change) in [
                        create,
                        HTTP.patch(&url).json(&json!({"priority": 7})),
                        HTTP.delete(&url),
                    ]
                    .into_iter()
                    .enumerate()
                    {
                        let Ok(reply) = change.send().await else {
                            return;
                        };
                        assert!(reply.status().is_success());
                        sender.send((name.clone(), step)).unwrap();
                    }
                }
            })
        };
        let writers = [0, 1, 2].map(writer);
        for _ in 0..random.random_range(1..10) {
            acknowledged.extend(news.recv().await);
        }
        gateway.process.kill();
        futures_util::future::try_join_all(writers).await.unwrap();
        acknowledged.extend(std::iter::from_fn(|| news.try_recv().ok()));
        gateway.restart().await;
    }
    let step_of =
        |key: &Value| usize::from(key["priority"] == 7) + usize::from(key["state"] == "revoked");
    let kept: HashMap<_, _> = gateway
        .keys()
        .await
        .iter()
        .map(|key| (key["name"].as_str().unwrap().to_owned(), step_of(key)))
        .collect();
    let lost: Vec<_> = acknowledged
        .iter()
        .filter(|(name, step)| kept.get(*name) < Some(step))
        .collect();
    assert!(
        lost.is_empty() && acknowledged.values().any(|&step| step == 2),
        "{lost:?}"
    );
}

#[tokio::test]
async fn a_state_that_cannot_be_written_stops_no_request_and_loses_no_usage() {
    let engine = Engine::start("").await;
    let (gateway, _) = Way::Bare.to(&engine.url, "").await;
    let secret = gateway.new_key("team").await;
    let path = gateway.process.folder.path().join("usher.db");
    let mut intruder = SqliteConnection::connect(&format!("sqlite://{}", path.display()))
        .await
        .unwrap();
    sqlx::raw_sql("BEGIN EXCLUSIVE")
        .execute(&mut intruder)
        .await
        .unwrap();

    assert_eq!(status_of(gateway.complete(&secret, 3)).await, 200);
    gateway.until_metric("usher_store_up 0").await;
    assert_eq!(status_of(gateway.complete(&secret, 3)).await, 200);
    assert_refused(
        HTTP.delete(format!("{}/api/keys/team", gateway.admin)),
        503,
        "the state cannot be used",
    )
    .await;
    intruder.close().await.unwrap();
    gateway.until_metric("usher_store_up 1").await;
    assert_eq!(gateway.usage().await[0]["completion_tokens"], 6);
}

#[tokio::test]
async fn the_state_of_each_released_format_opens_whole_and_can_be_backed_up() {
    let (folder, fixtures) = (
        tempfile::tempdir().unwrap(),
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/states"),
    );
    let (old, backup) = (
        folder.path().join("old.db"),
        folder.path().join("backup.db"),
    );
    std::fs::copy(format!("{fixtures}/1.db"), &old).unwrap();
    let expected: Value =
        serde_json::from_slice(&std::fs::read(format!("{fixtures}/1.json")).unwrap()).unwrap();
    let mut copy = Process::start(&format!(
        "state copy --from {} --to {}",
        old.display(),
        backup.display()
    ));
    assert_eq!(copy.exit_code().await, Some(0));

    for state in [old, backup] {
        let gateway =
            Gateway::start_at(own_address(), &format!("state = '{}'", state.display()), "").await;
        assert_eq!(
            gateway.endpoint().await["scaling"]["launches"][0]["id"],
            expected["launch"]
        );
        assert_eq!(
            get_json(format!("{}/.well-known/jwks.json", gateway.url)).await,
            expected["jwks"]
        );
        assert_eq!(
            (json!(gateway.keys().await), gateway.usage().await),
            (expected["keys"].clone(), expected["usage"].clone())
        );
        let listing = |secret: &Value| {
            HTTP.get(format!("{}/api/v0/endptjobs/", gateway.url))
                .bearer_auth(secret.as_str().unwrap())
        };
        let listed: Value = listing(&expected["secrets"]["kept"])
            .send()
            .await
            .unwrap()
            .json()
            .await
            .unwrap();
        assert_eq!(listed["results"][0]["api_key"], expected["route_key"]);
        assert_refused(
            listing(&expected["secrets"]["revoked"]),
            401,
            "has been revoked",
        )
        .await;
    }
}

//! Tests that the store (the gateway's database) loses nothing when the gateway is killed, when the
//! database is locked or deleted, or when an earlier release wrote it.

use std::collections::HashMap;

use nix::sys::signal::Signal;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use sqlx::{Connection, SqliteConnection};
use tokio::sync::mpsc;

use crate::support::*;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/states");
/// The fields of a key that formats 1 and 2 do not have.
const LATER_KEY_FIELDS: [&str; 6] = [
    "team",
    "dollars_per_day",
    "dollars_per_month",
    "tokens_per_day",
    "tokens_per_month",
    "previous_secret_expires_at",
];

/// Takes one new key after another through three steps, until the gateway stops answering or 1,000
/// keys are done: create (step 0), set the priority to 7 (step 1) and revoke (step 2). Sends the
/// key's name and the step for each change that the gateway acknowledges.
async fn change_keys(
    admin_url: String,
    name_prefix: String,
    acknowledgements: mpsc::UnboundedSender<(String, usize)>,
) {
    for number in 0..1000 {
        let name = format!("{name_prefix}-{number}");
        let key_url = format!("{admin_url}/api/keys/{name}");
        let changes = [
            HTTP.post(format!("{admin_url}/api/keys"))
                .json(&json!({"name": name})),
            HTTP.patch(&key_url).json(&json!({"priority": 7})),
            HTTP.delete(&key_url),
        ];
        for (step, change) in changes.into_iter().enumerate() {
            let Ok(reply) = change.send().await else {
                return;
            };
            assert!(reply.status().is_success());
            acknowledgements.send((name.clone(), step)).unwrap();
        }
    }
}

#[tokio::test]
async fn a_hundred_kills_during_key_changes_lose_no_acknowledged_change() {
    let mut gateway = Gateway::start("").await;
    let mut random = SmallRng::seed_from_u64(7);
    // This maps each key's name to the last step that the gateway acknowledged.
    let mut acknowledged = HashMap::new();
    for round in 0..100 {
        let (sender, mut acknowledgements) = mpsc::unbounded_channel();
        let writers = [0, 1, 2].map(|writer| {
            let name_prefix = format!("k{round}-{writer}");
            tokio::spawn(change_keys(
                gateway.admin_url.clone(),
                name_prefix,
                sender.clone(),
            ))
        });
        // The kill comes after a random number of changes, while more are under way.
        for _ in 0..random.random_range(1..10) {
            if let Some((name, step)) = acknowledgements.recv().await {
                acknowledged.insert(name, step);
            }
        }
        gateway.process.kill();
        futures_util::future::try_join_all(writers).await.unwrap();
        while let Ok((name, step)) = acknowledgements.try_recv() {
            acknowledged.insert(name, step);
        }
        gateway.restart().await;
    }
    let step_of =
        |key: &Value| usize::from(key["priority"] == 7) + usize::from(key["state"] == "revoked");
    let stored: HashMap<_, _> = gateway
        .keys()
        .await
        .iter()
        .map(|key| (key["name"].as_str().unwrap().to_owned(), step_of(key)))
        .collect();
    let lost: Vec<_> = acknowledged
        .iter()
        .filter(|(name, step)| stored.get(*name) < Some(step))
        .collect();
    assert!(
        lost.is_empty() && acknowledged.values().any(|&step| step == 2),
        "{lost:?}"
    );
}

/// Locks a gateway's SQLite file, until the returned connection is closed.
async fn lock_store(gateway: &Gateway) -> SqliteConnection {
    let path = gateway.process.folder.path().join("usher.db");
    let url = format!("sqlite://{}", path.display());
    let mut lock_holder = SqliteConnection::connect(&url).await.unwrap();
    let lock = sqlx::raw_sql("BEGIN EXCLUSIVE");
    lock.execute(&mut lock_holder).await.unwrap();
    lock_holder
}

#[tokio::test]
async fn a_stopping_gateway_waits_for_a_locked_store_until_a_second_signal() {
    let engine = Engine::start("").await;
    for is_released in [true, false] {
        let (mut gateway, _) = Topology::Bare.start(&engine.url, "").await;
        let lock_holder = lock_store(&gateway).await;
        assert_eq!(status_of(gateway.completion_request(API_KEY, 3)).await, 200);
        gateway.process.signal(Signal::SIGTERM);
        gateway.process.wait_for_output("waits for the state").await;
        if is_released {
            lock_holder.close().await.unwrap();
            assert_eq!(gateway.process.exit_code().await, Some(0));
            gateway.restart().await;
            assert_eq!(gateway.usage().await[0]["completion_tokens"], 3);
        } else {
            gateway.process.signal(Signal::SIGTERM);
            gateway.process.assert_fails_with("a second signal").await;
        }
    }
}

#[tokio::test]
async fn a_deleted_store_is_reported_refuses_changes_and_fails_the_exit() {
    let engine = Engine::start("").await;
    let (mut gateway, _) = Topology::Bare.start(&engine.url, "").await;
    let secret = gateway.create_key("team").await;
    let path = gateway.process.folder.path().join("usher.db");
    std::fs::remove_file(&path).unwrap();
    let reason = "usher.db has been deleted or moved";
    let mut create = gateway.start_command("keys create late");
    create.assert_fails_with(reason).await;
    gateway.wait_for_metric("usher_store_up 0").await;
    let error = gateway.status_field("store_error").await;
    assert!(error.as_str().unwrap().contains(reason), "{error}");
    assert_eq!(status_of(gateway.completion_request(&secret, 3)).await, 200);
    gateway.process.signal(Signal::SIGTERM);
    gateway.process.assert_fails_with("good save is lost").await;

    std::fs::write(&path, "").unwrap();
    gateway.restart().await;
    assert!(
        gateway
            .process
            .output()
            .contains("usher.db is an empty file")
    );
    gateway.create_key("team").await;
}

/// The test locks the SQLite file. Requests go on, and their usage is written once the lock is
/// released.
#[tokio::test]
async fn a_store_that_cannot_be_written_stops_no_request_and_loses_no_usage() {
    let engine = Engine::start("").await;
    let (gateway, _) = Topology::Bare.start(&engine.url, "").await;
    let secret = gateway.create_key("team").await;
    let lock_holder = lock_store(&gateway).await;

    assert_eq!(status_of(gateway.completion_request(&secret, 3)).await, 200);
    gateway.wait_for_metric("usher_store_up 0").await;
    assert_eq!(status_of(gateway.completion_request(&secret, 3)).await, 200);
    assert_refused(
        HTTP.delete(format!("{}/api/keys/team", gateway.admin_url)),
        503,
        "the state cannot be used",
    )
    .await;
    lock_holder.close().await.unwrap();
    gateway.wait_for_metric("usher_store_up 1").await;
    assert_eq!(gateway.usage().await[0]["completion_tokens"], 6);
}

#[tokio::test]
async fn a_copy_names_a_damaged_source_and_leaves_a_used_target_as_it_was() {
    let folder = tempfile::tempdir().unwrap();
    let whole = std::fs::read(format!("{FIXTURES}/1.db")).unwrap();
    let [source, half, used] = ["source", "half", "used"].map(|name| folder.path().join(name));
    std::fs::write(&source, &whole).unwrap();
    std::fs::write(&half, &whole[..whole.len() / 2]).unwrap();
    std::fs::write(&used, &whole).unwrap();
    let to = used.display();
    for (from, error) in [(half, "malformed"), (source, "nothing was changed")] {
        let mut copy = Process::start(&format!("state copy --from {} --to {to}", from.display()));
        copy.assert_fails_with(error).await;
    }
    assert!(std::fs::read(&used).unwrap() == whole);
}

#[tokio::test]
async fn a_store_of_each_format_opens_whole_and_can_be_backed_up() {
    for format in 1..=4 {
        assert_format_opens_whole(format).await;
    }
}

/// `tests/states/N.db` is a store in format N, and `N.json` says what it holds. The store and a copy
/// made by `usher state copy` must both serve all of that.
async fn assert_format_opens_whole(format: u32) {
    let folder = tempfile::tempdir().unwrap();
    let old = folder.path().join("old.db");
    let backup = folder.path().join("backup.db");
    std::fs::copy(format!("{FIXTURES}/{format}.db"), &old).unwrap();
    let expected = std::fs::read(format!("{FIXTURES}/{format}.json")).unwrap();
    let expected: Value = serde_json::from_slice(&expected).unwrap();
    let mut copy = Process::start(&format!(
        "state copy --from {} --to {}",
        old.display(),
        backup.display()
    ));
    assert_eq!(copy.exit_code().await, Some(0));

    for store in [old, backup] {
        let gateway = Gateway::start_at(
            unique_address(),
            &format!("state = '{}'", store.display()),
            "",
        )
        .await;
        assert_eq!(
            gateway.endpoint_status().await["scaling"]["launches"][0]["id"],
            expected["launch"]
        );
        assert_eq!(
            get_json(format!("{}/.well-known/jwks.json", gateway.url)).await,
            expected["jwks"]
        );
        // The fields that were added after a format must be there, with their defaults.
        let mut expected_keys = expected["keys"].clone();
        for key in expected_keys.as_array_mut().unwrap() {
            let key = key.as_object_mut().unwrap();
            for field in LATER_KEY_FIELDS {
                key.entry(field).or_insert(Value::Null);
            }
            key.entry("allow_fallback").or_insert(json!(true));
        }
        let mut expected_usage = expected["usage"].clone();
        for row in expected_usage.as_array_mut().unwrap() {
            let row = row.as_object_mut().unwrap();
            row.entry("team").or_insert(Value::Null);
            row.entry("cached_tokens").or_insert(json!(0));
            row.entry("estimated_tokens").or_insert(json!(0));
            row.entry("units").or_insert(json!(0));
        }
        assert_eq!(
            (json!(gateway.keys().await), gateway.usage().await),
            (expected_keys, expected_usage)
        );
        // Vast's listing of endpoints shows a key that is derived from the caller's, which must
        // stay the same too.
        let listing = |secret: &Value| {
            HTTP.get(format!("{}/api/v0/endptjobs/", gateway.url))
                .bearer_auth(secret.as_str().unwrap())
        };
        let listed = json_of(listing(&expected["secrets"]["kept"])).await;
        assert_eq!(listed["results"][0]["api_key"], expected["route_key"]);
        assert_refused(
            listing(&expected["secrets"]["revoked"]),
            401,
            "has been revoked",
        )
        .await;
        if format >= 3 {
            let secrets = &expected["secrets"];
            assert_eq!(status_of(listing(&secrets["rotated_new"])).await, 200);
            assert_refused(listing(&secrets["rotated_old"]), 401, "rotated").await;
        }
        if format >= 2 {
            let url = format!("sqlite://{}", store.display());
            let mut connection = SqliteConnection::connect(&url).await.unwrap();
            let select =
                sqlx::query_as("SELECT worker, last_number FROM drain_marks, billing_marks");
            let marks: (String, i64) = select.fetch_one(&mut connection).await.unwrap();
            let expected_marks = json!([expected["drained"], expected["last_billed_number"]]);
            assert_eq!(json!(marks), expected_marks);
            if format >= 4 {
                let select = sqlx::query_as(
                    "SELECT key_name, nanodollars FROM fallback_spend ORDER BY key_name",
                );
                let spend: Vec<(String, i64)> = select.fetch_all(&mut connection).await.unwrap();
                assert_eq!(json!(spend), expected["fallback_spend"]);
            }
        }
    }
}

//! Each test runs on SQLite, and on PostgreSQL when asked to. The `PG*` variables say where that is.

use std::{os::unix::fs::PermissionsExt, path::Path};

use jiff::Timestamp;

use super::*;
use crate::{
    config::{Database, ProviderConfig},
    protocol::{
        cluster::Heartbeat,
        keys::KeyTerms,
        secret::Digest,
        usage::{Period, Totals, UsageQuery, UsageRow},
    },
    ticket::SigningSeed,
};

macro_rules! on_both {
    ($($test:ident),* $(,)?) => {
        mod sqlite {
            $(#[tokio::test]
            async fn $test() {
                let folder = tempfile::tempdir().unwrap();
                super::$test(&super::Database::File(folder.path().join("a b?%20#.db"))).await
            })*
        }

        mod postgres {
            $(#[tokio::test]
            #[ignore = "needs PostgreSQL"]
            async fn $test() {
                super::$test(&super::new_postgres_database().await).await
            })*
        }
    };
}

on_both!(
    gateways_that_start_together_get_the_same_secrets,
    a_key_is_made_once_changed_and_revoked,
    a_signing_key_goes_once_its_tickets_have,
    usage_that_is_saved_twice_counts_once,
    the_lease_has_one_taker_and_fences_out_the_last,
    a_copy_there_and_back_loses_nothing,
);

async fn new_postgres_database() -> Database {
    sqlx::any::install_default_drivers();
    let (server, name) = (
        AnyPool::connect("postgres:///postgres").await.unwrap(),
        format!("usher_{}", rand::random::<u64>()),
    );
    sqlx::raw_sql(sqlx::AssertSqlSafe(format!("CREATE DATABASE {name}")))
        .execute(&server)
        .await
        .unwrap();
    format!("postgres:///{name}").parse().unwrap()
}

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

fn key(name: &str) -> StoredKey {
    StoredKey {
        name: name.into(),
        digest: Digest::of(name),
        terms: KeyTerms::default(),
        created_at: at(5),
        revoked_at: None,
    }
}

fn intent(id: &str) -> LaunchRecord {
    let (endpoint, revision, gpus) = ("llm".into(), "r".into(), vec!["0".into(), "1".into()]);
    LaunchRecord {
        id: id.parse().unwrap(),
        endpoint,
        site: ProviderConfig::Process,
        revision,
        credential: Digest::of(id),
        price: 2.0,
        gpus,
    }
}

fn used(hour: i64, key: &str, requests: u64) -> UsageRow {
    let totals = Totals {
        requests,
        prompt_tokens: requests << 33,
        completion_tokens: 2 * requests,
        dollars: requests as f64 / 4.0,
    };
    UsageRow {
        start: Some(at(hour * 3600)),
        key: key.into(),
        endpoint: "llm".into(),
        totals,
    }
}

async fn gateways_that_start_together_get_the_same_secrets(database: &Database) {
    let start = |own: u8| {
        let (database, runtime) = (database.clone(), tokio::runtime::Handle::current());
        // On threads, since opening a file waits for its lock.
        tokio::task::spawn_blocking(move || {
            runtime.block_on(async {
                let store = Store::open(&database).await.unwrap();
                let secret = store.secret("name", || Ok(vec![own])).await.unwrap();
                (
                    store.signing_seeds().await.unwrap(),
                    store.owner().await.unwrap(),
                    secret,
                )
            })
        })
    };
    let (one, other) = tokio::try_join!(start(1), start(2)).unwrap();
    assert!(one == other && one.0.len() == 1);
}

async fn a_key_is_made_once_changed_and_revoked(database: &Database) {
    let (store, first) = (Store::open(database).await.unwrap(), key("it's"));
    assert!(
        store.add_key(&first).await.unwrap()
            && !store
                .add_key(&StoredKey {
                    created_at: at(6),
                    ..key("it's")
                })
                .await
                .unwrap()
    );
    let revision = store.revision(Subject::Keys).await.unwrap();

    let terms = KeyTerms {
        endpoints: Some(vec!["llm".into()]),
        expires_at: Some(at(99)),
        ..KeyTerms::default()
    };
    assert!(store.set_terms(&first, &terms).await.unwrap());
    assert!(
        !store.set_terms(&first, &KeyTerms::default()).await.unwrap(),
        "it has changed since it was read"
    );
    assert_ne!(store.revision(Subject::Keys).await.unwrap(), revision);

    for time in [7, 8] {
        store.revoke_key("it's", at(time)).await.unwrap();
    }
    let last = StoredKey {
        terms,
        revoked_at: Some(at(7)),
        ..first
    };
    assert!(!store.set_terms(&last, &KeyTerms::default()).await.unwrap());
    assert_eq!(
        (
            store.keys().await.unwrap(),
            store.key("other").await.unwrap()
        ),
        (vec![last], None)
    );
}

async fn a_signing_key_goes_once_its_tickets_have(database: &Database) {
    let (store, mut kept) = (Store::open(database).await.unwrap(), Vec::new());
    store.signing_seeds().await.unwrap();
    for (signs_from, forget_before) in [(100, 30), (120, 50), (300, 110)] {
        store
            .add_signing_seed(&SigningSeed {
                seed: rand::random(),
                signs_from,
            })
            .await
            .unwrap();
        store.forget_signing_seeds(forget_before).await.unwrap();
        kept.push(
            store
                .signing_seeds()
                .await
                .unwrap()
                .iter()
                .map(|key| key.signs_from)
                .collect::<Vec<_>>(),
        );
    }
    assert_eq!(kept, [&[0, 100][..], &[0, 100, 120], &[100, 120, 300]]);
}

async fn usage_that_is_saved_twice_counts_once(database: &Database) {
    let store = Store::open(database).await.unwrap();
    store.save_usage(1, &[used(1, "a", 1)]).await.unwrap();
    for run in [1, 1, u64::MAX] {
        store
            .save_usage(run, &[used(1, "a", 4), used(2, "a", 1), used(25, "b", 2)])
            .await
            .unwrap();
    }
    let by = async |by, query| store.usage(&UsageQuery { by, ..query }).await.unwrap();
    assert_eq!(
        by(Some(Period::Day), UsageQuery::default()).await,
        [used(0, "a", 10), used(24, "b", 4)]
    );
    let span = UsageQuery {
        from: Some(at(3600)),
        to: Some(at(7200)),
        ..UsageQuery::default()
    };
    assert_eq!(by(Some(Period::Hour), span).await, [used(1, "a", 8)]);
    let one_key = UsageQuery {
        key: Some("a".into()),
        ..UsageQuery::default()
    };
    assert_eq!(
        by(None, one_key).await,
        [UsageRow {
            start: None,
            ..used(0, "a", 10)
        }]
    );
}

async fn the_lease_has_one_taker_and_fences_out_the_last(database: &Database) {
    let store = Store::open(database).await.unwrap();
    let free = store.lease().await.unwrap();
    let (a, b) =
        tokio::try_join!(store.take_lease(&free, "a"), store.take_lease(&free, "b")).unwrap();
    let (old, seen) = (a.xor(b).unwrap(), store.lease().await.unwrap());
    store.record(&intent("g-1"), 0, Some(old)).await.unwrap();
    assert_eq!(
        store.take_lease(&seen, "c").await.unwrap(),
        None,
        "its holder has shown life since"
    );

    let new = store
        .take_lease(&store.lease().await.unwrap(), "c")
        .await
        .unwrap()
        .unwrap();
    assert!(
        store.record(&intent("g-2"), 0, Some(old)).await.is_err()
            && store.forget(&intent("g-1").id, Some(old)).await.is_err()
    );
    store.release_lease(old).await.unwrap();
    assert!(!store.renew_lease(old).await.unwrap() && store.renew_lease(new).await.unwrap());
    assert_eq!(store.intents().await.unwrap(), [intent("g-1")]);

    for gateway in ["a", "b", "b"] {
        store.publish(gateway, &Heartbeat::default()).await.unwrap();
    }
    store.forget_gateway("a").await.unwrap();
    assert!(matches!(
        &store.heartbeats().await.unwrap()[..],
        [HeartbeatRow { beat: 1, .. }]
    ));
}

async fn a_copy_there_and_back_loses_nothing(database: &Database) {
    let (first, last) = (
        Store::in_memory().await.unwrap(),
        Store::in_memory().await.unwrap(),
    );
    for name in ["kept", "revoked"] {
        first.add_key(&key(name)).await.unwrap();
    }
    first.revoke_key("revoked", at(9)).await.unwrap();
    first.record(&intent("g-1"), 0, None).await.unwrap();
    first
        .save_usage(
            1,
            &(0..1100)
                .map(|hour| used(hour, "kept", 4))
                .collect::<Vec<_>>(),
        )
        .await
        .unwrap();
    let contents = async |store: &Store| {
        let secrets = (
            store.signing_seeds().await,
            store.owner().await,
            store
                .secret("name", || Ok(rand::random::<[u8; 8]>().into()))
                .await,
        );
        let usage = store
            .usage(&UsageQuery {
                by: Some(Period::Hour),
                ..UsageQuery::default()
            })
            .await
            .unwrap();
        (
            secrets.0.unwrap(),
            secrets.1.unwrap(),
            secrets.2.unwrap(),
            store.keys().await.unwrap(),
            store.intents().await.unwrap(),
            usage,
        )
    };
    let (before, middle) = (contents(&first).await, Store::open(database).await.unwrap());
    first.copy_into(&middle).await.unwrap();
    middle.copy_into(&last).await.unwrap();
    assert!(contents(&last).await == before);
    assert!(
        first
            .copy_into(&middle)
            .await
            .unwrap_err()
            .to_string()
            .contains("holds a state already")
    );
}

async fn open(path: &Path) -> anyhow::Result<()> {
    Store::open(&Database::File(path.into()))
        .await?
        .close()
        .await;
    Ok(())
}

#[tokio::test]
async fn only_its_owner_reads_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("usher.db");
    for _ in 0..2 {
        open(&path).await.unwrap();
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o644)).unwrap();
    }
}

#[tokio::test]
async fn a_file_that_is_something_else_is_left_alone() {
    let (file, text) = (
        tempfile::NamedTempFile::new().unwrap(),
        "listen = 8080\n".repeat(100),
    );
    std::fs::write(&file, &text).unwrap();
    assert!(
        open(file.path())
            .await
            .unwrap_err()
            .to_string()
            .contains("not a database")
    );
    assert_eq!(std::fs::read_to_string(&file).unwrap(), text);
}

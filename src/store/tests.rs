//! Tests of the store. Most run on SQLite and, with `--ignored`, on the PostgreSQL server that the
//! `PG*` environment variables name.

use std::{os::unix::fs::PermissionsExt, path::Path};

use jiff::Timestamp;

use super::*;
use crate::{
    config::{Database, ProviderConfig},
    protocol::{
        cluster::Heartbeat,
        keys::KeySettings,
        secret::Digest,
        usage::{Period, Totals, UsageQuery, UsageRow},
    },
    ticket::SigningSeed,
};

/// When each launch (a worker that the scaler ordered) is recorded, in Unix seconds.
const ORDERED_AT: i64 = 0;

/// Makes two tests of each named function, which each pass it an empty database of one kind.
macro_rules! test_on_both_databases {
    ($($test:ident),* $(,)?) => {
        mod sqlite {
            $(#[tokio::test]
            async fn $test() {
                let folder = tempfile::tempdir().unwrap();
                // The name has characters that need escaping in a URL.
                let path = folder.path().join("a b?%20#.db");
                super::$test(&super::Database::File(path)).await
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
pub(super) use test_on_both_databases;

test_on_both_databases!(
    gateways_that_start_together_get_the_same_secrets,
    a_key_is_made_once_changed_and_revoked,
    of_two_rotations_from_one_secret_only_one_succeeds,
    a_signing_key_is_removed_only_once_it_is_superseded,
    usage_that_is_saved_twice_counts_once,
    the_lease_has_one_holder_and_fences_out_the_previous_one,
    a_copy_there_and_back_loses_nothing,
    a_failed_copy_is_no_state_until_it_is_made_again,
    exports_that_take_all_their_connections_hold_up_nothing_else,
    the_drain_marks_seen_longest_ago_make_room,
);

pub(super) async fn new_postgres_database() -> Database {
    sqlx::any::install_default_drivers();
    let server = sqlx::AnyPool::connect("postgres:///postgres")
        .await
        .unwrap();
    let name = format!("usher_{}", rand::random::<u64>());
    sqlx::raw_sql(sqlx::AssertSqlSafe(format!("CREATE DATABASE {name}")))
        .execute(&server)
        .await
        .unwrap();
    format!("postgres:///{name}").parse().unwrap()
}

fn timestamp(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

pub(super) fn key(name: &str) -> StoredKey {
    StoredKey {
        name: name.into(),
        digest: Digest::of(name),
        settings: KeySettings::default(),
        created_at: timestamp(5),
        revoked_at: None,
        previous_secret: None,
    }
}

fn launch(id: &str) -> LaunchRecord {
    LaunchRecord {
        id: id.parse().unwrap(),
        endpoint: "llm".into(),
        provider: ProviderConfig::Process,
        revision: "r".into(),
        token_digest: Digest::of(id),
        price: 2.0,
        gpus: vec!["0".into(), "1".into()],
    }
}

/// Makes the usage of `key` in the given hour since 1970, with totals in proportion to `requests`.
fn batch_of(run: u64, rows: &[UsageRow]) -> crate::protocol::usage::UsageBatch {
    let key = crate::protocol::usage::MarkKey {
        sidecar: "sidecar".into(),
        issuer: "gateway".into(),
    };
    let last_number = rows.len() as u64;
    crate::protocol::usage::UsageBatch {
        gateway: "gateway".into(),
        run,
        rows: rows.to_vec(),
        marks: vec![crate::protocol::usage::BillingMark { key, last_number }],
        holds: None,
    }
}

fn usage_row(hour: i64, key: &str, requests: u64) -> UsageRow {
    let totals = Totals {
        cached_tokens: 0,
        estimated_tokens: 0,
        // Rows with and without units are saved in different ways.
        units: if key == "b" { 0 } else { 3 * requests },
        requests,
        // This needs more than 32 bits.
        prompt_tokens: requests << 33,
        completion_tokens: 2 * requests,
        dollars: requests as f64 / 4.0,
    };
    UsageRow {
        team: None,
        start: Some(timestamp(hour * 3600)),
        key: key.into(),
        endpoint: "llm".into(),
        totals,
    }
}

async fn gateways_that_start_together_get_the_same_secrets(database: &Database) {
    let start = |own_secret: u8| {
        let database = database.clone();
        let runtime = tokio::runtime::Handle::current();
        // Each gateway gets a thread, since opening a file blocks until it has the lock.
        tokio::task::spawn_blocking(move || {
            runtime.block_on(async {
                let store = Store::open(&database).await.unwrap();
                let secret = store
                    .get_or_create_secret("name", || Ok(vec![own_secret]))
                    .await
                    .unwrap();
                (
                    store.signing_seeds().await.unwrap(),
                    store.store_id().await.unwrap(),
                    secret,
                )
            })
        })
    };
    let (one, other) = tokio::try_join!(start(1), start(2)).unwrap();
    assert!(one == other);
    let (seeds, ..) = one;
    assert_eq!(seeds.len(), 1);
}

async fn a_key_is_made_once_changed_and_revoked(database: &Database) {
    let store = Store::open(database).await.unwrap();
    let first = key("it's");
    let same_name = StoredKey {
        created_at: timestamp(6),
        ..key("it's")
    };
    assert!(store.add_key(&first).await.unwrap());
    assert!(!store.add_key(&same_name).await.unwrap());
    let revision = store.revision(TrackedTable::Keys).await.unwrap();

    let settings = KeySettings {
        endpoints: Some(vec!["llm".into()]),
        expires_at: Some(timestamp(99)),
        ..KeySettings::default()
    };
    assert!(store.set_key_settings(&first, &settings).await.unwrap());
    assert!(
        !store
            .set_key_settings(&first, &KeySettings::default())
            .await
            .unwrap(),
        "the key has changed since it was read"
    );
    assert_ne!(store.revision(TrackedTable::Keys).await.unwrap(), revision);

    for time in [7, 8] {
        store.revoke_key("it's", timestamp(time)).await.unwrap();
    }
    let last = StoredKey {
        settings,
        revoked_at: Some(timestamp(7)),
        ..first
    };
    assert!(
        !store
            .set_key_settings(&last, &KeySettings::default())
            .await
            .unwrap()
    );
    assert_eq!(store.keys().await.unwrap(), [last]);
    assert_eq!(store.key("other").await.unwrap(), None);
}

fn previous_secret(secret: &str) -> PreviousSecret {
    PreviousSecret {
        digest: Digest::of(secret),
        expires_at: timestamp(60),
    }
}

async fn of_two_rotations_from_one_secret_only_one_succeeds(database: &Database) {
    let store = Store::open(database).await.unwrap();
    store.add_key(&key("app")).await.unwrap();
    let rotate = async |old, new| {
        let rotated = store.rotate_key("app", previous_secret(old), Digest::of(new));
        rotated.await.unwrap()
    };
    let (a_won, b_won) = tokio::join!(rotate("app", "a"), rotate("app", "b"));
    assert_ne!(a_won, b_won);
    let winner = if a_won { "a" } else { "b" };
    assert!(rotate(winner, "c").await);
    let expected = StoredKey {
        digest: Digest::of("c"),
        previous_secret: Some(previous_secret(winner)),
        ..key("app")
    };
    assert_eq!(store.keys().await.unwrap(), [expected]);
    store.revoke_key("app", timestamp(9)).await.unwrap();
    assert!(!rotate("c", "d").await);
}

async fn a_signing_key_is_removed_only_once_it_is_superseded(database: &Database) {
    let store = Store::open(database).await.unwrap();
    let mut kept = Vec::new();
    store.signing_seeds().await.unwrap();
    for (signs_from, superseded_by) in [(100, 30), (120, 50), (300, 110)] {
        store
            .add_signing_seed(&SigningSeed {
                seed: rand::random(),
                signs_from,
            })
            .await
            .unwrap();
        store
            .remove_seeds_superseded_by(superseded_by)
            .await
            .unwrap();
        let seeds = store.signing_seeds().await.unwrap();
        kept.push(seeds.iter().map(|key| key.signs_from).collect::<Vec<_>>());
    }
    assert_eq!(kept, [&[0, 100][..], &[0, 100, 120], &[100, 120, 300]]);
}

async fn usage_that_is_saved_twice_counts_once(database: &Database) {
    let store = Store::open(database).await.unwrap();
    store
        .save_usage(&batch_of(1, &[usage_row(1, "a", 1)]))
        .await
        .unwrap();
    for run in [1, 1, u64::MAX] {
        store
            .save_usage(&batch_of(
                run,
                &[
                    usage_row(1, "a", 4),
                    usage_row(2, "a", 1),
                    usage_row(25, "b", 2),
                ],
            ))
            .await
            .unwrap();
    }
    let usage_by = async |by, query| store.usage(&UsageQuery { by, ..query }).await.unwrap();
    assert_eq!(
        usage_by(Some(Period::Day), UsageQuery::default()).await,
        [usage_row(0, "a", 10), usage_row(24, "b", 4)]
    );
    let span = UsageQuery {
        from: Some(timestamp(3600)),
        to: Some(timestamp(7200)),
        ..UsageQuery::default()
    };
    assert_eq!(
        usage_by(Some(Period::Hour), span).await,
        [usage_row(1, "a", 8)]
    );
    let one_key = UsageQuery {
        key: Some("a".into()),
        ..UsageQuery::default()
    };
    assert_eq!(
        usage_by(None, one_key).await,
        [UsageRow {
            start: None,
            ..usage_row(0, "a", 10)
        }]
    );
}

async fn the_lease_has_one_holder_and_fences_out_the_previous_one(database: &Database) {
    let store = Store::open(database).await.unwrap();
    let free = store.lease().await.unwrap();
    let (a, b) =
        tokio::try_join!(store.take_lease(&free, "a"), store.take_lease(&free, "b")).unwrap();
    let old_epoch = a.xor(b).unwrap();
    let seen = store.lease().await.unwrap();
    store
        .add_launch(&launch("g-1"), ORDERED_AT, Some(old_epoch))
        .await
        .unwrap();
    assert_eq!(
        store.take_lease(&seen, "c").await.unwrap(),
        None,
        "recording a launch has renewed the lease since it was seen"
    );

    let new_epoch = store
        .take_lease(&store.lease().await.unwrap(), "c")
        .await
        .unwrap()
        .unwrap();
    assert!(
        store
            .add_launch(&launch("g-2"), ORDERED_AT, Some(old_epoch))
            .await
            .is_err()
    );
    assert!(
        store
            .remove_launch(&launch("g-1").id, Some(old_epoch))
            .await
            .is_err()
    );
    store.release_lease(old_epoch).await.unwrap();
    assert!(!store.renew_lease(old_epoch).await.unwrap());
    assert!(store.renew_lease(new_epoch).await.unwrap());
    assert_eq!(store.launches().await.unwrap(), [launch("g-1")]);

    for gateway in ["a", "b", "b"] {
        store
            .publish_heartbeat(gateway, &Heartbeat::default())
            .await
            .unwrap();
    }
    store.remove_heartbeat("a").await.unwrap();
    assert!(matches!(
        &store.heartbeats().await.unwrap()[..],
        [HeartbeatRow { beat: 1, .. }]
    ));
}

fn drain_mark(worker: &str) -> DrainMark {
    DrainMark {
        worker: worker.into(),
        endpoint: "llm".into(),
    }
}

async fn the_drain_marks_seen_longest_ago_make_room(database: &Database) {
    let store = Store::open(database).await.unwrap();
    let fill = sqlx::query(
        "WITH RECURSIVE numbers (n) AS \
         (SELECT CAST(1 AS BIGINT) UNION ALL SELECT n + 1 FROM numbers WHERE n < $1) \
         INSERT INTO drain_marks SELECT CAST(n AS TEXT), 'llm', n FROM numbers",
    );
    let fill = fill.bind(MAX_DRAIN_MARKS as i64);
    fill.execute(&store.pool()).await.unwrap();

    let now = 1 << 31;
    store.renew_drain_mark(&drain_mark("1"), now).await.unwrap();
    for (worker, drained) in [("new", true), ("new", true), ("3", false)] {
        let mark = drain_mark(worker);
        store.set_drain_mark(&mark, drained, now).await.unwrap();
    }
    let marks = store.drain_marks().await.unwrap();
    assert_eq!(marks.len(), MAX_DRAIN_MARKS - 1);
    let is_kept = ["1", "2", "3", "4", "new"].map(|worker| marks.contains(&drain_mark(worker)));
    assert_eq!(is_kept, [true, false, false, true, true]);

    store.remove_drain_marks_unseen_since(now).await.unwrap();
    assert_eq!(store.drain_marks().await.unwrap().len(), 2);
}

async fn a_copy_there_and_back_loses_nothing(database: &Database) {
    let first = Store::in_memory().await.unwrap();
    let last = Store::in_memory().await.unwrap();
    for name in ["kept", "revoked"] {
        first.add_key(&key(name)).await.unwrap();
    }
    let rotated = first.rotate_key("kept", previous_secret("kept"), Digest::of("new"));
    assert!(rotated.await.unwrap());
    first.revoke_key("revoked", timestamp(9)).await.unwrap();
    let epoch = None;
    first
        .add_launch(&launch("g-1"), ORDERED_AT, epoch)
        .await
        .unwrap();
    first
        .set_drain_mark(&drain_mark("w-1"), true, 5)
        .await
        .unwrap();
    // This many rows take several inserts to copy.
    let usage: Vec<_> = (0..1100).map(|hour| usage_row(hour, "kept", 4)).collect();
    first.save_usage(&batch_of(1, &usage)).await.unwrap();
    let account = fallback_spend_tests::account(0, "hosted", "kept");
    first.adjust_fallback_spend(&account, 1.5).await.unwrap();
    let contents = async |store: &Store| {
        let random_secret = || Ok(rand::random::<[u8; 8]>().into());
        let hourly = UsageQuery {
            by: Some(Period::Hour),
            ..UsageQuery::default()
        };
        (
            store.signing_seeds().await.unwrap(),
            store.store_id().await.unwrap(),
            store
                .get_or_create_secret("name", random_secret)
                .await
                .unwrap(),
            store.keys().await.unwrap(),
            store.launches().await.unwrap(),
            store.drain_marks().await.unwrap(),
            store.usage(&hourly).await.unwrap(),
            store.fallback_spend(&account).await.unwrap(),
        )
    };
    let before = contents(&first).await;
    let middle = Store::open(database).await.unwrap();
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

async fn a_failed_copy_is_no_state_until_it_is_made_again(database: &Database) {
    let source = Store::in_memory().await.unwrap();
    source.add_key(&key("app")).await.unwrap();
    let run = async |sql| sqlx::query(sql).execute(&source.pool()).await.unwrap();
    let target = Store::open_as_it_is(database).await.unwrap();
    // The launches are copied after the keys.
    run("ALTER TABLE launches RENAME TO hidden").await;
    assert!(source.copy_into(&target).await.is_err());
    let refusal = Store::open(database).await.err().unwrap();
    assert!(refusal.to_string().contains("has not finished copying"));

    run("ALTER TABLE hidden RENAME TO launches").await;
    source.copy_into(&target).await.unwrap();
    assert!(source.copy_into(&target).await.is_err());
    let copy = Store::open(database).await.unwrap();
    assert_eq!(copy.keys().await.unwrap(), [key("app")]);
}

async fn exports_that_take_all_their_connections_hold_up_nothing_else(database: &Database) {
    let store = Store::open(database).await.unwrap();
    let count_keys = || sqlx::query_scalar::<_, i64>("SELECT COUNT(*) FROM api_keys");
    let mut long_reads = Vec::new();
    for _ in 0..2 {
        let mut read = store.export_pool().begin().await.unwrap();
        count_keys().fetch_one(&mut *read).await.unwrap();
        long_reads.push(read);
    }
    let query = UsageQuery::default();
    let mut export = std::pin::pin!(store.usage(&query));
    let other_work = async {
        assert!(store.add_key(&key("app")).await.unwrap());
        let epoch = None;
        store
            .add_launch(&launch("g-1"), ORDERED_AT, epoch)
            .await
            .unwrap();
        count_keys().fetch_one(&store.report_pool()).await.unwrap()
    };
    tokio::select! {
        _ = &mut export => panic!("a third export has got a connection"),
        keys = other_work => assert_eq!(keys, 1),
    }
    drop(long_reads);
    assert_eq!(export.await.unwrap(), []);
}

async fn open_and_close(path: &Path) -> anyhow::Result<()> {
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
        open_and_close(&path).await.unwrap();
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o644)).unwrap();
    }
}

#[tokio::test]
async fn a_file_that_is_something_else_is_left_alone() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let text = "listen = 8080\n".repeat(100);
    std::fs::write(&file, &text).unwrap();
    assert!(
        open_and_close(file.path())
            .await
            .unwrap_err()
            .to_string()
            .contains("not a database")
    );
    assert_eq!(std::fs::read_to_string(&file).unwrap(), text);
}

//! Tests of what a SQLite store does when its files are changed while it is open.

use std::{
    fs,
    path::{Path, PathBuf},
};

use sqlx::{Connection, SqliteConnection};
use tempfile::TempDir;

use super::{tests::key, *};
use crate::config::Database;

/// Opens a store as a gateway does, and gives it a key. Returns the path of its database too.
async fn used_store() -> (Store, PathBuf, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("usher.db");
    let store = Store::open(&Database::File(path.clone())).await.unwrap();
    store.store_id().await.unwrap();
    store.add_key(&key("first")).await.unwrap();
    (store, path, folder)
}

async fn assert_unusable(store: &Store, reason: &str) {
    let read = store.revision(TrackedTable::Keys).await.unwrap_err();
    let write = store.add_key(&key("late")).await.unwrap_err();
    for error in [read, write] {
        assert!(error.to_string().contains(reason), "{error}");
    }
}

fn truncate(path: &Path, len: u64) {
    let file = fs::OpenOptions::new().write(true).open(path).unwrap();
    file.set_len(len).unwrap();
}

#[tokio::test]
async fn a_moved_or_replaced_file_stops_all_use_until_it_is_put_back() {
    for extension in ["db", "db-wal", "db-shm"] {
        let (store, database, _folder) = used_store().await;
        let path = database.with_extension(extension);
        let aside = database.with_extension("aside");
        fs::rename(&path, &aside).unwrap();
        assert_unusable(&store, &format!("{extension} has been deleted or moved")).await;
        fs::copy(&aside, &path).unwrap();
        assert_unusable(&store, &format!("{extension} has been replaced")).await;
        fs::rename(&aside, &path).unwrap();
        assert_eq!(store.keys().await.unwrap(), [key("first")]);
    }
}

#[tokio::test]
async fn a_truncated_database_or_log_stops_all_use() {
    for extension in ["db", "db-wal"] {
        for len in [0, 4096] {
            let (store, database, _folder) = used_store().await;
            truncate(&database.with_extension(extension), len);
            assert_unusable(&store, "truncated").await;
        }
    }
}

#[tokio::test]
async fn a_database_that_is_overwritten_by_a_backup_or_another_state_stops_all_use() {
    let (store, path, _folder) = used_store().await;
    let backup = fs::read(&path).unwrap();
    store.add_key(&key("second")).await.unwrap();
    fs::write(&path, &backup).unwrap();
    assert_unusable(&store, "overwritten").await;

    let (other, other_path, _other_folder) = used_store().await;
    fs::write(&other_path, &backup).unwrap();
    assert_unusable(&other, "overwritten").await;
}

#[tokio::test]
async fn a_change_is_not_acknowledged_if_the_file_goes_while_it_is_made() {
    let (store, path, _folder) = used_store().await;
    let change = async {
        fs::remove_file(&path).unwrap();
        Ok(())
    };
    assert!(store.with_timeout(change).await.is_err());
}

#[tokio::test]
async fn maintenance_through_sqlite_is_no_damage() {
    let (store, path, _folder) = used_store().await;
    let url = format!("sqlite://{}", path.display());
    let mut operator = SqliteConnection::connect(&url).await.unwrap();
    let steps = [
        "CREATE TABLE ballast AS SELECT zeroblob(1000000)",
        "PRAGMA wal_checkpoint(TRUNCATE)",
        "DROP TABLE ballast; VACUUM",
        "PRAGMA wal_checkpoint(TRUNCATE)",
    ];
    for (number, step) in steps.into_iter().enumerate() {
        sqlx::raw_sql(step).execute(&mut operator).await.unwrap();
        assert!(store.add_key(&key(&number.to_string())).await.unwrap());
    }
    operator.close().await.unwrap();
    assert_eq!(store.keys().await.unwrap().len(), 1 + steps.len());
}

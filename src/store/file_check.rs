//! Notices when a SQLite store's files are deleted, moved, replaced or truncated while it is open.
//!
//! SQLite itself does not. It goes on with the files that it has opened and the pages that it has
//! cached, and acknowledges changes that the next start will not find. So the store makes these
//! checks before and after each operation:
//!
//! - The paths of the database, its write-ahead log and the log's index lead to the same files as
//!   at the start. If a moved file is put back, the store works again.
//! - Neither the database nor the log has lost bytes that SQLite counts on.
//! - The database has not been overwritten with another one, or with a backup from before a change
//!   to the keys, the launches or the drain marks.
//!
//! The last two failures last until a restart, since SQLite's cache no longer matches the file.
//! What other processes do through SQLite, such as a write, a checkpoint or a `VACUUM`, passes.

use std::{
    fs::{File, Metadata},
    io,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use anyhow::{anyhow, bail, ensure};
use tokio::{
    sync::{Mutex, OwnedMutexGuard},
    task::spawn_blocking,
};

use super::pool::ConnectionPool;

/// The sizes of the headers of the write-ahead log and of each page in it, in bytes.
const LOG_HEADER: u64 = 32;
const FRAME_HEADER: u64 = 24;
/// The codes of `SQLITE_CORRUPT` and `SQLITE_IOERR_SHORT_READ`.
const DAMAGE_CODES: [&str; 2] = ["11", "522"];

/// The checks of one store's files. They take turns, so a mount that hangs blocks only one thread.
pub(super) struct FileCheck(Arc<Mutex<Files>>);

/// The files, and what the checks so far have seen of them.
struct Files {
    database: OpenFile,
    log: OpenFile,
    log_index: OpenFile,
    /// The store's own handle. Closing another one would drop SQLite's locks on the database.
    handle: Arc<File>,
    last_seen: Measures,
    contents: Option<Contents>,
    /// The error of a failure that lasts until a restart.
    damage: Option<String>,
}

/// A file that SQLite has open. No other file can get its inode for as long as that is so.
struct OpenFile {
    path: PathBuf,
    device_and_inode: (u64, u64),
}

/// What one look at the files has found. Lengths are in bytes.
#[derive(Clone, Copy, Default)]
struct Measures {
    database_len: u64,
    database_modified: Option<SystemTime>,
    /// The database's length according to its own header, or `None` if it has no header.
    stated_len: Option<u64>,
    page_size: u64,
    log_len: u64,
}

/// The store's id, and the sum of its revisions, which only ever rises.
type Contents = (String, i64);

impl FileCheck {
    /// Notes which files are the store's. A connection must have read from the database, and must
    /// stay open, since SQLite deletes the log and its index with the last connection.
    pub fn new(path: &Path, handle: Arc<File>) -> io::Result<Self> {
        let with_suffix = |suffix: &str| {
            let mut name = path.as_os_str().to_owned();
            name.push(suffix);
            OpenFile::at(name.into())
        };
        Ok(Self(Arc::new(Mutex::new(Files {
            database: with_suffix("")?,
            log: with_suffix("-wal")?,
            log_index: with_suffix("-shm")?,
            handle,
            last_seen: Measures::default(),
            contents: None,
            damage: None,
        }))))
    }

    /// Fails if a change that is made on `pool` might not be found by the next start.
    pub async fn run(&self, pool: &ConnectionPool) -> anyhow::Result<()> {
        let files = self.0.clone().lock_owned().await;
        if let Some(damage) = &files.damage {
            bail!("{damage}");
        }
        let (mut files, now) = measure(files).await?;
        let before = files.last_seen;
        // A checkpoint writes the header first, so a growing file is briefly shorter than it says.
        let has_shrunk = now.database_len < before.database_len;
        if has_shrunk && now.stated_len.is_none_or(|len| now.database_len < len) {
            return Err(files.record_damage("has been truncated"));
        }
        if now.log_len < before.log_len {
            let frames = frames_in_log(pool).await?;
            // Another process may have added frames since the log was measured.
            let later;
            (files, later) = measure(files).await?;
            let log_len = now.log_len.max(later.log_len);
            let frames_left = log_len.saturating_sub(LOG_HEADER) / (FRAME_HEADER + now.page_size);
            if frames.is_none_or(|frames| frames > frames_left) {
                return Err(files.record_damage("has had its write-ahead log truncated"));
            }
        }
        if now.database_modified != before.database_modified || files.contents.is_none() {
            // A database that cannot be read, or has no tables yet, is left to the operation.
            let Ok(contents) = read_contents(pool).await else {
                return Ok(());
            };
            if !can_follow(files.contents.as_ref(), contents.as_ref()) {
                return Err(files.record_damage("has been overwritten"));
            }
            files.contents = contents;
        }
        files.last_seen = now;
        Ok(())
    }
}

/// Looks at the files on a thread that serves no requests.
async fn measure(
    files: OwnedMutexGuard<Files>,
) -> anyhow::Result<(OwnedMutexGuard<Files>, Measures)> {
    spawn_blocking(move || files.measure().map(|measures| (files, measures))).await?
}

impl Files {
    fn measure(&self) -> anyhow::Result<Measures> {
        let database = self.database.metadata()?;
        let log = self.log.metadata()?;
        self.log_index.metadata()?;
        let mut header = [0; 32];
        let has_header = self.handle.read_exact_at(&mut header, 0).is_ok();
        // SQLite's file format has the page size at offset 16, and the number of pages at 28.
        let page_size = match u16::from_be_bytes([header[16], header[17]]) {
            1 => 1 << 16,
            size => u64::from(size),
        };
        let [.., a, b, c, d] = header;
        let pages = u64::from(u32::from_be_bytes([a, b, c, d]));
        Ok(Measures {
            database_len: database.len(),
            database_modified: database.modified().ok(),
            stated_len: has_header.then_some(pages * page_size),
            page_size,
            log_len: log.len(),
        })
    }

    fn record_damage(&mut self, what_happened: &str) -> anyhow::Error {
        let path = self.database.path.display();
        let message = format!(
            "the file {path} {what_happened} while in use; stop the gateway, delete that file \
             with its -wal and -shm, and restore a backup"
        );
        self.damage = Some(message.clone());
        anyhow!(message)
    }
}

impl OpenFile {
    fn at(path: PathBuf) -> io::Result<Self> {
        let metadata = path.metadata()?;
        Ok(Self {
            path,
            device_and_inode: (metadata.dev(), metadata.ino()),
        })
    }

    /// Describes the file, or fails if its path no longer leads to it.
    fn metadata(&self) -> anyhow::Result<Metadata> {
        let path = self.path.display();
        let metadata = match self.path.metadata() {
            Ok(metadata) => metadata,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                bail!(
                    "the file {path} has been deleted or moved while in use; put it back, or restart the gateway"
                )
            }
            Err(error) => bail!("the file {path} is out of reach: {error}"),
        };
        ensure!(
            (metadata.dev(), metadata.ino()) == self.device_and_inode,
            "the file {path} has been replaced while in use; put the old one back, or stop the \
             gateway, delete the state's -wal and -shm files, and start it again"
        );
        Ok(metadata)
    }
}

/// Runs a passive checkpoint, and returns how many frames (pages) SQLite believes the log to have.
/// Returns `None` if it finds them missing or corrupt. Any other error, such as a full disk, may be
/// temporary, so it fails this check without marking the store as damaged.
async fn frames_in_log(pool: &ConnectionPool) -> sqlx::Result<Option<u64>> {
    let checkpoint = sqlx::query_as("PRAGMA wal_checkpoint(PASSIVE)").fetch_one(pool);
    let (_is_busy, frames, _moved): (i64, i64, i64) = match checkpoint.await {
        Ok(counts) => counts,
        Err(sqlx::Error::Database(error))
            if error
                .code()
                .is_some_and(|code| DAMAGE_CODES.contains(&&*code)) =>
        {
            return Ok(None);
        }
        Err(error) => return Err(error),
    };
    // The count is -1 during another process's checkpoint, which may itself truncate the log.
    Ok(Some(frames.try_into().unwrap_or(0)))
}

/// Reads from the file itself, by emptying SQLite's cache first. A new store has no id yet.
async fn read_contents(pool: &ConnectionPool) -> sqlx::Result<Option<Contents>> {
    sqlx::query("PRAGMA shrink_memory").execute(pool).await?;
    sqlx::query_as("SELECT owner, (SELECT SUM(revision) FROM revisions) FROM identity")
        .fetch_optional(pool)
        .await
}

/// Tells whether ordinary use of a store can lead from the `earlier` contents to the `later`.
fn can_follow(earlier: Option<&Contents>, later: Option<&Contents>) -> bool {
    earlier.is_none_or(|(id, revisions)| {
        later.is_some_and(|(later_id, later_revisions)| {
            later_id == id && later_revisions >= revisions
        })
    })
}

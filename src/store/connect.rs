//! Opens a SQLite file or a PostgreSQL database as a [`Store`], and keeps its connections and file
//! locks.

use std::{
    fs::{File, OpenOptions, Permissions, TryLockError},
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, anyhow, ensure};
use parking_lot::Mutex;
use sqlx::{
    AnyConnection, Connection,
    any::{AnyConnectOptions, AnyPoolOptions},
};
use url::Url;

use super::{
    LONG_TIMEOUT, Store, TIMEOUT, describe_error,
    file_check::FileCheck,
    none_if_no_table,
    pool::{ConnectionPool, Pools, READER_IDLE_TIMEOUT},
    postgres::PostgresAddress,
};
use crate::config::Database;

/// Runs on each new SQLite connection. It turns on the write-ahead log, and syncs every commit.
const SQLITE_SETUP: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL";

/// How long closing a store waits for long reads, which may have been abandoned.
const READERS_CLOSE_TIMEOUT: Duration = Duration::from_millis(500);

/// The file mode of a database, which holds private keys.
const OWNER_ONLY: u32 = 0o600;
/// The bits of a file mode that give other users any access.
const GROUP_AND_OTHERS: u32 = 0o077;

/// Where a store's data lives.
pub(super) enum Location {
    /// A SQLite file.
    File {
        path: PathBuf,
        /// Stays open for as long as the store does, because closing any handle to a file drops the
        /// POSIX locks that SQLite holds on it.
        handle: Arc<File>,
        check: FileCheck,
        /// The lock file, once this process has locked it with `try_lock_scaling`.
        scaling_lock: Mutex<Option<File>>,
    },
    /// A SQLite database in memory, which is lost when the process ends.
    Memory,
    /// A PostgreSQL database, with what it takes to connect to it again.
    Postgres(Box<PostgresAddress>),
}

impl Store {
    /// Opens the database and brings its tables up to date. A missing SQLite file is created, and
    /// an existing one is made private to its owner. In an error, "it" is the database, which the
    /// caller names.
    #[cfg(test)]
    pub async fn open(database: &Database) -> anyhow::Result<Self> {
        let store = Self::open_unmigrated(database).await?;
        store.migrate().await?;
        Ok(store)
    }

    /// Does the same as [`Self::open`], but leaves the tables as they are.
    pub async fn open_unmigrated(database: &Database) -> anyhow::Result<Self> {
        // This cannot be refused: `mktemp` makes such a file, and so does a volume's setup.
        if let Database::File(path) = database
            && path
                .metadata()
                .is_ok_and(|file| file.is_file() && file.len() == 0)
        {
            tracing::warn!(
                "the state {database} is an empty file, so this gateway starts with NO stored API \
                 keys, usage or launched workers. If it held a state, stop now and restore a backup"
            );
        }
        let store = Self::open_as_it_is(database).await?;
        ensure!(
            !store.has_unfinished_copy().await?,
            "`usher state copy` has not finished copying into it; \
             run that again, or give a new file or an empty database"
        );
        Ok(store)
    }

    /// Opens the database whatever it holds, as the target of a copy has to be opened.
    pub async fn open_as_it_is(database: &Database) -> anyhow::Result<Self> {
        sqlx::any::install_default_drivers();
        match database {
            Database::File(path) => Self::open_file(path).await,
            Database::Postgres(url) => {
                let address = connect_in_time(PostgresAddress::probe(url)).await?;
                Ok(Self::new(
                    address.new_pools(),
                    Location::Postgres(address.into()),
                ))
            }
        }
    }

    /// Tells whether a gateway has ever used this database, without creating or changing anything.
    /// A missing SQLite file is an error.
    pub async fn exists_in(database: &Database) -> anyhow::Result<bool> {
        sqlx::any::install_default_drivers();
        let pool = match database {
            Database::File(path) => {
                let options = file_options(&path.canonicalize()?)?;
                connect(&options)
                    .await?
                    .close()
                    .await
                    .map_err(describe_error)?;
                // The store's own pool would turn on the write-ahead log, which changes the file.
                ConnectionPool::Sqlite(AnyPoolOptions::new().connect_lazy_with(options))
            }
            Database::Postgres(url) => {
                connect_in_time(PostgresAddress::probe(url))
                    .await?
                    .new_pools()
                    .main
            }
        };
        let found = sqlx::query("SELECT seed FROM signing_keys LIMIT 1")
            .fetch_optional(&pool)
            .await;
        pool.close().await;
        Ok(none_if_no_table(found).map_err(describe_error)?.is_some())
    }

    /// Opens an empty store that keeps nothing on disk.
    pub async fn in_memory() -> anyhow::Result<Self> {
        sqlx::any::install_default_drivers();
        let pool = sqlite_pool("sqlite::memory:".parse()?);
        // No other connection could see this database.
        let pools = Pools::new(pool.clone(), |_| pool.clone());
        let store = Self::new(pools, Location::Memory);
        store.migrate().await?;
        Ok(store)
    }

    /// Tells whether gateways on other machines may be using this store too.
    pub fn is_shared(&self) -> bool {
        matches!(*self.location, Location::Postgres(_))
    }

    /// Takes the exclusive right to start and stop the workers of a store that is not shared, and
    /// keeps it for as long as the store is open. Returns `false` if another process has that
    /// right. A shared store always returns `false`, since the gateways that share it elect a
    /// leader instead.
    pub fn try_lock_scaling(&self) -> std::io::Result<bool> {
        let Location::File {
            path, scaling_lock, ..
        } = &*self.location
        else {
            return Ok(!self.is_shared());
        };
        let mut scaling_lock = scaling_lock.lock();
        if scaling_lock.is_none() {
            let file = open_private_file(&path.with_added_extension("lock"))?;
            match file.try_lock() {
                Ok(()) => *scaling_lock = Some(file),
                Err(TryLockError::WouldBlock) => return Ok(false),
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
        Ok(true)
    }

    /// Gives up what [`Self::try_lock_scaling`] has taken, so that a successor can take it.
    pub fn unlock_scaling(&self) {
        if let Location::File { scaling_lock, .. } = &*self.location
            && let Some(file) = scaling_lock.lock().take()
        {
            // Closing alone would not do while a child that is being started has a copy of the file.
            let _ = file.unlock();
        }
    }

    /// Keeps other gateways from opening or migrating a SQLite file, until the guard is dropped.
    pub(super) fn lock_file(&self) -> std::io::Result<Option<FileLock<'_>>> {
        let Location::File { handle, .. } = &*self.location else {
            return Ok(None);
        };
        handle.lock()?;
        Ok(Some(FileLock(handle)))
    }

    /// Closes the connections. SQLite then moves its write-ahead log into the main file.
    pub async fn close(&self) {
        let pools = self.pools.lock().clone();
        let close_readers = async { tokio::join!(pools.reports.close(), pools.exports.close()) };
        let readers_closed = tokio::time::timeout(READERS_CLOSE_TIMEOUT, close_readers).await;
        let close_main = async {
            // SQLite moves the log by itself only when the last connection closes.
            if readers_closed.is_err() {
                self.checkpoint().await;
            }
            pools.main.close().await;
        };
        let _ = tokio::time::timeout(TIMEOUT, close_main).await;
    }

    /// Replaces the PostgreSQL pools. Otherwise connections to a server that has vanished would fill
    /// them until TCP gives up, a quarter of an hour later, and those to a former primary would stay
    /// for half an hour.
    ///
    /// Nothing happens if the `failed` pools have been replaced already. Several operations fail at
    /// once, and each would discard the connections that the others have just made.
    pub(super) fn reconnect(&self, failed: &Arc<Pools>) {
        let mut pools = self.pools.lock();
        if let Location::Postgres(address) = &*self.location
            && Arc::ptr_eq(&pools, failed)
        {
            *pools = Arc::new(address.new_pools());
        }
    }

    async fn open_file(path: &Path) -> anyhow::Result<Self> {
        // The file is created here because SQLite would make it readable by everyone. SQLite then
        // gives its other files the mode of this one.
        let handle = Arc::new(open_private_file(path)?);
        let path = path.canonicalize()?;
        // Without this lock, two gateways that start together would both set the file up.
        handle.lock()?;
        let options = file_options(&path)?;
        let mut connection = connect(&options).await?;
        sqlx::raw_sql(SQLITE_SETUP)
            .execute(&mut connection)
            .await
            .map_err(describe_error)?;
        connection.close().await.map_err(describe_error)?;
        // The file has proved to be a database, so its mode may be changed.
        if handle.metadata()?.permissions().mode() & GROUP_AND_OTHERS != 0 {
            handle
                .set_permissions(Permissions::from_mode(OWNER_ONLY))
                .context("other users can read it")?;
        }
        let main = sqlite_pool(options.clone());
        // The first read opens the write-ahead log, which then lasts as long as the connection.
        connect_in_time(sqlx::query("SELECT 1 FROM sqlite_master LIMIT 1").execute(&main)).await?;
        let check = FileCheck::new(&path, handle.clone())?;
        let pools = Pools::new(main, |size| sqlite_readers(options.clone(), size));
        handle.unlock()?;
        let location = Location::File {
            path,
            handle,
            check,
            scaling_lock: Mutex::default(),
        };
        Ok(Self::new(pools, location))
    }

    fn new(pools: Pools, location: Location) -> Self {
        Self {
            pools: Arc::new(Mutex::new(Arc::new(pools))),
            location: Arc::new(location),
            fallback_turn: Arc::default(),
        }
    }
}

/// Unlocks a file when it is dropped.
pub(super) struct FileLock<'a>(&'a File);

impl Drop for FileLock<'_> {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

/// Opens one connection without a pool. A pool would keep retrying, and then report only that it
/// had timed out.
async fn connect(options: &AnyConnectOptions) -> anyhow::Result<AnyConnection> {
    connect_in_time(AnyConnection::connect_with(options)).await
}

async fn connect_in_time<T>(
    connecting: impl Future<Output = sqlx::Result<T>>,
) -> anyhow::Result<T> {
    let connected = tokio::time::timeout(2 * TIMEOUT, connecting).await;
    connected
        .unwrap_or(Err(sqlx::Error::PoolTimedOut))
        .map_err(describe_error)
}

fn file_options(path: &Path) -> anyhow::Result<AnyConnectOptions> {
    let url = Url::from_file_path(path).map_err(|()| anyhow!("it is not the path of a file"))?;
    Ok(format!("sqlite://{}", url.path()).parse()?)
}

/// Opens a file, and creates it for its owner alone if it does not exist.
fn open_private_file(path: &Path) -> std::io::Result<File> {
    OpenOptions::new()
        .read(true)
        .append(true)
        .create(true)
        .mode(OWNER_ONLY)
        .open(path)
}

/// Makes a pool of one connection that is never closed. SQLite has one writer at a time anyway, and
/// a database in memory lasts only as long as its connection.
fn sqlite_pool(options: AnyConnectOptions) -> ConnectionPool {
    let pool = AnyPoolOptions::new()
        .acquire_timeout(LONG_TIMEOUT)
        .acquire_slow_threshold(Duration::MAX)
        .after_connect(|connection, _| {
            Box::pin(async {
                sqlx::Executor::execute(connection, SQLITE_SETUP)
                    .await
                    .map(drop)
            })
        })
        .max_connections(1)
        .idle_timeout(None)
        .max_lifetime(None)
        .test_before_acquire(false)
        .connect_lazy_with(options);
    ConnectionPool::Sqlite(pool)
}

/// Makes a pool for long reads. With a write-ahead log, they and the writer never wait for each other.
fn sqlite_readers(options: AnyConnectOptions, size: u32) -> ConnectionPool {
    let pool = AnyPoolOptions::new()
        .acquire_timeout(LONG_TIMEOUT)
        .acquire_slow_threshold(Duration::MAX)
        .max_connections(size)
        .idle_timeout(READER_IDLE_TIMEOUT)
        .connect_lazy_with(options);
    ConnectionPool::Sqlite(pool)
}

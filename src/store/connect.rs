//! Opens a database, making or upgrading its tables as needed.

use std::{
    fs::{File, OpenOptions, Permissions, TryLockError},
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, anyhow, bail};
use sqlx::{
    AnyConnection, AnyPool, Connection,
    any::{AnyConnectOptions, AnyPoolOptions},
    migrate::{MigrateError, Migrator},
};
use url::Url;

use super::{LONG_TIMEOUT, Store, TIMEOUT, explain};
use crate::config::Database;

static MIGRATIONS: Migrator = sqlx::migrate!("src/store/migrations");

const POSTGRES_CONNECTIONS: u32 = 4;
/// A gateway that freezes in a transaction must not keep its locks, one of which is on the lease.
const POSTGRES_SETUP: &str =
    "SET idle_in_transaction_session_timeout = '3s'; SET client_min_messages = warning";
const SQLITE_SETUP: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL";

pub(super) enum Home {
    File {
        path: PathBuf,
        /// Outlives the connection: closing any handle to a file drops the locks that SQLite holds on it.
        _handle: File,
        control: OnceLock<File>,
    },
    Memory,
    Postgres(AnyConnectOptions),
}

impl Store {
    pub async fn open(database: &Database) -> anyhow::Result<Self> {
        sqlx::any::install_default_drivers();
        match database {
            Database::File(path) => Self::open_file(path).await,
            Database::Postgres(url) => {
                let options: AnyConnectOptions = url.as_str().parse().map_err(explain)?;

                connect(&options).await?.close().await.map_err(explain)?;
                Self::migrated(postgres_pool(options.clone()), || {
                    Ok(Home::Postgres(options))
                })
                .await
            }
        }
    }

    /// Whether a gateway has used it. Nothing is made or changed.
    pub async fn is_in(database: &Database) -> anyhow::Result<bool> {
        sqlx::any::install_default_drivers();
        let options = match database {
            Database::File(path) => file_options(&path.canonicalize()?)?,
            Database::Postgres(url) => url.as_str().parse().map_err(explain)?,
        };
        let mut connection = connect(&options).await?;
        let found = sqlx::query("SELECT seed FROM signing_keys")
            .fetch_optional(&mut connection)
            .await;
        connection.close().await.map_err(explain)?;
        Ok(found.is_ok_and(|row| row.is_some()))
    }

    pub async fn in_memory() -> anyhow::Result<Self> {
        sqlx::any::install_default_drivers();
        Self::migrated(sqlite_pool("sqlite::memory:".parse()?), || Ok(Home::Memory)).await
    }

    /// Whether gateways on other machines may be using it too.
    pub fn is_shared(&self) -> bool {
        matches!(*self.home, Home::Postgres(_))
    }

    /// Takes the right to start and stop the workers of a state that is not shared, for as long as this store lives.
    /// `false` if another process has it.
    pub fn try_to_control(&self) -> std::io::Result<bool> {
        let Home::File { path, control, .. } = &*self.home else {
            return Ok(!self.is_shared());
        };
        if control.get().is_none() {
            let file = private_file(&path.with_added_extension("lock"))?;
            match file.try_lock() {
                Ok(()) => drop(control.set(file)),
                Err(TryLockError::WouldBlock) => return Ok(false),
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
        Ok(true)
    }

    /// It also folds SQLite's journal.
    pub async fn close(&self) {
        let _ = tokio::time::timeout(TIMEOUT, self.pool().close()).await;
    }

    /// Connections to a server that has vanished would fill the pool until TCP gives up, a quarter of an hour later.
    pub(super) fn reconnect(&self) {
        if let Home::Postgres(options) = &*self.home {
            *self.pool.lock() = postgres_pool(options.clone());
        }
    }

    async fn open_file(path: &Path) -> anyhow::Result<Self> {
        // SQLite would make the file readable by all. It gives its journal files the mode of the main one.
        let (handle, path) = (private_file(path)?, path.canonicalize()?);
        // Two gateways that start together would both run the migrations.
        handle.lock()?;
        let options = file_options(&path)?;
        let mut first = connect(&options).await?;
        sqlx::raw_sql(SQLITE_SETUP)
            .execute(&mut first)
            .await
            .map_err(explain)?;
        first.close().await.map_err(explain)?;
        if handle.metadata()?.permissions().mode() & 0o077 != 0 {
            handle
                .set_permissions(Permissions::from_mode(0o600))
                .context("other users can read it")?;
        }
        let home = || {
            Ok(handle.unlock().map(|()| Home::File {
                path,
                _handle: handle,
                control: OnceLock::new(),
            })?)
        };
        Self::migrated(sqlite_pool(options), home).await
    }

    async fn migrated(
        pool: AnyPool,
        home: impl FnOnce() -> anyhow::Result<Home>,
    ) -> anyhow::Result<Self> {
        match tokio::time::timeout(LONG_TIMEOUT, MIGRATIONS.run(&pool)).await {
            Ok(Ok(())) => Ok(Self {
                pool: Arc::new(pool.into()),
                home: Arc::new(home()?),
            }),
            Ok(Err(MigrateError::VersionMissing(_))) => {
                bail!("a later release of usher has upgraded it")
            }
            Ok(Err(MigrateError::VersionMismatch(_))) => {
                bail!("it holds another program's tables; give usher a database of its own")
            }
            Ok(Err(MigrateError::Execute(error) | MigrateError::ExecuteMigration(error, _))) => {
                Err(explain(error))
            }
            Ok(Err(error)) => bail!("{error}"),
            Err(_) => bail!("another program has kept its tables locked for {LONG_TIMEOUT:?}"),
        }
    }
}

/// Not through a pool, which would keep trying and then say only that its time is up.
async fn connect(options: &AnyConnectOptions) -> anyhow::Result<AnyConnection> {
    let connected = tokio::time::timeout(2 * TIMEOUT, AnyConnection::connect_with(options)).await;
    connected
        .unwrap_or(Err(sqlx::Error::PoolTimedOut))
        .map_err(explain)
}

fn file_options(path: &Path) -> anyhow::Result<AnyConnectOptions> {
    let url = Url::from_file_path(path).map_err(|()| anyhow!("it is not the path of a file"))?;
    Ok(format!("sqlite://{}", url.path()).parse()?)
}

fn private_file(path: &Path) -> std::io::Result<File> {
    OpenOptions::new()
        .append(true)
        .create(true)
        .mode(0o600)
        .open(path)
}

/// SQLite has one writer at a time, and a database in memory lasts only as long as its connection.
fn sqlite_pool(options: AnyConnectOptions) -> AnyPool {
    let lasting = pool_with(SQLITE_SETUP)
        .max_connections(1)
        .idle_timeout(None)
        .max_lifetime(None);
    lasting
        .test_before_acquire(false)
        .connect_lazy_with(options)
}

fn postgres_pool(options: AnyConnectOptions) -> AnyPool {
    pool_with(POSTGRES_SETUP)
        .max_connections(POSTGRES_CONNECTIONS)
        .connect_lazy_with(options)
}

fn pool_with(setup: &'static str) -> AnyPoolOptions {
    AnyPoolOptions::new()
        .acquire_timeout(LONG_TIMEOUT)
        .acquire_slow_threshold(Duration::MAX)
        .after_connect(move |connection, _| {
            Box::pin(async move { sqlx::Executor::execute(connection, setup).await.map(drop) })
        })
}

//! The store: the database in which a gateway keeps what must outlast a restart, and through which
//! several gateways cooperate. Users know it as the "state".
//!
//! It holds API keys, signing keys, usage with its billing marks, the marks of drained workers, the
//! groups' rollouts, the spend at fallbacks, and a launch record for each worker that usher has
//! started.
//!
//! It also holds the gateways' heartbeats, and the leadership lease, which says which gateway
//! scales. It is a SQLite file for one gateway, or PostgreSQL for several, and the same statements
//! run on both. The tables are described in `migrations/`.

mod cluster;
mod connect;
mod copy;
mod drain_marks;
mod fallback_spend;
mod file_check;
mod keys;
mod launches;
mod migrate;
mod pool;
mod postgres;
mod rollouts;
mod secrets;
mod spend;
mod usage;

use std::{sync::Arc, time::Duration};

use anyhow::anyhow;
use parking_lot::Mutex;

pub use self::{
    cluster::HeartbeatRow,
    copy::HOLDS_A_STATE,
    drain_marks::{DrainMark, MAX_DRAIN_MARKS},
    fallback_spend::FallbackAccount,
    keys::{PreviousSecret, StoredKey},
    launches::LaunchRecord,
    rollouts::PendingDecision,
};
use self::{
    connect::Location,
    pool::{ConnectionPool, Pools, Transaction},
};
use crate::text::excerpt;

/// The longest that an ordinary operation may take.
const TIMEOUT: Duration = Duration::from_secs(4);
/// The longest that it may take to read all API keys, to sum the usage, or to upgrade the tables.
const LONG_TIMEOUT: Duration = Duration::from_secs(60);
/// How much of a database's own error message is passed on.
const MAX_ERROR_CHARS: usize = 300;
/// The SQLSTATE with which PostgreSQL refuses a write on a standby, or on a read-only database.
const READ_ONLY: &str = "25006";

/// A handle to the database. Clones share their connections.
#[derive(Clone)]
pub struct Store {
    /// The connections. The mutex lets `reconnect` replace them all, and is never held over a
    /// query.
    pools: Arc<Mutex<Arc<Pools>>>,
    location: Arc<Location>,
    /// Held while this process changes the spend at a fallback.
    fallback_turn: Arc<tokio::sync::Mutex<()>>,
}

/// Data of which each gateway keeps a copy in memory. Each has a revision number in the store, so
/// that a gateway reloads its copy only after a change.
#[derive(Debug, Clone, Copy)]
pub enum TrackedTable {
    /// The API keys and the signing keys, which share one revision.
    Keys,
    /// The launch records.
    Launches,
    /// The marks of the workers that an operator has drained.
    DrainMarks,
}

impl TrackedTable {
    /// Returns the value of the `subject` column in the `revisions` table.
    fn name(self) -> &'static str {
        match self {
            Self::Keys => "keys",
            Self::Launches => "launches",
            Self::DrainMarks => "drain_marks",
        }
    }
}

impl Store {
    /// Returns a number that rises with every change to `table`. Read it before the table, so that
    /// a change between the two reads causes another reload and is not missed.
    pub async fn revision(&self, table: TrackedTable) -> anyhow::Result<i64> {
        let select = sqlx::query_scalar("SELECT revision FROM revisions WHERE subject = $1")
            .bind(table.name());
        self.with_timeout(select.fetch_one(&self.pool())).await
    }

    /// Begins a transaction that raises the table's revision. Writing that one row first also makes
    /// concurrent changes to the table take turns.
    async fn begin_change(&self, table: TrackedTable) -> sqlx::Result<Box<Transaction>> {
        let mut change = self.pool().begin().await?;
        sqlx::query("UPDATE revisions SET revision = revision + 1 WHERE subject = $1")
            .bind(table.name())
            .execute(&mut *change)
            .await?;
        Ok(change)
    }

    /// Commits a transaction. The change is on disk when this returns.
    async fn commit(&self, change: Box<Transaction>) -> sqlx::Result<()> {
        change.commit().await?;
        self.checkpoint().await;
        Ok(())
    }

    /// Tries to move SQLite's write-ahead log into the main file, for backups of that file alone.
    /// Another process's reader can hold that back. It does nothing on PostgreSQL.
    async fn checkpoint(&self) {
        if !self.is_shared() {
            // A failure loses nothing: the changes stay safe in the log.
            let _ = sqlx::query("PRAGMA wal_checkpoint(PASSIVE)")
                .execute(&self.pool())
                .await;
        }
    }

    /// Returns the connections for writes and short reads, which keys and launches depend on.
    fn pool(&self) -> ConnectionPool {
        self.pools.lock().main.clone()
    }

    /// Returns the connection for long reads that usher makes by itself, such as sums of spend.
    /// Run them under [`LONG_TIMEOUT`].
    fn report_pool(&self) -> ConnectionPool {
        self.pools.lock().reports.clone()
    }

    /// Returns the connections for long reads that someone asks for, such as the usage export.
    /// However many are asked for or abandoned, they hold up only each other.
    fn export_pool(&self) -> ConnectionPool {
        self.pools.lock().exports.clone()
    }

    /// Fails if a SQLite store's files are no longer the ones that the next start would open.
    async fn check_files(&self) -> anyhow::Result<()> {
        match &*self.location {
            Location::File { check, .. } => check.run(&self.pool()).await,
            Location::Memory | Location::Postgres(_) => Ok(()),
        }
    }

    /// Runs a database operation under the ordinary [`TIMEOUT`].
    async fn with_timeout<T>(
        &self,
        work: impl Future<Output = sqlx::Result<T>>,
    ) -> anyhow::Result<T> {
        self.with_custom_timeout(TIMEOUT, work).await
    }

    /// Runs a database operation for at most `limit`. If PostgreSQL does not answer or has turned
    /// read-only, later operations get fresh connections, which after a failover reach the new
    /// primary.
    async fn with_custom_timeout<T>(
        &self,
        limit: Duration,
        work: impl Future<Output = sqlx::Result<T>>,
    ) -> anyhow::Result<T> {
        let used_pools = self.pools.lock().clone();
        // The first check keeps a change out of a damaged file. The second keeps one from being
        // acknowledged if the file went meanwhile.
        let checked_work = async {
            self.check_files().await?;
            let result = work.await;
            self.check_files().await?;
            anyhow::Ok(result)
        };
        let result = tokio::time::timeout(limit, Box::pin(checked_work))
            .await
            .unwrap_or(Ok(Err(sqlx::Error::PoolTimedOut)))?;
        if let Err(error) = &result
            && (matches!(error, sqlx::Error::PoolTimedOut) || is_read_only(error))
        {
            self.reconnect(&used_pools);
        }
        result.map_err(describe_error)
    }
}

fn is_read_only(error: &sqlx::Error) -> bool {
    let code = error.as_database_error().and_then(|error| error.code());
    code.is_some_and(|code| code == READ_ONLY)
}

/// Turns a database error into one short line for an operator.
fn describe_error(error: sqlx::Error) -> anyhow::Error {
    match error {
        sqlx::Error::PoolTimedOut => anyhow!("the database does not answer"),
        _ if is_read_only(&error) => {
            anyhow!("the database is read-only; its address has to lead to the primary")
        }
        sqlx::Error::Database(error) => {
            anyhow!(
                "the database says: {}",
                excerpt(error.message(), MAX_ERROR_CHARS)
            )
        }
        other => anyhow!("{}", excerpt(&other.to_string(), MAX_ERROR_CHARS)),
    }
}

/// Turns a query's error for a missing table into a result with no row.
fn none_if_no_table<T>(result: sqlx::Result<Option<T>>) -> sqlx::Result<Option<T>> {
    /// PostgreSQL's code for that error. SQLite has none of its own.
    const UNDEFINED_TABLE: &str = "42P01";
    match result {
        Err(sqlx::Error::Database(error))
            if error.code().as_deref() == Some(UNDEFINED_TABLE)
                || error.message().starts_with("no such table") =>
        {
            Ok(None)
        }
        result => result,
    }
}

#[cfg(test)]
mod fallback_spend_tests;
#[cfg(test)]
mod fault_tests;
#[cfg(test)]
mod tests;

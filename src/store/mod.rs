//! What gateways keep between starts and share with each other. The same statements run on SQLite and PostgreSQL.

mod cluster;
mod connect;
mod copy;
mod keys;
mod launches;
mod secrets;
mod usage;

use std::{sync::Arc, time::Duration};

use anyhow::anyhow;
use parking_lot::Mutex;
use sqlx::{Any, AnyPool, Transaction};

use self::connect::Home;
pub use self::{cluster::HeartbeatRow, keys::StoredKey, launches::LaunchRecord};
use crate::text::excerpt;

/// The longest that one operation takes, and the same for one that may read a whole table.
const TIMEOUT: Duration = Duration::from_secs(4);
const LONG_TIMEOUT: Duration = Duration::from_secs(60);

/// Clones share their connections.
#[derive(Clone)]
pub struct Store {
    pool: Arc<Mutex<AnyPool>>,
    home: Arc<Home>,
}

/// Tables that gateways keep a copy of.
#[derive(Debug, Clone, Copy)]
pub enum Subject {
    /// API keys and signing keys.
    Keys,
    Launches,
}

impl Subject {
    fn name(self) -> &'static str {
        match self {
            Self::Keys => "keys",
            Self::Launches => "launches",
        }
    }
}

impl Store {
    /// It differs after every change to the subject. Read it before the subject itself.
    pub async fn revision(&self, subject: Subject) -> anyhow::Result<i64> {
        let select = sqlx::query_scalar("SELECT revision FROM revisions WHERE subject = $1")
            .bind(subject.name());
        self.timely(select.fetch_one(&self.pool())).await
    }

    /// Changes to one subject take turns, since each begins by writing the same row.
    async fn begin_change(&self, subject: Subject) -> sqlx::Result<Transaction<'static, Any>> {
        let mut change = self.pool().begin().await?;
        let raise = sqlx::query("UPDATE revisions SET revision = revision + 1 WHERE subject = $1");
        raise.bind(subject.name()).execute(&mut *change).await?;
        Ok(change)
    }

    /// The change is on disk when this returns.
    async fn commit(&self, change: Transaction<'static, Any>) -> sqlx::Result<()> {
        change.commit().await?;
        self.fold_journal().await;
        Ok(())
    }

    /// Folds SQLite's journal into the main file, so that a copy of that one file lacks no key or launch.
    async fn fold_journal(&self) {
        if !self.is_shared() {
            // What is in the journal is safe there.
            let _ = sqlx::query("PRAGMA wal_checkpoint(PASSIVE)")
                .execute(&self.pool())
                .await;
        }
    }

    fn pool(&self) -> AnyPool {
        self.pool.lock().clone()
    }

    async fn timely<T>(&self, work: impl Future<Output = sqlx::Result<T>>) -> anyhow::Result<T> {
        self.within(TIMEOUT, work).await
    }

    async fn within<T>(
        &self,
        limit: Duration,
        work: impl Future<Output = sqlx::Result<T>>,
    ) -> anyhow::Result<T> {
        let result = tokio::time::timeout(limit, work)
            .await
            .unwrap_or(Err(sqlx::Error::PoolTimedOut));
        if matches!(result, Err(sqlx::Error::PoolTimedOut)) {
            self.reconnect();
        }
        result.map_err(explain)
    }
}

fn explain(error: sqlx::Error) -> anyhow::Error {
    match error {
        sqlx::Error::PoolTimedOut => anyhow!("the database does not answer"),
        sqlx::Error::Database(error) => {
            anyhow!("the database says: {}", excerpt(error.message(), 300))
        }
        other => anyhow!("{}", excerpt(&other.to_string(), 300)),
    }
}

#[cfg(test)]
mod tests;

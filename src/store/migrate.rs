//! Creates or upgrades a store's tables. An older release refuses a store that has been upgraded, so
//! a gateway can first find out whether a migration is needed, and whether it would work.
//!
//! In the errors, "it" is the database, which the caller names.

use anyhow::bail;
use sqlx::migrate::{MigrateError, Migrator};

use super::{LONG_TIMEOUT, Store, describe_error};

pub(super) static MIGRATIONS: Migrator = sqlx::migrate!("src/store/migrations");

impl Store {
    /// Tells whether the tables are exactly those of this release.
    pub async fn is_up_to_date(&self) -> bool {
        let select =
            sqlx::query_as("SELECT version, checksum FROM _sqlx_migrations ORDER BY version");
        // A new database has no such table. Any other error is reported by the migration.
        let applied: Vec<(i64, Vec<u8>)> = self
            .with_timeout(select.fetch_all(&self.pool()))
            .await
            .unwrap_or_default();
        let known = MIGRATIONS
            .iter()
            .map(|one| (one.version, one.checksum.to_vec()));
        known.eq(applied)
    }

    /// Returns the store's random id without making one, or `None` if none can be read.
    pub async fn existing_id(&self) -> Option<String> {
        let select = sqlx::query_scalar("SELECT owner FROM identity");
        self.with_timeout(select.fetch_one(&self.pool())).await.ok()
    }

    /// Brings the tables up to date.
    pub async fn migrate(&self) -> anyhow::Result<()> {
        // Without this lock, two gateways that start together would both migrate a SQLite file.
        let _lock = self.lock_file()?;
        explain(MIGRATIONS.run(&self.pool())).await
    }

    /// Runs the migrations in a transaction that is rolled back.
    pub async fn rehearse_migration(&self) -> anyhow::Result<()> {
        let _lock = self.lock_file()?;
        // SQLite fails a transaction that has read first, if another process writes meanwhile.
        let begin = if self.is_shared() {
            "BEGIN"
        } else {
            "BEGIN IMMEDIATE"
        };
        explain(async {
            let mut transaction = self.pool().begin_with(begin).await?;
            MIGRATIONS.run(&mut *transaction).await?;
            Ok(transaction.rollback().await?)
        })
        .await
    }
}

/// Runs a migration under a time limit, and words its error for an operator.
async fn explain(migration: impl Future<Output = Result<(), MigrateError>>) -> anyhow::Result<()> {
    let Ok(result) = tokio::time::timeout(LONG_TIMEOUT, migration).await else {
        bail!("another program has kept its tables locked for {LONG_TIMEOUT:?}");
    };
    match result {
        Ok(()) => Ok(()),
        Err(MigrateError::VersionMissing(_)) => bail!("a later release of usher has upgraded it"),
        Err(MigrateError::VersionMismatch(_)) => {
            bail!("it holds another program's tables; give usher a database of its own")
        }
        Err(MigrateError::Execute(error) | MigrateError::ExecuteMigration(error, _)) => {
            Err(describe_error(error))
        }
        Err(error) => bail!("{error}"),
    }
}

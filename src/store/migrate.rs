//! Creates or upgrades a store's tables. An older release refuses a store that has been upgraded, so
//! a gateway can first find out whether a migration is needed, and whether it would work.
//!
//! In the errors, "it" is the database, which the caller names.

use std::sync::LazyLock;

use anyhow::bail;
use sqlx::migrate::{MigrateError, Migrator};

use super::{
    LONG_TIMEOUT, Store, describe_error,
    pool::{Pool, Transaction},
};

/// The migrations, without sqlx's own lock. That belongs to a session, so a pooler would keep it.
pub(super) static MIGRATIONS: LazyLock<Migrator> = LazyLock::new(|| {
    let mut migrations = sqlx::migrate!("src/store/migrations");
    migrations.set_locking(false);
    migrations
});
/// Makes gateways that start together on PostgreSQL migrate in turns. The number spells "usher".
const POSTGRES_LOCK: &str = "SELECT pg_advisory_xact_lock(504447395186)";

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
        match self.pool() {
            Pool::Sqlite(pool) => explain(MIGRATIONS.run(&pool)).await,
            // One transaction keeps all statements on one of a pooler's server connections.
            pool @ Pool::Postgres { .. } => {
                explain(async { Ok(migrate_in_transaction(&pool).await?.commit().await?) }).await
            }
        }
    }

    /// Runs the migrations in a transaction that is rolled back.
    pub async fn rehearse_migration(&self) -> anyhow::Result<()> {
        let _lock = self.lock_file()?;
        let pool = self.pool();
        explain(async { Ok(migrate_in_transaction(&pool).await?.rollback().await?) }).await
    }
}

/// Runs the migrations in a new transaction, and returns that still open.
async fn migrate_in_transaction(pool: &Pool) -> Result<Box<Transaction>, MigrateError> {
    let mut transaction = match pool {
        // SQLite fails a transaction that has read first, if another process writes meanwhile.
        Pool::Sqlite(pool) => Transaction::Sqlite(pool.begin_with("BEGIN IMMEDIATE").await?).into(),
        Pool::Postgres { .. } => pool.begin().await?,
    };
    let last_version = None;
    let only_record = false;
    match &mut *transaction {
        Transaction::Sqlite(open) => {
            let migrating = MIGRATIONS.run_direct(last_version, &mut **open, only_record);
            migrating.await?;
        }
        Transaction::Postgres(open) => {
            sqlx::raw_sql(POSTGRES_LOCK).execute(&mut **open).await?;
            let migrating = MIGRATIONS.run_direct(last_version, &mut **open, only_record);
            migrating.await?;
        }
    }
    Ok(transaction)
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

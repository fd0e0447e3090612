//! Creates or upgrades a store's tables.
//!
//! A release refuses a store whose table `_sqlx_migrations` lists a migration that it does not know.
//! That is right for a change that it would misread. But after a migration that only adds tables, it
//! would keep an old gateway from restarting beside new ones, and an operator from going back. So
//! such *additive* migrations are listed in a table of their own, where unknown entries are ignored.
//!
//! On a new database all the other migrations run first, so none of them can rely on an additive one.
//!
//! In the errors, "it" is the database, which the caller names.

use std::sync::LazyLock;

use anyhow::bail;
use sqlx::{
    AssertSqlSafe,
    migrate::{Migrate, MigrateError, Migrator},
};

use super::{
    LONG_TIMEOUT, Store, describe_error,
    pool::{ConnectionPool, Transaction},
};

/// The migrations that every gateway on a store has to know, and then the additive ones.
static MIGRATORS: LazyLock<[Migrator; 2]> = LazyLock::new(|| {
    let mut required = sqlx::migrate!("src/store/migrations");
    let mut additive = sqlx::migrate!("src/store/migrations/additive");
    additive.dangerous_set_table_name("additive_migrations");
    additive.set_ignore_missing(true);
    // sqlx's own lock belongs to a session, so a pooler would keep it.
    required.set_locking(false);
    additive.set_locking(false);
    [required, additive]
});
/// Makes gateways that start together on PostgreSQL migrate in turns. The number spells "usher".
const POSTGRES_LOCK: &str = "SELECT pg_advisory_xact_lock(504447395186)";

impl Store {
    /// Tells whether this release can use the tables as they are.
    pub async fn is_up_to_date(&self) -> bool {
        for migrator in MIGRATORS.iter() {
            if !self.has_applied(migrator).await {
                return false;
            }
        }
        true
    }

    async fn has_applied(&self, migrator: &Migrator) -> bool {
        let table = &migrator.table_name;
        let statement = format!("SELECT version, checksum FROM {table} ORDER BY version");
        let select = sqlx::query_as(AssertSqlSafe(statement));
        // A new database has no such table. If another error lasts, the migration reports it.
        let mut applied: Vec<(i64, Vec<u8>)> = self
            .with_timeout(select.fetch_all(&self.pool()))
            .await
            .unwrap_or_default();
        if migrator.ignore_missing {
            applied.retain(|(version, _)| migrator.version_exists(*version));
        }
        let known = migrator
            .iter()
            .map(|one| (one.version, one.checksum.to_vec()));
        known.eq(applied)
    }

    /// Tells whether a later release has added tables, which this one ignores.
    pub async fn has_later_tables(&self) -> anyhow::Result<bool> {
        let [_, additive] = &*MIGRATORS;
        let select = sqlx::query_scalar("SELECT version FROM additive_migrations");
        let applied: Vec<i64> = self.with_timeout(select.fetch_all(&self.pool())).await?;
        Ok(!applied.into_iter().all(|one| additive.version_exists(one)))
    }

    /// Brings the tables up to date.
    pub async fn migrate(&self) -> anyhow::Result<()> {
        // Without this lock, two gateways that start together would both migrate a SQLite file.
        let _lock = self.lock_file()?;
        match self.pool() {
            ConnectionPool::Sqlite(pool) => {
                explain(async { run_migrations(&mut *pool.acquire().await?).await }).await
            }
            // One transaction keeps all statements on one of a pooler's server connections.
            pool @ ConnectionPool::Postgres { .. } => {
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
async fn migrate_in_transaction(pool: &ConnectionPool) -> Result<Box<Transaction>, MigrateError> {
    let mut transaction = match pool {
        // SQLite fails a transaction that has read first, if another process writes meanwhile.
        ConnectionPool::Sqlite(pool) => {
            Transaction::Sqlite(pool.begin_with("BEGIN IMMEDIATE").await?).into()
        }
        ConnectionPool::Postgres { .. } => pool.begin().await?,
    };
    match &mut *transaction {
        Transaction::Sqlite(open) => run_migrations(&mut **open).await?,
        Transaction::Postgres(open) => {
            sqlx::raw_sql(POSTGRES_LOCK).execute(&mut **open).await?;
            run_migrations(&mut **open).await?;
        }
    }
    Ok(transaction)
}

async fn run_migrations(connection: &mut impl Migrate) -> Result<(), MigrateError> {
    let last_version = None;
    let only_record = false;
    for migrator in MIGRATORS.iter() {
        let migrating = migrator.run_direct(last_version, connection, only_record);
        migrating.await?;
    }
    Ok(())
}

/// Runs a migration under a time limit, and words its error for an operator.
async fn explain(migration: impl Future<Output = Result<(), MigrateError>>) -> anyhow::Result<()> {
    let Ok(result) = tokio::time::timeout(LONG_TIMEOUT, migration).await else {
        bail!(
            "it has not answered for {LONG_TIMEOUT:?}; another program may have locked its tables"
        );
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

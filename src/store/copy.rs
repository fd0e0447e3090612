//! Copies a gateway's store (database) into an empty one, to back it up or to move it between
//! SQLite and PostgreSQL.
//!
//! The target has a table `unfinished_copy` from before its own tables are made until the copied
//! rows are committed. No gateway starts on a store with that table, so a copy that was interrupted
//! never passes for a state that happens to be empty.

use anyhow::ensure;
use futures_util::TryStreamExt;
use sqlx::{
    Any, AssertSqlSafe, Row,
    any::{AnyArguments, AnyRow},
    query::Query,
};

use self::ColumnType::{Integer, Real, Text};
use super::{
    Store, describe_error,
    pool::{ConnectionPool, Transaction},
};

/// Why a target is refused. "It" is the target, which the caller names.
pub const HOLDS_A_STATE: &str =
    "it holds a state already, and nothing was changed; give a new file or an empty database";

const MARK_UNFINISHED: &str = "CREATE TABLE unfinished_copy (unused BIGINT)";
const MARK_FINISHED: &str = "DROP TABLE unfinished_copy";

/// With at most eight columns, this many rows stay far below either database's limit on the
/// parameters of one statement.
pub(super) const ROWS_PER_INSERT: usize = 500;

/// The SQL type of a column. Only an integer may be `NULL`.
#[derive(Clone, Copy)]
enum ColumnType {
    Text,
    Integer,
    Real,
}

/// The tables to copy, with the types of their columns in order. The other tables only coordinate
/// the running gateways, or record the migrations.
const TABLES: [(&str, &[ColumnType]); 12] = [
    ("signing_keys", &[Integer, Text, Integer]),
    ("secrets", &[Text, Text]),
    ("identity", &[Integer, Text]),
    ("billing_marks", &[Text, Text, Text, Integer, Integer]),
    ("drain_marks", &[Text, Text, Integer]),
    ("api_keys", &[Text, Text, Text, Integer, Integer]),
    ("previous_secrets", &[Text, Text, Integer]),
    (
        "launches",
        &[Text, Text, Text, Text, Text, Real, Text, Integer],
    ),
    (
        "key_usage",
        &[
            Integer, Text, Text, Integer, Integer, Integer, Integer, Real,
        ],
    ),
    (
        "usage_details",
        &[
            Integer, Text, Text, Integer, Integer, Text, Integer, Integer,
        ],
    ),
    ("usage_units", &[Integer, Text, Text, Integer, Integer]),
    ("fallback_spend", &[Integer, Text, Text, Integer]),
];

impl Store {
    /// Copies a snapshot of this store into `target`, all or nothing. Returns the name and the
    /// number of rows of each table. The target's tables are made or brought up to date. Fails if
    /// it has data; "it" in that error is the target, which the caller names.
    pub async fn copy_into(&self, target: &Self) -> anyhow::Result<Vec<(&'static str, usize)>> {
        target.prepare_for_copy().await?;
        let mut reading = self.begin_copy(self.report_pool()).await?;
        let mut writing = target.begin_copy(target.pool()).await?;
        let mut counts = Vec::new();
        for (table, columns) in TABLES {
            let count = copy_table(&mut reading, &mut writing, table, columns)
                .await
                .map_err(describe_error)?;
            counts.push((table, count));
        }
        let finished = sqlx::query(MARK_FINISHED).execute(&mut *writing).await;
        finished.map_err(describe_error)?;
        self.check_files().await?;
        target.commit(writing).await.map_err(describe_error)?;
        target.check_files().await?;
        Ok(counts)
    }

    /// Tells whether a copy into this store has begun, and is still running or was interrupted.
    pub(super) async fn has_unfinished_copy(&self) -> anyhow::Result<bool> {
        let select = sqlx::query(if self.is_shared() {
            "SELECT 1 WHERE to_regclass('unfinished_copy') IS NOT NULL"
        } else {
            "SELECT 1 FROM sqlite_master WHERE name = 'unfinished_copy'"
        });
        let row = self
            .with_timeout(select.fetch_optional(&self.pool()))
            .await?;
        Ok(row.is_some())
    }

    /// Marks this store as the target of a copy, and makes its tables. A store that turns out not
    /// to be fit for that is left without a new mark.
    async fn prepare_for_copy(&self) -> anyhow::Result<()> {
        let pool = self.pool();
        let was_marked = self.has_unfinished_copy().await?;
        if !was_marked {
            self.with_timeout(sqlx::query(MARK_UNFINISHED).execute(&pool))
                .await?;
        }
        let result = self.make_empty_tables().await;
        if result.is_err() && !was_marked {
            self.with_timeout(sqlx::query(MARK_FINISHED).execute(&pool))
                .await?;
        }
        result
    }

    async fn make_empty_tables(&self) -> anyhow::Result<()> {
        self.migrate().await?;
        for (table, _) in TABLES {
            let select = sqlx::query(AssertSqlSafe(format!("SELECT 1 FROM {table} LIMIT 1")));
            let row = self
                .with_timeout(select.fetch_optional(&self.pool()))
                .await?;
            ensure!(row.is_none(), HOLDS_A_STATE);
        }
        Ok(())
    }

    /// Begins a transaction that sees one snapshot throughout, and may sit idle while the other
    /// side works. A SQLite transaction does both by default.
    async fn begin_copy(&self, pool: ConnectionPool) -> anyhow::Result<Box<Transaction>> {
        let mut copy = pool.begin().await.map_err(describe_error)?;
        if self.is_shared() {
            let setup = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; \
                         SET LOCAL idle_in_transaction_session_timeout = 0; \
                         SET LOCAL statement_timeout = 0";
            sqlx::raw_sql(setup)
                .execute(&mut *copy)
                .await
                .map_err(describe_error)?;
        }
        Ok(copy)
    }
}

/// Copies every row of `table`, and returns how many there were.
async fn copy_table(
    from: &mut Transaction,
    to: &mut Transaction,
    table: &str,
    columns: &[ColumnType],
) -> sqlx::Result<usize> {
    let rows = sqlx::query(AssertSqlSafe(format!("SELECT * FROM {table}"))).fetch(from);
    let mut batches = rows.try_chunks(ROWS_PER_INSERT);
    let mut count = 0;
    while let Some(batch) = batches.try_next().await.map_err(|error| error.1)? {
        let values = placeholders(batch.len(), columns.len());
        let mut insert = sqlx::query(AssertSqlSafe(format!(
            "INSERT INTO {table} VALUES {values}"
        )));
        for row in &batch {
            insert = bind_row(insert, row, columns)?;
        }
        insert.execute(&mut *to).await?;
        count += batch.len();
    }
    Ok(count)
}

/// Returns the parameters of a multi-row insert, such as `($1, $2), ($3, $4)` for two rows of two.
pub(super) fn placeholders(rows: usize, columns: usize) -> String {
    let one_row = |row: usize| {
        let parameters: Vec<_> = (1..=columns)
            .map(|column| format!("${}", row * columns + column))
            .collect();
        format!("({})", parameters.join(", "))
    };
    (0..rows).map(one_row).collect::<Vec<_>>().join(", ")
}

type Insert = Query<'static, Any, AnyArguments>;

/// Binds each value of `row` as the next parameter of `insert`.
fn bind_row(mut insert: Insert, row: &AnyRow, columns: &[ColumnType]) -> sqlx::Result<Insert> {
    for (index, column) in columns.iter().enumerate() {
        insert = match column {
            Text => insert.bind(row.try_get::<String, _>(index)?),
            Integer => insert.bind(row.try_get::<Option<i64>, _>(index)?),
            Real => insert.bind(row.try_get::<f64, _>(index)?),
        };
    }
    Ok(insert)
}

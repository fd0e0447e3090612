//! Copies a gateway's store (database) into an empty one, to back it up or to move it between
//! SQLite and PostgreSQL.

use anyhow::ensure;
use futures_util::TryStreamExt;
use sqlx::{
    Any, AssertSqlSafe, Row,
    any::{AnyArguments, AnyRow},
    query::Query,
};

use self::ColumnType::{Integer, Real, Text};
use super::{Store, describe_error, pool::Transaction};

/// With at most eight columns, this many rows stay far below either database's limit on the
/// parameters of one statement.
const ROWS_PER_INSERT: usize = 500;

/// The SQL type of a column. Only an integer may be `NULL`.
#[derive(Clone, Copy)]
enum ColumnType {
    Text,
    Integer,
    Real,
}

/// The tables to copy, with the types of their columns in order. The other tables only coordinate
/// the running gateways, or record the migrations.
const TABLES: [(&str, &[ColumnType]); 10] = [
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
];

impl Store {
    /// Copies a snapshot of this store into `target`, all or nothing. Returns the name and the
    /// number of rows of each table. Fails if `target` has data; "it" in that error is the target,
    /// which the caller names.
    pub async fn copy_into(&self, target: &Self) -> anyhow::Result<Vec<(&'static str, usize)>> {
        let mut reading = self.begin_copy().await?;
        let mut writing = target.begin_copy().await?;
        let mut counts = Vec::new();
        for (table, columns) in TABLES {
            let existing_row = sqlx::query(AssertSqlSafe(format!("SELECT * FROM {table} LIMIT 1")))
                .fetch_optional(&mut *writing)
                .await
                .map_err(describe_error)?;
            ensure!(
                existing_row.is_none(),
                "it holds a state already; give a new file or an empty database"
            );
            let count = copy_table(&mut reading, &mut writing, table, columns)
                .await
                .map_err(describe_error)?;
            counts.push((table, count));
        }
        target.commit(writing).await.map_err(describe_error)?;
        Ok(counts)
    }

    /// Begins a transaction that sees one snapshot throughout, and may sit idle while the other
    /// side works. A SQLite transaction does both by default.
    async fn begin_copy(&self) -> anyhow::Result<Box<Transaction>> {
        let mut copy = self.pool().begin().await.map_err(describe_error)?;
        if self.is_shared() {
            let setup = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; \
                         SET LOCAL idle_in_transaction_session_timeout = 0";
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
fn placeholders(rows: usize, columns: usize) -> String {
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

//! Copies a whole state into an empty one: to move it, or to back it up.

use anyhow::ensure;
use futures_util::TryStreamExt;
use sqlx::{
    Any, AnyConnection, AssertSqlSafe, Row,
    any::{AnyArguments, AnyRow},
    query::Query,
};

use self::Column::{Number, Real, Text};
use super::{Store, explain};

/// Rows to a statement. With eight columns, that is far below either database's limit on parameters.
const BATCH: usize = 500;

#[derive(Clone, Copy)]
enum Column {
    Text,
    Number,
    Real,
}

/// All that lasts. The other tables are about the gateways that are running.
const TABLES: [(&str, &[Column]); 6] = [
    ("signing_keys", &[Number, Text, Number]),
    ("secrets", &[Text, Text]),
    ("identity", &[Number, Text]),
    ("api_keys", &[Text, Text, Text, Number, Number]),
    (
        "launches",
        &[Text, Text, Text, Text, Text, Real, Text, Number],
    ),
    (
        "key_usage",
        &[Number, Text, Text, Number, Number, Number, Number, Real],
    ),
];

impl Store {
    /// All or nothing, as the state was at one moment. Returns each table's number of rows.
    pub async fn copy_into(&self, target: &Self) -> anyhow::Result<Vec<(&'static str, usize)>> {
        let (mut reading, mut writing) = (self.begin_copy().await?, target.begin_copy().await?);
        let mut counts = Vec::new();
        for (table, columns) in TABLES {
            let any = sqlx::query(AssertSqlSafe(format!("SELECT * FROM {table} LIMIT 1")));
            let is_empty = any
                .fetch_optional(&mut *writing)
                .await
                .map_err(explain)?
                .is_none();
            ensure!(
                is_empty,
                "it holds a state already, and nothing was changed; give a new file or an empty database"
            );
            counts.push((
                table,
                copy_table(&mut reading, &mut writing, table, columns)
                    .await
                    .map_err(explain)?,
            ));
        }
        target.commit(writing).await.map_err(explain)?;
        Ok(counts)
    }

    async fn begin_copy(&self) -> anyhow::Result<sqlx::Transaction<'static, Any>> {
        let mut copy = self.pool().begin().await.map_err(explain)?;
        if self.is_shared() {
            let setup = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SET LOCAL idle_in_transaction_session_timeout = 0";
            sqlx::raw_sql(setup)
                .execute(&mut *copy)
                .await
                .map_err(explain)?;
        }
        Ok(copy)
    }
}

async fn copy_table(
    from: &mut AnyConnection,
    to: &mut AnyConnection,
    table: &str,
    columns: &[Column],
) -> sqlx::Result<usize> {
    let rows = sqlx::query(AssertSqlSafe(format!("SELECT * FROM {table}"))).fetch(from);
    let (mut batches, mut count) = (rows.try_chunks(BATCH), 0);
    while let Some(batch) = batches.try_next().await.map_err(|error| error.1)? {
        let slots = |row: usize| {
            (1..=columns.len())
                .map(|at| format!("${}", row * columns.len() + at))
                .collect::<Vec<_>>()
        };
        let values: Vec<_> = (0..batch.len())
            .map(|row| format!("({})", slots(row).join(", ")))
            .collect();
        let insert = sqlx::query(AssertSqlSafe(format!(
            "INSERT INTO {table} VALUES {}",
            values.join(", ")
        )));
        batch
            .iter()
            .try_fold(insert, |insert, row| bind_row(insert, row, columns))?
            .execute(&mut *to)
            .await?;
        count += batch.len();
    }
    Ok(count)
}

type Insert = Query<'static, Any, AnyArguments>;

fn bind_row(insert: Insert, row: &AnyRow, columns: &[Column]) -> sqlx::Result<Insert> {
    columns
        .iter()
        .enumerate()
        .try_fold(insert, |insert, (at, column)| {
            Ok(match column {
                Text => insert.bind(row.try_get::<String, _>(at)?),
                Number => insert.bind(row.try_get::<Option<i64>, _>(at)?),
                Real => insert.bind(row.try_get::<f64, _>(at)?),
            })
        })
}

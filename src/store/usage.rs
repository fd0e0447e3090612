//! What each API key has used, by the hour.
//!
//! Each run of a gateway has rows of its own, and writes running totals in place of increments. A
//! write that is repeated after a timeout therefore counts only once.
//!
//! The billing marks, which say how far each sidecar's requests have been billed, are saved in the
//! same transaction.

use std::ops::Range;

use jiff::Timestamp;
use sqlx::{Any, AssertSqlSafe, any::AnyArguments, query::Query};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    LONG_TIMEOUT, Store,
    copy::{ROWS_PER_INSERT, placeholders},
    pool::Transaction,
    spend::{save_holds, team_from_column},
};
use crate::{
    limits::Day,
    protocol::usage::{
        BillingMark, MAX_ROWS, MarkKey, Period, Totals, UsageBatch, UsageQuery, UsageRow,
    },
};

/// A statement that writes many rows at once, since each statement is a round trip to the database.
struct Upsert {
    table: &'static str,
    columns: usize,
    on_conflict: &'static str,
}

/// Writes usage, in place of any earlier row for the same hour, key, endpoint and run.
const SAVE: Upsert = Upsert {
    table: "key_usage",
    columns: 8,
    on_conflict: "(hour_start, key_name, endpoint, run) DO UPDATE SET
        requests = excluded.requests, prompt_tokens = excluded.prompt_tokens,
        completion_tokens = excluded.completion_tokens, dollars = excluded.dollars",
};

/// Writes the further columns of those rows.
const SAVE_DETAILS: Upsert = Upsert {
    table: "usage_details",
    columns: 8,
    on_conflict: "(hour_start, key_name, endpoint, run) DO UPDATE SET
        cached_tokens = excluded.cached_tokens, estimated_tokens = excluded.estimated_tokens",
};

/// Writes the units of those rows that have any.
const SAVE_UNITS: Upsert = Upsert {
    table: "usage_units",
    columns: 5,
    on_conflict: "(hour_start, key_name, endpoint, run) DO UPDATE SET units = excluded.units",
};

/// Writes billing marks, unless the store has higher ones.
const SAVE_MARKS: Upsert = Upsert {
    table: "billing_marks",
    columns: 5,
    on_conflict: "(gateway, sidecar, issuer) DO UPDATE SET
        last_number = excluded.last_number, updated_at = excluded.updated_at
        WHERE excluded.last_number > billing_marks.last_number",
};

impl Upsert {
    /// Makes the statement for this many rows, whose values are then bound one row after another.
    fn for_rows(&self, rows: usize) -> Query<'static, Any, AnyArguments> {
        let values = placeholders(rows, self.columns);
        sqlx::query(AssertSqlSafe(format!(
            "INSERT INTO {} VALUES {values} ON CONFLICT {}",
            self.table, self.on_conflict
        )))
    }
}

/// How long a billing mark is kept after it last moved, in seconds: 30 days. A repeat could be
/// billed again only if its sidecar had not had one answer from the gateway in all that time.
const MARK_LIFE: i64 = 30 * 24 * 3600;

/// Sums the usage by period, key, endpoint and team.
///
/// `$1` is the length of a period in seconds, so the integer division `hour_start / $1 * $1` gives
/// the start of an hour's period. `$2` is 1, or 0 to merge all periods into one. `$3` and `$4`
/// bound the hours. `$5` is a key's name and `$6` a team's, or empty for all. `$7` is the most rows.
const SUM: &str = "SELECT hour_start / $1 * $1 * $2, key_name, endpoint, COALESCE(team, ''),
    CAST(SUM(requests) AS BIGINT), CAST(SUM(prompt_tokens) AS BIGINT),
    CAST(SUM(completion_tokens) AS BIGINT), SUM(dollars),
    CAST(SUM(COALESCE(cached_tokens, 0)) AS BIGINT), CAST(SUM(COALESCE(estimated_tokens, 0)) AS BIGINT),
    CAST(SUM(COALESCE(units, 0)) AS BIGINT)
    FROM key_usage LEFT JOIN usage_details USING (hour_start, key_name, endpoint, run)
    LEFT JOIN usage_units USING (hour_start, key_name, endpoint, run)
    WHERE hour_start >= $3 AND hour_start < $4 AND ($5 = '' OR key_name = $5) AND ($6 = '' OR team = $6)
    GROUP BY 1, 2, 3, 4 ORDER BY 1, 2, 3, 4 LIMIT $7";

/// The columns that [`SUM`] selects.
type SumRow = (
    i64,
    String,
    String,
    String,
    i64,
    i64,
    i64,
    f64,
    i64,
    i64,
    i64,
);

impl Store {
    /// Saves a batch of usage, all or nothing. Each row must have the start of its hour.
    pub async fn save_usage(&self, batch: &UsageBatch) -> anyhow::Result<()> {
        self.with_timeout(async {
            let mut transaction = self.pool().begin().await?;
            for marks in batch.marks.chunks(ROWS_PER_INSERT) {
                let mut save = SAVE_MARKS.for_rows(marks.len());
                for mark in marks {
                    save = save
                        .bind(&*batch.gateway)
                        .bind(&*mark.key.sidecar)
                        .bind(&*mark.key.issuer)
                        .bind(mark.last_number.cast_signed())
                        .bind(Timestamp::now().as_second());
                }
                save.execute(&mut *transaction).await?;
            }
            for rows in batch.rows.chunks(ROWS_PER_INSERT) {
                save_rows(&mut transaction, batch.run, rows).await?;
            }
            if let Some(holds) = &batch.holds {
                save_holds(&mut transaction, batch.run, holds).await?;
            }
            transaction.commit().await
        })
        .await
    }

    /// Returns the `limit` billing marks of `gateway` that moved last, oldest first.
    pub async fn billing_marks(
        &self,
        gateway: &str,
        limit: usize,
    ) -> anyhow::Result<Vec<BillingMark>> {
        let select = sqlx::query_as(
            "SELECT sidecar, issuer, last_number FROM billing_marks WHERE gateway = $1 \
             ORDER BY updated_at DESC LIMIT $2",
        )
        .bind(gateway)
        .bind(limit as i64);
        let rows: Vec<(String, String, i64)> =
            self.with_timeout(select.fetch_all(&self.pool())).await?;
        let marks = rows
            .into_iter()
            .rev()
            .map(|(sidecar, issuer, number)| BillingMark {
                key: MarkKey {
                    sidecar: sidecar.into(),
                    issuer: issuer.into(),
                },
                last_number: number.cast_unsigned(),
            });
        Ok(marks.collect())
    }

    /// Returns how far the key's issuer has itself billed the key's sidecar, or 0 if it has not.
    pub async fn issuers_own_mark(&self, key: &MarkKey) -> anyhow::Result<u64> {
        let select = sqlx::query_scalar(
            "SELECT last_number FROM billing_marks WHERE gateway = $1 AND sidecar = $2 AND issuer = $1",
        )
        .bind(&*key.issuer)
        .bind(&*key.sidecar);
        let number: Option<i64> = self
            .with_timeout(select.fetch_optional(&self.pool()))
            .await?;
        Ok(number.unwrap_or(0).cast_unsigned())
    }

    /// Deletes the billing marks of sidecars that have long gone.
    pub async fn delete_old_billing_marks(&self) -> anyhow::Result<()> {
        let delete = sqlx::query("DELETE FROM billing_marks WHERE updated_at < $1")
            .bind(Timestamp::now().as_second() - MARK_LIFE);
        self.with_timeout(delete.execute(&self.pool())).await?;
        Ok(())
    }

    /// Returns the usage that `query` selects, summed over all gateways. It returns at most one row
    /// more than [`MAX_ROWS`], so that the caller can tell when there are too many.
    pub async fn usage(&self, query: &UsageQuery) -> anyhow::Result<Vec<UsageRow>> {
        let mut hours = query.from.unwrap_or(Timestamp::MIN)..query.to.unwrap_or(Timestamp::MAX);
        if query.by != Some(Period::Month) {
            return self.sum_usage(query, hours, MAX_ROWS + 1).await;
        }
        // Months differ in length, so each one that has usage gets a statement of its own.
        let mut rows = Vec::new();
        while rows.len() <= MAX_ROWS
            && let Some(first_hour) = self.first_hour_with_usage(hours.clone()).await?
        {
            let day = Day::of(first_hour);
            hours.start = day.month_end().min(hours.end);
            let room = MAX_ROWS + 1 - rows.len();
            let month = self.sum_usage(query, first_hour..hours.start, room).await?;
            rows.extend(month.into_iter().map(|row| UsageRow {
                start: Some(day.month_start()),
                ..row
            }));
        }
        Ok(rows)
    }

    async fn first_hour_with_usage(
        &self,
        hours: Range<Timestamp>,
    ) -> anyhow::Result<Option<Timestamp>> {
        let select = sqlx::query_scalar(
            "SELECT hour_start FROM key_usage WHERE hour_start >= $1 AND hour_start < $2 \
             ORDER BY hour_start LIMIT 1",
        )
        .bind(hours.start.as_second())
        .bind(hours.end.as_second());
        let first = self
            .with_timeout(select.fetch_optional(&self.pool()))
            .await?;
        Ok(first.map(Timestamp::from_second).transpose()?)
    }

    /// Sums `hours` by the query's period if that has a fixed length, and otherwise as one.
    async fn sum_usage(
        &self,
        query: &UsageQuery,
        hours: Range<Timestamp>,
        max_rows: usize,
    ) -> anyhow::Result<Vec<UsageRow>> {
        let period_seconds = query.by.and_then(Period::seconds);
        let select = sqlx::query_as(SUM)
            .bind(period_seconds.unwrap_or(1))
            .bind(i64::from(period_seconds.is_some()))
            .bind(hours.start.as_second())
            .bind(hours.end.as_second())
            .bind(query.key.as_deref().unwrap_or_default())
            .bind(query.team.as_deref().unwrap_or_default())
            .bind(max_rows as i64);
        let rows = self
            .with_custom_timeout(LONG_TIMEOUT, select.fetch_all(&self.export_pool()))
            .await?;
        Ok(rows
            .into_iter()
            .map(|row| parse_row(row, period_seconds.is_some()))
            .collect())
    }
}

async fn save_rows(
    transaction: &mut Transaction,
    process: u64,
    rows: &[UsageRow],
) -> sqlx::Result<()> {
    let mut save = SAVE.for_rows(rows.len());
    let mut save_details = SAVE_DETAILS.for_rows(rows.len());
    let rows_with_units = rows.iter().filter(|row| row.totals.units > 0).count();
    let mut save_units = SAVE_UNITS.for_rows(rows_with_units);
    for row in rows {
        // A key that changes teams has two rows in that hour, which only their runs can tell apart.
        let run = match &row.team {
            Some(team) => xxh3_64_with_seed(team.as_bytes(), process),
            None => process,
        };
        let with_row_key = |statement: Query<'static, Any, AnyArguments>| {
            statement
                .bind(row.start.unwrap_or_default().as_second())
                .bind(&*row.key)
                .bind(&*row.endpoint)
                .bind(run.cast_signed())
        };
        let totals = &row.totals;
        save = with_row_key(save)
            .bind(totals.requests.cast_signed())
            .bind(totals.prompt_tokens.cast_signed())
            .bind(totals.completion_tokens.cast_signed())
            .bind(totals.dollars);
        save_details = with_row_key(save_details)
            .bind(process.cast_signed())
            .bind(row.team.as_deref().unwrap_or_default())
            .bind(totals.cached_tokens.cast_signed())
            .bind(totals.estimated_tokens.cast_signed());
        if totals.units > 0 {
            save_units = with_row_key(save_units).bind(totals.units.cast_signed());
        }
    }
    save.execute(&mut *transaction).await?;
    save_details.execute(&mut *transaction).await?;
    if rows_with_units > 0 {
        save_units.execute(&mut *transaction).await?;
    }
    Ok(())
}

fn parse_row(row: SumRow, has_start: bool) -> UsageRow {
    let (
        start,
        key,
        endpoint,
        team,
        requests,
        prompt,
        completion,
        dollars,
        cached,
        estimated,
        units,
    ) = row;
    UsageRow {
        start: Timestamp::from_second(start).ok().filter(|_| has_start),
        key: key.into(),
        endpoint: endpoint.into(),
        totals: Totals {
            requests: requests.cast_unsigned(),
            prompt_tokens: prompt.cast_unsigned(),
            completion_tokens: completion.cast_unsigned(),
            dollars,
            cached_tokens: cached.cast_unsigned(),
            estimated_tokens: estimated.cast_unsigned(),
            units: units.cast_unsigned(),
        },
        team: team_from_column(team),
    }
}

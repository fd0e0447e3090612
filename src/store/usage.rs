//! What each API key has used, by the hour.
//!
//! Each run of a gateway has rows of its own, and writes running totals in place of increments. A
//! write that is repeated after a timeout therefore counts only once.
//!
//! The billing marks, which say how far each sidecar's requests have been billed, are saved in the
//! same transaction.

use jiff::Timestamp;

use super::{LONG_TIMEOUT, Store};
use crate::protocol::usage::{
    BillingMark, MAX_ROWS, MarkKey, Period, Totals, UsageBatch, UsageQuery, UsageRow,
};

/// Writes one row, in place of any earlier row for the same hour, key, endpoint and run.
const SAVE: &str = "INSERT INTO key_usage VALUES ($1, $2, $3, $4, $5, $6, $7, $8)
    ON CONFLICT (hour_start, key_name, endpoint, run) DO UPDATE SET
    requests = excluded.requests, prompt_tokens = excluded.prompt_tokens,
    completion_tokens = excluded.completion_tokens, dollars = excluded.dollars";

/// Writes one billing mark, unless the store has a higher one.
const SAVE_MARK: &str = "INSERT INTO billing_marks VALUES ($1, $2, $3, $4, $5)
    ON CONFLICT (gateway, sidecar, issuer) DO UPDATE SET
    last_number = excluded.last_number, updated_at = excluded.updated_at
    WHERE excluded.last_number > billing_marks.last_number";

/// How long a billing mark is kept after it last moved, in seconds: 30 days. A repeat could be
/// billed again only if its sidecar had not had one answer from the gateway in all that time.
const MARK_LIFE: i64 = 30 * 24 * 3600;

/// Sums the usage by period, key and endpoint.
///
/// `$1` is the length of a period in seconds, so the integer division `hour_start / $1 * $1` gives
/// the start of an hour's period. `$2` is 1, or 0 to merge all periods into one. `$3` and `$4`
/// bound the hours, `$5` is a key's name or empty for all keys, and `$6` is the most rows.
const SUM: &str =
    "SELECT hour_start / $1 * $1 * $2, key_name, endpoint, CAST(SUM(requests) AS BIGINT),
    CAST(SUM(prompt_tokens) AS BIGINT), CAST(SUM(completion_tokens) AS BIGINT), SUM(dollars)
    FROM key_usage WHERE hour_start >= $3 AND hour_start < $4 AND ($5 = '' OR key_name = $5)
    GROUP BY 1, 2, 3 ORDER BY 1, 2, 3 LIMIT $6";

/// The columns that [`SUM`] selects.
type SumRow = (i64, String, String, i64, i64, i64, f64);

impl Store {
    /// Saves a batch of usage, all or nothing. Each row must have the start of its hour.
    pub async fn save_usage(&self, batch: &UsageBatch) -> anyhow::Result<()> {
        self.with_timeout(async {
            let mut transaction = self.pool().begin().await?;
            for mark in &batch.marks {
                sqlx::query(SAVE_MARK)
                    .bind(&*batch.gateway)
                    .bind(&*mark.key.sidecar)
                    .bind(&*mark.key.issuer)
                    .bind(mark.last_number.cast_signed())
                    .bind(Timestamp::now().as_second())
                    .execute(&mut *transaction)
                    .await?;
            }
            for row in &batch.rows {
                sqlx::query(SAVE)
                    .bind(row.start.unwrap_or_default().as_second())
                    .bind(&*row.key)
                    .bind(&*row.endpoint)
                    .bind(batch.run.cast_signed())
                    .bind(row.totals.requests.cast_signed())
                    .bind(row.totals.prompt_tokens.cast_signed())
                    .bind(row.totals.completion_tokens.cast_signed())
                    .bind(row.totals.dollars)
                    .execute(&mut *transaction)
                    .await?;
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
        let period_seconds = query.by.map(Period::seconds);
        let select = sqlx::query_as(SUM)
            .bind(period_seconds.unwrap_or(1))
            .bind(i64::from(period_seconds.is_some()))
            .bind(query.from.unwrap_or(Timestamp::MIN).as_second())
            .bind(query.to.unwrap_or(Timestamp::MAX).as_second())
            .bind(query.key.as_deref().unwrap_or_default())
            .bind(MAX_ROWS as i64 + 1);
        let rows = self
            .with_custom_timeout(LONG_TIMEOUT, select.fetch_all(&self.export_pool()))
            .await?;
        Ok(rows
            .into_iter()
            .map(|row| parse_row(row, query.by))
            .collect())
    }
}

fn parse_row(row: SumRow, period: Option<Period>) -> UsageRow {
    let (start, key, endpoint, requests, prompt_tokens, completion_tokens, dollars) = row;
    UsageRow {
        // A sum over the whole span has no start.
        start: period.and_then(|_| Timestamp::from_second(start).ok()),
        key: key.into(),
        endpoint: endpoint.into(),
        totals: Totals {
            requests: requests.cast_unsigned(),
            prompt_tokens: prompt_tokens.cast_unsigned(),
            completion_tokens: completion_tokens.cast_unsigned(),
            dollars,
        },
    }
}

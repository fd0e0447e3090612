//! What each API key has used, by the hour.
//!
//! Each run of a gateway has rows of its own, and writes running totals in place of increments. A
//! write that is repeated after a timeout therefore counts only once.

use jiff::Timestamp;

use super::{LONG_TIMEOUT, Store};
use crate::protocol::usage::{MAX_ROWS, Period, Totals, UsageQuery, UsageRow};

/// Writes one row, in place of any earlier row for the same hour, key, endpoint and run.
const SAVE: &str = "INSERT INTO key_usage VALUES ($1, $2, $3, $4, $5, $6, $7, $8)
    ON CONFLICT (hour_start, key_name, endpoint, run) DO UPDATE SET
    requests = excluded.requests, prompt_tokens = excluded.prompt_tokens,
    completion_tokens = excluded.completion_tokens, dollars = excluded.dollars";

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
    /// Saves usage under `run`, the id of this gateway process. Each row must have the start of its
    /// hour, and everything that this process has counted for that hour so far.
    pub async fn save_usage(&self, run: u64, rows: &[UsageRow]) -> anyhow::Result<()> {
        self.with_timeout(async {
            let mut transaction = self.pool().begin().await?;
            for row in rows {
                sqlx::query(SAVE)
                    .bind(row.start.unwrap_or_default().as_second())
                    .bind(&*row.key)
                    .bind(&*row.endpoint)
                    .bind(run.cast_signed())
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
            .with_custom_timeout(LONG_TIMEOUT, select.fetch_all(&self.pool()))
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

//! What each key has used, by the hour.

use jiff::Timestamp;

use super::{LONG_TIMEOUT, Store};
use crate::protocol::usage::{MAX_ROWS, Period, Totals, UsageQuery, UsageRow};

const SAVE: &str = "INSERT INTO key_usage VALUES ($1, $2, $3, $4, $5, $6, $7, $8)
    ON CONFLICT (hour_start, key_name, endpoint, run) DO UPDATE SET requests = excluded.requests,
    prompt_tokens = excluded.prompt_tokens, completion_tokens = excluded.completion_tokens, dollars = excluded.dollars";

/// `$1` is the length of a period, and `$2` is 0 to put all periods together.
const SUM: &str =
    "SELECT hour_start / $1 * $1 * $2, key_name, endpoint, CAST(SUM(requests) AS BIGINT),
    CAST(SUM(prompt_tokens) AS BIGINT), CAST(SUM(completion_tokens) AS BIGINT), SUM(dollars)
    FROM key_usage WHERE hour_start >= $3 AND hour_start < $4 AND ($5 = '' OR key_name = $5)
    GROUP BY 1, 2, 3 ORDER BY 1, 2, 3 LIMIT $6";

impl Store {
    /// Each row has the start of its hour, and all that this run of a gateway has counted for it.
    pub async fn save_usage(&self, run: u64, rows: &[UsageRow]) -> anyhow::Result<()> {
        self.timely(async {
            let mut saving = self.pool().begin().await?;
            for UsageRow {
                start,
                key,
                endpoint,
                totals,
            } in rows
            {
                let [requests, prompt, completion] = [
                    totals.requests,
                    totals.prompt_tokens,
                    totals.completion_tokens,
                ]
                .map(u64::cast_signed);
                let place = sqlx::query(SAVE)
                    .bind(start.unwrap_or_default().as_second())
                    .bind(&**key)
                    .bind(&**endpoint);
                let row = place
                    .bind(run.cast_signed())
                    .bind(requests)
                    .bind(prompt)
                    .bind(completion);
                row.bind(totals.dollars).execute(&mut *saving).await?;
            }
            saving.commit().await
        })
        .await
    }

    /// It stops one row past [`MAX_ROWS`].
    pub async fn usage(&self, query: &UsageQuery) -> anyhow::Result<Vec<UsageRow>> {
        let seconds = query.by.map(Period::seconds);
        let select = sqlx::query_as(SUM)
            .bind(seconds.unwrap_or(1))
            .bind(i64::from(seconds.is_some()))
            .bind(query.from.unwrap_or(Timestamp::MIN).as_second())
            .bind(query.to.unwrap_or(Timestamp::MAX).as_second())
            .bind(query.key.as_deref().unwrap_or_default())
            .bind(MAX_ROWS as i64 + 1);
        let rows: Vec<(i64, String, String, i64, i64, i64, f64)> = self
            .within(LONG_TIMEOUT, select.fetch_all(&self.pool()))
            .await?;
        let rows = rows.into_iter().map(
            |(start, key, endpoint, requests, prompt, completion, dollars)| {
                let [requests, prompt_tokens, completion_tokens] =
                    [requests, prompt, completion].map(i64::cast_unsigned);
                UsageRow {
                    start: seconds.and_then(|_| Timestamp::from_second(start).ok()),
                    key: key.into(),
                    endpoint: endpoint.into(),
                    totals: Totals {
                        requests,
                        prompt_tokens,
                        completion_tokens,
                        dollars,
                    },
                }
            },
        );
        Ok(rows.collect())
    }
}

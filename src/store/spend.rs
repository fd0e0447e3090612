//! What the gateways tell each other so that budgets hold across all of them: what each key has
//! spent, which is summed from the usage, and what its open requests hold.

use std::ops::Range;

use anyhow::Context;
use jiff::Timestamp;

use super::{LONG_TIMEOUT, Store, pool::Transaction, usage::team_from_column};
use crate::{
    limits::{Day, PeriodSpend},
    protocol::budget::{Spend, Spender},
};

/// How long a process's holds count after it has saved them, in seconds. It saves every second.
const HOLD_LIFE: i64 = 10;

/// Sums the hours from `$1` and before `$2` that the process `$3` has not written, by key and team.
/// The last two sums cover only the hours from `$4`.
const SUM: &str = "SELECT key_name, COALESCE(team, ''),
    CAST(SUM(prompt_tokens + completion_tokens) AS BIGINT), SUM(dollars),
    CAST(SUM(CASE WHEN hour_start >= $4 THEN prompt_tokens + completion_tokens ELSE 0 END) AS BIGINT),
    SUM(CASE WHEN hour_start >= $4 THEN dollars ELSE 0.0 END)
    FROM key_usage LEFT JOIN usage_details USING (hour_start, key_name, endpoint, run)
    WHERE hour_start >= $1 AND hour_start < $2 AND (process IS NULL OR process <> $3)
    GROUP BY 1, 2";

impl Store {
    /// Returns what all processes but `process` have billed in `hours`, which are in `day`'s month.
    pub async fn spend_of_others(
        &self,
        process: u64,
        hours: Range<Timestamp>,
        day: Day,
    ) -> anyhow::Result<Vec<(Spender, PeriodSpend)>> {
        let select = sqlx::query_as(SUM)
            .bind(hours.start.as_second())
            .bind(hours.end.as_second())
            .bind(process.cast_signed())
            .bind(day.start().as_second());
        let rows: Vec<(String, String, i64, f64, i64, f64)> = self
            .with_custom_timeout(LONG_TIMEOUT, select.fetch_all(&self.pool()))
            .await?;
        let spend = |tokens: i64, dollars| Spend {
            tokens: tokens.cast_unsigned(),
            dollars,
        };
        let mut spent = Vec::new();
        for (key, team, month_tokens, month_dollars, day_tokens, day_dollars) in rows {
            let spender = Spender {
                key: key.into(),
                team: team_from_column(team),
            };
            let sums = PeriodSpend {
                today: spend(day_tokens, day_dollars),
                this_month: spend(month_tokens, month_dollars),
            };
            spent.push((spender, sums));
        }
        Ok(spent)
    }

    /// Returns what the open requests of all live processes but `process` hold.
    pub async fn holds_of_others(&self, process: u64) -> anyhow::Result<Vec<(Spender, Spend)>> {
        let select = sqlx::query_scalar(
            "SELECT holds FROM budget_holds WHERE process <> $1 AND expires_at > $2",
        )
        .bind(process.cast_signed())
        .bind(Timestamp::now().as_second());
        let rows: Vec<String> = self.with_timeout(select.fetch_all(&self.pool())).await?;
        let mut all = Vec::new();
        for row in rows {
            let holds: Vec<_> =
                serde_json::from_str(&row).context("a gateway's holds cannot be read")?;
            all.extend(holds);
        }
        Ok(all)
    }
}

/// Replaces the holds of `process`, and deletes those of processes that have gone.
pub(super) async fn save_holds(
    transaction: &mut Transaction,
    process: u64,
    holds: &[(Spender, Spend)],
) -> sqlx::Result<()> {
    let now = Timestamp::now().as_second();
    sqlx::query("DELETE FROM budget_holds WHERE process = $1 OR expires_at < $2")
        .bind(process.cast_signed())
        .bind(now - HOLD_LIFE)
        .execute(&mut *transaction)
        .await?;
    if !holds.is_empty() {
        let json =
            serde_json::to_string(holds).map_err(|error| sqlx::Error::Encode(error.into()))?;
        sqlx::query("INSERT INTO budget_holds VALUES ($1, $2, $3)")
            .bind(process.cast_signed())
            .bind(json)
            .bind(now + HOLD_LIFE)
            .execute(&mut *transaction)
            .await?;
    }
    Ok(())
}

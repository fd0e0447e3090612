//! What has been spent each day at each hosted fallback: an outside API that takes the requests
//! which a pool cannot serve.
//!
//! A request's cost is reserved here before it is sent, and corrected afterwards. So a fallback's
//! daily cap holds across gateways and restarts, and a gateway that is killed leaves too much on
//! record, never too little.
//!
//! A fallback has a row for each key and day, and one for the day's total. Every change locks the
//! total's row first, so changes take turns and cannot deadlock.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use sqlx::{Any, AssertSqlSafe, Executor};
use tokio::{sync::MutexGuard, time::timeout};

use super::{LONG_TIMEOUT, Store, TIMEOUT, pool::Transaction};
use crate::limits::{Day, FallbackCap, FallbackSpend, NANODOLLARS_PER_DOLLAR};

/// How long a day's rows are kept, in seconds. It is 30 days, so that a gateway whose clock is
/// ahead does not delete rows that the others still use.
const ROW_LIFE: i64 = 30 * 24 * 3600;

/// The `key_name` of the row for the total. No API key has this name.
const ALL_KEYS: &str = "";

/// Selects the rows of the keys `$3` and `$4` for the day `$1` and the fallback `$2`.
const SELECT: &str = "SELECT key_name, nanodollars FROM fallback_spend
    WHERE day_start = $1 AND fallback = $2 AND key_name IN ($3, $4)";

/// Adds `$4` to a row, which is made if it is missing. The row stays locked until the transaction
/// ends.
const ADD: &str = "INSERT INTO fallback_spend VALUES ($1, $2, $3, $4)
    ON CONFLICT (day_start, fallback, key_name)
    DO UPDATE SET nanodollars = fallback_spend.nanodollars + excluded.nanodollars";

/// One API key's use of one fallback on one day.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct FallbackAccount {
    pub day: Day,
    /// The fallback's id, which is the same at every gateway.
    pub fallback: Arc<str>,
    /// The API key's name.
    pub key: Arc<str>,
}

/// A [`FallbackSpend`] in nanodollars.
#[derive(Clone, Copy)]
struct StoredSpend {
    total: i64,
    by_key: i64,
}

impl StoredSpend {
    fn in_dollars(self) -> FallbackSpend {
        FallbackSpend {
            total: self.total as f64 / NANODOLLARS_PER_DOLLAR,
            by_key: self.by_key as f64 / NANODOLLARS_PER_DOLLAR,
        }
    }

    /// Returns the most that can be added before the total overflows, at about $9 billion.
    fn max_increase(self) -> i64 {
        i64::MAX.saturating_sub(self.total)
    }
}

impl Store {
    /// Returns what all keys, and the account's own key, have spent or reserved.
    pub async fn fallback_spend(&self, account: &FallbackAccount) -> anyhow::Result<FallbackSpend> {
        let spent = self.with_timeout(read(&self.pool(), account)).await?;
        Ok(spent.in_dollars())
    }

    /// Returns the dollars that all keys have spent or reserved at a fallback on `day`.
    pub async fn fallback_total(&self, day: Day, fallback: &str) -> anyhow::Result<f64> {
        let account = FallbackAccount {
            day,
            fallback: fallback.into(),
            key: ALL_KEYS.into(),
        };
        Ok(self.fallback_spend(&account).await?.total)
    }

    /// Adds `amount` dollars to the account if `cap` has room for them, and tells whether it has.
    /// After an error, or if the call is cancelled, the amount may or may not have been added.
    pub async fn reserve_fallback_spend(
        &self,
        account: &FallbackAccount,
        amount: f64,
        cap: FallbackCap,
    ) -> anyhow::Result<bool> {
        let nanodollars = to_nanodollars(amount).max(0);
        let _turn = self.wait_for_fallback_turn(TIMEOUT).await?;
        self.with_timeout(async {
            let mut change = self.pool().begin().await?;
            let spent = lock_and_read(&mut change, account).await?;
            if !cap.has_room(spent.in_dollars(), amount) || nanodollars >= spent.max_increase() {
                change.rollback().await?;
                return Ok(false);
            }
            add(&mut change, account, nanodollars).await?;
            // Old days need deleting only once a day, so the day's first reservation does it.
            if spent.total == 0 {
                self.delete_old_days(&mut change, account.day).await?;
            }
            change.commit().await?;
            Ok(true)
        })
        .await
    }

    /// Adds `change` dollars to the account, whatever the cap. A negative change takes back at most
    /// what the account's own key has on record.
    pub async fn adjust_fallback_spend(
        &self,
        account: &FallbackAccount,
        change: f64,
    ) -> anyhow::Result<()> {
        let wanted = to_nanodollars(change);
        if wanted == 0 {
            return Ok(());
        }
        // No request waits for an adjustment, so it may wait for longer than a reservation.
        let _turn = self.wait_for_fallback_turn(LONG_TIMEOUT).await?;
        self.with_timeout(async {
            let mut transaction = self.pool().begin().await?;
            let spent = lock_and_read(&mut transaction, account).await?;
            let possible = wanted
                .max(spent.by_key.saturating_neg())
                .min(spent.max_increase());
            add(&mut transaction, account, possible).await?;
            transaction.commit().await
        })
        .await
    }

    /// Lets this process make one change at a time. Otherwise a burst of requests would take all
    /// connections, and hold up other work such as renewing the leader's lease.
    async fn wait_for_fallback_turn(&self, limit: Duration) -> anyhow::Result<MutexGuard<'_, ()>> {
        let turn = timeout(limit, self.fallback_turn.lock()).await;
        turn.ok()
            .context("the database is too slow to record the spend at a fallback")
    }

    /// Deletes the rows of all fallbacks that are older than [`ROW_LIFE`].
    async fn delete_old_days(&self, change: &mut Transaction, today: Day) -> sqlx::Result<()> {
        // Waiting for rows that another gateway is deleting could deadlock. SQLite has one writer.
        let locking = if self.is_shared() {
            "FOR UPDATE SKIP LOCKED"
        } else {
            ""
        };
        let delete = sqlx::query(AssertSqlSafe(format!(
            "DELETE FROM fallback_spend WHERE (day_start, fallback, key_name) IN \
             (SELECT day_start, fallback, key_name FROM fallback_spend \
             WHERE day_start < $1 {locking})"
        )));
        let oldest_kept = today.start().as_second() - ROW_LIFE;
        delete.bind(oldest_kept).execute(change).await?;
        Ok(())
    }
}

/// Rounds to whole nanodollars. An amount beyond the range of the result gives its nearest end.
fn to_nanodollars(dollars: f64) -> i64 {
    (dollars * NANODOLLARS_PER_DOLLAR).round() as i64
}

async fn read(
    database: impl Executor<'_, Database = Any>,
    account: &FallbackAccount,
) -> sqlx::Result<StoredSpend> {
    let rows: Vec<(String, i64)> = sqlx::query_as(SELECT)
        .bind(account.day.start().as_second())
        .bind(&*account.fallback)
        .bind(ALL_KEYS)
        .bind(&*account.key)
        .fetch_all(database)
        .await?;
    let spend_of = |key: &str| {
        let row = rows.iter().find(|(name, _)| name == key);
        row.map_or(0, |(_, nanodollars)| *nanodollars)
    };
    Ok(StoredSpend {
        total: spend_of(ALL_KEYS),
        by_key: spend_of(&account.key),
    })
}

/// Reads the account's spend, which nobody else can then change until the transaction ends.
async fn lock_and_read(
    change: &mut Transaction,
    account: &FallbackAccount,
) -> sqlx::Result<StoredSpend> {
    // A write takes the lock on both kinds of database, even for a row that does not exist yet.
    add_to_row(change, account, ALL_KEYS, 0).await?;
    read(change, account).await
}

/// Adds to the total and to the key's own spend.
async fn add(
    change: &mut Transaction,
    account: &FallbackAccount,
    nanodollars: i64,
) -> sqlx::Result<()> {
    add_to_row(change, account, ALL_KEYS, nanodollars).await?;
    add_to_row(change, account, &account.key, nanodollars).await
}

async fn add_to_row(
    change: &mut Transaction,
    account: &FallbackAccount,
    key_name: &str,
    nanodollars: i64,
) -> sqlx::Result<()> {
    sqlx::query(ADD)
        .bind(account.day.start().as_second())
        .bind(&*account.fallback)
        .bind(key_name)
        .bind(nanodollars)
        .execute(change)
        .await?;
    Ok(())
}

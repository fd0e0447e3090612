//! The budgets of keys and teams at this gateway, and their sync with the store (the database).
//!
//! `limits::BudgetBook` has the rules. This file gives it a lock and the time, and tells it what the
//! other gateways and this one's earlier runs have spent.

use std::{sync::Arc, time::Duration};

use jiff::{SignedDuration, Timestamp};
use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

use crate::{
    limits::{BudgetBook, BudgetExceeded, Day, PeriodSpend, SpendElsewhere},
    protocol::{
        budget::{Spend, SpendReport, Spender},
        usage::start_of_hour,
    },
    store::Store,
};

/// How long after its end an hour is still read at each sync, since its last usage may come late.
const LATE_USAGE: SignedDuration = SignedDuration::from_mins(5);
/// How often the month's earlier hours are summed again. They change only when a gateway that had
/// lost the store for minutes saves its usage.
const EARLIER_HOURS_INTERVAL: Duration = Duration::from_secs(600);

/// The budget book behind its lock. No other lock is taken while it is held.
#[derive(Default)]
pub struct BudgetKeeper(Mutex<BudgetBook>);

/// What one request holds of its budgets. Dropping this gives it back.
pub struct BudgetHold {
    keeper: Arc<BudgetKeeper>,
    spender: Spender,
    amount: Spend,
}

impl BudgetKeeper {
    pub fn book(&self) -> MutexGuard<'_, BudgetBook> {
        self.0.lock()
    }

    /// Holds `amount` for a request of `key`, or returns the budget that has no room.
    pub fn hold(
        self: &Arc<Self>,
        key: &Arc<str>,
        amount: Spend,
    ) -> Result<BudgetHold, BudgetExceeded> {
        let spender = self.book().hold(key, amount, Timestamp::now())?;
        Ok(BudgetHold {
            keeper: self.clone(),
            spender,
            amount,
        })
    }

    /// Describes the spend of all teams and keys, in the order of their names.
    pub fn report(&self) -> SpendReport {
        let mut report = self.book().report(Timestamp::now());
        for list in [&mut report.teams, &mut report.keys] {
            list.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        }
        report
    }
}

impl BudgetHold {
    /// Tells whether the budgets have so much room that keeping this hold delays no request.
    pub fn is_affordable(&self) -> bool {
        self.keeper.book().has_ample_room(&self.spender.key)
    }
}

impl Drop for BudgetHold {
    fn drop(&mut self) {
        self.keeper.book().release(&self.spender, self.amount);
    }
}

/// Reads what other processes have spent this month.
///
/// A month of usage can be millions of rows. So the sums of its earlier hours are kept, and most
/// reads cover only the latest hour.
pub struct SpendReader {
    /// The process whose own rows are left out, because its book has counted them.
    process_id: u64,
    earlier: Option<EarlierHours>,
}

struct EarlierHours {
    day: Day,
    /// The start of the first hour that is not in `spent`.
    end: Timestamp,
    spent: Vec<(Spender, PeriodSpend)>,
    read_at: Instant,
}

impl SpendReader {
    pub fn new(process_id: u64) -> Self {
        Self {
            process_id,
            earlier: None,
        }
    }

    /// Brings `keeper` up to date with the store. `is_saved` tells whether this process has just
    /// saved its own usage and holds.
    pub async fn update(
        &mut self,
        keeper: &BudgetKeeper,
        store: &Store,
        is_saved: bool,
    ) -> anyhow::Result<()> {
        let now = Timestamp::now();
        let day = keeper.book().day(now);
        let recent_start = start_of_hour(now - LATE_USAGE).max(day.month_start());
        let mut spent = self.earlier_hours(store, day, recent_start).await?;
        // A hold is given back after its request has been billed. With the holds read first, a
        // request that ends in between counts twice for a moment, and is never missed.
        let held = store.holds_of_others(self.process_id).await?;
        let recent = store.spend_of_others(self.process_id, recent_start..day.month_end(), day);
        spent.extend(recent.await?);
        let elsewhere = SpendElsewhere { day, spent, held };
        keeper
            .book()
            .finish_sync(elsewhere, is_saved, Timestamp::now());
        Ok(())
    }

    /// Returns the spend from the start of `day`'s month until `end`.
    async fn earlier_hours(
        &mut self,
        store: &Store,
        day: Day,
        end: Timestamp,
    ) -> anyhow::Result<Vec<(Spender, PeriodSpend)>> {
        if let Some(earlier) = &self.earlier
            && (earlier.day, earlier.end) == (day, end)
            && earlier.read_at.elapsed() < EARLIER_HOURS_INTERVAL
        {
            return Ok(earlier.spent.clone());
        }
        let hours = day.month_start()..end;
        let spent = store.spend_of_others(self.process_id, hours, day).await?;
        self.earlier = Some(EarlierHours {
            day,
            end,
            spent: spent.clone(),
            read_at: Instant::now(),
        });
        Ok(spent)
    }
}

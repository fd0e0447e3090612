//! What one key or one team has spent and holds, here and at the other gateways.

use std::{ops::AddAssign, sync::Arc};

use jiff::Timestamp;

use super::open_holds::OpenHolds;
use crate::{
    limits::Day,
    protocol::budget::{BudgetKind, BudgetStatus, Budgets, Spend, Spending},
};

/// The share of [`Account::largest_request`] that is left after each smaller request.
const LARGEST_REQUEST_DECAY: f64 = 0.9;
/// A budget counts as reached when less than this share of it is left. Sums of dollars have rounding
/// errors, by which ten requests of $0.10 would leave room for an eleventh in $1.
const ROUNDING_SHARE: f64 = 1e-9;

/// The spend of the present day, and of the present month with that day included.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct PeriodSpend {
    pub today: Spend,
    pub this_month: Spend,
}

impl AddAssign for PeriodSpend {
    fn add_assign(&mut self, more: Self) {
        self.today += more.today;
        self.this_month += more.this_month;
    }
}

#[derive(Debug, Default)]
pub(super) struct Account {
    pub budgets: Budgets,
    /// A key's team.
    pub team: Option<Arc<str>>,
    /// Whether this account is that of a team in the config.
    pub is_configured_team: bool,
    /// For a team, the number of its keys that are neither revoked nor expired.
    pub active_keys: u32,
    /// What this process has billed.
    spent_here: PeriodSpend,
    pub spent_elsewhere: PeriodSpend,
    /// What this process's open requests hold.
    pub held: Spend,
    pub held_elsewhere: Spend,
    /// For a team, each of the holds that add up to `held`.
    pub open_holds: OpenHolds,
    /// The most that one request has spent here, which fades as smaller ones follow.
    pub largest_request: Spend,
    /// What this process had spent in the month and held, when the present sync began.
    taken_at_sync: Spend,
    /// `taken_at_sync` of the last two saved syncs, newest first. Another gateway may have read either.
    taken_at_saves: [Spend; 2],
}

impl Account {
    pub fn record(&mut self, spend: Spend) {
        self.spent_here += PeriodSpend {
            today: spend,
            this_month: spend,
        };
        let largest = &mut self.largest_request;
        let faded_tokens = (largest.tokens as f64 * LARGEST_REQUEST_DECAY) as u64;
        largest.tokens = spend.tokens.max(faded_tokens);
        largest.dollars = spend.dollars.max(largest.dollars * LARGEST_REQUEST_DECAY);
    }

    /// Returns what all gateways have billed against a budget, raised by [`ROUNDING_SHARE`].
    pub fn spent(&self, budget: BudgetKind) -> f64 {
        self.used(budget) * (1.0 + ROUNDING_SHARE)
    }

    /// Tells whether a key that holds `held` has its share of a team's budget, which is half of what
    /// is left. A team's only key may have all of it.
    pub fn is_share_taken(&self, budget: BudgetKind, limit: f64, held: Spend) -> bool {
        self.active_keys > 1 && 2.0 * budget.amount_of(held) >= limit - self.spent(budget)
    }

    /// Returns the most of a budget that can be spent once all open requests have ended, leaving out
    /// the `ignored` part of this process's holds.
    pub fn most_spent(&self, budget: BudgetKind, ignored: Spend, other_gateways: u32) -> f64 {
        let held = budget.amount_of(self.held - ignored + self.held_elsewhere);
        let [newer, older] = self.taken_at_saves.map(|taken| budget.amount_of(taken));
        let unseen = (budget.amount_of(self.taken_here() - ignored) - newer.min(older)).max(0.0);
        self.spent(budget) + held + unseen * f64::from(other_gateways)
    }

    pub fn begin_sync(&mut self) {
        self.taken_at_sync = self.taken_here();
    }

    /// Forgets what was known of the other processes, which the caller then adds anew.
    pub fn finish_sync(&mut self, is_saved: bool) {
        if is_saved {
            self.taken_at_saves = [self.taken_at_sync, self.taken_at_saves[0]];
        }
        self.spent_elsewhere = PeriodSpend::default();
        self.held_elsewhere = Spend::default();
    }

    pub fn start_day(&mut self, is_new_month: bool) {
        for spent in [&mut self.spent_here, &mut self.spent_elsewhere] {
            spent.today = Spend::default();
            if is_new_month {
                spent.this_month = Spend::default();
            }
        }
        if is_new_month {
            self.taken_at_sync = Spend::default();
            self.taken_at_saves = Default::default();
        }
    }

    /// Tells whether the account belongs in a report.
    pub fn is_shown(&self) -> bool {
        self.is_configured_team
            || !self.budgets.is_empty()
            || self.total().this_month != Spend::default()
    }

    pub fn describe(&self, name: &Arc<str>, day: Day) -> Spending {
        let status = |(budget, limit): (BudgetKind, f64)| BudgetStatus {
            budget,
            limit,
            used: self.used(budget),
            remaining: (limit - self.used(budget)).max(0.0),
            resets_at: reset_time(budget, day),
        };
        let total = self.total();
        Spending {
            name: name.clone(),
            team: self.team.clone(),
            today: total.today,
            this_month: total.this_month,
            budgets: self.budgets.limits().map(status).collect(),
        }
    }

    fn used(&self, budget: BudgetKind) -> f64 {
        let total = self.total();
        budget.amount_of(if budget.is_monthly() {
            total.this_month
        } else {
            total.today
        })
    }

    fn total(&self) -> PeriodSpend {
        let mut total = self.spent_here;
        total += self.spent_elsewhere;
        total
    }

    /// Returns what this process has spent in the month, and holds.
    fn taken_here(&self) -> Spend {
        self.spent_here.this_month + self.held
    }
}

/// Returns when the period of a budget that includes `day` is over.
pub(super) fn reset_time(budget: BudgetKind, day: Day) -> Timestamp {
    if budget.is_monthly() {
        day.month_end()
    } else {
        day.end()
    }
}

//! Enforces the budgets of API keys and teams, in dollars or tokens, by day or month.
//!
//! What a request spends is known only when it ends, so a burst could pass a budget many times over.
//! Each request therefore *holds* the most that it may spend, until it has been billed. A request is
//! admitted while the spend and the holds together are below the budget. The last one admitted may
//! cross it, so one gateway overshoots a budget by at most one request.
//!
//! High output limits would thus let one key block its whole team at no cost. Two rules limit that:
//!
//! - A key gets no further hold while it holds half of what is left of a budget that it shares.
//! - The team's largest hold here does not count for other keys' requests of a tenth its size or
//!   less. So a team's budget may be overshot by that one request, and by one small one.
//!
//! Gateways *sync* through the store about once a second: each saves its spend and its holds, and
//! reads those of the others. What a gateway has *taken* (spent or held) since the sync before last
//! may be *unseen* by the others, and each of them may have taken as much. So that part counts once
//! for each gateway.
//!
//! For example, three gateways get a burst on a budget for ten requests. Each admits four, since
//! 3 × 3 is below ten and 3 × 4 is not. That makes twelve, where thirty would pass without the rule.

mod account;
mod open_holds;
#[cfg(test)]
mod tests;

use std::{collections::HashMap, sync::Arc};

use jiff::Timestamp;

use self::account::Account;
pub use self::account::PeriodSpend;
use super::Day;
use crate::protocol::budget::{BudgetKind, Budgets, Spend, SpendReport, Spender, Spending};

/// The most keys, and the most teams, whose spend is followed. It is twice the keys that a store
/// holds, so only names that a worker has made up can reach it.
const MAX_ACCOUNTS: usize = 200_000;

/// Whether a budget is a key's or a team's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BudgetScope {
    Key,
    Team,
}

impl BudgetScope {
    pub fn name(self) -> &'static str {
        match self {
            Self::Key => "key",
            Self::Team => "team",
        }
    }
}

/// The budget that has no room for a request.
#[derive(Debug, Clone, PartialEq)]
pub struct BudgetExceeded {
    pub scope: BudgetScope,
    /// The name of the key or team.
    pub owner: Arc<str>,
    pub budget: BudgetKind,
    pub limit: f64,
    pub resets_at: Timestamp,
    /// Whether the budget has been spent. If not, open requests hold the rest, and may give it back.
    pub is_used_up: bool,
}

/// What the other gateways, and this one's earlier processes, have spent and hold.
#[derive(Debug, Default)]
pub struct SpendElsewhere {
    /// The day that counts as today in `spent`.
    pub day: Day,
    pub spent: Vec<(Spender, PeriodSpend)>,
    pub held: Vec<(Spender, Spend)>,
}

/// The spend, the holds and the budgets of every key and team.
#[derive(Debug, Default)]
pub struct BudgetBook {
    keys: HashMap<Arc<str>, Account>,
    teams: HashMap<Arc<str>, Account>,
    /// What this process's open requests hold. A key that holds nothing has no entry.
    holds: HashMap<Spender, Holds>,
    /// The present day. It never goes back, or a step of the clock would reset the budgets.
    day: Day,
    /// The number of other processes that admit requests against the same budgets.
    other_gateways: u32,
}

#[derive(Debug, Default)]
struct Holds {
    requests: u32,
    amount: Spend,
}

impl BudgetBook {
    /// Counts each team's active keys, given the team of each one. Call this after
    /// [`Self::set_teams`].
    pub fn count_active_keys<'a>(&mut self, teams: impl Iterator<Item = &'a str>) {
        for account in self.teams.values_mut() {
            account.active_keys = 0;
        }
        for team in teams {
            if let Some(account) = self.teams.get_mut(team) {
                account.active_keys += 1;
            }
        }
    }

    /// Replaces the teams and the budgets of all keys. What they have spent stays.
    pub fn set_keys(&mut self, keys: impl Iterator<Item = (Spender, Budgets)>) {
        for account in self.keys.values_mut() {
            account.budgets = Budgets::default();
            account.team = None;
        }
        for (Spender { key, team }, budgets) in keys {
            if team.is_some() || !budgets.is_empty() {
                let account = self.keys.entry(key).or_default();
                account.budgets = budgets;
                account.team = team;
            }
        }
    }

    /// Replaces the teams and their budgets. What they have spent stays.
    pub fn set_teams(&mut self, teams: impl Iterator<Item = (Arc<str>, Budgets)>) {
        for account in self.teams.values_mut() {
            account.budgets = Budgets::default();
            account.is_configured_team = false;
        }
        for (name, budgets) in teams {
            let account = self.teams.entry(name).or_default();
            account.budgets = budgets;
            account.is_configured_team = true;
        }
    }

    /// Tells whether the config has a team of this name.
    pub fn has_team(&self, name: &str) -> bool {
        let account = self.teams.get(name);
        account.is_some_and(|account| account.is_configured_team)
    }

    pub fn set_other_gateways(&mut self, count: u32) {
        self.other_gateways = count;
    }

    pub fn has_budgets(&self) -> bool {
        let mut accounts = self.keys.values().chain(self.teams.values());
        accounts.any(|account| !account.budgets.is_empty())
    }

    /// Tells whether a key or its team has a budget.
    pub fn is_limited(&self, key: &str) -> bool {
        self.accounts_of(key)
            .any(|(_, _, account)| !account.budgets.is_empty())
    }

    /// Tells whether open requests hold less than half of the unspent part of every budget of a key
    /// and of its team.
    pub fn has_ample_room(&self, key: &str) -> bool {
        self.accounts_of(key).all(|(_, _, account)| {
            account.budgets.limits().all(|(budget, limit)| {
                let most_spent = account.most_spent(budget, Spend::default(), self.other_gateways);
                most_spent < limit.midpoint(account.spent(budget))
            })
        })
    }

    /// Returns the spend of a key's largest request here, less a tenth for each smaller one since.
    pub fn largest_request(&self, key: &str) -> Spend {
        let account = self.keys.get(key);
        account.map_or(Spend::default(), |account| account.largest_request)
    }

    /// Holds `amount` for a request of `key`, if all its budgets have room. Returns whose hold it is,
    /// for [`Self::release`].
    pub fn hold(
        &mut self,
        key: &Arc<str>,
        amount: Spend,
        now: Timestamp,
    ) -> Result<Spender, BudgetExceeded> {
        self.advance_to(now);
        // The client is told of the budget that keeps it out for longest.
        let worst = self
            .exceeded_budgets(key, amount)
            .max_by_key(|exceeded| (exceeded.is_used_up, exceeded.resets_at));
        if let Some(exceeded) = worst {
            return Err(exceeded);
        }
        let spender = self.spender(key);
        self.update(&spender, |account| account.held += amount);
        if let Some(team) = self.team_of(&spender) {
            team.open_holds.add(key, amount);
        }
        let holds = self.holds.entry(spender.clone()).or_default();
        holds.requests += 1;
        holds.amount += amount;
        Ok(spender)
    }

    /// Gives back what [`Self::hold`] has held.
    pub fn release(&mut self, spender: &Spender, amount: Spend) {
        self.update(spender, |account| account.held = account.held - amount);
        if let Some(team) = self.team_of(spender) {
            team.open_holds.remove(&spender.key, amount);
        }
        if let Some(holds) = self.holds.get_mut(spender) {
            holds.requests -= 1;
            holds.amount = holds.amount - amount;
            if holds.requests == 0 {
                self.holds.remove(spender);
            }
        }
    }

    /// Adds what one request of `key` has spent. Returns the key with its present team.
    pub fn record(&mut self, key: &Arc<str>, spend: Spend, now: Timestamp) -> Spender {
        self.advance_to(now);
        let spender = self.spender(key);
        self.update(&spender, |account| account.record(spend));
        spender
    }

    /// Lists what this process holds, for the other gateways.
    pub fn holds(&self) -> Vec<(Spender, Spend)> {
        let holds = self.holds.iter();
        holds
            .map(|(spender, holds)| (spender.clone(), holds.amount))
            .collect()
    }

    /// Notes how much this process has taken, just before it saves that for the other gateways.
    pub fn begin_sync(&mut self) {
        self.all_accounts().for_each(Account::begin_sync);
    }

    /// Replaces what is known of the other processes. `is_saved` tells whether this process has
    /// saved its own figures since [`Self::begin_sync`].
    pub fn finish_sync(&mut self, elsewhere: SpendElsewhere, is_saved: bool, now: Timestamp) {
        self.advance_to(now);
        if elsewhere.day != self.day {
            return;
        }
        for account in self.all_accounts() {
            account.finish_sync(is_saved);
        }
        for (spender, spent) in &elsewhere.spent {
            self.update(spender, |account| account.spent_elsewhere += *spent);
        }
        for (spender, held) in &elsewhere.held {
            self.update(spender, |account| account.held_elsewhere += *held);
        }
    }

    /// Returns the present day, which is never before one that this has returned.
    pub fn day(&mut self, now: Timestamp) -> Day {
        self.advance_to(now);
        self.day
    }

    /// Describes what a key has spent, and what its team has if it is in one.
    pub fn spending_of(&mut self, key: &Arc<str>, now: Timestamp) -> (Spending, Option<Spending>) {
        let day = self.day(now);
        let describe =
            |accounts: &HashMap<Arc<str>, Account>, name: &Arc<str>| match accounts.get(name) {
                Some(account) => account.describe(name, day),
                None => Account::default().describe(name, day),
            };
        let own = describe(&self.keys, key);
        let team = own.team.as_ref().map(|team| describe(&self.teams, team));
        (own, team)
    }

    /// Describes the teams of the config, and every key or team that has a budget or any spend. They
    /// are in no particular order.
    pub fn report(&mut self, now: Timestamp) -> SpendReport {
        let day = self.day(now);
        let describe = |accounts: &HashMap<Arc<str>, Account>| {
            let shown = accounts.iter().filter(|(_, account)| account.is_shown());
            shown
                .map(|(name, account)| account.describe(name, day))
                .collect()
        };
        SpendReport {
            teams: describe(&self.teams),
            keys: describe(&self.keys),
        }
    }

    fn team_of(&mut self, spender: &Spender) -> Option<&mut Account> {
        self.teams.get_mut(spender.team.as_ref()?)
    }

    /// Lists the budgets that have no room for a request of `key` that would hold `amount`.
    fn exceeded_budgets(&self, key: &str, amount: Spend) -> impl Iterator<Item = BudgetExceeded> {
        let held_by_key = self.keys.get(key).map_or(Spend::default(), |own| own.held);
        self.accounts_of(key)
            .flat_map(move |(scope, owner, account)| {
                let huge_hold = account.open_holds.huge_hold_of_other(key, amount);
                let ignored = huge_hold.unwrap_or_default();
                let limits = account.budgets.limits();
                limits
                    .filter(move |&(budget, limit)| {
                        account.most_spent(budget, ignored, self.other_gateways) >= limit
                            || account.is_share_taken(budget, limit, held_by_key)
                    })
                    .map(move |(budget, limit)| BudgetExceeded {
                        scope,
                        owner: owner.clone(),
                        budget,
                        limit,
                        resets_at: account::reset_time(budget, self.day),
                        is_used_up: account.spent(budget) >= limit,
                    })
            })
    }

    /// Lists a key's account and its team's, each with its owner's name.
    fn accounts_of(&self, key: &str) -> impl Iterator<Item = (BudgetScope, &Arc<str>, &Account)> {
        let own = self.keys.get_key_value(key);
        let team = own.and_then(|(_, account)| self.teams.get_key_value(account.team.as_ref()?));
        [(BudgetScope::Key, own), (BudgetScope::Team, team)]
            .into_iter()
            .filter_map(|(scope, found)| found.map(|(name, account)| (scope, name, account)))
    }

    fn spender(&self, key: &Arc<str>) -> Spender {
        Spender {
            key: key.clone(),
            team: self.keys.get(key).and_then(|account| account.team.clone()),
        }
    }

    /// Changes the accounts of a key and of its team.
    fn update(&mut self, spender: &Spender, change: impl Fn(&mut Account)) {
        let team = spender.team.as_ref().map(|team| (&mut self.teams, team));
        for (accounts, name) in [(&mut self.keys, &spender.key)].into_iter().chain(team) {
            if let Some(account) = accounts.get_mut(name) {
                change(account);
            } else if accounts.len() < MAX_ACCOUNTS {
                change(accounts.entry(name.clone()).or_default());
            }
        }
    }

    fn all_accounts(&mut self) -> impl Iterator<Item = &mut Account> {
        self.keys.values_mut().chain(self.teams.values_mut())
    }

    /// Starts a new day, and perhaps a new month, if one has begun.
    fn advance_to(&mut self, now: Timestamp) {
        let day = Day::of(now);
        if day <= self.day {
            return;
        }
        let is_new_month = day.month_start() != self.day.month_start();
        self.day = day;
        for account in self.all_accounts() {
            account.start_day(is_new_month);
        }
    }
}

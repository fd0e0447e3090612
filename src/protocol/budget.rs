//! Budgets, and the account of what keys and teams have spent of them.

use std::{
    ops::{Add, AddAssign, Sub},
    sync::Arc,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::schema::Count;

/// The admin route that lists what every key and team has spent.
pub const SPEND_PATH: &str = "/api/spend";
/// The share of a budget from which the status and the dashboard warn.
pub const WARNING_SHARE: f64 = 0.8;

/// The most that a key or a team may use, over all endpoints and all gateways. Days and months are
/// calendar periods in UTC.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Budgets {
    /// The most dollars a day, or `null` for no limit.
    #[schema(required, exclusive_minimum = 0)]
    pub dollars_per_day: Option<f64>,
    /// The most dollars a month, or `null` for no limit.
    #[schema(required, exclusive_minimum = 0)]
    pub dollars_per_month: Option<f64>,
    /// The most prompt and output tokens a day, or `null` for no limit.
    #[schema(required, minimum = 1)]
    pub tokens_per_day: Option<u64>,
    /// The most prompt and output tokens a month, or `null` for no limit.
    #[schema(required, minimum = 1)]
    pub tokens_per_month: Option<u64>,
}

impl Budgets {
    /// Lists the budgets that are set, each with its limit in dollars or tokens.
    pub fn limits(&self) -> impl Iterator<Item = (BudgetKind, f64)> {
        let as_float = |tokens: u64| tokens as f64;
        [
            (BudgetKind::DollarsPerMonth, self.dollars_per_month),
            (
                BudgetKind::TokensPerMonth,
                self.tokens_per_month.map(as_float),
            ),
            (BudgetKind::DollarsPerDay, self.dollars_per_day),
            (BudgetKind::TokensPerDay, self.tokens_per_day.map(as_float)),
        ]
        .into_iter()
        .filter_map(|(kind, limit)| Some((kind, limit?)))
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// One of the four budgets.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum BudgetKind {
    /// Dollars in a calendar day.
    DollarsPerDay,
    /// Dollars in a calendar month.
    DollarsPerMonth,
    /// Tokens in a calendar day.
    TokensPerDay,
    /// Tokens in a calendar month.
    TokensPerMonth,
}

impl BudgetKind {
    /// Returns the budget's name in the config.
    pub fn name(self) -> &'static str {
        match self {
            Self::DollarsPerDay => "dollars_per_day",
            Self::DollarsPerMonth => "dollars_per_month",
            Self::TokensPerDay => "tokens_per_day",
            Self::TokensPerMonth => "tokens_per_month",
        }
    }

    pub fn is_monthly(self) -> bool {
        matches!(self, Self::DollarsPerMonth | Self::TokensPerMonth)
    }

    /// Returns the part of `spend` that this budget counts.
    pub fn amount_of(self, spend: Spend) -> f64 {
        match self {
            Self::DollarsPerDay | Self::DollarsPerMonth => spend.dollars,
            Self::TokensPerDay | Self::TokensPerMonth => spend.tokens as f64,
        }
    }
}

/// An amount of use, in both units that budgets have.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Spend {
    /// The number of prompt and output tokens.
    #[schema(value_type = Count)]
    pub tokens: u64,
    /// What they cost, in dollars.
    pub dollars: f64,
}

impl Add for Spend {
    type Output = Self;

    fn add(self, more: Self) -> Self {
        Self {
            tokens: self.tokens.saturating_add(more.tokens),
            dollars: self.dollars + more.dollars,
        }
    }
}

impl AddAssign for Spend {
    fn add_assign(&mut self, more: Self) {
        *self = *self + more;
    }
}

impl Sub for Spend {
    type Output = Self;

    /// Subtracts in each unit, and stops at zero.
    fn sub(self, less: Self) -> Self {
        Self {
            tokens: self.tokens.saturating_sub(less.tokens),
            dollars: (self.dollars - less.dollars).max(0.0),
        }
    }
}

/// Whose spend an amount is: a key's, and that of the team which the key was in at the time.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Spender {
    pub key: Arc<str>,
    pub team: Option<Arc<str>>,
}

/// What the keys and teams have spent, at all gateways.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SpendReport {
    /// The teams of the config, ordered by name.
    pub teams: Vec<Spending>,
    /// The keys that have a budget or have been used this month, ordered by name.
    pub keys: Vec<Spending>,
}

/// What one key or team has spent, and what is left of its budgets.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Spending {
    /// The name of the key or team.
    pub name: Arc<str>,
    /// The key's team, or `null` if it has none or this is a team.
    #[schema(required)]
    pub team: Option<Arc<str>>,
    /// The spend since the start of the day, in UTC.
    pub today: Spend,
    /// The spend since the start of the month, in UTC.
    pub this_month: Spend,
    /// The budgets that are set.
    pub budgets: Vec<BudgetStatus>,
}

/// How much of one budget has been used.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct BudgetStatus {
    /// Which budget this is.
    pub budget: BudgetKind,
    /// The budget's size, in dollars or tokens.
    pub limit: f64,
    /// What the requests that have ended in the present period have used.
    pub used: f64,
    /// What is left, or 0 if the budget is used up.
    pub remaining: f64,
    /// When the next period starts.
    #[schema(value_type = String, format = DateTime)]
    pub resets_at: Timestamp,
}

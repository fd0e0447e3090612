//! What keys have used, as the admin API tells it.

use std::{ops::AddAssign, str::FromStr, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::control::Measure;
use crate::text::choose;

pub const USAGE_PATH: &str = "/api/usage";
/// In one answer.
pub const MAX_ROWS: usize = 100_000;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    pub requests: u64,
    pub prompt_tokens: u64,
    pub completion_tokens: u64,
    pub dollars: f64,
}

impl Totals {
    /// A request costs its share of its worker's time: what it ran, divided among those that ran with it.
    pub fn of(measure: &Measure, price_per_hour: f64) -> Self {
        let hours = measure.ran_us as f64 / 3.6e9 / f64::from(measure.batch).max(1.0);
        Self {
            requests: 1,
            prompt_tokens: measure.prompt_tokens.into(),
            completion_tokens: measure.output_tokens.into(),
            dollars: hours * price_per_hour,
        }
    }
}

impl AddAssign for Totals {
    fn add_assign(&mut self, more: Self) {
        self.requests += more.requests;
        self.prompt_tokens += more.prompt_tokens;
        self.completion_tokens += more.completion_tokens;
        self.dollars += more.dollars;
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct UsageRow {
    /// Of its hour or day. `None` if it is for the whole span.
    pub start: Option<Timestamp>,
    pub key: Arc<str>,
    pub endpoint: Arc<str>,
    #[serde(flatten)]
    pub totals: Totals,
}

/// The hours that start at or after `from` and before `to`.
#[derive(Debug, Default)]
pub struct UsageQuery {
    pub from: Option<Timestamp>,
    pub to: Option<Timestamp>,
    pub key: Option<Arc<str>>,
    pub by: Option<Period>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Period {
    Hour,
    /// In UTC.
    Day,
}

impl Period {
    pub fn name(self) -> &'static str {
        match self {
            Self::Hour => "hour",
            Self::Day => "day",
        }
    }

    pub fn seconds(self) -> i64 {
        match self {
            Self::Hour => 3600,
            Self::Day => 24 * 3600,
        }
    }
}

impl FromStr for Period {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        choose("period", text, &[Self::Hour, Self::Day], Self::name)
    }
}

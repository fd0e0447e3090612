//! The admin API's account of what each API key has used.

use std::{ops::AddAssign, str::FromStr, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{control::Measurement, schema::Count};
use crate::text::choose;

pub const USAGE_PATH: &str = "/api/usage";
/// The most rows in one answer. A query that has more is refused.
pub const MAX_ROWS: usize = 100_000;

/// An endpoint's prices, in dollars per million tokens.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TokenPrices {
    pub input: f64,
    pub output: f64,
}

impl TokenPrices {
    /// Returns the price of a request, in dollars.
    pub fn of(self, prompt_tokens: u64, output_tokens: u64) -> f64 {
        (prompt_tokens as f64 * self.input + output_tokens as f64 * self.output) / 1e6
    }
}

/// The usage of a set of requests.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Totals {
    /// The number of requests that completed or that their client cancelled. No others are billed.
    #[schema(value_type = Count)]
    pub requests: u64,
    /// The number of prompt tokens.
    #[schema(value_type = Count)]
    pub prompt_tokens: u64,
    /// The number of output tokens.
    #[schema(value_type = Count)]
    pub completion_tokens: u64,
    /// The sum of each request's share of its worker's time, at that worker's price, in dollars.
    pub dollars: f64,
}

impl Totals {
    /// Returns the usage of one request, which shares the price of its running time with the
    /// requests that ran beside it. For example, 36 s in a batch of 4 on a worker at $2 an hour is
    /// charged 9 s, or $0.005.
    pub fn of(measurement: &Measurement, price_per_hour: f64) -> Self {
        const MICROS_PER_HOUR: f64 = 3.6e9;
        let hours_run = measurement.ran_us as f64 / MICROS_PER_HOUR;
        let hours_charged = hours_run / f64::from(measurement.mean_batch_size).max(1.0);
        Self {
            requests: 1,
            prompt_tokens: measurement.prompt_tokens.into(),
            completion_tokens: measurement.output_tokens.into(),
            dollars: hours_charged * price_per_hour,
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

/// What one API key used of one endpoint in one period.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = Usage, examples(json!({
    "start": "2027-01-31T00:00:00Z", "key": "app", "endpoint": "llama", "requests": 120,
    "prompt_tokens": 18000, "completion_tokens": 30720, "dollars": 0.042
})))]
pub struct UsageRow {
    /// The start of the row's hour or day, or `null` if the row covers the whole span of the query.
    #[schema(required, value_type = Option<String>, format = DateTime)]
    pub start: Option<Timestamp>,
    /// The API key's name.
    pub key: Arc<str>,
    /// The endpoint's name.
    pub endpoint: Arc<str>,
    /// What the key used.
    #[serde(flatten)]
    pub totals: Totals,
}

/// One write of usage to the store. Repeating it changes nothing.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct UsageBatch {
    /// The id of the gateway that has billed this usage.
    pub gateway: Arc<str>,
    /// A random number that tells the rows of one process from those of all others.
    pub run: u64,
    /// All that the process has counted so far in each row's hour.
    pub rows: Vec<UsageRow>,
    pub marks: Vec<BillingMark>,
}

/// How far a gateway has billed the finished requests of one sidecar.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BillingMark {
    pub key: MarkKey,
    /// The highest `number` of a finished request that has been dealt with.
    pub last_number: u64,
}

/// The requests that a [`BillingMark`] is about.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MarkKey {
    /// A name for one run of a sidecar.
    pub sidecar: Arc<str>,
    /// The id of the gateway that issued the requests' tickets.
    pub issuer: Arc<str>,
}

/// Selects and groups usage, which is kept by the hour.
#[derive(Debug, Default)]
pub struct UsageQuery {
    /// Only hours that start at or after this time count.
    pub from: Option<Timestamp>,
    /// Only hours that start before this time count.
    pub to: Option<Timestamp>,
    /// Only the usage of the API key of this name counts.
    pub key: Option<Arc<str>>,
    /// The period that each row covers. `None` sums over the whole span.
    pub by: Option<Period>,
}

/// The span of time that one row of usage covers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ToSchema)]
#[schema(rename_all = "snake_case")]
pub enum Period {
    Hour,
    /// A calendar day in UTC.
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

//! The admin API's account of what each API key has used.

use std::{ops::AddAssign, str::FromStr, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    budget::{Spend, Spender},
    control::Measurement,
    schema::Count,
};
use crate::text::choose;

pub const USAGE_PATH: &str = "/api/usage";
/// The most rows in one answer. A query that has more is refused.
pub const MAX_ROWS: usize = 100_000;

const SECONDS_PER_HOUR: i64 = 3600;

/// Returns the start of the hour to which usage at `time` belongs.
pub fn start_of_hour(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second() / SECONDS_PER_HOUR * SECONDS_PER_HOUR).unwrap_or(time)
}

/// An endpoint's prices, in dollars per million tokens.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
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
    /// What the requests cost, in dollars: their tokens or units at the endpoint's prices or, if it
    /// has none, their share of their workers' time at those workers' prices.
    pub dollars: f64,
    /// The part of the prompt tokens that engines said they had cached.
    #[serde(default)]
    #[schema(required, value_type = Count)]
    pub cached_tokens: u64,
    /// The part of the prompt and output tokens that usher estimated, because the engine gave no count.
    #[serde(default)]
    #[schema(required, value_type = Count)]
    pub estimated_tokens: u64,
    /// The size of the requests that generate no text, in their routes' own units: documents,
    /// seconds of audio, characters of speech, images, or an HTTP service's `cost`.
    #[serde(default)]
    #[schema(required, value_type = Count)]
    pub units: u64,
}

impl Totals {
    /// Returns the usage of one request. Without `token_prices`, it shares the price of its running
    /// time with the requests that ran beside it. For example, 36 s in a batch of 4 on a worker at $2
    /// an hour is charged 9 s, or $0.005.
    ///
    /// With `token_prices`, a request that has units and no tokens pays the output price for its units.
    pub fn of(
        measurement: &Measurement,
        price_per_hour: f64,
        token_prices: Option<TokenPrices>,
    ) -> Self {
        const MICROS_PER_HOUR: f64 = 3.6e9;
        let prompt_tokens = u64::from(measurement.prompt_tokens);
        let completion_tokens = u64::from(measurement.output_tokens);
        let units = u64::from(measurement.units);
        let has_tokens = prompt_tokens + completion_tokens > 0;
        let priced_output = if has_tokens { completion_tokens } else { units };
        let hours_run = measurement.ran_us as f64 / MICROS_PER_HOUR;
        let hours_charged = hours_run / f64::from(measurement.mean_batch_size).max(1.0);
        let if_estimated = |tokens, is_estimate| if is_estimate { tokens } else { 0 };
        Self {
            requests: 1,
            prompt_tokens,
            completion_tokens,
            dollars: match token_prices {
                Some(prices) => prices.of(prompt_tokens, priced_output),
                None => hours_charged * price_per_hour,
            },
            cached_tokens: prompt_tokens.min(measurement.cached_tokens.unwrap_or(0).into()),
            estimated_tokens: if_estimated(prompt_tokens, measurement.prompt_estimated)
                + if_estimated(completion_tokens, measurement.output_estimated),
            units,
        }
    }

    /// Returns what this usage counts against budgets.
    pub fn spend(&self) -> Spend {
        Spend {
            tokens: self.prompt_tokens + self.completion_tokens,
            dollars: self.dollars,
        }
    }
}

impl AddAssign for Totals {
    fn add_assign(&mut self, more: Self) {
        self.requests += more.requests;
        self.prompt_tokens += more.prompt_tokens;
        self.completion_tokens += more.completion_tokens;
        self.dollars += more.dollars;
        self.cached_tokens += more.cached_tokens;
        self.estimated_tokens += more.estimated_tokens;
        self.units += more.units;
    }
}

/// What one API key used of one endpoint in one period.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = Usage, examples(json!({
    "start": "2027-01-31T00:00:00Z", "key": "app", "endpoint": "llama", "requests": 120,
    "prompt_tokens": 18000, "completion_tokens": 30720, "dollars": 0.042, "cached_tokens": 9000,
    "estimated_tokens": 0, "units": 0, "team": "search"
})))]
pub struct UsageRow {
    /// The start of the row's period, or `null` if the row covers the whole span of the query.
    #[schema(required, value_type = Option<String>, format = DateTime)]
    pub start: Option<Timestamp>,
    /// The API key's name.
    pub key: Arc<str>,
    /// The endpoint's name.
    pub endpoint: Arc<str>,
    /// What the key used.
    #[serde(flatten)]
    pub totals: Totals,
    /// The team that the key was in at the time, or `null` for none.
    #[serde(default)]
    #[schema(required)]
    pub team: Option<Arc<str>>,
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
    /// What the process's open requests hold of their budgets, or `None` to leave that as it is.
    #[serde(default)]
    pub holds: Option<Vec<(Spender, Spend)>>,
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
    /// Only what keys used while they were in the team of this name counts.
    pub team: Option<Arc<str>>,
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
    /// A calendar month in UTC.
    Month,
}

impl Period {
    pub fn name(self) -> &'static str {
        match self {
            Self::Hour => "hour",
            Self::Day => "day",
            Self::Month => "month",
        }
    }

    /// Returns the period's length, unless that varies.
    pub fn seconds(self) -> Option<i64> {
        match self {
            Self::Hour => Some(SECONDS_PER_HOUR),
            Self::Day => Some(24 * SECONDS_PER_HOUR),
            Self::Month => None,
        }
    }
}

impl FromStr for Period {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        choose(
            "period",
            text,
            &[Self::Hour, Self::Day, Self::Month],
            Self::name,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PRICES: TokenPrices = TokenPrices {
        input: 2.0,
        output: 100.0,
    };

    /// Returns the units and the dollars of a request that ran for an hour on a worker at $3 an hour.
    fn bill(prompt_tokens: u32, units: u32, prices: Option<TokenPrices>) -> (u64, f64) {
        let measurement = Measurement {
            prompt_tokens,
            units,
            ran_us: 3_600_000_000,
            ..Measurement::default()
        };
        let totals = Totals::of(&measurement, 3.0, prices);
        (totals.units, totals.dollars)
    }

    #[test]
    fn units_are_priced_only_for_a_request_without_tokens() {
        assert_eq!(bill(0, 60, Some(PRICES)), (60, 0.006));
        assert_eq!(bill(500, 60, Some(PRICES)), (60, 0.001));
    }

    #[test]
    fn without_prices_a_request_with_units_pays_for_its_time() {
        assert_eq!(bill(0, 60, None), (60, 3.0));
    }
}

//! The flags that say what a key may do. The gateway checks their values.

use anyhow::{Context, anyhow};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::config::values;

#[derive(clap::Args)]
pub struct Terms {
    /// An endpoint that it may use; may be repeated [default: all]
    #[arg(
        long = "endpoint",
        visible_alias = "endpoints",
        value_delimiter = ',',
        value_name = "NAME"
    )]
    endpoints: Vec<String>,
    /// Let it use every endpoint again
    #[arg(long, conflicts_with = "endpoints")]
    all_endpoints: bool,
    /// When it ends: a span like 30d, a time like 2027-01-31, `now` or `never`
    #[arg(long, value_name = "WHEN")]
    expires: Option<String>,
    /// From -100 to 100. When requests wait, a higher one goes first
    #[arg(long, allow_negative_numbers = true, value_name = "N")]
    priority: Option<String>,
    /// This and the next three are limits at each gateway; `none` lifts one
    #[arg(long, value_name = "N")]
    requests_per_minute: Option<String>,
    /// Prompt and output together
    #[arg(long, value_name = "N")]
    tokens_per_minute: Option<String>,
    /// Requests at once
    #[arg(long, value_name = "N")]
    max_concurrent: Option<String>,
    /// Tickets that it holds and has not spent
    #[arg(long, value_name = "N")]
    max_unused_tickets: Option<String>,
}

impl Terms {
    /// Only those that were given.
    pub fn fields(self) -> anyhow::Result<Value> {
        let number = |text: String| {
            if text.eq_ignore_ascii_case("none") {
                Value::Null
            } else {
                text.into()
            }
        };
        let scope = (!self.endpoints.is_empty()).then(|| json!(self.endpoints));
        let fields = [
            (
                "endpoints",
                scope.or(self.all_endpoints.then_some(Value::Null)),
            ),
            (
                "expires_at",
                self.expires
                    .map(|text| expiry(&text, Timestamp::now()))
                    .transpose()
                    .context("--expires")?
                    .map(|end| json!(end)),
            ),
            ("priority", self.priority.map(Value::from)),
            ("requests_per_minute", self.requests_per_minute.map(number)),
            ("tokens_per_minute", self.tokens_per_minute.map(number)),
            ("max_concurrent", self.max_concurrent.map(number)),
            ("max_unused_tickets", self.max_unused_tickets.map(number)),
        ];
        Ok(fields
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)))
            .collect())
    }
}

fn expiry(text: &str, now: Timestamp) -> anyhow::Result<Option<Timestamp>> {
    match &*text.trim().to_ascii_lowercase() {
        "never" => Ok(None),
        "now" => Ok(Some(now)),
        _ => values::moment_around(text, now, 1)
            .map(Some)
            .map_err(|why| anyhow!(why)),
    }
}

//! The flags of `usher keys create` and `usher keys update`, which say what an API key may do.
//! Numbers are passed on as text, because the gateway validates them.

use anyhow::{Context, anyhow};
use jiff::Timestamp;
use serde_json::{Map, Value, json};

use crate::config::values;

#[derive(clap::Args)]
pub struct KeyFlags {
    /// An endpoint that the key may use; may be repeated. On update, these replace the key's list
    /// [default: all]
    #[arg(
        long = "endpoint",
        visible_alias = "endpoints",
        value_delimiter = ',',
        value_name = "NAME"
    )]
    endpoints: Vec<String>,
    /// Let the key use every endpoint again
    #[arg(long, conflicts_with = "endpoints")]
    all_endpoints: bool,
    /// When the key expires: a span from now like 30d, a time like 2027-01-31, `now` or `never`
    #[arg(long, value_name = "WHEN")]
    expires: Option<String>,
    /// The key's priority, from -100 to 100. When requests wait, a higher priority goes first
    #[arg(long, allow_negative_numbers = true, value_name = "N")]
    priority: Option<String>,
    /// The most requests a minute, at each gateway; `none` removes the limit
    #[arg(long, value_name = "N")]
    requests_per_minute: Option<String>,
    /// The most prompt and output tokens a minute, at each gateway; `none` removes the limit
    #[arg(long, value_name = "N")]
    tokens_per_minute: Option<String>,
    /// The most requests at once, at each gateway; `none` removes the limit
    #[arg(long, value_name = "N")]
    max_concurrent: Option<String>,
    /// The most unspent tickets that the key may hold, at each gateway; `none` removes the limit
    #[arg(long, value_name = "N")]
    max_unused_tickets: Option<String>,
    /// The key's team, one of the config's, whose budgets it shares; `none` removes it
    #[arg(long, value_name = "NAME")]
    team: Option<String>,
    /// The most dollars in a calendar day (UTC), over all gateways; `none` removes the budget
    #[arg(long, allow_negative_numbers = true, value_name = "DOLLARS")]
    dollars_per_day: Option<String>,
    /// The most dollars in a calendar month (UTC), over all gateways; `none` removes the budget
    #[arg(long, allow_negative_numbers = true, value_name = "DOLLARS")]
    dollars_per_month: Option<String>,
    /// The most tokens in a calendar day (UTC), over all gateways; `none` removes the budget
    #[arg(long, allow_negative_numbers = true, value_name = "N")]
    tokens_per_day: Option<String>,
    /// The most tokens in a calendar month (UTC), over all gateways; `none` removes the budget
    #[arg(long, allow_negative_numbers = true, value_name = "N")]
    tokens_per_month: Option<String>,
    /// Whether the key's requests may go to an endpoint's fallbacks: `true` or `false`
    /// [default: true]
    #[arg(long, value_name = "BOOL", value_parser = values::boolean)]
    allow_fallback: Option<bool>,
}

impl KeyFlags {
    /// Returns a body for the admin API, with a field for each flag that was given. A null removes
    /// a restriction.
    pub fn into_json(self) -> anyhow::Result<Value> {
        let mut fields = Map::new();
        if !self.endpoints.is_empty() {
            fields.insert("endpoints".into(), json!(self.endpoints));
        } else if self.all_endpoints {
            fields.insert("endpoints".into(), Value::Null);
        }
        if let Some(text) = &self.expires {
            let expires_at = parse_expiry(text, Timestamp::now()).context("--expires")?;
            fields.insert("expires_at".into(), json!(expires_at));
        }
        if let Some(priority) = self.priority {
            fields.insert("priority".into(), priority.into());
        }
        if let Some(is_allowed) = self.allow_fallback {
            fields.insert("allow_fallback".into(), is_allowed.into());
        }
        let removable = [
            ("requests_per_minute", self.requests_per_minute),
            ("tokens_per_minute", self.tokens_per_minute),
            ("max_concurrent", self.max_concurrent),
            ("max_unused_tickets", self.max_unused_tickets),
            ("team", self.team),
            ("dollars_per_day", self.dollars_per_day),
            ("dollars_per_month", self.dollars_per_month),
            ("tokens_per_day", self.tokens_per_day),
            ("tokens_per_month", self.tokens_per_month),
        ];
        for (name, text) in removable {
            let value = match text {
                Some(text) if text.eq_ignore_ascii_case("none") => Value::Null,
                Some(text) => text.into(),
                None => continue,
            };
            fields.insert(name.into(), value);
        }
        Ok(Value::Object(fields))
    }
}

/// Returns the time that `--expires` names, or `None` for `never`. A span counts on from `now`.
fn parse_expiry(text: &str, now: Timestamp) -> anyhow::Result<Option<Timestamp>> {
    let into_the_future = 1;
    match &*text.trim().to_ascii_lowercase() {
        "never" => Ok(None),
        "now" => Ok(Some(now)),
        _ => values::timestamp_or_span(text, now, into_the_future)
            .map(Some)
            .map_err(|error| anyhow!(error)),
    }
}

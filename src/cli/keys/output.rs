//! How `usher keys` prints the admin API's replies: as JSON, or as tables of keys and of usage.

use jiff::Timestamp;
use serde::Serialize;

use crate::{
    protocol::{
        budget::{BudgetKind, Budgets},
        keys::{KeyLimits, KeyState, KeyStatus},
        usage::UsageRow,
    },
    report::table::table,
};

pub const NO_USAGE: &str = "No usage is on record for that. Check the names and the times.";

// In both tables, a leading `>` aligns a column to the right.
const KEY_HEADINGS: [&str; 10] = [
    "key",
    "state",
    "endpoints",
    "limits",
    ">priority",
    "expires (UTC)",
    "created (UTC)",
    "team",
    "budgets",
    "fallback",
];
const USAGE_HEADINGS: [&str; 11] = [
    "period (UTC)",
    "key",
    "endpoint",
    ">requests",
    ">prompt tokens",
    ">output tokens",
    ">dollars",
    "team",
    ">cached",
    ">estimated",
    ">units",
];

/// Whether the user asked for `--json`.
#[derive(Clone, Copy, PartialEq)]
pub enum OutputFormat {
    Text,
    Json,
}

impl OutputFormat {
    /// Prints `reply` as JSON, or the text that `render` returns.
    pub fn print(
        self,
        reply: &impl Serialize,
        render: impl FnOnce() -> String,
    ) -> anyhow::Result<()> {
        let text = match self {
            Self::Text => render(),
            Self::Json => serde_json::to_string_pretty(reply)?,
        };
        print_line!("{text}");
        Ok(())
    }
}

pub fn key_table(keys: &[KeyStatus]) -> String {
    if keys.is_empty() {
        return "There are no keys; `usher keys create NAME` makes one.".into();
    }
    table(KEY_HEADINGS, keys.iter().map(key_row))
}

fn key_row(key: &KeyStatus) -> [String; 10] {
    let is_in_grace = key.previous_secret_expires_at > Some(Timestamp::now());
    let state = match key.state {
        KeyState::Active if is_in_grace => "active, two secrets",
        KeyState::Active => "active",
        KeyState::Expired => "expired",
        KeyState::Revoked => "revoked",
    };
    let endpoints = match &key.settings.endpoints {
        Some(names) => names.join(", "),
        None => "all".into(),
    };
    let fallback = if key.settings.allow_fallback {
        "allowed"
    } else {
        "barred"
    };
    [
        key.name.to_string(),
        state.into(),
        endpoints,
        describe_limits(&key.settings.limits),
        key.settings.priority.to_string(),
        key.settings.expires_at.map(format_time).unwrap_or_default(),
        key.created_at.map_or("in the config".into(), format_time),
        key.settings.team.as_deref().unwrap_or_default().into(),
        describe_budgets(&key.settings.budgets),
        fallback.into(),
    ]
}

/// Lists the limits that are set, as in "60 requests/min, 4 at once".
fn describe_limits(limits: &KeyLimits) -> String {
    let limits_with_units = [
        (limits.requests_per_minute, "requests/min"),
        (limits.tokens_per_minute, "tokens/min"),
        (limits.max_concurrent, "at once"),
        (limits.max_unused_tickets, "unused tickets"),
    ];
    let mut parts = Vec::new();
    for (limit, unit) in limits_with_units {
        if let Some(limit) = limit {
            parts.push(format!("{limit} {unit}"));
        }
    }
    parts.join(", ")
}

/// Lists the budgets that are set, as in "$500/month, 2000000 tokens/day".
pub fn describe_budgets(budgets: &Budgets) -> String {
    let describe = |(kind, limit): (BudgetKind, f64)| match kind {
        BudgetKind::DollarsPerDay => format!("${limit}/day"),
        BudgetKind::DollarsPerMonth => format!("${limit}/month"),
        BudgetKind::TokensPerDay => format!("{limit} tokens/day"),
        BudgetKind::TokensPerMonth => format!("{limit} tokens/month"),
    };
    let parts: Vec<_> = budgets.limits().map(describe).collect();
    parts.join(", ")
}

pub fn usage_table(rows: &[UsageRow]) -> String {
    if rows.is_empty() {
        return NO_USAGE.into();
    }
    table(USAGE_HEADINGS, rows.iter().map(usage_row))
}

fn usage_row(row: &UsageRow) -> [String; 11] {
    [
        row.start.map_or("all".into(), format_time),
        row.key.to_string(),
        row.endpoint.to_string(),
        row.totals.requests.to_string(),
        row.totals.prompt_tokens.to_string(),
        row.totals.completion_tokens.to_string(),
        format!("{:.4}", row.totals.dollars),
        row.team.as_deref().unwrap_or("-").to_owned(),
        row.totals.cached_tokens.to_string(),
        row.totals.estimated_tokens.to_string(),
        row.totals.units.to_string(),
    ]
}

/// Formats a time in UTC, to the minute.
fn format_time(time: Timestamp) -> String {
    time.strftime("%Y-%m-%d %H:%M").to_string()
}

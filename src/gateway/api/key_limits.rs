//! Tells a caller about its own key: what is left of its limits, in OpenAI's `x-ratelimit-*` headers,
//! and what it has spent, at `GET /v1/usage`.

use std::{sync::Arc, time::Duration};

use axum::{Extension, Json, extract::State, response::Response};
use http::{HeaderMap, HeaderName, HeaderValue};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::authenticate;
use crate::{
    gateway::Gateway,
    http::{RATE_LIMIT_HEADERS, request::Caller},
    protocol::error::{ApiError, Cause},
};

/// The header that keeps OpenAI's and Anthropic's SDKs from retrying a 429 by themselves.
const SHOULD_RETRY: HeaderName = HeaderName::from_static("x-should-retry");
/// Those SDKs ignore a `Retry-After` that is longer than this, and retry at once.
const MAX_HONOURED_RETRY_AFTER: Duration = Duration::from_secs(60);

/// Answers with what the caller's key and its team have spent, and what is left of their budgets.
pub async fn usage(
    State(gateway): State<Arc<Gateway>>,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
) -> Result<Json<Value>, ApiError> {
    let key = authenticate(&gateway, &caller, &headers)?;
    let budgets = &gateway.api_keys.budgets;
    let (own, team) = budgets.book().spending_of(&key.name, Timestamp::now());
    let mut answer = json!({"key": own, "team": team});

    let snapshot = gateway.endpoints.snapshot();
    let would_show_hidden_prices = snapshot.endpoints_for(&key).any(|endpoint| {
        let settings = endpoint.settings();
        settings.hide_prices && settings.token_prices.is_none()
    });
    if would_show_hidden_prices {
        hide_dollars(&mut answer["key"]);
        hide_dollars(&mut answer["team"]);
    }
    Ok(Json(answer))
}

/// Blanks the dollars that a key or a team has used, from which a worker's price could be worked out.
fn hide_dollars(spending: &mut Value) {
    if spending.is_null() {
        return;
    }
    spending["today"]["dollars"] = Value::Null;
    spending["this_month"]["dollars"] = Value::Null;
    for budget in spending["budgets"].as_array_mut().into_iter().flatten() {
        let name = budget["budget"].as_str().unwrap_or_default();
        if name.starts_with("dollars") {
            budget["used"] = Value::Null;
            budget["remaining"] = Value::Null;
        }
    }
}

/// Adds the headers that say what `key` has left of its limits per minute, if it has any.
pub fn add_headers(gateway: &Gateway, key: &str, response: &mut Response) {
    let rates = gateway.api_keys.rates(key);
    for (rate, [limit, remaining, reset]) in rates.into_iter().zip(RATE_LIMIT_HEADERS) {
        let Some(rate) = rate else { continue };
        let headers = response.headers_mut();
        headers.insert(limit, rate.limit.into());
        headers.insert(remaining, rate.remaining.into());
        if let Ok(value) = HeaderValue::try_from(format_reset(rate.reset)) {
            headers.insert(reset, value);
        }
    }
    let is_budget_spent = response.extensions().get().is_some_and(|error: &ApiError| {
        error.cause == Cause::BudgetExceeded && error.retry_after > Some(MAX_HONOURED_RETRY_AFTER)
    });
    if is_budget_spent {
        let headers = response.headers_mut();
        headers.insert(SHOULD_RETRY, HeaderValue::from_static("false"));
    }
}

/// Writes a time as OpenAI does, which is Go's form: `0s`, `20ms`, `1.5s` or `6m0s`.
fn format_reset(time: Duration) -> String {
    let millis = time.as_micros().div_ceil(1000);
    let seconds = (millis % 60_000) as f64 / 1000.0;
    match millis {
        1..1000 => format!("{millis}ms"),
        0 | 1000..60_000 => format!("{seconds}s"),
        _ => format!("{}m{seconds}s", millis / 60_000),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reset_is_written_as_go_writes_durations() {
        let written = [0, 20, 1500, 360_000].map(|ms| format_reset(Duration::from_millis(ms)));
        assert_eq!(written, ["0s", "20ms", "1.5s", "6m0s"]);
    }
}

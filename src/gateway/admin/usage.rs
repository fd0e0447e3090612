//! `GET /api/usage`.

use std::sync::Arc;

use axum::{
    Json,
    extract::State,
    response::{IntoResponse, Response},
};
use http::{Uri, header::CONTENT_TYPE};

use super::{parameters, read, store_down};
use crate::{
    config::values,
    gateway::Gateway,
    protocol::{
        error::{ApiError, Cause},
        usage::{MAX_ROWS, UsageQuery, UsageRow},
    },
    report::table::escape_formula,
    text::choose,
};

pub async fn export(State(gateway): State<Arc<Gateway>>, uri: Uri) -> Result<Response, ApiError> {
    let [from, to, key, by, format] = parameters(&uri, ["from", "to", "key", "by", "format"])?;
    let format = read("format", format, |text| {
        choose("format", text, &["json", "csv"], |name| name)
    })?;
    let query = UsageQuery {
        from: read("from", from, values::timestamp)?,
        to: read("to", to, values::timestamp)?,
        key: read("key", key, values::key_name)?,
        by: read("by", by, str::parse)?,
    };
    // On a full disk, what has been saved can still be read.
    gateway
        .store_errors
        .record("save usage", gateway.usage.save(&gateway.store).await);
    let rows = gateway.store.usage(&query).await.map_err(store_down)?;
    if rows.len() > MAX_ROWS {
        let message = format!(
            "that is more than the limit of {MAX_ROWS} rows; ask for a shorter span, or for one key"
        );
        return Err(Cause::InvalidRequest.because(message));
    }
    Ok(match format {
        Some("csv") => (
            [(CONTENT_TYPE, "text/csv; charset=utf-8")],
            to_csv(&rows).unwrap_or_default(),
        )
            .into_response(),
        _ => Json(rows).into_response(),
    })
}

/// Writing to memory does not fail.
fn to_csv(rows: &[UsageRow]) -> Option<Vec<u8>> {
    let mut csv = csv::Writer::from_writer(Vec::new());
    csv.write_record([
        "start",
        "key",
        "endpoint",
        "requests",
        "prompt_tokens",
        "completion_tokens",
        "dollars",
    ])
    .ok()?;
    for UsageRow {
        start,
        key,
        endpoint,
        totals,
    } in rows
    {
        let (names, dollars) = (
            [key, endpoint].map(|name| escape_formula(name)),
            format!("{:.6}", totals.dollars),
        );
        csv.serialize((
            start,
            names,
            totals.requests,
            totals.prompt_tokens,
            totals.completion_tokens,
            dollars,
        ))
        .ok()?;
    }
    csv.into_inner().ok()
}

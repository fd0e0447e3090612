//! The routes that export what each API key has used, and show what is left of the budgets.

use std::sync::Arc;

use axum::{
    Json,
    extract::State,
    response::{IntoResponse, Response},
};
use http::{Uri, header::CONTENT_TYPE};
use utoipa::ToSchema;

use super::{
    query::parameters,
    refusals::{Invalid, StoreDown, store_down},
};
use crate::{
    config::values,
    gateway::Gateway,
    protocol::{
        budget::{SPEND_PATH, SpendReport},
        error::{ApiError, Cause},
        schema::{KeyName, Moment},
        usage::{MAX_ROWS, Period, USAGE_PATH, UsageQuery, UsageRow},
    },
    report::table::escape_formula,
    text::choose,
};

const CSV_COLUMNS: [&str; 11] = [
    "start",
    "key",
    "endpoint",
    "requests",
    "prompt_tokens",
    "completion_tokens",
    "dollars",
    "team",
    "cached_tokens",
    "estimated_tokens",
    "units",
];

/// The format of the answer.
#[derive(Clone, Copy, ToSchema)]
#[schema(rename_all = "snake_case", default = "json")]
enum Format {
    Json,
    Csv,
}

impl Format {
    fn parse(text: &str) -> Result<Self, String> {
        choose("format", text, &[Self::Json, Self::Csv], Self::name)
    }

    fn name(self) -> &'static str {
        match self {
            Self::Json => "json",
            Self::Csv => "csv",
        }
    }
}

/// Exports what the API keys have used.
///
/// Usage is kept by the hour. This sums the hours that start at or after `from` and before `to`. An
/// answer of more than 100,000 rows is refused. The last second of other gateways' usage may
/// be missing.
#[utoipa::path(
    get,
    path = USAGE_PATH,
    operation_id = "getUsage",
    tag = "keys",
    params(
        ("from" = Option<Moment>, Query),
        ("to" = Option<Moment>, Query),
        ("key" = Option<KeyName>, Query),
        ("team" = Option<KeyName>, Query),
        ("by" = inline(Option<Period>), Query, description = "Gives a row for each hour, day or \
            month, in UTC. By default one row covers the whole span."),
        ("format" = inline(Option<Format>), Query),
    ),
    responses(
        (status = 200, description = "A row for each period, key, endpoint and team.", content(
            (Vec<UsageRow> = "application/json"),
            ("text/csv", example = "\
                start,key,endpoint,requests,prompt_tokens,completion_tokens,dollars,team,\
                cached_tokens,estimated_tokens,units\n\
                2027-01-31T00:00:00Z,app,llama,120,18000,30720,0.042000,search,9000,0,0\n"),
        )),
        (status = 400, response = Invalid),
        (status = 503, response = StoreDown),
    ),
)]
pub async fn export(State(gateway): State<Arc<Gateway>>, uri: Uri) -> Result<Response, ApiError> {
    let [from, to, key, team, by, format] =
        parameters(&uri, ["from", "to", "key", "team", "by", "format"])?;
    let format = format.parse(Format::parse)?.unwrap_or(Format::Json);
    let query = UsageQuery {
        from: from.parse(values::timestamp)?,
        to: to.parse(values::timestamp)?,
        key: key.parse(values::key_name)?,
        team: team.parse(values::key_name)?,
        by: by.parse(str::parse)?,
    };

    // The usage that is still in memory is saved first, so that the answer includes it. A failure
    // is only recorded, because on a full disk the earlier usage can still be read.
    let saved = gateway.usage.save(&gateway.store).await;
    gateway.store_errors.record("save usage", saved);

    let rows = gateway.store.usage(&query).await.map_err(store_down)?;
    if rows.len() > MAX_ROWS {
        return Err(Cause::InvalidRequest.because(format!(
            "that is more than the limit of {MAX_ROWS} rows; ask for a shorter span, or for one key"
        )));
    }
    Ok(match format {
        Format::Json => Json(rows).into_response(),
        Format::Csv => {
            // Writing to memory cannot fail.
            let csv = to_csv(&rows).unwrap_or_default();
            ([(CONTENT_TYPE, "text/csv; charset=utf-8")], csv).into_response()
        }
    })
}

/// Lists what the teams and keys have spent today and this month, and what is left of their budgets.
///
/// This does not wait for the state. The last seconds of other gateways' spend may be missing.
#[utoipa::path(
    get,
    path = SPEND_PATH,
    operation_id = "getSpend",
    tag = "keys",
    responses((status = 200, description = "The spend at this moment.", body = SpendReport)),
)]
pub async fn spend(State(gateway): State<Arc<Gateway>>) -> Json<SpendReport> {
    Json(gateway.api_keys.budgets.report())
}

fn to_csv(rows: &[UsageRow]) -> anyhow::Result<Vec<u8>> {
    let mut csv = csv::Writer::from_writer(Vec::new());
    csv.write_record(CSV_COLUMNS)?;
    for row in rows {
        csv.serialize((
            row.start,
            escape_formula(&row.key),
            escape_formula(&row.endpoint),
            row.totals.requests,
            row.totals.prompt_tokens,
            row.totals.completion_tokens,
            format!("{:.6}", row.totals.dollars),
            escape_formula(row.team.as_deref().unwrap_or_default()),
            row.totals.cached_tokens,
            row.totals.estimated_tokens,
            row.totals.units,
        ))?;
    }
    Ok(csv.into_inner()?)
}

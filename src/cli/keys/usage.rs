//! `usher keys usage`.

use std::io::Write;

use anyhow::ensure;
use http::Method;
use jiff::Timestamp;

use super::{show, to_the_minute};
use crate::{
    cli::admin::{Admin, escaped},
    config::values,
    protocol::usage::{Period, Totals, USAGE_PATH, UsageRow},
    report::table::table,
};

#[derive(clap::Args)]
pub struct Args {
    /// Only this key
    key: Option<String>,
    /// The hours from this time, like 2027-01-01 (UTC), or from so long ago, like 30d
    #[arg(long, visible_alias = "since", value_name = "WHEN", value_parser = past)]
    from: Option<Timestamp>,
    /// The hours before this time
    #[arg(long, visible_alias = "until", value_name = "WHEN", value_parser = past)]
    to: Option<Timestamp>,
    /// A row for each `hour` or `day` [default: one for the whole span]
    #[arg(long, value_name = "PERIOD")]
    by: Option<Period>,
    /// Print CSV
    #[arg(long)]
    csv: bool,
}

pub async fn run(
    Args {
        key,
        from,
        to,
        by,
        csv,
    }: Args,
    json: bool,
    admin: &Admin,
) -> anyhow::Result<()> {
    ensure!(!(csv && json), "give --csv or --json, not both");
    // The hour that the span begins in belongs to it, or `--from 30m` could be empty.
    let from = from.and_then(|time| Timestamp::from_second(time.as_second() / 3600 * 3600).ok());
    let parameters = [
        ("key", key),
        ("from", from.map(|time| time.to_string())),
        ("to", to.map(|time| time.to_string())),
        ("by", by.map(|period| period.name().into())),
        ("format", csv.then(|| "csv".into())),
    ];
    let query = parameters
        .into_iter()
        .filter_map(|(name, value)| Some(format!("{name}={}", escaped(&value?))));
    let path = format!("{USAGE_PATH}?{}", query.collect::<Vec<_>>().join("&"));
    if csv {
        let text = admin.download(&path).await?;
        return Ok(std::io::stdout().write_all(&text)?);
    }
    show(
        &admin.call::<Vec<UsageRow>>(Method::GET, &path).await?,
        json,
        |rows| listing(rows),
    )
}

fn past(text: &str) -> Result<Timestamp, String> {
    values::moment_around(text, Timestamp::now(), -1)
}

fn listing(rows: &[UsageRow]) -> String {
    if rows.is_empty() {
        return "No usage is on record for that.".into();
    }
    let row = |UsageRow {
                   start,
                   key,
                   endpoint,
                   totals,
               }: &UsageRow| {
        let Totals {
            requests,
            prompt_tokens,
            completion_tokens,
            dollars,
        } = totals;
        let [requests, prompt, completion] =
            [requests, prompt_tokens, completion_tokens].map(u64::to_string);
        let period = start.map_or("all".into(), to_the_minute);
        [
            period,
            key.to_string(),
            endpoint.to_string(),
            requests,
            prompt,
            completion,
            format!("{dollars:.4}"),
        ]
    };
    table(
        [
            "period (UTC)",
            "key",
            "endpoint",
            ">requests",
            ">prompt tokens",
            ">output tokens",
            ">dollars",
        ],
        rows.iter().map(row),
    )
}

//! `usher keys usage`: shows or exports the requests, tokens and dollars of each API key.

use std::io::Write;

use anyhow::ensure;
use http::Method;
use jiff::Timestamp;

use super::output::{NO_USAGE, OutputFormat, usage_table};
use crate::{
    cli::admin::{AdminClient, url_encode},
    config::values,
    protocol::usage::{Period, USAGE_PATH, UsageRow, start_of_hour},
};

#[derive(clap::Args)]
pub struct Args {
    /// Show only this key
    key: Option<String>,
    /// Show only what keys used while they were in this team
    #[arg(long)]
    team: Option<String>,
    /// Start with the hour of this time: a date like 2027-01-01 (UTC), or a span ago like 30d
    #[arg(long, visible_alias = "since", value_name = "WHEN", value_parser = parse_past_time)]
    from: Option<Timestamp>,
    /// Include only the hours that began before this time
    #[arg(long, visible_alias = "until", value_name = "WHEN", value_parser = parse_past_time)]
    to: Option<Timestamp>,
    /// Print a row for each `hour`, `day` or `month` [default: one for the whole span]
    #[arg(long, value_name = "PERIOD")]
    by: Option<Period>,
    /// Print CSV
    #[arg(long)]
    csv: bool,
}

pub async fn run(admin: &AdminClient, format: OutputFormat, args: Args) -> anyhow::Result<()> {
    ensure!(
        !(args.csv && format == OutputFormat::Json),
        "give --csv or --json, not both"
    );
    if let (Some(from), Some(to)) = (args.from, args.to) {
        ensure!(from <= to, "--from is later than --to; swap them");
    }
    let path = format!("{USAGE_PATH}?{}", args.query());
    if args.csv {
        let csv = admin.download(&path).await?;
        std::io::stdout().write_all(&csv)?;
        // A mistyped name would otherwise pass for an empty bill.
        let has_rows = csv.trim_ascii_end().contains(&b'\n');
        if !has_rows {
            eprintln!("{NO_USAGE}");
        }
        return Ok(());
    }
    let rows: Vec<UsageRow> = admin.call(Method::GET, &path).await?;
    format.print(&rows, || usage_table(&rows))
}

impl Args {
    /// Returns the query string for the admin API, with a parameter for each flag that was given.
    fn query(&self) -> String {
        // Usage is kept by the hour. Without rounding down, `--from 30m` could match nothing.
        let from = self.from.map(start_of_hour);
        let parameters = [
            ("key", self.key.clone()),
            ("team", self.team.clone()),
            ("from", from.map(|time| time.to_string())),
            ("to", self.to.map(|time| time.to_string())),
            ("by", self.by.map(|period| period.name().into())),
            ("format", self.csv.then(|| "csv".into())),
        ];
        let mut pairs = Vec::new();
        for (name, value) in parameters {
            if let Some(value) = value {
                pairs.push(format!("{name}={}", url_encode(&value)));
            }
        }
        pairs.join("&")
    }
}

/// Parses a time, or a span like `30d` that counts back from the present.
fn parse_past_time(text: &str) -> Result<Timestamp, String> {
    let into_the_past = -1;
    values::timestamp_or_span(text, Timestamp::now(), into_the_past)
}

//! `usher status`: shows a running gateway's endpoints, errors and budgets, or what happened to one
//! request.

mod budgets;
mod decision;
mod fallbacks;
mod models;
mod overview;
mod scaling;
#[cfg(test)]
mod tests;
mod trouble;

use std::process::ExitCode;

use clap::builder::NonEmptyStringValueParser;
use http::Method;

pub use self::overview::render_status;
use self::{budgets::render_budgets, decision::render_decisions, trouble::health_word};
use super::admin::{AdminClient, url_encode};
use crate::{
    protocol::{
        budget::SPEND_PATH,
        decision::{Decision, request_path},
        status::{STATUS_PATH, Status},
    },
    report::table::controls_terminal,
    text::excerpt,
};

/// Reasons and errors are cut to this many characters, since they may quote a long engine reply.
const MAX_REASON_CHARS: usize = 600;

#[derive(clap::Args)]
pub struct Args {
    /// Show where this request went, why, and how it ended. Give the X-Request-Id of the gateway's
    /// reply, or a ticket's id (the jti claim of its JWT)
    #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    request: Option<String>,
    /// Print the admin API's JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    admin: AdminClient,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let text = if let Some(id) = &args.request {
        let path = request_path(&url_encode(id));
        // Each attempt to place the request, retries included, has a decision of its own.
        let decisions: Vec<Decision> = args.admin.call(Method::GET, &path).await?;
        if args.json {
            escape_controls(&serde_json::to_string_pretty(&decisions)?)
        } else {
            render_decisions(&decisions)
        }
    } else {
        let status: Status = args.admin.call(Method::GET, STATUS_PATH).await?;
        if args.json {
            escape_controls(&serde_json::to_string_pretty(&status)?)
        } else {
            let mut paragraphs = vec![render_status(&status)];
            paragraphs.extend(budget_warnings(&args.admin, &status).await);
            if let Some(pid) = status.gateway.pid {
                paragraphs.push(format!("The gateway's process id is {pid}"));
            }
            paragraphs.join("\n\n")
        }
    };
    print_line!("{text}");
    Ok(ExitCode::SUCCESS)
}

/// Returns the paragraph about budgets, if there is anything to say.
async fn budget_warnings(admin: &AdminClient, status: &Status) -> Option<String> {
    // A gateway that judges no endpoint's health is of a release that has no budgets either.
    let mut endpoints = status.endpoints.iter();
    if endpoints.all(|endpoint| health_word(&endpoint.health).is_none()) {
        return None;
    }
    match admin.call(Method::GET, SPEND_PATH).await {
        Ok(report) => render_budgets(&report),
        Err(error) => {
            let error = excerpt(&error.to_string(), MAX_REASON_CHARS);
            Some(format!("The budgets cannot be read: {error}"))
        }
    }
}

/// Escapes the characters that JSON allows in a string, but that could control a terminal.
fn escape_controls(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for c in json.chars() {
        if controls_terminal(c) {
            escaped += &format!("\\u{:04x}", u32::from(c));
        } else {
            escaped.push(c);
        }
    }
    escaped
}

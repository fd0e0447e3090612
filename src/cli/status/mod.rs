//! `usher status`: shows a running gateway's workers and scaler, or why one request went to the
//! worker that it did.

mod decision;
mod overview;
mod scaling;

use std::process::ExitCode;

use http::Method;

use self::decision::render_decisions;
pub use self::overview::render_status;
use super::admin::{AdminClient, url_encode};
use crate::protocol::{
    decision::{Decision, request_path},
    status::{STATUS_PATH, Status},
};

/// The reason for a worker's state, and an attempt's failure, are cut to this many characters,
/// since they may quote a long engine reply.
const MAX_REASON_CHARS: usize = 600;

#[derive(clap::Args)]
pub struct Args {
    /// Explain why this request got its worker. Give the X-Request-Id of the gateway's reply, or a
    /// ticket's id (the jti claim of its JWT)
    #[arg(long, value_name = "ID")]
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
            serde_json::to_string_pretty(&decisions)?
        } else {
            render_decisions(&decisions)
        }
    } else {
        let status: Status = args.admin.call(Method::GET, STATUS_PATH).await?;
        if args.json {
            serde_json::to_string_pretty(&status)?
        } else if let Some(pid) = status.gateway.pid {
            format!(
                "{}\n\nThe gateway's process id is {pid}",
                render_status(&status)
            )
        } else {
            render_status(&status)
        }
    };
    print_line!("{text}");
    Ok(ExitCode::SUCCESS)
}

//! `usher status`.

use std::{process::ExitCode, time::Duration};

use anyhow::anyhow;
use http::StatusCode;

use super::parsers::discreet;
use crate::{
    net::client::{CallError, call, client},
    telemetry::table::{figure, table},
    wire::{
        base_url::BaseUrl,
        excerpt,
        secret::Secret,
        status::{EndpointStatus, STATUS_PATH, Status, WorkerStatus},
    },
};

#[derive(clap::Args)]
pub struct Args {
    /// The gateway's admin address
    #[arg(long, visible_alias = "admin-listen", env = "USHER_ADMIN", default_value = "http://127.0.0.1:8081", value_name = "URL", value_parser = discreet::<BaseUrl>())]
    admin: BaseUrl,
    /// Its admin_token, if it has one
    #[arg(long, env = "USHER_ADMIN_TOKEN", hide_env_values = true, value_name = "TOKEN", value_parser = discreet::<Secret>())]
    admin_token: Option<Secret>,
    /// Print the admin API's JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(Args { admin, admin_token, json }: Args) -> anyhow::Result<ExitCode> {
    let mut request = client()?.get(admin.join(STATUS_PATH)).timeout(Duration::from_secs(10));
    if let Some(token) = admin_token {
        request = request.bearer_auth(token.expose());
    }
    let status: Status = call(request).await.map_err(|error| match error {
        CallError::Refused { status: StatusCode::UNAUTHORIZED, .. } => {
            anyhow!("{admin} needs its admin token; set USHER_ADMIN_TOKEN to the gateway's admin_token")
        }
        other => {
            anyhow!("no gateway's admin address answers at {admin} ({other}); start `usher serve`, or set --admin")
        }
    })?;
    say!("{}", if json { serde_json::to_string_pretty(&status)? } else { render(&status) });
    Ok(ExitCode::SUCCESS)
}

pub fn render(status: &Status) -> String {
    status.endpoints.iter().map(render_endpoint).collect::<Vec<_>>().join("\n\n")
}

fn render_endpoint(EndpointStatus { name, policy, queue_depth, price_per_hour, workers }: &EndpointStatus) -> String {
    let (ready, others): (Vec<_>, Vec<_>) = workers.iter().partition(|worker| worker.condition.is_ready());
    let (ready, all) = (ready.len(), workers.len());
    let mut lines = vec![format!(
        "{name}: {ready} of {all} workers ready, {queue_depth} waiting, ${price_per_hour:.2}/h, policy {policy}"
    )];
    if !workers.is_empty() {
        let headings = ["worker", "state", ">load", ">done", ">tokens/s", ">$/h", "engine", "url"];
        lines.push(table(headings, workers.iter().map(row)));
    }
    lines.extend(others.iter().map(|worker| format!("{}: {}", worker.id, excerpt(&worker.condition.reason, 600))));
    lines.join("\n")
}

fn row(worker: &WorkerStatus) -> [String; 8] {
    let engine = worker.engine.as_ref();
    let slots = engine.and_then(|engine| engine.slots).map(|slots| format!("/{slots}"));
    [
        worker.id.to_string(),
        worker.condition.state.name().into(),
        format!("{}{}", worker.in_flight, slots.unwrap_or_default()),
        worker.completed.to_string(),
        worker.tokens_per_second.map(figure).unwrap_or_default(),
        format!("{:.2}", worker.price),
        engine
            .map(|e| excerpt(&format!("{} {}", e.backend, e.model.as_deref().unwrap_or_default()), 50))
            .unwrap_or_default(),
        format!("{}{}", worker.url, if worker.relayed { " (relayed)" } else { "" }),
    ]
}

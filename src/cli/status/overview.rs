//! The text of `usher status`: the gateways, and each endpoint with a table of its workers.

use std::collections::BTreeMap;

use super::{
    MAX_REASON_CHARS,
    fallbacks::fallback_lines,
    models::model_lines,
    scaling::render_scaling,
    trouble::{
        display_name, early_refusals_paragraph, error_lines, health_word, summary_lines,
        troubled_endpoints_line,
    },
};
use crate::{
    protocol::status::{EndpointStatus, GatewayStatus, Role, Status, WorkerStatus},
    report::table::{format_number, printable, table},
    text::excerpt,
};

/// A leading `>` aligns a column to the right. "load" is the open requests, unused tickets
/// included, "done" is the completed requests that this gateway saw, "failed" is the attempts that
/// it saw fail, and "tokens/s" is the speed of a request that runs alone.
const WORKER_HEADINGS: [&str; 9] = [
    "worker",
    "state",
    ">load",
    ">done",
    ">failed",
    ">tokens/s",
    ">$/h",
    "engine",
    "url",
];
/// The index of "tokens/s" among those headings.
const SPEED_COLUMN: usize = 5;
/// The `engine` column is cut to this many characters, since a model's name may be a long path.
const MAX_ENGINE_CHARS: usize = 50;
/// A warning about an engine may list several models.
const MAX_WARNING_CHARS: usize = 1000;

/// Returns the whole text, with a paragraph for each endpoint.
pub fn render_status(status: &Status) -> String {
    let mut paragraphs = Vec::new();
    let gateway_lines = gateway_lines(&status.gateway);
    if !gateway_lines.is_empty() {
        paragraphs.push(gateway_lines.join("\n"));
    }
    paragraphs.extend(status.endpoints.iter().map(render_endpoint));
    paragraphs.extend(early_refusals_paragraph(&status.gateway.early_refusals));
    // With many endpoints, the paragraph about a failing one may have scrolled out of sight.
    if status.endpoints.len() > 1 {
        paragraphs.extend(troubled_endpoints_line(&status.endpoints));
    }
    printable(&paragraphs.join("\n\n"))
}

/// Returns a line for each gateway of a cluster and for each error. The leader is the one gateway
/// that also scales, and "The state" in the printed text is the database. A healthy gateway whose
/// database cannot be shared gets no lines.
fn gateway_lines(gateway: &GatewayStatus) -> Vec<String> {
    let mut lines = Vec::new();
    if gateway.role != Role::Alone {
        let duties = |is_leader| {
            if is_leader {
                "routes and scales"
            } else {
                "routes"
            }
        };
        let own_duties = duties(gateway.role == Role::Leader);
        lines.push(format!("Gateway {} (this one) {own_duties}", gateway.id));
        for peer in &gateway.peers {
            let address = match &peer.url {
                Some(url) => format!(" at {url}"),
                None => String::new(),
            };
            lines.push(format!(
                "Gateway {}{address} {}",
                peer.id,
                duties(peer.is_leader)
            ));
        }
    }
    if let Some(error) = &gateway.store_error {
        lines.push(format!("The state fails, and routing goes on: {error}"));
    }
    if let Some(error) = &gateway.reload_error {
        lines.push(format!("The last reload was refused: {error}"));
    }
    if let Some(error) = &gateway.handover_error {
        lines.push(format!("The last handover did not happen: {error}"));
    }
    for team in &gateway.unknown_teams {
        lines.push(format!(
            "The config has no team `{team}`, so no team's budget limits its keys; add it to \
             [[teams]], or move them with `usher keys update`"
        ));
    }
    lines
}

fn render_endpoint(endpoint: &EndpointStatus) -> String {
    let workers = &endpoint.workers;
    let (ready, not_ready): (Vec<_>, Vec<_>) = workers
        .iter()
        .partition(|worker| worker.condition.is_ready());
    // A launch is a worker that the scaler has ordered. It may not have joined the pool yet.
    let launches_outside_pool = endpoint
        .scaling
        .iter()
        .flat_map(|scaling| &scaling.launches)
        .filter(|launch| !launch.in_pool)
        .count();

    let health = health_word(&endpoint.health).map(|word| format!(", health {word}"));
    let mut lines = vec![format!(
        "{}: {} of {} workers ready, {} waiting, ${:.2}/h, policy {}{}",
        endpoint.name,
        ready.len(),
        workers.len() + launches_outside_pool,
        endpoint.queue_depth,
        endpoint.price_per_hour,
        endpoint.policy,
        health.unwrap_or_default(),
    )];
    lines.extend(summary_lines(endpoint));
    if !endpoint.split.is_empty() {
        let shares: Vec<_> = endpoint
            .split
            .iter()
            .map(|(target, percent)| format!("{percent}% to {target}"))
            .collect();
        lines.push(format!("Split: {}", shares.join(", ")));
    }
    if !workers.is_empty() {
        lines.push(worker_table(workers));
    }
    lines.extend(gpu_line(workers));
    lines.extend(model_lines(workers));
    for worker in not_ready {
        let reason = excerpt(&worker.condition.reason, MAX_REASON_CHARS);
        lines.push(format!("{}: {reason}", display_name(worker)));
    }
    for worker in workers {
        if let Some(warning) = worker
            .engine
            .as_ref()
            .and_then(|engine| engine.warning.as_ref())
        {
            let warning = excerpt(warning, MAX_WARNING_CHARS);
            lines.push(format!("{}: warning: {warning}", display_name(worker)));
        }
    }
    lines.extend(error_lines(endpoint));
    lines.extend(fallback_lines(&endpoint.fallbacks));
    if let Some(scaling) = &endpoint.scaling {
        lines.push(render_scaling(scaling));
    }
    lines.join("\n")
}

/// Returns the table of workers. If any of them is not measured in tokens, each speed names its unit.
fn worker_table(workers: &[WorkerStatus]) -> String {
    let names_units = workers
        .iter()
        .any(|worker| worker.seconds_per_unit.is_some());
    let mut headings = WORKER_HEADINGS;
    if names_units {
        headings[SPEED_COLUMN] = ">speed";
    }
    table(
        headings,
        workers.iter().map(|worker| worker_row(worker, names_units)),
    )
}

fn speed_cell(worker: &WorkerStatus, names_units: bool) -> String {
    match (worker.seconds_per_unit, worker.tokens_per_second) {
        (Some(seconds), _) => format!("{} s/unit", format_number(seconds)),
        (None, Some(tokens)) if names_units => format!("{} tokens/s", format_number(tokens)),
        (None, Some(tokens)) => format_number(tokens),
        (None, None) => String::new(),
    }
}

fn worker_row(worker: &WorkerStatus, names_units: bool) -> [String; 9] {
    // For example "3/16 +2 foreign": 3 open requests, 16 slots, and 2 requests on the engine that
    // usher did not send or has lost track of.
    let mut load = worker.in_flight.to_string();
    if let Some(slots) = worker.engine.as_ref().and_then(|engine| engine.slots) {
        load += &format!("/{slots}");
    }
    if worker.foreign > 0 {
        load += &format!(" +{} foreign", worker.foreign);
    }
    let engine = worker.engine.as_ref().map(|engine| {
        let model = engine.model.as_deref().unwrap_or_default();
        excerpt(&format!("{} {model}", engine.backend), MAX_ENGINE_CHARS)
    });
    // A released gateway sends no name and counts no failures, which is not the same as none.
    let failed = (!worker.name.is_empty()).then(|| worker.errors.failed.to_string());
    [
        display_name(worker),
        worker.condition.state.name().into(),
        load,
        worker.completed.to_string(),
        failed.unwrap_or_default(),
        speed_cell(worker, names_units),
        format!("{:.2}", worker.price),
        engine.unwrap_or_default(),
        location(worker),
    ]
}

/// Counts the workers' GPUs by kind, as in "GPUs: 2 x NVIDIA L40S 45 GiB".
fn gpu_line(workers: &[WorkerStatus]) -> Option<String> {
    let mut counts = BTreeMap::<_, usize>::new();
    for gpu in workers.iter().flat_map(|worker| worker.gpus.iter()) {
        *counts.entry((&gpu.name, gpu.memory_mib)).or_default() += 1;
    }
    let describe = |((name, memory_mib), count): ((&String, Option<u64>), usize)| {
        let memory = memory_mib.map(|mib| format!(" {:.0} GiB", mib as f64 / 1024.0));
        let name = excerpt(name, MAX_ENGINE_CHARS);
        format!("{count} x {name}{}", memory.unwrap_or_default())
    };
    let kinds: Vec<_> = counts.into_iter().map(describe).collect();
    (!kinds.is_empty()).then(|| format!("GPUs: {}", kinds.join(", ")))
}

/// Says how the gateway reaches a worker, such as "tunnel, 300 ms round trip".
fn location(worker: &WorkerStatus) -> String {
    let mut way = worker.url.or_tunnel().to_owned();
    if worker.relayed && !worker.tunnel {
        way += " (relayed)";
    }
    match worker.round_trip_ms {
        0 => way,
        milliseconds => format!("{way}, {milliseconds} ms round trip"),
    }
}

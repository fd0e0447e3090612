//! `usher status`.

use std::process::ExitCode;

use http::Method;

use super::admin::{Admin, escaped};
use crate::{
    protocol::{
        decision::{Candidate, Decision, request_path},
        scaling::{GroupStatus, ScalingStatus},
        status::{
            EndpointStatus, GatewayStatus, PeerStatus, Role, STATUS_PATH, Status, WorkerState,
            WorkerStatus,
        },
    },
    report::table::{figure, table},
    text::excerpt,
};

const DECISIONS_SHOWN: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    /// Tell why this request got its worker: the X-Request-Id of the gateway's reply, or a ticket's jti
    #[arg(long, value_name = "ID")]
    request: Option<String>,
    /// Print the admin API's JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    admin: Admin,
}

pub async fn run(
    Args {
        request,
        json,
        admin,
    }: Args,
) -> anyhow::Result<ExitCode> {
    let text = match request {
        None => {
            let status: Status = admin.call(Method::GET, STATUS_PATH).await?;
            if json {
                serde_json::to_string_pretty(&status)?
            } else {
                render(&status)
            }
        }
        Some(id) => {
            let decisions: Vec<Decision> = admin
                .call(Method::GET, &request_path(&escaped(&id)))
                .await?;
            let told = || {
                decisions
                    .iter()
                    .map(render_decision)
                    .collect::<Vec<_>>()
                    .join("\n\n")
            };
            if json {
                serde_json::to_string_pretty(&decisions)?
            } else {
                told()
            }
        }
    };
    say!("{text}");
    Ok(ExitCode::SUCCESS)
}

pub fn render(status: &Status) -> String {
    let own = Some(render_gateway(&status.gateway)).filter(|text| !text.is_empty());
    own.into_iter()
        .chain(status.endpoints.iter().map(render_endpoint))
        .collect::<Vec<_>>()
        .join("\n\n")
}

/// Nothing, for one that is alone and well.
fn render_gateway(
    GatewayStatus {
        id,
        role,
        store_error,
        reload_error,
        peers,
    }: &GatewayStatus,
) -> String {
    let mut lines = Vec::new();
    if *role != Role::Alone {
        let duty = |is_leader| {
            if is_leader {
                "routes and scales"
            } else {
                "routes"
            }
        };
        lines.push(format!(
            "Gateway {id} (this one) {}",
            duty(*role == Role::Leader)
        ));
        for PeerStatus { id, url, is_leader } in peers {
            let place = url
                .as_ref()
                .map(|url| format!(" at {url}"))
                .unwrap_or_default();
            lines.push(format!("Gateway {id}{place} {}", duty(*is_leader)));
        }
    }
    lines.extend(
        store_error
            .iter()
            .map(|why| format!("The state fails, and routing goes on: {why}")),
    );
    lines.extend(
        reload_error
            .iter()
            .map(|why| format!("The last reload was refused: {why}")),
    );
    lines.join("\n")
}

fn render_endpoint(
    EndpointStatus {
        name,
        policy,
        queue_depth,
        price_per_hour,
        workers,
        scaling,
        ..
    }: &EndpointStatus,
) -> String {
    let (ready, others): (Vec<_>, Vec<_>) = workers
        .iter()
        .partition(|worker| worker.condition.is_ready());
    let unjoined = scaling
        .iter()
        .flat_map(|scaling| &scaling.launches)
        .filter(|launch| !launch.in_pool)
        .count();
    let (ready, all) = (ready.len(), workers.len() + unjoined);
    let mut lines = vec![format!(
        "{name}: {ready} of {all} workers ready, {queue_depth} waiting, ${price_per_hour:.2}/h, policy {policy}"
    )];
    if !workers.is_empty() {
        let headings = [
            "worker",
            "state",
            ">load",
            ">done",
            ">tokens/s",
            ">$/h",
            "engine",
            "url",
        ];
        lines.push(table(headings, workers.iter().map(row)));
    }
    lines.extend(
        others
            .iter()
            .map(|worker| format!("{}: {}", worker.id, excerpt(&worker.condition.reason, 600))),
    );
    lines.extend(scaling.iter().map(render_scaling));
    lines.join("\n")
}

fn row(worker: &WorkerStatus) -> [String; 8] {
    let engine = worker.engine.as_ref();
    let slots = engine
        .and_then(|engine| engine.slots)
        .map(|slots| format!("/{slots}"));
    let foreign = (worker.foreign > 0).then(|| format!(" +{} foreign", worker.foreign));
    [
        worker.id.to_string(),
        worker.condition.state.name().into(),
        format!(
            "{}{}{}",
            worker.in_flight,
            slots.unwrap_or_default(),
            foreign.unwrap_or_default()
        ),
        worker.completed.to_string(),
        worker.tokens_per_second.map(figure).unwrap_or_default(),
        format!("{:.2}", worker.price),
        engine
            .map(|e| {
                excerpt(
                    &format!("{} {}", e.backend, e.model.as_deref().unwrap_or_default()),
                    50,
                )
            })
            .unwrap_or_default(),
        format!(
            "{}{}",
            worker.url,
            if worker.relayed { " (relayed)" } else { "" }
        ),
    ]
}

fn render_scaling(scaling: &ScalingStatus) -> String {
    let ScalingStatus {
        wanted,
        reason,
        groups,
        launches,
        decisions,
        ..
    } = scaling;
    let untold = launches
        .iter()
        .filter(|launch| !launch.in_pool || launch.state == WorkerState::Draining);
    let mut lines: Vec<_> = untold
        .map(|it| {
            format!(
                "{}: {} for {:.0} s; {}",
                it.id,
                it.state.name(),
                it.seconds,
                it.reason
            )
        })
        .collect();
    let budget = scaling
        .max_price_per_hour
        .map(|budget| format!(", ${:.2} of ${budget:.2}/h", scaling.price_per_hour));
    lines.push(format!(
        "\nScaler: {wanted} wanted{}; {reason}",
        budget.unwrap_or_default()
    ));
    let row = |group: &GroupStatus| {
        [
            group.name.clone(),
            group.provider.clone(),
            format!(
                "{}/{}",
                launches
                    .iter()
                    .filter(|launch| launch.group == group.name)
                    .count(),
                group.max_workers
            ),
            group.capacity.map(figure).unwrap_or_default(),
            group
                .start_seconds
                .map(|seconds| format!("{seconds:.1}"))
                .unwrap_or_default(),
            format!("{:.2}", group.price),
            group.launched.to_string(),
            group.failed.to_string(),
            format!("{:.2}", group.dollars_spent),
        ]
    };
    let headings = [
        "group",
        "provider",
        ">workers",
        ">full tokens/s",
        ">start s",
        ">$/h",
        ">launched",
        ">failed",
        ">$ spent",
    ];
    lines.push(table(headings, groups.iter().map(row)));
    for GroupStatus {
        name,
        last_failure,
        last_output,
        retry_in_seconds,
        list_error,
        ..
    } in groups
    {
        let pause = retry_in_seconds
            .map(|seconds| format!(", and pauses for {seconds:.0} s more"))
            .unwrap_or_default();
        lines.extend(
            last_failure
                .iter()
                .map(|why| format!("{name} has failed{pause}: {why}")),
        );
        lines.extend(
            last_output
                .iter()
                .flat_map(|output| output.lines())
                .map(|line| format!("  | {line}")),
        );
        lines.extend(
            list_error
                .iter()
                .map(|why| format!("{name} cannot be listed: {why}")),
        );
    }
    let latest = &decisions[decisions.len().saturating_sub(DECISIONS_SHOWN)..];
    lines.extend(
        latest
            .iter()
            .map(|decision| format!("{:>5.0} s ago  {}", decision.seconds_ago, decision.text)),
    );
    lines.join("\n")
}

fn render_decision(decision: &Decision) -> String {
    let Decision {
        endpoint,
        key,
        policy,
        queued_ms,
        prompt_tokens,
        output_tokens,
        reason,
        ..
    } = decision;
    let at = jiff::Timestamp::from_millisecond(decision.unix_ms.cast_signed()).unwrap_or_default();
    let mut lines = vec![
        format!(
            "{at}: key {key} asked {endpoint} for {output_tokens} tokens, on a prompt of about {prompt_tokens}."
        ),
        match &decision.worker {
            Some(worker) => {
                format!("After {queued_ms} ms in the queue, {policy} chose {worker}: {reason}.")
            }
            None => format!("After {queued_ms} ms in the queue, it was refused: {reason}."),
        },
    ];
    if !decision.candidates.is_empty() {
        let headings = [
            "worker",
            "slot",
            ">score",
            ">wait s",
            ">finish s",
            ">load",
            ">warm tokens",
        ];
        lines.push(table(
            headings,
            decision.candidates.iter().map(candidate_row),
        ));
    }
    lines.extend(
        decision
            .failure
            .iter()
            .map(|failure| format!("That attempt failed: {}", excerpt(failure, 600))),
    );
    lines.join("\n")
}

fn candidate_row(
    Candidate {
        worker,
        tier,
        score,
        wait,
        finish,
        in_flight,
        warm_tokens,
    }: &Candidate,
) -> [String; 7] {
    let [score, wait, finish] = [score, wait, finish].map(|value| format!("{value:.3}"));
    [
        worker.to_string(),
        tier.name().into(),
        score,
        wait,
        finish,
        in_flight.to_string(),
        warm_tokens.to_string(),
    ]
}

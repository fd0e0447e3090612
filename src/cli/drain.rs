//! `usher drain`: tells a gateway to send a worker no new requests, and waits until the worker's
//! open requests have finished.

use std::{process::ExitCode, time::Duration};

use anyhow::bail;
use http::Method;
use tokio::time::{Instant, sleep};

use super::admin::AdminClient;
use crate::{
    config::values,
    protocol::{
        ids::{LaunchId, WorkerId},
        status::{STATUS_PATH, Status, WorkerState, WorkerStatus, drain_path},
    },
    report::table::printable,
    text::suggest,
};

/// How often the gateway is asked whether the worker is idle.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Args {
    /// The worker's name in `usher status`, its id, or a prefix of the id that matches no other
    /// worker
    worker: WorkerId,
    /// Put the worker back in the pool. A worker that usher launched cannot be put back
    #[arg(long)]
    undo: bool,
    /// How long to wait for the worker's requests to finish; 0 does not wait. When the time is up,
    /// the command fails and the worker goes on draining. This limit cuts off no request, but a
    /// launched worker is stopped for good, at the latest after its scaling drain_timeout
    #[arg(long, default_value = "10m", value_name = "TIME", value_parser = values::duration)]
    wait: Duration,
    #[command(flatten)]
    admin: AdminClient,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let admin = &args.admin;
    let workers = list_workers(admin).await?;
    let id = resolve_worker_id(&workers, &args.worker)?;
    let was_drained = workers.iter().any(|one| one.id == id && one.drained);
    let method = if args.undo {
        Method::DELETE
    } else {
        Method::PUT
    };
    let worker: WorkerStatus = admin.call(method, &drain_path(id.as_str())).await?;
    let status: Status = admin.call(Method::GET, STATUS_PATH).await?;
    if let Some(error) = status.gateway.store_error {
        let error = printable(&error);
        print_line!("The gateway {error}. Until that works, a restart may forget this change.");
    }
    if args.undo {
        print_line!("{}", describe_undo(&worker, was_drained)?);
        return Ok(ExitCode::SUCCESS);
    }

    let mut in_flight = worker.in_flight;
    print_line!("{id} gets no new requests, and has {in_flight} open.");
    let began = Instant::now();
    while in_flight > 0 && !args.wait.is_zero() {
        if began.elapsed() >= args.wait {
            bail!(
                "{id} still has {in_flight} open after {:?}, and goes on draining; \
                 run this again to wait longer",
                args.wait
            );
        }
        sleep(POLL_INTERVAL).await;
        // A worker that has left the pool has no open requests.
        in_flight = list_workers(admin)
            .await?
            .iter()
            .find(|worker| worker.id == id)
            .map_or(0, |worker| worker.in_flight);
    }
    if in_flight == 0 {
        let what_follows = match worker.launch {
            Some(_) => "usher launched it, and now stops it for good.".into(),
            None => format!("`usher drain --undo {id}` puts it back."),
        };
        print_line!("It is idle, except for any ticket that a client still holds. {what_follows}");
    }
    Ok(ExitCode::SUCCESS)
}

/// Says what has become of a worker whose drain was undone. Fails if it is being stopped anyway.
fn describe_undo(worker: &WorkerStatus, was_drained: bool) -> anyhow::Result<String> {
    let WorkerStatus { id, condition, .. } = worker;
    if condition.state != WorkerState::Draining {
        let state = condition.state.name();
        return Ok(if was_drained {
            format!("{id} is back in the pool, and {state}.")
        } else {
            format!("{id} was not drained, and is {state}. `usher status` shows which workers are.")
        });
    }
    if worker.launch.is_some() {
        bail!(
            "{id} cannot be put back: usher launched it, and is stopping it. \
             The scaler starts another if one is needed"
        );
    }
    Ok(format!(
        "The drain of {id} is undone, but it is still draining: {}.",
        printable(&condition.reason)
    ))
}

/// Returns the workers of all endpoints.
async fn list_workers(admin: &AdminClient) -> anyhow::Result<Vec<WorkerStatus>> {
    let status: Status = admin.call(Method::GET, STATUS_PATH).await?;
    Ok(status
        .endpoints
        .into_iter()
        .flat_map(|endpoint| endpoint.workers)
        .collect())
}

/// Returns the id that equals `name`, or else that of the only launched worker with this short
/// name, or else the only id that starts with `name`.
fn resolve_worker_id(workers: &[WorkerStatus], name: &WorkerId) -> anyhow::Result<WorkerId> {
    if workers.is_empty() {
        bail!("the gateway has no workers");
    }
    if workers.iter().any(|worker| worker.id == *name) {
        return Ok(name.clone());
    }
    let short_name = |worker: &WorkerStatus| worker.launch.as_ref().map(LaunchId::display_name);
    let mut matches: Vec<_> = workers
        .iter()
        .filter(|worker| short_name(worker).as_deref() == Some(name.as_str()))
        .map(|worker| &worker.id)
        .collect();
    if matches.is_empty() {
        let ids = workers.iter().map(|worker| &worker.id);
        matches.extend(ids.filter(|id| id.as_str().starts_with(name.as_str())));
    }
    match matches[..] {
        [id] => Ok(id.clone()),
        [first, second, ..] => bail!(
            "`{name}` fits several workers, such as {first} and {second}; give more of the id"
        ),
        [] => {
            let names: Vec<_> = workers
                .iter()
                .map(|worker| short_name(worker).unwrap_or_else(|| worker.id.to_string()))
                .collect();
            let names: Vec<_> = names.iter().map(String::as_str).collect();
            bail!(
                "there is no worker `{name}`; {}",
                suggest(name.as_str(), &names)
            )
        }
    }
}

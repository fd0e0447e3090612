//! `usher drain`.

use std::{process::ExitCode, time::Duration};

use anyhow::bail;
use http::Method;
use tokio::time::{Instant, sleep};

use super::admin::Admin;
use crate::{
    config::values,
    protocol::{
        ids::WorkerId,
        status::{STATUS_PATH, Status, WorkerStatus, drain_path},
    },
    text::suggest,
};

const POLL: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Args {
    /// The worker's id, or a start of it that fits no other
    worker: WorkerId,
    /// Put it back in the pool
    #[arg(long)]
    undo: bool,
    /// How long to wait for its requests to finish; 0 does not wait. None is ever cut
    #[arg(long, default_value = "10m", value_name = "TIME", value_parser = values::duration)]
    wait: Duration,
    #[command(flatten)]
    admin: Admin,
}

pub async fn run(
    Args {
        worker,
        undo,
        wait,
        admin,
    }: Args,
) -> anyhow::Result<ExitCode> {
    let id = find(&workers(&admin).await?, &worker)?;
    let method = if undo { Method::DELETE } else { Method::PUT };
    let WorkerStatus {
        mut in_flight,
        condition,
        ..
    } = admin.call(method, &drain_path(id.as_str())).await?;
    if undo {
        say!("{id} is back in the pool, and {}.", condition.state.name());
        return Ok(ExitCode::SUCCESS);
    }
    say!("{id} gets no new requests, and has {in_flight} open.");
    let began = Instant::now();
    while in_flight > 0 && !wait.is_zero() {
        if began.elapsed() >= wait {
            bail!(
                "{id} still has {in_flight} open after {wait:?}, and goes on draining; run this again to wait longer"
            );
        }
        sleep(POLL).await;
        in_flight = workers(&admin)
            .await?
            .iter()
            .find(|worker| worker.id == id)
            .map_or(0, |worker| worker.in_flight);
    }
    if in_flight == 0 {
        say!(
            "It is idle, but for any ticket that a client still holds. `usher drain --undo {id}` puts it back."
        );
    }
    Ok(ExitCode::SUCCESS)
}

async fn workers(admin: &Admin) -> anyhow::Result<Vec<WorkerStatus>> {
    let status: Status = admin.call(Method::GET, STATUS_PATH).await?;
    Ok(status
        .endpoints
        .into_iter()
        .flat_map(|endpoint| endpoint.workers)
        .collect())
}

fn find(workers: &[WorkerStatus], name: &WorkerId) -> anyhow::Result<WorkerId> {
    let ids = || workers.iter().map(|worker| &worker.id);
    let mut fitting = ids().filter(|id| id.as_str().starts_with(name.as_str()));
    match (ids().find(|id| *id == name), fitting.next(), fitting.next()) {
        (Some(id), ..) | (None, Some(id), None) => Ok(id.clone()),
        (None, Some(one), Some(other)) => {
            bail!("`{name}` fits several workers, such as {one} and {other}; give more of the id")
        }
        _ if workers.is_empty() => bail!("the gateway has no workers"),
        _ => bail!(
            "there is no worker `{name}`; {}",
            suggest(
                name.as_str(),
                &ids().map(WorkerId::as_str).collect::<Vec<_>>()
            )
        ),
    }
}

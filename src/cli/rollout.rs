//! `usher rollout`: retries or accepts the new definition of a group, which is a kind of worker that
//! usher starts.

use std::process::ExitCode;

use anyhow::bail;
use http::Method;
use serde_json::json;

use super::admin::AdminClient;
use crate::protocol::{
    scaling::{ROLLOUTS_PATH, RolloutAction, RolloutDecision, RolloutState, RolloutStatus},
    status::{STATUS_PATH, Status},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    admin: AdminClient,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Let a group's halted definition prove itself again
    Retry(Choice),
    /// Roll a group's new definition out, whatever its requests have shown
    Accept(Choice),
}

#[derive(clap::Args)]
struct Choice {
    /// The group's name. It can be left out if only one rollout fits
    group: Option<String>,
    /// The group's endpoint, if several have a group of that name
    #[arg(long, value_name = "NAME")]
    endpoint: Option<String>,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (action, choice) = match args.command {
        Command::Retry(choice) => (RolloutAction::Retry, choice),
        Command::Accept(choice) => (RolloutAction::Accept, choice),
    };
    let status: Status = args.admin.call(Method::GET, STATUS_PATH).await?;
    let decision = choose(status, &choice, action)?;
    let _: RolloutStatus = args
        .admin
        .call_with_body(Method::POST, ROLLOUTS_PATH, &json!(decision))
        .await?;
    let outcome = match action {
        RolloutAction::Retry => "is tried again",
        RolloutAction::Accept => "is accepted, and replaces any old workers",
    };
    print_line!(
        "The new definition of group {} of {} {outcome}. `usher status` shows how that goes.",
        decision.group,
        decision.endpoint
    );
    Ok(ExitCode::SUCCESS)
}

/// Finds the one rollout that fits the choice and the action.
fn choose(
    status: Status,
    choice: &Choice,
    action: RolloutAction,
) -> anyhow::Result<RolloutDecision> {
    let fits =
        |chosen: &Option<String>, name: &str| chosen.as_ref().is_none_or(|chosen| chosen == name);
    let mut fitting = Vec::new();
    for endpoint in status.endpoints {
        for group in endpoint
            .scaling
            .into_iter()
            .flat_map(|scaling| scaling.groups)
        {
            let can_take_action = group.rollout.is_some_and(|rollout| {
                action == RolloutAction::Accept || rollout.state == RolloutState::Halted
            });
            if can_take_action
                && fits(&choice.endpoint, &endpoint.name)
                && fits(&choice.group, &group.name)
            {
                fitting.push(RolloutDecision {
                    endpoint: endpoint.name.clone(),
                    group: group.name,
                    action,
                });
            }
        }
    }
    let wanted = match action {
        RolloutAction::Retry => "halted rollout",
        RolloutAction::Accept => "rollout",
    };
    match &fitting[..] {
        [only] => Ok(only.clone()),
        [] => bail!("no {wanted} fits; `usher status` shows each group's"),
        [first, ..] => bail!(
            "more than one {wanted} fits; name one, as in `{} --endpoint {}`",
            first.group,
            first.endpoint
        ),
    }
}

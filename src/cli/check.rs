//! `usher check`: validates a config file, and prints a summary of its endpoints and teams.

use std::{path::PathBuf, process::ExitCode};

use super::{
    config_file::{DEFAULT_CONFIG_PATH, read_config},
    keys::describe_budgets,
};
use crate::config::{Config, EndpointConfig};

#[derive(clap::Args)]
pub struct Args {
    /// The file to check [default: usher.toml]
    #[arg(value_name = "FILE")]
    file: Option<PathBuf>,
    /// The file to check, given in the same way as to `usher serve`
    #[arg(long, env = "USHER_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let path = args
        .file
        .as_deref()
        .or(args.config.as_deref())
        .unwrap_or(DEFAULT_CONFIG_PATH.as_ref());
    // `usher check` has no `--admin-token`, so only the file and the environment can set one.
    let admin_token = None;
    let config = read_config(path, admin_token)?;
    print_line!("{} is valid", path.display());
    for endpoint in &config.endpoints {
        print_endpoint(&config, endpoint);
    }
    for team in &config.teams {
        if team.budgets.is_empty() {
            print_line!("  team {}: no budget", team.name);
        } else {
            print_line!("  team {}: {}", team.name, describe_budgets(&team.budgets));
        }
    }
    for warning in config.warnings() {
        print_line!("warning: {warning}");
    }
    Ok(ExitCode::SUCCESS)
}

/// Prints an endpoint and its groups (the kinds of worker that the scaler may start). It counts
/// only the keys and the "bare workers" (engines without a sidecar) that the file lists.
fn print_endpoint(config: &Config, endpoint: &EndpointConfig) {
    let keys = config
        .keys
        .iter()
        .filter(|key| key.may_use(&endpoint.name))
        .count();
    // The sidecars that usher starts for a group can join even without a `join_token`.
    let sidecars = match endpoint.join_token {
        Some(_) => "may join",
        None => "may not join",
    };
    print_line!(
        "  {}: policy {}, {keys} key(s), {} bare worker(s), sidecars {sidecars}",
        endpoint.name,
        endpoint.scheduling.policy.name(),
        endpoint.workers.len(),
    );
    if let Some(prices) = endpoint.token_prices {
        print_line!(
            "    charges ${} for a million prompt tokens, and ${} for a million output tokens",
            prices.input,
            prices.output
        );
    }
    for target in &endpoint.split.0 {
        print_line!(
            "    sends {} of its conversations to {}",
            target.share,
            target.endpoint
        );
    }
    for group in &endpoint.scaling.groups {
        print_line!(
            "    group {}: {} to {} worker(s) by {}, ${:.2}/h each",
            group.name,
            group.min_workers,
            group.max_workers,
            group.provider.name(),
            group.price
        );
    }
}

//! `usher check`: validates a config file, and prints a summary of its endpoints and teams.

use std::{path::PathBuf, process::ExitCode};

use super::{
    config_file::{DEFAULT_CONFIG_PATH, read_config},
    keys::describe_budgets,
};
use crate::config::{Config, EndpointConfig, Fallback};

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
    for line in name_and_route_lines(endpoint) {
        print_line!("    {line}");
    }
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
    for fallback in &endpoint.fallbacks {
        print_line!("    {}", describe_fallback(fallback));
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

/// Describes what clients may ask the endpoint for, beside its own name.
fn name_and_route_lines(endpoint: &EndpointConfig) -> Vec<String> {
    let names = &endpoint.limits.names;
    let mut lines = Vec::new();
    if !names.aliases.is_empty() {
        let aliases: Vec<_> = names.aliases.iter().map(|alias| &*alias.0).collect();
        lines.push(format!("also answers to {}", aliases.join(", ")));
    }
    if !names.models.is_empty() {
        lines.push(format!("offers the models {}", names.models.join(", ")));
    }
    if names.discovers {
        lines.push("offers every model that a worker lists".into());
    }
    if let Some(service) = &endpoint.limits.service {
        lines.push(format!(
            "is an HTTP service with {}",
            service.describe_routes()
        ));
    }
    lines
}

/// Returns a text such as "falls back after 2s to endpoint small".
fn describe_fallback(fallback: &Fallback) -> String {
    let start = format!("falls back after {}s to", fallback.after.as_secs_f64());
    let Some(api) = fallback.hosted() else {
        let endpoint = fallback.endpoint().unwrap_or(&fallback.name);
        return format!("{start} endpoint {endpoint}");
    };
    let cap = match api.dollars_per_day {
        Some(dollars) => format!("for up to ${dollars} a day"),
        None => "with no daily cap".into(),
    };
    format!("{start} {} at {}, {cap}", api.model, api.url)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::parse;

    #[test]
    fn the_summary_has_names_routes_and_fallbacks_but_no_key() {
        let file = "
            [[endpoints]]
            name = 'chat'
            aliases = ['gpt-4o', 'claude-*']
            discover_models = true
            [[endpoints.fallbacks]]
            endpoint = 'small'
            after = '500ms'
            [[endpoints.fallbacks]]
            url = 'https://a.example/v1'
            engine_key = 'a-secret-of-the-api'
            model = 'big'
            after = '2s'
            input_price = 1
            output_price = 2
            dollars_per_day = 50
            [[endpoints]]
            name = 'small'
            [[endpoints]]
            name = 'image'
            backend = 'http'
            routes = ['POST /render', 'GET /files/*']";
        let config = parse(file.as_bytes(), &|_, _| None).unwrap();
        let mut lines: Vec<_> = config
            .endpoints
            .iter()
            .flat_map(name_and_route_lines)
            .collect();
        lines.extend(config.endpoints[0].fallbacks.iter().map(describe_fallback));
        assert_eq!(
            lines,
            [
                "also answers to gpt-4o, claude-*",
                "offers every model that a worker lists",
                "is an HTTP service with POST /render, GET /files/*",
                "falls back after 0.5s to endpoint small",
                "falls back after 2s to big at https://a.example/v1, for up to $50 a day",
            ]
        );
    }
}

//! `usher check`: validates a config file, and prints a summary of its endpoints and teams. With
//! `--offers` it also asks the clouds what each group (a kind of worker to start) would rent.

use std::{path::PathBuf, process::ExitCode};

use super::{
    config_file::{DEFAULT_CONFIG_PATH, read_config},
    keys::describe_budgets,
};
use crate::{
    config::{Config, EndpointConfig, Fallback, Group},
    provider::{CloudOffer, CloudSessions, check_rental},
};

/// How many of a group's best offers `--offers` prints.
const MAX_OFFERS_SHOWN: usize = 10;

#[derive(clap::Args)]
pub struct Args {
    /// The file to check [default: usher.toml]
    #[arg(value_name = "FILE")]
    file: Option<PathBuf>,
    /// The file to check, given in the same way as to `usher serve`
    #[arg(long, env = "USHER_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// List the offers that each group at a cloud would get, and rent nothing
    #[arg(long)]
    offers: bool,
}

pub async fn run(args: &Args) -> anyhow::Result<ExitCode> {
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
    let mut can_rent = true;
    for (name, group) in cloud_groups(&config) {
        if let Err(why) = check_rental(group) {
            print_line!("warning: group {name} will rent nothing: {why}");
            can_rent = false;
        }
    }
    if args.offers && !(print_offers(&config).await? && can_rent) {
        return Ok(ExitCode::FAILURE);
    }
    Ok(ExitCode::SUCCESS)
}

/// Lists the groups that rent their workers, each with a name such as `chat/vast`.
fn cloud_groups(config: &Config) -> impl Iterator<Item = (String, &Group)> {
    config.endpoints.iter().flat_map(|endpoint| {
        let groups = endpoint.scaling.groups.iter();
        groups
            .filter(|group| group.provider.cloud_account().is_some())
            .map(|group| (format!("{}/{}", endpoint.name, group.name), group))
    })
}

/// Prints each cloud group's offers, best first. Returns whether every such group has one.
async fn print_offers(config: &Config) -> anyhow::Result<bool> {
    let sessions = CloudSessions::default();
    // The providers are all kept until the end, so that those of one account share its pace.
    let mut providers = Vec::new();
    for (name, group) in cloud_groups(config) {
        providers.push((name, group, sessions.provider(&group.provider)?));
    }
    if providers.is_empty() {
        print_line!("no group has the provider vast or runpod, so there are no offers");
    }
    let mut all_have_offers = true;
    for (name, group, provider) in &providers {
        match provider.offers(group).await {
            Ok(offers) => {
                print_line!("group {name}: {} offer(s), best first", offers.len());
                for CloudOffer {
                    price, gpus, host, ..
                } in offers.iter().take(MAX_OFFERS_SHOWN)
                {
                    print_line!("  ${price:.4}/h  {gpus}  {host}");
                }
            }
            Err(why) => {
                print_line!("group {name}: {why}");
                all_have_offers = false;
            }
        }
    }
    Ok(all_have_offers)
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
        let limit = group.provider.cloud_account().map_or("", |_| "at most ");
        print_line!(
            "    group {}: {} to {} worker(s) by {}, {limit}${:.2}/h each",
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

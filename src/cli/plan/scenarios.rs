//! The scenarios that `usher plan` compares: each config as it is, and then with one value of
//! `--compare` changed at a time.

use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};

use super::{args::Args, speeds::apply_measured_speeds};
use crate::{
    cli::config_file::read_config_with_env,
    config::{Config, EndpointConfig, values},
    sim::fleet::PoolSetup,
    text::suggest,
};

/// `--compare` may not take the number of scenarios above this, since each is a whole replay.
const MAX_SCENARIOS: usize = 32;

/// One pool to simulate.
pub struct Scenario {
    /// The label of the scenario's row in the results.
    pub name: String,
    pub setup: PoolSetup,
}

/// Reads the configs, and returns all scenarios in the order of the flags.
pub fn from_args(args: &Args) -> anyhow::Result<Vec<Scenario>> {
    let has_several_configs = args.configs.len() > 1;
    let mut scenarios = Vec::new();
    for path in &args.configs {
        let base = read_setup(args, path)?;
        let file = path.display();
        scenarios.push(Scenario {
            name: if has_several_configs {
                file.to_string()
            } else {
                "as configured".into()
            },
            setup: base.clone(),
        });
        for comparison in &args.compare {
            let (key, values) = comparison
                .split_once('=')
                .context("--compare: write it like target_util=0.7,0.8")?;
            let key = key.trim();
            for value in values.split(',') {
                let change = format!("{key}={}", value.trim());
                let mut setup = base.clone();
                change_setting(&mut setup, key, value)
                    .map_err(|error| anyhow!("--compare {change}: {error}"))?;
                let name = if has_several_configs {
                    format!("{file}, {change}")
                } else {
                    change
                };
                scenarios.push(Scenario { name, setup });
                ensure!(
                    scenarios.len() <= MAX_SCENARIOS,
                    "at most {MAX_SCENARIOS} settings can be compared at once"
                );
            }
        }
    }
    Ok(scenarios)
}

/// Returns the pool that a config file describes, with `--speeds` applied.
fn read_setup(args: &Args, path: &Path) -> anyhow::Result<PoolSetup> {
    // A replay needs no secrets, so an unset variable without a default gets its name as its value.
    let env = |name: &str, has_default: bool| match std::env::var(name) {
        Ok(value) => Some(value),
        Err(_) if has_default => None,
        Err(_) => Some(name.into()),
    };
    let config = read_config_with_env(path, &env)?;
    let endpoint = choose_endpoint(&config, args.endpoint.as_deref(), path)?;
    ensure!(
        endpoint.limits.service.is_none(),
        "`{}` is an HTTP service, and usher can simulate only engines that generate text; give \
         --endpoint another",
        endpoint.name
    );
    let mut setup = PoolSetup::from_endpoint(endpoint);
    ensure!(
        !setup.group_hardware.is_empty() || !setup.bare_engines.is_empty(),
        "{} has no workers to simulate; add an [[endpoints.groups]] table",
        path.display()
    );
    for argument in &args.speeds {
        apply_measured_speeds(&mut setup, argument).context("--speeds")?;
    }
    Ok(setup)
}

/// Returns the endpoint named `wanted`. Without a name, returns the config's only endpoint, or else
/// the only one that has groups (kinds of worker that the scaler may start).
fn choose_endpoint<'a>(
    config: &'a Config,
    wanted: Option<&str>,
    path: &Path,
) -> anyhow::Result<&'a EndpointConfig> {
    let is_candidate = |endpoint: &&EndpointConfig| match wanted {
        Some(name) => &*endpoint.name == name,
        None => config.endpoints.len() == 1 || !endpoint.scaling.groups.is_empty(),
    };
    let candidates: Vec<_> = config.endpoints.iter().filter(is_candidate).collect();
    if let [endpoint] = candidates[..] {
        return Ok(endpoint);
    }
    let file = path.display();
    let names: Vec<_> = config
        .endpoints
        .iter()
        .map(|endpoint| &*endpoint.name)
        .collect();
    match wanted {
        Some(name) => bail!("{file} has no endpoint `{name}`; {}", suggest(name, &names)),
        None => bail!(
            "{file} has several endpoints; give --endpoint one of {}",
            names.join(", ")
        ),
    }
}

/// Sets one key of `--compare`: `workers` (the scaler keeps that many running, and none suspended),
/// `policy`, or any key of `[endpoints.scaling]`.
fn change_setting(setup: &mut PoolSetup, key: &str, value: &str) -> Result<(), String> {
    let scaling = &mut setup.scaling;
    match key {
        "workers" => {
            let workers = values::worker_count(value)?;
            scaling.min_workers = workers;
            scaling.max_workers = workers;
            scaling.cold_workers = 0;
        }
        "policy" => setup.scheduling.policy = value.parse()?,
        _ => scaling.set(key, value)?,
    }
    scaling.check()
}

//! `usher check`.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, anyhow, ensure};

use crate::{
    config::{self, Config, Env},
    protocol::secret::Secret,
};

pub const DEFAULT_CONFIG: &str = "usher.toml";
/// Room for the limit of 10,000 workers many times over.
const MAX_CONFIG: u64 = 16 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// The file to check [default: usher.toml]
    #[arg(value_name = "FILE")]
    file: Option<PathBuf>,
    /// The same, as `usher serve` takes it
    #[arg(long, env = "USHER_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let path = args
        .file
        .as_deref()
        .or(args.config.as_deref())
        .unwrap_or(DEFAULT_CONFIG.as_ref());
    let config = read_config(path, None)?;
    say!("{} is valid", path.display());
    for endpoint in &config.endpoints {
        let keys = config
            .keys
            .iter()
            .filter(|key| key.may_use(&endpoint.name))
            .count();
        say!(
            "  {}: policy {}, {keys} key(s), {} bare worker(s), sidecars {}",
            endpoint.name,
            endpoint.scheduling.policy.name(),
            endpoint.workers.len(),
            if endpoint.join_token.is_some() {
                "may join"
            } else {
                "may not join"
            },
        );
        for group in &endpoint.scaling.groups {
            let (provider, least, most) =
                (group.site.provider(), group.min_workers, group.max_workers);
            say!(
                "    group {}: {least} to {most} worker(s) by {provider}, ${:.2}/h each",
                group.name,
                group.price
            );
        }
    }
    config
        .warnings()
        .iter()
        .for_each(|warning| say!("warning: {warning}"));
    Ok(ExitCode::SUCCESS)
}

/// `admin_token` is the flag, which stands in for its variable.
pub fn read_config(path: &Path, admin_token: Option<&Secret>) -> anyhow::Result<Config> {
    let flag = |name: &str| {
        admin_token
            .filter(|_| name == "USHER_ADMIN_TOKEN")
            .map(|token| token.expose().into())
    };
    read_config_with(path, &|name, _| {
        flag(name).or_else(|| std::env::var(name).ok())
    })
}

pub fn read_config_with(path: &Path, env: Env) -> anyhow::Result<Config> {
    let (name, mut bytes) = (path.display(), Vec::new());
    let read = File::open(path).and_then(|file| file.take(MAX_CONFIG + 1).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read the config file {name}"))?;
    ensure!(
        bytes.len() as u64 <= MAX_CONFIG,
        "{name} is larger than the limit of 16 MiB; is it the config file?"
    );
    config::parse(&bytes, env).map_err(|error| anyhow!("{name}:{error}"))
}

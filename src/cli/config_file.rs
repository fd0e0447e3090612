//! Reads a config file from disk, for `usher serve`, `usher check` and `usher plan`.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, anyhow, ensure};

use crate::{
    config::{self, Config, EnvLookup},
    protocol::secret::Secret,
};

pub const DEFAULT_CONFIG_PATH: &str = "usher.toml";
/// The largest config file that is read. It has room for the default limit of 10,000 workers.
const MAX_CONFIG_BYTES: u64 = 16 << 20;

/// Reads a config, and fills in its `${VARIABLES}` from the environment.
///
/// `admin_token` is the value of `--admin-token`, which takes the place of `USHER_ADMIN_TOKEN`.
pub fn read_config(path: &Path, admin_token: Option<&Secret>) -> anyhow::Result<Config> {
    read_config_with_env(path, &|name, _has_default| match admin_token {
        Some(token) if name == "USHER_ADMIN_TOKEN" => Some(token.expose().into()),
        _ => std::env::var(name).ok(),
    })
}

/// Reads a config, and fills in its `${VARIABLES}` by calling `env` with each name and whether the
/// file gives it a default.
pub fn read_config_with_env(path: &Path, env: EnvLookup) -> anyhow::Result<Config> {
    let name = path.display();
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_CONFIG_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read the config file {name}"))?;
    ensure!(
        bytes.len() as u64 <= MAX_CONFIG_BYTES,
        "{name} is larger than the limit of 16 MiB; is it the config file?"
    );
    config::parse(&bytes, env).map_err(|error| anyhow!("{name}:{error}"))
}

//! Reads `usher.toml` into a [`Config`].
//!
//! Nearly every TOML table has a struct that mirrors it, and whose values are still text with a
//! position. The `check` methods parse the values and enforce the rules between them, so that an
//! error can point at a line.

mod endpoints;
mod fallbacks;
mod groups;
mod keys;
mod kubernetes;
mod links;
mod prices;
mod scalar;
mod scaling;
mod split;
mod teams;

use std::{ops::Range, str::FromStr};

use serde::Deserialize;

use self::{
    endpoints::{EndpointTable, UsedNames},
    keys::KeyTable,
    scalar::{Scalar, read, read_all},
    teams::TeamTable,
};
use super::{
    CertificateFiles, Config,
    allow_list::AllowList,
    source::{self, ConfigError, EnvLookup, Problem},
    values,
    warnings::CUDA_DEVICE_ORDER,
};
use crate::protocol::{base_url::BaseUrl, secret::Secret};

/// Reads and checks a config file, with `env` for its `${VARIABLES}`. Fails at the first mistake.
pub fn parse(bytes: &[u8], env: EnvLookup) -> Result<Config, ConfigError> {
    let text = source::decode(bytes);
    source::read(&text, env)
        .and_then(|(file, secret_variables): (File, _)| {
            Ok(Config {
                secret_variables,
                ..file.check(env)?
            })
        })
        .map_err(|problem| problem.locate(&text))
}

/// The top level of the file, as written.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    listen: Option<Scalar>,
    admin_listen: Option<Scalar>,
    admin_token: Option<Scalar>,
    #[serde(default)]
    admin_hosts: Vec<Scalar>,
    state: Option<Scalar>,
    advertise: Option<Scalar>,
    tls: Option<TlsTable>,
    public_url: Option<Scalar>,
    worker_networks: Option<Vec<Scalar>>,
    #[serde(default)]
    cors_origins: Vec<Scalar>,
    drain_timeout: Option<Scalar>,
    #[serde(default)]
    limits: LimitsTable,
    #[serde(default)]
    teams: Vec<TeamTable>,
    #[serde(default)]
    keys: Vec<KeyTable>,
    #[serde(default)]
    endpoints: Vec<EndpointTable>,
}

/// The `[limits]` table, as written. `body`, `event`, `waiting` and `waiting_bodies` apply to each
/// endpoint separately, `connections` to `listen` alone, and the rest to the whole gateway.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [limits] table")]
struct LimitsTable {
    body: Option<Scalar>,
    route_body: Option<Scalar>,
    event: Option<Scalar>,
    workers: Option<Scalar>,
    waiting: Option<Scalar>,
    waiting_bodies: Option<Scalar>,
    resume_memory: Option<Scalar>,
    body_memory: Option<Scalar>,
    connections: Option<Scalar>,
    header_timeout: Option<Scalar>,
}

/// The `[tls]` table, as written.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [tls] table")]
struct TlsTable {
    cert: Scalar,
    key: Scalar,
}

impl LimitsTable {
    /// Returns `body_memory`. If it is not set, it leaves room for the other limits that are.
    fn body_memory(&self, config: &Config) -> Result<usize, Problem> {
        let bodies = config
            .endpoints
            .iter()
            .map(|endpoint| endpoint.limits.max_body);
        let max_body = bodies.max().unwrap_or(0);
        let Some(scalar) = &self.body_memory else {
            // One key gets half of this memory, but could fill a queue by itself.
            let waiting = read!(self.waiting_bodies, values::size).unwrap_or(0);
            let resumes = read!(self.resume_memory, values::size).unwrap_or(0);
            let needed = waiting.saturating_mul(2).max(resumes);
            return Ok(super::default_body_memory(max_body).max(needed));
        };
        let memory = scalar.read("body_memory", values::memory)?;
        let least = super::least_body_memory(max_body);
        if memory < least {
            return Err(scalar.problem(format!(
                "body_memory has to be at least {} to serve the largest body; raise it, or lower \
                 `body`",
                bytesize::ByteSize(least as u64)
            )));
        }
        Ok(memory)
    }
}

impl File {
    fn check(self, env: EnvLookup) -> Result<Config, Problem> {
        let mut config = self.check_gateway_settings(env)?;
        let mut used_names = UsedNames::default();
        for table in &self.endpoints {
            let endpoint = table.check(&self.limits, &config.worker_networks, &mut used_names)?;
            for (table, group) in table.groups.iter().zip(&endpoint.scaling.groups) {
                table.check_gateway_url(group, &config)?;
            }
            config.endpoints.push(endpoint);
        }
        for (index, table) in self.endpoints.iter().enumerate() {
            split::apply(&table.split, index, &mut config.endpoints)?;
            fallbacks::apply(&table.fallbacks, &table.name, index, &mut config.endpoints)?;
        }
        check_endpoint_totals(&config)?;
        config.max_body_memory = self.limits.body_memory(&config)?;
        config.teams = teams::check(&self.teams)?;
        config.keys = keys::check(&self.keys, &config)?;
        Ok(config)
    }

    /// Returns a config with everything but its endpoints, teams and API keys.
    fn check_gateway_settings(&self, env: EnvLookup) -> Result<Config, Problem> {
        let limits = &self.limits;
        let mut config = Config::default();
        read!(self.listen, values::address => config.listen);
        read!(self.admin_listen, values::address => config.admin_listen);
        read!(self.state, str::parse => config.database);
        let connections = &mut config.connections;
        read!(limits.connections, positive_usize => connections.max);
        read!(limits.header_timeout, values::positive_duration => connections.header_timeout);
        config.advertise = read!(self.advertise, BaseUrl::from_str);
        config.tls = self.tls.as_ref().map(|tls| CertificateFiles {
            cert: tls.cert.text().into(),
            key: tls.key.text().into(),
        });
        config.admin_hosts = read_all(&self.admin_hosts, "admin_hosts", values::host)?;
        read!(self.drain_timeout, values::duration => config.drain_timeout);
        read!(limits.route_body, values::size => config.max_route_body);
        read!(limits.resume_memory, values::size => config.max_resume_memory);
        read!(limits.workers, positive_usize => config.max_workers);
        config.public_url = read!(self.public_url, BaseUrl::from_str);

        // Otherwise `usher plan`, which makes up values for required variables, would invent
        // these two.
        let is_optional = true;
        config.has_cuda_device_order = env(CUDA_DEVICE_ORDER, is_optional).is_some();
        let token_from_env = || env("USHER_ADMIN_TOKEN", is_optional)?.parse().ok();
        let admin_token = read!(self.admin_token, Secret::from_str).or_else(token_from_env);
        config.admin_token = admin_token.map(|token| token.digest());
        // The default addresses are valid, so an error can always point at one that the file sets.
        if let Some(address) = self.admin_listen.as_ref().or(self.listen.as_ref()) {
            config
                .check_addresses()
                .map_err(|why| address.problem(why))?;
        }

        if let Some(networks) = &self.worker_networks {
            let networks = read_all(networks, "worker_networks", AllowList::parse_network)?;
            config.worker_networks = AllowList::only(networks);
        }
        config.cors_origins = read_all(&self.cors_origins, "cors_origins", str::parse)?;
        Ok(config)
    }
}

/// Checks the rules about all endpoints together. No one line breaks them, so an error points at
/// the start of the file.
fn check_endpoint_totals(config: &Config) -> Result<(), Problem> {
    const START_OF_FILE: Range<usize> = 0..0;
    let listed: usize = config
        .endpoints
        .iter()
        .map(|endpoint| endpoint.workers.len())
        .sum();
    let limit = config.max_workers;
    if listed > limit {
        let message = format!(
            "{listed} workers are listed, above the limit of {limit} workers; raise [limits]"
        );
        return Err(Problem::at(START_OF_FILE, message));
    }
    if config.endpoints.is_empty() {
        let message = "there is nothing to serve; add an [[endpoints]] table with a name";
        return Err(Problem::at(START_OF_FILE, message));
    }
    Ok(())
}

fn positive_usize(text: &str) -> Result<usize, String> {
    values::positive_count(text).map(|count| count as usize)
}

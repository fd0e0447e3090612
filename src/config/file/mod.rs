//! The keys of `usher.toml`, and the rules between them.

mod endpoints;
mod groups;
mod kubernetes;
mod scalar;

use std::{collections::HashSet, str::FromStr};

use serde::Deserialize;

use self::{
    endpoints::{EndpointTable, Taken},
    scalar::{Scalar, read},
};
use super::{
    AllowList, CertificateFiles, Config, Endpoint, Key,
    source::{self, ConfigError, Env, Problem},
    values,
};
use crate::{
    protocol::{
        base_url::BaseUrl,
        keys::{KeyLimits, KeyTerms},
        secret::Secret,
    },
    text::suggest,
};

pub fn parse(bytes: &[u8], env: Env) -> Result<Config, ConfigError> {
    let text = source::decode(bytes);
    source::read(&text, env)
        .and_then(|file: File| file.check(env))
        .map_err(|problem| problem.locate(&text))
}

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
    limits: Limits,
    #[serde(default)]
    keys: Vec<KeyTable>,
    #[serde(default)]
    endpoints: Vec<EndpointTable>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [limits] table")]
struct Limits {
    body: Option<Scalar>,
    route_body: Option<Scalar>,
    event: Option<Scalar>,
    workers: Option<Scalar>,
    waiting: Option<Scalar>,
    waiting_bodies: Option<Scalar>,
    connections: Option<Scalar>,
    header_timeout: Option<Scalar>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [tls] table")]
struct TlsTable {
    cert: Scalar,
    key: Scalar,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[keys]] table")]
struct KeyTable {
    name: Scalar,
    secret: Option<Scalar>,
    secret_sha256: Option<Scalar>,
    endpoints: Option<Vec<Scalar>>,
    priority: Option<Scalar>,
    requests_per_minute: Option<Scalar>,
    tokens_per_minute: Option<Scalar>,
    max_concurrent: Option<Scalar>,
    max_unused_tickets: Option<Scalar>,
    expires_at: Option<Scalar>,
}

impl File {
    fn check(self, env: Env) -> Result<Config, Problem> {
        let (file, limits) = (&self, &self.limits);
        let mut config = Config::default();
        read!(file.listen, values::address => config.listen);
        read!(file.admin_listen, values::address => config.admin_listen);
        read!(file.state, str::parse => config.state);
        read!(limits.connections, usize_count => config.connections.max);
        read!(limits.header_timeout, values::positive_duration => config.connections.header_timeout);
        config.advertise = read!(file.advertise, BaseUrl::from_str);
        config.tls = file.tls.as_ref().map(|tls| CertificateFiles {
            cert: tls.cert.text().into(),
            key: tls.key.text().into(),
        });
        config.admin_hosts = file
            .admin_hosts
            .iter()
            .map(|host| host.read("admin_hosts", values::host))
            .collect::<Result<_, _>>()?;
        read!(file.drain_timeout, values::duration => config.drain_timeout);
        read!(limits.route_body, values::size => config.max_route_body);
        read!(limits.workers, usize_count => config.max_workers);
        config.public_url = read!(file.public_url, BaseUrl::from_str);
        let admin_token = read!(file.admin_token, Secret::from_str)
            .or_else(|| env("USHER_ADMIN_TOKEN", true)?.parse().ok());
        config.admin_token = admin_token.map(|token| token.digest());
        if let Some(address) = file.admin_listen.as_ref().or(file.listen.as_ref()) {
            config
                .check_addresses()
                .map_err(|why| address.problem(why))?;
        }
        if let Some(networks) = &file.worker_networks {
            let networks = networks
                .iter()
                .map(|network| network.read("worker_networks", AllowList::network));
            config.worker_networks = AllowList::only(networks.collect::<Result<Vec<_>, _>>()?);
        }

        for origin in &file.cors_origins {
            config
                .cors_origins
                .push(origin.read("cors_origins", str::parse)?);
        }

        let mut taken = Taken::default();
        for table in &file.endpoints {
            config
                .endpoints
                .push(table.check(limits, &config.worker_networks, &mut taken)?);
        }
        let (listed, most) = (
            config
                .endpoints
                .iter()
                .map(|it| it.workers.len())
                .sum::<usize>(),
            config.max_workers,
        );
        if listed > most {
            let message = format!(
                "{listed} workers are listed, above the limit of {most} workers; raise [limits]"
            );
            return Err(Problem::at(0..0, message));
        }
        if config.endpoints.is_empty() {
            return Err(Problem::at(
                0..0,
                "there is nothing to serve; add an [[endpoints]] table with a name",
            ));
        }
        let (mut names, mut digests) = (HashSet::new(), HashSet::new());
        for table in &file.keys {
            let key = table.check(&config.endpoints)?;
            table
                .name
                .claim(&mut names, key.name.clone(), "another key has this name")?;
            table
                .name
                .claim(&mut digests, key.digest, "another key has the same secret")?;
            config.keys.push(key);
        }
        Ok(config)
    }
}

impl KeyTable {
    fn check(&self, endpoints: &[Endpoint]) -> Result<Key, Problem> {
        let table = self;
        let digest = match (
            read!(table.secret, Secret::from_str),
            read!(table.secret_sha256, str::parse),
        ) {
            (Some(secret), None) => secret.digest(),
            (None, Some(digest)) => digest,
            _ => {
                return Err(table
                    .name
                    .problem("a key needs `secret` or `secret_sha256`, and not both"));
            }
        };
        let known = |name: &str| match endpoints.iter().find(|endpoint| *endpoint.name == *name) {
            Some(endpoint) => Ok(endpoint.name.clone()),
            None => {
                let names: Vec<_> = endpoints.iter().map(|endpoint| &*endpoint.name).collect();
                Err(format!(
                    "there is no endpoint of this name; {}",
                    suggest(name, &names)
                ))
            }
        };
        let scope = table
            .endpoints
            .as_ref()
            .map(|names| names.iter().map(|n| n.read("endpoints", known)).collect());
        let limits = KeyLimits {
            requests_per_minute: read!(table.requests_per_minute, values::positive_count),
            tokens_per_minute: read!(table.tokens_per_minute, values::positive_count),
            max_concurrent: read!(table.max_concurrent, values::positive_count),
            max_unused_tickets: read!(table.max_unused_tickets, values::positive_count),
        };
        let priority = read!(table.priority, values::priority).unwrap_or(0);
        let terms = KeyTerms {
            endpoints: scope.transpose()?,
            priority,
            limits,
            expires_at: read!(table.expires_at, values::moment),
        };
        Ok(Key {
            name: table.name.read("name", values::key_name)?,
            digest,
            terms,
        })
    }
}

fn usize_count(text: &str) -> Result<usize, String> {
    values::positive_count(text).map(|count| count as usize)
}

//! Checks the `[[keys]]` tables, which define API keys.

use std::{collections::HashSet, str::FromStr, sync::Arc};

use serde::Deserialize;

use super::{
    scalar::{Scalar, read, read_all},
    teams::read_budgets,
};
use crate::{
    config::{Config, KeyConfig, endpoint::EndpointConfig, source::Problem, values},
    protocol::{
        budget::Budgets,
        keys::{KeyLimits, KeySettings},
        secret::{Digest, Secret},
    },
    text::suggest,
};

/// A `[[keys]]` table, as written in the file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[keys]] table")]
pub struct KeyTable {
    name: Scalar,
    secret: Option<Scalar>,
    secret_sha256: Option<Scalar>,
    endpoints: Option<Vec<Scalar>>,
    priority: Option<Scalar>,
    requests_per_minute: Option<Scalar>,
    tokens_per_minute: Option<Scalar>,
    max_concurrent: Option<Scalar>,
    max_unused_tickets: Option<Scalar>,
    team: Option<Scalar>,
    dollars_per_day: Option<Scalar>,
    dollars_per_month: Option<Scalar>,
    tokens_per_day: Option<Scalar>,
    tokens_per_month: Option<Scalar>,
    expires_at: Option<Scalar>,
    allow_fallback: Option<bool>,
}

/// Parses the tables, and checks that no two keys share a name or a secret. `config` has the
/// endpoints and teams that a key may name.
pub fn check(tables: &[KeyTable], config: &Config) -> Result<Vec<KeyConfig>, Problem> {
    let mut keys = Vec::new();
    let mut names = HashSet::new();
    let mut digests = HashSet::new();
    for table in tables {
        let key = table.check(config)?;
        let name = &table.name;
        name.check_unique(&mut names, key.name.clone(), "another key has this name")?;
        name.check_unique(&mut digests, key.digest, "another key has the same secret")?;
        keys.push(key);
    }
    Ok(keys)
}

impl KeyTable {
    fn check(&self, config: &Config) -> Result<KeyConfig, Problem> {
        let endpoints = &config.endpoints;
        let digest = self.check_secret()?;
        let limits = KeyLimits {
            requests_per_minute: read!(self.requests_per_minute, values::positive_count),
            tokens_per_minute: read!(self.tokens_per_minute, values::positive_count),
            max_concurrent: read!(self.max_concurrent, values::positive_count),
            max_unused_tickets: read!(self.max_unused_tickets, values::positive_count),
        };
        let priority = read!(self.priority, values::priority).unwrap_or(0);
        let allowed_endpoints = self
            .endpoints
            .as_ref()
            .map(|names| read_all(names, "endpoints", |name| find_endpoint(name, endpoints)))
            .transpose()?;
        let settings = KeySettings {
            endpoints: allowed_endpoints,
            priority,
            limits,
            team: read!(self.team, |name| config.find_team(name)),
            budgets: read_budgets!(self),
            expires_at: read!(self.expires_at, values::timestamp),
            allow_fallback: self.allow_fallback.unwrap_or(true),
        };
        Ok(KeyConfig {
            name: self.name.read("name", values::key_name)?,
            digest,
            settings,
        })
    }

    /// Returns the digest of the key's secret, from whichever of its two forms the table has.
    fn check_secret(&self) -> Result<Digest, Problem> {
        let secret = read!(self.secret, Secret::from_str);
        let digest = read!(self.secret_sha256, Digest::from_str);
        match (secret, digest) {
            (Some(secret), None) => Ok(secret.digest()),
            (None, Some(digest)) => Ok(digest),
            _ => Err(self
                .name
                .problem("a key needs `secret` or `secret_sha256`, and not both")),
        }
    }
}

/// Returns `name` if an endpoint has it, and otherwise an error that suggests the nearest name.
fn find_endpoint(name: &str, endpoints: &[EndpointConfig]) -> Result<Arc<str>, String> {
    if let Some(endpoint) = endpoints.iter().find(|endpoint| *endpoint.name == *name) {
        return Ok(endpoint.name.clone());
    }
    let names: Vec<_> = endpoints.iter().map(|endpoint| &*endpoint.name).collect();
    Err(format!(
        "there is no endpoint of this name; {}",
        suggest(name, &names)
    ))
}

//! A gateway's configuration.
//!
//! [`parse`] reads `usher.toml` and checks its values and the rules between them. The rest of usher
//! then trusts the [`Config`] that it gets. The field names mostly match the file's keys, which
//! `config/usher.toml` in the repository lists with their defaults.

mod allow_list;
mod cloud;
mod context_flag;
mod database;
mod endpoint;
mod engine;
mod fallback;
mod file;
mod group;
mod hosts;
mod kubernetes;
mod origin;
mod revision;
mod scaling;
mod secret_variables;
mod source;
mod split;
mod ssh;
pub mod values;
mod warnings;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

pub use self::{
    allow_list::AllowList,
    cloud::{Architecture, CloudAccount, MajorMinor, RentalSettings},
    database::Database,
    endpoint::{BareWorker, EndpointConfig, PyWorkerSettings, SchedulingConfig},
    engine::EngineSettings,
    fallback::Fallback,
    file::parse,
    group::{Group, Hooks, ProviderConfig, WorkerTemplate},
    kubernetes::{DiscoveryConfig, KubernetesTarget},
    origin::CorsOrigin,
    scaling::{PricedFallback, ScalingConfig},
    source::{EnvLookup, decode},
    ssh::{SshHost, SshTarget},
};
use crate::{
    protocol::{base_url::BaseUrl, budget::Budgets, keys::KeySettings, secret::Digest},
    text::suggest,
};

/// The whole configuration of one gateway.
#[derive(Debug, Clone)]
pub struct Config {
    /// The address for clients and sidecars.
    pub listen: SocketAddr,
    /// The address for the admin API, the dashboard and the metrics.
    pub admin_listen: SocketAddr,
    /// The digest of the token that the admin address requires, if it requires one.
    pub admin_token: Option<Digest>,
    /// The `Host` names, besides localhost, under which a loopback admin address may be called. Web
    /// pages from these hosts may also call the admin address, on loopback or not.
    pub admin_hosts: Vec<String>,
    /// The database that holds the store. Its key in the file is `state`.
    pub database: Database,
    /// The URL at which workers reach this particular gateway, when there are several. It also
    /// stands in for `public_url` if that is not set, and the gateway's id depends on it.
    pub advertise: Option<BaseUrl>,
    /// The certificate to serve TLS with. `None` serves plain HTTP.
    pub tls: Option<CertificateFiles>,
    pub connections: ConnectionLimits,
    /// The URL at which clients reach this gateway. A ticket names it in place of the worker's URL
    /// if the gateway has to relay the request. `None` falls back on `advertise`, and then on the
    /// request's `Host` header. Workers that a hook starts join at this URL too, unless their group
    /// has a `gateway_url`.
    pub public_url: Option<BaseUrl>,
    /// The addresses at which the gateway will call a worker.
    pub worker_networks: AllowList,
    /// The web pages that may call the gateway from a browser.
    pub cors_origins: Vec<CorsOrigin>,
    /// How long proxied and relayed requests may take to finish after SIGTERM. A worker whose
    /// engine or endpoint is no longer listed gets as long to finish its requests.
    pub drain_timeout: Duration,
    /// The size of the largest request to `/route/` or to Vast's `/get_endpoint_workers/`, in
    /// bytes. Its key in the file is `limits.route_body`.
    pub max_route_body: usize,
    /// The most bytes that are kept in order to resume streams. Its key in the file is
    /// `limits.resume_memory`.
    pub max_resume_memory: usize,
    /// The most bytes that the bodies of all requests take. Its key in the file is
    /// `limits.body_memory`.
    pub max_body_memory: usize,
    /// The most workers that the gateway keeps, over all endpoints. Its key in the file is
    /// `limits.workers`.
    pub max_workers: usize,
    /// The API keys that the file defines. The store holds any others.
    pub keys: Vec<KeyConfig>,
    /// The teams. A stored key may name a team that is no longer among them.
    pub teams: Vec<TeamConfig>,
    pub endpoints: Vec<EndpointConfig>,
    /// The environment variables from which the file took usher's own secrets.
    pub secret_variables: BTreeSet<String>,
    /// Whether the gateway's environment, which local workers inherit, sets `CUDA_DEVICE_ORDER`.
    pub has_cuda_device_order: bool,
}

/// The memory for all bodies at a gateway or a sidecar, unless other limits need more.
pub const DEFAULT_BODY_MEMORY: usize = 512 << 20;

/// Returns the least memory for bodies with which a body of `max_body` bytes can be served. One key
/// gets half of it, which has to hold a body both before and after decompression, and a bit more.
pub fn least_body_memory(max_body: usize) -> usize {
    max_body.saturating_mul(5).max(1 << 20)
}

/// Returns the memory for bodies of up to `max_body` bytes, where it is not set.
pub fn default_body_memory(max_body: usize) -> usize {
    DEFAULT_BODY_MEMORY.max(least_body_memory(max_body))
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: ([127, 0, 0, 1], 8080).into(),
            admin_listen: ([127, 0, 0, 1], 8081).into(),
            admin_token: None,
            admin_hosts: Vec::new(),
            database: Database::File("usher.db".into()),
            advertise: None,
            tls: None,
            connections: ConnectionLimits::default(),
            public_url: None,
            worker_networks: AllowList::default(),
            cors_origins: Vec::new(),
            drain_timeout: Duration::from_secs(120),
            max_route_body: 64 << 10,
            max_resume_memory: 1 << 30,
            max_body_memory: DEFAULT_BODY_MEMORY,
            max_workers: 10_000,
            keys: Vec::new(),
            teams: Vec::new(),
            endpoints: Vec::new(),
            secret_variables: BTreeSet::new(),
            has_cuda_device_order: false,
        }
    }
}

impl Config {
    /// Checks the rules about `listen` and `admin_listen`. Flags can override both, so the gateway
    /// checks them again at its start and on a reload.
    pub fn check_addresses(&self) -> Result<(), String> {
        let admin = self.admin_listen;
        if !admin.ip().is_loopback() && self.admin_token.is_none() {
            Err(format!(
                "the admin address {admin} is open to other machines, so it needs a token: \
                 set admin_token or USHER_ADMIN_TOKEN, or keep it on 127.0.0.1"
            ))
        } else if admin == self.listen && admin.port() != 0 {
            Err(format!(
                "listen and admin_listen are both {admin}; give each a port of its own"
            ))
        } else {
            Ok(())
        }
    }

    /// Returns the first key that `new` changes but that is only read at start-up. `None` means
    /// that a reload can apply `new`.
    pub fn needs_restart_for(&self, new: &Self) -> Option<&'static str> {
        let old = self;
        let changes = [
            ("listen", old.listen != new.listen),
            ("admin_listen", old.admin_listen != new.admin_listen),
            ("state", old.database != new.database),
            ("advertise", old.advertise != new.advertise),
            ("[tls]", old.tls != new.tls),
            (
                "worker_networks",
                old.worker_networks != new.worker_networks,
            ),
            ("cors_origins", old.cors_origins != new.cors_origins),
            (
                "limits.connections",
                old.connections.max != new.connections.max,
            ),
            (
                "limits.header_timeout",
                old.connections.header_timeout != new.connections.header_timeout,
            ),
            (
                "[endpoints.vast]",
                old.vast_settings() != new.vast_settings(),
            ),
        ];
        changes
            .into_iter()
            .find(|(_, has_changed)| *has_changed)
            .map(|(key, _)| key)
    }

    /// Returns each `[endpoints.vast]` table, by its endpoint's name.
    fn vast_settings(&self) -> BTreeMap<&str, &PyWorkerSettings> {
        self.endpoints
            .iter()
            .filter_map(|endpoint| Some((&*endpoint.name, endpoint.vast.as_ref()?)))
            .collect()
    }

    /// Returns `name` if a team has it, and otherwise an error that suggests the nearest name.
    pub fn find_team(&self, name: &str) -> Result<Arc<str>, String> {
        if let Some(team) = self.teams.iter().find(|team| *team.name == *name) {
            return Ok(team.name.clone());
        }
        let names: Vec<_> = self.teams.iter().map(|team| &*team.name).collect();
        let advice = if names.is_empty() {
            "add a [[teams]] table for it to the config".into()
        } else {
            suggest(name, &names)
        };
        Err(format!("there is no team of this name; {advice}"))
    }

    /// Tells whether any endpoint can start workers of its own.
    pub fn has_groups(&self) -> bool {
        self.endpoints
            .iter()
            .any(|endpoint| !endpoint.scaling.groups.is_empty())
    }
}

/// The paths of a TLS certificate chain and its private key, both in PEM.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CertificateFiles {
    pub cert: PathBuf,
    pub key: PathBuf,
}

/// The limits on a listener's connections.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ConnectionLimits {
    /// The most connections that may be open at once.
    pub max: usize,
    /// How long a new connection may take for its TLS handshake and its first request's headers.
    pub header_timeout: Duration,
}

impl Default for ConnectionLimits {
    fn default() -> Self {
        Self {
            max: 50_000,
            header_timeout: Duration::from_secs(10),
        }
    }
}

/// One `[[teams]]` table: a set of API keys that share budgets.
#[derive(Debug, Clone, PartialEq)]
pub struct TeamConfig {
    pub name: Arc<str>,
    pub budgets: Budgets,
}

/// An API key, from the config file or from the store (the database).
#[derive(Debug, Clone)]
pub struct KeyConfig {
    pub name: Arc<str>,
    /// The digest of the key's secret.
    pub digest: Digest,
    /// What the key may do.
    pub settings: KeySettings,
}

impl KeyConfig {
    /// Makes a key that may use every endpoint, without limits.
    pub fn unlimited(name: Arc<str>, digest: Digest) -> Self {
        Self {
            name,
            digest,
            settings: KeySettings::default(),
        }
    }

    pub fn may_use(&self, endpoint: &str) -> bool {
        self.settings
            .endpoints
            .as_ref()
            .is_none_or(|allowed| allowed.iter().any(|name| **name == *endpoint))
    }
}

#[cfg(test)]
mod budget_tests;
#[cfg(test)]
mod model_tests;
#[cfg(test)]
mod tests;

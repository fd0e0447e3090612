//! A gateway's configuration, checked once and then trusted.

mod allow_list;
mod database;
mod endpoint;
mod engine;
mod file;
mod kubernetes;
mod origin;
mod revision;
mod scaling;
mod source;
pub mod values;

use std::{collections::BTreeMap, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

pub use self::{
    allow_list::AllowList,
    database::Database,
    endpoint::{BareWorker, Endpoint, Policy, PyWorkerSettings, Scheduling},
    engine::EngineSettings,
    file::parse,
    kubernetes::{Cluster, Discovery, PodTemplate},
    origin::Origin,
    scaling::{Group, Hooks, ProviderConfig, Scaling, WorkerTemplate},
    source::{Env, decode},
};
use crate::protocol::{base_url::BaseUrl, keys::KeyTerms, secret::Digest};

#[derive(Debug, Clone)]
pub struct Config {
    pub listen: SocketAddr,
    pub admin_listen: SocketAddr,
    pub admin_token: Option<Digest>,
    /// Further names under which a loopback admin address may be called.
    pub admin_hosts: Vec<String>,
    pub state: Database,
    /// Where workers reach this one of several gateways.
    pub advertise: Option<BaseUrl>,
    pub tls: Option<CertificateFiles>,
    pub connections: ConnectionLimits,
    pub public_url: Option<BaseUrl>,
    pub worker_networks: AllowList,
    pub cors_origins: Vec<Origin>,
    pub drain_timeout: Duration,
    pub max_route_body: usize,
    pub max_workers: usize,
    pub keys: Vec<Key>,
    pub endpoints: Vec<Endpoint>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: ([127, 0, 0, 1], 8080).into(),
            admin_listen: ([127, 0, 0, 1], 8081).into(),
            admin_token: None,
            admin_hosts: Vec::new(),
            state: Database::File("usher.db".into()),
            advertise: None,
            tls: None,
            connections: ConnectionLimits::default(),
            public_url: None,
            worker_networks: AllowList::default(),
            cors_origins: Vec::new(),
            drain_timeout: Duration::from_secs(120),
            max_route_body: 64 << 10,
            max_workers: 10_000,
            keys: Vec::new(),
            endpoints: Vec::new(),
        }
    }
}

impl Config {
    /// The rules about the two addresses. Flags can change those, so this runs again after them.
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

    /// The first key that differs, of those that are read only at the start.
    pub fn needs_restart_for(&self, new: &Self) -> Option<&'static str> {
        let stock_workers = |config: &Self| -> BTreeMap<_, _> {
            config
                .endpoints
                .iter()
                .filter_map(|endpoint| Some((endpoint.name.clone(), endpoint.vast.clone()?)))
                .collect()
        };
        let keys = [
            ("listen", self.listen == new.listen),
            ("admin_listen", self.admin_listen == new.admin_listen),
            ("state", self.state == new.state),
            ("advertise", self.advertise == new.advertise),
            ("[tls]", self.tls == new.tls),
            (
                "worker_networks",
                self.worker_networks == new.worker_networks,
            ),
            ("cors_origins", self.cors_origins == new.cors_origins),
            (
                "limits.connections",
                self.connections.max == new.connections.max,
            ),
            (
                "limits.header_timeout",
                self.connections.header_timeout == new.connections.header_timeout,
            ),
            (
                "[endpoints.vast]",
                stock_workers(self) == stock_workers(new),
            ),
        ];
        keys.into_iter()
            .find(|(_, is_same)| !is_same)
            .map(|(key, _)| key)
    }

    pub fn has_groups(&self) -> bool {
        self.endpoints
            .iter()
            .any(|endpoint| !endpoint.scaling.groups.is_empty())
    }

    /// What is allowed, but probably not meant.
    pub fn warnings(&self) -> Vec<String> {
        let (mut warnings, is_shared) = (Vec::new(), matches!(self.state, Database::Postgres(_)));
        if is_shared && self.advertise.is_none() && self.listen.ip().is_unspecified() {
            warnings.push(
                "`advertise` is not set, so only the workers that name this gateway themselves report to it".into(),
            );
        }
        if is_shared && self.tls.is_some() && !self.advertise.as_ref().is_some_and(BaseUrl::is_tls)
        {
            warnings.push(
                "workers check this gateway's certificate, so set `advertise` to https:// and a name that it has"
                    .into(),
            );
        }
        for Endpoint {
            name,
            join_token,
            workers,
            discover,
            scaling,
            vast,
            ..
        } in &self.endpoints
        {
            if join_token.is_none()
                && workers.is_empty()
                && discover.is_empty()
                && scaling.groups.is_empty()
                && vast.is_none()
            {
                warnings.push(format!("endpoint `{name}` can get no workers; add a join_token, [[endpoints.workers]] or [[endpoints.groups]]"));
            }
            for Group {
                name,
                site,
                recipe,
                price,
                ..
            } in &scaling.groups
            {
                if *price == 0.0 && scaling.max_price_per_hour.is_finite() {
                    warnings.push(format!(
                        "group `{name}` has no price, so max_price_per_hour does not limit it"
                    ));
                }
                if is_shared && site.is_local() {
                    warnings.push(format!(
                        "group `{name}` runs on the leader's machine, so all gateways have to be on that one"
                    ));
                }
                let has_port = recipe.port.is_some()
                    || recipe.command.iter().any(|word| word.contains("{port}"));
                if !has_port && site.is_local() {
                    warnings.push(format!("group `{name}` has no {{port}} in its command and no `port`, so its engine has to listen on 8000"));
                }
            }
            if !self.keys.iter().any(|key| key.may_use(name)) {
                warnings.push(format!("no key in the config may use endpoint `{name}`; add one under [[keys]], or with `usher keys create`"));
            }
        }
        warnings
    }
}

/// In PEM.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CertificateFiles {
    pub cert: PathBuf,
    pub key: PathBuf,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ConnectionLimits {
    pub max: usize,
    /// For a new connection's handshake and first headers.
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

#[derive(Debug, Clone)]
pub struct Key {
    pub name: Arc<str>,
    pub digest: Digest,
    pub terms: KeyTerms,
}

impl Key {
    pub fn unlimited(name: Arc<str>, digest: Digest) -> Self {
        Self {
            name,
            digest,
            terms: KeyTerms::default(),
        }
    }

    pub fn may_use(&self, endpoint: &str) -> bool {
        self.terms
            .endpoints
            .as_ref()
            .is_none_or(|allowed| allowed.iter().any(|name| **name == *endpoint))
    }
}

#[cfg(test)]
mod tests;

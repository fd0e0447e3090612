//! The keys of `usher.toml`, and the rules between them.

mod groups;
mod kubernetes;
mod scalar;

use std::{
    collections::{BTreeMap, HashSet},
    str::FromStr,
    sync::Arc,
};

use serde::Deserialize;

use self::{
    groups::{GroupTable, ScalingTable},
    kubernetes::DiscoverTable,
    scalar::{Scalar, read},
};

use super::{
    AllowList, BareWorker, CertificateFiles, Config, Endpoint, EngineSettings, Key, Scaling, StockWorkers,
    source::{self, ConfigError, Env, Problem},
    values,
};
use crate::wire::{
    base_url::BaseUrl,
    choice::suggest,
    control::REPORT_INTERVAL,
    ids::WorkerId,
    keys::{KeyLimits, KeyTerms},
    secret::Secret,
};

pub fn parse(bytes: &[u8], env: Env) -> Result<Config, ConfigError> {
    let text = source::decode(bytes);
    source::read(&text, env).and_then(|file: File| file.check(env)).map_err(|problem| problem.locate(&text))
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

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an [[endpoints]] table")]
struct EndpointTable {
    name: Scalar,
    backend: Option<Scalar>,
    join_token: Option<Scalar>,
    #[serde(default)]
    hide_prices: bool,
    #[serde(default)]
    models: Vec<Scalar>,
    retries: Option<Scalar>,
    eject: Option<bool>,
    #[serde(default)]
    ask_for_usage: bool,
    policy: Option<Scalar>,
    latency_target: Option<Scalar>,
    ticket_ttl: Option<Scalar>,
    ticket_hold: Option<Scalar>,
    max_queue_time: Option<Scalar>,
    stall_timeout: Option<Scalar>,
    probe_interval: Option<Scalar>,
    report_timeout: Option<Scalar>,
    #[serde(default)]
    workers: Vec<WorkerTable>,
    #[serde(default)]
    discover: Vec<DiscoverTable>,
    scaling: Option<ScalingTable>,
    #[serde(default)]
    groups: Vec<GroupTable>,
    vast: Option<VastTable>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an [[endpoints.workers]] table")]
struct WorkerTable {
    url: Scalar,
    name: Option<Scalar>,
    price: Option<Scalar>,
    slots: Option<Scalar>,
    max_waiting: Option<Scalar>,
    backend: Option<Scalar>,
    model: Option<Scalar>,
    engine_key: Option<Scalar>,
    stream_text: Option<Scalar>,
    stream_url: Option<Scalar>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an [endpoints.vast] table")]
struct VastTable {
    master_token: Option<Scalar>,
    price: Option<Scalar>,
    #[serde(default)]
    prices: BTreeMap<String, Scalar>,
    slots: Option<Scalar>,
    model: Option<Scalar>,
    #[serde(default)]
    direct_tickets: bool,
    key_version: Option<Scalar>,
}

/// What may stand only once in a file.
#[derive(Default)]
struct Taken {
    endpoints: HashSet<Arc<str>>,
    workers: HashSet<WorkerId>,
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
        config.tls =
            file.tls.as_ref().map(|tls| CertificateFiles { cert: tls.cert.text().into(), key: tls.key.text().into() });
        config.admin_hosts =
            file.admin_hosts.iter().map(|host| host.read("admin_hosts", values::host)).collect::<Result<_, _>>()?;
        read!(file.drain_timeout, values::duration => config.drain_timeout);
        read!(limits.route_body, values::size => config.max_route_body);
        read!(limits.workers, usize_count => config.max_workers);
        config.public_url = read!(file.public_url, BaseUrl::from_str);
        let admin_token =
            read!(file.admin_token, Secret::from_str).or_else(|| env("USHER_ADMIN_TOKEN", true)?.parse().ok());
        config.admin_token = admin_token.map(|token| token.digest());
        if let Some(address) = file.admin_listen.as_ref().or(file.listen.as_ref()) {
            config.check_addresses().map_err(|why| address.problem(why))?;
        }
        if let Some(networks) = &file.worker_networks {
            let networks = networks.iter().map(|network| network.read("worker_networks", AllowList::network));
            config.worker_networks = AllowList::only(networks.collect::<Result<Vec<_>, _>>()?);
        }

        for origin in &file.cors_origins {
            config.cors_origins.push(origin.read("cors_origins", str::parse)?);
        }

        let mut taken = Taken::default();
        for table in &file.endpoints {
            config.endpoints.push(table.check(limits, &config.worker_networks, &mut taken)?);
        }
        if config.endpoints.is_empty() {
            return Err(Problem::at(0..0, "there is nothing to serve; add an [[endpoints]] table with a name"));
        }
        let (mut names, mut digests) = (HashSet::new(), HashSet::new());
        for table in &file.keys {
            let key = table.check(&config.endpoints)?;
            table.name.claim(&mut names, key.name.clone(), "another key has this name")?;
            table.name.claim(&mut digests, key.digest, "another key has the same secret")?;
            config.keys.push(key);
        }
        Ok(config)
    }
}

impl KeyTable {
    fn check(&self, endpoints: &[Endpoint]) -> Result<Key, Problem> {
        let table = self;
        let digest = match (read!(table.secret, Secret::from_str), read!(table.secret_sha256, str::parse)) {
            (Some(secret), None) => secret.digest(),
            (None, Some(digest)) => digest,
            _ => return Err(table.name.problem("a key needs `secret` or `secret_sha256`, and not both")),
        };
        let known = |name: &str| match endpoints.iter().find(|endpoint| *endpoint.name == *name) {
            Some(endpoint) => Ok(endpoint.name.clone()),
            None => {
                let names: Vec<_> = endpoints.iter().map(|endpoint| &*endpoint.name).collect();
                Err(format!("there is no endpoint of this name; {}", suggest(name, &names)))
            }
        };
        let scope = table.endpoints.as_ref().map(|names| names.iter().map(|n| n.read("endpoints", known)).collect());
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
        Ok(Key { name: table.name.read("name", values::key_name)?, digest, terms })
    }
}

impl EndpointTable {
    fn check(&self, limits: &Limits, allowed: &AllowList, taken: &mut Taken) -> Result<Endpoint, Problem> {
        let table = self;
        let mut endpoint = Endpoint::new(table.name.read("name", values::endpoint_name)?);
        table.name.claim(&mut taken.endpoints, endpoint.name.clone(), "another endpoint has this name")?;
        endpoint.join_token = read!(table.join_token, Secret::from_str).map(|token| token.digest());

        (endpoint.hide_prices, endpoint.ask_for_usage) = (table.hide_prices, table.ask_for_usage);
        read!(table.retries, values::count => endpoint.retries);
        for model in &table.models {
            let name = model.read("models", values::endpoint_name)?;
            model.claim(&mut taken.endpoints, name.clone(), "an endpoint or a model has this name already")?;
            endpoint.models.push(name);
        }

        let Endpoint { scheduling, terms, .. } = &mut endpoint;
        let at_least = |floor: std::time::Duration| {
            move |text: &str| {
                Some(values::duration(text)?).filter(|d| *d >= floor).ok_or(format!("must be at least {floor:?}"))
            }
        };
        read!(table.policy, str::parse => scheduling.policy);
        read!(table.latency_target, values::duration => scheduling.latency_target);
        read!(table.ticket_hold, values::positive_duration => scheduling.ticket_hold);
        read!(table.max_queue_time, values::duration => scheduling.max_queue_time);
        read!(table.report_timeout, at_least(2 * REPORT_INTERVAL) => scheduling.report_timeout);
        read!(table.ticket_ttl, at_least(std::time::Duration::from_secs(1)) => terms.ticket_ttl);
        terms.stall_timeout = read!(table.stall_timeout, values::positive_duration);
        read!(table.probe_interval, values::positive_duration => terms.probe_interval);
        read!(limits.waiting, usize_count => scheduling.max_waiting);
        read!(limits.waiting_bodies, values::size => scheduling.max_waiting_bytes);
        scheduling.eject = table.eject.unwrap_or(scheduling.eject);
        read!(limits.body, values::size => terms.max_body);
        read!(limits.event, values::size => terms.max_event);
        terms.backend = read!(table.backend, str::parse);
        terms.max_queue_time = scheduling.max_queue_time;
        let defaults = Scaling { target_queue_time: scheduling.latency_target, ..Scaling::default() };
        endpoint.scaling = groups::check(defaults, table.scaling.as_ref(), &table.groups)?;
        endpoint.discover = table.discover.iter().map(|it| it.check(&endpoint.name)).collect::<Result<_, _>>()?;
        endpoint.vast = table.vast.as_ref().map(VastTable::check).transpose()?;

        let mut urls = HashSet::new();
        for worker in &table.workers {
            let mut engine = EngineSettings::at(&worker.url.read("url", BaseUrl::from_str)?);
            engine.url.ip().map_or(Ok(()), |ip| allowed.check(ip)).map_err(|why| worker.url.problem(why))?;
            worker.url.claim(&mut urls, engine.url.clone(), "this endpoint lists that URL twice")?;
            engine.key = read!(worker.engine_key, Secret::from_str);
            engine.backend = read!(worker.backend, str::parse);
            engine.model = read!(worker.model, String::from_str);
            engine.stream_text = read!(worker.stream_text, str::parse);
            engine.stream_url = read!(worker.stream_url, BaseUrl::from_str);
            engine.slots = read!(worker.slots, values::positive_count);
            read!(worker.max_waiting, values::count => engine.max_waiting);
            let id = read!(worker.name, str::parse).unwrap_or_else(|| endpoint.next_worker_id());
            let clash = format!("another worker is named `{id}`; give this one a `name` of its own");
            worker.name.as_ref().unwrap_or(&worker.url).claim(&mut taken.workers, id.clone(), &clash)?;
            endpoint.workers.push(BareWorker { id, price: read!(worker.price, values::price).unwrap_or(0.0), engine });
        }
        Ok(endpoint)
    }
}

impl VastTable {
    fn check(&self) -> Result<StockWorkers, Problem> {
        let table = self;
        let price = |(id, price): (&String, &Scalar)| {
            let id = id
                .parse()
                .map_err(|_| price.problem("prices: each key is a worker's CONTAINER_ID, like { 12 = 0.80 }"))?;
            Ok((id, price.read("prices", values::price)?))
        };
        Ok(StockWorkers {
            master_token: read!(table.master_token, Secret::from_str).map(|token| token.digest()),
            price: read!(table.price, values::price).unwrap_or(0.0),
            prices: table.prices.iter().map(price).collect::<Result<_, _>>()?,
            slots: read!(table.slots, values::positive_count),
            model: read!(table.model, String::from_str),
            direct_tickets: table.direct_tickets,
            key_version: read!(table.key_version, values::count).unwrap_or(1),
        })
    }
}

fn usize_count(text: &str) -> Result<usize, String> {
    values::positive_count(text).map(|count| count as usize)
}

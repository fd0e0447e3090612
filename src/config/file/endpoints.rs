//! Checks an `[[endpoints]]` table, with its `[[endpoints.workers]]` and `[endpoints.vast]`.

use std::{
    collections::{BTreeMap, HashSet},
    str::FromStr,
    sync::Arc,
    time::Duration,
};

use serde::Deserialize;

use super::{
    LimitsTable,
    fallbacks::FallbackTable,
    groups::GroupTable,
    kubernetes::DiscoverTable,
    positive_usize,
    prices::read_token_prices,
    scalar::{Scalar, read, read_all},
    scaling::{self, ScalingTable},
    split::SplitTable,
};
use crate::{
    config::{
        allow_list::AllowList,
        endpoint::{BareWorker, EndpointConfig, PyWorkerSettings},
        engine::EngineSettings,
        scaling::ScalingConfig,
        source::Problem,
        values,
    },
    protocol::{
        backend::{is_http, parse_worker_backend},
        base_url::BaseUrl,
        control::REPORT_INTERVAL,
        ids::WorkerId,
        names::{Alias, ModelNames},
        secret::Secret,
        service::{self, Service},
    },
};

/// With a shorter `report_timeout`, one late report would take a worker out of service.
const MIN_REPORT_TIMEOUT: Duration = REPORT_INTERVAL.saturating_mul(2);
/// A ticket states its expiry in whole seconds.
const MIN_TICKET_TTL: Duration = Duration::from_secs(1);

/// An `[[endpoints]]` table, as written in the file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an [[endpoints]] table")]
pub(super) struct EndpointTable {
    pub(super) name: Scalar,
    backend: Option<Scalar>,
    join_token: Option<Scalar>,
    #[serde(default)]
    hide_prices: bool,
    input_price: Option<Scalar>,
    output_price: Option<Scalar>,
    #[serde(default)]
    models: Vec<Scalar>,
    #[serde(default)]
    aliases: Vec<Scalar>,
    #[serde(default)]
    discover_models: bool,
    #[serde(default)]
    strict_models: bool,
    #[serde(default)]
    routes: Vec<Scalar>,
    #[serde(default)]
    retry_routes: Vec<Scalar>,
    health_path: Option<Scalar>,
    #[serde(default)]
    pub(super) split: SplitTable,
    #[serde(default)]
    pub(super) fallbacks: Vec<FallbackTable>,
    retries: Option<Scalar>,
    resume: Option<bool>,
    eject: Option<bool>,
    ask_for_usage: Option<bool>,
    keep_alive: Option<Scalar>,
    #[serde(default)]
    keep_alive_in_queue: bool,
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
    pub groups: Vec<GroupTable>,
    vast: Option<VastTable>,
}

/// An `[[endpoints.workers]]` table, as written in the file. It lists an engine with no sidecar.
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

/// An `[endpoints.vast]` table, as written in the file.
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

/// The names that the file has used so far, each of which must be unique across all endpoints.
#[derive(Default)]
pub(super) struct UsedNames {
    /// Clients ask for endpoints, their `models` and their aliases in the same field, so they share one set.
    endpoints_and_models: HashSet<Arc<str>>,
    workers: HashSet<WorkerId>,
}

impl EndpointTable {
    /// Parses the table and the tables under it, and adds the names that they define to `used`.
    pub(super) fn check(
        &self,
        limits: &LimitsTable,
        worker_networks: &AllowList,
        used: &mut UsedNames,
    ) -> Result<EndpointConfig, Problem> {
        let mut endpoint = EndpointConfig::new(self.name.read("name", values::endpoint_name)?);
        self.name.check_unique(
            &mut used.endpoints_and_models,
            endpoint.name.clone(),
            "another endpoint has this name",
        )?;
        endpoint.join_token = read!(self.join_token, Secret::from_str).map(|token| token.digest());
        endpoint.hide_prices = self.hide_prices;
        endpoint.token_prices = read_token_prices(&self.input_price, &self.output_price)?;
        endpoint.ask_for_usage = self.ask_for_usage == Some(true);
        endpoint.limits.automatic_usage = self.ask_for_usage.is_none();
        endpoint.keep_alive_in_queue = self.keep_alive_in_queue;
        read!(self.retries, values::count => endpoint.retries);
        endpoint.resume = self.resume.unwrap_or(endpoint.resume);
        endpoint.limits.names = self.check_names(used)?.into();
        endpoint.limits.service = self.check_service()?.map(Arc::new);
        self.read_scheduling_and_limits(limits, &mut endpoint)?;

        let defaults = ScalingConfig {
            target_queue_time: endpoint.scheduling.latency_target,
            ..ScalingConfig::default()
        };
        endpoint.scaling = scaling::check(defaults, self.scaling.as_ref(), &self.groups)?;
        // The benchmark generates tokens, which an HTTP service cannot do.
        endpoint.scaling.benchmark &= endpoint.limits.service.is_none();
        for table in &self.discover {
            endpoint.discover.push(table.check(&endpoint.name)?);
        }
        endpoint.vast = self.vast.as_ref().map(VastTable::check).transpose()?;

        let mut urls = HashSet::new();
        for table in &self.workers {
            if let Some(backend) = &table.backend
                && is_http(backend.text()) != endpoint.limits.service.is_some()
            {
                return Err(backend.problem(
                    "backend = \"http\" is for a whole endpoint; set it there with its `routes`, and \
                     no other backend on its workers",
                ));
            }
            let engine = table.check_engine(worker_networks, &mut urls)?;
            let id = table.check_id(endpoint.next_worker_id(), &mut used.workers)?;
            let price = read!(table.price, values::price).unwrap_or(0.0);
            endpoint.workers.push(BareWorker { id, price, engine });
        }
        Ok(endpoint)
    }

    /// Parses the endpoint's further names, and adds them to `used`.
    fn check_names(&self, used: &mut UsedNames) -> Result<ModelNames, Problem> {
        let names = ModelNames {
            models: read_all(&self.models, "models", values::endpoint_name)?,
            aliases: read_all(&self.aliases, "aliases", |text| {
                values::alias(text).map(Alias)
            })?,
            discovers: self.discover_models,
            is_strict: self.strict_models,
        };
        // An alias cannot be another endpoint's name, so aliases can form no loop.
        for name in self.models.iter().chain(&self.aliases) {
            name.check_unique(
                &mut used.endpoints_and_models,
                name.text().into(),
                "an endpoint or a model has this name already",
            )?;
        }
        Ok(names)
    }

    /// Parses the keys of an HTTP service, and refuses those that do not go with the backend.
    fn check_service(&self) -> Result<Option<Service>, Problem> {
        let Some(backend) = self
            .backend
            .as_ref()
            .filter(|backend| is_http(backend.text()))
        else {
            let mut keys = self
                .routes
                .iter()
                .chain(&self.retry_routes)
                .chain(&self.health_path);
            return match keys.next() {
                Some(value) => Err(value.problem(
                    "routes, retry_routes and health_path are for an HTTP service; add backend = \
                     \"http\" to this endpoint, or remove them",
                )),
                None => Ok(None),
            };
        };
        if self.routes.is_empty() {
            return Err(backend.problem(
                "an HTTP service needs the routes that clients may call, like routes = [\"POST \
                 /render\"]",
            ));
        }
        let engine_keys = [
            ("models", !self.models.is_empty()),
            ("discover_models", self.discover_models),
            ("[endpoints.vast]", self.vast.is_some()),
            // Its units are what clients say that they are.
            ("input_price and output_price", self.input_price.is_some()),
        ];
        if let Some((key, _)) = engine_keys.into_iter().find(|&(_, is_set)| is_set) {
            return Err(backend.problem(format!(
                "an HTTP service has no models and no tokens; remove {key}"
            )));
        }
        let service = Service {
            routes: read_all(&self.routes, "routes", str::parse)?,
            retry_routes: read_all(&self.retry_routes, "retry_routes", str::parse)?,
            health_path: read!(self.health_path, service::parse_path),
        };
        for (written, route) in self.retry_routes.iter().zip(&service.retry_routes) {
            if !service.routes.contains(route) {
                return Err(written.problem("retry_routes: add this route to `routes` too"));
            }
        }
        Ok(Some(service))
    }

    /// Overrides the endpoint's defaults with this table's keys and those of `[limits]`.
    fn read_scheduling_and_limits(
        &self,
        file_limits: &LimitsTable,
        endpoint: &mut EndpointConfig,
    ) -> Result<(), Problem> {
        let scheduling = &mut endpoint.scheduling;
        let limits = &mut endpoint.limits;
        let report_timeout = |text: &str| values::duration_at_least(text, MIN_REPORT_TIMEOUT);
        let ticket_ttl = |text: &str| values::duration_at_least(text, MIN_TICKET_TTL);
        read!(self.policy, str::parse => scheduling.policy);
        read!(self.latency_target, values::duration => scheduling.latency_target);
        read!(self.ticket_hold, values::positive_duration => scheduling.ticket_hold);
        read!(self.max_queue_time, values::duration => scheduling.max_queue_time);
        read!(self.report_timeout, report_timeout => scheduling.report_timeout);
        read!(self.ticket_ttl, ticket_ttl => limits.ticket_ttl);
        limits.stall_timeout = read!(self.stall_timeout, values::positive_duration);
        read!(self.keep_alive, values::duration_or_off => limits.keep_alive);
        read!(self.probe_interval, values::positive_duration => limits.probe_interval);
        read!(file_limits.waiting, positive_usize => scheduling.max_waiting);
        read!(file_limits.waiting_bodies, values::size => scheduling.max_waiting_bytes);
        scheduling.eject = self.eject.unwrap_or(scheduling.eject);
        read!(file_limits.body, values::size => limits.max_body);
        read!(file_limits.event, values::size => limits.max_event);
        limits.backend = read!(self.backend, parse_worker_backend).flatten();
        limits.max_queue_time = scheduling.max_queue_time;
        Ok(())
    }
}

impl WorkerTable {
    /// Parses the keys about the engine. `used_urls` holds the URLs of the endpoint's other
    /// engines.
    fn check_engine(
        &self,
        worker_networks: &AllowList,
        used_urls: &mut HashSet<BaseUrl>,
    ) -> Result<EngineSettings, Problem> {
        let mut engine = EngineSettings::new(&self.url.read("url", BaseUrl::from_str)?);
        worker_networks
            .check_url(&engine.url)
            .map_err(|why| self.url.problem(why))?;
        self.url.check_unique(
            used_urls,
            engine.url.clone(),
            "this endpoint lists that URL twice",
        )?;
        engine.key = read!(self.engine_key, Secret::from_str);
        engine.backend = read!(self.backend, parse_worker_backend).flatten();
        engine.model = read!(self.model, String::from_str);
        engine.stream_text = read!(self.stream_text, str::parse);
        engine.stream_url = read!(self.stream_url, BaseUrl::from_str);
        engine.slots = read!(self.slots, values::positive_count);
        read!(self.max_waiting, values::count => engine.max_waiting);
        Ok(engine)
    }

    /// Returns the worker's `name`, or `default` if it has none, after checking that it is unique.
    fn check_id(
        &self,
        default: WorkerId,
        used_ids: &mut HashSet<WorkerId>,
    ) -> Result<WorkerId, Problem> {
        let id = read!(self.name, str::parse).unwrap_or(default);
        let message = format!("another worker is named `{id}`; give this one a `name` of its own");
        let position = self.name.as_ref().unwrap_or(&self.url);
        position.check_unique(used_ids, id.clone(), &message)?;
        Ok(id)
    }
}

impl VastTable {
    fn check(&self) -> Result<PyWorkerSettings, Problem> {
        Ok(PyWorkerSettings {
            master_token: read!(self.master_token, Secret::from_str).map(|token| token.digest()),
            price: read!(self.price, values::price).unwrap_or(0.0),
            prices: self.check_prices()?,
            slots: read!(self.slots, values::positive_count),
            model: read!(self.model, String::from_str),
            direct_tickets: self.direct_tickets,
            key_version: read!(self.key_version, values::count).unwrap_or(1),
        })
    }

    fn check_prices(&self) -> Result<BTreeMap<u64, f64>, Problem> {
        let mut prices = BTreeMap::new();
        for (container_id, price) in &self.prices {
            let container_id = container_id.parse().map_err(|_| {
                price.problem("prices: each key is a worker's CONTAINER_ID, like { 12 = 0.80 }")
            })?;
            prices.insert(container_id, price.read("prices", values::price)?);
        }
        Ok(prices)
    }
}

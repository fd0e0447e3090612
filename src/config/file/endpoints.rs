//! The keys of `[[endpoints]]`, of its bare workers and of `[endpoints.vast]`.

use std::{
    collections::{BTreeMap, HashSet},
    str::FromStr,
    sync::Arc,
    time::Duration,
};

use serde::Deserialize;

use super::{
    Limits,
    groups::{self, GroupTable, ScalingTable},
    kubernetes::DiscoverTable,
    scalar::{Scalar, read},
    usize_count,
};
use crate::{
    config::{
        AllowList, BareWorker, Endpoint, EngineSettings, PyWorkerSettings, Scaling,
        source::Problem, values,
    },
    protocol::{base_url::BaseUrl, control::REPORT_INTERVAL, ids::WorkerId, secret::Secret},
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an [[endpoints]] table")]
pub(super) struct EndpointTable {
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
pub(super) struct Taken {
    endpoints: HashSet<Arc<str>>,
    workers: HashSet<WorkerId>,
}

impl EndpointTable {
    pub(super) fn check(
        &self,
        limits: &Limits,
        allowed: &AllowList,
        taken: &mut Taken,
    ) -> Result<Endpoint, Problem> {
        let table = self;
        let mut endpoint = Endpoint::new(table.name.read("name", values::endpoint_name)?);
        table.name.claim(
            &mut taken.endpoints,
            endpoint.name.clone(),
            "another endpoint has this name",
        )?;
        endpoint.join_token = read!(table.join_token, Secret::from_str).map(|token| token.digest());

        (endpoint.hide_prices, endpoint.ask_for_usage) = (table.hide_prices, table.ask_for_usage);
        read!(table.retries, values::count => endpoint.retries);
        for model in &table.models {
            let name = model.read("models", values::endpoint_name)?;
            model.claim(
                &mut taken.endpoints,
                name.clone(),
                "an endpoint or a model has this name already",
            )?;
            endpoint.models.push(name);
        }

        let Endpoint {
            scheduling, terms, ..
        } = &mut endpoint;
        let at_least = |floor: Duration| {
            move |text: &str| {
                Some(values::duration(text)?)
                    .filter(|d| *d >= floor)
                    .ok_or(format!("must be at least {floor:?}"))
            }
        };
        read!(table.policy, str::parse => scheduling.policy);
        read!(table.latency_target, values::duration => scheduling.latency_target);
        read!(table.ticket_hold, values::positive_duration => scheduling.ticket_hold);
        read!(table.max_queue_time, values::duration => scheduling.max_queue_time);
        read!(table.report_timeout, at_least(2 * REPORT_INTERVAL) => scheduling.report_timeout);
        read!(table.ticket_ttl, at_least(Duration::from_secs(1)) => terms.ticket_ttl);
        terms.stall_timeout = read!(table.stall_timeout, values::positive_duration);
        read!(table.probe_interval, values::positive_duration => terms.probe_interval);
        read!(limits.waiting, usize_count => scheduling.max_waiting);
        read!(limits.waiting_bodies, values::size => scheduling.max_waiting_bytes);
        scheduling.eject = table.eject.unwrap_or(scheduling.eject);
        read!(limits.body, values::size => terms.max_body);
        read!(limits.event, values::size => terms.max_event);
        terms.backend = read!(table.backend, str::parse);
        terms.max_queue_time = scheduling.max_queue_time;
        let defaults = Scaling {
            target_queue_time: scheduling.latency_target,
            ..Scaling::default()
        };
        endpoint.scaling = groups::check(defaults, table.scaling.as_ref(), &table.groups)?;
        endpoint.discover = table
            .discover
            .iter()
            .map(|it| it.check(&endpoint.name))
            .collect::<Result<_, _>>()?;
        endpoint.vast = table.vast.as_ref().map(VastTable::check).transpose()?;

        let mut urls = HashSet::new();
        for worker in &table.workers {
            let mut engine = EngineSettings::at(&worker.url.read("url", BaseUrl::from_str)?);
            allowed
                .check_url(&engine.url)
                .map_err(|why| worker.url.problem(why))?;
            worker.url.claim(
                &mut urls,
                engine.url.clone(),
                "this endpoint lists that URL twice",
            )?;
            engine.key = read!(worker.engine_key, Secret::from_str);
            engine.backend = read!(worker.backend, str::parse);
            engine.model = read!(worker.model, String::from_str);
            engine.stream_text = read!(worker.stream_text, str::parse);
            engine.stream_url = read!(worker.stream_url, BaseUrl::from_str);
            engine.slots = read!(worker.slots, values::positive_count);
            read!(worker.max_waiting, values::count => engine.max_waiting);
            let id = read!(worker.name, str::parse).unwrap_or_else(|| endpoint.next_worker_id());
            let clash =
                format!("another worker is named `{id}`; give this one a `name` of its own");
            worker.name.as_ref().unwrap_or(&worker.url).claim(
                &mut taken.workers,
                id.clone(),
                &clash,
            )?;
            endpoint.workers.push(BareWorker {
                id,
                price: read!(worker.price, values::price).unwrap_or(0.0),
                engine,
            });
        }
        Ok(endpoint)
    }
}

impl VastTable {
    fn check(&self) -> Result<PyWorkerSettings, Problem> {
        let table = self;
        let price = |(id, price): (&String, &Scalar)| {
            let id = id.parse().map_err(|_| {
                price.problem("prices: each key is a worker's CONTAINER_ID, like { 12 = 0.80 }")
            })?;
            Ok((id, price.read("prices", values::price)?))
        };
        Ok(PyWorkerSettings {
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

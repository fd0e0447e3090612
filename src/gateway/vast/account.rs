//! What the SDK asks of Vast's console: the endpoints of an account, and their workers.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Request, State},
};
use http::{HeaderMap, Uri};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use super::stock::number_of;
use crate::{
    config::{self, Config, Key},
    gateway::Gateway,
    http::request::{Named, bearer, read_body},
    json::Object,
    protocol::{
        error::{ApiError, Cause},
        status::WorkerState,
    },
};

pub async fn list(
    State(gateway): State<Arc<Gateway>>,
    headers: HeaderMap,
    uri: Uri,
) -> Result<Json<Value>, ApiError> {
    let (key, config) = (
        &*gateway.account(None, &headers, &uri)?,
        &gateway.directory().config,
    );
    Ok(Json(
        json!({"success": true, "results": Value::from_iter(usable(config, key).map(|it| gateway.row(key, it)))}),
    ))
}

pub async fn describe(
    State(gateway): State<Arc<Gateway>>,
    Named(id): Named,
    headers: HeaderMap,
    uri: Uri,
) -> Result<Json<Value>, ApiError> {
    let (key, config) = (
        &*gateway.account(None, &headers, &uri)?,
        &gateway.directory().config,
    );
    Ok(Json(
        json!({"success": true, "result": gateway.row(key, numbered(config, key, id.parse().ok())?)}),
    ))
}

pub async fn workers(
    State(gateway): State<Arc<Gateway>>,
    request: Request,
) -> Result<Json<Vec<Value>>, ApiError> {
    let ((head, body), directory) = (request.into_parts(), gateway.directory());
    let body = Object::parse(read_body(body, directory.config.max_route_body).await?)?;
    let key = &*gateway.account(body.get("api_key", "a string")?, &head.headers, &head.uri)?;
    let name = &numbered(
        &directory.config,
        key,
        body.get("id", "an endpoint's number")?,
    )?
    .name;
    let status = directory.endpoint_for(name, key)?.status();
    let joined = status.workers.iter().map(|worker| {
        let speed = worker.tokens_per_second.unwrap_or(0.0);
        json!({
            "id": number_of(&worker.id).unwrap_or_else(|| number(worker.launch.as_ref().map_or(&worker.id, |id| &id.0).as_str())),
            "status": status_word(worker.condition.state),
            "cur_load": worker.open_cost,
            "reqs_working": worker.in_flight,
            "perf": speed,
            "measured_perf": speed,
        })
    });
    let others = status
        .scaling
        .iter()
        .flat_map(|scaling| &scaling.launches)
        .filter(|launch| !launch.in_pool);
    let others = others.map(
        |launch| json!({"id": number(launch.id.as_str()), "status": status_word(launch.state)}),
    );
    Ok(Json(joined.chain(others).collect()))
}

impl Gateway {
    fn account(
        &self,
        in_body: Option<String>,
        headers: &HeaderMap,
        uri: &Uri,
    ) -> Result<Arc<Key>, ApiError> {
        let mut query = url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
        let in_query = query
            .find(|(name, _)| name == "api_key")
            .map(|(_, key)| key);
        self.accounts.authenticate(
            in_body
                .as_deref()
                .or(bearer(headers))
                .or(in_query.as_deref()),
        )
    }

    fn row(
        &self,
        key: &Key,
        config::Endpoint {
            name,
            scaling,
            terms,
            ..
        }: &config::Endpoint,
    ) -> Value {
        let most = scaling
            .groups
            .iter()
            .map(|group| group.max_workers)
            .sum::<u32>()
            .min(scaling.max_workers);
        json!({
            "id": number(name),
            "endpoint_name": name,
            "api_key": self.vast.keys.route_key(key, name),
            "user_id": number(&key.name),
            "created_at": 0,
            "endpoint_state": "active",
            "cold_workers": scaling.cold_workers,
            "max_workers": most,
            "min_load": scaling.min_load,
            "target_util": scaling.target_util,
            "max_queue_time": terms.max_queue_time.as_secs_f64(),
            "target_queue_time": scaling.target_queue_time.as_secs_f64(),
            "inactivity_timeout": scaling.idle_after.as_secs(),
        })
    }
}

fn usable<'a>(config: &'a Config, key: &'a Key) -> impl Iterator<Item = &'a config::Endpoint> {
    config
        .endpoints
        .iter()
        .filter(|endpoint| key.may_use(&endpoint.name))
}

fn numbered<'a>(
    config: &'a Config,
    key: &'a Key,
    id: Option<u64>,
) -> Result<&'a config::Endpoint, ApiError> {
    let found = usable(config, key).find(|endpoint| Some(number(&endpoint.name)) == id);
    found.ok_or_else(|| {
        Cause::EndpointNotFound
            .because("this key has no endpoint of that id; /api/v0/endptjobs/ lists them")
    })
}

/// Vast's ids are integers. This one is the same at every start, and fits a JSON number in any language.
fn number(name: &str) -> u64 {
    xxh3_64(name.as_bytes()) >> 16
}

fn status_word(state: WorkerState) -> &'static str {
    match state {
        WorkerState::Starting => "loading",
        WorkerState::Ready => "running",
        WorkerState::Draining => "stopping",
        WorkerState::Stopped => "stopped",
        WorkerState::Unhealthy => "error",
    }
}

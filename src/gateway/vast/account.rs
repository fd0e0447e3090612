//! The routes of Vast's web console that the Python SDK of Vast serverless calls: the endpoints of
//! an account, and their workers.
//!
//! An API key stands for the account. Vast's ids are integers, so they are derived from usher's
//! names.

use std::sync::Arc;

use axum::{
    Extension, Json,
    extract::{Request, State},
};
use http::{HeaderMap, Uri};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use super::{Vast, pyworker::container_id_of};
use crate::{
    config::{self, Config, KeyConfig},
    http::request::{Caller, PathParam, Principal, bearer},
    json::Object,
    protocol::{
        error::{ApiError, Cause},
        status::{WorkerState, WorkerStatus},
    },
};

/// Handles `GET /api/v0/endptjobs/`.
pub async fn list_endpoints(
    State(vast): State<Arc<Vast>>,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    uri: Uri,
) -> Result<Json<Value>, ApiError> {
    let key = authenticate(&vast, &caller, None, &headers, &uri)?;
    let snapshot = vast.context.endpoints.snapshot();
    let results: Value = usable_endpoints(&snapshot.config, &key)
        .map(|endpoint| endpoint_object(&vast, &key, endpoint))
        .collect();
    Ok(Json(json!({"success": true, "results": results})))
}

/// Handles `GET /api/v0/endptjobs/ID/`.
pub async fn describe_endpoint(
    State(vast): State<Arc<Vast>>,
    Extension(caller): Extension<Caller>,
    PathParam(id): PathParam,
    headers: HeaderMap,
    uri: Uri,
) -> Result<Json<Value>, ApiError> {
    let key = authenticate(&vast, &caller, None, &headers, &uri)?;
    let snapshot = vast.context.endpoints.snapshot();
    let endpoint = endpoint_by_id(&snapshot.config, &key, id.parse().ok())?;
    let result = endpoint_object(&vast, &key, endpoint);
    Ok(Json(json!({"success": true, "result": result})))
}

/// Handles `POST /get_endpoint_workers/`. Launches, the workers that the scaler has ordered, are
/// listed even if they are not in the pool.
pub async fn list_workers(
    State(vast): State<Arc<Vast>>,
    Extension(caller): Extension<Caller>,
    request: Request,
) -> Result<Json<Vec<Value>>, ApiError> {
    let (head, body) = request.into_parts();
    let snapshot = vast.context.endpoints.snapshot();
    let mut reader = caller.body_reader(Principal::Unknown);
    let body = Object::parse(reader.read(body, snapshot.config.max_route_body).await?)?;
    let secret = body.get("api_key", "a string")?;
    let key = authenticate(&vast, &caller, secret, &head.headers, &head.uri)?;
    let id = body.get("id", "an endpoint's number")?;
    let name = &endpoint_by_id(&snapshot.config, &key, id)?.name;
    let status = snapshot.resolve(name, &key)?.endpoint.status();

    let mut workers: Vec<_> = status.workers.iter().map(worker_object).collect();
    for launch in status.scaling.iter().flat_map(|scaling| &scaling.launches) {
        if !launch.in_pool {
            let id = numeric_id(launch.id.as_str());
            workers.push(json!({"id": id, "status": vast_status(launch.state)}));
        }
    }
    Ok(Json(workers))
}

/// Finds the caller's key, whose secret the SDK puts in the body, a header or the query.
fn authenticate(
    vast: &Vast,
    caller: &Caller,
    in_body: Option<String>,
    headers: &HeaderMap,
    uri: &Uri,
) -> Result<Arc<KeyConfig>, ApiError> {
    let mut query = url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
    let in_query = query
        .find(|(name, _)| name == "api_key")
        .map(|(_, secret)| secret);
    let secret = in_body
        .as_deref()
        .or(bearer(headers))
        .or(in_query.as_deref());
    let key = vast.context.api_keys.authenticate(secret)?;
    caller.identify(&Principal::Key(key.name.clone()));
    Ok(key)
}

fn endpoint_object(vast: &Vast, key: &KeyConfig, endpoint: &config::EndpointConfig) -> Value {
    let scaling = &endpoint.scaling;
    let group_limit: u32 = scaling.groups.iter().map(|group| group.max_workers).sum();
    json!({
        "id": numeric_id(&endpoint.name),
        "endpoint_name": endpoint.name,
        // This is not the API key, but a stand-in that is good only for this endpoint's `/route/`.
        "api_key": vast.route_keys.derive(key, &endpoint.name),
        "user_id": numeric_id(&key.name),
        "created_at": 0,
        "endpoint_state": "active",
        "cold_workers": scaling.cold_workers,
        "max_workers": group_limit.min(scaling.max_workers),
        "min_load": scaling.min_load,
        "target_util": scaling.target_util,
        "max_queue_time": endpoint.limits.max_queue_time.as_secs_f64(),
        "target_queue_time": scaling.target_queue_time.as_secs_f64(),
        "inactivity_timeout": scaling.idle_after.as_secs(),
    })
}

fn worker_object(worker: &WorkerStatus) -> Value {
    // A launched worker keeps the id that it had before it joined, unless it is a PyWorker.
    let name = worker
        .launch
        .as_ref()
        .map_or(worker.id.as_str(), |launch| launch.as_str());
    let speed = worker.tokens_per_second.unwrap_or(0.0);
    json!({
        "id": container_id_of(&worker.id).unwrap_or_else(|| numeric_id(name)),
        "status": vast_status(worker.condition.state),
        // The load is the work that the open requests have left, in prompt and output tokens.
        "cur_load": worker.open_cost,
        "reqs_working": worker.in_flight,
        "perf": speed,
        "measured_perf": speed,
    })
}

fn usable_endpoints<'a>(
    config: &'a Config,
    key: &'a KeyConfig,
) -> impl Iterator<Item = &'a config::EndpointConfig> {
    config
        .endpoints
        .iter()
        .filter(|endpoint| key.may_use(&endpoint.name))
}

fn endpoint_by_id<'a>(
    config: &'a Config,
    key: &'a KeyConfig,
    id: Option<u64>,
) -> Result<&'a config::EndpointConfig, ApiError> {
    let message = "this key has no endpoint of that id; /api/v0/endptjobs/ lists them";
    usable_endpoints(config, key)
        .find(|endpoint| Some(numeric_id(&endpoint.name)) == id)
        .ok_or_else(|| Cause::EndpointNotFound.because(message))
}

/// Derives an integer id from a name. It is the same at every start, and its 48 bits fit a JSON
/// number in any language.
fn numeric_id(name: &str) -> u64 {
    xxh3_64(name.as_bytes()) >> 16
}

fn vast_status(state: WorkerState) -> &'static str {
    match state {
        WorkerState::Starting => "loading",
        WorkerState::Ready => "running",
        WorkerState::Draining => "stopping",
        WorkerState::Stopped => "stopped",
        WorkerState::Unhealthy => "error",
    }
}

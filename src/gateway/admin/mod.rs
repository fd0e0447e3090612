//! The routes on the admin address.

mod dashboard;
mod guard;
mod keys;
mod usage;

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::State,
    middleware::from_fn_with_state,
    response::IntoResponse,
    routing::{get, post, put},
};
use http::{Method, Uri, header::CONTENT_TYPE};

use super::{
    Gateway,
    endpoints::{MAX_DECISIONS, SAMPLE_INTERVAL},
};
use crate::{
    http::{request::Named, server::no_such_route},
    protocol::{
        decision::{Decision, request_path},
        error::{ApiError, Cause},
        history::History,
        keys::{KEYS_PATH, SIGNING_KEYS_PATH},
        status::{STATUS_PATH, Status, WorkerStatus, drain_path},
        usage::USAGE_PATH,
    },
    telemetry::metrics::ConnectionCounts,
    text::{excerpt, suggest},
};

pub fn router(gateway: Arc<Gateway>) -> Router {
    dashboard::router()
        .route("/metrics", get(metrics))
        .route(
            "/openapi.json",
            get((
                [(CONTENT_TYPE, "application/json")],
                include_str!("openapi.json"),
            )),
        )
        .route(STATUS_PATH, get(status))
        .route("/api/history", get(history))
        .route(&request_path("{id}"), get(decisions))
        .route(&drain_path("{worker}"), put(drain).delete(drain))
        .route(KEYS_PATH, get(keys::list).post(keys::create))
        .route(
            "/api/keys/{*name}",
            get(keys::show).patch(keys::update).delete(keys::revoke),
        )
        .route(SIGNING_KEYS_PATH, post(keys::rotate))
        .route(USAGE_PATH, get(usage::export))
        .fallback(async |uri: Uri| {
            no_such_route(
                uri.path(),
                "this is the admin address; /openapi.json lists its routes",
            )
        })
        .layer(from_fn_with_state(gateway.clone(), guard::admit))
        .with_state(gateway)
}

async fn metrics(State(gateway): State<Arc<Gateway>>) -> impl IntoResponse {
    // With thousands of workers this takes long enough to hold up routing on the same thread.
    let page = tokio::task::spawn_blocking(move || {
        let connections = ConnectionCounts {
            open: gateway.connections.open(),
            limit: gateway.connections.limit,
            refused: gateway.connections.refused(),
        };
        gateway.metrics.render(&gateway.status(), connections)
    })
    .await;
    (
        [(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")],
        page.unwrap_or_default(),
    )
}

async fn history(State(gateway): State<Arc<Gateway>>, uri: Uri) -> Result<Json<History>, ApiError> {
    let [since] = parameters(&uri, ["since"])?;
    let since = read("since", since, |text| {
        text.parse().map_err(|_| "must be Unix milliseconds".into())
    })?;
    let endpoints = gateway
        .endpoints
        .snapshot()
        .endpoints
        .values()
        .map(|endpoint| crate::protocol::history::EndpointHistory {
            name: endpoint.name.clone(),
            samples: endpoint.history.samples_after(since.unwrap_or(0)),
        })
        .collect();
    Ok(Json(History {
        step_seconds: SAMPLE_INTERVAL.as_secs(),
        endpoints,
    }))
}

async fn status(State(gateway): State<Arc<Gateway>>) -> Json<Status> {
    Json(gateway.status())
}

async fn decisions(
    State(gateway): State<Arc<Gateway>>,
    Named(id): Named,
) -> Result<Json<Vec<Decision>>, ApiError> {
    let decisions: Vec<_> = gateway
        .endpoints
        .snapshot()
        .endpoints
        .values()
        .flat_map(|endpoint| endpoint.decisions.find(&id))
        .collect();
    if decisions.is_empty() {
        let hint = format!(
            "give the X-Request-Id of the gateway's reply. Each endpoint remembers its last {MAX_DECISIONS}"
        );
        return Err(Cause::NotFound.because(format!(
            "no recent request that reached a queue has the id `{}`; {hint}",
            excerpt(&id, 64)
        )));
    }
    Ok(Json(decisions))
}

async fn drain(
    State(gateway): State<Arc<Gateway>>,
    Named(id): Named,
    method: Method,
) -> Result<Json<WorkerStatus>, ApiError> {
    let status = gateway.registry.get(&id).and_then(|member| {
        member
            .endpoint
            .set_drained(&member.spec.id, method == Method::PUT)
    });
    let unknown = || {
        format!(
            "there is no worker `{}`; `usher status` lists them",
            excerpt(&id, 64)
        )
    };
    status
        .map(Json)
        .ok_or_else(|| Cause::NotFound.because(unknown()))
}

/// The values of a query, in the order of `names`. Any other name is refused, since ignoring it would give wrong figures.
fn parameters<const N: usize>(
    uri: &Uri,
    names: [&str; N],
) -> Result<[Option<String>; N], ApiError> {
    let mut values = [const { None }; N];
    for (name, value) in url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()) {
        let unknown = || {
            format!(
                "unknown parameter `{}`; {}",
                excerpt(&name, 60),
                suggest(&name, &names)
            )
        };
        let place = names
            .iter()
            .position(|known| *known == name)
            .ok_or_else(|| Cause::InvalidRequest.because(unknown()))?;
        values[place] = Some(value.into_owned());
    }
    Ok(values)
}

fn read<T>(
    name: &str,
    text: Option<String>,
    parser: fn(&str) -> Result<T, String>,
) -> Result<Option<T>, ApiError> {
    text.map(|text| parser(&text))
        .transpose()
        .map_err(|why| Cause::InvalidRequest.because(format!("{name}: {why}")))
}

fn store_down(error: anyhow::Error) -> ApiError {
    Cause::StoreDown.because(format!(
        "the state cannot be used just now ({error:#}); mend that, and try again"
    ))
}

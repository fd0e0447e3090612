//! The routes that show how a gateway is doing: its status, its history and its metrics.

use std::sync::Arc;

use axum::{Json, extract::State, response::IntoResponse};
use http::{Uri, header::CONTENT_TYPE};

use super::{query::parameters, refusals::Invalid};
use crate::{
    gateway::{Gateway, endpoints::SAMPLE_INTERVAL},
    protocol::{
        error::ApiError,
        history::{EndpointHistory, History},
        status::{STATUS_PATH, Status},
    },
    telemetry::metrics::ConnectionCounts,
};

/// Describes the gateway's endpoints, workers and scalers.
#[utoipa::path(
    get,
    path = STATUS_PATH,
    operation_id = "getStatus",
    tag = "pool",
    responses((status = 200, description = "The status at this moment.", body = Status)),
)]
pub async fn status(State(gateway): State<Arc<Gateway>>) -> Json<Status> {
    Json(gateway.status())
}

/// Returns samples of each endpoint's last hour.
#[utoipa::path(
    get,
    path = "/api/history",
    operation_id = "getHistory",
    tag = "pool",
    params(
        ("since" = Option<u64>, Query, example = 1_798_000_000_000_u64,
            description = "Only samples after this time, in Unix milliseconds."),
        ("endpoint" = Option<String>, Query, example = "llama",
            description = "Only the endpoint with this name, if there is one."),
    ),
    responses(
        (status = 200, description = "The samples, which are kept in memory.", body = History),
        (status = 400, response = Invalid),
    ),
)]
pub async fn history(
    State(gateway): State<Arc<Gateway>>,
    uri: Uri,
) -> Result<Json<History>, ApiError> {
    let [since, only] = parameters(&uri, ["since", "endpoint"])?;
    let only = only.parse(|name| Ok(name.to_owned()))?;
    let since_ms = since.parse(parse_unix_ms)?.unwrap_or(0);
    let snapshot = gateway.endpoints.snapshot();
    let chosen = snapshot
        .endpoints
        .values()
        .filter(|endpoint| only.as_deref().is_none_or(|name| *name == *endpoint.name));
    let endpoints = chosen.map(|endpoint| EndpointHistory {
        name: endpoint.name.clone(),
        samples: endpoint.history.samples_after(since_ms),
    });
    Ok(Json(History {
        step_seconds: SAMPLE_INTERVAL.as_secs(),
        endpoints: endpoints.collect(),
    }))
}

fn parse_unix_ms(text: &str) -> Result<u64, String> {
    text.parse().map_err(|_| "must be Unix milliseconds".into())
}

/// Returns the metrics, for Prometheus.
#[utoipa::path(
    get,
    path = "/metrics",
    operation_id = "getMetrics",
    tag = "pages",
    responses(
        (status = 200, description = "The metrics, in Prometheus's text format 0.0.4.",
            content(("text/plain", example = "usher_queue_depth{endpoint=\"llama\"} 0\n"))),
    ),
)]
pub async fn metrics(State(gateway): State<Arc<Gateway>>) -> impl IntoResponse {
    // With thousands of workers, rendering takes long enough to hold up routing on the same thread.
    let render = move || {
        let connections = ConnectionCounts {
            open: gateway.connections.open(),
            limit: gateway.connections.limit,
            refused: gateway.connections.refused(),
            displaced: gateway.connections.displaced(),
            body_bytes: gateway.connections.body_memory.in_use(),
            max_body_bytes: gateway.connections.body_memory.limit(),
        };
        let spend = gateway.api_keys.budgets.report();
        gateway
            .metrics
            .render(&gateway.status(), &spend, connections)
    };
    let page = tokio::task::spawn_blocking(render).await;
    let content_type = "text/plain; version=0.0.4; charset=utf-8";
    ([(CONTENT_TYPE, content_type)], page.unwrap_or_default())
}

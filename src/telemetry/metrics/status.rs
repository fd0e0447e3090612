//! The metrics of the gateway, its endpoints and its workers that are read from its status.

use prometheus::Result;

use super::families::{Families, NO_LABELS};
use crate::protocol::status::{EndpointStatus, GatewayStatus, Role, WorkerState};

/// The connections to the gateway's public address at the time of a scrape.
#[derive(Clone, Copy)]
pub struct ConnectionCounts {
    pub open: usize,
    /// The most that may be open at once.
    pub limit: usize,
    /// How many have been turned away because of the limit, since the gateway started.
    pub refused: u64,
    /// How many idle or stalled ones have been closed to make room for new ones.
    pub displaced: u64,
    /// The memory that the bodies on these connections take, and its limit.
    pub body_bytes: usize,
    pub max_body_bytes: usize,
}

pub(super) fn add_gateway(families: &Families, gateway: &GatewayStatus) -> Result<()> {
    let runtime = tokio::runtime::Handle::current();
    add_single_gauge(
        families,
        "usher_store_up",
        "1 while the state can be read and written.",
        usize::from(gateway.store_error.is_none()),
    )?;
    add_single_gauge(
        families,
        "usher_leader",
        "1 on the gateway that scales, and on one that is alone.",
        usize::from(gateway.role != Role::Follower),
    )?;
    add_single_gauge(
        families,
        "usher_gateways",
        "Live gateways that share this one's state, itself included.",
        gateway.peers.len() + 1,
    )?;
    add_single_gauge(
        families,
        "usher_config_reload_failed",
        "1 if the last reload was refused.",
        usize::from(gateway.reload_error.is_some()),
    )?;
    add_single_gauge(
        families,
        "usher_tasks",
        "Live async tasks.",
        runtime.metrics().num_alive_tasks(),
    )
}

pub(super) fn add_connections(families: &Families, connections: ConnectionCounts) -> Result<()> {
    add_single_gauge(
        families,
        "usher_connections",
        "Open connections to the public address.",
        connections.open,
    )?;
    add_single_gauge(
        families,
        "usher_max_connections",
        "Their limit.",
        connections.limit,
    )?;
    add_single_gauge(
        families,
        "usher_body_memory_bytes",
        "Memory that the bodies of requests and of large replies take.",
        connections.body_bytes,
    )?;
    add_single_gauge(
        families,
        "usher_max_body_memory_bytes",
        "Its limit.",
        connections.max_body_bytes,
    )?;
    let displaced = families.counter(
        "usher_connections_displaced_total",
        "Idle or stalled connections that were closed at the limit, to make room for new ones.",
        NO_LABELS,
    )?;
    displaced
        .with_label_values(NO_LABELS)
        .inc_by(connections.displaced);
    let refused = families.counter(
        "usher_connections_refused_total",
        "Connections that came past that limit.",
        NO_LABELS,
    )?;
    refused
        .with_label_values(NO_LABELS)
        .inc_by(connections.refused);
    Ok(())
}

/// Adds a gauge that has no labels, and so only one series.
fn add_single_gauge(families: &Families, name: &str, help: &str, value: usize) -> Result<()> {
    let gauge = families.gauge(name, help, NO_LABELS)?;
    gauge.with_label_values(NO_LABELS).set(value as f64);
    Ok(())
}

pub(super) fn add_endpoints(families: &Families, endpoints: &[EndpointStatus]) -> Result<()> {
    let queue_depth = families.gauge(
        "usher_queue_depth",
        "Requests that are waiting at the gateway for a slot.",
        &["endpoint"],
    )?;
    let price = families.gauge(
        "usher_price_per_hour",
        "The summed price of the endpoint's workers, in dollars.",
        &["endpoint"],
    )?;
    let ejections = families.counter(
        "usher_ejections_total",
        "Times that real traffic took a worker out.",
        &["endpoint"],
    )?;
    let workers = families.gauge(
        "usher_workers",
        "Workers, by state.",
        &["endpoint", "state"],
    )?;

    for endpoint in endpoints {
        let name = endpoint.name.as_str();
        queue_depth
            .with_label_values(&[name])
            .set(endpoint.queue_depth as f64);
        price
            .with_label_values(&[name])
            .set(endpoint.price_per_hour);
        ejections
            .with_label_values(&[name])
            .inc_by(endpoint.ejections);
        for state in WorkerState::ALL {
            let count = count_workers(endpoint, state);
            workers
                .with_label_values(&[name, state.name()])
                .set(count as f64);
        }
    }
    Ok(())
}

/// Counts the workers in `state`, including those that the scaler has ordered and that are not in
/// the pool.
fn count_workers(endpoint: &EndpointStatus, state: WorkerState) -> usize {
    let in_pool = endpoint
        .workers
        .iter()
        .filter(|worker| worker.condition.state == state);
    let outside_pool = endpoint
        .scaling
        .iter()
        .flat_map(|scaling| &scaling.launches)
        .filter(|launch| !launch.in_pool && launch.state == state);
    in_pool.count() + outside_pool.count()
}

pub(super) fn add_workers(families: &Families, endpoints: &[EndpointStatus]) -> Result<()> {
    let gauge = |name, help| families.gauge(name, help, &["endpoint", "worker"]);
    let in_flight = gauge(
        "usher_worker_in_flight",
        "Requests that are running, waiting or ticketed on the worker.",
    )?;
    let open_tokens = gauge(
        "usher_worker_open_tokens",
        "The tokens that the worker's open requests have left.",
    )?;
    let foreign = gauge(
        "usher_worker_foreign_requests",
        "Requests that the worker's engine has from elsewhere.",
    )?;
    let speed = gauge(
        "usher_worker_tokens_per_second",
        "The learned output speed of a request that runs alone.",
    )?;
    let unit_time = gauge(
        "usher_worker_seconds_per_unit",
        "The learned time for each unit of a request that runs alone and generates no text.",
    )?;
    // The routes and models are counted and not named, since their names come from requests.
    let lacks = gauge(
        "usher_worker_lacks",
        "Routes and models that the worker keeps answering 404 for, while its peers serve them.",
    )?;

    for endpoint in endpoints {
        for worker in &endpoint.workers {
            let labels = [endpoint.name.as_str(), worker.id.as_str()];
            in_flight
                .with_label_values(&labels)
                .set(worker.in_flight.into());
            open_tokens
                .with_label_values(&labels)
                .set(worker.open_cost as f64);
            if worker.foreign > 0 {
                foreign
                    .with_label_values(&labels)
                    .set(worker.foreign.into());
            }
            if let Some(tokens_per_second) = worker.tokens_per_second {
                speed.with_label_values(&labels).set(tokens_per_second);
            }
            if let Some(seconds) = worker.seconds_per_unit {
                unit_time.with_label_values(&labels).set(seconds);
            }
            if !worker.lacks.is_empty() {
                lacks
                    .with_label_values(&labels)
                    .set(worker.lacks.len() as f64);
            }
        }
    }
    Ok(())
}

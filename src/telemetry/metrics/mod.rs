//! The gateway's metrics, in Prometheus's text format.
//!
//! Metrics of requests are counted as they happen (`requests.rs`). Their series are made from the
//! configuration, so no request can add one. All other metrics are read from the gateway's status
//! at each scrape (`status.rs`, `scaling.rs`), so a worker's series disappear with it.

mod budgets;
mod fallbacks;
mod families;
mod requests;
mod scaling;
mod status;
#[cfg(test)]
mod tests;

use std::{collections::HashSet, time::Duration};

use prometheus::{
    Histogram, TextEncoder,
    proto::{Metric, MetricFamily},
};

use self::{
    families::{Families, NO_LABELS},
    requests::RequestFamilies,
};
pub use self::{
    requests::{EndpointCounters, OutcomeCounters},
    status::ConnectionCounts,
};
use crate::protocol::{
    budget::SpendReport,
    status::{EndpointStatus, Role, Status},
};

/// The `endpoint` label of requests that were not matched to one. No endpoint can have this name.
const NO_ENDPOINT: &str = "(unknown)";

/// The metrics of one gateway.
pub struct Metrics {
    /// The families whose values build up over the life of the process.
    cumulative: Families,
    requests: RequestFamilies,
    route_duration: Histogram,
}

impl Metrics {
    pub fn new() -> anyhow::Result<Self> {
        let cumulative = Families::default();
        let requests = RequestFamilies::register(&cumulative)?;
        let route_duration = cumulative
            .histogram(
                "usher_route_duration_seconds",
                "Time to answer /route/, waiting for a slot included.",
                NO_LABELS,
            )?
            .with_label_values(NO_LABELS);
        Ok(Self {
            cumulative,
            requests,
            route_duration,
        })
    }

    /// Returns the counters of an endpoint. Its series start at zero the first time.
    pub fn endpoint_counters(&self, endpoint: &str) -> EndpointCounters {
        self.requests.endpoint_counters(endpoint)
    }

    /// Returns the counters of requests that name no existing endpoint or have an unreadable body.
    /// The proxy counts here all that it refuses before dispatch, such as for a wrong key.
    pub fn unknown_endpoint_outcomes(&self) -> OutcomeCounters {
        self.requests.outcome_counters(NO_ENDPOINT)
    }

    /// Records how long a call to `/route/` took.
    pub fn record_route_duration(&self, duration: Duration) {
        self.route_duration.observe(duration.as_secs_f64());
    }

    /// Returns the page for `/metrics`. It must be called inside the tokio runtime.
    pub fn render(
        &self,
        status: &Status,
        spend: &SpendReport,
        connections: ConnectionCounts,
    ) -> String {
        self.try_render(status, spend, connections)
            .unwrap_or_else(|error| {
                // Only a mistake in a family's definition can cause this.
                tracing::error!("cannot render the metrics: {error}");
                String::new()
            })
    }

    fn try_render(
        &self,
        status: &Status,
        spend: &SpendReport,
        connections: ConnectionCounts,
    ) -> prometheus::Result<String> {
        let current = Families::default();
        status::add_gateway(&current, &status.gateway)?;
        status::add_connections(&current, connections)?;
        status::add_endpoints(&current, &status.endpoints)?;
        status::add_workers(&current, &status.endpoints)?;
        fallbacks::add(&current, &status.endpoints)?;
        budgets::add(&current, spend)?;
        // Of the gateways that share a pool, only the leader scales. The others (followers) leave
        // these out, or a sum over the gateways would count each dollar many times.
        if status.gateway.role != Role::Follower {
            scaling::add_endpoints(&current, &status.endpoints)?;
            scaling::add_groups(&current, &status.endpoints)?;
        }

        let mut families = self.cumulative.gather();
        omit_removed_endpoints(&mut families, &status.endpoints);
        families.extend(current.gather());
        TextEncoder::new().encode_to_string(&families)
    }
}

/// Leaves out the series of endpoints that a reload has removed. They stay in the registry, so the
/// counts of an endpoint that comes back go on from where they were.
fn omit_removed_endpoints(families: &mut Vec<MetricFamily>, endpoints: &[EndpointStatus]) {
    let mut names: HashSet<&str> = endpoints.iter().map(|endpoint| &*endpoint.name).collect();
    names.insert(NO_ENDPOINT);
    for family in families.iter_mut() {
        family
            .mut_metric()
            .retain(|series| endpoint_label(series).is_none_or(|name| names.contains(name)));
    }
    // The encoder refuses a family that has no series.
    families.retain(|family| !family.get_metric().is_empty());
}

fn endpoint_label(series: &Metric) -> Option<&str> {
    let label = series
        .get_label()
        .iter()
        .find(|label| label.name() == "endpoint")?;
    Some(label.value())
}

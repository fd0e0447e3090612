//! Tests of the metrics that count requests.

use super::*;
use crate::protocol::error::Cause;

fn page(families: &[MetricFamily]) -> String {
    TextEncoder::new().encode_to_string(families).unwrap()
}

#[test]
fn a_cause_without_a_series_counts_as_an_invalid_request() {
    let metrics = Metrics::new().unwrap();
    let outcomes = metrics.endpoint_counters("chat").outcomes;
    outcomes.routed.record(Some(Cause::WorkerBusy));
    outcomes.proxied.record(Some(Cause::WorkerBusy));
    let page = page(&metrics.cumulative.gather());
    assert!(page.contains(r#"route_requests_total{endpoint="chat",outcome="invalid_request"} 1"#));
    assert!(page.contains(r#"proxy_requests_total{endpoint="chat",outcome="worker_busy"} 1"#));
}

#[test]
fn the_series_of_a_removed_endpoint_are_left_out() {
    let metrics = Metrics::new().unwrap();
    metrics.endpoint_counters("removed");
    metrics.unknown_endpoint_outcomes();
    let mut families = metrics.cumulative.gather();
    omit_removed_endpoints(&mut families, &[]);
    let page = page(&families);
    assert!(!page.contains("removed"));
    assert!(page.contains(NO_ENDPOINT));
    assert!(page.contains("usher_route_duration_seconds_count 0"));
}

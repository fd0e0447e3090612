//! Tests of the metrics that count requests, and of those that are read from the status.

use serde_json::{from_value, json};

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

#[test]
fn fallbacks_and_workers_have_series_only_for_what_is_known() {
    let endpoint = json!({
        "name": "chat", "policy": "balanced", "queue_depth": 0, "price_per_hour": 0, "ejections": 0,
        "fallbacks": [
            {"name": "small", "hosted": false, "requests": 3},
            {"name": "big", "hosted": true, "requests": 7, "dollars_per_day": 50, "dollars_today": 1.5},
            {"name": "last", "hosted": true, "requests": 0, "problem": "the API answered 500"},
        ],
        "workers": [{
            "id": "w1", "url": "http://10.0.0.5:9001", "relayed": false, "state": "ready",
            "reason": "", "price": 0, "in_flight": 0, "reserved": 0, "foreign": 0,
            "easing_in": false, "open_cost": 0, "completed": 0, "seconds_per_unit": 0.25,
            "lacks": ["/v1/rerank", "/v1/score"]
        }]
    });
    let endpoints: [EndpointStatus; 1] = [from_value(endpoint).unwrap()];
    let families = Families::default();
    fallbacks::add(&families, &endpoints).unwrap();
    status::add_workers(&families, &endpoints).unwrap();
    let page = page(&families.gather());
    let series: Vec<_> = page.lines().filter(|line| !line.starts_with('#')).collect();
    assert_eq!(
        series,
        [
            r#"usher_fallback_dollars_per_day{endpoint="chat",fallback="big"} 50"#,
            r#"usher_fallback_dollars_today{endpoint="chat",fallback="big"} 1.5"#,
            r#"usher_fallback_requests_total{endpoint="chat",fallback="big"} 7"#,
            r#"usher_fallback_requests_total{endpoint="chat",fallback="last"} 0"#,
            r#"usher_fallback_requests_total{endpoint="chat",fallback="small"} 3"#,
            r#"usher_fallback_up{endpoint="chat",fallback="big"} 1"#,
            r#"usher_fallback_up{endpoint="chat",fallback="last"} 0"#,
            r#"usher_worker_in_flight{endpoint="chat",worker="w1"} 0"#,
            r#"usher_worker_lacks{endpoint="chat",worker="w1"} 2"#,
            r#"usher_worker_open_tokens{endpoint="chat",worker="w1"} 0"#,
            r#"usher_worker_seconds_per_unit{endpoint="chat",worker="w1"} 0.25"#,
        ]
    );
}

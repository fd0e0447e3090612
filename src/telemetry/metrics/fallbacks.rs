//! The metrics of the endpoints' fallbacks. Their names come from the config, which bounds the series.

use prometheus::Result;

use super::families::Families;
use crate::protocol::status::EndpointStatus;

const LABELS: &[&str] = &["endpoint", "fallback"];

pub(super) fn add(families: &Families, endpoints: &[EndpointStatus]) -> Result<()> {
    let requests = families.counter(
        "usher_fallback_requests_total",
        "Requests that this gateway has sent to the fallback.",
        LABELS,
    )?;
    let up = families.gauge(
        "usher_fallback_up",
        "1 unless a hosted API is paused, or has lately failed or had no room under its cap.",
        LABELS,
    )?;
    let spent = families.gauge(
        "usher_fallback_dollars_today",
        "What all gateways have spent or reserved of a hosted API's daily cap.",
        LABELS,
    )?;
    let cap = families.gauge(
        "usher_fallback_dollars_per_day",
        "A hosted API's daily cap.",
        LABELS,
    )?;

    for endpoint in endpoints {
        for fallback in &endpoint.fallbacks {
            let labels = [endpoint.name.as_str(), &*fallback.name];
            requests
                .with_label_values(&labels)
                .inc_by(fallback.requests);
            // Another endpoint has metrics of its own that say whether it can serve.
            if fallback.hosted {
                let is_up = fallback.problem.is_none();
                up.with_label_values(&labels).set(u8::from(is_up).into());
            }
            if let Some(dollars) = fallback.dollars_today {
                spent.with_label_values(&labels).set(dollars);
            }
            if let Some(dollars) = fallback.dollars_per_day {
                cap.with_label_values(&labels).set(dollars);
            }
        }
    }
    Ok(())
}

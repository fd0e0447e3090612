//! The autoscaler's metrics, which are read from the status of each endpoint that scales.

use prometheus::Result;

use super::families::Families;
use crate::protocol::{
    scaling::RolloutState,
    status::{EndpointStatus, WorkerState},
};

/// Adds each endpoint's load, capacity, wanted workers and budget (`max_price_per_hour`).
pub(super) fn add_endpoints(families: &Families, endpoints: &[EndpointStatus]) -> Result<()> {
    let gauge = |name, help| families.gauge(name, help, &["endpoint"]);
    let wanted = gauge(
        "usher_workers_wanted",
        "Launched workers that should be running, bounds and budget aside.",
    )?;
    let load = gauge(
        "usher_load_tokens_per_second",
        "The output that the scaler plans for.",
    )?;
    let capacity = gauge(
        "usher_capacity_tokens_per_second",
        "The output that the ready and starting workers can make.",
    )?;
    let budget = gauge(
        "usher_max_price_per_hour",
        "The budget for launched workers, in dollars.",
    )?;

    for endpoint in endpoints {
        let Some(scaling) = &endpoint.scaling else {
            continue;
        };
        let labels = [endpoint.name.as_str()];
        wanted.with_label_values(&labels).set(scaling.wanted.into());
        load.with_label_values(&labels).set(scaling.load);
        capacity.with_label_values(&labels).set(scaling.capacity);
        if let Some(dollars_per_hour) = scaling.max_price_per_hour {
            budget.with_label_values(&labels).set(dollars_per_hour);
        }
    }
    Ok(())
}

/// Adds the launches (ordered workers) and the spending of each group, which is a kind of worker
/// that usher starts.
pub(super) fn add_groups(families: &Families, endpoints: &[EndpointStatus]) -> Result<()> {
    let start_time = families.gauge(
        "usher_group_start_seconds",
        "The learned time from ordering a worker until it is ready.",
        &["endpoint", "group"],
    )?;
    let launches = families.counter(
        "usher_group_launches_total",
        "Workers that were ordered.",
        &["endpoint", "group"],
    )?;
    let failures = families.counter(
        "usher_group_failures_total",
        "Workers that did not start, or ended within a minute.",
        &["endpoint", "group"],
    )?;
    let spent = families.float_counter(
        "usher_spent_dollars_total",
        "What launched workers have cost, from order to end.",
        &["endpoint", "group"],
    )?;
    let workers = families.gauge(
        "usher_group_workers",
        "Launched workers, by state.",
        &["endpoint", "group", "state"],
    )?;
    let gauge = |name, help| families.gauge(name, help, &["endpoint", "group"]);
    let proving = gauge(
        "usher_rollout_proving",
        "1 while a new definition is proving itself.",
    )?;
    let undecided = gauge(
        "usher_rollout_undecided",
        "1 while the keys' requests disagree on a new definition.",
    )?;
    let halted = gauge(
        "usher_rollout_halted",
        "1 while a new definition is halted because it failed.",
    )?;
    let rollout_gauges = [
        (RolloutState::Proving, proving),
        (RolloutState::Undecided, undecided),
        (RolloutState::Halted, halted),
    ];

    for endpoint in endpoints {
        let Some(scaling) = &endpoint.scaling else {
            continue;
        };
        for group in &scaling.groups {
            let labels = [endpoint.name.as_str(), group.name.as_str()];
            if let Some(seconds) = group.start_seconds {
                start_time.with_label_values(&labels).set(seconds);
            }
            launches.with_label_values(&labels).inc_by(group.launched);
            failures.with_label_values(&labels).inc_by(group.failed);
            spent.with_label_values(&labels).inc_by(group.dollars_spent);
            let rollout_state = group.rollout.as_ref().map(|rollout| rollout.state);
            for (state, gauge) in &rollout_gauges {
                gauge
                    .with_label_values(&labels)
                    .set((rollout_state == Some(*state)).into());
            }
            for state in WorkerState::ALL {
                let count = scaling
                    .launches
                    .iter()
                    .filter(|launch| launch.group == group.name && launch.state == state)
                    .count();
                workers
                    .with_label_values(&[&endpoint.name, &group.name, state.name()])
                    .set(count as f64);
            }
        }
    }
    Ok(())
}

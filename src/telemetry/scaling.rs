//! The scalers' metrics. They are written out here, since the `metrics` crate has no counter that holds cents.

use std::fmt::Write;

use crate::protocol::{
    scaling::{GroupStatus, ScalingStatus},
    status::{EndpointStatus, WorkerState},
};

type Family<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);

const OF_ENDPOINTS: [Family<ScalingStatus>; 4] = [
    (
        "usher_workers_wanted",
        "Launched workers that should be running, bounds and budget aside.",
        |s| Some(s.wanted.into()),
    ),
    (
        "usher_load_tokens_per_second",
        "The output that the scaler plans for.",
        |s| Some(s.load),
    ),
    (
        "usher_capacity_tokens_per_second",
        "The output that the ready and starting workers can make.",
        |s| Some(s.capacity),
    ),
    (
        "usher_max_price_per_hour",
        "The budget for launched workers, in dollars.",
        |s| s.max_price_per_hour,
    ),
];
const OF_GROUPS: [Family<GroupStatus>; 4] = [
    (
        "usher_group_start_seconds",
        "The learned time from ordering a worker until it is ready.",
        |g| g.start_seconds,
    ),
    (
        "usher_group_launches_total",
        "Workers that were ordered.",
        |g| Some(g.launched as f64),
    ),
    (
        "usher_group_failures_total",
        "Workers that did not start, or ended within a minute.",
        |g| Some(g.failed as f64),
    ),
    (
        "usher_spent_dollars_total",
        "What launched workers have cost, from order to end.",
        |g| Some(g.dollars_spent),
    ),
];

/// Names of endpoints and groups hold nothing that a label would have to escape.
pub fn render(endpoints: &[EndpointStatus]) -> String {
    let scaled = || {
        endpoints
            .iter()
            .filter_map(|endpoint| Some((&endpoint.name, endpoint.scaling.as_ref()?)))
    };
    let groups = || {
        scaled().flat_map(|(name, scaling)| {
            scaling.groups.iter().map(move |group| {
                (
                    format!(r#"endpoint="{name}",group="{}""#, group.name),
                    scaling,
                    group,
                )
            })
        })
    };
    let mut page = String::new();
    for (name, help, value) in OF_ENDPOINTS {
        let series = scaled().filter_map(|(endpoint, scaling)| {
            Some((format!(r#"endpoint="{endpoint}""#), value(scaling)?))
        });
        family(&mut page, name, help, series);
    }
    for (name, help, value) in OF_GROUPS {
        family(
            &mut page,
            name,
            help,
            groups().filter_map(|(labels, _, group)| Some((labels, value(group)?))),
        );
    }
    let by_state = groups().flat_map(|(labels, scaling, group)| {
        WorkerState::ALL.map(|state| {
            let own = scaling
                .launches
                .iter()
                .filter(|launch| launch.group == group.name && launch.state == state);
            (
                format!(r#"{labels},state="{}""#, state.name()),
                own.count() as f64,
            )
        })
    });
    family(
        &mut page,
        "usher_group_workers",
        "Launched workers, by state.",
        by_state,
    );
    page
}

fn family(page: &mut String, name: &str, help: &str, series: impl Iterator<Item = (String, f64)>) {
    let kind = if name.ends_with("_total") {
        "counter"
    } else {
        "gauge"
    };
    for (index, (labels, value)) in series.enumerate() {
        if index == 0 {
            let _ = write!(page, "# HELP {name} {help}\n# TYPE {name} {kind}\n");
        }
        let _ = writeln!(page, "{name}{{{labels}}} {value}");
    }
}

//! The scaler's part of `usher status`: its launches (the workers that it has ordered), its groups
//! (the kinds of worker that it may order) and its latest decisions.

use crate::{
    protocol::{
        scaling::{GpuHolderStatus, GroupStatus, RolloutState, ScalingStatus},
        status::WorkerState,
    },
    report::table::{format_number, table},
};

/// How many of the scaler's latest decisions are shown. `--json` has more.
const DECISIONS_SHOWN: usize = 8;

/// A leading `>` aligns a column to the right. "workers" is the group's launches out of its
/// `max_workers`, "full tokens/s" is the output of one fully loaded worker, and "start s" is the
/// expected time until a new worker is ready.
const GROUP_HEADINGS: [&str; 9] = [
    "group",
    "provider",
    ">workers",
    ">full tokens/s",
    ">start s",
    ">$/h",
    ">launched",
    ">failed",
    ">$ spent",
];

/// Returns the lines that follow an endpoint's table of workers.
pub fn render_scaling(scaling: &ScalingStatus) -> String {
    let mut lines = Vec::new();
    // The table of workers lacks the launches outside the pool, and does not say why one drains.
    for launch in &scaling.launches {
        if !launch.in_pool || launch.state == WorkerState::Draining {
            lines.push(format!(
                "{}: {} for {:.0} s; {}",
                launch.id.display_name(),
                launch.state.name(),
                launch.seconds,
                launch.reason
            ));
        }
    }

    let spending = match scaling.max_price_per_hour {
        Some(budget) => format!(", ${:.2} of ${budget:.2}/h", scaling.price_per_hour),
        None => String::new(),
    };
    lines.push(format!(
        "\nScaler: {} wanted{spending}; {}",
        scaling.wanted, scaling.reason
    ));

    let rows = scaling.groups.iter().map(|group| group_row(scaling, group));
    lines.push(table(GROUP_HEADINGS, rows));
    lines.extend(scaling.groups.iter().flat_map(rollout_lines));
    lines.extend(scaling.groups.iter().flat_map(failure_lines));
    if !scaling.gpu_holders.is_empty() {
        let rows = scaling.gpu_holders.iter().map(gpu_row);
        lines.push(table(["GPUs", "endpoint", "worker", "held until"], rows));
    }
    lines.extend(scaling.gpu_advice.clone());

    let first_shown = scaling.decisions.len().saturating_sub(DECISIONS_SHOWN);
    for decision in &scaling.decisions[first_shown..] {
        lines.push(format!(
            "{:>5.0} s ago  {}",
            decision.seconds_ago, decision.text
        ));
    }
    lines.join("\n")
}

fn group_row(scaling: &ScalingStatus, group: &GroupStatus) -> [String; 9] {
    let workers = scaling
        .launches
        .iter()
        .filter(|launch| launch.group == group.name)
        .count();
    let start_seconds = group.start_seconds.map(|seconds| format!("{seconds:.1}"));
    [
        group.name.clone(),
        group.provider.clone(),
        format!("{workers}/{}", group.max_workers),
        group.capacity.map(format_number).unwrap_or_default(),
        start_seconds.unwrap_or_default(),
        format!("{:.2}", group.price),
        group.launched.to_string(),
        group.failed.to_string(),
        format!("{:.2}", group.dollars_spent),
    ]
}

fn gpu_row(holder: &GpuHolderStatus) -> [String; 4] {
    let mut gpus = holder.gpus.join(",");
    if let Some(host) = &holder.host {
        gpus = format!("{gpus} on {host}");
    }
    let detail = match (&holder.promised_to, holder.seconds_left) {
        (Some(endpoint), _) => format!("; {endpoint} is next"),
        (None, Some(seconds)) if seconds > 0.0 => {
            format!(", in {:.0} s at the earliest", seconds.ceil())
        }
        _ => String::new(),
    };
    [
        gpus,
        holder.endpoint.clone(),
        holder.launch.display_name(),
        format!("{}{detail}", holder.until),
    ]
}

/// Returns the state of the rollout of a group's new definition, and what an operator can do.
fn rollout_lines(group: &GroupStatus) -> Vec<String> {
    let Some(rollout) = &group.rollout else {
        return Vec::new();
    };
    let name = &group.name;
    let (state, advice) = match rollout.state {
        RolloutState::Proving => ("under way", None),
        RolloutState::Undecided => {
            let advice = format!("Change the config, or run `usher rollout accept {name}`.");
            ("undecided", Some(advice))
        }
        RolloutState::Halted => {
            let effect = if rollout.can_roll_back {
                "Workers are started from the previous definition."
            } else {
                "No previous definition is known, so the group starts no workers."
            };
            let advice = format!("{effect} Mend the config, or run `usher rollout retry {name}`.");
            ("halted", Some(advice))
        }
    };
    let mut lines = vec![format!(
        "The rollout of {name}'s new definition is {state}: {}",
        rollout.reason
    )];
    let output = rollout.last_output.iter().flat_map(|output| output.lines());
    lines.extend(output.map(|line| format!("  | {line}")));
    lines.extend(advice);
    lines
}

/// Returns a group's last failure, the failed engine's last output, and any error in listing the
/// group's workers or in using its hosts.
fn failure_lines(group: &GroupStatus) -> Vec<String> {
    let name = &group.name;
    let mut lines = Vec::new();
    if let Some(failure) = &group.last_failure {
        let backoff = match group.retry_in_seconds {
            Some(seconds) => format!(", and pauses for {seconds:.0} s more"),
            None => String::new(),
        };
        lines.push(format!("{name} has failed{backoff}: {failure}"));
    }
    if let Some(output) = &group.last_output {
        lines.extend(output.lines().map(|line| format!("  | {line}")));
    }
    if let Some(error) = &group.list_error {
        lines.push(format!("{name} cannot be listed: {error}"));
    }
    for error in &group.host_errors {
        if group.last_failure.as_ref() != Some(error) {
            lines.push(format!("{name} avoids a host: {error}"));
        }
    }
    lines
}

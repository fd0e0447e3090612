//! Reads from the status of a worker's pod whether it can still serve, and if not, why.
//!
//! This lets the scaler give up on a hopeless pod at once and with the cluster's own reason,
//! instead of waiting for `start_timeout`.

use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, PodCondition};

use super::{
    ENGINE_CONTAINER_ANNOTATION, SCHEDULE_TIMEOUT_ANNOTATION, SIDECAR_CONTAINER, api::Pod,
    image_pull::PullFailure,
};
use crate::config::values;

/// Reasons for waiting that mostly mean that a Secret is missing. The worker's own Secret is
/// missing for a moment, since it is created after the pod.
const CREATE_ERRORS: [&str; 2] = ["CreateContainerConfigError", "CreateContainerError"];
/// How old a pod must be for [`CREATE_ERRORS`] to count. That allows for the call that creates its
/// Secret, and for the kubelet to retry.
const CREATE_ERROR_GRACE_SECONDS: i64 = 45;

/// A container that has exited.
struct ContainerExit<'a> {
    name: &'a str,
    state: &'a ContainerStateTerminated,
}

/// Returns why a pod counts as failed, or `None` if it does not. A running pod that is being
/// deleted has not failed yet, since its sidecar is draining.
pub fn failure(pod: &Pod, unix_seconds: i64) -> Option<String> {
    let status = &pod.status;
    let phase = status.phase.as_deref().unwrap_or("Pending");
    let has_ended = matches!(phase, "Failed" | "Succeeded");

    // The checks go from the most informative explanation to the least.
    if has_ended && status.reason.is_some() {
        let why = describe(&status.reason, &status.message);
        return Some(format!("its pod has ended: {why}"));
    }
    if let Some(exit) = fatal_exit(pod) {
        return Some(explain_exit(pod, &exit));
    }
    if has_ended {
        return Some("its pod has ended".into());
    }
    if pod.metadata.deletion_timestamp.is_some() && phase == "Pending" {
        return Some("its pod was deleted".into());
    }
    let age_seconds = match &pod.metadata.creation_timestamp {
        Some(created_at) => unix_seconds.saturating_sub(created_at.0.as_second()),
        None => 0,
    };
    scheduling_failure(pod, age_seconds).or_else(|| stuck_container(pod, age_seconds))
}

/// Returns the containers whose logs may say why a worker has ended. Only the last lines of the
/// joined logs are shown, so the likeliest cause comes last.
pub fn containers_to_show_logs_of(pod: &Pod) -> Vec<&str> {
    let mut names = vec![SIDECAR_CONTAINER];
    names.extend(pod.annotation(ENGINE_CONTAINER_ANNOTATION));
    if let Some(exit) = fatal_exit(pod) {
        names.retain(|name| *name != exit.name);
        names.push(exit.name);
    }
    names
}

/// Returns the exit of the engine or the sidecar, or else of whichever container has made the whole
/// pod fail, such as an init container.
fn fatal_exit(pod: &Pod) -> Option<ContainerExit<'_>> {
    let exit_of = |name: &str| exits(pod).find(|exit| exit.name == name);
    let engine_exit = pod
        .annotation(ENGINE_CONTAINER_ANNOTATION)
        .and_then(exit_of);
    if let Some(exit) = engine_exit.or_else(|| exit_of(SIDECAR_CONTAINER)) {
        return Some(exit);
    }
    if pod.status.phase.as_deref() == Some("Failed") {
        return exits(pod).find(|exit| exit.state.exit_code != 0);
    }
    None
}

/// Explains a fatal exit, by the eviction that caused it if there was one.
fn explain_exit(pod: &Pod, exit: &ContainerExit) -> String {
    if let Some(eviction) = find_condition(pod, "DisruptionTarget", "True") {
        let why = describe(&eviction.reason, &eviction.message);
        return format!("its pod was evicted: {why}");
    }
    let why = describe(&exit.state.reason, &exit.state.message);
    format!(
        "its container {} has exited with code {}: {why}",
        exit.name, exit.state.exit_code
    )
}

/// Returns why no node has taken the pod, once its `schedule_timeout` has passed.
fn scheduling_failure(pod: &Pod, age_seconds: i64) -> Option<String> {
    let condition = find_condition(pod, "PodScheduled", "False")?;
    // A pod that a job queue holds at a scheduling gate has another reason, and is left to
    // `start_timeout`.
    if condition.reason.as_deref() != Some("Unschedulable") {
        return None;
    }
    let timeout = values::duration(pod.annotation(SCHEDULE_TIMEOUT_ANNOTATION)?).ok()?;
    if age_seconds < timeout.as_secs().cast_signed() {
        return None;
    }
    let why = describe(&condition.reason, &condition.message);
    Some(format!(
        "no node took its pod within schedule_timeout ({timeout:?}): {why}"
    ))
}

/// Returns why a container cannot start, if one is waiting for something that will not come.
fn stuck_container(pod: &Pod, age_seconds: i64) -> Option<String> {
    explain_waiting(pod, |reason, message| {
        PullFailure::of(reason, message) == Some(PullFailure::Final)
            || (CREATE_ERRORS.contains(&reason) && age_seconds >= CREATE_ERROR_GRACE_SECONDS)
    })
}

/// Returns why the last pull of one of a pod's images has failed, if it has.
pub fn pull_error(pod: &Pod) -> Option<String> {
    explain_waiting(pod, |reason, message| {
        PullFailure::of(reason, message).is_some()
    })
}

/// Describes the first waiting container whose reason and message `is_wanted` accepts.
fn explain_waiting(pod: &Pod, is_wanted: impl Fn(&str, &str) -> bool) -> Option<String> {
    container_statuses(pod).find_map(|container| {
        let waiting = container.state.as_ref()?.waiting.as_ref()?;
        let message = waiting.message.as_deref().unwrap_or_default();
        if !is_wanted(waiting.reason.as_deref()?, message) {
            return None;
        }
        let name = &container.name;
        let why = describe(&waiting.reason, &waiting.message);
        Some(format!("its container {name} cannot start: {why}"))
    })
}

fn exits(pod: &Pod) -> impl Iterator<Item = ContainerExit<'_>> {
    container_statuses(pod).filter_map(|container| {
        Some(ContainerExit {
            name: &container.name,
            state: container.state.as_ref()?.terminated.as_ref()?,
        })
    })
}

/// Returns the status of every container, the init containers first.
fn container_statuses(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    let init = pod.status.init_container_statuses.iter().flatten();
    let regular = pod.status.container_statuses.iter().flatten();
    init.chain(regular)
}

fn find_condition<'a>(pod: &'a Pod, kind: &str, status: &str) -> Option<&'a PodCondition> {
    let mut conditions = pod.status.conditions.iter().flatten();
    conditions.find(|condition| condition.type_ == kind && condition.status == status)
}

/// Joins the short reason and the longer message that Kubernetes gives for a state.
fn describe(reason: &Option<String>, message: &Option<String>) -> String {
    let reason = reason.as_deref().unwrap_or("no reason given");
    match message {
        Some(message) => format!("{reason}, {message}"),
        None => reason.into(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Returns a pod that was created at Unix time 0, so that a time is also its age.
    fn pod(status: Value) -> Pod {
        let metadata = json!({
            "creationTimestamp": "1970-01-01T00:00:00Z",
            "annotations": {
                ENGINE_CONTAINER_ANNOTATION: "vllm",
                SCHEDULE_TIMEOUT_ANNOTATION: "30s",
            },
        });
        serde_json::from_value(json!({"metadata": metadata, "status": status})).unwrap()
    }

    /// Returns a list of container statuses in which one container has exited.
    fn exited(name: &str, code: i32, reason: &str) -> Value {
        json!([{"name": name, "state": {"terminated": {"exitCode": code, "reason": reason}}}])
    }

    /// Returns the status of a running pod in which one container has exited.
    fn running_after_exit(name: &str, code: i32, reason: &str) -> Value {
        json!({"phase": "Running", "containerStatuses": exited(name, code, reason)})
    }

    /// Returns the status of a pod whose engine is waiting to start.
    fn waiting(reason: &str) -> Value {
        json!({"containerStatuses": [{"name": "vllm", "state": {"waiting": {"reason": reason}}}]})
    }

    /// Returns the status of a pod that has no node.
    fn unscheduled(reason: &str) -> Value {
        json!({"conditions": [{
            "type": "PodScheduled",
            "status": "False",
            "reason": reason,
            "message": "0/3 nodes",
        }]})
    }

    #[test]
    fn a_pod_that_cannot_serve_fails_with_the_clusters_reason_and_no_sooner_than_it_should() {
        let preempted = json!([{
            "type": "DisruptionTarget",
            "status": "True",
            "reason": "PreemptionByScheduler",
        }]);
        let cases = [
            (
                unscheduled("Unschedulable"),
                30,
                "schedule_timeout (30s): Unschedulable, 0/3 nodes",
            ),
            (
                waiting("InvalidImageName"),
                0,
                "vllm cannot start: InvalidImageName",
            ),
            (
                waiting("CreateContainerConfigError"),
                45,
                "CreateContainerConfigError",
            ),
            (
                running_after_exit("vllm", 137, "OOMKilled"),
                0,
                "137: OOMKilled",
            ),
            (
                running_after_exit("usher", 0, "Completed"),
                0,
                "usher has exited",
            ),
            (
                json!({"phase": "Failed", "initContainerStatuses": exited("fetch", 1, "Error")}),
                0,
                "fetch has exited",
            ),
            (
                json!({"phase": "Failed", "reason": "Evicted", "message": "low on memory"}),
                0,
                "Evicted, low on memory",
            ),
            (
                json!({"conditions": preempted, "containerStatuses": exited("vllm", 0, "")}),
                0,
                "evicted: Preemption",
            ),
        ];
        for (status, fails_at_age, expected) in cases {
            let pod = pod(status);
            let why = failure(&pod, fails_at_age).unwrap_or_default();
            assert!(why.contains(expected), "{expected}: {why:?}");
            if fails_at_age > 0 {
                assert_eq!(failure(&pod, fails_at_age - 1), None, "{expected}");
            }
        }
    }

    #[test]
    fn a_pod_that_is_slow_or_whose_extra_container_has_exited_has_not_failed() {
        for status in [
            json!({}),
            waiting("ContainerCreating"),
            waiting("ErrImagePull"),
            unscheduled("SchedulingGated"),
            running_after_exit("exporter", 1, "Error"),
        ] {
            assert_eq!(failure(&pod(status), 3600), None);
        }
    }

    #[test]
    fn the_log_of_the_container_that_has_failed_comes_last() {
        let healthy = pod(json!({}));
        assert_eq!(containers_to_show_logs_of(&healthy), ["usher", "vllm"]);

        let sidecar_exited = pod(json!({"containerStatuses": exited("usher", 1, "Error")}));
        assert_eq!(
            containers_to_show_logs_of(&sidecar_exited),
            ["vllm", "usher"]
        );
    }
}

//! Reads from a pod's status whether it can still serve, and if not, why.

use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, PodCondition};

use super::{ENGINE_NAME, SCHEDULE_TIMEOUT, SIDECAR, api::Pod};
use crate::config::values;

/// The kubelet would try these again for ever.
const NO_IMAGE: [&str; 4] = [
    "ErrImagePull",
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
];
/// Mostly a Secret that is missing, as the launch's own is for a moment.
const NOT_CREATED: [&str; 2] = ["CreateContainerConfigError", "CreateContainerError"];
/// That moment is one call, and the kubelet takes about as long to try again.
const SECRET_SECONDS: i64 = 45;

/// `now` is in seconds since 1970. A running pod that is being deleted has not failed yet: its sidecar is draining.
pub fn failure(pod: &Pod, now: i64) -> Option<String> {
    let (status, phase) = (
        &pod.status,
        pod.status.phase.as_deref().unwrap_or("Pending"),
    );
    let age = pod
        .metadata
        .creation_timestamp
        .as_ref()
        .map_or(0, |time| now.saturating_sub(time.0.as_second()));
    let has_ended = matches!(phase, "Failed" | "Succeeded");

    if has_ended && status.reason.is_some() {
        return Some(format!(
            "its pod has ended: {}",
            explain(&status.reason, &status.message)
        ));
    }
    if let Some((name, end)) = fatal_exit(pod) {
        return Some(match condition(pod, "DisruptionTarget", "True") {
            Some(cause) => format!(
                "its pod was evicted: {}",
                explain(&cause.reason, &cause.message)
            ),
            None => {
                let why = explain(&end.reason, &end.message);
                format!(
                    "its container {name} has exited with code {}: {why}",
                    end.exit_code
                )
            }
        });
    }
    if has_ended {
        return Some("its pod has ended".into());
    }
    if pod.metadata.deletion_timestamp.is_some() && phase == "Pending" {
        return Some("its pod was deleted".into());
    }
    // A pod that a queue holds at a scheduling gate has another reason, and is left to `start_timeout`.
    let unplaced = condition(pod, "PodScheduled", "False")
        .filter(|it| it.reason.as_deref() == Some("Unschedulable"));
    let patience = pod
        .annotation(SCHEDULE_TIMEOUT)
        .and_then(|text| values::duration(text).ok());
    if let Some((unplaced, patience)) = unplaced.zip(patience)
        && age >= patience.as_secs().cast_signed()
    {
        let why = explain(&unplaced.reason, &unplaced.message);
        return Some(format!(
            "no node took its pod within schedule_timeout ({patience:?}): {why}"
        ));
    }
    containers(pod).find_map(|container| {
        let waiting = container.state.as_ref()?.waiting.as_ref()?;
        let reason = waiting.reason.as_deref()?;
        let is_stuck =
            NO_IMAGE.contains(&reason) || (NOT_CREATED.contains(&reason) && age >= SECRET_SECONDS);
        let why = explain(&waiting.reason, &waiting.message);
        is_stuck.then(|| format!("its container {} cannot start: {why}", container.name))
    })
}

/// The containers whose logs say why a worker has ended. Only the last lines are shown, so the likeliest comes last.
pub fn worth_hearing(pod: &Pod) -> Vec<&str> {
    let culprit = fatal_exit(pod).map(|(name, _)| name);
    let own = [SIDECAR].into_iter().chain(pod.annotation(ENGINE_NAME));
    own.filter(|name| Some(*name) != culprit)
        .chain(culprit)
        .collect()
}

/// The end of the engine or the sidecar, or else of whatever has made the whole pod fail, such as an init container.
fn fatal_exit(pod: &Pod) -> Option<(&str, &ContainerStateTerminated)> {
    let exits = || {
        containers(pod)
            .filter_map(|it| Some((it.name.as_str(), it.state.as_ref()?.terminated.as_ref()?)))
    };
    let exit_of = |wanted: &str| exits().find(|(name, _)| *name == wanted);
    let has_failed = pod.status.phase.as_deref() == Some("Failed");
    let own = pod
        .annotation(ENGINE_NAME)
        .and_then(exit_of)
        .or_else(|| exit_of(SIDECAR));
    own.or_else(|| exits().find(|(_, end)| has_failed && end.exit_code != 0))
}

fn containers(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    [
        &pod.status.init_container_statuses,
        &pod.status.container_statuses,
    ]
    .into_iter()
    .flatten()
    .flatten()
}

fn condition<'a>(pod: &'a Pod, kind: &str, status: &str) -> Option<&'a PodCondition> {
    pod.status
        .conditions
        .iter()
        .flatten()
        .find(|it| it.type_ == kind && it.status == status)
}

fn explain(reason: &Option<String>, message: &Option<String>) -> String {
    let reason = reason.as_deref().unwrap_or("no reason given");
    message
        .as_ref()
        .map_or_else(|| reason.into(), |message| format!("{reason}, {message}"))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(status: Value) -> Pod {
        let annotations = json!({ENGINE_NAME: "vllm", SCHEDULE_TIMEOUT: "30s"});
        let metadata =
            json!({"creationTimestamp": "1970-01-01T00:00:00Z", "annotations": annotations});
        serde_json::from_value(json!({"metadata": metadata, "status": status})).unwrap()
    }

    fn exited(name: &str, code: i32, reason: &str) -> Value {
        json!([{"name": name, "state": {"terminated": {"exitCode": code, "reason": reason}}}])
    }

    fn waiting(reason: &str) -> Value {
        json!({"containerStatuses": [{"name": "vllm", "state": {"waiting": {"reason": reason}}}]})
    }

    fn unscheduled(reason: &str) -> Value {
        json!({"conditions": [{"type": "PodScheduled", "status": "False", "reason": reason, "message": "0/3 nodes"}]})
    }

    #[test]
    fn a_pod_that_cannot_serve_fails_with_the_clusters_reason_and_no_sooner_than_it_should() {
        let preempted = json!([{"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}]);
        let cases = [
            (
                unscheduled("Unschedulable"),
                30,
                "schedule_timeout (30s): Unschedulable, 0/3 nodes",
            ),
            (
                waiting("ImagePullBackOff"),
                0,
                "vllm cannot start: ImagePullBackOff",
            ),
            (
                waiting("CreateContainerConfigError"),
                45,
                "CreateContainerConfigError",
            ),
            (
                json!({"phase": "Running", "containerStatuses": exited("vllm", 137, "OOMKilled")}),
                0,
                "137: OOMKilled",
            ),
            (
                json!({"phase": "Running", "containerStatuses": exited("usher", 0, "Completed")}),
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
        for (status, age, words) in cases {
            let pod = pod(status);
            assert!(
                failure(&pod, age).is_some_and(|why| why.contains(words)),
                "{words}: {:?}",
                failure(&pod, age)
            );
            assert!(age == 0 || failure(&pod, age - 1).is_none(), "{words}");
        }
    }

    #[test]
    fn a_pod_that_is_slow_or_whose_helper_has_ended_is_left_alone() {
        let helped =
            json!({"phase": "Running", "containerStatuses": exited("exporter", 1, "Error")});
        for status in [
            json!({}),
            waiting("ContainerCreating"),
            unscheduled("SchedulingGated"),
            helped,
        ] {
            assert_eq!(failure(&pod(status), 3600), None);
        }
    }

    #[test]
    fn the_container_that_has_failed_has_the_last_word() {
        assert_eq!(worth_hearing(&pod(json!({}))), ["usher", "vllm"]);
        assert_eq!(
            worth_hearing(&pod(
                json!({"containerStatuses": exited("usher", 1, "Error")})
            )),
            ["vllm", "usher"]
        );
    }
}

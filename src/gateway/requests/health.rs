//! Judges in one word whether an endpoint serves its requests.
//!
//! Ready workers prove little, since an engine can pass every probe and fail every request. So the
//! verdict also rests on how requests have ended. A client's own mistakes and its key's limits do
//! not count against the endpoint, unless nothing else happens there.

use std::time::Duration;

use super::counts::OutcomeCounts;
use crate::protocol::{
    status::{EndpointStatus, WorkerState},
    trouble::{EndpointHealth, HealthState},
};

/// An error rate of one in this many requests is too high. A failing endpoint has recovered once the
/// last few seconds have this many requests, and a lower error rate.
const REQUESTS_PER_ERROR: u32 = 20;
/// This many requests that were rejected as invalid are trouble, if no request was served.
const MIN_REJECTIONS: u32 = 5;
/// This many clients in a row that leave with no output are trouble.
const MIN_ABANDONED: u32 = 2;
/// Requests that wait this long while no worker shows any progress are trouble.
const MAX_STANDSTILL: Duration = Duration::from_secs(20);
/// An endpoint is down once it has waited this long for a first worker that usher has not launched.
const MAX_STARTING: Duration = Duration::from_secs(60);

/// What an endpoint's requests show, beyond its status.
pub struct RequestEvidence {
    pub last_minute: OutcomeCounts,
    /// The outcomes of the last few seconds, and the attempts that have failed in them.
    pub latest: OutcomeCounts,
    pub latest_failed_attempts: u32,
    /// How many clients have lately left with no output, since a request last had any.
    pub abandoned: u32,
    /// How long requests have waited with no progress on any worker.
    pub standstill: Duration,
    /// How long there have been starting workers, and no ready one.
    pub starting_for: Duration,
}

pub fn judge(status: &EndpointStatus, evidence: &RequestEvidence) -> EndpointHealth {
    let mut workers = status.workers.iter();
    let (state, reason) = if workers.any(|worker| worker.condition.is_ready()) {
        judge_with_workers(status, evidence)
    } else {
        judge_without_workers(status, evidence)
    };
    EndpointHealth { state, reason }
}

fn judge_with_workers(
    status: &EndpointStatus,
    evidence: &RequestEvidence,
) -> (HealthState, String) {
    let workers = || status.workers.iter();
    let is_at_standstill = evidence.standstill >= MAX_STANDSTILL;
    let seconds = evidence.standstill.as_secs();
    if is_at_standstill && workers().all(|worker| worker.in_flight == 0) {
        let reason = format!("requests are waiting, and no worker has taken any for {seconds} s");
        return (HealthState::Stuck, reason);
    }
    if let Some(verdict) = judge_outcomes(evidence) {
        return verdict;
    }
    // Reports do not tell long answers from hung ones. A worker that finds a hang fails its requests.
    if is_at_standstill {
        let reason = format!("requests are waiting, and none has finished for {seconds} s");
        return (HealthState::Degraded, reason);
    }
    let failed_attempts = workers().map(|worker| worker.errors.failed_recently).sum();
    if has_too_many_errors(failed_attempts, &evidence.last_minute)
        || has_too_many_errors(evidence.latest_failed_attempts, &evidence.latest)
    {
        let reason = format!("workers have failed {failed_attempts} of the last minute's attempts");
        return (HealthState::Degraded, reason);
    }
    // A hung engine fails no request whose client gives up first.
    if evidence.abandoned >= MIN_ABANDONED {
        let reason = format!(
            "the last {} clients have left with no answer",
            evidence.abandoned
        );
        return (HealthState::Degraded, reason);
    }
    // An engine that has the wrong model answers every request as if the client were at fault.
    let OutcomeCounts { invalid, .. } = evidence.last_minute;
    if invalid >= MIN_REJECTIONS && evidence.last_minute.servable() == 0 {
        let reason =
            format!("{invalid} requests were rejected in the last minute, and none served");
        return (HealthState::Degraded, reason);
    }
    let unhealthy = count_workers(status, WorkerState::Unhealthy);
    if unhealthy > 0 {
        let reason = format!("{unhealthy} of {} workers cannot serve", workers().count());
        return (HealthState::Degraded, reason);
    }
    match launch_problem(status) {
        Some(problem) => (HealthState::Degraded, problem),
        None => (HealthState::Ok, String::new()),
    }
}

fn judge_without_workers(
    status: &EndpointStatus,
    evidence: &RequestEvidence,
) -> (HealthState, String) {
    if let Some(problem) = launch_problem(status) {
        return (HealthState::Stuck, problem);
    }
    let has_unhealthy = count_workers(status, WorkerState::Unhealthy) > 0;
    let reason = match &status.scaling {
        Some(scaling) if scaling.launches.is_empty() && !scaling.gpu_holders.is_empty() => {
            "a worker will start once its GPUs are free"
        }
        _ => "a worker is starting",
    };
    let starting = (HealthState::Starting, reason.to_owned());
    match &status.scaling {
        Some(scaling) if scaling.wanted == 0 && scaling.waiting == 0 && !has_unhealthy => {
            let idle = "no worker runs until a request needs one".to_owned();
            return judge_outcomes(evidence).unwrap_or((HealthState::Idle, idle));
        }
        Some(scaling) if scaling.launches.is_empty() && evidence.standstill >= MAX_STANDSTILL => {
            let reason = format!(
                "requests are waiting, and no worker starts: {}",
                scaling.reason
            );
            return (HealthState::Stuck, reason);
        }
        Some(_) if !has_unhealthy && evidence.latest.unserved() == 0 => return starting,
        _ => {}
    }
    // An engine that usher has not launched counts as starting until it first answers. A dead one
    // would stay so for ever, so that state is believed only for a while.
    let has_unserved_demand =
        evidence.latest.unserved() > 0 || evidence.standstill >= MAX_STANDSTILL;
    if is_starting(status) && !has_unserved_demand && evidence.starting_for < MAX_STARTING {
        return starting;
    }
    let reason = match status.workers.first() {
        Some(worker) => format!(
            "no worker is ready; {}: {}",
            worker.name, worker.condition.reason
        ),
        None => "it has no workers".to_owned(),
    };
    (HealthState::Down, reason)
}

/// Returns a verdict if too many requests have gone unserved.
fn judge_outcomes(evidence: &RequestEvidence) -> Option<(HealthState, String)> {
    let RequestEvidence {
        last_minute,
        latest,
        ..
    } = evidence;
    let is_failing_now = has_too_many_errors(latest.unserved(), latest);
    if !is_failing_now && !has_too_many_errors(last_minute.unserved(), last_minute) {
        return None;
    }
    let what = match (last_minute.failed, last_minute.refused) {
        (_, 0) => "failed",
        (0, _) => "found no room",
        _ => "failed or found no room",
    };
    let unserved = last_minute.unserved();
    let servable = last_minute.servable();
    let reason = format!("{unserved} of {servable} requests {what} in the last minute");
    let has_recovered = !is_failing_now && latest.servable() >= REQUESTS_PER_ERROR;
    Some(if has_recovered {
        let reason = format!("{reason}, but the latest succeed");
        (HealthState::Degraded, reason)
    } else {
        (HealthState::Failing, reason)
    })
}

fn has_too_many_errors(errors: u32, counts: &OutcomeCounts) -> bool {
    // One error among successes may be chance.
    let is_repeated = errors > 1 || errors >= counts.servable().max(1);
    is_repeated && errors >= counts.servable().div_ceil(REQUESTS_PER_ERROR)
}

/// Says why the scaler cannot start the workers that it wants, if it cannot.
fn launch_problem(status: &EndpointStatus) -> Option<String> {
    let scaling = status.scaling.as_ref()?;
    let ready = count_workers(status, WorkerState::Ready);
    if scaling.wanted as usize <= ready {
        return None;
    }
    scaling.groups.iter().find_map(|group| {
        let problem = group.list_error.as_ref().or(group.last_failure.as_ref())?;
        Some(format!(
            "the group `{}` fails to start workers: {problem}",
            group.name
        ))
    })
}

/// Tells whether a worker is starting, and none is ready.
pub fn is_starting(status: &EndpointStatus) -> bool {
    count_workers(status, WorkerState::Starting) > 0
        && count_workers(status, WorkerState::Ready) == 0
}

fn count_workers(status: &EndpointStatus, state: WorkerState) -> usize {
    let workers = status.workers.iter();
    workers
        .filter(|worker| worker.condition.state == state)
        .count()
}

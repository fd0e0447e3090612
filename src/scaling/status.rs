//! What the scaler tells operators, the other gateways, and clients that find no ready worker.
//!
//! A *group* is a kind of worker that the scaler can start, and a *launch* is one worker that it
//! has ordered. Of several gateways, the *leader* runs the scaler, and the others are its
//! *followers*.

use std::time::{Duration, Instant};

use super::{
    Scaler,
    launch::{Launch, LaunchPhase, StartKind},
    versions::Verdict,
};
use crate::protocol::{
    cluster::LeaderStatus,
    ids::LaunchId,
    scaling::{
        GroupStatus, LaunchStatus, RolloutState, RolloutStatus, ScalingDecision, ScalingStatus,
    },
    status::WorkerState,
};

/// The shortest wait that `Retry-After` can ask for, since it is in whole seconds.
const MIN_RETRY_SECONDS: f64 = 1.0;
/// The longest `Retry-After` for a starting worker. A start may be much quicker than the last.
const MAX_RETRY_SECONDS: f64 = 15.0;
/// A follower must read a launch from the store before it lets the worker join, so a worker may be
/// ready there this many seconds later than at the leader.
const FOLLOWER_LAG_SECONDS: f64 = 5.0;
/// A start that is overdue, or has no usual time, is expected to take a further time of its age
/// divided by this. So clients retry less often the longer it takes.
const OVERDUE_WAIT_DIVISOR: u32 = 8;
/// After this many crashes (workers that started but did not work) in a row, clients are not told
/// to wait for the group's next worker. One crash may be chance.
const CRASH_LOOP_THRESHOLD: u32 = 2;

impl Scaler {
    /// Returns the scaler's state for `usher status`, the admin API and the metrics. The launches
    /// are sorted by id, which the followers rely on to search them.
    pub fn status(&self, now: Instant) -> ScalingStatus {
        let groups = (0..self.groups.len()).map(|group| self.group_status(group, now));
        let launches = self
            .launches
            .iter()
            .map(|(id, launch)| self.launch_status(id, launch, now));
        let decisions = self.decisions.iter().map(|(at, text)| ScalingDecision {
            seconds_ago: now.saturating_duration_since(*at).as_secs_f64(),
            text: text.clone(),
        });
        let budget = self.settings.max_price_per_hour;
        ScalingStatus {
            wanted: self.wanted_workers,
            waiting: self.waiting,
            reason: self.reason.to_string(),
            // The caller may have read its clock before the latest step.
            load: self.target(now.max(self.last_step_at)).load,
            capacity: self.total_capacity(now),
            price_per_hour: self.totals(|_| true).price,
            max_price_per_hour: budget.is_finite().then_some(budget),
            groups: groups.collect(),
            launches: launches.collect(),
            decisions: decisions.collect(),
            gpu_holders: self.sharing.view.holders(now),
            gpu_advice: self.sharing.view.advice(),
        }
    }

    /// Returns the status that the leader publishes to its followers. It leaves out the ready
    /// launches, which the followers have in their own pools.
    pub fn leader_status(&self, now: Instant) -> LeaderStatus {
        let mut scaling = self.status(now);
        let is_ready = |launch: &LaunchStatus| launch.state == WorkerState::Ready;
        let followers_may_lack_a_worker = scaling
            .launches
            .iter()
            .any(|launch| is_ready(launch) && launch.seconds < FOLLOWER_LAG_SECONDS);
        scaling.launches.retain(|launch| !is_ready(launch));
        let ready_in = if followers_may_lack_a_worker {
            Some(Duration::from_secs_f64(MIN_RETRY_SECONDS))
        } else {
            self.ready_in()
        };
        LeaderStatus {
            scaling,
            ready_in,
            context_limits: self.context_limits(),
        }
    }

    /// Returns the expected wait for the next ready worker, in whole seconds from 1 to 15, for
    /// `Retry-After`. It is `None` if no worker is coming, or only workers that are likely to fail.
    pub(super) fn estimate_next_ready(&self, now: Instant) -> Option<Duration> {
        if self.is_closing {
            return None;
        }
        let shortest_wait = self
            .launches
            .values()
            .filter_map(|launch| self.remaining_start_time(launch, now))
            .min();
        let wait = match shortest_wait {
            Some(wait) => wait,
            None if self.is_room_about_to_open() => Duration::ZERO,
            None => self.sharing.view.gpus_expected_in(now)?,
        };
        let seconds = wait.as_secs_f64().ceil();
        let seconds = seconds.clamp(MIN_RETRY_SECONDS, MAX_RETRY_SECONDS);
        Some(Duration::from_secs(seconds as u64))
    }

    /// Returns how much longer a launch should take to become ready, or `None` if it is not
    /// starting or is likely to fail.
    fn remaining_start_time(&self, launch: &Launch, now: Instant) -> Option<Duration> {
        let group = &self.groups[launch.group?];
        if let Some(backoff) = &group.backoff
            && (!launch.is_start_confirmed || backoff.crashes >= CRASH_LOOP_THRESHOLD)
        {
            return None;
        }
        let usual_time = match launch.phase {
            LaunchPhase::Starting(StartKind::New) => group.start_time,
            LaunchPhase::Starting(_) => group.resume_time,
            _ => return None,
        };
        let age = now - launch.phase_since;
        let remaining = usual_time.and_then(|usual_time| usual_time.checked_sub(age));
        Some(remaining.unwrap_or(age / OVERDUE_WAIT_DIVISOR))
    }

    /// Returns whether a launch is on its way out while no group is failing. The next start may
    /// then only be waiting for the room that this launch still takes.
    fn is_room_about_to_open(&self) -> bool {
        self.launches.values().any(Launch::is_leaving)
            && self.groups.iter().all(|group| group.backoff.is_none())
    }

    fn group_status(&self, index: usize, now: Instant) -> GroupStatus {
        let group = &self.groups[index];
        let backoff = group.backoff.as_ref();
        let is_measured = group.speed.is_some();
        let list_error = self.list_errors.get(&group.provider_index);
        let has_hosts = group.hosts().next().is_some();
        GroupStatus {
            name: group.config.name.to_string(),
            provider: group.config.provider.name().into(),
            price: group.config.price,
            max_workers: group.config.max_workers,
            capacity: is_measured.then_some(group.capacity),
            start_seconds: group.start_time.map(|time| time.as_secs_f64()),
            launched: group.launched,
            failed: group.failed,
            dollars_spent: group.dollars_spent,
            last_failure: backoff.map(|backoff| backoff.last_error.clone()),
            last_output: backoff.and_then(|backoff| backoff.last_output.clone()),
            retry_in_seconds: group.retry_in(now).map(|pause| pause.as_secs_f64()),
            list_error: list_error.filter(|_| !has_hosts).cloned(),
            host_errors: self.host_errors(index),
            rollout: self.rollout_status(index),
        }
    }

    fn rollout_status(&self, group: usize) -> Option<RolloutStatus> {
        let versions = &self.groups[group].versions;
        let halt = versions.record.halt.as_ref();
        let (state, reason) = match halt {
            Some(halt) => (RolloutState::Halted, halt.reason.clone()),
            None => match &versions.proof.as_ref()?.verdict {
                Verdict::Pass if versions.is_accepted() => (
                    RolloutState::Proving,
                    "an operator has accepted it, and its workers are watched for crashes".into(),
                ),
                Verdict::Pass if versions.proof.as_ref()?.confirmed_at.is_none() => (
                    RolloutState::Proving,
                    "nothing speaks against it, but it has completed no client's request yet"
                        .into(),
                ),
                Verdict::Undecided(why) => (RolloutState::Undecided, why.clone()),
                Verdict::Wait(why) | Verdict::Fail(why) => (RolloutState::Proving, why.clone()),
                Verdict::Pass => (
                    RolloutState::Proving,
                    "nothing speaks against it so far".into(),
                ),
            },
        };
        Some(RolloutStatus {
            state,
            reason,
            revision: versions.configured.revision.to_string(),
            can_roll_back: versions.previous.is_some(),
            last_output: halt.and_then(|halt| halt.last_output.clone()),
        })
    }

    fn launch_status(&self, id: &LaunchId, launch: &Launch, now: Instant) -> LaunchStatus {
        let condition = launch.worker.as_ref().map(|worker| &worker.condition);
        let (state, reason) = match (launch.phase, condition) {
            (LaunchPhase::Serving, Some(condition)) => (condition.state, &*condition.reason),
            (LaunchPhase::Starting(_), Some(condition)) => {
                (WorkerState::Starting, &*condition.reason)
            }
            (LaunchPhase::Starting(_) | LaunchPhase::Serving, None) => {
                (WorkerState::Starting, "its sidecar has not joined yet")
            }
            (LaunchPhase::Draining(_) | LaunchPhase::Suspending | LaunchPhase::Stopping, _) => {
                (WorkerState::Draining, &*launch.phase_reason)
            }
            // Status output shows a spare (a suspended worker) as stopped.
            (LaunchPhase::Spare, _) => (WorkerState::Stopped, &*launch.phase_reason),
        };
        let time_in_phase = now.saturating_duration_since(launch.phase_since);
        LaunchStatus {
            id: id.clone(),
            group: id
                .group_if_owned_by(self.owner_tag)
                .unwrap_or_default()
                .into(),
            state,
            reason: reason.into(),
            seconds: time_in_phase.as_secs_f64(),
            price: launch.current_price(),
            in_pool: launch.worker.is_some(),
            outdated: launch.is_outdated,
        }
    }
}

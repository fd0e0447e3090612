//! What the scaler tells operators, the other gateways, and callers who find no worker.

use std::time::{Duration, Instant};

use super::{
    Scaler,
    launch::{Launch, Origin, Phase},
    record::Record,
};
use crate::protocol::{
    cluster::LeaderStatus,
    ids::LaunchId,
    scaling::{GroupStatus, LaunchStatus, ScalingDecision, ScalingStatus},
    status::WorkerState,
};

/// A start may be much quicker than the last, so no caller is sent away for longer than this.
const LONGEST_INVITATION: f64 = 15.0;
/// A follower has to read of a launch before it lets the worker join, so it may have it this much later than the leader.
const SECONDS_TO_REACH_ALL: f64 = 5.0;

impl Scaler {
    pub fn status(&self, now: Instant) -> ScalingStatus {
        let decision = |(at, text): &(Instant, String)| ScalingDecision {
            seconds_ago: now.saturating_duration_since(*at).as_secs_f64(),
            text: text.clone(),
        };
        ScalingStatus {
            wanted: self.wanted,
            waiting: self.waiting,
            reason: self.reason.to_string(),
            load: self.need(now.max(self.last_step)).load,
            capacity: self.outside + self.counted(now).capacity,
            price_per_hour: self.sum(|_| true).price,
            max_price_per_hour: Some(self.settings.max_price_per_hour)
                .filter(|budget| budget.is_finite()),
            groups: self
                .records
                .iter()
                .map(|record| self.group_status(record, now))
                .collect(),
            launches: self
                .launches
                .iter()
                .map(|(id, launch)| self.launch_status(id, launch, now))
                .collect(),
            decisions: self.decisions.iter().map(decision).collect(),
        }
    }

    /// For the gateways that follow this one.
    pub fn word(&self, now: Instant) -> LeaderStatus {
        let mut scaling = self.status(now);
        let ready = scaling
            .launches
            .extract_if(.., |launch| launch.state == WorkerState::Ready);
        let newcomers = ready
            .filter(|launch| launch.seconds < SECONDS_TO_REACH_ALL)
            .count();
        LeaderStatus {
            scaling,
            ready_in: if newcomers > 0 {
                Some(Duration::from_secs(1))
            } else {
                self.ready_in()
            },
        }
    }

    /// In whole seconds, as `Retry-After` has them. `None` if no worker is coming, or only ones that are likely to fail.
    pub(super) fn next_ready(&self, now: Instant) -> Option<Duration> {
        let wait = |launch: &Launch| {
            let is_hopeful = |record: &&Record| {
                record
                    .trouble
                    .as_ref()
                    .is_none_or(|trouble| launch.is_confirmed && trouble.crashes < 2)
            };
            let record = launch
                .group
                .map(|group| &self.records[group])
                .filter(is_hopeful)?;
            let usual = match launch.phase {
                Phase::Starting(Origin::Fresh) => record.start_time,
                Phase::Starting(_) => record.resume_time,
                _ => return None,
            };
            // Past the usual time, or without one, the best guess grows with the time gone by.
            let age = now - launch.since;
            Some(
                usual
                    .and_then(|usual| usual.checked_sub(age))
                    .unwrap_or(age / 8),
            )
        };
        let is_leaving = |launch: &Launch| {
            !launch.is_active() && !launch.cannot_be_stopped() && launch.phase != Phase::Stopped
        };
        // The next worker may be waiting for the room that one still takes.
        let is_held_up = self.sum(is_leaving).workers > 0
            && self.records.iter().all(|record| record.trouble.is_none());
        let soonest = self
            .launches
            .values()
            .filter_map(wait)
            .min()
            .or(is_held_up.then_some(Duration::ZERO));
        soonest.filter(|_| !self.is_closing).map(|wait| {
            Duration::from_secs(wait.as_secs_f64().ceil().clamp(1.0, LONGEST_INVITATION) as u64)
        })
    }

    fn group_status(&self, record: &Record, now: Instant) -> GroupStatus {
        let trouble = record.trouble.as_ref();
        GroupStatus {
            name: record.group.name.to_string(),
            provider: record.group.site.provider().into(),
            price: record.group.price,
            max_workers: record.group.max_workers,
            capacity: record.speed.map(|_| record.capacity),
            start_seconds: record.start_time.map(|time| time.as_secs_f64()),
            launched: record.launched,
            failed: record.failed,
            dollars_spent: record.dollars,
            last_failure: trouble.map(|trouble| trouble.why.clone()),
            last_output: trouble.and_then(|trouble| trouble.output.clone()),
            retry_in_seconds: record.retry_in(now).map(|pause| pause.as_secs_f64()),
            list_error: self.list_errors.get(&record.site).cloned(),
        }
    }

    fn launch_status(&self, id: &LaunchId, launch: &Launch, now: Instant) -> LaunchStatus {
        let seen = launch.sighting.as_ref().map(|seen| &seen.condition);
        let (state, reason) = match (launch.phase, seen) {
            (Phase::Serving, Some(seen)) => (seen.state, &*seen.reason),
            (Phase::Starting(_), Some(seen)) => (WorkerState::Starting, &*seen.reason),
            (Phase::Starting(_) | Phase::Serving, None) => {
                (WorkerState::Starting, "its sidecar has not joined yet")
            }
            (Phase::Draining(_) | Phase::Suspending | Phase::Stopping, _) => {
                (WorkerState::Draining, &*launch.why)
            }
            (Phase::Stopped, _) => (WorkerState::Stopped, &*launch.why),
        };
        LaunchStatus {
            id: id.clone(),
            group: id.group_under(self.mark).unwrap_or_default().into(),
            state,
            reason: reason.into(),
            seconds: now.saturating_duration_since(launch.since).as_secs_f64(),
            price: launch.price_now(),
            in_pool: launch.sighting.is_some(),
            outdated: launch.is_outdated,
        }
    }
}

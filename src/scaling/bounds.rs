//! Counts a scaler's launches (the workers that it has ordered), and works out how many more it may
//! order of each group (a kind of worker). The limits are `max_workers`, the budget
//! (`max_price_per_hour`), the free GPUs and the group's failures.
//!
//! `max_workers` and `max_price_per_hour` count every launch from its order until its provider
//! confirms that it is gone, a start that timed out included. They do not count workers that the
//! scaler did not launch (*unmanaged* workers). A group's own `max_workers` also leaves out
//! the launches that cannot be stopped because their `ssh` host is unreachable.

use std::time::Instant;

use super::{
    Scaler,
    launch::{DrainReason, Launch, LaunchPhase},
    mix::{Goal, GroupOption},
};

/// Sums over some launches.
#[derive(Debug, Clone, Copy, Default)]
pub struct LaunchTotals {
    pub workers: u32,
    /// Output tokens a second.
    pub capacity: f64,
    /// Dollars per hour.
    pub price: f64,
}

impl Scaler {
    /// Sums the launches that `include` accepts.
    pub(super) fn totals(&self, include: impl Fn(&Launch) -> bool) -> LaunchTotals {
        let mut totals = LaunchTotals::default();
        for launch in self.launches.values().filter(|launch| include(launch)) {
            totals.workers += 1;
            totals.capacity += launch.capacity;
            totals.price += launch.current_price();
        }
        totals
    }

    /// Counts the launches that `include` accepts.
    pub(super) fn count(&self, include: impl Fn(&Launch) -> bool) -> u32 {
        self.totals(include).workers
    }

    /// Counts the launches of one group that `include` accepts.
    pub(super) fn count_in_group(&self, group: usize, include: impl Fn(&Launch) -> bool) -> u32 {
        self.count(|launch| launch.group == Some(group) && include(launch))
    }

    /// Sums the launches whose capacity can be planned with, which includes starting ones.
    pub(super) fn usable(&self, now: Instant) -> LaunchTotals {
        self.totals(|launch| launch.is_usable(now))
    }

    /// Counts the launches of one group whose capacity can be planned with.
    pub(super) fn usable_in_group(&self, group: usize, now: Instant) -> u32 {
        self.count_in_group(group, |launch| launch.is_usable(now))
    }

    /// Returns the output tokens a second of the usable launches and the unmanaged workers.
    pub(super) fn total_capacity(&self, now: Instant) -> f64 {
        self.unmanaged_capacity + self.usable(now).capacity
    }

    /// Counts the launches that count toward `cold_workers`: those that hold the model or soon
    /// will, running or suspended, and are neither on their way out nor waiting to replace an
    /// outdated worker. An outdated spare does not count, since it is never resumed.
    pub(super) fn workers_holding_model(&self) -> u32 {
        self.count(|launch| {
            let is_leaving = matches!(
                launch.phase,
                LaunchPhase::Draining(DrainReason::Surplus | DrainReason::Unwanted)
                    | LaunchPhase::Stopping
            );
            let is_outdated_spare = launch.is_outdated && launch.phase == LaunchPhase::Spare;
            !is_leaving && !is_outdated_spare && launch.replaces.is_none()
        })
    }

    /// Returns a goal that asks for nothing yet, and has what is left of the endpoint's
    /// `max_workers` and budget.
    pub(super) fn remaining_limits(&self) -> Goal {
        let all = self.totals(|_| true);
        Goal {
            capacity: 0.0,
            min_workers: 0,
            max_workers: self.settings.max_workers.saturating_sub(all.workers),
            budget: self.settings.max_price_per_hour - all.price,
        }
    }

    /// Returns how many more workers of a group may be started now.
    pub(super) fn room_in_group(&self, group: usize, now: Instant) -> u32 {
        let by_gpus = self.groups[group].gpu_room.workers;
        self.room_apart_from_gpus(group, now).min(by_gpus)
    }

    /// Returns how many more workers of a group could be started now if it had GPUs for them.
    pub(super) fn room_apart_from_gpus(&self, group: usize, now: Instant) -> u32 {
        let state = &self.groups[group];
        if state.versions.is_blocked() || self.is_making_room() {
            return 0;
        }
        let by_endpoint = self.remaining_limits().affordable(state.config.price);
        let launches = self.count_in_group(group, |launch| !self.is_stranded(launch));
        let by_group = state.config.max_workers.saturating_sub(launches);
        by_endpoint
            .min(by_group)
            .min(self.room_under_backoff(group, now))
    }

    /// Returns how many starts a group's failures allow. A failure pauses the group, and allows
    /// none. After the pause, one worker may start at a time, and one more for each that has
    /// served for 10 s since the failure.
    fn room_under_backoff(&self, group: usize, now: Instant) -> u32 {
        let state = &self.groups[group];
        let Some(backoff) = &state.backoff else {
            return u32::MAX;
        };
        if state.retry_in(now).is_some() {
            return 0;
        }
        let working_since_failure = self.count_in_group(group, |launch| {
            launch.is_seen_to_work(now) && launch.ordered_at >= backoff.failed_at
        });
        let failed_or_pending = self.count_in_group(group, |launch| {
            let is_pending = launch.is_active() && !launch.is_seen_to_work(now);
            !launch.is_outdated && (launch.has_failed || is_pending) && !self.is_stranded(launch)
        });
        (1 + working_since_failure).saturating_sub(failed_or_pending)
    }

    /// Describes a group to the search for the cheapest mix.
    pub(super) fn group_option(&self, group: usize, max_count: u32) -> GroupOption {
        GroupOption {
            price: self.groups[group].expected_price(),
            capacity: self.groups[group].capacity,
            max_count,
        }
    }

    /// Returns the group with the lowest price per token among those that `include` accepts.
    pub(super) fn cheapest_group(&self, include: impl Fn(usize) -> bool) -> Option<usize> {
        // The bits of floats that are not negative sort as the floats do.
        (0..self.groups.len())
            .filter(|&group| include(group))
            .min_by_key(|&group| self.groups[group].price_per_capacity().to_bits())
    }
}

//! Releases the workers that the pool can do without, and moves it to a cheaper mix of groups. A
//! *group* is a kind of worker that the scaler can start, and a *launch* is one worker that it has
//! ordered.
//!
//! A worker that is released too eagerly has to be started again soon after. So a worker is surplus
//! only if the others still cover the target's `shrink_to`, a capacity in output tokens a second
//! that already trails the load by up to `scale_down_after`, or longer if bursts keep coming back.
//! A worker that is starting, or whose new definition has yet to pass, never makes a working one
//! surplus. Broken workers go first, then those yet to pass, then outdated ones (whose group's
//! definition has changed), and then the dearest per token. A surplus worker
//! drains, and becomes a spare (it is suspended and not stopped) if `cold_workers` needs it and its
//! provider can suspend it.
//!
//! Growing and shrinking a step at a time can leave a mix that nobody would buy afresh. Once
//! another mix has been cheaper for `scale_down_after`, by over 15% of what its new workers cost,
//! those are started. When they are ready, the old workers are surplus and go by the rule above.
//! Such a swap needs room for both under the bounds and the budget.
//!
//! For example, a small worker makes 100 tokens a second for $0.50 an hour, and a large one 500 for
//! $2. With two large workers, one small one and a `shrink_to` of 900, the small one goes: it is
//! the dearest per token, and the others make 1,000. With five small workers and a target of 500,
//! one large worker would save $0.50. That is over 15% of $2, so the swap is made.

use std::{cmp::Reverse, time::Instant};

use super::{
    Scaler,
    launch::{DrainReason, Launch, LaunchPhase},
    mix::{self, EPSILON, Goal},
    target::ScalingTarget,
};
use crate::protocol::ids::LaunchId;

/// Another mix must save more than this share of what its new workers cost, since starts cost
/// money and lose prefix caches.
const MIN_SWAP_SAVING: f64 = 0.15;

/// Sorts launches so that the first is the best to release. Earlier fields matter more, and `false`
/// sorts first. Prices are the bits of floats, which sort as the floats do unless negative.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ReleaseOrder {
    is_working: bool,
    has_passed: bool,
    is_up_to_date: bool,
    price_per_capacity: Reverse<u64>,
    price: Reverse<u64>,
    is_serving: bool,
    open_requests: u32,
    ordered_at: Reverse<Instant>,
}

impl ReleaseOrder {
    fn of(launch: &Launch, now: Instant) -> Self {
        Self {
            is_working: launch.is_usable(now) && !launch.only_fails(),
            has_passed: !launch.has_yet_to_pass,
            is_up_to_date: !launch.is_outdated,
            price_per_capacity: Reverse(launch.price_per_capacity().to_bits()),
            price: Reverse(launch.price.to_bits()),
            is_serving: launch.phase == LaunchPhase::Serving,
            open_requests: launch.worker.as_ref().map_or(0, |worker| worker.open),
            ordered_at: Reverse(launch.ordered_at),
        }
    }
}

impl Scaler {
    /// Releases surplus workers, and starts the swap to a cheaper mix when it is due.
    pub(super) fn shrink(&mut self, target: &ScalingTarget, now: Instant) {
        if self.is_learning_demand(target, now) {
            return;
        }
        let cheaper_mix = self.cheaper_mix(target, now);
        self.release_surplus(target, cheaper_mix.as_deref(), now);

        let Some(counts) = cheaper_mix else {
            self.cheaper_mix_since = None;
            return;
        };
        let since = *self.cheaper_mix_since.get_or_insert(now);
        if now - since >= self.settings.scale_down_after {
            self.cheaper_mix_since = None;
            for (group, count) in counts.into_iter().enumerate() {
                let missing = count.saturating_sub(self.usable_in_group(group, now));
                self.start_workers(group, missing, "it is cheaper than what is running", now);
            }
        }
    }

    /// Releases workers until the pool is within its bounds and budget, which workers adopted from
    /// an earlier scaler can exceed if the config has changed. It also releases outdated workers
    /// that are not yet ready, unless their group's new definition may still fail.
    pub(super) fn enforce_bounds(&mut self, now: Instant) {
        while let Some((id, reason, why)) = self.next_out_of_bounds(now) {
            self.release(&id, reason, why, now);
        }
    }

    /// Takes a launch out of service: drains it if it is starting or serving, and stops it if it is
    /// a spare. `reason` applies only to a serving launch. If that has been unhealthy for a while,
    /// it is drained as lost instead, which counts against its group.
    pub(super) fn release(&mut self, id: &LaunchId, reason: DrainReason, why: &str, now: Instant) {
        let Some(launch) = self.launches.get_mut(id) else {
            return;
        };
        if let Some(event) = launch.fail_if_unhealthy(now) {
            self.handle_event(id, event, now);
            return;
        }
        let phase = match launch.phase {
            LaunchPhase::Spare => LaunchPhase::Stopping,
            LaunchPhase::Starting(_) => LaunchPhase::Draining(DrainReason::Unwanted),
            _ => LaunchPhase::Draining(reason),
        };
        launch.enter(phase, why, now);
        if phase == LaunchPhase::Draining(DrainReason::BecomingSpare) {
            self.log_info(format!("making a spare of {id}: {why}"), now);
        } else {
            self.log_info(format!("releasing {id}: {why}"), now);
        }
    }

    /// Puts every launch on its way to being stopped, because the gateway is stopping.
    pub(super) fn release_all(&mut self, now: Instant) {
        self.wanted_workers = 0;
        for launch in self.launches.values_mut() {
            let next_phase = match launch.phase {
                LaunchPhase::Starting(_)
                | LaunchPhase::Serving
                | LaunchPhase::Draining(DrainReason::BecomingSpare) => {
                    LaunchPhase::Draining(DrainReason::Unwanted)
                }
                LaunchPhase::Suspending | LaunchPhase::Spare => LaunchPhase::Stopping,
                LaunchPhase::Draining(_) | LaunchPhase::Stopping => continue,
            };
            launch.enter(next_phase, "the gateway is stopping", now);
        }
    }

    /// Returns whether it is too soon after an adoption to shrink. A new scaler knows nothing of
    /// the demand that its workers were started for, so it waits for `scale_down_after`, unless the
    /// endpoint is idle.
    pub(super) fn is_learning_demand(&self, target: &ScalingTarget, now: Instant) -> bool {
        !target.is_idle
            && self
                .adopted_at
                .is_some_and(|at| now - at < self.settings.scale_down_after)
    }

    /// Releases every surplus worker, except those that belong to `cheaper_mix`. Those are surplus
    /// for now, but are about to take over.
    fn release_surplus(
        &mut self,
        target: &ScalingTarget,
        cheaper_mix: Option<&[u32]>,
        now: Instant,
    ) {
        loop {
            let is_surplus = |launch: &Launch| self.is_surplus(launch, target, cheaper_mix, now);
            let Some(id) = self.first_to_release(is_surplus, now) else {
                return;
            };
            let can_suspend = self
                .launches
                .get(&id)
                .and_then(Launch::current_group)
                .is_some_and(|group| self.groups[group].config.provider.can_suspend());
            let reason = if can_suspend && !self.has_more_than_cold_workers() {
                DrainReason::BecomingSpare
            } else {
                DrainReason::Surplus
            };
            let why = self.explain_shrinking(target, now);
            self.release(&id, reason, &why, now);
        }
    }

    /// Returns the next launch that [`Self::enforce_bounds`] must release, how, and why in words.
    fn next_out_of_bounds(&self, now: Instant) -> Option<(LaunchId, DrainReason, &'static str)> {
        const ABOVE_A_BOUND: &str = "the pool is above a max_workers or max_price_per_hour";

        let overfull_group = (0..self.groups.len()).find(|&group| {
            self.count_in_group(group, Launch::is_active) > self.groups[group].config.max_workers
        });
        if overfull_group.is_some() {
            let id = self.first_to_release(|launch| launch.group == overfull_group, now)?;
            return Some((id, DrainReason::Unwanted, ABOVE_A_BOUND));
        }

        let active = self.totals(Launch::is_active);
        if active.workers > self.settings.max_workers {
            let id = self.first_to_release(|_| true, now)?;
            return Some((id, DrainReason::Surplus, "the pool is above max_workers"));
        }
        if active.price > self.settings.max_price_per_hour + EPSILON {
            let id = self.first_to_release(|_| true, now)?;
            return Some((id, DrainReason::Unwanted, ABOVE_A_BOUND));
        }

        // An adopted worker counts as starting for a moment, though it may have served for long.
        let is_rejoining = self.has_just_adopted(now);
        let is_outdated_and_starting = |launch: &Launch| {
            let may_be_needed = launch.group.is_some_and(|group| {
                let versions = &self.groups[group].versions;
                let has_worked = versions.record.proven.as_ref() == Some(&launch.revision);
                has_worked && (versions.has_yet_to_pass() || versions.is_blocked())
            });
            launch.is_outdated
                && launch.phase != LaunchPhase::Serving
                && !may_be_needed
                && !is_rejoining
        };
        let id = self.first_to_release(is_outdated_and_starting, now)?;
        Some((id, DrainReason::Unwanted, "its definition is outdated"))
    }

    /// Returns the first active launch in [`ReleaseOrder`] that `may_release` accepts.
    fn first_to_release(
        &self,
        may_release: impl Fn(&Launch) -> bool,
        now: Instant,
    ) -> Option<LaunchId> {
        let mut candidates: Vec<_> = self
            .launches
            .iter()
            .filter(|(_, launch)| launch.is_active())
            .collect();
        candidates.sort_by_key(|(_, launch)| ReleaseOrder::of(launch, now));
        // `may_release` may scan the whole pool. Launches of one group in the same state are alike,
        // so asking about the first of several such neighbours is enough, and keeps a large pool
        // cheap.
        candidates.dedup_by_key(|(_, launch)| {
            let is_serving = launch.phase == LaunchPhase::Serving;
            let is_usable = launch.is_usable(now);
            (
                launch.group,
                launch.is_outdated,
                launch.has_yet_to_pass,
                is_serving,
                is_usable,
            )
        });
        candidates
            .into_iter()
            .find(|(_, launch)| may_release(launch))
            .map(|(id, _)| id.clone())
    }

    /// Returns whether the target, the group's `min_workers` and the group's part in `cheaper_mix`
    /// are all met without this active launch. A launch is never surplus while it is replacing an
    /// outdated worker, is the only one that can hold recent requests, or is needed for
    /// `cold_workers` and still starting or yet to pass.
    fn is_surplus(
        &self,
        launch: &Launch,
        target: &ScalingTarget,
        cheaper_mix: Option<&[u32]>,
        now: Instant,
    ) -> bool {
        let is_starting = launch.phase != LaunchPhase::Serving;
        // A ready worker is not given up for one that is only starting, or may yet fail.
        let can_stand_in = |other: &Launch| {
            !std::ptr::eq(other, launch)
                && other.is_usable(now)
                && (is_starting || other.phase == LaunchPhase::Serving)
                && (launch.has_yet_to_pass || !other.has_yet_to_pass)
        };
        let others = self.totals(can_stand_in);
        let others_in_group =
            self.count(|other| can_stand_in(other) && other.group == launch.group);
        let group_minimum = launch.group.map_or(0, |group| {
            let in_cheaper_mix = cheaper_mix.map_or(0, |counts| counts[group]);
            self.groups[group].config.min_workers.max(in_cheaper_mix)
        });
        let is_covered = others.capacity + EPSILON >= target.shrink_to
            && others.workers >= target.min_workers
            && others_in_group >= group_minimum;

        // A worker has to load the model, and to pass, before it can be suspended as a spare.
        let is_future_spare =
            (is_starting || launch.has_yet_to_pass) && !self.has_more_than_cold_workers();
        is_covered
            && !is_future_spare
            && launch.replaces.is_none()
            && !self.is_needed_for_context(launch, can_stand_in)
    }

    fn has_more_than_cold_workers(&self) -> bool {
        self.workers_holding_model() > self.settings.cold_workers
    }

    /// Returns the worker count of each group in the cheapest mix for the target, if that mix saves
    /// enough to be worth a swap.
    fn cheaper_mix(&self, target: &ScalingTarget, now: Instant) -> Option<Vec<u32>> {
        if self.groups.len() < 2 {
            return None;
        }
        let mut goal = Goal {
            capacity: target.shrink_to,
            min_workers: target.min_workers,
            max_workers: self.settings.max_workers,
            budget: self.settings.max_price_per_hour - self.largest_price_margin(),
        };
        // Each group's `min_workers` is part of any mix, and so is a worker that long requests need.
        // The search is only for the rest.
        let needed_for_context = self.groups_needed_for_context(now);
        let required_in = |group: usize| {
            let for_context = u32::from(needed_for_context.contains(&group));
            self.groups[group].config.min_workers.max(for_context)
        };
        let mut options = Vec::new();
        for (group, state) in self.groups.iter().enumerate() {
            let may_grow = !state.versions.is_blocked()
                && state.retry_in(now).is_none()
                && state.avoid_until.is_none();
            let max_count = if may_grow {
                state.config.max_workers
            } else {
                self.usable_in_group(group, now)
            };
            let required = required_in(group);
            let option = self.group_option(group, max_count.saturating_sub(required));
            goal = goal.after_adding(&option, required);
            options.push(option);
        }

        let mut counts = mix::cheapest(&options, goal);
        let mut saving = 0.0;
        let mut price_of_new_workers = 0.0;
        for (group, (count, option)) in counts.iter_mut().zip(&options).enumerate() {
            goal = goal.after_adding(option, *count);
            *count += required_in(group);
            let added_workers = f64::from(*count) - f64::from(self.usable_in_group(group, now));
            let price_change = option.price * added_workers;
            saving -= price_change;
            price_of_new_workers += price_change.max(0.0);
        }
        let is_worth_it = saving > MIN_SWAP_SAVING * price_of_new_workers + EPSILON;
        (goal.is_met() && is_worth_it).then_some(counts)
    }
}

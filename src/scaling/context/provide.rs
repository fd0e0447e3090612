//! Gets a worker for each context length that the gateway has asked for. A *group* is a kind of
//! worker that the scaler can start, and a *launch* is one worker that it has ordered.
//!
//! A draining or suspended worker that is large enough goes back to work. Otherwise the group with
//! the lowest price for one worker is started. If the limits leave no room for that, a smaller
//! worker that the load can do without is released first.

use std::time::Instant;

use super::Fit;
use crate::{
    protocol::ids::LaunchId,
    scaling::{
        Scaler,
        launch::{DrainReason, Launch, LaunchPhase},
        mix::EPSILON,
        reason::Reason,
        target::ScalingTarget,
    },
};

impl Scaler {
    /// Adds the workers that the asked lengths need. The longest comes first, since its worker
    /// also holds the others.
    pub(in crate::scaling) fn provide_contexts(&mut self, target: &ScalingTarget, now: Instant) {
        for tokens in self.context_demand.asked.lengths() {
            if self.lacks_context(tokens, now) {
                self.provide_context(tokens, target, now);
            }
        }
    }

    /// Returns why an asked length has no worker, if one has none.
    pub(in crate::scaling) fn explain_missing_context(&self, now: Instant) -> Option<Reason> {
        let mut lengths = self.context_demand.asked.lengths().into_iter();
        let tokens = lengths.find(|&tokens| self.lacks_context(tokens, now))?;
        let groups = self.groups_that_may_hold(tokens);
        let limit = self.binding_limit(|group| groups.contains(&group));
        Some(Reason::LacksContext { tokens, limit })
    }

    /// Returns whether a launch is leaving to make room for a larger worker. Nothing may start
    /// meanwhile, or the load would put another small worker in that room.
    pub(in crate::scaling) fn is_making_room(&self) -> bool {
        let id = self.context_demand.released_for_room.as_ref();
        id.and_then(|id| self.launches.get(id))
            .is_some_and(Launch::is_leaving)
    }

    /// Returns whether a group may hold a length that no running or starting worker may.
    fn lacks_context(&self, tokens: u32, now: Instant) -> bool {
        let groups = self.groups_that_may_hold(tokens).len();
        // An empty pool gets a first worker anyway, and here any would do.
        let is_left_to_the_load = groups == self.groups.len() && self.total_capacity(now) == 0.0;
        groups > 0
            && !is_left_to_the_load
            && tokens > self.context_demand.unmanaged_length
            && self.launches_that_may_hold(tokens, now).next().is_none()
    }

    fn provide_context(&mut self, tokens: u32, target: &ScalingTarget, now: Instant) {
        let why = format!("a request needs a context of {tokens} tokens");
        let groups = self.groups_that_may_hold(tokens);
        for &group in &groups {
            if self.reactivate_one(Some(group), &why, now) {
                return;
            }
        }
        for &group in &groups {
            if self.start_workers(group, 1, &why, now).is_some() {
                return;
            }
        }
        // A launch that is leaving may free enough room by itself.
        if self.launches.values().any(Launch::is_leaving) {
            return;
        }
        let in_the_way = groups
            .iter()
            .find_map(|&group| self.launch_in_the_way(group, tokens, target, now));
        if let Some(id) = in_the_way {
            let why = format!("{why}, and a larger worker needs its room");
            self.release(&id, DrainReason::Unwanted, &why, now);
            self.context_demand.released_for_room = Some(id);
        }
    }

    /// Lists the groups that are not known to be too small, in the order in which to try them.
    pub(in crate::scaling) fn groups_that_may_hold(&self, tokens: u32) -> Vec<usize> {
        let mut groups = Vec::from_iter(0..self.groups.len());
        groups.retain(|&group| {
            let state = &self.groups[group];
            self.is_allowed(state) && state.fit(tokens) != Fit::TooSmall
        });
        // The bits of floats that are not negative sort as the floats do.
        groups.sort_by_key(|&group| {
            let state = &self.groups[group];
            (state.avoid_until.is_some(), state.config.price.to_bits())
        });
        groups
    }

    /// Returns a suspended or idle worker that is too small, and whose release would make room for
    /// a worker of `group`. Nothing is given up for a group that may turn out to be of no use.
    fn launch_in_the_way(
        &self,
        group: usize,
        tokens: u32,
        target: &ScalingTarget,
        now: Instant,
    ) -> Option<LaunchId> {
        let state = &self.groups[group];
        let is_promising = state.fit(tokens) == Fit::Holds
            && state.backoff.is_none()
            && !state.versions.is_blocked()
            && self.count_in_group(group, |_| true) < state.config.max_workers;
        if !is_promising {
            return None;
        }
        let unused_capacity = self.total_capacity(now) - target.load;
        let can_do_without = |launch: &Launch, own_group: usize| {
            let is_idle = launch.worker.as_ref().is_some_and(|w| w.open == 0);
            launch.phase == LaunchPhase::Serving
                && is_idle
                && launch.capacity <= unused_capacity + EPSILON
                && self.usable_in_group(own_group, now) > self.groups[own_group].config.min_workers
        };
        self.launches
            .iter()
            .filter(|(_, launch)| self.launch_fit(launch, tokens) == Fit::TooSmall)
            .filter(|(_, launch)| {
                launch.group.is_some_and(|own_group| {
                    (launch.phase == LaunchPhase::Spare || can_do_without(launch, own_group))
                        && self.would_make_room(launch, own_group, group)
                })
            })
            .min_by_key(|(_, launch)| launch.phase != LaunchPhase::Spare)
            .map(|(id, _)| id.clone())
    }

    /// Returns whether a launch of `own_group` frees the money and the GPUs for a worker of `group`.
    fn would_make_room(&self, launch: &Launch, own_group: usize, group: usize) -> bool {
        let leaving = &self.groups[own_group].config;
        let wanted = &self.groups[group].config;
        let frees_gpus = !leaving.gpus.is_empty()
            && leaving.gpus_per_worker >= wanted.gpus_per_worker
            && leaving.gpus.iter().all(|gpu| wanted.gpus.contains(gpu));
        let budget = self.remaining_limits().budget + launch.current_price();
        wanted.price <= budget + EPSILON && (self.groups[group].gpu_room.workers > 0 || frees_gpus)
    }
}

//! Adds workers until the pool meets its target, and keeps the spares that `cold_workers` asks for.
//! A *group* is a kind of worker that the scaler can start, and a *launch* is one worker that it
//! has ordered.
//!
//! A new worker is slow to come and is paid for while it starts, so capacity is taken from the
//! quickest source first:
//!
//! 1. Healthy workers that are draining only because they were surplus, which go back to work at
//!    once.
//! 2. Spares (suspended workers), which are resumed.
//! 3. New workers, in the cheapest mix of the groups that have not lost a stable worker (one that
//!    had been ready for a minute) within `scale_down_after`.
//! 4. New workers of any group.
//!
//! Each group's own `min_workers` is met before that, and then any need for a longer context (see
//! `context`). Growth is immediate, and workers that are still starting count as capacity, so one
//! rise in load is bought only once. Every start passes through [`Scaler::start_workers`], so none
//! can break a bound or the budget. A group that fails is paused, so the scaler's next step turns to
//! another group.
//!
//! For example, the target is 1,900 tokens a second and each worker makes 500. One worker is
//! serving, one is draining and one is a spare. The draining worker is kept and the spare resumed,
//! which gives 1,500. One new worker covers the last 400.

use std::time::Instant;

use super::{
    Scaler,
    group::GroupState,
    launch::{DrainReason, Launch, LaunchPhase, StartKind},
    mix::{self, EPSILON, Goal},
    target::ScalingTarget,
};
use crate::protocol::ids::LaunchId;

impl Scaler {
    /// Adds workers to meet the target, and returns the part of it that could not be met.
    pub(super) fn grow(&mut self, target: &ScalingTarget, now: Instant) -> Goal {
        for group in 0..self.groups.len() {
            self.meet_group_minimum(group, now);
        }
        self.provide_contexts(target, now);
        let shortfall = self.shortfall(target, now);
        if shortfall.is_met() {
            return shortfall;
        }

        let why = self.explain_growth(target, now);
        let any_group = None;
        while !self.shortfall(target, now).is_met() {
            if !self.reactivate_one(any_group, &why, now) {
                break;
            }
        }
        let is_preferred = |group: &GroupState| group.avoid_until.is_none();
        self.start_cheapest_mix(target, is_preferred, &why, now);
        self.start_cheapest_mix(target, |_| true, &why, now);
        self.shortfall(target, now)
    }

    /// Releases one spare that is outdated (its group's definition has changed) or not needed, or
    /// else starts workers that will become spares, so that `cold_workers` workers hold the model.
    pub(super) fn maintain_spares(&mut self, now: Instant) {
        let holding = self.workers_holding_model();
        let wanted = self.settings.cold_workers;
        let is_unwanted = |spare: &Launch| {
            if spare.is_outdated {
                !self.is_kept_for_rollback(spare, holding < wanted, now)
            } else {
                holding > wanted
            }
        };
        let worst_spare = self
            .launches
            .iter()
            .filter(|(_, launch)| launch.phase == LaunchPhase::Spare && is_unwanted(launch))
            .max_by_key(|(_, spare)| (spare.is_outdated, spare.cold_price.to_bits()));
        if let Some((id, spare)) = worst_spare {
            let why = if spare.is_outdated {
                "its definition is outdated"
            } else {
                "cold_workers does not need it"
            };
            self.release(&id.clone(), DrainReason::Unwanted, why, now);
            return;
        }

        let can_add_spare = |group: usize| {
            self.groups[group].config.provider.can_suspend() && self.room_in_group(group, now) > 0
        };
        if holding < wanted
            && let Some(group) = self.cheapest_group(can_add_spare)
        {
            self.start_workers(group, wanted - holding, "as a spare, for cold_workers", now);
        }
    }

    /// Returns whether an outdated spare is kept, because its group's new definition may yet fail.
    /// It is not kept if a worker is needed and the spare may be taking its room.
    fn is_kept_for_rollback(&self, spare: &Launch, lacks_spares: bool, now: Instant) -> bool {
        let Some(group) = spare.group else {
            return false;
        };
        let state = &self.groups[group];
        let lacks_workers = lacks_spares || self.wanted_workers > self.usable(now).workers;
        let is_room_short = self.room_in_group(group, now) == 0
            && state.backoff.is_none()
            && !self.launches.values().any(Launch::is_leaving);
        state.versions.has_yet_to_pass() && !(lacks_workers && is_room_short)
    }

    /// Adds up to `count` launches of a group, as far as the limits allow. Their provider is called
    /// at the end of the step. Returns the id of the last one, or `None` if none was started.
    pub(super) fn start_workers(
        &mut self,
        group: usize,
        count: u32,
        why: &str,
        now: Instant,
    ) -> Option<LaunchId> {
        let count = count.min(self.room_in_group(group, now));
        if count == 0 {
            return None;
        }
        let mut last_id = None;
        for _ in 0..count {
            let id = self.unused_launch_id(group);
            let state = &self.groups[group];
            let mut launch = Launch::new(
                Some(group),
                state.provider_index,
                state.config.price,
                LaunchPhase::Starting(StartKind::New),
                now,
            );
            launch.cold_price = state.config.cold_price;
            launch.capacity = state.capacity;
            launch.revision = state.revision.clone();
            launch.has_yet_to_pass = state.versions.proof.is_some();
            self.launches.insert(id.clone(), launch);
            last_id = Some(id);
        }
        let state = &mut self.groups[group];
        state.launched += u64::from(count);
        state.gpu_room.workers -= count;
        let text = format!("starting {count} of group {}: {why}", state.config.name);
        self.log_info(text, now);
        last_id
    }

    fn unused_launch_id(&mut self, group: usize) -> LaunchId {
        loop {
            self.last_serial = self.last_serial.wrapping_add(1);
            let name = &self.groups[group].config.name;
            let id = LaunchId::new(name, self.owner_tag, self.last_serial);
            if !self.launches.contains_key(&id) {
                return id;
            }
        }
    }

    /// Adds workers to a group until it has its own `min_workers`, or no more can be had.
    fn meet_group_minimum(&mut self, group: usize, now: Instant) {
        let why = "its group's min_workers";
        while self.usable_in_group(group, now) < self.groups[group].config.min_workers {
            if self.reactivate_one(Some(group), why, now) {
                continue;
            }
            if self.start_workers(group, 1, why, now).is_none() {
                break;
            }
        }
    }

    /// Covers the shortfall with the cheapest mix of the groups that `include` accepts.
    fn start_cheapest_mix(
        &mut self,
        target: &ScalingTarget,
        include: impl Fn(&GroupState) -> bool,
        why: &str,
        now: Instant,
    ) {
        let mut options = Vec::new();
        for (group, state) in self.groups.iter().enumerate() {
            let max_count = if include(state) {
                self.room_in_group(group, now)
            } else {
                0
            };
            options.push(self.group_option(group, max_count));
        }
        let counts = mix::cheapest(&options, self.shortfall(target, now));
        for (group, count) in counts.into_iter().enumerate() {
            self.start_workers(group, count, why, now);
        }
    }

    /// Returns what the usable launches lack of the target, with what is left of the limits.
    fn shortfall(&self, target: &ScalingTarget, now: Instant) -> Goal {
        let usable = self.usable(now);
        Goal {
            capacity: target.grow_to - usable.capacity,
            min_workers: target.min_workers.saturating_sub(usable.workers),
            ..self.remaining_limits()
        }
    }

    /// Puts one draining worker or spare back to work, and returns whether there was one.
    /// `only_group` limits the choice to one group.
    pub(super) fn reactivate_one(
        &mut self,
        only_group: Option<usize>,
        why: &str,
        now: Instant,
    ) -> bool {
        let Some(id) = self.best_to_reactivate(only_group, now) else {
            return false;
        };
        let Some(launch) = self.launches.get_mut(&id) else {
            return false;
        };
        if launch.phase == LaunchPhase::Spare {
            launch.enter(LaunchPhase::Starting(StartKind::Resumed), "", now);
            self.log_info(format!("resuming {id}: {why}"), now);
        } else {
            launch.enter(LaunchPhase::Serving, "", now);
            self.log_info(format!("keeping {id}: {why}"), now);
        }
        true
    }

    /// Picks a draining worker before a spare, and among either the cheapest per token.
    fn best_to_reactivate(&self, only_group: Option<usize>, now: Instant) -> Option<LaunchId> {
        if self.count(Launch::is_active) >= self.settings.max_workers {
            return None;
        }
        let budget = self.remaining_limits().budget;
        let can_reactivate = |launch: &Launch| match (launch.phase, launch.group) {
            (LaunchPhase::Draining(DrainReason::BecomingSpare | DrainReason::Surplus), _) => {
                launch.is_healthy()
            }
            (LaunchPhase::Spare, Some(group)) => {
                let extra_price = launch.price - launch.cold_price;
                self.groups[group].retry_in(now).is_none() && extra_price <= budget + EPSILON
            }
            _ => false,
        };
        self.launches
            .iter()
            .filter(|(_, launch)| only_group.is_none() || launch.group == only_group)
            .filter(|(_, launch)| !launch.is_outdated && can_reactivate(launch))
            .min_by_key(|(_, launch)| {
                let is_spare = launch.phase == LaunchPhase::Spare;
                (is_spare, launch.price_per_capacity().to_bits())
            })
            .map(|(id, _)| id.clone())
    }
}

//! Rolling updates: replaces the workers whose group's definition has changed (the *outdated*
//! ones). A *group* is a kind of worker that the scaler can start, and a *launch* is one worker
//! that it has ordered.
//!
//! Up to a quarter of a group's serving workers are replaced at a time, and at least one. The
//! update releases an old worker after its successor has been ready for 10 s and has shown that it
//! works. For a new definition, `rollout` decides that. If the bounds leave no room for a
//! successor, a spare (a suspended worker) goes first, or else one old worker. Room that is about to
//! be freed is waited for.

use std::time::Instant;

use super::{
    Scaler,
    launch::{DrainReason, Launch, LaunchPhase},
    versions::Verdict,
};
use crate::protocol::ids::LaunchId;

/// One in this many serving workers is replaced at a time. A larger share would finish sooner, but
/// pay for more workers twice.
const REPLACE_ONE_IN: u32 = 4;

impl Scaler {
    /// Finishes the replacements that are done, and begins at most one more for each group.
    pub(super) fn replace_outdated(&mut self, now: Instant) {
        self.finish_replacements(now);
        for group in 0..self.groups.len() {
            if !self.groups[group].versions.is_blocked() {
                self.begin_replacement(Some(group), now);
            }
        }
        let removed_groups = None;
        self.begin_replacement(removed_groups, now);
    }

    /// Begins to replace one outdated worker of a group, or with `None` one whose group has left
    /// the config.
    fn begin_replacement(&mut self, old_group: Option<usize>, now: Instant) {
        let Some(old_id) = self.next_to_replace(old_group) else {
            return;
        };
        let why = "its definition is outdated";
        // If the old worker's group has left the config, the cheapest group takes over.
        let Some(group) = old_group.or_else(|| self.group_to_take_over()) else {
            self.release(&old_id, DrainReason::Unwanted, why, now);
            return;
        };
        let serving = self.count(|launch| {
            launch.phase == LaunchPhase::Serving
                && (launch.group == old_group || launch.group == Some(group))
        });
        let max_at_once = (serving / REPLACE_ONE_IN).max(1);
        if self.count_in_group(group, |launch| launch.replaces.is_some()) >= max_at_once {
            return;
        }

        let why_start = format!("to replace {old_id}, since {why}");
        if let Some(new_id) = self.start_workers(group, 1, &why_start, now) {
            if let Some(successor) = self.launches.get_mut(&new_id) {
                successor.replaces = Some(old_id);
            }
        } else if self.lacks_room_for_good(group, now) {
            if let Some(spare_id) = self.spare_in_the_way(group) {
                let why = format!("the successor of {old_id} needs its room");
                self.release(&spare_id, DrainReason::Unwanted, &why, now);
            } else {
                let why = format!("{why}, and there is no room for its successor beside it");
                self.release(&old_id, DrainReason::Unwanted, &why, now);
            }
        }
    }

    /// Returns the group that replaces the workers of a group that has left the config.
    fn group_to_take_over(&self) -> Option<usize> {
        self.cheapest_group(|group| !self.groups[group].versions.is_blocked())
            .or_else(|| self.cheapest_group(|_| true))
    }

    /// Returns whether a group that could not start a successor has to make room for one, because
    /// waiting would not help.
    fn lacks_room_for_good(&self, group: usize, now: Instant) -> bool {
        let state = &self.groups[group];
        let awaits_gpus = state.gpu_room.workers == 0 && state.gpu_room.may_grow;
        state.backoff.is_none()
            && !state.versions.is_blocked()
            && !awaits_gpus
            && !self.awaits_baseline(group, now)
            && self.is_pool_settled(now)
    }

    /// Returns a spare whose release would make room for a worker of the group.
    fn spare_in_the_way(&self, group: usize) -> Option<LaunchId> {
        let state = &self.groups[group];
        let is_only_endpoint_full = self.remaining_limits().max_workers == 0
            && state.gpu_room.workers > 0
            && self.count_in_group(group, |_| true) < state.config.max_workers;
        self.launches
            .iter()
            .filter(|(_, launch)| launch.phase == LaunchPhase::Spare)
            .filter(|(_, spare)| spare.group == Some(group) || is_only_endpoint_full)
            .max_by_key(|(_, spare)| spare.is_outdated)
            .map(|(id, _)| id.clone())
    }

    /// Returns an outdated, serving worker of a group that has no successor yet.
    fn next_to_replace(&self, group: Option<usize>) -> Option<LaunchId> {
        let has_successor = |id: &LaunchId| {
            self.launches
                .values()
                .any(|launch| launch.replaces.as_ref() == Some(id))
        };
        self.launches
            .iter()
            .filter(|(_, launch)| launch.is_outdated && launch.phase == LaunchPhase::Serving)
            .filter(|(_, launch)| launch.group == group)
            .find(|(id, _)| !has_successor(id))
            .map(|(id, _)| id.clone())
    }

    /// Returns whether no launch is starting or leaving, and every new worker can take over.
    fn is_pool_settled(&self, now: Instant) -> bool {
        self.launches.values().all(|launch| match launch.phase {
            LaunchPhase::Serving => launch.is_outdated || self.can_take_over(launch, now),
            phase => phase == LaunchPhase::Spare || self.is_stranded(launch),
        })
    }

    /// Returns whether an up-to-date worker has shown that it works. During a rollout, the verdict
    /// on its definition must also still be good.
    fn can_take_over(&self, launch: &Launch, now: Instant) -> bool {
        let proof = launch
            .group
            .and_then(|group| self.groups[group].versions.proof.as_ref());
        match proof {
            Some(proof) => {
                !launch.has_yet_to_pass && launch.is_healthy() && proof.verdict == Verdict::Pass
            }
            None => launch.is_seen_to_work(now),
        }
    }

    /// Releases each old worker whose successor can take over, unless the successor's group is
    /// backing off after a failure. A pair is also dissolved once either of the two is on its way
    /// out, or the old one is up to date again.
    fn finish_replacements(&mut self, now: Instant) {
        let pairs: Vec<_> = self
            .launches
            .iter()
            .filter_map(|(new_id, launch)| Some((new_id.clone(), launch.replaces.clone()?)))
            .collect();
        for (new_id, old_id) in pairs {
            let is_to_be_replaced = |old: &Launch| old.is_active() && old.is_outdated;
            let old_is_active = self.launches.get(&old_id).is_some_and(is_to_be_replaced);
            let can_take_over = self.launches.get(&new_id).is_some_and(|successor| {
                let group_is_healthy = successor
                    .group
                    .is_some_and(|group| self.groups[group].backoff.is_none());
                group_is_healthy && successor.is_active() && self.can_take_over(successor, now)
            });
            if let Some(successor) = self.launches.get_mut(&new_id)
                && (can_take_over || !old_is_active || !successor.is_active())
            {
                successor.replaces = None;
            }
            if can_take_over && old_is_active {
                let why = format!("{new_id} has replaced it");
                self.release(&old_id, DrainReason::Unwanted, &why, now);
            }
        }
    }
}

//! Rolling updates: replaces the workers whose group's definition has changed (the *outdated*
//! ones). A *group* is a kind of worker that the scaler can start, and a *launch* is one worker
//! that it has ordered.
//!
//! Up to a quarter of the serving workers are replaced at a time, and at least one. The update
//! releases an old worker after its successor has proved itself, by being ready for 10 s without
//! failing every request. If the bounds leave no room for a successor, one old worker goes first. A
//! new definition whose workers never prove themselves halts the update.

use std::time::Instant;

use super::{
    Scaler,
    launch::{DrainReason, Launch, LaunchPhase},
};
use crate::protocol::ids::LaunchId;

/// One in this many serving workers is replaced at a time. A larger share would finish sooner, but
/// pay for more workers twice.
const REPLACE_ONE_IN: u32 = 4;

impl Scaler {
    /// Finishes the replacements that are done, and begins at most one more.
    pub(super) fn replace_outdated(&mut self, now: Instant) {
        self.finish_replacements(now);
        let Some((old_id, old_group)) = self.next_to_replace() else {
            return;
        };
        let why = "its definition is outdated";
        // If the old worker's group has left the config, the cheapest group takes over.
        let Some(group) = old_group.or_else(|| self.cheapest_group(|_| true)) else {
            self.release(&old_id, DrainReason::Unwanted, why, now);
            return;
        };
        let serving = self.count(|launch| launch.phase == LaunchPhase::Serving);
        let max_at_once = (serving / REPLACE_ONE_IN).max(1);
        if self.count(|launch| launch.replaces.is_some()) >= max_at_once {
            return;
        }

        let why_start = format!("to replace {old_id}, since {why}");
        if let Some(new_id) = self.start_workers(group, 1, &why_start, now) {
            if let Some(successor) = self.launches.get_mut(&new_id) {
                successor.replaces = Some(old_id);
            }
        } else if self.groups[group].backoff.is_none() && self.is_pool_settled(now) {
            let why = format!("{why}, and there is no room for its successor beside it");
            self.release(&old_id, DrainReason::Unwanted, &why, now);
        }
    }

    /// Returns the id and group of an outdated, serving worker that has no successor yet.
    fn next_to_replace(&self) -> Option<(LaunchId, Option<usize>)> {
        let has_successor = |id: &LaunchId| {
            self.launches
                .values()
                .any(|launch| launch.replaces.as_ref() == Some(id))
        };
        self.launches
            .iter()
            .filter(|(_, launch)| launch.is_outdated && launch.phase == LaunchPhase::Serving)
            .find(|(id, _)| !has_successor(id))
            .map(|(id, launch)| (id.clone(), launch.group))
    }

    /// Returns whether no launch is starting or leaving, and every new worker has proved itself.
    fn is_pool_settled(&self, now: Instant) -> bool {
        self.launches.values().all(|launch| match launch.phase {
            LaunchPhase::Serving => launch.is_outdated || launch.is_proven(now),
            phase => phase == LaunchPhase::Spare,
        })
    }

    /// Releases each old worker whose successor has proved itself, unless the successor's group is
    /// backing off after a failure. A pair is also dissolved once either of the two is on its way
    /// out.
    fn finish_replacements(&mut self, now: Instant) {
        let pairs: Vec<_> = self
            .launches
            .iter()
            .filter_map(|(new_id, launch)| Some((new_id.clone(), launch.replaces.clone()?)))
            .collect();
        for (new_id, old_id) in pairs {
            let old_is_active = self.launches.get(&old_id).is_some_and(Launch::is_active);
            let Some(successor) = self.launches.get_mut(&new_id) else {
                continue;
            };
            let group_is_healthy = successor
                .group
                .is_some_and(|group| self.groups[group].backoff.is_none());
            let can_take_over = group_is_healthy && successor.is_proven(now);
            if can_take_over || !old_is_active || !successor.is_active() {
                successor.replaces = None;
            }
            if can_take_over && old_is_active {
                let why = format!("{new_id} has replaced it");
                self.release(&old_id, DrainReason::Unwanted, &why, now);
            }
        }
    }
}

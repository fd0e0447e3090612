//! Halts the rollout of a definition that fails, brings the previous definition back, and ends a
//! halt again.
//!
//! A *group* is a kind of worker that the scaler can start, its *definition* is what its workers
//! run, and a *launch* is one worker that the scaler has ordered.

use std::{sync::Arc, time::Instant};

use crate::{
    protocol::{ids::LaunchId, scaling::RolloutAction},
    scaling::{
        Scaler,
        group::{FailureKind, LONGEST_PAUSE, STABLE_AFTER},
        launch::{DrainReason, Launch, LaunchPhase},
        versions::Halt,
    },
};

/// How many starts a provider must fail to make for a rollout to halt. A cloud may be sold out for
/// a moment.
const MAX_FAILED_STARTS: u32 = 3;
/// One crash is tolerated for this many workers of the definition that have served for a minute. In
/// a large pool, some machine is always lost.
const STABLE_WORKERS_PER_CRASH: u32 = 4;
const DEFINITION_HAS_FAILED: &str = "its definition has failed";

impl Scaler {
    /// Carries out an operator's decision about the rollout of a group's configured definition. It
    /// is ignored if that definition no longer has this `revision`.
    pub fn decide_rollout(
        &mut self,
        group_name: &str,
        revision: &str,
        action: RolloutAction,
        now: Instant,
    ) {
        let Some(group) = self.groups.iter().position(|group| {
            *group.config.name == *group_name && *group.versions.configured.revision == *revision
        }) else {
            return;
        };
        match action {
            RolloutAction::Retry => self.lift_halt(group, "an operator has asked for it", now),
            RolloutAction::Accept => self.accept(group, now),
        }
    }

    /// Waives the comparison of the group's new definition with the old. It is still halted if it
    /// cannot start or crashes, unless it has already replaced every old worker.
    fn accept(&mut self, group: usize, now: Instant) {
        let why = "an operator accepts it";
        let versions = &self.groups[group].versions;
        let has_passed = match &versions.proof {
            Some(proof) => proof.has_passed(),
            None if versions.is_halted() => false,
            None => return,
        };
        if has_passed && !self.has_workers_to_replace(group) {
            self.complete_rollout(group, why, now);
            return;
        }
        self.lift_halt(group, why, now);
        let versions = &mut self.groups[group].versions;
        versions.record.accepted = Some(versions.configured.revision.clone());
    }

    /// Takes note that a provider's own template for a group has changed, and now has this digest.
    pub(in crate::scaling) fn observe_template(
        &mut self,
        group: usize,
        digest: &Arc<str>,
        now: Instant,
    ) {
        let versions = &mut self.groups[group].versions;
        if versions.template.as_ref() != Some(digest) {
            versions.template = Some(digest.clone());
            versions.proof = None;
            versions.record.accepted = None;
            self.lift_halt(group, "its template has changed again", now);
        }
    }

    /// Counts the failure of a launch of a group's new definition, and halts the rollout if that
    /// was one too many.
    pub(in crate::scaling) fn count_failure_in_rollout(
        &mut self,
        group: usize,
        id: &LaunchId,
        kind: FailureKind,
        why: &str,
        now: Instant,
    ) {
        let stable_workers = self.count(|launch| {
            launch.current_group() == Some(group)
                && launch.phase == LaunchPhase::Serving
                && now - launch.phase_since >= STABLE_AFTER
        });
        // An added group that cannot start just backs off, unless it has a removed one to replace.
        let is_added = self.is_added_beside_others(group)
            && self.count(|launch| launch.group.is_none() && launch.is_active()) == 0;
        let Some(proof) = &mut self.groups[group].versions.proof else {
            return;
        };
        let is_too_many = match kind {
            FailureKind::Crash if proof.is_ejected_but_works(id) => false,
            FailureKind::Crash => {
                proof.crashes += 1;
                let was_ready = proof.serving_since.is_some();
                proof.crashes * STABLE_WORKERS_PER_CRASH > stable_workers
                    && (was_ready || !is_added)
            }
            // Once a worker has passed, the definition is known to start.
            FailureKind::NotStarted if is_added || proof.has_passed() => false,
            FailureKind::NotStarted => {
                proof.failed_starts += 1;
                proof.last_start_error = Some(format!("{id} failed: {why}"));
                proof.failed_starts >= MAX_FAILED_STARTS
            }
        };
        if is_too_many {
            self.halt(group, format!("{id} failed: {why}"), now);
        }
    }

    /// Halts a rollout whose failed start cannot be cleaned up. The group starts no other worker
    /// until it has been, so [`MAX_FAILED_STARTS`] would never be reached.
    pub(super) fn halt_if_start_is_stuck(&mut self, group: usize, now: Instant) {
        let is_stuck = |launch: &Launch| {
            launch.current_group() == Some(group) && launch.has_failed && launch.is_stop_failing()
        };
        if let Some(proof) = &self.groups[group].versions.proof
            && !proof.has_passed()
            && let Some(reason) = &proof.last_start_error
            && self.count(is_stuck) > 0
        {
            self.halt(group, reason.clone(), now);
        }
    }

    /// Stops the group's rollout, and goes back to its previous definition if that is known.
    ///
    /// The failed definition's workers are released at once, unless they complete requests and most
    /// of the pool would go with them. Those are replaced as any outdated workers are.
    pub(super) fn halt(&mut self, group: usize, reason: String, now: Instant) {
        let failed_launches = self.new_side(group);
        let is_serving = |launch: &Launch| launch.phase == LaunchPhase::Serving;
        let all_serving = self.count(is_serving);
        let new_serving =
            self.count(|launch| is_serving(launch) && launch.current_group() == Some(group));
        let has_old_workers = self.has_others_to_serve(group);

        let state = &mut self.groups[group];
        let name = state.config.name.clone();
        let versions = &mut state.versions;
        if versions.record.proven.is_none() {
            versions.previous = None;
        }
        // With nothing to go back to or to protect, the group just backs off.
        if versions.previous.is_none() && !has_old_workers {
            return;
        }
        let Some(proof) = versions.proof.take() else {
            return;
        };
        versions.record.accepted = None;
        versions.record.halt = Some(Halt {
            revision: versions.configured.revision.clone(),
            template: versions.template.clone(),
            reason: reason.clone(),
            last_output: None,
        });
        let text = format!("halting the rollout of group {name}'s new definition: {reason}");
        self.log_warning(text, now);

        let is_useless = proof.evidence.total.has_completed_none();
        let can_do_without = is_useless || 2 * new_serving <= all_serving;
        for id in &failed_launches {
            let Some(launch) = self.launches.get(id) else {
                continue;
            };
            let must_go = match launch.phase {
                LaunchPhase::Serving => can_do_without || launch.replaces.is_some(),
                LaunchPhase::Starting(_) | LaunchPhase::Spare => true,
                LaunchPhase::Draining(reason) => reason != DrainReason::Unwanted,
                LaunchPhase::Suspending | LaunchPhase::Stopping => false,
            };
            if must_go {
                self.release(id, DrainReason::Unwanted, DEFINITION_HAS_FAILED, now);
            }
        }
        self.use_definition(group);
    }

    /// Releases the adopted workers of a halted definition, if most of the pool is left then. They
    /// were probably draining when the earlier gateway ended, which no record shows.
    pub(super) fn release_adopted_failures(&mut self, group: usize, now: Instant) {
        let Some(halt) = &self.groups[group].versions.record.halt else {
            return;
        };
        // Where a template has failed, the good workers have the same revision as the bad.
        if !self.has_just_adopted(now) || halt.template.is_some() {
            return;
        }
        let failed = self.ids_of(|launch| {
            launch.group == Some(group) && launch.revision == halt.revision && launch.is_active()
        });
        if 2 * failed.len() <= self.count(Launch::is_active) as usize {
            for id in &failed {
                self.release(id, DrainReason::Unwanted, DEFINITION_HAS_FAILED, now);
            }
        }
    }

    /// Ends a halt that no longer protects anything, since the group has no old worker and cannot
    /// get one.
    pub(super) fn lift_pointless_halt(&mut self, group: usize, now: Instant) {
        let state = &self.groups[group];
        // Only a provider's first list shows which adopted workers have an old template.
        if !state.versions.is_halted() || self.has_just_adopted(now) {
            return;
        }
        if state.versions.is_blocked() {
            if !self.has_others_to_serve(group) {
                self.lift_halt(group, "no old worker is left, and none can be started", now);
            }
            return;
        }
        let backoff = state.backoff.as_ref();
        if backoff.is_some_and(|backoff| backoff.pause == LONGEST_PAUSE)
            && self.count_in_group(group, Launch::is_active) == 0
        {
            self.lift_halt(group, "the previous definition keeps failing too", now);
        }
    }

    /// Tells whether the endpoint can be served without the group's new definition, by old workers
    /// or by the groups beside which it was added.
    fn has_others_to_serve(&self, group: usize) -> bool {
        !self.old_side(group).is_empty() || self.is_added_beside_others(group)
    }

    /// Ends the group's halt, if it has one. The next step begins the rollout again.
    fn lift_halt(&mut self, group: usize, why: &str, now: Instant) {
        let state = &mut self.groups[group];
        if state.versions.record.halt.take().is_some() {
            let name = &state.config.name;
            let text = format!("trying the new definition of group {name} again: {why}");
            self.log_info(text, now);
            self.use_definition(group);
        }
    }

    /// Makes the group start workers from the definition that its versions now call for, and works
    /// out which of its launches are outdated by that.
    pub(super) fn use_definition(&mut self, group: usize) {
        let state = &mut self.groups[group];
        state.switch_definition();
        for launch in self.launches.values_mut() {
            if launch.group == Some(group) {
                launch.compare_with(state);
            }
        }
    }
}

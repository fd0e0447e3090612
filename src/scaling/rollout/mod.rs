//! Rollouts: a group's new definition has to prove itself, or the old one is brought back.
//!
//! A *group* is a kind of worker that the scaler can start, its *definition* is what its workers
//! run, and a *launch* is one worker that the scaler has ordered. A worker can pass every probe and
//! still be useless, so being ready is not enough for it to replace another.
//!
//! ```text
//! proven ── the definition changes ──> proving ── it serves well, and no old worker is left ──> proven
//!                                       │   ^
//!                              it fails v   │ another definition, or `usher rollout retry`
//!                                      halted
//! ```
//!
//! While a definition is *proving*, the pool compares its workers with the old ones, and each new
//! worker makes a trial request (`versions` has both checks). A launch *passes* once it has
//! served for 10 s and both checks are good. Only then does `update` release an old worker for it.
//! The definition is *proven* when no old worker is left, and a minute has gone by since a launch
//! passed and since clients' requests bore that out. Until then it can be rolled back, so with no
//! traffic it stays proving.
//!
//! A definition that serves worse, crashes or cannot be started is *halted* (`halt`). The group
//! then starts its workers from the previous definition, so the old workers are up to
//! date again and the new ones are outdated.
//!
//! A group that is added beside others is compared with their workers, since it may replace them as
//! the cheaper one. A group's first definition has nothing to be compared with, and counts as
//! proven once a worker is ready.

mod halt;

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Order, Scaler,
    group::{GroupState, STABLE_AFTER},
    launch::{Launch, LaunchPhase, SEEN_TO_WORK_AFTER},
    versions::{Comparison, Evidence, PoolState, Proof, Verdict, WorkerCheck},
};
use crate::protocol::ids::LaunchId;

/// An endpoint has no traffic if no request is running, and none has finished for this long.
const QUIET_AFTER: Duration = Duration::from_secs(20);
/// How long the last old worker is kept for its trial, if its successor needs its room.
const WAIT_FOR_OLD_TRIAL: Duration = Duration::from_secs(5);
/// While there is traffic, it is kept for up to this long, until [`BASELINE_REQUESTS`] are known.
const WAIT_FOR_BASELINE: Duration = Duration::from_secs(30);
const BASELINE_REQUESTS: f64 = 20.0;

impl Scaler {
    /// Returns the names of the groups whose rollout is under way or halted.
    pub fn groups_with_rollouts(&self) -> Vec<Arc<str>> {
        let groups = self.groups.iter();
        groups
            .filter(|group| group.versions.proof.is_some() || group.versions.is_halted())
            .map(|group| group.config.name.clone())
            .collect()
    }

    /// Gives each rollout the pool's latest evidence.
    pub(super) fn observe_evidence(&mut self, evidence: Vec<Evidence>) {
        for evidence in evidence {
            let groups = self.groups.iter_mut();
            let mut proofs = groups.filter_map(|group| group.versions.proof.as_mut());
            if let Some(proof) = proofs.find(|proof| proof.evidence.id == evidence.id) {
                proof.evidence = evidence;
            }
        }
    }

    /// Begins, judges, completes and halts the groups' rollouts.
    pub(super) fn advance_rollouts(&mut self, now: Instant) {
        for group in 0..self.groups.len() {
            self.confirm_previous(group);
            self.release_adopted_failures(group, now);
            self.lift_pointless_halt(group, now);
            self.begin_rollout_if_due(group, now);
            self.judge_rollout(group, now);
        }
    }

    /// Tells the pool which launches to compare, if that has changed.
    pub(super) fn queue_comparisons(&mut self) {
        let comparisons: Vec<_> = (0..self.groups.len())
            .filter_map(|group| self.comparison(group))
            .collect();
        if self.comparisons.as_ref() != Some(&comparisons) {
            self.orders.push(Order::Compare(comparisons.clone()));
            self.comparisons = Some(comparisons);
        }
    }

    /// Tells whether the group's last old worker has to serve a little longer, to show what its
    /// successor is to be compared with.
    pub(super) fn awaits_baseline(&self, group: usize, now: Instant) -> bool {
        let Some(proof) = &self.groups[group].versions.proof else {
            return false;
        };
        let waited = now - proof.began_at;
        let keys = proof.evidence.keys.values();
        let known_requests: f64 = keys.map(|key| key.earlier.requests).sum();
        // A scaler that has just started cannot know yet whether there is traffic.
        let lacks_requests = known_requests < BASELINE_REQUESTS
            && (self.has_traffic(now) || self.has_just_adopted(now))
            && waited < WAIT_FOR_BASELINE;
        let lacks_trial = proof.evidence.old_trial.is_none() && waited < WAIT_FOR_OLD_TRIAL;
        (lacks_requests || lacks_trial) && self.old_side(group).len() == 1
    }

    fn has_traffic(&self, now: Instant) -> bool {
        self.running > 0
            || self
                .last_finished_at
                .is_some_and(|at| now - at < QUIET_AFTER)
    }

    /// Records the previous definition as proven if the group has no proven one, and a worker of the
    /// previous one is serving. That happens when the config changes while a group's very first
    /// worker is starting. The configured definition then has something to go back to.
    fn confirm_previous(&mut self, group: usize) {
        let versions = &mut self.groups[group].versions;
        if versions.record.proven.is_none()
            && let Some(previous) = &versions.previous
            && self.launches.values().any(|launch| {
                launch.phase == LaunchPhase::Serving
                    && launch.revision == previous.revision
                    && !versions.record.is_added
            })
        {
            versions.record.proven = Some(previous.revision.clone());
        }
    }

    /// Tells whether a group was added beside others that can do its work.
    fn is_added_beside_others(&self, group: usize) -> bool {
        let is_added = |state: &GroupState| state.versions.record.is_added;
        is_added(&self.groups[group]) && !self.groups.iter().all(is_added)
    }

    fn begin_rollout_if_due(&mut self, group: usize, now: Instant) {
        let versions = &self.groups[group].versions;
        if versions.proof.is_some() || versions.is_halted() || versions.is_proven() {
            return;
        }
        let is_first = versions.record.proven.is_none()
            && !self.is_any_serving(&self.old_side(group))
            && !self.is_added_beside_others(group);
        if is_first {
            if self.is_any_serving(&self.new_side(group)) {
                self.groups[group].versions.mark_proven();
            }
            return;
        }

        self.last_proof_id += 1;
        let state = &mut self.groups[group];
        state.versions.proof = Some(Proof::new(self.last_proof_id, now));
        let text = format!(
            "rolling out a new definition of group {}",
            state.config.name
        );
        self.log_info(text, now);
        for launch in self.launches.values_mut() {
            launch.has_yet_to_pass |= launch.current_group() == Some(group);
        }
    }

    /// Updates the verdict on the group's new definition, and acts on it.
    fn judge_rollout(&mut self, group: usize, now: Instant) {
        if self.groups[group].versions.proof.is_none() {
            return;
        }
        let new_side = self.new_side(group);
        let old_side = self.old_side(group);
        let versions = &self.groups[group].versions;
        let is_accepted = versions.is_accepted();
        let pool = PoolState {
            has_traffic: self.has_traffic(now),
            is_new_serving: self.is_any_serving(&new_side),
            is_old_serving: self.is_any_serving(&old_side),
            can_only_roll_back: old_side.is_empty() && versions.previous.is_some(),
        };
        let Some(proof) = &mut self.groups[group].versions.proof else {
            return;
        };
        proof.update_verdict(pool, is_accepted, now);

        if let Verdict::Fail(reason) = proof.verdict.clone() {
            self.halt(group, reason, now);
            return;
        }
        for id in &new_side {
            self.check_new_worker(group, id, now);
        }
        self.halt_if_start_is_stuck(group, now);
        self.complete_rollout_if_due(group, now);
    }

    /// Lets a launch pass if its own check and the verdict on its definition are good, or gives up
    /// on a launch that has failed its check.
    fn check_new_worker(&mut self, group: usize, id: &LaunchId, now: Instant) {
        let is_accepted = self.groups[group].versions.is_accepted();
        let Some(proof) = &mut self.groups[group].versions.proof else {
            return;
        };
        let Some(launch) = self.launches.get_mut(id) else {
            return;
        };
        if launch.phase != LaunchPhase::Serving {
            return;
        }
        let serving_for = now - launch.phase_since;
        let check = if !is_accepted {
            proof.check_worker(id, serving_for)
        } else if launch.only_fails() && serving_for >= SEEN_TO_WORK_AFTER {
            WorkerCheck::Failed("every request on it has failed".into())
        } else {
            proof.check_accepted_worker(id)
        };
        match check {
            WorkerCheck::Failed(why) => {
                let event = launch.drain_as_lost(why, now);
                self.handle_event(id, event, now);
            }
            WorkerCheck::Passed
                if proof.verdict == Verdict::Pass
                    && serving_for >= SEEN_TO_WORK_AFTER
                    && launch.is_healthy() =>
            {
                launch.has_yet_to_pass = false;
                proof.passed_at.get_or_insert(now);
            }
            WorkerCheck::Passed | WorkerCheck::Pending => {}
        }
    }

    /// Completes a rollout that has no old worker left to replace, once a crash loop or failing
    /// requests would have shown. A trial alone is not enough, unless an operator has accepted it.
    fn complete_rollout_if_due(&mut self, group: usize, now: Instant) {
        let versions = &self.groups[group].versions;
        let Some(proof) = &versions.proof else {
            return;
        };
        let has_lasted = |since: Option<Instant>| since.is_some_and(|at| now - at >= STABLE_AFTER);
        if has_lasted(proof.passed_at)
            && (has_lasted(proof.confirmed_at) || versions.is_accepted())
            && !self.has_workers_to_replace(group)
        {
            self.complete_rollout(group, "it has proved itself", now);
        }
    }

    fn has_workers_to_replace(&self, group: usize) -> bool {
        self.count_in_group(group, |launch| launch.is_outdated && launch.is_active()) > 0
    }

    fn complete_rollout(&mut self, group: usize, why: &str, now: Instant) {
        self.groups[group].versions.mark_proven();
        self.use_definition(group);
        let name = &self.groups[group].config.name;
        let text = format!("keeping the new definition of group {name}: {why}");
        self.log_info(text, now);
    }

    fn comparison(&self, group: usize) -> Option<Comparison> {
        let state = &self.groups[group];
        let proof = state.versions.proof.as_ref()?;
        let new = self.new_side(group);
        let old = self.old_side(group);
        Some(Comparison {
            id: proof.evidence.id,
            group: state.config.name.clone(),
            is_side_by_side: self.is_any_serving(&new) && self.is_any_serving(&old),
            new,
            old,
        })
    }

    /// Returns the launches of the definition that the group has in use.
    fn new_side(&self, group: usize) -> BTreeSet<LaunchId> {
        self.ids_of(|launch| launch.current_group() == Some(group))
    }

    /// Returns the active launches that a group's new definition is compared with. They are the
    /// first of these sets that is not empty:
    ///
    /// 1. The group's launches of its proven definition.
    /// 2. Its other outdated launches.
    /// 3. The launches of groups that have left the config.
    /// 4. For an added group, the other groups' launches, except those that have yet to pass.
    fn old_side(&self, group: usize) -> BTreeSet<LaunchId> {
        let record = &self.groups[group].versions.record;
        let is_old = |launch: &Launch| launch.group == Some(group) && launch.is_outdated;
        let sets: [&dyn Fn(&Launch) -> bool; 4] = [
            &|launch| is_old(launch) && record.proven.as_ref() == Some(&launch.revision),
            &is_old,
            &|launch| launch.group.is_none(),
            &|launch| record.is_added && launch.group != Some(group) && !launch.has_yet_to_pass,
        ];
        sets.into_iter()
            .map(|include| self.ids_of(|launch| launch.is_active() && include(launch)))
            .find(|ids| !ids.is_empty())
            .unwrap_or_default()
    }

    fn ids_of(&self, include: impl Fn(&Launch) -> bool) -> BTreeSet<LaunchId> {
        let launches = self.launches.iter();
        launches
            .filter(|(_, launch)| include(launch))
            .map(|(id, _)| id.clone())
            .collect()
    }

    fn is_any_serving(&self, ids: &BTreeSet<LaunchId>) -> bool {
        ids.iter()
            .filter_map(|id| self.launches.get(id))
            .any(|launch| launch.phase == LaunchPhase::Serving)
    }
}

//! Plays the pool's part in a simulated rollout: it tallies the simulated traffic, which is that of
//! one API key, on the new and the old workers, and gives the results of their trials.

use super::machine::Behavior;
use crate::{
    protocol::ids::LaunchId,
    scaling::{Comparison, Evidence, Tally, TrialResult},
};

const SECONDS_PER_TOKEN: f64 = 0.01;

#[derive(Default)]
pub struct EvidenceLog {
    comparisons: Vec<(Comparison, Evidence)>,
    /// The results of the requests on workers that were not on a comparison's new side.
    history: Tally,
}

impl EvidenceLog {
    pub fn set_comparisons(&mut self, comparisons: Vec<Comparison>) {
        let earlier = self.evidence();
        let with_evidence = comparisons.into_iter().map(|comparison| {
            let id = comparison.id;
            let kept = earlier.iter().find(|evidence| evidence.id == id).cloned();
            (
                comparison,
                kept.unwrap_or(Evidence {
                    id,
                    ..Evidence::default()
                }),
            )
        });
        self.comparisons = with_evidence.collect();
    }

    pub fn evidence(&self) -> Vec<Evidence> {
        let comparisons = self.comparisons.iter();
        comparisons.map(|(_, evidence)| evidence.clone()).collect()
    }

    /// Records that a serving worker has finished this many requests, of which `client_error_share`
    /// fail on any worker.
    pub fn record(
        &mut self,
        id: &LaunchId,
        behavior: Behavior,
        requests: f64,
        client_error_share: f64,
    ) {
        let results = results_of(behavior, requests, client_error_share);
        let mut is_new = false;
        for (comparison, evidence) in &mut self.comparisons {
            let key = evidence.keys.entry("app".into()).or_default();
            key.earlier = self.history;
            key.is_active = requests > 0.0;
            if comparison.new.contains(id) {
                is_new = true;
                key.all.new.add(&results, 1.0);
                evidence.total.add(&results, 1.0);
                let launch = evidence.launches.entry(id.clone()).or_default();
                launch.has_completed |= results.completed > 0.0;
                launch.trial = Some(trial_of(behavior));
            } else if comparison.old.contains(id) {
                evidence.old_trial.get_or_insert(trial_of(behavior));
                if comparison.is_side_by_side {
                    key.all.old.add(&results, 1.0);
                }
            }
        }
        if !is_new {
            self.history.add(&results, 1.0);
        }
    }
}

fn results_of(behavior: Behavior, requests: f64, client_error_share: f64) -> Tally {
    let share_served = match behavior {
        Behavior::FailsEveryRequest | Behavior::RejectsEveryRequest => 0.0,
        Behavior::FailsAfterItsTrial | Behavior::OutlastsClients => 0.0,
        Behavior::RejectsSomeRequests => 0.6,
        _ => 1.0,
    };
    let completed = requests * share_served * (1.0 - client_error_share);
    let mut results = Tally {
        requests,
        failed: requests - completed,
        completed,
        ..Tally::default()
    };
    match behavior {
        Behavior::FailsAfterItsTrial => results.faults = requests,
        Behavior::OutlastsClients => results.failed = 0.0,
        Behavior::AnswersNothing => results.empty = completed,
        Behavior::Slow => results.record_time(5.0 * SECONDS_PER_TOKEN, completed),
        _ => results.record_time(SECONDS_PER_TOKEN, completed),
    }
    results
}

fn trial_of(behavior: Behavior) -> TrialResult {
    match behavior {
        Behavior::FailsEveryRequest => TrialResult::Failed("broken".into()),
        Behavior::RejectsEveryRequest => TrialResult::Rejected,
        Behavior::AnswersNothing => TrialResult::Empty,
        _ => TrialResult::Passed,
    }
}

//! The state of one rollout while its new definition proves itself, and the check of each new
//! worker's trial.
//!
//! A *launch* is one worker that the scaler has ordered. A *trial* is a one-token request that a
//! worker sends its own engine. Some engines cannot serve a trial at all, so an old worker makes
//! one too, and shows what to expect.

use std::time::{Duration, Instant};

use super::{
    evidence::{Evidence, TrialResult},
    verdict::{LONGEST_WAIT, Verdict},
};
use crate::protocol::ids::LaunchId;

/// How long a new worker whose trial went wrong waits for an old worker's trial, or for a client's
/// request to show that it works.
const WAIT_FOR_COMPARISON: Duration = Duration::from_secs(10);

/// One attempt to roll a definition out.
#[derive(Debug)]
pub struct Proof {
    pub began_at: Instant,
    /// The pool's latest evidence. Its id is that of this attempt.
    pub evidence: Evidence,
    pub verdict: Verdict,
    /// When the definition's first worker was ready.
    pub serving_since: Option<Instant>,
    /// When the definition's first worker passed.
    pub passed_at: Option<Instant>,
    /// How many of the definition's workers have crashed or never become ready.
    pub crashes: u32,
    /// How many of the definition's starts its provider has failed to make.
    pub refusals: u32,
    /// Why the latest of those starts failed.
    pub last_refusal: Option<String>,
}

/// What a new worker's trial and its own requests show.
#[derive(Debug, PartialEq, Eq)]
pub enum WorkerCheck {
    Pending,
    Passed,
    /// The worker does not work. The value says why.
    Failed(String),
}

impl Proof {
    pub fn new(id: u64, now: Instant) -> Self {
        Self {
            began_at: now,
            evidence: Evidence {
                id,
                ..Evidence::default()
            },
            verdict: Verdict::Wait("none of its workers is ready yet".into()),
            serving_since: None,
            passed_at: None,
            crashes: 0,
            refusals: 0,
            last_refusal: None,
        }
    }

    pub fn has_passed(&self) -> bool {
        self.passed_at.is_some()
    }

    /// Checks a new worker that has been serving for the given time.
    pub fn check_worker(&self, id: &LaunchId, serving_for: Duration) -> WorkerCheck {
        let Some(launch) = self.evidence.launches.get(id) else {
            return WorkerCheck::Pending;
        };
        // Clients' requests say more than a trial does, unless the worker has since been ejected.
        if launch.has_completed && !launch.is_ejected {
            return WorkerCheck::Passed;
        }
        let Some(trial) = &launch.trial else {
            return WorkerCheck::Pending;
        };
        if let Some(why) = self.worse_than_old(trial) {
            return WorkerCheck::Failed(why);
        }
        if self.evidence.old_trial.is_some() {
            return WorkerCheck::Passed;
        }

        // No old worker has shown what to expect of a trial, and one may yet.
        let total = &self.evidence.total;
        let fails_every_request = total.failed > 0.0 && total.completed == 0.0;
        match trial {
            TrialResult::Passed => WorkerCheck::Passed,
            _ if serving_for < WAIT_FOR_COMPARISON => WorkerCheck::Pending,
            TrialResult::Empty => WorkerCheck::Passed,
            TrialResult::Failed(_) => WorkerCheck::Failed(describe(trial)),
            TrialResult::Rejected if fails_every_request => WorkerCheck::Failed(describe(trial)),
            TrialResult::Rejected if serving_for < LONGEST_WAIT => WorkerCheck::Pending,
            TrialResult::Rejected => WorkerCheck::Passed,
        }
    }

    /// Tells whether any new worker's trial went worse than the old worker's.
    pub fn has_failed_a_trial(&self) -> bool {
        let launches = self.evidence.launches.values();
        launches
            .filter_map(|launch| launch.trial.as_ref())
            .any(|trial| self.worse_than_old(trial).is_some())
    }

    /// Tells whether a worker is out of routing only because clients' requests failed on it. One
    /// key can bring that about, so it does not count as a crash.
    pub fn is_ejected_but_works(&self, id: &LaunchId) -> bool {
        let launch = self.evidence.launches.get(id);
        launch.is_some_and(|launch| launch.is_ejected && launch.trial == Some(TrialResult::Passed))
    }

    /// Describes a new worker's trial if it went worse than the old worker's.
    fn worse_than_old(&self, trial: &TrialResult) -> Option<String> {
        let is_worse = match self.evidence.old_trial.as_ref()? {
            TrialResult::Passed => *trial != TrialResult::Passed,
            TrialResult::Empty => matches!(trial, TrialResult::Failed(_)),
            TrialResult::Rejected | TrialResult::Failed(_) => false,
        };
        is_worse.then(|| describe(trial))
    }
}

fn describe(trial: &TrialResult) -> String {
    match trial {
        TrialResult::Passed => "it passed a trial request".into(),
        TrialResult::Empty => "its answer to a trial request was empty".into(),
        TrialResult::Rejected => "it rejected a trial request as invalid".into(),
        TrialResult::Failed(error) => format!("a trial request failed on it: {error}"),
    }
}

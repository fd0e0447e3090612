//! The state of one rollout while its new definition proves itself, and the check of each new
//! worker's trial.
//!
//! A *launch* is one worker that the scaler has ordered. A *trial* is a one-token request that a
//! worker sends its own engine. Some engines cannot serve a trial at all, so an old worker makes
//! one too, and shows what to expect.

use std::time::{Duration, Instant};

use super::{
    evidence::{Evidence, TrialResult},
    verdict::{Circumstances, LONGEST_WAIT, Verdict, judge},
};
use crate::protocol::ids::LaunchId;

/// How long a new worker whose trial went wrong waits for an old worker's trial, or for a client's
/// request to show that it works.
const WAIT_FOR_COMPARISON: Duration = Duration::from_secs(10);
/// The fewest requests that must have gone wrong for an undecided definition to be rolled back. One
/// or two may be a client's slips.
const MIN_BAD_REQUESTS_TO_ROLL_BACK: f64 = 3.0;

/// What the scaler knows of the pool when it updates a verdict.
#[derive(Debug, Clone, Copy)]
pub struct PoolState {
    pub has_traffic: bool,
    pub is_new_serving: bool,
    pub is_old_serving: bool,
    /// Whether no old worker is starting or serving, but the previous definition is known.
    pub can_only_roll_back: bool,
}

/// One attempt to roll a definition out.
#[derive(Debug)]
pub struct Proof {
    pub began_at: Instant,
    /// The pool's latest evidence. Its id is that of this attempt.
    pub evidence: Evidence,
    pub verdict: Verdict,
    /// When the definition's first worker was ready. If it passed before any client's request, this
    /// is when the first of those finished.
    pub serving_since: Option<Instant>,
    /// When the definition's first worker passed.
    pub passed_at: Option<Instant>,
    /// When the verdict was first good with a client's request completed, and not just a trial.
    pub confirmed_at: Option<Instant>,
    has_had_requests: bool,
    /// How many of the definition's workers have crashed or never become ready.
    pub crashes: u32,
    /// How many of the definition's starts its provider has failed to make.
    pub failed_starts: u32,
    /// Why the latest of those starts failed.
    pub last_start_error: Option<String>,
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
            confirmed_at: None,
            has_had_requests: false,
            crashes: 0,
            failed_starts: 0,
            last_start_error: None,
        }
    }

    pub fn has_passed(&self) -> bool {
        self.passed_at.is_some()
    }

    /// Judges the latest evidence. `is_accepted` says that an operator has waived the comparison.
    pub fn update_verdict(&mut self, pool: PoolState, is_accepted: bool, now: Instant) {
        let total = self.evidence.total;
        if total.requests > 0.0 && !self.has_had_requests {
            self.has_had_requests = true;
            if self.has_passed() {
                self.serving_since = Some(now);
            }
        }
        if pool.is_new_serving {
            self.serving_since.get_or_insert(now);
        }
        let Some(since) = self.serving_since else {
            return;
        };
        if is_accepted {
            self.verdict = Verdict::Pass;
            return;
        }

        let circumstances = Circumstances {
            serving_for: now - since,
            has_traffic: pool.has_traffic,
            is_old_serving: pool.is_old_serving,
            has_failed_a_trial: self.has_failed_a_trial(),
        };
        // With the old workers gone, the traffic may change. So a definition that has passed on
        // clients' requests is stopped only by a failure, and not by a new doubt.
        let ignores_doubts = self.has_passed()
            && self.confirmed_at.is_some()
            && !pool.is_old_serving
            && !matches!(self.verdict, Verdict::Undecided(_));
        let can_roll_back = pool.can_only_roll_back
            && total.requests - total.completed >= MIN_BAD_REQUESTS_TO_ROLL_BACK;
        self.verdict = match judge(&self.evidence, circumstances) {
            Verdict::Wait(_) | Verdict::Undecided(_) if ignores_doubts => Verdict::Pass,
            Verdict::Undecided(why) if can_roll_back => Verdict::Fail(why),
            verdict => verdict,
        };
        if self.verdict == Verdict::Pass && total.completed > 0.0 {
            self.confirmed_at.get_or_insert(now);
        }
    }

    /// Checks a new worker of a definition that an operator has accepted. Its trial may be rejected
    /// or empty, but must not fail where an old worker's did not.
    pub fn check_accepted_worker(&self, id: &LaunchId) -> WorkerCheck {
        match self.evidence.launches.get(id) {
            Some(launch) if launch.has_completed => WorkerCheck::Passed,
            launch => match launch.and_then(|launch| launch.trial.as_ref()) {
                None => WorkerCheck::Pending,
                Some(trial @ TrialResult::Failed(_)) => {
                    let why = self.worse_than_old(trial);
                    why.map_or(WorkerCheck::Passed, WorkerCheck::Failed)
                }
                Some(_) => WorkerCheck::Passed,
            },
        }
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
    fn has_failed_a_trial(&self) -> bool {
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

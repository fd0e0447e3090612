//! Tests of silent sidecars, ejection (taking a faulty worker out of routing) and trials (the
//! one-token requests by which it gets back in).
//!
//! `TestPool::new` takes the policy, each worker's slots (`None` for no limit) and the workers'
//! prices.

use super::*;
use crate::protocol::{control::TRIAL, status::WorkerState};

impl TestPool {
    fn with_three_workers() -> Self {
        Self::new(Policy::Balanced, None, &[1.0; 3])
    }

    /// Runs a request of 100 tokens on a worker without routing it. It ends after `seconds`.
    fn run_on(&mut self, worker: usize, issuer: &str, outcome: Outcome, seconds: f64) {
        let ticket = self.new_ticket();
        let entry = JournalEntry {
            issuer: issuer.into(),
            proxied: true,
            ..journal_entry(ticket, 100)
        };
        self.admit(worker, entry);
        self.advance(seconds);
        self.finish(Routed { worker, ticket }, outcome, 100);
        self.advance(0.0);
    }

    /// Runs a client's request on each of the `workers` in turn, for several `rounds`.
    fn run_rounds(&mut self, rounds: usize, workers: &[usize], outcome: Outcome, seconds: f64) {
        for _ in 0..rounds {
            for &worker in workers {
                self.run_on(worker, "gateway", outcome, seconds);
            }
        }
    }

    /// Returns the first letter of each worker's state: ready, unhealthy or draining.
    pub(super) fn states(&self) -> String {
        self.statuses()
            .iter()
            .map(|status| &status.condition.state.name()[..1])
            .collect()
    }

    /// Advances the clock until the pool asks a worker for a trial, and returns the seconds taken.
    fn advance_to_trial(&mut self, worker: usize) -> usize {
        for seconds in 1..100 {
            self.advance(1.0);
            let feedback = self.pool.feedback_for(&self.sidecars[worker].id, self.now);
            if feedback.unwrap().wants_trial {
                return seconds;
            }
        }
        unreachable!("the pool never asked for a trial");
    }
}

#[test]
fn a_silent_sidecar_gets_no_tickets_keeps_its_load_and_returns_by_itself() {
    let mut test = TestPool::new(Policy::Balanced, None, &[1.0]);
    let request = test.route(100).unwrap();
    test.start(request, 100);
    test.advance(0.0);
    let id = test.sidecars[0].id.clone();

    // The default `report_timeout` is 4 s, and a silent sidecar is to be removed 60 s after that.
    assert_eq!(test.pool.tick(test.now + Duration::from_secs(3)), []);
    assert_eq!(
        test.pool.tick(test.now + Duration::from_secs(4)),
        [SidecarSilence::Began(id.clone())]
    );
    assert_eq!(test.route(1), None);
    assert_eq!(test.loads(), [1]);
    assert_eq!(test.statuses()[0].condition.state, WorkerState::Unhealthy);
    assert_eq!(
        test.pool.tick(test.now + Duration::from_secs(64)),
        [SidecarSilence::LastedTooLong(id)]
    );

    test.advance(65.0);
    assert!(test.route(1).is_some());
}

#[test]
fn only_the_workers_own_faults_count_against_it() {
    let mut test = TestPool::with_three_workers();
    for outcome in [Outcome::Invalid, Outcome::Cancelled, Outcome::Refused] {
        test.run_rounds(50, &[0], outcome, 0.0);
    }
    test.run_rounds(4, &[0], Outcome::Failed, 0.0);
    assert_eq!(test.states(), "rrr");
    test.run_rounds(1, &[0], Outcome::Failed, 0.0);
    assert_eq!(test.states(), "urr");
    let reason = &test.statuses()[0].condition.reason;
    assert!(reason.starts_with("ejected for failing requests"));
}

#[test]
fn a_worker_that_fails_most_requests_is_ejected_without_five_in_a_row() {
    let mut test = TestPool::with_three_workers();
    for _ in 0..8 {
        test.run_rounds(1, &[0], Outcome::Completed, 1.0);
        test.run_rounds(2, &[0], Outcome::Failed, 0.0);
    }
    assert_eq!(test.states(), "urr");
}

#[test]
fn a_fault_that_all_share_ejects_none_and_the_last_worker_always_stays() {
    let mut test = TestPool::with_three_workers();
    test.run_rounds(50, &[0, 1, 2], Outcome::Failed, 0.0);
    assert_eq!(test.states(), "rrr");
    // A hang is the exception: it always counts as one worker's own.
    test.run_rounds(1, &[0, 1, 2], Outcome::Stalled, 0.0);
    assert_eq!(test.states(), "uur");
    test.set_drained(2, true);
    test.advance(0.1);
    assert_eq!(test.states(), "rrd");
}

#[test]
fn trials_back_off_and_passing_one_does_not_reset_the_backoff() {
    let mut test = TestPool::with_three_workers();
    test.run_rounds(1, &[0], Outcome::Stalled, 0.0);
    for backoff in [1, 2, 4, 8, 16, 28, 28] {
        assert_eq!(test.advance_to_trial(0), backoff);
        test.run_on(0, TRIAL, Outcome::Failed, 0.0);
    }
    test.run_rounds(1, &[0], Outcome::Completed, 1.0);
    assert_eq!(
        test.states(),
        "urr",
        "an old request that ends well is no trial"
    );

    for (seconds_in_service, backoff) in [(5.0, 28), (60.0, 1)] {
        test.run_on(0, TRIAL, Outcome::Completed, 0.0);
        assert_eq!(test.states(), "rrr");
        test.run_rounds(1, &[0], Outcome::Stalled, seconds_in_service);
        assert_eq!(test.advance_to_trial(0), backoff);
    }
}

#[test]
fn a_worker_is_ejected_for_becoming_far_slower_and_not_for_being_slow() {
    let mut test = TestPool::with_three_workers();
    test.run_rounds(10, &[0, 1], Outcome::Completed, 1.0);
    test.run_rounds(10, &[2], Outcome::Completed, 20.0);
    test.run_rounds(5, &[0], Outcome::Completed, 3.0);
    test.run_rounds(3, &[1], Outcome::Completed, 10.0);
    assert_eq!(test.states(), "rur");

    // A worker that stays slower ends up in the pool as a slow worker.
    let mut further_ejections = 0;
    loop {
        test.run_on(1, TRIAL, Outcome::Completed, 0.0);
        test.run_rounds(3, &[1], Outcome::Completed, 10.0);
        if test.states() != "rur" {
            break;
        }
        further_ejections += 1;
        assert!(further_ejections < 10);
    }
}

//! Tests of the evidence that a pool gathers for a rollout. Worker 0 is on the old side of the
//! comparison, and worker 1 on the new. A trial is a worker's own one-token request.

use super::*;
use crate::{
    protocol::{control::TRIAL, ids::LaunchId},
    scaling::{Comparison, Evidence, TrialResult},
};

const OLD: usize = 0;
const NEW: usize = 1;

fn launch(worker: usize) -> LaunchId {
    LaunchId::new("group", 7, worker as u32)
}

fn launched_pool() -> TestPool {
    let mut test = TestPool::new(Policy::Balanced, Some(4), &[1.0, 1.0]);
    for (index, sidecar) in test.sidecars.iter().enumerate() {
        test.pool.workers.get_mut(&sidecar.id).unwrap().spec.launch = Some(launch(index));
    }
    test
}

fn compare(test: &mut TestPool, id: u64) {
    test.pool.set_comparisons(vec![Comparison {
        id,
        group: "group".into(),
        new: [launch(NEW)].into(),
        old: [launch(OLD)].into(),
        is_side_by_side: true,
    }]);
}

fn evidence(test: &TestPool) -> Evidence {
    test.pool.snapshot().evidence.remove(0)
}

/// Runs requests with one prompt, one after another, and returns how many went to the new worker.
fn run(test: &mut TestPool, count: u32, flow: Flow, outcome_on_new: Outcome) -> u32 {
    let mut on_new = 0;
    for _ in 0..count {
        let mut request = test.request_with_prefix("conversation");
        request.info.flow = flow;
        let routed = test.try_assign(&request).unwrap();
        let is_new = routed.worker == NEW;
        test.start(routed, 10);
        test.finish(
            routed,
            if is_new {
                outcome_on_new
            } else {
                Outcome::Completed
            },
            10,
        );
        test.advance(0.001);
        on_new += u32::from(is_new);
    }
    on_new
}

#[test]
fn a_conversation_that_is_cached_on_an_old_worker_reaches_the_new_one_too() {
    let mut test = launched_pool();
    test.set_drained(NEW, true);
    run(&mut test, 5, Flow::Proxy, Outcome::Completed);
    test.set_drained(NEW, false);
    compare(&mut test, 1);
    assert_eq!(run(&mut test, 32, Flow::Proxy, Outcome::Completed), 16);
    let key = evidence(&test).keys["app"];
    assert_eq!(
        (key.random.new.completed, key.random.old.completed),
        (16.0, 16.0)
    );
    assert_eq!(key.earlier.completed, 5.0 + 16.0);

    // With nothing in doubt, one request in 16 is still drawn at random.
    run(&mut test, 160, Flow::Proxy, Outcome::Completed);
    let random = evidence(&test).keys["app"].random;
    assert_eq!(random.new.requests + random.old.requests, 32.0 + 10.0);
}

#[test]
fn a_key_that_fares_worse_is_sampled_on_but_its_tickets_never_count_as_random() {
    let mut test = launched_pool();
    compare(&mut test, 1);
    assert_eq!(run(&mut test, 100, Flow::Ticket, Outcome::Invalid), 50);
    let key = evidence(&test).keys["app"];
    assert_eq!((key.all.new.failed, key.all.old.failed), (50.0, 0.0));
    assert_eq!(key.random.new.requests + key.random.old.requests, 0.0);

    compare(&mut test, 1);
    assert_eq!(evidence(&test).total.failed, 50.0);
    compare(&mut test, 2);
    assert_eq!(evidence(&test).total.failed, 0.0);
}

#[test]
fn a_trial_is_asked_for_until_one_passes_or_three_go_wrong() {
    let mut test = launched_pool();
    let wants_trial = |test: &TestPool, worker: usize| {
        let feedback = test.pool.feedback_for(&test.sidecars[worker].id, test.now);
        feedback.unwrap().wants_trial
    };
    assert!(!wants_trial(&test, NEW));
    compare(&mut test, 1);
    for (worker, outcome, attempts) in [(OLD, Outcome::Completed, 1), (NEW, Outcome::Invalid, 3)] {
        for _ in 0..attempts {
            assert!(wants_trial(&test, worker));
            let ticket = test.new_ticket();
            let entry = JournalEntry {
                issuer: TRIAL.into(),
                ..journal_entry(ticket, 1)
            };
            test.admit(worker, entry);
            test.finish(Routed { worker, ticket }, outcome, 1);
            test.advance(0.0);
            assert!(!wants_trial(&test, worker));
            test.advance(1.0);
        }
        assert!(!wants_trial(&test, worker));
    }
    let evidence = evidence(&test);
    assert_eq!(evidence.old_trial, Some(TrialResult::Passed));
    assert_eq!(
        evidence.launches[&launch(NEW)].trial,
        Some(TrialResult::Rejected)
    );
    assert!(evidence.keys.is_empty());
}

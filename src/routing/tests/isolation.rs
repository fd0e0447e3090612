//! Tests that what one API key sends does not change the pool for other keys.
//!
//! `TestPool::new` takes the policy, each worker's slots (`None` for no limit) and the workers'
//! prices.

use super::*;
use crate::{protocol::control::TRIAL, slots::RequestEnd};

impl TestPool {
    /// Runs a key's request of 100 tokens on a worker without routing it. It ends after `seconds`.
    fn run_as(&mut self, key: &str, worker: usize, outcome: Outcome, seconds: f64) {
        let ticket = self.new_ticket();
        let entry = JournalEntry {
            key: key.into(),
            issuer: if key == TRIAL { TRIAL } else { "gateway" }.into(),
            ..journal_entry(ticket, 100)
        };
        self.admit(worker, entry);
        self.advance(seconds);
        let end = RequestEnd {
            error: (outcome != Outcome::Completed).then(|| "no".into()),
            ..outcome.into()
        };
        let counts = Measurement {
            output_tokens: 100,
            ..Measurement::default()
        };
        self.sidecars[worker]
            .journal
            .finish(ticket, end, counts, self.now);
        self.advance(0.0);
    }

    fn repeat_as(&mut self, key: &str, times: usize, workers: &[usize], outcome: Outcome) {
        for _ in 0..times {
            for &worker in workers {
                self.run_as(key, worker, outcome, 0.01);
            }
        }
    }

    /// Asks for as many as `count` tickets without queueing, and returns those that were given.
    fn tickets_for(&mut self, key: &str, count: usize) -> Vec<Routed> {
        let mut ask = |_| {
            let request = self.request(key, 100);
            self.try_assign(&request)
        };
        (0..count).filter_map(&mut ask).collect()
    }

    /// Returns how many of a burst of a key's requests go to a worker.
    fn share_on(&mut self, key: &str, worker: usize) -> usize {
        let tickets = self.tickets_for(key, 12);
        for &ticket in &tickets {
            self.release(ticket);
        }
        tickets
            .iter()
            .filter(|ticket| ticket.worker == worker)
            .count()
    }

    fn queue_calls(&mut self, key: &'static str, count: usize) {
        for _ in 0..count {
            let request = self.request(key, 100);
            self.pool.enqueue(request, key);
        }
    }

    /// Returns the running and the waiting requests that the scaler is told of.
    fn demand(&self) -> (u32, u32) {
        let snapshot = self.pool.snapshot();
        (snapshot.running, snapshot.waiting)
    }
}

#[test]
fn one_keys_errors_keep_only_that_key_from_a_worker() {
    for (policy, outcome) in [
        (Policy::Balanced, Outcome::Failed),
        (Policy::RoundRobin, Outcome::Failed),
        (Policy::Balanced, Outcome::Invalid),
        (Policy::Balanced, Outcome::Refused),
    ] {
        let mut test = TestPool::new(policy, None, &[1.0; 3]);
        assert_eq!(test.share_on("good", 0), 4);
        test.repeat_as("bad", 30, &[0], outcome);
        assert_eq!(test.states(), "rrr");
        assert!(
            test.pool
                .snapshot()
                .workers
                .iter()
                .all(|worker| !worker.only_fails)
        );
        assert_eq!(test.share_on("good", 0), 4, "{policy:?} {outcome:?}");
        assert_eq!(test.share_on("bad", 0), 0, "{policy:?} {outcome:?}");
    }
}

#[test]
fn a_second_keys_failure_ejects_the_worker_although_a_third_fails_everywhere() {
    let mut test = TestPool::new(Policy::Balanced, None, &[1.0; 3]);
    test.repeat_as("first", 1, &[1], Outcome::Completed);
    test.repeat_as("bad", 10, &[0, 1, 2], Outcome::Failed);
    test.repeat_as("first", 5, &[0], Outcome::Failed);
    assert_eq!(test.states(), "rrr");
    test.repeat_as("second", 1, &[0], Outcome::Failed);
    assert_eq!(test.states(), "urr");
}

#[test]
fn a_lone_keys_failures_on_most_workers_count_only_once_another_has_proved_itself() {
    let mut test = TestPool::new(Policy::Balanced, None, &[1.0; 4]);
    test.repeat_as("app", 20, &[3], Outcome::Completed);
    test.repeat_as("app", 20, &[0, 1, 2], Outcome::Failed);
    assert_eq!(test.states(), "rrrr");
    test.repeat_as("app", 8, &[3], Outcome::Completed);
    test.repeat_as("app", 1, &[0, 1, 2], Outcome::Failed);
    assert_eq!(test.states(), "uurr");
}

#[test]
fn a_worker_is_ejected_as_slow_only_if_a_second_key_finds_it_so() {
    let mut test = TestPool::new(Policy::Balanced, None, &[1.0; 2]);
    for _ in 0..10 {
        test.run_as("good", 0, Outcome::Completed, 1.0);
    }
    for _ in 0..12 {
        test.run_as("good", 1, Outcome::Completed, 1.0);
        test.run_as("slow", 0, Outcome::Completed, 8.0);
    }
    assert_eq!(test.states(), "rr");
    test.run_as("good", 0, Outcome::Completed, 8.0);
    assert_eq!(test.states(), "ur");
}

#[test]
fn only_a_key_that_uses_its_tickets_is_demand_for_the_scaler() {
    let mut test = TestPool::new(Policy::Balanced, Some(4), &[1.0]);
    assert_eq!(test.tickets_for("idle", 4).len(), 4);
    test.queue_calls("idle", 20);
    assert_eq!(test.demand(), (0, 0));

    let mut test = TestPool::new(Policy::Balanced, Some(4), &[1.0]);
    for ticket in test.tickets_for("app", 4) {
        test.start(ticket, 100);
    }
    test.advance(0.0);
    test.queue_calls("app", 20);
    assert_eq!(test.demand(), (4, 20));
    test.queue_calls("new", 20);
    assert_eq!(test.demand(), (4, 40));
    test.pool.ticket_use.record_lapse(&"idle".into());
    test.queue_calls("idle", 20);
    assert_eq!(test.demand(), (4, 40));
    for (key, counts_as_one) in [("app", false), ("new", false), ("idle", true)] {
        let calls = [test.request(key, 100), test.request(key, 100)];
        let [first, second] = calls.map(|call| test.pool.demand_id(&call));
        assert_eq!(first == second, counts_as_one);
    }
}

#[test]
fn a_key_that_lets_tickets_lapse_gets_few_while_another_key_is_active() {
    let mut test = TestPool::new(Policy::Balanced, Some(10), &[1.0; 2]);
    for _ in 0..2 {
        assert_eq!(test.tickets_for("idle", 30).len(), 20);
        test.advance(5.0);
    }
    assert_eq!(test.tickets_for("app", 1).len(), 1);
    assert_eq!(test.tickets_for("idle", 30).len(), 2);
    test.queue_calls("idle", 5);
    test.queue_calls("app", 17);
    let served: Vec<_> = std::iter::from_fn(|| test.pool.dispatch(test.now))
        .map(|(key, _)| key)
        .collect();
    assert_eq!(served, ["app"; 17]);
}

#[test]
fn each_sequence_counts_in_the_load_and_in_the_keys_share_of_the_queue() {
    let mut test = TestPool::new(Policy::LeastLoad, Some(1), &[1.0]);
    for (key, sequences) in [("many", 8), ("one", 1)] {
        for _ in 0..9 {
            let mut request = test.request(key, 100);
            request.info.sequences = sequences;
            request.info.flow = Flow::Proxy;
            test.pool.enqueue(request, key);
        }
    }
    let mut served = Vec::new();
    for _ in 0..9 {
        let (key, _) = test.pool.dispatch(test.now).unwrap();
        served.push((key, test.statuses()[0].open_cost));
        test.advance(5.0);
    }
    served.sort_unstable();
    assert_eq!(served[0], ("many", 800));
    assert_eq!(served[1..], [("one", 100); 8]);
}

#[test]
fn short_requests_do_not_make_up_for_tickets_that_lapse() {
    for (run_seconds, has_credit) in [(0.01, false), (3.0, true)] {
        let mut test = TestPool::new(Policy::Balanced, Some(14), &[1.0]);
        let tickets = test.tickets_for("app", 14);
        for &ticket in &tickets[..12] {
            test.start(ticket, 100);
        }
        test.advance(run_seconds);
        for &ticket in &tickets[..12] {
            test.finish(ticket, Outcome::Completed, 100);
        }
        test.advance(5.0);
        test.queue_calls("app", 20);
        assert_eq!(test.pool.waiting_demand() > 0, has_credit);
    }
}

#[test]
fn a_failed_trial_confirms_one_keys_failures() {
    for (outcome, states) in [(Outcome::Failed, "ur"), (Outcome::Completed, "rr")] {
        let mut test = TestPool::new(Policy::Balanced, None, &[1.0; 2]);
        let wants_trial = |test: &TestPool| {
            let feedback = test.pool.feedback_for(&test.sidecars[0].id, test.now);
            feedback.unwrap().wants_trial
        };
        test.repeat_as("other", 1, &[1], Outcome::Completed);
        test.repeat_as("app", 4, &[0], Outcome::Failed);
        assert!(!wants_trial(&test));
        test.repeat_as("app", 1, &[0], Outcome::Failed);
        assert!(wants_trial(&test));
        test.run_as(TRIAL, 0, outcome, 0.01);
        assert_eq!(test.states(), states);
        assert!(!wants_trial(&test));
    }
}

#[test]
fn another_key_keeps_a_failing_worker_in_only_while_it_is_served_there() {
    for (others_worker, states) in [(0, "rr"), (1, "ur")] {
        let mut test = TestPool::new(Policy::Balanced, None, &[1.0; 2]);
        test.repeat_as("other", 1, &[0], Outcome::Completed);
        test.repeat_as("app", 5, &[0], Outcome::Failed);
        test.run_as("other", others_worker, Outcome::Completed, 10.0);
        assert_eq!(test.states(), "rr");
        test.repeat_as("app", 5, &[0], Outcome::Failed);
        assert_eq!(test.states(), states);
    }
}

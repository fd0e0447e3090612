use super::*;
use crate::protocol::status::WorkerState;

#[test]
fn a_silent_sidecar_gets_no_tickets_keeps_its_load_and_returns_by_itself() {
    let mut rig = Rig::new(Policy::Balanced, None, &[1.0]);
    let request = rig.route(100).unwrap();
    rig.start(request, 100);
    rig.pass(0.0);
    let id = rig.sidecars[0].id.clone();

    assert_eq!(rig.pool.tick(rig.now + Duration::from_secs(3)), []);
    assert_eq!(
        rig.pool.tick(rig.now + Duration::from_secs(4)),
        [Silence::Began(id.clone())]
    );
    assert_eq!((rig.route(1), rig.loads()), (None, vec![1]));
    assert_eq!(rig.statuses()[0].condition.state, WorkerState::Unhealthy);
    assert_eq!(
        rig.pool.tick(rig.now + Duration::from_secs(64)),
        [Silence::Lasted(id)]
    );

    rig.pass(65.0);
    assert!(rig.route(1).is_some());
}

impl Rig {
    /// A request of 100 tokens ends on this worker, after `seconds`.
    fn end(&mut self, worker: usize, issuer: &str, outcome: Outcome, seconds: f64) {
        self.tickets += 1;
        let (ticket, key, issuer) = (TicketId(self.tickets), "app".into(), issuer.into());
        let entry = Entry {
            ticket,
            key,
            issuer,
            prompt: 0,
            output: 100,
            bounded: true,
            streamed: false,
            proxied: true,
        };
        self.sidecars[worker].journal.admit(entry, (), self.now);
        self.pass(seconds);
        let counts = Measure {
            output_tokens: 100,
            ..Measure::default()
        };
        self.sidecars[worker]
            .journal
            .finish(ticket, outcome.into(), counts, self.now);
        self.pass(0.0);
    }

    fn repeat(&mut self, times: usize, workers: &[usize], outcome: Outcome, seconds: f64) {
        (0..times)
            .flat_map(|_| workers)
            .for_each(|&worker| self.end(worker, "gateway", outcome, seconds));
    }

    /// The first letter of each worker's state.
    fn states(&self) -> String {
        self.statuses()
            .iter()
            .map(|status| &status.condition.state.name()[..1])
            .collect()
    }

    fn seconds_to_trial(&mut self, worker: usize) -> usize {
        let wants_trial = |_: &usize| {
            self.pass(1.0);
            self.pool
                .standing(&self.sidecars[worker].id, self.now)
                .unwrap()
                .wants_trial
        };
        (1..100).find(wants_trial).unwrap()
    }
}

fn three() -> Rig {
    Rig::new(Policy::Balanced, None, &[1.0; 3])
}

#[test]
fn only_the_workers_own_faults_count_against_it() {
    let mut rig = three();
    for outcome in [Outcome::Invalid, Outcome::Cancelled, Outcome::Refused] {
        rig.repeat(50, &[0], outcome, 0.0);
    }
    rig.repeat(4, &[0], Outcome::Failed, 0.0);
    assert_eq!(rig.states(), "rrr");
    rig.repeat(1, &[0], Outcome::Failed, 0.0);
    assert_eq!(rig.states(), "urr");
    assert!(
        rig.statuses()[0]
            .condition
            .reason
            .starts_with("ejected for failing requests")
    );
}

#[test]
fn a_worker_that_fails_most_requests_goes_although_never_five_in_a_row() {
    let mut rig = three();
    for _ in 0..8 {
        rig.repeat(1, &[0], Outcome::Completed, 1.0);
        rig.repeat(2, &[0], Outcome::Failed, 0.0);
    }
    assert_eq!(rig.states(), "urr");
}

#[test]
fn a_fault_that_all_share_ejects_none_and_no_fault_ejects_the_last() {
    let mut rig = three();
    rig.repeat(50, &[0, 1, 2], Outcome::Failed, 0.0);
    assert_eq!(rig.states(), "rrr");
    rig.repeat(1, &[0, 1, 2], Outcome::Stalled, 0.0);
    assert_eq!(rig.states(), "uur");
    rig.pool.drain(&rig.sidecars[2].id.clone(), true);
    rig.pass(0.1);
    assert_eq!(rig.states(), "rrd");
}

#[test]
fn trials_back_off_and_passing_one_does_not_reset_that() {
    let mut rig = three();
    rig.repeat(1, &[0], Outcome::Stalled, 0.0);
    let pauses = [(); 7].map(|()| {
        (
            rig.seconds_to_trial(0),
            rig.end(0, TRIAL, Outcome::Failed, 0.0),
        )
            .0
    });
    assert_eq!(pauses, [1, 2, 4, 8, 16, 28, 28]);
    rig.repeat(1, &[0], Outcome::Completed, 1.0);
    assert_eq!(
        rig.states(),
        "urr",
        "an old request that ends well is no trial"
    );

    for (stays_in, pause) in [(5.0, 28), (60.0, 1)] {
        rig.end(0, TRIAL, Outcome::Completed, 0.0);
        assert_eq!(rig.states(), "rrr");
        rig.repeat(1, &[0], Outcome::Stalled, stays_in);
        assert_eq!(rig.seconds_to_trial(0), pause);
    }
}

#[test]
fn a_worker_goes_for_being_far_slower_than_it_was_not_for_being_slow() {
    let mut rig = three();
    rig.repeat(10, &[0, 1], Outcome::Completed, 1.0);
    rig.repeat(10, &[2], Outcome::Completed, 20.0);
    rig.repeat(5, &[0], Outcome::Completed, 3.0);
    rig.repeat(3, &[1], Outcome::Completed, 10.0);
    assert_eq!(rig.states(), "rur");

    // If it stays that way, it ends up in the pool as a slow worker.
    let stays_out = |_: &u32| {
        rig.end(1, TRIAL, Outcome::Completed, 0.0);
        rig.repeat(3, &[1], Outcome::Completed, 10.0);
        rig.states() == "rur"
    };
    assert!((0..100).take_while(stays_out).count() < 10);
}

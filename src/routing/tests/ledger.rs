//! Tests that the ledger (the gateway's account of a worker's open requests) stays right whatever
//! becomes of tickets and reports.
//!
//! `TestPool::new` takes the policy, each worker's slots (`None` for no limit) and the workers'
//! prices. A request's *cost*, the number given to `route`, is the most output tokens that it is
//! expected to make.

use std::collections::HashSet;

use proptest::{prelude::*, sample::Index};

use super::*;
use crate::testing::seeded;

#[test]
fn an_unused_ticket_expires_but_running_work_never_does() {
    let mut test = TestPool::new(Policy::Balanced, None, &[1.0]);
    let used = test.route(100).unwrap();
    let _unused = test.route(100).unwrap();
    test.start(used, 100);
    // The default `ticket_hold` is 5 s.
    test.advance(4.9);
    assert_eq!(test.loads(), [2]);
    test.advance(0.1);
    assert_eq!(test.loads(), [1]);
    test.advance(3600.0);
    assert_eq!(test.loads(), [1]);
}

#[test]
fn a_huge_cost_counts_as_a_large_request_and_no_more() {
    let mut test = TestPool::new(Policy::Balanced, None, &[1.0]);
    test.route(1_000_000_000);
    assert_eq!(test.statuses()[0].open_cost, 4096);
}

/// One step of a random history.
#[derive(Debug, Clone)]
enum Event {
    /// A client asks for a ticket with this cost.
    Route(u32),
    /// A client presents one of the unused tickets to its worker.
    Start(Index),
    /// One of the running requests completes.
    Finish(Index),
    /// This worker sends a report, which may arrive at any later time, several times, or never.
    SendReport(usize),
    /// One of the reports that were sent arrives.
    DeliverReport { which: Index, reply_lost: bool },
    /// This many milliseconds pass.
    Tick(u64),
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        any::<u32>().prop_map(Event::Route),
        any::<Index>().prop_map(Event::Start),
        any::<Index>().prop_map(Event::Finish),
        (0..2usize).prop_map(Event::SendReport),
        any::<(Index, bool)>()
            .prop_map(|(which, reply_lost)| Event::DeliverReport { which, reply_lost }),
        (0..1500u64).prop_map(Event::Tick),
    ]
}

/// A pool of two workers, with the true state of every request and report.
struct History {
    test: TestPool,
    routed_count: usize,
    unused: Vec<Routed>,
    running: Vec<Routed>,
    finished_count: usize,
    /// Every report that was sent, with the index of its worker.
    reports: Vec<(usize, Report)>,
    /// The requests that the pool has returned as newly finished.
    known_finished: HashSet<TicketId>,
}

impl History {
    fn new() -> Self {
        Self {
            test: TestPool::new(Policy::Balanced, None, &[1.0, 2.0]),
            routed_count: 0,
            unused: Vec::new(),
            running: Vec::new(),
            finished_count: 0,
            reports: Vec::new(),
            known_finished: HashSet::new(),
        }
    }

    fn apply(&mut self, event: Event) {
        let test = &mut self.test;
        match event {
            Event::Route(cost) => {
                if let Some(request) = test.route(cost) {
                    self.routed_count += 1;
                    self.unused.push(request);
                }
            }
            Event::Start(which) if !self.unused.is_empty() => {
                let request = self.unused.swap_remove(which.index(self.unused.len()));
                test.start(request, 50);
                self.running.push(request);
            }
            Event::Finish(which) if !self.running.is_empty() => {
                let request = self.running.swap_remove(which.index(self.running.len()));
                test.finish(request, Outcome::Completed, 50);
                self.finished_count += 1;
            }
            Event::SendReport(worker) => {
                let report = test.sidecars[worker].next_report(test.now);
                self.reports.push((worker, report));
            }
            Event::DeliverReport { which, reply_lost } if !self.reports.is_empty() => {
                let (worker, report) = which.get(&self.reports);
                let id = &test.sidecars[*worker].id;
                for finished in test.pool.apply_report(id, report, test.now) {
                    let is_new = self.known_finished.insert(finished.ticket);
                    assert!(is_new, "a finished request was counted twice");
                }
                if !reply_lost {
                    test.acknowledge(*worker);
                }
            }
            Event::Tick(millis) => {
                test.now += Duration::from_millis(millis);
                test.pool.tick(test.now);
            }
            Event::Start(_) | Event::Finish(_) | Event::DeliverReport { .. } => {}
        }
    }

    fn total_load(&self) -> usize {
        self.test.loads().iter().sum::<u32>() as usize
    }
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn the_ledger_survives_lost_repeated_and_reordered_reports(
        events in prop::collection::vec(event(), 0..200),
    ) {
        let mut history = History::new();
        for event in events {
            history.apply(event);
            let load = history.total_load();
            let possibly_open = history.routed_count - history.known_finished.len();
            prop_assert_eq!(history.test.pool.open_requests_of("app").tickets as usize, load);
            prop_assert!(load <= possibly_open, "a ticket was counted twice");
        }

        // Once the unused tickets have expired, one new report from each worker gives the truth.
        history.test.advance(5.0);
        prop_assert_eq!(history.total_load(), history.running.len());

        let History { mut test, running, finished_count, reports, .. } = history;
        let started_count = finished_count + running.len();
        for request in running {
            test.finish(request, Outcome::Completed, 50);
        }
        test.advance(0.0);
        for (worker, old_report) in &reports {
            let id = &test.sidecars[*worker].id;
            prop_assert!(test.pool.apply_report(id, old_report, test.now).is_empty());
        }
        let statuses = test.statuses();
        prop_assert!(statuses.iter().all(|status| status.in_flight == 0 && status.open_cost == 0));
        prop_assert_eq!(test.pool.open_requests_of("app"), OpenRequestCounts::default());
        let completed: u64 = statuses.iter().map(|status| status.completed).sum();
        prop_assert_eq!(completed, started_count as u64);
    }
}

use std::collections::HashSet;

use proptest::prelude::*;

use super::*;
use crate::testing::seeded;

#[test]
fn an_unused_ticket_lapses_but_running_work_never_does() {
    let mut rig = Rig::new(Policy::Balanced, None, &[1.0]);
    let (used, _unused) = (rig.route(100).unwrap(), rig.route(100).unwrap());
    rig.start(used, 100);
    rig.pass(4.9);
    assert_eq!(rig.loads(), [2]);
    rig.pass(0.1);
    assert_eq!(rig.loads(), [1]);
    rig.pass(3600.0);
    assert_eq!(rig.loads(), [1]);
}

#[test]
fn a_huge_hint_is_booked_as_a_large_request_and_no_more() {
    let mut rig = Rig::new(Policy::Balanced, None, &[1.0]);
    rig.route(1_000_000_000);
    assert_eq!(rig.statuses()[0].open_cost, 4096);
}

#[derive(Debug, Clone)]
enum Event {
    Route(u32),
    Redeem(prop::sample::Index),
    Finish(prop::sample::Index),
    /// A report sets out. It may arrive at any later time, any number of times, or never.
    Send(usize),
    Deliver {
        which: prop::sample::Index,
        receipt_lost: bool,
    },
    Tick(u64),
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        any::<u32>().prop_map(Event::Route),
        any::<prop::sample::Index>().prop_map(Event::Redeem),
        any::<prop::sample::Index>().prop_map(Event::Finish),
        (0..2usize).prop_map(Event::Send),
        any::<(prop::sample::Index, bool)>().prop_map(|(which, receipt_lost)| Event::Deliver {
            which,
            receipt_lost
        }),
        (0..1500u64).prop_map(Event::Tick),
    ]
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn the_ledger_survives_lost_repeated_and_reordered_reports(events in prop::collection::vec(event(), 0..200)) {
        let mut rig = Rig::new(Policy::Balanced, None, &[1.0, 2.0]);
        let (mut issued, mut running, mut sent) = (Vec::new(), Vec::new(), Vec::<(usize, Report)>::new());
        let (mut routed, mut finished, mut heard) = (0, HashSet::new(), HashSet::new());
        for event in events {
            match event {
                Event::Route(cost) => issued.extend(rig.route(cost).inspect(|_| routed += 1)),
                Event::Redeem(which) if !issued.is_empty() => {
                    running.push(issued.swap_remove(which.index(issued.len())));
                    rig.start(running[running.len() - 1], 50);
                }
                Event::Finish(which) if !running.is_empty() => {
                    let request = running.swap_remove(which.index(running.len()));
                    rig.finish(request, 50);
                    finished.insert(request.1);
                }
                Event::Send(worker) => sent.push((worker, rig.sidecars[worker].report(rig.now))),
                Event::Deliver { which, receipt_lost } if !sent.is_empty() => {
                    let (worker, report) = which.get(&sent);
                    let sidecar = &mut rig.sidecars[*worker];
                    for done in rig.pool.report(&sidecar.id, report, rig.now) {
                        prop_assert!(heard.insert(done.ticket), "a finished request was counted twice");
                    }
                    if !receipt_lost {
                        sidecar.journal.acknowledge(sidecar.gateway, rig.pool.standing(&sidecar.id, rig.now).unwrap().acknowledged);
                    }
                }
                Event::Tick(millis) => {
                    rig.now += Duration::from_millis(millis);
                    rig.pool.tick(rig.now);
                }
                _ => {}
            }
            // Loads are unsigned and tests check overflow, so going negative would have panicked.
            let load: u32 = rig.loads().iter().sum();
            prop_assert_eq!(rig.pool.holdings("app").tickets, load);
            prop_assert!(load as usize <= routed - heard.len(), "a ticket was counted twice");
        }

        // One fresh report from each, once unused tickets have lapsed, gives the exact truth.
        rig.pass(5.0);
        prop_assert_eq!(rig.loads().iter().sum::<u32>() as usize, running.len());
        let total = finished.len() + running.len();
        running.into_iter().for_each(|request| rig.finish(request, 50));
        rig.pass(0.0);
        for (worker, report) in &sent {
            prop_assert!(rig.pool.report(&rig.sidecars[*worker].id, report, rig.now).is_empty());
        }
        prop_assert!(rig.statuses().iter().all(|status| status.in_flight == 0 && status.open_cost == 0));
        prop_assert_eq!(rig.pool.holdings("app"), OpenRequestCounts::default());
        prop_assert_eq!(rig.statuses().iter().map(|status| status.completed).sum::<u64>(), total as u64);
    }
}

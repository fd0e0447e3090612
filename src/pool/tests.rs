//! The pool and its workers' journals together, on a stepped clock.

use std::collections::HashSet;

use proptest::prelude::*;

use super::*;
use crate::{
    config::Policy,
    testing::seeded,
    wire::{
        control::Measure,
        status::{EngineFacts, WorkerState},
    },
};

struct Sidecar {
    id: WorkerId,
    slots: Option<u32>,
    journal: Journal<()>,
    gateway: Subscriber,
    reports: u64,
}

impl Sidecar {
    fn report(&mut self) -> Report {
        self.reports += 1;
        let (open, finished) = self.journal.snapshot(self.gateway);
        let engine = Some(EngineFacts { backend: "tgi".into(), model: None, slots: self.slots });
        Report { number: self.reports, condition: Condition::READY, engine, max_waiting: 1000, open, finished }
    }
}

struct Rig {
    pool: Pool<&'static str>,
    sidecars: Vec<Sidecar>,
    now: Instant,
    tickets: u128,
}

impl Rig {
    fn new(policy: Policy, slots: Option<u32>, prices: &[f64]) -> Self {
        let pool = Pool::new(Scheduling { policy, ..Scheduling::default() });
        let mut rig = Self { pool, sidecars: Vec::new(), now: Instant::now(), tickets: 0 };
        for (index, &price) in prices.iter().enumerate() {
            let id: WorkerId = format!("w{index:04}").parse().unwrap();
            let url = "http://worker".parse().unwrap();
            rig.pool.add(WorkerSpec { id: id.clone(), url, price, kind: WorkerKind::Sidecar }, rig.now);
            rig.pool.reached(&id, Ok(()));
            let mut journal = Journal::new(1000, rig.now);
            rig.sidecars.push(Sidecar { id, slots, gateway: journal.subscribe(), journal, reports: 0 });
        }
        rig.pass(0.0);
        rig.pass(0.0);
        rig
    }

    /// Time passes, and every sidecar reports.
    fn pass(&mut self, seconds: f64) {
        self.now += Duration::from_secs_f64(seconds);
        for sidecar in &mut self.sidecars {
            self.pool.report(&sidecar.id.clone(), &sidecar.report(), self.now);
            sidecar.journal.acknowledge(sidecar.gateway, self.pool.standing(&sidecar.id).unwrap().acknowledged);
        }
        self.pool.tick(self.now);
    }

    fn demand(&mut self, key: &str, cost: u32) -> Demand {
        self.tickets += 1;
        Demand { ticket: TicketId(self.tickets), key: key.into(), cost }
    }

    fn route(&mut self, cost: u32) -> Option<(usize, TicketId)> {
        let demand = self.demand("app", cost);
        let worker = self.pool.assign(&demand, self.now)?.worker.id;
        Some((worker.as_str()[1..].parse().unwrap(), demand.ticket))
    }

    fn start(&mut self, (worker, ticket): (usize, TicketId), output: u32) {
        let entry = Entry { ticket, key: "app".into(), issuer: "gateway".into(), prompt: 0, output };
        self.sidecars[worker].journal.admit(entry, (), self.now);
    }

    fn finish(&mut self, (worker, ticket): (usize, TicketId), output_tokens: u32) {
        let counts = Measure { output_tokens, ..Measure::default() };
        self.sidecars[worker].journal.finish(ticket, Outcome::Completed, counts, self.now);
    }

    /// Runs 100 tokens to their end, on a worker that needs `seconds[worker]` for them.
    fn serve(&mut self, seconds: &[f64]) -> usize {
        let request = self.route(100).unwrap();
        self.start(request, 100);
        self.pass(seconds[request.0]);
        self.finish(request, 100);
        self.pass(0.0);
        request.0
    }

    fn burst(&mut self, requests: usize, cost: u32) -> Vec<u32> {
        (0..requests).for_each(|_| assert!(self.route(cost).is_some()));
        self.loads()
    }

    fn statuses(&self) -> Vec<WorkerStatus> {
        let mut statuses = self.pool.statuses();
        statuses.sort_by(|a, b| a.id.cmp(&b.id));
        statuses
    }

    fn loads(&self) -> Vec<u32> {
        self.statuses().iter().map(|status| status.in_flight).collect()
    }
}

#[test]
fn a_burst_between_reports_is_spread_evenly() {
    for policy in [Policy::Balanced, Policy::LeastLoad, Policy::RoundRobin] {
        assert_eq!(Rig::new(policy, None, &[1.0; 4]).burst(100, 500), [25; 4], "{policy:?}");
        assert_eq!(Rig::new(policy, None, &[1.0; 500]).burst(1500, 500), [3; 500], "{policy:?}");
    }
}

#[test]
fn balanced_sends_light_load_to_the_cheap_worker_and_heavy_load_to_both() {
    let mut rig = Rig::new(Policy::Balanced, Some(16), &[3.0, 1.0]);
    let to_cheap = (0..100).filter(|_| rig.serve(&[1.3, 1.3]) == 1).count();
    assert!(to_cheap >= 95, "{to_cheap}");
    let loads = rig.burst(20, 100);
    assert!(loads[1] > loads[0] && loads[0] >= 6, "{loads:?}");
}

#[test]
fn balanced_finds_out_that_the_dear_worker_is_far_faster() {
    let mut rig = Rig::new(Policy::Balanced, Some(16), &[3.0, 1.0]);
    let picks: Vec<_> = (0..40).map(|_| rig.serve(&[0.5, 2.0])).collect();
    assert_eq!((picks[0], &picks[25..]), (1, &[0; 15][..]));
}

#[test]
fn balanced_weighs_open_cost_not_only_requests() {
    let mut rig = Rig::new(Policy::Balanced, None, &[1.0; 2]);
    let (long, short) = (rig.route(2000).unwrap().0, rig.route(10).unwrap().0);
    assert_ne!(long, short);
    assert_eq!(rig.route(500).unwrap().0, short);
}

#[test]
fn cheapest_fills_workers_in_order_of_price_up_to_the_target() {
    // At the assumed speed, each neighbour delays 256 tokens by 0.32 s, so a seventh would pass the 2 s target.
    let mut rig = Rig::new(Policy::Cheapest, None, &[3.0, 1.0, 2.0]);
    assert_eq!(rig.burst(10, 256), [0, 7, 3]);
    assert_eq!(rig.burst(20, 256), [10, 10, 10]);
}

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

#[test]
fn a_silent_sidecar_gets_no_tickets_keeps_its_load_and_returns_by_itself() {
    let mut rig = Rig::new(Policy::Balanced, None, &[1.0]);
    let request = rig.route(100).unwrap();
    rig.start(request, 100);
    rig.pass(0.0);
    let id = rig.sidecars[0].id.clone();

    assert_eq!(rig.pool.tick(rig.now + Duration::from_secs(3)), []);
    assert_eq!(rig.pool.tick(rig.now + Duration::from_secs(4)), [Silence::Began(id.clone())]);
    assert_eq!((rig.route(1), rig.loads()), (None, vec![1]));
    assert_eq!(rig.statuses()[0].condition.state, WorkerState::Unhealthy);
    assert_eq!(rig.pool.tick(rig.now + Duration::from_secs(64)), [Silence::Lasted(id)]);

    rig.pass(65.0);
    assert!(rig.route(1).is_some());
}

#[test]
fn a_freed_slot_goes_to_the_queue_before_a_newcomer() {
    let mut rig = Rig::new(Policy::Balanced, Some(1), &[1.0]);
    let running = rig.route(100).unwrap();
    let waiting = rig.demand("app", 100);
    let place = rig.pool.enqueue(waiting, "first").unwrap();
    assert!(rig.pool.dispatch(rig.now).is_none());

    rig.pool.release(&rig.sidecars[0].id.clone(), running.1);
    assert_eq!(rig.route(100), None);
    assert_eq!(rig.pool.dispatch(rig.now).unwrap().0, "first");
    assert_eq!(rig.pool.withdraw(&place), None);
}

#[test]
fn overbooking_stops_at_the_queue_time_and_leaves_room_for_another_key() {
    // One slot, and 200 tokens take 5 s at the assumed speed.
    let mut rig = Rig::new(Policy::Balanced, Some(1), &[1.0]);
    let mut overbook = |key| {
        let demand = rig.demand(key, 199);
        rig.pool.overbook(&demand, rig.now).map(drop)
    };
    assert_eq!(overbook("light"), Ok(()));
    assert_eq!([(); 4].map(|()| overbook("flood")), [Ok(()); 4]);
    assert!(matches!(overbook("flood"), Err(Refusal::OverFairShare(_))));
    assert_eq!([(); 2].map(|()| overbook("light")), [Ok(()); 2]);
    assert!(matches!(overbook("light"), Err(Refusal::TooLong(wait)) if wait.as_secs() == 34));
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
        any::<(prop::sample::Index, bool)>().prop_map(|(which, receipt_lost)| Event::Deliver { which, receipt_lost }),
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
                Event::Send(worker) => sent.push((worker, rig.sidecars[worker].report())),
                Event::Deliver { which, receipt_lost } if !sent.is_empty() => {
                    let (worker, report) = which.get(&sent);
                    let sidecar = &mut rig.sidecars[*worker];
                    for done in rig.pool.report(&sidecar.id, report, rig.now) {
                        prop_assert!(heard.insert(done.ticket), "a finished request was counted twice");
                    }
                    if !receipt_lost {
                        sidecar.journal.acknowledge(sidecar.gateway, rig.pool.standing(&sidecar.id).unwrap().acknowledged);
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
        prop_assert_eq!(rig.statuses().iter().map(|status| status.completed).sum::<u64>(), total as u64);
    }
}

//! Tests of endpoints that share GPUs. A worker *yields* by stopping so that another endpoint can have
//! its GPUs.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use proptest::prelude::*;

use super::{
    machine::Behavior,
    simulation::{Simulation, group},
};
use crate::{
    protocol::ids::LaunchId,
    scaling::{GpuLedger, STEP_INTERVAL},
    testing::seeded,
};

const START_TIME: Duration = Duration::from_secs(5);
/// The steps that it takes to drain and stop one worker and to order the next.
const HANDOVER: Duration = Duration::from_millis(1500);

/// Endpoints named `e0`, `e1` and so on, each with one group, on one machine and one clock.
#[derive(Default)]
struct SharedMachine {
    endpoints: Vec<Simulation>,
    ledger: GpuLedger,
}

impl SharedMachine {
    /// Adds an endpoint. Each digit of `gpus` is a GPU.
    fn with(mut self, gpus: &str, per_worker: u32, settings: &str) -> Self {
        let name = format!("g{}", self.endpoints.len());
        let mut group = group(&name, 1.0, 1.0, gpus.len() as u32 / per_worker);
        group.gpus = gpus.chars().map(String::from).collect();
        group.gpus_per_worker = per_worker;
        let mut sim = Simulation::new(&[group], settings);
        sim.start_time = START_TIME;
        for earlier in &mut self.endpoints {
            earlier.now = sim.now;
        }
        self.endpoints.push(sim);
        self
    }

    fn now(&self) -> Instant {
        self.endpoints[0].now
    }

    fn step(&mut self) {
        for (index, sim) in self.endpoints.iter_mut().enumerate() {
            let name: Arc<str> = format!("e{index}").into();
            for machine in sim.machines.values_mut() {
                machine.held_requests = u32::from(sim.clients > 0 && !machine.is_retired);
            }
            sim.step_by(|scaler, snapshot, now| {
                scaler.step_with_gpus(snapshot, &mut self.ledger, &name, now)
            });
        }
    }

    fn run(&mut self, seconds: u32) {
        (0..4 * seconds).for_each(|_| self.step());
    }

    /// Has clients wait until an endpoint has this many workers, and returns how long that took.
    fn use_workers(&mut self, endpoint: usize, workers: u32) -> Duration {
        let began_at = self.now();
        self.endpoints[endpoint].clients = 4 * workers - 1;
        while self.endpoints[endpoint].serving() < workers {
            assert!(self.now() - began_at < Duration::from_secs(120), "starved");
            self.step();
        }
        let took = self.now() - began_at;
        self.step();
        self.endpoints[endpoint].clients = 0;
        took
    }

    fn machines(&self) -> Vec<usize> {
        let endpoints = self.endpoints.iter();
        endpoints.map(|sim| sim.machines.len()).collect()
    }

    fn yielding(&self, endpoint: usize) -> HashSet<LaunchId> {
        let launches = self.endpoints[endpoint].scaler.launches.iter();
        let yielding = launches.filter(|(_, launch)| launch.is_yielding);
        yielding.map(|(id, _)| id.clone()).collect()
    }
}

fn two_models(settings: &str) -> SharedMachine {
    SharedMachine::default()
        .with("0", 1, settings)
        .with("0", 1, settings)
}

#[test]
fn the_second_model_waits_for_yield_after_and_its_start_and_is_told_so() {
    let mut shared = two_models("yield_after=10s");
    shared.use_workers(0, 1);
    shared.endpoints[1].clients = 1;
    shared.run(4);
    let status = shared.endpoints[1].status();
    let [holder] = &status.gpu_holders[..] else {
        panic!("{status:?}")
    };
    assert_eq!((&*holder.endpoint, holder.seconds_left), ("e0", Some(6.25)));
    assert_eq!(status.gpu_advice, None);
    let ready_in = shared.endpoints[1].scaler.ready_in();
    assert_eq!(ready_in, Some(Duration::from_secs(7)));

    let waited = Duration::from_secs(4) + shared.use_workers(1, 1);
    let least = Duration::from_secs(10) + START_TIME;
    assert!((least..=least + HANDOVER).contains(&waited), "{waited:?}");
}

#[test]
fn an_idle_worker_stays_while_nobody_waits_and_is_not_restarted_for_nobody() {
    let mut shared = SharedMachine::default()
        .with("0", 1, "yield_after=10s")
        .with("0", 1, "idle_after=5s");
    shared.use_workers(0, 1);
    shared.run(60);
    assert_eq!(shared.machines(), [1, 0]);
    assert!(shared.use_workers(1, 1) <= START_TIME + HANDOVER);
    shared.run(60);
    assert_eq!(shared.machines(), [0, 0]);
}

#[test]
fn a_model_that_keeps_crashing_stops_evicting_a_healthy_one() {
    let mut shared = two_models("yield_after=2s");
    shared.endpoints[1].behaviors[0] = Behavior::Crashes;
    shared.use_workers(0, 1);
    shared.endpoints[1].clients = 1;
    for _ in 0..10 {
        shared.run(10);
        shared.use_workers(0, 1);
    }
    assert_eq!(shared.endpoints[0].stops, 2);
}

#[test]
fn without_yield_after_the_gpus_are_kept_and_status_suggests_it() {
    let mut shared = two_models("");
    shared.use_workers(0, 1);
    shared.endpoints[1].clients = 1;
    shared.run(100);
    let status = shared.endpoints[1].status();
    assert!(status.gpu_advice.unwrap().contains("yield_after"));
    assert_eq!(status.gpu_holders[0].seconds_left, Some(200.0));
    assert_eq!(shared.endpoints[1].scaler.ready_in(), None);
    assert_eq!(shared.machines(), [1, 0]);
}

#[test]
fn min_workers_keep_their_gpus_and_the_one_that_is_asked_for_yields() {
    for wanted in ["0", "1"] {
        let mut shared = SharedMachine::default()
            .with("01", 1, "yield_after=2s min_workers=1")
            .with(wanted, 1, "")
            .with("01", 1, "");
        shared.use_workers(0, 2);
        shared.use_workers(1, 1);
        shared.endpoints[2].clients = 1;
        shared.run(60);
        assert_eq!(shared.machines(), [1, 1, 0]);
    }
}

#[test]
fn only_as_many_workers_yield_as_are_needed() {
    let mut shared = SharedMachine::default()
        .with("01", 1, "yield_after=2s")
        .with("23", 2, "yield_after=2s")
        .with("0123", 2, "")
        .with("01", 1, "");
    shared.use_workers(0, 2);
    shared.use_workers(1, 1);
    shared.run(5);
    shared.use_workers(2, 1);
    assert_eq!(shared.machines(), [2, 0, 1, 0]);
    shared.use_workers(3, 1);
    assert_eq!(shared.machines(), [1, 0, 1, 1]);
}

#[test]
fn nobody_yields_unless_that_frees_enough() {
    let mut shared = SharedMachine::default()
        .with("0", 1, "yield_after=2s")
        .with("1", 1, "min_workers=1")
        .with("01", 2, "");
    shared.use_workers(0, 1);
    shared.endpoints[2].clients = 1;
    shared.run(60);
    assert_eq!(shared.machines(), [1, 1, 0]);
}

#[test]
fn a_spare_yields_and_comes_back_once_the_gpu_is_free() {
    let mut shared = SharedMachine::default()
        .with("0", 1, "yield_after=2s cold_workers=1")
        .with("0", 1, "idle_after=5s");
    shared.run(30);
    let mut spares = shared.endpoints[0].machines.values();
    assert!(spares.next().unwrap().is_suspended);
    assert!(shared.use_workers(1, 1) <= START_TIME + HANDOVER);
    shared.run(30);
    assert_eq!(shared.machines(), [1, 0]);
}

#[test]
fn freed_gpus_go_to_the_longest_waiter_and_not_back_or_to_a_third() {
    let mut shared = two_models("yield_after=5s").with("0", 1, "yield_after=5s");
    shared.use_workers(0, 1);
    shared.endpoints[2].clients = 1;
    shared.run(1);
    shared.endpoints[1].clients = 1;
    while shared.yielding(0).is_empty() {
        shared.step();
    }
    shared.endpoints[0].clients = 1;
    shared.use_workers(2, 1);
    assert_eq!(shared.machines(), [0, 0, 1]);
    shared.use_workers(1, 1);
    assert_eq!(shared.machines(), [0, 1, 0]);
}

#[test]
fn requests_that_alternate_faster_than_yield_after_move_nothing() {
    let mut shared = two_models("yield_after=10s");
    shared.use_workers(0, 1);
    for turn in 0..100 {
        shared.endpoints[turn % 2].clients = 1;
        shared.run(1);
        shared.endpoints[turn % 2].clients = 0;
        shared.run(3);
    }
    let starts = [0, 1].map(|index| shared.endpoints[index].starts);
    assert_eq!(starts, [1, 0]);
}

/// An endpoint's GPUs, `gpus_per_worker`, `yield_after` in seconds, `min_workers` and `cold_workers`.
type EndpointChoice = (&'static str, u32, Option<u64>, u32, u32);

fn any_endpoint() -> impl Strategy<Value = EndpointChoice> {
    (
        prop::sample::select(vec!["01", "12", "23", "012", "0123"]),
        1..=2_u32,
        prop::option::weighted(0.85, 1..10_u64),
        prop::sample::select(vec![0, 0, 0, 1]),
        prop::sample::select(vec![0, 0, 1]),
    )
}

fn machine_of(choices: &[EndpointChoice]) -> SharedMachine {
    let mut shared = SharedMachine::default();
    for &(gpus, per_worker, yield_after, min, cold) in choices {
        let mut settings = format!("min_workers={min} cold_workers={cold} idle_after=60s");
        settings.extend(yield_after.map(|seconds| format!(" yield_after={seconds}s")));
        shared = shared.with(gpus, per_worker, &settings);
    }
    shared
}

/// Takes a step, and checks who has GPUs and who has yielded. `used_at` has the time at which each
/// endpoint last had clients.
fn step_and_check(shared: &mut SharedMachine, used_at: &mut [Option<Instant>]) {
    let earlier: Vec<_> = (0..used_at.len()).map(|e| shared.yielding(e)).collect();
    shared.step();
    let now = shared.now();
    for (sim, used_at) in shared.endpoints.iter().zip(&mut *used_at) {
        *used_at = (sim.clients > 0).then_some(now).or(*used_at);
    }
    let mut gpus_in_use = HashSet::new();
    for (index, sim) in shared.endpoints.iter().enumerate() {
        for id in sim.machines.keys() {
            let gpus = shared.ledger.held_by(id);
            assert_eq!(gpus.len() as u32, sim.settings.groups[0].gpus_per_worker);
            assert!(gpus.into_iter().all(|gpu| gpus_in_use.insert(gpu)));
        }
        if shared.yielding(index).is_subset(&earlier[index]) {
            continue;
        }
        let yield_after = sim.settings.yield_after.unwrap();
        let new = &shared.yielding(index) - &earlier[index];
        if new.iter().any(|id| !sim.machines[id].is_suspended) {
            assert!(used_at[index].is_none_or(|at| now - at >= yield_after));
            assert!(sim.serving() >= sim.settings.min_workers);
        }
        let has_waited = |at: Instant| now - at <= Duration::from_secs(2) + STEP_INTERVAL;
        let mut others = (0..used_at.len()).filter(|other| *other != index);
        assert!(others.any(|other| used_at[other].is_some_and(has_waited)));
    }
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn a_gpu_has_one_worker_and_moves_only_from_the_idle_to_the_waiting(
        choices in prop::collection::vec(any_endpoint(), 3),
        changes in prop::collection::vec((0..3_usize, 0..4_usize, 1..60_u32), 1..25),
    ) {
        let mut shared = machine_of(&choices);
        let mut used_at = [None; 3];
        for (endpoint, load, steps) in changes {
            shared.endpoints[endpoint].clients = [0, 0, 1, 9][load];
            (0..steps).for_each(|_| step_and_check(&mut shared, &mut used_at));
        }

        // Once the others are quiet and may yield everything, an endpoint gets a worker in time.
        if choices[1..].iter().all(|choice| choice.2.is_some() && choice.3 == 0) {
            shared.endpoints.iter_mut().for_each(|sim| sim.clients = 0);
            prop_assert!(shared.use_workers(0, 1) < Duration::from_secs(45));
        }
    }
}

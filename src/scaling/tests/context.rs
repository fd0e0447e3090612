//! Tests the demand for a context length. A *group* is a kind of worker.
//!
//! Every worker here serves 4 requests a second and starts in 30 s. `Simulation::run` takes seconds.

use std::time::Duration;

use super::{
    machine::Behavior,
    simulation::{Redefinition, Simulation, group},
};

/// The context lengths of the groups, which cost $1, $4 and $2 an hour.
const LENGTHS: [u32; 3] = [2048, 131_072, 32768];

/// Returns a pool with one small worker and light traffic, whose config states each group's length.
fn small_pool(settings: &str) -> Simulation {
    let mut groups = [("small", 1.0), ("huge", 4.0), ("large", 2.0)]
        .map(|(name, price)| group(name, price, 1.0, 5));
    for (group, length) in groups.iter_mut().zip(LENGTHS) {
        group.max_model_len = Some(length);
    }
    let mut sim = Simulation::new(&groups, &format!("scale_down_after=60s {settings}"));
    sim.context_lengths = LENGTHS.into();
    sim.rate = 1.0;
    sim.run(900);
    assert_eq!(sim.running_by_group(), [1, 0, 0]);
    sim.starts = 1;
    sim
}

fn remove_lengths_from_config(sim: &mut Simulation) {
    for group in &mut sim.settings.groups {
        group.max_model_len = None;
    }
    sim.reload(Redefinition::Unchanged);
}

fn ask_once(sim: &mut Simulation, tokens: u32) {
    sim.long_request = Some(tokens);
    sim.step();
    sim.long_request = None;
}

#[test]
fn the_cheapest_group_that_is_large_enough_runs_while_long_requests_come() {
    let mut sim = small_pool("");
    sim.settings.groups[0].min_workers = 1;
    sim.reload(Redefinition::Unchanged);
    sim.long_request = Some(9000);
    sim.run(31);
    sim.run_checking(900, |sim| assert_eq!(sim.running_by_group(), [1, 0, 1]));

    sim.long_request = None;
    sim.run(58);
    assert_eq!(sim.running_by_group(), [1, 0, 1]);
    sim.run(4);
    assert_eq!(sim.running_by_group(), [1, 0, 0]);
    assert_eq!(sim.starts, 2);
}

#[test]
fn a_cheaper_mix_waits_until_the_long_requests_have_ended() {
    let mut sim = small_pool("");
    sim.long_request = Some(9000);
    sim.run(900);
    assert_eq!(sim.running_by_group(), [0, 0, 1]);
    assert_eq!(sim.starts, 2);
    sim.long_request = None;
    sim.run(160);
    assert_eq!(sim.running_by_group(), [1, 0, 0]);
}

#[test]
fn a_pool_at_zero_starts_only_the_large_worker_however_long_that_takes() {
    let mut sim = small_pool("idle_after=20s");
    sim.rate = 0.0;
    sim.run(30);
    sim.start_time = Duration::from_secs(200);
    ask_once(&mut sim, 40_000);
    sim.run(210);
    assert_eq!(sim.running_by_group(), [0, 1, 0]);
    assert_eq!(sim.serving(), 1);
    sim.run(15);
    assert_eq!(sim.running_by_group(), [0, 0, 0]);
}

#[test]
fn a_group_of_unknown_length_is_tried_once_for_each_definition() {
    let mut sim = small_pool("");
    remove_lengths_from_config(&mut sim);
    assert_eq!(sim.scaler.context_limits(), [2048, u32::MAX, u32::MAX]);
    sim.long_request = Some(1_000_000);
    sim.run(900);
    assert_eq!(sim.starts, 3);
    assert_eq!(sim.running_by_group(), [1, 0, 0]);
    assert_eq!(sim.scaler.context_limits(), LENGTHS);

    sim.reload(Redefinition::Changed(Behavior::Healthy));
    assert_eq!(sim.scaler.context_limits(), [u32::MAX; 3]);
}

#[test]
fn a_group_that_reports_no_length_is_not_tried_again_for_the_same_request() {
    let mut sim = small_pool("");
    remove_lengths_from_config(&mut sim);
    sim.context_lengths.truncate(1);
    sim.long_request = Some(9000);
    sim.run(900);
    let groups = sim.status().groups;
    assert_eq!([groups[1].launched, groups[2].launched], [1, 1]);
    assert_eq!(sim.scaler.context_limits(), [2048, 8999, 8999]);
}

#[test]
fn a_reported_length_replaces_the_configured_one() {
    let mut sim = small_pool("");
    sim.context_lengths[2] = 8192;
    ask_once(&mut sim, 9000);
    sim.run(65);
    assert!(sim.can_hold(9000));
    assert_eq!(sim.scaler.context_limits(), [2048, 131_072, 8192]);
}

#[test]
fn a_failing_group_is_passed_over() {
    let mut sim = small_pool("");
    sim.behaviors[2] = Behavior::SoldOut;
    ask_once(&mut sim, 9000);
    sim.run(35);
    assert_eq!(sim.running_by_group()[1], 1);
}

#[test]
fn at_a_limit_a_smaller_worker_makes_room_once_the_load_can_do_without_it() {
    for (limit, name) in [
        ("max_workers=1", "max_workers"),
        ("max_price_per_hour=2.5", "max_price_per_hour"),
    ] {
        let mut sim = small_pool(limit);
        sim.long_request = Some(9000);
        sim.run(100);
        assert_eq!(sim.running_by_group(), [1, 0, 0]);
        assert_eq!(
            sim.status().reason,
            format!("a worker with a context of 9000 tokens is wanted, but {name} allows no more")
        );

        sim.rate = 0.0;
        sim.run(100);
        assert_eq!(sim.running_by_group(), [0, 0, 1], "{:#?}", sim.status());
        assert_eq!(sim.starts, 2);
    }
}

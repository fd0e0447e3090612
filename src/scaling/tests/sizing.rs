//! Tests how many workers the scaler keeps, and of which groups (kinds of worker).
//!
//! Every worker here has 4 slots, serves 4 requests a second, of 100 tokens each, and starts in 30
//! s. `group` takes a name, a price in dollars per hour, a speed factor and `max_workers`.
//! `Simulation::run` takes seconds.

use super::{
    machine::Behavior,
    simulation::{Simulation, group},
};
use crate::scaling::TrafficTotals;

/// The index of the cheap group in [`dear_and_cheap_groups`].
const CHEAP: usize = 1;

fn one_group(settings: &str) -> Simulation {
    Simulation::new(&[group("a", 1.0, 1.0, 20)], settings)
}

/// Returns a simulation of two equally fast groups. The second costs a third as much, and has at
/// most 3 workers.
fn dear_and_cheap_groups(settings: &str) -> Simulation {
    let groups = [group("dear", 3.0, 1.0, 20), group("cheap", 1.0, 1.0, 3)];
    Simulation::new(&groups, settings)
}

#[test]
fn without_data_many_clients_start_one_worker_and_idleness_stops_them_all() {
    let mut sim = one_group("idle_after=60s");
    sim.run(600);
    assert_eq!(sim.starts, 0);
    assert!(sim.status().reason.contains("at zero"));

    sim.clients = 14;
    sim.run(29);
    assert_eq!(sim.starts, 1);
    sim.run(60);
    assert_eq!(sim.serving(), 4);
    let start_seconds = sim.status().groups[0].start_seconds;
    assert_eq!(start_seconds.map(f64::round), Some(30.0));

    sim.clients = 0;
    sim.run(58);
    assert!(sim.serving() >= 1);
    sim.run(4);
    assert_eq!(sim.running_by_group(), [0]);
    assert!(sim.stored_launches.is_empty());
    assert_eq!(sim.starts, 4);
}

#[test]
fn a_worker_that_is_still_starting_is_not_ordered_again() {
    let mut sim = one_group("min_workers=2");
    sim.run(40);
    sim.clients = 14;
    sim.run_checking(900, |sim| assert!(sim.machines.len() <= 4));
    assert_eq!(sim.starts, 4);
    assert_eq!(sim.stops, 0);
    assert_eq!(sim.serving(), 4);
}

#[test]
fn a_rate_gets_its_headroom_soon_and_loses_it_slowly() {
    let mut sim = one_group("min_workers=1 target_util=0.8");
    sim.run(40);
    sim.rate = 15.0;
    sim.run(60);
    assert!(sim.serving() >= 5);
    sim.run(600);
    assert_eq!(sim.serving(), 5);

    sim.rate = 3.0;
    sim.run(200);
    assert_eq!(sim.serving(), 5);
    sim.run(110);
    assert_eq!(sim.serving(), 1);
}

#[test]
fn bursts_that_keep_coming_find_the_pool_ready() {
    const BURSTS_TO_LEARN_FROM: u32 = 6;
    // Two seconds of a burst, which is the default `target_queue_time`.
    const MAX_BACKLOG: f64 = 40.0;

    let mut sim = one_group("scale_down_after=60s");
    let mut late_steps = 0;
    for burst in 0..12 {
        sim.rate = 20.0;
        sim.run_checking(20, |sim| {
            if burst >= BURSTS_TO_LEARN_FROM && sim.backlog > MAX_BACKLOG {
                late_steps += 1;
            }
        });
        sim.rate = 0.5;
        sim.run(160);
    }
    let reason = sim.status().reason;
    assert_eq!(late_steps, 0, "{reason}");
    assert!(reason.contains("bursts"), "{reason}");

    sim.run(900);
    assert_eq!(sim.serving(), 1);
}

#[test]
fn min_load_is_planned_for_without_any_request() {
    let mut sim = one_group("min_load=1000 target_util=1");
    sim.run(300);
    // One odd request changes nothing. It has a long prompt, and takes far longer than predicted.
    sim.traffic = TrafficTotals {
        requests: 1,
        finished: 1.0,
        prefill_tokens: 5000.0,
        output_tokens: 1.0,
        run_seconds: 2.0,
        predicted_seconds: 0.01,
        ..TrafficTotals::default()
    };
    sim.run(300);
    assert_eq!(sim.serving(), 3);
    assert_eq!(sim.starts, 3);
}

#[test]
fn the_cheapest_per_token_is_bought_first_and_the_dearest_released_first() {
    let mut sim = dear_and_cheap_groups("target_util=1");
    for (clients, dear_and_cheap) in [(8, [0, 2]), (20, [2, 3]), (16, [1, 3]), (4, [0, 1])] {
        sim.clients = clients;
        sim.run(400);
        assert_eq!(sim.running_by_group(), dear_and_cheap, "{clients} clients");
    }
    assert_eq!(sim.starts, 5);
}

#[test]
fn a_sold_out_group_is_passed_over_and_later_returned_to() {
    let mut sim = dear_and_cheap_groups("target_util=1");
    sim.behaviors[CHEAP] = Behavior::SoldOut;
    sim.clients = 8;
    sim.run(3600);
    assert_eq!(sim.running_by_group(), [2, 0]);
    assert_eq!(sim.stops, 0);
    assert!(sim.starts < 30, "{}", sim.starts);
    let cheap_group = &sim.status().groups[CHEAP];
    assert_eq!(cheap_group.last_failure.as_deref(), Some("sold out"));

    sim.behaviors[CHEAP] = Behavior::Healthy;
    sim.run_checking(1500, |sim| assert!(sim.serving() >= 2));
    assert_eq!(sim.running_by_group(), [0, 2]);
}

#[test]
fn a_worker_that_is_taken_away_is_replaced_from_another_group_for_a_while() {
    let mut sim = dear_and_cheap_groups("min_workers=2");
    sim.run(200);
    sim.machines.pop_first();
    sim.run(40);
    assert_eq!(sim.running_by_group(), [1, 1]);
    assert_eq!(sim.serving(), 2);

    sim.run_checking(700, |sim| assert!(sim.serving() >= 2));
    assert_eq!(sim.running_by_group(), [0, 2]);
}

#[test]
fn the_budget_counts_a_worker_until_it_is_gone() {
    let mut sim = one_group("max_price_per_hour=3.5");
    sim.clients = 100;
    sim.run(300);
    let status = sim.status();
    assert_eq!(sim.serving(), 3, "{status:?}");
    assert!(status.wanted > 20, "{status:?}");
    assert!(status.reason.contains("max_price_per_hour"), "{status:?}");
    let dollars_spent = status.groups[0].dollars_spent;
    assert!((dollars_spent - 0.23).abs() < 0.02, "{status:?}");

    // A worker exits, but its provider cannot confirm that, so no replacement fits the budget.
    sim.behaviors[0] = Behavior::ProviderDown;
    sim.machines.values_mut().next().unwrap().exits_at = Some(sim.now);
    sim.run(300);
    assert_eq!(sim.starts, 3);
}

//! How many workers, and of which group.

use super::*;

fn one_group(settings: &str) -> World {
    World::new(&[group("a", 1.0, 1.0, 20)], settings)
}

fn cheap_and_dear(settings: &str) -> World {
    World::new(
        &[group("dear", 3.0, 1.0, 20), group("cheap", 1.0, 1.0, 3)],
        settings,
    )
}

#[test]
fn without_data_a_crowd_wakes_one_worker_and_idleness_ends_them_all() {
    let mut world = one_group("idle_after=60s");
    world.run(600);
    assert_eq!(
        (world.starts, world.status().reason.contains("at zero")),
        (0, true)
    );
    world.callers = 14;
    world.run(29);
    assert_eq!(world.starts, 1);
    world.run(60);
    assert_eq!(
        (
            world.serving(),
            world.status().groups[0].start_seconds.map(f64::round)
        ),
        (4, Some(30.0))
    );
    world.callers = 0;
    world.run(58);
    assert!(world.serving() >= 1);
    world.run(4);
    assert_eq!(
        (world.sizes(), world.intents.len(), world.starts),
        (vec![0], 0, 4)
    );
}

#[test]
fn fault_6b_a_cold_start_is_ordered_once() {
    let mut world = one_group("min_workers=2");
    world.run(40);
    world.callers = 14;
    world.watch(900, |world| assert!(world.machines.len() <= 4));
    assert_eq!((world.starts, world.stops, world.serving()), (2 + 2, 0, 4));
}

#[test]
fn a_rate_gets_its_headroom_soon_and_loses_it_slowly() {
    let mut world = one_group("min_workers=1 target_util=0.8");
    world.run(40);
    world.rate = 15.0;
    world.run(60);
    assert!(world.serving() >= 5);
    world.run(600);
    assert_eq!(world.serving(), 5);
    world.rate = 3.0;
    world.run(200);
    assert_eq!(world.serving(), 5);
    world.run(110);
    assert_eq!(world.serving(), 1);
}

#[test]
fn bursts_that_keep_coming_find_the_pool_ready() {
    let (mut world, mut late_steps) = (one_group("scale_down_after=60s"), 0);
    for round in 0..12 {
        world.rate = 20.0;
        world.watch(20, |world| {
            late_steps += u32::from(round >= 6 && world.backlog > 40.0)
        });
        world.rate = 0.5;
        world.run(160);
    }
    assert!(
        late_steps == 0 && world.status().reason.contains("bursts"),
        "{late_steps} {}",
        world.status().reason
    );
    world.run(900);
    assert_eq!(world.serving(), 1);
}

#[test]
fn min_load_is_planned_for_without_any_request() {
    let mut world = one_group("min_load=1000 target_util=1");
    world.run(300);
    // One request with a long prompt and one token, which takes far longer than foreseen.
    world.traffic = Traffic {
        asked: 1,
        served: 1.0,
        read: 5000.0,
        written: 1.0,
        ran: 2.0,
        foreseen: 0.01,
    };
    world.run(300);
    assert_eq!((world.serving(), world.starts), (3, 3));
}

#[test]
fn the_cheapest_per_token_is_bought_first_and_the_dearest_released_first() {
    let mut world = cheap_and_dear("target_util=1");
    for (callers, sizes) in [(8, [0, 2]), (20, [2, 3]), (16, [1, 3]), (4, [0, 1])] {
        world.callers = callers;
        world.run(400);
        assert_eq!(world.sizes(), sizes, "{callers} callers");
    }
    assert_eq!(world.starts, 5);
}

#[test]
fn a_group_without_capacity_is_passed_over_and_returned_to() {
    let mut world = cheap_and_dear("target_util=1");
    (world.moods[1], world.callers) = (Mood::NoCapacity, 8);
    world.run(3600);
    assert_eq!((world.sizes(), world.stops), (vec![2, 0], 0));
    assert!(
        world.starts < 30 && world.status().groups[1].last_failure.as_deref() == Some("sold out"),
        "{}",
        world.starts
    );
    world.moods[1] = Mood::Fine;
    world.watch(1500, |world| assert!(world.serving() >= 2));
    assert_eq!(world.sizes(), [0, 2]);
}

#[test]
fn a_worker_that_is_taken_away_is_replaced_from_another_group_for_a_while() {
    let mut world = cheap_and_dear("min_workers=2");
    world.run(200);
    world.machines.pop_first();
    world.run(40);
    assert_eq!((world.sizes(), world.serving()), (vec![1, 1], 2));
    world.watch(700, |world| assert!(world.serving() >= 2));
    assert_eq!(world.sizes(), [0, 2]);
}

#[test]
fn the_budget_counts_a_worker_until_it_is_gone() {
    let mut world = one_group("max_price_per_hour=3.5");
    world.callers = 100;
    world.run(300);
    let status = world.status();
    assert!(
        status.wanted > 20 && status.reason.contains("max_price_per_hour") && world.serving() == 3,
        "{status:?}"
    );
    assert!(
        (status.groups[0].dollars_spent - 0.23).abs() < 0.02,
        "{status:?}"
    );

    world.moods[0] = Mood::Down;
    world.machines.values_mut().next().unwrap().exits_at = Some(world.now);
    world.run(300);
    assert_eq!(world.starts, 3);
}

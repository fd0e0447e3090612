//! What becomes of single launches.

use super::*;

fn ready(workers: u32, max_workers: u32, settings: &str) -> World {
    let mut world = World::new(
        &[group("a", 1.0, 1.0, max_workers)],
        &format!("min_workers={workers} {settings}"),
    );
    world.run(100);
    assert_eq!(world.serving(), workers);
    world
}

#[test]
fn fault_6a_a_drain_cuts_nothing_before_its_limit() {
    for (streams_end, gone_after) in [(10, 10), (100, 30)] {
        let mut world = ready(3, 3, "drain_timeout=30s");
        world
            .machines
            .values_mut()
            .for_each(|machine| machine.held = 1);
        world.scaler.settings.min_workers = 1;
        world.run(gone_after);
        assert_eq!((world.serving(), world.machines.len()), (1, 3));
        world
            .machines
            .values_mut()
            .for_each(|machine| machine.held = u32::from(streams_end > gone_after));
        world.run(1);
        assert_eq!(world.machines.len(), 1);
    }
}

#[test]
fn a_draining_worker_goes_back_to_work_before_a_new_one_is_started() {
    let mut world = ready(2, 5, "");
    world
        .machines
        .values_mut()
        .for_each(|machine| machine.held = 1);
    for least in [1, 2] {
        world.scaler.settings.min_workers = least;
        world.run(5);
        assert_eq!((world.serving(), world.starts), (least, 2));
    }
}

#[test]
fn fault_6c_a_crash_loop_slows_down_and_shows_why() {
    for (mood, why) in [
        (Mood::Crashes, "exited"),
        (Mood::NeverReady, "start_timeout (1s): loading"),
        (Mood::Hangs, "no answer"),
    ] {
        let group = Group {
            start_timeout: Duration::from_secs(1),
            ..group("a", 1.0, 1.0, 20)
        };
        let mut world = World::new(&[group], "min_workers=1");
        (world.moods[0], world.start_time) = (mood, Duration::ZERO);
        world.run(60);
        let status = &world.status().groups[0];
        assert!(
            (5..=7).contains(&world.starts) && status.last_failure.as_ref().unwrap().contains(why),
            "{status:?}"
        );
        assert_eq!(
            (status.last_output.as_deref(), world.scaler.ready_in()),
            (Some("out of memory"), None)
        );

        world.moods[0] = Mood::Fine;
        world.run(130);
        assert_eq!(
            (world.serving(), &world.status().groups[0].last_failure),
            (1, &None)
        );
    }
}

#[test]
fn followers_are_told_to_expect_a_worker_until_it_has_had_time_to_reach_them() {
    let mut world = World::new(&[group("a", 1.0, 1.0, 1)], "min_workers=1");
    let told = |world: &World| {
        let word = world.scaler.word(world.now);
        (
            word.scaling.launches.len(),
            word.ready_in.map(|pause| pause.as_secs()),
        )
    };
    world.run(29);
    assert_eq!((world.serving(), told(&world)), (0, (1, Some(4))));
    world.run(5);
    assert_eq!(
        (world.serving(), world.scaler.ready_in(), told(&world)),
        (1, None, (0, Some(1)))
    );
    world.run(2);
    assert_eq!(told(&world), (0, None));
}

#[test]
fn a_failing_group_is_tried_one_worker_at_a_time() {
    for mood in [
        Mood::NoCapacity,
        Mood::Hangs,
        Mood::Down,
        Mood::Crashes,
        Mood::Sickens,
    ] {
        let mut world = World::new(&[group("a", 1.0, 1.0, 100)], "min_workers=20");
        world.moods[0] = mood;
        world.run(3600);
        // Unhealthy workers may recover, so they have failed only once a wave of successors has been ordered.
        let waves = if mood == Mood::Sickens { 2 } else { 1 };
        assert!(
            world.starts <= waves * 20 + 25,
            "{mood:?}: {}",
            world.starts
        );
    }
}

#[test]
fn a_spare_is_made_beforehand_and_comes_back_quickly() {
    let mut world = World::new(
        &[Group {
            cold_price: 0.1,
            ..group("a", 1.0, 1.0, 5)
        }],
        "cold_workers=2 idle_after=20s",
    );
    world.run(100);
    assert_eq!(
        (
            world.sizes(),
            world.machines.len(),
            world.status().price_per_hour
        ),
        (vec![0], 2, 0.2)
    );
    world.restart(false);
    world.run(100);
    world.callers = 1;
    world.run(5);
    assert_eq!(world.serving(), 1);
    world.callers = 0;
    world.run(30);
    assert_eq!(
        (world.sizes(), world.machines.len(), world.starts),
        (vec![0], 2, 2)
    );
}

#[test]
fn a_restart_adopts_what_runs_and_stops_only_its_own_strays() {
    let mut world = World::new(&[group("a", 1.0, 1.0, 9)], "");
    world.callers = 10;
    world.run(200);
    let (own, foreign) = (
        LaunchId::new("a", MARK, 999),
        LaunchId::new("a", MARK + 1, 1),
    );
    for id in [&own, &foreign] {
        let machine = Machine {
            group: 0,
            mood: Mood::Fine,
            ready_at: world.now,
            exits_at: None,
            is_stopped: true,
            retired: false,
            held: 0,
        };
        world.machines.insert(id.clone(), machine);
    }
    world.intents.insert(LaunchId::new("a", MARK, 998));
    world.restart(false);
    world.watch(600, |world| assert_eq!(world.serving(), 3));
    assert_eq!((world.starts, world.intents.len()), (3, 3));
    assert!(!world.machines.contains_key(&own) && world.machines.contains_key(&foreign));
}

#[test]
fn an_update_keeps_the_pool_whole_if_there_is_room_and_loses_one_at_a_time_if_not() {
    for (max_workers, fewest) in [(4, 3), (3, 2)] {
        let mut world = ready(3, max_workers, "");
        let old = world.intents.clone();
        world.restart(true);
        world.watch(300, |world| {
            assert!(world.serving() >= fewest && world.machines.len() <= max_workers as usize)
        });
        assert_eq!(
            (
                world.serving(),
                world.starts,
                world.intents.is_disjoint(&old)
            ),
            (3, 6, true)
        );
    }
}

#[test]
fn an_update_that_fails_leaves_the_old_workers_serving() {
    let moods = [Mood::Crashes, Mood::Sickens, Mood::FailsEveryRequest];
    for (mood, (max_workers, fewest)) in moods
        .into_iter()
        .flat_map(|mood| [(mood, (4, 3)), (mood, (3, 2))])
    {
        let mut world = ready(3, max_workers, "");
        world.moods[0] = mood;
        world.restart(true);
        world.run(3600);
        assert_eq!(
            world
                .machines
                .values()
                .filter(|machine| machine.mood == Mood::Fine)
                .count(),
            fewest,
            "{mood:?}"
        );
    }
}

#[test]
fn a_caller_is_told_to_come_back_when_the_worker_is_due() {
    let mut world = World::new(
        &[Group {
            start_time: Some(Duration::from_secs(30)),
            ..group("a", 1.0, 1.0, 5)
        }],
        "",
    );
    world.callers = 1;
    let pauses = [1, 24, 4].map(|seconds| {
        (
            world.run(seconds),
            world.scaler.ready_in().unwrap().as_secs(),
        )
            .1
    });
    assert_eq!(pauses, [15, 6, 2]);
}

#[test]
fn a_start_that_outlasts_idle_after_or_follows_a_refusal_still_has_callers_invited() {
    let mut world = World::new(&[group("a", 1.0, 1.0, 5)], "idle_after=5s");
    world.callers = 1;
    world.run(1);
    world.callers = 0;
    world.run(31);
    assert_eq!(world.serving(), 1);
    world.run(10);
    (world.moods[0], world.callers) = (Mood::NoCapacity, 1);
    world.run(6);
    assert_eq!((world.machines.len(), world.scaler.ready_in()), (0, None));
    world.moods[0] = Mood::Fine;
    world.run(10);
    assert!(world.scaler.ready_in().is_some());
}

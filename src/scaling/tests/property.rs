//! What has to hold whatever the demand and the providers do.

use proptest::prelude::*;

use super::*;
use crate::testing::seeded;

#[derive(Debug, Clone, Copy)]
enum Happening {
    Rate(u8),
    Callers(u8),
    Mood(usize, Mood),
    Vanishes(usize),
    Exits(usize),
    Restart { with_a_new_definition: bool },
}

fn happening() -> impl Strategy<Value = Happening> {
    let moods = [
        Mood::Fine,
        Mood::NoCapacity,
        Mood::Hangs,
        Mood::Down,
        Mood::Crashes,
        Mood::NeverReady,
        Mood::Sickens,
    ];
    prop_oneof![
        (0..60u8).prop_map(Happening::Rate),
        (0..60u8).prop_map(Happening::Callers),
        (0..3usize, prop::sample::select(moods.to_vec()))
            .prop_map(|(group, mood)| Happening::Mood(group, mood)),
        (0..9usize).prop_map(Happening::Vanishes),
        (0..9usize).prop_map(Happening::Exits),
        any::<bool>().prop_map(|with_a_new_definition| Happening::Restart {
            with_a_new_definition
        }),
    ]
}

fn settings() -> impl Strategy<Value = Scaling> {
    let groups = prop::collection::vec((1..5u8, 1..4u8, 0..2u32, 1..6u32), 1..4);
    let scaling = (groups, 0..3u32, 1..10u32, 0..3u32, 1..20u8).prop_map(
        |(groups, min_workers, max_workers, cold_workers, budget)| {
            let group =
                |(index, (price, speed, min_workers, max_workers)): (usize, (u8, u8, u32, u32))| {
                    Group {
                        min_workers,
                        cold_price: 0.25,
                        start_timeout: Duration::from_secs(20),
                        ..group(
                            &format!("g{index}"),
                            price.into(),
                            speed.into(),
                            max_workers,
                        )
                    }
                };
            let (groups, minute) = (
                groups.into_iter().enumerate().map(group).collect(),
                Duration::from_secs(60),
            );
            let (max_price_per_hour, idle_after, scale_down_after) =
                (budget.into(), minute, minute / 3);
            Scaling {
                min_workers,
                max_workers,
                cold_workers,
                max_price_per_hour,
                idle_after,
                scale_down_after,
                groups,
                ..Scaling::default()
            }
        },
    );
    scaling.prop_filter("the bounds contradict each other", |scaling| {
        scaling.check().is_ok()
    })
}

/// By the cloud's own books, not the scaler's.
fn assert_within_bounds(
    World {
        machines,
        settings,
        intents,
        ..
    }: &World,
) {
    let price = |machine: &Machine| {
        let group = &settings.groups[machine.group];
        if machine.is_stopped {
            group.cold_price
        } else {
            group.price
        }
    };
    assert!(
        machines.values().map(price).sum::<f64>() <= settings.max_price_per_hour,
        "{machines:#?}"
    );
    assert!(machines.len() as u32 <= settings.max_workers);
    for (index, group) in settings.groups.iter().enumerate() {
        assert!(
            machines
                .values()
                .filter(|machine| machine.group == index)
                .count() as u32
                <= group.max_workers
        );
    }
    assert!(
        machines.keys().all(|id| intents.contains(id)),
        "a machine has no record"
    );
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn it_keeps_its_bounds_leaves_no_orphan_and_settles(
        settings in settings(),
        happenings in prop::collection::vec((happening(), 0..120u32), 1..25),
        last_rate in 0..30u8,
    ) {
        let mut world = World::with(settings);
        world.start_time = Duration::from_secs(8);
        for (happening, steps) in happenings {
            let (groups, nth) = (world.moods.len(), |n: usize| world.machines.keys().nth(n).cloned());
            match happening {
                Happening::Rate(rate) => world.rate = rate.into(),
                Happening::Callers(callers) => world.callers = callers.into(),
                Happening::Mood(group, mood) => world.moods[group % groups] = mood,
                Happening::Vanishes(n) => drop(nth(n).map(|id| world.machines.remove(&id))),
                Happening::Exits(n) => drop(nth(n).map(|id| world.machines.entry(id).and_modify(|it| it.exits_at = Some(world.now)))),
                Happening::Restart { with_a_new_definition } => world.restart(with_a_new_definition),
            }
            (0..steps).for_each(|_| (world.step(), assert_within_bounds(&world)).1);
        }

        world.moods.fill(Mood::Fine);
        (world.rate, world.callers) = (last_rate.into(), 0);
        world.watch(700, assert_within_bounds);
        let settled = (world.starts, world.stops, world.sizes());
        world.watch(120, assert_within_bounds);
        prop_assert_eq!((world.starts, world.stops, world.sizes()), settled, "{:#?}", world.status());
        prop_assert!(world.serving() >= world.settings.min_workers.max((last_rate > 0).into()), "{:#?}", world.status());

        world.scaler.close();
        world.run(5);
        prop_assert!(world.machines.is_empty() && world.intents.is_empty() && world.scaler.is_empty());
    }
}

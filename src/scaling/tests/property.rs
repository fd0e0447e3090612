//! A property test of what must hold whatever the demand and the providers do.
//!
//! A *group* is a kind of worker, its *provider* starts it, and a *machine* is one worker as the
//! simulated cloud has it.

use std::time::Duration;

use proptest::prelude::*;

use super::{
    fallbacks::hosted_at,
    machine::{Behavior, FLAWS},
    simulation::{Redefinition, Simulation, group},
};
use crate::{
    config::{Group, ScalingConfig},
    protocol::cluster::Spills,
    testing::seeded,
};

/// Something that happens to the simulation. Groups and machines are given by index. The rate is
/// open-loop requests a second, and the clients are closed-loop. `Restart` kills and restarts the
/// gateway, which finds its groups' definitions changed or unchanged, as it does at a `Reload`.
#[derive(Debug, Clone, Copy)]
enum Change {
    SetRate(u8),
    SetClients(u8),
    /// A fallback begins to take the overflow, whose requests claim this size, or stops taking it.
    SetSpilling(Option<u32>),
    SetLongRequest(Option<u32>),
    SetBehavior(usize, Behavior),
    MachineVanishes(usize),
    MachineExits(usize),
    Restart(Redefinition),
    Reload(Redefinition),
}

impl Change {
    fn apply(self, sim: &mut Simulation) {
        match self {
            Self::SetRate(rate) => sim.rate = rate.into(),
            Self::SetClients(clients) => sim.clients = clients.into(),
            Self::SetSpilling(claim) => sim.spills_as = claim.map(|size| Spills::one(size, size)),
            Self::SetLongRequest(tokens) => sim.long_request = tokens,
            Self::SetBehavior(group, behavior) => {
                let group = group % sim.behaviors.len();
                sim.behaviors[group] = behavior;
            }
            Self::MachineVanishes(index) => {
                if let Some(id) = sim.machines.keys().nth(index).cloned() {
                    sim.machines.remove(&id);
                }
            }
            Self::MachineExits(index) => {
                if let Some(machine) = sim.machines.values_mut().nth(index) {
                    machine.exits_at = Some(sim.now);
                }
            }
            Self::Restart(definition) => sim.restart(definition),
            Self::Reload(definition) => sim.reload(definition),
        }
    }
}

fn any_change() -> impl Strategy<Value = Change> {
    let behaviors = prop::sample::select(vec![
        Behavior::Healthy,
        Behavior::SoldOut,
        Behavior::StartTimesOut,
        Behavior::ProviderDown,
        Behavior::Crashes,
        Behavior::NeverReady,
        Behavior::TurnsUnhealthy,
        Behavior::StopLies,
    ]);
    let definitions = || {
        prop_oneof![
            Just(Redefinition::Unchanged),
            Just(Redefinition::Changed(Behavior::Healthy)),
            any_flaw().prop_map(Redefinition::Changed),
        ]
    };
    prop_oneof![
        (0..60u8).prop_map(Change::SetRate),
        (0..60u8).prop_map(Change::SetClients),
        any::<Option<u32>>().prop_map(Change::SetSpilling),
        prop::option::of(0..5000u32).prop_map(Change::SetLongRequest),
        (0..3usize, behaviors).prop_map(|(group, behavior)| Change::SetBehavior(group, behavior)),
        (0..9usize).prop_map(Change::MachineVanishes),
        (0..9usize).prop_map(Change::MachineExits),
        definitions().prop_map(Change::Restart),
        definitions().prop_map(Change::Reload),
    ]
}

fn any_flaw() -> impl Strategy<Value = Behavior> {
    prop::sample::select(FLAWS.as_slice())
}

fn any_groups() -> impl Strategy<Value = Vec<Group>> {
    prop::collection::vec((1..5u8, 1..4u8, 0..2u32, 1..6u32), 1..4).prop_map(|figures| {
        let mut groups = Vec::new();
        for (price, speed, min_workers, max_workers) in figures {
            let name = format!("g{}", groups.len());
            groups.push(Group {
                min_workers,
                cold_price: 0.25,
                start_timeout: Duration::from_secs(20),
                ..group(&name, price.into(), speed.into(), max_workers)
            });
        }
        groups
    })
}

fn any_valid_settings() -> impl Strategy<Value = ScalingConfig> {
    (any_groups(), 0..3u32, 1..10u32, 0..3u32, 1..20u8)
        .prop_map(
            |(groups, min_workers, max_workers, cold_workers, budget)| ScalingConfig {
                min_workers,
                max_workers,
                cold_workers,
                max_price_per_hour: budget.into(),
                idle_after: Duration::from_secs(60),
                scale_down_after: Duration::from_secs(20),
                groups,
                ..ScalingConfig::default()
            },
        )
        .prop_filter("the bounds contradict each other", |scaling| {
            scaling.check().is_ok()
        })
}

/// Checks the bounds and the budget against the cloud's machines, not the scaler's own count.
fn assert_within_bounds(sim: &Simulation) {
    let settings = &sim.settings;
    let mut price = 0.0;
    let mut machines_by_group = vec![0; settings.groups.len()];
    for (id, machine) in &sim.machines {
        assert!(sim.stored_launches.contains(id), "a machine has no record");
        let group = &settings.groups[machine.group];
        price += if machine.is_suspended {
            group.cold_price
        } else {
            group.price
        };
        machines_by_group[machine.group] += 1;
    }
    assert!(price <= settings.max_price_per_hour, "{:#?}", sim.machines);
    assert!(sim.machines.len() as u32 <= settings.max_workers);
    for (machines, group) in machines_by_group.into_iter().zip(&settings.groups) {
        assert!(machines <= group.max_workers);
    }
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn the_scaler_keeps_its_bounds_leaves_no_orphan_and_settles(
        settings in any_valid_settings(),
        changes in prop::collection::vec((any_change(), 0..120u32), 1..25),
        final_rate in 0..30u8,
        context_lengths in prop::collection::vec(1000..4000u32, 0..4),
        fallback_price in prop::option::of(0.0..20.0),
    ) {
        let fallback = fallback_price.map(hosted_at);
        let mut sim = Simulation::with_settings(ScalingConfig { fallback, ..settings });
        sim.context_lengths = context_lengths;
        sim.start_time = Duration::from_secs(8);
        for (change, steps) in changes {
            change.apply(&mut sim);
            for _ in 0..steps {
                sim.step();
                assert_within_bounds(&sim);
            }
        }

        // With healthy providers, a good definition and a steady load, the pool stops changing. The
        // runs below are given in seconds, each of which is several steps.
        sim.behaviors.fill(Behavior::Healthy);
        sim.reload(Redefinition::Changed(Behavior::Healthy));
        sim.rate = final_rate.into();
        sim.clients = 0;
        sim.run_checking(700, assert_within_bounds);
        let activity = |sim: &Simulation| (sim.starts, sim.stops, sim.running_by_group());
        let settled = activity(&sim);
        sim.run_checking(120, assert_within_bounds);
        prop_assert_eq!(activity(&sim), settled, "{:#?}", sim.status());
        let fewest_serving = sim.settings.min_workers.max(u32::from(final_rate > 0));
        prop_assert!(sim.serving() >= fewest_serving, "{:#?}", sim.status());

        sim.scaler.close();
        sim.run(5);
        prop_assert!(sim.machines.is_empty());
        prop_assert!(sim.stored_launches.is_empty());
        prop_assert!(sim.scaler.is_empty());
    }

    #[test]
    fn a_request_that_some_group_can_hold_gets_a_worker_and_keeps_it(
        groups in any_groups(),
        context_lengths in prop::collection::vec(1000..4000u32, 3),
        tokens in 1000..4000u32,
        rate in 0..30u8,
    ) {
        let fits_somewhere = context_lengths[..groups.len()].iter().any(|&length| length >= tokens);
        let mut sim = Simulation::new(&groups, "scale_down_after=20s");
        sim.start_time = Duration::from_secs(8);
        sim.context_lengths = context_lengths;
        sim.rate = rate.into();
        sim.long_request = Some(tokens);
        sim.run(150);
        sim.run_checking(200, |sim| {
            assert_within_bounds(sim);
            assert_eq!(sim.can_hold(tokens), fits_somewhere, "{:#?}", sim.status());
        });
    }

    #[test]
    fn a_bad_definition_costs_at_most_one_good_worker_and_leaves_none_of_its_own(
        workers in 1..9u32,
        room in 0..3u32,
        flaw in any_flaw(),
        client_error_share in 0.0..0.3,
        interruptions in prop::collection::vec((any::<bool>(), 1..30u32), 0..5),
    ) {
        let group = Group {
            start_timeout: Duration::from_secs(20),
            ..group("a", 1.0, 1.0, workers + room)
        };
        let mut sim = Simulation::new(&[group], &format!("min_workers={workers} scale_down_after=20s unhealthy_timeout=20s"));
        sim.start_time = Duration::from_secs(8);
        sim.client_error_share = client_error_share;
        sim.run(10);
        sim.rate = workers.into();
        sim.run(20);

        sim.reload(Redefinition::Changed(flaw));
        let check = |sim: &Simulation| {
            assert_within_bounds(sim);
            assert!(sim.good_workers() + u32::from(room == 0) >= workers, "{:#?}", sim.status());
        };
        for (is_restart, seconds) in interruptions {
            sim.run_checking(seconds, check);
            // A restart loses the keys' history, which is all that a lone worker is judged by.
            if is_restart && workers + room > 1 {
                sim.restart(Redefinition::Unchanged);
            } else {
                sim.reload(Redefinition::Unchanged);
            }
        }
        sim.run_checking(200, check);
        prop_assert!(sim.good_workers() >= workers, "{:#?}", sim.status());
        prop_assert_eq!(sim.machines.len() as u32, sim.good_workers(), "{:#?}", sim.status());
    }
}

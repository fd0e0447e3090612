//! Tests of rollouts, in which a group's new definition replaces its old one or is halted.
//!
//! A group is a kind of worker. `group` takes a name, a price in dollars per hour, a speed factor
//! and `max_workers`. `Simulation::run` takes seconds.

use std::time::Duration;

use super::{
    machine::{Behavior, FLAWS},
    simulation::{Redefinition, Simulation, group},
};
use crate::{
    config::Group,
    protocol::scaling::{RolloutAction, RolloutState, ScalingStatus},
};

/// Returns a simulation in which this many workers of one group serve `rate` requests a second.
fn serving(workers: u32, max_workers: u32, rate: f64) -> Simulation {
    let settings = format!("min_workers={workers} scale_down_after=20s unhealthy_timeout=20s");
    let group = Group {
        start_timeout: Duration::from_secs(40),
        ..group("a", 1.0, 1.0, max_workers)
    };
    let mut sim = Simulation::new(&[group], &settings);
    sim.run(31);
    sim.rate = rate;
    sim.run(20);
    assert_eq!(sim.serving(), workers);
    sim
}

fn state(sim: &Simulation) -> Option<RolloutState> {
    Some(sim.status().groups.last()?.rollout.as_ref()?.state)
}

fn decide(sim: &mut Simulation, action: RolloutAction) {
    let revision = sim.status().groups[0].rollout.clone().unwrap().revision;
    sim.scaler.decide_rollout("a", &revision, action, sim.now);
}

/// Checks that the pool has this many workers, all of them good, and stays so.
#[track_caller]
fn assert_stays_good(sim: &mut Simulation, workers: u32) {
    let starts = sim.starts;
    sim.run_checking(70, |sim| {
        assert_eq!(sim.good_workers(), workers, "{:#?}", sim.status());
        assert_eq!(sim.machines.len() as u32, workers, "{:#?}", sim.status());
    });
    assert_eq!(sim.starts, starts);
}

#[test]
fn a_bad_definition_is_halted_and_the_old_one_comes_back() {
    for flaw in FLAWS {
        for (workers, max_workers) in [(3, 4), (3, 3), (1, 1)] {
            for change in [Simulation::reload, Simulation::restart] {
                let mut sim = serving(workers, max_workers, 2.0);
                change(&mut sim, Redefinition::Changed(flaw));
                let fewest = workers - u32::from(workers == max_workers);
                sim.run_checking(150, |sim| {
                    assert!(sim.good_workers() >= fewest, "{flaw:?} {:#?}", sim.status());
                    let reason = sim.scaler.reason.to_string();
                    assert!(!reason.contains("max_price_per_hour"), "{flaw:?} {reason}");
                });
                assert_eq!(
                    state(&sim),
                    Some(RolloutState::Halted),
                    "{flaw:?} {:#?}",
                    sim.status()
                );
                assert_stays_good(&mut sim, workers);
            }
        }
    }
}

#[test]
fn without_traffic_a_trial_decides() {
    for max_workers in [1, 2] {
        let mut sim = serving(1, max_workers, 0.0);
        sim.reload(Redefinition::Changed(Behavior::RejectsEveryRequest));
        sim.run(70);
        assert_eq!(state(&sim), Some(RolloutState::Halted));
        assert_stays_good(&mut sim, 1);

        let old_launches = sim.stored_launches.clone();
        sim.reload(Redefinition::Changed(Behavior::Healthy));
        sim.run(45);
        assert!(sim.stored_launches.is_disjoint(&old_launches));
        assert_stays_good(&mut sim, 1);
    }
}

#[test]
fn a_definition_that_passed_without_traffic_is_still_judged_by_its_first_requests() {
    for (behavior, earlier_rate, is_bad) in [
        (Behavior::FailsAfterItsTrial, 2.0, true),
        (Behavior::FailsAfterItsTrial, 0.0, true),
        (Behavior::OutlastsClients, 2.0, true),
        (Behavior::Healthy, 2.0, false),
    ] {
        let mut sim = serving(2, 3, earlier_rate);
        sim.rate = 0.0;
        sim.run(30);
        let old_launches = sim.stored_launches.clone();
        sim.reload(Redefinition::Changed(behavior));
        sim.run(400);
        assert!(sim.stored_launches.is_disjoint(&old_launches));
        assert_eq!(state(&sim), Some(RolloutState::Proving));

        sim.rate = 2.0;
        sim.run(100);
        let expected = is_bad.then_some(RolloutState::Halted);
        assert_eq!(state(&sim), expected, "{behavior:?} {:#?}", sim.status());
        assert_stays_good(&mut sim, 2);
    }
}

#[test]
fn a_definition_whose_clients_all_time_out_is_halted() {
    for max_workers in [1, 2] {
        let mut sim = serving(1, max_workers, 2.0);
        sim.reload(Redefinition::Changed(Behavior::OutlastsClients));
        sim.run(100);
        assert_eq!(state(&sim), Some(RolloutState::Halted));
        assert_stays_good(&mut sim, 1);
    }
}

/// Two minutes bring about five requests, which are too few to be certain.
#[test]
fn an_undecided_definition_is_rolled_back_if_no_old_worker_is_left() {
    let mut sim = serving(1, 1, 2.0);
    sim.rate = 0.04;
    sim.reload(Redefinition::Changed(Behavior::OutlastsClients));
    sim.run(140);
    assert_eq!(state(&sim), Some(RolloutState::Proving));
    sim.run(25);
    assert_eq!(state(&sim), Some(RolloutState::Halted));
    sim.run(40);
    assert_stays_good(&mut sim, 1);
}

#[test]
fn a_crash_after_a_workers_first_minute_halts_a_rollout_that_is_not_complete() {
    let mut sim = serving(1, 2, 2.0);
    sim.reload(Redefinition::Changed(Behavior::Healthy));
    sim.run(95);
    assert_eq!(state(&sim), Some(RolloutState::Proving));
    let (_, machine) = sim.machines.pop_first().unwrap();
    assert!(sim.now - machine.ready_at > Duration::from_secs(60));
    sim.run(1);
    assert_eq!(state(&sim), Some(RolloutState::Halted));
}

#[test]
fn an_accepted_definition_that_does_not_work_is_halted_again() {
    for flaw in [
        Behavior::SoldOut,
        Behavior::Crashes,
        Behavior::NeverReady,
        Behavior::FailsEveryRequest,
    ] {
        for max_workers in [2, 3] {
            let mut sim = serving(2, max_workers, 2.0);
            sim.reload(Redefinition::Changed(flaw));
            sim.run(150);
            decide(&mut sim, RolloutAction::Accept);
            sim.run_checking(150, |sim| assert!(sim.good_workers() + 1 >= max_workers));
            assert_eq!(state(&sim), Some(RolloutState::Halted), "{flaw:?}");
            assert_stays_good(&mut sim, 2);
        }
    }
}

/// Each wave of two workers takes 30 s to start and 10 s to pass.
#[test]
fn a_good_definition_takes_one_start_and_ten_seconds_for_each_quarter_of_the_pool() {
    let mut sim = serving(8, 10, 20.0);
    sim.client_error_share = 0.3;
    sim.run(60);
    let old_launches = sim.stored_launches.clone();
    sim.reload(Redefinition::Changed(Behavior::Healthy));
    sim.run_checking(4 * 42, |sim| assert!(sim.serving() >= 8));
    assert!(sim.stored_launches.is_disjoint(&old_launches));
    assert_stays_good(&mut sim, 8);
    assert_eq!(state(&sim), None);
}

#[test]
fn light_traffic_delays_a_good_definition_by_a_minute_at_most() {
    let mut sim = serving(1, 2, 0.1);
    let old_launches = sim.stored_launches.clone();
    sim.reload(Redefinition::Changed(Behavior::Healthy));
    sim.run(50);
    assert!(sim.stored_launches.is_superset(&old_launches));
    sim.run(45);
    assert!(sim.stored_launches.is_disjoint(&old_launches));
}

#[test]
fn a_halt_outlasts_reloads_and_restarts_and_new_workers_get_the_old_definition() {
    let mut sim = serving(2, 5, 2.0);
    sim.reload(Redefinition::Changed(Behavior::Crashes));
    sim.run(60);
    let rollout = sim.status().groups[0].rollout.clone().unwrap();
    assert!(rollout.reason.contains("exited") && rollout.can_roll_back);
    assert_eq!(rollout.last_output.as_deref(), Some("out of memory"));

    for (workers, change) in [
        (3, Simulation::reload as fn(&mut _, _)),
        (4, Simulation::restart),
    ] {
        sim.settings.min_workers = workers;
        change(&mut sim, Redefinition::Unchanged);
        sim.machines.pop_first();
        sim.run(60);
        assert_eq!(state(&sim), Some(RolloutState::Halted));
        assert_stays_good(&mut sim, workers);
    }
}

#[test]
fn an_operator_can_retry_or_accept_a_halted_definition() {
    let mut sim = serving(2, 3, 2.0);
    sim.reload(Redefinition::Changed(Behavior::Slow));
    sim.run(100);
    decide(&mut sim, RolloutAction::Retry);
    sim.run(1);
    assert_eq!(state(&sim), Some(RolloutState::Proving));
    sim.run(100);
    assert_eq!(state(&sim), Some(RolloutState::Halted));

    decide(&mut sim, RolloutAction::Accept);
    sim.run(20);
    sim.restart(Redefinition::Unchanged);
    sim.run(130);
    assert_eq!(
        (state(&sim), sim.serving(), sim.good_workers()),
        (None, 2, 0)
    );
}

#[test]
fn going_back_to_the_old_config_ends_a_halt_and_replaces_nothing() {
    let mut sim = serving(2, 3, 2.0);
    let good_revision = sim.revision.clone();
    sim.reload(Redefinition::Changed(Behavior::RejectsEveryRequest));
    sim.run(100);
    sim.revision = good_revision;
    sim.reload(Redefinition::Unchanged);
    assert_stays_good(&mut sim, 2);
    assert_eq!(state(&sim), None);
}

#[test]
fn a_pool_at_zero_goes_back_to_the_old_definition() {
    let mut sim = Simulation::new(&[group("a", 1.0, 1.0, 1)], "idle_after=20s");
    sim.rate = 1.0;
    sim.run(60);
    sim.rate = 0.0;
    sim.run(60);
    assert!(sim.machines.is_empty());
    sim.restart(Redefinition::Changed(Behavior::RejectsEveryRequest));
    sim.rate = 1.0;
    sim.run(80);
    assert_stays_good(&mut sim, 1);
}

#[test]
fn a_spare_is_replaced_only_by_one_that_has_passed() {
    for max_workers in [1, 2] {
        let mut sim = Simulation::new(&[group("a", 1.0, 1.0, max_workers)], "cold_workers=1");
        sim.run(60);
        let first_spare = sim.stored_launches.clone();
        sim.reload(Redefinition::Changed(Behavior::FailsEveryRequest));
        sim.run(100);
        assert_eq!(state(&sim), Some(RolloutState::Halted));
        assert_eq!(sim.stored_launches == first_spare, max_workers == 2);
        let spares = Vec::from_iter(
            sim.machines
                .values()
                .map(|spare| (spare.is_suspended, spare.behavior)),
        );
        assert_eq!(spares, [(true, Behavior::Healthy)]);

        let old_spare = sim.stored_launches.clone();
        sim.reload(Redefinition::Changed(Behavior::Healthy));
        sim.run(120);
        assert!(sim.stored_launches.is_disjoint(&old_spare));
        assert_eq!(
            (sim.machines.len(), sim.running_by_group(), state(&sim)),
            (1, vec![0], Some(RolloutState::Proving))
        );
    }
}

#[test]
fn a_spare_gives_up_its_room_before_a_serving_worker_does() {
    let mut sim = Simulation::new(&[group("a", 1.0, 1.0, 3)], "min_workers=2 cold_workers=3");
    sim.run(100);
    let old_launches = sim.stored_launches.clone();
    sim.reload(Redefinition::Changed(Behavior::Healthy));
    sim.run_checking(300, |sim| {
        assert!(sim.serving() >= 2, "{:#?}", sim.status())
    });
    assert!(sim.stored_launches.is_disjoint(&old_launches));
    assert_eq!((sim.machines.len(), sim.running_by_group()), (3, vec![2]));
}

#[test]
fn a_halt_with_no_known_old_definition_keeps_the_old_workers_until_none_is_left() {
    let mut sim = serving(2, 3, 2.0);
    sim.knows_previous_definition = false;
    sim.restart(Redefinition::Changed(Behavior::RejectsEveryRequest));
    sim.run(100);
    assert!(
        !sim.status().groups[0]
            .rollout
            .as_ref()
            .unwrap()
            .can_roll_back
    );
    sim.machines.pop_first();
    assert_stays_good(&mut sim, 1);
    assert!(
        sim.status()
            .reason
            .contains("the rollout of group a is halted")
    );

    sim.machines.clear();
    sim.run(40);
    assert_eq!(sim.serving(), 2);
}

#[test]
fn a_halt_ends_if_the_old_definition_keeps_failing_too() {
    let mut sim = serving(1, 1, 0.0);
    sim.behaviors[0] = Behavior::SoldOut;
    sim.reload(Redefinition::Changed(Behavior::Healthy));
    sim.run(30);
    assert_eq!(state(&sim), Some(RolloutState::Halted));
    sim.run(1200);
    let status = sim.status();
    let tried_again = |text: &str| text.contains("the previous definition keeps failing too");
    assert!(
        status
            .decisions
            .iter()
            .any(|decision| tried_again(&decision.text))
    );
    assert!(sim.starts < 40, "{}", sim.starts);
}

#[test]
fn a_cheaper_group_that_is_added_has_to_pass_before_it_takes_over() {
    for (flaw, by_group) in [
        (Behavior::Healthy, [0, 1]),
        (Behavior::RejectsSomeRequests, [1, 0]),
    ] {
        let mut sim = serving(1, 2, 2.0);
        sim.add_group(group("cheap", 0.1, 1.0, 2), flaw);
        sim.run_checking(200, |sim| assert!(sim.good_workers() >= 1));
        assert_eq!(sim.running_by_group(), by_group, "{:#?}", sim.status());
        assert_stays_good(&mut sim, 1);
    }
}

#[test]
fn a_reload_keeps_what_the_scaler_has_learned() {
    let mut sim = serving(2, 3, 2.0);
    let before = sim.status();
    sim.settings.groups[0].price = 1.5;
    sim.reload(Redefinition::Unchanged);
    sim.step();
    let after = sim.status();
    let learned = |status: &ScalingStatus| {
        let group = &status.groups[0];
        (
            group.start_seconds,
            group.capacity.map(f64::round),
            group.launched,
            status.decisions.len(),
        )
    };
    assert_eq!(learned(&after), learned(&before));
    assert!(after.groups[0].start_seconds.is_some() && after.load > 0.0);
    assert!(after.groups[0].dollars_spent > before.groups[0].dollars_spent);
    assert_eq!(after.price_per_hour, 3.0);
}

#[test]
fn a_providers_bad_template_is_halted_until_it_changes_again() {
    for next_template in ["", "mended"] {
        let mut sim = serving(2, 3, 2.0);
        let old_launches = sim.stored_launches.clone();
        sim.template = "bad";
        sim.behaviors[0] = Behavior::RejectsSomeRequests;
        sim.run(100);
        sim.restart(Redefinition::Unchanged);
        assert_stays_good(&mut sim, 2);
        assert_eq!(state(&sim), Some(RolloutState::Halted));

        sim.template = next_template;
        sim.behaviors[0] = Behavior::Healthy;
        sim.run(130);
        assert_eq!((state(&sim), sim.good_workers()), (None, 2));
        assert_eq!(
            sim.stored_launches == old_launches,
            next_template.is_empty()
        );
    }
}

#[test]
fn a_restart_does_not_put_a_draining_worker_of_a_halted_definition_back_to_work() {
    let mut sim = serving(2, 3, 2.0);
    sim.reload(Redefinition::Changed(Behavior::RejectsEveryRequest));
    sim.run(20);
    sim.hold_requests(1);
    sim.run(20);
    assert_eq!((sim.machines.len(), sim.serving()), (3, 2));
    sim.restart(Redefinition::Unchanged);
    sim.run_checking(10, |sim| assert_eq!(sim.serving(), 2));
}

#[test]
fn one_groups_stuck_rollout_does_not_hold_up_anothers() {
    let groups = ["a", "b"].map(|name| Group {
        min_workers: 1,
        ..group(name, 1.0, 1.0, 2)
    });
    let mut sim = Simulation::new(&groups, "");
    sim.run(40);
    let old_launches = sim.stored_launches.clone();
    sim.behaviors[0] = Behavior::NeverReady;
    sim.reload(Redefinition::Changed(Behavior::Healthy));
    sim.run(45);
    let left = Vec::from_iter(
        old_launches
            .intersection(&sim.stored_launches)
            .map(|id| id.group()),
    );
    assert_eq!((left, sim.good_workers()), (vec!["a"], 2));
}

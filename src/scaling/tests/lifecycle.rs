//! Tests what becomes of single launches (ordered workers): drains, failures, spares (suspended
//! workers), restarts and updates.
//!
//! A group is a kind of worker. `group` takes a name, a price in dollars per hour, a speed factor
//! and `max_workers`. `Simulation::run` takes seconds.

use std::time::Duration;

use super::{
    machine::{Behavior, Machine},
    simulation::{OWNER_TAG, Redefinition, Simulation, group},
};
use crate::{config::Group, protocol::ids::LaunchId};

/// Returns a simulation in which `min_workers` workers of one group are serving.
fn with_ready_workers(min_workers: u32, max_workers: u32, settings: &str) -> Simulation {
    let mut sim = Simulation::new(
        &[group("a", 1.0, 1.0, max_workers)],
        &format!("min_workers={min_workers} {settings}"),
    );
    sim.run(100);
    assert_eq!(sim.serving(), min_workers);
    sim
}

#[test]
fn a_drain_cuts_no_request_before_drain_timeout() {
    for (request_seconds, drain_seconds) in [(10, 10), (100, 30)] {
        let mut sim = with_ready_workers(3, 3, "drain_timeout=30s");
        sim.hold_requests(1);
        sim.scaler.settings.min_workers = 1;
        sim.run(drain_seconds);
        assert_eq!(sim.serving(), 1);
        assert_eq!(sim.machines.len(), 3);

        if request_seconds <= drain_seconds {
            sim.hold_requests(0);
        }
        sim.run(1);
        assert_eq!(sim.machines.len(), 1);
    }
}

#[test]
fn a_draining_worker_goes_back_to_work_before_a_new_one_is_started() {
    let mut sim = with_ready_workers(2, 5, "");
    sim.hold_requests(1);
    for min_workers in [1, 2] {
        sim.scaler.settings.min_workers = min_workers;
        sim.run(5);
        assert_eq!(sim.serving(), min_workers);
        assert_eq!(sim.starts, 2);
    }
}

#[test]
fn a_crash_loop_backs_off_and_status_shows_why() {
    for (behavior, why) in [
        (Behavior::Crashes, "exited"),
        (Behavior::NeverReady, "start_timeout (1s): loading"),
        (Behavior::StartTimesOut, "no answer"),
    ] {
        let group = Group {
            start_timeout: Duration::from_secs(1),
            ..group("a", 1.0, 1.0, 20)
        };
        let mut sim = Simulation::new(&[group], "min_workers=1");
        sim.behaviors[0] = behavior;
        sim.start_time = Duration::ZERO;
        sim.run(60);
        let status = &sim.status().groups[0];
        assert!((5..=7).contains(&sim.starts), "{status:?}");
        let last_failure = status.last_failure.as_ref().unwrap();
        assert!(last_failure.contains(why), "{status:?}");
        assert_eq!(status.last_output.as_deref(), Some("out of memory"));
        assert_eq!(sim.scaler.ready_in(), None);

        sim.behaviors[0] = Behavior::Healthy;
        sim.run(130);
        assert_eq!(sim.serving(), 1);
        assert_eq!(sim.status().groups[0].last_failure, None);
    }
}

#[test]
fn followers_are_told_to_expect_a_worker_until_it_has_had_time_to_join_them() {
    #[track_caller]
    fn assert_published(sim: &Simulation, launches: usize, ready_in_seconds: Option<u64>) {
        let published = sim.scaler.leader_status(sim.now);
        assert_eq!(published.scaling.launches.len(), launches);
        assert_eq!(
            published.ready_in,
            ready_in_seconds.map(Duration::from_secs)
        );
    }

    let mut sim = Simulation::new(&[group("a", 1.0, 1.0, 1)], "min_workers=1");
    sim.run(29);
    assert_eq!(sim.serving(), 0);
    assert_published(&sim, 1, Some(4));

    sim.run(5);
    assert_eq!(sim.serving(), 1);
    assert_eq!(sim.scaler.ready_in(), None);
    assert_published(&sim, 0, Some(1));

    sim.run(2);
    assert_published(&sim, 0, None);
}

#[test]
fn a_failing_group_is_tried_one_worker_at_a_time() {
    for behavior in [
        Behavior::SoldOut,
        Behavior::StartTimesOut,
        Behavior::ProviderDown,
        Behavior::Crashes,
        Behavior::TurnsUnhealthy,
    ] {
        let mut sim = Simulation::new(&[group("a", 1.0, 1.0, 100)], "min_workers=20");
        sim.behaviors[0] = behavior;
        sim.run(3600);
        // Unhealthy workers may recover, so they count as failed only after a full set of
        // replacements has been ordered.
        let full_sets = if behavior == Behavior::TurnsUnhealthy {
            2
        } else {
            1
        };
        // Pauses that double from 1 s up to 5 minutes allow about 20 retries in an hour.
        let single_retries = 25;
        assert!(
            sim.starts <= full_sets * 20 + single_retries,
            "{behavior:?}: {}",
            sim.starts
        );
    }
}

#[test]
fn a_spare_is_made_beforehand_and_resumes_quickly() {
    let group = Group {
        cold_price: 0.1,
        ..group("a", 1.0, 1.0, 5)
    };
    let mut sim = Simulation::new(&[group], "cold_workers=2 idle_after=20s");
    sim.run(100);
    assert_eq!(sim.running_by_group(), [0]);
    assert_eq!(sim.machines.len(), 2);
    assert_eq!(sim.status().price_per_hour, 0.2);

    sim.restart(Redefinition::Unchanged);
    sim.run(100);
    sim.clients = 1;
    sim.run(5);
    assert_eq!(sim.serving(), 1);

    sim.clients = 0;
    sim.run(30);
    assert_eq!(sim.running_by_group(), [0]);
    assert_eq!(sim.machines.len(), 2);
    assert_eq!(sim.starts, 2);
}

#[test]
fn a_restart_adopts_what_runs_and_stops_only_its_own_orphans() {
    let mut sim = Simulation::new(&[group("a", 1.0, 1.0, 9)], "");
    sim.clients = 10;
    sim.run(200);
    let own_orphan = LaunchId::new("a", OWNER_TAG, 999);
    let foreign = LaunchId::new("a", OWNER_TAG + 1, 1);
    for id in [&own_orphan, &foreign] {
        let mut machine = Machine::new(0, Behavior::Healthy, sim.now);
        machine.is_suspended = true;
        sim.machines.insert(id.clone(), machine);
    }
    let never_started = LaunchId::new("a", OWNER_TAG, 998);
    sim.stored_launches.insert(never_started);

    sim.restart(Redefinition::Unchanged);
    sim.run_checking(600, |sim| assert_eq!(sim.serving(), 3));
    assert_eq!(sim.starts, 3);
    assert_eq!(sim.stored_launches.len(), 3);
    assert!(!sim.machines.contains_key(&own_orphan));
    assert!(sim.machines.contains_key(&foreign));
}

#[test]
fn an_update_keeps_the_pool_whole_if_there_is_room_and_loses_one_at_a_time_if_not() {
    for (max_workers, fewest_serving) in [(4, 3), (3, 2)] {
        let mut sim = with_ready_workers(3, max_workers, "");
        let old_launches = sim.stored_launches.clone();
        sim.restart(Redefinition::Changed(Behavior::Healthy));
        sim.run_checking(300, |sim| {
            assert!(sim.serving() >= fewest_serving);
            assert!(sim.machines.len() <= max_workers as usize);
        });
        assert_eq!(sim.serving(), 3);
        assert_eq!(sim.starts, 6);
        assert!(sim.stored_launches.is_disjoint(&old_launches));
    }
}

#[test]
fn a_machine_that_outlives_its_stop_stays_on_record_and_takes_its_room() {
    let mut sim = with_ready_workers(2, 2, "");
    sim.behaviors[0] = Behavior::StopLies;
    sim.reload(Redefinition::Changed(Behavior::Healthy));
    sim.run_checking(100, |sim| {
        assert!(sim.machines.keys().eq(&sim.stored_launches))
    });
    assert_eq!((sim.starts, sim.status().price_per_hour), (2, 2.0));

    sim.behaviors[0] = Behavior::Healthy;
    sim.run(300);
    assert_eq!((sim.starts, sim.serving()), (4, 2));
}

#[test]
fn a_client_is_told_to_retry_when_the_worker_is_due() {
    let group = Group {
        start_time: Some(Duration::from_secs(30)),
        ..group("a", 1.0, 1.0, 5)
    };
    let mut sim = Simulation::new(&[group], "");
    sim.clients = 1;
    for (run_seconds, retry_seconds) in [(1, 15), (24, 6), (4, 2)] {
        sim.run(run_seconds);
        assert_eq!(sim.scaler.ready_in().unwrap().as_secs(), retry_seconds);
    }
}

#[test]
fn a_start_survives_idle_after_and_clients_are_told_to_wait_for_one_that_follows_a_refusal() {
    let mut sim = Simulation::new(&[group("a", 1.0, 1.0, 5)], "idle_after=5s");
    sim.clients = 1;
    sim.run(1);
    sim.clients = 0;
    sim.run(31);
    assert_eq!(sim.serving(), 1);

    sim.run(10);
    sim.behaviors[0] = Behavior::SoldOut;
    sim.clients = 1;
    sim.run(6);
    assert!(sim.machines.is_empty());
    assert_eq!(sim.scaler.ready_in(), None);

    sim.behaviors[0] = Behavior::Healthy;
    sim.run(10);
    assert!(sim.scaler.ready_in().is_some());
}

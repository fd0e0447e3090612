//! Tests of routing to workers that are far away.

use super::*;

/// Returns a pool whose workers are these round trips away, and have run requests of `seconds`.
fn pool_at(policy: Policy, slots: u32, round_trips_ms: &[u32], seconds: f64) -> TestPool {
    let prices = vec![0.0; round_trips_ms.len()];
    let mut test = TestPool::new(policy, Some(slots), &prices);
    for _ in 0..40 * prices.len() {
        test.route_and_run(&vec![seconds; prices.len()]);
    }
    for (sidecar, &round_trip_ms) in test.sidecars.iter_mut().zip(round_trips_ms) {
        sidecar.round_trip_ms = round_trip_ms;
    }
    test.advance(0.0);
    test
}

#[test]
fn a_worker_is_sent_as_many_requests_ahead_as_its_distance_would_waste() {
    // Each case has the slots, the round trip, a request's seconds and the requests sent ahead.
    let cases = [
        (8, 0, 1.0, 0..=0),
        (8, 9, 0.01, 0..=0),
        (8, 300, 1.0, 5..=8),
        (8, 300, 0.1, 50..=80),
        (8, 300, 60.0, 0..=0),
        (1, 300, 3.0, 1..=1),
        (1, u32::MAX, 1.0, 5..=7),
    ];
    for (slots, round_trip_ms, seconds, expected) in cases {
        let mut test = pool_at(Policy::Balanced, slots, &[round_trip_ms], seconds);
        let ahead = std::iter::from_fn(|| test.route(100)).count() as u32 - slots;
        assert!(
            expected.contains(&ahead),
            "{ahead} for {slots} slots, {round_trip_ms} ms and {seconds} s"
        );
    }
}

#[test]
fn the_nearer_of_two_equal_workers_is_preferred() {
    let mut test = pool_at(Policy::Balanced, 8, &[300, 0], 1.0);
    for _ in 0..10 {
        assert_eq!(test.route_and_run(&[1.0, 1.0]), 1);
    }
}

#[test]
fn policies_that_weigh_no_wait_fill_the_free_slots_before_they_send_ahead() {
    for policy in [Policy::LeastLoad, Policy::RoundRobin] {
        let mut test = pool_at(policy, 4, &[300, 0], 1.0);
        test.sidecars[1].slots = Some(8);
        test.advance(0.0);
        assert_eq!(test.burst(12, 100), [4, 8]);
        assert_eq!(test.burst(1, 100), [5, 8]);
    }
}

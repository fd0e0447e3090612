//! Tests of which worker each policy picks.
//!
//! `TestPool::new` takes the policy, each worker's slots (`None` for no limit) and the workers'
//! prices. A request's *cost*, the number given to `route`, is the most output tokens that it is
//! expected to make. `burst` takes a number of requests and the cost of each.

use super::*;

#[test]
fn a_burst_between_reports_is_spread_evenly() {
    for policy in [Policy::Balanced, Policy::LeastLoad, Policy::RoundRobin] {
        let mut small = TestPool::new(policy, None, &[1.0; 4]);
        assert_eq!(small.burst(100, 500), [25; 4], "{policy:?}");
        let mut large = TestPool::new(policy, None, &[1.0; 500]);
        assert_eq!(large.burst(1500, 500), [3; 500], "{policy:?}");
    }
}

#[test]
fn balanced_sends_light_load_to_the_cheap_worker_and_heavy_load_to_both() {
    let mut test = TestPool::new(Policy::Balanced, Some(16), &[3.0, 1.0]);
    let mut picks_by_worker = [0; 2];
    for _ in 0..100 {
        picks_by_worker[test.route_and_run(&[1.3, 1.3])] += 1;
    }
    assert!(picks_by_worker[1] >= 95, "{picks_by_worker:?}");
    let loads = test.burst(20, 100);
    assert!(loads[1] > loads[0] && loads[0] >= 6, "{loads:?}");
}

#[test]
fn balanced_finds_out_that_the_expensive_worker_is_far_faster() {
    let mut test = TestPool::new(Policy::Balanced, Some(16), &[3.0, 1.0]);
    let mut picks = Vec::new();
    for _ in 0..40 {
        picks.push(test.route_and_run(&[0.5, 2.0]));
    }
    assert_eq!(picks[0], 1);
    assert_eq!(picks[25..], [0; 15]);
}

#[test]
fn balanced_weighs_open_cost_and_not_only_requests() {
    let mut test = TestPool::new(Policy::Balanced, None, &[1.0; 2]);
    let long = test.route(2000).unwrap();
    let short = test.route(10).unwrap();
    assert_ne!(long.worker, short.worker);
    assert_eq!(test.route(500).unwrap().worker, short.worker);
}

#[test]
fn cheapest_fills_workers_in_order_of_price_up_to_the_latency_target() {
    // At the assumed speed, each other request delays 256 tokens by 0.32 s. So a request that ran
    // beside seven others would miss the target of 2 s.
    let mut test = TestPool::new(Policy::Cheapest, None, &[3.0, 1.0, 2.0]);
    assert_eq!(test.burst(10, 256), [0, 7, 3]);
    assert_eq!(test.burst(20, 256), [8, 12, 10]);
}

#[test]
fn a_prefix_stays_on_its_worker_although_another_is_idle() {
    let mut test = TestPool::new(Policy::Balanced, Some(16), &[1.0; 4]);
    let mut picks = Vec::new();
    for prefix in ["a", "b", "a", "a", "b", "a", "b", "b"] {
        let request = test.request_with_prefix(prefix);
        let routed = test.try_assign(&request).unwrap();
        test.start(routed, 100);
        test.advance(1.0);
        picks.push(routed.worker);
    }
    assert_eq!(picks, [0, 1, 0, 0, 1, 0, 1, 1]);
}

#[test]
fn a_popular_prefix_spreads_even_over_workers_without_a_slot_limit() {
    let mut test = TestPool::new(Policy::Balanced, None, &[1.0; 4]);
    for _ in 0..200 {
        let request = test.request_with_prefix("popular");
        test.try_assign(&request).unwrap();
    }
    let loads = test.loads();
    assert!(
        loads.iter().all(|load| (45..=55).contains(load)),
        "{loads:?}"
    );
}

#[test]
fn load_that_only_the_engines_gauges_show_is_avoided_but_takes_no_slot() {
    let mut test = TestPool::new(Policy::Balanced, Some(8), &[1.0; 2]);
    test.sidecars[0].foreign_requests = 100;
    test.advance(0.0);
    assert_eq!(test.burst(8, 100), [0, 8]);
    test.set_drained(1, true);
    assert_eq!(test.burst(8, 100), [8, 8]);
}

#[test]
fn a_worker_that_returns_to_a_busy_pool_gets_a_slow_start() {
    for (seconds_since_return, expected) in [(0.0, 4..=7), (10.0, 10..=10)] {
        let mut test = TestPool::new(Policy::Balanced, None, &[1.0; 2]);
        test.set_drained(1, true);
        for _ in 0..20 {
            let request = test.route(100).unwrap();
            test.start(request, 100);
        }
        test.advance(60.0);
        test.set_drained(1, false);
        test.advance(0.0);
        test.advance(seconds_since_return);
        let taken = test.burst(10, 100)[1];
        assert!(
            expected.contains(&taken),
            "{taken} after {seconds_since_return} s"
        );
    }
}

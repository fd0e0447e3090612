use super::*;
use crate::request::prefix::Prefix;

#[test]
fn a_burst_between_reports_is_spread_evenly() {
    for policy in [Policy::Balanced, Policy::LeastLoad, Policy::RoundRobin] {
        assert_eq!(
            Rig::new(policy, None, &[1.0; 4]).burst(100, 500),
            [25; 4],
            "{policy:?}"
        );
        assert_eq!(
            Rig::new(policy, None, &[1.0; 500]).burst(1500, 500),
            [3; 500],
            "{policy:?}"
        );
    }
}

#[test]
fn balanced_sends_light_load_to_the_cheap_worker_and_heavy_load_to_both() {
    let mut rig = Rig::new(Policy::Balanced, Some(16), &[3.0, 1.0]);
    let to_cheap = (0..100).filter(|_| rig.serve(&[1.3, 1.3]) == 1).count();
    assert!(to_cheap >= 95, "{to_cheap}");
    let loads = rig.burst(20, 100);
    assert!(loads[1] > loads[0] && loads[0] >= 6, "{loads:?}");
}

#[test]
fn balanced_finds_out_that_the_dear_worker_is_far_faster() {
    let mut rig = Rig::new(Policy::Balanced, Some(16), &[3.0, 1.0]);
    let picks: Vec<_> = (0..40).map(|_| rig.serve(&[0.5, 2.0])).collect();
    assert_eq!((picks[0], &picks[25..]), (1, &[0; 15][..]));
}

#[test]
fn balanced_weighs_open_cost_not_only_requests() {
    let mut rig = Rig::new(Policy::Balanced, None, &[1.0; 2]);
    let (long, short) = (rig.route(2000).unwrap().0, rig.route(10).unwrap().0);
    assert_ne!(long, short);
    assert_eq!(rig.route(500).unwrap().0, short);
}

#[test]
fn cheapest_fills_workers_in_order_of_price_up_to_the_target() {
    // At the assumed speed, each neighbour delays 256 tokens by 0.32 s, so a seventh would pass the 2 s target.
    let mut rig = Rig::new(Policy::Cheapest, None, &[3.0, 1.0, 2.0]);
    assert_eq!(rig.burst(10, 256), [0, 7, 3]);
    assert_eq!(rig.burst(20, 256), [8, 12, 10]);
}

impl Rig {
    /// A request with a prompt of 3,000 tokens that all of this name share.
    pub(super) fn sharing(&mut self, name: &str) -> SlotRequest {
        let mut demand = self.demand("app", 100);
        demand.info.flow = Flow::Proxy;
        demand.info.prompt_tokens = 3000;
        demand.info.prefix = Prefix::named(name, 3000);
        demand
    }
}

#[test]
fn a_prefix_stays_on_its_worker_although_another_is_idle() {
    let mut rig = Rig::new(Policy::Balanced, Some(16), &[1.0; 4]);
    let mut homes = Vec::new();
    for name in ["a", "b", "a", "a", "b", "a", "b", "b"] {
        let demand = rig.sharing(name);
        let request = rig.place(&demand).unwrap();
        rig.start(request, 100);
        rig.pass(1.0);
        homes.push(request.0);
    }
    assert_eq!(homes, [0, 1, 0, 0, 1, 0, 1, 1]);
}

#[test]
fn a_popular_prefix_spreads_even_over_workers_without_a_slot_limit() {
    let mut rig = Rig::new(Policy::Balanced, None, &[1.0; 4]);
    for _ in 0..200 {
        let demand = rig.sharing("popular");
        rig.place(&demand).unwrap();
    }
    assert!(
        rig.loads().iter().all(|load| (45..=55).contains(load)),
        "{:?}",
        rig.loads()
    );
}

#[test]
fn load_that_only_the_engines_gauges_show_is_avoided_but_takes_no_slot() {
    let mut rig = Rig::new(Policy::Balanced, Some(8), &[1.0; 2]);
    rig.sidecars[0].foreign = 100;
    rig.pass(0.0);
    assert_eq!(rig.burst(8, 100), [0, 8]);
    rig.pool.drain(&rig.sidecars[1].id.clone(), true);
    assert_eq!(rig.burst(8, 100), [8, 8]);
}

#[test]
fn a_worker_that_returns_to_a_busy_pool_is_eased_in() {
    for (seconds_back, expected) in [(0.0, 4..=7), (10.0, 10..=10)] {
        let mut rig = Rig::new(Policy::Balanced, None, &[1.0; 2]);
        let id = rig.sidecars[1].id.clone();
        rig.pool.drain(&id, true);
        for _ in 0..20 {
            let request = rig.route(100).unwrap();
            rig.start(request, 100);
        }
        rig.pass(60.0);
        rig.pool.drain(&id, false);
        rig.pass(0.0);
        rig.pass(seconds_back);
        let taken = rig.burst(10, 100)[1];
        assert!(expected.contains(&taken), "{taken} after {seconds_back} s");
    }
}

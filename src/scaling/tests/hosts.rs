//! Tests of how the scaler chooses among the hosts of an `ssh` group. Host `a` has the provider index
//! 0, `b` has 1 and `c` has 2.

use std::{collections::HashMap, time::Instant};

use crate::{
    config::{ScalingConfig, parse},
    protocol::ids::LaunchId,
    scaling::{
        GpuLedger, GroupSetup, Order, Placement, PoolSnapshot, ProviderCall, ProviderError,
        STEP_INTERVAL, Scaler, TrafficTotals,
    },
    speed::Speed,
};

struct Rack {
    scaler: Scaler,
    ledger: GpuLedger,
    now: Instant,
}

impl Rack {
    fn new(min_workers: u32, group_keys: &str) -> Self {
        let file = format!(
            "[[endpoints]]\nname = 'e'\nscaling.min_workers = {min_workers}\n\
             [[endpoints.groups]]\nname = 'g'\nprovider = 'ssh'\nhosts = ['a', 'b', 'c']\n\
             command = ['vllm', '{{port}}']\n{group_keys}"
        );
        let config = parse(file.as_bytes(), &|_, _| None).unwrap();
        let now = Instant::now();
        let mut scaler = Scaler::new(ScalingConfig::default(), &[], 1, 0, now);
        let setup = GroupSetup {
            host_providers: vec![0, 1, 2],
            ..GroupSetup::default()
        };
        let place = |_: &LaunchId, _| -> Placement { unreachable!() };
        scaler.configure(config.endpoints[0].scaling.clone(), vec![setup], place, now);
        Self {
            scaler,
            ledger: GpuLedger::default(),
            now,
        }
    }

    /// Runs for some seconds, and returns the provider and the GPUs of each start. The hosts in
    /// `refusing` refuse theirs.
    fn run(&mut self, seconds: u32, refusing: &[usize]) -> Vec<(usize, String)> {
        let mut starts = Vec::new();
        for _ in 0..4 * seconds {
            self.now += STEP_INTERVAL;
            let name = "e".into();
            let orders =
                self.scaler
                    .step_with_gpus(empty_pool(), &mut self.ledger, &name, self.now);
            for order in orders {
                if let Order::Call {
                    call: ProviderCall::Start,
                    id,
                    provider_index,
                    ..
                } = order
                {
                    starts.push((provider_index, self.ledger.held_by(&id).join(",")));
                    let result = if refusing.contains(&provider_index) {
                        Err(ProviderError::Refused("no vllm".into()))
                    } else {
                        Ok(String::new())
                    };
                    self.scaler.handle_call_result(&id, result, self.now);
                }
            }
        }
        starts
    }

    fn hosts_started(&mut self, seconds: u32, refusing: &[usize]) -> Vec<usize> {
        let starts = self.run(seconds, refusing).into_iter();
        starts.map(|(host, _)| host).collect()
    }

    fn set_reachable(&mut self, host: usize, is_reachable: bool) {
        let list = is_reachable.then(HashMap::new).ok_or("down".into());
        self.scaler
            .handle_provider_list(host, list, self.now, self.now);
    }
}

fn empty_pool() -> PoolSnapshot {
    PoolSnapshot {
        traffic: TrafficTotals::default(),
        waiting: 0,
        running: 0,
        speed: Speed {
            step_alone: 0.01,
            step_per_extra_request: 0.0,
            prefill_per_token: 0.0,
        },
        workers: Vec::new(),
        evidence: Vec::new(),
        asked_contexts: Vec::new(),
    }
}

#[test]
fn workers_are_spread_over_the_hosts_and_their_gpus() {
    let starts = Rack::new(4, "gpus = [0, 1, 2, 3]\ngpus_per_worker = 2").run(1, &[]);
    let expected = [(0, "0,1"), (1, "0,1"), (2, "0,1"), (0, "2,3")];
    assert_eq!(starts, expected.map(|(host, gpus)| (host, gpus.into())));
}

#[test]
fn an_unreachable_host_is_skipped_and_its_share_is_not_put_on_the_others() {
    let mut rack = Rack::new(3, "");
    rack.set_reachable(0, false);
    assert_eq!(rack.hosts_started(5, &[]), [1, 2]);
    let status = rack.scaler.status(rack.now);
    assert_eq!(status.groups[0].host_errors, ["on a, down"]);
    assert_eq!(status.groups[0].list_error, None);
    assert!(status.reason.contains("hosts"), "{}", status.reason);

    rack.set_reachable(0, true);
    assert_eq!(rack.hosts_started(1, &[]), [0]);
}

#[test]
fn a_worker_that_never_joins_from_an_unreachable_host_is_replaced_and_keeps_its_gpu() {
    let mut rack = Rack::new(1, "gpus = [0]\nmax_workers = 1");
    assert_eq!(rack.hosts_started(5, &[]), [0]);
    rack.set_reachable(0, false);
    assert!(rack.hosts_started(20, &[]).is_empty());
    rack.set_reachable(0, false);
    assert_eq!(rack.hosts_started(3, &[]), [1]);
    assert_eq!(rack.scaler.status(rack.now).gpu_holders.len(), 2);
}

#[test]
fn a_failed_start_moves_on_to_the_next_host_within_seconds() {
    assert_eq!(Rack::new(1, "").hosts_started(4, &[0, 1]), [0, 1, 2]);
}

#[test]
fn a_group_that_fails_on_every_host_backs_off() {
    let starts = Rack::new(1, "").run(600, &[0, 1, 2]).len();
    assert!((4..15).contains(&starts), "{starts}");
}

//! Routing by model, by context length, and around the routes that a worker lacks.

use proptest::prelude::*;

use super::*;
use crate::{
    protocol::models::{ModelInfo, RouteAndModel},
    slots::RequestEnd,
    testing::seeded,
};

const CHAT: &str = "/v1/chat/completions";

fn model(name: &str, max_model_len: u32) -> ModelInfo {
    ModelInfo {
        name: name.into(),
        base: None,
        max_model_len: Some(max_model_len),
        loaded: true,
    }
}

fn needing(model: &str) -> Needs {
    Needs {
        model: Some(model.into()),
        ..Needs::default()
    }
}

impl TestPool {
    /// Creates a pool with one worker for each list of models.
    fn with_models(policy: Policy, slots: u32, lists: Vec<Vec<ModelInfo>>) -> Self {
        let mut test = Self::new(policy, Some(slots), &vec![1.0; lists.len()]);
        for (sidecar, models) in test.sidecars.iter_mut().zip(lists) {
            sidecar.models = models.into();
        }
        test.advance(0.0);
        test
    }

    /// Creates a pool of three workers with one slot each, of which only the last has `sql`.
    fn with_one_adapter() -> Self {
        let base = vec![model("base", 4096)];
        let adapted = vec![model("base", 4096), model("sql", 4096)];
        Self::with_models(Policy::Balanced, 1, vec![base.clone(), base, adapted])
    }

    fn proxied(&mut self, needs: Needs) -> SlotRequest {
        let mut request = self.request("app", 100);
        request.info.flow = Flow::Proxy;
        SlotRequest { needs, ..request }
    }

    /// Returns the worker that a request would get, and leaves its slot free.
    fn worker_for(&mut self, needs: Needs) -> Option<usize> {
        let request = self.proxied(needs);
        let routed = self.try_assign(&request)?;
        self.release(routed);
        Some(routed.worker)
    }

    /// Has a worker finish a chat, or answer it with 404.
    fn answer_chat(&mut self, worker: usize, is_served: bool) {
        let entry = JournalEntry {
            asked: Some(RouteAndModel {
                route: CHAT.into(),
                model: None,
            }),
            ..journal_entry(self.new_ticket(), 10)
        };
        let ticket = entry.ticket;
        self.admit(worker, entry);
        let outcome = if is_served {
            Outcome::Completed
        } else {
            Outcome::Invalid
        };
        let end = RequestEnd {
            is_unsupported: !is_served,
            ..outcome.into()
        };
        let journal = &mut self.sidecars[worker].journal;
        journal.finish(ticket, end, Measurement::default(), self.now);
        self.advance(0.0);
    }
}

#[test]
fn requests_that_wait_for_one_model_hold_up_no_others() {
    let mut test = TestPool::with_one_adapter();
    let first = test.proxied(needing("sql"));
    let running = test.try_assign(&first).unwrap();
    assert_eq!(running.worker, 2);
    for _ in 0..5000 {
        let request = test.proxied(needing("sql"));
        test.pool.enqueue(request, "sql");
    }
    assert!(test.pool.dispatch(test.now).is_none());

    let other = test.proxied(Needs::default());
    test.pool.enqueue(other, "base");
    let (served, assignment) = test.pool.dispatch(test.now).unwrap();
    assert_eq!((served, worker_index(&assignment) < 2), ("base", true));

    test.release(running);
    let (served, assignment) = test.pool.dispatch(test.now).unwrap();
    assert_eq!((served, worker_index(&assignment)), ("sql", 2));
}

#[test]
fn a_full_queue_sheds_from_the_model_that_fills_it() {
    let mut test = TestPool::with_one_adapter();
    test.pool.settings.max_waiting = 10;
    for _ in 0..10 {
        let request = test.proxied(needing("sql"));
        test.pool.enqueue(request, "sql");
    }
    let other = test.proxied(Needs::default());
    assert_eq!(test.pool.enqueue(other, "base").1, ["sql"]);
}

#[test]
fn a_name_that_nobody_lists_is_passed_on_awaited_or_refused() {
    let mut test = TestPool::with_one_adapter();
    assert!(test.worker_for(needing("never-listed")).is_some());

    test.sidecars[2].models = vec![model("base", 4096)].into();
    test.advance(1.0);
    assert!(test.pool.has_unloaded("sql"));
    assert_eq!(test.worker_for(needing("sql")), None);

    test.sidecars[2].models = vec![model("base", 4096), model("sql", 4096)].into();
    test.advance(1.0);
    assert_eq!(test.worker_for(needing("sql")), Some(2));

    let holder = test.sidecars.pop().unwrap();
    test.pool.remove(&holder.id);
    test.advance(1.0);
    assert!(test.pool.has_model("sql") && !test.pool.has_unloaded("sql"));
    assert_eq!(test.worker_for(needing("sql")), None);
    test.advance(301.0);
    assert!(!test.pool.has_model("sql"));
}

#[test]
fn a_loaded_model_is_preferred_while_its_worker_has_a_slot() {
    for policy in Policy::ALL {
        let with = |loaded| {
            vec![ModelInfo {
                loaded,
                ..model("qwen:latest", 4096)
            }]
        };
        let mut lists = vec![with(false); 9];
        lists.push(with(true));
        let mut test = TestPool::with_models(policy, 2, lists);
        for _ in 0..50 {
            assert_eq!(test.worker_for(needing("qwen")), Some(9), "{policy:?}");
        }
        let loads = test.burst(3, 100);
        assert_eq!((loads[9], loads.iter().sum::<u32>()), (2, 3), "{policy:?}");
    }
}

#[test]
fn a_long_prompt_goes_to_a_worker_that_can_hold_it() {
    let lists = [2048, 2048, 8192, 32_768].map(|length| vec![model("base", length)]);
    let mut test = TestPool::with_models(Policy::RoundRobin, 1, lists.to_vec());
    let mut workers_for = |likely_context, min_context| {
        let needs = Needs {
            likely_context,
            min_context,
            ..Needs::default()
        };
        let mut workers: Vec<_> = (0..8)
            .filter_map(|_| test.worker_for(needs.clone()))
            .collect();
        workers.sort_unstable();
        workers.dedup();
        workers
    };
    assert_eq!(workers_for(2048, 0), [0, 1, 2, 3]);
    assert_eq!(workers_for(2049, 0), [2, 3]);
    // An estimate may be too high, so the largest worker gets what seems to fit nowhere.
    assert_eq!(workers_for(50_000, 0), [3]);
    assert_eq!(workers_for(100, 8193), [3]);
    assert_eq!(workers_for(100, 32_769), [0; 0]);
    assert_eq!(test.pool.largest_context(None), Some(32_768));
}

#[test]
fn a_worker_is_flagged_only_for_what_a_peer_serves() {
    let mut test = TestPool::with_models(Policy::RoundRobin, 4, vec![vec![model("base", 4096)]; 2]);
    for _ in 0..10 {
        test.answer_chat(0, false);
    }
    assert_eq!(test.statuses()[0].lacks, [""; 0]);

    test.answer_chat(1, true);
    test.advance(1.0);
    assert_eq!(test.statuses()[0].lacks, [CHAT]);
    let mut gets = |route| {
        let needs = Needs {
            route,
            ..Needs::default()
        };
        (0..4).any(|_| test.worker_for(needs.clone()) == Some(0))
    };
    assert!(!gets(Some(CHAT)));
    assert!(
        !gets(None),
        "a ticket avoids a worker that has served nothing"
    );
    assert!(gets(Some("/v1/embeddings")));

    test.advance(301.0);
    assert_eq!(test.statuses()[0].lacks, [""; 0]);
    test.answer_chat(0, false);
    assert_eq!(test.statuses()[0].lacks, [CHAT]);
}

proptest! {
    #![proptest_config(seeded(64))]

    /// Each worker has a random set of six adapters. A burst fills exactly the slots of the workers
    /// that have the one asked for.
    #[test]
    fn a_burst_fills_all_holders_and_nobody_else(
        sets in prop::collection::vec(0u8..64, 1..40),
        policy in prop::sample::select(Policy::ALL.to_vec()),
        adapter in 0u8..6,
    ) {
        let has = |set: u8, adapter: u8| set & (1 << adapter) != 0;
        prop_assume!(sets.iter().any(|&set| has(set, adapter)));
        let list = |&set: &u8| {
            let adapters = (0..6).filter(|&adapter| has(set, adapter));
            let adapters = adapters.map(|adapter| model(&format!("lora-{adapter}"), 4096));
            adapters.chain([model("base", 4096)]).collect()
        };
        let mut test = TestPool::with_models(policy, 2, sets.iter().map(list).collect());
        for _ in 0..100 {
            let mut request = test.proxied(needing(&format!("lora-{adapter}")));
            // A request that may not wait takes any free slot.
            request.deadline = request.arrived;
            test.try_assign(&request);
        }
        let expected: Vec<u32> = sets.iter().map(|&set| 2 * u32::from(has(set, adapter))).collect();
        prop_assert_eq!(test.loads(), expected);
    }
}

//! Tests of the fair queue's order, its shedding and its overload rules.

use super::*;

/// A queue of named requests. The first letter of a request's name is its key.
struct TestQueue {
    queue: FairQueue<&'static str>,
    start: Instant,
}

impl TestQueue {
    fn new() -> Self {
        Self {
            queue: FairQueue::default(),
            start: Instant::now(),
        }
    }

    fn push(
        &mut self,
        name: &'static str,
        priority: i8,
        deadline_secs: u64,
        tokens: u32,
    ) -> QueueHandle {
        let params = QueueParams {
            lane: 0,
            key: name[..1].into(),
            priority,
            deadline: self.start + Duration::from_secs(deadline_secs),
            tokens,
            bytes: 1,
        };
        self.queue.push(params, name)
    }

    /// Queues `total` requests of key `a` with rising deadlines. The first `old` are named `a-old`,
    /// and the rest `a-new`.
    fn push_old_and_new(&mut self, old: u64, total: u64) -> Vec<QueueHandle> {
        let mut handles = Vec::new();
        for deadline in 0..total {
            let name = if deadline < old { "a-old" } else { "a-new" };
            handles.push(self.push(name, 0, deadline, 1));
        }
        handles
    }

    /// Serves every request, and returns their names in the order served.
    fn serve_all(&mut self) -> String {
        let mut names = Vec::new();
        while let Some(name) = self.queue.pop(|_| 0) {
            names.push(name);
        }
        names.join(" ")
    }
}

#[test]
fn keys_take_turns_and_keep_their_own_order() {
    let mut test = TestQueue::new();
    let handles = ["a1", "a2", "a3", "a4", "b1", "c1", "b2"].map(|name| test.push(name, 0, 0, 1));
    assert_eq!(test.queue.abandon(&handles[1]), Some("a2"));
    assert_eq!(test.queue.abandon(&handles[5]), Some("c1"));
    assert_eq!(test.serve_all(), "a1 b1 a3 b2 a4");
    assert_eq!(test.queue.abandon(&handles[0]), None);
    assert!(test.queue.is_empty());
    assert!(test.queue.levels.is_empty());
    assert_eq!(test.queue.bytes(), 0);
}

#[test]
fn shares_are_measured_in_tokens() {
    let mut test = TestQueue::new();
    for name in ["a1", "a2"] {
        test.push(name, 0, 0, 250);
    }
    for name in ["b1", "b2", "b3", "b4"] {
        test.push(name, 0, 0, 100);
    }
    assert_eq!(test.serve_all(), "a1 b1 b2 b3 a2 b4");
}

#[test]
fn priority_comes_first_and_a_deadline_counts_only_within_its_key() {
    let mut test = TestQueue::new();
    for (name, priority, deadline) in [
        ("a1", 0, 9),
        ("b1", 0, 2),
        ("b2", 0, 1),
        ("c1", 1, 9),
        ("d1", -1, 0),
    ] {
        test.push(name, priority, deadline, 1);
    }
    assert_eq!(test.serve_all(), "c1 a1 b2 b1 d1");
}

#[test]
fn a_new_key_is_next_but_cannot_starve_a_flood_by_coming_back() {
    let mut test = TestQueue::new();
    for _ in 0..100 {
        test.push("flood", 0, 0, 10);
    }
    for _ in 0..10 {
        test.queue.pop(|_| 0);
    }
    test.push("light", 0, 0, 10);
    let mut keys_served = String::new();
    for _ in 0..8 {
        let name = test.queue.pop(|_| 0).unwrap();
        keys_served += &name[..1];
        if name == "light" {
            test.push("light", 0, 0, 10);
        }
    }
    assert_eq!(keys_served, "lflflflf");
}

#[test]
fn a_large_estimate_does_not_delay_a_light_keys_next_request() {
    let mut test = TestQueue::new();
    for _ in 0..100 {
        test.push("flood", 0, 0, 10);
    }
    for _ in 0..5 {
        assert_eq!(test.queue.pop(|_| 0), Some("flood"));
        assert_eq!(test.queue.pop(|_| 0), Some("flood"));
        test.push("light", 0, 0, 4096);
        assert_eq!(test.queue.pop(|_| 0), Some("light"));
    }
}

#[test]
fn shedding_takes_the_lowest_priority_and_then_the_longest_queue() {
    let mut test = TestQueue::new();
    for (name, priority) in [("a1", 0), ("a2", 0), ("b1", 0), ("c1", -1)] {
        test.push(name, priority, 0, 1);
    }
    for expected in ["c1", "a2", "b1"] {
        assert_eq!(test.queue.shed(ShedBy::Requests), Some(expected));
    }
}

#[test]
fn while_clients_give_up_the_newest_goes_first() {
    let mut test = TestQueue::new();
    let handles = test.push_old_and_new(15, 20);
    for handle in handles[10..14].iter().chain(&handles[..3]) {
        test.queue.abandon(handle);
    }
    let (_, next) = test.queue.iter(1, |_| 0).next().unwrap();
    assert_eq!(
        *next, "a-old",
        "three hang-ups at the front, and any number further back, do not switch the order"
    );
    test.queue.abandon(&handles[3]);
    assert_eq!(test.queue.pop(|_| 0), Some("a-new"));
    assert_eq!(test.queue.pop(|_| 0), Some("a-old"));
}

#[test]
fn after_a_timeout_requests_that_would_also_time_out_are_rejected_early() {
    let excessive_wait = |test: &TestQueue, key, max_wait_secs| {
        let deadline = test.start + Duration::from_secs(20);
        let max_wait = Duration::from_secs(max_wait_secs);
        test.queue.excessive_wait(key, 0, 0, deadline, max_wait)
    };
    let mut test = TestQueue::new();
    let handles: Vec<_> = (0..31).map(|_| test.push("a", 0, 10, 1)).collect();
    for _ in 0..10 {
        test.queue.pop(|_| 0);
    }
    assert_eq!(excessive_wait(&test, "a", 10), None);
    test.queue.expire(&handles[10], Duration::from_secs(10));
    assert_eq!(
        excessive_wait(&test, "a", 10),
        Some(Duration::from_secs(20))
    );
    assert_eq!(excessive_wait(&test, "a", 30), None);
    assert_eq!(excessive_wait(&test, "b", 10), None);

    // Key `b` keeps the priority level alive while `a` empties.
    test.push("b", 0, 10, 1);
    for handle in &handles {
        test.queue.serve(handle);
    }
    for _ in 0..30 {
        test.push("a", 0, 10, 1);
    }
    assert_eq!(
        excessive_wait(&test, "a", 10),
        None,
        "a new burst gets its chance"
    );
}

#[test]
fn clients_that_leave_during_their_replies_switch_the_order_only_if_many_do() {
    for (cancel_every, expected_next) in [(1, "a-new"), (5, "a-old")] {
        let mut test = TestQueue::new();
        test.push_old_and_new(150, 200);
        for served in 0..40 {
            test.queue.pop(|_| 0);
            if served % cancel_every == 0 {
                test.queue.record_cancelled("a");
            }
        }
        assert_eq!(test.queue.pop(|_| 0), Some(expected_next));
    }
}

#[test]
fn the_key_with_the_least_on_workers_goes_first_whatever_sizes_it_states() {
    let mut queue = FairQueue::default();
    for (key, tokens, priority) in [("understates", 1, 0), ("honest", 500, 0), ("low", 1, -1)] {
        for _ in 0..8 {
            let params = QueueParams {
                lane: 0,
                key: key.into(),
                priority,
                deadline: Instant::now(),
                tokens,
                bytes: 0,
            };
            queue.push(params, key);
        }
    }
    let mut running = Vec::new();
    for _ in 0..8 {
        let count = |key: &str| running.iter().filter(|other| **other == key).count() as u32;
        running.push(queue.pop(count).unwrap());
    }
    running.sort_unstable();
    assert_eq!(running, [["honest"; 4], ["understates"; 4]].concat());
}

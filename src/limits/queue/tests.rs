use super::*;

struct Rig(FairQueue<&'static str>, Instant);

impl Rig {
    fn new() -> Self {
        Self(FairQueue::default(), Instant::now())
    }

    /// The item's first letter is its key.
    fn push(&mut self, item: &'static str, priority: i8, deadline: u64, tokens: u32) -> Place {
        let deadline = self.1 + Duration::from_secs(deadline);
        self.0.push(
            Claim {
                key: item[..1].into(),
                priority,
                deadline,
                tokens,
                bytes: 1,
            },
            item,
        )
    }

    fn drain(&mut self) -> String {
        std::iter::from_fn(|| self.0.pop())
            .collect::<Vec<_>>()
            .join(" ")
    }
}

#[test]
fn keys_take_turns_and_keep_their_own_order() {
    let mut rig = Rig::new();
    let places = ["a1", "a2", "a3", "a4", "b1", "c1", "b2"].map(|item| rig.push(item, 0, 0, 1));
    assert_eq!(
        (rig.0.abandon(&places[1]), rig.0.abandon(&places[5])),
        (Some("a2"), Some("c1"))
    );
    assert_eq!(rig.drain(), "a1 b1 a3 b2 a4");
    assert_eq!(rig.0.abandon(&places[0]), None);
    assert!(rig.0.is_empty() && rig.0.levels.is_empty() && rig.0.bytes() == 0);
}

#[test]
fn turns_are_measured_in_tokens() {
    let mut rig = Rig::new();
    for (item, tokens) in [
        ("a1", 250),
        ("a2", 250),
        ("b1", 100),
        ("b2", 100),
        ("b3", 100),
        ("b4", 100),
    ] {
        rig.push(item, 0, 0, tokens);
    }
    assert_eq!(rig.drain(), "a1 b1 b2 b3 a2 b4");
}

#[test]
fn priority_comes_first_and_a_deadline_counts_only_within_its_key() {
    let mut rig = Rig::new();
    for (item, priority, deadline) in [
        ("a1", 0, 9),
        ("b1", 0, 2),
        ("b2", 0, 1),
        ("c1", 1, 9),
        ("d1", -1, 0),
    ] {
        rig.push(item, priority, deadline, 1);
    }
    assert_eq!(rig.drain(), "c1 a1 b2 b1 d1");
}

#[test]
fn a_newcomer_is_next_but_cannot_starve_a_flood_by_coming_back() {
    let mut rig = Rig::new();
    (0..100).for_each(|_| drop(rig.push("flood", 0, 0, 10)));
    (0..10).for_each(|_| _ = rig.0.pop());
    rig.push("light", 0, 0, 10);
    let mut order = String::new();
    for _ in 0..8 {
        let item = rig.0.pop().unwrap();
        order += &item[..1];
        (item == "light").then(|| rig.push("light", 0, 0, 10));
    }
    assert_eq!(order, "lflflflf");
}

#[test]
fn a_light_key_is_not_held_to_a_large_estimate() {
    let mut rig = Rig::new();
    (0..100).for_each(|_| drop(rig.push("flood", 0, 0, 10)));
    for _ in 0..5 {
        (0..2).for_each(|_| assert_eq!(rig.0.pop(), Some("flood")));
        rig.push("light", 0, 0, 4096);
        assert_eq!(rig.0.pop(), Some("light"));
    }
}

#[test]
fn shedding_takes_the_lowest_priority_and_then_the_longest_line() {
    let mut rig = Rig::new();
    for (item, priority) in [("a1", 0), ("a2", 0), ("b1", 0), ("c1", -1)] {
        rig.push(item, priority, 0, 1);
    }
    assert_eq!(
        [(); 3].map(|()| rig.0.shed(|len, _| len).unwrap()),
        ["c1", "a2", "b1"]
    );
}

#[test]
fn while_clients_give_up_the_newest_goes_first() {
    let mut rig = Rig::new();
    let places: Vec<_> = (0..20)
        .map(|deadline| {
            rig.push(
                if deadline < 15 { "a-old" } else { "a-new" },
                0,
                deadline,
                1,
            )
        })
        .collect();
    places[10..14]
        .iter()
        .chain(&places[..3])
        .for_each(|place| _ = rig.0.abandon(place));
    assert_eq!(
        rig.0.iter(1).next().unwrap().1,
        &"a-old",
        "three at the front, and others behind, prove nothing"
    );
    rig.0.abandon(&places[3]);
    assert_eq!([rig.0.pop(), rig.0.pop()], [Some("a-new"), Some("a-old")]);
}

#[test]
fn once_a_request_has_run_out_of_time_the_next_learn_it_at_once() {
    let (mut rig, seconds) = (Rig::new(), Duration::from_secs);
    let places: Vec<_> = (0..31).map(|_| rig.push("a", 0, 10, 1)).collect();
    let wait = |rig: &Rig, key, patience| {
        rig.0
            .hopeless_wait(key, 0, rig.1 + seconds(20), seconds(patience))
    };
    (0..10).for_each(|_| _ = rig.0.pop());
    assert_eq!(wait(&rig, "a", 10), None);
    rig.0.expire(&places[10], seconds(10));
    assert_eq!(
        [
            wait(&rig, "a", 10),
            wait(&rig, "a", 30),
            wait(&rig, "b", 10)
        ],
        [Some(seconds(20)), None, None]
    );

    rig.push("b", 0, 10, 1);
    places.iter().for_each(|place| _ = rig.0.serve(place));
    (0..30).for_each(|_| _ = rig.push("a", 0, 10, 1));
    assert_eq!(wait(&rig, "a", 10), None, "a new burst gets its chance");
}

#[test]
fn clients_that_leave_during_their_answers_turn_the_line_only_if_many_do() {
    let first_after = |cancels_every| {
        let mut rig = Rig::new();
        (0..200).for_each(|deadline| {
            _ = rig.push(
                if deadline < 150 { "a-old" } else { "a-new" },
                0,
                deadline,
                1,
            )
        });
        for served in 0..40 {
            rig.0.pop();
            (served % cancels_every == 0).then(|| rig.0.note_cancel("a"));
        }
        rig.0.pop().unwrap()
    };
    assert_eq!([1, 5].map(first_after), ["a-new", "a-old"]);
}

//! Requests that wait for a slot.
//!
//! A higher priority goes first. Within one, the key that has been served the fewest tokens goes first, so a flood
//! from one key does not starve another. Within a key, the earliest deadline goes first.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Instant,
};

/// What the queue needs to know of a request.
#[derive(Debug, Clone)]
pub struct Claim {
    pub key: Arc<str>,
    pub priority: i8,
    pub deadline: Instant,
    pub tokens: u32,
    pub bytes: usize,
}

/// Where a request stands, for taking it out again.
#[derive(Debug, Clone)]
pub struct Place {
    key: Arc<str>,
    priority: Reverse<i8>,
    order: (Instant, u64),
}

#[derive(Debug)]
pub struct FairQueue<T> {
    /// No level is empty.
    levels: BTreeMap<Reverse<i8>, Level<T>>,
    len: usize,
    bytes: usize,
    issued: u64,
}

#[derive(Debug)]
struct Level<T> {
    /// A line stays when it empties, so a key that comes right back has not shed what it was served.
    lines: HashMap<Arc<str>, Line<T>>,
    /// The keys that wait, by what they have been served.
    turns: BTreeSet<(u64, Arc<str>)>,
    /// What the key that went last had been served before. A newcomer starts here: at the front, but with no savings.
    clock: u64,
}

#[derive(Debug)]
struct Line<T> {
    served: u64,
    /// The clock at its last turn.
    last_turn: u64,
    bytes: usize,
    items: BTreeMap<(Instant, u64), Item<T>>,
}

#[derive(Debug)]
struct Item<T> {
    tokens: u32,
    bytes: usize,
    value: T,
}

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        Self { levels: BTreeMap::new(), len: 0, bytes: 0, issued: 0 }
    }
}

impl<T> FairQueue<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// A key may come once for each priority.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.levels.values().flat_map(|level| &level.turns).map(|(_, key)| &**key)
    }

    pub fn push(&mut self, Claim { key, priority, deadline, tokens, bytes }: Claim, value: T) -> Place {
        self.issued += 1;
        self.len += 1;
        self.bytes += bytes;
        let place = Place { key: key.clone(), priority: Reverse(priority), order: (deadline, self.issued) };
        let empty = || Level { lines: HashMap::new(), turns: BTreeSet::new(), clock: 0 };
        let level = self.levels.entry(place.priority).or_insert_with(empty);
        let line = level.lines.entry(key.clone()).or_insert(Line {
            served: 0,
            last_turn: 0,
            bytes: 0,
            items: BTreeMap::new(),
        });
        if line.items.is_empty() {
            // Once the others have had a turn, one request is made up for, however large its estimate was.
            line.served = if level.clock > line.last_turn { level.clock } else { line.served.max(level.clock) };
            level.turns.insert((line.served, key));
        }
        line.bytes += bytes;
        line.items.insert(place.order, Item { tokens, bytes, value });
        place
    }

    /// Line by line, starting with the one whose turn it is, and at most `depth` from each.
    pub fn iter(&self, depth: usize) -> impl Iterator<Item = (Place, &T)> {
        self.lines().flat_map(move |(priority, key, line)| {
            let items = line.items.iter().take(depth);
            items.map(move |(&order, item)| (Place { key: key.clone(), priority, order }, &item.value))
        })
    }

    pub fn get(&self, place: &Place) -> Option<&T> {
        Some(&self.levels.get(&place.priority)?.lines.get(&place.key)?.items.get(&place.order)?.value)
    }

    /// Takes a request out, and counts it against its key.
    pub fn serve(&mut self, place: &Place) -> Option<T> {
        self.take(place, true)
    }

    pub fn pop(&mut self) -> Option<T> {
        let (first, _) = self.iter(1).next()?;
        self.serve(&first)
    }

    pub fn remove(&mut self, place: &Place) -> Option<T> {
        self.take(place, false)
    }

    /// Takes out the request with the least right to a place: the last of the longest line of the lowest priority.
    /// `size` measures a line from its length and its bytes.
    pub fn shed(&mut self, size: impl Fn(usize, usize) -> usize) -> Option<T> {
        let newest = |line: &Line<T>| line.items.keys().next_back().copied();
        let (priority, key, line) = self
            .lines()
            .max_by_key(|(priority, _, line)| (*priority, size(line.items.len(), line.bytes), newest(line)))?;
        self.remove(&Place { key: key.clone(), priority, order: newest(line)? })
    }

    fn lines(&self) -> impl Iterator<Item = (Reverse<i8>, &Arc<str>, &Line<T>)> {
        self.levels.iter().flat_map(|(&priority, level)| {
            level.turns.iter().filter_map(move |(_, key)| Some((priority, key, level.lines.get(key)?)))
        })
    }

    fn take(&mut self, place: &Place, served: bool) -> Option<T> {
        let level = self.levels.get_mut(&place.priority)?;
        let line = level.lines.get_mut(&place.key)?;
        let item = line.items.remove(&place.order)?;
        line.bytes -= item.bytes;
        self.bytes -= item.bytes;
        self.len -= 1;
        if served {
            level.clock = level.turns.first().map_or(0, |&(least, _)| least);
            line.last_turn = level.clock;
        }
        level.turns.remove(&(line.served, place.key.clone()));
        line.served += if served { item.tokens.max(1).into() } else { 0 };
        if !line.items.is_empty() {
            level.turns.insert((line.served, place.key.clone()));
        } else if level.turns.is_empty() {
            self.levels.remove(&place.priority);
        }
        Some(item.value)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    struct Rig(FairQueue<&'static str>, Instant);

    impl Rig {
        fn new() -> Self {
            Self(FairQueue::default(), Instant::now())
        }

        /// The item's first letter is its key.
        fn push(&mut self, item: &'static str, priority: i8, deadline: u64, tokens: u32) -> Place {
            let deadline = self.1 + Duration::from_secs(deadline);
            self.0.push(Claim { key: item[..1].into(), priority, deadline, tokens, bytes: 1 }, item)
        }

        fn drain(&mut self) -> String {
            std::iter::from_fn(|| self.0.pop()).collect::<Vec<_>>().join(" ")
        }
    }

    #[test]
    fn keys_take_turns_and_keep_their_own_order() {
        let mut rig = Rig::new();
        let places = ["a1", "a2", "a3", "a4", "b1", "c1", "b2"].map(|item| rig.push(item, 0, 0, 1));
        assert_eq!((rig.0.remove(&places[1]), rig.0.remove(&places[5])), (Some("a2"), Some("c1")));
        assert_eq!(rig.drain(), "a1 b1 a3 b2 a4");
        assert_eq!(rig.0.remove(&places[0]), None);
        assert!(rig.0.is_empty() && rig.0.levels.is_empty() && rig.0.bytes() == 0);
    }

    #[test]
    fn turns_are_measured_in_tokens() {
        let mut rig = Rig::new();
        for (item, tokens) in [("a1", 250), ("a2", 250), ("b1", 100), ("b2", 100), ("b3", 100), ("b4", 100)] {
            rig.push(item, 0, 0, tokens);
        }
        assert_eq!(rig.drain(), "a1 b1 b2 b3 a2 b4");
    }

    #[test]
    fn priority_comes_first_and_a_deadline_counts_only_within_its_key() {
        let mut rig = Rig::new();
        for (item, priority, deadline) in [("a1", 0, 9), ("b1", 0, 2), ("b2", 0, 1), ("c1", 1, 9), ("d1", -1, 0)] {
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
        assert_eq!([(); 3].map(|()| rig.0.shed(|len, _| len).unwrap()), ["c1", "a2", "b1"]);
    }
}

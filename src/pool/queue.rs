//! Requests that wait for a slot. Keys take turns, so a flood from one does not starve another.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
};

/// Where a request stands, for taking it out again.
#[derive(Debug, Clone)]
pub struct Place {
    key: Arc<str>,
    number: u64,
}

#[derive(Debug)]
pub struct FairQueue<T> {
    /// No line is empty, and each key with a line is in `turns` once.
    lines: HashMap<Arc<str>, BTreeMap<u64, T>>,
    turns: VecDeque<Arc<str>>,
    len: usize,
    issued: u64,
}

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        Self { lines: HashMap::new(), turns: VecDeque::new(), len: 0, issued: 0 }
    }
}

impl<T> FairQueue<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.turns.iter().map(|key| &**key)
    }

    pub fn push(&mut self, key: Arc<str>, item: T) -> Place {
        self.issued += 1;
        self.len += 1;
        let line = self.lines.entry(key.clone()).or_default();
        if line.is_empty() {
            self.turns.push_back(key.clone());
        }
        line.insert(self.issued, item);
        Place { key, number: self.issued }
    }

    pub fn pop(&mut self) -> Option<T> {
        let key = self.turns.front()?.clone();
        let number = *self.lines.get(&key)?.keys().next()?;
        self.turns.rotate_left(1);
        self.remove(&Place { key, number })
    }

    pub fn remove(&mut self, place: &Place) -> Option<T> {
        let line = self.lines.get_mut(&place.key)?;
        let item = line.remove(&place.number)?;
        self.len -= 1;
        if line.is_empty() {
            self.lines.remove(&place.key);
            self.turns.retain(|key| *key != place.key);
        }
        Some(item)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_take_turns_and_keep_their_own_order() {
        let mut queue = FairQueue::default();
        let places = ["a1", "a2", "a3", "a4", "b1", "c1", "b2"].map(|item| queue.push(item[..1].into(), item));
        assert_eq!(queue.remove(&places[1]), Some("a2"));
        assert_eq!(queue.remove(&places[5]), Some("c1"));
        assert_eq!(std::iter::from_fn(|| queue.pop()).collect::<Vec<_>>(), ["a1", "b1", "a3", "b2", "a4"]);
        assert_eq!(queue.remove(&places[0]), None);
        assert!(queue.is_empty() && queue.lines.is_empty());
    }
}

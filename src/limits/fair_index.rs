//! A bounded map in which each API key has entries of its own.
//!
//! An id is looked up together with a key, so no key finds another's entry. When the map is full,
//! the key with the most entries loses its oldest ones. So a busy key cannot push out the entries of
//! a quiet one.

use std::{collections::HashMap, hash::Hash, sync::Arc};

use hashlink::LinkedHashMap;

use super::KeyUse;

/// A full map drops this fraction of one key's entries at once, so that it seldom has to search for
/// that key.
const EVICTED_FRACTION: usize = 8;

#[derive(Debug)]
pub struct FairIndex<Id, V> {
    /// Each key's entries, oldest first. Only keys that have some are listed.
    by_key: HashMap<Arc<str>, LinkedHashMap<Id, V>>,
    len: usize,
    capacity: usize,
}

impl<Id: Hash + Eq, V> FairIndex<Id, V> {
    pub fn new(capacity: usize) -> Self {
        Self {
            by_key: HashMap::new(),
            len: 0,
            capacity,
        }
    }

    pub fn entry_count(&self) -> usize {
        self.len
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Adds or replaces an entry, which becomes its key's newest.
    pub fn insert(&mut self, key: Arc<str>, id: Id, value: V) {
        let entries = self.by_key.entry(key).or_default();
        if entries.insert(id, value).is_none() {
            self.len += 1;
        }
        if self.len > self.capacity
            && let Some((key, entries)) = self.by_key.iter().max_by_key(|(_, all)| all.len())
        {
            let keep = entries.len() - entries.len().div_ceil(EVICTED_FRACTION);
            self.cut(&key.clone(), keep);
        }
    }

    pub fn get(&self, key: &str, id: &Id) -> Option<&V> {
        self.by_key.get(key)?.get(id)
    }

    /// Returns an entry, and makes it its key's newest.
    pub fn refresh(&mut self, key: &str, id: &Id) -> Option<&mut V> {
        self.by_key.get_mut(key)?.to_back(id)
    }

    /// Lists all entries with their keys, each key's oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (&Arc<str>, &Id, &V)> {
        self.by_key
            .iter()
            .flat_map(|(key, entries)| entries.iter().map(move |(id, value)| (key, id, value)))
    }

    /// Lists how many entries each key has.
    pub fn uses(&self) -> Vec<KeyUse> {
        let uses = self.by_key.iter().map(|(key, entries)| KeyUse {
            key: key.clone(),
            entries: entries.len(),
            is_idle: false,
        });
        uses.collect()
    }

    /// Drops all but a key's `keep` newest entries, and frees their memory.
    pub fn cut(&mut self, key: &str, keep: usize) {
        let mut excess = (self.by_key.get(key)).map_or(0, |all| all.len().saturating_sub(keep));
        self.drop_oldest_while(key, |_| {
            let has_excess = excess > 0;
            excess -= usize::from(has_excess);
            has_excess
        });
        if let Some(entries) = self.by_key.get_mut(key) {
            entries.shrink_to_fit();
        }
    }

    /// Drops a key's oldest entry for as long as `should_drop` holds for it.
    pub fn drop_oldest_while(&mut self, key: &str, mut should_drop: impl FnMut(&V) -> bool) {
        let Some(entries) = self.by_key.get_mut(key) else {
            return;
        };
        while entries.front().is_some_and(|(_, value)| should_drop(value)) {
            entries.pop_front();
            self.len -= 1;
        }
        if entries.is_empty() {
            self.by_key.remove(key);
        }
    }
}

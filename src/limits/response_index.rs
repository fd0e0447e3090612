//! Remembers which API key made each stored response, in bounded memory.
//!
//! An id is looked up together with a key, so no key finds another's response. When the index is
//! full, the key with the most responses loses its oldest ones. So a busy key cannot push out the
//! conversations of a quiet one.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::FairIndex;

/// The stored responses of every key, each with a value, such as the worker that has it.
#[derive(Debug)]
pub struct ResponseIndex<V> {
    /// The responses are found by a hash of their id, to save memory.
    entries: FairIndex<IdHash, V>,
    /// The responses that the successor has yet to be told of, once this process has handed over.
    unreported: Option<Vec<IndexedResponse<V>>>,
}

/// The first 128 bits of an id's SHA-256, too many for a client to find an id with another's hash.
type IdHash = [u64; 2];

/// One entry of an index, on its way to the index of another process: the key, the hash of the id,
/// and the value.
#[derive(Debug, Serialize, Deserialize)]
pub struct IndexedResponse<V>(Arc<str>, IdHash, V);

impl<V> IndexedResponse<V> {
    pub fn map(self, change: impl FnOnce(V) -> V) -> Self {
        Self(self.0, self.1, change(self.2))
    }
}

impl<V: Clone> ResponseIndex<V> {
    pub fn new(capacity: usize) -> Self {
        Self {
            entries: FairIndex::new(capacity),
            unreported: None,
        }
    }

    /// Returns all entries, for a successor. From now on, [`Self::take_changes`] returns the new
    /// ones.
    pub fn export(&mut self) -> Vec<IndexedResponse<V>> {
        self.unreported = Some(Vec::new());
        let entries = self.entries.iter();
        entries
            .map(|(key, hash, value)| IndexedResponse(key.clone(), *hash, value.clone()))
            .collect()
    }

    /// Returns the entries that were added since the last call, or since [`Self::export`].
    pub fn take_changes(&mut self) -> Vec<IndexedResponse<V>> {
        self.unreported
            .as_mut()
            .map(std::mem::take)
            .unwrap_or_default()
    }

    pub fn insert(&mut self, key: &Arc<str>, id: &str, value: V) {
        self.import(IndexedResponse(key.clone(), hash_of(id), value));
    }

    /// Adds an entry of another index.
    pub fn import(&mut self, IndexedResponse(key, hash, value): IndexedResponse<V>) {
        if let Some(unreported) = &mut self.unreported
            && unreported.len() < self.entries.capacity()
        {
            unreported.push(IndexedResponse(key.clone(), hash, value.clone()));
        }
        self.entries.insert(key, hash, value);
    }

    pub fn get(&self, key: &str, id: &str) -> Option<&V> {
        self.entries.get(key, &hash_of(id))
    }

    pub fn entries(&self) -> &FairIndex<IdHash, V> {
        &self.entries
    }

    /// Drops all but a key's `keep` newest responses.
    pub fn cut(&mut self, key: &str, keep: usize) {
        self.entries.cut(key, keep);
    }
}

fn hash_of(id: &str) -> IdHash {
    let digest = Sha256::digest(id);
    [0, 8].map(|start| u64::from_le_bytes(std::array::from_fn(|index| digest[start + index])))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_finds_only_its_own_responses_and_cannot_push_out_anothers() {
        let mut index = ResponseIndex::new(100);
        index.insert(&"quiet".into(), "mine", 1);
        for number in 0..1000 {
            index.insert(&"busy".into(), &number.to_string(), 2);
            assert!(index.entries.entry_count() <= 100);
        }
        assert_eq!(index.get("quiet", "mine"), Some(&1));
        assert_eq!(index.get("busy", "mine"), None);
        assert_eq!(index.get("busy", "999"), Some(&2));
        assert_eq!(index.get("busy", "0"), None);
    }
}

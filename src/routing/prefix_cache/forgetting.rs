//! Bounds the memory of the prefix cache, with a fair share for each API key.
//!
//! When there are too many block hashes, the keys that have the most lose their oldest prompts (see
//! [`fair_cuts`]). Only the hashes are forgotten. The tokens still count in the engine's cache,
//! where they have pushed older prompts towards eviction.

use std::{
    collections::{VecDeque, hash_map::Entry},
    sync::Arc,
    time::Instant,
};

use super::{IDLE_AFTER, PrefixCache, engine_cache::PromptId};
use crate::{
    limits::{KeyUse, fair_cuts},
    protocol::ids::WorkerId,
};

/// Most block hashes that are stored for all of an endpoint's workers together.
pub(super) const MAX_BLOCKS: usize = 1 << 18;
/// A full cache forgets this many at once, so that it seldom has to compare the keys.
const FORGOTTEN_AT_ONCE: usize = MAX_BLOCKS / 128;
/// A collection frees its spare memory once it has room for this many times its length.
const MAX_SPARE_FACTOR: usize = 4;

/// The stored prompts of one key.
#[derive(Debug)]
pub(super) struct KeyPrompts {
    /// The oldest prompt comes first.
    prompts: VecDeque<(WorkerId, PromptId)>,
    /// Number of block hashes in these prompts, plus one for each prompt.
    blocks: usize,
    last_sent_at: Instant,
}

impl PrefixCache {
    /// Returns the number of block hashes in the stored prompts, plus one for each prompt.
    pub fn stored_blocks(&self) -> usize {
        self.stored_blocks
    }

    /// Lists each key's part of [`Self::stored_blocks`].
    pub fn uses(&self, now: Instant) -> Vec<KeyUse> {
        let uses = self.by_key.iter().map(|(key, stored)| KeyUse {
            key: key.clone(),
            entries: stored.blocks,
            is_idle: now.saturating_duration_since(stored.last_sent_at) > IDLE_AFTER,
        });
        uses.collect()
    }

    /// Forgets a key's oldest prompts until it has at most `keep` blocks.
    pub fn cut(&mut self, key: &str, keep: usize) {
        let Some((key, mut stored)) = self.by_key.remove_entry(key) else {
            return;
        };
        while stored.blocks > keep
            && let Some((worker, id)) = stored.prompts.pop_front()
        {
            stored.blocks -= self.forget_prompt(&worker, id);
        }
        if stored.prompts.capacity() > MAX_SPARE_FACTOR * stored.prompts.len() {
            stored.prompts.shrink_to_fit();
        }
        if !stored.prompts.is_empty() {
            self.by_key.insert(key, stored);
        }
        if self.holders.capacity() > MAX_SPARE_FACTOR * self.holders.len() {
            self.holders.shrink_to_fit();
        }
    }

    /// Forgets all that was sent to a worker, because it has left or its engine has probably
    /// restarted.
    pub fn forget(&mut self, worker: &WorkerId) {
        if !self.caches.contains_key(worker) {
            return;
        }
        let mut by_key = std::mem::take(&mut self.by_key);
        by_key.retain(|_, stored| {
            stored.prompts.retain(|(sent_to, id)| {
                if sent_to == worker {
                    stored.blocks -= self.forget_prompt(worker, *id);
                }
                sent_to != worker
            });
            !stored.prompts.is_empty()
        });
        self.by_key = by_key;
        self.caches.remove(worker);
    }

    /// Counts a newly stored prompt of `block_count` hashes against its key, and makes room for it.
    pub(super) fn count_prompt(
        &mut self,
        key: &Arc<str>,
        prompt: (WorkerId, PromptId),
        block_count: usize,
        now: Instant,
    ) {
        let stored = self.by_key.entry(key.clone()).or_insert(KeyPrompts {
            prompts: VecDeque::new(),
            blocks: 0,
            last_sent_at: now,
        });
        stored.prompts.push_back(prompt);
        stored.blocks += block_count + 1;
        stored.last_sent_at = now;
        self.stored_blocks += block_count + 1;
        if self.stored_blocks > MAX_BLOCKS {
            for cut in fair_cuts(&[self.uses(now)], MAX_BLOCKS - FORGOTTEN_AT_ONCE) {
                self.cut(&cut.key, cut.keep);
            }
        }
    }

    /// Takes a prompt out of its worker's cache and the index. Returns the blocks that this frees.
    pub(super) fn forget_prompt(&mut self, worker: &WorkerId, id: PromptId) -> usize {
        let Some(cache) = self.caches.get_mut(worker) else {
            return 0;
        };
        let Some(prompt) = cache.remove(id) else {
            return 0;
        };
        let blocks = prompt.prefix.blocks();
        // Index entries that this prompt took over from another key's earlier prompt go back to that
        // one, its `heir`.
        let heir = prompt
            .heir
            .and_then(|heir| Some((heir, cache.prompt(heir)?)));
        let indexed = blocks.iter().take(prompt.indexed_blocks as usize);
        for (position, block) in indexed.enumerate() {
            let Entry::Occupied(mut holders) = self.holders.entry(block.hash) else {
                continue;
            };
            let heir_id = heir.and_then(|(heir_id, heir)| {
                let has_block = position < heir.indexed_blocks as usize
                    && heir.prefix.blocks().get(position) == Some(block);
                has_block.then_some(heir_id)
            });
            holders.get_mut().retain(|holder| {
                if holder.prompt != id || holder.worker != *worker {
                    return true;
                }
                holder.prompt = heir_id.unwrap_or(id);
                heir_id.is_some()
            });
            if holders.get().is_empty() {
                holders.remove();
            }
        }
        self.stored_blocks -= blocks.len() + 1;
        blocks.len() + 1
    }
}

//! Models one engine's prefix cache as a least-recently-used (LRU) cache of unknown capacity.
//!
//! The model lists the prompts that were sent to the engine, oldest first. The newest prompts whose
//! tokens fit the capacity count as cached. Older prompts count as evicted but stay in the list, so
//! that they can count as cached again if the capacity turns out to be larger.
//!
//! The capacity is learned from each repeated prompt's *reuse distance*: the tokens that the cache
//! has taken in since the prompt was last used, its own included. An LRU cache hits exactly if that
//! distance fits. So an unexpected miss lowers the capacity to just under the distance, though not
//! below what earlier hits have proved, and an unexpected hit raises it halfway to the distance.
//!
//! For example, ten prompts of 1,000 tokens are sent, and then the fifth again, at a distance of
//! 6,000. If it misses, the capacity drops from the assumed 4 million tokens to
//! 0.95 × 6,000 = 5,700.

use std::{collections::BTreeMap, time::Instant};

use super::proven_capacity::{KeyHash, ProvenCapacity};
use crate::request::prefix::{BlockHash, Prefix};

/// Capacity in tokens that a cache is assumed to have, until a miss shows that it has less.
const ASSUMED_CAPACITY: f64 = 4e6;
/// Lower bound on the learned capacity, in tokens.
const MIN_CAPACITY: f64 = 1024.0;
/// Upper bound on the learned capacity, in tokens.
const MAX_CAPACITY: f64 = 64e6;
/// Factor by which each expected hit raises the capacity. Few prompts are sent where they are
/// thought to be evicted, so without this an underestimate would hardly ever be corrected.
const GROWTH_PER_HIT: f64 = 1.0003;
/// Share of an unexpected miss's reuse distance that the capacity is lowered to.
const CAPACITY_SHARE_AFTER_MISS: f64 = 0.95;
/// Fewest repeated tokens for which a hit can be told from a miss.
const MIN_TOKENS_TO_LEARN: u32 = 256;

/// The serial number of a prompt among those that were sent to one engine, from 0.
pub(super) type PromptId = u64;

/// The cache hit that was expected when a request was sent to a worker. All counts are the
/// gateway's estimates, and not an engine's real tokens.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ExpectedHit {
    /// Length of the whole prompt.
    pub prompt_tokens: u32,
    /// Leading tokens that the engine was thought to have cached.
    pub cached_tokens: u32,
    /// Leading tokens that the engine had been sent before, whether or not they were still cached.
    pub seen_tokens: u32,
    /// Capacity that the cache needs in order to still hold the seen tokens, or `None` if a miss
    /// would say nothing about the capacity.
    pub(super) reuse_distance: Option<u64>,
    /// The request's own prompt, if that has been stored.
    pub(super) stored: Option<StoredAs>,
}

/// Identifies a request's prompt in the cache of the engine that it was sent to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct StoredAs {
    pub id: PromptId,
    pub key: KeyHash,
    pub sent_at: Instant,
}

/// One prompt that was sent to the engine.
#[derive(Debug)]
pub(super) struct SentPrompt {
    pub prefix: Prefix,
    pub key: KeyHash,
    /// Number of the prompt's leading blocks (hashed pieces of its text) that are in the pool's
    /// index of which workers were sent each block.
    pub indexed_blocks: u32,
    /// Tokens that would be evicted with this prompt: those that no later prompt has reused. The
    /// tokens of forgotten prompts that came right after this one are added to them.
    pub tokens: u64,
    /// Tokens that count only once the request has completed.
    pub unconfirmed_tokens: u32,
    /// An earlier prompt of another key, whose place in the index this prompt has taken for the
    /// start that they share. It gets that place back if this prompt is forgotten first.
    pub heir: Option<PromptId>,
}

#[derive(Debug)]
pub(super) struct EngineCache {
    /// The prompts that are still remembered, oldest first.
    prompts: BTreeMap<PromptId, SentPrompt>,
    next_id: PromptId,
    /// The prompts from this id on count as cached.
    oldest_cached: PromptId,
    /// Total tokens of the prompts that count as cached.
    cached_tokens: u64,
    /// Estimated number of tokens that the cache can hold.
    capacity: f64,
    proven_capacity: ProvenCapacity,
}

impl EngineCache {
    pub fn new() -> Self {
        Self {
            prompts: BTreeMap::new(),
            next_id: 0,
            oldest_cached: 0,
            cached_tokens: 0,
            capacity: ASSUMED_CAPACITY,
            proven_capacity: ProvenCapacity::default(),
        }
    }

    pub fn next_prompt_id(&self) -> PromptId {
        self.next_id
    }

    /// Tells whether a prompt counts as cached.
    pub fn holds(&self, id: PromptId) -> bool {
        id >= self.oldest_cached
    }

    pub fn prompt(&self, id: PromptId) -> Option<&SentPrompt> {
        self.prompts.get(&id)
    }

    /// If exactly the blocks before `position` of prompt `id` are indexed, counts the block at
    /// `position` as indexed too, and returns it for the caller to put in the index.
    pub fn mark_indexed(&mut self, id: PromptId, position: usize) -> Option<BlockHash> {
        let prompt = self.prompts.get_mut(&id)?;
        if prompt.indexed_blocks as usize != position {
            return None;
        }
        let block = *prompt.prefix.blocks().get(position)?;
        prompt.indexed_blocks += 1;
        Some(block)
    }

    /// Adds the newest prompt, which may evict older ones.
    pub fn push(&mut self, prompt: SentPrompt) {
        self.cached_tokens += prompt.tokens;
        self.prompts.insert(self.next_id, prompt);
        self.next_id += 1;
        self.fit_to_capacity();
    }

    /// Counts a completed request's unconfirmed tokens, but no more than `max_tokens` of them.
    pub fn confirm(&mut self, id: PromptId, max_tokens: u32) {
        let Some(prompt) = self.prompts.get_mut(&id) else {
            return;
        };
        let tokens = u64::from(std::mem::take(&mut prompt.unconfirmed_tokens).min(max_tokens));
        prompt.tokens += tokens;
        if tokens > 0 && self.holds(id) {
            self.cached_tokens += tokens;
            self.fit_to_capacity();
        }
    }

    /// Removes a prompt from the list. The prompt before it takes over its tokens, so that the reuse
    /// distances of all earlier prompts stay the same.
    pub fn remove(&mut self, id: PromptId) -> Option<SentPrompt> {
        let prompt = self.prompts.remove(&id)?;
        if self.holds(id) {
            self.cached_tokens -= prompt.tokens;
        }
        if let Some((&earlier_id, earlier)) = self.prompts.range_mut(..id).next_back() {
            earlier.tokens += prompt.tokens;
            if self.holds(earlier_id) {
                self.cached_tokens += prompt.tokens;
            }
        }
        Some(prompt)
    }

    /// Returns the tokens of a prompt and of all later prompts.
    pub fn reuse_distance(&self, id: PromptId) -> u64 {
        let prompts = self.prompts.range(id..);
        prompts.map(|(_, prompt)| prompt.tokens).sum()
    }

    /// Adjusts the capacity after a request that turned out to have `cached_tokens` cached. It
    /// counts as a hit if more than half of the tokens that the engine had seen were cached.
    pub fn learn_capacity(&mut self, expected: ExpectedHit, cached_tokens: u32) {
        let (Some(distance), Some(stored)) = (expected.reuse_distance, expected.stored) else {
            return;
        };
        if expected.seen_tokens < MIN_TOKENS_TO_LEARN {
            return;
        }
        let distance = distance as f64;
        let expected_hit = expected.cached_tokens > expected.seen_tokens / 2;
        let was_hit = cached_tokens > expected.seen_tokens / 2;
        if expected_hit && was_hit {
            self.capacity *= GROWTH_PER_HIT;
        } else if expected_hit {
            self.proven_capacity.record_miss(stored.key, stored.sent_at);
            // A miss where another key has hit is not for lack of room.
            if distance > self.proven_capacity.tokens_without(stored.key) {
                let lowered = self.capacity.min(CAPACITY_SHARE_AFTER_MISS * distance);
                self.capacity = lowered.max(self.proven_capacity.tokens());
            }
        } else if was_hit {
            self.capacity = self.capacity.max(self.capacity.midpoint(distance));
        }
        if was_hit {
            self.proven_capacity
                .record_hit(stored.key, distance, stored.sent_at);
        }
        self.capacity = self.capacity.clamp(MIN_CAPACITY, MAX_CAPACITY);
        self.fit_to_capacity();
    }

    /// Takes `tokens` off an earlier prompt because a new prompt reuses them. They will be evicted
    /// with the new prompt instead.
    pub fn deduct_reused(&mut self, id: PromptId, tokens: u32) {
        let Some(prompt) = self.prompts.get_mut(&id) else {
            return;
        };
        let unconfirmed = tokens.min(prompt.unconfirmed_tokens);
        prompt.unconfirmed_tokens -= unconfirmed;
        let tokens = u64::from(tokens - unconfirmed).min(prompt.tokens);
        prompt.tokens -= tokens;
        if self.holds(id) {
            self.cached_tokens -= tokens;
        }
    }

    /// Counts as cached as many of the newest prompts as fit. The very newest always counts.
    fn fit_to_capacity(&mut self) {
        let capacity = self.capacity as u64;
        while self.cached_tokens > capacity
            && let Some((&id, oldest)) = self.prompts.range(self.oldest_cached..).next()
            && id + 1 < self.next_id
        {
            self.cached_tokens -= oldest.tokens;
            self.oldest_cached = id + 1;
        }
        while let Some((&id, evicted)) = self.prompts.range(..self.oldest_cached).next_back()
            && self.cached_tokens + evicted.tokens <= capacity
        {
            self.cached_tokens += evicted.tokens;
            self.oldest_cached = id;
        }
    }
}

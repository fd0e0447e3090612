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

use std::collections::VecDeque;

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
/// Factor by which each unexpected miss lowers the proven capacity. Not every engine evicts in LRU
/// order, so one miss must not undo what hits have shown.
const PROVEN_DECAY_PER_MISS: f64 = 0.995;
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
}

/// One prompt that was sent to the engine.
#[derive(Debug)]
pub(super) struct SentPrompt {
    pub prefix: Prefix,
    /// Number of the prompt's leading blocks (hashed pieces of its text) that are in the pool's
    /// index of which workers were sent each block.
    pub indexed_blocks: u32,
    /// Tokens that would be evicted with this prompt: those that no later prompt has reused.
    pub tokens: u32,
}

#[derive(Debug)]
pub(super) struct EngineCache {
    /// The prompts that are still remembered, oldest first.
    prompts: VecDeque<SentPrompt>,
    /// Id of the first element of `prompts`.
    oldest_stored: PromptId,
    /// Id of the oldest prompt that counts as cached.
    oldest_cached: PromptId,
    /// Total tokens of the prompts that count as cached.
    cached_tokens: u64,
    /// Estimated number of tokens that the cache can hold.
    capacity: f64,
    /// The longest reuse distance at which a prompt has hit. Misses wear it down slowly.
    proven_capacity: f64,
}

impl EngineCache {
    pub fn new() -> Self {
        Self {
            prompts: VecDeque::new(),
            oldest_stored: 0,
            oldest_cached: 0,
            cached_tokens: 0,
            capacity: ASSUMED_CAPACITY,
            proven_capacity: 0.0,
        }
    }

    pub fn next_prompt_id(&self) -> PromptId {
        self.oldest_stored + self.prompts.len() as u64
    }

    /// Tells whether a prompt counts as cached.
    pub fn holds(&self, id: PromptId) -> bool {
        id >= self.oldest_cached
    }

    pub fn prompt(&self, id: PromptId) -> Option<&SentPrompt> {
        self.prompts.get(self.index_of(id))
    }

    /// If exactly the blocks before `position` of prompt `id` are indexed, counts the block at
    /// `position` as indexed too, and returns it for the caller to put in the index.
    pub fn mark_indexed(&mut self, id: PromptId, position: usize) -> Option<BlockHash> {
        let prompt = self.prompts.get_mut(self.index_of(id))?;
        if prompt.indexed_blocks as usize != position {
            return None;
        }
        let block = *prompt.prefix.blocks().get(position)?;
        prompt.indexed_blocks += 1;
        Some(block)
    }

    /// Adds the newest prompt, which may evict older ones.
    pub fn push(&mut self, prompt: SentPrompt) {
        self.cached_tokens += u64::from(prompt.tokens);
        self.prompts.push_back(prompt);
        self.fit_to_capacity();
    }

    /// Removes the oldest stored prompt, and returns it with its id.
    pub fn pop_oldest(&mut self) -> Option<(PromptId, SentPrompt)> {
        let prompt = self.prompts.pop_front()?;
        let id = self.oldest_stored;
        self.oldest_stored += 1;
        if self.holds(id) {
            self.oldest_cached = self.oldest_stored;
            self.cached_tokens -= u64::from(prompt.tokens);
        }
        Some((id, prompt))
    }

    /// Returns the tokens of a prompt and of all later prompts.
    pub fn reuse_distance(&self, id: PromptId) -> u64 {
        self.prompts
            .range(self.index_of(id)..)
            .map(|prompt| u64::from(prompt.tokens))
            .sum()
    }

    /// Adjusts the capacity after a request that turned out to have `cached_tokens` cached. It
    /// counts as a hit if more than half of the tokens that the engine had seen were cached.
    pub fn learn_capacity(&mut self, expected: ExpectedHit, cached_tokens: u32) {
        let Some(distance) = expected.reuse_distance else {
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
            self.proven_capacity *= PROVEN_DECAY_PER_MISS;
            let lowered = self.capacity.min(CAPACITY_SHARE_AFTER_MISS * distance);
            self.capacity = lowered.max(self.proven_capacity);
        } else if was_hit {
            self.capacity = self.capacity.max(self.capacity.midpoint(distance));
        }
        if was_hit {
            self.proven_capacity = self.proven_capacity.max(distance);
        }
        self.capacity = self.capacity.clamp(MIN_CAPACITY, MAX_CAPACITY);
        self.fit_to_capacity();
    }

    /// Takes `tokens` off an earlier prompt because a new prompt reuses them. They will be evicted
    /// with the new prompt instead.
    pub fn deduct_reused(&mut self, id: PromptId, tokens: u32) {
        let Some(prompt) = self.prompts.get_mut(self.index_of(id)) else {
            return;
        };
        let tokens = tokens.min(prompt.tokens);
        prompt.tokens -= tokens;
        if self.holds(id) {
            self.cached_tokens -= u64::from(tokens);
        }
    }

    /// Counts as cached as many of the newest prompts as fit. The very newest always counts.
    fn fit_to_capacity(&mut self) {
        let capacity = self.capacity as u64;
        while self.oldest_cached + 1 < self.next_prompt_id() && self.cached_tokens > capacity {
            self.cached_tokens -= self.tokens_of(self.oldest_cached);
            self.oldest_cached += 1;
        }
        while self.oldest_cached > self.oldest_stored
            && self.cached_tokens + self.tokens_of(self.oldest_cached - 1) <= capacity
        {
            self.oldest_cached -= 1;
            self.cached_tokens += self.tokens_of(self.oldest_cached);
        }
    }

    fn tokens_of(&self, id: PromptId) -> u64 {
        self.prompts[self.index_of(id)].tokens.into()
    }

    /// Returns a stored prompt's position in `prompts`.
    fn index_of(&self, id: PromptId) -> usize {
        (id - self.oldest_stored) as usize
    }
}

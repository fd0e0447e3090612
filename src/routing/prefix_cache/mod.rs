//! Estimates how much of a prompt each worker's engine has in its prefix cache.
//!
//! An engine skips the prefill for a start of a prompt that it has seen recently, so the worker
//! that has it cached is often by far the fastest choice. But engines say neither what their caches
//! hold nor how large they are.
//!
//! So the gateway records which prompts it sent to which worker. It cuts each prompt into *blocks*
//! and keeps a chain of their hashes (see [`Prefix`]), and never the text. An index maps each block
//! to its holders: the workers that were sent it. Each engine is modelled as a least-recently-used
//! (LRU) cache whose capacity is learned from unexpected hits and misses (see [`engine_cache`]).
//!
//! For example, with parts of 1,000 tokens each, worker 0 is sent A B C and worker 1 is sent A D.
//! The prompt A B C E then finds about 3,000 tokens cached on worker 0 and 1,000 on worker 1.
//!
//! The index is filled lazily. A prompt is indexed only up to its first block that no other prompt
//! has. A lookup that ends there compares the rest with the stored prompt, and the index is
//! extended when another prompt with that start is sent. So the part that never comes again, which
//! is most of most prompts, costs one entry. Above, A B C takes a single entry until A D is sent.
//!
//! API keys share the engines' caches, and so this model, but one key must not be able to falsify it
//! for the others. Each has a fair share of the memory (see [`forgetting`]), and its misses do not
//! undo another's hits (see [`proven_capacity`]). And a ticket may go unused, or an engine may refuse
//! a huge prompt. So once several keys have prompts here, a prompt pushes others out of a cache only
//! when its request has completed.

mod engine_cache;
mod forgetting;
mod matches;
mod proven_capacity;

use std::{
    collections::hash_map::Entry,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use smallvec::{SmallVec, smallvec};
use xxhash_rust::xxh3::xxh3_64;

pub use self::{engine_cache::ExpectedHit, matches::Matches};
use self::{
    engine_cache::{EngineCache, PromptId, SentPrompt, StoredAs},
    forgetting::KeyPrompts,
};
use crate::{
    protocol::{control::Measurement, ids::WorkerId},
    request::{RequestInfo, prefix::Prefix},
    speed::Speed,
};

/// After this long without use, what a key has stored or proved gives way to the other keys.
const IDLE_AFTER: Duration = Duration::from_secs(600);
/// A completed prompt counts with at most this many times the tokens that its engine has counted.
const MAX_OVERESTIMATE: u32 = 2;
/// Most holders that are listed for one block. A block that this many workers have cached is taken
/// to be cached on all, like a system prompt that every request starts with.
const MAX_HOLDERS: usize = 16;
/// Decay of the eviction rate's sums with each prompt, so that it follows about the last 500.
const EVICTION_RATE_DECAY: f64 = 0.998;
/// Number of decode steps that a prompt's full prefill must exceed for the time to the first token
/// to tell a cache hit from a miss.
const MIN_PREFILL_STEPS_FOR_TIMING: f64 = 4.0;

/// The gateway's model of the prefix caches of all engines in a pool.
#[derive(Debug, Default)]
pub struct PrefixCache {
    /// The holders of each indexed block, by its hash. Most have one, which needs no allocation.
    holders: HashMap<u64, SmallVec<[Holder; 1]>>,
    caches: HashMap<WorkerId, EngineCache>,
    /// The stored prompts of each API key that has any.
    by_key: HashMap<Arc<str>, KeyPrompts>,
    /// Number of block hashes in the stored prompts, plus one for each prompt.
    stored_blocks: usize,
    /// Decaying sum of the prompt tokens that had been sent to some worker before.
    repeated_tokens: f64,
    /// Decaying sum of the repeated tokens that had been evicted by the time they came again.
    evicted_tokens: f64,
}

/// A worker that has been sent a block.
#[derive(Debug, Clone, PartialEq)]
struct Holder {
    worker: WorkerId,
    /// The latest prompt with this block that the worker was sent.
    prompt: PromptId,
}

impl Holder {
    /// Tells whether the worker's engine is thought to still have the block.
    fn is_cached(&self, caches: &HashMap<WorkerId, EngineCache>) -> bool {
        caches
            .get(&self.worker)
            .is_some_and(|cache| cache.holds(self.prompt))
    }
}

impl PrefixCache {
    /// Returns how much of a prompt each worker has cached.
    pub fn find(&self, prefix: &Prefix) -> Matches {
        let mut matches = Matches::default();
        let mut matched_tokens = 0;
        let mut indexed_blocks = prefix
            .blocks()
            .iter()
            .map_while(|block| Some((block, self.holders.get(&block.hash)?)))
            .enumerate()
            .peekable();
        while let Some((position, (block, holders))) = indexed_blocks.next() {
            matched_tokens += block.tokens;
            if holders.len() == MAX_HOLDERS
                && holders.iter().all(|holder| holder.is_cached(&self.caches))
            {
                matches.set_cached_everywhere(matched_tokens);
                continue;
            }
            if let Some((_, (_, next_holders))) = indexed_blocks.peek() {
                // The next block will give the same workers a longer match.
                if *next_holders == holders {
                    continue;
                }
            } else if let [only_holder] = &holders[..] {
                // The index ends here, but the holder's stored prompt may match further.
                matched_tokens += self.shared_tokens_from(position + 1, only_holder, prefix);
            }
            for holder in holders {
                matches.extend(holder, matched_tokens, holder.is_cached(&self.caches));
            }
        }
        matches
    }

    /// Returns the share of repeated prompt tokens that had been evicted before they came again.
    /// It rises as the caches run short of room.
    pub fn eviction_rate(&self) -> f64 {
        self.evicted_tokens / self.repeated_tokens.max(1.0)
    }

    /// Records that a prompt is sent to a worker, and returns the cache hit to expect there.
    /// `prefill_backlog` is the prompt tokens that the worker has yet to process, and `matches` is
    /// what [`Self::find`] returned for the request's prefix.
    pub fn record_sent(
        &mut self,
        worker: &WorkerId,
        request: &RequestInfo,
        prefill_backlog: u64,
        matches: &Matches,
        now: Instant,
    ) -> ExpectedHit {
        let prefix = &request.prefix;
        let prompt_tokens = request.prompt_tokens;
        if prefix.blocks().is_empty() && !self.caches.contains_key(worker) {
            return ExpectedHit {
                prompt_tokens,
                ..ExpectedHit::default()
            };
        }
        self.prepare_index(prefix);

        let repeated = matches.most_seen();
        let evicted = repeated - matches.most_cached();
        self.repeated_tokens = self.repeated_tokens * EVICTION_RATE_DECAY + f64::from(repeated);
        self.evicted_tokens = self.evicted_tokens * EVICTION_RATE_DECAY + f64::from(evicted);

        let cache = self
            .caches
            .entry(worker.clone())
            .or_insert_with(EngineCache::new);
        let cached_tokens = matches.cached_on(worker).min(prompt_tokens);
        let seen_tokens = matches.seen_on(worker);
        // The earlier prompt may itself still be waiting for its prefill. With a large backlog, a
        // miss would therefore say nothing about the capacity.
        let reuse_distance = match matches.last_use_on(worker) {
            Some(earlier) if prefill_backlog < u64::from(seen_tokens) / 4 => {
                Some(cache.reuse_distance(earlier))
            }
            _ => None,
        };
        ExpectedHit {
            prompt_tokens,
            cached_tokens,
            seen_tokens: seen_tokens.max(cached_tokens),
            reuse_distance,
            stored: self.store(worker, request, now),
        }
    }

    /// Compares a completed request with the hit that was expected, to learn the cache's capacity.
    /// Returns how many tokens of the prompt were cached, as well as that is known. `speed` is the
    /// worker's measured speed, if it has one.
    pub fn record_completed(
        &mut self,
        worker: &WorkerId,
        expected: Option<ExpectedHit>,
        measurement: &Measurement,
        speed: Option<Speed>,
    ) -> u32 {
        let (Some(expected), Some(cache)) = (expected, self.caches.get_mut(worker)) else {
            return measurement.cached_tokens.unwrap_or(0);
        };
        if let Some(stored) = expected.stored {
            let max_tokens = measurement.prompt_tokens.saturating_mul(MAX_OVERESTIMATE);
            cache.confirm(stored.id, max_tokens);
        }
        // The gateway estimates tokens from bytes, while the engine counts real tokens.
        let real_per_estimated =
            f64::from(measurement.prompt_tokens.max(1)) / f64::from(expected.prompt_tokens.max(1));
        let to_real = |estimated: u32| (f64::from(estimated) * real_per_estimated) as u32;
        let observed = measurement
            .cached_tokens
            .or_else(|| cached_tokens_from_timing(measurement, speed?));
        let Some(cached_tokens) = observed else {
            return to_real(expected.cached_tokens);
        };

        let cached_as_estimated = (f64::from(cached_tokens) / real_per_estimated) as u32;
        cache.learn_capacity(expected, cached_as_estimated);
        // An unexpected miss is an eviction that `record_sent` could not count.
        if cached_as_estimated < expected.cached_tokens / 2 {
            self.evicted_tokens += f64::from(expected.cached_tokens);
        }

        if measurement.cached_tokens.is_some() {
            return cached_tokens;
        }
        // A count from the timing rests on the learned speed, so it must not feed back into that
        // speed. It only decides between a full miss and a full hit.
        if cached_tokens < measurement.prompt_tokens / 2 {
            0
        } else {
            to_real(expected.seen_tokens)
        }
    }

    /// Returns the tokens that `prefix` shares with a holder's prompt, from block `first_block` on.
    fn shared_tokens_from(&self, first_block: usize, holder: &Holder, prefix: &Prefix) -> u32 {
        let cache = self.caches.get(&holder.worker);
        let Some(stored) = cache.and_then(|cache| cache.prompt(holder.prompt)) else {
            return 0;
        };
        let pairs = stored.prefix.blocks().iter().zip(prefix.blocks());
        pairs
            .skip(first_block)
            .take_while(|(stored_block, block)| stored_block == block)
            .map(|(block, _)| block.tokens)
            .sum()
    }

    /// Readies the index for a new prompt. It indexes earlier prompts up to the block at which they
    /// differ from the new one, and makes room in full lists by dropping the evicted holders.
    fn prepare_index(&mut self, prefix: &Prefix) {
        for (position, block) in prefix.blocks().iter().enumerate() {
            let Some(holders) = self.holders.get_mut(&block.hash) else {
                break;
            };
            if holders.len() == MAX_HOLDERS {
                holders.retain(|holder| holder.is_cached(&self.caches));
            } else if let [only_holder] = &holders[..]
                && let Some(cache) = self.caches.get_mut(&only_holder.worker)
                && let Some(next_block) = cache.mark_indexed(only_holder.prompt, position + 1)
            {
                // The next block may already be in the index, if it has outlived the blocks before
                // it. It then keeps its holders, and this holder's match is too short for a while.
                let holder = only_holder.clone();
                self.holders
                    .entry(next_block.hash)
                    .or_insert_with(|| smallvec![holder]);
            }
        }
    }

    /// Stores a prompt in the worker's cache, and indexes it up to its first new block.
    fn store(
        &mut self,
        worker: &WorkerId,
        request: &RequestInfo,
        now: Instant,
    ) -> Option<StoredAs> {
        let cache = self.caches.get_mut(worker)?;
        let prefix = &request.prefix;
        let key = xxh3_64(request.key.as_bytes());
        let id = cache.next_prompt_id();
        let new_holder = || Holder {
            worker: worker.clone(),
            prompt: id,
        };
        let mut indexed_blocks = 0;
        let mut untracked_tokens = 0;
        let mut heir = None;
        for block in prefix.blocks() {
            indexed_blocks += 1;
            let holders = match self.holders.entry(block.hash) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    new.insert(smallvec![new_holder()]);
                    break;
                }
            };
            if let Some(holder) = holders.iter_mut().find(|holder| holder.worker == *worker) {
                heir = match cache.prompt(holder.prompt) {
                    Some(earlier) if earlier.key != key => Some(holder.prompt),
                    earlier => heir.or(earlier.and_then(|earlier| earlier.heir)),
                };
                cache.deduct_reused(holder.prompt, block.tokens);
                holder.prompt = id;
            } else if holders.len() < MAX_HOLDERS {
                holders.push(new_holder());
            } else {
                // There is no room to record that this worker has the block. If its tokens counted,
                // every prompt with this start would seem to add them to the cache again.
                untracked_tokens += block.tokens;
            }
        }
        let tokens = request.prompt_tokens.saturating_sub(untracked_tokens);
        let has_other_keys = self.by_key.keys().any(|other| *other != request.key);
        let unconfirmed_tokens = if has_other_keys { tokens } else { 0 };
        cache.push(SentPrompt {
            prefix: prefix.clone(),
            key,
            indexed_blocks,
            tokens: (tokens - unconfirmed_tokens).into(),
            unconfirmed_tokens,
            heir,
        });
        self.count_prompt(
            &request.key,
            (worker.clone(), id),
            prefix.blocks().len(),
            now,
        );
        Some(StoredAs {
            id,
            key,
            sent_at: now,
        })
    }
}

/// Infers a request's cached tokens from its time to the first token, since most engines do not
/// report them. Returns `None` if that time cannot show them.
fn cached_tokens_from_timing(measurement: &Measurement, speed: Speed) -> Option<u32> {
    // The time to the first token would include any prefill that was already under way.
    if !measurement.prefill_started_alone {
        return None;
    }
    let first_output_time = measurement.first_output_us? as f64 / 1e6;
    let step_time = speed.step_time(measurement.mean_batch_size.into());
    let full_prefill_time = f64::from(measurement.prompt_tokens) * speed.prefill_per_token;
    let is_measurable = full_prefill_time > MIN_PREFILL_STEPS_FOR_TIMING * step_time;
    let prefilled_tokens = ((first_output_time - step_time) / speed.prefill_per_token) as u32;
    is_measurable.then_some(measurement.prompt_tokens.saturating_sub(prefilled_tokens))
}

#[cfg(test)]
mod tests;

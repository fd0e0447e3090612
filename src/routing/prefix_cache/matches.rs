//! The result of looking a prompt up in the prefix cache: how much of it each worker has.
//!
//! A worker has *seen* a start of the prompt if the gateway remembers sending it that start, and
//! has it *cached* if its engine is thought not to have evicted it since. Prompts are compared in
//! *blocks*, which are hashed pieces of their text, and a *holder* is a worker that was sent a
//! block.

use super::{Holder, engine_cache::PromptId};
use crate::protocol::ids::WorkerId;

/// How many leading tokens of one prompt each worker has.
#[derive(Debug, Default)]
pub struct Matches {
    /// Leading tokens that count as cached on every worker, because as many workers have them
    /// cached as a block can list (`MAX_HOLDERS`).
    cached_everywhere: u32,
    by_worker: Vec<WorkerMatch>,
}

#[derive(Debug)]
struct WorkerMatch {
    worker: WorkerId,
    cached: MatchEnd,
    seen: MatchEnd,
}

/// The point up to which a prompt matches.
#[derive(Debug, Clone, Copy)]
struct MatchEnd {
    tokens: u32,
    /// The worker's latest prompt that has the last matching block.
    last_use: PromptId,
}

impl Matches {
    /// Returns the tokens that a worker has cached.
    pub fn cached_on(&self, worker: &WorkerId) -> u32 {
        let cached = self.get(worker).map_or(0, |found| found.cached.tokens);
        cached.max(self.cached_everywhere)
    }

    /// Lists the workers that have more cached than the part that counts as cached on all.
    pub fn workers_with_extra_cached(&self) -> impl Iterator<Item = &WorkerId> {
        self.by_worker
            .iter()
            .filter(|found| found.cached.tokens > self.cached_everywhere)
            .map(|found| &found.worker)
    }

    /// Returns the most tokens that any worker has cached.
    pub fn most_cached(&self) -> u32 {
        self.by_worker
            .iter()
            .map(|found| found.cached.tokens)
            .fold(self.cached_everywhere, u32::max)
    }

    /// Returns the tokens that a worker has seen, whether or not they are still cached.
    pub(super) fn seen_on(&self, worker: &WorkerId) -> u32 {
        self.get(worker).map_or(0, |found| found.seen.tokens)
    }

    /// Returns the most tokens that any worker has seen.
    pub(super) fn most_seen(&self) -> u32 {
        self.by_worker
            .iter()
            .map(|found| found.seen.tokens)
            .fold(self.cached_everywhere, u32::max)
    }

    /// Returns the earlier prompt on which a hit on this worker depends. If most of the match is
    /// cached, that is the last use of the cached part, and otherwise of the whole match.
    pub(super) fn last_use_on(&self, worker: &WorkerId) -> Option<PromptId> {
        let found = self.get(worker)?;
        if found.cached.tokens > found.seen.tokens / 2 {
            Some(found.cached.last_use)
        } else {
            Some(found.seen.last_use)
        }
    }

    pub(super) fn set_cached_everywhere(&mut self, tokens: u32) {
        self.cached_everywhere = tokens;
    }

    /// Records that a holder has seen the first `tokens` of the prompt, and perhaps has them
    /// cached.
    pub(super) fn extend(&mut self, holder: &Holder, tokens: u32, is_cached: bool) {
        let end = MatchEnd {
            tokens,
            last_use: holder.prompt,
        };
        let mut known = self.by_worker.iter_mut();
        if let Some(found) = known.find(|found| found.worker == holder.worker) {
            found.seen = end;
            if is_cached {
                found.cached = end;
            }
            return;
        }
        let nothing = MatchEnd { tokens: 0, ..end };
        self.by_worker.push(WorkerMatch {
            worker: holder.worker.clone(),
            cached: if is_cached { end } else { nothing },
            seen: end,
        });
    }

    fn get(&self, worker: &WorkerId) -> Option<&WorkerMatch> {
        self.by_worker.iter().find(|found| found.worker == *worker)
    }
}

//! The prefix index: a mirror of each engine's prompt cache, made from what was sent there.
//!
//! Engines keep what was used last, so the mirror does too. No engine says how much it holds: that is learned from
//! requests that turn out cold although they were thought warm, and the reverse.
//!
//! A prompt is listed up to its first mark that no other has. The rest is read from the prompt itself, until another
//! comes the same way. So the part that never comes again, which is most of most prompts, costs one entry.

mod cache;

use std::collections::{VecDeque, hash_map::Entry};

use foldhash::HashMap;
use smallvec::{SmallVec, smallvec};

pub use self::cache::ExpectedHit;
use self::cache::{Cache, Visit};
use crate::{
    protocol::{control::Measure, ids::WorkerId},
    request::prefix::{BlockHash, Prefix},
    speed::Speed,
};

/// Over all workers. The oldest requests are forgotten first.
const MAX_MARKS: usize = 1 << 18;
/// A prefix that this many workers have read is taken to be warm on all, like a system prompt that every request has.
const MAX_HOLDERS: usize = 16;
/// Scarcity follows about the last 500 requests.
const KEEP: f64 = 0.998;

#[derive(Debug, Default)]
pub struct PrefixCache {
    /// By mark. Most have one, which takes no allocation.
    holders: HashMap<u64, SmallVec<[Holder; 1]>>,
    caches: HashMap<WorkerId, Cache>,
    /// Whose each remembered visit is, oldest first.
    order: VecDeque<WorkerId>,
    marks: usize,
    /// Fading sums of the tokens that came again, and of those among them that no cache had kept.
    repeated: f64,
    lost: f64,
}

#[derive(Debug, Clone, PartialEq)]
struct Holder {
    worker: WorkerId,
    /// The last one that used the mark.
    visit: u64,
}

/// How much of one prompt each worker has.
#[derive(Debug, Default)]
pub struct Matches {
    /// Tokens that are warm everywhere.
    common: u32,
    found: Vec<Match>,
}

#[derive(Debug)]
struct Match {
    worker: WorkerId,
    warm: u32,
    seen: u32,
    /// The last visits that used the end of each.
    warm_visit: u64,
    seen_visit: u64,
}

impl Matches {
    pub fn warm(&self, worker: &WorkerId) -> u32 {
        self.on(worker)
            .map_or(0, |found| found.warm)
            .max(self.common)
    }

    /// The workers that have more of the prompt than any worker does.
    pub fn warm_workers(&self) -> impl Iterator<Item = &WorkerId> {
        self.found
            .iter()
            .filter(|found| found.warm > self.common)
            .map(|found| &found.worker)
    }

    /// The most that any worker has.
    pub fn warmest(&self) -> u32 {
        self.found
            .iter()
            .map(|found| found.warm)
            .fold(self.common, u32::max)
    }

    /// Notes that a worker has had the prompt up to `depth`.
    fn extend(&mut self, Holder { worker, visit }: &Holder, depth: u32, is_warm: bool) {
        let Some(found) = self.found.iter_mut().find(|found| found.worker == *worker) else {
            let warm = if is_warm { depth } else { 0 };
            return self.found.push(Match {
                worker: worker.clone(),
                warm,
                seen: depth,
                warm_visit: *visit,
                seen_visit: *visit,
            });
        };
        (found.seen, found.seen_visit) = (depth, *visit);
        if is_warm {
            (found.warm, found.warm_visit) = (depth, *visit);
        }
    }

    fn on(&self, worker: &WorkerId) -> Option<&Match> {
        self.found.iter().find(|found| found.worker == *worker)
    }
}

impl PrefixCache {
    pub fn find(&self, prefix: &Prefix) -> Matches {
        let (mut matches, mut depth) = (Matches::default(), 0);
        let listed = prefix
            .marks()
            .iter()
            .map_while(|mark| Some((mark, self.holders.get(&mark.hash)?)));
        let mut marks = listed.enumerate().peekable();
        while let Some((at, (mark, holders))) = marks.next() {
            depth += mark.tokens;
            if holders.len() == MAX_HOLDERS
                && holders.iter().all(|holder| holder.is_warm(&self.caches))
            {
                matches.common = depth;
                continue;
            }
            match (marks.peek(), &holders[..]) {
                (Some((_, (_, next))), _) if *next == holders => continue,
                (None, [only]) => depth += self.shared_from(at + 1, only, prefix),
                _ => {}
            }
            holders
                .iter()
                .for_each(|holder| matches.extend(holder, depth, holder.is_warm(&self.caches)));
        }
        matches
    }

    /// The tokens that a holder's prompt and this one share from their mark `from` on.
    fn shared_from(&self, from: usize, holder: &Holder, prefix: &Prefix) -> u32 {
        let Some(visit) = self
            .caches
            .get(&holder.worker)
            .and_then(|cache| cache.visit(holder.visit))
        else {
            return 0;
        };
        let pairs = visit.prefix.marks().iter().zip(prefix.marks()).skip(from);
        pairs
            .take_while(|(theirs, own)| theirs == own)
            .map(|(mark, _)| mark.tokens)
            .sum()
    }

    /// Of the prompt tokens that come again, the share that has been evicted meanwhile.
    pub fn scarcity(&self) -> f64 {
        self.lost / self.repeated.max(1.0)
    }

    /// Notes that a prompt of `tokens` has been sent to a worker, which has a `backlog` of tokens to read.
    pub fn visit(
        &mut self,
        worker: &WorkerId,
        prefix: &Prefix,
        tokens: u32,
        backlog: u64,
        matches: &Matches,
    ) -> ExpectedHit {
        if prefix.marks().is_empty() && !self.caches.contains_key(worker) {
            return ExpectedHit {
                prompt: tokens,
                ..ExpectedHit::default()
            };
        }
        self.clear_the_way(prefix);
        let repeated = matches
            .found
            .iter()
            .map(|found| found.seen)
            .fold(matches.common, u32::max);
        self.repeated = self.repeated * KEEP + f64::from(repeated);
        self.lost = self.lost * KEEP + f64::from(repeated - matches.warmest());
        let cache = self.caches.entry(worker.clone()).or_insert_with(Cache::new);
        let (warm, seen) = (
            matches.warm(worker).min(tokens),
            matches.on(worker).map_or(0, |found| found.seen),
        );

        let last_use = matches.on(worker).map(|found| {
            if found.warm > found.seen / 2 {
                found.warm_visit
            } else {
                found.seen_visit
            }
        });
        // What is thought warm may still be in that backlog.
        let depth = last_use
            .filter(|_| backlog < u64::from(seen) / 4)
            .map(|visit| cache.depth_of(visit));
        let bet = ExpectedHit {
            prompt: tokens,
            warm,
            seen: seen.max(warm),
            depth,
        };
        let visit = cache.next_visit();
        let (mut listed, mut crowded_out) = (0, 0);
        for BlockHash { hash, tokens } in prefix.marks() {
            listed += 1;
            let holders = match self.holders.entry(*hash) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    new.insert(smallvec![Holder {
                        worker: worker.clone(),
                        visit
                    }]);
                    break;
                }
            };
            if let Some(earlier) = holders.iter_mut().find(|holder| holder.worker == *worker) {
                cache.disown(std::mem::replace(&mut earlier.visit, visit), *tokens);
            } else if holders.len() < MAX_HOLDERS {
                holders.push(Holder {
                    worker: worker.clone(),
                    visit,
                });
            } else {
                // With no place to note the last use, each visit would seem to add these tokens anew.
                crowded_out += tokens;
            }
        }
        cache.write(Visit {
            prefix: prefix.clone(),
            listed,
            tokens: tokens.saturating_sub(crowded_out),
        });
        self.order.push_back(worker.clone());
        self.marks += prefix.marks().len() + 1;
        while self.marks > MAX_MARKS
            && let Some(oldest) = self.order.pop_front()
        {
            self.forget_oldest(&oldest);
        }
        bet
    }

    /// Lists earlier prompts up to where this one parts from them, and frees the places of holders that have gone cold.
    fn clear_the_way(&mut self, prefix: &Prefix) {
        for (at, mark) in prefix.marks().iter().enumerate() {
            let Some(holders) = self.holders.get_mut(&mark.hash) else {
                break;
            };
            if holders.len() == MAX_HOLDERS {
                holders.retain(|holder| holder.is_warm(&self.caches));
            } else if let [only] = &holders[..]
                && let Some(cache) = self.caches.get_mut(&only.worker)
                && let Some(next) = cache.list(only.visit, at + 1)
            {
                // A mark that has outlived the ones before it keeps its holders. This one is then underrated for a while.
                let only = only.clone();
                self.holders
                    .entry(next.hash)
                    .or_insert_with(|| smallvec![only]);
            }
        }
    }

    /// Learns from a completed request, and returns how many tokens of its prompt were cached.
    pub fn settle(
        &mut self,
        worker: &WorkerId,
        bet: Option<ExpectedHit>,
        measure: &Measure,
        speed: Option<Speed>,
    ) -> u32 {
        let (Some(bet), Some(cache)) = (bet, self.caches.get_mut(worker)) else {
            return measure.cached_tokens.unwrap_or(0);
        };
        // The bet is in guessed tokens, and the engine counts real ones.
        let scale = f64::from(measure.prompt_tokens.max(1)) / f64::from(bet.prompt.max(1));
        let Some(cached) = measure
            .cached_tokens
            .or_else(|| cached_by_timing(measure, speed?))
        else {
            return (f64::from(bet.warm) * scale) as u32;
        };
        let as_guessed = (f64::from(cached) / scale) as u32;
        cache.learn(bet, as_guessed);
        self.lost += if as_guessed < bet.warm / 2 {
            f64::from(bet.warm)
        } else {
            0.0
        };
        // A count from the timing rests on the learned speed, so it must not teach that speed in turn.
        let all_or_nothing = if cached < measure.prompt_tokens / 2 {
            0
        } else {
            (f64::from(bet.seen) * scale) as u32
        };
        measure.cached_tokens.unwrap_or(all_or_nothing)
    }

    /// For a worker that has left, or whose engine has restarted.
    pub fn forget(&mut self, worker: &WorkerId) {
        if self.caches.contains_key(worker) {
            while self.forget_oldest(worker).is_some() {}
            self.caches.remove(worker);
            self.order.retain(|owner| owner != worker);
        }
    }

    fn forget_oldest(&mut self, worker: &WorkerId) -> Option<()> {
        let (visit, Visit { prefix, listed, .. }) = self.caches.get_mut(worker)?.forget_oldest()?;
        self.marks -= prefix.marks().len() + 1;
        for mark in prefix.marks().iter().take(listed as usize) {
            let Entry::Occupied(mut holders) = self.holders.entry(mark.hash) else {
                continue;
            };
            holders
                .get_mut()
                .retain(|holder| holder.visit != visit || holder.worker != *worker);
            if holders.get().is_empty() {
                holders.remove();
            }
        }
        Some(())
    }
}

/// Most engines do not say what they had cached, but the time to the first token shows it.
fn cached_by_timing(measure: &Measure, speed: Speed) -> Option<u32> {
    let first = measure.first_output_us.filter(|_| measure.read_first)? as f64 / 1e6;
    let step = speed.step(measure.batch.into());
    let is_telling = f64::from(measure.prompt_tokens) * speed.prefill > 4.0 * step;
    is_telling.then(|| {
        measure
            .prompt_tokens
            .saturating_sub(((first - step) / speed.prefill) as u32)
    })
}

impl Holder {
    fn is_warm(&self, caches: &HashMap<WorkerId, Cache>) -> bool {
        caches
            .get(&self.worker)
            .is_some_and(|cache| cache.holds(self.visit))
    }
}

#[cfg(test)]
mod tests;

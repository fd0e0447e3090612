//! The mirror of one engine's cache: the prompts that were sent there, and how far back it still holds them.

use std::collections::VecDeque;

use crate::request::prefix::{BlockHash, Prefix};

/// Until a miss shows that it is less.
const ASSUMED_CAPACITY: f64 = 4e6;
const MIN_CAPACITY: f64 = 1024.0;
const MAX_CAPACITY: f64 = 64e6;
/// The factors by which an expected hit raises the capacity, and a miss lowers it and what hits have proven.
const CREEP: f64 = 1.0003;
const SHORT_OF_A_MISS: f64 = 0.95;
const DOUBT: f64 = 0.995;
/// Below this many tokens, a hit cannot be told from a miss.
const TELLING_TOKENS: u32 = 256;

/// What was expected of a cache when a request was sent to it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ExpectedHit {
    pub prompt: u32,
    /// The prompt tokens that it was thought to hold, and those that it once held.
    pub warm: u32,
    pub seen: u32,
    /// The capacity that it takes to still hold those. `None` if a miss would prove nothing.
    pub(super) depth: Option<u64>,
}

#[derive(Debug)]
pub struct Cache {
    visits: VecDeque<Visit>,
    /// The number of the first visit, and of the first whose tokens have not been evicted.
    first: u64,
    horizon: u64,
    resident: u64,
    capacity: f64,
    /// The most that a hit has shown it to hold.
    proven: f64,
}

#[derive(Debug)]
pub struct Visit {
    pub prefix: Prefix,
    /// How many of its marks are in the index.
    pub listed: u32,
    /// Those that no later visit has used.
    pub tokens: u32,
}

impl Cache {
    pub fn new() -> Self {
        Self {
            visits: VecDeque::new(),
            first: 0,
            horizon: 0,
            resident: 0,
            capacity: ASSUMED_CAPACITY,
            proven: 0.0,
        }
    }

    /// The number that the next visit gets.
    pub fn next_visit(&self) -> u64 {
        self.first + self.visits.len() as u64
    }

    pub fn holds(&self, visit: u64) -> bool {
        visit >= self.horizon
    }

    pub fn visit(&self, visit: u64) -> Option<&Visit> {
        self.visits.get((visit - self.first) as usize)
    }

    /// Counts a visit's mark as listed and returns it, if it is the first that is not.
    pub fn list(&mut self, visit: u64, mark: usize) -> Option<BlockHash> {
        let visit = self
            .visits
            .get_mut((visit - self.first) as usize)
            .filter(|visit| visit.listed as usize == mark)?;
        visit
            .prefix
            .marks()
            .get(mark)
            .copied()
            .inspect(|_| visit.listed += 1)
    }

    /// Returns the oldest visit, and its number.
    pub fn forget_oldest(&mut self) -> Option<(u64, Visit)> {
        let oldest = self.visits.pop_front()?;
        self.first += 1;
        if self.horizon < self.first {
            (self.horizon, self.resident) = (self.first, self.resident - u64::from(oldest.tokens));
        }
        Some((self.first - 1, oldest))
    }

    pub fn write(&mut self, visit: Visit) {
        self.resident += u64::from(visit.tokens);
        self.visits.push_back(visit);
        self.fit();
    }

    /// The tokens of this visit and all later ones.
    pub fn depth_of(&self, visit: u64) -> u64 {
        self.visits
            .range((visit - self.first) as usize..)
            .map(|visit| u64::from(visit.tokens))
            .sum()
    }

    pub fn learn(&mut self, bet: ExpectedHit, cached: u32) {
        let Some(depth) = bet
            .depth
            .filter(|_| bet.seen >= TELLING_TOKENS)
            .map(|depth| depth as f64)
        else {
            return;
        };
        let (was_expected, has_hit) = (bet.warm > bet.seen / 2, cached > bet.seen / 2);
        match (was_expected, has_hit) {
            // Little is sent where it is thought cold, so only this finds out that a cache holds more.
            (true, true) => self.capacity *= CREEP,
            // Not every engine evicts in order, so a surprise does not undo what hits have shown at once.
            (true, false) => {
                self.proven *= DOUBT;
                self.capacity = self.capacity.min(SHORT_OF_A_MISS * depth).max(self.proven);
            }
            (false, true) => self.capacity = self.capacity.max(self.capacity.midpoint(depth)),
            (false, false) => {}
        }
        self.proven = self.proven.max(if has_hit { depth } else { 0.0 });
        self.capacity = self.capacity.clamp(MIN_CAPACITY, MAX_CAPACITY);
        self.fit();
    }

    /// A later visit has used these tokens, so they no longer leave with this one.
    pub fn disown(&mut self, visit: u64, tokens: u32) {
        let Some(owner) = self.visits.get_mut((visit - self.first) as usize) else {
            return;
        };
        let tokens = tokens.min(owner.tokens);
        owner.tokens -= tokens;
        self.resident -= if visit >= self.horizon {
            tokens.into()
        } else {
            0
        };
    }

    /// Moves the horizon to where the capacity puts it. The last visit always stays.
    fn fit(&mut self) {
        let tokens_of = |visit: u64| u64::from(self.visits[(visit - self.first) as usize].tokens);
        let end = self.next_visit();
        while self.horizon + 1 < end && self.resident > self.capacity as u64 {
            self.resident -= tokens_of(self.horizon);
            self.horizon += 1;
        }
        while self.horizon > self.first
            && self.resident + tokens_of(self.horizon - 1) <= self.capacity as u64
        {
            self.horizon -= 1;
            self.resident += tokens_of(self.horizon);
        }
    }
}

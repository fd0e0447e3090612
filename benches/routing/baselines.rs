//! The rules that other routers use. Each sends a request on at once, and knows its engines' load exactly.

use std::{
    collections::{HashMap, VecDeque},
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use hashlink::LinkedHashSet;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use usher::bench::{Hardware, Output, Request, Router};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Rule {
    RoundRobin,
    LeastConnections,
    PowerOfTwo,
    /// Stays with a prefix's worker while that has at most `bound` times the mean load, and `slack` requests more.
    Sticky {
        home: Home,
        bound: f64,
        slack: f64,
    },
    /// The least of uncached tokens times batch size. Its index holds this many times an engine's cache.
    TokensTimesBatch {
        index: f64,
        counts_queued: bool,
    },
}

/// How a sticky rule finds a prefix's worker.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Home {
    /// Consistent hashing of the first 1,024 tokens. An overflow goes to the next worker on the ring.
    Hashed,
    /// The least loaded worker when the prefix was first seen. An overflow goes to the least loaded, and may move in.
    Remembered { moves: bool },
}

impl Rule {
    /// Each baseline's name, with all the settings from which its best is taken.
    pub fn all() -> [(&'static str, Vec<Self>); 5] {
        let homes = [
            Home::Hashed,
            Home::Remembered { moves: false },
            Home::Remembered { moves: true },
        ];
        let bounds = [
            (1.0, 1.0),
            (1.25, 1.0),
            (1.5, 1.0),
            (2.0, 1.0),
            (1.0, 4.0),
            (1.0, 8.0),
            (1.0, 16.0),
        ];
        let sticky = homes
            .iter()
            .flat_map(|&home| bounds.map(|(bound, slack)| Self::Sticky { home, bound, slack }));
        let product = [1.0, 4.0].into_iter().flat_map(|index| {
            [false, true].map(|counts_queued| Self::TokensTimesBatch {
                index,
                counts_queued,
            })
        });
        [
            ("round-robin", vec![Self::RoundRobin]),
            ("least-connections", vec![Self::LeastConnections]),
            ("power-of-two", vec![Self::PowerOfTwo]),
            ("sticky prefix", sticky.collect()),
            ("tokens × batch", product.collect()),
        ]
    }
}

pub struct Baseline {
    rule: Rule,
    engines: Vec<Engine>,
    homes: HashMap<u64, usize>,
    turn: usize,
    random: StdRng,
    to_send: VecDeque<(usize, usize)>,
}

#[derive(Default)]
struct Engine {
    open: u32,
    /// Uncached tokens of each request that has had no output yet.
    unread: HashMap<usize, u32>,
    cache_tokens: u32,
    /// The least recently used block comes first.
    index: LinkedHashSet<u64>,
}

impl Baseline {
    pub fn new(rule: Rule, fleet: &[Hardware]) -> Self {
        let engines = fleet
            .iter()
            .map(|one| Engine {
                cache_tokens: one.cache_tokens,
                ..Engine::default()
            })
            .collect();
        Self {
            rule,
            engines,
            homes: HashMap::new(),
            turn: 0,
            random: StdRng::seed_from_u64(1),
            to_send: VecDeque::new(),
        }
    }

    /// Equals take turns.
    fn least(&self, score: impl Fn(&Engine) -> u64) -> usize {
        let count = self.engines.len();
        (0..count)
            .map(|at| (at + self.turn) % count)
            .min_by_key(|&at| score(&self.engines[at]))
            .unwrap_or(0)
    }

    fn sticky(&mut self, body: &Request, home: Home, bound: f64, slack: f64) -> usize {
        let (least, (blocks, size)) = (self.least(|engine| engine.open.into()), body.blocks());
        let Some(&key) = blocks.get(1024 / size as usize - 1) else {
            return least;
        };
        let count = self.engines.len();
        let mean = self
            .engines
            .iter()
            .map(|engine| f64::from(engine.open))
            .sum::<f64>()
            / count as f64;
        let fits = |at: &usize| f64::from(self.engines[*at].open) < bound * mean + slack;
        match home {
            Home::Hashed => (0..count)
                .filter(fits)
                .max_by_key(|at| hash((key, at)))
                .unwrap_or(least),
            Home::Remembered { moves } => {
                let home = self.homes.entry(key).or_insert(least);
                let chosen = Some(*home).filter(fits).unwrap_or(least);
                *home = if moves { chosen } else { *home };
                chosen
            }
        }
    }
}

impl Engine {
    fn uncached(&self, body: &Request) -> u32 {
        let (blocks, size) = body.blocks();
        (body.prompt_tokens()
            - blocks.partition_point(|block| self.index.contains(block)) as u32 * size)
            .max(1)
    }

    fn remember(&mut self, body: &Request, index: f64) {
        let (blocks, size) = body.blocks();
        let capacity = (index * f64::from(self.cache_tokens / size)) as usize;
        blocks
            .iter()
            .take(capacity)
            .rev()
            .for_each(|&block| _ = self.index.insert(block));
        while self.index.len() > capacity {
            self.index.pop_front();
        }
    }
}

impl Router for Baseline {
    fn arrive(&mut self, request: usize, body: &Request, _now: Duration) {
        self.turn += 1;
        let count = self.engines.len();
        let engine = match self.rule {
            Rule::RoundRobin => self.turn % count,
            Rule::LeastConnections => self.least(|engine| engine.open.into()),
            Rule::PowerOfTwo => {
                let first = self.random.random_range(0..count);
                let second = (first + self.random.random_range(1..count)) % count;
                if self.engines[second].open < self.engines[first].open {
                    second
                } else {
                    first
                }
            }
            Rule::Sticky { home, bound, slack } => self.sticky(body, home, bound, slack),
            Rule::TokensTimesBatch {
                index,
                counts_queued,
            } => {
                let queued = |engine: &Engine| {
                    engine
                        .unread
                        .values()
                        .filter(|_| counts_queued)
                        .sum::<u32>()
                };
                let at =
                    self.least(|e| u64::from(queued(e) + e.uncached(body)) * u64::from(e.open + 1));
                let engine = &mut self.engines[at];
                engine.unread.insert(request, engine.uncached(body));
                engine.remember(body, index);
                at
            }
        };
        self.engines[engine].open += 1;
        self.to_send.push_back((request, engine));
    }

    fn output(&mut self, engine: usize, output: Output, _now: Duration) {
        let engine = &mut self.engines[engine];
        engine.open -= u32::from(output.is_last);
        if output.written == 1 {
            engine.unread.remove(&(output.job as usize));
        }
    }

    fn send(&mut self, _now: Duration) -> Option<(usize, usize)> {
        self.to_send.pop_front()
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

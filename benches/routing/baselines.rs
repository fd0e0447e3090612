//! The policies of other routers, for comparison with usher's. Each dispatches a request as soon as
//! it arrives, and knows the load of its engines exactly.

use std::{
    collections::{HashMap, VecDeque},
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use hashlink::LinkedHashSet;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use usher::bench::{BLOCK_TOKENS, Dispatch, Hardware, Request, Router, TokenEvent};

/// The sticky policy recognises a prefix by this many tokens at the start of a prompt. A shorter
/// prompt goes to the least loaded engine.
const STICKY_PREFIX_TOKENS: u32 = 1024;

/// A baseline policy with its settings.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum BaselinePolicy {
    RoundRobin,
    LeastConnections,
    /// Picks two engines at random, and takes the one with fewer open requests.
    PowerOfTwo,
    /// Keeps a prefix on one engine while that engine has fewer than `load_factor × mean + slack`
    /// open requests (bounded loads).
    Sticky {
        affinity: Affinity,
        load_factor: f64,
        slack: f64,
    },
    /// Takes the engine with the least product of tokens to prefill and batch size (its open
    /// requests, with this one).
    TokensTimesBatch {
        /// How much the router remembers of what it sent to an engine, as a multiple of the
        /// engine's cache.
        index_factor: f64,
        /// Whether the tokens to prefill include those of the engine's earlier requests that have
        /// no output yet.
        counts_queued: bool,
    },
}

/// How the sticky policy finds the engine for a prefix.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Affinity {
    /// Consistent (rendezvous) hashing. If the first choice is too busy, the next choice gets the
    /// request.
    Hashed,
    /// The engine that was least loaded when the prefix was first seen. If that engine is too busy,
    /// the request goes to the one that is least loaded now. With `moves`, the prefix then belongs
    /// to the new engine for later requests too.
    Remembered { moves: bool },
}

impl BaselinePolicy {
    /// Returns each baseline's name, with every setting of it to try. The benchmark reports the
    /// setting that sustains the highest request rate.
    pub fn all() -> [(&'static str, Vec<Self>); 5] {
        let affinities = [
            Affinity::Hashed,
            Affinity::Remembered { moves: false },
            Affinity::Remembered { moves: true },
        ];
        // Each is (load_factor, slack).
        let load_bounds = [
            (1.0, 1.0),
            (1.25, 1.0),
            (1.5, 1.0),
            (2.0, 1.0),
            (1.0, 4.0),
            (1.0, 8.0),
            (1.0, 16.0),
        ];
        let mut sticky = Vec::new();
        for affinity in affinities {
            for (load_factor, slack) in load_bounds {
                sticky.push(Self::Sticky {
                    affinity,
                    load_factor,
                    slack,
                });
            }
        }
        let mut tokens_times_batch = Vec::new();
        for index_factor in [1.0, 4.0] {
            for counts_queued in [false, true] {
                tokens_times_batch.push(Self::TokensTimesBatch {
                    index_factor,
                    counts_queued,
                });
            }
        }
        [
            ("round-robin", vec![Self::RoundRobin]),
            ("least-connections", vec![Self::LeastConnections]),
            ("power-of-two", vec![Self::PowerOfTwo]),
            ("sticky prefix", sticky),
            ("tokens × batch", tokens_times_batch),
        ]
    }
}

/// A router that follows one baseline policy.
pub struct BaselineRouter {
    policy: BaselinePolicy,
    engines: Vec<EngineView>,
    /// For [`Affinity::Remembered`], the engine's index for each prefix's hash.
    engine_by_prefix: HashMap<u64, usize>,
    /// The number of requests so far. It drives round-robin, and rotates ties among the engines.
    arrivals: usize,
    rng: StdRng,
    dispatches: VecDeque<Dispatch>,
}

/// What the router knows of one engine. Only [`BaselinePolicy::TokensTimesBatch`] uses more than
/// `open_requests`.
#[derive(Default)]
struct EngineView {
    open_requests: u32,
    /// The uncached prompt tokens of each request that has had no output yet, by the request's id.
    pending_prefill: HashMap<usize, u32>,
    /// The size of the engine's prefix cache.
    cache_tokens: u32,
    /// The hashes of the blocks (16-token pieces of prompts) that the engine is believed to cache,
    /// least recently used first.
    block_index: LinkedHashSet<u64>,
}

impl BaselineRouter {
    pub fn new(policy: BaselinePolicy, fleet: &[Hardware]) -> Self {
        let engines = fleet.iter().map(|hardware| EngineView {
            cache_tokens: hardware.cache_tokens,
            ..EngineView::default()
        });
        Self {
            policy,
            engines: engines.collect(),
            engine_by_prefix: HashMap::new(),
            arrivals: 0,
            rng: StdRng::seed_from_u64(1),
            dispatches: VecDeque::new(),
        }
    }

    /// Returns the index of the engine with the lowest score. Engines that tie take turns.
    fn lowest(&self, score: impl Fn(&EngineView) -> u64) -> usize {
        let count = self.engines.len();
        (0..count)
            .map(|offset| (offset + self.arrivals) % count)
            .min_by_key(|&index| score(&self.engines[index]))
            .unwrap_or(0)
    }

    fn least_loaded(&self) -> usize {
        self.lowest(|engine| engine.open_requests.into())
    }

    fn pick_power_of_two(&mut self) -> usize {
        let count = self.engines.len();
        let first = self.rng.random_range(0..count);
        let second = (first + self.rng.random_range(1..count)) % count;
        if self.engines[second].open_requests < self.engines[first].open_requests {
            second
        } else {
            first
        }
    }

    fn pick_sticky(
        &mut self,
        request: &Request,
        affinity: Affinity,
        load_factor: f64,
        slack: f64,
    ) -> usize {
        let least_loaded = self.least_loaded();
        let prefix_blocks = (STICKY_PREFIX_TOKENS / BLOCK_TOKENS) as usize;
        // A block's hash covers the whole prompt up to that block's end.
        let Some(&prefix) = request.block_hashes().get(prefix_blocks - 1) else {
            return least_loaded;
        };
        let count = self.engines.len();
        let load = |index: usize| f64::from(self.engines[index].open_requests);
        let mean_load = (0..count).map(load).sum::<f64>() / count as f64;
        let has_room = |index: usize| load(index) < load_factor * mean_load + slack;
        match affinity {
            Affinity::Hashed => (0..count)
                .filter(|&index| has_room(index))
                .max_by_key(|&index| hash((prefix, index)))
                .unwrap_or(least_loaded),
            Affinity::Remembered { moves } => {
                let remembered = self.engine_by_prefix.entry(prefix).or_insert(least_loaded);
                if has_room(*remembered) {
                    return *remembered;
                }
                if moves {
                    *remembered = least_loaded;
                }
                least_loaded
            }
        }
    }
}

impl EngineView {
    /// Estimates the prompt tokens that the engine would have to prefill for `request`.
    fn uncached_tokens(&self, request: &Request) -> u32 {
        let cached_blocks = request
            .block_hashes()
            .partition_point(|hash| self.block_index.contains(hash));
        (request.prompt_tokens() - cached_blocks as u32 * BLOCK_TOKENS).max(1)
    }

    /// Records that the engine has got `request`, and will cache its prompt.
    fn record_prompt(&mut self, request_id: usize, request: &Request, index_factor: f64) {
        self.pending_prefill
            .insert(request_id, self.uncached_tokens(request));
        let capacity = (index_factor * f64::from(self.cache_tokens / BLOCK_TOKENS)) as usize;
        // Inserting back to front makes a prompt lose its end first, as in the engine.
        for &hash in request.block_hashes().iter().take(capacity).rev() {
            self.block_index.insert(hash);
        }
        while self.block_index.len() > capacity {
            self.block_index.pop_front();
        }
    }
}

impl Router for BaselineRouter {
    fn on_arrival(&mut self, request_id: usize, request: &Request, _now: Duration) {
        self.arrivals += 1;
        let engine = match self.policy {
            BaselinePolicy::RoundRobin => self.arrivals % self.engines.len(),
            BaselinePolicy::LeastConnections => self.least_loaded(),
            BaselinePolicy::PowerOfTwo => self.pick_power_of_two(),
            BaselinePolicy::Sticky {
                affinity,
                load_factor,
                slack,
            } => self.pick_sticky(request, affinity, load_factor, slack),
            BaselinePolicy::TokensTimesBatch {
                index_factor,
                counts_queued,
            } => {
                let chosen = self.lowest(|engine| {
                    let mut tokens = engine.uncached_tokens(request);
                    if counts_queued {
                        tokens += engine.pending_prefill.values().sum::<u32>();
                    }
                    u64::from(tokens) * u64::from(engine.open_requests + 1)
                });
                self.engines[chosen].record_prompt(request_id, request, index_factor);
                chosen
            }
        };
        self.engines[engine].open_requests += 1;
        self.dispatches.push_back(Dispatch { request_id, engine });
    }

    fn on_token(&mut self, engine: usize, token: TokenEvent, _now: Duration) {
        let engine = &mut self.engines[engine];
        if token.is_first() {
            // The engine calls a request a job, and both have the same id.
            let request_id = token.job_id as usize;
            engine.pending_prefill.remove(&request_id);
        }
        if token.is_last {
            engine.open_requests -= 1;
        }
    }

    fn poll_dispatch(&mut self, _now: Duration) -> Option<Dispatch> {
        self.dispatches.pop_front()
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

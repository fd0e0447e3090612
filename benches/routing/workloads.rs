//! The benchmark's workloads: made-up requests, and Mooncake's recorded conversations. Each is
//! timed at one request a second on average, and the benchmark scales it to the rate under test.

use std::{error::Error, path::Path};

use rand::{Rng, RngExt, SeedableRng, rngs::StdRng};
use rand_distr::{Distribution, Exp1, LogNormal, Zipf};
use serde::Deserialize;
use usher::bench::{Request, TOKEN_BYTES};

/// Requests in a made-up workload.
const REQUESTS: usize = 12_000;
/// The number and the length of the shared prefixes. One reference engine caches twelve of them, so
/// eight engines can hold all 64 only if the router keeps each prefix on few engines.
const PREFIXES: u64 = 64;
const PREFIX_TOKENS: u32 = 3000;
/// Tokens that each of a Mooncake row's `hash_ids` stands for.
const MOONCAKE_BLOCK_TOKENS: u32 = 512;

/// Requests in order, each with its arrival time in seconds.
pub type Workload = Vec<(f64, Request)>;

/// What the prompts of a workload have in common.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Prompts {
    /// No two prompts share a prefix.
    Unrelated,
    /// Each prompt starts with one of the shared prefixes, which are all equally likely.
    Shared,
    /// Each prompt starts with one of the shared prefixes, and the nth prefix is n times rarer than
    /// the first (Zipf's law).
    Popular,
    /// The prompts of Mooncake's conversation trace.
    Mooncake,
}

/// Whether requests tell the router how long their answers will be.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum OutputLengths {
    Stated,
    Hidden,
}

/// Returns Poisson arrivals with log-normal lengths. The medians are about 150 tokens for a prompt
/// without its shared prefix, and 100 for an answer (e to the 5.0 and to the 4.6).
pub fn made_up(
    prompts: Prompts,
    output_lengths: OutputLengths,
    seed: u64,
) -> Result<Workload, Box<dyn Error>> {
    let suffix_length = LogNormal::new(5.0, 1.0)?;
    let output_length = LogNormal::new(4.6, 0.9)?;
    let popularity = Zipf::new(PREFIXES as f64, 1.0)?;
    let mut rng = StdRng::seed_from_u64(seed);
    let mut arrival = 0.0;
    let mut workload = Vec::new();
    for _ in 0..REQUESTS {
        let mut prompt = match prompts {
            Prompts::Shared => random_text(rng.random_range(0..PREFIXES), PREFIX_TOKENS),
            Prompts::Popular => random_text(popularity.sample(&mut rng) as u64, PREFIX_TOKENS),
            _ => Vec::new(),
        };
        let suffix_seed = rng.random();
        let suffix_tokens = f64::ceil(suffix_length.sample(&mut rng)) as u32;
        prompt.extend(random_text(suffix_seed, suffix_tokens));
        let output_tokens = f64::ceil(output_length.sample(&mut rng)) as u32;
        let max_tokens = (output_lengths == OutputLengths::Stated).then_some(output_tokens);
        arrival += rng.sample::<f64, _>(Exp1);
        workload.push((arrival, Request::new(&prompt, output_tokens, max_tokens)));
    }
    Ok(workload)
}

/// One line of Mooncake's trace. Lengths are in tokens.
#[derive(Deserialize)]
struct MooncakeRow {
    timestamp: f64,
    input_length: u32,
    output_length: u32,
    /// An id for each block of the prompt. Equal ids mean equal text.
    hash_ids: Vec<u64>,
}

impl MooncakeRow {
    fn request(&self) -> Request {
        let mut prompt: Vec<u8> = self
            .hash_ids
            .iter()
            .flat_map(|&id| random_text(id, MOONCAKE_BLOCK_TOKENS))
            .collect();
        prompt.truncate(self.input_length as usize * TOKEN_BYTES);
        Request::new(&prompt, self.output_length, None)
    }
}

/// Returns the whole trace, with its times scaled to one request a second. Rows that share a
/// timestamp are spread evenly up to the next timestamp.
pub fn mooncake(path: &Path) -> Result<Workload, Box<dyn Error>> {
    let rows: Vec<MooncakeRow> = std::fs::read_to_string(path)?
        .lines()
        .map(serde_json::from_str)
        .collect::<Result<_, _>>()?;
    let last_timestamp = rows.last().ok_or("the trace is empty")?.timestamp;
    let seconds_per_unit = rows.len() as f64 / last_timestamp;

    let mut workload = Vec::new();
    let mut bursts = rows.chunk_by(|a, b| a.timestamp == b.timestamp).peekable();
    while let Some(burst) = bursts.next() {
        let until_next_burst = bursts
            .peek()
            .map_or(0.0, |next| next[0].timestamp - burst[0].timestamp);
        let gap = until_next_burst / burst.len() as f64;
        for (index, row) in burst.iter().enumerate() {
            let arrival = (row.timestamp + gap * index as f64) * seconds_per_unit;
            workload.push((arrival, row.request()));
        }
    }
    Ok(workload)
}

/// Returns `tokens` of random bytes. The same seed always gives the same text.
fn random_text(seed: u64, tokens: u32) -> Vec<u8> {
    let mut bytes = vec![0; tokens as usize * TOKEN_BYTES];
    StdRng::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes
}

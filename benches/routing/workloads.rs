//! The requests, and when they come at one request a second.

use std::{error::Error, path::Path};

use rand::{Rng, RngExt, SeedableRng, rngs::StdRng};
use rand_distr::{Distribution, Exp1, LogNormal, Zipf};
use serde::Deserialize;
use usher::bench::{Request, TOKEN_BYTES};

const REQUESTS: usize = 12_000;
const PREFIXES: u64 = 64;
const PREFIX_TOKENS: u32 = 3000;
const MOONCAKE_BLOCK: u32 = 512;

pub type Workload = Vec<(f64, Request)>;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Prompts {
    Unrelated,
    /// Each starts with one of the prefixes, all equally likely.
    Shared,
    /// The same, but the nth prefix is n times rarer than the first.
    Popular,
    Mooncake,
}

/// Poisson arrivals, with log-normal lengths. Unless `tells_length`, no request says how long its answer will be.
pub fn made_up(
    prompts: Prompts,
    tells_length: bool,
    seed: u64,
) -> Result<Workload, Box<dyn Error>> {
    let (mut random, mut at) = (StdRng::seed_from_u64(seed), 0.0);
    let (own, outputs, ranks) = (
        LogNormal::new(5.0, 1.0)?,
        LogNormal::new(4.6, 0.9)?,
        Zipf::new(PREFIXES as f64, 1.0)?,
    );
    let request = |_| {
        let mut prompt = match prompts {
            Prompts::Shared => text(random.random_range(0..PREFIXES), PREFIX_TOKENS),
            Prompts::Popular => text(ranks.sample(&mut random) as u64, PREFIX_TOKENS),
            _ => Vec::new(),
        };
        prompt.extend(text(
            random.random(),
            f64::ceil(own.sample(&mut random)) as u32,
        ));
        let output = f64::ceil(outputs.sample(&mut random)) as u32;
        at += random.sample::<f64, _>(Exp1);
        (
            at,
            Request::new(&prompt, output, tells_length.then_some(output)),
        )
    };
    Ok((0..REQUESTS).map(request).collect())
}

#[derive(Deserialize)]
struct MooncakeRow {
    timestamp: f64,
    input_length: u32,
    output_length: u32,
    hash_ids: Vec<u64>,
}

/// The whole trace, with its own times stretched. Rows that share a timestamp are spread up to the next one.
pub fn mooncake(path: &Path) -> Result<Workload, Box<dyn Error>> {
    let rows: Vec<MooncakeRow> = std::fs::read_to_string(path)?
        .lines()
        .map(serde_json::from_str)
        .collect::<Result<_, _>>()?;
    let seconds_per_unit = rows.len() as f64 / rows.last().ok_or("the trace is empty")?.timestamp;
    let (mut workload, mut bursts) = (
        Vec::new(),
        rows.chunk_by(|a, b| a.timestamp == b.timestamp).peekable(),
    );
    while let Some(burst) = bursts.next() {
        let gap = bursts
            .peek()
            .map_or(0.0, |next| next[0].timestamp - burst[0].timestamp)
            / burst.len() as f64;
        for (index, row) in burst.iter().enumerate() {
            let mut prompt: Vec<u8> = row
                .hash_ids
                .iter()
                .flat_map(|&id| text(id, MOONCAKE_BLOCK))
                .collect();
            prompt.truncate(row.input_length as usize * TOKEN_BYTES);
            let at = (row.timestamp + gap * index as f64) * seconds_per_unit;
            workload.push((at, Request::new(&prompt, row.output_length, None)));
        }
    }
    Ok(workload)
}

fn text(seed: u64, tokens: u32) -> Vec<u8> {
    let mut bytes = vec![0; tokens as usize * TOKEN_BYTES];
    StdRng::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes
}

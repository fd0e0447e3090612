//! The requests that `usher plan` replays: a recorded trace, or Poisson arrivals. Either can be
//! given a daily cycle, and a trace repeats if it is shorter than the replay.
//!
//! A trace is a recording of real requests' times and lengths, without their text. The pace is how
//! many times as fast as its own times a stream of requests is played, and the daily cycle varies
//! it. The swing is the pace at the peak divided by the pace at night.

use std::time::Duration;

use anyhow::ensure;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use rand_distr::Exp1;

use super::args::TrafficArgs;
use crate::{
    cli::dataset_file::read_dataset,
    load::{
        dataset::{Content, ReadOptions},
        workload::{Lengths, TextTurn, Trace, TraceRow},
    },
    protocol::route::DEFAULT_COST,
    sim::fleet::{DailyCycle, Request, TOKEN_BYTES},
};

/// This limit and `MAX_REQUESTS` bound the running time of a replay.
const MAX_DURATION: Duration = Duration::from_secs(31 * 24 * 3600);
const MAX_REQUESTS: f64 = 50e6;
/// How many rows of a dataset of prompts are kept to take lengths from.
const DATASET_ROWS: usize = 50_000;

/// Without a trace, the default traffic is a day that peaks at 5 requests a second, and has a
/// quarter of that at night.
const DEFAULT_DURATION: Duration = Duration::from_secs(24 * 3600);
const DEFAULT_PEAK_RATE: f64 = 5.0;
const DEFAULT_SWING: f64 = 4.0;

/// Traffic that can be played any number of times, always with the same requests.
pub struct PlannedTraffic {
    /// The length, the rates and the source of the traffic, for the user.
    pub description: String,
    cycle: DailyCycle,
    source: Source,
    seed: u64,
}

/// A steady stream of requests, before the daily cycle sets its pace.
enum Source {
    /// A trace's requests, at the trace's own times.
    Trace(Trace),
    /// One request a second on average, with the lengths of each conversation's first turn. An
    /// answer of unknown length has `DEFAULT_COST` tokens, as the gateway would assume.
    Conversations(Vec<Vec<TextTurn>>),
    /// One request a second on average, with random lengths.
    MadeUp { prompt: Lengths, output: Lengths },
}

impl PlannedTraffic {
    /// Reads the dataset, if there is one, and checks that the traffic is within the limits.
    pub fn from_args(args: &TrafficArgs) -> anyhow::Result<Self> {
        let (source, source_description) = Source::from_args(args)?;
        // `source_rate` is the requests a second at a pace of 1.
        let (cycle, source_rate) = match &source {
            Source::Trace(trace) => (trace_cycle(args, trace)?, mean_gap(trace).recip()),
            _ => (poisson_cycle(args)?, 1.0),
        };
        ensure!(
            cycle.duration <= MAX_DURATION,
            "a replay lasts at most 31 days; give a shorter --duration"
        );
        let requests = source_rate * cycle.mean_pace() * cycle.duration.as_secs_f64();
        ensure!(
            requests <= MAX_REQUESTS,
            "that makes {requests:.0} requests, above the limit of 50 million; \
             give a shorter --duration"
        );

        let length = jiff::SignedDuration::from_secs(cycle.duration.as_secs_f64().ceil() as i64);
        let peak_rate = source_rate * cycle.peak_pace;
        let night_rate = peak_rate / cycle.swing;
        let rates = if cycle.swing > 1.0 {
            format!("{night_rate:.2} to {peak_rate:.2}")
        } else {
            format!("{peak_rate:.2}")
        };
        Ok(Self {
            description: format!("{length:#} at {rates} requests/s: {source_description}"),
            cycle,
            source,
            seed: args.seed,
        })
    }

    /// Returns how long requests keep arriving.
    pub fn duration(&self) -> Duration {
        self.cycle.duration
    }

    /// Returns each request with its arrival time, in order.
    pub fn arrivals(&self) -> impl Iterator<Item = (Duration, Request)> {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(self.seed);
        let stream = (0..).map_while(move |index| self.source.request(index, &mut rng));
        self.cycle.schedule(stream)
    }
}

impl Source {
    /// Returns the source, and a description of it for the user.
    fn from_args(args: &TrafficArgs) -> anyhow::Result<(Self, String)> {
        let Some(path) = &args.dataset else {
            let source = Self::MadeUp {
                prompt: args.input_tokens,
                output: args.max_tokens,
            };
            return Ok((source, "made-up requests".into()));
        };
        let options = ReadOptions {
            rows: DATASET_ROWS,
            turns: 1,
            fixed_output: false,
            skip_bad_rows: args.skip_bad_rows,
            tokenizer: None,
            seed: args.seed,
        };
        let (content, description) = read_dataset(path, options)?;
        let source = match content {
            Content::Trace(trace) => Self::Trace(trace),
            Content::Texts(conversations) => Self::Conversations(conversations),
        };
        Ok((source, description))
    }

    /// Returns the seconds since the previous request, and the request at `index` of the endless
    /// stream. Returns `None` if the dataset is empty.
    fn request(&self, index: usize, rng: &mut Xoshiro256PlusPlus) -> Option<(f64, Request)> {
        match self {
            Self::Trace(trace) => {
                let repetition = index.checked_div(trace.rows.len())?;
                let position = index % trace.rows.len();
                let row = trace.rows[position];
                let gap = if position > 0 {
                    (row.at() - trace.rows[position - 1].at()).as_secs_f64()
                } else if repetition > 0 {
                    mean_gap(trace)
                } else {
                    0.0
                };
                Some((gap, trace_request(trace, row, repetition)))
            }
            Self::Conversations(conversations) => {
                // The stream starts at the second conversation. Any start would do, but changing it
                // would change the figures that a given seed produces.
                let position = (index + 1).checked_rem(conversations.len())?;
                let turn = conversations[position].first()?;
                let output_tokens = turn.max_tokens.unwrap_or(DEFAULT_COST);
                let gap = rng.sample(Exp1);
                Some((gap, Request::unrelated(turn.tokens, output_tokens)))
            }
            Self::MadeUp { prompt, output } => {
                let gap = rng.sample(Exp1);
                let prompt_tokens = prompt.draw(rng);
                let output_tokens = output.draw(rng);
                Some((gap, Request::unrelated(prompt_tokens, output_tokens)))
            }
        }
    }
}

/// Returns the cycle for a trace. By default, the trace is played once, at its own speed.
fn trace_cycle(args: &TrafficArgs, trace: &Trace) -> anyhow::Result<DailyCycle> {
    ensure!(
        args.rate.is_none(),
        "a trace has its own times; change its rate with --speed"
    );
    let mut cycle = DailyCycle {
        duration: Duration::MAX,
        peak_pace: args.speed.unwrap_or(1.0),
        swing: args.swing.unwrap_or(1.0),
    };
    // The trace starts again one mean gap after its last request. A single pass ends half a gap
    // before that, so that the first request does not come a second time.
    let repeat_period = mean_gap(trace) * trace.rows.len() as f64;
    let single_pass = (repeat_period - mean_gap(trace) / 2.0) / cycle.mean_pace();
    let single_pass = Duration::try_from_secs_f64(single_pass).unwrap_or(Duration::MAX);
    cycle.duration = args.duration.unwrap_or(single_pass);
    Ok(cycle)
}

/// Returns the cycle for a source of one request a second, whose pace is thus its request rate.
fn poisson_cycle(args: &TrafficArgs) -> anyhow::Result<DailyCycle> {
    ensure!(
        args.speed.is_none(),
        "--speed needs a trace; set the rate with --rate"
    );
    Ok(DailyCycle {
        duration: args.duration.unwrap_or(DEFAULT_DURATION),
        peak_pace: args.rate.unwrap_or(DEFAULT_PEAK_RATE),
        swing: args.swing.unwrap_or(DEFAULT_SWING),
    })
}

/// Returns the mean seconds between a trace's requests. A trace whose requests all come at once
/// counts as one second long.
fn mean_gap(trace: &Trace) -> f64 {
    let span = trace.rows.last().map_or(0.0, |row| row.at().as_secs_f64());
    if span > 0.0 {
        span / (trace.rows.len() - 1) as f64
    } else {
        1.0 / trace.rows.len().max(1) as f64
    }
}

/// Makes the request for one row of a trace.
///
/// Some traces cut each prompt into blocks of 512 tokens, and name each block by an id. Equal ids
/// become equal text, so that the prefix cache hits as it did in the recording. The text differs
/// from one repetition of the trace to the next, so that repeating adds no hits.
fn trace_request(trace: &Trace, row: TraceRow, repetition: usize) -> Request {
    let block_ids = trace.blocks(row);
    if block_ids.is_empty() {
        return Request::unrelated(row.input, row.output);
    }
    let block_bytes = Trace::BLOCK_TOKENS as usize * TOKEN_BYTES;
    // The repetition goes into the top 16 bits, where it does not collide with small ids.
    let salt = (repetition as u64).rotate_right(16);
    let block_text = |id: &u64| {
        (id ^ salt)
            .to_le_bytes()
            .repeat(block_bytes / size_of::<u64>())
    };
    let mut prompt: Vec<u8> = block_ids.iter().flat_map(block_text).collect();
    prompt.resize(row.input as usize * TOKEN_BYTES, 0);
    Request::new(&prompt, row.output, Some(row.output))
}

//! The requests of a replay: a trace, or random arrivals, over a day or as they are.

use std::{path::PathBuf, time::Duration};

use anyhow::ensure;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use rand_distr::Exp1;

use crate::{
    cli::load::read_dataset,
    config::values,
    load::{
        dataset::{Content, Wants},
        workload::{Lengths, TextTurn, Trace, TraceRow},
    },
    protocol::route::DEFAULT_COST,
    sim::fleet::{Day, Request, TOKEN_BYTES},
};

const TRAFFIC: &str = "Traffic";
const MAX_DURATION: Duration = Duration::from_secs(31 * 24 * 3600);
const MAX_REQUESTS: f64 = 50e6;
/// Of a dataset of prompts, whose lengths are drawn from.
const ROWS: usize = 50_000;

#[derive(clap::Args)]
#[group(id = "traffic")]
pub struct Args {
    /// A trace to replay, or prompts to take the lengths from [default: a made-up day]
    #[arg(long, value_name = "FILE", help_heading = TRAFFIC)]
    dataset: Option<PathBuf>,
    /// How long requests come; a trace repeats to fill it [default: the trace's own length, or else 24h]
    #[arg(long, value_name = "TIME", value_parser = values::positive_duration, help_heading = TRAFFIC)]
    duration: Option<Duration>,
    /// The peak's rate over the night's [default: 1 for a trace, or else 4]
    #[arg(long, value_name = "X", value_parser = |text: &str| values::number_in(text, 1.0..=1e4), help_heading = TRAFFIC)]
    swing: Option<f64>,
    /// Play a trace this many times faster, at the peak [default: 1]
    #[arg(long, value_name = "X", value_parser = values::positive_number, help_heading = TRAFFIC)]
    speed: Option<f64>,
    /// Without a trace, requests a second at the peak [default: 5]
    #[arg(long, value_name = "R", value_parser = values::positive_number, help_heading = TRAFFIC)]
    rate: Option<f64>,
    /// Made-up prompts' tokens: 256, 100-500, normal:MEAN,SD or lognormal:MU,SIGMA
    #[arg(long, default_value = "lognormal:6.5,1", conflicts_with = "dataset", value_name = "N", help_heading = TRAFFIC)]
    input_tokens: Lengths,
    /// Their answers' tokens, in the same forms
    #[arg(long, default_value = "lognormal:5,0.8", conflicts_with = "dataset", value_name = "N", help_heading = TRAFFIC)]
    max_tokens: Lengths,
    /// Pass over a dataset's broken rows
    #[arg(long, help_heading = TRAFFIC)]
    skip_bad_rows: bool,
    /// For what is random
    #[arg(long, default_value = "1", value_name = "N", help_heading = TRAFFIC)]
    seed: u64,
}

pub struct Traffic {
    pub description: String,
    pub duration: Duration,
    day: Day,
    source: Source,
    seed: u64,
}

enum Source {
    Trace(Trace),
    Texts(Vec<Vec<TextTurn>>),
    MadeUp(Lengths, Lengths),
}

impl Traffic {
    pub fn read(args: &Args) -> anyhow::Result<Self> {
        let Args {
            seed,
            skip_bad_rows,
            ..
        } = *args;
        let wants = Wants {
            rows: ROWS,
            turns: 1,
            fixed_output: false,
            skip_bad_rows,
            tokenizer: None,
            seed,
        };
        let (source, about) = match &args.dataset {
            None => (
                Source::MadeUp(args.input_tokens, args.max_tokens),
                "made-up requests".into(),
            ),
            Some(path) => match read_dataset(path, wants)? {
                (Content::Trace(trace), description) => (Source::Trace(trace), description),
                (Content::Texts(rows), description) => (Source::Texts(rows), description),
            },
        };
        let (day, rate) = if let Source::Trace(trace) = &source {
            ensure!(
                args.rate.is_none(),
                "a trace has its own times; change its rate with --speed"
            );
            let day = Day {
                duration: MAX_DURATION,
                peak: args.speed.unwrap_or(1.0),
                swing: args.swing.unwrap_or(1.0),
            };
            // Short of the whole lap, so that the first request does not come a second time.
            let once =
                Duration::try_from_secs_f64((lap(trace) - mean_gap(trace) / 2.0) / day.mean_pace());
            (
                Day {
                    duration: args.duration.unwrap_or(once.unwrap_or(Duration::MAX)),
                    ..day
                },
                mean_gap(trace).recip(),
            )
        } else {
            ensure!(
                args.speed.is_none(),
                "--speed needs a trace; set the rate with --rate"
            );
            let duration = args.duration.unwrap_or(Duration::from_secs(24 * 3600));
            (
                Day {
                    duration,
                    peak: args.rate.unwrap_or(5.0),
                    swing: args.swing.unwrap_or(4.0),
                },
                1.0,
            )
        };
        ensure!(
            day.duration <= MAX_DURATION,
            "a replay lasts at most 31 days; give a shorter --duration"
        );
        let requests = rate * day.mean_pace() * day.duration.as_secs_f64();
        ensure!(
            requests <= MAX_REQUESTS,
            "that makes {requests:.0} requests, above the limit of 50 million; give a shorter --duration"
        );

        let length = jiff::SignedDuration::from_secs(day.duration.as_secs_f64().ceil() as i64);
        let (peak, night) = (rate * day.peak, rate * day.peak / day.swing);
        let rates = if day.swing > 1.0 {
            format!("{night:.2} to {peak:.2}")
        } else {
            format!("{peak:.2}")
        };
        Ok(Self {
            description: format!("{length:#} at {rates} requests/s: {about}"),
            duration: day.duration,
            day,
            source,
            seed,
        })
    }

    pub fn arrivals(&self) -> impl Iterator<Item = (Duration, Request)> {
        let (mut rng, mut index) = (Xoshiro256PlusPlus::seed_from_u64(self.seed), 0usize);
        self.day.spread(std::iter::from_fn(move || {
            index += 1;
            Some(match &self.source {
                Source::Trace(trace) => {
                    let (lap, place) = (
                        (index - 1) / trace.rows.len().max(1),
                        (index - 1).checked_rem(trace.rows.len())?,
                    );
                    let row = trace.rows[place];
                    let gap = match place.checked_sub(1) {
                        Some(before) => (row.at() - trace.rows[before].at()).as_secs_f64(),
                        None if lap == 0 => 0.0,
                        None => mean_gap(trace),
                    };
                    (gap, traced(trace, row, lap))
                }
                Source::Texts(rows) => {
                    let turn = rows.get(index.checked_rem(rows.len())?)?.first()?;
                    (
                        rng.sample(Exp1),
                        Request::unrelated(turn.tokens, turn.max_tokens.unwrap_or(DEFAULT_COST)),
                    )
                }
                Source::MadeUp(input, output) => (
                    rng.sample(Exp1),
                    Request::unrelated(input.draw(&mut rng), output.draw(&mut rng)),
                ),
            })
        }))
    }
}

/// In seconds, with a gap before the next lap.
fn lap(trace: &Trace) -> f64 {
    mean_gap(trace) * trace.rows.len() as f64
}

fn mean_gap(trace: &Trace) -> f64 {
    let (span, gaps) = (
        trace.rows.last().map_or(0.0, |row| row.at().as_secs_f64()),
        trace.rows.len().saturating_sub(1),
    );
    if span > 0.0 {
        span / gaps as f64
    } else {
        1.0 / trace.rows.len().max(1) as f64
    }
}

/// Equal blocks become equal text, within a lap.
fn traced(trace: &Trace, row: TraceRow, lap: usize) -> Request {
    if trace.blocks(row).is_empty() {
        return Request::unrelated(row.input, row.output);
    }
    let text_of = |block: &u64| {
        (block ^ (lap as u64).rotate_right(16))
            .to_le_bytes()
            .repeat(Trace::BLOCK_TOKENS as usize * TOKEN_BYTES / 8)
    };
    let mut text: Vec<u8> = trace.blocks(row).iter().flat_map(text_of).collect();
    text.resize(row.input as usize * TOKEN_BYTES, 0);
    Request::new(&text, row.output, Some(row.output))
}

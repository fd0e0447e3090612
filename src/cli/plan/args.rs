//! The flags of `usher plan`.
//!
//! A group is a kind of worker that the scaler may start, an `[[endpoints.groups]]` table of the
//! config. A trace is a recording of real requests' times and lengths, without their text.

use std::{path::PathBuf, sync::Arc, time::Duration};

use crate::{
    cli::config_file::DEFAULT_CONFIG_PATH,
    config::values,
    load::{Slo, workload::Lengths},
};

#[derive(clap::Args)]
pub struct Args {
    /// The config to replay; repeat it to compare several
    #[arg(
        long = "config",
        env = "USHER_CONFIG",
        default_value = DEFAULT_CONFIG_PATH,
        value_name = "FILE"
    )]
    pub configs: Vec<PathBuf>,
    /// The endpoint to simulate, if the config has several
    #[arg(long, value_name = "NAME", value_parser = values::endpoint_name)]
    pub endpoint: Option<Arc<str>>,
    /// Also try these values of a key in [endpoints.scaling], like target_util=0.7,0.8, fixed
    /// pools, like workers=8,10, or routing policies, with policy=. May be repeated; each value is
    /// tried alone, never combined with another
    #[arg(long, value_name = "KEY=VALUES")]
    pub compare: Vec<String>,
    /// Take the engine timing of a group (an [[endpoints.groups]] table), or of a worker that the
    /// config lists, from the --json file of an `usher load` on one such engine; may be repeated.
    /// Unrelated to --speed
    #[arg(long, value_name = "GROUP=FILE")]
    pub speeds: Vec<String>,
    /// The latency limits that a good request meets, like ttft=2s,tpot=60ms [default: it gets a
    /// slot within the first config's target_queue_time]
    #[arg(long, value_name = "LIMITS")]
    pub slo: Option<Slo>,
    /// Write the results and their timelines as JSON
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Write an HTML page with charts
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    #[command(flatten)]
    pub traffic: TrafficArgs,
}

/// A heading in `--help`.
const TRAFFIC: &str = "Traffic";

#[derive(clap::Args)]
pub struct TrafficArgs {
    /// A trace (recorded times and lengths of requests) to replay, or prompts to take the lengths
    /// from [default: a made-up day]
    #[arg(long, value_name = "FILE", help_heading = TRAFFIC)]
    pub dataset: Option<PathBuf>,
    /// How long requests keep arriving; a trace repeats to fill this time. Under 24h, the whole
    /// daily wave of --swing is squeezed into it [default: the trace's own length, or else 24h]
    #[arg(
        long,
        value_name = "TIME",
        value_parser = values::positive_duration,
        help_heading = TRAFFIC
    )]
    pub duration: Option<Duration>,
    /// The request rate at the peak, divided by the rate at night [default: 1 for a trace, or else
    /// 4]
    #[arg(
        long,
        value_name = "X",
        value_parser = |text: &str| values::number_in(text, 1.0..=1e4),
        help_heading = TRAFFIC
    )]
    pub swing: Option<f64>,
    /// Play a trace's arrivals this many times as fast, at the peak; the engines keep their speed
    /// [default: 1]
    #[arg(long, value_name = "X", value_parser = values::positive_number, help_heading = TRAFFIC)]
    pub speed: Option<f64>,
    /// Requests a second at the peak, without a trace [default: 5]
    #[arg(long, value_name = "R", value_parser = values::positive_number, help_heading = TRAFFIC)]
    pub rate: Option<f64>,
    /// The length of made-up prompts, in tokens: 256, 100-500, normal:MEAN,SD or lognormal:MU,SIGMA
    #[arg(
        long,
        default_value = "lognormal:6.5,1",
        conflicts_with = "dataset",
        value_name = "N",
        help_heading = TRAFFIC
    )]
    pub input_tokens: Lengths,
    /// The length of made-up answers, in the same forms as --input-tokens
    #[arg(
        long,
        default_value = "lognormal:5,0.8",
        conflicts_with = "dataset",
        value_name = "N",
        help_heading = TRAFFIC
    )]
    pub max_tokens: Lengths,
    /// Skip a dataset's malformed rows, instead of failing at the first
    #[arg(long, help_heading = TRAFFIC)]
    pub skip_bad_rows: bool,
    /// The random seed for arrivals, lengths and the choice of a dataset's rows
    #[arg(long, default_value = "1", value_name = "N", help_heading = TRAFFIC)]
    pub seed: u64,
}

//! The flags of `usher load`, in one struct for each heading of its `--help`. The sibling modules
//! turn them into the load tester's types.
//!
//! A stage is a period of the test at one level of load. A trace is a recording of real requests'
//! times and lengths, without their text.

use std::{path::PathBuf, sync::Arc, time::Duration};

use clap::ValueEnum;

use crate::{
    cli::secret_parser::secret_parser,
    config::values,
    load::{
        Slo,
        checks::Threshold,
        target::TicketForm,
        workload::{Lengths, MAX_LENGTH_TOKENS, Template},
    },
    protocol::{
        backend::{Backend, StreamText},
        base_url::BaseUrl,
        secret::Secret,
    },
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten, next_help_heading = "Where")]
    pub target: TargetArgs,
    #[command(flatten, next_help_heading = "When")]
    pub timing: TimingArgs,
    #[command(flatten, next_help_heading = "Prompts")]
    pub prompts: PromptArgs,
    #[command(flatten, next_help_heading = "Sampling")]
    pub sampling: SamplingArgs,
    #[command(flatten, next_help_heading = "Verdicts")]
    pub checks: CheckArgs,
    #[command(flatten, next_help_heading = "Output")]
    pub output: OutputArgs,
}

#[derive(clap::Args)]
pub struct TargetArgs {
    /// Test this gateway's pool, with a ticket for each request
    #[arg(
        long,
        required_unless_present_any = ["urls", "dry_run"],
        conflicts_with = "urls",
        value_name = "URL",
        value_parser = secret_parser::<BaseUrl>()
    )]
    pub gateway: Option<BaseUrl>,
    /// The gateway's endpoint
    #[arg(long, env = "USHER_ENDPOINT", value_name = "NAME", value_parser = values::endpoint_name)]
    pub endpoint: Option<Arc<str>>,
    /// Test this engine directly; several URLs take turns
    #[arg(
        long = "url",
        num_args = 1..,
        value_name = "URL",
        value_parser = secret_parser::<BaseUrl>()
    )]
    pub urls: Vec<BaseUrl>,
    /// The API key [default: USHER_API_KEY for a gateway, OPENAI_API_KEY for an engine]
    #[arg(long, value_name = "KEY", value_parser = secret_parser::<Secret>())]
    pub api_key: Option<Secret>,
    /// The API to speak [default: detected, or through a gateway /generate and /generate_stream]
    #[arg(long)]
    pub backend: Option<Backend>,
    /// The model to ask for [default: detected, or through a gateway the endpoint's name]
    #[arg(long)]
    pub model: Option<String>,
    /// What a stream's events hold, delta or cumulative text, for a Triton or SGLang server that
    /// does not use its default
    #[arg(long, value_name = "MODE")]
    pub stream_text: Option<StreamText>,
    /// oobabooga's WebSocket server [default: five ports above --url]
    #[arg(long, value_name = "URL", value_parser = secret_parser::<BaseUrl>())]
    pub stream_url: Option<BaseUrl>,
    /// An extra header for engines and workers, as 'Name: value'; may be repeated. Requests for
    /// tickets do not carry it
    #[arg(long = "header", value_name = "HEADER")]
    pub headers: Vec<String>,
    /// Open a new connection for each request to an engine or a worker
    #[arg(long)]
    pub new_connections: bool,
    /// Where in the request to put the ticket: in the Authorization header, among the body's fields
    /// (flat), or as auth_data beside the body as payload (envelope)
    #[arg(
        long,
        default_value = "header",
        ignore_case = true,
        value_name = "FORM"
    )]
    pub ticket_form: TicketForm,
    /// Wait a random time, up to this, before using each ticket
    #[arg(long, default_value = "0s", value_name = "TIME", value_parser = values::duration)]
    pub ticket_delay: Duration,
    /// Send a sidecar's static token in place of a ticket; each --url is then taken to be a sidecar
    #[arg(long, value_name = "TOKEN", value_parser = secret_parser::<Secret>())]
    pub static_token: Option<Secret>,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("by_rate").multiple(true))]
pub struct TimingArgs {
    /// Requests in each stage, which is one level of load. With --duration, whichever comes first
    /// ends the stage [default: the larger of 100 and 4 × --concurrency, except with --duration,
    /// --find-max or a replayed trace]
    #[arg(long, value_name = "N", value_parser = values::positive_count)]
    pub requests: Option<u32>,
    /// How long each stage sends requests
    #[arg(long, value_name = "TIME", value_parser = values::positive_duration)]
    pub duration: Option<Duration>,
    /// Requests at once; a list runs one stage for each value, at each --rate [default: 8, or no
    /// cap with --rate, --find-max or a replayed trace]
    #[arg(long, value_delimiter = ',', value_name = "N,…", value_parser = values::positive_count)]
    pub concurrency: Vec<u32>,
    /// Requests per second, whether or not earlier ones have finished; a list runs one stage for
    /// each value
    #[arg(
        long,
        value_delimiter = ',',
        value_name = "R,…",
        value_parser = values::positive_number,
        group = "by_rate"
    )]
    pub rate: Vec<f64>,
    /// How requests are spaced in time, with --rate or --find-max
    #[arg(long, requires = "by_rate", ignore_case = true, value_name = "SHAPE")]
    pub arrivals: Option<Spacing>,
    /// The spacing of requests as a number, in place of --arrivals: 1 is Poisson, and lower is
    /// burstier
    #[arg(long, requires = "by_rate", value_name = "X", value_parser = values::positive_number)]
    pub burstiness: Option<f64>,
    /// Change the rate linearly from --rate to this value over the stage
    #[arg(
        long,
        requires = "rate",
        conflicts_with = "find_max",
        value_name = "R",
        value_parser = values::positive_number
    )]
    pub ramp_to: Option<f64>,
    /// Start at most one request (with --turns, one conversation) in this time, while there is room
    /// under --concurrency
    #[arg(long, conflicts_with = "by_rate", value_name = "TIME", value_parser = values::duration)]
    pub stagger: Option<Duration>,
    /// Replay a trace (a --dataset of recorded times and lengths) this many times as fast [default:
    /// 1]
    #[arg(
        long,
        requires = "dataset",
        conflicts_with_all = ["by_rate", "stagger", "no_replay"],
        value_name = "X",
        value_parser = values::positive_number
    )]
    pub speed: Option<f64>,
    /// Take only a trace's lengths, not its times; --rate, --stagger and --find-max imply this
    #[arg(long, requires = "dataset")]
    pub no_replay: bool,
    /// Search for the highest rate at which --slo-target of the requests meet --slo, starting at
    /// --rate or 1. Each rate gets a stage of 20s, unless --duration or --requests is given
    #[arg(long, requires = "slo", group = "by_rate")]
    pub find_max: bool,
    /// Requests to send before each stage, which are left out of its figures. They ignore --rate,
    /// and go --concurrency (or 8) at a time
    #[arg(long, default_value = "0", value_name = "N")]
    pub warmup: u64,
    /// A pause between stages
    #[arg(long, default_value = "0s", value_name = "TIME", value_parser = values::duration)]
    pub rest: Duration,
    /// Drop open requests when --duration is up, and count their tokens so far
    #[arg(long, requires = "duration", conflicts_with = "find_max")]
    pub cut_at_deadline: bool,
    /// Divide the stages among the URLs. The URLs are tested at the same time, each with its stages
    /// in random order
    #[arg(long, requires = "urls", conflicts_with = "find_max")]
    pub split_stages: bool,
    /// The longest that one request may take
    #[arg(
        long,
        default_value = "10m",
        value_name = "TIME",
        value_parser = values::positive_duration
    )]
    pub timeout: Duration,
    /// The load tester's threads [default: one for each 512 of --concurrency, up to one for each
    /// core; without --concurrency, one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1024))]
    pub threads: Option<u32>,
    /// The random seed. An earlier run's seed repeats its prompts and arrivals, and so may hit the
    /// engine's cache [default: random]
    #[arg(long)]
    pub seed: Option<u64>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Spacing {
    /// Equal gaps (the default)
    Even,
    Poisson,
    /// A burstiness of 0.25
    Bursty,
}

#[derive(clap::Args)]
pub struct PromptArgs {
    /// Send this text every time [default: made-up prompts that all differ]
    #[arg(
        long,
        conflicts_with_all = ["dataset", "input_tokens", "prefixes"],
        allow_hyphen_values = true,
        value_name = "TEXT"
    )]
    pub prompt: Option<String>,
    /// ShareGPT, JSON lines, CSV or plain text, or an Azure, BurstGPT or Mooncake trace
    #[arg(long, conflicts_with_all = ["input_tokens", "prefixes"], value_name = "FILE")]
    pub dataset: Option<PathBuf>,
    /// Count and skip malformed rows, instead of failing at the first
    #[arg(long, requires = "dataset")]
    pub skip_bad_rows: bool,
    /// Multiply the lengths of a trace's prompts, and of the parts that they share, to fit a small
    /// model
    #[arg(long, requires = "dataset", value_name = "X", value_parser = values::positive_number)]
    pub scale_prompts: Option<f64>,
    /// The length of made-up prompts in tokens, not counting a shared prefix: N, MIN-MAX,
    /// normal:MEAN,SD or lognormal:MU,SIGMA
    #[arg(long, default_value = "64", value_name = "LENGTH")]
    pub input_tokens: Lengths,
    /// The output limit, in the same forms as --input-tokens [default: the dataset's, or 64]
    #[arg(long, value_name = "LENGTH")]
    pub max_tokens: Option<Lengths>,
    /// Put one of this many shared prefixes before each made-up prompt
    #[arg(long, default_value = "0", value_name = "N")]
    pub prefixes: u32,
    /// The length of each prefix, in tokens
    #[arg(
        long,
        default_value = "1024",
        requires = "prefixes",
        value_name = "N",
        value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_LENGTH_TOKENS))
    )]
    pub prefix_tokens: u32,
    /// Requests in a conversation; each repeats the earlier prompts and replies
    #[arg(
        long,
        default_value = "1",
        value_name = "N",
        value_parser = clap::value_parser!(u32).range(1..=1000)
    )]
    pub turns: u32,
    /// The pause before a conversation's next turn
    #[arg(long, default_value = "0s", value_name = "TIME", value_parser = values::duration)]
    pub think_time: Duration,
    /// Wrap prompts in a chat template: qwen or llama
    #[arg(long, value_name = "NAME")]
    pub template: Option<Template>,
    /// The tokenizer that counts tokens where the engine does not: a tokenizer.json, or a model's
    /// name on Hugging Face
    #[arg(long, value_name = "FILE|NAME")]
    pub tokenizer: Option<String>,
}

#[derive(clap::Args)]
pub struct SamplingArgs {
    /// Ask for whole replies; there is then no time to first token
    #[arg(long)]
    pub no_stream: bool,
    /// Make the engine generate up to the limit [default: with a trace, if the backend can]
    #[arg(long)]
    pub ignore_eos: bool,
    /// The sampling temperature [default: 0, or the engine's own with --top-p, --top-k or --best-of
    /// and no --beam-search]
    #[arg(long, value_name = "X", value_parser = |text: &str| values::number_in(text, 0.0..=100.0))]
    pub temperature: Option<f64>,
    #[arg(long, value_name = "X", value_parser = |text: &str| values::number_in(text, 1e-6..=1.0))]
    pub top_p: Option<f64>,
    #[arg(long, value_name = "N", value_parser = values::positive_count)]
    pub top_k: Option<u32>,
    #[arg(long, value_name = "X", value_parser = values::positive_number)]
    pub repetition_penalty: Option<f64>,
    #[arg(
        long,
        allow_negative_numbers = true,
        value_name = "X",
        value_parser = |text: &str| values::number_in(text, -2.0..=2.0)
    )]
    pub frequency_penalty: Option<f64>,
    /// The engine's seed for sampling
    #[arg(long, value_name = "N")]
    pub sampling_seed: Option<u64>,
    /// A stop word; may be repeated
    #[arg(long, allow_hyphen_values = true, value_name = "TEXT")]
    pub stop: Vec<String>,
    /// Have the engine generate this many replies, and return the best
    #[arg(long, default_value = "1", value_name = "N", value_parser = values::positive_count)]
    pub best_of: u32,
    /// Use beam search, as wide as --best-of
    #[arg(long)]
    pub beam_search: bool,
    /// A JSON object to merge into each body; null removes a field
    #[arg(long, value_name = "JSON")]
    pub extra_body: Option<String>,
}

#[derive(clap::Args)]
pub struct CheckArgs {
    /// The latency limits that a good request meets, like ttft=500ms,tpot=50ms,e2el=10s (first
    /// token, per token, end to end). Without --find-max, misses are counted but do not fail the
    /// test
    #[arg(long, value_name = "LIMITS")]
    pub slo: Option<Slo>,
    /// The share of requests that have to be good, for --find-max
    #[arg(
        long,
        default_value = "95%",
        requires = "find_max",
        value_name = "PERCENT",
        value_parser = values::percent
    )]
    pub slo_target: f64,
    /// Exit with 3 unless every stage is valid and meets this rule on a key of --json, like
    /// 'p99_ttft_ms<=500'; may be repeated. With --find-max, only the stage at the rate found
    /// counts
    #[arg(long = "require", value_name = "RULE")]
    pub thresholds: Vec<Threshold>,
    /// An earlier --json result. Exit with 3 if a stage is invalid, has no valid match there by
    /// rate and concurrency, is worse than its match by more than --tolerance, or has a share of
    /// failures more than one percentage point higher. With --find-max, only the stage at the rate
    /// found counts
    #[arg(long, value_name = "FILE")]
    pub baseline: Option<PathBuf>,
    /// How much worse than --baseline a stage may be
    #[arg(
        long,
        default_value = "10%",
        value_name = "PERCENT",
        value_parser = values::percent,
        requires = "baseline"
    )]
    pub tolerance: f64,
}

#[derive(clap::Args)]
pub struct OutputArgs {
    /// Write the results as JSON, with the field names of `vllm bench serve`
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Write an HTML page with charts
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Write a line for each request: CSV if the name ends in .csv, else JSON lines
    #[arg(long, value_name = "FILE")]
    pub per_request: Option<PathBuf>,
    /// Write a timestamped JSON file with the time of every streamed event that has output into
    /// this folder
    #[arg(long, value_name = "FOLDER")]
    pub result_dir: Option<PathBuf>,
    /// What else to print, as requests end
    #[arg(long, value_delimiter = ',', ignore_case = true, value_name = "WHAT,…")]
    pub print: Vec<Print>,
    /// Show how the prompts were read, and send nothing
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Print {
    /// A line of figures for each request
    Requests,
    /// The text of each reply, which then goes into the --per-request file too
    Text,
    /// Each request's body and each piece of its reply, unparsed
    Frames,
}

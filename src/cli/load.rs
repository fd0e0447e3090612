//! `usher load`.

use std::{fs::OpenOptions, path::PathBuf, process::ExitCode, sync::Arc, time::Duration};

use anyhow::{Context, bail};
use tokio_util::sync::CancellationToken;

use super::{parsers::discreet, progress::Terminal};
use crate::{
    config::values,
    dialect::{Backend, Options},
    load::{self, Destination, Pace, Plan, Prompts, Stage, Target, report},
    wire::{base_url::BaseUrl, secret::Secret},
};

const DEFAULT_REQUESTS: u64 = 100;
const DEFAULT_CONCURRENCY: u32 = 8;

#[derive(clap::Args)]
pub struct Args {
    /// Go through this gateway's tickets
    #[arg(long, required_unless_present = "urls", conflicts_with = "urls", value_name = "URL", value_parser = discreet::<BaseUrl>())]
    gateway: Option<BaseUrl>,
    /// The gateway's endpoint
    #[arg(long, env = "USHER_ENDPOINT", value_name = "NAME", value_parser = values::endpoint_name)]
    endpoint: Option<Arc<str>>,
    /// The gateway's API key, or with --url the engine's
    #[arg(long, env = "USHER_API_KEY", hide_env_values = true, value_name = "KEY", value_parser = discreet::<Secret>())]
    api_key: Option<Secret>,
    /// Go straight to this engine; several take turns
    #[arg(long = "url", num_args = 1.., value_name = "URL", value_parser = discreet::<BaseUrl>())]
    urls: Vec<BaseUrl>,
    /// The API to speak [default: detected, or through a gateway /generate and /generate_stream]
    #[arg(long)]
    backend: Option<Backend>,
    /// The model to ask for [default: detected]
    #[arg(long)]
    model: Option<String>,
    /// Send this text every time [default: made-up prompts that all differ]
    #[arg(long, value_name = "TEXT")]
    prompt: Option<String>,
    /// The length of made-up prompts
    #[arg(long, default_value = "64", conflicts_with = "prompt", value_name = "N", value_parser = clap::value_parser!(u32).range(1..=4_000_000))]
    input_tokens: u32,
    /// The output limit
    #[arg(long, default_value = "64", value_name = "N", value_parser = values::positive_count)]
    max_tokens: u32,
    /// Make the engine write up to the limit
    #[arg(long)]
    ignore_eos: bool,
    /// Ask for whole replies; there is then no time to first token
    #[arg(long)]
    no_stream: bool,
    /// Requests in each stage [default: 100, unless there is a --duration]
    #[arg(long, value_name = "N", value_parser = values::positive_count)]
    requests: Option<u32>,
    /// How long each stage sends
    #[arg(long, value_name = "TIME", value_parser = values::positive_duration)]
    duration: Option<Duration>,
    /// Requests per second, whether or not earlier ones have finished
    #[arg(long, value_name = "R", value_parser = values::positive_number)]
    rate: Option<f64>,
    /// Requests at once; a list makes a stage of each [default: 8, or no cap with --rate]
    #[arg(long, value_delimiter = ',', value_name = "N,…", value_parser = values::positive_count)]
    concurrency: Vec<u32>,
    /// Requests before each stage that are kept out of its figures
    #[arg(long, default_value = "0", value_name = "N")]
    warmup: u64,
    /// The longest that one request may take
    #[arg(long, default_value = "10m", value_name = "TIME", value_parser = values::positive_duration)]
    timeout: Duration,
    /// Makes the prompts the same as in an earlier run [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// Write the results here, under the keys of `vllm bench serve`
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

pub async fn run(args: Args, stop: CancellationToken) -> anyhow::Result<ExitCode> {
    // Found out now, and not after an hour's run. An earlier result stays until there is a new one.
    if let Some(path) = &args.json {
        OpenOptions::new()
            .append(true)
            .create(true)
            .open(path)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    let options = Options { temperature: Some(0.0), ignore_eos: args.ignore_eos, ..Options::default() };
    let plan = Arc::new(Plan {
        target: Target::prepare(args.destination()?, args.backend, args.model.clone(), &options).await?,
        stages: args.stages(),
        prompts: args.prompt.map_or(Prompts::MadeUp { tokens: args.input_tokens }, Prompts::Fixed),
        max_tokens: args.max_tokens,
        options,
        stream: !args.no_stream,
        warmup: args.warmup,
        timeout: args.timeout,
        seed: args.seed.unwrap_or_else(|| rand::random::<u32>().into()),
    });
    let stages = measure(&plan, &stop).await;
    if let Some(path) = &args.json {
        let json = format!("{:#}\n", report::json::render(&plan, &stages));
        std::fs::write(path, json).with_context(|| format!("cannot write {}", path.display()))?;
    }
    any_succeeded(&stages).map(|()| ExitCode::SUCCESS)
}

/// Runs a plan with a progress bar, and prints its report.
pub async fn measure(plan: &Arc<Plan>, stop: &CancellationToken) -> Vec<Stage> {
    let stages = load::run(plan, &Terminal::new(), stop).await;
    stages.iter().for_each(|stage| say!("{}\n", report::table::render(stage)));
    stages
}

pub fn any_succeeded(stages: &[Stage]) -> anyhow::Result<()> {
    let commonest = stages.iter().flat_map(|stage| stage.stats.failures.values()).max_by_key(|failures| failures.count);
    match commonest {
        _ if stages.iter().any(|stage| stage.stats.completed > 0) => Ok(()),
        Some(failures) => bail!("no request succeeded: {}", failures.example),
        None => bail!("no request had finished"),
    }
}

impl Args {
    fn destination(&self) -> anyhow::Result<Destination> {
        let Some(url) = self.gateway.clone() else {
            return Ok(Destination::Engines { urls: self.urls.clone(), api_key: self.api_key.clone() });
        };
        let endpoint = self.endpoint.clone().context("--gateway needs --endpoint, the name to ask it for")?;
        let api_key = self.api_key.clone().context("--gateway needs --api-key, or USHER_API_KEY")?;
        Ok(Destination::Gateway { url, endpoint, api_key })
    }

    fn stages(&self) -> Vec<Pace> {
        let requests = self.requests.map(u64::from).or(self.duration.is_none().then_some(DEFAULT_REQUESTS));
        let pace = |concurrency| Pace { rate: self.rate, concurrency, requests, duration: self.duration };
        match self.concurrency[..] {
            [] => vec![pace(self.rate.is_none().then_some(DEFAULT_CONCURRENCY))],
            _ => self.concurrency.iter().map(|&level| pace(Some(level))).collect(),
        }
    }
}

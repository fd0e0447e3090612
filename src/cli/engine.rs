//! `usher engine`.

use std::{net::SocketAddr, process::ExitCode, time::Duration};

use tokio_util::sync::CancellationToken;

use crate::{
    config::values,
    http::server::Listener,
    sim::{self, Faults, Hardware, Settings},
};

const TIMING: &str = "Timing";

#[derive(clap::Args)]
pub struct Args {
    /// The address to serve on
    #[arg(long, default_value = "127.0.0.1:8000", value_name = "ADDRESS", value_parser = values::address)]
    listen: SocketAddr,
    /// The model's name
    #[arg(long, default_value = "simulated")]
    model: String,
    /// Serve only this API [default: both]
    #[arg(long, ignore_case = true)]
    api: Option<Api>,
    /// Tokens in each event of a stream
    #[arg(long, default_value = "1", value_name = "N", value_parser = values::positive_count)]
    tokens_per_event: u32,
    /// Misbehave from the start, as with POST /sim/faults: '{"fail_every": 3}'
    #[arg(long, default_value = "{}", value_name = "JSON", value_parser = |json: &str| serde_json::from_str::<Faults>(json))]
    faults: Faults,

    /// Divides the time of every step
    #[arg(long, default_value = "1", value_name = "X", value_parser = values::positive_number, help_heading = TIMING)]
    speed: f64,
    /// Requests that run at once; the rest wait
    #[arg(long, default_value_t = Hardware::REFERENCE.slots, value_name = "N", value_parser = values::positive_count, help_heading = TIMING)]
    slots: u32,
    /// The fixed time of a step, which gives each running request a token [default: 12ms]
    #[arg(long, value_name = "TIME", value_parser = values::duration, help_heading = TIMING)]
    step: Option<Duration>,
    /// What each running request adds to a step [default: 0.8ms]
    #[arg(long, value_name = "TIME", value_parser = values::duration, help_heading = TIMING)]
    per_request: Option<Duration>,
    /// What each uncached prompt token adds to a step [default: 0.25ms]
    #[arg(long, value_name = "TIME", value_parser = values::duration, help_heading = TIMING)]
    per_prefill_token: Option<Duration>,
    /// The size of the prefix cache
    #[arg(long, default_value_t = Hardware::REFERENCE.cache_tokens, value_name = "N", help_heading = TIMING)]
    cache_tokens: u32,
    /// A wait before each request's first token that holds up no other request
    #[arg(long, default_value = "0s", value_name = "TIME", value_parser = values::duration, help_heading = TIMING)]
    first_token_delay: Duration,
    /// How long it answers 503, as if loading a model
    #[arg(long, default_value = "0s", value_name = "TIME", value_parser = values::duration, help_heading = TIMING)]
    startup: Duration,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Api {
    Tgi,
    Openai,
}

pub async fn run(args: Args, stop: CancellationToken) -> anyhow::Result<ExitCode> {
    let Args {
        speed,
        slots,
        cache_tokens,
        model,
        startup,
        first_token_delay,
        tokens_per_event,
        faults,
        ..
    } = args;
    let reference = Hardware::REFERENCE;
    let hardware = Hardware {
        speed,
        slots,
        cache_tokens,
        step: args.step.unwrap_or(reference.step),
        per_request: args.per_request.unwrap_or(reference.per_request),
        per_prefill_token: args
            .per_prefill_token
            .unwrap_or(reference.per_prefill_token),
        ..reference
    };
    let (serves_tgi, serves_openai) = (args.api != Some(Api::Openai), args.api != Some(Api::Tgi));
    let settings = Settings {
        hardware,
        model,
        startup,
        first_token_delay,
        tokens_per_event,
        serves_tgi,
        serves_openai,
        faults,
    };
    sim::run(settings, Listener::bind(args.listen, "--listen")?, stop).await;
    Ok(ExitCode::SUCCESS)
}

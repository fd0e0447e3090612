//! `usher engine`: runs one simulated inference engine, which needs no GPU.
//!
//! The engine works in steps, each of which gives one token to every running request whose prompt
//! is prefilled. The timing defaults in the help text are copied by hand from
//! [`Hardware::REFERENCE`].

use std::{net::SocketAddr, process::ExitCode, time::Duration};

use tokio_util::sync::CancellationToken;

use crate::{
    config::values,
    http::server::Listener,
    sim::{self, Faults, Hardware, SimSettings},
};

/// A heading in `--help`.
const TIMING: &str = "Timing";

#[derive(clap::Args)]
pub struct Args {
    /// The address to serve on
    #[arg(
        long,
        default_value = "127.0.0.1:8000",
        value_name = "ADDRESS",
        value_parser = values::address
    )]
    listen: SocketAddr,
    /// The model's name. An OpenAI-style request for any other model gets a 404
    #[arg(long, default_value = "simulated")]
    model: String,
    /// Serve only this API [default: both]
    #[arg(long, ignore_case = true)]
    api: Option<Api>,
    /// Tokens in each event of a stream
    #[arg(long, default_value = "1", value_name = "N", value_parser = values::positive_count)]
    tokens_per_event: u32,
    /// Faults to inject from the start, in the form that POST /sim/faults takes: '{"fail_every":
    /// 3}'
    #[arg(
        long,
        default_value = "{}",
        value_name = "JSON",
        value_parser = |json: &str| serde_json::from_str::<Faults>(json)
    )]
    faults: Faults,

    /// Run this many times as fast. The engine works in steps, each of which prefills prompts and
    /// generates tokens, and the time of every step is divided by this
    #[arg(
        long,
        default_value = "1",
        value_name = "X",
        value_parser = values::positive_number,
        help_heading = TIMING
    )]
    speed: f64,
    /// Requests that run at once; the rest wait
    #[arg(
        long,
        default_value_t = Hardware::REFERENCE.slots,
        value_name = "N",
        value_parser = values::positive_count,
        help_heading = TIMING
    )]
    slots: u32,
    /// The fixed time of a step, before --per-request and --per-prefill-token add to it [default:
    /// 12ms]
    #[arg(long, value_name = "TIME", value_parser = values::duration, help_heading = TIMING)]
    step: Option<Duration>,
    /// The time that each running request adds to a step [default: 0.8ms]
    #[arg(long, value_name = "TIME", value_parser = values::duration, help_heading = TIMING)]
    per_request: Option<Duration>,
    /// The time that each uncached prompt token adds to a step [default: 0.25ms]
    #[arg(long, value_name = "TIME", value_parser = values::duration, help_heading = TIMING)]
    per_prefill_token: Option<Duration>,
    /// The size of the prefix cache, in tokens
    #[arg(
        long,
        default_value_t = Hardware::REFERENCE.cache_tokens,
        value_name = "N",
        help_heading = TIMING
    )]
    cache_tokens: u32,
    /// A wait before each request's first token that holds up no other request
    #[arg(
        long,
        default_value = "0s",
        value_name = "TIME",
        value_parser = values::duration,
        help_heading = TIMING
    )]
    first_token_delay: Duration,
    /// How long /health and generation requests get a 503 after the start, as if a model were
    /// loading
    #[arg(
        long,
        default_value = "0s",
        value_name = "TIME",
        value_parser = values::duration,
        help_heading = TIMING
    )]
    startup: Duration,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Api {
    Tgi,
    Openai,
}

pub async fn run(args: Args, stop: CancellationToken) -> anyhow::Result<ExitCode> {
    let reference = Hardware::REFERENCE;
    let hardware = Hardware {
        speed: args.speed,
        slots: args.slots,
        cache_tokens: args.cache_tokens,
        step: args.step.unwrap_or(reference.step),
        per_request: args.per_request.unwrap_or(reference.per_request),
        per_prefill_token: args
            .per_prefill_token
            .unwrap_or(reference.per_prefill_token),
        ..reference
    };
    let settings = SimSettings {
        hardware,
        model: args.model,
        startup: args.startup,
        first_token_delay: args.first_token_delay,
        tokens_per_event: args.tokens_per_event,
        serves_tgi: args.api.is_none_or(|api| api == Api::Tgi),
        serves_openai: args.api.is_none_or(|api| api == Api::Openai),
        faults: args.faults,
    };
    sim::run(settings, Listener::bind(args.listen, "--listen")?, stop).await;
    Ok(ExitCode::SUCCESS)
}

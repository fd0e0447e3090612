//! `usher worker`.

use std::{net::SocketAddr, process::ExitCode, sync::Arc, time::Duration};

use anyhow::Context;
use tokio_util::sync::CancellationToken;

use super::{parsers::discreet, tls::CertificateArgs};
use crate::{
    config::{ConnectionLimits, EngineSettings, Origin, values},
    http::server::free_port,
    protocol::{
        backend::{Backend, StreamText},
        base_url::BaseUrl,
        ids::{LaunchId, WorkerId},
        secret::Secret,
    },
    sidecar::{self, EngineCommand, Settings, Tls},
};

const ENGINE: &str = "Engine";

#[derive(clap::Args)]
pub struct Args {
    /// The gateway to join; may be repeated. Gateways that share a state tell of each other
    #[arg(long = "gateway", env = "USHER_GATEWAY", required = true, num_args = 1.., value_name = "URL", value_parser = discreet::<BaseUrl>())]
    gateways: Vec<BaseUrl>,
    /// The endpoint to serve
    #[arg(long, env = "USHER_ENDPOINT", value_name = "NAME", value_parser = values::endpoint_name)]
    endpoint: Arc<str>,
    /// That endpoint's join_token
    #[arg(long, env = "USHER_JOIN_TOKEN", hide_env_values = true, value_name = "TOKEN", value_parser = discreet::<Secret>())]
    join_token: Secret,
    /// The address for clients and the gateway
    #[arg(long, default_value = "0.0.0.0:9001", value_name = "ADDRESS", value_parser = values::address)]
    listen: SocketAddr,
    /// The URL at which they reach it [default: the address that the gateway sees]
    #[arg(long, value_name = "URL", value_parser = discreet::<BaseUrl>())]
    advertise: Option<BaseUrl>,
    /// Speak TLS, with a certificate from the gateway's own authority
    #[arg(long, conflicts_with = "tls_cert")]
    tls: bool,
    #[command(flatten)]
    certificate: CertificateArgs,
    /// The most connections that are open at once
    #[arg(long, default_value_t = ConnectionLimits::default().max as u32, value_name = "N", value_parser = values::positive_count)]
    max_connections: u32,
    /// Threads that serve requests
    #[arg(long, default_value_t = 1, env = "USHER_THREADS", value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: u16,
    /// Have clients come through the gateway, for a worker that only the gateway can reach
    #[arg(long)]
    relay: bool,
    /// Dollars per hour
    #[arg(long, default_value = "0", value_parser = values::price)]
    price: f64,
    /// The start of this worker's id, for status, logs and metrics
    #[arg(long, default_value = "w")]
    name: WorkerId,
    /// Also admit requests whose `token` field is this, as old clients send in place of a ticket
    #[arg(long, env = "USHER_STATIC_TOKEN", hide_env_values = true, conflicts_with = "relay", value_name = "TOKEN", value_parser = discreet::<Secret>())]
    static_token: Option<Secret>,
    /// Let web pages of this origin call the sidecar, or * for all; may be repeated
    #[arg(long = "cors-origin", value_name = "ORIGIN")]
    cors_origins: Vec<Origin>,
    /// After SIGTERM, how long open requests may take to finish
    #[arg(long, default_value = "2m", value_name = "TIME", value_parser = values::duration)]
    drain_timeout: Duration,

    /// Measure the engine with a short load test once it is ready. The first real request ends that
    #[arg(long)]
    benchmark: bool,
    /// Given by the gateway to the workers that it starts. Such a one exits when its engine does
    #[arg(long, hide = true, conflicts_with = "name")]
    launch: Option<LaunchId>,
    /// Also given by the gateway: the others that share its state
    #[arg(long = "peer", hide = true, value_parser = discreet::<BaseUrl>())]
    peers: Vec<BaseUrl>,

    /// The engine's URL
    #[arg(long, value_name = "URL", value_parser = discreet::<BaseUrl>(), help_heading = ENGINE)]
    engine: BaseUrl,
    /// The engine's API [default: detected]
    #[arg(long, help_heading = ENGINE)]
    backend: Option<Backend>,
    /// The engine's name for its model [default: detected]
    #[arg(long, help_heading = ENGINE)]
    model: Option<String>,
    /// delta or cumulative, for a Triton or SGLang server that was set to the other one
    #[arg(long, value_name = "MODE", help_heading = ENGINE)]
    stream_text: Option<StreamText>,
    /// oobabooga's WebSocket server [default: five ports above --engine]
    #[arg(long, value_name = "URL", value_parser = discreet::<BaseUrl>(), help_heading = ENGINE)]
    stream_url: Option<BaseUrl>,
    /// The engine's own API key
    #[arg(long, env = "USHER_ENGINE_KEY", hide_env_values = true, value_name = "KEY", value_parser = discreet::<Secret>(), help_heading = ENGINE)]
    engine_key: Option<Secret>,
    /// Requests that the engine runs at once [default: asked of it, else unbounded]
    #[arg(long, value_name = "N", value_parser = values::positive_count, help_heading = ENGINE)]
    slots: Option<u32>,
    /// Requests that are held beyond the slots
    #[arg(long, default_value_t = EngineSettings::DEFAULT_MAX_WAITING, value_name = "N", help_heading = ENGINE)]
    max_waiting: u32,
    /// Starts the engine and keeps it running. {port} stands for the port in --engine, where 0 means any free one
    #[arg(last = true, value_name = "ENGINE COMMAND")]
    command: Vec<String>,
}

pub async fn run(mut args: Args, stop: CancellationToken) -> anyhow::Result<ExitCode> {
    if let Some(LaunchId(name)) = &args.launch {
        args.name = name.clone();
        // It has to outlive the gateway's terminal. This fails only if it leads a process group already.
        let _ = nix::unistd::setsid();
    }
    if args.engine.port() == Some(0) && !args.command.is_empty() {
        args.engine = args
            .engine
            .with_port(free_port()?)
            .context("--engine cannot take a port")?;
    }
    let tls = args
        .certificate
        .files()
        .map(Tls::Files)
        .or(args.tls.then_some(Tls::Gateway));
    let advertises_plain = args.advertise.as_ref().is_some_and(|url| !url.is_tls());
    anyhow::ensure!(
        tls.is_none() || !advertises_plain,
        "this sidecar speaks TLS, so --advertise has to start with https://"
    );
    let port = args.engine.port().unwrap_or_default();
    let command = (!args.command.is_empty())
        .then(|| EngineCommand::new(&args.command, port, args.launch))
        .transpose()?;
    let Args {
        name,
        gateways,
        endpoint,
        join_token,
        listen,
        advertise,
        relay,
        price,
        static_token,
        drain_timeout,
        ..
    } = args;
    let Args {
        engine_key: key,
        backend,
        model,
        slots,
        stream_text,
        stream_url,
        max_waiting,
        ..
    } = args;
    let engine = EngineSettings {
        url: args.engine.engine_root(),
        key,
        backend,
        model,
        slots,
        stream_text,
        stream_url,
        max_waiting,
    };
    let settings = Settings {
        name,
        gateways,
        endpoint,
        join_token,
        listen,
        advertise,
        relay,
        price,
        static_token,
        cors_origins: args.cors_origins,
        peers: args.peers,
        tls,
        connections: ConnectionLimits {
            max: args.max_connections as usize,
            ..ConnectionLimits::default()
        },
        drain_timeout,
        engine,
        command,
        benchmark: args.benchmark.then_some(super::benchmark::run),
    };
    sidecar::run(settings, stop)
        .await
        .map(|()| ExitCode::SUCCESS)
}

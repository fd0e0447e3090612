//! `usher worker`: runs a sidecar, the process in front of an inference engine that joins a gateway
//! and admits requests.

use std::{net::SocketAddr, process::ExitCode, sync::Arc, time::Duration};

use anyhow::Context;
use tokio_util::sync::CancellationToken;

use super::{
    pod_address::{advertised_url_parser, listen_address},
    secret_parser::secret_parser,
    tls::CertificateArgs,
};
use crate::{
    config::{ConnectionLimits, CorsOrigin, EngineSettings, values},
    protocol::{
        backend::{Backend, StreamText, parse_worker_backend},
        base_url::BaseUrl,
        ids::{LaunchId, WorkerId},
        secret::Secret,
    },
    provider::PortClaim,
    sidecar::{self, CertificateSource, EngineCommand, SidecarSettings},
};

/// A heading in `--help`.
const ENGINE: &str = "Engine";

#[derive(clap::Args)]
pub struct Args {
    /// The gateway to join; may be repeated. The sidecar also learns of the other gateways that use
    /// the same --state
    #[arg(
        long = "gateway",
        env = "USHER_GATEWAY",
        required = true,
        num_args = 1..,
        value_name = "URL",
        value_parser = secret_parser::<BaseUrl>()
    )]
    gateways: Vec<BaseUrl>,
    /// The endpoint to serve
    #[arg(long, env = "USHER_ENDPOINT", value_name = "NAME", value_parser = values::endpoint_name)]
    endpoint: Arc<str>,
    /// The endpoint's join_token
    #[arg(
        long,
        env = "USHER_JOIN_TOKEN",
        hide_env_values = true,
        value_name = "TOKEN",
        value_parser = secret_parser::<Secret>()
    )]
    join_token: Secret,
    /// Listen on no port, and take requests over a connection to the gateway. This works behind NAT,
    /// and obeys HTTPS_PROXY [default: only if the gateway cannot reach this sidecar]
    #[arg(long, conflicts_with_all = ["advertise", "tls", "tls_cert", "static_token"])]
    tunnel: bool,
    /// The address to listen on, for clients and the gateway. --tunnel does not use it
    #[arg(
        long,
        default_value = "0.0.0.0:9001",
        value_name = "ADDRESS",
        value_parser = values::address
    )]
    listen: SocketAddr,
    /// The URL at which clients and the gateway reach this sidecar [default: the address that the
    /// gateway sees]
    #[arg(long, value_name = "URL", value_parser = advertised_url_parser())]
    advertise: Option<BaseUrl>,
    /// Serve TLS, with a certificate from the gateway's own certificate authority
    #[arg(long, conflicts_with = "tls_cert")]
    tls: bool,
    #[command(flatten)]
    certificate: CertificateArgs,
    /// The most connections that are open at once
    #[arg(
        long,
        default_value_t = ConnectionLimits::default().max as u32,
        value_name = "N",
        value_parser = values::positive_count
    )]
    max_connections: u32,
    /// Threads that serve requests
    #[arg(
        long,
        default_value_t = 1,
        env = "USHER_THREADS",
        value_name = "N",
        value_parser = clap::value_parser!(u16).range(1..=1024)
    )]
    pub threads: u16,
    /// Have the gateway relay clients' requests, for a worker that only the gateway can reach
    #[arg(long)]
    relay: bool,
    /// What this worker costs, in dollars per hour
    #[arg(long, default_value = "0", value_parser = values::price)]
    price: f64,
    /// The prefix of this worker's id, which shows in status, logs and metrics
    #[arg(long, default_value = "w")]
    name: WorkerId,
    /// Also admit requests whose `token` field has this value, for old clients that send no ticket
    #[arg(
        long,
        env = "USHER_STATIC_TOKEN",
        hide_env_values = true,
        conflicts_with = "relay",
        value_name = "TOKEN",
        value_parser = secret_parser::<Secret>()
    )]
    static_token: Option<Secret>,
    /// Let web pages of this origin call the sidecar, or * for all; may be repeated
    #[arg(long = "cors-origin", value_name = "ORIGIN")]
    cors_origins: Vec<CorsOrigin>,
    /// After SIGTERM or Ctrl-C, how long open requests may take to finish
    #[arg(long, default_value = "2m", value_name = "TIME", value_parser = values::duration)]
    drain_timeout: Duration,

    /// Measure the engine with a short load test once it is ready. The first real request ends the
    /// test
    #[arg(long)]
    benchmark: bool,
    /// The launch id that a gateway gives to a worker that it starts. Such a worker exits when its
    /// engine does
    #[arg(long, hide = true, conflicts_with = "name")]
    launch: Option<LaunchId>,
    /// The other gateways that use the same --state as the gateway that started this worker
    #[arg(long = "peer", hide = true, value_parser = secret_parser::<BaseUrl>())]
    peers: Vec<BaseUrl>,
    /// Never dial the plain HTTP addresses that gateways list for each other
    #[arg(long, hide = true, requires = "tunnel")]
    https_only: bool,
    /// Stop the engine and fail once no gateway has answered for this long
    #[arg(long, hide = true, value_parser = values::positive_duration)]
    exit_without_gateway: Option<Duration>,

    /// The engine's URL
    #[arg(
        long,
        value_name = "URL",
        value_parser = secret_parser::<BaseUrl>(),
        help_heading = ENGINE
    )]
    engine: BaseUrl,
    /// The engine's API [default: detected]
    // The inner option is `None` for `http`, which only the endpoint can decide.
    #[arg(long, value_parser = parse_worker_backend, help_heading = ENGINE)]
    backend: Option<std::option::Option<Backend>>,
    /// The engine's name for its model [default: detected]
    #[arg(long, help_heading = ENGINE)]
    model: Option<String>,
    /// What a stream's events hold, delta or cumulative text, for a Triton or SGLang server that
    /// does not use its default
    #[arg(long, value_name = "MODE", help_heading = ENGINE)]
    stream_text: Option<StreamText>,
    /// oobabooga's WebSocket server [default: five ports above --engine]
    #[arg(
        long,
        value_name = "URL",
        value_parser = secret_parser::<BaseUrl>(),
        help_heading = ENGINE
    )]
    stream_url: Option<BaseUrl>,
    /// The engine's own API key
    #[arg(
        long,
        env = "USHER_ENGINE_KEY",
        hide_env_values = true,
        value_name = "KEY",
        value_parser = secret_parser::<Secret>(),
        help_heading = ENGINE
    )]
    engine_key: Option<Secret>,
    /// Requests that the engine runs at once [default: what the engine says, else no limit]
    #[arg(long, value_name = "N", value_parser = values::positive_count, help_heading = ENGINE)]
    slots: Option<u32>,
    /// Requests that may wait in the sidecar while all slots are busy
    #[arg(
        long,
        default_value_t = EngineSettings::DEFAULT_MAX_WAITING,
        value_name = "N",
        help_heading = ENGINE
    )]
    max_waiting: u32,
    /// A command that starts the engine, which the sidecar then keeps running. {port} stands for
    /// the port in --engine, where 0 means any free port
    #[arg(last = true, value_name = "ENGINE COMMAND")]
    command: Vec<String>,
}

pub async fn run(mut args: Args, stop: CancellationToken) -> anyhow::Result<ExitCode> {
    if let Some(LaunchId(name)) = &args.launch {
        args.name = name.clone();
        // A worker that the gateway started has to outlive the gateway's terminal, so it starts its
        // own session. That fails only if the process already leads a process group.
        let _ = nix::unistd::setsid();
    }
    let _port_claim = args.claim_engine_port()?;
    sidecar::run(args.into_settings()?, stop).await?;
    Ok(ExitCode::SUCCESS)
}

impl Args {
    /// Claims the port of an engine that this sidecar starts, and chooses one in place of port 0.
    ///
    /// A launched worker fails if another has its fixed port, since it would otherwise take that
    /// worker's engine for its own.
    fn claim_engine_port(&mut self) -> anyhow::Result<Option<PortClaim>> {
        let claim = match self.engine.port() {
            _ if self.command.is_empty() => return Ok(None),
            Some(0) => PortClaim::for_supervised_engine()?,
            Some(port) if self.launch.is_some() => PortClaim::fixed(port)?,
            _ => return Ok(None),
        };
        let engine = self.engine.with_port(claim.port);
        self.engine = engine.context("--engine cannot take a port")?;
        Ok(Some(claim))
    }

    /// Returns how long the sidecar may go on after a second signal. A launched one that somebody
    /// has stopped gets that signal from its provider, perhaps before its last usage is billed.
    pub fn grace_after_second_signal(&self) -> Duration {
        match self.launch {
            Some(_) => Duration::from_secs(4),
            None => Duration::ZERO,
        }
    }

    /// Returns where the sidecar gets its certificate, or `None` if it serves plain HTTP.
    fn tls_source(&self) -> anyhow::Result<Option<CertificateSource>> {
        let source = match self.certificate.files() {
            Some(files) => CertificateSource::Files(files),
            None if self.tls => CertificateSource::Gateway,
            None => return Ok(None),
        };
        anyhow::ensure!(
            self.advertise.as_ref().is_none_or(|url| url.is_tls()),
            "this sidecar speaks TLS, so --advertise has to start with https://"
        );
        Ok(Some(source))
    }

    fn into_settings(self) -> anyhow::Result<SidecarSettings> {
        let tls = self.tls_source()?;
        let command = if self.command.is_empty() {
            None
        } else {
            let port = self.engine.port().unwrap_or_default();
            Some(EngineCommand::new(&self.command, port, self.launch)?)
        };
        let engine = EngineSettings {
            url: self.engine.engine_root(),
            key: self.engine_key,
            backend: self.backend.flatten(),
            model: self.model,
            slots: self.slots,
            stream_text: self.stream_text,
            stream_url: self.stream_url,
            max_waiting: self.max_waiting,
        };
        Ok(SidecarSettings {
            name: self.name,
            gateways: self.gateways,
            endpoint: self.endpoint,
            join_token: self.join_token,
            tunnel: self.tunnel,
            https_only: self.https_only,
            exit_without_gateway: self.exit_without_gateway,
            listen: listen_address(self.listen),
            advertise: self.advertise,
            relay: self.relay,
            price: self.price,
            static_token: self.static_token,
            cors_origins: self.cors_origins,
            peers: self.peers,
            tls,
            connections: ConnectionLimits {
                max: self.max_connections as usize,
                ..ConnectionLimits::default()
            },
            drain_timeout: self.drain_timeout,
            engine,
            command,
            benchmark: self.benchmark.then_some(super::benchmark::run),
        })
    }
}

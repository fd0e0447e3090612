//! `usher demo`: a whole pool in one process. Only the engines are simulated; all else runs as in production.

use std::{net::SocketAddr, process::ExitCode, sync::Arc, time::Duration};

use anyhow::Context;
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    load::{Terminal, any_succeeded},
    serve::things_to_try,
    status,
};
use crate::{
    config::{Config, Endpoint, EngineSettings, Key, values},
    gateway::{Gateway, Server},
    load::{
        Arrivals, Pace, Plan, Run,
        target::{Destination, Manner, Target},
        workload::{Lengths, Prompts, Workload},
    },
    net::server::Listener,
    sim::{self, Hardware},
    wire::{base_url::BaseUrl, ids::WorkerId, secret::Secret},
    worker,
};

/// The endpoint's name, and its key.
const DEMO: &str = "demo";
/// Name, speed, and dollars per hour.
const WORKERS: [(&str, f64, f64); 3] = [("fast", 2.0, 2.50), ("medium", 1.0, 0.80), ("slow", 0.6, 0.35)];
const LOAD: Pace =
    Pace { arrivals: Arrivals::CLOSED, concurrency: Some(32), requests: None, duration: Some(Duration::from_secs(10)) };

#[derive(clap::Args)]
pub struct Args {
    /// The gateway's address
    #[arg(long, default_value = "127.0.0.1:8080", value_name = "ADDRESS", value_parser = values::address)]
    listen: SocketAddr,
    /// The address for /metrics and `usher status`
    #[arg(long, default_value = "127.0.0.1:8081", value_name = "ADDRESS", value_parser = values::address)]
    admin_listen: SocketAddr,
    /// What the admin address asks for; needed off loopback
    #[arg(long, env = "USHER_ADMIN_TOKEN", hide_env_values = true, value_name = "TOKEN", value_parser = super::parsers::discreet::<Secret>())]
    admin_token: Option<Secret>,
    /// Quit after the load test
    #[arg(long)]
    exit: bool,
}

pub async fn run(args: Args, stop: CancellationToken) -> anyhow::Result<ExitCode> {
    let (key, join_token) =
        (DEMO.parse::<Secret>().map_err(anyhow::Error::msg)?, Secret::from_random("", rand::random()));
    let config = Config {
        listen: args.listen,
        admin_listen: args.admin_listen,
        admin_token: args.admin_token.as_ref().map(Secret::digest),
        keys: vec![Key::unlimited(DEMO.into(), key.digest())],
        endpoints: vec![Endpoint { join_token: Some(join_token.digest()), ..Endpoint::new(DEMO.into()) }],
        ..Config::default()
    };
    let server = Server::bind(config, &rand::random())?;
    let (url, admin_url, gateway) = (server.url(), server.admin_url(), server.gateway());
    tokio::spawn(server.run(CancellationToken::new()));
    say!("A gateway is up at {url}, and three simulated workers are joining it.");

    let mut workers = JoinSet::new();
    for (name, speed, price) in WORKERS {
        let engine = Listener::bind(([127, 0, 0, 1], 0).into(), "--listen")?;
        // The sidecars are on loopback, so clients from elsewhere, or outside a container, need the relay.
        let sidecar = sidecar(name, price, &url, &join_token, &engine.local_url(), !args.listen.ip().is_loopback());
        let hardware = Hardware { speed, ..Hardware::REFERENCE };
        tokio::spawn(sim::run(sim::Settings::of(hardware), engine, CancellationToken::new()));
        workers.spawn(worker::run(sidecar, CancellationToken::new()));
    }
    tokio::select! {
        ready = timeout(Duration::from_secs(30), all_ready(&gateway)) => {
            ready.with_context(|| format!("the workers did not get ready\n{}", status::render(&gateway.status())))?;
        }
        Some(ended) = workers.join_next() => ended??,
    }

    say!("Measuring the pool for 10 s. Each request gets a signed ticket from /route/ and streams from its worker.\n");
    let destination = Destination::Gateway { url: url.clone(), endpoint: DEMO.into(), api_key: key };
    let prompts = Prompts::MadeUp { lengths: Lengths::Fixed(64), prefixes: 0, prefix_tokens: 0 };
    let (plan, terminal) = (Arc::new(Plan::new(Workload::new(prompts, None), 0)), Arc::new(Terminal::new()));
    let sender = Arc::new(Target::prepare(destination, Manner::default()).await?);
    let stages = Run { plan, sender, observer: terminal.clone(), label: String::new(), stop: stop.clone() }
        .stages(&[LOAD], 0)
        .await;
    terminal.finish()?;
    any_succeeded(&stages)?;
    // The last reports are a few milliseconds behind the last tokens.
    sleep(Duration::from_millis(100)).await;
    say!("What the gateway has learned of them:\n{}\n", status::render(&gateway.status()));

    if !args.exit && !stop.is_cancelled() {
        say!("{}\nStill serving. Ctrl-C stops it.", things_to_try(&url, &admin_url, DEMO, DEMO));
        stop.cancelled().await;
    }
    Ok(ExitCode::SUCCESS)
}

fn sidecar(
    name: &str,
    price: f64,
    gateway: &BaseUrl,
    token: &Secret,
    engine: &BaseUrl,
    relay: bool,
) -> worker::Settings {
    worker::Settings {
        name: WorkerId::lossy(name),
        gateways: vec![gateway.clone()],
        endpoint: DEMO.into(),
        join_token: token.clone(),
        listen: (gateway.ip().unwrap_or([127, 0, 0, 1].into()), 0).into(),
        advertise: None,
        relay,
        price,
        static_token: None,
        cors_origins: Vec::new(),
        drain_timeout: Duration::ZERO,
        engine: EngineSettings::at(engine),
        command: None,
    }
}

async fn all_ready(gateway: &Gateway) {
    let ready =
        || gateway.status().endpoints.iter().flat_map(|e| &e.workers).filter(|w| w.condition.is_ready()).count();
    while ready() < WORKERS.len() {
        sleep(Duration::from_millis(20)).await;
    }
}

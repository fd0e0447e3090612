//! `usher demo`: a whole pool in one process. Only the engines are simulated; all else runs as in production.

mod workers;

use std::{net::SocketAddr, process::ExitCode, sync::Arc, time::Duration};

use anyhow::Context;
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use self::workers::{Simulated, Tasks};
use super::{
    load::{Terminal, any_succeeded},
    serve::things_to_try,
    status,
};
use crate::{
    config::{Config, Endpoint, Group, Key, ProviderConfig, Scaling, values},
    gateway::{Gateway, Server},
    load::{
        Arrivals, Pace, Plan, Run,
        target::{Destination, RequestOptions, Target},
        workload::{Lengths, Prompts, Workload},
    },
    protocol::{ids::WorkerId, secret::Secret, status::EndpointStatus},
    store::Store,
};

/// The endpoint's name, and its key.
const DEMO: &str = "demo";
/// Name, speed, and dollars per hour.
const WORKERS: [(&str, f64, f64); 3] = [
    ("fast", 2.0, 2.50),
    ("medium", 1.0, 0.80),
    ("slow", 0.6, 0.35),
];
/// Clients and seconds: fewer than those three have slots, and then twice as many.
const STAGES: [(u32, u64); 2] = [(24, 3), (96, 8)];
const IDLE_AFTER: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// The gateway's address
    #[arg(long, default_value = "127.0.0.1:8080", value_name = "ADDRESS", value_parser = values::address)]
    listen: SocketAddr,
    /// The address for the dashboard, /metrics and `usher status`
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
    let (key, join_token) = (
        DEMO.parse::<Secret>().map_err(anyhow::Error::msg)?,
        Secret::from_random("", rand::random()),
    );
    let config = Config {
        listen: args.listen,
        admin_listen: args.admin_listen,
        admin_token: args.admin_token.as_ref().map(Secret::digest),
        keys: vec![Key::unlimited(DEMO.into(), key.digest())],
        endpoints: vec![Endpoint {
            join_token: Some(join_token.digest()),
            scaling: scaling(),
            ..Endpoint::new(DEMO.into())
        }],
        ..Config::default()
    };
    let server = Server::bind(
        config,
        Store::in_memory().await?,
        Box::new(|_| Ok(Arc::new(Tasks::default()))),
    )
    .await?;
    let (url, admin_url, gateway) = (server.url(), server.admin_url(), server.gateway());
    tokio::spawn(server.run(CancellationToken::new()));
    say!(
        "A gateway is up at {url}, with its dashboard at {admin_url}. Three simulated workers are joining it."
    );

    let mut workers = JoinSet::new();
    for (name, speed, price) in WORKERS {
        // The sidecars are on loopback, so clients from elsewhere, or outside a container, need the relay.
        let relay = !args.listen.ip().is_loopback();
        let worker = Simulated {
            name: WorkerId::lossy(name),
            speed,
            price,
            startup: Duration::ZERO,
            relay,
        };
        workers.spawn(worker.run(url.clone(), join_token.clone(), CancellationToken::new()));
    }
    let all_ready = |pool: &EndpointStatus| {
        pool.workers
            .iter()
            .filter(|w| w.condition.is_ready())
            .count()
            == WORKERS.len()
    };
    tokio::select! {
        ready = until(&gateway, all_ready) => {
            ready.with_context(|| format!("the workers did not get ready\n{}", status::render(&gateway.status())))?;
        }
        Some(ended) = workers.join_next() => ended??,
    }

    say!(
        "Measuring the pool with 24 clients, and then with 96, for which usher has to start more workers."
    );
    say!("Each request gets a signed ticket from /route/ and streams from its worker.\n");
    let destination = Destination::Gateway {
        url: url.clone(),
        endpoint: DEMO.into(),
        api_key: key,
    };
    let prompts = Prompts::MadeUp {
        lengths: Lengths::Fixed(64),
        prefixes: 0,
        prefix_tokens: 0,
    };
    let (plan, terminal) = (
        Arc::new(Plan::new(Workload::new(prompts, None), 0)),
        Arc::new(Terminal::new()),
    );
    let sender = Arc::new(Target::prepare(destination, RequestOptions::default()).await?);
    let paces = STAGES.map(|(clients, seconds)| Pace {
        arrivals: Arrivals::CLOSED,
        concurrency: Some(clients),
        requests: None,
        duration: Some(Duration::from_secs(seconds)),
    });
    let stages = Run {
        plan,
        sender,
        observer: terminal.clone(),
        label: String::new(),
        stop: stop.clone(),
    }
    .stages(&paces, 0)
    .await;
    terminal.finish()?;
    any_succeeded(&stages)?;
    // The last reports are a few milliseconds behind the last tokens.
    sleep(Duration::from_millis(100)).await;
    say!(
        "The pool has grown, and the gateway has learned each worker's speed:\n{}\n",
        status::render(&gateway.status())
    );

    let has_shrunk = |pool: &EndpointStatus| {
        pool.scaling
            .iter()
            .all(|scaling| scaling.launches.is_empty())
    };
    if let Some(shrunk) = stop.run_until_cancelled(until(&gateway, has_shrunk)).await {
        shrunk.context("the pool did not shrink")?;
        say!(
            "After {IDLE_AFTER:?} without a request, it has shrunk again:\n{}\n",
            status::render(&gateway.status())
        );
    }

    if !args.exit && !stop.is_cancelled() {
        say!(
            "{}\nStill serving. Ctrl-C stops it.",
            things_to_try(&url, &admin_url, DEMO, DEMO)
        );
        stop.cancelled().await;
    }
    Ok(ExitCode::SUCCESS)
}

fn scaling() -> Scaling {
    let group = Group {
        price: 1.20,
        speed: 1.5,
        ..Group::new("extra".into(), ProviderConfig::Process, 4)
    };
    let target_queue_time = Duration::from_millis(500);
    Scaling {
        target_queue_time,
        idle_after: IDLE_AFTER,
        groups: vec![group],
        ..Scaling::default()
    }
}

async fn until(
    gateway: &Gateway,
    holds: impl Fn(&EndpointStatus) -> bool,
) -> Result<(), tokio::time::error::Elapsed> {
    let waiting = async {
        while !gateway.status().endpoints.iter().all(&holds) {
            sleep(Duration::from_millis(20)).await;
        }
    };
    timeout(Duration::from_secs(30), waiting).await
}

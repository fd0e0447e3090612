//! `usher demo`: a gateway, its workers and a load test in one process. The engines are simulated,
//! each worker is a task, and the database is in memory. The gateway and the sidecars run their
//! production code.
//!
//! Three workers join. A load test then overloads them, so that the scaler (the gateway's
//! autoscaler) starts more. After the test, the demo waits until the scaler has stopped those
//! again.

mod workers;

use std::{net::SocketAddr, process::ExitCode, sync::Arc, time::Duration};

use anyhow::Context;
use tokio::{
    task::JoinSet,
    time::{error::Elapsed, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use self::workers::{SimulatedWorker, TaskProvider};
use super::{
    examples::example_commands,
    load::{TerminalObserver, ensure_any_succeeded},
    secret_parser::secret_parser,
    status::render_status,
};
use crate::{
    config::{Config, EndpointConfig, Group, KeyConfig, ProviderConfig, ScalingConfig, values},
    gateway::{Gateway, Server},
    load::{
        ArrivalPattern, LoadPlan, Runner, StageSpec,
        target::{Destination, LoadTarget, RequestOptions},
        workload::{Lengths, Prompts, Workload},
    },
    protocol::{base_url::BaseUrl, ids::WorkerId, secret::Secret, status::EndpointStatus},
    store::Store,
};

const ENDPOINT_NAME: &str = "demo";
/// Both the name and the secret of the demo's only API key.
const API_KEY: &str = "demo";

/// The name, the speed (as a multiple of `Hardware::REFERENCE`'s) and the dollars per hour of each
/// worker that is there from the start.
const INITIAL_WORKERS: [(&str, f64, f64); 3] = [
    ("fast", 2.0, 2.50),
    ("medium", 1.0, 0.80),
    ("slow", 0.6, 0.35),
];
/// The most workers that the scaler may add.
const MAX_EXTRA_WORKERS: u32 = 4;
/// The load test's two stages, each as (concurrent clients, seconds). The three initial workers
/// have 16 slots each, 48 in all, so the first stage fits, and the second needs twice as many.
const LOAD_STAGES: [(u32, u64); 2] = [(24, 3), (96, 8)];
const PROMPT_TOKENS: u32 = 64;
/// The scaler stops its workers after this long without a request. It is short enough to watch.
const IDLE_AFTER: Duration = Duration::from_secs(2);
/// Enough time for the workers' last reports, which are a few milliseconds behind the last tokens.
const LAST_REPORTS_WAIT: Duration = Duration::from_millis(100);
/// How often, and for how long, the demo checks whether the pool has reached a state.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
const POLL_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    /// The gateway's address
    #[arg(
        long,
        default_value = "127.0.0.1:8080",
        value_name = "ADDRESS",
        value_parser = values::address
    )]
    listen: SocketAddr,
    /// The address for the dashboard, /metrics and `usher status`
    #[arg(
        long,
        default_value = "127.0.0.1:8081",
        value_name = "ADDRESS",
        value_parser = values::address
    )]
    admin_listen: SocketAddr,
    /// The token that the admin address requires; needed unless that address is on loopback
    #[arg(
        long,
        env = "USHER_ADMIN_TOKEN",
        hide_env_values = true,
        value_name = "TOKEN",
        value_parser = secret_parser::<Secret>()
    )]
    admin_token: Option<Secret>,
    /// Quit once the load test is over and the pool has shrunk again
    #[arg(long)]
    exit: bool,
}

pub async fn run(args: Args, stop: CancellationToken) -> anyhow::Result<ExitCode> {
    let api_key: Secret = API_KEY.parse().map_err(anyhow::Error::msg)?;
    let join_token = Secret::from_random("", rand::random());
    let invitation = None;
    let server = Server::start(
        config(&args, &api_key, &join_token),
        Store::in_memory().await?,
        Box::new(|_| Ok(Arc::new(TaskProvider::default()))),
        invitation,
        &stop,
    )
    .await?;
    let url = server.url();
    let admin_url = server.admin_url();
    let gateway = server.gateway();
    tokio::spawn(server.run(CancellationToken::new()));
    print_line!(
        "A gateway is up at {url}, with its dashboard at {admin_url}. \
         Three simulated workers are joining it."
    );

    let mut workers = spawn_initial_workers(&args, &url, &join_token);
    tokio::select! {
        ready = wait_until(&gateway, initial_workers_are_ready) => {
            ready.with_context(|| {
                format!("the workers did not get ready\n{}", render_status(&gateway.status()))
            })?;
        }
        Some(ended) = workers.join_next() => ended??,
    }

    run_load_test(&url, api_key, &stop).await?;
    sleep(LAST_REPORTS_WAIT).await;
    print_line!(
        "The pool has grown, and the gateway has learned each worker's speed:\n{}\n",
        render_status(&gateway.status())
    );

    if let Some(shrunk) = stop
        .run_until_cancelled(wait_until(&gateway, has_no_launches))
        .await
    {
        shrunk.context("the pool did not shrink")?;
        print_line!(
            "After {IDLE_AFTER:?} without a request, it has shrunk again:\n{}\n",
            render_status(&gateway.status())
        );
    }

    if !args.exit && !stop.is_cancelled() {
        let examples = example_commands(&url, &admin_url, ENDPOINT_NAME, API_KEY);
        print_line!("{examples}\nStill serving. Ctrl-C stops it.");
        stop.cancelled().await;
    }
    Ok(ExitCode::SUCCESS)
}

fn config(args: &Args, api_key: &Secret, join_token: &Secret) -> Config {
    // A group is a kind of worker that the scaler may start, and a provider starts it. This group
    // names the process provider, but `run` gives the gateway a `TaskProvider` for it.
    let group = Group {
        price: 1.20,
        speed: 1.5,
        ..Group::new("extra".into(), ProviderConfig::Process, MAX_EXTRA_WORKERS)
    };
    let scaling = ScalingConfig {
        target_queue_time: Duration::from_millis(500),
        idle_after: IDLE_AFTER,
        groups: vec![group],
        ..ScalingConfig::default()
    };
    Config {
        listen: args.listen,
        admin_listen: args.admin_listen,
        admin_token: args.admin_token.as_ref().map(Secret::digest),
        keys: vec![KeyConfig::unlimited(API_KEY.into(), api_key.digest())],
        endpoints: vec![EndpointConfig {
            join_token: Some(join_token.digest()),
            scaling,
            ..EndpointConfig::new(ENDPOINT_NAME.into())
        }],
        ..Config::default()
    }
}

/// Starts the initial workers, which run until the returned set is dropped.
fn spawn_initial_workers(
    args: &Args,
    gateway: &BaseUrl,
    join_token: &Secret,
) -> JoinSet<anyhow::Result<()>> {
    // Off loopback, clients may be on other machines or outside a container, and unable to reach
    // the sidecars' random ports. The gateway then passes their requests on.
    let relay = !args.listen.ip().is_loopback();
    let mut tasks = JoinSet::new();
    for (name, speed, price) in INITIAL_WORKERS {
        let worker = SimulatedWorker {
            name: WorkerId::sanitized(name),
            speed,
            price,
            startup: Duration::ZERO,
            relay,
        };
        tasks.spawn(worker.run(
            gateway.clone(),
            join_token.clone(),
            CancellationToken::new(),
        ));
    }
    tasks
}

async fn run_load_test(
    gateway: &BaseUrl,
    api_key: Secret,
    stop: &CancellationToken,
) -> anyhow::Result<()> {
    print_line!(
        "Measuring the pool with 24 clients, and then with 96, \
         for which usher has to start more workers."
    );
    print_line!("Each request gets a signed ticket from /route/ and streams from its worker.\n");
    let destination = Destination::Gateway {
        url: gateway.clone(),
        endpoint: ENDPOINT_NAME.into(),
        api_key,
    };
    let prompts = Prompts::Synthetic {
        lengths: Lengths::Fixed(PROMPT_TOKENS),
        prefixes: 0,
        prefix_tokens: 0,
    };
    let specs = LOAD_STAGES.map(|(clients, seconds)| StageSpec {
        arrivals: ArrivalPattern::CLOSED,
        concurrency: Some(clients),
        requests: None,
        duration: Some(Duration::from_secs(seconds)),
    });
    let seed = 0;
    let terminal = Arc::new(TerminalObserver::new());
    let runner = Runner {
        plan: Arc::new(LoadPlan::new(Workload::new(prompts, None), seed)),
        sender: Arc::new(LoadTarget::prepare(destination, RequestOptions::default()).await?),
        observer: terminal.clone(),
        label: String::new(),
        stop: stop.clone(),
    };
    let run_index = 0;
    let stages = runner.run_stages(&specs, run_index).await;
    terminal.finish()?;
    ensure_any_succeeded(&stages)
}

fn initial_workers_are_ready(endpoint: &EndpointStatus) -> bool {
    let ready = endpoint
        .workers
        .iter()
        .filter(|worker| worker.condition.is_ready());
    ready.count() == INITIAL_WORKERS.len()
}

/// Returns whether the scaler has stopped all its launches, which are the workers that it started.
fn has_no_launches(endpoint: &EndpointStatus) -> bool {
    endpoint
        .scaling
        .as_ref()
        .is_none_or(|scaling| scaling.launches.is_empty())
}

/// Waits until `condition` holds for the demo's endpoint, or for at most [`POLL_TIMEOUT`].
async fn wait_until(
    gateway: &Gateway,
    condition: impl Fn(&EndpointStatus) -> bool,
) -> Result<(), Elapsed> {
    let polling = async {
        while !gateway.status().endpoints.iter().all(&condition) {
            sleep(POLL_INTERVAL).await;
        }
    };
    timeout(POLL_TIMEOUT, polling).await
}

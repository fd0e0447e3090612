//! Measures the gateway's CPU time for a call to `/route/` and for its workers' reports. The
//! baselines are a bare axum JSON handler, with and without one signature.
//!
//! Run it with `cargo bench --bench route`, on Linux. Each server is a process of its own, and they
//! take turns under the same load. Set `USHER` to measure another binary than the one that Cargo
//! builds here, which has the tests' features and so a slower tokio clock.
//!
//! With `--adapters`, the workers list adapters, and the calls ask for each of them in turn. The
//! run fails if a ticket leads to a worker that lacks its adapter. This compares 10,000 workers and
//! 100 adapters with 10 workers, in about seven minutes:
//!
//! ```sh
//! cargo build --release
//! USHER=target/release/usher cargo bench --bench route -- --adapters 100
//! ```
//!
//! This checks in a minute that the benchmark works, without an optimised build. Its figures mean
//! little: unoptimised callers and sidecars are too slow to keep a gateway busy.
//!
//! ```sh
//! cargo test --bench route -- --bench --adapters 100 --workers 50 --rounds 1
//! ```
#![allow(clippy::unwrap_used)]

mod adapters;
mod baseline;
mod process;
mod sidecars;

use std::{
    net::{SocketAddr, TcpListener},
    num::NonZeroUsize,
    sync::atomic::Ordering,
    time::{Duration, Instant},
};

use bytes::Bytes;
use clap::{Parser, value_parser};
use futures_util::future::join_all;
use hdrhistogram::Histogram;
use reqwest::Client;
use serde::Deserialize;
use serde_json::json;
use tokio::{task::JoinSet, time::sleep};

use self::{process::ServerProcess, sidecars::Activity};

/// Connections that call `/route/` at once.
const CONNECTIONS: usize = 16;
/// The time of calls before a measurement, and of rest after it. It is longer than the 1 s
/// `ticket_hold` that `process.rs` sets, so that the slots held for unused tickets are freed as
/// fast as they are taken by the time the measurement starts.
const WARM_UP: Duration = Duration::from_millis(1500);
/// The usual length of a measurement.
const MEASUREMENT: Duration = Duration::from_secs(3);
/// A gateway checks this often that it can still reach each sidecar (`SLOW_INTERVAL` in
/// `src/gateway/workers/reachability.rs`). From `LARGE_POOL` workers on, those checks take
/// noticeable CPU time, so a measurement lasts a whole interval.
const REACHABILITY_INTERVAL: Duration = Duration::from_secs(15);
const LARGE_POOL: usize = 2000;

/// A server to measure.
#[derive(Clone, Copy)]
enum Subject {
    Baseline {
        signer: &'static str,
    },
    Usher {
        workers: usize,
        activity: Activity,
        adapter_count: usize,
    },
}

#[derive(Parser)]
struct Options {
    /// Compare pools that have this many adapters with pools that have none.
    #[arg(long)]
    adapters: Option<NonZeroUsize>,
    /// The number of workers in the large pools of `--adapters`.
    #[arg(long, default_value_t = 10_000, requires = "adapters", value_parser = value_parser!(u16).range(10..))]
    workers: u16,
    /// Measure every server this many times. The table shows the medians.
    #[arg(long, default_value = "3")]
    rounds: NonZeroUsize,
    /// Cargo passes this flag.
    #[arg(long, hide = true)]
    bench: bool,
}

/// The servers to measure, and how to compare them.
struct Table {
    rows: Vec<(String, Subject)>,
    /// The "÷" columns: each one's title, and the index of the row that it divides by.
    divisors: Vec<(&'static str, usize)>,
}

impl Table {
    /// Compares pools of several sizes with the baselines.
    fn of_pool_sizes() -> Self {
        let baseline = |signer| Subject::Baseline { signer };
        let usher = |workers, activity| Subject::Usher {
            workers,
            activity,
            adapter_count: 0,
        };
        let rows = [
            ("bare axum", baseline("nothing")),
            (
                "bare axum + one signature by ed25519-dalek",
                baseline("dalek"),
            ),
            (
                "bare axum + one signature by AWS-LC, as usher's",
                baseline("aws-lc"),
            ),
            ("usher, 10 workers", usher(10, Activity::Idle)),
            ("usher, 1,000 workers", usher(1000, Activity::Idle)),
            ("usher, 1,000 busy workers", usher(1000, Activity::Busy)),
            ("usher, 10,000 workers", usher(10_000, Activity::Idle)),
            // With 10,000 reporting workers, the cost of a call is the difference of two large
            // figures. Silent workers leave the calls nearly alone.
            (
                "usher, 10,000 silent workers",
                usher(10_000, Activity::Silent),
            ),
        ];
        Self {
            rows: rows.map(|(name, subject)| (name.into(), subject)).into(),
            divisors: vec![
                ("axum and dalek", 1),
                ("axum and AWS-LC", 2),
                ("10 workers", 3),
            ],
        }
    }

    /// Compares large pools that have adapters with a pool of ten, with and without them.
    fn of_adapters(adapter_count: usize, large_pool: usize) -> Self {
        let row = |workers, activity, adapter_count| {
            let silent = if activity == Activity::Silent {
                " silent"
            } else {
                ""
            };
            let name = format!("usher, {workers}{silent} workers, {adapter_count} adapters");
            (
                name,
                Subject::Usher {
                    workers,
                    activity,
                    adapter_count,
                },
            )
        };
        Self {
            rows: vec![
                row(10, Activity::Idle, 0),
                row(10, Activity::Idle, adapter_count),
                row(large_pool, Activity::Idle, adapter_count),
                row(large_pool, Activity::Silent, adapter_count),
            ],
            divisors: vec![("10 workers", 0), ("10 workers with adapters", 1)],
        }
    }
}

/// The result of measuring one server once.
struct Figures {
    /// The server's CPU microseconds for each call, including the reports that it took meanwhile.
    gross_micros: f64,
    /// The server's CPU microseconds for each call, without the reports.
    net_micros: f64,
    calls_per_second: f64,
    p99_millis: f64,
    /// The server's load while nobody calls `/route/`.
    idle: ServerLoad,
    /// The server's resident memory before the first call.
    idle_megabytes: f64,
}

/// What a server did during some time, on average.
struct ServerLoad {
    /// CPU seconds for each second.
    cores: f64,
    reports_per_second: f64,
}

#[tokio::main]
async fn main() {
    let arguments: Vec<String> = std::env::args().collect();
    if let [_, mode, address, signer] = &arguments[..]
        && mode == "baseline"
    {
        return baseline::serve(address.parse().unwrap(), signer).await;
    }
    // `cargo test --all-targets` runs this program too, unoptimised and without `--bench`.
    if !arguments.iter().any(|argument| argument == "--bench") {
        return;
    }

    let options = Options::parse();
    let table = match options.adapters {
        Some(count) => Table::of_adapters(count.get(), options.workers.into()),
        None => Table::of_pool_sizes(),
    };
    let mut rounds = Vec::new();
    for _ in 0..options.rounds.get() {
        let mut round = Vec::new();
        for (name, subject) in &table.rows {
            let figures = measure(*subject).await;
            eprintln!("{name}: {:.1} µs, less reports", figures.net_micros);
            round.push(figures);
        }
        rounds.push(round);
    }
    print_table(&table, &rounds);
}

/// Prints a Markdown table. Each round has the figures of every subject.
///
/// "CPU a call" is `gross_micros`, and "less reports" is `net_micros`. The last three columns
/// describe the server while nobody calls `/route/`.
fn print_table(table: &Table, rounds: &[Vec<Figures>]) {
    println!(
        "Medians of {} rounds, {CONNECTIONS} connections.\n",
        rounds.len()
    );
    let ratio_titles: Vec<_> = table
        .divisors
        .iter()
        .map(|(title, _)| format!("÷ {title}"))
        .collect();
    let header = format!(
        "| server | CPU a call | less reports | {} | calls a second | p99 | reports a second \
         | their cores | memory |",
        ratio_titles.join(" | ")
    );
    println!("{header}");
    println!("|{}", " --- |".repeat(header.matches(" |").count()));
    let median = |figure: &dyn Fn(&[Figures]) -> f64| {
        let mut values: Vec<f64> = rounds.iter().map(|round| figure(round)).collect();
        values.sort_by(f64::total_cmp);
        values[values.len() / 2]
    };
    for (row, (name, _)) in table.rows.iter().enumerate() {
        // Ratios are taken within a round, since the speed of a shared machine drifts.
        let ratio_to =
            |other: usize| median(&|round| round[row].net_micros / round[other].net_micros);
        let ratios: Vec<_> = table
            .divisors
            .iter()
            .map(|&(_, other)| format!("{:.2}", ratio_to(other)))
            .collect();
        println!(
            "| {name} | {:.1} µs | {:.1} µs | {} | {:.0} | {:.1} ms | {:.0} | {:.2} | {:.0} MB |",
            median(&|round| round[row].gross_micros),
            median(&|round| round[row].net_micros),
            ratios.join(" | "),
            median(&|round| round[row].calls_per_second),
            median(&|round| round[row].p99_millis),
            median(&|round| round[row].idle.reports_per_second),
            median(&|round| round[row].idle.cores),
            median(&|round| round[row].idle_megabytes),
        );
    }
}

/// Starts a server, and measures it while idle, under calls, and idle again.
async fn measure(subject: Subject) -> Figures {
    let folder = tempfile::tempdir().unwrap();
    let address = free_address();
    let adapter_count = match subject {
        Subject::Baseline { .. } => 0,
        Subject::Usher { adapter_count, .. } => adapter_count,
    };
    let server = match subject {
        Subject::Baseline { signer } => ServerProcess::baseline(address, signer, folder.path()),
        Subject::Usher { .. } => ServerProcess::usher(address, adapter_count > 0, folder.path()),
    };
    while tokio::net::TcpStream::connect(address).await.is_err() {
        sleep(Duration::from_millis(10)).await;
    }
    let mut duration = MEASUREMENT;
    let mut fake_sidecars = JoinSet::new();
    if let Subject::Usher {
        workers, activity, ..
    } = subject
    {
        if workers >= LARGE_POOL {
            duration = REACHABILITY_INTERVAL;
        }
        fake_sidecars = sidecars::join(address, workers, activity, adapter_count).await;
        sleep(MEASUREMENT).await;
    }

    // The idle load is measured before and after the calls, since the machine's speed drifts.
    let ((), idle_before) = load_during(&server, sleep(duration)).await;
    let idle_megabytes = server.resident_megabytes();
    call_route_for(address, adapter_count, WARM_UP).await;
    let calls = call_route_for(address, adapter_count, duration);
    let (latencies, under_calls) = load_during(&server, calls).await;
    sleep(WARM_UP).await;
    let ((), idle_after) = load_during(&server, sleep(duration)).await;
    assert!(
        fake_sidecars.try_join_next().is_none(),
        "a stand-in's report has failed"
    );

    let idle = ServerLoad {
        cores: idle_before.cores.midpoint(idle_after.cores),
        reports_per_second: idle_before
            .reports_per_second
            .midpoint(idle_after.reports_per_second),
    };
    // Under the calls, the gateway may get through fewer reports than when idle. Only the cost of
    // the reports that it did take is subtracted.
    let share_of_reports = if idle.reports_per_second > 0.0 {
        (under_calls.reports_per_second / idle.reports_per_second).min(1.0)
    } else {
        1.0
    };
    let cores_for_calls = under_calls.cores - share_of_reports * idle.cores;
    let calls_per_second = latencies.len() as f64 / duration.as_secs_f64();
    Figures {
        gross_micros: under_calls.cores * 1e6 / calls_per_second,
        net_micros: cores_for_calls * 1e6 / calls_per_second,
        calls_per_second,
        p99_millis: latencies.value_at_quantile(0.99) as f64 / 1e3,
        idle,
        idle_megabytes,
    }
}

/// Runs `future`, and returns its output with the server's load meanwhile.
async fn load_during<T>(
    server: &ServerProcess,
    future: impl Future<Output = T>,
) -> (T, ServerLoad) {
    sidecars::REPORTS_SENT.store(0, Ordering::Relaxed);
    let began = Instant::now();
    let cpu_before = server.cpu_seconds();
    let output = future.await;
    let seconds = began.elapsed().as_secs_f64();
    let reports = sidecars::REPORTS_SENT.load(Ordering::Relaxed);
    let load = ServerLoad {
        cores: (server.cpu_seconds() - cpu_before) / seconds,
        reports_per_second: reports as f64 / seconds,
    };
    (output, load)
}

/// Calls `/route/` as fast as it answers, and returns the latencies in microseconds. The calls have
/// a thread of their own, so that they do not queue behind the fake sidecars.
async fn call_route_for(
    server: SocketAddr,
    adapter_count: usize,
    duration: Duration,
) -> Histogram<u64> {
    let calls = move || {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        runtime.block_on(call_on_all_connections(server, adapter_count, duration))
    };
    tokio::task::spawn_blocking(calls).await.unwrap()
}

async fn call_on_all_connections(
    server: SocketAddr,
    adapter_count: usize,
    duration: Duration,
) -> Histogram<u64> {
    let client = Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .build()
        .unwrap();
    let url = reqwest::Url::parse(&format!("http://{server}/route/")).unwrap();
    let end = Instant::now() + duration;
    let bodies = route_bodies(adapter_count);
    let call_until_end = async |connection: usize| {
        let mut latencies = Histogram::<u64>::new(3).unwrap();
        // The connections start at different adapters, so that they do not ask for one together.
        let mut next_body = connection * bodies.len() / CONNECTIONS;
        loop {
            let (adapter, body) = &bodies[next_body % bodies.len()];
            next_body += 1;
            let began = Instant::now();
            if began >= end {
                return latencies;
            }
            let request = client
                .post(url.clone())
                .header("content-type", "application/json")
                .body(body.clone());
            let reply = request.send().await.unwrap();
            let ticket = reply.error_for_status().unwrap().bytes().await.unwrap();
            latencies
                .record(began.elapsed().as_micros() as u64)
                .unwrap();
            if let Some(adapter) = *adapter {
                assert_leads_to_adapter(&ticket, adapter);
            }
        }
    };
    let latencies = join_all((0..CONNECTIONS).map(call_until_end)).await;
    latencies.into_iter().sum()
}

/// Returns the bodies that the callers send in turn, each with the adapter that it asks for.
fn route_bodies(adapter_count: usize) -> Vec<(Option<usize>, Bytes)> {
    let plain = json!({"endpoint": "llm", "api_key": "key", "cost": 256});
    if adapter_count == 0 {
        return vec![(None, plain.to_string().into())];
    }
    let asking_for = |adapter| {
        let mut body = plain.clone();
        body["model"] = adapters::name(adapter).into();
        (Some(adapter), body.to_string().into())
    };
    (0..adapter_count).map(asking_for).collect()
}

fn assert_leads_to_adapter(ticket: &[u8], adapter: usize) {
    #[derive(Deserialize)]
    struct Ticket<'a> {
        url: &'a str,
    }
    let Ticket { url } = serde_json::from_slice(ticket).unwrap();
    assert!(
        adapters::is_on_worker(adapter, sidecars::worker_at(url)),
        "a ticket for adapter {adapter} leads to {url}, which lacks it"
    );
}

fn free_address() -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.local_addr().unwrap()
}

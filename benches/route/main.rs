//! Measures the gateway's CPU time for a call to `/route/` and for its workers' reports. The
//! baselines are a bare axum JSON handler, with and without one signature.
//!
//! Run it with `cargo bench --bench route`, on Linux. Each server is a process of its own, and they
//! take turns under the same load. Set `USHER` to measure another binary than the one that Cargo
//! builds here, which has the tests' features and so a slower tokio clock.
#![allow(clippy::unwrap_used)]

mod baseline;
mod process;
mod sidecars;

use std::{
    net::{SocketAddr, TcpListener},
    sync::atomic::Ordering,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use hdrhistogram::Histogram;
use reqwest::Client;
use tokio::{task::JoinSet, time::sleep};

use self::{process::ServerProcess, sidecars::Activity};

/// Every server is measured this many times, and the table shows the medians.
const ROUNDS: usize = 3;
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
    Baseline { signer: &'static str },
    Usher { workers: usize, activity: Activity },
}

const fn baseline(signer: &'static str) -> Subject {
    Subject::Baseline { signer }
}

const fn usher(workers: usize, activity: Activity) -> Subject {
    Subject::Usher { workers, activity }
}

/// The rows of the table.
const SUBJECTS: [(&str, Subject); 8] = [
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
    // With 10,000 reporting workers, the cost of a call is the difference of two large figures.
    // Silent workers leave the calls nearly alone.
    (
        "usher, 10,000 silent workers",
        usher(10_000, Activity::Silent),
    ),
];
// The indexes in `SUBJECTS` of the three rows that the table's "÷" columns divide by.
const DALEK_ROW: usize = 1;
const AWS_LC_ROW: usize = 2;
const TEN_WORKERS_ROW: usize = 3;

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

    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let mut round = Vec::new();
        for (name, subject) in SUBJECTS {
            let figures = measure(subject).await;
            eprintln!("{name}: {:.1} µs, less reports", figures.net_micros);
            round.push(figures);
        }
        rounds.push(round);
    }
    print_table(&rounds);
}

/// Prints a Markdown table. Each round has the figures of every subject.
///
/// "CPU a call" is `gross_micros`, and "less reports" is `net_micros`. The last three columns
/// describe the server while nobody calls `/route/`.
fn print_table(rounds: &[Vec<Figures>]) {
    println!("Medians of {ROUNDS} rounds, {CONNECTIONS} connections.\n");
    println!(
        "| server | CPU a call | less reports | ÷ axum and dalek | ÷ axum and AWS-LC \
         | ÷ 10 workers | calls a second | p99 | reports a second | their cores | memory |"
    );
    println!("| --- | --- | --- | --- | --- | --- | --- | --- | --- | --- | --- |");
    let median = |figure: &dyn Fn(&[Figures]) -> f64| {
        let mut values: Vec<f64> = rounds.iter().map(|round| figure(round)).collect();
        values.sort_by(f64::total_cmp);
        values[ROUNDS / 2]
    };
    for (row, (name, _)) in SUBJECTS.iter().enumerate() {
        // Ratios are taken within a round, since the speed of a shared machine drifts.
        let ratio_to =
            |other: usize| median(&|round| round[row].net_micros / round[other].net_micros);
        println!(
            "| {name} | {:.1} µs | {:.1} µs | {:.2} | {:.2} | {:.2} | {:.0} | {:.1} ms | {:.0} \
             | {:.2} | {:.0} MB |",
            median(&|round| round[row].gross_micros),
            median(&|round| round[row].net_micros),
            ratio_to(DALEK_ROW),
            ratio_to(AWS_LC_ROW),
            ratio_to(TEN_WORKERS_ROW),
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
    let server = match subject {
        Subject::Baseline { signer } => ServerProcess::baseline(address, signer, folder.path()),
        Subject::Usher { .. } => ServerProcess::usher(address, folder.path()),
    };
    while tokio::net::TcpStream::connect(address).await.is_err() {
        sleep(Duration::from_millis(10)).await;
    }
    let mut duration = MEASUREMENT;
    let mut fake_sidecars = JoinSet::new();
    if let Subject::Usher { workers, activity } = subject {
        if workers >= LARGE_POOL {
            duration = REACHABILITY_INTERVAL;
        }
        fake_sidecars = sidecars::join(address, workers, activity).await;
        sleep(MEASUREMENT).await;
    }

    // The idle load is measured before and after the calls, since the machine's speed drifts.
    let ((), idle_before) = load_during(&server, sleep(duration)).await;
    let idle_megabytes = server.resident_megabytes();
    call_route_for(address, WARM_UP).await;
    let (latencies, under_calls) = load_during(&server, call_route_for(address, duration)).await;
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
async fn call_route_for(server: SocketAddr, duration: Duration) -> Histogram<u64> {
    let calls = move || {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        runtime.block_on(call_on_all_connections(server, duration))
    };
    tokio::task::spawn_blocking(calls).await.unwrap()
}

async fn call_on_all_connections(server: SocketAddr, duration: Duration) -> Histogram<u64> {
    let client = Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .build()
        .unwrap();
    let url = reqwest::Url::parse(&format!("http://{server}/route/")).unwrap();
    let end = Instant::now() + duration;
    let call_until_end = async |_| {
        let mut latencies = Histogram::<u64>::new(3).unwrap();
        loop {
            let began = Instant::now();
            if began >= end {
                return latencies;
            }
            let request = client
                .post(url.clone())
                .header("content-type", "application/json")
                .body(r#"{"endpoint":"llm","api_key":"key","cost":256}"#);
            let reply = request.send().await.unwrap();
            reply.error_for_status().unwrap().bytes().await.unwrap();
            latencies
                .record(began.elapsed().as_micros() as u64)
                .unwrap();
        }
    };
    let latencies = join_all((0..CONNECTIONS).map(call_until_end)).await;
    latencies.into_iter().sum()
}

fn free_address() -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.local_addr().unwrap()
}

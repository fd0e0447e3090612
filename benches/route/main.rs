//! What `/route/` and workers' reports cost the gateway, beside a bare axum JSON handler with and without one signature.
//!
//! `cargo bench --bench route`, on Linux. Each server is a process of its own, and they take turns under the same load.
//! `USHER` names another binary. Cargo builds this one with the tests' features, which make tokio's clock slower.
#![allow(clippy::unwrap_used)]

mod sidecars;

use std::{
    fs::File,
    net::{SocketAddr, TcpListener},
    path::Path,
    process::{Child, Command},
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use aws_lc_rs::signature::Ed25519KeyPair;
use axum::{Json, Router, routing::post, serve::ListenerExt};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use ed25519_dalek::{Signer, SigningKey};
use futures_util::future::join_all;
use hdrhistogram::Histogram;
use reqwest::Client;
use serde::{Deserialize, Serialize};
use sidecars::Manner;
use tokio::{task::JoinSet, time::sleep};

const ROUNDS: usize = 3;
const CONNECTIONS: usize = 16;
/// Longer than a reservation, so that tickets lapse as fast as they are issued while the clock runs.
const WARM_UP: Duration = Duration::from_millis(1500);
const MEASURED: Duration = Duration::from_secs(3);
/// A gateway calls each worker this often. In a large pool that weighs, so a whole period is measured.
const HELLO_PERIOD: Duration = Duration::from_secs(15);

#[derive(Clone, Copy)]
enum Subject {
    Bare { signs_with: &'static str },
    Usher { workers: usize, manner: Manner },
}

type Sign = Arc<dyn Fn(&[u8]) -> [u8; 64] + Send + Sync>;

struct Figures {
    /// With what the reports take meanwhile, and without.
    cpu_micros: f64,
    net_micros: f64,
    calls_a_second: f64,
    /// While nobody calls `/route/`.
    reports_a_second: f64,
    idle_cores: f64,
    p99_millis: f64,
    idle_megabytes: f64,
}

#[tokio::main]
async fn main() {
    let arguments: Vec<String> = std::env::args().collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [_, "baseline", address, signs_with] => {
            return baseline(address.parse().unwrap(), signs_with).await;
        }
        // `cargo test --all-targets` runs this too, unoptimised.
        _ if !arguments.iter().any(|argument| argument == "--bench") => return,
        _ => {}
    }
    let subjects = [
        (
            "bare axum",
            Subject::Bare {
                signs_with: "nothing",
            },
        ),
        (
            "bare axum + one signature by ed25519-dalek",
            Subject::Bare {
                signs_with: "dalek",
            },
        ),
        (
            "bare axum + one signature by AWS-LC, as usher's",
            Subject::Bare {
                signs_with: "aws-lc",
            },
        ),
        (
            "usher, 10 workers",
            Subject::Usher {
                workers: 10,
                manner: Manner::Idle,
            },
        ),
        (
            "usher, 1,000 workers",
            Subject::Usher {
                workers: 1000,
                manner: Manner::Idle,
            },
        ),
        (
            "usher, 1,000 busy workers",
            Subject::Usher {
                workers: 1000,
                manner: Manner::Busy,
            },
        ),
        (
            "usher, 10,000 workers",
            Subject::Usher {
                workers: 10_000,
                manner: Manner::Idle,
            },
        ),
        // The row above is a difference of two large figures. This one has the calls nearly alone.
        (
            "usher, 10,000 silent workers",
            Subject::Usher {
                workers: 10_000,
                manner: Manner::Silent,
            },
        ),
    ];
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let mut round = Vec::new();
        for (name, subject) in subjects {
            let figures = measure(subject).await;
            eprintln!("{name}: {:.1} µs, less reports", figures.net_micros);
            round.push(figures);
        }
        rounds.push(round);
    }
    println!("Medians of {ROUNDS} rounds, {CONNECTIONS} connections.\n");
    println!(
        "| server | CPU a call | less reports | ÷ axum and dalek | ÷ axum and AWS-LC | ÷ 10 workers | calls a second | p99 | reports a second | their cores | memory |"
    );
    println!("| --- | --- | --- | --- | --- | --- | --- | --- | --- | --- | --- |");
    for (index, (name, _)) in subjects.iter().enumerate() {
        let median = |figure: &dyn Fn(&[Figures]) -> f64| {
            let mut values: Vec<f64> = rounds.iter().map(|round| figure(round)).collect();
            values.sort_by(f64::total_cmp);
            values[ROUNDS / 2]
        };
        println!(
            "| {name} | {:.1} µs | {:.1} µs | {:.2} | {:.2} | {:.2} | {:.0} | {:.1} ms | {:.0} | {:.2} | {:.0} MB |",
            median(&|round| round[index].cpu_micros),
            median(&|round| round[index].net_micros),
            median(&|round| round[index].net_micros / round[1].net_micros),
            median(&|round| round[index].net_micros / round[2].net_micros),
            median(&|round| round[index].net_micros / round[3].net_micros),
            median(&|round| round[index].calls_a_second),
            median(&|round| round[index].p99_millis),
            median(&|round| round[index].reports_a_second),
            median(&|round| round[index].idle_cores),
            median(&|round| round[index].idle_megabytes),
        );
    }
}

async fn measure(subject: Subject) -> Figures {
    let (folder, address) = (tempfile::tempdir().unwrap(), free_address());
    let server = Server::start(subject, address, folder.path());
    while tokio::net::TcpStream::connect(address).await.is_err() {
        sleep(Duration::from_millis(10)).await;
    }
    let span = if let Subject::Usher {
        workers: 2000.., ..
    } = subject
    {
        HELLO_PERIOD
    } else {
        MEASURED
    };
    let mut stand_ins = JoinSet::new();
    if let Subject::Usher { workers, manner } = subject {
        stand_ins = sidecars::join(address, workers, manner).await;
        sleep(MEASURED).await;
    }
    let ((), before) = server.work_during(sleep(span)).await;
    let idle_megabytes = server.resident_megabytes();
    call_for(address, WARM_UP).await;
    let (latencies, called) = server.work_during(call_for(address, span)).await;
    // On both sides of the calls, since the speed of a shared machine drifts.
    sleep(WARM_UP).await;
    let ((), after) = server.work_during(sleep(span)).await;
    assert!(
        stand_ins.try_join_next().is_none(),
        "a stand-in's report has failed"
    );

    let idle_cores = before.cores.midpoint(after.cores);
    let reports_a_second = before.reports_a_second.midpoint(after.reports_a_second);
    // Reports that the calls have crowded out must not be taken off.
    let reports_kept = if reports_a_second > 0.0 {
        (called.reports_a_second / reports_a_second).min(1.0)
    } else {
        1.0
    };
    let calls_a_second = latencies.len() as f64 / span.as_secs_f64();
    Figures {
        cpu_micros: called.cores * 1e6 / calls_a_second,
        net_micros: (called.cores - reports_kept * idle_cores) * 1e6 / calls_a_second,
        calls_a_second,
        reports_a_second,
        idle_cores,
        p99_millis: latencies.value_at_quantile(0.99) as f64 / 1e3,
        idle_megabytes,
    }
}

/// On a thread of their own, so that the calls do not queue behind the stand-ins.
async fn call_for(gateway: SocketAddr, span: Duration) -> Histogram<u64> {
    let calls = move || {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        runtime.block_on(keep_calling(gateway, span))
    };
    tokio::task::spawn_blocking(calls).await.unwrap()
}

async fn keep_calling(gateway: SocketAddr, span: Duration) -> Histogram<u64> {
    let http = Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .build()
        .unwrap();
    let (url, end) = (
        reqwest::Url::parse(&format!("http://{gateway}/route/")).unwrap(),
        Instant::now() + span,
    );
    let connection = async |_| {
        let mut latencies = Histogram::<u64>::new(3).unwrap();
        while let Some(began) = Some(Instant::now()).filter(|now| *now < end) {
            let request = http
                .post(url.clone())
                .header("content-type", "application/json");
            let reply = request
                .body(r#"{"endpoint":"llm","api_key":"key","cost":256}"#)
                .send()
                .await
                .unwrap();
            reply.error_for_status().unwrap().bytes().await.unwrap();
            latencies
                .record(began.elapsed().as_micros() as u64)
                .unwrap();
        }
        latencies
    };
    join_all((0..CONNECTIONS).map(connection))
        .await
        .into_iter()
        .sum()
}

/// The least that any `/route/` has to do: read the question, and write an answer of the same size.
async fn baseline(address: SocketAddr, signs_with: &str) {
    #[derive(Deserialize)]
    struct Question {
        endpoint: String,
        cost: u32,
    }
    #[derive(Serialize)]
    struct Answer {
        url: &'static str,
        endpoint: String,
        cost: u32,
        signature: String,
    }
    let (dalek, aws_lc) = (
        SigningKey::from_bytes(&[1; 32]),
        Ed25519KeyPair::from_seed_unchecked(&[1; 32]).unwrap(),
    );
    let sign: Sign = match signs_with {
        "dalek" => Arc::new(move |message| dalek.sign(message).to_bytes()),
        "aws-lc" => Arc::new(move |message| aws_lc.sign(message).as_ref().try_into().unwrap()),
        _ => Arc::new(|_| [0; 64]),
    };
    let route = async move |Json(Question { endpoint, cost }): Json<Question>| {
        let mut signature = "x".repeat(320);
        URL_SAFE_NO_PAD.encode_string(sign(signature.as_bytes()), &mut signature);
        Json(Answer {
            url: "http://127.0.0.1:9001",
            endpoint,
            cost,
            signature,
        })
    };
    let listener = tokio::net::TcpListener::bind(address)
        .await
        .unwrap()
        .tap_io(|stream| stream.set_nodelay(true).unwrap());
    axum::serve(listener, Router::new().route("/route/", post(route)))
        .await
        .unwrap();
}

fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
}

struct Server(Child);

struct Work {
    cores: f64,
    reports_a_second: f64,
}

impl Server {
    /// usher runs as it ships: key check, `balanced`, metrics, and a log line for each call.
    fn start(subject: Subject, address: SocketAddr, folder: &Path) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        if let Subject::Bare { signs_with } = subject {
            command.args(["baseline", &address.to_string(), signs_with]);
        } else {
            let config = format!(
                "listen = '{address}'\nadmin_listen = '127.0.0.1:0'\n[[keys]]\nname = 'app'\nsecret = 'key'\n\
                 [[endpoints]]\nname = 'llm'\njoin_token = 'token'\nticket_hold = '1s'\nreport_timeout = '5m'"
            );
            std::fs::write(folder.join("usher.toml"), config).unwrap();
            let usher = std::env::var_os("USHER").unwrap_or(env!("CARGO_BIN_EXE_usher").into());
            command = Command::new(std::path::absolute(usher).unwrap());
            command.arg("serve");
        }
        Self(
            command
                .current_dir(folder)
                .stderr(File::create(folder.join("log")).unwrap())
                .spawn()
                .unwrap(),
        )
    }

    async fn work_during<T>(&self, activity: impl Future<Output = T>) -> (T, Work) {
        sidecars::REPORTS.store(0, Ordering::Relaxed);
        let (began, before) = (Instant::now(), self.cpu_seconds());
        let result = activity.await;
        let (seconds, reports) = (
            began.elapsed().as_secs_f64(),
            sidecars::REPORTS.load(Ordering::Relaxed) as f64,
        );
        (
            result,
            Work {
                cores: (self.cpu_seconds() - before) / seconds,
                reports_a_second: reports / seconds,
            },
        )
    }

    /// User and system time of all threads, which Linux counts in hundredths of a second.
    fn cpu_seconds(&self) -> f64 {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.0.id())).unwrap();
        let after_name = stat.rsplit(") ").next().unwrap();
        after_name
            .split(' ')
            .skip(11)
            .take(2)
            .map(|ticks| ticks.parse::<f64>().unwrap())
            .sum::<f64>()
            / 100.0
    }

    fn resident_megabytes(&self) -> f64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0.id())).unwrap();
        let line = status
            .lines()
            .find_map(|line| line.strip_prefix("VmRSS:"))
            .unwrap();
        line.trim().trim_end_matches(" kB").parse::<f64>().unwrap() * 1024.0 / 1e6
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

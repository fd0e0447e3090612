//! What `/route/` costs the gateway, beside a bare axum JSON handler with and without one signature.
//!
//! `cargo bench --bench route`, on Linux. Each server is a process of its own, and they take turns under the same load.
#![allow(clippy::unwrap_used)]

use std::{
    fs::File,
    net::{SocketAddr, TcpListener},
    path::Path,
    process::{Child, Command},
    time::{Duration, Instant},
};

use axum::{
    Json, Router,
    extract::Path as PathParts,
    routing::{get, post},
    serve::ListenerExt,
};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use ed25519_dalek::{Signer, SigningKey};
use futures_util::future::join_all;
use hdrhistogram::Histogram;
use reqwest::Client;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::{task::JoinSet, time::sleep};

const ROUNDS: usize = 5;
const CONNECTIONS: usize = 16;
/// Longer than a reservation, so that tickets lapse as fast as they are issued while the clock runs.
const WARM_UP: Duration = Duration::from_millis(1500);
const MEASURED: Duration = Duration::from_secs(3);

#[derive(Clone, Copy)]
enum Subject {
    Bare,
    BareSigning,
    Usher { workers: usize },
}

struct Figures {
    cpu_micros: f64,
    p99_millis: f64,
    idle_megabytes: f64,
}

#[tokio::main]
async fn main() {
    let arguments: Vec<String> = std::env::args().collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [_, "baseline", address, signs] => return baseline(address.parse().unwrap(), signs == "true").await,
        // `cargo test --all-targets` runs this too, unoptimised.
        _ if !arguments.iter().any(|argument| argument == "--bench") => return,
        _ => {}
    }
    let subjects = [
        ("bare axum", Subject::Bare),
        ("bare axum + one signature", Subject::BareSigning),
        ("usher, 10 workers", Subject::Usher { workers: 10 }),
        ("usher, 1,000 workers", Subject::Usher { workers: 1000 }),
    ];
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let mut round = Vec::new();
        for (_, subject) in subjects {
            round.push(measure(subject).await);
        }
        rounds.push(round);
    }
    println!("Medians of {ROUNDS} rounds, {CONNECTIONS} connections.\n");
    println!("| server | CPU a call | calls per CPU-second | against axum + signature | p99 | idle memory |");
    println!("| --- | --- | --- | --- | --- | --- |");
    for (index, (name, _)) in subjects.iter().enumerate() {
        let median = |figure: &dyn Fn(&[Figures]) -> f64| {
            let mut values: Vec<f64> = rounds.iter().map(|round| figure(round)).collect();
            values.sort_by(f64::total_cmp);
            values[ROUNDS / 2]
        };
        let cpu = median(&|round| round[index].cpu_micros);
        println!(
            "| {name} | {cpu:.0} µs | {:.0} | {:.2}× | {:.1} ms | {:.0} MB |",
            1e6 / cpu,
            median(&|round| round[index].cpu_micros / round[1].cpu_micros),
            median(&|round| round[index].p99_millis),
            median(&|round| round[index].idle_megabytes),
        );
    }
}

async fn measure(subject: Subject) -> Figures {
    let (folder, address, http) =
        (tempfile::tempdir().unwrap(), free_address(), Client::builder().no_proxy().build().unwrap());
    let server = Server::start(subject, address, folder.path());
    while tokio::net::TcpStream::connect(address).await.is_err() {
        sleep(Duration::from_millis(10)).await;
    }
    let workers = if let Subject::Usher { workers } = subject { workers } else { 0 };
    let _sidecars = join_sidecars(&http, address, workers).await;
    sleep(Duration::from_secs(2)).await;
    let idle_megabytes = server.resident_megabytes();

    call_for(&http, address, WARM_UP).await;
    let before = server.cpu_seconds();
    let latencies = call_for(&http, address, MEASURED).await;
    let cpu_micros = (server.cpu_seconds() - before) * 1e6 / latencies.len() as f64;
    Figures { cpu_micros, p99_millis: latencies.value_at_quantile(0.99) as f64 / 1e3, idle_megabytes }
}

async fn call_for(http: &Client, gateway: SocketAddr, span: Duration) -> Histogram<u64> {
    let (url, end) = (reqwest::Url::parse(&format!("http://{gateway}/route/")).unwrap(), Instant::now() + span);
    let connection = async |_| {
        let mut latencies = Histogram::<u64>::new(3).unwrap();
        while let Some(began) = Some(Instant::now()).filter(|now| *now < end) {
            let request = http.post(url.clone()).header("content-type", "application/json");
            let reply = request.body(r#"{"endpoint":"llm","api_key":"key","cost":256}"#).send().await.unwrap();
            reply.error_for_status().unwrap().bytes().await.unwrap();
            latencies.record(began.elapsed().as_micros() as u64).unwrap();
        }
        latencies
    };
    join_all((0..CONNECTIONS).map(connection)).await.into_iter().sum()
}

/// Stand-ins that speak the sidecar's protocol: they join, answer the gateway's checks, and report every second.
async fn join_sidecars(http: &Client, gateway: SocketAddr, count: usize) -> JoinSet<()> {
    let (listener, mut tasks) = (tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(), JoinSet::new());
    let listen = listener.local_addr().unwrap();
    let hello =
        async |PathParts((worker, nonce)): PathParts<(String, String)>| Json(json!({"worker": worker, "nonce": nonce}));
    let router = Router::new().route("/{worker}/usher/hello/{nonce}", get(hello));
    tasks.spawn(async { axum::serve(listener, router).await.unwrap() });
    for index in 0..count {
        let (worker, advertise) = (format!("w{index}"), format!("http://{listen}/w{index}"));
        let join = json!({
            "protocol": 1, "endpoint": "llm", "worker": worker, "claim": worker, "listen": listen,
            "advertise": advertise, "relay": false, "price": 1 + index % 3,
        });
        let welcome = http.post(format!("http://{gateway}/workers/join")).bearer_auth("token").json(&join).send().await;
        let welcome: Value = welcome.unwrap().error_for_status().unwrap().json().await.unwrap();
        // A client each, since each real sidecar has a connection of its own.
        let http = Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        tasks.spawn(async move {
            sleep(Duration::from_secs(1).mul_f64(index as f64 / count as f64)).await;
            let mut seconds = tokio::time::interval(Duration::from_secs(1));
            for number in 1u64.. {
                seconds.tick().await;
                let condition = json!({"state": "ready", "reason": ""});
                let report =
                    json!({"number": number, "condition": condition, "max_waiting": 0, "open": [], "finished": []});
                let request = http.post(format!("http://{gateway}/workers/{worker}/report")).json(&report);
                let reply = request.bearer_auth(welcome["secret"].as_str().unwrap()).send().await;
                reply.unwrap().error_for_status().unwrap().bytes().await.unwrap();
            }
        });
    }
    tasks
}

/// The least that any `/route/` has to do: read the question, and write an answer of the same size.
async fn baseline(address: SocketAddr, signs: bool) {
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
    let key: &'static SigningKey = Box::leak(Box::new(SigningKey::from_bytes(&[1; 32])));
    let route = async move |Json(Question { endpoint, cost }): Json<Question>| {
        let mut signature = "x".repeat(320);
        let bytes = if signs { key.sign(signature.as_bytes()).to_bytes() } else { [0; 64] };
        URL_SAFE_NO_PAD.encode_string(bytes, &mut signature);
        Json(Answer { url: "http://127.0.0.1:9001", endpoint, cost, signature })
    };
    let listener =
        tokio::net::TcpListener::bind(address).await.unwrap().tap_io(|stream| stream.set_nodelay(true).unwrap());
    axum::serve(listener, Router::new().route("/route/", post(route))).await.unwrap();
}

fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}

struct Server(Child);

impl Server {
    /// usher runs as it ships: key check, `balanced`, metrics, and a log line for each call.
    fn start(subject: Subject, address: SocketAddr, folder: &Path) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["baseline", &address.to_string(), &matches!(subject, Subject::BareSigning).to_string()]);
        if let Subject::Usher { .. } = subject {
            let config = format!(
                "listen = '{address}'\nadmin_listen = '127.0.0.1:0'\n[[keys]]\nname = 'app'\nsecret = 'key'\n\
                 [[endpoints]]\nname = 'llm'\njoin_token = 'token'\nticket_hold = '1s'"
            );
            std::fs::write(folder.join("usher.toml"), config).unwrap();
            command = Command::new(env!("CARGO_BIN_EXE_usher"));
            command.arg("serve");
        }
        Self(command.current_dir(folder).stderr(File::create(folder.join("log")).unwrap()).spawn().unwrap())
    }

    /// User and system time of all threads, which Linux counts in hundredths of a second.
    fn cpu_seconds(&self) -> f64 {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.0.id())).unwrap();
        let after_name = stat.rsplit(") ").next().unwrap();
        after_name.split(' ').skip(11).take(2).map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / 100.0
    }

    fn resident_megabytes(&self) -> f64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
        line.trim().trim_end_matches(" kB").parse::<f64>().unwrap() * 1024.0 / 1e6
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

//! Stand-ins that speak the sidecar's protocol: they join, answer the gateway's checks, and report.

use std::{
    net::SocketAddr,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use axum::{Json, Router, extract::Path, routing::get};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use reqwest::Client;
use serde_json::{Value, json};
use tokio::{
    sync::Mutex,
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};

const SECOND: Duration = Duration::from_secs(1);
/// A busy worker has this many requests open, of about 3 s each. Each calls for three reports: when it starts, at its
/// first token, and when it ends.
const OPEN: u64 = 16;
const CHANGES_A_SECOND: f64 = 16.0;
/// A real sidecar's least gap between reports, with that many open.
const OWN_GAP: Duration = Duration::from_micros(8200);
/// Beyond this many, workers take turns on a connection, to stay within a usual limit on open files.
const CONNECTIONS: usize = 1000;

#[derive(Clone, Copy, PartialEq)]
pub enum Manner {
    Idle,
    Busy,
    /// After its first report.
    Silent,
}

pub static REPORTS: AtomicU64 = AtomicU64::new(0);

/// One connection. Without the lock, the client would open more whenever the gateway lags.
struct Line(Mutex<Client>);

impl Line {
    fn new() -> Self {
        Self(
            Client::builder()
                .no_proxy()
                .tls_certs_only([])
                .build()
                .unwrap()
                .into(),
        )
    }

    async fn post(&self, url: &str, token: &str, body: String) -> Value {
        let http = self.0.lock().await;
        let reply = http.post(url).bearer_auth(token).body(body).send().await;
        reply
            .unwrap()
            .error_for_status()
            .unwrap()
            .json()
            .await
            .unwrap()
    }
}

pub async fn join(gateway: SocketAddr, count: usize, manner: Manner) -> JoinSet<()> {
    let (listener, mut tasks) = (
        tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(),
        JoinSet::new(),
    );
    let listen = listener.local_addr().unwrap();
    let hello = async |Path((worker, nonce)): Path<(String, String)>| {
        Json(json!({"worker": worker, "nonce": nonce}))
    };
    let router = Router::new().route("/{worker}/usher/hello/{nonce}", get(hello));
    tasks.spawn(async { axum::serve(listener, router).await.unwrap() });

    let lines: Vec<_> = (0..count.min(CONNECTIONS))
        .map(|_| Arc::new(Line::new()))
        .collect();
    for (index, line) in (0..count as u64).zip(lines.iter().cycle().cloned()) {
        let (worker, advertise) = (format!("w{index}"), format!("http://{listen}/w{index}"));
        let join = json!({
            "protocol": 1, "endpoint": "llm", "worker": worker, "claim": worker, "listen": listen,
            "advertise": advertise, "relay": false, "price": 1 + index % 3,
        });
        let welcome = line
            .post(
                &format!("http://{gateway}/workers/join"),
                "token",
                join.to_string(),
            )
            .await;
        let url = format!("http://{gateway}/workers/{worker}/report");
        tasks.spawn(keep_reporting(
            line,
            url,
            welcome,
            manner,
            SmallRng::seed_from_u64(index),
        ));
    }
    tasks
}

async fn keep_reporting(
    line: Arc<Line>,
    url: String,
    welcome: Value,
    manner: Manner,
    mut rng: SmallRng,
) {
    sleep(SECOND.mul_f64(rng.random())).await;
    let (began, mut acknowledged, is_busy) = (Instant::now(), 0, manner == Manner::Busy);
    for number in 1u64.. {
        let sent = Instant::now();
        let finished = if is_busy {
            (began.elapsed().as_secs_f64() * CHANGES_A_SECOND / 3.0) as u64
        } else {
            0
        };
        let open = finished + 1..finished + 1 + if is_busy { OPEN } else { 0 };
        let report = report(&welcome, number, open, acknowledged + 1..finished + 1);
        let receipt = line
            .post(&url, welcome["secret"].as_str().unwrap(), report)
            .await;
        REPORTS.fetch_add(1, Ordering::Relaxed);
        acknowledged = receipt["acknowledged"].as_u64().unwrap();

        if manner == Manner::Silent {
            std::future::pending::<()>().await;
        }

        let next_change = SECOND.mul_f64(-(1.0 - rng.random::<f64>()).ln() / CHANGES_A_SECOND);
        let pace = Duration::from_millis(receipt["pace_ms"].as_u64().unwrap_or(0)).max(OWN_GAP);
        sleep_until(
            sent + if is_busy {
                next_change.clamp(pace, SECOND)
            } else {
                SECOND
            },
        )
        .await;
    }
}

/// Written as text, so that the stand-ins leave the machine to the gateway.
fn report(welcome: &Value, number: u64, open: Range<u64>, finished: Range<u64>) -> String {
    let list = |range: Range<u64>, item: &dyn Fn(u64) -> String| {
        range.map(item).collect::<Vec<_>>().join(",")
    };
    let open = list(open, &|ticket| {
        format!(
            r#"{{"ticket":"{ticket:032x}","key":"app","prompt_left":0,"output_left":120,"proxied":false}}"#
        )
    });
    let (issuer, briefing) = (&welcome["gateway"], &welcome["version"]);
    let finished = list(finished, &|ticket| {
        format!(
            r#"{{"number":{ticket},"ticket":"{ticket:032x}","key":"app","issuer":{issuer},"outcome":"completed",
            "measure":{{"prompt_tokens":200,"cached_tokens":null,"output_tokens":120,"prompt_estimated":false,
            "output_estimated":false,"output_limit":256,"waited_us":0,"first_output_us":80000,"ran_us":3000000,
            "batch":16.0,"read_first":true,"read_alone":true,"quiet_tokens":100,"quiet_us":2400000}}}}"#
        )
    });
    format!(
        r#"{{"number":{number},"condition":{{"state":"ready","reason":""}},"max_waiting":0,"briefing":{briefing},
        "engine":{{"backend":"vllm","model":"llm","slots":null}},"open":[{open}],"finished":[{finished}]}}"#
    )
}

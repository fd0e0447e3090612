//! Fake sidecars, which are cheap enough to run by the thousand. They speak the real protocol: they
//! join the gateway, answer its reachability checks, and send it reports.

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
    net::TcpListener,
    sync::Mutex,
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};

use crate::adapters::{self, BASE_MODEL};

/// A sidecar reports at least this often.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// The requests that a busy worker has open.
const BUSY_OPEN_REQUESTS: u64 = 16;
/// A request calls for a report when it starts, at its first token, and when it ends.
const CHANGES_PER_REQUEST: f64 = 3.0;
/// A busy worker's changes a second: 16 open requests of about 3 s each, with three changes each.
const CHANGES_PER_SECOND: f64 = 16.0;
/// A real sidecar's least gap between reports when it has 16 requests open: 5 ms, and 0.2 ms for
/// each (`report_gap` in `src/protocol`).
const MIN_REPORT_GAP: Duration = Duration::from_micros(8200);
/// With more workers than this, several share a connection, to stay within a usual limit on open
/// files.
const MAX_CONNECTIONS: usize = 1000;

/// What the fake workers report.
#[derive(Clone, Copy, PartialEq)]
pub enum Activity {
    /// No requests, once in each `REPORT_INTERVAL`.
    Idle,
    /// A steady flow of requests, as often as a real busy worker.
    Busy,
    /// Nothing after the first report.
    Silent,
}

/// The reports that the gateway has answered, over all fake sidecars.
pub static REPORTS_SENT: AtomicU64 = AtomicU64::new(0);

/// One connection to the gateway. Without the lock, the client would open more connections whenever
/// the gateway lags.
struct Connection(Mutex<Client>);

impl Connection {
    fn new() -> Self {
        let client = Client::builder().no_proxy().tls_certs_only([]).build();
        Self(Mutex::new(client.unwrap()))
    }

    async fn post(&self, url: &str, token: &str, body: String) -> Value {
        let client = self.0.lock().await;
        let request = client.post(url).bearer_auth(token).body(body);
        let reply = request.send().await.unwrap();
        reply.error_for_status().unwrap().json().await.unwrap()
    }
}

/// Joins `count` fake sidecars to a gateway. They run until the returned set is dropped, and a task
/// ends only if it has failed. With an `adapter_count` of 0, the workers list no models.
pub async fn join(
    gateway: SocketAddr,
    count: usize,
    activity: Activity,
    adapter_count: usize,
) -> JoinSet<()> {
    let mut tasks = JoinSet::new();

    // One server answers the reachability checks of all workers, each under its own path.
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let listen = listener.local_addr().unwrap();
    let hello = async |Path((worker, nonce)): Path<(String, String)>| {
        Json(json!({"worker": worker, "nonce": nonce}))
    };
    let router = Router::new().route("/{worker}/usher/hello/{nonce}", get(hello));
    tasks.spawn(async { axum::serve(listener, router).await.unwrap() });

    let connections: Vec<_> = (0..count.min(MAX_CONNECTIONS))
        .map(|_| Arc::new(Connection::new()))
        .collect();
    let join_url = format!("http://{gateway}/workers/join");
    for index in 0..count {
        let connection = connections[index % connections.len()].clone();
        let worker = format!("w{index}");
        let join_request = json!({
            "protocol": 1,
            "endpoint": "llm",
            "worker": worker,
            "claim": worker,
            "listen": listen,
            "advertise": format!("http://{listen}/{worker}"),
            "relay": false,
            "price": 1 + index % 3,
        });
        let join_response = connection
            .post(&join_url, "token", join_request.to_string())
            .await;
        let sidecar = FakeSidecar {
            connection,
            report_url: format!("http://{gateway}/workers/{worker}/report"),
            join_response,
            activity,
            models: (adapter_count > 0)
                .then(|| adapters::model_list(index, adapter_count).to_string()),
            models_digest: None,
            is_list_confirmed: false,
            rng: SmallRng::seed_from_u64(index as u64),
        };
        tasks.spawn(sidecar.keep_reporting());
    }
    tasks
}

/// Returns the index of the worker that a ticket's `url` leads to.
pub fn worker_at(url: &str) -> usize {
    let (_, index) = url.rsplit_once("/w").unwrap();
    index.parse().unwrap()
}

struct FakeSidecar {
    connection: Arc<Connection>,
    report_url: String,
    /// The gateway's reply to the join. Reports need its `secret`, and repeat its `gateway` (the
    /// gateway's id) and its `version` (of the config).
    join_response: Value,
    activity: Activity,
    /// The worker's list of models as JSON, if it lists any.
    models: Option<String>,
    /// The digest of `models`, as the gateway gave it in its reply to the first report.
    models_digest: Option<u64>,
    /// Whether the gateway's last reply had that digest. Reports then leave the list out.
    is_list_confirmed: bool,
    rng: SmallRng,
}

impl FakeSidecar {
    /// Sends reports forever. The worker's made-up requests are numbered from 1, and finish in that
    /// order.
    async fn keep_reporting(mut self) {
        // A random start spreads the workers' reports over the interval.
        sleep(REPORT_INTERVAL.mul_f64(self.rng.random())).await;
        let began = Instant::now();
        let mut last_acknowledged = 0;
        for report_number in 1u64.. {
            let sent_at = Instant::now();
            let mut finished_count = 0;
            let mut open_count = 0;
            if self.activity == Activity::Busy {
                let changes = began.elapsed().as_secs_f64() * CHANGES_PER_SECOND;
                finished_count = (changes / CHANGES_PER_REQUEST) as u64;
                open_count = BUSY_OPEN_REQUESTS;
            }
            let first_open = finished_count + 1;
            let open = first_open..first_open + open_count;
            let unacknowledged = last_acknowledged + 1..first_open;
            let report = self.report(report_number, open, unacknowledged);

            let secret = self.join_response["secret"].as_str().unwrap();
            let response = self.connection.post(&self.report_url, secret, report).await;
            REPORTS_SENT.fetch_add(1, Ordering::Relaxed);
            last_acknowledged = response["acknowledged"].as_u64().unwrap();
            let digest = response["models_digest"].as_u64();
            self.models_digest = self.models_digest.or(digest);
            self.is_list_confirmed = digest == self.models_digest;

            let gap = match self.activity {
                Activity::Idle => REPORT_INTERVAL,
                Activity::Busy => self.busy_gap(&response),
                Activity::Silent => std::future::pending().await,
            };
            sleep_until(sent_at + gap).await;
        }
    }

    /// Returns the time until a busy worker's next report: at its next change, but no sooner than
    /// the gateway's `response` allows.
    fn busy_gap(&mut self, response: &Value) -> Duration {
        // Changes come as a Poisson process, so their gaps are exponential.
        let seconds_to_change = -(1.0 - self.rng.random::<f64>()).ln() / CHANGES_PER_SECOND;
        // `pace_ms` is the least gap between reports that the gateway asks for.
        let gateway_gap = Duration::from_millis(response["pace_ms"].as_u64().unwrap_or(0));
        Duration::from_secs_f64(seconds_to_change)
            .clamp(gateway_gap.max(MIN_REPORT_GAP), REPORT_INTERVAL)
    }

    /// Returns a report with these open and finished requests. On the wire, `briefing` is the
    /// config version, and `measure` is the measurement. The report is formatted by hand, which
    /// leaves more of the CPU to the gateway.
    fn report(&self, number: u64, open: Range<u64>, finished: Range<u64>) -> String {
        let issuer = &self.join_response["gateway"];
        let config_version = &self.join_response["version"];
        let models = match &self.models {
            Some(list) if !self.is_list_confirmed => format!("\"models\":{list},"),
            _ => String::new(),
        };
        let open = comma_separated(open, |ticket| {
            format!(
                "{{\"ticket\":\"{ticket:032x}\",\"key\":\"app\",\
                 \"prompt_left\":0,\"output_left\":120,\"proxied\":false}}"
            )
        });
        let finished = comma_separated(finished, |ticket| {
            format!(
                "{{\"number\":{ticket},\"ticket\":\"{ticket:032x}\",\"key\":\"app\",\
                 \"issuer\":{issuer},\"outcome\":\"completed\",\"measure\":{MEASUREMENT_JSON}}}"
            )
        });
        format!(
            "{{\"number\":{number},\"condition\":{{\"state\":\"ready\",\"reason\":\"\"}},\
             \"max_waiting\":0,\"briefing\":{config_version},{models}\
             \"engine\":{{\"backend\":\"vllm\",\"model\":\"{BASE_MODEL}\",\"slots\":null}},\
             \"open\":[{open}],\"finished\":[{finished}]}}"
        )
    }
}

/// The token counts and timings that every finished request reports, under their wire names.
const MEASUREMENT_JSON: &str = concat!(
    r#"{"prompt_tokens":200,"cached_tokens":null,"output_tokens":120,"prompt_estimated":false,"#,
    r#""output_estimated":false,"output_limit":256,"waited_us":0,"first_output_us":80000,"#,
    r#""ran_us":3000000,"batch":16.0,"read_first":true,"read_alone":true,"quiet_tokens":100,"#,
    r#""quiet_us":2400000}"#,
);

fn comma_separated(tickets: Range<u64>, render: impl Fn(u64) -> String) -> String {
    tickets.map(render).collect::<Vec<_>>().join(",")
}

//! Ten handovers under load, with a bare engine, three sidecars and a launched worker.

use std::time::Instant;

use futures_util::future::join_all;
use tokio_util::sync::CancellationToken;

use super::*;

const HANDOVERS: usize = 10;
const SLOTS: u64 = 3;
/// There are more clients than the 15 slots, so the queue is never empty.
const CLIENTS: u32 = 22;
/// The requests that end between two handovers.
const REQUESTS_PER_HANDOVER: u64 = 30;

/// Sends one request after another on kept connections until `stop`, and panics if any fails.
/// Returns the number of requests and of their output tokens.
async fn keep_asking(url: String, number: u32, stop: CancellationToken) -> (u64, u64) {
    let client = reqwest::Client::builder()
        .no_proxy()
        .timeout(TEST_TIMEOUT)
        .build()
        .unwrap();
    let mut requests = 0;
    let mut output_tokens = 0;
    while !stop.is_cancelled() {
        // One client's streams outlast several handovers.
        let tokens = if number == 0 {
            200
        } else {
            3 + (number + requests) % 12
        };
        let is_streamed = number % 3 != 2;
        let path = if is_streamed {
            "/generate_stream"
        } else {
            "/generate"
        };
        let request = if number % 4 == 3 {
            let route = json!({"endpoint": "llm", "api_key": API_KEY});
            let reply = client
                .post(format!("{url}/route/"))
                .json(&route)
                .send()
                .await
                .unwrap();
            let ticket: Value = reply.json().await.unwrap();
            let worker_url = ticket["url"].as_str().unwrap_or_else(|| panic!("{ticket}"));
            client
                .post(format!("{worker_url}{path}"))
                .bearer_auth(ticket["signature"].as_str().unwrap())
        } else {
            client.post(format!("{url}{path}")).bearer_auth(API_KEY)
        };
        let reply = request.json(&tgi_body(tokens)).send().await.unwrap();
        if is_streamed && reply.status() == 200 {
            assert_whole(&read_stream(reply).await, tokens);
        } else {
            let answer: Value = reply.json().await.unwrap();
            assert_eq!(answer["details"]["generated_tokens"], tokens, "{answer}");
        }
        requests += 1;
        output_tokens += u64::from(tokens);
    }
    (requests.into(), output_tokens)
}

#[tokio::test]
async fn ten_handovers_fail_no_request_overfill_no_engine_and_bill_each_request_once() {
    let flags = format!("--slots {SLOTS} --step 10ms --per-request 0ms");
    let engines = join_all([0; 4].map(|_| Engine::start(&flags))).await;
    let tables = worker_toml(&engines[0]) + &group_toml("127.0.0.1:{port}", &flags);
    let mut service = Service::start(&tables).await;
    let sidecars = [
        Sidecar::start(&service.url, &engines[1].url, ""),
        Sidecar::start(&service.url, &engines[2].url, "--relay"),
    ];
    let _tunnelled = Sidecar::start(&service.url, &engines[3].url, "--tunnel");
    service.wait_for_ready(5).await;
    let workers = service.worker_fields("id").await;
    let launched = service.processes_with("engine");
    let arguments =
        std::fs::read_to_string(format!("/proc/{}/cmdline", launched.last().unwrap())).unwrap();
    let address = arguments
        .split('\0')
        .skip_while(|word| *word != "engine")
        .nth(2)
        .unwrap();
    let mut engine_urls: Vec<_> = engines.iter().map(|engine| engine.url.clone()).collect();
    engine_urls.push(format!("http://{address}"));
    let stats = async |name: &str| -> Vec<u64> {
        let pages = join_all(
            engine_urls
                .iter()
                .map(|url| get_json(format!("{url}/sim/stats"))),
        )
        .await;
        pages
            .iter()
            .map(|page| page[name].as_u64().unwrap())
            .collect()
    };
    let completed = async || stats("completed").await.iter().sum::<u64>();
    let completed_before = completed().await;

    let stop = CancellationToken::new();
    let clients: Vec<_> = (0..CLIENTS)
        .map(|number| tokio::spawn(keep_asking(service.url.clone(), number, stop.clone())))
        .collect();
    let mut old_processes = Vec::new();
    let mut durations = Vec::new();
    for _ in 0..HANDOVERS {
        let target = completed().await + REQUESTS_PER_HANDOVER;
        eventually("more requests have ended", async || {
            completed().await >= target
        })
        .await;
        let started = Instant::now();
        old_processes.push(service.hand_over().await);
        durations.push(started.elapsed());
    }
    stop.cancel();
    let mut requests = 0;
    let mut tokens = 0;
    for client in join_all(clients).await {
        let (its_requests, its_tokens) = client.unwrap();
        requests += its_requests;
        tokens += its_tokens;
    }

    for pid in old_processes {
        service.wait_for_exit(pid).await;
    }
    service.wait_for_bill(requests, tokens).await;
    assert_eq!(completed().await - completed_before, requests);
    assert_eq!(stats("aborted").await, [0; 5]);
    assert_eq!(stats("peak_open").await, [SLOTS; 5]);
    assert_eq!(service.worker_fields("id").await, workers);
    assert_eq!(service.processes_with("engine"), launched);
    for sidecar in &sidecars {
        let log = sidecar.process.output();
        assert_eq!(log.matches(" joined").count(), 1, "{log}");
    }
    durations.sort();
    println!(
        "{requests} requests, {tokens} tokens; from the signal to the handover: {durations:.0?}"
    );

    // The last process has never been the launched worker's parent, and still stops it.
    service.signal(Signal::SIGTERM);
    service.wait_for_exit(service.main_pid).await;
    assert_eq!(service.processes_with("engine"), []);
}

//! The ledger and the scheduler, against the engines' own records.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use tokio::task::JoinSet;

use super::*;

const ENDLESS: u32 = 100_000;

#[tokio::test]
async fn callers_that_leave_leak_no_load() {
    let mut pool = Pool::start(Way::Sidecar, &[ROOMY; 2], "ticket_hold = '1h'").await;
    let mid_stream = join_all((0..100).map(|_| pool.gateway.stream(ENDLESS).send())).await;
    join_all(pool.engines.iter().map(Engine::pause)).await;
    let before_headers: JoinSet<_> = (0..100)
        .map(|_| pool.gateway.stream(ENDLESS).send())
        .collect();
    until_open(&pool.engines, 200).await;
    drop((before_headers, mid_stream));
    pool.gateway.until("in_flight", &[0, 0]).await;
    until_open(&pool.engines, 0).await;

    pool.engines.push(Engine::start(ROOMY).await);
    pool.sidecars.push(Sidecar::start(
        &pool.gateway.url,
        &pool.engines[2].url,
        "--name w2",
    ));
    pool.gateway.until_ready(3).await;
    pool.gateway.until("easing_in", &[false; 3]).await;
    join_all(pool.engines.iter().map(Engine::pause)).await;
    let _held: JoinSet<_> = (0..30)
        .map(|_| pool.gateway.stream(ENDLESS).send())
        .collect();
    let open = until_open(&pool.engines, 30).await;
    assert!(open.iter().all(|count| count.abs_diff(10) <= 1), "{open:?}");
}

#[tokio::test]
async fn hanging_up_stops_the_engine() {
    for way in [Way::Bare, Way::Sidecar] {
        let pool = Pool::start(way, &["--step 150ms"], "").await;
        let (gateway, engine) = (&pool.gateway, &pool.engines[0]);
        engine.pause().await;
        for (aborted, streams) in [(1, false), (2, true)] {
            let waiting = in_background(gateway.post(CHAT, &chat(1000, streams)));
            engine.until("open", 1).await;
            waiting.abort();
            engine.until("aborted", aborted).await;
        }
        engine.resume().await;
        let (mut reply, mut text) = (gateway.stream(1000).send().await.unwrap(), String::new());
        while text.matches("\n\n").count() <= 10 {
            text += &String::from_utf8_lossy(&reply.chunk().await.unwrap().unwrap());
        }
        drop(reply);
        engine.until("aborted", 3).await;
        assert!(engine.stat("output_tokens").await < 25, "{way:?}");
        gateway.until("in_flight", &[0]).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 16)]
async fn a_burst_between_reports_does_not_herd() {
    let gateway = Arc::new(
        Gateway::start("report_timeout = '10m'\nticket_hold = '10m'\nstall_timeout = '10m'").await,
    );
    let (reports, engines) = (
        Valve::before(&gateway.url).await,
        join_all([ROOMY; 4].map(Engine::start)).await,
    );
    let _sidecars: Vec<_> = engines
        .iter()
        .map(|engine| Sidecar::start(&reports.url, &engine.url, ""))
        .collect();
    gateway.until_ready(4).await;
    join_all(engines.iter().map(Engine::pause)).await;

    for round in 0..20 {
        reports.set_open(false);
        let held: JoinSet<_> = (0..100).map(|_| gateway.stream(1000).send()).collect();
        let open = until_open(&engines, 100).await;
        assert!(
            open.iter().all(|count| count.abs_diff(25) <= 2),
            "round {round}: {open:?}"
        );
        drop(held);
        until_open(&engines, 0).await;
        reports.set_open(true);
        // The ledger is at zero already, but a report that was held back is about to show old requests as open.
        let ended = (round + 1) * 100;
        gateway
            .until_metric(&format!(
                r#"usher_requests_total{{endpoint="llm",outcome="cancelled"}} {ended}"#
            ))
            .await;
        gateway.until("in_flight", &[0; 4]).await;
    }
}

#[tokio::test]
async fn one_shared_prefix_fills_every_worker_and_overfills_none_on_any_path() {
    let (prompt, limit) = ("shared ".repeat(1500), json!(ENDLESS));
    let messages = json!([{"role": "user", "content": prompt}]);
    let paths = [
        (CHAT, json!({"messages": messages, "max_tokens": limit})),
        (
            "/v1/completions",
            json!({"prompt": prompt, "max_tokens": limit}),
        ),
        ("/v1/embeddings", json!({"input": prompt})),
        ("/v1/responses", json!({"input": prompt, "stream": true})),
        (
            "/v1/messages",
            json!({"messages": messages, "max_tokens": limit, "stream": true}),
        ),
        ("/generate", json!({"inputs": prompt})),
        ("/generate_stream", json!({"inputs": prompt})),
    ];
    let engines =
        join_all([(); 8].map(|()| Mock::start(|_| event_stream(stream::pending())))).await;
    let workers = engines.iter().map(|engine| {
        format!(
            "[[endpoints.workers]]\nurl = '{}'\nslots = 64\n",
            engine.url
        )
    });
    let gateway = Gateway::start(&format!(
        "stall_timeout = '10m'\n{}",
        workers.collect::<String>()
    ))
    .await;
    gateway.until_ready(8).await;
    for (path, body) in paths {
        let hold = |request: RequestBuilder| async { request.send().await.unwrap().bytes().await };
        let held: JoinSet<_> = (0..480).map(|_| hold(gateway.post(path, &body))).collect();
        let received = || {
            engines
                .iter()
                .map(|engine| engine.received.lock().len())
                .collect::<Vec<_>>()
        };
        eventually("all have arrived", async || {
            received().iter().sum::<usize>() == 480
        })
        .await;
        assert!(
            received().iter().all(|count| (1..=64).contains(count)),
            "{path}: {:?}",
            received()
        );
        gateway.until("in_flight", &received()).await;
        drop(held);
        gateway.until("in_flight", &[0; 8]).await;
        engines
            .iter()
            .for_each(|engine| engine.received.lock().clear());
    }
}

#[tokio::test]
async fn conversations_and_named_prefixes_stay_on_their_warm_workers() {
    // A miss has to cost far more than a busy machine can add to a request, or moving could look like a gain.
    let pool = Pool::start(
        Way::Sidecar,
        &["--step 20ms --per-prefill-token 0.5ms"; 3],
        "",
    )
    .await;
    let turn = async |conversation: u32, turns: usize| {
        let said = |turn| json!({"role": "user", "content": format!("c{conversation}t{turn} ").repeat(800)});
        let body = json!({"messages": (0..turns).map(said).collect::<Value>(), "max_tokens": 2});
        let reply: Value = pool
            .gateway
            .post(CHAT, &body)
            .send()
            .await
            .unwrap()
            .json()
            .await
            .unwrap();
        reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            .as_u64()
            .unwrap()
    };
    assert_eq!(
        join_all((0..6).map(|conversation| turn(conversation, 1))).await,
        [0; 6]
    );
    for (turns, conversation) in
        (2..=4).flat_map(|turns| (0..6).map(move |conversation| (turns, conversation)))
    {
        assert_eq!(turn(conversation, turns).await, 800 * (turns as u64 - 1));
    }
    assert!(pool.each("received").await.iter().all(|&count| count > 0));

    let url_for = async |prefix: &str| {
        let request = pool
            .gateway
            .route(json!({"endpoint": "llm", "api_key": KEY, "cost": 1, "prefix": prefix}));
        request.send().await.unwrap().json::<Value>().await.unwrap()["url"].clone()
    };
    let first = url_for("chat-1").await;
    assert_eq!(
        [url_for("chat-1").await, url_for("chat-1").await],
        [first.clone(), first]
    );
}

#[tokio::test]
async fn load_that_bypasses_usher_is_seen_in_the_engines_gauges() {
    let pool = Pool::start(Way::Bare, &["--step 50ms"; 2], "").await;
    let direct = || {
        HTTP.post(format!("{}/generate_stream", pool.engines[0].url))
            .json(&tgi(ENDLESS))
            .send()
    };
    let foreign = join_all((0..12).map(|_| direct())).await;
    pool.gateway.until("foreign", &[12, 0]).await;
    let _own = join_all((0..6).map(|_| pool.gateway.stream(ENDLESS).send())).await;
    assert_eq!(pool.each("open").await, [12, 6]);
    drop(foreign);
    pool.gateway.until("foreign", &[0, 0]).await;
}

#[tokio::test]
async fn invented_models_add_no_series() {
    let gateway = Gateway::start("").await;
    let ask = async |n: u32| {
        status_of(gateway.post(CHAT, &json!({"model": format!("invented-{n}")}))).await
    };
    assert_eq!(ask(0).await, 404);
    let series = gateway.metrics().await.lines().count();
    stream::iter(1..=1000)
        .for_each_concurrent(8, async |n| assert_eq!(ask(n).await, 404))
        .await;

    let page = gateway.metrics().await;
    assert!(page.lines().count() == series && !page.contains("invented"));
    assert!(page.contains(
        "usher_proxy_requests_total{endpoint=\"(unknown)\",outcome=\"endpoint_not_found\"} 1001\n"
    ));
}

//! Tests that the ledger (the gateway's account of each worker's open work) and the routing that
//! relies on it agree with the engines' own counters.

use std::sync::Arc;

use futures_util::stream;
use tokio::task::JoinSet;

use super::*;

/// Two hundred callers hang up, half in mid-stream and half before the reply's headers. Any load
/// that leaked would make a third, new worker get more than its share afterwards.
#[tokio::test]
async fn callers_that_leave_leak_no_load() {
    let mut pool = Pool::start(Topology::Sidecar, &[MANY_SLOTS; 2], "ticket_hold = '1h'").await;
    let mid_stream =
        join_all((0..100).map(|_| pool.gateway.stream_request(ENDLESS_TOKENS).send())).await;
    join_all(pool.engines.iter().map(Engine::pause)).await;
    let before_headers: JoinSet<_> = (0..100)
        .map(|_| pool.gateway.stream_request(ENDLESS_TOKENS).send())
        .collect();
    wait_for_open_requests(&pool.engines, 200).await;
    drop((before_headers, mid_stream));
    pool.gateway.wait_for_workers("in_flight", &[0, 0]).await;
    wait_for_open_requests(&pool.engines, 0).await;

    pool.engines.push(Engine::start(MANY_SLOTS).await);
    pool.sidecars.push(Sidecar::start(
        &pool.gateway.url,
        &pool.engines[2].url,
        "--name w2",
    ));
    pool.gateway.wait_for_ready(3).await;
    // A new worker is `easing_in` for 10 s (slow start), and gets less than its share meanwhile.
    pool.gateway
        .wait_for_workers("easing_in", &[false; 3])
        .await;
    join_all(pool.engines.iter().map(Engine::pause)).await;
    let _held: JoinSet<_> = (0..30)
        .map(|_| pool.gateway.stream_request(ENDLESS_TOKENS).send())
        .collect();
    let open = wait_for_open_requests(&pool.engines, 30).await;
    assert!(open.iter().all(|count| count.abs_diff(10) <= 1), "{open:?}");
}

/// A client hangs up before an unstreamed reply, before a stream's first token, and in mid-stream.
#[tokio::test]
async fn hanging_up_stops_the_engine() {
    for topology in [Topology::Bare, Topology::Sidecar] {
        let pool = Pool::start(topology, &["--step 150ms"], "").await;
        let gateway = &pool.gateway;
        let engine = &pool.engines[0];
        engine.pause().await;
        for (aborted, is_streamed) in [(1, false), (2, true)] {
            let waiting = spawn_stream(gateway.post(CHAT_PATH, &chat_body(1000, is_streamed)));
            engine.wait_for_stat("open", 1).await;
            waiting.abort();
            engine.wait_for_stat("aborted", aborted).await;
        }
        engine.resume().await;
        let mut reply = gateway.stream_request(1000).send().await.unwrap();
        let mut text = String::new();
        // A blank line ends each event, so this reads the opening event, which has only the role,
        // and ten of the 1,000 tokens.
        while text.matches("\n\n").count() <= 10 {
            text += &String::from_utf8_lossy(&reply.chunk().await.unwrap().unwrap());
        }
        drop(reply);
        engine.wait_for_stat("aborted", 3).await;
        // The engine may write a few more than the ten tokens before it learns of the hang-up. At
        // 150 ms for each token, this bound allows it about 2 s.
        assert!(engine.stat("output_tokens").await < 25, "{topology:?}");
        gateway.wait_for_workers("in_flight", &[0]).await;
    }
}

/// While the sidecars' reports are held back, the gateway has only its own ledger to go by. It must
/// keep 100 concurrent requests from all going to the worker that looked idlest (herding).
#[tokio::test(flavor = "multi_thread", worker_threads = 16)]
async fn a_burst_between_reports_is_spread_over_all_workers() {
    let gateway = Arc::new(
        Gateway::start("report_timeout = '10m'\nticket_hold = '10m'\nstall_timeout = '10m'").await,
    );
    let reports = TcpForwarder::start(&gateway.url).await;
    let engines = join_all([MANY_SLOTS; 4].map(Engine::start)).await;
    let _sidecars: Vec<_> = engines
        .iter()
        .map(|engine| Sidecar::start(&reports.url, &engine.url, ""))
        .collect();
    gateway.wait_for_ready(4).await;
    join_all(engines.iter().map(Engine::pause)).await;

    for round in 0..20 {
        reports.pause();
        let held: JoinSet<_> = (0..100)
            .map(|_| gateway.stream_request(1000).send())
            .collect();
        let open = wait_for_open_requests(&engines, 100).await;
        assert!(
            open.iter().all(|count| count.abs_diff(25) <= 2),
            "round {round}: {open:?}"
        );
        drop(held);
        wait_for_open_requests(&engines, 0).await;
        reports.resume();
        // The ledger is at zero already, but a report that was held back is about to show this
        // round's requests as open again. This metric counts a request once a report shows it
        // finished, so the wait for it outlasts every such stale report.
        let ended = (round + 1) * 100;
        gateway
            .wait_for_metric(&format!(
                r#"usher_requests_total{{endpoint="llm",outcome="cancelled"}} {ended}"#
            ))
            .await;
        gateway.wait_for_workers("in_flight", &[0; 4]).await;
    }
}

/// The 480 requests all share a long prefix, which draws them to one worker's prefix cache. The
/// eight workers have 64 slots each, so all eight are needed.
#[tokio::test]
async fn one_shared_prefix_fills_every_worker_and_overfills_none_on_any_path() {
    let prompt = "shared ".repeat(1500);
    let max_tokens = json!(ENDLESS_TOKENS);
    let messages = json!([{"role": "user", "content": prompt}]);
    let requests = [
        (
            CHAT_PATH,
            json!({"messages": messages, "max_tokens": max_tokens}),
        ),
        (
            "/v1/completions",
            json!({"prompt": prompt, "max_tokens": max_tokens}),
        ),
        ("/v1/embeddings", json!({"input": prompt})),
        ("/v1/responses", json!({"input": prompt, "stream": true})),
        (
            "/v1/messages",
            json!({"messages": messages, "max_tokens": max_tokens, "stream": true}),
        ),
        ("/generate", json!({"inputs": prompt})),
        ("/generate_stream", json!({"inputs": prompt})),
    ];
    let engines =
        join_all([(); 8].map(|()| MockEngine::start(|_| event_stream(stream::pending())))).await;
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
    gateway.wait_for_ready(8).await;
    for (path, body) in requests {
        let read_to_end =
            |request: RequestBuilder| async { request.send().await.unwrap().bytes().await };
        let held: JoinSet<_> = (0..480)
            .map(|_| read_to_end(gateway.post(path, &body)))
            .collect();
        let received = || {
            engines
                .iter()
                .map(|engine| engine.received.lock().len())
                .collect::<Vec<_>>()
        };
        eventually("all requests have arrived", async || {
            received().iter().sum::<usize>() == 480
        })
        .await;
        assert!(
            received().iter().all(|count| (1..=64).contains(count)),
            "{path}: {:?}",
            received()
        );
        gateway.wait_for_workers("in_flight", &received()).await;
        drop(held);
        gateway.wait_for_workers("in_flight", &[0; 8]).await;
        for engine in &engines {
            engine.received.lock().clear();
        }
    }
}

#[tokio::test]
async fn conversations_and_named_prefixes_stay_on_the_workers_that_cached_them() {
    // A cache miss has to cost far more than a busy machine can add to a request, or moving to
    // another worker could look like a gain.
    let pool = Pool::start(
        Topology::Sidecar,
        &["--step 20ms --per-prefill-token 0.5ms"; 3],
        "",
    )
    .await;
    // This sends a conversation's first `turns` messages, of 800 tokens each, and returns how many
    // tokens the engine had cached.
    let send_turn = async |conversation: u32, turns: usize| {
        let message = |turn| {
            json!({
                "role": "user",
                "content": format!("c{conversation}t{turn} ").repeat(800),
            })
        };
        let body = json!({"messages": (0..turns).map(message).collect::<Value>(), "max_tokens": 2});
        let reply = json_of(pool.gateway.post(CHAT_PATH, &body)).await;
        reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            .as_u64()
            .unwrap()
    };
    assert_eq!(
        join_all((0..6).map(|conversation| send_turn(conversation, 1))).await,
        [0; 6]
    );
    for turns in 2..=4 {
        for conversation in 0..6 {
            assert_eq!(
                send_turn(conversation, turns).await,
                800 * (turns as u64 - 1)
            );
        }
    }
    assert!(
        pool.engine_stats("received")
            .await
            .iter()
            .all(|&count| count > 0)
    );

    // A ticket request has no prompt, but it may name its prefix.
    let url_for = async |prefix: &str| {
        let request = pool.gateway.route_request(
            json!({"endpoint": "llm", "api_key": API_KEY, "cost": 1, "prefix": prefix}),
        );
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
    let pool = Pool::start(Topology::Bare, &["--step 50ms"; 2], "").await;
    let send_directly = || {
        HTTP.post(format!("{}/generate_stream", pool.engines[0].url))
            .json(&tgi_body(ENDLESS_TOKENS))
            .send()
    };
    let foreign = join_all((0..12).map(|_| send_directly())).await;
    // `foreign` counts an engine's requests that did not come through usher.
    pool.gateway.wait_for_workers("foreign", &[12, 0]).await;
    let _own = join_all((0..6).map(|_| pool.gateway.stream_request(ENDLESS_TOKENS).send())).await;
    assert_eq!(pool.engine_stats("open").await, [12, 6]);
    drop(foreign);
    pool.gateway.wait_for_workers("foreign", &[0, 0]).await;
}

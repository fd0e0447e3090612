//! Tests of an endpoint's queue, which proxied requests and ticket requests share, and of the
//! limits of API keys.

use super::*;

/// A `max_tokens` that the simulated engine still accepts. The reply outlasts the test even at 1 ms
/// for each token.
const MAX_TOKENS: u32 = 1_000_000;

/// Starts a pool that runs one request at a time. Each of `keys` is an API key's name, which is
/// also its secret, and the rest of its TOML table.
async fn pool_with_one_slot(keys: &[(&str, &str)]) -> Pool {
    let tables = keys.iter().map(|(name, settings)| {
        format!("[[keys]]\nname = '{name}'\nsecret = '{name}'\n{settings}\n")
    });
    let gateway = Gateway::start_at(
        unique_address(),
        &tables.collect::<String>(),
        "stall_timeout = '10m'",
    )
    .await;
    let engine = Engine::start("--slots 1 --step 1ms").await;
    let sidecars = vec![Sidecar::start(&gateway.url, &engine.url, "")];
    gateway.wait_for_ready(1).await;
    Pool {
        gateway,
        engines: vec![engine],
        sidecars,
    }
}

impl Gateway {
    /// Builds an unstreamed chat request that uses the secret `key`.
    fn chat_request_as(&self, key: &str, max_tokens: u32) -> RequestBuilder {
        self.post_as(key, CHAT_PATH)
            .json(&chat_body(max_tokens, false))
    }

    /// Builds a request for a ticket that uses the secret `key`. Its cost (the expected output) is
    /// one token.
    fn ticket_request_as(&self, key: &str) -> RequestBuilder {
        self.route_request(json!({"endpoint": "llm", "api_key": key, "cost": 1}))
    }

    async fn wait_for_queue_depth(&self, count: usize) {
        eventually(&format!("{count} requests are queued"), async || {
            self.endpoint_status().await["queue_depth"] == count
        })
        .await;
    }
}

#[tokio::test]
async fn the_queue_orders_by_priority_then_by_fairness_between_keys_then_by_deadline() {
    let pool = pool_with_one_slot(&[("flood", ""), ("light", ""), ("vip", "priority = 5")]).await;
    let gateway = &pool.gateway;
    // The first request takes the slot, and the rest queue in this order. `x-usher-priority` can
    // only lower a key's priority, so 100 changes nothing and -1 puts that request last.
    let requests = [
        gateway.chat_request_as("flood", 9),
        gateway.chat_request_as("flood", 9),
        gateway
            .chat_request_as("flood", 9)
            .header("x-usher-priority", "100"),
        gateway
            .chat_request_as("flood", 9)
            .header("x-usher-max-wait", "20s"),
        gateway
            .chat_request_as("vip", 9)
            .header("x-usher-priority", "-1"),
        gateway.chat_request_as("light", 9),
        gateway.chat_request_as("vip", 9),
    ];
    pool.engines[0].pause().await;
    let mut replies = Vec::new();
    for (waiting, request) in requests.into_iter().enumerate() {
        replies.push(tokio::spawn(async {
            request.send().await.unwrap().json::<Value>().await.unwrap()["id"].clone()
        }));
        wait_for_open_requests(&pool.engines, 1).await;
        gateway.wait_for_queue_depth(waiting).await;
    }
    pool.engines[0].resume().await;
    // The engine numbers its replies, so each id tells the position in which that request ran.
    let order: Vec<_> = join_all(replies)
        .await
        .into_iter()
        .map(Result::unwrap)
        .collect();
    assert_eq!(
        order,
        [1, 5, 6, 3, 7, 4, 2].map(|number| format!("sim-{number}"))
    );
}

#[tokio::test]
async fn a_request_that_leaves_the_queue_or_runs_out_of_time_never_reaches_the_engine() {
    let pool = pool_with_one_slot(&[]).await;
    let gateway = &pool.gateway;
    let running = gateway.stream_request(MAX_TOKENS).send().await.unwrap();
    let leaving = spawn_stream(gateway.stream_request(1));
    gateway.wait_for_queue_depth(1).await;
    leaving.abort();
    gateway.wait_for_queue_depth(0).await;

    let timed_out = gateway
        .stream_request(1)
        .header("x-usher-max-wait", "50ms")
        .send()
        .await
        .unwrap();
    assert!(timed_out.status() == 503 && timed_out.headers().contains_key("retry-after"));
    assert!(
        gateway.decisions(&timed_out).await[0]["reason"]
            .as_str()
            .unwrap()
            .contains("50ms")
    );
    let ticket_request =
        gateway.route_request(json!({"endpoint": "llm", "api_key": API_KEY, "max_wait": 0.05}));
    assert_refused(ticket_request, 503, "50ms").await;
    drop(running);
    assert_eq!(status_of(gateway.chat_request_as(API_KEY, 1)).await, 200);
    assert_eq!(pool.total_stat("received").await, 2);
}

#[tokio::test]
async fn each_limit_of_a_key_refuses_with_its_name_and_retry_after() {
    let pool = pool_with_one_slot(&[
        ("requests", "requests_per_minute = 2"),
        ("tokens", "tokens_per_minute = 1000"),
        ("concurrent", "max_concurrent = 1"),
        ("tickets", "max_unused_tickets = 1"),
    ])
    .await;
    let gateway = &pool.gateway;
    // This checks that the refusal names the limit, and returns its `Retry-After`.
    let expect_429 = async |request: RequestBuilder, limit: &str| {
        let reply = request.send().await.unwrap();
        let retry_after_seconds: u32 = reply.headers()["retry-after"]
            .to_str()
            .unwrap()
            .parse()
            .unwrap();
        assert!(reply.status() == 429 && reply.text().await.unwrap().contains(limit));
        retry_after_seconds
    };

    assert_eq!(
        join_all([(); 2].map(|()| status_of(gateway.chat_request_as("requests", 1)))).await,
        [200; 2]
    );
    assert!(
        (2..=30).contains(
            &expect_429(gateway.ticket_request_as("requests"), "requests_per_minute").await
        )
    );

    // This request is charged an estimate. The engine refuses it, so the charge is refunded.
    assert_eq!(
        status_of(gateway.chat_request_as("tokens", TOO_MANY_TOKENS)).await,
        400
    );
    gateway
        .wait_for_metric("usher_requests_total{endpoint=\"llm\",outcome=\"invalid\"} 1")
        .await;
    assert_eq!(status_of(gateway.chat_request_as("tokens", 900)).await, 200);
    // So long an output is charged in full only once its worker has reported it.
    gateway
        .wait_for_metric("usher_requests_total{endpoint=\"llm\",outcome=\"completed\"} 3")
        .await;
    assert!(expect_429(gateway.chat_request_as("tokens", 900), "tokens_per_minute").await > 1);

    let ticket = json_of(gateway.ticket_request_as("concurrent")).await;
    let running = post_with_ticket(&ticket, "/generate_stream", &tgi_body(MAX_TOKENS))
        .send()
        .await
        .unwrap();
    expect_429(gateway.chat_request_as("concurrent", 1), "max_concurrent").await;
    drop(running);
    gateway.wait_for_workers("in_flight", &[0]).await;
    let running = gateway
        .post_as("concurrent", CHAT_PATH)
        .json(&chat_body(MAX_TOKENS, true))
        .send()
        .await
        .unwrap();
    expect_429(gateway.ticket_request_as("concurrent"), "max_concurrent").await;
    drop(running);

    let ticket = json_of(gateway.ticket_request_as("tickets")).await;
    expect_429(gateway.ticket_request_as("tickets"), "max_unused_tickets").await;
    assert_eq!(
        status_of(post_with_ticket(&ticket, "/generate", &tgi_body(1))).await,
        200
    );
    gateway.wait_for_workers("in_flight", &[0]).await;
    assert_eq!(status_of(gateway.ticket_request_as("tickets")).await, 200);
}

/// The engine runs 8 of the 20 requests and queues the rest, which its gauges show. The worker then
/// gets 10 slots (an eighth more than 8, plus 1), and further requests wait at the gateway.
#[tokio::test]
async fn the_slots_of_an_engine_that_does_not_report_them_are_learned_from_its_queue() {
    let pool = Pool::start(Topology::Sidecar, &["--api openai --slots 8"], "").await;
    let _flood: tokio::task::JoinSet<_> = (0..20)
        .map(|_| pool.gateway.stream_request(MAX_TOKENS).send())
        .collect();
    eventually("the worker has a number of slots", async || {
        pool.gateway.worker_fields("engine").await[0]["slots"] == 10
    })
    .await;
    let _next = spawn_stream(pool.gateway.stream_request(1));
    pool.gateway.wait_for_queue_depth(1).await;
}

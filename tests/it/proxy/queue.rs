//! The one queue, and the keys' limits.

use super::*;

/// Runs one request at a time, and has a key of each of these names and settings.
async fn one_slot(keys: &[(&str, &str)]) -> Pool {
    let tables = keys.iter().map(|(name, settings)| {
        format!("[[keys]]\nname = '{name}'\nsecret = '{name}'\n{settings}\n")
    });
    let gateway = Gateway::start_at(
        own_address(),
        &tables.collect::<String>(),
        "stall_timeout = '10m'",
    )
    .await;
    let engine = Engine::start("--slots 1 --step 1ms").await;
    let sidecars = vec![Sidecar::start(&gateway.url, &engine.url, "")];
    gateway.until_ready(1).await;
    Pool {
        gateway,
        engines: vec![engine],
        sidecars,
    }
}

impl Gateway {
    fn chat_as(&self, key: &str, max_tokens: u32) -> RequestBuilder {
        self.post_as(key, CHAT).json(&chat(max_tokens, false))
    }

    fn ask_as(&self, key: &str) -> RequestBuilder {
        self.route(json!({"endpoint": "llm", "api_key": key, "cost": 1}))
    }

    async fn until_waiting(&self, count: usize) {
        eventually(&format!("{count} wait"), async || {
            self.endpoint().await["queue_depth"] == count
        })
        .await;
    }
}

#[tokio::test]
async fn priority_goes_first_then_a_light_key_and_within_a_key_the_earlier_deadline() {
    let pool = one_slot(&[("flood", ""), ("light", ""), ("vip", "priority = 5")]).await;
    let gateway = &pool.gateway;
    let requests = [
        gateway.chat_as("flood", 9),
        gateway.chat_as("flood", 9),
        gateway
            .chat_as("flood", 9)
            .header("x-usher-priority", "100"),
        gateway
            .chat_as("flood", 9)
            .header("x-usher-max-wait", "20s"),
        gateway.chat_as("vip", 9).header("x-usher-priority", "-1"),
        gateway.chat_as("light", 9),
        gateway.chat_as("vip", 9),
    ];
    pool.engines[0].pause().await;
    let mut replies = Vec::new();
    for (waiting, request) in requests.into_iter().enumerate() {
        replies.push(tokio::spawn(async {
            request.send().await.unwrap().json::<Value>().await.unwrap()["id"].clone()
        }));
        until_open(&pool.engines, 1).await;
        gateway.until_waiting(waiting).await;
    }
    pool.engines[0].resume().await;
    // The engine numbers its replies.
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
    let pool = one_slot(&[]).await;
    let gateway = &pool.gateway;
    let running = gateway.stream(1_000_000).send().await.unwrap();
    let leaving = in_background(gateway.stream(1));
    gateway.until_waiting(1).await;
    leaving.abort();
    gateway.until_waiting(0).await;

    let late = gateway
        .stream(1)
        .header("x-usher-max-wait", "50ms")
        .send()
        .await
        .unwrap();
    assert!(late.status() == 503 && late.headers().contains_key("retry-after"));
    assert!(
        gateway.decisions(&late).await[0]["reason"]
            .as_str()
            .unwrap()
            .contains("50ms")
    );
    let ticket = gateway.route(json!({"endpoint": "llm", "api_key": KEY, "max_wait": 0.05}));
    assert_refused(ticket, 503, "50ms").await;
    drop(running);
    assert_eq!(status_of(gateway.chat_as(KEY, 1)).await, 200);
    assert_eq!(pool.total("received").await, 2);
}

#[tokio::test]
async fn each_limit_of_a_key_refuses_with_its_name_and_a_time_to_come_back() {
    let pool = one_slot(&[
        ("requests", "requests_per_minute = 2"),
        ("tokens", "tokens_per_minute = 1000"),
        ("concurrent", "max_concurrent = 1"),
        ("tickets", "max_unused_tickets = 1"),
    ])
    .await;
    let gateway = &pool.gateway;
    let refused = async |request: RequestBuilder, limit: &str| {
        let reply = request.send().await.unwrap();
        let pause: u32 = reply.headers()["retry-after"]
            .to_str()
            .unwrap()
            .parse()
            .unwrap();
        assert!(reply.status() == 429 && reply.text().await.unwrap().contains(limit));
        pause
    };

    assert_eq!(
        join_all([(); 2].map(|()| status_of(gateway.chat_as("requests", 1)))).await,
        [200; 2]
    );
    assert!((2..=30).contains(&refused(gateway.ask_as("requests"), "requests_per_minute").await));

    // The engine turns this down, so its estimate of the whole limit comes back.
    assert_eq!(status_of(gateway.chat_as("tokens", 2_000_000)).await, 400);
    gateway
        .until_metric("usher_requests_total{endpoint=\"llm\",outcome=\"invalid\"} 1")
        .await;
    assert_eq!(status_of(gateway.chat_as("tokens", 900)).await, 200);
    assert!(refused(gateway.chat_as("tokens", 900), "tokens_per_minute").await > 1);

    let ticket: Value = gateway
        .ask_as("concurrent")
        .send()
        .await
        .unwrap()
        .json()
        .await
        .unwrap();
    let running = spend(&ticket, "/generate_stream", &tgi(1_000_000))
        .send()
        .await
        .unwrap();
    refused(gateway.chat_as("concurrent", 1), "max_concurrent").await;
    drop(running);
    gateway.until("in_flight", &[0]).await;
    let running = gateway
        .post_as("concurrent", CHAT)
        .json(&chat(1_000_000, true))
        .send()
        .await
        .unwrap();
    refused(gateway.ask_as("concurrent"), "max_concurrent").await;
    drop(running);

    let ticket: Value = gateway
        .ask_as("tickets")
        .send()
        .await
        .unwrap()
        .json()
        .await
        .unwrap();
    refused(gateway.ask_as("tickets"), "max_unused_tickets").await;
    assert_eq!(status_of(spend(&ticket, "/generate", &tgi(1))).await, 200);
    gateway.until("in_flight", &[0]).await;
    assert_eq!(status_of(gateway.ask_as("tickets")).await, 200);
}

#[tokio::test]
async fn an_engine_that_does_not_tell_its_slots_shows_them_by_its_queue() {
    let pool = Pool::start(Way::Sidecar, &["--api openai --slots 8"], "").await;
    let _flood: tokio::task::JoinSet<_> = (0..20)
        .map(|_| pool.gateway.stream(1_000_000).send())
        .collect();
    eventually("it has a limit", async || {
        pool.gateway.workers("engine").await[0]["slots"] == 10
    })
    .await;
    let _next = in_background(pool.gateway.stream(1));
    pool.gateway.until_waiting(1).await;
}

//! What the gateway records of each request's outcome, and how it shows errors.

use nix::sys::signal::Signal;

use super::*;

/// Waits for the closing line of the request that got `reply`, and returns that request's entries.
async fn closed_entries(gateway: &Gateway, reply: &Response) -> Value {
    let id = reply.headers()["x-request-id"].to_str().unwrap();
    let closing_line = format!("request ended request_id=\"{id}\"");
    gateway.process.wait_for_output(&closing_line).await;
    assert_eq!(gateway.process.output().matches(&closing_line).count(), 1);
    gateway.decisions(reply).await
}

#[tokio::test]
async fn a_request_shows_its_outcome_times_and_tokens_in_both_flows() {
    for topology in TOPOLOGIES {
        let pool = Pool::start(topology, &[FAST_ENGINE], "").await;
        let gateway = &pool.gateway;
        let plain = gateway.completion_request(API_KEY, 7).send().await.unwrap();
        let entry = &closed_entries(gateway, &plain).await[0];
        assert_eq!(entry["outcome"], "completed");
        assert_eq!(entry["usage"]["completion_tokens"], 7);
        assert!(
            entry["duration_ms"].is_u64() && entry["ttft_ms"].is_null(),
            "{entry}"
        );

        let routed = gateway.ticket_request().send().await.unwrap();
        assert_eq!(gateway.decisions(&routed).await[0]["outcome"], "open");
        let id = routed.headers()["x-request-id"].to_str().unwrap();
        let lookup = format!("{}/api/requests/{id}", gateway.admin_url);
        let ticket = routed.json().await.unwrap();
        let request = post_with_ticket(&ticket, CHAT_PATH, &chat_body(20, true));
        assert!(is_whole(request.send().await.unwrap()).await);
        eventually("the ticket's outcome is known", async || {
            get_json(lookup.clone()).await[0]["outcome"] == "completed"
        })
        .await;
        let entry = &get_json(lookup).await[0];
        assert!(entry["ttft_ms"].as_u64().unwrap() <= entry["duration_ms"].as_u64().unwrap());
        assert_eq!(entry["usage"]["completion_tokens"], 20);

        let status = gateway.endpoint_status().await;
        assert_eq!(status["health"]["state"], "ok");
        assert!(status["latency"]["duration_p50_ms"].is_u64());
    }
}

#[tokio::test]
async fn refused_requests_can_be_looked_up_and_do_not_count_against_the_endpoint() {
    let pool = Pool::start(Topology::Bare, &[FAST_ENGINE], "").await;
    let gateway = &pool.gateway;
    let secret = gateway.create_key("few --requests-per-minute 1").await;
    assert_eq!(status_of(gateway.completion_request(&secret, 1)).await, 200);
    for (request, outcome, key, message) in [
        (
            gateway.completion_request("wrong", 1),
            "invalid",
            "",
            "API key",
        ),
        (
            gateway.post(CHAT_PATH, &json!({"model": "no"})),
            "invalid",
            "app",
            "no endpoint",
        ),
        (
            gateway.route_request(json!({"endpoint": "no", "api_key": API_KEY})),
            "invalid",
            "app",
            "no endpoint",
        ),
        (
            gateway.stream_request(TOO_MANY_TOKENS),
            "invalid",
            "app",
            "400",
        ),
        (
            gateway.completion_request(&secret, 1),
            "refused",
            "few",
            "requests_per_minute",
        ),
    ] {
        let reply = request.send().await.unwrap();
        let entry = &closed_entries(gateway, &reply).await[0];
        assert!(
            entry["outcome"] == outcome && entry["key"] == key,
            "{entry}"
        );
        assert!(
            entry["failure"].as_str().unwrap().contains(message),
            "{entry}"
        );
    }
    let status = gateway.endpoint_status().await;
    assert_eq!(status["health"]["state"], "ok");
    assert!(status["recent"]["limited"] == 1 && status["recent"]["invalid"] == 1);
    let recent = get_json(format!("{}/api/requests", gateway.admin_url)).await;
    assert_eq!(recent["failed"].as_array().unwrap().len(), 5);

    let text = gateway.run_command("status").await;
    let (_, early) = text.split_once("before reaching an endpoint:\n").unwrap();
    let lines: Vec<_> = early.lines().collect();
    assert!(lines[0].starts_with("Key app: 2 requests, 2 invalid; the latest"));
    assert!(lines[1].starts_with("No valid key: 1 request, 1 invalid; the latest"));
}

#[tokio::test]
async fn each_failure_counts_once_for_its_endpoint_its_worker_and_its_key() {
    for topology in TOPOLOGIES {
        let pool = Pool::start(topology, &[FAST_ENGINE], "").await;
        let gateway = &pool.gateway;
        pool.engines[0].set_faults(json!({"fail_every": 3})).await;
        let mut failed = 0;
        for _ in 0..12 {
            let reply = gateway.completion_request(API_KEY, 2).send().await.unwrap();
            failed += u64::from(reply.status() != 200);
            closed_entries(gateway, &reply).await;
        }
        assert!(failed >= 3);
        let status = gateway.endpoint_status().await;
        assert_eq!(status["health"]["state"], "failing");
        assert_eq!(status["recent"]["failed"], failed);
        assert_eq!(status["key_errors"][0]["failed"], failed);
        let worker = &status["workers"][0];
        assert_eq!(worker["failed"], failed);
        let message = &status["recent"]["last_error"]["message"];
        assert_eq!(*message, worker["last_error"]["message"]);
        let series = r#"usher_requests_total{endpoint="llm",outcome="failed"}"#;
        assert_eq!(gateway.metric(series).await, failed as f64);
    }
}

#[tokio::test]
async fn a_stream_that_a_dying_sidecar_cuts_counts_as_failed_and_costs_nothing() {
    let pool = Pool::start(Topology::Sidecar, &[MANY_SLOTS], "").await;
    let gateway = &pool.gateway;
    let reply = gateway.stream_request(ENDLESS_TOKENS).send().await.unwrap();
    pool.sidecars[0].process.signal(Signal::SIGKILL);
    let entry = &closed_entries(gateway, &reply).await[0];
    assert!(
        entry["outcome"] == "failed" && entry["ttft_ms"].is_u64(),
        "{entry}"
    );
    for line in [
        r#"usher_requests_total{endpoint="llm",outcome="failed"} 1"#,
        r#"usher_proxy_requests_total{endpoint="llm",outcome="worker_failed"} 1"#,
        r#"usher_proxy_requests_total{endpoint="llm",outcome="ok"} 0"#,
    ] {
        gateway.wait_for_metric(line).await;
    }
    assert_eq!(gateway.worker_fields("failed").await, [1]);
    assert_eq!(gateway.usage().await, json!([]));
}

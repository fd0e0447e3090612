//! Teams, budgets, token prices, and what a key is told about its own limits.

use super::*;

/// Every request here has a prompt of 3 tokens and this many of output, which makes 100.
const OUTPUT: u32 = 97;
/// With these prices, each such request costs $0.10.
const PRICES: &str = "input_price = 1000\noutput_price = 1000\n";

/// Sends requests at once, taking the secrets in turn, and counts those that are served.
async fn burst(gateway: &Gateway, secrets: &[&str], requests: usize) -> usize {
    let secrets = secrets.iter().cycle().take(requests);
    let sent = secrets.map(|secret| status_of(gateway.completion_request(secret, OUTPUT)));
    let statuses = join_all(sent).await;
    assert!(statuses.iter().all(|status| [200, 429].contains(status)));
    statuses.iter().filter(|status| **status == 200).count()
}

async fn own_usage(gateway: &Gateway, secret: &str) -> Value {
    json_of(
        HTTP.get(format!("{}/v1/usage", gateway.url))
            .bearer_auth(secret),
    )
    .await
}

#[tokio::test]
async fn sixty_requests_at_once_on_a_budget_for_ten_get_ten_answers_also_after_a_restart() {
    for topology in TOPOLOGIES {
        let Pool {
            mut gateway,
            engines,
            sidecars: _sidecars,
        } = Pool::start(topology, &[FAST_ENGINE], "").await;
        let secret = gateway.create_key("small --tokens-per-day 1000").await;
        assert_eq!(burst(&gateway, &[&secret], 60).await, 10);
        assert_eq!(engines[0].stat("completed").await, 10);

        assert_eq!(gateway.usage().await[0]["requests"], 10);
        gateway.restart().await;
        let reply = gateway.completion_request(&secret, 1).send().await.unwrap();
        assert_eq!(reply.status(), 429);
        assert_eq!(reply.headers()["x-should-retry"], "false");
        let error = reply.json::<Value>().await.unwrap()["error"].take();
        assert_eq!(error["code"], "budget_exceeded");
        let message = error["message"].as_str().unwrap();
        assert!(message.starts_with("key `small` has used up its tokens_per_day of 1000"));
        assert!(message.contains("T00:00:00Z"), "{message}");
        let ticket = gateway.route_request(json!({"endpoint": "llm", "api_key": secret}));
        assert_refused(ticket, 429, "tokens_per_day").await;

        gateway.wait_for_ready(1).await;
        gateway
            .run_command("keys update small --tokens-per-day 1200")
            .await;
        assert_eq!(burst(&gateway, &[&secret], 10).await, 2);
    }
}

#[tokio::test]
async fn a_teams_keys_share_its_dollars_and_their_usage_stays_with_the_team() {
    let toml = format!("{PRICES}[[teams]]\nname = 'search'\ndollars_per_month = 1\n");
    let pool = Pool::start(Topology::Sidecar, &[FAST_ENGINE], &toml).await;
    let gateway = &pool.gateway;
    let first = gateway.create_key("first --team search").await;
    let second = gateway.create_key("second --team search").await;
    assert_eq!(burst(gateway, &[&first], 8).await, 8);
    let ratio = r#"usher_budget_used_ratio{budget="dollars_per_month",name="search",scope="team"}"#;
    eventually("80% is used", async || {
        (gateway.metric(ratio).await - 0.8).abs() < 1e-9
    })
    .await;
    let usage = own_usage(gateway, &second).await;
    assert_eq!(usage["key"]["today"]["tokens"], 0);
    assert_eq!(usage["team"]["this_month"]["tokens"], 800);

    assert_eq!(burst(gateway, &[&first, &second], 20).await, 2);
    assert_refused(gateway.completion_request(&second, 1), 429, "team `search`").await;
    assert_eq!(burst(gateway, &[API_KEY], 3).await, 3);

    gateway.run_command("keys update first --team none").await;
    assert_eq!(burst(gateway, &[&first], 1).await, 1);
    eventually("all is billed", async || {
        let rows = gateway.usage().await;
        let rows = rows.as_array().unwrap().iter();
        rows.map(|row| row["requests"].as_u64().unwrap())
            .sum::<u64>()
            == 14
    })
    .await;
    let csv = gateway
        .run_command("keys usage first --by month --csv")
        .await;
    let lines: Vec<_> = csv.lines().collect();
    assert!(lines[0].ends_with(",dollars,team,cached_tokens,estimated_tokens,units"));
    assert!(
        lines[1].ends_with("-01T00:00:00Z,first,llm,1,3,97,0.100000,,0,0,0"),
        "{csv}"
    );
    assert!(lines[2].contains(",search,"), "{csv}");
    let of_team = get_json(format!("{}/api/usage?team=search", gateway.admin_url)).await;
    let rows = of_team.as_array().unwrap().iter();
    assert_eq!(
        rows.map(|row| row["requests"].as_u64().unwrap())
            .sum::<u64>(),
        10
    );
}

#[tokio::test]
async fn a_budget_in_workers_time_is_overshot_by_one_request_at_most() {
    let engine = Engine::start(FAST_ENGINE).await;
    let toml = format!(
        "[[endpoints.workers]]\nurl = '{}'\nprice = 3600",
        engine.url
    );
    let gateway = Gateway::start(&toml).await;
    gateway.wait_for_ready(1).await;
    // A second of the worker costs $1, and no request takes less than 97 ms.
    let secret = gateway.create_key("small --dollars-per-day 0.5").await;
    let served = burst(&gateway, &[&secret], 30).await;
    assert!((1..30).contains(&served), "{served}");
    assert_refused(gateway.completion_request(&secret, 1), 429, "has used up").await;
}

#[tokio::test]
async fn an_unused_ticket_gives_back_its_tokens_and_its_budget_and_then_cannot_be_used() {
    let pool = Pool::start(Topology::Sidecar, &[FAST_ENGINE], "ticket_hold = '1s'").await;
    let gateway = &pool.gateway;
    let limits = "--tokens-per-minute 100000 --tokens-per-day 1000";
    let secret = gateway.create_key(&format!("small {limits}")).await;
    let body = json!({"endpoint": "llm", "api_key": secret, "cost": 99_000});
    let hoarded = json_of(gateway.route_request(body.clone())).await;

    // This call waits for the budget, and then needs nearly the whole minute's tokens again.
    eventually("another ticket is given", async || {
        status_of(gateway.route_request(body.clone())).await == 200
    })
    .await;
    let late_use = post_with_ticket(&hoarded, "/generate", &tgi_body(1));
    assert_refused(late_use, 401, "expired").await;
    assert_eq!(
        own_usage(gateway, &secret).await["key"]["today"]["tokens"],
        0
    );
}

#[tokio::test]
async fn a_lapsed_ticket_stays_valid_until_max_concurrent_needs_its_place() {
    for topology in TOPOLOGIES {
        let pool = Pool::start(topology, &[FAST_ENGINE], "ticket_hold = '300ms'").await;
        let gateway = &pool.gateway;
        let secret = gateway.create_key("two --max-concurrent 2").await;
        let mut tickets = Vec::new();
        for _ in 0..4 {
            let body = json!({"endpoint": "llm", "api_key": secret});
            tickets.push(json_of(gateway.route_request(body)).await);
            gateway.wait_for_workers("reserved", &[0]).await;
        }
        for (ticket, status) in tickets.iter().zip([401, 401, 200, 200]) {
            let late_use = post_with_ticket(ticket, "/generate", &tgi_body(1));
            assert_eq!(status_of(late_use).await, status);
        }
    }
}

#[tokio::test]
async fn a_limited_key_is_told_what_is_left_and_high_output_limits_do_not_use_it_up() {
    let pool = Pool::start(Topology::Bare, &[MANY_SLOTS], "").await;
    let gateway = &pool.gateway;
    let limits = "--requests-per-minute 3 --tokens-per-minute 10000";
    let secret = gateway.create_key(&format!("few {limits}")).await;
    let mut replies = Vec::new();
    for (status, remaining) in [(200, "2"), (200, "1"), (200, "0"), (429, "0")] {
        let request = gateway.post_as(&secret, CHAT_PATH);
        let reply = request.json(&chat_body(9900, true)).send().await.unwrap();
        assert_eq!(reply.status(), status);
        let headers = reply.headers();
        assert_eq!(headers["x-ratelimit-remaining-requests"], remaining);
        assert_eq!(headers["x-ratelimit-limit-tokens"], "10000");
        assert!(
            headers["x-ratelimit-reset-requests"]
                .to_str()
                .unwrap()
                .ends_with('s')
        );
        replies.push(reply);
    }
    let unlimited = gateway.completion_request(API_KEY, 1).send().await.unwrap();
    assert!(
        !unlimited
            .headers()
            .contains_key("x-ratelimit-limit-requests")
    );
    let stranger = HTTP.get(format!("{}/v1/usage", gateway.url));
    assert_refused(stranger, 401, "no API key").await;
}

#[tokio::test]
async fn a_key_cannot_work_out_a_hidden_price_from_its_usage() {
    let pool = Pool::start(Topology::Bare, &[FAST_ENGINE], "hide_prices = true\n").await;
    let gateway = &pool.gateway;
    let flags = "small --dollars-per-day 5 --tokens-per-day 1000";
    let secret = gateway.create_key(flags).await;
    let usage = own_usage(gateway, &secret).await;
    assert_eq!(usage["key"]["today"], json!({"tokens": 0, "dollars": null}));
    assert_eq!(usage["team"], Value::Null);
    let budgets = usage["key"]["budgets"].as_array().unwrap();
    assert_eq!(budgets.len(), 2);
    for budget in budgets {
        let is_in_dollars = budget["budget"] == "dollars_per_day";
        assert_eq!(budget["used"].is_null(), is_in_dollars);
        assert_eq!(budget["remaining"].is_null(), is_in_dollars);
    }
}

//! Tests of API keys that are created while the gateway runs, of their teams, budgets, usage
//! and rotation, and of rotating the key that signs tickets.

use nix::sys::signal::Signal;

use crate::support::*;

#[tokio::test]
async fn a_key_is_created_scoped_limited_expired_and_revoked_while_running() {
    let engine = Engine::start("").await;
    let mut gateway = Gateway::start(&format!(
        "workers = [{{ url = '{}' }}]\n[[endpoints]]\nname = 'other'",
        engine.url
    ))
    .await;
    let secret = gateway.create_key("team/a --endpoint other").await;
    assert_refused(gateway.completion_request(&secret, 1), 403, "may not use").await;
    gateway
        .run_command("keys update team/a --all-endpoints --requests-per-minute 1")
        .await;
    assert_eq!(status_of(gateway.completion_request(&secret, 1)).await, 200);
    // Creating another key reloads all keys, which must not reset this key's rate limit.
    gateway.create_key("another").await;
    assert_refused(
        gateway.completion_request(&secret, 1),
        429,
        "requests_per_minute of 1",
    )
    .await;

    gateway
        .run_command("keys update team/a --requests-per-minute none --expires now")
        .await;
    assert_refused(gateway.completion_request(&secret, 1), 401, "has expired").await;
    gateway
        .run_command("keys update team/a --expires 30d")
        .await;
    let printed = gateway.process.output() + &gateway.run_command("keys list --json").await;
    gateway.restart().await;
    assert_eq!(status_of(gateway.completion_request(&secret, 1)).await, 200);

    gateway.run_command("keys revoke team/a").await;
    assert_refused(
        gateway.completion_request(&secret, 1),
        401,
        "has been revoked",
    )
    .await;
    // The secret is shown once, when the key is created. It is in no log, listing or database file.
    let stored = std::fs::read(gateway.process.folder.path().join("usher.db")).unwrap();
    assert!(!printed.contains(&secret) && !String::from_utf8_lossy(&stored).contains(&secret));
    for (command, message) in [
        ("create team/a", "there is or was a key `team/a`"),
        ("update team/a --expires never", "revoked for good"),
        ("revoke app", "is in the config file"),
        (&format!("revoke {secret}"), "there is no key of this name"),
        ("create b --endpoint othr", "did you mean `other`?"),
        (
            "create b --max-concurrent 0",
            "max_concurrent: must be a whole number from 1",
        ),
        ("create =cmd", "name: a name is"),
    ] {
        gateway
            .start_command(&format!("keys {command}"))
            .assert_fails_with(message)
            .await;
    }
    gateway.process.wait_for_output("name: a name is").await;
    assert!(!gateway.process.output().contains(&secret));
}

#[tokio::test]
async fn a_key_is_barred_from_fallbacks_and_allowed_again() {
    let config = "[[keys]]\nname = 'listed'\nsecret = 'another-secret'\nallow_fallback = false";
    let gateway = Gateway::start(config).await;
    let key_url = |name| format!("{}/api/keys/{name}", gateway.admin_url);
    let is_allowed = async |name| get_json(key_url(name)).await["allow_fallback"].clone();
    gateway.create_key("open").await;
    gateway.create_key("private --allow-fallback false").await;
    gateway
        .run_command("keys update private --priority 1")
        .await;
    assert_eq!(is_allowed("app").await, true);
    assert_eq!(is_allowed("listed").await, false);
    assert_eq!(is_allowed("open").await, true);
    assert_eq!(is_allowed("private").await, false);
    let listing = gateway.run_command("keys list").await;
    let barred: Vec<_> = listing
        .lines()
        .filter(|row| row.contains("barred"))
        .collect();
    assert!(
        matches!(barred[..], [a, b] if a.contains("listed") && b.contains("private")),
        "{listing}"
    );

    for wrong in [json!(null), json!(0), json!("no")] {
        let change = HTTP
            .patch(key_url("private"))
            .json(&json!({"allow_fallback": wrong}));
        assert_refused(change, 400, "allow_fallback: must be true or false").await;
    }
    gateway
        .run_command("keys update private --allow-fallback true")
        .await;
    assert_eq!(is_allowed("private").await, true);
}

#[tokio::test]
async fn a_team_and_budgets_are_set_listed_and_removed_and_the_key_outlasts_its_team() {
    let engine = Engine::start("").await;
    let workers = format!("workers = [{{ url = '{}' }}]", engine.url);
    let gateway = Gateway::start(&format!("{workers}\n[[teams]]\nname = 'search'")).await;
    let secret = gateway
        .create_key("a --team search --dollars-per-day 2.50 --tokens-per-month 9000000000")
        .await;
    let listing = gateway.run_command("keys list").await;
    assert!(
        listing.contains("search") && listing.contains("9000000000 tokens/month, $2.5/day"),
        "{listing}"
    );
    let url = format!("{}/api/keys/a", gateway.admin_url);
    for (change, message) in [
        (json!({"team": "serch"}), "did you mean `search`?"),
        (json!({"team": 7}), "team: must be a team's name"),
        (json!({"dollars_per_month": 0}), "must be dollars above 0"),
        (json!({"dollars_per_day": "NaN"}), "must be dollars above 0"),
        (json!({"tokens_per_day": 1.5}), "must be a whole number"),
    ] {
        assert_refused(HTTP.patch(&url).json(&change), 400, message).await;
    }

    gateway.reload_with("name = 'search'", "name = 'ads'");
    gateway.process.wait_for_output("has been reloaded").await;
    assert_eq!(status_of(gateway.completion_request(&secret, 1)).await, 200);
    let settings_after = async |flags: &str| {
        gateway.run_command(&format!("keys update a {flags}")).await;
        let key = get_json(url.clone()).await;
        json!([key["team"], key["dollars_per_day"], key["tokens_per_month"]])
    };
    assert_eq!(
        settings_after("--tokens-per-month none").await,
        json!(["search", 2.5, null])
    );
    assert_eq!(
        settings_after("--team none --dollars-per-day none").await,
        json!([null, null, null])
    );
}

/// Returns the route key that Vast's SDK is given for `secret`.
async fn route_key(gateway: &Gateway, secret: &str) -> String {
    let listing = HTTP.get(format!("{}/api/v0/endptjobs/", gateway.url));
    let listing = json_of(listing.bearer_auth(secret)).await;
    listing["results"][0]["api_key"].as_str().unwrap().into()
}

/// Rotates a key, and returns the new secret.
async fn rotate(gateway: &Gateway, arguments: &str) -> String {
    let printed = gateway
        .run_command(&format!("keys rotate {arguments}"))
        .await;
    let secret = printed.lines().find(|line| line.starts_with("usher-"));
    secret.unwrap().into()
}

/// Returns the statuses of a proxied request with `secret`, and of `/route/` with `route_key`.
async fn statuses(gateway: &Gateway, secret: &str, route_key: &str) -> [u16; 2] {
    let route = gateway.route_request(json!({"endpoint": "llm", "api_key": route_key}));
    [
        status_of(gateway.completion_request(secret, 1)).await,
        status_of(route).await,
    ]
}

#[tokio::test]
async fn an_old_secret_and_its_route_keys_work_only_during_their_grace() {
    let engine = Engine::start("").await;
    let (mut gateway, _) = Topology::Bare.start(&engine.url, "").await;
    // The name ends like the route that rotates a key.
    let first = gateway.create_key("a/rotate").await;
    let first_route_key = route_key(&gateway, &first).await;
    let second = rotate(&gateway, "a/rotate").await;
    let second_route_key = route_key(&gateway, &second).await;
    gateway.restart().await;
    gateway.wait_for_ready(1).await;
    assert_eq!(statuses(&gateway, &first, &first_route_key).await, [200; 2]);
    assert_eq!(
        statuses(&gateway, &second, &second_route_key).await,
        [200; 2]
    );
    assert_eq!(route_key(&gateway, &first).await, first_route_key);
    assert_ne!(second_route_key, first_route_key);

    let third = rotate(&gateway, "a/rotate --grace 1s").await;
    assert_eq!(statuses(&gateway, &first, &first_route_key).await, [401; 2]);
    eventually("the grace period ends", async || {
        statuses(&gateway, &second, &second_route_key).await == [401; 2]
    })
    .await;
    assert_refused(gateway.completion_request(&second, 1), 401, "was rotated").await;
    assert_eq!(status_of(gateway.completion_request(&third, 1)).await, 200);

    rotate(&gateway, "a/rotate --grace 0").await;
    assert_refused(gateway.completion_request(&third, 1), 401, "was rotated").await;
    assert!(!gateway.process.output().contains(&third));
}

#[tokio::test]
async fn both_secrets_of_a_rotated_key_share_its_limits_and_its_revocation() {
    let engine = Engine::start("").await;
    let (gateway, _) = Topology::Bare.start(&engine.url, "").await;
    let old = gateway.create_key("a --requests-per-minute 1").await;
    assert_eq!(status_of(gateway.completion_request(&old, 1)).await, 200);
    let url = format!("{}/api/keys/a", gateway.admin_url);
    assert_refused(HTTP.post(&url), 405, "does not take POST").await;
    let rotated = json_of(HTTP.post(format!("{url}/rotate"))).await;
    let secrets = [&old, rotated["secret"].as_str().unwrap()];
    for secret in secrets {
        let request = gateway.completion_request(secret, 1);
        assert_refused(request, 429, "requests_per_minute").await;
    }
    gateway.run_command("keys revoke a").await;
    for secret in secrets {
        assert_refused(gateway.completion_request(secret, 1), 401, "revoked").await;
    }
    for (arguments, message) in [
        ("a", "revoked for good; create another"),
        ("app", "is in the config file; change it there"),
        ("b", "there is no key of this name"),
        (
            "a --grace 31d",
            "grace: must be a duration from 0 to 30 days",
        ),
    ] {
        let mut command = gateway.start_command(&format!("keys rotate {arguments}"));
        command.assert_fails_with(message).await;
    }
}

/// In each round the key `team` makes a proxied request, the key `app` uses a ticket, and the
/// gateway restarts.
#[tokio::test]
async fn usage_is_kept_for_each_key_across_restarts_and_exported() {
    let engine = Engine::start("").await;
    let (mut gateway, _sidecar) = gateway_and_sidecar(&engine.url, "--price 3600").await;
    let secret = gateway.create_key("team").await;
    for round in 1..=2 {
        assert_eq!(
            status_of(gateway.completion_request(&secret, 20)).await,
            200
        );
        assert_eq!(
            status_of(post_with_ticket(
                &gateway.ticket().await,
                "/generate",
                &tgi_body(5)
            ))
            .await,
            200
        );
        gateway
            .wait_for_metric(r#"usher_requests_total{endpoint="llm",outcome="completed"} 2"#)
            .await;
        gateway.process.signal(Signal::SIGTERM);
        assert_eq!(gateway.process.exit_code().await, Some(0));
        gateway.restart().await;
        let usage = gateway.usage().await;
        let counts = |row: &Value| json!([row["key"], row["requests"], row["completion_tokens"]]);
        assert_eq!(
            [counts(&usage[0]), counts(&usage[1])],
            [
                json!(["app", round, 5 * round]),
                json!(["team", round, 20 * round])
            ]
        );
        // The 20 tokens have 19 gaps of at least 12 ms each, the simulated engine's default
        // `--step`. At $3,600 an hour, a second costs a dollar.
        assert!(
            usage[1]["dollars"].as_f64() >= Some(0.012 * 19.0 * f64::from(round)),
            "{usage}"
        );
        gateway.wait_for_ready(1).await;
    }
    let csv = gateway.run_command("keys usage team --csv").await;
    assert!(
        csv.starts_with(
            "start,key,endpoint,requests,prompt_tokens,completion_tokens,dollars,team,cached_tokens,\
             estimated_tokens,units\n,team,llm,2,"
        ),
        "{csv}"
    );
    assert_eq!(
        gateway
            .run_command("keys usage --to 2h --json")
            .await
            .trim(),
        "[]"
    );
    assert_refused(
        HTTP.get(format!("{}/api/usage?since=2027-01-01", gateway.admin_url)),
        400,
        "unknown parameter `since`",
    )
    .await;
}

/// The load tester holds each ticket for 500 ms, so tickets signed with the old key are still
/// arriving after the new key has begun to sign.
#[tokio::test]
async fn the_signing_key_is_replaced_under_load_with_no_failed_request() {
    let engine = Engine::start("").await;
    let gateway = Gateway::start("ticket_ttl = '4s'").await;
    let _sidecars = ["", "--relay"].map(|flags| Sidecar::start(&gateway.url, &engine.url, flags));
    gateway.wait_for_ready(2).await;
    let arguments = format!(
        "load {} --concurrency 4 --duration 10m --max-tokens 4 --ticket-delay 500ms --json r.json",
        gateway.load_flags()
    );
    let mut tester = Process::start(&arguments);
    let trusted_key_ids = async || -> Vec<Value> {
        let keys = get_json(format!("{}/.well-known/jwks.json", gateway.url)).await;
        keys["keys"]
            .as_array()
            .unwrap()
            .iter()
            .map(|key| key["kid"].clone())
            .collect()
    };
    let rotation = gateway.run_command("keys rotate-signing-key --json").await;
    let new_key_id = serde_json::from_str::<Value>(&rotation).unwrap()["kid"].take();
    // A second rotation has to wait for the first.
    assert_refused(
        HTTP.post(format!("{}/api/signing-keys", gateway.admin_url)),
        409,
        "has not begun to sign",
    )
    .await;
    eventually("only the new key is trusted", async || {
        trusted_key_ids().await == [new_key_id.clone()]
    })
    .await;

    tester.signal(Signal::SIGINT);
    tester.exit_code().await;
    let stage = first_stage(&tester, "r.json");
    assert!(
        stage["failed"] == 0 && stage["workers"].as_array().unwrap().len() == 2,
        "{stage}"
    );
}

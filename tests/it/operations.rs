//! Reloads, the admin address's guard, and the limits on connections.

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::support::*;

fn stream(gateway: &Gateway, model: &str, key: &str) -> reqwest::RequestBuilder {
    let body = json!({"model": model, "prompt": "Hi", "max_tokens": 5, "stream": true});
    HTTP.post(format!("{}/v1/completions", gateway.url))
        .bearer_auth(key)
        .json(&body)
}

#[tokio::test]
async fn a_reload_swaps_workers_keys_and_endpoints_and_cuts_no_stream() {
    let (old, new) = (Engine::start("").await, Engine::start("").await);
    let (gateway, _) = Way::Bare.to(&old.url, "").await;
    old.pause().await;
    let open = in_background(stream(&gateway, "llm", KEY));
    old.until("running", 1).await;

    let added = format!(
        "url = '{0}'\n[[endpoints]]\nname = 'added'\nworkers = [{{ url = '{0}' }}]",
        new.url
    );
    gateway.reload_with(&format!("url = '{}'", old.url), &added);
    gateway.until("state", &["draining", "ready"]).await;
    gateway.reload_with(KEY, "another-key");
    eventually("the old key is refused", async || {
        status_of(gateway.ask()).await == 401
    })
    .await;
    for model in ["llm", "added"] {
        assert!(
            events(stream(&gateway, model, "another-key").send().await.unwrap())
                .await
                .1
        );
    }
    old.resume().await;
    assert!(open.await.unwrap().1);
    gateway.until("url", &[&*new.url]).await;

    gateway.reload_with(&added, &format!("url = '{}'", new.url));
    eventually("the endpoint is gone", async || {
        status_of(stream(&gateway, "added", "another-key")).await == 404
    })
    .await;
    assert_eq!(
        gateway.workers("completed").await,
        [1],
        "a worker that has not changed is left alone"
    );
    assert!(!gateway.metrics().await.contains("added"));
}

#[tokio::test]
async fn a_spent_ticket_stays_spent_when_a_reload_replaces_its_worker() {
    let engine = Engine::start("").await;
    let (gateway, _) = Way::Bare.to(&engine.url, "").await;
    let ticket = gateway.ticket().await;
    assert_eq!(status_of(spend(&ticket, "/generate", &tgi(1))).await, 200);
    gateway.until("in_flight", &[0]).await;
    gateway.reload_with("url = ", "price = 2\nurl = ");
    gateway.until("price", &[2.0]).await;
    assert_eq!(status_of(spend(&ticket, "/generate", &tgi(1))).await, 401);
}

#[tokio::test]
async fn a_bad_config_is_refused_whole_and_a_good_one_reaches_the_sidecars() {
    let engine = Engine::start("").await;
    let (gateway, sidecar) = behind_sidecar(&engine.url, "").await;
    gateway.reload_with(&format!("secret = '{KEY}'"), "secret = 'new'\nprioriy = 1");
    gateway.until_metric("usher_config_reload_failed 1").await;
    assert!(
        gateway
            .operate("status")
            .await
            .contains("gateway.toml:7:1: unknown key `prioriy`; did you mean `priority`?")
    );
    gateway.reload_with("prioriy = 1", "[limits]\nconnections = 9");
    gateway
        .process
        .says("limits.connections cannot change while usher runs")
        .await;
    assert_eq!(
        status_of(spend(&gateway.ticket().await, "/generate", &tgi(1))).await,
        200
    );

    gateway.reload_with("connections = 9", "body = '1KiB'");
    let large = || {
        HTTP.post(format!("{}/generate", sidecar.url))
            .json(&json!({"inputs": "word ".repeat(400)}))
    };
    eventually("the sidecar has the new limit", async || {
        status_of(large()).await == 413
    })
    .await;
    assert!(
        gateway.own_status("reload_error").await.is_null() && status_of(gateway.ask()).await == 401
    );
}

#[tokio::test]
async fn the_admin_address_turns_away_other_hosts_origins_and_tokens() {
    let gateway = Gateway::start("").await;
    let create = || {
        HTTP.post(format!("{}/api/keys", gateway.admin))
            .body(r#"{"name": "mine"}"#)
    };
    assert_refused(
        create().header("host", "rebound.example:8081"),
        403,
        "admin_hosts",
    )
    .await;
    assert_refused(
        create().header("origin", "http://page.example"),
        403,
        "other origins",
    )
    .await;

    gateway.reload_with("[[keys]]", "admin_token = 'sesame'\n[[keys]]");
    gateway.process.says("has been reloaded").await;
    for path in [
        "/",
        "/dashboard/dashboard.js",
        "/metrics",
        "/api/keys",
        "/api/usage",
        "/api/history",
        "/openapi.json",
    ] {
        let get = || HTTP.get(format!("{}{path}", gateway.admin));
        assert_eq!(
            (
                status_of(get()).await,
                status_of(get().basic_auth("me", Some("sesame"))).await
            ),
            (401, 200),
            "{path}"
        );
    }
    assert_eq!(
        status_of(
            create()
                .bearer_auth("sesame")
                .header("origin", &gateway.admin)
        )
        .await,
        201
    );
}

#[tokio::test]
async fn past_the_limit_a_connection_is_refused_until_another_has_gone() {
    let gateway = Gateway::start_at(
        own_address(),
        "[limits]\nconnections = 2\nheader_timeout = '10m'",
        "",
    )
    .await;
    let connect = || TcpStream::connect(&gateway.url["http://".len()..]);
    let held = (connect().await.unwrap(), connect().await.unwrap());
    gateway.until_metric("usher_connections 2").await;
    assert_refused(
        HTTP.get(format!("{}/healthz", gateway.url)),
        503,
        "its limit of 2 connections",
    )
    .await;
    gateway
        .until_metric("usher_connections_refused_total 1")
        .await;
    drop(held);
    gateway.until_metric("usher_connections 0").await;
    assert_eq!(
        status_of(HTTP.get(format!("{}/healthz", gateway.url))).await,
        200
    );
}

#[tokio::test]
async fn headers_above_the_limit_are_refused() {
    let gateway = Gateway::start("").await;
    for (size, status) in [
        ((32 << 10) - 1, "HTTP/1.1 200"),
        ((32 << 10) + 1, "HTTP/1.1 431"),
    ] {
        let head = format!(
            "{:x<1$}\r\n\r\n",
            "GET /healthz HTTP/1.1\r\nhost: usher\r\npadding: ",
            size - 4
        );
        let (mut client, mut reply) = (
            TcpStream::connect(&gateway.url["http://".len()..])
                .await
                .unwrap(),
            [0; 12],
        );
        client.write_all(head.as_bytes()).await.unwrap();
        client.read_exact(&mut reply).await.unwrap();
        assert_eq!(String::from_utf8_lossy(&reply), status);
    }
}

#[tokio::test]
async fn headers_that_never_end_hold_neither_a_connection_nor_a_shutdown() {
    for (timeout, stops) in [("200ms", false), ("10m", true)] {
        let top = format!("drain_timeout = '10m'\n[limits]\nheader_timeout = '{timeout}'");
        let mut gateway = Gateway::start_at(own_address(), &top, "").await;
        let mut slow = TcpStream::connect(&gateway.url["http://".len()..])
            .await
            .unwrap();
        slow.write_all(b"POST /route/ HT").await.unwrap();
        if stops {
            gateway.until_metric("usher_connections 1").await;
            gateway.process.signal(nix::sys::signal::Signal::SIGTERM);
            assert_eq!(gateway.process.exit_code().await, Some(0));
        }
        assert_eq!(
            tokio::time::timeout(PATIENCE, slow.read(&mut [0]))
                .await
                .unwrap()
                .unwrap_or(0),
            0
        );
    }
}

#[tokio::test]
async fn a_sidecar_that_is_given_one_gateway_twice_reports_to_it_once() {
    let (engine, gateway) = (Engine::start("").await, Gateway::start("").await);
    let valves = [
        Valve::before(&gateway.url).await,
        Valve::before(&gateway.url).await,
    ];
    let _sidecar = Sidecar::start(
        &format!("{} {}", valves[0].url, valves[1].url),
        &engine.url,
        "",
    );
    for (served, cut) in [0, 1, 0].into_iter().enumerate() {
        (0..2).for_each(|index| valves[index].set_open(index != cut));
        gateway.until_ready(1).await;
        assert!(
            events(stream(&gateway, "llm", KEY).send().await.unwrap())
                .await
                .1
        );
        gateway
            .until_metric(&format!(
                r#"usher_requests_total{{endpoint="llm",outcome="completed"}} {}"#,
                served + 1
            ))
            .await;
    }
}

#[tokio::test]
async fn completions_know_every_command() {
    let mut bash = Process::start("completions bash");
    assert_eq!(bash.exit_code().await, Some(0));
    assert!(
        ["rotate-signing-key", "--admin-listen"]
            .iter()
            .all(|word| bash.output().contains(word))
    );
}

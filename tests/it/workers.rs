//! Joining, health, and parts that come and go.

use nix::sys::signal::Signal;

use crate::support::*;

#[tokio::test]
async fn the_parts_may_start_in_any_order() {
    let (gateway_at, engine_at) = (own_address(), own_address());
    let sidecar = Sidecar::start(
        &format!("http://{gateway_at}"),
        &format!("http://{engine_at}"),
        "",
    );
    sidecar.process.says("no gateway answers at").await;

    let gateway = Gateway::start_at(gateway_at, "", "").await;
    let reason = async || {
        gateway
            .workers("reason")
            .await
            .first()
            .map(Value::to_string)
            .unwrap_or_default()
    };
    eventually("status blames the engine", async || {
        reason().await.contains("does not answer")
    })
    .await;
    assert_eq!(gateway.workers("state").await, ["starting"]);

    let _engine = Engine::start_at(engine_at, "--startup 500ms --slots 5 --model tiny").await;
    gateway.until_ready(1).await;
    assert_eq!(
        gateway.workers("engine").await,
        [json!({"backend": "tgi", "model": "tiny", "slots": 5})]
    );
    assert_eq!(
        sidecar
            .process
            .output()
            .matches("no gateway answers at")
            .count(),
        1,
        "a lasting problem is one line"
    );
}

#[tokio::test]
async fn a_dead_or_frozen_engine_gets_no_tickets_and_returns_by_itself() {
    for way in [Way::Sidecar, Way::Bare] {
        let mut engine = Engine::start("").await;
        let (gateway, _sidecar) = way
            .to(
                &engine.url,
                "max_queue_time = '0s'\nprobe_interval = '100ms'",
            )
            .await;
        engine.process.kill();
        gateway.until("state", &["unhealthy"]).await;
        assert_refused(gateway.ask(), 503, "no ready worker").await;
        engine.process.restart();
        gateway.until_ready(1).await;

        engine.process.signal(Signal::SIGSTOP);
        gateway.until("state", &["unhealthy"]).await;
        engine.process.signal(Signal::SIGCONT);
        gateway.until_ready(1).await;
    }
}

#[tokio::test]
async fn an_engine_too_busy_for_probes_stays_in_while_tokens_flow() {
    let engine = Engine::start("").await;
    let (gateway, sidecar) = Way::Sidecar
        .to(&engine.url, "probe_interval = '100ms'")
        .await;
    let stream = in_background(spend(
        &gateway.ticket().await,
        "/generate_stream",
        &tgi(100_000),
    ));
    engine.until("open", 1).await;
    // Each probe counts one off as it arrives, and then times out.
    engine
        .misbehave(json!({"probe_delay_ms": 60_000, "failing_probes": 3}))
        .await;
    let stats = async || get_json(format!("{}/sim/stats", engine.url)).await;
    eventually("two probes have timed out", async || {
        stats().await["faults"]["failing_probes"] == 0
    })
    .await;
    assert!(
        !sidecar
            .unwrap()
            .process
            .output()
            .contains("did not answer within")
    );
    stream.abort();
}

#[tokio::test]
async fn a_silent_sidecar_gets_no_tickets_and_returns_by_itself() {
    let engine = Engine::start("").await;
    let (gateway, sidecar) = Way::Sidecar.to(&engine.url, "max_queue_time = '0s'").await;
    let sidecar = sidecar.unwrap();
    sidecar.process.signal(Signal::SIGSTOP);
    gateway
        .until("reason", &["its sidecar has stopped reporting"])
        .await;
    assert_refused(gateway.ask(), 503, "no ready worker").await;
    sidecar.process.signal(Signal::SIGCONT);
    gateway.until_ready(1).await;
}

#[tokio::test]
async fn a_restarted_gateway_learns_of_open_work_from_the_next_snapshot() {
    let engine = Engine::start("").await;
    let (mut gateway, _sidecar) = behind_sidecar(&engine.url, "").await;
    engine.pause().await;
    let stream = in_background(spend(&gateway.ticket().await, "/generate_stream", &tgi(3)));
    engine.until("open", 1).await;
    gateway.restart().await;
    gateway.until("in_flight", &[1]).await;
    engine.resume().await;
    assert!(stream.await.unwrap().1);
    gateway.until("in_flight", &[0]).await;
}

#[tokio::test]
async fn each_of_two_gateways_sees_all_load_and_records_only_its_own() {
    let (engine, first, second) =
        tokio::join!(Engine::start(""), Gateway::start(""), Gateway::start(""));
    let _sidecar = Sidecar::start(
        &format!("{} --gateway {}", first.url, second.url),
        &engine.url,
        "",
    );
    tokio::join!(first.until_ready(1), second.until_ready(1), engine.pause());
    let _stream = in_background(spend(&second.ticket().await, "/generate_stream", &tgi(3)));
    first.until("in_flight", &[1]).await;
    engine.resume().await;
    first.until("completed", &[1]).await;
    second
        .until_metric("usher_tokens_total{endpoint=\"llm\",kind=\"completion\"} 3")
        .await;
    first
        .until_metric("usher_tokens_total{endpoint=\"llm\",kind=\"completion\"} 0")
        .await;
}

#[tokio::test]
async fn a_worker_that_cannot_be_reached_is_named_with_the_fix_on_both_sides() {
    let engine = Engine::start("").await;
    let (gateway, good) = behind_sidecar(&engine.url, "--name a").await;
    let cases = [
        (format!("http://{}", own_address()), "cannot reach"),
        (good.url.clone(), "another sidecar answers"),
        (engine.url.clone(), "other than a sidecar"),
    ];
    for (advertised, words) in cases {
        let lost = Sidecar::start(
            &gateway.url,
            &engine.url,
            &format!("--name b --advertise {advertised}"),
        );
        for process in [&lost.process, &gateway.process] {
            process.says(words).await;
            assert!(
                process
                    .output()
                    .lines()
                    .any(|line| line.contains(words) && line.contains("--advertise"))
            );
        }
        gateway.until("state", &["ready", "unhealthy"]).await;
        lost.process.signal(Signal::SIGTERM);
        gateway.until_ready(1).await;
    }
}

#[tokio::test]
async fn a_sidecar_that_died_unreached_gives_way_to_the_one_at_its_url() {
    let engine = Engine::start("").await;
    let (gateway, good) = behind_sidecar(&engine.url, "").await;
    let mut lost = Sidecar::start(
        &gateway.url,
        &engine.url,
        &format!("--advertise {}", good.url),
    );
    gateway.process.says("another sidecar answers").await;
    lost.process.kill();
    gateway.process.says("has taken over its URL").await;
    assert_eq!(gateway.workers("state").await, ["ready"]);
}

#[tokio::test]
async fn a_sidecar_that_is_turned_down_says_why_and_exits() {
    let gateway = Gateway::start_at(own_address(), "worker_networks = ['10.0.0.0/8']", "").await;
    let start = |flags| {
        Process::start(&format!(
            "worker --gateway {0} --engine {0} --listen 127.0.0.1:0 {flags}",
            gateway.url
        ))
    };
    start("--endpoint llm --join-token wrong".into())
        .fails_with("the join token is wrong")
        .await;
    start(format!("--endpoint lm --join-token {JOIN_TOKEN}"))
        .fails_with("is for endpoint `llm`")
        .await;
    start(format!("--endpoint llm --join-token {JOIN_TOKEN}"))
        .fails_with("outside the gateway's worker_networks")
        .await;
    start("--endpoint llm --join-token t -- no-such-engine".into())
        .fails_with("cannot run `no-such-engine`")
        .await;

    // A name is checked each time that it is resolved.
    let named = start(format!(
        "--endpoint llm --join-token {JOIN_TOKEN} --advertise http://localhost:{}",
        own_address().port()
    ));
    named.says("outside the gateway's worker_networks").await;
}

#[tokio::test]
async fn only_a_worker_itself_can_speak_for_it() {
    let engine = Engine::start("").await;
    let (gateway, _sidecar) = behind_sidecar(&engine.url, "").await;
    let id = gateway.workers("id").await.remove(0);
    let post = |path: &str, body: Value| {
        HTTP.post(format!("{}{path}", gateway.url))
            .bearer_auth(JOIN_TOKEN)
            .json(&body)
    };
    let join = |protocol| json!({"protocol": protocol, "endpoint": "llm", "worker": id, "claim": "c", "listen": engine.url[7..], "relay": false, "price": 0});
    assert_refused(
        post(
            &format!("/workers/{}/report", id.as_str().unwrap()),
            json!({}),
        ),
        401,
        "does not know",
    )
    .await;
    assert_refused(
        post("/workers/join", join(2)),
        409,
        "another worker has this id",
    )
    .await;
    assert_refused(post("/workers/join", join(3)), 400, "upgrade the older one").await;
}

#[tokio::test]
async fn a_sidecar_takes_the_endpoints_backend_unless_it_names_its_own() {
    let (engine, gateway) =
        tokio::join!(Engine::start(""), Gateway::start("backend = 'openai-chat'"));
    let _sidecars = ["--name a", "--name b --backend tgi"]
        .map(|flags| Sidecar::start(&gateway.url, &engine.url, flags));
    gateway.until_ready(2).await;
    let engines = gateway.workers("engine").await;
    assert_eq!(
        [&engines[0]["backend"], &engines[1]["backend"]],
        ["openai-chat", "tgi"]
    );
}

#[tokio::test]
async fn one_gateways_refusal_does_not_keep_a_sidecar_from_another() {
    let (strict, late) = (
        Gateway::start_at(own_address(), "worker_networks = ['10.0.0.0/8']", "").await,
        own_address(),
    );
    let engine = Engine::start("").await;
    let sidecar = Sidecar::start(&format!("{} {late}", strict.url), &engine.url, "");
    sidecar.process.says("refused this worker").await;
    Gateway::start_at(late, "", "").await.until_ready(1).await;
}

#[tokio::test]
async fn a_frozen_relayed_sidecar_gives_504() {
    let engine = Engine::start("").await;
    let (gateway, sidecar) = Way::RelayedSidecar
        .to(
            &engine.url,
            "stall_timeout = '100ms'\nmax_queue_time = '0s'",
        )
        .await;
    let ticket = gateway.ticket().await;
    sidecar.as_ref().unwrap().process.signal(Signal::SIGSTOP);
    assert_refused(
        spend(&ticket, "/generate_stream", &tgi(1)),
        504,
        "stopped answering",
    )
    .await;
}

#[tokio::test]
async fn a_stopping_gateway_honours_its_relay_tickets_and_issues_no_more() {
    let engine = Engine::start("").await;
    let (mut gateway, _) = Way::Bare.to(&engine.url, "ticket_hold = '1m'").await;
    let ticket = gateway.ticket().await;
    gateway.process.signal(Signal::SIGTERM);
    eventually("it is not ready", async || {
        status_of(HTTP.get(format!("{}/readyz", gateway.url))).await == 503
    })
    .await;
    assert_refused(gateway.ask(), 503, "shutting down").await;
    assert!(
        in_background(spend(&ticket, "/generate_stream", &tgi(30)))
            .await
            .unwrap()
            .1
    );
    assert_eq!(gateway.process.exit_code().await, Some(0));
}

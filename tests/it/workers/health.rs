//! Tests of how the gateway notices that an engine or a sidecar has died or frozen, and that it has
//! come back.

use nix::sys::signal::Signal;

use crate::support::*;

#[tokio::test]
async fn a_dead_or_frozen_engine_gets_no_tickets_and_returns_by_itself() {
    for topology in [Topology::Sidecar, Topology::Bare] {
        let mut engine = Engine::start("").await;
        let (gateway, _sidecar) = topology
            .start(
                &engine.url,
                "max_queue_time = '0s'\nprobe_interval = '100ms'",
            )
            .await;
        engine.process.kill();
        gateway.wait_for_workers("state", &["unhealthy"]).await;
        assert_refused(gateway.ticket_request(), 503, "no ready worker").await;
        engine.process.restart();
        gateway.wait_for_ready(1).await;

        engine.process.signal(Signal::SIGSTOP);
        gateway.wait_for_workers("state", &["unhealthy"]).await;
        engine.process.signal(Signal::SIGCONT);
        gateway.wait_for_ready(1).await;
    }
}

#[tokio::test]
async fn an_engine_too_busy_for_probes_stays_ready_while_tokens_flow() {
    let engine = Engine::start("").await;
    let (gateway, sidecar) = Topology::Sidecar
        .start(&engine.url, "probe_interval = '100ms'")
        .await;
    let stream = spawn_stream(post_with_ticket(
        &gateway.ticket().await,
        "/generate_stream",
        &tgi_body(ENDLESS_TOKENS),
    ));
    engine.wait_for_stat("open", 1).await;
    // The engine lowers `failing_probes` by one as each probe arrives, and then lets the probe time
    // out. So when the count reaches 0, the third has arrived and two have timed out.
    engine
        .set_faults(json!({"probe_delay_ms": 60_000, "failing_probes": 3}))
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
    let (gateway, sidecar) = Topology::Sidecar
        .start(&engine.url, "max_queue_time = '0s'")
        .await;
    let sidecar = sidecar.unwrap();
    sidecar.process.signal(Signal::SIGSTOP);
    gateway
        .wait_for_workers("reason", &["its sidecar has stopped reporting"])
        .await;
    assert_refused(gateway.ticket_request(), 503, "no ready worker").await;
    sidecar.process.signal(Signal::SIGCONT);
    gateway.wait_for_ready(1).await;
}

#[tokio::test]
async fn a_frozen_relayed_sidecar_gives_504() {
    let engine = Engine::start("").await;
    let (gateway, sidecar) = Topology::RelayedSidecar
        .start(
            &engine.url,
            "stall_timeout = '100ms'\nmax_queue_time = '0s'",
        )
        .await;
    let ticket = gateway.ticket().await;
    sidecar.as_ref().unwrap().process.signal(Signal::SIGSTOP);
    assert_refused(
        post_with_ticket(&ticket, "/generate_stream", &tgi_body(1)),
        504,
        "stopped answering",
    )
    .await;
}

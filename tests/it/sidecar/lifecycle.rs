//! Tests of how a sidecar drains when it is stopped, and how it supervises an engine that it
//! started.

use nix::sys::signal::Signal;

use super::TWELVE_TOKENS;
use crate::support::*;

#[tokio::test]
async fn after_sigterm_a_sidecar_finishes_open_streams_and_honours_issued_tickets() {
    let engine = Engine::start("").await;
    let (gateway, sidecar) = Topology::Sidecar
        .start(&engine.url, "max_queue_time = '0s'")
        .await;
    let mut sidecar = sidecar.unwrap();
    engine.pause().await;
    let open_stream = spawn_stream(post_with_ticket(
        &gateway.ticket().await,
        "/generate_stream",
        &tgi_body(12),
    ));
    let unused_ticket = gateway.ticket().await;
    engine.wait_for_stat("open", 1).await;

    sidecar.process.signal(Signal::SIGTERM);
    gateway.wait_for_workers("state", &["draining"]).await;
    let late_stream = spawn_stream(post_with_ticket(
        &unused_ticket,
        "/generate_stream",
        &tgi_body(12),
    ));
    assert_refused(gateway.ticket_request(), 503, "no ready worker").await;
    engine.wait_for_stat("open", 2).await;
    engine.resume().await;
    for stream in [open_stream, late_stream] {
        assert_eq!(token_text(&stream.await.unwrap().events), TWELVE_TOKENS);
    }
    assert_eq!(sidecar.process.exit_code().await, Some(0));
    gateway.wait_for_ready(0).await;
    gateway
        .wait_for_metric("usher_requests_total{endpoint=\"llm\",outcome=\"completed\"} 2")
        .await;
    assert!(
        !gateway.metrics().await.contains("worker=\""),
        "a departed worker's series go with it"
    );
}

#[tokio::test]
async fn past_the_drain_timeout_a_stream_is_visibly_cut() {
    let engine = Engine::start("").await;
    let (gateway, mut sidecar) = gateway_and_sidecar(&engine.url, "--drain-timeout 100ms").await;
    let reply = post_with_ticket(
        &gateway.ticket().await,
        "/generate_stream",
        &tgi_body(ENDLESS_TOKENS),
    )
    .send()
    .await
    .unwrap();
    sidecar.process.signal(Signal::SIGTERM);
    assert!(!read_stream(reply).await.ended_cleanly);
    assert_eq!(sidecar.process.exit_code().await, Some(0));
}

#[tokio::test]
async fn a_sidecar_starts_restarts_and_stops_its_engine() {
    let gateway = Gateway::start("").await;
    let address = unique_address();
    // The sidecar replaces `{port}` with the port of the engine's URL, and keeps other braces.
    let command = format!(
        "-- {} engine --listen {}:{{port}} --faults {{}}",
        env!("CARGO_BIN_EXE_usher"),
        address.ip()
    );
    let mut sidecar = Sidecar::start(&gateway.url, &format!("http://{address}"), &command);
    let engine_is_gone = async || std::net::TcpStream::connect(address).is_err();
    gateway.wait_for_ready(1).await;

    sidecar.process.wait_for_output("pid=").await;
    let output = sidecar.process.output();
    let after_label = output.split("pid=").nth(1).unwrap();
    let engine_pid = after_label.lines().next().unwrap().parse().unwrap();
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(engine_pid), Signal::SIGKILL).unwrap();
    sidecar.process.wait_for_output("starting it again").await;
    eventually("the engine has started again", async || {
        sidecar
            .process
            .output()
            .matches("the simulated engine is up")
            .count()
            == 2
    })
    .await;
    gateway.wait_for_ready(1).await;
    assert_eq!(
        status_of(post_with_ticket(
            &gateway.ticket().await,
            "/generate",
            &tgi_body(1)
        ))
        .await,
        200
    );

    sidecar.process.signal(Signal::SIGTERM);
    assert_eq!(sidecar.process.exit_code().await, Some(0));
    assert!(engine_is_gone().await);

    // Only Linux can have a child killed when its parent dies.
    if cfg!(target_os = "linux") {
        sidecar.process.restart();
        gateway.wait_for_ready(1).await;
        sidecar.process.kill();
        eventually("even kill -9 leaves no engine behind", engine_is_gone).await;
    }
}

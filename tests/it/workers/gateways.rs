//! Tests of how sidecars and gateways cope with a restarted or stopping gateway, and with more than
//! one gateway.

use nix::sys::signal::Signal;

use crate::support::*;

/// The sidecar knows one gateway under two URLs, and the URLs take turns to stop working. Each
/// request must be counted exactly once.
#[tokio::test]
async fn a_sidecar_that_is_given_one_gateway_twice_reports_to_it_once() {
    let engine = Engine::start("").await;
    let gateway = Gateway::start("").await;
    let forwarders = [
        TcpForwarder::start(&gateway.url).await,
        TcpForwarder::start(&gateway.url).await,
    ];
    let _sidecar = Sidecar::start(
        &format!("{} {}", forwarders[0].url, forwarders[1].url),
        &engine.url,
        "",
    );
    for (served, paused_index) in [0, 1, 0].into_iter().enumerate() {
        for (index, forwarder) in forwarders.iter().enumerate() {
            if index == paused_index {
                forwarder.pause();
            } else {
                forwarder.resume();
            }
        }
        gateway.wait_for_ready(1).await;
        assert!(
            read_stream(
                gateway
                    .short_stream_request("llm", API_KEY)
                    .send()
                    .await
                    .unwrap()
            )
            .await
            .ended_cleanly
        );
        gateway
            .wait_for_metric(&format!(
                r#"usher_requests_total{{endpoint="llm",outcome="completed"}} {}"#,
                served + 1
            ))
            .await;
    }
}

#[tokio::test]
async fn a_restarted_gateway_learns_of_open_work_from_the_next_report() {
    let engine = Engine::start("").await;
    let (mut gateway, _sidecar) = gateway_and_sidecar(&engine.url, "").await;
    engine.pause().await;
    let stream = spawn_stream(post_with_ticket(
        &gateway.ticket().await,
        "/generate_stream",
        &tgi_body(3),
    ));
    engine.wait_for_stat("open", 1).await;
    gateway.restart().await;
    gateway.wait_for_workers("in_flight", &[1]).await;
    engine.resume().await;
    assert!(stream.await.unwrap().ended_cleanly);
    gateway.wait_for_workers("in_flight", &[0]).await;
}

/// Both gateways see a request that the second one issued a ticket for, but only the second counts
/// its tokens.
#[tokio::test]
async fn each_of_two_gateways_sees_all_load_and_records_only_its_own() {
    let (engine, first, second) =
        tokio::join!(Engine::start(""), Gateway::start(""), Gateway::start(""));
    let _sidecar = Sidecar::start(
        &format!("{} --gateway {}", first.url, second.url),
        &engine.url,
        "",
    );
    tokio::join!(
        first.wait_for_ready(1),
        second.wait_for_ready(1),
        engine.pause()
    );
    let _stream = spawn_stream(post_with_ticket(
        &second.ticket().await,
        "/generate_stream",
        &tgi_body(3),
    ));
    first.wait_for_workers("in_flight", &[1]).await;
    engine.resume().await;
    first.wait_for_workers("completed", &[1]).await;
    second
        .wait_for_metric("usher_tokens_total{endpoint=\"llm\",kind=\"completion\"} 3")
        .await;
    first
        .wait_for_metric("usher_tokens_total{endpoint=\"llm\",kind=\"completion\"} 0")
        .await;
}

#[tokio::test]
async fn a_sidecar_that_one_gateway_refuses_still_joins_another() {
    let refusing_gateway =
        Gateway::start_at(unique_address(), "worker_networks = ['10.0.0.0/8']", "").await;
    let second_address = unique_address();
    let engine = Engine::start("").await;
    let sidecar = Sidecar::start(
        &format!("{} {second_address}", refusing_gateway.url),
        &engine.url,
        "",
    );
    sidecar.process.wait_for_output("refused this worker").await;
    Gateway::start_at(second_address, "", "")
        .await
        .wait_for_ready(1)
        .await;
}

#[tokio::test]
async fn a_stopping_gateway_honours_its_relay_tickets_and_issues_no_more() {
    let engine = Engine::start("").await;
    let (mut gateway, _) = Topology::Bare
        .start(&engine.url, "ticket_hold = '1m'")
        .await;
    let ticket = gateway.ticket().await;
    gateway.process.signal(Signal::SIGTERM);
    eventually("the gateway is not ready", async || {
        status_of(HTTP.get(format!("{}/readyz", gateway.url))).await == 503
    })
    .await;
    assert_refused(gateway.ticket_request(), 503, "shutting down").await;
    assert!(
        spawn_stream(post_with_ticket(&ticket, "/generate_stream", &tgi_body(30)))
            .await
            .unwrap()
            .ended_cleanly
    );
    assert_eq!(gateway.process.exit_code().await, Some(0));
}

//! A gateway that has had SIGTERM serves its queue, and lets a successor in while it drains.

use super::*;

#[tokio::test]
async fn the_queue_behind_a_sidecar_is_served_and_billed_with_or_without_a_successor() {
    for has_successor in [false, true] {
        let engine = Engine::start("--slots 2").await;
        let mut service = Service::start("").await;
        let _sidecar = Sidecar::start(&service.url, &engine.url, "");
        service.wait_for_ready(1).await;
        engine.pause().await;
        let streams = [0; 8].map(|_| spawn_stream(service.stream_request(3)));
        eventually("six requests wait", async || {
            service.endpoint_status().await["queue_depth"] == 6
        })
        .await;

        service.signal(Signal::SIGTERM);
        let successor = has_successor.then(|| service.start_another());
        if let Some(successor) = &successor {
            successor.wait_for_output("the gateway is up").await;
            service.process.wait_for_output("handed over").await;
            assert_eq!(service.worker_fields("in_flight").await, [2]);
        }
        engine.resume().await;
        for stream in streams {
            assert_whole(&stream.await.unwrap(), 3);
        }
        assert_eq!(service.gateway.process.exit_code().await, Some(0));
        if !has_successor {
            service.gateway.restart().await;
        }
        service.wait_for_bill(8, 24).await;
    }
}

#[tokio::test]
async fn a_successor_serves_beside_an_endless_stream_and_keeps_the_launched_worker() {
    let mut service = Service::start(&group_toml("127.0.0.1:{port}", MANY_SLOTS)).await;
    service.wait_for_ready(1).await;
    let launched = service.processes_with("engine");
    let mut endless = service.stream_request(ENDLESS_TOKENS).send().await.unwrap();
    service
        .start_another()
        .assert_fails_with("already in use")
        .await;

    service.signal(Signal::SIGTERM);
    let successor = service.start_another();
    service.process.wait_for_output("handed over").await;
    successor.wait_for_output("the gateway is up").await;
    assert_eq!(status_of(service.completion_request(API_KEY, 2)).await, 200);
    service
        .start_another()
        .assert_fails_with("already in use")
        .await;
    assert!(endless.chunk().await.unwrap().is_some());

    drop(endless);
    assert_eq!(service.gateway.process.exit_code().await, Some(0));
    assert_eq!(service.processes_with("engine"), launched);
    assert_eq!(service.worker_fields("state").await, ["ready"]);
}

#[tokio::test]
async fn a_bare_engine_stays_within_its_slots_after_the_old_port_has_closed() {
    let engine = Engine::start("--slots 2").await;
    let service = Service::start(&worker_toml(&engine)).await;
    service.wait_for_ready(1).await;
    engine.pause().await;
    let old_streams = [0; 3].map(|_| spawn_stream(service.stream_request(3)));
    eventually("one request waits", async || {
        service.endpoint_status().await["queue_depth"] == 1
    })
    .await;
    service.signal(Signal::SIGTERM);
    eventually("the port is closed", async || {
        HTTP.get(&service.url).send().await.is_err()
    })
    .await;

    let successor = service.start_another();
    successor.wait_for_output("the gateway is up").await;
    service.process.wait_for_output("handed over").await;
    let new_streams = [0; 2].map(|_| spawn_stream(service.stream_request(3)));
    eventually("the new requests wait", async || {
        service.endpoint_status().await["queue_depth"] == 2
    })
    .await;
    engine.resume().await;
    for stream in old_streams.into_iter().chain(new_streams) {
        assert_whole(&stream.await.unwrap(), 3);
    }
    assert_eq!(engine.stat("peak_open").await, 2);
    service.wait_for_bill(5, 15).await;
}

#[tokio::test]
async fn a_gateway_with_another_state_is_refused_while_requests_remain() {
    let engine = Engine::start("--slots 1").await;
    let mut service = Service::start("").await;
    let _sidecar = Sidecar::start(&service.url, &engine.url, "");
    service.wait_for_ready(1).await;
    engine.pause().await;
    let streams = [0; 2].map(|_| spawn_stream(service.stream_request(3)));
    eventually("one request waits", async || {
        service.endpoint_status().await["queue_depth"] == 1
    })
    .await;
    service.signal(Signal::SIGTERM);

    let config = service.path_of("gateway.toml");
    Process::start(&format!(
        "serve --config {} --state other.db",
        config.display()
    ))
    .assert_fails_with("has another state")
    .await;
    engine.resume().await;
    for stream in streams {
        assert_whole(&stream.await.unwrap(), 3);
    }
    assert_eq!(service.gateway.process.exit_code().await, Some(0));
    service.gateway.restart().await;
    service.wait_for_bill(2, 6).await;
}

#[tokio::test]
async fn a_stopping_successor_keeps_its_workers_for_the_queue_of_the_old_process() {
    let group = group_toml("127.0.0.1:{port}", "--slots 1 --step 100ms");
    let mut service = Service::start(&group).await;
    service.wait_for_ready(1).await;
    // This stream outlasts the 5 s for which a stopping gateway keeps its workers in any case.
    let running = spawn_stream(service.stream_request(80));
    eventually("the stream runs", async || {
        service.worker_fields("in_flight").await == [1]
    })
    .await;
    let queued = spawn_stream(service.stream_request(2));
    eventually("one request waits", async || {
        service.endpoint_status().await["queue_depth"] == 1
    })
    .await;

    service.hand_over().await;
    service.signal(Signal::SIGTERM);
    assert_whole(&running.await.unwrap(), 80);
    assert_whole(&queued.await.unwrap(), 2);
}

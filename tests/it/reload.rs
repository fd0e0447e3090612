//! Tests of reloading the config (SIGHUP) while the gateway serves.

use crate::support::*;

/// Three reloads replace the worker and add an endpoint, replace the API key's secret, and remove
/// that endpoint. The stream that was open on the first worker still finishes.
#[tokio::test]
async fn a_reload_swaps_workers_keys_and_endpoints_and_cuts_no_stream() {
    let old_engine = Engine::start("").await;
    let new_engine = Engine::start("").await;
    let (gateway, _) = Topology::Bare.start(&old_engine.url, "").await;
    old_engine.pause().await;
    let open_stream = spawn_stream(gateway.short_stream_request("llm", API_KEY));
    old_engine.wait_for_stat("running", 1).await;

    let new_tables = format!(
        "url = '{0}'\n[[endpoints]]\nname = 'added'\nworkers = [{{ url = '{0}' }}]",
        new_engine.url
    );
    gateway.reload_with(&format!("url = '{}'", old_engine.url), &new_tables);
    gateway
        .wait_for_workers("state", &["draining", "ready"])
        .await;
    gateway.reload_with(API_KEY, "another-key");
    eventually("the old key is refused", async || {
        status_of(gateway.ticket_request()).await == 401
    })
    .await;
    for model in ["llm", "added"] {
        assert!(
            read_stream(
                gateway
                    .short_stream_request(model, "another-key")
                    .send()
                    .await
                    .unwrap()
            )
            .await
            .ended_cleanly
        );
    }
    old_engine.resume().await;
    assert!(open_stream.await.unwrap().ended_cleanly);
    gateway.wait_for_workers("url", &[&*new_engine.url]).await;

    gateway.reload_with(&new_tables, &format!("url = '{}'", new_engine.url));
    eventually("the endpoint is gone", async || {
        status_of(gateway.short_stream_request("added", "another-key")).await == 404
    })
    .await;
    assert_eq!(
        gateway.worker_fields("completed").await,
        [1],
        "a worker that has not changed is left alone"
    );
    assert!(!gateway.metrics().await.contains("added"));
}

#[tokio::test]
async fn a_used_ticket_stays_used_when_a_reload_replaces_its_worker() {
    let engine = Engine::start("").await;
    let (gateway, _) = Topology::Bare.start(&engine.url, "").await;
    let ticket = gateway.ticket().await;
    assert_eq!(
        status_of(post_with_ticket(&ticket, "/generate", &tgi_body(1))).await,
        200
    );
    gateway.wait_for_workers("in_flight", &[0]).await;
    let listing = format!("[[endpoints.workers]]\nurl = '{}'", engine.url);
    gateway.reload_with(&listing, "# no worker");
    gateway.wait_for_ready(0).await;
    gateway.reload_with("# no worker", &listing);
    gateway.wait_for_ready(1).await;
    assert_eq!(
        status_of(post_with_ticket(&ticket, "/generate", &tgi_body(1))).await,
        401
    );
}

/// The first two new configs are refused, and the third is accepted. All three have a new secret
/// for the API key, so the old secret working shows that no part of a refused config was applied.
#[tokio::test]
async fn a_bad_config_is_refused_whole_and_a_good_one_reaches_the_sidecars() {
    let engine = Engine::start("").await;
    let (gateway, sidecar) = gateway_and_sidecar(&engine.url, "").await;
    gateway.reload_with(
        &format!("secret = '{API_KEY}'"),
        "secret = 'new'\nprioriy = 1",
    );
    gateway
        .wait_for_metric("usher_config_reload_failed 1")
        .await;
    assert!(
        gateway
            .run_command("status")
            .await
            .contains("gateway.toml:7:1: unknown key `prioriy`; did you mean `priority`?")
    );
    gateway.reload_with("prioriy = 1", "[limits]\nconnections = 9");
    gateway
        .process
        .wait_for_output("limits.connections cannot change while usher runs")
        .await;
    assert_eq!(
        status_of(post_with_ticket(
            &gateway.ticket().await,
            "/generate",
            &tgi_body(1)
        ))
        .await,
        200
    );

    gateway.reload_with("connections = 9", "body = '1KiB'");
    let large_request = || {
        HTTP.post(format!("{}/generate", sidecar.url))
            .json(&json!({"inputs": "word ".repeat(400)}))
    };
    eventually("the sidecar has the new limit", async || {
        status_of(large_request()).await == 413
    })
    .await;
    assert!(
        gateway.status_field("reload_error").await.is_null()
            && status_of(gateway.ticket_request()).await == 401
    );
}

//! Tests of ejection, which takes a hung, failing or slow worker out of routing until it passes a
//! trial (a one-token request), and of faults that must not eject a worker.

use axum::response::IntoResponse;
use http::StatusCode;

use super::*;

impl Pool {
    /// Returns the reason that the gateway gives for the state of the worker with this index.
    async fn state_reason(&self, worker: usize) -> String {
        self.gateway.worker_fields("reason").await[worker]
            .as_str()
            .unwrap()
            .into()
    }
}

#[tokio::test]
async fn a_callers_mistake_is_not_retried_and_not_held_against_the_worker() {
    let pool = Pool::start(Topology::Sidecar, &[FAST_ENGINE; 2], "").await;
    for _ in 0..50 {
        assert_eq!(
            status_of(pool.gateway.stream_request(TOO_MANY_TOKENS)).await,
            400
        );
    }
    pool.assert_serves(10, 1).await;
    assert_eq!(pool.total_stat("received").await, 60);
    assert_eq!(pool.gateway.endpoint_status().await["ejections"], 0);
}

#[tokio::test]
async fn a_worker_that_hangs_but_passes_probes_gets_only_trials_until_it_makes_tokens() {
    for (topology, is_streamed) in [
        (Topology::Bare, true),
        (Topology::Sidecar, true),
        (Topology::Bare, false),
    ] {
        let pool = Pool::start(
            topology,
            &[FAST_ENGINE; 3],
            "stall_timeout = '2s'\npolicy = 'round-robin'",
        )
        .await;
        pool.engines[0].pause().await;
        let replies = join_all((0..9).map(|_| {
            pool.gateway
                .post(CHAT_PATH, &chat_body(200, is_streamed))
                .send()
        }))
        .await;
        assert!(
            replies
                .iter()
                .all(|reply| reply.as_ref().unwrap().status() == 200)
        );
        pool.gateway
            .wait_for_workers("state", &["unhealthy", "ready", "ready"])
            .await;
        assert!(
            pool.state_reason(0)
                .await
                .starts_with("ejected as hung: the engine made no token for")
        );

        let received_by_others =
            async || pool.engine_stats("received").await[1..].iter().sum::<u64>();
        let before = received_by_others().await;
        pool.assert_serves(12, 2).await;
        assert_eq!(received_by_others().await - before, 12);
        pool.engines[0].resume().await;
        pool.gateway.wait_for_ready(3).await;
    }
}

#[tokio::test]
async fn an_engine_that_is_too_busy_for_probes_is_not_dead() {
    let pool = Pool::start(Topology::Sidecar, &[MANY_SLOTS; 2], "").await;
    let streams = join_all((0..50).map(|_| pool.gateway.stream_request(150).send())).await;
    pool.engines[0]
        .set_faults(json!({"probe_delay_ms": 3000}))
        .await;
    let reading_all = join_all(streams.into_iter().map(|reply| is_whole(reply.unwrap())));
    assert_eq!(reading_all.await, [true; 50]);
    assert!(!pool.gateway.process.output().contains("unhealthy"));
}

#[tokio::test]
async fn a_worker_that_fails_or_slows_down_is_ejected_with_the_reason() {
    let pool = Pool::start(
        Topology::Sidecar,
        &[FAST_ENGINE; 3],
        "policy = 'round-robin'",
    )
    .await;
    // This gives the gateway each worker's normal speed.
    pool.assert_serves(36, 20).await;
    for (worker, fault, reason) in [
        (
            0,
            json!({"fail_every": 1, "fail_status": 503}),
            "ejected for failing requests, the last with: the engine answered 503",
        ),
        (1, json!({"slowdown": 100}), "ejected as slow"),
    ] {
        pool.engines[worker].set_faults(fault).await;
        eventually(reason, async || {
            pool.assert_serves(9, 20).await;
            pool.state_reason(worker).await.starts_with(reason)
        })
        .await;
    }
    pool.engines[0].resume().await;
    eventually("the first worker is ready again", async || {
        pool.gateway.worker_fields("state").await[0] == "ready"
    })
    .await;
}

#[tokio::test]
async fn an_engine_that_only_embeds_gets_an_embedding_as_its_trial() {
    /// The flaky engine fails this many requests, which is enough to eject it.
    const FAILURES: usize = 5;

    let embedding_reply = || axum::Json(json!({"object": "list", "data": []})).into_response();
    let flaky = MockEngine::start(move |index| {
        if index < FAILURES {
            StatusCode::BAD_GATEWAY.into_response()
        } else {
            embedding_reply()
        }
    })
    .await;
    let healthy = MockEngine::start(move |_| embedding_reply()).await;
    let workers =
        [&flaky, &healthy].map(|engine| format!("[[endpoints.workers]]\nurl = '{}'\n", engine.url));
    let gateway = Gateway::start(&format!("policy = 'round-robin'\n{}", workers.concat())).await;
    gateway.wait_for_ready(2).await;
    while flaky.received.lock().len() < FAILURES {
        assert_eq!(
            status_of(gateway.post("/v1/embeddings", &json!({"input": "a"}))).await,
            200
        );
    }
    gateway
        .wait_for_metric("usher_ejections_total{endpoint=\"llm\"} 1")
        .await;
    gateway.wait_for_ready(2).await;
    assert!(
        flaky.last_request().path == "/v1/embeddings"
            && flaky.last_request().headers["x-request-id"] == "trial"
    );
}

/// A worker that refuses at once always looks idle (a black hole). A 429 is retried elsewhere, so
/// no client sees it, but a 404 reaches the client.
#[tokio::test]
async fn a_worker_that_refuses_everything_at_once_does_not_attract_the_traffic() {
    for (status, most_failed) in [(429, 0), (404, 15)] {
        let refusing = format!(r#"--faults {{"fail_every":1,"fail_status":{status}}}"#);
        let pool = Pool::start(Topology::Bare, &[&refusing, MANY_SLOTS, MANY_SLOTS], "").await;
        let mut replies = Vec::new();
        for _ in 0..40 {
            replies.push(
                pool.gateway
                    .stream_request(ENDLESS_TOKENS)
                    .send()
                    .await
                    .unwrap(),
            );
            let open = replies.iter().filter(|reply| reply.status() == 200).count();
            // The ledger is the gateway's count of each worker's open requests.
            eventually("the ledger has only the open streams", async || {
                let in_flight = pool.gateway.worker_fields("in_flight").await;
                in_flight.iter().filter_map(Value::as_u64).sum::<u64>() == open as u64
            })
            .await;
        }
        assert!(
            replies.iter().filter(|reply| reply.status() != 200).count() <= most_failed,
            "{status}"
        );
    }
}

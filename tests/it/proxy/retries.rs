//! Tests of when the proxy moves a request to another worker, and of what the client gets when it
//! cannot.

use axum::response::IntoResponse;
use futures_util::{StreamExt, stream};
use http::StatusCode;
use nix::sys::signal::Signal;

use super::*;

/// Flags for an engine that answers every request with 500.
const ALWAYS_FAILING: &str = r#"--faults {"fail_every":1}"#;

#[tokio::test]
async fn a_request_is_moved_until_its_first_output_and_afterwards_ends_with_an_error_event() {
    for topology in TOPOLOGIES {
        let pool = Pool::start(
            topology,
            &[FAST_ENGINE; 2],
            "policy = 'round-robin'\neject = false",
        )
        .await;
        // The engine fails before its first token. By then it has sent a chat stream's opening
        // event, which has only the role and does not count as output.
        for fault in ["error_after", "cut_after", "truncate_after"] {
            pool.engines[0].set_faults(json!({fault: 0})).await;
            let before = pool.engine_stats("received").await[0];
            let replies = join_all([(); 2].map(|()| pool.gateway.stream_request(3).send())).await;
            for reply in replies {
                assert_eq!(
                    read_stream(reply.unwrap()).await.events.len(),
                    4,
                    "{fault}: one role and three tokens"
                );
            }
            assert!(pool.engine_stats("received").await[0] > before);
        }
        // Here every engine fails after two tokens, which is too late for a retry.
        join_all(
            pool.engines
                .iter()
                .map(|engine| engine.set_faults(json!({"cut_after": 2}))),
        )
        .await;
        let before = pool.total_stat("received").await;
        let EndedStream {
            events,
            ended_cleanly,
        } = read_stream(pool.gateway.stream_request(9).send().await.unwrap()).await;
        assert_eq!(
            (events.len(), ended_cleanly, &events[3]["error"]["code"]),
            (4, false, &json!("worker_failed"))
        );
        assert_eq!(pool.total_stat("received").await, before + 1);
    }
}

/// All three engines fail. A retry by a sidecar, or a second attempt on one worker, would show in
/// the engines' counts.
#[tokio::test]
async fn only_the_gateway_retries_and_never_on_the_same_worker() {
    for (topology, settings, attempts) in [
        (Topology::Sidecar, "", 3),
        (Topology::Bare, "retries = 9", 3),
        (Topology::Sidecar, "retries = 0", 1),
    ] {
        let pool = Pool::start(topology, &[ALWAYS_FAILING; 3], settings).await;
        let reply = pool.gateway.stream_request(1).send().await.unwrap();
        let decisions = pool.gateway.decisions(&reply).await;
        assert_eq!(decisions.as_array().unwrap().len(), attempts);
        let failure = decisions[0]["failure"].as_str().unwrap();
        assert!(failure.contains("answered 500 Internal Server Error"));
        assert_eq!(reply.status(), 500);
        assert_eq!(
            reply.json::<Value>().await.unwrap()["error"]["message"],
            "a simulated failure"
        );
        assert_eq!(pool.total_stat("received").await, attempts as u64);
    }
}

#[tokio::test]
async fn retries_keep_to_their_budget_and_a_shared_fault_ejects_none() {
    let pool = Pool::start(Topology::Bare, &[ALWAYS_FAILING; 3], "").await;
    let began = std::time::Instant::now();
    let check_fails = async |_| assert_eq!(status_of(pool.gateway.stream_request(1)).await, 500);
    stream::iter(0..1000)
        .for_each_concurrent(4, check_fails)
        .await;
    // The budget allows retries for a fifth of the 1,000 requests, and 10 more in each 10 s.
    let allowance = 10 * (1 + began.elapsed().as_secs() / 10);
    assert!(
        (1150..=1200 + allowance).contains(&pool.total_stat("received").await),
        "{:?}",
        pool.engine_stats("received").await
    );
    assert_eq!(pool.gateway.endpoint_status().await["ejections"], 0);
}

/// Each worker has three streams that have sent tokens and three that have not. Only the killed
/// worker's three that have sent tokens may fail.
#[tokio::test]
async fn killing_one_of_three_workers_fails_only_the_streams_that_had_begun() {
    for (topology, kills_sidecar) in [
        (Topology::Bare, false),
        (Topology::Sidecar, false),
        (Topology::Sidecar, true),
    ] {
        let mut pool = Pool::start(topology, &["--step 20ms"; 3], "policy = 'round-robin'").await;
        let begun = join_all((0..9).map(|_| pool.gateway.stream_request(1000).send())).await;
        join_all(pool.engines.iter().map(Engine::pause)).await;
        let waiting: Vec<_> = (0..9)
            .map(|_| tokio::spawn(pool.gateway.stream_request(3).send()))
            .collect();
        assert_eq!(wait_for_open_requests(&pool.engines, 18).await, [6; 3]);

        if kills_sidecar {
            pool.sidecars[0].process.kill();
        } else {
            pool.engines[0].process.kill();
        }
        for engine in &pool.engines[1..] {
            engine.resume().await;
        }
        pool.assert_serves(30, 3).await;
        for reply in join_all(waiting).await {
            assert!(is_whole(reply.unwrap().unwrap()).await);
        }
        // The surviving streams are long, so only the first 200 events of each are read.
        let breaks_early = async |reply: reqwest::Result<Response>| {
            let mut reply = reply.unwrap();
            let mut text = String::new();
            while text.matches("\n\n").count() < 200
                && let Ok(Some(chunk)) = reply.chunk().await
            {
                text += &String::from_utf8_lossy(&chunk);
            }
            text.contains("event: error")
        };
        assert_eq!(
            join_all(begun.into_iter().map(breaks_early))
                .await
                .iter()
                .filter(|&&broke| broke)
                .count(),
            3
        );
    }
}

#[tokio::test]
async fn a_request_on_a_frozen_sidecar_is_moved() {
    let pool = Pool::start(
        Topology::Sidecar,
        &[FAST_ENGINE; 2],
        "stall_timeout = '2s'\npolicy = 'round-robin'",
    )
    .await;
    pool.sidecars[0].process.signal(Signal::SIGSTOP);
    pool.assert_serves(4, 2).await;
    assert_eq!(pool.engine_stats("completed").await, [0, 4]);
}

#[tokio::test]
async fn keep_alives_do_not_hide_a_hang() {
    let endless_pings = || {
        stream::repeat(()).then(async |()| {
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
            b": ping\n\n".to_vec()
        })
    };
    let engine = MockEngine::start(move |_| event_stream(endless_pings())).await;
    let (gateway, _) = Topology::Bare
        .start(&engine.url, "stall_timeout = '500ms'")
        .await;
    assert_refused(gateway.stream_request(1), 504, "made no token").await;
}

#[tokio::test]
async fn an_engine_that_never_finishes_its_error_body_has_hung() {
    let engine = MockEngine::start(|_| {
        (
            StatusCode::INTERNAL_SERVER_ERROR,
            event_stream(stream::pending()),
        )
            .into_response()
    })
    .await;
    let (gateway, _) = Topology::Bare
        .start(&engine.url, "stall_timeout = '1s'")
        .await;
    assert_refused(
        gateway.post("/generate_stream", &tgi_body(1)),
        504,
        "stall_timeout",
    )
    .await;
    gateway.wait_for_workers("in_flight", &[0]).await;
}

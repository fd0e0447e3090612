//! Retries, and who is blamed.

use axum::response::IntoResponse;
use futures_util::{StreamExt, stream};
use http::StatusCode;
use nix::sys::signal::Signal;

use super::*;

const BOTH: [Way; 2] = [Way::Bare, Way::Sidecar];
const FAILING: &str = r#"--faults {"fail_every":1}"#;

async fn is_whole(reply: Response) -> bool {
    let (events, clean) = events(reply).await;
    clean && events.iter().all(|event| event.get("error").is_none())
}

impl Pool {
    async fn serve(&self, requests: usize, max_tokens: u32) {
        for reply in join_all((0..requests).map(|_| self.gateway.stream(max_tokens).send())).await {
            assert!(is_whole(reply.unwrap()).await);
        }
    }

    async fn reason(&self, worker: usize) -> String {
        self.gateway.workers("reason").await[worker]
            .as_str()
            .unwrap()
            .into()
    }
}

#[tokio::test]
async fn a_callers_mistake_is_not_retried_and_not_held_against_the_worker() {
    let pool = Pool::start(Way::Sidecar, &[QUICK; 2], "").await;
    for _ in 0..50 {
        assert_eq!(status_of(pool.gateway.stream(2_000_000)).await, 400);
    }
    pool.serve(10, 1).await;
    assert_eq!(pool.total("received").await, 60);
    assert_eq!(pool.gateway.endpoint().await["ejections"], 0);
}

#[tokio::test]
async fn a_worker_that_hangs_behind_a_good_probe_gets_only_trials_until_it_makes_tokens() {
    for (way, streams) in [(Way::Bare, true), (Way::Sidecar, true), (Way::Bare, false)] {
        let pool = Pool::start(
            way,
            &[QUICK; 3],
            "stall_timeout = '2s'\npolicy = 'round-robin'",
        )
        .await;
        pool.engines[0].pause().await;
        let replies =
            join_all((0..9).map(|_| pool.gateway.post(CHAT, &chat(200, streams)).send())).await;
        assert!(
            replies
                .iter()
                .all(|reply| reply.as_ref().unwrap().status() == 200)
        );
        pool.gateway
            .until("state", &["unhealthy", "ready", "ready"])
            .await;
        assert!(
            pool.reason(0)
                .await
                .starts_with("ejected as hung: the engine made no token for")
        );

        let others = async || pool.each("received").await[1..].iter().sum::<u64>();
        let before = others().await;
        pool.serve(12, 2).await;
        assert_eq!(others().await - before, 12);
        pool.engines[0].resume().await;
        pool.gateway.until_ready(3).await;
    }
}

#[tokio::test]
async fn an_engine_that_is_too_busy_for_probes_is_not_dead() {
    let pool = Pool::start(Way::Sidecar, &[ROOMY; 2], "").await;
    let streams = join_all((0..50).map(|_| pool.gateway.stream(150).send())).await;
    pool.engines[0]
        .misbehave(json!({"probe_delay_ms": 3000}))
        .await;
    let finish = join_all(streams.into_iter().map(|reply| is_whole(reply.unwrap())));
    assert_eq!(finish.await, [true; 50]);
    assert!(!pool.gateway.process.output().contains("unhealthy"));
}

#[tokio::test]
async fn a_request_is_moved_until_its_first_output_and_afterwards_ends_with_an_error_event() {
    for way in BOTH {
        let pool = Pool::start(way, &[QUICK; 2], "policy = 'round-robin'\neject = false").await;
        // The role event has gone out by then, but it is no output.
        for fault in ["error_after", "cut_after", "truncate_after"] {
            pool.engines[0].misbehave(json!({fault: 0})).await;
            let (before, replies) = (
                pool.each("received").await[0],
                join_all([(); 2].map(|()| pool.gateway.stream(3).send())).await,
            );
            for reply in replies {
                assert_eq!(
                    events(reply.unwrap()).await.0.len(),
                    4,
                    "{fault}: one role and three tokens"
                );
            }
            assert!(pool.each("received").await[0] > before);
        }
        join_all(
            pool.engines
                .iter()
                .map(|engine| engine.misbehave(json!({"cut_after": 2}))),
        )
        .await;
        let before = pool.total("received").await;
        let (events, clean) = events(pool.gateway.stream(9).send().await.unwrap()).await;
        assert_eq!(
            (events.len(), clean, &events[3]["error"]["code"]),
            (4, false, &json!("worker_failed"))
        );
        assert_eq!(pool.total("received").await, before + 1);
    }
}

#[tokio::test]
async fn one_request_has_one_owner_of_its_retries() {
    for (way, settings, attempts) in [
        (Way::Sidecar, "", 3),
        (Way::Bare, "retries = 9", 3),
        (Way::Sidecar, "retries = 0", 1),
    ] {
        let pool = Pool::start(way, &[FAILING; 3], settings).await;
        let reply = pool.gateway.stream(1).send().await.unwrap();
        let decisions = pool.gateway.decisions(&reply).await;
        assert_eq!(decisions.as_array().unwrap().len(), attempts);
        assert_eq!(
            decisions[0]["failure"],
            "the worker answered 500 Internal Server Error"
        );
        assert_eq!(reply.status(), 500);
        assert_eq!(
            reply.json::<Value>().await.unwrap()["error"]["message"],
            "a simulated failure"
        );
        assert_eq!(pool.total("received").await, attempts as u64);
    }
}

#[tokio::test]
async fn retries_keep_to_their_budget_and_a_shared_fault_ejects_none() {
    let (pool, began) = (
        Pool::start(Way::Bare, &[FAILING; 3], "").await,
        std::time::Instant::now(),
    );
    let fails = async |_| assert_eq!(status_of(pool.gateway.stream(1)).await, 500);
    stream::iter(0..1000).for_each_concurrent(4, fails).await;
    let allowance = 10 * (1 + began.elapsed().as_secs() / 10);
    assert!(
        (1150..=1200 + allowance).contains(&pool.total("received").await),
        "{:?}",
        pool.each("received").await
    );
    assert_eq!(pool.gateway.endpoint().await["ejections"], 0);
}

#[tokio::test]
async fn a_worker_that_fails_or_slows_down_is_ejected_with_the_reason() {
    let pool = Pool::start(Way::Sidecar, &[QUICK; 3], "policy = 'round-robin'").await;
    pool.serve(36, 20).await;
    for (worker, fault, reason) in [
        (
            0,
            json!({"fail_every": 1, "fail_status": 503}),
            "ejected for failing requests, the last with: the engine answered 503",
        ),
        (1, json!({"slowdown": 100}), "ejected as slow"),
    ] {
        pool.engines[worker].misbehave(fault).await;
        eventually(reason, async || {
            pool.serve(9, 20).await;
            pool.reason(worker).await.starts_with(reason)
        })
        .await;
    }
    pool.engines[0].resume().await;
    eventually("it is back", async || {
        pool.gateway.workers("state").await[0] == "ready"
    })
    .await;
}

#[tokio::test]
async fn an_engine_that_only_embeds_is_tried_with_an_embedding() {
    let list = || axum::Json(json!({"object": "list", "data": []})).into_response();
    let flaky = Mock::start(move |n| {
        if n < 5 {
            StatusCode::BAD_GATEWAY.into_response()
        } else {
            list()
        }
    })
    .await;
    let sound = Mock::start(move |_| list()).await;
    let workers =
        [&flaky, &sound].map(|engine| format!("[[endpoints.workers]]\nurl = '{}'\n", engine.url));
    let gateway = Gateway::start(&format!("policy = 'round-robin'\n{}", workers.concat())).await;
    gateway.until_ready(2).await;
    while flaky.received.lock().len() < 5 {
        assert_eq!(
            status_of(gateway.post("/v1/embeddings", &json!({"input": "a"}))).await,
            200
        );
    }
    gateway
        .until_metric("usher_ejections_total{endpoint=\"llm\"} 1")
        .await;
    gateway.until_ready(2).await;
    assert!(
        flaky.last().path == "/v1/embeddings" && flaky.last().headers["x-request-id"] == "trial"
    );
}

#[tokio::test]
async fn killing_one_of_three_workers_fails_only_the_streams_that_had_begun() {
    for (way, kills_sidecar) in [
        (Way::Bare, false),
        (Way::Sidecar, false),
        (Way::Sidecar, true),
    ] {
        let mut pool = Pool::start(way, &["--step 20ms"; 3], "policy = 'round-robin'").await;
        let begun = join_all((0..9).map(|_| pool.gateway.stream(1000).send())).await;
        join_all(pool.engines.iter().map(Engine::pause)).await;
        let waiting: Vec<_> = (0..9)
            .map(|_| tokio::spawn(pool.gateway.stream(3).send()))
            .collect();
        assert_eq!(until_open(&pool.engines, 18).await, [6; 3]);

        if kills_sidecar {
            &mut pool.sidecars[0].process
        } else {
            &mut pool.engines[0].process
        }
        .kill();
        for engine in &pool.engines[1..] {
            engine.misbehave(json!({})).await;
        }
        pool.serve(30, 3).await;
        for reply in join_all(waiting).await {
            assert!(is_whole(reply.unwrap().unwrap()).await);
        }
        let breaks_early = async |reply: reqwest::Result<Response>| {
            let (mut reply, mut text) = (reply.unwrap(), String::new());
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
        Way::Sidecar,
        &[QUICK; 2],
        "stall_timeout = '2s'\npolicy = 'round-robin'",
    )
    .await;
    pool.sidecars[0].process.signal(Signal::SIGSTOP);
    pool.serve(4, 2).await;
    assert_eq!(pool.each("completed").await, [0, 4]);
}

#[tokio::test]
async fn a_worker_that_turns_everything_away_at_once_does_not_draw_the_traffic() {
    for (status, most_failed) in [(429, 0), (404, 15)] {
        let refusing = format!(r#"--faults {{"fail_every":1,"fail_status":{status}}}"#);
        let pool = Pool::start(Way::Bare, &[&refusing, ROOMY, ROOMY], "").await;
        let mut replies = Vec::new();
        for _ in 0..40 {
            replies.push(pool.gateway.stream(100_000).send().await.unwrap());
            let open = replies.iter().filter(|reply| reply.status() == 200).count();
            eventually("the reports are in", async || {
                pool.gateway
                    .workers("in_flight")
                    .await
                    .iter()
                    .filter_map(Value::as_u64)
                    .sum::<u64>()
                    == open as u64
            })
            .await;
        }
        assert!(
            replies.iter().filter(|reply| reply.status() != 200).count() <= most_failed,
            "{status}"
        );
    }
}

#[tokio::test]
async fn keep_alives_do_not_hide_a_hang() {
    let ping = || {
        stream::repeat(()).then(async |()| {
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
            b": ping\n\n".to_vec()
        })
    };
    let engine = Mock::start(move |_| event_stream(ping())).await;
    let (gateway, _) = Way::Bare.to(&engine.url, "stall_timeout = '500ms'").await;
    assert_refused(gateway.stream(1), 504, "made no token").await;
}

#[tokio::test]
async fn an_engine_that_freezes_inside_its_refusal_has_stalled() {
    let engine = Mock::start(|_| {
        (
            StatusCode::INTERNAL_SERVER_ERROR,
            event_stream(stream::pending()),
        )
            .into_response()
    })
    .await;
    let (gateway, _) = Way::Bare.to(&engine.url, "stall_timeout = '1s'").await;
    assert_refused(
        gateway.post("/generate_stream", &tgi(1)),
        504,
        "stall_timeout",
    )
    .await;
    gateway.until("in_flight", &[0]).await;
}

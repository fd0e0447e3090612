//! Tests of how the proxy forwards and meters streamed replies.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use tokio::sync::Semaphore;

use super::*;

/// The engine may write an event only after the client has read the one before, so any buffering
/// would deadlock.
#[tokio::test]
async fn each_event_arrives_before_the_engine_writes_the_next() {
    for topology in TOPOLOGIES {
        let permits = Arc::new(Semaphore::new(1));
        let engine_permits = permits.clone();
        let engine = MockEngine::start(move |_| {
            let engine_permits = engine_permits.clone();
            event_stream(stream::iter(0..).then(move |index| {
                let engine_permits = engine_permits.clone();
                async move {
                    engine_permits.acquire().await.unwrap().forget();
                    delta_event(&index.to_string())
                }
            }))
        })
        .await;
        let (gateway, _sidecar) = topology.start(&engine.url, "").await;
        let mut reply = gateway.stream_request(50).send().await.unwrap();
        for index in 0..50 {
            assert_eq!(
                reply.chunk().await.unwrap().unwrap(),
                delta_event(&index.to_string())
            );
            permits.add_permits(1);
        }
    }
}

#[tokio::test]
async fn events_may_be_split_inside_a_character() {
    let mut reply: Vec<u8> = ["é", "語", "🙂", "a"]
        .repeat(5)
        .into_iter()
        .flat_map(delta_event)
        .collect();
    reply.extend(b"data: [DONE]\n\n");
    // The engine splits its reply at every offset in turn.
    let bytes = reply.clone();
    let split_count = reply.len() + 1;
    let engine =
        MockEngine::start(move |index| event_stream_split_at(&bytes, index % split_count)).await;
    for topology in TOPOLOGIES {
        let (gateway, _sidecar) = topology.start(&engine.url, "").await;
        let check_unchanged = async |_| {
            assert_eq!(
                gateway
                    .stream_request(20)
                    .send()
                    .await
                    .unwrap()
                    .bytes()
                    .await
                    .unwrap(),
                reply
            )
        };
        stream::iter(0..split_count)
            .for_each_concurrent(4, check_unchanged)
            .await;
    }
}

/// A chat stream opens at once with an event that has only the role. Neither the load tester nor
/// the gateway may take it for the first token, which comes 300 ms later.
#[tokio::test]
async fn a_role_event_is_not_the_first_token() {
    let pool = Pool::start(Topology::Bare, &["--first-token-delay 300ms"], "").await;
    let gateway = &pool.gateway;
    let flags = format!(
        "--url {} --api-key {API_KEY} --backend openai-chat --requests 20 --max-tokens 2",
        gateway.url
    );
    let (_, stages) = run_load(&flags).await;
    assert!(
        stages[0]["completed"] == 20 && stages[0]["median_ttft_ms"].as_f64().unwrap() >= 300.0,
        "{}",
        stages[0]
    );
    gateway
        .wait_for_metric("usher_time_to_first_token_seconds_count{endpoint=\"llm\"} 20")
        .await;
    assert_eq!(
        gateway
            .metric("usher_time_to_first_token_seconds_bucket{endpoint=\"llm\",le=\"0.25\"}")
            .await,
        0.0
    );
}

#[tokio::test]
async fn an_event_above_the_limit_ends_its_stream_and_is_not_the_workers_fault() {
    let event = |size: usize| delta_event(&"x".repeat(size));
    for topology in TOPOLOGIES {
        let engine = MockEngine::start(move |_| {
            event_stream(stream::iter([event(1), event(100_000), event(1)]))
        })
        .await;
        let (gateway, _sidecar) = topology
            .start(&engine.url, "[limits]\nevent = '16KiB'")
            .await;
        let EndedStream {
            events,
            ended_cleanly,
        } = read_stream(gateway.stream_request(3).send().await.unwrap()).await;
        assert_eq!(
            (events.len(), ended_cleanly, &events[1]["error"]["code"]),
            (2, false, &json!("too_large"))
        );
        assert!(
            events[1]["error"]["message"]
                .as_str()
                .unwrap()
                .contains("limits.event")
        );
        gateway
            .wait_for_metric(r#"usher_requests_total{endpoint="llm",outcome="invalid"} 1"#)
            .await;
    }
}

/// The engine streams although the request says `"stream": false`. A `stream` that is not a boolean
/// is refused.
#[tokio::test]
async fn a_stream_that_was_not_asked_for_is_still_metered() {
    let reply = [
        delta_event("a"),
        delta_event("b"),
        b"data: [DONE]\n\n".into(),
    ];
    for topology in TOPOLOGIES {
        let reply = reply.clone();
        let engine = MockEngine::start(move |_| event_stream(stream::iter(reply.clone()))).await;
        let (gateway, _sidecar) = topology.start(&engine.url, "").await;
        assert_refused(
            gateway.post(CHAT_PATH, &json!({"stream": 1})),
            400,
            "`stream` must be true or false",
        )
        .await;
        assert_eq!(
            read_stream(
                gateway
                    .post(CHAT_PATH, &chat_body(2, false))
                    .send()
                    .await
                    .unwrap()
            )
            .await
            .events
            .len(),
            2
        );
        gateway
            .wait_for_metric(r#"usher_tokens_total{endpoint="llm",kind="completion"} 2"#)
            .await;
    }
}

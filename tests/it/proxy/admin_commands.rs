//! Tests of `usher status --request` and `usher drain`, with proxied requests.

use super::*;

#[tokio::test]
async fn a_request_id_shows_the_chosen_worker_and_the_other_candidates() {
    let pool = Pool::start(Topology::Bare, &[MANY_SLOTS; 3], "").await;
    // This stream keeps `w0` busy, so that it ranks last for the next request.
    let _first = pool.gateway.stream_request(1000).send().await.unwrap();
    let reply = pool
        .gateway
        .stream_request(1000)
        .header("x-request-id", "mine")
        .send()
        .await
        .unwrap();
    let decision = &pool.gateway.decisions(&reply).await[0];
    let column = |name| {
        decision["candidates"]
            .as_array()
            .unwrap()
            .iter()
            .map(move |candidate| &candidate[name])
    };
    assert_eq!(column("worker").collect::<Vec<_>>(), ["w1", "w2", "w0"]);
    assert!(
        column("score")
            .map(|score| score.as_f64().unwrap())
            .is_sorted()
            && decision["worker"] == "w1"
    );

    for id in ["mine", decision["ticket"].as_str().unwrap()] {
        let mut status = pool
            .gateway
            .start_command(&format!("status --request {id}"));
        assert_eq!(status.exit_code().await, Some(0));
        assert!(
            ["balanced chose w1", "w2", "w0"]
                .iter()
                .all(|text| status.output().contains(text))
        );
    }
    pool.gateway
        .start_command("status --request no/such")
        .assert_fails_with("no recent request")
        .await;
}

#[tokio::test]
async fn a_drained_worker_finishes_its_streams_and_gets_no_more_until_it_is_put_back() {
    let pool = Pool::start(
        Topology::Sidecar,
        &[FAST_ENGINE; 2],
        "policy = 'round-robin'",
    )
    .await;
    let gateway = &pool.gateway;
    pool.engines[0].pause().await;
    let streams = [(); 2].map(|()| spawn_stream(gateway.stream_request(5)));
    pool.engines[0].wait_for_stat("open", 1).await;
    gateway
        .start_command("drain w")
        .assert_fails_with("fits several workers")
        .await;
    gateway
        .start_command("drain w7")
        .assert_fails_with("there is no worker `w7`")
        .await;
    gateway
        .start_command("drain w0 --wait 1ms")
        .assert_fails_with("still has 1 open")
        .await;

    let mut drain = gateway.start_command("drain w0");
    drain.wait_for_output("has 1 open").await;
    assert_eq!(gateway.worker_fields("state").await, ["draining", "ready"]);
    assert_eq!(
        join_all([(); 4].map(|()| status_of(gateway.post(CHAT_PATH, &chat_body(1, false))))).await,
        [200; 4]
    );
    pool.engines[0].resume().await;
    assert_eq!(drain.exit_code().await, Some(0));
    assert!(
        join_all(streams)
            .await
            .into_iter()
            .all(|stream| stream.unwrap().ended_cleanly)
    );
    assert_eq!(pool.engine_stats("completed").await, [1, 5]);

    assert_eq!(
        gateway.start_command("drain --undo w0").exit_code().await,
        Some(0)
    );
    assert_eq!(gateway.worker_fields("state").await, ["ready"; 2]);
}

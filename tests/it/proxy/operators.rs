//! `usher status --request` and `usher drain`.

use super::*;

impl Gateway {
    fn command(&self, words: &str) -> Process {
        Process::start(&format!("{words} --admin {}", self.admin))
    }
}

#[tokio::test]
async fn a_request_id_tells_the_winner_and_the_runners_up() {
    let pool = Pool::start(Way::Bare, &[ROOMY; 3], "").await;
    let _first = pool.gateway.stream(1000).send().await.unwrap();
    let reply = pool
        .gateway
        .stream(1000)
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
        let mut status = pool.gateway.command(&format!("status --request {id}"));
        assert_eq!(status.exit_code().await, Some(0));
        assert!(
            ["balanced chose w1", "w2", "w0"]
                .iter()
                .all(|words| status.output().contains(words))
        );
    }
    pool.gateway
        .command("status --request no/such")
        .fails_with("no recent request")
        .await;
}

#[tokio::test]
async fn a_drained_worker_finishes_its_streams_and_gets_no_more_until_it_is_put_back() {
    let pool = Pool::start(Way::Sidecar, &[QUICK; 2], "policy = 'round-robin'").await;
    let gateway = &pool.gateway;
    pool.engines[0].pause().await;
    let streams = [(); 2].map(|()| in_background(gateway.stream(5)));
    pool.engines[0].until("open", 1).await;
    gateway
        .command("drain w")
        .fails_with("fits several workers")
        .await;
    gateway
        .command("drain w7")
        .fails_with("there is no worker `w7`")
        .await;
    gateway
        .command("drain w0 --wait 1ms")
        .fails_with("still has 1 open")
        .await;

    let mut drain = gateway.command("drain w0");
    drain.says("has 1 open").await;
    assert_eq!(gateway.workers("state").await, ["draining", "ready"]);
    assert_eq!(
        join_all([(); 4].map(|()| status_of(gateway.post(CHAT, &chat(1, false))))).await,
        [200; 4]
    );
    pool.engines[0].resume().await;
    assert_eq!(drain.exit_code().await, Some(0));
    assert!(
        join_all(streams)
            .await
            .into_iter()
            .all(|stream| stream.unwrap().1)
    );
    assert_eq!(pool.each("completed").await, [1, 5]);

    assert_eq!(
        gateway.command("drain --undo w0").exit_code().await,
        Some(0)
    );
    assert_eq!(gateway.workers("state").await, ["ready"; 2]);
}

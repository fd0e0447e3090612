//! Ways in which gateways go wrong in real use, for the ticket flow.

use std::sync::Arc;

use futures_util::{StreamExt, future::join_all, stream};
use tokio::task::JoinSet;

use crate::support::*;

const ROOMY: &str = "--slots 256 --per-request 0ms --step 50ms";

/// Opens long streams, `at_once` at a time. Dropping the result hangs up on them all.
async fn hold(gateway: &Gateway, count: usize, at_once: usize) -> Vec<reqwest::Response> {
    let open = async |_| {
        spend(&gateway.ticket().await, "/generate_stream", &tgi(100_000))
            .send()
            .await
            .unwrap()
    };
    stream::iter(0..count)
        .map(open)
        .buffer_unordered(at_once)
        .collect()
        .await
}

#[tokio::test]
async fn callers_that_leave_leak_no_load() {
    let gateway = Gateway::start("ticket_hold = '1h'").await;
    let mut engines = join_all([ROOMY; 2].map(Engine::start)).await;
    let mut sidecars: Vec<_> = engines
        .iter()
        .map(|engine| Sidecar::start(&gateway.url, &engine.url, ""))
        .collect();
    gateway.until_ready(2).await;

    let mut before_headers = JoinSet::new();
    for _ in 0..100 {
        before_headers.spawn(spend(&gateway.ticket().await, "/generate", &tgi(100_000)).send());
    }
    let mut mid_stream = hold(&gateway, 100, 16).await;
    join_all(mid_stream.iter_mut().map(reqwest::Response::chunk)).await;
    until_open(&engines, 200).await;
    drop((before_headers, mid_stream));
    gateway.until("in_flight", &[0, 0]).await;
    until_open(&engines, 0).await;

    engines.push(Engine::start(ROOMY).await);
    sidecars.push(Sidecar::start(&gateway.url, &engines[2].url, ""));
    gateway.until_ready(3).await;
    gateway.until("easing_in", &[false; 3]).await;
    let _held = hold(&gateway, 30, 1).await;
    let open = until_open(&engines, 30).await;
    assert!(open.iter().all(|count| count.abs_diff(10) <= 1), "{open:?}");
}

#[tokio::test]
async fn long_requests_outlive_every_timer() {
    let engine = Engine::start("--slots 64").await;
    let gateway =
        Gateway::start("ticket_ttl = '2s'\nticket_hold = '2s'\nmax_queue_time = '10m'").await;
    let _sidecar = Sidecar::start(&gateway.url, &engine.url, "--slots 4");
    gateway.until_ready(1).await;
    engine.pause().await;
    let run = async || in_background(spend(&gateway.ticket().await, "/generate_stream", &tgi(8)));
    let mut streams = join_all((0..4).map(|_| run())).await;
    engine.until("open", 4).await;

    // A ticket that nobody redeems is the clock: once it has lapsed, the first four are older than every timer.
    gateway.ticket().await;
    gateway.until("reserved", &[0]).await;
    assert_eq!(gateway.workers("in_flight").await, [4]);
    streams.extend(join_all((0..4).map(|_| run())).await);
    gateway.until("reserved", &[0]).await;
    gateway.until("in_flight", &[8]).await;

    engine.resume().await;
    assert!(
        join_all(streams)
            .await
            .into_iter()
            .all(|stream| stream.unwrap().1)
    );
    assert_eq!(
        (
            engine.stat("peak_open").await,
            engine.stat("completed").await
        ),
        (4, 8)
    );
    gateway.until("in_flight", &[0]).await;
}

#[tokio::test]
async fn a_failed_probe_forgets_no_load() {
    let engine = Engine::start("").await;
    let (gateway, _sidecar) = Way::Sidecar
        .to(&engine.url, "probe_interval = '100ms'")
        .await;
    let _held = hold(&gateway, 8, 8).await;
    // One failure changes nothing. Five take the worker out and back in, still with its load.
    for (failing_probes, may_fall) in [(1, false), (5, true)] {
        engine
            .misbehave(json!({"failing_probes": failing_probes}))
            .await;
        let mut samples_after = 0;
        eventually("the probes have failed", async || {
            let worker = &gateway.endpoint().await["workers"][0];
            assert!(
                worker["in_flight"] == 8 && (may_fall || worker["state"] == "ready"),
                "{worker}"
            );
            let stats = get_json(format!("{}/sim/stats", engine.url)).await;
            samples_after +=
                u32::from(stats["faults"]["failing_probes"] == 0 && worker["state"] == "ready");
            samples_after == 20
        })
        .await;
    }
}

#[tokio::test]
async fn hanging_up_stops_the_engine() {
    // The stream is translated for one engine and passed on for the others.
    for (way, api) in [
        (Way::Sidecar, "openai"),
        (Way::RelayedSidecar, "tgi"),
        (Way::Bare, "tgi"),
    ] {
        let engine = Engine::start(&format!("--api {api} --step 150ms")).await;
        let (gateway, _sidecar) = way.to(&engine.url, "").await;

        engine.pause().await;
        for (aborted, path) in [(1, "/generate"), (2, "/generate_stream")] {
            let waiting = in_background(spend(&gateway.ticket().await, path, &tgi(1000)));
            engine.until("open", 1).await;
            waiting.abort();
            engine.until("aborted", aborted).await;
        }
        engine.resume().await;

        let mut reply = spend(&gateway.ticket().await, "/generate_stream", &tgi(1000))
            .send()
            .await
            .unwrap();
        let mut text = String::new();
        while text.matches("\n\n").count() < 10 {
            text += &String::from_utf8_lossy(&reply.chunk().await.unwrap().unwrap());
        }
        drop(reply);
        engine.until("aborted", 3).await;
        assert!(engine.stat("output_tokens").await < 25, "{way:?}");
        gateway
            .until_metric("usher_requests_total{endpoint=\"llm\",outcome=\"cancelled\"} 3")
            .await;
        gateway.until("in_flight", &[0]).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 16)]
async fn a_burst_between_reports_does_not_herd() {
    let gateway = Arc::new(
        Gateway::start("report_timeout = '10m'\nticket_hold = '10m'\nstall_timeout = '10m'").await,
    );
    let (reports, engines) = (
        Valve::before(&gateway.url).await,
        join_all([ROOMY; 4].map(Engine::start)).await,
    );
    let _sidecars: Vec<_> = engines
        .iter()
        .map(|engine| Sidecar::start(&reports.url, &engine.url, ""))
        .collect();
    gateway.until_ready(4).await;
    join_all(engines.iter().map(Engine::pause)).await;

    for round in 0..20 {
        reports.set_open(false);
        let threads = (0..16).map(|thread| {
            let gateway = gateway.clone();
            tokio::spawn(async move {
                let mut held = Vec::new();
                for _ in (thread..100).step_by(16) {
                    held.push(
                        spend(&gateway.ticket().await, "/generate_stream", &tgi(1000))
                            .send()
                            .await
                            .unwrap(),
                    );
                }
                held
            })
        });
        let held = join_all(threads).await;
        let open = until_open(&engines, 100).await;
        assert!(
            open.iter().all(|count| count.abs_diff(25) <= 2),
            "round {round}: {open:?}"
        );
        assert_eq!(
            gateway.workers("reserved").await,
            gateway.workers("in_flight").await,
            "no report has come"
        );
        drop(held);
        reports.set_open(true);
        gateway.until("in_flight", &[0; 4]).await;
        until_open(&engines, 0).await;
    }
}

#[tokio::test]
async fn invented_names_add_no_series() {
    let gateway = Gateway::start("").await;
    let ask = async |n: u32| {
        status_of(gateway.route(json!({"endpoint": format!("invented-{n}"), "api_key": KEY}))).await
    };
    assert_eq!(ask(0).await, 404);
    let series = gateway.metrics().await.lines().count();
    stream::iter(1..=1000)
        .for_each_concurrent(8, async |n| assert_eq!(ask(n).await, 404))
        .await;

    let page = gateway.metrics().await;
    assert_eq!(page.lines().count(), series);
    assert!(!page.contains("invented"));
    assert!(page.contains(
        "usher_route_requests_total{endpoint=\"(unknown)\",outcome=\"endpoint_not_found\"} 1001\n"
    ));
}

#[tokio::test]
async fn events_may_be_cut_anywhere() {
    // Twenty events but 23 tokens, so a count of frames cannot pass for the usage.
    let pieces = ["é", "語", "🙂", "a"].repeat(5);
    let mut reply: String = pieces
        .iter()
        .map(|text| format!("data: {}\n\n", json!({"choices": [{"text": text}]})))
        .collect();
    reply += "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":2,\"completion_tokens\":23}}\n\ndata: [DONE]\n\n";
    // In two at every offset (which includes all in one), and then a byte at a time.
    let (bytes, ways) = (reply.clone().into_bytes(), reply.len() + 1);
    let engine = Mock::start(move |number| {
        let cut = number % ways;
        let pieces = if cut < bytes.len() {
            vec![&bytes[..cut], &bytes[cut..]]
        } else {
            bytes.chunks(1).collect()
        };
        event_stream(stream::iter(
            pieces.into_iter().map(<[u8]>::to_vec).collect::<Vec<_>>(),
        ))
    })
    .await;
    let (gateway, _sidecar) = behind_sidecar(&engine.url, "").await;

    let each_way = stream::iter(0..ways);
    let passed = async |_| {
        let request = spend(
            &gateway.ticket().await,
            "/v1/completions",
            &json!({"prompt": "hi", "stream": true}),
        );
        assert_eq!(request.send().await.unwrap().bytes().await.unwrap(), reply);
    };
    each_way.clone().for_each_concurrent(4, passed).await;
    let translated = async |_| {
        let (events, _) = events(
            spend(&gateway.ticket().await, "/generate_stream", &tgi(23))
                .send()
                .await
                .unwrap(),
        )
        .await;
        assert_eq!(
            (
                token_text(&events),
                &events[20]["details"]["generated_tokens"]
            ),
            (pieces.concat(), &json!(23))
        );
    };
    each_way.for_each_concurrent(4, translated).await;
    let (_, stages) = load(&format!(
        "{} --backend openai --requests {ways}",
        gateway.as_target()
    ))
    .await;
    assert_eq!(
        (&stages[0]["failed"], &stages[0]["total_output_tokens"]),
        (&json!(0), &json!(23 * ways))
    );

    gateway
        .until_metric(&format!(
            "usher_tokens_total{{endpoint=\"llm\",kind=\"completion\"}} {}",
            3 * 23 * ways
        ))
        .await;
}

//! Tests of how `usher load` runs its stages (the levels of load), and how it counts successes and
//! failures.

use nix::sys::signal::Signal;

use crate::support::*;

#[tokio::test]
async fn the_ticket_flow_counts_what_the_engines_count() {
    let (gateway, tgi_engine, openai_engine) = tokio::join!(
        Gateway::start("policy = 'round-robin'"),
        Engine::start("--api tgi"),
        Engine::start("--api openai --tokens-per-event 3")
    );
    let _sidecars =
        [&tgi_engine, &openai_engine].map(|engine| Sidecar::start(&gateway.url, &engine.url, ""));
    gateway.wait_for_ready(2).await;

    for (runs, mode) in [(1, ""), (2, "--no-stream")] {
        let (mut process, stages) = run_load(&format!(
            "{} --requests 10 --input-tokens 20 --max-tokens 9 {mode}",
            gateway.load_flags()
        ))
        .await;
        let stage = &stages[0];
        assert_eq!(process.exit_code().await, Some(0));
        assert_eq!(
            [
                &stage["completed"],
                &stage["total_input_tokens"],
                &stage["total_output_tokens"]
            ],
            [10, 200, 90]
        );
        assert_eq!(
            tgi_engine.stat("output_tokens").await + openai_engine.stat("output_tokens").await,
            runs * 90
        );
        assert!(
            stage["p99_route_ms"].is_f64()
                && stage["mean_e2el_ms"].is_f64()
                && stage["input_tokens_estimated"] == false
        );
        assert_eq!(
            [
                stage["median_ttft_ms"].is_null(),
                stage["mean_tpot_ms"].is_null()
            ],
            [!mode.is_empty(); 2]
        );
        for (worker, id) in stage["workers"]
            .as_array()
            .unwrap()
            .iter()
            .zip(gateway.worker_fields("id").await)
        {
            assert_eq!((&worker["worker"], &worker["share"]), (&id, &json!(0.5)));
            assert!(process.output().contains(id.as_str().unwrap()));
        }
    }
}

#[tokio::test]
async fn each_concurrency_level_is_a_stage_and_warm_up_is_left_out() {
    let engine = Engine::start("--api openai").await;
    let (_, stages) = run_load(&format!(
        "--url {}/v1 --concurrency 1,3 --requests 6 --warmup 2 --max-tokens 4",
        engine.url
    ))
    .await;
    let figures = |name: &str| {
        stages
            .iter()
            .map(|stage| stage[name].clone())
            .collect::<Vec<_>>()
    };
    assert_eq!(
        (figures("max_concurrency"), figures("completed")),
        (vec![json!(1), json!(3)], vec![json!(6); 2])
    );
    assert_eq!(
        (&stages[0]["backend"], &stages[0]["model_id"]),
        (&json!("openai"), &json!("simulated"))
    );
    // Each of the two stages sent two requests to warm up, and six to measure.
    assert_eq!(engine.stat("completed").await, 16);
    assert!(engine.stat("peak_open").await <= 3);
}

/// With `--rate` the load is open-loop: all 20 requests are sent while the engine answers none.
#[tokio::test]
async fn a_rate_does_not_wait_for_replies() {
    let engine = Engine::start("").await;
    engine.pause().await;
    let arguments = format!(
        "--url {} --rate 40 --requests 20 --max-tokens 2",
        engine.url
    );
    let ((_, stages), ()) = tokio::join!(run_load(&arguments), async {
        engine.wait_for_stat("open", 20).await;
        engine.resume().await;
    });
    assert_eq!(
        (&stages[0]["completed"], &stages[0]["request_rate"]),
        (&json!(20), &json!(40.0))
    );
}

#[tokio::test]
async fn failures_are_counted_by_cause() {
    let engine = Engine::start("--speed 10").await;
    let cases = [
        (json!({"fail_every": 1, "fail_status": 429}), "HTTP 429"),
        (json!({"error_after": 2}), "error inside a 200"),
        (json!({"cut_after": 2}), "cut stream"),
        (json!({"truncate_after": 2}), "no end marker"),
        (json!({"hang": true}), "timeout"),
    ];
    for (faults, cause) in cases {
        engine.set_faults(faults).await;
        let timeout = if cause == "timeout" { "200ms" } else { "1m" };
        let (mut process, stages) = run_load(&format!(
            "--url {} --backend openai --requests 3 --timeout {timeout}",
            engine.url
        ))
        .await;
        process.assert_fails_with("no request succeeded").await;
        assert_eq!(
            (&stages[0]["failures"][cause]["count"], &stages[0]["valid"]),
            (&json!(3), &json!(false)),
            "{cause}"
        );
    }
}

#[tokio::test]
async fn a_wrong_key_or_an_absent_gateway_gives_a_one_line_error_and_a_result_file() {
    let gateway = Gateway::start("").await;
    for (url, message) in [
        (gateway.url.clone(), "the API key is not"),
        (
            format!("http://{}", unique_address()),
            "no gateway answers at",
        ),
    ] {
        let (mut process, stages) = run_load(&format!(
            "--gateway {url} --endpoint llm --api-key wrong --requests 2"
        ))
        .await;
        process.assert_fails_with(message).await;
        assert_eq!(
            (&stages[0]["failed"], &stages[0]["mean_e2el_ms"]),
            (&json!(2), &Value::Null)
        );
    }
}

#[tokio::test]
async fn ctrl_c_still_gives_the_report() {
    let engine = Engine::start("--speed 10").await;
    let mut process = Process::start(&format!(
        "load --url {} --duration 1h --concurrency 1 --max-tokens 2 --json r.json",
        engine.url
    ));
    eventually("some requests have finished", async || {
        engine.stat("completed").await > 3
    })
    .await;
    process.signal(Signal::SIGINT);
    process.exit_code().await;
    let stage = first_stage(&process, "r.json");
    assert!(
        stage["completed"].as_u64() >= Some(3)
            && stage["failed"] == 0
            && stage["interrupted"] == true,
        "{stage}"
    );
    assert!(process.output().contains("end to end"));
}

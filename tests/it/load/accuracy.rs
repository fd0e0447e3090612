//! Tests that `usher load` avoids the ways in which load testers mislead, where that takes real
//! sockets to show. The tests about timing are unit tests in `src/load`.
//!
//! A stage is one level of load, and a sweep is a run of several stages. A trace is a recording of
//! real requests.

use futures_util::stream;
use nix::sys::signal::Signal;

use crate::support::*;

#[tokio::test]
async fn the_concurrency_that_is_asked_for_is_delivered() {
    let engine = Engine::start("--slots 1000 --speed 100000 --cache-tokens 0").await;
    engine.pause().await;
    let arguments = format!(
        "--url {} --concurrency 320 --requests 400 --input-tokens 18000 --max-tokens 1",
        engine.url
    );
    let ((_, stages), ()) = tokio::join!(run_load(&arguments), async {
        engine.wait_for_stat("open", 320).await;
        engine.resume().await;
    });
    assert_eq!(
        (engine.stat("peak_open").await, &stages[0]["completed"]),
        (320, &json!(400))
    );
}

#[tokio::test]
async fn a_tester_that_falls_behind_says_so() {
    let engine = Engine::start("--speed 20").await;
    let mut tester = Process::start(&format!(
        "load --url {} --rate 200 --duration 5s --max-tokens 1 --json r.json",
        engine.url
    ));
    eventually("the tester has begun", async || {
        engine.stat("received").await > 0
    })
    .await;
    // This sleep is the injected fault: the tester gets no CPU until its 5 s stage is over.
    tester.signal(Signal::SIGSTOP);
    tokio::time::sleep(std::time::Duration::from_secs(6)).await;
    tester.signal(Signal::SIGCONT);
    tester.exit_code().await;

    let stage = first_stage(&tester, "r.json");
    assert!(
        stage["valid"] == false
            && stage["invalid_reason"]
                .as_str()
                .unwrap()
                .starts_with("limited by the tester")
    );
    assert!(
        stage["request_rate"] == 200.0 && stage["achieved_request_rate"].as_f64() < Some(150.0),
        "{stage}"
    );
    // At 200 a second for 5 s, 1,000 requests were due. `num_prompts` counts those that were sent.
    assert_eq!(
        stage["num_prompts"].as_u64().unwrap() + stage["unsent"].as_u64().unwrap(),
        1000
    );
    assert!(
        stage["p99_send_lag_ms"].is_f64()
            && tester.output().contains("INVALID: limited by the tester")
    );
}

/// Prompts that repeated between stages or runs would hit the engine's prefix cache and flatter it.
/// They repeat only when a run is given the seed of an earlier one.
#[tokio::test]
async fn sweeps_and_reruns_miss_the_cache_unless_asked_to_hit_it() {
    let engine = Engine::start("--api openai --speed 200 --cache-tokens 1000000").await;
    let sweep = format!(
        "--url {} --concurrency 1,4,16 --requests 16 --input-tokens 1000 --max-tokens 1",
        engine.url
    );
    let (_, first_run) = run_load(&sweep).await;
    let (_, second_run) = run_load(&sweep).await;
    assert!(
        first_run
            .iter()
            .chain(&second_run)
            .all(|stage| stage["cached_share"] == 0.0)
    );
    // Two runs of three stages have sent 16 prompts of 1,000 tokens in each stage.
    assert_eq!(
        (
            engine.stat("prompt_tokens").await,
            engine.stat("cached_tokens").await
        ),
        (96_000, 0)
    );

    // The engine caches whole blocks of 16 tokens, which cover 992 of a prompt's 1,000.
    let (process, seeded_run) = run_load(&format!("{sweep} --seed {}", first_run[0]["seed"])).await;
    assert!(
        seeded_run
            .iter()
            .all(|stage| stage["cached_share"] == 0.992),
        "{}",
        seeded_run[0]
    );
    assert!(
        process
            .output()
            .contains("99.2% of prompt tokens were cached")
    );
}

#[tokio::test]
async fn shared_prefixes_and_conversations_hit_the_cache() {
    let engine = Engine::start("--api openai --speed 200").await;
    let common = format!(
        "--url {} --concurrency 1 --input-tokens 16 --max-tokens 16",
        engine.url
    );
    run_load(&format!(
        "{common} --requests 30 --prefixes 2 --prefix-tokens 160"
    ))
    .await;
    // Of the 30 requests, only the first with each of the two prefixes misses.
    assert_eq!(engine.stat("cached_tokens").await, 28 * 160);

    // Each turn adds 16 tokens of reply and 16 of prompt. The second turn finds the first turn's
    // prompt cached (16 tokens), and the third finds the second's (48).
    for backend in ["openai", "openai-chat"] {
        let (_, stages) = run_load(&format!(
            "{common} --requests 3 --turns 3 --backend {backend}"
        ))
        .await;
        assert_eq!(
            (&stages[0]["total_input_tokens"], &stages[0]["cached_share"]),
            (&json!(16 + 48 + 80), &json!(64.0 / 144.0))
        );
    }
}

#[tokio::test]
async fn without_the_engines_counts_tokens_are_counted_by_the_tokenizer_or_estimated() {
    let reply = "data: {\"choices\":[{\"text\":\"one two three\"}]}\n\ndata: [DONE]\n\n";
    let engine = MockEngine::start(|_| event_stream(stream::iter([reply.into()]))).await;
    // This tokenizer makes a token of each word. The truncation in its file must not cap the count.
    let tokenizer = json!({
        "version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"},
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "model": {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"},
    });
    let run = async |flags| {
        let arguments = format!("--url {} --requests 1 {flags}", engine.url);
        let (process, stages) = run_load_with(
            &arguments,
            &["--prompt", "a b c d e"],
            &[("t.json", &tokenizer.to_string())],
        )
        .await;
        (process.output(), stages[0]["output_tokens_source"].clone())
    };
    let (counted_output, counted_source) = run("--tokenizer t.json").await;
    let (estimated_output, estimated_source) = run("").await;
    assert!(
        counted_output.contains("5 tokens in (by tokenizer), 3 out (by tokenizer)")
            && counted_source == "tokenizer"
    );
    assert!(
        estimated_output.contains("3 tokens in (estimated), 1 out (estimated)")
            && estimated_source == "estimate"
    );
}

/// In a Mooncake trace each hash id stands for a block of 512 tokens. The first and last rows share
/// block 0, and the middle row is skipped because it has no output.
#[tokio::test]
async fn a_trace_is_replayed_with_its_own_lengths_and_sharing() {
    let engine = Engine::start("--api openai --speed 200").await;
    let trace = concat!(
        r#"{"timestamp": 0, "input_length": 600, "output_length": 3, "hash_ids": [0, 1]}"#,
        "\n",
        r#"{"timestamp": 5, "input_length": 9, "output_length": 0, "hash_ids": [5]}"#,
        "\n",
        r#"{"timestamp": 9000, "input_length": 700, "output_length": 4, "hash_ids": [0, 2]}"#,
        "\n",
    );
    let arguments = format!(
        "--url {} --dataset trace --speed 100 --concurrency 1",
        engine.url
    );
    let (process, _) = run_load_with(&arguments, &[], &[("trace", trace)]).await;
    assert!(
        process.output().contains("a Mooncake trace: 3 rows")
            && process.output().contains("skipped 1 that have no output")
    );
    let engine_counts = [
        engine.stat("prompt_tokens").await,
        engine.stat("cached_tokens").await,
        engine.stat("output_tokens").await,
    ];
    assert_eq!(engine_counts, [1300, 512, 7]);
}

/// Three stages take three rows each: one to warm up and two to measure.
#[tokio::test]
async fn stages_take_a_datasets_rows_in_order_and_none_twice() {
    let engine =
        MockEngine::start(|_| event_stream(stream::iter([b"data: [DONE]\n\n".to_vec()]))).await;
    let rows: Vec<String> = (0..30).map(|row| format!("row {row}")).collect();
    let arguments = format!(
        "--url {} --dataset d.json --concurrency 1,1,1 --requests 2 --warmup 1",
        engine.url
    );
    let (process, _) =
        run_load_with(&arguments, &[], &[("d.json", &json!(rows).to_string())]).await;
    let prompt = |request: &ReceivedRequest| {
        serde_json::from_slice::<Value>(&request.body).unwrap()["prompt"].clone()
    };
    assert_eq!(
        engine
            .received
            .lock()
            .iter()
            .map(prompt)
            .collect::<Vec<_>>(),
        rows[..9]
    );
    assert!(process.output().contains("2 replies had no output"));
}

/// A chat stream opens at once with an event that has only the role. Neither the load tester nor
/// the gateway may take it for the first token, which comes 300 ms later.
#[tokio::test]
async fn a_role_event_is_not_the_first_token_in_the_ticket_flow() {
    let engine = Engine::start("--api openai --first-token-delay 300ms").await;
    let (gateway, _sidecar) = gateway_and_sidecar(&engine.url, "").await;
    let (_, stages) = run_load(&format!(
        "{} --backend openai-chat --requests 20 --max-tokens 1",
        gateway.load_flags()
    ))
    .await;
    assert!(stages[0]["p50_service_ttft_ms"].as_f64() >= Some(300.0));
    gateway
        .wait_for_metric("usher_time_to_first_token_seconds_count{endpoint=\"llm\"} 20")
        .await;
    gateway
        .wait_for_metric("usher_time_to_first_token_seconds_bucket{endpoint=\"llm\",le=\"0.25\"} 0")
        .await;
}

//! Ways in which load testers mislead that take real sockets to show. Those about time are in `src/load/tests.rs`.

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
    let ((_, stages), ()) = tokio::join!(load(&arguments), async {
        engine.until("open", 320).await;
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
    eventually("it has begun", async || engine.stat("received").await > 0).await;
    // Not a wait but the fault itself: the tester gets no time until its stage is over.
    tester.signal(Signal::SIGSTOP);
    tokio::time::sleep(std::time::Duration::from_secs(6)).await;
    tester.signal(Signal::SIGCONT);
    tester.exit_code().await;

    let stage = &serde_json::from_str::<Value>(&tester.read("r.json")).unwrap()["stages"][0];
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
    assert_eq!(
        stage["num_prompts"].as_u64().unwrap() + stage["unsent"].as_u64().unwrap(),
        1000
    );
    assert!(
        stage["p99_send_lag_ms"].is_f64()
            && tester.output().contains("INVALID: limited by the tester")
    );
}

#[tokio::test]
async fn sweeps_and_reruns_miss_the_cache_unless_asked_to_hit_it() {
    let engine = Engine::start("--api openai --speed 200 --cache-tokens 1000000").await;
    let sweep = format!(
        "--url {} --concurrency 1,4,16 --requests 16 --input-tokens 1000 --max-tokens 1",
        engine.url
    );
    let (first, second) = (load(&sweep).await.1, load(&sweep).await.1);
    assert!(
        first
            .iter()
            .chain(&second)
            .all(|stage| stage["cached_share"] == 0.0)
    );
    assert_eq!(
        (
            engine.stat("prompt_tokens").await,
            engine.stat("cached_tokens").await
        ),
        (96_000, 0)
    );

    let (process, again) = load(&format!("{sweep} --seed {}", first[0]["seed"])).await;
    assert!(
        again.iter().all(|stage| stage["cached_share"] == 0.992),
        "{}",
        again[0]
    );
    assert!(
        process
            .output()
            .contains("99.2% of prompt tokens were cached")
    );
}

#[tokio::test]
async fn shared_prefixes_and_conversations_do_hit_it() {
    let engine = Engine::start("--api openai --speed 200").await;
    let common = format!(
        "--url {} --concurrency 1 --input-tokens 16 --max-tokens 16",
        engine.url
    );
    load(&format!(
        "{common} --requests 30 --prefixes 2 --prefix-tokens 160"
    ))
    .await;
    assert_eq!(engine.stat("cached_tokens").await, 28 * 160);

    for backend in ["openai", "openai-chat"] {
        let (_, stages) = load(&format!(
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
async fn counts_come_from_the_engine_else_the_tokenizer_else_are_labelled() {
    let reply = "data: {\"choices\":[{\"text\":\"one two three\"}]}\n\ndata: [DONE]\n\n";
    let engine = Mock::start(|_| event_stream(stream::iter([reply.into()]))).await;
    // A word is a token, and the file's own truncation must not cap the count.
    let tokenizer = json!({
        "version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"},
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "model": {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"},
    });
    let run = async |flags| {
        let arguments = format!("--url {} --requests 1 {flags}", engine.url);
        let (process, stages) = load_with(
            &arguments,
            &["--prompt", "a b c d e"],
            &[("t.json", &tokenizer.to_string())],
        )
        .await;
        (process.output(), stages[0]["output_tokens_source"].clone())
    };
    let (counted, guessed) = (run("--tokenizer t.json").await, run("").await);
    assert!(
        counted
            .0
            .contains("5 tokens in (by tokenizer), 3 out (by tokenizer)")
            && counted.1 == "tokenizer"
    );
    assert!(
        guessed
            .0
            .contains("3 tokens in (estimated), 1 out (estimated)")
            && guessed.1 == "estimate"
    );
}

#[tokio::test]
async fn a_trace_is_replayed_with_its_own_lengths_and_sharing() {
    let engine = Engine::start("--api openai --speed 200").await;
    let trace = "{\"timestamp\": 0, \"input_length\": 600, \"output_length\": 3, \"hash_ids\": [0, 1]}\n\
                 {\"timestamp\": 5, \"input_length\": 9, \"output_length\": 0, \"hash_ids\": [5]}\n\
                 {\"timestamp\": 9000, \"input_length\": 700, \"output_length\": 4, \"hash_ids\": [0, 2]}\n";
    let arguments = format!(
        "--url {} --dataset trace --speed 100 --concurrency 1",
        engine.url
    );
    let (process, _) = load_with(&arguments, &[], &[("trace", trace)]).await;
    assert!(
        process.output().contains("a Mooncake trace: 3 rows")
            && process.output().contains("skipped 1 that have no output")
    );
    let record = [
        engine.stat("prompt_tokens").await,
        engine.stat("cached_tokens").await,
        engine.stat("output_tokens").await,
    ];
    assert_eq!(record, [1300, 512, 7]);
}

#[tokio::test]
async fn stages_take_a_datasets_rows_in_order_and_none_twice() {
    let engine = Mock::start(|_| event_stream(stream::iter([b"data: [DONE]\n\n".to_vec()]))).await;
    let rows: Vec<String> = (0..30).map(|row| format!("row {row}")).collect();
    let arguments = format!(
        "--url {} --dataset d.json --concurrency 1,1,1 --requests 2 --warmup 1",
        engine.url
    );
    let (process, _) = load_with(&arguments, &[], &[("d.json", &json!(rows).to_string())]).await;
    let prompt = |request: &Received| {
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

#[tokio::test]
async fn a_role_frame_stops_neither_the_testers_clock_nor_the_gateways() {
    let engine = Engine::start("--api openai --first-token-delay 300ms").await;
    let (gateway, _sidecar) = behind_sidecar(&engine.url, "").await;
    let (_, stages) = load(&format!(
        "{} --backend openai-chat --requests 20 --max-tokens 1",
        gateway.as_target()
    ))
    .await;
    assert!(stages[0]["p50_service_ttft_ms"].as_f64() >= Some(300.0));
    gateway
        .until_metric("usher_time_to_first_token_seconds_count{endpoint=\"llm\"} 20")
        .await;
    gateway
        .until_metric("usher_time_to_first_token_seconds_bucket{endpoint=\"llm\",le=\"0.25\"} 0")
        .await;
}

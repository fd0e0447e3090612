//! Tests of the files that `usher load` writes, of its pass-or-fail checks, and of its exit codes.
//!
//! A stage is one level of load, and has its own entry in the results.

use axum::{Json, response::IntoResponse};
use http::StatusCode;

use crate::support::*;

#[tokio::test]
async fn the_json_has_every_key_of_vllm_bench_serve() {
    let engine = Engine::start("--speed 20").await;
    let (_, stages) = run_load(&format!("--url {} --requests 3 --slo e2el=1h", engine.url)).await;
    let run_keys = "date endpoint_type backend label model_id tokenizer_id num_prompts \
                    request_rate burstiness max_concurrency duration completed failed \
                    total_input_tokens total_output_tokens request_throughput request_goodput \
                    output_throughput total_token_throughput max_output_tokens_per_s \
                    max_concurrent_requests rtfx latencies queue_times";
    let mut keys: Vec<_> = run_keys.split_whitespace().map(String::from).collect();
    for latency in ["ttft", "tpot", "itl", "e2el"] {
        for statistic in ["mean", "median", "std", "p99"] {
            keys.push(format!("{statistic}_{latency}_ms"));
        }
    }
    for key in keys {
        assert!(stages[0].get(&key).is_some(), "{key}");
    }
    assert_eq!(
        (&stages[0]["request_goodput"], &stages[0]["request_rate"]),
        (&stages[0]["request_throughput"], &json!("inf"))
    );
    assert_eq!(stages[0]["latencies"].as_array().unwrap().len(), 3);
}

#[tokio::test]
async fn a_token_is_priced_from_the_tickets_unless_they_hide_it() {
    let engine = Engine::start("--speed 20").await;
    for hidden in [false, true] {
        let gateway = Gateway::start(&format!(
            "hide_prices = {hidden}\n[[endpoints.workers]]\nurl = '{}'\nprice = 3.6",
            engine.url
        ))
        .await;
        gateway.wait_for_ready(1).await;
        let (_, stages) = run_load(&format!("{} --requests 2", gateway.load_flags())).await;
        let stage = &stages[0];
        // $3.60 an hour is a thousandth of a dollar a second, so a million tokens cost 1,000
        // dollars divided by the tokens a second.
        let expected = (!hidden).then(|| 1e3 / stage["output_throughput"].as_f64().unwrap());
        for found in [
            &stage["dollars_per_million_tokens"],
            &stage["workers"][0]["dollars_per_million_tokens"],
        ] {
            assert_eq!(
                found.as_f64().map(|dollars| dollars as f32),
                expected.map(|dollars| dollars as f32)
            );
        }
    }
}

/// Exit code 3 means that the run worked but a check failed: a `--require` threshold, a comparison
/// with a `--baseline`, or a `--find-max` search that found no rate.
#[tokio::test]
async fn thresholds_a_baseline_and_a_search_set_the_exit_code() {
    let engine = Engine::start("--first-token-delay 3s").await;
    let baseline = |throughput| {
        json!({
            "completed": 1,
            "request_rate": "inf",
            "max_concurrency": 8,
            "output_throughput": throughput,
        })
    };
    let slow = baseline(0.001).to_string();
    let fast = baseline(1e6).to_string();
    let cases = [
        (
            "--require failed=0 --require p99_ttft_ms>=3000 --baseline slow.json",
            0,
        ),
        ("--require p99_ttft_ms<100", 3),
        ("--baseline fast.json", 3),
    ];
    let run = async |(flags, code)| {
        let arguments = format!("--url {} --requests 1 --max-tokens 1 {flags}", engine.url);
        // A run that a busy machine has made invalid rightly fails every check, so it is repeated.
        let mut valid_run = None;
        eventually("a run is valid", async || {
            let baselines = [("slow.json", slow.as_str()), ("fast.json", fast.as_str())];
            let (process, stages) = run_load_with(&arguments, &[], &baselines).await;
            if stages[0]["valid"] == true {
                valid_run = Some(process);
            }
            valid_run.is_some()
        })
        .await;
        let mut process = valid_run.unwrap();
        assert_eq!(
            (
                process.exit_code().await,
                process.output().contains("FAILED")
            ),
            (Some(code), code == 3),
            "{flags}"
        );
    };
    futures_util::future::join_all(cases.map(run)).await;

    let (mut process, stages) = run_load(&format!(
        "--url {} --find-max --rate 0.1 --requests 1 --max-tokens 1 --slo ttft=1s",
        engine.url
    ))
    .await;
    assert_eq!((process.exit_code().await, stages.len()), (Some(3), 2));
    assert!(process.output().contains("No rate that was tried"));
}

#[tokio::test]
async fn reports_escape_untrusted_text_and_hide_the_api_key() {
    // This text is both a spreadsheet formula and an HTML injection.
    let hostile = "=1+1</script><img src=x>";
    let engine = MockEngine::start(move |number| match number {
        0 => Json(json!({"choices": [{"text": hostile}]})).into_response(),
        _ => (
            StatusCode::BAD_REQUEST,
            Json(json!({"error": format!("{hostile} with sk-12345678")})),
        )
            .into_response(),
    })
    .await;
    let arguments = format!(
        "--url {} --requests 2 --concurrency 1 --html r.html --per-request r.csv \
         --api-key sk-12345678 --print text",
        engine.url
    );
    let (process, _) =
        run_load_with(&arguments, &["--prompt", hostile, "--model", hostile], &[]).await;

    let page = process.read_file("r.html");
    assert_eq!(
        page.matches("=1+1&lt;/script&gt;&lt;img src=x&gt;").count(),
        4,
        "title, heading, error and prompt"
    );
    assert!(
        page.contains("<svg")
            && !page.contains("<script")
            && !page.contains("<img")
            && !page.contains("href=")
    );
    assert!(
        ["r.html", "r.csv", "result.json", "output"]
            .iter()
            .all(|file| !process.read_file(file).contains("sk-12345678"))
    );
    let table = process.read_file("r.csv");
    assert!(
        table.starts_with("stage,number,") && table.lines().count() == 3,
        "{table}"
    );
    assert_eq!(table.matches(&format!(",'{hostile}")).count(), 2, "{table}");
}

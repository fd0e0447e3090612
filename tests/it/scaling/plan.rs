//! `usher plan`.

use super::*;

const CONFIG: &str = "[[keys]]\nname = 'app'\nsecret = '${NOT_SET}'\n[[endpoints]]\nname = 'llm'\n\
    [[endpoints.groups]]\nname = 'a'\nprovider = 'process'\ncommand = ['vllm']\nprice = 3.6\nmax_workers = 9\nstart_time = '20s'";

async fn plan(arguments: &str, files: &[(&str, &str)]) -> (Process, Vec<Value>) {
    let words = "plan --json plan.json"
        .split(' ')
        .chain(arguments.split_whitespace());
    let mut process = Process::start_with(words, &[&[("usher.toml", CONFIG)], files].concat());
    assert_eq!(process.exit_code().await, Some(0));
    let result: Value = serde_json::from_str(&process.read("plan.json")).unwrap();
    (process, result["scenarios"].as_array().unwrap().clone())
}

#[tokio::test]
async fn a_made_up_day_is_cheaper_scaled_than_fixed_and_the_same_each_time() {
    let arguments = "--duration 30m --rate 8 --swing 8 --max-tokens 20 --input-tokens 2000 --compare workers=1,6 --html plan.html";
    let (process, scenarios) = plan(arguments, &[]).await;
    let [scaled, one, six] = [0, 1, 2]
        .map(|n| ["dollars", "slo_attainment"].map(|key| scenarios[n][key].as_f64().unwrap()));
    assert!(
        (six[0] - 6.0 * 1.8).abs() < 0.1 && scaled[0] < 0.8 * six[0],
        "{scaled:?} {six:?}"
    );
    assert!(
        one[1] < 0.3 && scaled[1] > 0.7 && six[1] > 0.99,
        "{one:?} {scaled:?} {six:?}"
    );
    assert!(
        scenarios[1]["failed"] != 0
            && scenarios[2]["cold_starts"] == 0
            && scenarios[0]["requests"] == scenarios[1]["requests"]
    );
    assert!(
        process.output().contains("workers=6")
            && process.read("plan.html").matches("<svg").count() == 5
    );
    assert_eq!(
        plan(arguments, &[]).await.1[0]["cold_starts"],
        scenarios[0]["cold_starts"]
    );
}

#[tokio::test]
async fn a_trace_plays_once_or_fills_the_duration() {
    let trace = "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:00:00,10,5\n2023-11-16 18:00:25,10,5\n2023-11-16 18:00:50,10,5";
    for (more, requests) in [
        ("", 3),
        ("--duration 740s", 30),
        ("--duration 740s --speed 2", 60),
    ] {
        let (_, scenarios) = plan(&format!("--dataset t.csv {more}"), &[("t.csv", trace)]).await;
        assert_eq!(
            [&scenarios[0]["requests"], &scenarios[0]["cold_starts"]],
            [requests, 1],
            "{more}"
        );
    }
}

#[tokio::test]
async fn speeds_come_from_a_load_test() {
    // An engine whose step takes 20 ms and 2 ms a request, and that reads 1,000 tokens a second.
    let stage = |batch: f64| {
        let (first, step) = (122.0, 20.0 + 2.0 * batch + (batch - 1.0));
        json!({"valid": true, "completed": 1, "total_input_tokens": 100, "total_output_tokens": 100, "mean_ttft_ms": first,
            "mean_tpot_ms": step, "mean_e2el_ms": first + 99.0 * step, "request_throughput": batch * 1e3 / (first + 99.0 * step)})
    };
    let result = json!({"stages": [stage(1.0), stage(8.0)]}).to_string();
    let (process, _) = plan(
        "--duration 10s --speeds a=load.json",
        &[("load.json", &result)],
    )
    .await;
    assert!(
        process
            .output()
            .contains("16 slots, 45 tokens/s alone and 308 full, reads 1000/s")
    );
}

#[tokio::test]
async fn mistakes_are_named_before_anything_is_played() {
    for (arguments, words) in [
        ("--compare target_utl=0.5", "did you mean `target_util`?"),
        (
            "--compare workers=10",
            "the groups' max_workers add up to 9",
        ),
        (
            "--speeds a=usher.toml",
            "is not what `usher load --json` writes",
        ),
        ("--rate 100000", "above the limit of 50 million"),
        ("--endpoint lm", "has no endpoint `lm`"),
        ("--html absent/plan.html", "cannot write"),
    ] {
        Process::start_with(
            format!("plan {arguments}").split(' '),
            &[("usher.toml", CONFIG)],
        )
        .fails_with(words)
        .await;
    }
}

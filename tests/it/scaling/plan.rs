//! Tests of `usher plan`, which simulates a config's autoscaling under a given load.

use super::*;

/// A config with one group, whose workers cost $3.60 an hour. Its secret names a variable that is
/// not set, because planning must not need secrets.
const CONFIG: &str = "[[keys]]\n\
                      name = 'app'\n\
                      secret = '${NOT_SET}'\n\
                      [[endpoints]]\n\
                      name = 'llm'\n\
                      [[endpoints.groups]]\n\
                      name = 'a'\n\
                      provider = 'process'\n\
                      command = ['vllm']\n\
                      price = 3.6\n\
                      max_workers = 9\n\
                      start_time = '20s'";

/// What one scenario cost, and the share of its requests that met the plan's latency objective
/// (`slo_attainment`).
#[derive(Debug)]
struct Outcome {
    dollars: f64,
    on_time: f64,
}

/// A finished run of `usher plan`.
struct Plan {
    process: Process,
    /// The results of the config as it is, and then of each `--compare` value.
    scenarios: Vec<Value>,
}

/// Runs `usher plan` on [`CONFIG`], with `files` in its folder, and checks that it succeeds.
async fn run_plan(arguments: &str, files: &[(&str, &str)]) -> Plan {
    let all_arguments = "plan --json plan.json"
        .split(' ')
        .chain(arguments.split_whitespace());
    let mut process =
        Process::start_with_files(all_arguments, &[&[("usher.toml", CONFIG)], files].concat());
    assert_eq!(process.exit_code().await, Some(0));
    let result: Value = serde_json::from_str(&process.read_file("plan.json")).unwrap();
    let scenarios = result["scenarios"].as_array().unwrap().clone();
    Plan { process, scenarios }
}

/// Autoscaling is compared with fixed pools of one worker and of six. A worker costs $1.80 for the
/// 30 minutes.
#[tokio::test]
async fn a_synthetic_day_is_cheaper_scaled_than_fixed_and_the_same_each_time() {
    let arguments = "--duration 30m --rate 8 --swing 8 --max-tokens 20 --input-tokens 2000 \
                     --compare workers=1,6 --html plan.html";
    let Plan { process, scenarios } = run_plan(arguments, &[]).await;
    let [scaled, one, six] = [0, 1, 2].map(|index| Outcome {
        dollars: scenarios[index]["dollars"].as_f64().unwrap(),
        on_time: scenarios[index]["slo_attainment"].as_f64().unwrap(),
    });
    assert!(
        (six.dollars - 6.0 * 1.8).abs() < 0.1 && scaled.dollars < 0.8 * six.dollars,
        "{scaled:?} {six:?}"
    );
    assert!(
        one.on_time < 0.3 && scaled.on_time > 0.7 && six.on_time > 0.99,
        "{one:?} {scaled:?} {six:?}"
    );
    assert!(
        scenarios[1]["failed"] != 0
            && scenarios[2]["cold_starts"] == 0
            && scenarios[0]["requests"] == scenarios[1]["requests"]
    );
    assert!(
        process.output().contains("workers=6")
            && process.read_file("plan.html").matches("<svg").count() == 5
    );
    assert_eq!(
        run_plan(arguments, &[]).await.scenarios[0]["cold_starts"],
        scenarios[0]["cold_starts"]
    );
}

/// Ten requests come in the 10 s before the first worker is ready, and cost $1.10 each at the API.
#[tokio::test]
async fn a_fallback_takes_what_the_pool_cannot_start_up_to_its_cap() {
    let mut trace = String::from("TIMESTAMP,ContextTokens,GeneratedTokens\n");
    for second in (0..10).chain(40..50) {
        trace += &format!("2023-11-16 18:00:{second:02},100,5\n");
    }
    let hosted = format!(
        "{CONFIG}\n[[endpoints.fallbacks]]\nurl = 'http://127.0.0.1:9/v1'\nafter = '1s'\n\
         input_price = 10000\noutput_price = 20000\n"
    );
    let capped = format!("{hosted}dollars_per_day = 5");
    let files = [("t.csv", &*trace), ("a.toml", &hosted), ("b.toml", &capped)];
    let arguments =
        "--dataset t.csv --config usher.toml --config a.toml --config b.toml --html plan.html";
    let Plan { process, scenarios } = run_plan(arguments, &files).await;

    for (scenario, spilled) in scenarios.iter().zip([0.0, 10.0, 4.0]) {
        let number = |pointer| scenario.pointer(pointer).and_then(Value::as_f64).unwrap();
        assert_eq!(number("/requests"), 20.0);
        assert_eq!(number("/fallback_requests"), spilled);
        assert_eq!(number("/fallback_share"), spilled / 20.0);
        assert_eq!(number("/slo_attainment"), (10.0 + spilled) / 20.0);
        assert!((number("/fallback_dollars") - 1.1 * spilled).abs() < 1e-9);
        let parts = number("/fallback_dollars") + number("/dollars_by_group/a");
        assert!((number("/dollars") - parts).abs() < 1e-9);
    }
    assert!(process.output().contains("11.00"));
    assert!(
        process
            .read_file("plan.html")
            .contains("dollars for fallbacks")
    );
}

/// A trace is a recording of requests. This one has a request every 25 s, so repeating it for 740 s
/// gives 30.
#[tokio::test]
async fn a_trace_plays_once_or_fills_the_duration() {
    let trace = "TIMESTAMP,ContextTokens,GeneratedTokens\n\
                 2023-11-16 18:00:00,10,5\n\
                 2023-11-16 18:00:25,10,5\n\
                 2023-11-16 18:00:50,10,5";
    for (flags, requests) in [
        ("", 3),
        ("--duration 740s", 30),
        ("--duration 740s --speed 2", 60),
    ] {
        let Plan { scenarios, .. } =
            run_plan(&format!("--dataset t.csv {flags}"), &[("t.csv", trace)]).await;
        assert_eq!(
            [&scenarios[0]["requests"], &scenarios[0]["cold_starts"]],
            [requests, 1],
            "{flags}"
        );
    }
}

#[tokio::test]
async fn speeds_come_from_a_load_test() {
    // These are the results of an engine whose decode step takes 20 ms plus 2 ms for each request,
    // and whose prefill takes 1,000 tokens a second. So the first token takes 100 ms of prefill and
    // one step. The prefill of each other request in the batch adds 1 ms to the mean step.
    let stage = |batch: f64| {
        let ttft_ms = 122.0;
        let step_ms = 20.0 + 2.0 * batch + (batch - 1.0);
        json!({
            "valid": true,
            "completed": 1,
            "total_input_tokens": 100,
            "total_output_tokens": 100,
            "mean_ttft_ms": ttft_ms,
            "mean_tpot_ms": step_ms,
            "mean_e2el_ms": ttft_ms + 99.0 * step_ms,
            "request_throughput": batch * 1e3 / (ttft_ms + 99.0 * step_ms),
        })
    };
    let result = json!({"stages": [stage(1.0), stage(8.0)]}).to_string();
    let Plan { process, .. } = run_plan(
        "--duration 10s --speeds a=load.json",
        &[("load.json", &result)],
    )
    .await;
    // A step takes 22 ms for one request alone (45 tokens a second), and 52 ms for the default 16
    // slots (308 tokens a second). "reads" is the prefill speed.
    assert!(
        process
            .output()
            .contains("16 slots, 45 tokens/s alone and 308 full, reads 1000/s")
    );
}

#[tokio::test]
async fn mistakes_are_named_before_anything_is_simulated() {
    for (arguments, message) in [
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
        Process::start_with_files(
            format!("plan {arguments}").split(' '),
            &[("usher.toml", CONFIG)],
        )
        .assert_fails_with(message)
        .await;
    }
}

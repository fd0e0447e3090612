//! Tests of the load patterns that the manual gives as examples, scaled down.
//!
//! A stage is one level of load, and a sweep is a run of several stages. A static token is a fixed
//! secret that a sidecar can be told to accept in place of a ticket.

use crate::support::*;

#[tokio::test]
async fn every_ticket_form_and_the_static_token_work_in_both_body_formats() {
    let engine = Engine::start("--api openai --speed 20").await;
    let (gateway, sidecar) = gateway_and_sidecar(&engine.url, "--static-token fixed").await;
    let via_gateway = gateway.load_flags();
    let targets = [
        format!("{via_gateway} --ticket-form flat --ticket-delay 30ms"),
        format!("{via_gateway} --ticket-form envelope"),
        format!("{via_gateway} --static-token fixed"),
        format!("--url {} --static-token fixed", sidecar.url),
    ];
    for target in &targets {
        for backend in ["tgi", "ooba"] {
            let flags = format!(
                "{target} --backend {backend} --prompt Hi --requests 2 --rate 100 \
                 --concurrency 256 --max-tokens 3 --print text"
            );
            let (process, _) = run_load(&flags).await;
            // The simulated engine's first three tokens are " the pool of".
            let output = process.output();
            assert_eq!(
                output
                    .lines()
                    .filter(|line| *line == " the pool of")
                    .count(),
                2,
                "{flags}"
            );
        }
    }
}

#[tokio::test]
async fn a_ramp_to_a_cap_prints_a_line_for_each_request() {
    let engine = Engine::start("--api openai --speed 20 --model /models/tiny").await;
    let sharegpt_entry = json!({
        "conversations": [
            {"from": "human", "value": "tell me about the sea"},
            {"from": "gpt", "value": "No."},
        ],
    });
    let flags = "--backend openai --model /models/tiny --dataset s.json --requests 5 \
                 --stagger 10ms --concurrency 2 --max-tokens 7 --ignore-eos --temperature 0 \
                 --top-p 0.95 --print requests";
    let (process, _) = run_load_with(
        &format!("--url {} {flags}", engine.url),
        &[],
        &[("s.json", &json!([sharegpt_entry]).to_string())],
    )
    .await;
    // Each of the five requests prints one line, and sends the dataset's only prompt, of five
    // tokens.
    let is_request_line = |line: &&str| {
        line.starts_with('#') && line.contains("running") && line.contains(" 7 tokens")
    };
    assert_eq!(
        (
            process.output().lines().filter(is_request_line).count(),
            engine.stat("prompt_tokens").await
        ),
        (5, 25)
    );
}

/// `--split-stages` gives the sorted levels (1, 2, 4 and 8) to the two engines in turn. No request
/// ends before its stage does, so each client sends exactly one.
#[tokio::test]
async fn a_sweep_splits_its_levels_between_engines_and_keeps_raw_times() {
    let (first, second) = tokio::join!(Engine::start(""), Engine::start(""));
    let flags = "--split-stages --concurrency 4,1,8,2 --duration 1500ms --rest 200ms \
                 --cut-at-deadline --template qwen --prompt Count --max-tokens 100000 \
                 --result-dir result";
    let (process, _) = run_load(&format!("--url {} {} {flags}", first.url, second.url)).await;
    assert_eq!(
        (first.stat("received").await, second.stat("received").await),
        (1 + 4, 2 + 8)
    );

    let result_dir = process.folder.path().join("result");
    let file = result_dir.read_dir().unwrap().next().unwrap().unwrap();
    let sweep: Value = serde_json::from_slice(&std::fs::read(file.path()).unwrap()).unwrap();
    assert_eq!(
        file.file_name().to_str().unwrap(),
        format!("{}_simulated_tgi.json", sweep["time"].as_str().unwrap())
    );
    let levels = sweep["results"].as_array().unwrap();
    for (level, batch) in levels.iter().zip([1, 2, 4, 8]) {
        // `raw_ticks` has a list of requests for each client. A request is a list of times: its
        // start, and then each event. `batch` is the concurrency.
        let clients = level["raw_ticks"].as_array().unwrap();
        let event_count: usize = clients
            .iter()
            .map(|requests| requests[0].as_array().unwrap().len() - 1)
            .sum();
        assert_eq!(
            (&level["batch"], clients.len(), &level["total_token"]),
            (&json!(batch), batch, &json!(event_count))
        );
    }
}

//! The four load patterns of the manual, scaled down.

use crate::support::*;

#[tokio::test]
async fn route_then_generate() {
    let engine = Engine::start("--api openai --speed 20").await;
    let (gateway, sidecar) = behind_sidecar(&engine.url, "--static-token fixed").await;
    let through = gateway.as_target();
    let ways = [
        format!("{through} --ticket-form flat --ticket-delay 30ms"),
        format!("{through} --ticket-form envelope"),
        format!("{through} --static-token fixed"),
        format!("--url {} --static-token fixed", sidecar.url),
    ];
    for (way, backend) in ways.iter().flat_map(|way| [(way, "tgi"), (way, "ooba")]) {
        let flags = format!(
            "{way} --backend {backend} --prompt Hi --requests 2 --rate 100 --concurrency 256 --max-tokens 3 --print text"
        );
        let output = load(&flags).await.0.output();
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

#[tokio::test]
async fn a_ramp_to_a_cap_prints_a_line_for_each_request() {
    let engine = Engine::start("--api openai --speed 20 --model /models/tiny").await;
    let entry = json!({"conversations": [{"from": "human", "value": "tell me about the sea"}, {"from": "gpt", "value": "No."}]});
    let flags = "--backend openai --model /models/tiny --dataset s.json --requests 5 --stagger 10ms --concurrency 2 --max-tokens 7 \
                 --ignore-eos --temperature 0 --top-p 0.95 --print requests";
    let (process, _) = load_with(
        &format!("--url {} {flags}", engine.url),
        &[],
        &[("s.json", &json!([entry]).to_string())],
    )
    .await;
    let is_line = |line: &&str| {
        line.starts_with('#') && line.contains("running") && line.contains(" 7 tokens")
    };
    assert_eq!(
        (
            process.output().lines().filter(is_line).count(),
            engine.stat("prompt_tokens").await
        ),
        (5, 25)
    );
}

#[tokio::test]
async fn a_sweep_deals_its_levels_out_and_keeps_raw_times() {
    let (first, second) = tokio::join!(Engine::start(""), Engine::start(""));
    let flags = "--split-stages --concurrency 4,1,8,2 --duration 1500ms --rest 200ms --cut-at-deadline --template qwen \
                 --prompt Count --max-tokens 100000 --result-dir result";
    let (process, _) = load(&format!("--url {} {} {flags}", first.url, second.url)).await;
    assert_eq!(
        (first.stat("received").await, second.stat("received").await),
        (1 + 4, 2 + 8)
    );

    let file = process
        .folder
        .path()
        .join("result")
        .read_dir()
        .unwrap()
        .next()
        .unwrap()
        .unwrap();
    let sweep: Value = serde_json::from_slice(&std::fs::read(file.path()).unwrap()).unwrap();
    assert_eq!(
        file.file_name().to_str().unwrap(),
        format!("{}_simulated_tgi.json", sweep["time"].as_str().unwrap())
    );
    for (level, batch) in sweep["results"]
        .as_array()
        .unwrap()
        .iter()
        .zip([1, 2, 4, 8])
    {
        let clients = level["raw_ticks"].as_array().unwrap();
        let frames: usize = clients
            .iter()
            .map(|requests| requests[0].as_array().unwrap().len() - 1)
            .sum();
        assert_eq!(
            (&level["batch"], clients.len(), &level["total_token"]),
            (&json!(batch), batch, &json!(frames))
        );
    }
}

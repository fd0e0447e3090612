//! Tests of the text that `usher status` makes from the admin API's JSON.

use serde_json::{Value, from_value, json};

use super::{budgets::render_budgets, escape_controls, render_decisions, render_status};

/// A message that would clear the screen, set the title, and forge a line of its own.
const HOSTILE: &str = "boom\x1b[2J\x1b]0;x\x07\u{9b}1m\u{202e}\r\nllm is ok";

/// Returns an endpoint with one launched worker, as the released gateway describes it.
fn released_endpoint() -> Value {
    json!({
        "name": "llm", "policy": "balanced", "queue_depth": 0, "price_per_hour": 0.8,
        "ejections": 0,
        "workers": [{
            "id": "a100-9f3c01ab00002a-3fa85f64c2d1", "url": "http://10.0.0.5:9001",
            "launch": "a100-9f3c01ab00002a", "relayed": false, "state": "ready", "reason": "",
            "engine": null, "price": 0.8, "in_flight": 0, "reserved": 0, "foreign": 0,
            "easing_in": false, "open_cost": 0, "completed": 80, "tokens_per_second": null
        }]
    })
}

fn failing_endpoint(message: &str) -> Value {
    let error = json!({"message": message, "unix_ms": 3_723_000, "request_id": "r1"});
    let mut recent = json!({
        "requests": 120, "failed": 40, "refused": 0, "limited": 2, "invalid": 0, "last_error": error
    });
    let mut endpoint = released_endpoint();
    endpoint["health"] = json!({"state": "failing", "reason": message});
    endpoint["recent"] = recent.clone();
    endpoint["latency"] = json!({"duration_p50_ms": 250, "duration_p95_ms": 1500});
    endpoint["split"] = json!({"canary": 12.5});
    recent["key"] = json!("app");
    endpoint["key_errors"] = json!([recent]);
    let worker = &mut endpoint["workers"][0];
    worker["name"] = json!("a100-00002a");
    worker["failed"] = json!(57);
    worker["failed_recently"] = json!(41);
    worker["last_error"] = error;
    endpoint
}

fn status_text(endpoints: &[Value]) -> String {
    let gateway = json!({"id": "g", "role": "alone", "peers": []});
    let status = json!({"version": "0.1.0", "gateway": gateway, "endpoints": endpoints});
    render_status(&from_value(status).unwrap())
}

/// Returns the lines that are not part of a table.
fn prose(text: &str) -> Vec<&str> {
    let is_prose = |line: &&str| line.starts_with(|c: char| c.is_ascii());
    text.lines().filter(is_prose).collect()
}

/// Tells whether a table has a row of exactly these words.
fn has_row(text: &str, words: &str) -> bool {
    let mut rows = text.lines().map(|line| line.trim_matches('│'));
    rows.any(|row| row.split_whitespace().eq(words.split(' ')))
}

#[test]
fn a_released_gateway_gets_no_verdict_and_no_count_of_failures() {
    let text = status_text(&[released_endpoint(), released_endpoint()]);
    let heading = "llm: 1 of 1 workers ready, 0 waiting, $0.80/h, policy balanced";
    assert_eq!(prose(&text), [heading; 2]);
    let row = "a100-00002a ready 0 80 0.80 http://10.0.0.5:9001";
    assert!(has_row(&text, row), "{text}");
}

#[test]
fn a_healthy_endpoint_takes_one_line_in_spite_of_old_errors() {
    let mut endpoint = released_endpoint();
    endpoint["health"] = json!({"state": "ok", "reason": ""});
    endpoint["workers"][0]["failed"] = json!(1);
    endpoint["workers"][0]["last_error"] = json!({"message": "long ago", "unix_ms": 0});
    assert_eq!(
        prose(&status_text(&[endpoint])),
        ["llm: 1 of 1 workers ready, 0 waiting, $0.80/h, policy balanced, health ok"]
    );
}

#[test]
fn a_failing_endpoint_says_where_and_why() {
    let text = status_text(&[failing_endpoint("no memory"), released_endpoint()]);
    let latest = "at 01:02:03Z (request r1): no memory";
    let counts = "120 requests, 40 failed, 2 over a limit or budget";
    assert_eq!(
        prose(&text),
        [
            "llm: 1 of 1 workers ready, 0 waiting, $0.80/h, policy balanced, health FAILING",
            "llm is FAILING: no memory",
            &format!("Last minute: {counts}; duration p50 250 ms, p95 1.50 s"),
            &format!("Latest error {latest}"),
            "Split: 12.5% to canary",
            &format!("Worker a100-00002a: 41 failed in the last minute; the latest {latest}"),
            &format!("Key app: {counts}; the latest {latest}"),
            "llm: 1 of 1 workers ready, 0 waiting, $0.80/h, policy balanced",
            "In trouble: llm is FAILING",
        ]
    );
    let row = "a100-00002a ready 0 80 57 0.80 http://10.0.0.5:9001";
    assert!(has_row(&text, row), "{text}");
}

#[test]
fn a_state_of_a_later_release_is_shown_with_its_reason() {
    let mut endpoint = released_endpoint();
    endpoint["health"] = json!({"state": "melting", "reason": "too hot"});
    assert!(status_text(&[endpoint]).contains("llm is UNKNOWN: too hot"));
}

#[test]
fn no_message_can_control_the_terminal_or_forge_a_line() {
    let mut attempt = failed_attempt();
    attempt["failure"] = json!(HOSTILE);
    attempt["reason"] = json!(HOSTILE);
    let mut with_models = released_endpoint();
    // A model's name with a control character is dropped on arrival, but one that reverses text is not.
    with_models["workers"][0]["models"] =
        json!([model("a\u{202e}", None), model("b", Some("\u{202e}"))]);
    with_models["workers"][0]["lacks"] = json!([HOSTILE]);
    with_models["fallbacks"] =
        json!([{"name": HOSTILE, "hosted": true, "requests": 0, "problem": HOSTILE}]);
    let json = escape_controls(&json!(HOSTILE).to_string());
    assert_eq!(serde_json::from_str::<String>(&json).unwrap(), HOSTILE);
    for text in [
        status_text(&[failing_endpoint(HOSTILE)]),
        status_text(&[with_models]),
        decision_text(attempt),
        json,
    ] {
        assert!(text.contains("boom") && !text.contains("\nllm is ok"));
        let is_harmful = |c: char| (c.is_control() && c != '\n') || c == '\u{202e}';
        assert!(!text.contains(is_harmful), "{text:?}");
    }
}

fn model(name: &str, base: Option<&str>) -> Value {
    json!({"name": name, "base": base, "max_model_len": 2048, "loaded": true})
}

/// Returns an endpoint with a worker for each of these lists of models.
fn endpoint_with_models(lists: &[Value]) -> Value {
    let mut endpoint = released_endpoint();
    let worker_with = |models: &Value| {
        let mut worker = released_endpoint()["workers"][0].take();
        worker["models"] = models.clone();
        worker
    };
    endpoint["workers"] = lists.iter().map(worker_with).collect();
    endpoint
}

#[test]
fn workers_with_one_model_each_get_no_table_of_models() {
    let endpoint = endpoint_with_models(&[json!([model("qwen", None)])]);
    assert_eq!(
        status_text(&[endpoint]),
        status_text(&[released_endpoint()])
    );
}

#[test]
fn models_are_counted_over_the_workers_and_come_before_adapters() {
    let unloaded = json!({"name": "qwen:latest", "max_model_len": 32768, "loaded": false});
    let text = status_text(&[endpoint_with_models(&[
        json!([model("qwen", None), model("legal", Some("qwen"))]),
        json!([unloaded]),
    ])]);
    assert!(has_row(&text, "qwen 2 1 32768"), "{text}");
    assert!(has_row(&text, "legal 1 1 2048 qwen"), "{text}");
    assert!(text.find("qwen") < text.find("legal"));
}

#[test]
fn a_long_list_of_adapters_is_cut() {
    let adapters = (0..100).map(|index| model(&format!("lora-{index}"), Some("qwen")));
    let text = status_text(&[endpoint_with_models(&[adapters.collect()])]);
    assert_eq!(text.matches("lora-").count(), 20);
    assert!(text.ends_with("More models and adapters: 80; see --json"));
}

#[test]
fn fallbacks_show_their_spend_and_troubles_are_named_at_the_end() {
    let mut spilling = released_endpoint();
    spilling["fallbacks"] = json!([
        {"name": "small", "hosted": false, "requests": 1},
        {"name": "big", "hosted": true, "requests": 12, "dollars_per_day": 50, "dollars_today": 0.0042},
        {"name": "last", "hosted": true, "requests": 0, "problem": "the API answered 500"},
    ]);
    let mut flagged = released_endpoint();
    flagged["name"] = json!("embed");
    flagged["workers"][0]["lacks"] = json!(["/v1/rerank", "/v1/score"]);
    assert_eq!(
        prose(&status_text(&[spilling, flagged]))[1..],
        [
            "Fallback small (endpoint): 1 request",
            "Fallback big (hosted): 12 requests, $0.0042 of $50.00 today",
            "Fallback last (hosted): 0 requests, no daily cap",
            "Fallback last has a PROBLEM: the API answered 500",
            "embed: 1 of 1 workers ready, 0 waiting, $0.80/h, policy balanced",
            "Worker a100-00002a keeps answering 404, so other workers get its requests for: \
             /v1/rerank, /v1/score",
            "In trouble: llm has a fallback with a problem, \
             embed has a worker that lacks a route or model",
        ]
    );
}

#[test]
fn a_worker_that_makes_no_tokens_shows_seconds_for_each_unit() {
    let mut endpoint = endpoint_with_models(&[json!([]), json!([])]);
    endpoint["workers"][0]["seconds_per_unit"] = json!(0.25);
    endpoint["workers"][1]["tokens_per_second"] = json!(78.1);
    let text = status_text(&[endpoint]);
    for word in [" speed ", "0.250 s/unit", "78.1 tokens/s"] {
        assert!(text.contains(word), "{text}");
    }
}

#[test]
fn budgets_are_listed_from_four_fifths_on() {
    let spender = |name: &str, used: f64| {
        let nothing = json!({"tokens": 0, "dollars": 0});
        let budget = json!({
            "budget": "tokens_per_day", "limit": 1000, "used": used,
            "remaining": (1000.0 - used).max(0.0), "resets_at": "2027-01-02T00:00:00Z"
        });
        json!({"name": name, "today": nothing, "this_month": nothing, "budgets": [budget]})
    };
    let render = |teams: &[Value], keys: &[Value]| {
        render_budgets(&from_value(json!({"teams": teams, "keys": keys})).unwrap())
    };
    assert_eq!(render(&[], &[spender("low", 799.0)]), None);

    let keys = [spender("near", 999.0), spender("over", 1200.0)];
    let text = render(&[spender("search", 800.0)], &keys).unwrap();
    for row in [
        "team search tokens_per_day 800 1000 80% nearly used",
        "key over tokens_per_day 1200 1000 120% USED UP",
        "key near tokens_per_day 999 1000 99% nearly used",
    ] {
        let row = format!("{row} 2027-01-02T00:00:00Z");
        assert!(has_row(&text, &row), "{text}");
    }
    assert!(text.find("key over") < text.find("key near"));

    let many = render(&[], &vec![spender("k", 900.0); 25]).unwrap();
    assert!(many.ends_with("The dashboard lists 5 more."));
}

fn failed_attempt() -> Value {
    json!({
        "request_id": "r1", "ticket": "0", "endpoint": "llm", "key": "app", "policy": "balanced",
        "unix_ms": 0, "queued_ms": 12, "prompt_tokens": 90, "output_tokens": 200, "worker": "w1",
        "reason": "it was free", "failure": "no memory", "outcome": "failed", "ttft_ms": 80,
        "duration_ms": 2500,
        "usage": {
            "prompt_tokens": 100, "completion_tokens": 7, "cached_tokens": 64, "estimated": true
        },
        "candidates": [{
            "worker": "w1", "tier": "free", "score": 2, "wait": 0, "finish": 1.5, "in_flight": 0,
            "warm_tokens": 32
        }]
    })
}

fn decision_text(decision: Value) -> String {
    render_decisions(&[from_value(decision).unwrap()])
}

#[test]
fn an_attempt_shows_its_outcome_beside_its_forecast() {
    let text = decision_text(failed_attempt());
    for row in [
        "forecast 1.50 s 90 32 200",
        "outcome 12 ms 80 ms 2.50 s ~100 64 ~7",
    ] {
        assert!(has_row(&text, row), "{text}");
    }
    assert!(text.contains("That attempt failed: no memory"), "{text}");
}

#[test]
fn a_request_that_was_refused_at_the_door_names_no_key_and_no_endpoint() {
    let refusal = json!({
        "request_id": "r1", "ticket": "0", "endpoint": "", "key": "", "policy": "", "unix_ms": 0,
        "queued_ms": 0, "prompt_tokens": 0, "output_tokens": 0, "reason": "wrong API key",
        "failure": "wrong API key", "outcome": "invalid", "duration_ms": 1, "candidates": []
    });
    assert_eq!(
        decision_text(refusal),
        "1970-01-01T00:00:00Z: a client with no valid key made a request.\n\
         After 0 ms in the queue, it was refused: wrong API key.\n\
         Outcome: invalid, after 1 ms."
    );
}

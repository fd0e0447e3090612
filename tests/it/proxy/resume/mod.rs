//! Tests of streams whose worker fails after their first output. `tests/engines` has the same
//! against real engines.

mod engine;
mod lost_workers;
mod obstacles;

use self::engine::*;
use super::*;

/// These tests break streams on purpose, which must not take their workers out of the pool.
const NO_EJECTION: &str = "eject = false\n";
/// The tokens of the prompt in [`chat`].
const PROMPT_TOKENS: usize = "<user>Write.<end><assistant>".len();

/// A gateway in front of engines whose streams break as `breaks` says.
struct BreakingPool {
    gateway: Gateway,
    engines: Vec<MockEngine>,
    breaks: Breaks,
    _sidecars: Vec<Sidecar>,
}

impl BreakingPool {
    /// Starts one engine for each model name and template.
    async fn start(topology: Topology, kinds: &[(&str, Template)], endpoint_toml: &str) -> Self {
        let breaks = Breaks::default();
        let mut engines = Vec::new();
        for (model, template) in kinds {
            engines.push(start_engine(model, *template, &breaks).await);
        }
        let toml = format!("{NO_EJECTION}{endpoint_toml}");
        let (gateway, _sidecars) = start_mock_pool(topology, &engines, &toml).await;
        Self {
            gateway,
            engines,
            breaks,
            _sidecars,
        }
    }

    async fn start_pair(topology: Topology, template: Template, endpoint_toml: &str) -> Self {
        Self::start(topology, &[("m", template); 2], endpoint_toml).await
    }

    async fn stream(&self, path: &str, body: &Value) -> EndedStream {
        read_stream(self.gateway.post(path, body).send().await.unwrap()).await
    }

    async fn resumes(&self, outcome: &str) -> usize {
        let series =
            format!("usher_resumed_streams_total{{endpoint=\"llm\",outcome=\"{outcome}\"}}");
        self.gateway.metric(&series).await as usize
    }

    /// Waits until the key has been billed for these requests, prompt tokens and output tokens.
    async fn wait_for_bill(&self, expected: [usize; 3]) {
        eventually(&format!("the bill is {expected:?}"), async || {
            let rows = self.gateway.usage().await;
            let columns = ["requests", "prompt_tokens", "completion_tokens"];
            columns.map(|name| rows[0][name].as_u64().unwrap_or(0) as usize) == expected
        })
        .await;
    }
}

/// Returns a streamed chat that asks for usage, with these further fields.
fn chat(fields: Value) -> Value {
    let mut body = json!({
        "model": "llm",
        "messages": [{"role": "user", "content": "Write."}],
        "stream": true,
        "stream_options": {"include_usage": true},
    });
    let fields = fields.as_object().unwrap().clone();
    body.as_object_mut().unwrap().extend(fields);
    body
}

fn answer_start(tokens: usize) -> String {
    ANSWER.chars().take(tokens).collect()
}

/// Joins the strings that the events have at a JSON pointer.
fn join(events: &[Value], pointer: &str) -> String {
    let strings = events
        .iter()
        .filter_map(|event| event.pointer(pointer)?.as_str());
    strings.collect()
}

/// Checks that a chat's stream reads as one engine's whole answer.
#[track_caller]
fn assert_one_answer(stream: &EndedStream, text: &str, finish: &str, tokens: [usize; 2]) {
    let events = &stream.events;
    assert!(stream.ended_cleanly, "{events:#?}");
    assert_eq!(join(events, "/choices/0/delta/content"), text);
    assert_eq!(join(events, "/choices/0/delta/role"), "assistant");
    assert_eq!(join(events, "/choices/0/finish_reason"), finish);
    for name in ["id", "created"] {
        assert!(events.iter().all(|event| event[name] == events[0][name]));
    }
    let [prompt, output] = tokens;
    let usage = json!({
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt + output,
        "prompt_tokens_details": {"cached_tokens": prompt},
    });
    let counts: Vec<_> = events
        .iter()
        .filter_map(|event| event.get("usage"))
        .collect();
    assert_eq!(counts, [&usage]);
}

/// The cuts also fall after the last token, after the finish reason and after the usage.
#[tokio::test]
async fn a_chat_is_whole_and_billed_once_wherever_it_breaks() {
    let answer_tokens = ANSWER.chars().count();
    let cases = [
        (Topology::Bare, Template::Trims, None),
        (Topology::Bare, Template::Continues, Some(21)),
        (Topology::Sidecar, Template::Continues, None),
        (Topology::Sidecar, Template::Trims, Some(21)),
    ];
    let run = async |(topology, template, limit): (_, _, Option<usize>)| {
        let pool = BreakingPool::start_pair(topology, template, "").await;
        let (finish, output) = limit.map_or(("stop", answer_tokens + 1), |limit| ("length", limit));
        let text = answer_start(output);
        let text_events = text.chars().count().div_ceil(TOKENS_PER_EVENT);
        let cuts = 2..=text_events + 3;
        for cut in cuts.clone() {
            let kind = [Break::Cut, Break::ErrorEvent][cut % 2].clone();
            pool.breaks.add(cut, kind);
            let stream = pool
                .stream(CHAT_PATH, &chat(json!({"max_tokens": limit})))
                .await;
            assert_one_answer(&stream, &text, finish, [PROMPT_TOKENS, output]);
        }
        let count = cuts.count();
        assert_eq!(pool.resumes("ok").await, count);
        pool.wait_for_bill([count, count * PROMPT_TOKENS, count * output])
            .await;
        pool.gateway.wait_for_workers("in_flight", &[0, 0]).await;
    };
    join_all(cases.map(run)).await;
}

#[tokio::test]
async fn a_stream_survives_a_hang_and_further_breaks_within_its_keys_limit_of_one_request() {
    for topology in TOPOLOGIES {
        let pool =
            BreakingPool::start_pair(topology, Template::Continues, "stall_timeout = '1s'").await;
        let key = pool.gateway.create_key("solo --max-concurrent 1").await;
        for kind in [Break::Hang, Break::Cut, Break::ErrorEvent] {
            pool.breaks.add(3, kind);
        }
        let request = pool.gateway.post_as(&key, CHAT_PATH);
        let reply = request.json(&chat(json!({"max_tokens": 30}))).send().await;
        let stream = read_stream(reply.unwrap()).await;
        assert_one_answer(&stream, &answer_start(30), "length", [PROMPT_TOKENS, 30]);
        assert_eq!(pool.resumes("ok").await, 3);
        pool.wait_for_bill([1, PROMPT_TOKENS, 30]).await;
    }
}

#[tokio::test]
async fn the_clients_own_start_of_the_answer_is_extended_and_stays_prompt() {
    let pool = BreakingPool::start_pair(Topology::Bare, Template::Continues, "").await;
    pool.breaks.add(3, Break::Cut);
    let body = chat(json!({
        "messages": [
            {"role": "user", "content": "Write."},
            {"role": "assistant", "content": answer_start(4)},
        ],
        "continue_final_message": true,
        "add_generation_prompt": false,
        "max_tokens": 20,
        "min_tokens": 10,
    }));
    let stream = pool.stream(CHAT_PATH, &body).await;
    let text: String = ANSWER.chars().skip(4).take(20).collect();
    assert_one_answer(&stream, &text, "length", [PROMPT_TOKENS + 4, 20]);

    let last_requests = pool
        .engines
        .iter()
        .map(|engine| engine.last_request().json());
    let limits: Vec<_> = last_requests
        .map(|body| json!([body["min_tokens"], body["max_tokens"]]))
        .collect();
    assert!(limits.contains(&json!([4, 14])), "{limits:?}");
}

#[tokio::test]
async fn a_completion_keeps_the_engines_default_limit_and_gets_no_usage_unasked() {
    for topology in TOPOLOGIES {
        let pool = BreakingPool::start_pair(topology, Template::Continues, "").await;
        pool.breaks.add(2, Break::Cut);
        let body =
            json!({"model": "llm", "prompt": ANSWER_CUE, "stream": true, "max_tokens": null});
        let EndedStream { events, .. } = pool.stream("/v1/completions", &body).await;
        assert_eq!(join(&events, "/choices/0/text"), answer_start(16));
        assert!(events.iter().all(|event| event.get("usage").is_none()));
        pool.wait_for_bill([1, ANSWER_CUE.len(), 16]).await;
    }
}

#[tokio::test]
async fn tgis_last_event_has_the_whole_text_and_the_true_counts() {
    for topology in TOPOLOGIES {
        let pool = BreakingPool::start_pair(topology, Template::Continues, "").await;
        // The second cut comes after the last token.
        for (cut, prefix) in [(2, ""), (4, ANSWER_CUE)] {
            pool.breaks.add(cut, Break::Cut);
            let parameters = json!({"max_new_tokens": 12, "return_full_text": !prefix.is_empty()});
            let body = json!({"inputs": ANSWER_CUE, "parameters": parameters});
            let EndedStream { events, .. } = pool.stream("/generate_stream", &body).await;

            assert_eq!(token_text(&events), answer_start(12));
            assert!(
                (1..)
                    .zip(&events)
                    .all(|(index, event)| event["index"] == index)
            );
            let last = events.last().unwrap();
            assert_eq!(
                last["generated_text"],
                prefix.to_owned() + &answer_start(12)
            );
            let details = &last["details"];
            assert_eq!(details["generated_tokens"], 12);
            assert_eq!(details["input_length"], ANSWER_CUE.len());
        }
    }
}

#[tokio::test]
async fn a_stream_stays_with_its_model_and_passes_over_a_worker_that_cannot_continue() {
    let kinds = [
        ("m", Template::Continues),
        ("m", Template::Continues),
        ("m", Template::StartsAnotherTurn),
        ("other", Template::Continues),
    ];
    let pool = BreakingPool::start(Topology::Bare, &kinds, "policy = 'round-robin'").await;
    let other = &pool.engines[3];
    let mut streams_at_other = 0;
    for _ in 0..12 {
        pool.breaks.add(3, Break::Cut);
        let stream = pool
            .stream(CHAT_PATH, &chat(json!({"max_tokens": 12})))
            .await;
        if other.request_count() == streams_at_other {
            assert_one_answer(&stream, &answer_start(12), "length", [PROMPT_TOKENS, 12]);
        } else {
            streams_at_other += 1;
            assert_eq!(
                other.last_request().json()["messages"],
                chat(json!({}))["messages"]
            );
        }
    }
    assert_eq!(other.request_count(), streams_at_other);
    assert_eq!(pool.resumes("no_worker").await, streams_at_other);
    assert!((1..12).contains(&streams_at_other));
}

/// The answer breaks off after "日本語 lis". With stop words, that may be the middle of a token.
#[tokio::test]
async fn vllm_writes_the_last_word_again_if_the_request_has_stop_words() {
    let pool = BreakingPool::start_pair(Topology::Bare, Template::Continues, "").await;
    pool.breaks.add(7, Break::Cut);
    let body = chat(json!({"stop": ["END"], "max_tokens": 30}));
    let stream = pool.stream(CHAT_PATH, &body).await;
    assert_one_answer(&stream, &answer_start(30), "length", [PROMPT_TOKENS, 30]);
    let is_replayed = |engine: &MockEngine| {
        engine.last_request().json()["messages"][1]["content"] == "Señor,\nthe 日本語"
    };
    assert!(pool.engines.iter().any(is_replayed));
}

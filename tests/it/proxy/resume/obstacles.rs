//! The streams that must not be resumed. Each ends with an error event, and its reason is counted.

use super::*;

impl BreakingPool {
    /// Sends a request whose stream breaks, and checks that it ends with one error for `outcome`.
    async fn assert_not_resumed(&self, path: &str, body: &Value, outcome: &str) {
        let before = self.resumes(outcome).await;
        let EndedStream { events, .. } = self.stream(path, body).await;
        let errors = events.iter().filter(|event| event["error"].is_object());
        assert_eq!(errors.count(), 1, "{body}: {events:#?}");
        assert!(events.last().unwrap()["error"].is_object());
        assert!(ANSWER.starts_with(&join(&events, "/choices/0/delta/content")));
        assert_eq!(self.resumes(outcome).await, before + 1, "{body}");
    }

    fn request_count(&self) -> usize {
        self.engines.iter().map(MockEngine::request_count).sum()
    }
}

#[tokio::test]
async fn a_request_whose_options_would_go_wrong_reaches_no_second_worker() {
    let tool = |strict| json!([{"type": "function", "function": {"name": "f", "strict": strict}}]);
    let prefill = json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "A"}]);
    let cases = [
        (
            "grammar",
            json!({"response_format": {"type": "json_object"}}),
        ),
        (
            "grammar",
            json!({"response_format": {"type": "json_schema"}}),
        ),
        ("grammar", json!({"structured_outputs": {"regex": "a+"}})),
        ("grammar", json!({"guided_choice": ["a", "b"]})),
        ("grammar", json!({"grammar": "root ::= \"a\""})),
        ("grammar", json!({"ebnf": "root ::= \"a\""})),
        (
            "grammar",
            json!({"tools": tool(false), "tool_choice": "required"}),
        ),
        (
            "grammar",
            json!({"tools": tool(false), "tool_choice": tool(false)[0]}),
        ),
        ("grammar", json!({"tools": tool(true)})),
        ("several_choices", json!({"n": 2})),
        ("several_choices", json!({"use_beam_search": true})),
        ("reasoning", json!({"include_reasoning": false})),
        ("option", json!({"echo": true})),
        ("option", json!({"logprobs": true})),
        ("option", json!({"max_tokens": "50"})),
        ("option", json!({"messages": prefill})),
    ];
    for topology in TOPOLOGIES {
        let pool = BreakingPool::start_pair(topology, Template::Continues, "").await;
        for (index, (outcome, fields)) in cases.iter().enumerate() {
            pool.breaks
                .add(3, [Break::Cut, Break::ErrorEvent][index % 2].clone());
            pool.assert_not_resumed(CHAT_PATH, &chat(fields.clone()), outcome)
                .await;
        }
        assert_eq!(pool.request_count(), cases.len());

        // The harmless values of the same fields are no obstacle.
        pool.breaks.add(3, Break::Cut);
        let harmless = chat(json!({
            "response_format": {"type": "text"}, "tools": tool(false), "tool_choice": "auto",
            "n": 1, "logprobs": false, "grammar": "", "n_probs": 0, "functions": [], "max_tokens": 12,
        }));
        let stream = pool.stream(CHAT_PATH, &harmless).await;
        assert_one_answer(&stream, &answer_start(12), "length", [PROMPT_TOKENS, 12]);
    }
}

#[tokio::test]
async fn output_that_cannot_be_given_back_to_the_engine_ends_the_stream() {
    let call = json!({"tool_calls": [{"index": 0, "function": {"name": "f"}}]});
    for topology in TOPOLOGIES {
        let pool = BreakingPool::start_pair(topology, Template::Continues, "").await;
        for (events_before, delta, outcome) in [
            (3, &call, "tool_call"),
            (1, &json!({"reasoning": "Hm"}), "reasoning"),
            (3, &json!({"reasoning_content": "Hm"}), "reasoning"),
            (3, &json!({"content": 7}), "unreadable"),
        ] {
            pool.breaks
                .add(events_before, Break::CutAfter(delta.clone()));
            pool.assert_not_resumed(CHAT_PATH, &chat(json!({})), outcome)
                .await;
        }
        // A tool call that begins in a continuation counts too.
        pool.breaks.add(3, Break::Cut);
        pool.breaks.add(3, Break::CutAfter(call.clone()));
        pool.assert_not_resumed(CHAT_PATH, &chat(json!({})), "tool_call")
            .await;
    }
}

#[tokio::test]
async fn an_engine_that_would_start_a_second_answer_is_only_tested() {
    for topology in TOPOLOGIES {
        let pool = BreakingPool::start_pair(topology, Template::StartsAnotherTurn, "").await;
        pool.breaks.add(3, Break::Cut);
        pool.assert_not_resumed(CHAT_PATH, &chat(json!({})), "engine")
            .await;
        // These are the client's request, and two test requests.
        assert_eq!(pool.request_count(), 3);
        pool.gateway.wait_for_workers("in_flight", &[0, 0]).await;
        assert_eq!(pool.gateway.usage().await, json!([]));
    }
}

#[tokio::test]
async fn a_continuation_that_never_writes_the_trimmed_end_again_reaches_no_client() {
    for topology in TOPOLOGIES {
        let pool = BreakingPool::start_pair(topology, Template::TrimsAndDiverges, "").await;
        // The sixth event ends in a space.
        pool.breaks.add(6, Break::Cut);
        pool.assert_not_resumed(CHAT_PATH, &chat(json!({})), "mismatch")
            .await;
    }
}

#[tokio::test]
async fn a_backend_or_an_api_that_cannot_continue_is_not_asked_to() {
    for (endpoint_toml, path, outcome) in [
        ("backend = 'openai'", CHAT_PATH, "engine"),
        ("", "/generate_stream", "api"),
    ] {
        let pool =
            BreakingPool::start_pair(Topology::Bare, Template::Continues, endpoint_toml).await;
        for kind in [Break::Cut, Break::ErrorEvent] {
            pool.breaks.add(3, kind);
            pool.assert_not_resumed(path, &chat(json!({})), outcome)
                .await;
        }
        assert_eq!(pool.request_count(), 2);
    }
}

#[tokio::test]
async fn each_bound_ends_a_stream_with_its_own_reason() {
    let toml = "[limits]\nresume_memory = '64KiB'";
    let pool = BreakingPool::start_pair(Topology::Bare, Template::Continues, toml).await;
    // Each continuation gets two events of text out, since the first may only repeat its overlap.
    for _ in 0..6 {
        pool.breaks.add(3, Break::Cut);
    }
    pool.assert_not_resumed(CHAT_PATH, &chat(json!({})), "too_often")
        .await;
    assert_eq!(pool.resumes("ok").await, 5);

    pool.breaks.add(2, Break::Cut);
    let large = chat(json!({"user": "x".repeat(40_000)}));
    pool.assert_not_resumed(CHAT_PATH, &large, "memory").await;

    let alone = BreakingPool::start(Topology::Bare, &[("m", Template::Continues)], "").await;
    alone.breaks.add(2, Break::Cut);
    alone
        .assert_not_resumed(CHAT_PATH, &chat(json!({})), "no_worker")
        .await;
}

#[tokio::test]
async fn an_endpoint_can_turn_resuming_off() {
    let pool =
        BreakingPool::start_pair(Topology::Bare, Template::Continues, "resume = false").await;
    pool.breaks.add(3, Break::Cut);
    let stream = pool.stream(CHAT_PATH, &chat(json!({}))).await;
    assert_eq!(
        stream.events.last().unwrap()["error"]["code"],
        "worker_failed"
    );
    assert_eq!(pool.request_count(), 1);
}

#[tokio::test]
async fn output_that_crashes_every_engine_reaches_only_five_more() {
    let pool = BreakingPool::start(Topology::Bare, &[("m", Template::FailsOnAnswer); 8], "").await;
    pool.breaks.add(3, Break::Cut);
    pool.assert_not_resumed(CHAT_PATH, &chat(json!({})), "too_often")
        .await;
    let used = pool
        .engines
        .iter()
        .filter(|engine| engine.request_count() > 0);
    assert_eq!(used.count(), 6);
}

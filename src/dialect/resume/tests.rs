//! Cuts real engines' streams, and continues them with the same captures. `tests/it` has the tests
//! of planning, against engines that act on what they are sent.

use bytes::Bytes;
use futures_util::FutureExt;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::{events::*, *};
use crate::testing::seeded;

/// Returns the events in the body of a captured reply.
fn capture(name: &str) -> Vec<Bytes> {
    let path = format!("{}/tests/captures/{name}.http", env!("CARGO_MANIFEST_DIR"));
    let file = std::fs::read_to_string(path).unwrap();
    let (_, body) = file.split_once("\r\n\r\n").unwrap();
    let events = split_events(body.as_bytes());
    events.map(Bytes::copy_from_slice).collect()
}

fn recorder(route: &str, backend: Backend, body: &Value) -> Recorder {
    let body = Object::parse(body.to_string().into()).unwrap();
    Recorder::new(route, body, backend, 1 << 16).unwrap()
}

fn parse(stream: &[u8]) -> Vec<Value> {
    let data = split_events(stream).filter_map(data_of);
    data.map(|data| serde_json::from_slice(&data).unwrap())
        .collect()
}

/// An engine to which each word of the last assistant message is a token.
struct WordCounter;

impl NextEngine for WordCounter {
    type Error = Obstacle;

    async fn send_test(&self, body: Object) -> Result<Bytes, Obstacle> {
        let body: Value = serde_json::from_slice(&body.into_bytes()).unwrap();
        let texts = ["/messages/1/content", "/input/1/content/0/text"];
        let text = texts.iter().find_map(|at| body.pointer(at)?.as_str());
        let tokens = 5 + text.unwrap_or_default().split_whitespace().count();
        Ok(format!("data: {}\n\n", json!({"usage": {"input_tokens": tokens}})).into())
    }

    fn worker_failed(&self) -> Obstacle {
        Obstacle::NoWorker
    }
}

/// An engine to which each letter of a chat's last assistant message is a token.
struct LetterCounter;

impl NextEngine for LetterCounter {
    type Error = Obstacle;

    async fn send_test(&self, body: Object) -> Result<Bytes, Obstacle> {
        let messages: Value = body.peek("messages").unwrap();
        let tokens = 5 + messages[1]["content"].as_str().unwrap_or_default().len();
        let event = json!({"choices": [], "usage": {"prompt_tokens": tokens}});
        Ok(format!("data: {event}\n\n").into())
    }

    fn worker_failed(&self) -> Obstacle {
        Obstacle::NoWorker
    }
}

/// Returns the events that a client gets of `first`, continued by `second`.
fn splice(mut recorder: Recorder, first: &[Bytes], second: &[Bytes]) -> Vec<Value> {
    let (before, _) = recorder.push(first.concat().into());
    let continuation = recorder.plan(&WordCounter).now_or_never().unwrap();
    recorder.switch_to(continuation.unwrap());
    let (after, interruption) = recorder.push(second.concat().into());
    assert!(interruption.is_none() && recorder.is_over());
    parse(&[before, after].concat())
}

fn types_of(events: &[Value]) -> Vec<&str> {
    let types = events.iter().map(|event| event["type"].as_str().unwrap());
    types.collect()
}

/// The model may end its text, or call a tool, with the first token of a continuation. The engine
/// then opens no text, and so closes none.
#[test]
fn a_message_whose_text_was_complete_is_closed_before_its_next_block() {
    let events = capture("llama-cpp/messages-stream");
    let body = json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 50});
    let call = json!({
        "type": "content_block_start", "index": 0, "content_block": {"type": "tool_use"},
    });
    let call = Bytes::from(format!("data: {call}\n\n"));
    let second = [&events[..1], &[call], &events[events.len() - 3..]].concat();
    let recorder = recorder(messages::PATH, Backend::LlamaCpp, &body);

    let spliced = splice(recorder, &events[..4], &second);
    let blocks: Vec<_> = spliced[4..7]
        .iter()
        .map(|event| json!([event["type"], event["index"]]))
        .collect();
    let expected = json!([
        ["content_block_stop", 0],
        ["content_block_start", 1],
        ["content_block_stop", 1],
    ]);
    assert_eq!(json!(blocks), expected);
    assert_eq!(spliced[7]["usage"]["output_tokens"], 2 + 4);
}

#[test]
fn a_response_whose_text_was_complete_is_closed_and_keeps_its_message() {
    let events = capture("vllm/responses-stream");
    let mut last = parse(events.last().unwrap()).remove(0);
    last["response"]["output"] = json!([]);
    last["response"]["id"] = "another".into();
    let second = [events[0].clone(), format!("data: {last}\n\n").into()];
    let recorder = recorder(RESPONSES_PATH, Backend::Vllm, &json!({"input": "Hi"}));

    let spliced = splice(recorder, &events[..6], &second);
    let whole = parse(&events.concat());
    assert_eq!(types_of(&spliced[6..]), types_of(&whole[whole.len() - 4..]));
    assert!(
        (0..)
            .zip(&spliced)
            .all(|(number, event)| event["sequence_number"] == number)
    );
    let response = &spliced[9]["response"];
    assert_eq!(response["id"], whole[0]["response"]["id"]);
    assert_eq!(response["output"][0]["id"], whole[2]["item"]["id"]);
    assert_eq!(response["output"][0]["content"][0]["text"], "The capital");
    assert_eq!(response["usage"]["input_tokens"], 16 - 2);
    assert_eq!(response["usage"]["output_tokens"], 16 + 2);
}

/// Returns a recorder that has passed on a chat's deltas.
fn recorded_chat(deltas: &[Value]) -> Recorder {
    let body = json!({"messages": [{"role": "user", "content": "Hi"}]});
    let mut recorder = recorder(CHAT_PATH, Backend::Vllm, &body);
    for delta in deltas {
        recorder.push(chat_chunk(delta).into());
    }
    recorder
}

fn chat_chunk(delta: &Value) -> String {
    format!("data: {}\n\n", json!({"choices": [{"delta": delta}]}))
}

#[test]
fn white_space_at_the_end_is_written_again_unless_the_model_has_written_something_else() {
    let deltas = ["It", " ends.", "\n", "\n"].map(|text| json!({"content": text}));
    let mut recorder = recorded_chat(&deltas);
    let resume = |recorder: &mut Recorder| {
        let continuation = recorder.plan(&LetterCounter).now_or_never().unwrap();
        let continuation = continuation.unwrap();
        let messages: Value = continuation.body.peek("messages").unwrap();
        recorder.switch_to(continuation);
        messages[1]["content"].clone()
    };

    assert_eq!(resume(&mut recorder), "It ends.");
    let passed = recorder.push(chat_chunk(&json!({"content": " Or"})).into());
    assert_eq!(passed, (Bytes::new(), Some(Interruption::Mismatch)));
    assert_eq!(resume(&mut recorder), "It ends.\n\n");
}

#[test]
fn a_chat_is_not_resumed_between_its_reasoning_and_its_first_word() {
    let deltas = [
        json!({"reasoning": "Hm"}),
        json!({"content": "\n"}),
        json!({"content": "\nYes"}),
    ];
    let checks = [1, 2, 3].map(|count| recorded_chat(&deltas[..count]).check());
    let refusal = Err(Obstacle::Reasoning);
    assert_eq!(checks, [refusal, refusal, Ok(())]);
}

#[test]
fn every_engines_tool_call_and_dying_words_are_noticed() {
    let body = json!({"messages": [{"role": "user", "content": "Hi"}]});
    for name in ["vllm/tool-stream", "sglang/tool-stream"] {
        let mut recorder = recorder(CHAT_PATH, Backend::Vllm, &body);
        let events = capture(name);
        recorder.push(events[..events.len() - 1].concat().into());
        assert_eq!(recorder.check(), Err(Obstacle::ToolCall), "{name}");
    }

    let mut recorder = recorder(CHAT_PATH, Backend::Vllm, &body);
    let events = capture("vllm/chat-stream-core-killed");
    let (output, error_and_end) = events.split_at(events.len() - 2);
    let passed = recorder.push(events.concat().into());
    assert_eq!(
        passed,
        (output.concat().into(), Some(Interruption::WorkerError))
    );
    assert_eq!(recorder.check(), Ok(()));
    assert_eq!(recorder.finish(), error_and_end.concat());
}

#[test]
fn a_continuation_that_does_not_repeat_its_overlap_is_stopped_before_any_output() {
    use seam::{Overlap, Seam};

    let mut transcript = Transcript::default();
    transcript.record(b"{}", &Frame::default()).unwrap();
    let rewrite = |deltas: &[Value]| {
        let body = Object::parse("{}".into()).unwrap();
        let splicer = openai::ChatApi.splicer(&body, &transcript).unwrap();
        let overlap = Overlap::Text(".\n\n".into());
        let mut seam = Seam::new(
            openai::ChatApi.dialect(),
            splicer,
            CountShift::default(),
            overlap,
        );
        let stream: String = deltas.iter().map(chat_chunk).collect();
        let (events, interruption) = seam.rewrite(stream.as_bytes());
        let texts = parse(&events).into_iter();
        let texts = texts.map(|event| event["choices"][0]["delta"]["content"].clone());
        (texts.collect::<Value>(), interruption)
    };
    let text = |text: &str| json!({"content": text});

    assert_eq!(
        rewrite(&[text("."), text("\n\nNext")]),
        (json!(["Next"]), None)
    );
    for wrong in [
        text(" Next"),
        json!({"reasoning": "Hm"}),
        json!({"tool_calls": [{}]}),
    ] {
        assert_eq!(
            rewrite(&[text("."), wrong]),
            (json!([]), Some(Interruption::Mismatch))
        );
    }
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn a_stream_that_is_not_resumed_passes_unchanged_however_the_reads_fall(
        stream in r#"(data: \{"choices":\[\{"text":"é"\}\]\}|data: \{"error":"x"\}|data: \[DONE\]|: ping|\n|\n\n|\r\n){0,16}"#,
        read_size in 1..60usize,
    ) {
        let mut recorder = recorder(COMPLETIONS_PATH, Backend::Vllm, &json!({"prompt": ""}));
        let mut passed = Vec::new();
        for read in stream.as_bytes().chunks(read_size) {
            let (bytes, interruption) = recorder.push(Bytes::copy_from_slice(read));
            passed.extend(bytes);
            if interruption.is_some() {
                passed.extend(recorder.finish());
            }
        }
        passed.extend(recorder.finish());
        prop_assert_eq!(String::from_utf8(passed).unwrap(), stream);
    }
}

//! Tests how replies are counted, and how a reply that failed or was cut off is recognized.

use proptest::prelude::*;
use serde_json::json;

use super::framing::sse_event;
use super::{tgi::Tgi, *};
use crate::{protocol::backend::Backend, testing::seeded};

#[test]
fn a_batch_is_summed_and_is_read_past_its_first_end_marker() {
    let variant = |body: Value| {
        llama_cpp::LlamaCpp.variant_for(&Object::parse(body.to_string().into()).unwrap())
    };
    assert!(variant(json!({"prompt": "[a]", "n": 1})).is_none());
    assert!(variant(json!({"prompt": [1, 2]})).is_none());
    let part = |text, stop| {
        json!({
            "content": text,
            "stop": stop,
            "tokens_evaluated": 3,
            "tokens_predicted": 2,
        })
    };
    let stream = [
        part("a", false),
        part("", true),
        part("b", false),
        part("c", false),
        part("", true),
    ];
    let summed = || {
        Ok(Answer {
            text: "ab".into(),
            prompt: Some(6),
            output: TokenCount {
                count: 4,
                estimated: false,
            },
            finish: None,
        })
    };
    for body in [
        json!({"prompt": ["a", "b"]}),
        json!({"prompt": [[1], [2]]}),
        json!({"n_cmpl": 2}),
        json!({"n": 2}),
    ] {
        let batch = variant(body).unwrap();
        assert_reads_as(
            batch,
            Streamed,
            stream.each_ref().map(sse_event).concat(),
            estimated("abc", 3),
        );
        assert_reads_as(
            batch,
            Plain,
            json!([part("a", true), part("b", true)]).to_string(),
            summed(),
        );
    }
    let part =
        |text| json!({"text": text, "meta_info": {"prompt_tokens": 3, "completion_tokens": 2}});
    assert_reads_as(
        &sglang::Sglang,
        Plain,
        json!([part("a"), part("b")]).to_string(),
        summed(),
    );
}

#[test]
fn half_a_plain_reply_is_unfinished() {
    let whole = capture!("completions_plain.json").trim_end();
    for end in 0..whole.len() {
        let half = read(
            Backend::OpenAi.generator(),
            Plain,
            [&whole.as_bytes()[..end]],
        );
        assert_eq!(half, Err(ReplyError::Unfinished), "cut at {end}");
    }
}

#[test]
fn a_cumulative_frame_may_revise_earlier_text() {
    let options = ReaderOptions {
        stream_text: Some(StreamText::Cumulative),
        ..reader_options(Streamed)
    };
    let mut reader = Reader::new(Backend::TensorRtLlm.generator(), options, &HeaderMap::new());
    let pieces = ["a\u{fffd}", "a語", "a語 ST", "a語"].map(|text| {
        reader.feed(Some(&sse_event(&json!({"text_output": text}))));
        reader.next_frame().unwrap().unwrap().text
    });
    assert_eq!(
        (pieces, reader.cumulative_text()),
        (["a", "語", " ST", ""].map(String::from), Some("a語"))
    );
}

#[test]
fn a_plain_tgi_reply_has_its_counts_in_headers() {
    let headers = [("x-prompt-tokens", "5"), ("x-generated-tokens", "9")];
    let headers = headers
        .into_iter()
        .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
        .collect();
    let reader = Reader::new(&Tgi::STANDARD, reader_options(Plain), &headers);
    assert_eq!(
        (reader.prompt_tokens(0).count, reader.output_tokens().count),
        (5, 9)
    );
}

#[test]
fn a_stream_without_usage_is_counted_by_its_frames_and_says_so() {
    let stream = "data: {\"choices\":[{\"delta\":{\"role\":\"assistant\",\"content\":\"\"}}]}\n\n\
        data: {\"choices\":[{\"delta\":{\"reasoning\":\"hm\"}}]}\n\n\
        data: {\"choices\":[{\"delta\":{\"content\":\"a\"}}]}\n\ndata: [DONE]\n\n";
    let output = TokenCount {
        count: 2,
        estimated: true,
    };
    assert_reads_as(
        &openai::Chat,
        Streamed,
        stream,
        Ok(Answer {
            text: "a".into(),
            prompt: None,
            output,
            finish: None,
        }),
    );
}

#[test]
fn a_count_that_cannot_be_true_gives_way_to_an_estimate() {
    for count in [
        json!(0),
        json!(-1),
        json!(2.5),
        json!("3"),
        json!(1_u64 << 40),
    ] {
        let reply = json!({
            "choices": [{"text": "hello there"}],
            "usage": {"prompt_tokens": count, "completion_tokens": count},
        });
        let dialect = &openai::Completions::OPENAI;
        assert_reads_as(
            dialect,
            Plain,
            reply.to_string(),
            estimated("hello there", 3),
        );
        let stream = format!("data: {reply}\n\ndata: [DONE]\n\n");
        assert_reads_as(dialect, Streamed, stream, estimated("hello there", 2));
    }
}

#[test]
fn an_error_event_fails_a_stream_that_ends_with_done() {
    let boom = || EngineError::failure("boom");
    for (error, expected) in [
        (
            r#"{"error":{"message":"boom","code":500}}"#,
            ReplyError::Engine(boom()),
        ),
        (
            r#"{"object":"error","message":"boom"}"#,
            ReplyError::Aborted(boom()),
        ),
    ] {
        let stream = format!("data: {error}\n\ndata: [DONE]\n\n");
        assert_reads_as(
            &openai::Completions::OPENAI,
            Streamed,
            stream,
            Err(expected),
        );
    }
    assert!(
        error_message(capture!("error_context.json").as_bytes())
            .starts_with("request (2101 tokens) exceeds")
    );
}

#[test]
fn a_stream_that_stops_short_is_unfinished() {
    let stream = capture!("completions_stream.sse").trim_end().as_bytes();
    for length in 0..stream.len() {
        assert_eq!(
            read(&openai::Completions::OPENAI, Streamed, [&stream[..length]]),
            Err(ReplyError::Unfinished),
            "{length}"
        );
    }
}

#[test]
fn counts_are_found_in_routes_that_only_pass_through() {
    let messages = "event: message_start\n\
        data: {\"type\":\"message_start\",\"message\":{\"usage\":{\"input_tokens\":9}}}\n\n\
        data: {\"type\":\"message_delta\",\"usage\":{\"output_tokens\":3}}\n\n";
    assert_eq!(
        read(&opaque::Opaque, Streamed, [messages.as_bytes()]),
        Err(ReplyError::Unfinished)
    );
    let messages = format!("{messages}data: {{\"type\":\"message_stop\"}}\n\n");
    let answer = read(&opaque::Opaque, Streamed, [messages.as_bytes()]).unwrap();
    assert_eq!((answer.prompt, answer.output.count), (Some(9), 3));
    let embedding = br#"{"object":"list","data":[],"usage":{"prompt_tokens":4}}"#;
    assert_eq!(
        read(&opaque::Opaque, Plain, [&embedding[..]])
            .unwrap()
            .output,
        TokenCount::default()
    );
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn what_a_sidecar_writes_reads_back(
        pieces in prop::collection::vec("(?s).{1,6}", 0..6),
        output: u32,
    ) {
        let mut writer = tgi::serve::ReplyWriter::new(String::new(), 1000);
        let mut stream = Vec::new();
        for text in pieces.clone() {
            let frame = Frame::of_text(text);
            writer.append(&frame).unwrap();
            stream.extend(writer.token_event(&frame));
        }
        let tokens = |count| TokenCount { count, estimated: false };
        let summary = tgi::serve::ReplySummary {
            finish: FinishReason::StopWord,
            prompt: tokens(3),
            cached: None,
            output: tokens(output),
        };
        stream.extend(writer.last_event(&Frame::default(), summary));
        let expected = counted(&pieces.concat(), 3, output, FinishReason::StopWord);
        prop_assert_eq!(read(&Tgi::STANDARD, Streamed, [&stream[..]]), expected);
    }

    #[test]
    fn noise_is_never_a_finished_stream(noise in prop::collection::vec(any::<u8>(), 0..40)) {
        for backend in Backend::ALL {
            let answer = read(backend.generator(), Streamed, [b"data: {", &noise[..]]);
            prop_assert!(answer.is_err());
        }
    }
}

#[test]
fn a_count_of_one_choice_is_extended_to_the_others_by_their_length() {
    let options = ReaderOptions {
        stream: false,
        prompt_bytes: 0,
        stream_text: None,
        max_frame_bytes: 1000,
    };
    let mut reader = Reader::new(
        &crate::dialect::openai::Chat,
        options,
        &http::HeaderMap::new(),
    );
    let choice = |index: u32, bytes| serde_json::json!({"index": index, "message": {"content": "a".repeat(bytes)}});
    let choices = [choice(0, 90), choice(1, 60), choice(2, 120)];
    let reply = serde_json::json!({"choices": choices, "usage": {"completion_tokens": 30}});
    reader.feed(Some(reply.to_string().as_bytes()));
    reader.feed(None);
    reader.next_frame().unwrap();
    assert_eq!(reader.output_tokens().count, 30);
    let all = reader.output_tokens_of_all_choices();
    assert_eq!((all.count, all.estimated), (90, true));
}

#[test]
fn an_event_with_several_words_is_estimated_as_that_many_tokens() {
    let events = [" one two three", "s", " four five"]
        .map(|text| sse_event(&json!({"choices": [{"delta": {"content": text}}]})));
    let stream = [events.concat(), b"data: [DONE]\n\n".to_vec()].concat();
    let expected = estimated(" one two threes four five", 6);
    assert_reads_as(&openai::Chat, Streamed, stream, expected);
}

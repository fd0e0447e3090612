//! Replies as the engines write them, read in two pieces at every offset and then a byte at a time.

use proptest::prelude::*;
use serde_json::json;

use super::{tgi::Tgi, *};
use crate::{protocol::backend::Backend, testing::seeded};

#[derive(Debug, PartialEq)]
struct Answer {
    text: String,
    prompt: Option<u32>,
    output: Tokens,
    finish: Option<Finish>,
}

fn counted(text: &str, prompt: u32, output: u32, finish: Finish) -> Result<Answer, ReplyError> {
    let output = Tokens {
        count: output,
        estimated: false,
    };
    Ok(Answer {
        text: text.into(),
        prompt: Some(prompt),
        output,
        finish: Some(finish),
    })
}

/// The prompt is "Say".
fn reading(stream: bool) -> Reading {
    Reading {
        stream,
        prompt_bytes: 3,
        text: None,
        limit: 1 << 20,
    }
}

fn estimated(text: &str, count: u32) -> Result<Answer, ReplyError> {
    Ok(Answer {
        text: text.into(),
        prompt: None,
        output: Tokens {
            count,
            estimated: true,
        },
        finish: None,
    })
}

fn engine_error(message: &str) -> Result<Answer, ReplyError> {
    Err(ReplyError::Engine(message.into()))
}

fn read<'a>(
    dialect: &'static dyn Dialect,
    stream: bool,
    reads: impl IntoIterator<Item = &'a [u8]>,
) -> Result<Answer, ReplyError> {
    let mut reader = Reader::new(dialect, reading(stream), &HeaderMap::new());
    let mut text = String::new();
    for bytes in reads.into_iter().map(Some).chain([None]) {
        reader.feed(bytes);
        while let Some(frame) = reader.next_frame()? {
            text += &frame.text;
        }
    }
    reader.verdict()?;
    let prompt = Some(reader.prompt_tokens(0))
        .filter(|tokens| !tokens.estimated)
        .map(|tokens| tokens.count);
    Ok(Answer {
        text,
        prompt,
        output: reader.output_tokens(),
        finish: reader.finish(),
    })
}

#[track_caller]
fn check(
    dialect: &'static dyn Dialect,
    stream: bool,
    reply: impl AsRef<[u8]>,
    expected: Result<Answer, ReplyError>,
) {
    let reply = reply.as_ref();
    for cut in 0..=reply.len() {
        assert_eq!(
            read(dialect, stream, [&reply[..cut], &reply[cut..]]),
            expected,
            "cut at {cut}"
        );
    }
    assert_eq!(
        read(dialect, stream, reply.chunks(1)),
        expected,
        "a byte at a time"
    );
}

macro_rules! capture {
    ($name:literal) => {
        include_str!(concat!("../../tests/captures/", $name))
    };
}

const YOUNG_MAN: &str = ", I was a young man, just";
const PARIS: &str = "The capital of France is Paris.";

#[test]
fn llama_cpp_native() {
    let dialect = Backend::LlamaCpp.generator();
    check(
        dialect,
        true,
        capture!("native_stream.sse"),
        counted(YOUNG_MAN, 4, 8, Finish::Length),
    );
    check(
        dialect,
        false,
        capture!("native_plain.json"),
        counted(", I was a", 4, 4, Finish::Length),
    );
}

#[test]
fn a_batch_is_counted_whole_and_outlasts_its_first_end_marker() {
    let variant = |body: Value| {
        llama_cpp::LlamaCpp.variant_for(&Object::parse(body.to_string().into()).unwrap())
    };
    assert!(
        [json!({"prompt": "[a]", "n": 1}), json!({"prompt": [1, 2]})]
            .map(variant)
            .iter()
            .all(Option::is_none)
    );
    let part = |text, stop| json!({"content": text, "stop": stop, "tokens_evaluated": 3, "tokens_predicted": 2});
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
            output: Tokens {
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
        check(
            batch,
            true,
            stream.each_ref().map(sse_event).concat(),
            estimated("abc", 3),
        );
        check(
            batch,
            false,
            json!([part("a", true), part("b", true)]).to_string(),
            summed(),
        );
    }
    let part =
        |text| json!({"text": text, "meta_info": {"prompt_tokens": 3, "completion_tokens": 2}});
    check(
        &sglang::Sglang,
        false,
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
            false,
            [&whole.as_bytes()[..end]],
        );
        assert_eq!(half, Err(ReplyError::Unfinished), "cut at {end}");
    }
}

#[test]
fn openai_completions() {
    let dialect = Backend::OpenAi.generator();
    check(
        dialect,
        true,
        capture!("completions_stream.sse"),
        counted(YOUNG_MAN, 4, 8, Finish::Length),
    );
    check(
        dialect,
        false,
        capture!("completions_plain.json"),
        counted(", I was a", 4, 4, Finish::Length),
    );
}

#[test]
fn openai_chat() {
    let dialect = Backend::OpenAiChat.generator();
    check(
        dialect,
        true,
        capture!("chat_stream_usage.sse"),
        counted(PARIS, 37, 8, Finish::EndOfText),
    );
    check(
        dialect,
        false,
        capture!("chat_plain.json"),
        counted(PARIS, 37, 8, Finish::EndOfText),
    );
    // Seven frames of text, but twelve tokens.
    check(
        dialect,
        true,
        capture!("chat_stream_multibyte.sse"),
        counted("café 日本語 🙂", 41, 12, Finish::EndOfText),
    );
}

#[test]
fn tgi() {
    let stream = concat!(
        r#"data:{"index":1,"token":{"id":7,"text":"Hé","logprob":-0.1,"special":false},"generated_text":null,"details":null}"#,
        "\n\n:\n\n",
        r#"data:{"index":2,"token":{"id":2,"text":"</s>","logprob":null,"special":true},"generated_text":"Hé","#,
        r#""details":{"finish_reason":"eos_token","generated_tokens":2,"seed":null,"input_length":5}}"#,
        "\n\n",
    );
    check(
        &Tgi::PLAIN,
        true,
        stream,
        counted("Hé", 5, 2, Finish::EndOfText),
    );
    let overloaded = "data:{\"error\":\"Model is overloaded\",\"error_type\":\"overloaded\"}\n\n";
    check(
        &Tgi::PLAIN,
        true,
        overloaded,
        Err(ReplyError::Refused(
            http::StatusCode::TOO_MANY_REQUESTS,
            "Model is overloaded".into(),
        )),
    );
}

macro_rules! written {
    ($name:literal) => {
        include_bytes!(concat!("../../tests/replies/", $name))
    };
}

#[test]
fn lorax() {
    let dialect = Backend::Lorax.generator();
    check(
        dialect,
        true,
        written!("lorax.stream"),
        counted("Héllo", 1, 2, Finish::Length),
    );
    check(
        dialect,
        false,
        written!("lorax.plain"),
        counted("Héllo", 1, 2, Finish::Length),
    );
}

#[test]
fn vllm_legacy() {
    let (dialect, stream) = (
        Backend::VllmLegacy.generator(),
        written!("vllm-legacy.stream"),
    );
    check(dialect, true, stream, estimated("Héllo", 2));
    check(
        dialect,
        true,
        stream.map(|byte| if byte == b'\n' { 0 } else { byte }),
        estimated("Héllo", 2),
    );
    check(
        dialect,
        false,
        written!("vllm-legacy.plain"),
        estimated("Héllo", 2),
    );
    check(
        dialect,
        true,
        &stream[..stream.len() - 4],
        Err(ReplyError::Unfinished),
    );
    check(dialect, true, "", Err(ReplyError::Unfinished));
}

#[test]
fn fastchat() {
    let dialect = Backend::FastChat.generator();
    check(
        dialect,
        true,
        written!("fastchat.stream"),
        counted("Héllo", 1, 2, Finish::Length),
    );
    check(
        dialect,
        false,
        written!("fastchat.plain"),
        counted("Héllo", 1, 2, Finish::Length),
    );
    check(
        dialect,
        true,
        "{\"text\": \"**BUSY**\\n\\n(boom)\", \"error_code\": 50001}\0",
        engine_error("**BUSY**  (boom) (code 50001)"),
    );
    check(
        dialect,
        true,
        "{\"text\": \"H\", \"finish_reason\": \"abort\"}\0",
        engine_error("finish_reason `abort`"),
    );
    check(
        dialect,
        true,
        "{\"text\": \"H\", \"finish_reason\": null}\0",
        Err(ReplyError::Unfinished),
    );
}

#[test]
fn tensorrt_llm() {
    let dialect = Backend::TensorRtLlm.generator();
    check(
        dialect,
        true,
        written!("tensorrt-llm.stream"),
        estimated("Héllo", 2),
    );
    check(
        dialect,
        false,
        written!("tensorrt-llm.plain"),
        estimated("Héllo", 2),
    );
    check(
        dialect,
        true,
        "data: {\"text_output\":\"H\"}\n\ndata: {\"error\":\"boom\"}\n\n",
        engine_error("boom"),
    );
    assert_eq!(error_message(b"data: {\"error\":\"boom\"}\n\n"), "boom");
}

#[test]
fn deepspeed_mii() {
    let (dialect, plain) = (
        Backend::DeepSpeedMii.generator(),
        written!("deepspeed-mii.plain"),
    );
    check(dialect, true, plain, counted("Héllo", 1, 2, Finish::Length));
    check(
        dialect,
        false,
        json!(str::from_utf8(plain).unwrap()).to_string(),
        counted("Héllo", 1, 2, Finish::Length),
    );
}

#[test]
fn ooba() {
    let (dialect, messages) = (
        Backend::Ooba.generator(),
        str::from_utf8(written!("ooba.stream")).unwrap(),
    );
    check(dialect, true, messages, estimated("Héllo", 2));
    check(
        dialect,
        true,
        messages.lines().next().unwrap(),
        Err(ReplyError::Unfinished),
    );
    check(
        dialect,
        false,
        written!("ooba.plain"),
        estimated("Héllo", 2),
    );
    // Its 200 goes out before it starts, so this is how it fails.
    check(dialect, false, "", Err(ReplyError::Unfinished));
}

#[test]
fn sglang() {
    let dialect = Backend::Sglang.generator();
    check(
        dialect,
        true,
        written!("sglang.stream"),
        counted("Héllo", 1, 2, Finish::Length),
    );
    check(
        dialect,
        false,
        written!("sglang.plain"),
        counted("Héllo", 1, 2, Finish::Length),
    );
    let abort = r#"{"text":"","meta_info":{"finish_reason":{"type":"abort","message":"The request queue is full.","status_code":503}}}"#;
    check(
        dialect,
        true,
        format!("data: {abort}\n\ndata: [DONE]\n\n"),
        engine_error("The request queue is full."),
    );
}

#[test]
fn a_cumulative_frame_may_take_back_what_the_one_before_said() {
    let reading = Reading {
        text: Some(StreamText::Cumulative),
        ..reading(true)
    };
    let mut reader = Reader::new(Backend::TensorRtLlm.generator(), reading, &HeaderMap::new());
    let pieces = ["a\u{fffd}", "a語", "a語 ST", "a語"].map(|text| {
        reader.feed(Some(&sse_event(&json!({"text_output": text}))));
        reader.next_frame().unwrap().unwrap().text
    });
    assert_eq!(
        (pieces, reader.revised_text()),
        (["a", "語", " ST", ""].map(String::from), Some("a語"))
    );
}

#[test]
fn each_backend_is_asked_in_its_own_words() {
    let options = Options {
        temperature: Some(0.0),
        stop: vec!["x".into()],
        ignore_eos: true,
        ..Options::default()
    };
    let request = Generation {
        history: Vec::new(),
        prompt: "Say".into(),
        max_tokens: 2,
        stream: true,
        options,
    };
    let cases = [
        (
            Backend::Lorax,
            "/generate_stream",
            json!({"inputs": "Say", "parameters": {"max_new_tokens": 2, "details": true, "stop": ["x"], "ignore_eos_token": true}}),
        ),
        (
            Backend::VllmLegacy,
            "/generate",
            json!({"prompt": "Say", "max_tokens": 2, "stream": true, "temperature": 0.0, "stop": ["x"], "ignore_eos": true}),
        ),
        (
            Backend::TensorRtLlm,
            "/v2/models/m/generate_stream",
            json!({"text_input": "Say", "max_tokens": 2, "stream": true, "exclude_input_in_output": true, "temperature": 0.0, "stop_words": ["x"], "min_tokens": 2, "min_length": 2}),
        ),
        (
            Backend::DeepSpeedMii,
            "/mii/m",
            json!({"prompts": "Say", "max_new_tokens": 2, "do_sample": true, "temperature": 0.01, "top_p": 1.0, "stop": ["x"], "ignore_eos": true}),
        ),
        (
            Backend::Ooba,
            "/api/v1/stream",
            json!({"prompt": "Say", "max_new_tokens": 2, "do_sample": false, "stopping_strings": ["x"], "ban_eos_token": true}),
        ),
        (
            Backend::Sglang,
            "/generate",
            json!({"text": "Say", "stream": true, "sampling_params": {"max_new_tokens": 2, "temperature": 0.0, "stop": ["x"], "ignore_eos": true}}),
        ),
    ];
    for (backend, path, body) in cases {
        let dialect = backend.generator();
        assert_eq!(dialect.lacks(&request.options, true), None);
        assert_eq!(
            (
                &*dialect.path(true, Some("m")),
                Value::from(dialect.encode(&request, Some("m")))
            ),
            (path, body)
        );
    }
}

#[test]
fn search_options_are_refused_where_they_would_be_ignored() {
    let able = |beam_search, stream| {
        let options = Options {
            best_of: Some(2),
            beam_search,
            ..Options::default()
        };
        let able = Backend::ALL
            .into_iter()
            .filter(|backend| backend.generator().lacks(&options, stream).is_none());
        able.map(Backend::name).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(able(false, false), "openai vllm-legacy tgi lorax fastchat");
    assert_eq!(able(false, true), "openai vllm-legacy fastchat");
    assert_eq!(able(true, false), "vllm vllm-legacy fastchat ooba");
}

#[test]
fn a_plain_tgi_reply_has_its_counts_in_headers() {
    let headers = [("x-prompt-tokens", "5"), ("x-generated-tokens", "9")];
    let headers = headers
        .into_iter()
        .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
        .collect();
    let reader = Reader::new(&Tgi::PLAIN, reading(false), &headers);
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
    let output = Tokens {
        count: 2,
        estimated: true,
    };
    check(
        &openai::Chat,
        true,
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
fn an_error_is_an_error_even_before_done() {
    for error in [
        r#"{"error":{"message":"boom","code":500}}"#,
        r#"{"object":"error","message":"boom"}"#,
    ] {
        let stream = format!("data: {error}\n\ndata: [DONE]\n\n");
        check(
            &openai::Completions::OPENAI,
            true,
            stream,
            Err(ReplyError::Engine("boom".into())),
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
            read(&openai::Completions::OPENAI, true, [&stream[..length]]),
            Err(ReplyError::Unfinished),
            "{length}"
        );
    }
}

#[test]
fn counts_are_found_in_routes_that_only_pass_through() {
    let messages = "event: message_start\ndata: {\"type\":\"message_start\",\"message\":{\"usage\":{\"input_tokens\":9}}}\n\n\
        data: {\"type\":\"message_delta\",\"usage\":{\"output_tokens\":3}}\n\n";
    assert_eq!(
        read(&opaque::Opaque, true, [messages.as_bytes()]),
        Err(ReplyError::Unfinished)
    );
    let messages = format!("{messages}data: {{\"type\":\"message_stop\"}}\n\n");
    let answer = read(&opaque::Opaque, true, [messages.as_bytes()]).unwrap();
    assert_eq!((answer.prompt, answer.output.count), (Some(9), 3));
    let embedding = br#"{"object":"list","data":[],"usage":{"prompt_tokens":4}}"#;
    assert_eq!(
        read(&opaque::Opaque, false, [&embedding[..]])
            .unwrap()
            .output,
        Tokens::default()
    );
}

fn object(body: Value) -> Object {
    Object::parse(body.to_string().into()).unwrap()
}

#[test]
fn a_bare_tgi_body_stays_greedy_in_translation() {
    let (request, _) = tgi::serve::read(&object(json!({"inputs": "Hi"})), false).unwrap();
    let body = Value::from(Backend::Vllm.generator().encode(&request, Some("m")));
    assert_eq!(
        body,
        json!({"model": "m", "prompt": "Hi", "max_tokens": 256, "stream": false, "temperature": 0.0})
    );
}

#[test]
fn an_ooba_body_becomes_one_that_tgi_accepts() {
    let body = json!({"prompt": "Hi", "max_new_tokens": 8, "top_p": 1, "top_k": 0, "seed": -1, "stopping_strings": ["x"]});
    let request = ooba::read(&object(body), true).unwrap();
    let parameters =
        json!({"max_new_tokens": 8, "details": true, "stop": ["x"], "do_sample": true});
    assert_eq!(
        Value::from(Tgi::PLAIN.encode(&request, None)),
        json!({"inputs": "Hi", "parameters": parameters})
    );
}

#[test]
fn admin_routes_are_on_no_allow_list() {
    let admin = [
        "/",
        "/metrics",
        "/info",
        "/props",
        "/slots",
        "/invocations",
        "/sleep",
        "/v1/load_lora_adapter",
    ];
    let more = [
        "/v2/models/m/config",
        "/v2/models/../repository/generate",
        "/v2/repository/index",
        "/terminate",
        "/api/v1/model",
        "/api/v1/stream",
        "/worker_get_status",
        "/flush_cache",
    ];
    assert!(
        !admin
            .iter()
            .chain(&more)
            .any(|path| Backend::any_serves(path))
    );
    for backend in Backend::ALL {
        assert!(
            backend
                .routes(Some("m"))
                .all(|(path, _)| !admin.contains(&&*path)),
            "{backend}"
        );
    }
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn what_a_sidecar_writes_reads_back(pieces in prop::collection::vec("(?s).{1,6}", 0..6), output: u32) {
        let mut writer = tgi::serve::Writer::new(String::new(), 1000);
        let mut stream = Vec::new();
        for text in pieces.clone() {
            let frame = Frame { text, ..Frame::default() };
            writer.note(&frame).unwrap();
            stream.extend(writer.token_event(&frame));
        }
        let tokens = |count| Tokens { count, estimated: false };
        let ending = tgi::serve::Ending { finish: Finish::StopWord, prompt: tokens(3), cached: None, output: tokens(output) };
        stream.extend(writer.last_event(&Frame::default(), ending));
        prop_assert_eq!(read(&Tgi::PLAIN, true, [&stream[..]]), counted(&pieces.concat(), 3, output, Finish::StopWord));
    }

    #[test]
    fn noise_is_never_a_finished_stream(noise in prop::collection::vec(any::<u8>(), 0..40)) {
        for backend in Backend::ALL {
            let answer = read(backend.generator(), true, [b"data: {", &noise[..]]);
            prop_assert!(answer.is_err());
        }
    }
}

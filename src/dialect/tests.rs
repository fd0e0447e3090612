//! Replies as the engines write them, read in two pieces at every offset and then a byte at a time.

use proptest::prelude::*;
use serde_json::json;

use super::{tgi::Tgi, *};
use crate::testing::seeded;

#[derive(Debug, PartialEq)]
struct Answer {
    text: String,
    prompt: Option<u32>,
    output: Tokens,
    finish: Option<Finish>,
}

fn counted(text: &str, prompt: u32, output: u32, finish: Finish) -> Result<Answer, ReplyError> {
    let output = Tokens { count: output, estimated: false };
    Ok(Answer { text: text.into(), prompt: Some(prompt), output, finish: Some(finish) })
}

fn read<'a>(
    dialect: &'static dyn Dialect,
    stream: bool,
    reads: impl IntoIterator<Item = &'a [u8]>,
) -> Result<Answer, ReplyError> {
    let mut reader = Reader::new(dialect, stream, &HeaderMap::new(), 1 << 20);
    let mut text = String::new();
    for bytes in reads.into_iter().map(Some).chain([None]) {
        reader.feed(bytes);
        while let Some(frame) = reader.next_frame()? {
            text += &frame.text;
        }
    }
    reader.verdict()?;
    let prompt = Some(reader.prompt_tokens(0)).filter(|tokens| !tokens.estimated).map(|tokens| tokens.count);
    Ok(Answer { text, prompt, output: reader.output_tokens(), finish: reader.finish() })
}

#[track_caller]
fn check(dialect: &'static dyn Dialect, stream: bool, reply: impl AsRef<[u8]>, expected: Result<Answer, ReplyError>) {
    let reply = reply.as_ref();
    for cut in 0..=reply.len() {
        assert_eq!(read(dialect, stream, [&reply[..cut], &reply[cut..]]), expected, "cut at {cut}");
    }
    assert_eq!(read(dialect, stream, reply.chunks(1)), expected, "a byte at a time");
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
    check(dialect, true, capture!("native_stream.sse"), counted(YOUNG_MAN, 4, 8, Finish::Length));
    check(dialect, false, capture!("native_plain.json"), counted(", I was a", 4, 4, Finish::Length));
}

#[test]
fn openai_completions() {
    let dialect = Backend::OpenAi.generator();
    check(dialect, true, capture!("completions_stream.sse"), counted(YOUNG_MAN, 4, 8, Finish::Length));
    check(dialect, false, capture!("completions_plain.json"), counted(", I was a", 4, 4, Finish::Length));
}

#[test]
fn openai_chat() {
    let dialect = Backend::OpenAiChat.generator();
    check(dialect, true, capture!("chat_stream_usage.sse"), counted(PARIS, 37, 8, Finish::EndOfText));
    check(dialect, false, capture!("chat_plain.json"), counted(PARIS, 37, 8, Finish::EndOfText));
    // Seven frames of text, but twelve tokens.
    check(dialect, true, capture!("chat_stream_multibyte.sse"), counted("café 日本語 🙂", 41, 12, Finish::EndOfText));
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
    check(&Tgi::PLAIN, true, stream, counted("Hé", 5, 2, Finish::EndOfText));
    let overloaded = "data:{\"error\":\"Model is overloaded\",\"error_type\":\"overloaded\"}\n\n";
    check(
        &Tgi::PLAIN,
        true,
        overloaded,
        Err(ReplyError::Refused(http::StatusCode::TOO_MANY_REQUESTS, "Model is overloaded".into())),
    );
}

#[test]
fn a_plain_tgi_reply_has_its_counts_in_headers() {
    let headers = [("x-prompt-tokens", "5"), ("x-generated-tokens", "9")];
    let headers = headers.into_iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
    let reader = Reader::new(&Tgi::PLAIN, false, &headers, 100);
    assert_eq!((reader.prompt_tokens(0).count, reader.output_tokens().count), (5, 9));
}

#[test]
fn a_stream_without_usage_is_counted_by_its_frames_and_says_so() {
    let stream = "data: {\"choices\":[{\"delta\":{\"role\":\"assistant\",\"content\":\"\"}}]}\n\n\
        data: {\"choices\":[{\"delta\":{\"reasoning\":\"hm\"}}]}\n\n\
        data: {\"choices\":[{\"delta\":{\"content\":\"a\"}}]}\n\ndata: [DONE]\n\n";
    let output = Tokens { count: 2, estimated: true };
    check(&openai::Chat, true, stream, Ok(Answer { text: "a".into(), prompt: None, output, finish: None }));
}

#[test]
fn an_error_is_an_error_even_before_done() {
    for error in [r#"{"error":{"message":"boom","code":500}}"#, r#"{"object":"error","message":"boom"}"#] {
        let stream = format!("data: {error}\n\ndata: [DONE]\n\n");
        check(&openai::Completions, true, stream, Err(ReplyError::Engine("boom".into())));
    }
    assert!(error_message(capture!("error_context.json").as_bytes()).starts_with("request (2101 tokens) exceeds"));
}

#[test]
fn a_stream_that_stops_short_is_unfinished() {
    let stream = capture!("completions_stream.sse").trim_end().as_bytes();
    for length in 0..stream.len() {
        assert_eq!(read(&openai::Completions, true, [&stream[..length]]), Err(ReplyError::Unfinished), "{length}");
    }
}

#[test]
fn counts_are_found_in_routes_that_only_pass_through() {
    let messages = "event: message_start\ndata: {\"type\":\"message_start\",\"message\":{\"usage\":{\"input_tokens\":9}}}\n\n\
        data: {\"type\":\"message_delta\",\"usage\":{\"output_tokens\":3}}\n\n";
    let answer = read(&opaque::Opaque, true, [messages.as_bytes()]).unwrap();
    assert_eq!((answer.prompt, answer.output.count), (Some(9), 3));
    let embedding = br#"{"object":"list","data":[],"usage":{"prompt_tokens":4}}"#;
    assert_eq!(read(&opaque::Opaque, false, [&embedding[..]]).unwrap().output, Tokens::default());
}

fn object(body: Value) -> Object {
    Object::parse(body.to_string().into()).unwrap()
}

#[test]
fn a_bare_tgi_body_stays_greedy_in_translation() {
    let (request, _) = tgi::serve::read(&object(json!({"inputs": "Hi"})), false).unwrap();
    let body = Value::from(Backend::Vllm.generator().encode(&request, Some("m")));
    assert_eq!(body, json!({"model": "m", "prompt": "Hi", "max_tokens": 256, "stream": false, "temperature": 0.0}));
}

#[test]
fn an_ooba_body_becomes_one_that_tgi_accepts() {
    let body =
        json!({"prompt": "Hi", "max_new_tokens": 8, "top_p": 1, "top_k": 0, "seed": -1, "stopping_strings": ["x"]});
    let request = ooba::read(&object(body), true).unwrap();
    let parameters = json!({"max_new_tokens": 8, "details": true, "stop": ["x"], "do_sample": true});
    assert_eq!(Value::from(Tgi::PLAIN.encode(&request, None)), json!({"inputs": "Hi", "parameters": parameters}));
}

#[test]
fn admin_routes_are_on_no_allow_list() {
    let admin = ["/", "/metrics", "/info", "/props", "/slots", "/invocations", "/sleep", "/v1/load_lora_adapter"];
    for backend in Backend::ALL {
        assert!(backend.routes().all(|(path, _)| !admin.contains(&path)), "{backend}");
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
        let ending = tgi::serve::Ending { finish: Finish::StopWord, prompt: tokens(3), output: tokens(output) };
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

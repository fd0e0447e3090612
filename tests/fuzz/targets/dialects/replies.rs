//! Checks how engines' replies are read, and how a sidecar translates them into the API of TGI
//! (Text Generation Inference).

use std::sync::LazyLock;

use http::{HeaderMap, HeaderValue, header::CONTENT_TYPE};
use serde_json::json;
use usher_fuzz::{
    InputRng, assert_printable,
    dialect::{
        Dialect, FinishReason, Frame, Reader, ReaderOptions, ReplyError, TokenCount,
        UnknownDialect,
        ollama::Ollama,
        tgi::{
            Tgi,
            serve::{ReplySummary, ReplyWriter},
        },
    },
    json::Object,
    protocol::backend::{Backend, StreamText},
};

/// A size limit that no input reaches. The `framing` target is the one that tests limits.
const AMPLE_BYTES: usize = 16 << 20;
/// The most bytes of the input that go into a cumulative stream, whose frames each repeat them.
const MAX_CUMULATIVE_BYTES: usize = 64;

const STREAM_OPTIONS: ReaderOptions = ReaderOptions {
    stream: true,
    prompt_bytes: 0,
    stream_text: None,
    max_frame_bytes: AMPLE_BYTES,
};

/// The dialects of all routes: each backend's preferred one, and those that no backend prefers.
static DIALECTS: LazyLock<Vec<&dyn Dialect>> = LazyLock::new(|| {
    let preferred = Backend::ALL.map(|backend| backend.generator() as &dyn Dialect);
    let ooba_via_sidecar = Backend::Ooba.generator_via_sidecar();
    // The last route is `/v1/messages`, whose requests usher passes on and never writes itself.
    let (_path, opaque) = Backend::OpenAi.routes(None).last().unwrap();
    let batch_request = Object::parse(r#"{"n":2}"#.into()).unwrap();
    let llama_cpp_batch = Backend::LlamaCpp
        .generator()
        .variant_for(&batch_request)
        .unwrap();
    let ollama: [&dyn Dialect; 2] = [&Ollama::Generation, &Ollama::Embedding];
    preferred
        .into_iter()
        .chain(ollama)
        .chain([ooba_via_sidecar, opaque, llama_cpp_batch, &UnknownDialect])
        .collect()
});

/// All that a `Reader` tells about a complete reply.
#[derive(Debug, PartialEq)]
struct Reply {
    frames: Vec<Frame>,
    /// The text of the latest frame, if each frame repeats all the text so far.
    cumulative_text: Option<String>,
    finish_reason: Option<FinishReason>,
    prompt_tokens: TokenCount,
    cached_tokens: Option<u32>,
    output_tokens: TokenCount,
}

impl Reply {
    /// Returns the text of all frames.
    fn text(&self) -> String {
        self.frames.iter().map(|frame| &*frame.text).collect()
    }

    /// Returns the text of the frames up to and including the first end marker.
    fn text_through_end_marker(&self) -> String {
        let mut sections = self.frames.split_inclusive(|frame| frame.is_last);
        let frames = sections.next().expect("a complete reply has a frame");
        frames.iter().map(|frame| &*frame.text).collect()
    }
}

/// Reads a reply whose body arrives in these reads. Fails if it is malformed or incomplete.
fn read_reply(
    dialect: &'static dyn Dialect,
    options: ReaderOptions,
    headers: &HeaderMap,
    reads: &[&[u8]],
) -> Result<Reply, ReplyError> {
    let mut reader = Reader::new(dialect, options, headers);
    let mut frames = Vec::new();
    // The final `None` tells the reader that the body has ended.
    for read in reads.iter().copied().map(Some).chain([None]) {
        reader.feed(read);
        while let Some(frame) = reader.next_frame()? {
            frames.push(frame);
        }
    }
    reader.check_complete()?;
    Ok(Reply {
        frames,
        cumulative_text: reader.cumulative_text().map(String::from),
        finish_reason: reader.finish_reason(),
        prompt_tokens: reader.prompt_tokens(0),
        cached_tokens: reader.cached_tokens(),
        output_tokens: reader.output_tokens(),
    })
}

/// Tries `body` as a reply in each dialect.
pub fn check_in_every_dialect(body: &[u8], rng: &mut InputRng) {
    let reads = rng.split_into_reads(body);
    for &dialect in &*DIALECTS {
        check_reply(dialect, body, &reads, rng);
    }
}

/// Tries `body` as a reply in one dialect, with random options. `reads` is `body` cut into pieces.
fn check_reply(dialect: &'static dyn Dialect, body: &[u8], reads: &[&[u8]], rng: &mut InputRng) {
    let options = random_options(rng);
    let mut headers = HeaderMap::new();
    if rng.one_in(4) {
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    }
    let read = |reads: &[&[u8]]| read_reply(dialect, options, &headers, reads);

    let result = read(&[body]);
    // Most inputs fail in most dialects, so to save time only some failures are read again.
    if result.is_ok() || rng.one_in(8) {
        assert_eq!(read(reads), result, "the reads' sizes changed the result");
    }
    let reply = match result {
        Ok(reply) => reply,
        Err(error) => {
            assert_printable(&error.to_string());
            return;
        }
    };
    assert!(!reply.frames.is_empty());
    assert!(reply.text().len() <= body.len());

    if dialect.has_end_marker() {
        let cut_at = rng.below(body.len());
        // A truncated reply may be accepted only if it lost no text before its end marker.
        if let Ok(truncated) = read(&[&body[..cut_at]]) {
            assert_eq!(
                truncated.text_through_end_marker(),
                reply.text_through_end_marker(),
                "a truncated reply counted as whole"
            );
        }
    }
    check_translation_to_tgi(&reply);
}

/// Returns random options, weighted toward the usual case: a stream in the dialect's own mode.
fn random_options(rng: &mut InputRng) -> ReaderOptions {
    let stream_text = *rng.pick(&[
        None,
        None,
        Some(StreamText::Delta),
        Some(StreamText::Cumulative),
    ]);
    ReaderOptions {
        stream: !rng.one_in(4),
        prompt_bytes: rng.below(8),
        stream_text,
        ..STREAM_OPTIONS
    }
}

/// Writes a reply in TGI's dialect as a sidecar does, both as a stream and as one JSON document.
/// Checks that each reads back as what the engine said.
fn check_translation_to_tgi(original: &Reply) {
    let summary = ReplySummary {
        finish: original.finish_reason.unwrap_or(FinishReason::EndOfText),
        prompt: original.prompt_tokens,
        cached: original.cached_tokens,
        output: original.output_tokens,
    };
    let mut stream_writer = ReplyWriter::new(String::new(), AMPLE_BYTES);
    let mut plain_writer = ReplyWriter::new(String::new(), AMPLE_BYTES);
    let mut stream_body = Vec::new();
    for frame in &original.frames {
        stream_writer.append(frame).unwrap();
        plain_writer.append(frame).unwrap();
        // A worker writes no event for a frame without output, since that would read as a token.
        if frame.has_output() {
            stream_body.extend(stream_writer.token_event(frame));
        }
    }
    stream_body.extend(stream_writer.last_event(&Frame::default(), summary));
    let plain_body = plain_writer.into_plain_reply(summary).to_string();

    let plain_options = ReaderOptions {
        stream: false,
        ..STREAM_OPTIONS
    };
    for (options, body) in [
        (STREAM_OPTIONS, stream_body.as_slice()),
        (plain_options, plain_body.as_bytes()),
    ] {
        let translated = read_reply(&Tgi::STANDARD, options, &HeaderMap::new(), &[body]).unwrap();
        assert_eq!(translated.text(), original.text());
        assert_eq!(translated.finish_reason, Some(summary.finish));
        if summary.prompt.estimated || summary.output.estimated {
            assert!(
                translated.prompt_tokens.estimated && translated.output_tokens.estimated,
                "an estimate was passed on as an exact count"
            );
        } else {
            assert_eq!(translated.prompt_tokens, summary.prompt);
            assert_eq!(translated.cached_tokens, summary.cached);
            assert_eq!(translated.output_tokens, summary.output);
        }
    }
}

/// Sends the start of `text` as a FastChat stream, in which each frame repeats all the text so far.
/// Checks that the pieces add up to the text, even if a frame ends inside a character.
pub fn check_cumulative_stream(text: &str, rng: &mut InputRng) {
    let text = &text[..text.floor_char_boundary(MAX_CUMULATIVE_BYTES)];
    let mut frame_ends = [0; 3];
    frame_ends.fill_with(|| rng.below(text.len() + 1));
    frame_ends.sort();

    let mut frames = Vec::new();
    for end in frame_ends {
        frames.push(json!({"text": String::from_utf8_lossy(&text.as_bytes()[..end])}));
    }
    frames.push(json!({"text": text, "finish_reason": "stop"}));
    let body: String = frames.iter().map(|frame| format!("{frame}\0")).collect();

    let dialect = Backend::FastChat.generator();
    let reply = read_reply(
        dialect,
        STREAM_OPTIONS,
        &HeaderMap::new(),
        &[body.as_bytes()],
    )
    .unwrap();
    assert_eq!(reply.text(), text);
    assert_eq!(reply.cumulative_text.as_deref(), Some(text));
}

//! llama.cpp's own `/completion` and `/infill`.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::Value;

use super::{
    Dialect, Feature, Feature::*, Fields, Finish, Frame, Generation, Generator, ReplyError, Usage,
    no_error, one_or_several, parse,
};
use crate::json::Object;

pub struct LlamaCpp;

impl Generator for LlamaCpp {
    fn path(&self, _stream: bool, _model: Option<&str>) -> Cow<'static, str> {
        "/completion".into()
    }

    fn encode(&self, request: &Generation, _model: Option<&str>) -> Fields {
        Fields::default()
            .with("prompt", request.prompt.as_str())
            .with("n_predict", request.max_tokens)
            .with("stream", request.stream)
            .sampling(
                &request.options,
                ["seed", "repeat_penalty", "stop", "ignore_eos"],
            )
    }

    fn features(&self) -> &'static [Feature] {
        &[Seed, RepetitionPenalty, FrequencyPenalty, Stop, IgnoreEos]
    }

    fn owns(&self, body: &Object) -> bool {
        body.has("n_predict")
    }
}

#[derive(Deserialize)]
struct Reply {
    content: Option<String>,
    #[serde(default)]
    tokens: Vec<u32>,
    #[serde(default)]
    stop: bool,
    stop_type: Option<String>,
    tokens_evaluated: Option<u32>,
    tokens_predicted: Option<u32>,
    timings: Option<Timings>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Timings {
    /// Prompt tokens that were reused. The top-level `tokens_cached` is the size of the slot's cache afterwards.
    cache_n: Option<u32>,
}

impl Dialect for LlamaCpp {
    fn variant_for(&self, body: &Object) -> Option<&'static dyn Dialect> {
        // A list of numbers is the tokens of one prompt.
        let first_item = body
            .raw("prompt")
            .and_then(|prompt| prompt.strip_prefix(b"[")?.trim_ascii_start().first());
        let has_copies = ["n_cmpl", "n"]
            .iter()
            .any(|name| body.raw(name).is_some_and(|count| count != "1"));
        (has_copies || first_item.is_some_and(|start| !start.is_ascii_digit())).then_some(&Batch)
    }

    fn decode(&self, frame: &[u8]) -> Result<Frame, ReplyError> {
        let reply: Reply = parse(frame)?;
        no_error(reply.error)?;
        let cached = reply.timings.and_then(|timings| timings.cache_n);
        Ok(Frame {
            text: reply
                .content
                .ok_or_else(|| ReplyError::Malformed("it has no `content`".into()))?,
            aside: false,
            token_id: reply.tokens.last().copied(),
            usage: Usage {
                prompt: reply.tokens_evaluated,
                cached,
                output: reply.tokens_predicted,
            },
            finish: match reply.stop_type.as_deref() {
                Some("limit") => Some(Finish::Length),
                Some("word") => Some(Finish::StopWord),
                Some("eos") => Some(Finish::EndOfText),
                _ => None,
            },
            last: reply.stop,
        })
    }

    fn output_limit(&self, body: &Object) -> Option<u32> {
        body.peek("n_predict")
    }
}

/// Several completions in one reply. In a stream each has its own counts and end marker, and neither is the reply's.
struct Batch;

impl Dialect for Batch {
    fn decode(&self, frame: &[u8]) -> Result<Frame, ReplyError> {
        LlamaCpp.decode(frame).map(|frame| Frame {
            usage: Usage::default(),
            last: false,
            ..frame
        })
    }

    fn decode_whole(&self, body: &[u8]) -> Result<Frame, ReplyError> {
        one_or_several(&LlamaCpp, body)
    }

    fn marks_its_end(&self) -> bool {
        false
    }

    fn output_limit(&self, body: &Object) -> Option<u32> {
        LlamaCpp.output_limit(body)
    }
}

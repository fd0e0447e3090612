//! The dialect (API) of llama.cpp's own routes, `/completion` and `/infill`.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::Value;

use super::{
    Dialect, GenerationRequest, Generator, decode_maybe_batch,
    error::{ReplyError, check_error_field, parse_json},
    fields::{Fields, SamplingNames},
    frame::{FinishReason, Frame, Usage},
    options::Feature::{self, *},
    prompt::has_choices_or_prompt_list,
};
use crate::json::Object;

pub struct LlamaCpp;

impl Generator for LlamaCpp {
    fn path(&self, _stream: bool, _model: Option<&str>) -> Cow<'static, str> {
        "/completion".into()
    }

    fn encode(&self, request: &GenerationRequest, _model: Option<&str>) -> Fields {
        Fields::default()
            .with("prompt", request.prompt.as_str())
            .with("n_predict", request.max_tokens)
            .with("stream", request.stream)
            .with_sampling(
                &request.options,
                SamplingNames {
                    repetition_penalty: "repeat_penalty",
                    ..SamplingNames::COMMON
                },
            )
    }

    fn features(&self) -> &'static [Feature] {
        &[Seed, RepetitionPenalty, FrequencyPenalty, Stop, IgnoreEos]
    }

    fn recognizes_body(&self, body: &Object) -> bool {
        body.has("n_predict")
    }
}

/// One frame (piece) of a streamed reply, or a plain (not streamed) reply.
#[derive(Deserialize)]
struct Reply {
    content: Option<String>,
    /// The ids of the frame's tokens.
    #[serde(default)]
    tokens: Vec<u32>,
    /// Whether this is the last frame.
    #[serde(default)]
    stop: bool,
    stop_type: Option<String>,
    /// The number of prompt tokens.
    tokens_evaluated: Option<u32>,
    /// The number of output tokens so far.
    tokens_predicted: Option<u32>,
    timings: Option<Timings>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Timings {
    /// The prompt tokens that came from the prefix cache. The reply's top-level `tokens_cached` is
    /// something else: the size of the slot's cache afterwards.
    cache_n: Option<u32>,
}

impl Dialect for LlamaCpp {
    fn variant_for(&self, body: &Object) -> Option<&'static dyn Dialect> {
        has_choices_or_prompt_list(body).then_some(&Batch)
    }

    fn decode(&self, frame: &[u8]) -> Result<Frame, ReplyError> {
        let reply: Reply = parse_json(frame)?;
        check_error_field(reply.error)?;
        let cached = reply.timings.and_then(|timings| timings.cache_n);
        Ok(Frame {
            has_tool_call: false,
            other_choices_tokens: 0,
            text: reply
                .content
                .ok_or_else(|| ReplyError::Malformed("it has no `content`".into()))?,
            has_other_output: false,
            other_text: String::new(),
            token_id: reply.tokens.last().copied(),
            usage: Usage {
                prompt: reply.tokens_evaluated,
                cached,
                output: reply.tokens_predicted,
            },
            finish: match reply.stop_type.as_deref() {
                Some("limit") => Some(FinishReason::Length),
                Some("word") => Some(FinishReason::StopWord),
                Some("eos") => Some(FinishReason::EndOfText),
                _ => None,
            },
            is_last: reply.stop,
        })
    }

    fn output_limit(&self, body: &Object) -> Option<u32> {
        body.peek("n_predict")
    }
}

/// The dialect of a reply that holds several completions. In a stream, each completion has its own
/// counts and its own end marker. Both are ignored, because they do not describe the whole reply.
struct Batch;

impl Dialect for Batch {
    fn decode(&self, frame: &[u8]) -> Result<Frame, ReplyError> {
        LlamaCpp.decode(frame).map(|frame| Frame {
            usage: Usage::default(),
            is_last: false,
            ..frame
        })
    }

    fn decode_plain(&self, body: &[u8]) -> Result<Frame, ReplyError> {
        decode_maybe_batch(&LlamaCpp, body)
    }

    fn has_end_marker(&self) -> bool {
        false
    }

    fn output_limit(&self, body: &Object) -> Option<u32> {
        LlamaCpp.output_limit(body)
    }
}

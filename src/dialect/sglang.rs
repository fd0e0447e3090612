//! The dialect (API) of SGLang's own `/generate`. Every frame (piece of a streamed reply) repeats
//! all the output so far, unless the server was started in another mode.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::Value;

use super::{
    Dialect, GenerationRequest, Generator, decode_maybe_batch,
    error::{ReplyError, check_error_field, parse_json},
    fields::{Fields, SamplingNames},
    frame::{DONE, FinishReason, Frame, Usage},
    options::Feature::{self, *},
};
use crate::{json::Object, protocol::backend::StreamText};

pub struct Sglang;

impl Generator for Sglang {
    fn path(&self, _stream: bool, _model: Option<&str>) -> Cow<'static, str> {
        "/generate".into()
    }

    fn encode(&self, request: &GenerationRequest, _model: Option<&str>) -> Fields {
        let names = SamplingNames {
            seed: "sampling_seed",
            ..SamplingNames::COMMON
        };
        let sampling = Fields::default()
            .with("max_new_tokens", request.max_tokens)
            .with_sampling(&request.options, names);
        Fields::default()
            .with("text", request.prompt.as_str())
            .with("sampling_params", sampling)
            .with("stream", request.stream)
    }

    fn features(&self) -> &'static [Feature] {
        &[Seed, RepetitionPenalty, FrequencyPenalty, Stop, IgnoreEos]
    }

    fn recognizes_body(&self, body: &Object) -> bool {
        body.has("text") || body.has("input_ids")
    }
}

/// One frame, or a whole reply that is not streamed.
#[derive(Deserialize)]
struct Reply {
    text: Option<String>,
    #[serde(default)]
    meta_info: Meta,
    error: Option<Value>,
}

#[derive(Default, Deserialize)]
struct Meta {
    prompt_tokens: Option<u32>,
    cached_tokens: Option<u32>,
    completion_tokens: Option<u32>,
    /// An object with a `type`, and with the stop word in `matched` if one ended the reply.
    finish_reason: Option<Value>,
}

impl Dialect for Sglang {
    fn stream_text(&self) -> StreamText {
        StreamText::Cumulative
    }

    fn decode(&self, frame: &[u8]) -> Result<Frame, ReplyError> {
        if frame == DONE {
            return Ok(Frame::end_marker());
        }
        let Reply {
            text,
            meta_info: meta,
            error,
        } = parse_json(frame)?;
        check_error_field(error)?;
        let finish = match &meta.finish_reason {
            Some(reason) if reason["type"] == "abort" => {
                return Err(ReplyError::from_engine(reason));
            }
            Some(reason) if reason["matched"].is_string() => Some(FinishReason::StopWord),
            Some(reason) => reason["type"]
                .as_str()
                .map(FinishReason::from_openai)
                .transpose()?,
            None => None,
        };
        let text = text.ok_or_else(|| ReplyError::Malformed("it has no `text`".into()))?;
        let usage = Usage {
            prompt: meta.prompt_tokens,
            cached: meta.cached_tokens,
            output: meta.completion_tokens,
        };
        Ok(Frame {
            text,
            usage,
            finish,
            ..Frame::default()
        })
    }

    fn decode_plain(&self, body: &[u8]) -> Result<Frame, ReplyError> {
        decode_maybe_batch(self, body)
    }

    fn output_limit(&self, body: &Object) -> Option<u32> {
        body.child("sampling_params").ok()??.peek("max_new_tokens")
    }
}

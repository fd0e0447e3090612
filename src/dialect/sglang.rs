//! SGLang's own `/generate`. Unless the server was told otherwise, every frame repeats all output so far.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::Value;

use super::{
    Dialect,
    Feature::{self, *},
    Fields, Finish, Frame, Generation, Generator, ReplyError, Usage, no_error, one_or_several,
    parse,
};
use crate::{json::Object, protocol::backend::StreamText};

pub struct Sglang;

impl Generator for Sglang {
    fn path(&self, _stream: bool, _model: Option<&str>) -> Cow<'static, str> {
        "/generate".into()
    }

    fn encode(&self, request: &Generation, _model: Option<&str>) -> Fields {
        let sampling = Fields::default().with("max_new_tokens", request.max_tokens);
        let sampling = sampling.sampling(
            &request.options,
            ["sampling_seed", "repetition_penalty", "stop", "ignore_eos"],
        );
        Fields::default()
            .with("text", request.prompt.as_str())
            .with("sampling_params", sampling)
            .with("stream", request.stream)
    }

    fn features(&self) -> &'static [Feature] {
        &[Seed, RepetitionPenalty, FrequencyPenalty, Stop, IgnoreEos]
    }

    fn owns(&self, body: &Object) -> bool {
        body.has("text") || body.has("input_ids")
    }
}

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
    finish_reason: Option<Value>,
}

impl Dialect for Sglang {
    fn stream_text(&self) -> StreamText {
        StreamText::Cumulative
    }

    fn decode(&self, frame: &[u8]) -> Result<Frame, ReplyError> {
        if frame == b"[DONE]" {
            return Ok(Frame {
                last: true,
                ..Frame::default()
            });
        }
        let Reply {
            text,
            meta_info: meta,
            error,
        } = parse(frame)?;
        no_error(error)?;
        let finish = match &meta.finish_reason {
            Some(reason) if reason["type"] == "abort" => {
                no_error(Some(reason.clone())).map(|()| None)?
            }
            Some(reason) if reason["matched"].is_string() => Some(Finish::StopWord),
            Some(reason) => reason["type"].as_str().map(Finish::named).transpose()?,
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

    fn decode_whole(&self, body: &[u8]) -> Result<Frame, ReplyError> {
        one_or_several(self, body)
    }

    fn output_limit(&self, body: &Object) -> Option<u32> {
        body.child("sampling_params").ok()??.peek("max_new_tokens")
    }
}

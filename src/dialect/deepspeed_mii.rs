//! The dialect (API) of DeepSpeed-MII's REST server, which cannot stream.

use std::borrow::Cow;

use serde::Deserialize;

use super::{
    Dialect, GenerationRequest, Generator,
    error::{ReplyError, parse_json},
    fields::Fields,
    frame::{FinishReason, Frame, Usage},
    framing::Framing,
    options::Feature,
};
use crate::json::Object;

/// MII refuses a temperature of 0, and its clients customarily send this in its place.
const MIN_TEMPERATURE: f64 = 0.01;

pub struct DeepSpeedMii;

impl Generator for DeepSpeedMii {
    fn path(&self, _stream: bool, model: Option<&str>) -> Cow<'static, str> {
        format!("/mii/{}", model.unwrap_or_default()).into()
    }

    /// Writes only the fields that MII knows, because it refuses any other.
    fn encode(&self, request: &GenerationRequest, _model: Option<&str>) -> Fields {
        let options = &request.options;
        Fields::default()
            .with("prompts", request.prompt.as_str())
            .with("max_new_tokens", request.max_tokens)
            .with("do_sample", true)
            .with(
                "temperature",
                options
                    .temperature
                    .map(|temperature| temperature.max(MIN_TEMPERATURE)),
            )
            .with("top_p", options.top_p.unwrap_or(1.0))
            .with("top_k", options.top_k)
            .with("stop", options.stop.as_slice())
            .with_flag("ignore_eos", options.ignore_eos)
    }

    fn features(&self) -> &'static [Feature] {
        &[Feature::Stop, Feature::IgnoreEos]
    }

    fn recognizes_body(&self, body: &Object) -> bool {
        body.has("prompts")
    }
}

/// The reply to one prompt. The body is a list of these.
#[derive(Deserialize)]
struct Reply {
    generated_text: String,
    prompt_length: Option<u32>,
    generated_length: Option<u32>,
    finish_reason: Option<String>,
}

impl Dialect for DeepSpeedMii {
    fn framing(&self) -> Framing {
        Framing::Whole
    }

    /// Returns true although no route streams, so that no `stream` field is added or believed.
    fn streams_by_path(&self) -> bool {
        true
    }

    fn decode(&self, body: &[u8]) -> Result<Frame, ReplyError> {
        // One release of MII wraps the list in a JSON string.
        let replies: Vec<Reply> = if body.starts_with(b"\"") {
            parse_json(parse_json::<String>(body)?.as_bytes())
        } else {
            parse_json(body)
        }?;
        let sum = |count: fn(&Reply) -> Option<u32>| {
            replies
                .iter()
                .try_fold(0u32, |sum, reply| sum.checked_add(count(reply)?))
        };
        let usage = Usage {
            prompt: sum(|reply| reply.prompt_length),
            cached: None,
            output: sum(|reply| reply.generated_length),
        };
        let first = replies
            .into_iter()
            .next()
            .ok_or_else(|| ReplyError::Malformed("it is an empty list".into()))?;
        let finish = first
            .finish_reason
            .as_deref()
            .map(FinishReason::from_openai)
            .transpose()?;
        Ok(Frame {
            text: first.generated_text,
            usage,
            finish,
            ..Frame::default()
        })
    }

    fn output_limit(&self, body: &Object) -> Option<u32> {
        body.peek("max_new_tokens")
    }
}

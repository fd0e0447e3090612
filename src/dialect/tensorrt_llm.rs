//! The dialect (API) of TensorRT-LLM behind the "generate" extension of NVIDIA's Triton server.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::Value;

use super::{
    Dialect, GenerationRequest, Generator,
    error::{ReplyError, check_error_field, parse_json},
    fields::{Fields, SamplingNames},
    frame::Frame,
    options::Feature::{self, *},
};
use crate::json::Object;

/// The customary name of the Triton model that chains the tokenizer and the LLM.
const DEFAULT_MODEL: &str = "ensemble";

pub struct TensorRtLlm;

impl Generator for TensorRtLlm {
    fn path(&self, stream: bool, model: Option<&str>) -> Cow<'static, str> {
        let model = model.unwrap_or(DEFAULT_MODEL);
        let suffix = if stream { "_stream" } else { "" };
        format!("/v2/models/{model}/generate{suffix}").into()
    }

    /// Writes the seed and the minimum length under two names each, because older model configs
    /// call them `random_seed` and `min_length`. Triton ignores a scalar field that it does not
    /// know.
    fn encode(&self, request: &GenerationRequest, _model: Option<&str>) -> Fields {
        let options = &request.options;
        let names = SamplingNames {
            stop: "stop_words",
            ignore_eos: None,
            ..SamplingNames::COMMON
        };
        // The API has no `ignore_eos`, but a minimum length has the same effect.
        let min_tokens = options.ignore_eos.then_some(request.max_tokens);
        Fields::default()
            .with("text_input", request.prompt.as_str())
            .with("max_tokens", request.max_tokens)
            .with("stream", request.stream)
            .with("exclude_input_in_output", true)
            .with_sampling(options, names)
            .with("random_seed", options.seed)
            .with("min_tokens", min_tokens)
            .with("min_length", min_tokens)
    }

    fn features(&self) -> &'static [Feature] {
        &[Seed, RepetitionPenalty, FrequencyPenalty, Stop, IgnoreEos]
    }

    fn recognizes_body(&self, body: &Object) -> bool {
        body.has("text_input")
    }

    /// Sets `stream`, which Triton needs in addition to the streaming route.
    fn ask_for_stream(&self, body: &mut Object) {
        body.set("stream", true);
    }
}

impl Dialect for TensorRtLlm {
    fn has_end_marker(&self) -> bool {
        false
    }

    fn streams_by_path(&self) -> bool {
        true
    }

    fn decode(&self, frame: &[u8]) -> Result<Frame, ReplyError> {
        #[derive(Deserialize)]
        struct Reply {
            /// A string, or a list of strings if there are several beams.
            text_output: Option<Value>,
            error: Option<Value>,
        }
        let Reply { text_output, error } = parse_json(frame)?;
        check_error_field(error)?;
        let text = text_output
            .as_ref()
            .and_then(|output| output.get(0).unwrap_or(output).as_str());
        let text = text.ok_or_else(|| ReplyError::Malformed("it has no `text_output`".into()))?;
        Ok(Frame::of_text(text.into()))
    }

    fn output_limit(&self, body: &Object) -> Option<u32> {
        body.peek("max_tokens")
    }
}

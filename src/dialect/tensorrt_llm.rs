//! TensorRT-LLM behind Triton's generate extension.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::Value;

use super::{
    Dialect, Feature, Feature::*, Fields, Frame, Generation, Generator, ReplyError, no_error, parse,
};
use crate::json::Object;

pub struct TensorRtLlm;

impl Generator for TensorRtLlm {
    fn path(&self, stream: bool, model: Option<&str>) -> Cow<'static, str> {
        format!(
            "/v2/models/{}/generate{}",
            model.unwrap_or("ensemble"),
            if stream { "_stream" } else { "" }
        )
        .into()
    }

    /// Older model configs have other names for two fields. Triton passes over a scalar that it does not know.
    fn encode(&self, request: &Generation, _model: Option<&str>) -> Fields {
        let options = &request.options;
        let least = options.ignore_eos.then_some(request.max_tokens);
        Fields::default()
            .with("text_input", request.prompt.as_str())
            .with("max_tokens", request.max_tokens)
            .with("stream", request.stream)
            .with("exclude_input_in_output", true)
            .sampling(options, ["seed", "repetition_penalty", "stop_words", ""])
            .with("random_seed", options.seed)
            .with("min_tokens", least)
            .with("min_length", least)
    }

    fn features(&self) -> &'static [Feature] {
        &[Seed, RepetitionPenalty, FrequencyPenalty, Stop, IgnoreEos]
    }

    fn owns(&self, body: &Object) -> bool {
        body.has("text_input")
    }

    fn ask_for_stream(&self, body: &mut Object) {
        body.set("stream", true);
    }
}

impl Dialect for TensorRtLlm {
    fn marks_its_end(&self) -> bool {
        false
    }

    fn streams_by_path(&self) -> bool {
        true
    }

    fn decode(&self, frame: &[u8]) -> Result<Frame, ReplyError> {
        #[derive(Deserialize)]
        struct Reply {
            /// A list if there are several beams.
            text_output: Option<Value>,
            error: Option<Value>,
        }
        let Reply { text_output, error } = parse(frame)?;
        no_error(error)?;
        let text = text_output
            .as_ref()
            .and_then(|output| output.get(0).unwrap_or(output).as_str());
        let text = text.ok_or_else(|| ReplyError::Malformed("it has no `text_output`".into()))?;
        Ok(Frame {
            text: text.into(),
            ..Frame::default()
        })
    }

    fn output_limit(&self, body: &Object) -> Option<u32> {
        body.peek("max_tokens")
    }
}

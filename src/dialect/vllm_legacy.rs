//! The dialect (API) of vLLM's old demo server, at `/generate`. Every frame (piece of a streamed
//! reply) repeats the prompt and all the output so far, and no frame has token counts.

use std::borrow::Cow;

use serde::Deserialize;

use super::{
    Dialect, GenerationRequest, Generator,
    error::{ReplyError, parse_json},
    fields::{Fields, SamplingNames},
    frame::Frame,
    framing::Framing,
    options::Feature::{self, *},
};
use crate::{json::Object, protocol::backend::StreamText};

pub struct VllmLegacy;

impl Generator for VllmLegacy {
    fn path(&self, _stream: bool, _model: Option<&str>) -> Cow<'static, str> {
        "/generate".into()
    }

    /// Writes only the options that are set. The server answers 500 to an unknown field, and its
    /// later releases do not know `best_of` and `use_beam_search`.
    fn encode(&self, request: &GenerationRequest, _model: Option<&str>) -> Fields {
        Fields::default()
            .with("prompt", request.prompt.as_str())
            .with("max_tokens", request.max_tokens)
            .with("stream", request.stream)
            .with_sampling(&request.options, SamplingNames::COMMON)
            .with("best_of", request.options.best_of)
            .with_flag("use_beam_search", request.options.beam_search)
    }

    fn features(&self) -> &'static [Feature] {
        &[
            Seed,
            RepetitionPenalty,
            FrequencyPenalty,
            Stop,
            IgnoreEos,
            BestOf,
            BeamSearch,
            StreamedSearch,
        ]
    }

    fn recognizes_body(&self, body: &Object) -> bool {
        body.has("prompt") && body.has("max_tokens")
    }
}

impl Dialect for VllmLegacy {
    fn framing(&self) -> Framing {
        Framing::Delimited
    }

    fn stream_text(&self) -> StreamText {
        StreamText::Cumulative
    }

    fn echoes_prompt(&self) -> bool {
        true
    }

    fn has_end_marker(&self) -> bool {
        false
    }

    fn decode(&self, frame: &[u8]) -> Result<Frame, ReplyError> {
        #[derive(Deserialize)]
        struct Reply {
            text: Vec<String>,
        }
        let Reply { text } = parse_json(frame)?;
        Ok(Frame::of_text(text.into_iter().next().unwrap_or_default()))
    }

    fn output_limit(&self, body: &Object) -> Option<u32> {
        body.peek("max_tokens")
    }
}

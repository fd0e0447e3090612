//! vLLM's old demo server at `/generate`. Every frame repeats the prompt and all output so far, and none has a count.

use std::borrow::Cow;

use serde::Deserialize;

use super::{
    Dialect,
    Feature::{self, *},
    Fields, Frame, Framing, Generation, Generator, ReplyError, parse,
};
use crate::{json::Object, protocol::backend::StreamText};

pub struct VllmLegacy;

impl Generator for VllmLegacy {
    fn path(&self, _stream: bool, _model: Option<&str>) -> Cow<'static, str> {
        "/generate".into()
    }

    /// An unknown key gives a 500, and later releases do not know the last two, so nothing is sent unasked.
    fn encode(&self, request: &Generation, _model: Option<&str>) -> Fields {
        Fields::default()
            .with("prompt", request.prompt.as_str())
            .with("max_tokens", request.max_tokens)
            .with("stream", request.stream)
            .sampling(
                &request.options,
                ["seed", "repetition_penalty", "stop", "ignore_eos"],
            )
            .with("best_of", request.options.best_of)
            .flag("use_beam_search", request.options.beam_search)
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

    fn owns(&self, body: &Object) -> bool {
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

    fn marks_its_end(&self) -> bool {
        false
    }

    fn decode(&self, frame: &[u8]) -> Result<Frame, ReplyError> {
        #[derive(Deserialize)]
        struct Reply {
            text: Vec<String>,
        }
        let Reply { text } = parse(frame)?;
        Ok(Frame {
            text: text.into_iter().next().unwrap_or_default(),
            ..Frame::default()
        })
    }

    fn output_limit(&self, body: &Object) -> Option<u32> {
        body.peek("max_tokens")
    }
}

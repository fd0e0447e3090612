//! A FastChat worker. Every frame repeats all output so far.

use std::borrow::Cow;

use serde::Deserialize;

use super::{
    Dialect,
    Feature::{self, *},
    Fields, Finish, Frame, Framing, Generation, Generator, ReplyError, Usage,
    openai::Counts,
    parse,
};
use crate::{json::Object, protocol::backend::StreamText, text::excerpt};

pub struct FastChat;

impl Generator for FastChat {
    fn path(&self, stream: bool, _model: Option<&str>) -> Cow<'static, str> {
        if stream {
            "/worker_generate_stream"
        } else {
            "/worker_generate"
        }
        .into()
    }

    fn encode(&self, request: &Generation, model: Option<&str>) -> Fields {
        Fields::default()
            .with("model", model)
            .with("prompt", request.prompt.as_str())
            .with("max_new_tokens", request.max_tokens)
            // The default puts the prompt in the text.
            .with("echo", false)
            .sampling(
                &request.options,
                ["seed", "repetition_penalty", "stop", "ignore_eos"],
            )
            .with("best_of", request.options.best_of)
            .flag("use_beam_search", request.options.beam_search)
    }

    /// Between them, its two kinds of worker have these. Each ignores what it lacks.
    fn features(&self) -> &'static [Feature] {
        &[
            RepetitionPenalty,
            FrequencyPenalty,
            Stop,
            BestOf,
            BeamSearch,
            StreamedSearch,
        ]
    }

    /// Without `echo`, its body is the same as oobabooga's, whose senders expect TGI's reply.
    fn owns(&self, body: &Object) -> bool {
        body.has("prompt") && body.has("echo")
    }
}

#[derive(Deserialize)]
struct Reply {
    text: String,
    #[serde(default)]
    error_code: i64,
    usage: Option<Counts>,
    finish_reason: Option<String>,
}

impl Dialect for FastChat {
    fn framing(&self) -> Framing {
        Framing::Delimited
    }

    fn stream_text(&self) -> StreamText {
        StreamText::Cumulative
    }

    fn streams_by_path(&self) -> bool {
        true
    }

    fn decode(&self, frame: &[u8]) -> Result<Frame, ReplyError> {
        let Reply {
            text,
            error_code,
            usage,
            finish_reason,
        } = parse(frame)?;
        if error_code != 0 {
            return Err(ReplyError::Engine(format!(
                "{} (code {error_code})",
                excerpt(&text, 300)
            )));
        }
        let finish = finish_reason.as_deref().map(Finish::named).transpose()?;
        Ok(Frame {
            text,
            usage: usage.map(Usage::from).unwrap_or_default(),
            last: finish.is_some(),
            finish,
            ..Frame::default()
        })
    }

    fn output_limit(&self, body: &Object) -> Option<u32> {
        body.peek("max_new_tokens")
    }
}

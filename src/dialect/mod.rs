//! The engines' APIs, a file each: how to ask for text, and how to read the reply.
//!
//! The load tester and the sidecar share them, so what one can measure the other can serve.

mod backend;
mod deepspeed_mii;
mod fastchat;
mod framing;
mod gauges;
mod llama_cpp;
mod lorax;
pub mod ooba;
mod opaque;
mod openai;
mod options;
pub mod prompt;
pub mod public_api;
mod reader;
mod sglang;
mod stencil;
mod tensorrt_llm;
pub mod tgi;
mod unknown;
mod vllm_legacy;

use std::borrow::Cow;

use http::HeaderMap;
use serde::Deserialize;
use serde_json::{Map, Value};

pub use self::{
    framing::{Framing, sse_event},
    gauges::Gauges,
    options::{Feature, Options},
    reader::{Reader, Reading, Tokens},
    unknown::Unknown,
};
use crate::{
    json::{Object, to_json},
    protocol::backend::StreamText,
    text::excerpt,
};

pub const EMBEDDINGS_PATH: &str = "/v1/embeddings";

/// How to read the requests and replies of one route.
pub trait Dialect: Sync {
    fn framing(&self) -> Framing {
        Framing::Sse
    }

    fn stream_text(&self) -> StreamText {
        StreamText::Delta
    }

    /// Whether a reply's text starts with the prompt.
    fn echoes_prompt(&self) -> bool {
        false
    }

    /// Whether the route, and not a `stream` field, decides that a reply is streamed.
    fn streams_by_path(&self) -> bool {
        false
    }

    fn streams_over_socket(&self) -> bool {
        false
    }

    fn can_stream(&self) -> bool {
        self.framing() != Framing::Whole
    }

    /// For a request that makes the engine reply in another way.
    fn variant_for(&self, _body: &Object) -> Option<&'static dyn Dialect> {
        None
    }

    /// Reads one frame of a stream.
    fn decode(&self, frame: &[u8]) -> Result<Frame, ReplyError>;

    /// Reads a reply that was not streamed.
    fn decode_whole(&self, body: &[u8]) -> Result<Frame, ReplyError> {
        self.decode(body)
    }

    /// Whether a good stream says that it is over. If not, a cleanly ended body has to do.
    fn marks_its_end(&self) -> bool {
        true
    }

    fn usage_in_headers(&self, _headers: &HeaderMap) -> Usage {
        Usage::default()
    }

    /// The most output that a request allows.
    fn output_limit(&self, body: &Object) -> Option<u32>;
}

/// A dialect in which usher can also ask for text.
pub trait Generator: Dialect {
    fn path(&self, stream: bool, model: Option<&str>) -> Cow<'static, str>;

    fn encode(&self, request: &Generation, model: Option<&str>) -> Fields;

    fn features(&self) -> &'static [Feature];

    /// The first of these options that the API cannot express.
    fn lacks(&self, options: &Options, stream: bool) -> Option<Feature> {
        options
            .needs(stream)
            .find(|feature| !self.features().contains(feature))
    }

    /// Whether it takes a request's `history`.
    fn is_chat(&self) -> bool {
        false
    }

    /// Whether a body sent to `/generate` is already in this dialect.
    fn owns(&self, body: &Object) -> bool;

    /// Makes such a body ask for a stream.
    fn ask_for_stream(&self, body: &mut Object) {
        if !self.streams_by_path() {
            body.set("stream", true);
        }
    }
}

/// A request for text, in no engine's words.
#[derive(Debug, Clone, PartialEq)]
pub struct Generation {
    /// Earlier prompts, each with its reply.
    pub history: Vec<(String, String)>,
    pub prompt: String,
    pub max_tokens: u32,
    pub stream: bool,
    pub options: Options,
}

/// What one frame adds to a reply.
#[derive(Debug, Default, PartialEq)]
pub struct Frame {
    pub text: String,
    /// Output that is not part of the text: reasoning, a tool call or a special token.
    pub aside: bool,
    pub token_id: Option<u32>,
    pub usage: Usage,
    pub finish: Option<Finish>,
    /// The end marker.
    pub last: bool,
}

impl Frame {
    /// False for a role, a ping or a usage frame, none of which stops the first-token clock.
    pub fn has_output(&self) -> bool {
        self.aside || !self.text.is_empty()
    }
}

/// The engine's own counts. They are running totals.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    pub prompt: Option<u32>,
    pub cached: Option<u32>,
    pub output: Option<u32>,
}

impl Usage {
    fn plus(self, other: Self) -> Self {
        let sum = |one: Option<u32>, other: Option<u32>| Some(one?.saturating_add(other?));
        Self {
            prompt: sum(self.prompt, other.prompt),
            cached: sum(self.cached, other.cached),
            output: sum(self.output, other.output),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Finish {
    Length,
    EndOfText,
    StopWord,
}

impl Finish {
    /// Reads the `finish_reason` that most engines have taken from OpenAI.
    fn named(reason: &str) -> Result<Self, ReplyError> {
        match reason {
            "abort" | "error" => Err(ReplyError::Engine(format!("finish_reason `{reason}`"))),
            "length" => Ok(Self::Length),
            _ => Ok(Self::EndOfText),
        }
    }
}

/// Why a reply with status 200 is not a success.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ReplyError {
    #[error("the engine reported an error: {0}")]
    Engine(String),
    /// TGI sends as an event what would be this 4xx on a plain request.
    #[error("the engine refused the request: {1}")]
    Refused(http::StatusCode, String),
    #[error("the reply is not in the backend's format: {0}")]
    Malformed(String),
    #[error("one event of the reply is larger than the limit of {0} bytes")]
    TooLarge(usize),
    #[error("the reply ended before its end marker")]
    Unfinished,
}

/// A JSON object under construction, which leaves out what is unset: strict servers refuse `null`.
#[derive(Debug, Default)]
pub struct Fields(Map<String, Value>);

impl Fields {
    fn with(mut self, name: &str, value: impl Into<Value>) -> Self {
        match value.into() {
            Value::Null => {}
            Value::Array(list) if list.is_empty() => {}
            value => drop(self.0.insert(name.into(), value)),
        }
        self
    }

    /// The sampling options. Engines agree on four names, and differ on these. An empty `ignore_eos` leaves it out.
    fn sampling(
        self,
        options: &Options,
        [seed, repetition_penalty, stop, ignore_eos]: [&str; 4],
    ) -> Self {
        self.with("temperature", options.temperature)
            .with("top_p", options.top_p)
            .with("top_k", options.top_k)
            .with("frequency_penalty", options.frequency_penalty)
            .with(seed, options.seed)
            .with(repetition_penalty, options.repetition_penalty)
            .with(stop, options.stop.as_slice())
            .flag(ignore_eos, options.ignore_eos && !ignore_eos.is_empty())
    }

    fn flag(self, name: &str, on: bool) -> Self {
        self.with(name, on.then_some(true))
    }
}

impl From<Fields> for Value {
    fn from(fields: Fields) -> Self {
        Self::Object(fields.0)
    }
}

fn parse<'a, T: Deserialize<'a>>(frame: &'a [u8]) -> Result<T, ReplyError> {
    serde_json::from_slice(frame).map_err(|error| {
        let start = String::from_utf8_lossy(&frame[..frame.len().min(400)]);
        ReplyError::Malformed(format!(
            "{} in `{}`",
            excerpt(&error.to_string(), 120),
            excerpt(&start, 80)
        ))
    })
}

/// Reads a plain reply, or adds up the list of them that answers a batch.
fn one_or_several(dialect: &dyn Dialect, body: &[u8]) -> Result<Frame, ReplyError> {
    if !body.trim_ascii_start().starts_with(b"[") {
        return dialect.decode(body);
    }
    let replies: Vec<Value> = parse(body)?;
    let mut frames = replies.iter().map(|reply| dialect.decode(&to_json(reply)));
    let first = frames
        .next()
        .ok_or_else(|| ReplyError::Malformed("it is an empty list".into()))??;
    frames.try_fold(first, |all, next| {
        next.map(|Frame { text, usage, .. }| Frame {
            text: all.text + &text,
            usage: all.usage.plus(usage),
            ..all
        })
    })
}

/// Fails if a frame's `error` field is set.
fn no_error(error: Option<Value>) -> Result<(), ReplyError> {
    error.map_or(Ok(()), |error| Err(ReplyError::Engine(message_of(&error))))
}

/// The sentence in an error reply, whichever engine wrote it.
pub fn error_message(body: &[u8]) -> String {
    // Triton writes even its refusals as events.
    match serde_json::from_slice(body.strip_prefix(b"data:").unwrap_or(body)) {
        Ok(json) => message_of(&json),
        Err(_) => excerpt(&String::from_utf8_lossy(body), 300),
    }
}

fn message_of(error: &Value) -> String {
    match (
        error,
        ["error", "message", "detail"]
            .iter()
            .find_map(|name| error.get(name)),
    ) {
        (_, Some(inner)) => message_of(inner),
        (Value::String(text), None) => excerpt(text, 300),
        (other, None) => excerpt(&other.to_string(), 300),
    }
}

#[cfg(test)]
mod tests;

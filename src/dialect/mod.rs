//! All that usher knows about particular inference engines.
//!
//! A *backend* is a kind of engine, such as vLLM. A *dialect* is one of the APIs that it serves:
//! how to ask for text, and how to read the reply. A reply is either *streamed*, as a series of
//! *frames*, or *plain*: one JSON document, which counts as a single frame. The sidecar and the
//! load tester share this code, so whatever one can measure the other can serve.
//!
//! - Each API has a file that implements [`Dialect`], and [`Generator`] if usher can ask for text
//!   in it. `backend` lists the dialects and routes of each backend.
//! - [`detect`] finds out which backend an engine is, and [`quirks`] has the remaining oddities.
//! - [`plan`] decides what to send to an engine for a client's request.
//!   [`naming`] makes that select the model that was asked for.
//! - [`unit_work`] measures the requests that generate no text, such as those for audio or images.
//! - [`Reader`] follows the reply and counts its tokens.
//! - [`resume`] continues a broken stream on another engine.
//! - [`EngineError`] decides whose fault an engine's error is, and [`ClientApi`] writes usher's own
//!   errors as each API's clients expect them.
//!
//! Nothing here does I/O or reads a clock. The fuzz targets compile this folder by itself, so it
//! may import only `json`, `text`, `request` and `protocol`.

pub mod advice;
pub mod auxiliary;
mod backend;
mod client_api;
mod deepspeed_mii;
pub mod detect;
mod engine_error;
mod error;
mod fastchat;
mod fields;
mod frame;
mod framing;
mod gauges;
mod identity;
mod llama_cpp;
mod lorax;
pub mod media;
pub mod naming;
pub mod ollama;
pub mod ooba;
mod opaque;
mod openai;
mod options;
pub mod output_bound;
pub mod output_limit;
pub mod plan;
pub mod prompt;
pub mod public_api;
pub mod quirks;
mod reader;
pub mod reserved_fields;
pub mod responses;
pub mod resume;
mod sequences;
mod sglang;
mod stencil;
mod tensorrt_llm;
pub mod tgi;
pub mod unit_work;
mod unknown;
mod unusual;
pub mod usage_event;
mod vllm_legacy;

use std::borrow::Cow;

use http::HeaderMap;
use serde_json::Value;

#[allow(unused_imports, reason = "only the fuzz targets name it from outside")]
pub use self::unknown::UnknownDialect;
pub use self::{
    client_api::{ClientApi, ResponseSoFar},
    engine_error::{EngineError, error_message, says_too_long, says_unsupported},
    error::ReplyError,
    frame::{FinishReason, Frame, TokenCount, Usage},
    framing::Framing,
    gauges::Gauges,
    identity::{EngineIdentity, ModelDoubt, ProbeRoute},
    options::{Feature, Options},
    reader::{Reader, ReaderOptions},
};
use self::{error::parse_json, fields::Fields};
use crate::{
    json::{Object, to_json},
    protocol::backend::StreamText,
};

/// OpenAI's route for embeddings, whose requests generate no tokens.
pub const EMBEDDINGS_PATH: &str = "/v1/embeddings";

/// How to read the requests and replies of one API.
pub trait Dialect: Sync {
    /// Returns how a streamed reply is cut into frames.
    fn framing(&self) -> Framing {
        Framing::Sse
    }

    /// Tells whether a frame holds only the new text, or all the text so far.
    fn stream_text(&self) -> StreamText {
        StreamText::Delta
    }

    /// Tells whether a reply's text starts with the prompt.
    fn echoes_prompt(&self) -> bool {
        false
    }

    /// Tells whether the route, and not a `stream` field, decides that a reply is streamed.
    fn streams_by_path(&self) -> bool {
        false
    }

    /// Tells whether a reply is streamed if the body has no `stream` field.
    fn streams_by_default(&self) -> bool {
        false
    }

    /// Tells whether streamed requests go over a WebSocket, and not as a POST.
    fn streams_over_websocket(&self) -> bool {
        false
    }

    /// Tells whether the API can stream a reply at all.
    fn can_stream(&self) -> bool {
        self.framing() != Framing::Whole
    }

    /// Returns another dialect to read the reply with, if this request body changes the reply's
    /// format. A batch of prompts does that in llama.cpp.
    fn variant_for(&self, _body: &Object) -> Option<&'static dyn Dialect> {
        None
    }

    /// Decodes one frame of a streamed reply.
    fn decode(&self, frame: &[u8]) -> Result<Frame, ReplyError>;

    /// Decodes the whole body of a plain reply.
    fn decode_plain(&self, body: &[u8]) -> Result<Frame, ReplyError> {
        self.decode(body)
    }

    /// Tells whether a complete stream has an end marker, such as `[DONE]`. Without one, a stream
    /// counts as complete if its HTTP body ends cleanly after at least one frame.
    fn has_end_marker(&self) -> bool {
        true
    }

    /// Returns the token counts that the API puts in a reply's headers.
    fn usage_in_headers(&self, _headers: &HeaderMap) -> Usage {
        Usage::default()
    }

    /// Returns the units of work that a plain reply says were done, such as seconds of audio.
    fn units_in(&self, _body: &[u8]) -> Option<u32> {
        None
    }

    /// Returns the most output tokens that a request body allows, if it sets a limit.
    fn output_limit(&self, body: &Object) -> Option<u32>;
}

/// A dialect in which usher can also write requests for text.
pub trait Generator: Dialect {
    /// Returns the route to call for a streamed or a plain reply.
    fn path(&self, stream: bool, model: Option<&str>) -> Cow<'static, str>;

    /// Writes a request's JSON body in this dialect.
    fn encode(&self, request: &GenerationRequest, model: Option<&str>) -> Fields;

    /// Lists the optional features that the API can express.
    fn features(&self) -> &'static [Feature];

    /// Tells whether the API takes `top_k`, which nearly all do.
    fn has_top_k(&self) -> bool {
        true
    }

    /// Returns the first feature that `options` needs and the API cannot express.
    fn missing_feature(&self, options: &Options, stream: bool) -> Option<Feature> {
        if options.top_k.is_some() && !self.has_top_k() {
            return Some(Feature::TopK);
        }
        options
            .required_features(stream)
            .find(|feature| !self.features().contains(feature))
    }

    /// Tells whether the API takes a conversation. Other APIs ignore a request's `history`.
    fn is_chat(&self) -> bool {
        false
    }

    /// Tells whether a body that a client sent to `/generate` or `/generate_stream` is already in
    /// this dialect, and so needs no translation.
    fn recognizes_body(&self, body: &Object) -> bool;

    /// Edits a body in this dialect so that it asks for a streamed reply. By default it is left
    /// alone if the route decides that.
    fn ask_for_stream(&self, body: &mut Object) {
        if !self.streams_by_path() {
            body.set("stream", true);
        }
    }
}

/// A request for text that is independent of any dialect.
#[derive(Debug, Clone, PartialEq)]
pub struct GenerationRequest {
    /// The conversation's earlier turns, each as the user's prompt and the model's reply.
    pub history: Vec<(String, String)>,
    pub prompt: String,
    /// The most output tokens to generate.
    pub max_tokens: u32,
    /// Whether the reply is to be streamed.
    pub stream: bool,
    pub options: Options,
}

/// Decodes a plain reply that may be a JSON list, with an item for each prompt of a batch. The
/// items' texts are joined and their counts are summed.
fn decode_maybe_batch(dialect: &dyn Dialect, body: &[u8]) -> Result<Frame, ReplyError> {
    if !body.trim_ascii_start().starts_with(b"[") {
        return dialect.decode(body);
    }
    let replies: Vec<Value> = parse_json(body)?;
    let Some((first, others)) = replies.split_first() else {
        return Err(ReplyError::Malformed("it is an empty list".into()));
    };
    let mut total = dialect.decode(&to_json(first))?;
    for reply in others {
        let frame = dialect.decode(&to_json(reply))?;
        total.text += &frame.text;
        total.usage = total.usage.plus(frame.usage);
    }
    Ok(total)
}

#[cfg(test)]
mod tests;

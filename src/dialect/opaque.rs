//! How to read the replies of the inference routes that usher only forwards, and never translates
//! into: embeddings, OpenAI's responses and Anthropic's messages.
//!
//! Only the token counts, the errors and the end of these replies matter, and not their text.
//! `UnknownDialect` also uses this decoder, to find token counts in the replies of other routes.

use serde_json::Value;

use super::{
    Dialect,
    engine_error::EngineError,
    error::{ReplyError, parse_json},
    frame::{DONE, Frame, Usage},
    output_limit::likely_limit,
};
use crate::json::Object;

/// The types of event that end a stream of Anthropic's messages or of OpenAI's responses.
const END_EVENTS: [&str; 3] = ["message_stop", "response.completed", "response.incomplete"];

pub struct Opaque;

impl Opaque {
    /// Decodes a frame whose JSON has been parsed.
    pub(super) fn read_event(event: &Value) -> Result<Frame, ReplyError> {
        // The first event of Anthropic's messages, and the last of OpenAI's responses, wrap the
        // reply so far.
        let reply = ["message", "response"]
            .iter()
            .map(|name| &event[name])
            .find(|value| value.is_object())
            .unwrap_or(event);
        let event_type = event["type"].as_str().unwrap_or_default();
        if !reply["error"].is_null() || event_type == "error" {
            let error = EngineError::from_event(reply);
            // The clients of these APIs skip an event that has no type.
            return Err(match event_type {
                "" => ReplyError::Aborted(error),
                _ => ReplyError::Engine(error),
            });
        }
        if event_type == "response.failed" {
            return Err(ReplyError::Engine(EngineError::failure(event_type)));
        }
        // vLLM ends a response that it has aborted with `response.completed`.
        if let Some(status @ ("cancelled" | "failed")) = reply["status"].as_str() {
            let message = format!("the response's status is `{status}`");
            return Err(ReplyError::Aborted(EngineError::failure(&message)));
        }
        let delta = &event["delta"];
        let delta_text = [delta, &delta["text"], &delta["thinking"]]
            .into_iter()
            .find_map(Value::as_str);
        Ok(Frame {
            other_text: delta_text.unwrap_or_default().into(),
            has_other_output: event_type.ends_with(".delta") || event_type == "content_block_delta",
            usage: usage_in(reply),
            is_last: END_EVENTS.contains(&event_type),
            ..Frame::default()
        })
    }
}

impl Dialect for Opaque {
    fn decode(&self, frame: &[u8]) -> Result<Frame, ReplyError> {
        if frame == DONE {
            return Ok(Frame::end_marker());
        }
        Self::read_event(&parse_json(frame)?)
    }

    fn output_limit(&self, body: &Object) -> Option<u32> {
        likely_limit(body)
    }
}

/// Finds the token counts under any of the names that OpenAI, Anthropic and llama.cpp give them.
/// llama.cpp's `tokens_evaluated` and `tokens_predicted` are here for `UnknownDialect`.
pub(super) fn usage_in(reply: &Value) -> Usage {
    let first_count = |pointers: [&str; 3]| -> Option<u32> {
        pointers
            .iter()
            .find_map(|pointer| reply.pointer(pointer)?.as_u64()?.try_into().ok())
    };
    let prompt = first_count([
        "/usage/prompt_tokens",
        "/usage/input_tokens",
        "/tokens_evaluated",
    ]);
    let cached = first_count([
        "/usage/cache_read_input_tokens",
        "/usage/input_tokens_details/cached_tokens",
        "/timings/cache_n",
    ]);
    let output = first_count([
        "/usage/completion_tokens",
        "/usage/output_tokens",
        "/tokens_predicted",
    ]);
    // Anthropic's `input_tokens` leaves out the tokens that were read from the cache or written to
    // it, so they are added back.
    let left_out = ["cache_read_input_tokens", "cache_creation_input_tokens"]
        .iter()
        .filter_map(|name| u32::try_from(reply["usage"][name].as_u64()?).ok())
        .fold(0, u32::saturating_add);
    let is_embedding = reply["object"] == "list";
    Usage {
        prompt: prompt.map(|prompt| prompt.saturating_add(left_out)),
        cached,
        output: output.or(is_embedding.then_some(0)),
    }
}

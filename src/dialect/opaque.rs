//! Inference routes that usher forwards but never writes: embeddings, OpenAI's responses, Anthropic's messages.
//!
//! Only their counts and errors are read.

use serde_json::Value;

use super::{Dialect, Frame, ReplyError, Usage, no_error, parse, prompt};
use crate::json::Object;

const END_EVENTS: [&str; 3] = ["message_stop", "response.completed", "response.incomplete"];

pub struct Opaque;

impl Dialect for Opaque {
    fn decode(&self, frame: &[u8]) -> Result<Frame, ReplyError> {
        if frame == b"[DONE]" {
            return Ok(Frame {
                last: true,
                ..Frame::default()
            });
        }
        let event: Value = parse(frame)?;
        // The first event of messages, and the last of responses, wrap the reply so far.
        let reply = ["message", "response"]
            .iter()
            .map(|name| &event[name])
            .find(|v| v.is_object())
            .unwrap_or(&event);
        let error = reply.get("error").filter(|error| !error.is_null());
        no_error(
            error
                .or((event["type"] == "error").then_some(&event))
                .cloned(),
        )?;
        let count = |paths: [&str; 3]| {
            paths
                .iter()
                .find_map(|path| reply.pointer(path)?.as_u64()?.try_into().ok())
        };
        let prompt = count([
            "/usage/prompt_tokens",
            "/usage/input_tokens",
            "/tokens_evaluated",
        ]);
        // Anthropic's `input_tokens` leaves out what was cached.
        let cache_read = reply["usage"]["cache_read_input_tokens"]
            .as_u64()
            .and_then(|read| read.try_into().ok());
        let usage = Usage {
            prompt: prompt.map(|prompt: u32| prompt.saturating_add(cache_read.unwrap_or(0))),
            cached: count([
                "/usage/cache_read_input_tokens",
                "/usage/input_tokens_details/cached_tokens",
                "/timings/cache_n",
            ]),
            output: count([
                "/usage/completion_tokens",
                "/usage/output_tokens",
                "/tokens_predicted",
            ]),
        };
        let is_embedding = reply["object"] == "list";
        let usage = Usage {
            output: usage.output.or(is_embedding.then_some(0)),
            ..usage
        };
        let kind = event["type"].as_str().unwrap_or_default();
        let aside = kind.ends_with(".delta") || kind == "content_block_delta";
        Ok(Frame {
            aside,
            usage,
            last: END_EVENTS.contains(&kind),
            ..Frame::default()
        })
    }

    fn output_limit(&self, body: &Object) -> Option<u32> {
        prompt::output_limit(body)
    }
}

//! How to resume a stream of Anthropic's messages, while the answer is one block of text. llama.cpp
//! continues a last assistant message there, as Anthropic's own API does.

use serde_json::{Value, json};

use super::{
    CountShift, Obstacle, RequestFacts, ResumableApi, Splicer, TEST_PROMPT,
    conversation::{append_message, ends_with_model},
    options::{self, is_on, read_limit},
    seam::{replace, update_count},
    transcript::{Output, Transcript},
};
use crate::{
    dialect::{Dialect, FinishReason, Frame, ReplyError, error::parse_json, opaque::Opaque},
    json::Object,
    protocol::backend::Backend,
};

pub const PATH: &str = "/v1/messages";

pub struct MessagesApi;

impl Dialect for MessagesApi {
    fn decode(&self, data: &[u8]) -> Result<Frame, ReplyError> {
        let event: Value = parse_json(data)?;
        let mut frame = Opaque::read_event(&event)?;
        let output = std::mem::take(&mut frame.other_text);
        frame.has_other_output = false;
        match event["type"].as_str().unwrap_or_default() {
            "content_block_delta" => match event["delta"]["type"].as_str() {
                Some("text_delta") => frame.text = output,
                Some("thinking_delta") => frame.other_text = output,
                _ => {}
            },
            "content_block_start" => {
                frame.has_tool_call = event["content_block"]["type"] == "tool_use";
            }
            // llama.cpp closes its blocks only after the last token.
            "content_block_stop" | "message_delta" => frame.finish = Some(FinishReason::EndOfText),
            _ => {}
        }
        Ok(frame)
    }

    fn output_limit(&self, body: &Object) -> Option<u32> {
        body.peek("max_tokens")
    }
}

impl ResumableApi for MessagesApi {
    fn dialect(&self) -> &'static dyn Dialect {
        &Self
    }

    fn read_request(&self, body: &Object, _: Backend) -> Result<RequestFacts, Obstacle> {
        options::check(body)?;
        if ends_with_model(body, "messages")? {
            return Err(Obstacle::Option);
        }
        // Without a limit of the client's, the engine would apply its default twice.
        let output_limit = read_limit(body, "max_tokens")?.ok_or(Obstacle::Option)?;
        Ok(RequestFacts {
            output_limit: Some(output_limit),
            has_template: true,
            preceding_text: String::new(),
            has_stop_words: is_on(body, "stop_sequences"),
        })
    }

    fn make_test_request(&self, body: &mut Object) {
        body.set(
            "messages",
            json!([{"role": "user", "content": TEST_PROMPT}]),
        );
        body.remove("stop_sequences");
        body.set("temperature", 0);
        self.set_output_limit(body, 1);
    }

    fn append_output(&self, body: &mut Object, output: &Output) -> Result<(), Obstacle> {
        let message = json!({"role": "assistant", "content": output.text});
        append_message(body, "messages", &message)
    }

    fn set_output_limit(&self, body: &mut Object, limit: u32) {
        body.set("max_tokens", limit);
    }

    fn splicer(&self, _: &Object, transcript: &Transcript) -> Result<Box<dyn Splicer>, Obstacle> {
        transcript.check_is_open_text()?;
        Ok(Box::new(BlockSplicer { index_shift: None }))
    }
}

/// Rewrites the events of a message whose first block, a text, is open at the client.
struct BlockSplicer {
    /// What is added to the index of each block, once it is known whether the continuation's first
    /// block goes on with that text.
    index_shift: Option<u32>,
}

impl Splicer for BlockSplicer {
    fn splice(&mut self, mut event: Value, frame: &Frame, shift: CountShift) -> Vec<Value> {
        let mut events = Vec::new();
        let is_text = event["delta"]["type"] == "text_delta";
        if event["type"] == "message_start" || (is_text && frame.text.is_empty()) {
            return events;
        }
        if self.index_shift.is_none() && event["type"] != "ping" {
            if event["content_block"]["type"] == "text" {
                self.index_shift = Some(0);
                return events;
            }
            // The text was complete, so the continuation has no block whose end would close it.
            self.index_shift = Some(1);
            events.push(json!({"type": "content_block_stop", "index": 0}));
        }
        let index_shift = self.index_shift.unwrap_or(0);
        update_count(&mut event, "/index", |index| {
            index.saturating_add(index_shift)
        });
        replace(&mut event, "/delta/text", frame.text.as_str());
        update_count(&mut event, "/usage/output_tokens", |count| {
            shift.output(count)
        });
        events.push(event);
        events
    }
}

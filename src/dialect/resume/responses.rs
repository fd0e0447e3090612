//! How to resume a stream of OpenAI's Responses API, while the answer is one message. vLLM
//! continues a last input message whose status is `in_progress`.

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

const TEXT_DELTA: &str = "response.output_text.delta";

pub struct ResponsesApi;

impl Dialect for ResponsesApi {
    fn decode(&self, data: &[u8]) -> Result<Frame, ReplyError> {
        let event: Value = parse_json(data)?;
        let mut frame = Opaque::read_event(&event)?;
        let output = std::mem::take(&mut frame.other_text);
        frame.has_other_output = false;
        match event["type"].as_str().unwrap_or_default() {
            TEXT_DELTA => frame.text = output,
            "response.reasoning_text.delta" => frame.other_text = output,
            "response.output_item.added" => {
                let kind = &event["item"]["type"];
                frame.has_tool_call = kind != "message" && kind != "reasoning";
            }
            "response.output_text.done" => frame.finish = Some(FinishReason::EndOfText),
            _ => {}
        }
        Ok(frame)
    }

    fn output_limit(&self, body: &Object) -> Option<u32> {
        body.peek("max_output_tokens")
    }
}

impl ResumableApi for ResponsesApi {
    fn dialect(&self) -> &'static dyn Dialect {
        &Self
    }

    fn read_request(&self, body: &Object, _: Backend) -> Result<RequestFacts, Obstacle> {
        options::check(body)?;
        let is_text = body
            .raw("input")
            .is_some_and(|input| input.starts_with(b"\""));
        let included: Vec<String> = body.peek("include").unwrap_or_default();
        if (!is_text && ends_with_model(body, "input")?)
            || included.iter().any(|name| name.ends_with("logprobs"))
            || body.peek("truncation") == Some("auto")
        {
            return Err(Obstacle::Option);
        }
        Ok(RequestFacts {
            output_limit: read_limit(body, "max_output_tokens")?,
            has_template: true,
            preceding_text: String::new(),
            has_stop_words: is_on(body, "stop"),
        })
    }

    fn make_test_request(&self, body: &mut Object) {
        body.set("input", TEST_PROMPT);
        body.set("temperature", 0);
        body.set("store", false);
        self.set_output_limit(body, 1);
    }

    fn append_output(&self, body: &mut Object, output: &Output) -> Result<(), Obstacle> {
        // An input that is a text stands for one message of the user's.
        if let Some(text) = body.peek::<String>("input") {
            body.set("input", json!([{"role": "user", "content": text}]));
        }
        let message = message_item("msg_resumed".into(), "in_progress", &output.text);
        append_message(body, "input", &message)
    }

    fn set_output_limit(&self, body: &mut Object, limit: u32) {
        body.set("max_output_tokens", limit);
    }

    fn splicer(&self, _: &Object, transcript: &Transcript) -> Result<Box<dyn Splicer>, Obstacle> {
        transcript.check_is_open_text()?;
        let find = |pointer| {
            let mut opening = transcript.opening_events();
            let found = opening.find_map(|mut event| event.pointer_mut(pointer).map(Value::take));
            found.ok_or(Obstacle::Unreadable)
        };
        Ok(Box::new(ItemSplicer {
            first_response: find("/response")?,
            message_id: find("/item/id")?,
            text: transcript.output.text.clone(),
            events: transcript.events,
            message: MessageState::Undecided,
        }))
    }
}

fn text_part(text: &str) -> Value {
    json!({"type": "output_text", "text": text, "annotations": []})
}

fn message_item(id: Value, status: &str, text: &str) -> Value {
    json!({
        "id": id,
        "type": "message",
        "role": "assistant",
        "status": status,
        "content": [text_part(text)],
    })
}

/// Rewrites the events of a response whose first item, a message, is open at the client.
struct ItemSplicer {
    /// The response as the client's first event described it.
    first_response: Value,
    message_id: Value,
    /// All the message's text so far, which the closing events repeat.
    text: String,
    /// The number of events that the client has got.
    events: u32,
    message: MessageState,
}

/// What the continuation makes of the open message.
#[derive(Clone, Copy, PartialEq, Eq)]
enum MessageState {
    Undecided,
    /// The continuation's first item is the rest of the message.
    Continued,
    /// The message was complete. usher has closed it, and the continuation's items follow it.
    Closed,
}

impl ItemSplicer {
    /// Writes the events with which an engine would have closed the message.
    fn close_message(&self) -> Vec<Value> {
        let (id, text) = (&self.message_id, &self.text);
        vec![
            json!({
                "type": "response.output_text.done", "sequence_number": 0, "item_id": id,
                "output_index": 0, "content_index": 0, "text": text, "logprobs": [],
            }),
            json!({
                "type": "response.content_part.done", "sequence_number": 0, "item_id": id,
                "output_index": 0, "content_index": 0, "part": text_part(text),
            }),
            json!({
                "type": "response.output_item.done", "sequence_number": 0, "output_index": 0,
                "item": message_item(id.clone(), "completed", text),
            }),
        ]
    }

    /// Rewrites an event about the rest of the message. Returns `false` if it is to be dropped.
    fn rewrite_message_event(&mut self, event: &mut Value, frame: &Frame) -> bool {
        let kind = event["type"].as_str().unwrap_or_default();
        if kind.ends_with(".added") || (kind == TEXT_DELTA && frame.text.is_empty()) {
            return false;
        }
        self.text.push_str(&frame.text);
        replace(event, "/delta", frame.text.as_str());
        for pointer in ["/item_id", "/item/id"] {
            replace(event, pointer, self.message_id.clone());
        }
        for pointer in ["/text", "/part/text", "/item/content/0/text"] {
            if let Some(text) = event.pointer_mut(pointer) {
                *text = self.text.as_str().into();
            }
        }
        true
    }

    /// Rewrites the whole response, as the last event has it.
    fn rewrite_response(&self, response: &mut Value, shift: CountShift) {
        for pointer in ["/id", "/created_at", "/max_output_tokens"] {
            let first = self.first_response.pointer(pointer).cloned();
            replace(response, pointer, first.unwrap_or_default());
        }
        if let Some(Value::Array(items)) = response.get_mut("output") {
            match items.first_mut().filter(|item| item["type"] == "message") {
                Some(message) => {
                    replace(message, "/id", self.message_id.clone());
                    replace(message, "/content", json!([text_part(&self.text)]));
                }
                None => {
                    items.insert(
                        0,
                        message_item(self.message_id.clone(), "completed", &self.text),
                    );
                }
            }
        }
        let prompt = update_count(response, "/usage/input_tokens", |count| shift.prompt(count));
        let output = update_count(response, "/usage/output_tokens", |count| {
            shift.output(count)
        });
        if let (Some(prompt), Some(output)) = (prompt, output) {
            replace(
                response,
                "/usage/total_tokens",
                prompt.saturating_add(output),
            );
            let pointer = "/usage/input_tokens_details/cached_tokens";
            update_count(response, pointer, |cached| cached.min(prompt));
        }
    }
}

impl Splicer for ItemSplicer {
    fn splice(&mut self, mut event: Value, frame: &Frame, shift: CountShift) -> Vec<Value> {
        let mut events = Vec::new();
        if event["type"] == "response.created" || event["type"] == "response.in_progress" {
            return events;
        }
        if self.message == MessageState::Undecided {
            if event["item"]["type"] == "message" {
                self.message = MessageState::Continued;
            } else {
                self.message = MessageState::Closed;
                events = self.close_message();
            }
        }
        if self.message == MessageState::Closed {
            update_count(&mut event, "/output_index", |index| index.saturating_add(1));
        } else if event["output_index"] == 0 && !self.rewrite_message_event(&mut event, frame) {
            return events;
        }
        if let Some(response) = event.get_mut("response") {
            self.rewrite_response(response, shift);
        }
        events.push(event);
        for event in &mut events {
            replace(event, "/sequence_number", self.events);
            self.events = self.events.saturating_add(1);
        }
        events
    }
}

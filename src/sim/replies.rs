//! The bodies and the server-sent events of the simulated engine's replies, in each API.
//!
//! They are written by hand and not through `crate::dialect`, which parses them in usher. With
//! shared code, a mistake in that module could cancel itself out in the tests.

use std::ops::Range;

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use http::StatusCode;
use serde_json::{Value, json};

pub const LOADING_MESSAGE: &str = "Loading model";
pub const SIMULATED_FAILURE_MESSAGE: &str = "a simulated failure";

/// The last event of a stream in OpenAI's API.
const DONE_EVENT: &str = "data: [DONE]\n\n";

/// The output tokens, repeated as often as needed. Some have characters of two, three and four
/// bytes, to catch a client that decodes half of a character.
const WORDS: [&str; 12] = [
    " the",
    " pool",
    " of",
    " workers",
    " hums",
    " along",
    " café",
    " while",
    " 日本語",
    " tokens",
    " flow",
    " 🙂",
];

/// The API in which a request was made.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Api {
    /// Hugging Face's Text Generation Inference.
    Tgi,
    /// OpenAI's `/v1/completions`.
    Completions,
    /// OpenAI's `/v1/chat/completions`.
    Chat,
}

impl Api {
    /// Returns the status with which this API refuses a malformed request.
    pub fn invalid_request_status(self) -> StatusCode {
        match self {
            Self::Tgi => StatusCode::UNPROCESSABLE_ENTITY,
            Self::Completions | Self::Chat => StatusCode::BAD_REQUEST,
        }
    }

    /// Returns an error in this API's format.
    pub fn error_response(self, status: StatusCode, message: &str) -> Response {
        (status, Json(self.error_body(message))).into_response()
    }

    fn error_body(self, message: &str) -> Value {
        match self {
            Self::Tgi => json!({"error": message, "error_type": "generation"}),
            Self::Completions | Self::Chat => {
                json!({"error": {"message": message, "type": "server_error"}})
            }
        }
    }
}

/// The tokens of one request.
#[derive(Debug, Clone, Copy)]
pub struct TokenCounts {
    pub prompt: u32,
    /// The part of `prompt` that was found in the prefix cache.
    pub cached: u32,
    pub output: u32,
}

/// Formats the reply to one request.
pub struct ReplyFormat {
    pub api: Api,
    /// The engine's id for the request.
    pub id: u64,
    pub model: String,
    /// Whether the request set TGI's `details` or OpenAI's `include_usage`.
    pub wants_counts: bool,
    /// The position in the usual text at which this reply starts. It is 0 unless a chat continues an
    /// answer.
    pub first_position: u32,
}

/// Whether a JSON object is one event of a stream, or a whole reply.
#[derive(Clone, Copy, PartialEq)]
enum Delivery {
    Streamed,
    Whole,
}

impl ReplyFormat {
    /// Returns the event that opens a chat stream, long before its first token. It has a role and
    /// no text. The other APIs have no such event.
    pub fn opening_event(&self) -> Option<String> {
        if self.api != Api::Chat {
            return None;
        }
        let choices = json!([{
            "index": 0,
            "delta": {"role": "assistant", "content": ""},
            "finish_reason": null,
        }]);
        Some(event(&self.openai_object(Delivery::Streamed, choices)))
    }

    /// Returns the event for the output tokens at these positions. With `final_counts` they are the
    /// last tokens, and the result also has whatever closes the stream.
    pub fn token_events(&self, tokens: Range<u32>, final_counts: Option<TokenCounts>) -> String {
        if self.api == Api::Tgi {
            return self.tgi_event(tokens, final_counts);
        }
        let finish_reason = final_counts.map(|_| "length");
        let choices =
            self.openai_choices(Delivery::Streamed, self.output_text(tokens), finish_reason);
        let mut events = event(&self.openai_object(Delivery::Streamed, choices));
        if let Some(counts) = final_counts {
            if self.wants_counts {
                let mut usage_event = self.openai_object(Delivery::Streamed, json!([]));
                usage_event["usage"] = openai_usage(counts);
                events += &event(&usage_event);
            }
            events += DONE_EVENT;
        }
        events
    }

    /// Returns an error event, and whatever closes the stream after it.
    pub fn error_event(&self) -> String {
        let mut events = event(&self.api.error_body(SIMULATED_FAILURE_MESSAGE));
        if self.api != Api::Tgi {
            events += DONE_EVENT;
        }
        events
    }

    /// Returns the body of a reply that is not streamed.
    pub fn whole_body(&self, counts: TokenCounts) -> Value {
        let text = self.output_text(0..counts.output);
        if self.api == Api::Tgi {
            let details = self.tgi_details(Delivery::Whole, counts);
            return json!({"generated_text": text, "details": details});
        }
        let choices = self.openai_choices(Delivery::Whole, text, Some("length"));
        let mut body = self.openai_object(Delivery::Whole, choices);
        body["usage"] = openai_usage(counts);
        body
    }

    /// Returns one event of a TGI stream. The last event repeats the whole text.
    fn tgi_event(&self, tokens: Range<u32>, final_counts: Option<TokenCounts>) -> String {
        let whole_text = final_counts.map(|counts| self.output_text(0..counts.output));
        let details = final_counts.and_then(|counts| self.tgi_details(Delivery::Streamed, counts));
        event(&json!({
            "index": tokens.end,
            "token": {
                "id": tokens.start,
                "text": self.output_text(tokens.clone()),
                "logprob": -0.5,
                "special": false,
            },
            "generated_text": whole_text,
            "details": details,
        }))
    }

    /// Returns TGI's `details` object, if the request asked for it.
    fn tgi_details(&self, delivery: Delivery, counts: TokenCounts) -> Option<Value> {
        if !self.wants_counts {
            return None;
        }
        let mut details =
            json!({"finish_reason": "length", "generated_tokens": counts.output, "seed": null});
        match delivery {
            Delivery::Streamed => details["input_length"] = counts.prompt.into(),
            Delivery::Whole => {
                details["prefill"] = json!([]);
                details["tokens"] = json!([]);
            }
        }
        Some(details)
    }

    /// Returns OpenAI's `choices` array, with one choice that holds `text`.
    fn openai_choices(
        &self,
        delivery: Delivery,
        text: String,
        finish_reason: Option<&str>,
    ) -> Value {
        let mut choice = json!({"index": 0, "finish_reason": finish_reason});
        if self.api == Api::Chat {
            let field = match delivery {
                Delivery::Streamed => "delta",
                Delivery::Whole => "message",
            };
            choice[field] = json!({"role": "assistant", "content": text});
        } else {
            choice["text"] = text.into();
        }
        Value::Array(vec![choice])
    }

    /// Returns the text of the output tokens at these positions. Every answer has the same text.
    fn output_text(&self, positions: Range<u32>) -> String {
        let first = self.first_position as usize;
        positions
            .map(|position| WORDS[(first + position as usize) % WORDS.len()])
            .collect()
    }

    /// Wraps `choices` in the outer object of an OpenAI reply or event.
    fn openai_object(&self, delivery: Delivery, choices: Value) -> Value {
        let kind = match self.api {
            Api::Chat if delivery == Delivery::Streamed => "chat.completion.chunk",
            Api::Chat => "chat.completion",
            _ => "text_completion",
        };
        let mut object = json!({
            "id": format!("sim-{}", self.id),
            "object": kind,
            "created": 0,
            "model": self.model,
        });
        object["choices"] = choices;
        object
    }
}

fn openai_usage(counts: TokenCounts) -> Value {
    json!({
        "prompt_tokens": counts.prompt,
        "completion_tokens": counts.output,
        "total_tokens": counts.prompt + counts.output,
        "prompt_tokens_details": {"cached_tokens": counts.cached},
    })
}

/// Frames JSON as a server-sent event.
fn event(data: &Value) -> String {
    format!("data: {data}\n\n")
}

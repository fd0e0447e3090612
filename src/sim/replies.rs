//! What the simulated engine writes, in each API.

use std::ops::Range;

use serde_json::{Value, json};

/// Some are two, three and four bytes a character, to catch a reader that decodes half of one.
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

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Api {
    Tgi,
    Completions,
    Chat,
}

#[derive(Debug, Clone, Copy)]
pub struct Counts {
    pub prompt: u32,
    pub cached: u32,
    pub output: u32,
}

pub struct Replies {
    pub api: Api,
    pub id: u64,
    pub model: String,
    /// TGI's `details`, or OpenAI's `include_usage`.
    pub with_counts: bool,
}

fn text(tokens: Range<u32>) -> String {
    tokens
        .map(|index| WORDS[index as usize % WORDS.len()])
        .collect()
}

fn event(data: &Value) -> String {
    format!("data: {data}\n\n")
}

impl Api {
    pub fn error(self, message: &str) -> Value {
        match self {
            Self::Tgi => json!({"error": message, "error_type": "generation"}),
            Self::Completions | Self::Chat => {
                json!({"error": {"message": message, "type": "server_error"}})
            }
        }
    }
}

impl Replies {
    /// Chat opens with a role and no text, long before its first token.
    pub fn opening(&self) -> Option<String> {
        let role = json!([{"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": null}]);
        (self.api == Api::Chat).then(|| event(&self.envelope(true, role)))
    }

    /// The event for these tokens, and with `end` all that closes the stream.
    pub fn events(&self, tokens: Range<u32>, end: Option<Counts>) -> String {
        if self.api == Api::Tgi {
            let token = json!({"id": tokens.start, "text": text(tokens.clone()), "logprob": -0.5, "special": false});
            let (whole, details) = (
                end.map(|end| text(0..end.output)),
                end.and_then(|end| self.details(end, true)),
            );
            return event(
                &json!({"index": tokens.end, "token": token, "generated_text": whole, "details": details}),
            );
        }
        let mut events =
            event(&self.envelope(true, self.choices("delta", text(tokens), end.is_some())));
        if let Some(end) = end {
            if self.with_counts {
                events += &event(&with_usage(self.envelope(true, json!([])), end));
            }
            events += "data: [DONE]\n\n";
        }
        events
    }

    pub fn error_event(&self) -> String {
        let done = if self.api == Api::Tgi {
            ""
        } else {
            "data: [DONE]\n\n"
        };
        event(&self.api.error("a simulated failure")) + done
    }

    pub fn whole(&self, end: Counts) -> Value {
        match self.api {
            Api::Tgi => {
                json!({"generated_text": text(0..end.output), "details": self.details(end, false)})
            }
            _ => with_usage(
                self.envelope(false, self.choices("message", text(0..end.output), true)),
                end,
            ),
        }
    }

    fn details(&self, end: Counts, streamed: bool) -> Option<Value> {
        let mut details =
            json!({"finish_reason": "length", "generated_tokens": end.output, "seed": null});
        if streamed {
            details["input_length"] = end.prompt.into();
        } else {
            (details["prefill"], details["tokens"]) = (json!([]), json!([]));
        }
        self.with_counts.then_some(details)
    }

    fn choices(&self, chat_field: &str, text: String, is_last: bool) -> Value {
        let mut choice = json!({"index": 0, "finish_reason": is_last.then_some("length")});
        match self.api {
            Api::Chat => choice[chat_field] = json!({"role": "assistant", "content": text}),
            _ => choice["text"] = text.into(),
        }
        Value::Array(vec![choice])
    }

    fn envelope(&self, streamed: bool, choices: Value) -> Value {
        let object = match self.api {
            Api::Chat if streamed => "chat.completion.chunk",
            Api::Chat => "chat.completion",
            _ => "text_completion",
        };
        let mut envelope = json!({"id": format!("sim-{}", self.id), "object": object, "created": 0, "model": self.model});
        envelope["choices"] = choices;
        envelope
    }
}

fn with_usage(
    mut reply: Value,
    Counts {
        prompt,
        cached,
        output,
    }: Counts,
) -> Value {
    reply["usage"] = json!({
        "prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output,
        "prompt_tokens_details": {"cached_tokens": cached},
    });
    reply
}

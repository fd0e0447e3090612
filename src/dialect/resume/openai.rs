//! How to resume the streams of OpenAI's chats and completions.

use serde_json::{Value, json};

use super::{
    CountShift, Obstacle, RequestFacts, ResumableApi, Splicer, TEST_PROMPT,
    conversation::{append_message, ends_with_model},
    options::{self, is_on, read_limit},
    plan::end_of_prompt,
    seam::{replace, update_count},
    transcript::{Output, Transcript},
};
use crate::{
    dialect::{Dialect, Frame, openai},
    json::Object,
    protocol::backend::Backend,
};

/// The names of the limit on output tokens, in order of precedence. The first is llama.cpp's.
const LIMIT_FIELDS: [&str; 3] = ["n_predict", "max_completion_tokens", "max_tokens"];
/// The limit that vLLM and SGLang give a completion that has none.
const DEFAULT_COMPLETION_LIMIT: u32 = 16;

pub struct ChatApi;
pub struct CompletionsApi;

impl ResumableApi for ChatApi {
    fn dialect(&self) -> &'static dyn Dialect {
        &openai::Chat
    }

    fn read_request(&self, body: &Object, backend: Backend) -> Result<RequestFacts, Obstacle> {
        options::check(body)?;
        let is_prefilled = continues_last_message(body);
        let omits_answer_cue = body.peek("add_generation_prompt") == Some(false);
        // Each engine makes something else of these requests.
        if ends_with_model(body, "messages")? != is_prefilled || (omits_answer_cue && !is_prefilled)
        {
            return Err(Obstacle::Option);
        }
        let mut prefill = String::new();
        if is_prefilled {
            edit_prefill(body, |content| prefill = std::mem::take(content))?;
        }
        Ok(RequestFacts {
            output_limit: output_limit(body, backend)?,
            has_template: true,
            preceding_text: prefill,
            has_stop_words: is_on(body, "stop"),
        })
    }

    fn make_test_request(&self, body: &mut Object) {
        body.set(
            "messages",
            json!([{"role": "user", "content": TEST_PROMPT}]),
        );
        body.remove("continue_final_message");
        body.remove("add_generation_prompt");
        ask_for_one_token(body);
    }

    fn append_output(&self, body: &mut Object, output: &Output) -> Result<(), Obstacle> {
        if continues_last_message(body) {
            let messages = edit_prefill(body, |content| content.push_str(&output.text))?;
            body.set("messages", messages);
        } else {
            append_message(body, "messages", &assistant_message(output))?;
        }
        body.set("continue_final_message", true);
        body.set("add_generation_prompt", false);
        Ok(())
    }

    fn set_output_limit(&self, body: &mut Object, limit: u32) {
        set_output_limit(body, limit);
    }

    fn splicer(&self, _: &Object, transcript: &Transcript) -> Result<Box<dyn Splicer>, Obstacle> {
        Ok(Box::new(ChunkSplicer::new(transcript)))
    }
}

impl ResumableApi for CompletionsApi {
    fn dialect(&self) -> &'static dyn Dialect {
        &openai::Completions::OPENAI
    }

    fn read_request(&self, body: &Object, backend: Backend) -> Result<RequestFacts, Obstacle> {
        options::check(body)?;
        // Text cannot be appended to a prompt of token ids.
        let prompt: String = body.peek("prompt").ok_or(Obstacle::Option)?;
        let output_limit = match backend {
            Backend::LlamaCpp => output_limit(body, backend)?,
            _ => read_limit(body, "max_tokens")?.or(Some(DEFAULT_COMPLETION_LIMIT)),
        };
        Ok(RequestFacts {
            output_limit,
            has_template: false,
            preceding_text: end_of_prompt(&prompt),
            has_stop_words: is_on(body, "stop"),
        })
    }

    fn make_test_request(&self, body: &mut Object) {
        body.set("prompt", TEST_PROMPT);
        ask_for_one_token(body);
    }

    fn append_output(&self, body: &mut Object, output: &Output) -> Result<(), Obstacle> {
        let prompt: String = body.peek("prompt").ok_or(Obstacle::Option)?;
        body.set("prompt", prompt + &output.text);
        Ok(())
    }

    fn set_output_limit(&self, body: &mut Object, limit: u32) {
        set_output_limit(body, limit);
    }

    fn splicer(&self, _: &Object, transcript: &Transcript) -> Result<Box<dyn Splicer>, Obstacle> {
        Ok(Box::new(ChunkSplicer::new(transcript)))
    }
}

fn continues_last_message(body: &Object) -> bool {
    is_on(body, "continue_final_message")
}

/// Returns a chat's messages, after `edit` has had the start of the answer that the client supplied.
fn edit_prefill(body: &Object, edit: impl FnOnce(&mut String)) -> Result<Vec<Value>, Obstacle> {
    let mut messages: Vec<Value> = body.peek("messages").ok_or(Obstacle::Option)?;
    let content = messages.last_mut().and_then(|last| last.get_mut("content"));
    let Some(Value::String(content)) = content else {
        return Err(Obstacle::Option);
    };
    edit(content);
    Ok(messages)
}

fn assistant_message(output: &Output) -> Value {
    if output.reasoning.is_empty() {
        return json!({"role": "assistant", "content": output.text});
    }
    // A template writes the line breaks around the reasoning's tags itself.
    let mut reasoning = output.reasoning.trim_start_matches('\n');
    if !output.is_in_reasoning() {
        reasoning = reasoning.trim_end_matches('\n');
    }
    // The first name for the reasoning is vLLM's, and the second is llama.cpp's.
    json!({
        "role": "assistant",
        "content": output.text.trim_start_matches('\n'),
        "reasoning": reasoning,
        "reasoning_content": reasoning,
    })
}

fn output_limit(body: &Object, backend: Backend) -> Result<Option<u32>, Obstacle> {
    let is_heeded = |name: &str| name != "n_predict" || backend == Backend::LlamaCpp;
    let mut names = LIMIT_FIELDS.into_iter();
    match names.find(|name| is_heeded(name) && body.has(name)) {
        Some(name) => read_limit(body, name),
        None => Ok(None),
    }
}

fn set_output_limit(body: &mut Object, limit: u32) {
    for name in LIMIT_FIELDS {
        if body.has(name) || name == "max_tokens" {
            body.set(name, limit);
        }
    }
}

fn ask_for_one_token(body: &mut Object) {
    set_output_limit(body, 1);
    body.set("temperature", 0);
    body.set("stream_options", json!({"include_usage": true}));
}

/// Rewrites the events of a chat or a completion, which OpenAI calls chunks.
struct ChunkSplicer {
    /// The first event that the client got, or `null` if it has got none.
    first_event: Value,
    /// Whether the client has got the event that says why the output ended.
    has_finish: bool,
    has_final_usage: bool,
    /// The events that had reasoning, which stand for its tokens.
    reasoning_events: u32,
}

impl ChunkSplicer {
    fn new(transcript: &Transcript) -> Self {
        Self {
            first_event: transcript.opening_events().next().unwrap_or_default(),
            has_finish: transcript.finish.is_some(),
            has_final_usage: transcript.has_final_usage,
            reasoning_events: transcript.reasoning_events,
        }
    }

    fn correct_usage(&self, event: &mut Value, shift: CountShift) {
        let prompt = update_count(event, "/usage/prompt_tokens", |count| shift.prompt(count));
        let output = update_count(event, "/usage/completion_tokens", |count| {
            shift.output(count)
        });
        if let (Some(prompt), Some(output)) = (prompt, output) {
            replace(event, "/usage/total_tokens", prompt.saturating_add(output));
            for name in ["cached_tokens", "created_cache_tokens"] {
                let pointer = format!("/usage/prompt_tokens_details/{name}");
                update_count(event, &pointer, |cached| cached.min(prompt));
            }
            let pointer = "/usage/completion_tokens_details/reasoning_tokens";
            update_count(event, pointer, |count| {
                count.saturating_add(self.reasoning_events)
            });
        }
    }
}

impl Splicer for ChunkSplicer {
    fn splice(&mut self, mut event: Value, frame: &Frame, shift: CountShift) -> Vec<Value> {
        let has_started = !self.first_event.is_null();
        let is_new = if event["choices"][0].is_null() {
            !self.has_final_usage
        } else {
            let has_output =
                !frame.text.is_empty() || !frame.other_text.is_empty() || frame.has_tool_call;
            !self.has_finish && (has_output || frame.finish.is_some() || !has_started)
        };
        if !is_new {
            return Vec::new();
        }

        replace(&mut event, "/choices/0/text", frame.text.as_str());
        replace(&mut event, "/choices/0/delta/content", frame.text.as_str());
        for pointer in [
            "/choices/0/delta/reasoning",
            "/choices/0/delta/reasoning_content",
        ] {
            replace(&mut event, pointer, frame.other_text.as_str());
        }
        if has_started {
            replace(&mut event, "/id", self.first_event["id"].clone());
            replace(&mut event, "/created", self.first_event["created"].clone());
            if let Some(Value::Object(delta)) = event.pointer_mut("/choices/0/delta") {
                delta.shift_remove("role");
            }
        }
        self.correct_usage(&mut event, shift);
        correct_timings(&mut event, frame, shift);
        vec![event]
    }
}

/// Corrects llama.cpp's own counts, in which `prompt_n` leaves out the cached tokens.
fn correct_timings(event: &mut Value, frame: &Frame, shift: CountShift) {
    update_count(event, "/timings/predicted_n", |count| shift.output(count));
    if let Some(counted) = frame.usage.prompt {
        let prompt = shift.prompt(counted);
        let cached = update_count(event, "/timings/cache_n", |cached| cached.min(prompt));
        replace(event, "/timings/prompt_n", prompt - cached.unwrap_or(0));
    }
}

//! How to write requests for OpenAI's completions and chat APIs (two *dialects*), and how to read
//! their replies, as vLLM, SGLang, llama.cpp and Ollama serve them.

use std::borrow::Cow;

use serde::{Deserialize, Deserializer, de::IgnoredAny};
use serde_json::{Value, json};

use super::{
    Dialect, GenerationRequest, Generator,
    engine_error::EngineError,
    error::{ReplyError, check_error_field, parse_json},
    fields::{Fields, SamplingNames},
    frame::{DONE, FinishReason, Frame, TokenCount, Usage},
    options::Feature::{self, *},
};
use crate::json::Object;

pub(super) const CHAT_PATH: &str = "/v1/chat/completions";
pub(super) const COMPLETIONS_PATH: &str = "/v1/completions";

/// The dialect of `/v1/completions`. Engines differ in the features that they support there.
pub struct Completions {
    features: &'static [Feature],
    has_top_k: bool,
}

/// The dialect of `/v1/chat/completions`.
pub struct Chat;

impl Completions {
    /// The API as most engines serve it.
    pub const OPENAI: Self = Self {
        features: &[
            Seed,
            RepetitionPenalty,
            FrequencyPenalty,
            Stop,
            IgnoreEos,
            BestOf,
            StreamedSearch,
        ],
        has_top_k: true,
    };
    /// The API as current vLLM serves it: `best_of` is ignored, and `n` sets the width of a beam
    /// search.
    pub const VLLM: Self = Self {
        features: &[
            Seed,
            RepetitionPenalty,
            FrequencyPenalty,
            Stop,
            IgnoreEos,
            BeamSearch,
        ],
        has_top_k: true,
    };
    /// The API as Ollama serves it, which silently ignores every extension.
    pub const OLLAMA: Self = Self {
        features: &[Seed, FrequencyPenalty, Stop],
        has_top_k: false,
    };
}

impl Generator for Completions {
    fn path(&self, _stream: bool, _model: Option<&str>) -> Cow<'static, str> {
        COMPLETIONS_PATH.into()
    }

    fn encode(&self, request: &GenerationRequest, model: Option<&str>) -> Fields {
        let options = &request.options;
        let candidates_field = if options.beam_search { "n" } else { "best_of" };
        common_fields(request, model)
            .with("prompt", request.prompt.as_str())
            .with(candidates_field, options.best_of)
            .with_flag("use_beam_search", options.beam_search)
    }

    fn features(&self) -> &'static [Feature] {
        self.features
    }

    fn has_top_k(&self) -> bool {
        self.has_top_k
    }

    fn recognizes_body(&self, body: &Object) -> bool {
        // oobabooga's bodies have `prompt` too, but call the output limit `max_new_tokens`.
        body.has("prompt")
            && !body.has("max_new_tokens")
            && (body.has("max_tokens") || body.has("model"))
    }
}

impl Generator for Chat {
    fn path(&self, _stream: bool, _model: Option<&str>) -> Cow<'static, str> {
        CHAT_PATH.into()
    }

    fn encode(&self, request: &GenerationRequest, model: Option<&str>) -> Fields {
        let earlier = request
            .history
            .iter()
            .flat_map(|(prompt, reply)| [("user", prompt), ("assistant", reply)]);
        let messages = earlier
            .chain([("user", &request.prompt)])
            .map(|(role, text)| json!({"role": role, "content": text}));
        common_fields(request, model).with("messages", messages.collect::<Value>())
    }

    fn features(&self) -> &'static [Feature] {
        &[Seed, RepetitionPenalty, FrequencyPenalty, Stop, IgnoreEos]
    }

    fn is_chat(&self) -> bool {
        true
    }

    fn recognizes_body(&self, body: &Object) -> bool {
        body.has("messages")
    }
}

impl Dialect for Completions {
    fn decode(&self, frame: &[u8]) -> Result<Frame, ReplyError> {
        decode(frame)
    }

    fn output_limit(&self, body: &Object) -> Option<u32> {
        body.peek("max_tokens")
    }
}

impl Dialect for Chat {
    fn decode(&self, frame: &[u8]) -> Result<Frame, ReplyError> {
        decode(frame)
    }

    fn output_limit(&self, body: &Object) -> Option<u32> {
        body.peek("max_completion_tokens")
            .or_else(|| body.peek("max_tokens"))
    }
}

/// Writes the fields that both APIs have.
fn common_fields(request: &GenerationRequest, model: Option<&str>) -> Fields {
    Fields::default()
        .with("model", model)
        .with("max_tokens", request.max_tokens)
        .with("stream", request.stream)
        // vLLM refuses `stream_options` on a request that does not stream.
        .with(
            "stream_options",
            request.stream.then(|| json!({"include_usage": true})),
        )
        .with_sampling(&request.options, SamplingNames::COMMON)
}

/// One frame (piece) of a streamed reply, or a plain (not streamed) reply, of either API.
#[derive(Deserialize)]
struct Reply {
    choices: Option<Vec<Choice>>,
    usage: Option<Counts>,
    /// llama.cpp's speeds and token counts.
    timings: Option<Value>,
    error: Option<Value>,
    /// The message of an error from SGLang.
    message: Option<IgnoredAny>,
}

/// One of a reply's completions. The completions API sets `text`, and the chat API sets `delta`,
/// which a plain reply calls `message`.
#[derive(Deserialize)]
struct Choice {
    index: Option<u32>,
    text: Option<String>,
    #[serde(alias = "message")]
    delta: Option<Message>,
    finish_reason: Option<String>,
    /// The stop word (a string) or stop token (a number) that matched. vLLM sends this.
    stop_reason: Option<Value>,
}

#[derive(Default, Deserialize)]
struct Message {
    content: Option<String>,
    reasoning: Option<String>,
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<IgnoredAny>>,
}

impl Message {
    fn has_reasoning(&self) -> bool {
        let has_text = |text: &Option<String>| text.as_ref().is_some_and(|text| !text.is_empty());
        has_text(&self.reasoning) || has_text(&self.reasoning_content)
    }

    fn has_tool_call(&self) -> bool {
        let calls = self.tool_calls.as_ref();
        calls.is_some_and(|calls| !calls.is_empty())
    }
}

/// The token counts in a reply's `usage` object.
#[derive(Deserialize)]
pub(super) struct Counts {
    #[serde(default, deserialize_with = "count_if_valid")]
    prompt_tokens: Option<u32>,
    #[serde(default, deserialize_with = "count_if_valid")]
    completion_tokens: Option<u32>,
    prompt_tokens_details: Option<PromptDetails>,
}

#[derive(Deserialize)]
struct PromptDetails {
    #[serde(default, deserialize_with = "count_if_valid")]
    cached_tokens: Option<u32>,
}

/// Reads a count such as -1 as missing. The reply's text is then still read, for an estimate.
fn count_if_valid<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u32>, D::Error> {
    let value = Value::deserialize(deserializer)?;
    Ok(value.as_u64().and_then(|count| count.try_into().ok()))
}

impl From<Counts> for Usage {
    fn from(counts: Counts) -> Self {
        let cached = counts
            .prompt_tokens_details
            .and_then(|details| details.cached_tokens);
        Self {
            prompt: counts.prompt_tokens,
            cached,
            output: counts.completion_tokens,
        }
    }
}

/// Reads the token counts in llama.cpp's `timings`, where `prompt_n` leaves out the cached tokens.
fn usage_in_timings(timings: &Value) -> Option<Usage> {
    let count = |name: &str| u32::try_from(timings[name].as_u64()?).ok();
    let cached = count("cache_n")?;
    Some(Usage {
        prompt: Some(count("prompt_n")?.saturating_add(cached)),
        cached: Some(cached),
        output: Some(count("predicted_n")?),
    })
}

fn decode(frame: &[u8]) -> Result<Frame, ReplyError> {
    if frame == DONE {
        return Ok(Frame::end_marker());
    }
    let reply: Reply = parse_json(frame)?;
    check_error_field(reply.error)?;
    if reply.choices.is_none() && reply.usage.is_none() {
        if reply.message.is_some() {
            // SGLang does not nest its error under `error`, so clients do not see one.
            let error = EngineError::from_event(&parse_json(frame)?);
            return Err(ReplyError::Aborted(error));
        }
        return Err(ReplyError::Malformed(
            "it has neither `choices` nor `usage`".into(),
        ));
    }
    let usage = match reply.usage {
        Some(counts) => Some(counts.into()),
        None => reply.timings.as_ref().and_then(usage_in_timings),
    };
    let mut frame = Frame {
        usage: usage.unwrap_or_default(),
        ..Frame::default()
    };
    for choice in reply.choices.into_iter().flatten() {
        let message = choice.delta.unwrap_or_default();
        let has_tool_call = message.has_tool_call();
        frame.has_tool_call |= has_tool_call;
        frame.has_other_output |= message.has_reasoning() || has_tool_call;
        let text = choice.text.or(message.content).unwrap_or_default();
        let reasoning = message
            .reasoning
            .or(message.reasoning_content)
            .unwrap_or_default();
        let matched_stop_word = choice
            .stop_reason
            .is_some_and(|matched| matched.is_string());
        let finish = match choice.finish_reason.as_deref() {
            None | Some("") => None,
            Some(_) if matched_stop_word => Some(FinishReason::StopWord),
            Some(reason) => Some(FinishReason::from_openai(reason)?),
        };
        // Only the first choice counts as the reply's text.
        if choice.index.unwrap_or(0) > 0 {
            frame.has_other_output |= !text.is_empty();
            let tokens = estimate_choice(text.len() + reasoning.len(), has_tool_call, &frame);
            frame.other_choices_tokens = frame.other_choices_tokens.saturating_add(tokens);
        } else {
            frame.text = text;
            frame.other_text = reasoning;
            frame.finish = finish;
        }
    }
    Ok(frame)
}

/// Estimates the tokens of a later choice with this many bytes of text. `first` has the first
/// choice, and its count is taken to be of that choice alone, as llama.cpp's is.
///
/// For example, if the first choice has 30 tokens in 90 bytes, a choice of 60 bytes has 20.
fn estimate_choice(bytes: usize, has_tool_call: bool, first: &Frame) -> u32 {
    let first_bytes = first.text.len() + first.other_text.len();
    let by_length = TokenCount::estimate_from_bytes(bytes);
    match first.usage.output {
        // A tool call is not decoded, so its length is unknown.
        Some(tokens) if has_tool_call => tokens.max(by_length),
        Some(tokens) if first_bytes > 0 && !first.has_tool_call => {
            // No token is shorter than a byte.
            let tokens_per_byte = (f64::from(tokens) / first_bytes as f64).min(1.0);
            (bytes as f64 * tokens_per_byte).round() as u32
        }
        _ => by_length,
    }
}

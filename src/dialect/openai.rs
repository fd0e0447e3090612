//! OpenAI's completions and chat APIs, as vLLM, SGLang and llama.cpp serve them.

use std::borrow::Cow;

use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};

use super::{
    Dialect, Feature, Feature::*, Fields, Finish, Frame, Generation, Generator, ReplyError, Usage,
    no_error, parse,
};
use crate::json::Object;

pub struct Completions {
    features: &'static [Feature],
}

pub struct Chat;

impl Completions {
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
    };
    /// vLLM now ignores `best_of`, and takes a beam's width from `n`.
    pub const VLLM: Self = Self {
        features: &[
            Seed,
            RepetitionPenalty,
            FrequencyPenalty,
            Stop,
            IgnoreEos,
            BeamSearch,
        ],
    };
}

impl Generator for Completions {
    fn path(&self, _stream: bool, _model: Option<&str>) -> Cow<'static, str> {
        "/v1/completions".into()
    }

    fn encode(&self, request: &Generation, model: Option<&str>) -> Fields {
        let (best_of, beam_search) = (request.options.best_of, request.options.beam_search);
        let body = encode(request, model).with("prompt", request.prompt.as_str());
        body.with(if beam_search { "n" } else { "best_of" }, best_of)
            .flag("use_beam_search", beam_search)
    }

    fn features(&self) -> &'static [Feature] {
        self.features
    }

    fn owns(&self, body: &Object) -> bool {
        body.has("prompt")
            && !body.has("max_new_tokens")
            && (body.has("max_tokens") || body.has("model"))
    }
}

impl Generator for Chat {
    fn path(&self, _stream: bool, _model: Option<&str>) -> Cow<'static, str> {
        "/v1/chat/completions".into()
    }

    fn encode(&self, request: &Generation, model: Option<&str>) -> Fields {
        let earlier = request
            .history
            .iter()
            .flat_map(|(said, reply)| [("user", said), ("assistant", reply)]);
        let messages = earlier
            .chain([("user", &request.prompt)])
            .map(|(role, text)| json!({"role": role, "content": text}));
        encode(request, model).with("messages", messages.collect::<Value>())
    }

    fn features(&self) -> &'static [Feature] {
        &[Seed, RepetitionPenalty, FrequencyPenalty, Stop, IgnoreEos]
    }

    fn is_chat(&self) -> bool {
        true
    }

    fn owns(&self, body: &Object) -> bool {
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

fn encode(request: &Generation, model: Option<&str>) -> Fields {
    Fields::default()
        .with("model", model)
        .with("max_tokens", request.max_tokens)
        .with("stream", request.stream)
        // vLLM refuses this on a request that does not stream.
        .with(
            "stream_options",
            request.stream.then(|| json!({"include_usage": true})),
        )
        .sampling(
            &request.options,
            ["seed", "repetition_penalty", "stop", "ignore_eos"],
        )
}

#[derive(Deserialize)]
struct Reply {
    choices: Option<Vec<Choice>>,
    usage: Option<Counts>,
    error: Option<Value>,
    /// SGLang's errors are flat.
    message: Option<Value>,
}

#[derive(Deserialize)]
struct Choice {
    index: Option<u32>,
    text: Option<String>,
    #[serde(alias = "message")]
    delta: Option<Message>,
    finish_reason: Option<String>,
    /// The stop word or token that matched, from vLLM.
    stop_reason: Option<Value>,
}

#[derive(Default, Deserialize)]
struct Message {
    content: Option<String>,
    reasoning: Option<String>,
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<IgnoredAny>>,
}

#[derive(Deserialize)]
pub(super) struct Counts {
    prompt_tokens: Option<u32>,
    completion_tokens: Option<u32>,
    prompt_tokens_details: Option<PromptDetails>,
}

#[derive(Deserialize)]
struct PromptDetails {
    cached_tokens: Option<u32>,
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

fn decode(frame: &[u8]) -> Result<Frame, ReplyError> {
    if frame == b"[DONE]" {
        return Ok(Frame {
            last: true,
            ..Frame::default()
        });
    }
    let reply: Reply = parse(frame)?;
    no_error(reply.error)?;
    if reply.choices.is_none() && reply.usage.is_none() {
        no_error(reply.message)?;
        return Err(ReplyError::Malformed(
            "it has neither `choices` nor `usage`".into(),
        ));
    }
    let mut frame = Frame {
        usage: reply.usage.map(Usage::from).unwrap_or_default(),
        ..Frame::default()
    };
    for choice in reply.choices.into_iter().flatten() {
        let message = choice.delta.unwrap_or_default();
        frame.aside |= [message.reasoning, message.reasoning_content]
            .iter()
            .flatten()
            .any(|text| !text.is_empty())
            || message.tool_calls.is_some_and(|calls| !calls.is_empty());
        let text = choice.text.or(message.content).unwrap_or_default();
        if choice.index.unwrap_or(0) > 0 {
            frame.aside |= !text.is_empty();
            continue;
        }
        frame.text = text;
        frame.finish = match choice.finish_reason.as_deref() {
            None | Some("") => None,
            Some(_)
                if choice
                    .stop_reason
                    .is_some_and(|matched| matched.is_string()) =>
            {
                Some(Finish::StopWord)
            }
            Some(reason) => Some(Finish::named(reason)?),
        };
    }
    Ok(frame)
}

//! Ollama's own API, and the ways in which Ollama differs from other engines.
//!
//! `/api/chat` and `/api/generate` stream by default, with one JSON object on each line. Ollama
//! loads a model when a request first needs it, and unloads it after some idle minutes.

use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

use super::{
    Dialect,
    error::{ReplyError, check_error_field, parse_json},
    frame::{FinishReason, Frame, Usage},
    framing::Framing,
};
use crate::{
    json::Object,
    protocol::{
        error::{ApiError, Cause},
        models::{ModelInfo, untagged},
    },
    text::excerpt,
};

pub const CHAT_PATH: &str = "/api/chat";
pub const GENERATE_PATH: &str = "/api/generate";
pub const EMBED_PATH: &str = "/api/embed";
/// The GET route that lists the models that Ollama has.
pub const TAGS_PATH: &str = "/api/tags";
/// The GET route that gives Ollama's version.
pub const VERSION_PATH: &str = "/api/version";

/// The `options` that Ollama can change only by loading the model again.
const LOAD_OPTIONS: [&str; 6] = [
    "num_ctx",
    "num_batch",
    "num_gpu",
    "main_gpu",
    "num_thread",
    "use_mmap",
];
/// The top-level fields that usher reads or edits, and must find under the name that Ollama does.
const READ_FIELDS: [&str; 4] = ["model", "stream", "keep_alive", "options"];
/// Ollama ends a reply without a word once the model has made the same token this often in a row.
const MAX_REPEATS: u32 = 30;

/// The dialect of `/api/chat`, `/api/generate` and `/api/embed`.
pub enum Ollama {
    Generation,
    Embedding,
}

/// One line of a stream, or a whole reply that is not streamed.
#[derive(Deserialize)]
struct Reply {
    /// The text from `/api/generate`.
    response: Option<String>,
    thinking: Option<String>,
    /// The output of `/api/chat`.
    #[serde(default)]
    message: Message,
    #[serde(default)]
    done: bool,
    done_reason: Option<String>,
    prompt_eval_count: Option<u32>,
    eval_count: Option<u32>,
    error: Option<Value>,
}

#[derive(Default, Deserialize)]
struct Message {
    content: Option<String>,
    thinking: Option<String>,
    tool_calls: Option<Vec<IgnoredAny>>,
}

impl Dialect for Ollama {
    fn framing(&self) -> Framing {
        match self {
            Self::Generation => Framing::Delimited,
            Self::Embedding => Framing::Whole,
        }
    }

    fn streams_by_default(&self) -> bool {
        matches!(self, Self::Generation)
    }

    fn decode(&self, frame: &[u8]) -> Result<Frame, ReplyError> {
        let reply: Reply = parse_json(frame)?;
        check_error_field(reply.error)?;
        let thinking = reply.thinking.or(reply.message.thinking);
        let thinking = thinking.unwrap_or_default();
        let tool_calls = reply.message.tool_calls.unwrap_or_default();
        let output = match self {
            Self::Generation => reply.eval_count,
            Self::Embedding => Some(0),
        };
        Ok(Frame {
            text: reply.response.or(reply.message.content).unwrap_or_default(),
            has_other_output: !thinking.is_empty() || !tool_calls.is_empty(),
            other_text: thinking,
            has_tool_call: !tool_calls.is_empty(),
            other_choices_tokens: 0,
            token_id: None,
            usage: Usage {
                prompt: reply.prompt_eval_count,
                cached: None,
                output,
            },
            finish: reply
                .done_reason
                .as_deref()
                .map(FinishReason::from_openai)
                .transpose()?,
            is_last: reply.done,
        })
    }

    fn output_limit(&self, body: &Object) -> Option<u32> {
        body.child("options").ok()??.peek("num_predict")
    }
}

/// Edits a client's body for any of Ollama's routes, or refuses it.
pub(super) fn adapt_body(body: &mut Object) -> Result<(), ApiError> {
    // Go matches JSON names in any letter case, so `Model` could overrule the `model` that usher
    // has checked.
    let is_disguised = |name: &&str| {
        let folded = name.to_uppercase().to_lowercase();
        folded != *name && READ_FIELDS.contains(&folded.as_str())
    };
    if let Some(name) = body.names().find(is_disguised) {
        let message = format!("write the field `{}` in lower case", excerpt(name, 20));
        return Err(Cause::InvalidRequest.because(message));
    }
    // With this field, one client could unload the model that all clients share.
    body.remove("keep_alive");
    // Ollama ignores the newer name of the output limit.
    if let Some(limit) = body.raw("max_completion_tokens").cloned() {
        body.set_raw("max_tokens", limit);
    }
    Ok(())
}

/// Returns the form in which two names of one model are equal. Ollama ignores letter case and the
/// default tag.
pub(super) fn canonical_name(name: &str) -> String {
    untagged(name).to_lowercase()
}

/// A model as one request needs it in memory. Ollama has to load it anew if either part differs.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ModelInstance {
    /// The model's canonical name.
    pub name: String,
    /// The request's values of [`LOAD_OPTIONS`].
    options: [Option<i64>; LOAD_OPTIONS.len()],
}

impl ModelInstance {
    /// Describes a model with its default options.
    pub fn named(name: &str) -> Self {
        Self {
            name: canonical_name(name),
            options: Default::default(),
        }
    }

    /// Describes the model that a request's body names, with the options that it sets.
    pub(super) fn of(route: &str, body: &Object) -> Self {
        let name: String = body.peek("model").unwrap_or_default();
        // Ollama's OpenAI routes ignore `options`.
        let options = body
            .child("options")
            .ok()
            .flatten()
            .filter(|_| route.starts_with("/api/"));
        let value_of = |option| {
            let options = options.as_ref()?;
            let as_flag = || options.peek::<bool>(option).map(i64::from);
            options.peek(option).or_else(as_flag)
        };
        Self {
            options: LOAD_OPTIONS.map(value_of),
            ..Self::named(&name)
        }
    }
}

/// One entry of the answer at `/api/ps`.
#[derive(Debug, Deserialize)]
pub struct ModelInMemory {
    pub name: String,
    /// The most tokens that a request may have, as the model was loaded.
    pub context_length: Option<u32>,
}

impl ModelInMemory {
    /// Reads the answer at `/api/ps`, and gives each model its canonical name.
    pub fn parse_list(answer: &[u8]) -> Option<Vec<Self>> {
        #[derive(Deserialize)]
        struct List {
            models: Vec<ModelInMemory>,
        }
        let mut list: List = serde_json::from_slice(answer).ok()?;
        for model in &mut list.models {
            model.name = canonical_name(&model.name);
        }
        Some(list.models)
    }

    /// Describes a model that its engine's own list shows as loaded.
    pub fn listed(model: &ModelInfo) -> Self {
        Self {
            name: canonical_name(&model.name),
            context_length: model.max_model_len,
        }
    }

    pub fn is_named(&self, name: &str) -> bool {
        self.name == canonical_name(name)
    }
}

/// Watches a stream for the repetition on which Ollama gives up. The stream then lacks its end
/// marker, as after a crash, but the prompt caused that and the worker is well.
#[derive(Default)]
pub struct RepeatCounter {
    last_text: String,
    count: u32,
}

impl RepeatCounter {
    pub fn observe(&mut self, frame: &Frame) {
        let texts = [&frame.text, &frame.other_text];
        let Some(text) = texts.into_iter().find(|text| !text.is_empty()) else {
            return;
        };
        // Ollama too compares tokens without their white space.
        let text = text.trim();
        if text != self.last_text {
            text.clone_into(&mut self.last_text);
            self.count = 0;
        }
        self.count = self.count.saturating_add(1);
    }

    pub fn has_reached_limit(&self) -> bool {
        self.count >= MAX_REPEATS
    }
}

//! Finds the options of a request that a continuation (a request that goes on from the output so
//! far) would get wrong. The names are those of vLLM, SGLang and llama.cpp, in all their APIs.

use bytes::Bytes;
use serde::Deserialize;
use serde_json::Value;

use super::Obstacle;
use crate::{
    dialect::{prompt::has_choices_or_prompt_list, unusual::GRAMMAR_FIELDS},
    json::Object,
};

/// The places of an output format's type, each as a field and a JSON pointer into it. Any format but
/// plain text brings a grammar.
const FORMAT_FIELDS: [(&str, &str); 4] = [
    ("response_format", "/type"),
    ("output_format", "/type"),
    ("output_config", "/format/type"),
    ("text", "/format/type"),
];
/// The other fields that rule a continuation out, unless they are `false` or empty.
const UNSUPPORTED_FIELDS: [&str; 28] = [
    // These would repeat the prompt, or give details of tokens that no longer line up.
    "echo",
    "logprobs",
    "prompt_logprobs",
    "return_token_ids",
    "return_prompt_text",
    "return_hidden_states",
    "return_routed_experts",
    "return_input_ids_in_sglext",
    "return_output_ids_in_sglext",
    // With these, the output does not directly follow the prompt's text.
    "suffix",
    "input_ids",
    "prompt_embeds",
    "truncate_prompt_tokens",
    // These name state that only the first engine had.
    "kv_transfer_params",
    "session_params",
    "previous_response_id",
    "conversation",
    "background",
    // These depend on the output so far, and would start over.
    "logits_processors",
    "custom_logit_processor",
    "repetition_detection",
    "include_stop_str_in_output",
    "stop_regex",
    "thinking_token_budget",
    "thinking_budget_tokens",
    "reasoning_budget",
    // Output other than text is not recorded.
    "audio",
    "functions",
];

/// Fails if a request has an option that a continuation would get wrong.
pub fn check(body: &Object) -> Result<(), Obstacle> {
    if has_choices_or_prompt_list(body)
        || body.peek::<u32>("best_of").is_some_and(|count| count > 1)
        || is_on(body, "use_beam_search")
    {
        return Err(Obstacle::SeveralChoices);
    }
    if has_grammar(body) {
        return Err(Obstacle::Grammar);
    }
    if body.peek("include_reasoning") == Some(false) {
        return Err(Obstacle::Reasoning);
    }
    let has_probabilities = body.peek::<u32>("n_probs").is_some_and(|count| count > 0);
    if has_probabilities || UNSUPPORTED_FIELDS.iter().any(|name| is_on(body, name)) {
        return Err(Obstacle::Option);
    }
    Ok(())
}

/// Reads a limit on output tokens. A negative one means no limit to llama.cpp.
pub fn read_limit(body: &Object, name: &str) -> Result<Option<u32>, Obstacle> {
    if !body.has(name) {
        return Ok(None);
    }
    let limit: i64 = body.peek(name).ok_or(Obstacle::Option)?;
    Ok(limit.try_into().ok())
}

/// Tells whether a field is present, and neither `false` nor empty.
pub fn is_on(body: &Object, name: &str) -> bool {
    let is_off = |value: &Bytes| ["false", "\"\"", "[]", "{}"].iter().any(|off| value == off);
    body.raw(name).is_some_and(|value| !is_off(value))
}

fn has_grammar(body: &Object) -> bool {
    let is_structured = |(name, pointer): &(&str, &str)| {
        let field = body.peek::<Value>(name).unwrap_or_default();
        let kind = field.pointer(pointer).and_then(Value::as_str);
        kind.is_some_and(|kind| kind != "text")
    };
    let is_given = |name: &&str| body.raw(name).is_some_and(|value| value != "\"\"");
    GRAMMAR_FIELDS.iter().any(is_given)
        || FORMAT_FIELDS.iter().any(is_structured)
        || has_tool_grammar(body)
}

/// Tells whether the engine is made to call a tool, or to keep to a tool's schema.
fn has_tool_grammar(body: &Object) -> bool {
    let choice = body.peek::<Value>("tool_choice").unwrap_or_default();
    // OpenAI's choice is a word, and Anthropic's is an object that has the word as its type.
    let is_choice = |word: &str| choice == word || choice["type"] == word;
    if is_choice("none") {
        return false;
    }
    let tools = body.peek::<Vec<Tool>>("tools").unwrap_or_default();
    let is_forced = !choice.is_null() && !is_choice("auto");
    is_forced || tools.iter().any(Tool::is_strict)
}

/// The part of a tool's definition that says whether calls have to keep to its schema.
#[derive(Deserialize)]
struct Tool {
    strict: Option<bool>,
    /// A chat nests the definition here.
    function: Option<Box<Tool>>,
}

impl Tool {
    fn is_strict(&self) -> bool {
        self.strict == Some(true) || self.function.as_deref().is_some_and(Self::is_strict)
    }
}

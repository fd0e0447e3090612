//! Tells whether a request's own content may make it slow, so that its timing says little about the
//! engine.
//!
//! An engine compiles a grammar and fetches or encodes media before the first token, and works out
//! probabilities at every step. Several sequences enlarge the batch. None of that shows in the token
//! counts, and all of it is the client's choice.

use super::{
    media,
    sequences::{OPTION_OBJECTS, count, options_in, sequences},
};
use crate::json::Object;

/// The fields that bring a grammar, unless they are an empty string.
pub(super) const GRAMMAR_FIELDS: [&str; 10] = [
    "structured_outputs",
    "structural_tag",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "json_schema",
    "grammar",
    "regex",
    "ebnf",
];
/// The other fields that cost time, unless they are `false`, 0 or empty.
const COSTLY_FIELDS: [&str; 13] = [
    "logprobs",
    "top_logprobs",
    "prompt_logprobs",
    "return_logprob",
    "n_probs",
    "top_n_tokens",
    "use_beam_search",
    "logits_processors",
    "custom_logit_processor",
    "bad_words",
    "chat_template",
    // Ollama has its output format here.
    "format",
    // The end of such a response is seen only at the next poll.
    "background",
];
/// The objects whose `type` names an output format. Any but plain text brings a grammar.
const FORMAT_FIELDS: [&str; 2] = ["response_format", "output_format"];
/// The objects that have such an object as their `format`.
const FORMAT_HOLDERS: [&str; 2] = ["text", "output_config"];

/// Tells whether a request has several sequences, media, a grammar or another costly option.
pub(super) fn is_unusual(body: &Object) -> bool {
    let mut nested = OPTION_OBJECTS
        .iter()
        .filter_map(|name| options_in(body, name));
    sequences(body) > 1
        || has_costly_option(body)
        || nested.any(|options| has_costly_option(&options))
        || has_format(body)
        || forces_tool_call(body)
        || body
            .fields()
            .any(|(name, json)| media::find(name, json).count > 0)
}

fn has_costly_option(options: &Object) -> bool {
    let is_on = |name: &&str| {
        options.raw(name).is_some_and(|value| {
            let is_empty = ["false", "\"\"", "[]", "{}"].iter().any(|off| value == off);
            !is_empty && count(options, name) != Some(0)
        })
    };
    GRAMMAR_FIELDS.iter().chain(&COSTLY_FIELDS).any(is_on)
}

fn has_format(body: &Object) -> bool {
    let child = |object: &Object, name: &str| object.child(name).ok()?;
    let direct = FORMAT_FIELDS.iter().filter_map(|name| child(body, name));
    let nested = FORMAT_HOLDERS
        .iter()
        .filter_map(|name| child(&child(body, name)?, "format"));
    direct
        .chain(nested)
        .any(|format| format.peek("type") != Some("text"))
}

/// Tells whether the engine has to call a tool, which it ensures by a grammar.
fn forces_tool_call(body: &Object) -> bool {
    // OpenAI's choice is a word, and Anthropic's is an object that has the word as its type.
    let word: Option<String> = match body.child("tool_choice") {
        Ok(choice) => choice.and_then(|choice| choice.peek("type")),
        Err(_) => body.peek("tool_choice"),
    };
    word.is_some_and(|word| word != "auto" && word != "none")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_option_that_costs_time_is_unusual() {
        for (body, expected) in [
            (r#"{"n": 1, "logprobs": false, "top_logprobs": 0}"#, false),
            (r#"{"tools": [{}], "tool_choice": {"type": "auto"}}"#, false),
            (r#"{"text": {"format": {"type": "text"}}}"#, false),
            (r#"{"n": 2}"#, true),
            (r#"{"logprobs": 5}"#, true),
            (r#"{"tool_choice": "required"}"#, true),
            (r#"{"sampling_params": {"regex": "a+"}}"#, true),
            (r#"{"response_format": {"type": "json_object"}}"#, true),
            (r#"{"messages": [{"content": [{"image_url": "a"}]}]}"#, true),
        ] {
            let object = Object::parse(body.into()).unwrap();
            assert_eq!(is_unusual(&object), expected, "{body}");
        }
    }
}

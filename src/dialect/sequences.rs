//! Counts the sequences that an engine generates for one request, without knowing its API.
//!
//! A request for 4 choices on each of 2 prompts is 8 sequences. The engine runs each of them like a
//! request of its own, and the limit on output tokens applies to each.

use serde::de::IgnoredAny;

use crate::json::Object;

/// The APIs' names for the number of choices, candidates or beams for each prompt.
const CHOICE_FIELDS: [&str; 6] = [
    "n",
    "n_cmpl",
    "best_of",
    "beam_width",
    "num_beams",
    "num_return_sequences",
];
/// The objects in which TGI, Triton and SGLang have their options.
pub(super) const OPTION_OBJECTS: [&str; 2] = ["parameters", "sampling_params"];
/// The fields that may hold a list of prompts. `input` is not one: its list is a conversation, or
/// texts to embed.
const BATCH_FIELDS: [&str; 5] = ["prompt", "prompts", "text", "inputs", "input_ids"];

/// Returns the number of sequences that the engine generates: the choices times the prompts. It is
/// at least 1.
pub fn sequences(body: &Object) -> u32 {
    let nested = OPTION_OBJECTS
        .iter()
        .filter_map(|name| options_in(body, name));
    let choices = nested
        .map(|options| choices_in(&options))
        .fold(choices_in(body), u32::max);
    choices.saturating_mul(prompt_count(body))
}

/// Returns the number of prompts, which is at least 1.
pub fn prompt_count(body: &Object) -> u32 {
    let length = |name: &&str| {
        let first = body.raw(name)?.strip_prefix(b"[")?.trim_ascii_start();
        // A list of numbers is the token ids of one prompt.
        if first.first()?.is_ascii_digit() {
            return None;
        }
        let prompts: Vec<IgnoredAny> = body.peek(name)?;
        Some(u32::try_from(prompts.len()).unwrap_or(u32::MAX))
    };
    BATCH_FIELDS.iter().filter_map(length).fold(1, u32::max)
}

fn choices_in(options: &Object) -> u32 {
    let counts = CHOICE_FIELDS.iter().filter_map(|name| count(options, name));
    counts.fold(1, u32::max)
}

/// Returns the object of options with this name. SGLang also takes a list of such objects, one for
/// each prompt. It requires their choices to agree, so the first stands for all.
pub(super) fn options_in(body: &Object, name: &str) -> Option<Object> {
    let raw = body.raw(name)?;
    let Some(items) = raw.strip_prefix(b"[") else {
        return body.child(name).ok()?;
    };
    let mut values = serde_json::Deserializer::from_slice(items).into_iter::<IgnoredAny>();
    values.next()?.ok()?;
    Object::parse(raw.slice_ref(&items[..values.byte_offset()])).ok()
}

/// Reads a count as leniently as engines in Python do, which take `8.0` and `"8"` for 8.
pub(super) fn count(options: &Object, name: &str) -> Option<u32> {
    let in_string = || {
        let text: String = options.peek(name)?;
        text.trim().replace('_', "").parse().ok()
    };
    let number: f64 = options.peek(name).or_else(in_string)?;
    // The cast saturates, and makes 0 of a negative number.
    Some(number as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sequences_are_the_choices_times_the_prompts_however_they_are_written() {
        for (body, expected) in [
            (r#"{"prompt": "a"}"#, 1),
            (r#"{"n": 8, "best_of": 3}"#, 8),
            (r#"{"n_cmpl": 2, "prompt": ["a", "b", "c"]}"#, 6),
            (r#"{"prompt": [1, 2, 3]}"#, 1),
            (r#"{"prompt": [[1, 2], [3]]}"#, 2),
            (r#"{"input": ["a", "b"], "text": {"format": {}}}"#, 1),
            (r#"{"inputs": "a", "parameters": {"best_of": 2}}"#, 2),
            (r#"{"text": ["a", "b"], "sampling_params": [{"n": 3}]}"#, 6),
            (r#"{"n": "8"}"#, 8),
            (r#"{"n": 8.0}"#, 8),
            (r#"{"n": 1, "n": 4}"#, 4),
            (r#"{"n": -1, "best_of": [], "n_cmpl": 0, "prompt": []}"#, 1),
            (r#"{"n": 1e30, "prompt": ["a", "b"]}"#, u32::MAX),
        ] {
            let object = Object::parse(body.into()).unwrap();
            assert_eq!(sequences(&object), expected, "{body}");
        }
    }
}

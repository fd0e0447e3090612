//! Measures a request's prompt, without knowing its API.
//!
//! This runs for every request, so it works on the raw JSON and decodes no text. Images and other
//! media in base64 get special care, because their size says nothing about their tokens: see
//! [`media`].

use std::sync::LazyLock;

use memchr::memmem::Finder;

pub use super::sequences::{prompt_count, sequences};
use super::{
    frame::TokenCount,
    media::{self, MEDIA_BYTES},
};
use crate::{json::Object, request::prefix::Prefix};

/// The fields that make up a prompt, in the order in which chat templates render them. Those from
/// `messages` on are different APIs' names for the prompt proper.
const PROMPT_FIELDS: [&str; 10] = [
    "tools",
    "system",
    "instructions",
    "messages",
    "prompt",
    "input",
    "inputs",
    "text",
    "text_input",
    "prompts",
];
/// Engines put many more fields into the prompt, such as `suffix`, `documents` and `chat_template`,
/// and each release adds some. So any other field counts too if it has more than this many bytes.
const MAX_OPTION_BYTES: usize = 256;
/// The fields that may be long, and that no engine puts into the prompt.
const LONG_OPTIONS: [&str; 5] = ["logit_bias", "metadata", "stop", "stop_sequences", "user"];

/// Finds the start of the text with which Claude Code opens its system prompt. That text may differ
/// in every request, and engines leave it out of the prompt.
static ATTRIBUTION_FINDER: LazyLock<Finder> =
    LazyLock::new(|| Finder::new(br#""x-anthropic-billing-header"#));
/// The attribution is the first text of its field, so only this many bytes are searched for it.
const ATTRIBUTION_SEARCH_BYTES: usize = 256;

/// Estimates the number of tokens in a request's prompt from the length of its raw JSON, quotes and
/// field names included. A repeated field counts each time, since engines differ in which they read.
pub fn estimate_tokens(body: &Object) -> u32 {
    let is_prompt = |&(name, json): &(&str, &[u8])| {
        if PROMPT_FIELDS.contains(&name) {
            json != b"null"
        } else {
            json.len() > MAX_OPTION_BYTES && !LONG_OPTIONS.contains(&name)
        }
    };
    let bytes = body.fields().filter(is_prompt).map(|(name, json)| {
        let pieces = media::long_pieces(name, json);
        let excess: usize = pieces.iter().map(|piece| piece.len() - MEDIA_BYTES).sum();
        json.len() - excess
    });
    TokenCount::estimate_from_bytes(bytes.sum())
}

/// Hashes the start of a request's prompt, for routing by prefix cache.
///
/// The prefix ends at the first piece of media longer than [`MEDIA_BYTES`], whose bytes would pass
/// for far more tokens than they are. Claude Code's attribution is left out.
pub fn prefix(body: &Object) -> Prefix {
    let mut fields = PROMPT_FIELDS
        .iter()
        .filter_map(|name| Some((name, body.raw(name)?)));
    let mut has_reached_media = false;
    let parts = std::iter::from_fn(|| {
        if has_reached_media {
            return None;
        }
        let (name, json) = fields.next()?;
        let media_start = media::long_pieces(name, json)
            .first()
            .map(|piece| piece.start);
        has_reached_media = media_start.is_some();
        Some(&json[..media_start.unwrap_or(json.len())])
    });
    Prefix::of(parts.flat_map(without_attribution))
}

/// Tells whether a stream may be silent while the engine generates. An engine may hold a tool call
/// back until it is whole, and vLLM can be asked to leave a model's reasoning out.
pub(super) fn may_hold_output(body: &Object) -> bool {
    let offers = |name| body.raw(name).is_some_and(|list| list != "[]");
    offers("tools") || offers("functions") || body.peek("include_reasoning") == Some(false)
}

/// Tells whether a request asks for several choices or has a list of prompts, so that its reply has
/// another shape. Unlike [`sequences`], this includes a list of one, and leaves out hidden
/// candidates.
pub(super) fn has_choices_or_prompt_list(body: &Object) -> bool {
    let is_above_one = |name| body.raw(name).is_some_and(|count| count != "1");
    // A list of numbers is the token ids of one prompt.
    let is_batch = |name| {
        let first = body
            .raw(name)
            .and_then(|list| list.strip_prefix(b"[")?.trim_ascii_start().first());
        first.is_some_and(|byte| !byte.is_ascii_digit())
    };
    ["n", "n_cmpl"].into_iter().any(is_above_one) || ["prompt", "text"].into_iter().any(is_batch)
}

/// Returns the raw JSON before and after any attribution near its start. The attribution ends with
/// its line, or with its JSON string.
fn without_attribution(json: &[u8]) -> [&[u8]; 2] {
    let searched = &json[..json.len().min(ATTRIBUTION_SEARCH_BYTES)];
    let Some(quote) = ATTRIBUTION_FINDER.find(searched) else {
        return [json, &[]];
    };
    let (before, text) = json.split_at(quote + 1);
    let end = memchr::memchr2(b'"', b'\\', text).unwrap_or(0);
    [before, &text[end..]]
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn object(body: &Value) -> Object {
        Object::parse(body.to_string().into()).unwrap()
    }

    #[test]
    fn a_conversation_shares_its_earlier_turns_whatever_else_changes() {
        let message = |text: &str| json!({"role": "user", "content": text.repeat(500)});
        let first = prefix(&object(
            &json!({"seed": 1, "messages": [message("one ")], "tools": ["a"]}),
        ));
        let second = prefix(&object(
            &json!({"tools": ["a"], "messages": [message("one "), message("two ")], "seed": 2}),
        ));
        let other_tools = prefix(&object(
            &json!({"tools": ["b"], "messages": [message("one ")]}),
        ));
        assert!(first.blocks().len() == 7 && second.blocks().starts_with(first.blocks()));
        assert_ne!(other_tools.blocks()[0], first.blocks()[0]);
    }

    #[test]
    fn an_attribution_of_any_length_leaves_the_prefix_alone() {
        let rules = "rule ".repeat(500);
        let forms: [&dyn Fn(&str) -> Value; 3] = [
            &|block| json!({"system": [{"type": "text", "text": block}, {"text": rules}]}),
            &|block| json!({"system": format!("{block}\n{rules}")}),
            &|block| json!({"messages": [{"role": "system", "content": block}, rules]}),
        ];
        for form in forms {
            let [first, second] = ["cch=1;", "cc_version=2.1; cch=abcde;"].map(|values| {
                prefix(&object(&form(&format!(
                    "x-anthropic-billing-header: {values}"
                ))))
            });
            assert!(first.blocks().len() > 5);
            assert_eq!(first.blocks(), second.blocks());
        }
    }

    #[test]
    fn an_image_counts_as_an_image_and_not_as_its_file() {
        let data = "QUJD".repeat(250_000);
        for image in [
            json!({"content": [{"image_url": format!("data:image/png;base64,{data}")}]}),
            json!({"images": [data]}),
        ] {
            let body = object(&json!({"messages": ["word ".repeat(385), image]}));
            assert!(
                (1500..1600).contains(&estimate_tokens(&body)),
                "{}",
                estimate_tokens(&body)
            );
            assert_eq!(prefix(&body).blocks().len(), 7);
        }
    }

    #[test]
    fn text_counts_wherever_it_is_put() {
        for body in [
            r#"{"messages": [{"content": ";base64,$"}]}"#,
            r#"{"prompt": "a", "suffix": "$"}"#,
            r#"{"documents": [{"data": "$"}]}"#,
            r#"{"chat_template_kwargs": {"a": "$"}}"#,
            r#"{"Prompt": "$"}"#,
            r#"{"prompt": "$", "prompt": null}"#,
        ] {
            let text = body.replace('$', &"the/fox/".repeat(5000));
            let tokens = estimate_tokens(&Object::parse(text.into()).unwrap());
            assert!((10_000..10_020).contains(&tokens), "{body}: {tokens}");
        }
    }
}

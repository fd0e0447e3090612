//! What a request's body says of its size, in any dialect, without decoding its text.

use memchr::memmem;

use super::Tokens;
use crate::{json::Object, request::prefix::Prefix};

/// In the order in which chat templates render them. The last seven are different APIs' names for the same thing.
const PARTS: [&str; 10] = [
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
const LIMITS: [&str; 5] = [
    "max_completion_tokens",
    "max_tokens",
    "max_output_tokens",
    "max_new_tokens",
    "n_predict",
];
/// What leads base64 media: in a data URL, and in Anthropic's and OpenAI's own fields.
const MEDIA_LEADS: [&[u8]; 3] = [b";base64,", br#""data":""#, br#""data": ""#];
/// An image is about a thousand tokens, however large its file.
const MEDIA_BYTES: usize = 4096;

pub fn tokens(body: &Object) -> u32 {
    Tokens::guess(
        parts(body)
            .map(|part| part.len() - media_excess(part))
            .sum(),
    )
}

/// It ends at the first media, whose bytes would pass for a far longer prefix than there is.
pub fn prefix(body: &Object) -> Prefix {
    let text_before_media = |part: &'_ [u8]| {
        media(part)
            .map(|(start, _)| start)
            .min()
            .unwrap_or(part.len())
    };
    let mut is_cut = false;
    Prefix::of(parts(body).map_while(|part| {
        let end = text_before_media(part);
        (!std::mem::replace(&mut is_cut, end < part.len())).then(|| &part[..end])
    }))
}

pub fn output_limit(body: &Object) -> Option<u32> {
    let in_parameters = || body.child("parameters").ok()??.peek("max_new_tokens");
    LIMITS
        .iter()
        .find_map(|name| body.peek(name))
        .or_else(in_parameters)
}

fn parts(body: &Object) -> impl Iterator<Item = &[u8]> {
    PARTS.iter().filter_map(|name| Some(&body.raw(name)?[..]))
}

fn media_excess(json: &[u8]) -> usize {
    media(json)
        .map(|(_, length)| length - MEDIA_BYTES)
        .sum::<usize>()
        .min(json.len())
}

/// Where each large piece of media starts, and its length.
fn media(json: &[u8]) -> impl Iterator<Item = (usize, usize)> {
    // Prose has a space in its first few bytes, wherever one looks, so it is hardly read at all.
    let has_long_word = json
        .chunks_exact(MEDIA_BYTES / 2)
        .any(|block| end_of_media(block).is_none());
    let leads = if has_long_word { &MEDIA_LEADS[..] } else { &[] };
    let starts = leads
        .iter()
        .flat_map(move |lead| memmem::find_iter(json, lead).map(|at| at + lead.len()));
    let length = move |start: usize| end_of_media(&json[start..]).unwrap_or(0);
    starts
        .map(move |start| (start, length(start)))
        .filter(|&(_, length)| length > MEDIA_BYTES)
}

/// Base64 has none of these, and stopping at them keeps the search linear whatever the text.
fn end_of_media(json: &[u8]) -> Option<usize> {
    memchr::memchr3(b'"', b';', b' ', json)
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
        let said = |text: &str| json!({"role": "user", "content": text.repeat(500)});
        let first = prefix(&object(
            &json!({"seed": 1, "messages": [said("one ")], "tools": ["a"]}),
        ));
        let second = prefix(&object(
            &json!({"tools": ["a"], "messages": [said("one "), said("two ")], "seed": 2}),
        ));
        let other_tools = prefix(&object(
            &json!({"tools": ["b"], "messages": [said("one ")]}),
        ));
        assert!(first.marks().len() == 7 && second.marks().starts_with(first.marks()));
        assert_ne!(other_tools.marks()[0], first.marks()[0]);
    }

    #[test]
    fn an_image_counts_as_an_image_and_not_as_its_file() {
        let data = "QUJD".repeat(250_000);
        for image in [
            json!({"url": format!("data:image/png;base64,{data}")}),
            json!({"data": data}),
        ] {
            let body = object(&json!({"messages": ["word ".repeat(400), image]}));
            assert!((1500..1600).contains(&tokens(&body)), "{}", tokens(&body));
            assert_eq!(prefix(&body).marks().len(), 7);
        }
    }

    #[test]
    fn the_limit_is_found_in_every_api() {
        for body in [
            json!({"max_output_tokens": 9}),
            json!({"max_tokens": null, "parameters": {"max_new_tokens": 9}}),
        ] {
            assert_eq!(output_limit(&object(&body)), Some(9));
        }
        assert_eq!(output_limit(&object(&json!({"max_tokens": -1}))), None);
    }
}

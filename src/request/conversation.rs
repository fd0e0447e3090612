//! Tells which conversation a request belongs to, without keeping any state.
//!
//! Each turn of a chat repeats the earlier ones, so its *opening* is the same in all of them: the
//! messages up to the first reply to the user. The system prompt is left out, because many
//! conversations share it, and because some clients change it from turn to turn.
//!
//! For example, `[system, user A]` and `[other system, user A, assistant, user B]` both have the
//! opening `[user A]`.
//!
//! Clients may write an earlier message differently in a later turn. So only its decoded text and
//! media count: `"Hi"` equals `[{"type": "text", "text": "Hi", "cache_control": {…}}]`.
//!
//! A change to these hashes would move running conversations between the sides of a split.

use std::{borrow::Cow, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::json::Object;

/// The APIs' names for the messages, or for a prompt that is plain text.
const PROMPT_FIELDS: [&str; 6] = ["messages", "input", "prompt", "inputs", "text", "contents"];
/// The fields by which clients tell their users or sessions apart. They spread conversations that
/// open alike. Anthropic's API has `metadata.user_id` instead.
const SESSION_FIELDS: [&str; 2] = ["user", "prompt_cache_key"];
/// The fields of a message or of its parts that say nothing about its content.
const IGNORED_FIELDS: [&str; 4] = ["cache_control", "detail", "id", "status"];
/// What comes before a reply in a chat that the client has put through a template itself.
const REPLY_MARKERS: [&str; 12] = [
    "<|im_start|>assistant",
    "<|start_header_id|>assistant",
    "<|header_start|>assistant",
    "<|start|>assistant",
    "<\u{ff5c}Assistant\u{ff5c}>",
    "<|assistant|>",
    "<start_of_turn>model",
    "[/INST]",
    "\nAssistant:",
    "ASSISTANT:",
    "### Assistant",
    "### Response:",
];

/// A hash that all requests of one conversation share, at every gateway.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ConversationId(pub u64);

impl ConversationId {
    /// Makes the id of a conversation that the client has named.
    pub fn named(name: &[u8]) -> Self {
        Self(xxh3_64(name))
    }

    /// Works the id out from a request's body. Returns `None` if nothing in it tells
    /// conversations apart.
    pub fn of(body: &Object) -> Option<Self> {
        let prompt = PROMPT_FIELDS.iter().find_map(|name| body.raw(name))?;
        let mut json = serde_json::Deserializer::from_slice(prompt);
        let mut hash = json.deserialize_any(OpeningVisitor).ok()?;
        let metadata = body.child("metadata").ok().flatten();
        let user_id = metadata.and_then(|metadata| metadata.peek::<String>("user_id"));
        let sessions = SESSION_FIELDS.iter().filter_map(|name| body.peek(name));
        for session in sessions.chain(user_id) {
            hash = Some(xxh3_64_with_seed(session.as_bytes(), hash.unwrap_or(0)));
        }
        hash.map(Self)
    }
}

/// Returns a plain prompt up to its first reply marker.
fn before_first_reply(text: &str) -> &str {
    let replies = REPLY_MARKERS.iter().filter_map(|start| text.find(start));
    &text[..replies.min().unwrap_or(text.len())]
}

/// Adds an item to the hash of a list. A list of one item has that item's hash.
fn append(list: u64, item: u64) -> u64 {
    // The factor is the 64-bit FNV prime. Any large odd number would do.
    list.wrapping_mul(0x100_0000_01b3).wrapping_add(item)
}

/// Hashes the opening of a list of messages, or of a plain prompt. Gives `None` for a list in which
/// the user says nothing.
struct OpeningVisitor;

impl<'de> Visitor<'de> for OpeningVisitor {
    type Value = Option<u64>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a prompt or a list of messages")
    }

    fn visit_str<E>(self, prompt: &str) -> Result<Self::Value, E> {
        Ok(Some(xxh3_64(before_first_reply(prompt).as_bytes())))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let mut hash = None;
        let item_visitor = ContentVisitor { is_prompt: true };
        while let Some(item) = items.next_element_seed(item_visitor)? {
            match item.speaker {
                Speaker::System => {}
                Speaker::Model if hash.is_some() => break,
                // A greeting before the user's first message is like a system prompt.
                Speaker::Model => {}
                Speaker::User => hash = Some(append(hash.unwrap_or(0), item.hash)),
            }
        }
        while items.next_element::<IgnoredAny>()?.is_some() {}
        Ok(hash)
    }
}

/// The hash of the text, media and numbers in any JSON value. No tree is built, so a huge body
/// takes no further memory.
#[derive(Default)]
struct Content {
    hash: u64,
    /// Who has written the value, if it is a message.
    speaker: Speaker,
}

#[derive(Default)]
enum Speaker {
    System,
    /// Also stands for an item that is no message, such as a text to embed.
    #[default]
    User,
    Model,
}

impl Content {
    fn of(bytes: &[u8]) -> Self {
        Self {
            hash: xxh3_64(bytes),
            speaker: Speaker::User,
        }
    }
}

impl<'de> Deserialize<'de> for Content {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ContentVisitor { is_prompt: false })
    }
}

#[derive(Clone, Copy)]
struct ContentVisitor {
    /// Whether the value, if it is a text, is a whole prompt and not a part of a message.
    is_prompt: bool,
}

impl<'de> DeserializeSeed<'de> for ContentVisitor {
    type Value = Content;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Content, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for ContentVisitor {
    type Value = Content;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any JSON value")
    }

    fn visit_str<E>(self, text: &str) -> Result<Content, E> {
        let text = if self.is_prompt {
            before_first_reply(text)
        } else {
            text
        };
        Ok(Content::of(text.as_bytes()))
    }

    fn visit_u64<E>(self, token: u64) -> Result<Content, E> {
        Ok(Content::of(&token.to_le_bytes()))
    }

    fn visit_i64<E>(self, _: i64) -> Result<Content, E> {
        Ok(Content::default())
    }

    fn visit_f64<E>(self, _: f64) -> Result<Content, E> {
        Ok(Content::default())
    }

    fn visit_bool<E>(self, _: bool) -> Result<Content, E> {
        Ok(Content::default())
    }

    fn visit_unit<E>(self) -> Result<Content, E> {
        Ok(Content::default())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Content, A::Error> {
        let mut list = Content::default();
        while let Some(item) = items.next_element::<Content>()? {
            list.hash = append(list.hash, item.hash);
        }
        Ok(list)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Content, A::Error> {
        let mut named_speaker = None;
        let mut is_models_item = false;
        let mut hash = 0_u64;
        while let Some(name) = fields.next_key::<Cow<str>>()? {
            if name == "role" {
                named_speaker = match fields.next_value::<Option<String>>()?.as_deref() {
                    Some("system" | "developer") => Some(Speaker::System),
                    Some("user" | "human") => Some(Speaker::User),
                    _ => Some(Speaker::Model),
                };
            } else if name == "type" {
                // In the Responses API, the model's reasoning and tool calls are items with a type
                // and no role.
                fields.next_value::<IgnoredAny>()?;
                is_models_item = true;
            } else if IGNORED_FIELDS.contains(&&*name) {
                fields.next_value::<IgnoredAny>()?;
            } else {
                // A sum does not depend on the order of the fields.
                hash = hash.wrapping_add(fields.next_value::<Content>()?.hash);
            }
        }
        let speaker = match named_speaker {
            Some(speaker) => speaker,
            None if is_models_item => Speaker::Model,
            None => Speaker::User,
        };
        Ok(Content { hash, speaker })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn id(body: &Value) -> Option<ConversationId> {
        ConversationId::of(&Object::parse(body.to_string().into()).unwrap())
    }

    fn says(role: &str, content: impl Into<Value>) -> Value {
        json!({"role": role, "content": content.into()})
    }

    #[test]
    fn every_turn_has_the_id_of_the_first_however_it_is_written() {
        let hello = says("user", "Héllo");
        let cached = json!([{"type": "text", "text": "Héllo", "cache_control": {"ttl": "1h"}}]);
        let reply = says("assistant", "Yes?");
        let next = says("user", "Bye");
        let call = json!({"type": "function_call", "name": "search"});
        for body in [
            json!({"messages": [says("system", "It is noon"), hello]}),
            json!({"messages": [says("developer", "It is late"), hello, reply, next]}),
            json!({"messages": [reply, hello, reply, next], "tools": [1]}),
            json!({"system": "Be brief", "messages": [says("user", cached), reply, next]}),
            json!({"input": "Héllo"}),
            json!({"input": [hello, call, next]}),
            json!({"input": [{"id": "m1", "status": "completed", "role": "user", "content": "Héllo"}]}),
            json!({"messages": [says("human", "Héllo"), reply, next]}),
        ] {
            assert_eq!(id(&body), Some(ConversationId::named("Héllo".as_bytes())));
        }
        let escaped = r#"{"messages": [{"content": "H\u00e9llo", "role": "user"}]}"#;
        assert_eq!(
            ConversationId::of(&Object::parse(escaped.into()).unwrap()),
            id(&json!({"messages": [hello]}))
        );

        for marker in REPLY_MARKERS {
            let first = format!("System\nUser: Hi{marker}");
            let second = format!("{first} Yes?\nUser: Bye{marker}");
            let expected = id(&json!({"prompt": first}));
            assert_eq!(id(&json!({"prompt": second})), expected);
            assert_eq!(id(&json!({"prompt": [second]})), expected);
        }
    }

    #[test]
    fn conversations_that_share_much_still_differ() {
        let long = "word ".repeat(10_000);
        let image = |url: &str| json!([{"text": "Describe"}, {"image_url": {"url": url}}]);
        let hi = [says("user", "Hi")];
        let bodies: [&dyn Fn(&str) -> Value; 10] = [
            &|own| json!({"messages": [says("system", &*long), says("user", own)]}),
            &|own| json!({"messages": [says("user", &*long), says("user", own)]}),
            &|own| json!({"messages": [says("user", image(own))]}),
            &|own| json!({"messages": hi, "user": own}),
            &|own| json!({"messages": hi, "metadata": {"user_id": own}}),
            &|own| json!({"prompt": format!("{long}{own}")}),
            &|own| json!({"prompt": [1, 2, own.as_bytes()[0]]}),
            &|own| json!({"input": ["same", own]}),
            &|own| json!({"input": [{"text": own}]}),
            &|own| json!({"messages": [says("user", format!("Say ASSISTANT: {own}"))]}),
        ];
        for body in bodies {
            assert_ne!(id(&body("a")), id(&body("b")));
        }
        assert_eq!(id(&json!({"model": "chat"})), None);
        assert_eq!(id(&json!({"messages": [says("system", "Hi")]})), None);
    }
}

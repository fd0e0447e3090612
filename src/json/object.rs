//! A JSON object whose top-level fields can be read and edited while the rest stays byte for byte.

use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize, de::IgnoredAny};

use super::syntax::{self, Fault};

/// A shorter value is quicker to copy than to keep as a piece of its own.
const LONG_VALUE: usize = 1024;

/// Why a body or one of its fields cannot be read. The text is fit to send to the client.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct JsonError(String);

#[derive(Debug, Clone)]
pub struct Object {
    fields: Vec<(String, Bytes)>,
    /// The bytes as they came, and what has been set in them. `None` once a field is removed.
    original: Option<(Bytes, Vec<Patch>)>,
}

/// A range of the original, and what stands there now.
type Patch = (Range<usize>, Bytes);

impl Object {
    pub fn parse(body: Bytes) -> Result<Self, JsonError> {
        let body = body
            .strip_prefix("\u{feff}".as_bytes())
            .map_or_else(|| body.clone(), |rest| body.slice_ref(rest));
        let fields = syntax::fields(&body).map_err(|fault| refusal(fault, &body))?;
        let fields = fields
            .into_iter()
            .map(|(name, value)| (name, body.slice_ref(value)))
            .collect();
        Ok(Self {
            fields,
            original: Some((body, Vec::new())),
        })
    }

    /// A field's JSON text. `null` counts as absent, and of a repeated name the last wins, as in the engines.
    pub fn raw(&self, name: &str) -> Option<&Bytes> {
        self.fields
            .iter()
            .rfind(|(field, _)| field == name)
            .map(|(_, value)| value)
            .filter(|value| *value != "null")
    }

    pub fn has(&self, name: &str) -> bool {
        self.raw(name).is_some()
    }

    /// A field's value, if it is there and of this type.
    pub fn peek<'a, T: Deserialize<'a>>(&'a self, name: &str) -> Option<T> {
        serde_json::from_slice(self.raw(name)?).ok()
    }

    /// A field's value. The refusal says what was `expected`, and never quotes the value, which may be a secret.
    pub fn get<'a, T: Deserialize<'a>>(
        &'a self,
        name: &str,
        expected: &str,
    ) -> Result<Option<T>, JsonError> {
        let value = self
            .raw(name)
            .map(|raw| serde_json::from_slice(raw))
            .transpose();
        value.map_err(|_| JsonError(format!("`{name}` must be {expected}")))
    }

    /// A field that is itself an object.
    pub fn child(&self, name: &str) -> Result<Option<Self>, JsonError> {
        match self.raw(name) {
            Some(raw) if raw.starts_with(b"{") => Self::parse(raw.clone()).map(Some),
            Some(_) => Err(JsonError(format!("`{name}` must be a JSON object"))),
            None => Ok(None),
        }
    }

    pub fn remove(&mut self, name: &str) {
        if self
            .fields
            .extract_if(.., |(field, _)| field == name)
            .count()
            > 0
        {
            self.original = None;
        }
    }

    pub fn set(&mut self, name: &str, value: impl Into<serde_json::Value>) {
        self.set_raw(name, to_json(&value.into()).into());
    }

    /// Sets a field to this JSON text. No other byte of the object changes.
    pub fn set_raw(&mut self, name: &str, value: Bytes) {
        let lead = if self.fields.is_empty() { "" } else { "," };
        let old = self
            .fields
            .iter_mut()
            .rfind(|(field, _)| field == name)
            .map(|(_, old)| old);
        if old.as_deref() == Some(&value) {
            return;
        }
        // A slice of the body would pass for this field's place in it, were the field set again.
        let value = Bytes::copy_from_slice(&value);
        self.original = self.original.take().and_then(|(bytes, mut patches)| {
            patches.push(match &old {
                Some(old) => (place_in(&bytes, old)?, value.clone()),
                None => {
                    let end = bytes.trim_ascii_end().len() - 1;
                    (
                        end..end,
                        [lead.as_bytes(), &to_json(&name), b":", &value]
                            .concat()
                            .into(),
                    )
                }
            });
            Some((bytes, patches))
        });
        match old {
            Some(old) => *old = value,
            None => self.fields.push((name.into(), value)),
        }
    }

    pub fn into_bytes(self) -> Bytes {
        <[Bytes; 1]>::try_from(self.into_pieces())
            .map_or_else(|pieces| pieces.concat().into(), |[whole]| whole)
    }

    /// Its JSON, with no long value copied.
    pub fn into_pieces(self) -> Vec<Bytes> {
        if let Some((original, patches)) = self.original {
            return patch(original, patches);
        }
        let (mut pieces, mut between) = (Vec::new(), vec![b'{']);
        for (index, (name, value)) in self.fields.into_iter().enumerate() {
            between.extend((index > 0).then_some(b','));
            between.extend(to_json(&name));
            between.push(b':');
            match value.len() {
                ..LONG_VALUE => between.extend_from_slice(&value),
                _ => pieces.extend([std::mem::take(&mut between).into(), value]),
            }
        }
        between.push(b'}');
        pieces.push(between.into());
        pieces
    }
}

/// Where a slice lies in the bytes that it was cut from. `None` for a value that was set since.
fn place_in(whole: &[u8], part: &[u8]) -> Option<Range<usize>> {
    let start = part
        .as_ptr()
        .addr()
        .checked_sub(whole.as_ptr().addr())
        .filter(|&start| start < whole.len())?;
    Some(start..start + part.len())
}

fn patch(original: Bytes, mut patches: Vec<Patch>) -> Vec<Bytes> {
    patches.sort_by_key(|(range, _)| range.start);
    // One more, for the head of the request that carries them.
    let (mut pieces, mut done) = (Vec::with_capacity(2 * patches.len() + 2), 0);
    for (range, new) in patches {
        pieces.extend([original.slice(done..range.start), new]);
        done = range.end;
    }
    pieces.push(original.slice(done..));
    pieces
}

/// Serialises one of usher's own types. That fails only for maps whose keys are not text, and it has none.
pub fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).unwrap_or_default()
}

/// serde_json can say what is wrong with the syntax, and where.
fn refusal(fault: Fault, body: &[u8]) -> JsonError {
    let detail = (fault == Fault::Syntax)
        .then(|| serde_json::from_slice::<IgnoredAny>(body).err())
        .flatten();
    JsonError(detail.map_or_else(|| fault.to_string(), |error| format!("{fault}: {error}")))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::seeded;

    fn parse(text: &str) -> Result<Object, JsonError> {
        Object::parse(Bytes::copy_from_slice(text.as_bytes()))
    }

    #[test]
    fn an_unedited_body_keeps_its_bytes() {
        let text = "{ \"a\" : 1.50,\r\n \"b\":[ 1e3 ] }";
        let mut object = parse(text).unwrap();
        object.remove("absent");
        assert_eq!(object.into_bytes(), text);
    }

    #[test]
    fn an_edit_leaves_other_values_as_written() {
        let mut object =
            parse(r#"{"x":1,"big":123456789012345678901234567890,"x":2,"n":{"a": 1.0}}"#).unwrap();
        assert_eq!(object.peek("x"), Some(2));
        object.remove("x");
        object.set("model", "m");
        assert_eq!(
            object.into_bytes(),
            r#"{"big":123456789012345678901234567890,"n":{"a": 1.0},"model":"m"}"#
        );
    }

    #[test]
    fn setting_a_field_changes_no_other_byte() {
        let mut object = parse("{ \"model\" : \"a\",\r\n \"\\u0062\":[ 1e3 ] }\n").unwrap();
        object.set("stream", true);
        object.set("model", "longer");
        assert_eq!(
            object.clone().into_bytes(),
            "{ \"model\" : \"longer\",\r\n \"\\u0062\":[ 1e3 ] ,\"stream\":true}\n"
        );
        object.set("model", "again");
        assert_eq!(
            object.into_bytes(),
            r#"{"model":"again","b":[ 1e3 ],"stream":true}"#
        );
    }

    #[test]
    fn a_long_value_is_not_copied_whatever_is_edited() {
        let mut object =
            parse(&json!({"model": "a", "prompt": "word ".repeat(300), "url": 1}).to_string())
                .unwrap();
        let prompt = object.raw("prompt").unwrap().clone();
        object.set("model", "b");
        for (removed, fields) in [("absent", 3), ("url", 2)] {
            object.remove(removed);
            let pieces = object.clone().into_pieces();
            assert!(
                pieces
                    .iter()
                    .any(|piece| place_in(piece, &prompt).is_some())
            );
            assert_eq!(
                serde_json::from_slice::<Value>(&pieces.concat())
                    .unwrap()
                    .as_object()
                    .unwrap()
                    .len(),
                fields
            );
        }
    }

    #[test]
    fn a_value_taken_from_another_field_can_be_replaced() {
        let mut object = parse(r#"{"a":1,"b":2}"#).unwrap();
        object.set_raw("b", object.raw("a").unwrap().clone());
        object.set("b", 3);
        assert_eq!(object.into_bytes(), r#"{"a":1,"b":3}"#);
    }

    #[test]
    fn a_byte_order_mark_is_dropped() {
        assert_eq!(
            parse("\u{feff}{\"a\":1}").unwrap().into_bytes(),
            r#"{"a":1}"#
        );
    }

    #[test]
    fn a_mistake_is_named_with_its_place() {
        let message = parse("{\n\"a\": [1 2]}").unwrap_err().0;
        assert_eq!(
            message,
            "the body is not valid JSON: expected `,` or `]` at line 2 column 9"
        );
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn edits_agree_with_a_full_parse(
            mut map in prop::collection::btree_map("(?s).{0,4}", prop::collection::vec("(?s).{0,8}", 0..3), 0..5),
            name in "(?s).{0,4}",
        ) {
            let mut object = parse(&json!(map).to_string()).unwrap();
            if let Some((first, _)) = (map.len() % 2 == 1).then(|| map.pop_first()).flatten() {
                object.remove(&first);
            }
            object.set(&name, json!([name]));
            map.insert(name.clone(), vec![name]);
            prop_assert_eq!(serde_json::from_slice::<Value>(&object.into_bytes()).unwrap(), json!(map));
        }
    }
}

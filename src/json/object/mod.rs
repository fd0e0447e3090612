//! A JSON object whose top-level fields can be read and edited, while its other values stay byte
//! for byte as the client wrote them.
//!
//! Values are kept as slices of the original bytes, and parsed only when asked for. Setting a field
//! records a patch to those bytes. After a field is removed or set twice, the top level is written
//! anew instead. That drops the white space between the top-level fields, and may spell escapes in
//! their names differently. The values still keep their bytes.

use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize, de::IgnoredAny};

use super::syntax::{self, ScanError};

/// The length in bytes from which a value stays a piece of its own when the top level is written
/// anew. A shorter value is quicker to copy.
const LONG_VALUE: usize = 1024;
/// Some editors and shells start a UTF-8 file with this, though JSON does not allow it.
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Why a body or one of its fields cannot be read. The text is fit to send to the client.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct JsonError(String);

/// A JSON object that has been checked for syntax and split into its top-level fields.
#[derive(Debug, Clone, Default)]
pub struct Object {
    /// Each field's name and its value's JSON text, in order, including repeated names.
    fields: Vec<(String, Bytes)>,
    /// The parsed bytes with the edits made so far, or `None` once the object has to be rebuilt
    /// from `fields`: after a field is removed, or set for a second time.
    original: Option<Original>,
}

/// The bytes that an object was parsed from, and the edits that are still to be applied to them.
#[derive(Debug, Clone)]
struct Original {
    bytes: Bytes,
    patches: Vec<Patch>,
}

/// One edit: `replacement` takes the place of `range` in the original bytes.
#[derive(Debug, Clone)]
struct Patch {
    range: Range<usize>,
    replacement: Bytes,
}

impl Object {
    /// Checks the syntax of `body` and finds its top-level fields, without copying any value. A
    /// leading byte order mark is dropped.
    pub fn parse(body: Bytes) -> Result<Self, JsonError> {
        let body = match body.strip_prefix(BYTE_ORDER_MARK) {
            Some(rest) => body.slice_ref(rest),
            None => body,
        };
        let fields = syntax::fields(&body).map_err(|error| describe(error, &body))?;
        let fields = fields
            .into_iter()
            .map(|(name, value)| (name, body.slice_ref(value)))
            .collect();
        Ok(Self {
            fields,
            original: Some(Original {
                bytes: body,
                patches: Vec::new(),
            }),
        })
    }

    /// Returns a field's JSON text. As in the engines, `null` counts as absent, and the last of
    /// several fields with one name wins.
    pub fn raw(&self, name: &str) -> Option<&Bytes> {
        self.fields
            .iter()
            .rfind(|(field, _)| field == name)
            .map(|(_, value)| value)
            .filter(|value| *value != "null")
    }

    /// Lists the names of the fields, in order and with any repeats.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.fields.iter().map(|(name, _)| name.as_str())
    }

    /// Lists each field's name and its value's JSON text, in order and with any repeats.
    pub fn fields(&self) -> impl Iterator<Item = (&str, &[u8])> {
        let fields = self.fields.iter();
        fields.map(|(name, value)| (name.as_str(), &value[..]))
    }

    /// Tells whether the field is present and not `null`.
    pub fn has(&self, name: &str) -> bool {
        self.raw(name).is_some()
    }

    /// Returns a field's value, or `None` if the field is absent or not a `T`.
    pub fn peek<'a, T: Deserialize<'a>>(&'a self, name: &str) -> Option<T> {
        serde_json::from_slice(self.raw(name)?).ok()
    }

    /// Returns a field's value, or `None` if the field is absent. If it is not a `T`, the error
    /// says that it must be `expected`, such as "a string". The error never quotes the value, which
    /// may be a secret.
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

    /// Returns a field that must itself be an object, or `None` if the field is absent.
    pub fn child(&self, name: &str) -> Result<Option<Self>, JsonError> {
        match self.raw(name) {
            Some(raw) if raw.starts_with(b"{") => Self::parse(raw.clone()).map(Some),
            Some(_) => Err(JsonError(format!("`{name}` must be a JSON object"))),
            None => Ok(None),
        }
    }

    /// Removes every field of this name.
    pub fn remove(&mut self, name: &str) {
        let count_before = self.fields.len();
        self.fields.retain(|(field, _)| field != name);
        if self.fields.len() < count_before {
            self.original = None;
        }
    }

    /// Sets a field, and adds it at the end if it is absent.
    pub fn set(&mut self, name: &str, value: impl Into<serde_json::Value>) {
        self.set_raw(name, to_json(&value.into()).into());
    }

    /// Sets a field to a copy of `value`, which must be valid JSON text. Of several fields with
    /// this name, only the last changes.
    pub fn set_raw(&mut self, name: &str, value: Bytes) {
        let separator = if self.fields.is_empty() { "" } else { "," };
        let old = self
            .fields
            .iter_mut()
            .rfind(|(field, _)| field == name)
            .map(|(_, old)| old);
        if old.as_deref() == Some(&value) {
            return;
        }
        // A value's position is found from its address. If `value` were a slice of the original, a
        // later edit of this field would patch the place that it was taken from, so it is copied.
        let value = Bytes::copy_from_slice(&value);
        if let Some(original) = &mut self.original {
            let patch = match &old {
                Some(old) => original.patch_to_replace(old, &value),
                None => Some(original.patch_to_append(separator, name, &value)),
            };
            match patch {
                Some(patch) => original.patches.push(patch),
                None => self.original = None,
            }
        }
        match old {
            Some(old) => *old = value,
            None => self.fields.push((name.into(), value)),
        }
    }

    /// Returns the object's JSON in one buffer. An object without edits is not copied.
    pub fn into_bytes(self) -> Bytes {
        match <[Bytes; 1]>::try_from(self.into_pieces()) {
            Ok([whole]) => whole,
            Err(pieces) => pieces.concat().into(),
        }
    }

    /// Returns the object's JSON as pieces to send one after another, with no long value copied.
    pub fn into_pieces(self) -> Vec<Bytes> {
        if let Some(original) = self.original {
            return original.apply_patches();
        }
        let mut pieces = Vec::new();
        // This collects the names, punctuation and short values since the last long value.
        let mut buffer = vec![b'{'];
        for (index, (name, value)) in self.fields.into_iter().enumerate() {
            if index > 0 {
                buffer.push(b',');
            }
            buffer.extend(to_json(&name));
            buffer.push(b':');
            if value.len() < LONG_VALUE {
                buffer.extend_from_slice(&value);
            } else {
                pieces.extend([std::mem::take(&mut buffer).into(), value]);
            }
        }
        buffer.push(b'}');
        pieces.push(buffer.into());
        pieces
    }
}

impl Original {
    /// Makes the patch that replaces the value `old`. Returns `None` if `old` is not a slice of the
    /// original bytes, because an earlier edit set it.
    fn patch_to_replace(&self, old: &Bytes, new: &Bytes) -> Option<Patch> {
        Some(Patch {
            range: range_within(&self.bytes, old)?,
            replacement: new.clone(),
        })
    }

    /// Makes the patch that adds a field just before the closing brace.
    fn patch_to_append(&self, separator: &str, name: &str, value: &[u8]) -> Patch {
        let closing_brace = self.bytes.trim_ascii_end().len() - 1;
        let field = [separator.as_bytes(), &to_json(&name), b":", value].concat();
        Patch {
            range: closing_brace..closing_brace,
            replacement: field.into(),
        }
    }

    /// Returns the edited bytes, as slices of the original with the replacements between them.
    fn apply_patches(mut self) -> Vec<Bytes> {
        // The sort is stable, so appended fields keep their order.
        self.patches.sort_by_key(|patch| patch.range.start);
        // Each patch makes two pieces and the tail one. The one extra place is for the head of the
        // HTTP request that will carry them.
        let mut pieces = Vec::with_capacity(2 * self.patches.len() + 2);
        let mut position = 0;
        for Patch { range, replacement } in self.patches {
            pieces.extend([self.bytes.slice(position..range.start), replacement]);
            position = range.end;
        }
        pieces.push(self.bytes.slice(position..));
        pieces
    }
}

/// Returns where `part` lies in `whole`, by its address, or `None` if it is not a slice of `whole`.
fn range_within(whole: &[u8], part: &[u8]) -> Option<Range<usize>> {
    let start = part.as_ptr().addr().checked_sub(whole.as_ptr().addr())?;
    (start < whole.len()).then(|| start..start + part.len())
}

/// Serializes a value. One that serde_json cannot write, such as a map with tuples for keys, gives
/// no bytes.
pub fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).unwrap_or_default()
}

/// Makes the message for a body that failed the scan. The scan does not track what is wrong with
/// the syntax or where, so serde_json is asked for that.
fn describe(error: ScanError, body: &[u8]) -> JsonError {
    if error == ScanError::Syntax
        && let Err(detail) = serde_json::from_slice::<IgnoredAny>(body)
    {
        return JsonError(format!("{error}: {detail}"));
    }
    JsonError(error.to_string())
}

#[cfg(test)]
mod tests;

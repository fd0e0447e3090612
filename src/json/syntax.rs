//! Checks a JSON object's syntax (RFC 8259) and finds its top-level fields, in one pass that builds no value.
//!
//! serde_json takes three times as long to pass over a prompt, and does not count the depth of what it passes over,
//! though an engine's parser may well recurse. The fuzzer holds this to serde_json's verdict.

const MAX_NESTING: usize = 128;
/// Each field costs some 60 bytes, so a body of tiny fields would otherwise grow tenfold.
const MAX_FIELDS: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("the body must be a JSON object, in UTF-8")]
    NoObject,
    #[error("the body is not valid JSON")]
    Syntax,
    #[error("the JSON nests deeper than the limit of {MAX_NESTING}")]
    TooDeep,
    #[error("the JSON has more top-level fields than the limit of {MAX_FIELDS}")]
    TooWide,
}

/// Each field's name, and its value as it is written.
pub fn fields(json: &[u8]) -> Result<Vec<(String, &[u8])>, Fault> {
    let (mut rest, mut fields) = (Rest(json), Vec::with_capacity(8));
    if simdutf8::basic::from_utf8(json).is_err() || !rest.takes(b'{') {
        return Err(Fault::NoObject);
    }
    rest.items(b'}', |rest| {
        if fields.len() == MAX_FIELDS {
            return Err(Fault::TooWide);
        }
        let name = serde_json::from_slice(rest.name()?).map_err(|_| Fault::Syntax)?;
        fields.push((name, rest.span(|rest| rest.value(1))?));
        Ok(())
    })?;
    rest.skip_space();
    holds(rest.0.is_empty()).map(|()| fields)
}

type Checked = Result<(), Fault>;

fn holds(rule: bool) -> Checked {
    rule.then_some(()).ok_or(Fault::Syntax)
}

/// What has not been read yet.
struct Rest<'a>(&'a [u8]);

impl<'a> Rest<'a> {
    /// `depth` counts the objects and arrays around it.
    fn value(&mut self, depth: usize) -> Checked {
        self.skip_space();
        match self.0.first() {
            Some(b'"') => self.string(),
            Some(b'{' | b'[') if depth == MAX_NESTING => Err(Fault::TooDeep),
            _ if self.takes(b'{') => {
                self.items(b'}', |rest| rest.name().and_then(|_| rest.value(depth + 1)))
            }
            _ if self.takes(b'[') => self.items(b']', |rest| rest.value(depth + 1)),
            Some(b'-' | b'0'..=b'9') => self.number(),
            _ => holds(self.skip(b"true") || self.skip(b"false") || self.skip(b"null")),
        }
    }

    fn items(&mut self, end: u8, mut item: impl FnMut(&mut Self) -> Checked) -> Checked {
        if self.takes(end) {
            return Ok(());
        }
        loop {
            item(self)?;
            if !self.takes(b',') {
                return holds(self.takes(end));
            }
        }
    }

    /// Also takes the colon after it.
    fn name(&mut self) -> Result<&'a [u8], Fault> {
        let name = self.span(Self::string)?;
        holds(self.takes(b':')).map(|()| name)
    }

    fn string(&mut self) -> Checked {
        let whole = self.0;
        holds(self.skip(b"\""))?;
        while !self.skip(b"\"") {
            self.0 = match self.0 {
                [
                    b'\\',
                    b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't',
                    rest @ ..,
                ] => rest,
                [b'\\', b'u', a, b, c, d, rest @ ..]
                    if [a, b, c, d].into_iter().all(u8::is_ascii_hexdigit) =>
                {
                    rest
                }
                [b'\\', ..] => return Err(Fault::Syntax),
                text => &text[memchr::memchr2(b'"', b'\\', text).ok_or(Fault::Syntax)?..],
            };
        }
        // With no early exit, this takes many bytes at a time.
        holds(
            whole[..whole.len() - self.0.len()]
                .iter()
                .fold(u8::MAX, |least, &byte| least.min(byte))
                >= b' ',
        )
    }

    fn number(&mut self) -> Checked {
        self.skip(b"-");
        holds(self.skip(b"0") || self.skip_digits())?;
        if self.skip(b".") {
            holds(self.skip_digits())?;
        }
        if self.skip(b"e") || self.skip(b"E") {
            let _has_sign = self.skip(b"+") || self.skip(b"-");
            holds(self.skip_digits())?;
        }
        Ok(())
    }

    /// The bytes that `read` passes over, after any space.
    fn span(&mut self, read: impl FnOnce(&mut Self) -> Checked) -> Result<&'a [u8], Fault> {
        self.skip_space();
        let start = self.0;
        read(self).map(|()| &start[..start.len() - self.0.len()])
    }

    /// A mark of punctuation, after any space.
    fn takes(&mut self, mark: u8) -> bool {
        self.skip_space();
        self.skip(&[mark])
    }

    fn skip<const N: usize>(&mut self, word: &[u8; N]) -> bool {
        self.0
            .strip_prefix(word)
            .map(|rest| self.0 = rest)
            .is_some()
    }

    fn skip_digits(&mut self) -> bool {
        let digits = self
            .0
            .iter()
            .take_while(|byte| byte.is_ascii_digit())
            .count();
        self.0 = &self.0[digits..];
        digits > 0
    }

    fn skip_space(&mut self) {
        while let [b' ' | b'\t' | b'\n' | b'\r', rest @ ..] = self.0 {
            self.0 = rest;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use serde_json::{json, value::RawValue};

    use super::*;
    use crate::testing::seeded;

    fn verdict(text: &str) -> Checked {
        fields(text.as_bytes()).map(drop)
    }

    #[test]
    fn nesting_is_limited_but_brackets_in_strings_do_not_count() {
        let nested = |depth: usize| {
            format!(
                "{{\"a\":{}{}}}",
                "[".repeat(depth - 1),
                "]".repeat(depth - 1)
            )
        };
        assert_eq!(
            [128, 129].map(|depth| verdict(&nested(depth))),
            [Ok(()), Err(Fault::TooDeep)]
        );
        assert_eq!(
            verdict(&json!({"a": format!("\\\"{}", "[".repeat(500))}).to_string()),
            Ok(())
        );
    }

    #[test]
    fn only_the_top_level_has_a_limit_of_fields() {
        let wide = |count: usize| format!("{{{}\"a\":1}}", "\"a\":1,".repeat(count - 1));
        assert_eq!(
            [1024, 1025].map(|count| verdict(&wide(count))),
            [Ok(()), Err(Fault::TooWide)]
        );
        assert_eq!(verdict(&format!("{{\"a\":{}}}", wide(2000))), Ok(()));
    }

    proptest! {
        #![proptest_config(seeded(4096))]

        #[test]
        fn it_finds_what_serde_json_finds(text in prop_oneof![
            r#"\{("a"|[\[\]{}:,"\\1 ]){0,12}"#,
            r#"\{"a": ?[-+.01eE]{1,5}\}"#,
            r#"\{"a":"(\\|\\u|00|e9|n|"|é|\t|\x7f){0,5}"\}"#,
            r#"\{"a":\[?(null|true|fals|\{\}|\[\]|,|\{"b":1|\]|\}|\n|\x0c){0,4}\}"#,
        ]) {
            let theirs = serde_json::from_str::<BTreeMap<String, &RawValue>>(&text).ok();
            let theirs = theirs.map(|all| all.into_iter().map(|(name, raw)| (name, raw.get().as_bytes())).collect());
            prop_assert_eq!(fields(text.as_bytes()).ok().map(BTreeMap::from_iter), theirs);
        }
    }
}

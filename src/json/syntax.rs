//! Checks a JSON object's syntax (RFC 8259) and finds its top-level fields, in one pass that builds
//! no values.
//!
//! serde_json could skip values too, but it takes three times as long to skip a prompt. It also
//! does not limit the depth of what it skips, and an engine's parser may well recurse. A fuzz
//! target checks that this scanner and serde_json agree on what is valid.

/// The deepest nesting of objects and arrays. It bounds the recursion here and in the engine.
const MAX_NESTING: usize = 128;
/// The most top-level fields. Each takes some 60 bytes of memory, so a body of tiny fields would
/// otherwise grow tenfold.
const MAX_FIELDS: usize = 1024;

/// Why a body was refused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum ScanError {
    #[error("the body must be a JSON object, in UTF-8")]
    NotAnObject,
    #[error("the body is not valid JSON")]
    Syntax,
    #[error("the JSON nests deeper than the limit of {MAX_NESTING}")]
    TooDeep,
    #[error("the JSON has more top-level fields than the limit of {MAX_FIELDS}")]
    TooManyFields,
}

/// Checks that `json` is one object, and returns each top-level field's name and its value's text.
pub fn fields(json: &[u8]) -> Result<Vec<(String, &[u8])>, ScanError> {
    let mut scanner = Scanner { rest: json };
    let mut fields = Vec::with_capacity(8);
    if simdutf8::basic::from_utf8(json).is_err() || !scanner.eat_punctuation(b'{') {
        return Err(ScanError::NotAnObject);
    }
    scanner.scan_items(b'}', |scanner| {
        if fields.len() == MAX_FIELDS {
            return Err(ScanError::TooManyFields);
        }
        let name = serde_json::from_slice(scanner.scan_name()?).map_err(|_| ScanError::Syntax)?;
        let value = scanner.capture(|scanner| scanner.scan_value(1))?;
        fields.push((name, value));
        Ok(())
    })?;
    scanner.skip_space();
    require(scanner.rest.is_empty())?;
    Ok(fields)
}

type ScanResult = Result<(), ScanError>;

/// Fails with a syntax error unless `condition` holds.
fn require(condition: bool) -> ScanResult {
    if condition {
        Ok(())
    } else {
        Err(ScanError::Syntax)
    }
}

/// A recursive-descent scanner. A `scan_*` method consumes one construct or fails. An `eat*` method
/// consumes something only if it comes next, and returns whether it did.
struct Scanner<'a> {
    /// The input that has not been consumed yet.
    rest: &'a [u8],
}

impl<'a> Scanner<'a> {
    /// Consumes any value. `depth` is the number of objects and arrays around it.
    fn scan_value(&mut self, depth: usize) -> ScanResult {
        self.skip_space();
        match self.rest.first() {
            Some(b'"') => self.scan_string(),
            Some(b'{' | b'[') if depth == MAX_NESTING => Err(ScanError::TooDeep),
            Some(b'{') => {
                self.eat(b"{");
                self.scan_items(b'}', |scanner| {
                    scanner.scan_name()?;
                    scanner.scan_value(depth + 1)
                })
            }
            Some(b'[') => {
                self.eat(b"[");
                self.scan_items(b']', |scanner| scanner.scan_value(depth + 1))
            }
            Some(b'-' | b'0'..=b'9') => self.scan_number(),
            _ => require(self.eat(b"true") || self.eat(b"false") || self.eat(b"null")),
        }
    }

    /// Consumes the comma-separated items of an object or array, and then its closing bracket.
    fn scan_items(
        &mut self,
        closing: u8,
        mut scan_item: impl FnMut(&mut Self) -> ScanResult,
    ) -> ScanResult {
        if self.eat_punctuation(closing) {
            return Ok(());
        }
        loop {
            scan_item(self)?;
            if !self.eat_punctuation(b',') {
                return require(self.eat_punctuation(closing));
            }
        }
    }

    /// Consumes a field's name and the colon after it. Returns the name with its quotes.
    fn scan_name(&mut self) -> Result<&'a [u8], ScanError> {
        let name = self.capture(Self::scan_string)?;
        require(self.eat_punctuation(b':'))?;
        Ok(name)
    }

    fn scan_string(&mut self) -> ScanResult {
        let start = self.rest;
        require(self.eat(b"\""))?;
        while !self.eat(b"\"") {
            self.rest = match self.rest {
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
                [b'\\', ..] => return Err(ScanError::Syntax),
                // Plain text is skipped up to the next quote or backslash.
                text => &text[memchr::memchr2(b'"', b'\\', text).ok_or(ScanError::Syntax)?..],
            };
        }
        // A string must not hold a raw control character. Taking the minimum has no early exit, so
        // the compiler can vectorize it, which it could not do with `all`.
        let string = &start[..start.len() - self.rest.len()];
        let lowest_byte = string
            .iter()
            .fold(u8::MAX, |lowest, &byte| lowest.min(byte));
        require(lowest_byte >= b' ')
    }

    fn scan_number(&mut self) -> ScanResult {
        self.eat(b"-");
        require(self.eat(b"0") || self.eat_digits())?;
        if self.eat(b".") {
            require(self.eat_digits())?;
        }
        if self.eat(b"e") || self.eat(b"E") {
            if !self.eat(b"+") {
                self.eat(b"-");
            }
            require(self.eat_digits())?;
        }
        Ok(())
    }

    /// Skips any white space, runs `scan`, and returns the bytes that `scan` consumed.
    fn capture(
        &mut self,
        scan: impl FnOnce(&mut Self) -> ScanResult,
    ) -> Result<&'a [u8], ScanError> {
        self.skip_space();
        let start = self.rest;
        scan(self)?;
        Ok(&start[..start.len() - self.rest.len()])
    }

    /// Skips any white space, and then consumes `byte` if it comes next.
    fn eat_punctuation(&mut self, byte: u8) -> bool {
        self.skip_space();
        self.eat(&[byte])
    }

    fn eat<const N: usize>(&mut self, expected: &[u8; N]) -> bool {
        let Some(rest) = self.rest.strip_prefix(expected) else {
            return false;
        };
        self.rest = rest;
        true
    }

    fn eat_digits(&mut self) -> bool {
        let digits = self
            .rest
            .iter()
            .take_while(|byte| byte.is_ascii_digit())
            .count();
        self.rest = &self.rest[digits..];
        digits > 0
    }

    fn skip_space(&mut self) {
        while let [b' ' | b'\t' | b'\n' | b'\r', rest @ ..] = self.rest {
            self.rest = rest;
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

    fn scan(text: &str) -> ScanResult {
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
            [128, 129].map(|depth| scan(&nested(depth))),
            [Ok(()), Err(ScanError::TooDeep)]
        );
        assert_eq!(
            scan(&json!({"a": format!("\\\"{}", "[".repeat(500))}).to_string()),
            Ok(())
        );
    }

    #[test]
    fn only_the_top_level_has_a_limit_of_fields() {
        let wide = |count: usize| format!("{{{}\"a\":1}}", "\"a\":1,".repeat(count - 1));
        assert_eq!(
            [1024, 1025].map(|count| scan(&wide(count))),
            [Ok(()), Err(ScanError::TooManyFields)]
        );
        assert_eq!(scan(&format!("{{\"a\":{}}}", wide(2000))), Ok(()));
    }

    proptest! {
        #![proptest_config(seeded(4096))]

        #[test]
        fn the_scan_agrees_with_serde_json(text in prop_oneof![
            r#"\{("a"|[\[\]{}:,"\\1 ]){0,12}"#,
            r#"\{"a": ?[-+.01eE]{1,5}\}"#,
            r#"\{"a":"(\\|\\u|00|e9|n|"|é|\t|\x7f){0,5}"\}"#,
            r#"\{"a":\[?(null|true|fals|\{\}|\[\]|,|\{"b":1|\]|\}|\n|\x0c){0,4}\}"#,
        ]) {
            let parsed = serde_json::from_str::<BTreeMap<String, &RawValue>>(&text).ok();
            let expected = parsed.map(|map| {
                map.into_iter().map(|(name, raw)| (name, raw.get().as_bytes())).collect()
            });
            prop_assert_eq!(fields(text.as_bytes()).ok().map(BTreeMap::from_iter), expected);
        }
    }
}

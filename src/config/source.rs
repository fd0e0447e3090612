//! From a file's bytes to TOML with its variables filled in, and from a problem back to its line.
//!
//! Messages never quote a line or a value, since either may hold a secret.

use std::{borrow::Cow, ops::Range};

use serde::de::DeserializeOwned;
use toml::de::{DeTable, DeValue, Deserializer};

use crate::text::{excerpt, suggest};

/// Gives a variable's value. The second argument says whether the file has a default for it.
pub type Env<'a> = &'a dyn Fn(&str, bool) -> Option<String>;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{line}:{column}: {message}")]
pub struct ConfigError {
    pub line: usize,
    pub column: usize,
    pub message: String,
}

/// Something wrong at a byte offset.
#[derive(Debug)]
pub struct Problem {
    at: usize,
    message: String,
}

impl Problem {
    pub fn at(span: Range<usize>, message: impl Into<String>) -> Self {
        Self {
            at: span.start,
            message: message.into(),
        }
    }

    pub fn locate(self, text: &str) -> ConfigError {
        let before = &text[..text.floor_char_boundary(self.at)];
        let column = before.chars().rev().take_while(|&c| c != '\n').count() + 1;
        ConfigError {
            line: before.matches('\n').count() + 1,
            column,
            message: self.message,
        }
    }
}

/// UTF-8 with or without a mark, or the UTF-16 that Windows PowerShell writes, with any kind of line end.
pub fn decode(bytes: &[u8]) -> String {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(
            &bytes
                .as_chunks()
                .0
                .iter()
                .copied()
                .map(unit)
                .collect::<Vec<_>>(),
        )
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        // A comment in a legacy encoding does no harm, and names and secrets are checked to be ASCII.
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    };
    text.replace("\r\n", "\n").replace('\r', "\n")
}

pub fn read<T: DeserializeOwned>(text: &str, env: Env) -> Result<T, Problem> {
    let mut table = DeTable::parse(text).map_err(|error| syntax_problem(text, &error))?;
    for (_, value) in table.get_mut().iter_mut() {
        fill_in(value, env)?;
    }
    T::deserialize(Deserializer::from(table))
        .map_err(|error| Problem::at(error.span().unwrap_or_default(), reword(error.message())))
}

fn syntax_problem(text: &str, error: &toml::de::Error) -> Problem {
    let span = error.span().unwrap_or_default();
    let line_start = text[..text.floor_char_boundary(span.start)]
        .rfind('\n')
        .map_or(0, |at| at + 1);
    let line = text[line_start..].lines().next().unwrap_or_default();
    let hint = if line.contains(['“', '”', '‘', '’']) {
        "; replace the curly quotes with straight ones"
    } else if line.contains('\u{a0}') {
        "; replace the no-break space with a plain one"
    } else if !line.contains(['=', '[']) {
        "; a line is `key = value`, a [table] or a # comment"
    } else {
        ""
    };
    Problem::at(
        span,
        format!("this is not valid TOML: {}{hint}", error.message()),
    )
}

/// Puts serde's messages in a config file's terms.
fn reword(message: &str) -> String {
    if let Some(rest) = message.strip_prefix("unknown field `") {
        let (wrong, expected) = rest.split_once("`, expected ").unwrap_or((rest, ""));
        let names: Vec<_> = expected.split('`').skip(1).step_by(2).collect();
        format!(
            "unknown key `{}`; {}",
            excerpt(wrong, 60),
            suggest(wrong, &names)
        )
    } else if let Some(name) = message.strip_prefix("missing field ") {
        format!("this table needs a key {name}")
    } else if let Some((_, expected)) = message
        .strip_prefix("invalid ")
        .and_then(|m| m.rsplit_once(", expected "))
    {
        let list =
            "a list: [[double brackets]] around a table's name, or [\"single\"] ones around values";
        format!(
            "expected {}",
            if expected == "a sequence" {
                list
            } else {
                expected
            }
        )
    } else {
        message.into()
    }
}

fn fill_in(value: &mut toml::Spanned<DeValue>, env: Env) -> Result<(), Problem> {
    let span = value.span();
    match value.get_mut() {
        DeValue::String(text) => {
            *text = Cow::Owned(expand(text, env).map_err(|why| Problem::at(span, why))?)
        }
        DeValue::Array(items) => items.iter_mut().try_for_each(|item| fill_in(item, env))?,
        DeValue::Table(table) => table
            .iter_mut()
            .try_for_each(|(_, item)| fill_in(item, env))?,
        _ => {}
    }
    Ok(())
}

/// Replaces `${NAME}` and `${NAME:-default}`. `$${` stands for a literal `${`.
fn expand(mut text: &str, env: Env) -> Result<String, String> {
    let mut expanded = String::new();
    while let Some((before, after)) = text.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            expanded.extend([before, "${"]);
            text = after;
            continue;
        }
        let malformed = "a variable is written ${NAME}; for a literal `${`, write `$${`";
        let (variable, after) = after.split_once('}').ok_or(malformed)?;
        let (name, default) = variable
            .split_once(":-")
            .map_or((variable, None), |(name, value)| (name, Some(value)));
        if name.is_empty() || !name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_') {
            return Err(malformed.into());
        }
        let value = env(name, default.is_some())
            .filter(|value| !value.is_empty())
            .or(default.map(String::from));
        let value = value.ok_or_else(|| {
            format!("the environment variable {name} is not set; export it first")
        })?;
        expanded.extend([before, &value]);
        text = after;
    }
    Ok(expanded + text)
}

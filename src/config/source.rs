//! Turns the bytes of a config file into TOML tables with their `${VARIABLES}` expanded, and turns
//! the position of a mistake back into a line and column.
//!
//! The messages made here never quote a line or a value, since either may hold a secret.

use std::{borrow::Cow, collections::BTreeSet, ops::Range};

use serde::de::DeserializeOwned;
use toml::de::{DeTable, DeValue, Deserializer};

use super::secret_variables::is_secret_variable;
use crate::text::{excerpt, suggest};

/// Looks up an environment variable by name. The second argument says whether the file can do
/// without the variable, because it has a default. `usher plan` makes up a value for one that has
/// none.
pub type EnvLookup<'a> = &'a dyn Fn(&str, bool) -> Option<String>;

/// A mistake in a config file. `line` and `column` count from 1.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{line}:{column}: {message}")]
pub struct ConfigError {
    pub line: usize,
    pub column: usize,
    pub message: String,
}

/// A mistake in a config file, before its position has been turned into a line and column.
#[derive(Debug)]
pub struct Problem {
    /// The position in the decoded text, in bytes.
    offset: usize,
    message: String,
}

impl Problem {
    /// Makes a problem that points at the start of `span`.
    pub fn at(span: Range<usize>, message: impl Into<String>) -> Self {
        Self {
            offset: span.start,
            message: message.into(),
        }
    }

    /// Finds the problem's line and column in `text`, which must be the text that was parsed.
    pub fn locate(self, text: &str) -> ConfigError {
        let before = &text[..text.floor_char_boundary(self.offset)];
        let column = before.chars().rev().take_while(|&c| c != '\n').count() + 1;
        ConfigError {
            line: before.matches('\n').count() + 1,
            column,
            message: self.message,
        }
    }
}

/// Decodes a text file, and turns every kind of line ending into `\n`.
///
/// The file is UTF-8, unless a byte order mark says that it is UTF-16, as Windows PowerShell
/// writes. Invalid bytes are replaced and not refused: a comment in a legacy encoding does no harm,
/// and names and secrets are checked to be ASCII later.
pub fn decode(bytes: &[u8]) -> String {
    let (text, _encoding, _had_errors) = encoding_rs::UTF_8.decode(bytes);
    text.replace("\r\n", "\n").replace('\r', "\n")
}

/// Parses TOML, expands the variables in its strings, and deserializes the result. Also returns the
/// names of the variables from which it took usher's own secrets.
pub fn read<T: DeserializeOwned>(
    text: &str,
    env: EnvLookup,
) -> Result<(T, BTreeSet<String>), Problem> {
    let mut table = DeTable::parse(text).map_err(|error| syntax_problem(text, &error))?;
    let mut expander = VariableExpander {
        env,
        path: Vec::new(),
        secret_variables: BTreeSet::new(),
    };
    expander.expand_table(table.get_mut())?;
    let file = T::deserialize(Deserializer::from(table))
        .map_err(|error| Problem::at(error.span().unwrap_or_default(), reword(error.message())))?;
    Ok((file, expander.secret_variables))
}

/// Describes a TOML syntax error, with a hint for mistakes that come from pasting text.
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

/// Rewrites one of serde's messages in the words of a config file, without any value it quotes.
fn reword(message: &str) -> String {
    if let Some(rest) = message.strip_prefix("unknown field `") {
        let (wrong, expected) = rest.split_once("`, expected ").unwrap_or((rest, ""));
        // The valid names are the pieces between backticks.
        let names: Vec<_> = expected.split('`').skip(1).step_by(2).collect();
        return format!(
            "unknown key `{}`; {}",
            excerpt(wrong, 60),
            suggest(wrong, &names)
        );
    }
    if let Some(name) = message.strip_prefix("missing field ") {
        return format!("this table needs a key {name}");
    }
    if let Some(rest) = message.strip_prefix("invalid ")
        && let Some((_, expected)) = rest.rsplit_once(", expected ")
    {
        if expected == "a sequence" {
            return "expected a list: [[double brackets]] around a table's name, \
                    or [\"single\"] ones around values"
                .into();
        }
        return format!("expected {expected}");
    }
    message.into()
}

/// Expands the variables in every string of a file, however deeply nested.
struct VariableExpander<'a> {
    env: EnvLookup<'a>,
    /// The keys that lead to the value that is being expanded.
    path: Vec<String>,
    secret_variables: BTreeSet<String>,
}

impl VariableExpander<'_> {
    fn expand_table(&mut self, table: &mut DeTable) -> Result<(), Problem> {
        for (key, value) in table.iter_mut() {
            self.path.push(key.get_ref().to_string());
            self.expand_value(value)?;
            self.path.pop();
        }
        Ok(())
    }

    fn expand_value(&mut self, value: &mut toml::Spanned<DeValue>) -> Result<(), Problem> {
        let span = value.span();
        match value.get_mut() {
            DeValue::String(text) => {
                let (expanded, mut names) =
                    expand(text, self.env).map_err(|why| Problem::at(span, why))?;
                names.retain(|name| is_secret_variable(name, &self.path, &expanded));
                self.secret_variables.extend(names);
                *text = Cow::Owned(expanded);
            }
            DeValue::Array(items) => {
                for item in items.iter_mut() {
                    self.expand_value(item)?;
                }
            }
            DeValue::Table(table) => self.expand_table(table)?,
            _ => {}
        }
        Ok(())
    }
}

/// Replaces `${NAME}` and `${NAME:-default}`, and also returns those names. An empty variable counts
/// as unset, and `$${` stands for a literal `${`.
fn expand(mut text: &str, env: EnvLookup) -> Result<(String, Vec<String>), String> {
    let mut names = Vec::new();
    let mut expanded = String::new();
    while let Some((before, after)) = text.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            expanded.extend([before, "${"]);
            text = after;
            continue;
        }
        let malformed = "a variable is written ${NAME}; for a literal `${`, write `$${`";
        let (variable, after) = after.split_once('}').ok_or(malformed)?;
        let (name, default) = match variable.split_once(":-") {
            Some((name, default)) => (name, Some(default)),
            None => (variable, None),
        };
        if name.is_empty() || !name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_') {
            return Err(malformed.into());
        }
        let value = env(name, default.is_some())
            .filter(|value| !value.is_empty())
            .or(default.map(String::from));
        let value = value.ok_or_else(|| {
            format!("the environment variable {name} is not set; export it first")
        })?;
        names.push(name.into());
        expanded.extend([before, &value]);
        text = after;
    }
    Ok((expanded + text, names))
}

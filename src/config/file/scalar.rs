//! A single value of the config file, kept with its position so that an error can point at it.

use std::{collections::HashSet, fmt, hash::Hash};

use serde::{Deserialize, Deserializer, de};
use toml::Spanned;

use crate::config::source::Problem;

/// Parses an optional key of a table. On a mistake it returns from the calling function with a
/// [`Problem`] that names the key.
///
/// `read!(table.port, values::port)` gives an `Option` of the parsed value.
///
/// `read!(table.port, values::port => config.port)` assigns the value if the key is set, and
/// otherwise leaves the default in `config.port` alone.
macro_rules! read {
    ($table:ident . $key:ident, $parser:expr) => {
        $table
            .$key
            .as_ref()
            .map(|scalar| scalar.read(stringify!($key), $parser))
            .transpose()?
    };
    ($table:ident . $key:ident, $parser:expr => $target:expr) => {
        if let Some(value) = read!($table.$key, $parser) {
            $target = value;
        }
    };
}

pub(super) use read;

/// A string, number or date from the file, as text with its position. Numbers are kept as text too,
/// so that any of them can come from a `${VARIABLE}`.
#[derive(Deserialize)]
#[serde(transparent)]
pub struct Scalar(Spanned<Text>);

/// The text of a TOML string, number or date.
struct Text(String);

impl Scalar {
    pub fn text(&self) -> &str {
        &self.0.get_ref().0
    }

    /// Returns where the value starts in the file, in bytes.
    pub fn offset(&self) -> usize {
        self.0.span().start
    }

    /// Parses the text. An error starts with `key`, and points at this value.
    pub fn read<T, E: fmt::Display>(
        &self,
        key: &str,
        parser: impl Fn(&str) -> Result<T, E>,
    ) -> Result<T, Problem> {
        parser(self.text()).map_err(|why| self.problem(format!("{key}: {why}")))
    }

    /// Adds `value` to `seen`. If it was there already, fails with `message`, pointing at this
    /// value.
    pub fn check_unique<T: Eq + Hash>(
        &self,
        seen: &mut HashSet<T>,
        value: T,
        message: &str,
    ) -> Result<(), Problem> {
        if seen.insert(value) {
            Ok(())
        } else {
            Err(self.problem(message))
        }
    }

    /// Makes a problem that points at this value.
    pub fn problem(&self, message: impl Into<String>) -> Problem {
        Problem::at(self.0.span(), message)
    }
}

/// Parses every item of the list under `key`, and fails at the first mistake.
pub fn read_all<T, E: fmt::Display>(
    items: &[Scalar],
    key: &str,
    parser: impl Fn(&str) -> Result<T, E>,
) -> Result<Vec<T>, Problem> {
    items.iter().map(|item| item.read(key, &parser)).collect()
}

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(deserializer)? {
            toml::Value::String(text) => Ok(Self(text)),
            toml::Value::Integer(number) => Ok(Self(number.to_string())),
            toml::Value::Float(number) => Ok(Self(number.to_string())),
            toml::Value::Datetime(time) => Ok(Self(time.to_string())),
            other => Err(de::Error::custom(format!(
                "expected a string or a number, not this {}",
                other.type_str()
            ))),
        }
    }
}

//! One value of the file, with its place.

use std::{collections::HashSet, fmt, hash::Hash};

use serde::{Deserialize, Deserializer, de};
use toml::Spanned;

use crate::config::source::Problem;

/// Reads an optional key with a parser, naming the key in the refusal.
macro_rules! read {
    ($table:ident . $key:ident, $parser:expr) => {
        $table
            .$key
            .as_ref()
            .map(|scalar| scalar.read(stringify!($key), $parser))
            .transpose()?
    };
    ($table:ident . $key:ident, $parser:expr => $default:expr) => {
        if let Some(value) = read!($table.$key, $parser) {
            $default = value;
        }
    };
}

pub(super) use read;

/// A string or a number, as text with its place. Either can therefore come from a `${VARIABLE}`.
#[derive(Deserialize)]
#[serde(transparent)]
pub struct Scalar(Spanned<Text>);

struct Text(String);

impl Scalar {
    pub fn text(&self) -> &str {
        &self.0.get_ref().0
    }

    pub fn read<T, E: fmt::Display>(
        &self,
        key: &str,
        parser: impl Fn(&str) -> Result<T, E>,
    ) -> Result<T, Problem> {
        parser(self.text()).map_err(|why| self.problem(format!("{key}: {why}")))
    }

    pub fn claim<T: Eq + Hash>(
        &self,
        taken: &mut HashSet<T>,
        value: T,
        clash: &str,
    ) -> Result<(), Problem> {
        if taken.insert(value) {
            Ok(())
        } else {
            Err(self.problem(clash))
        }
    }

    pub fn problem(&self, message: impl Into<String>) -> Problem {
        Problem::at(self.0.span(), message)
    }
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

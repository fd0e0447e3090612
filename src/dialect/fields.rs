//! Builds the JSON body of a request to an engine.

use serde_json::{Map, Value};

use super::options::Options;

/// A JSON object under construction. It leaves out what is unset, because strict servers refuse
/// `null`.
#[derive(Debug, Default)]
pub struct Fields(Map<String, Value>);

/// An API's field names for the sampling options on whose names the engines differ.
#[derive(Clone, Copy)]
pub(super) struct SamplingNames {
    pub seed: &'static str,
    pub repetition_penalty: &'static str,
    pub stop: &'static str,
    /// `None` if the API has no such field.
    pub ignore_eos: Option<&'static str>,
}

impl SamplingNames {
    /// The names that most engines use.
    pub const COMMON: Self = Self {
        seed: "seed",
        repetition_penalty: "repetition_penalty",
        stop: "stop",
        ignore_eos: Some("ignore_eos"),
    };
}

impl Fields {
    /// Adds a field, unless its value is `None` or an empty list.
    pub(super) fn with(mut self, name: &str, value: impl Into<Value>) -> Self {
        match value.into() {
            Value::Null => {}
            Value::Array(list) if list.is_empty() => {}
            value => {
                self.0.insert(name.into(), value);
            }
        }
        self
    }

    /// Adds a boolean field only if it is true.
    pub(super) fn with_flag(self, name: &str, is_set: bool) -> Self {
        self.with(name, is_set.then_some(true))
    }

    /// Adds the sampling options that are set.
    pub(super) fn with_sampling(self, options: &Options, names: SamplingNames) -> Self {
        let fields = self
            .with("temperature", options.temperature)
            .with("top_p", options.top_p)
            .with("top_k", options.top_k)
            .with("frequency_penalty", options.frequency_penalty)
            .with(names.seed, options.seed)
            .with(names.repetition_penalty, options.repetition_penalty)
            .with(names.stop, options.stop.as_slice());
        match names.ignore_eos {
            Some(name) => fields.with_flag(name, options.ignore_eos),
            None => fields,
        }
    }
}

impl From<Fields> for Value {
    fn from(fields: Fields) -> Self {
        Self::Object(fields.0)
    }
}

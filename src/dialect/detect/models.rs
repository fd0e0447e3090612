//! Reads an engine's list of models, and chooses the one that answers under the endpoint's name.
//!
//! The first of these that exists is chosen:
//!
//! 1. The model that the settings name, whether or not the engine lists it.
//! 2. The model that has the endpoint's name. Letter case and Ollama's `:latest` may differ, and so
//!    may any tag if only one model has that name.
//! 3. The model that was chosen before. Ollama lists its newest model first, and pulling one must
//!    not change who answers.
//! 4. The first model that has the endpoint's name with some tag, or else the first base model.
//!
//! The last two are guesses if the engine has several base models, and the user is warned of them.

use serde_json::Value;

use super::Hints;
use crate::{
    dialect::{identity::ModelDoubt, ollama::canonical_name},
    protocol::models::{MAX_MODELS, ModelInfo, ModelList},
    text::excerpt,
};

/// The most names in the list that a warning shows, and the most characters of each.
const MAX_SHOWN_MODELS: usize = 8;
const MAX_SHOWN_NAME: usize = 60;

/// An engine's answer at `/v1/models`.
pub(super) struct ModelCards<'a> {
    cards: Vec<ModelCard<'a>>,
}

/// One entry of the list.
struct ModelCard<'a> {
    name: &'a str,
    json: &'a Value,
}

/// The model that requests go to.
#[derive(Default)]
pub(super) struct ModelChoice {
    pub name: Option<String>,
    /// The most tokens that a request may have, if the list says.
    pub context_length: Option<u32>,
    pub doubt: Option<ModelDoubt>,
}

impl<'a> ModelCards<'a> {
    /// Reads the answer, or returns `None` if it is not a list of models in OpenAI's format.
    pub fn parse(answer: &'a Value) -> Option<Self> {
        let entries = match &answer["data"] {
            Value::Array(entries) => entries.as_slice(),
            // Ollama writes an empty list this way.
            Value::Null if answer["object"] == "list" => &[],
            _ => return None,
        };
        let cards = entries.iter().filter_map(|json| {
            let name = json["id"].as_str()?;
            Some(ModelCard { name, json })
        });
        Some(Self {
            cards: cards.collect(),
        })
    }

    /// Returns the `owned_by` of the first model, where most engines put their own name.
    pub fn owner(&self) -> Option<&'a str> {
        self.cards.first()?.json["owned_by"].as_str()
    }

    /// Describes all the models and adapters, for routing.
    pub fn to_list(&self) -> ModelList {
        let describe = |card: &ModelCard| {
            let base = card.json["parent"].as_str();
            // An adapter has the context length of its base model.
            let of_base = || {
                let base = self.cards.iter().find(|other| Some(other.name) == base)?;
                base.context_length()
            };
            // Servers that load models on demand say how far each has got.
            let status = card.json["status"]["value"].as_str();
            ModelInfo {
                name: card.name.into(),
                base: base.filter(|base| *base != card.name).map(Into::into),
                max_model_len: card.context_length().or_else(of_base),
                loaded: status.is_none_or(|status| status == "loaded"),
            }
        };
        let cards = self.cards.iter().take(MAX_MODELS);
        cards.map(describe).collect::<Vec<_>>().into()
    }

    pub fn choose(&self, hints: &Hints) -> ModelChoice {
        let wanted = hints.model.or(hints.endpoint);
        let named = wanted.and_then(|name| self.find(name));
        let is_guess = named.is_none() && hints.model.is_none();
        let bases = self.base_models();
        let card = if is_guess {
            let previous = self
                .cards
                .iter()
                .find(|card| Some(card.name) == hints.previous_model);
            let tagged = wanted.and_then(|name| self.with_any_tag(name).next());
            previous
                .or(tagged)
                .or(bases.first().copied())
                .or(self.cards.first())
        } else {
            named
        };
        let doubt = if is_guess && bases.len() > 1 {
            Some(ModelDoubt::Guessed {
                among: list_names(&bases),
            })
        } else if card.is_none() && !bases.is_empty() {
            Some(ModelDoubt::Unlisted {
                listed: list_names(&bases),
            })
        } else {
            None
        };
        // An adapter has the context length of its base model.
        let base = card.and_then(|card| self.find(card.json["parent"].as_str()?));
        ModelChoice {
            name: hints.model.or(card.map(|card| card.name)).map(String::from),
            context_length: base.or(card).and_then(ModelCard::context_length),
            doubt,
        }
    }

    /// Finds the model that a name stands for.
    fn find(&self, name: &str) -> Option<&ModelCard<'a>> {
        let wanted = canonical_name(name);
        let cards = || self.cards.iter();
        let exact = cards().find(|card| card.name == name);
        let equivalent = || cards().find(|card| canonical_name(card.name) == wanted);
        let only_tagged = || {
            let mut tagged = self.with_any_tag(name);
            tagged.next().filter(|_| tagged.next().is_none())
        };
        exact.or_else(equivalent).or_else(only_tagged)
    }

    /// Lists the models that are named `name:TAG`.
    fn with_any_tag(&self, name: &str) -> impl Iterator<Item = &ModelCard<'a>> {
        self.cards.iter().filter(move |card| {
            let untagged = card.name.rsplit_once(':').map(|(untagged, _)| untagged);
            untagged.is_some_and(|untagged| untagged.eq_ignore_ascii_case(name))
        })
    }

    /// Lists the models that are not adapters. vLLM's further names for one model, which follow it
    /// and have the same `root`, are left out.
    fn base_models(&self) -> Vec<&ModelCard<'a>> {
        let is_base = |card: &&ModelCard| card.json["parent"].is_null();
        let mut bases: Vec<_> = self.cards.iter().filter(is_base).collect();
        bases.dedup_by(|card, earlier| {
            card.json["root"].is_string() && card.json["root"] == earlier.json["root"]
        });
        bases
    }
}

impl ModelCard<'_> {
    fn context_length(&self) -> Option<u32> {
        // vLLM and SGLang use the first name, and llama.cpp the second.
        super::positive(&self.json["max_model_len"])
            .or(super::positive(&self.json["meta"]["n_ctx"]))
    }
}

fn list_names(cards: &[&ModelCard]) -> String {
    let shown = cards.iter().take(MAX_SHOWN_MODELS);
    let mut names: Vec<_> = shown
        .map(|card| excerpt(card.name, MAX_SHOWN_NAME))
        .collect();
    if cards.len() > MAX_SHOWN_MODELS {
        names.push(format!("{} more", cards.len() - MAX_SHOWN_MODELS));
    }
    names.join(", ")
}

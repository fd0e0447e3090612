//! The models and adapters that one engine has. Workers report them, and requests are routed by them.

use std::{
    borrow::Cow,
    hash::{Hash, Hasher},
    sync::Arc,
};

use serde::{Deserialize, Serialize, Serializer};
use utoipa::ToSchema;
use xxhash_rust::xxh3::xxh3_64;

use crate::json::to_json;

/// The tag that a model's name has in Ollama if it shows none.
pub const DEFAULT_TAG: &str = ":latest";
/// The most models that are kept of one engine's list.
pub const MAX_MODELS: usize = 4096;
/// The longest name of a model, in bytes.
pub const MAX_MODEL_NAME: usize = 300;

/// One model or adapter of an engine.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = Model)]
pub struct ModelInfo {
    /// The engine's name for it.
    pub name: Arc<str>,
    /// For an adapter, the name of the model that it adapts. It is `null` for any other model.
    #[schema(required)]
    pub base: Option<Arc<str>>,
    /// The most tokens that a request may have, prompt and output together, or `null` if the engine
    /// does not say.
    #[schema(required, format = Int64)]
    pub max_model_len: Option<u32>,
    /// Whether it is in memory. If not, the engine loads it for the first request.
    pub loaded: bool,
}

/// An engine's models, ordered by name. It is empty if the engine lists none. Cloning and comparing
/// a list take no longer for many models than for few.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(from = "Vec<ModelInfo>")]
pub struct ModelList {
    models: Arc<[ModelInfo]>,
    digest: u64,
}

/// What a request asks of a worker: a route, and one of the engine's models.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RouteAndModel {
    pub route: Cow<'static, str>,
    /// The model, or `None` for the one that answers under the endpoint's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<Arc<str>>,
}

/// Returns a model's name without Ollama's default tag, which clients may add or leave out.
pub fn untagged(name: &str) -> &str {
    name.strip_suffix(DEFAULT_TAG).unwrap_or(name)
}

fn is_usable_name(name: &str) -> bool {
    (1..=MAX_MODEL_NAME).contains(&name.len()) && !name.contains(char::is_control)
}

impl ModelList {
    pub fn find(&self, name: &str) -> Option<&ModelInfo> {
        let wanted = untagged(name);
        let index = self
            .models
            .binary_search_by(|model| untagged(&model.name).cmp(wanted));
        self.models.get(index.ok()?)
    }

    pub fn iter(&self) -> impl Iterator<Item = &ModelInfo> {
        self.models.iter()
    }

    pub fn is_empty(&self) -> bool {
        self.models.is_empty()
    }

    /// Returns a hash of the list that is the same in every process. It is 0 for an empty list.
    pub fn digest(&self) -> u64 {
        self.digest
    }
}

/// A list comes from an engine or a sidecar, so it is bounded here, and names that are unfit to show
/// are left out.
impl From<Vec<ModelInfo>> for ModelList {
    fn from(mut models: Vec<ModelInfo>) -> Self {
        models.retain(|model| {
            is_usable_name(&model.name) && model.base.as_deref().is_none_or(is_usable_name)
        });
        models.truncate(MAX_MODELS);
        models.sort_by(|a, b| untagged(&a.name).cmp(untagged(&b.name)));
        models.dedup_by(|a, b| untagged(&a.name) == untagged(&b.name));
        if models.is_empty() {
            return Self::default();
        }
        Self {
            digest: xxh3_64(&to_json(&models)),
            models: models.into(),
        }
    }
}

impl PartialEq for ModelList {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl Eq for ModelList {}

impl Hash for ModelList {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.digest.hash(hasher);
    }
}

impl Serialize for ModelList {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.models.serialize(serializer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list(names: &[&str]) -> ModelList {
        let model = |name: &&str| ModelInfo {
            name: (*name).into(),
            base: None,
            max_model_len: None,
            loaded: true,
        };
        names.iter().map(model).collect::<Vec<_>>().into()
    }

    #[test]
    fn a_model_is_found_with_or_without_the_default_tag() {
        let models = list(&["qwen:latest", "qwen:7b", "qwen-coder", "llama"]);
        let found = |name| models.find(name).map(|model| &*model.name);
        assert_eq!(found("qwen"), Some("qwen:latest"));
        assert_eq!(found("qwen:7b"), Some("qwen:7b"));
        assert_eq!(found("llama:latest"), Some("llama"));
        assert_eq!(found("llama:7b"), None);
    }

    #[test]
    fn a_list_is_the_same_in_any_order_and_after_a_report() {
        let models = list(&["b", "a", "", "line\nbreak", "a"]);
        assert_eq!(models, list(&["a", "b"]));
        assert_ne!(models, list(&["a"]));
        let reported: ModelList = serde_json::from_slice(&to_json(&models)).unwrap();
        assert_eq!(reported.digest(), models.digest());
    }
}

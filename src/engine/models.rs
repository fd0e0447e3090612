//! Follows the models and adapters that an engine has, and which of them are in memory.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use tokio::time::sleep;

use super::{EngineDriver, State};
use crate::{
    dialect::{EngineIdentity, detect, ollama::ModelInMemory},
    protocol::{
        backend::Backend,
        models::{ModelInfo, ModelList},
    },
};

/// The pause between two readings of the engine's list. With the probe and the report that follow a
/// change, every gateway knows of it within 10 s.
const POLL_INTERVAL: Duration = Duration::from_secs(4);

/// The list of models that goes into the reports.
#[derive(Default)]
pub(super) struct ReportedModels {
    list: ModelList,
    /// What Ollama last had in memory. Its list of models says neither that, nor any context length.
    in_memory: Vec<ModelInMemory>,
}

impl ReportedModels {
    pub fn list(&self) -> &ModelList {
        &self.list
    }

    pub fn context_length_of(&self, model: &str) -> Option<u32> {
        self.list.find(model)?.max_model_len
    }

    /// Takes the models that an Ollama has in memory. Returns whether that changes the list.
    pub fn set_in_memory(&mut self, identity: &EngineIdentity, models: Vec<ModelInMemory>) -> bool {
        let digest_before = self.list.digest();
        self.in_memory = models;
        self.set_identity(identity);
        self.list.digest() != digest_before
    }

    fn set_identity(&mut self, identity: &EngineIdentity) {
        if !identity.quirks.is_ollama {
            self.list = identity.models.clone();
            return;
        }
        let describe = |model: &ModelInfo| {
            let mut in_memory = self.in_memory.iter();
            let loaded = in_memory.find(|loaded| loaded.is_named(&model.name));
            // A model is likely to be loaded again with the context length that it last had.
            let context_length = loaded.and_then(|loaded| loaded.context_length);
            ModelInfo {
                max_model_len: context_length.or_else(|| self.context_length_of(&model.name)),
                loaded: loaded.is_some(),
                ..model.clone()
            }
        };
        let models: Vec<_> = identity.models.iter().map(describe).collect();
        self.list = models.into();
    }
}

impl State {
    /// Takes the models of an engine that has just been identified.
    pub(super) fn take_models_of(&mut self, identity: &EngineIdentity) {
        self.models.set_identity(identity);
        // Ollama is asked separately what it has in memory. Other engines say so in their list.
        if !identity.quirks.is_ollama {
            let loaded = identity.models.iter().filter(|model| model.loaded);
            let in_memory: Vec<_> = loaded.map(ModelInMemory::listed).collect();
            self.loaded_models.retain_listed(&in_memory);
        }
    }
}

impl EngineDriver {
    /// Reads the engine's list of models again and again, and has the engine identified anew when
    /// that changes. Never returns: drop the future to stop it.
    pub(super) async fn poll_models(&self) {
        loop {
            sleep(POLL_INTERVAL).await;
            let identity = self.state.lock().identity.clone();
            // An engine without a list has none to ask for, but Ollama may still pull its first model.
            let has_list = |identity: &Arc<EngineIdentity>| {
                !identity.models.is_empty() || identity.backend == Backend::Ollama
            };
            let Some(identity) = identity.filter(has_list) else {
                continue;
            };
            if self.is_healthy()
                && let Some(models) = detect::list_models(&self.client).await
                && models != identity.models
            {
                self.is_identity_stale.store(true, Ordering::Relaxed);
                self.probe_soon();
            }
        }
    }
}

//! What a request needs of its worker, and what a worker is able to serve.

use std::sync::Arc;

use crate::protocol::models::{ModelList, RouteAndModel};

/// The context length that a worker counts as having if its engine states none.
pub const UNKNOWN_CONTEXT: u32 = u32::MAX;

/// What decides which workers can serve a request. The default suits every worker.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Needs {
    /// The model or adapter, or `None` for the one that answers under the endpoint's name.
    pub model: Option<Arc<str>>,
    /// The route, if it is one of the proxy's. A ticket may be used for any route.
    pub route: Option<&'static str>,
    /// The context length that the request is known to need, in tokens.
    pub min_context: u32,
    /// The context length that it is estimated to need. If no worker has that, the largest gets it.
    pub likely_context: u32,
}

/// What one worker can serve.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Abilities {
    pub models: ModelList,
    /// The engine's name for the model that answers under the endpoint's name.
    pub usual_model: Option<String>,
    /// The context length of that model, and of any that the list gives none for.
    pub context_length: Option<u32>,
    /// What the worker keeps answering 404 for, while other workers serve it.
    pub lacks: Vec<RouteAndModel>,
    /// Whether the worker lacks something, and has served nothing else either.
    pub serves_nothing: bool,
}

/// How a worker has one model.
#[derive(Debug, Clone, Copy)]
pub(super) struct Holding {
    pub context_length: u32,
    pub is_loaded: bool,
}

impl Abilities {
    /// Tells how the worker has a model, or its usual one. A worker that lists no models may have any.
    pub fn holding(&self, model: Option<&str>) -> Option<Holding> {
        let name = model.or(self.usual_model.as_deref());
        let listed = name.and_then(|name| self.models.find(name));
        if listed.is_none() && model.is_some() && !self.models.is_empty() {
            return None;
        }
        let context_length = match listed {
            Some(listed) if model.is_some() => listed.max_model_len,
            _ => self.context_length,
        };
        Some(Holding {
            context_length: context_length.unwrap_or(UNKNOWN_CONTEXT),
            is_loaded: listed.is_none_or(|listed| listed.loaded),
        })
    }

    /// Tells whether the worker is likely to answer a request with 404.
    pub fn is_lacking(&self, needs: &Needs) -> bool {
        let mut lacks = self.lacks.iter().filter(|lack| lack.model == needs.model);
        match needs.route {
            Some(route) => lacks.any(|lack| lack.route == route),
            None => lacks.any(|lack| self.serves_nothing || lack.model.is_some()),
        }
    }
}

//! What is known about one running engine: its backend (kind of engine), its model, its slots and
//! its quirks.

use http::Method;

use crate::protocol::backend::Backend;

/// A call with no body that asks an engine about itself.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ProbeRoute {
    pub method: Method,
    pub path: &'static str,
}

impl ProbeRoute {
    pub(super) const fn get(path: &'static str) -> Self {
        Self {
            method: Method::GET,
            path,
        }
    }
}

/// What usher has found out, or been told, about one running engine.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EngineIdentity {
    pub backend: Backend,
    /// The engine's own name for its model, if known.
    pub model: Option<String>,
    /// The number of requests that the engine runs at once, if known.
    pub slots: Option<u32>,
    /// The route at which to probe the engine's health, if the engine has been asked what it is.
    pub health_route: Option<ProbeRoute>,
    /// Whether the engine closes the connection after a stream although it announced keep-alive.
    /// llama.cpp does, which would lose the next request on that connection.
    pub closes_after_stream: bool,
    pub(super) routes: AllowedRoutes,
}

/// Which routes a client may call on an engine.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum AllowedRoutes {
    /// Only the routes on the backend's allow-list, [`Backend::routes`], and TGI's `/generate` and
    /// `/generate_stream`, which every worker serves.
    Listed,
    /// Any route that the transport allows, because another vendor's sidecar, such as Vast's
    /// PyWorker, guards the engine. Routes that the backend does not list are not translated.
    Any,
    /// Any route, as with `Any`, but nobody has named the backend. It is assumed to be OpenAI's,
    /// and that is relied on only for the routes under `/v1`.
    AnyWithGuessedBackend,
}

impl EngineIdentity {
    /// Describes an engine of which nothing is known but its backend, and perhaps its model.
    pub fn assumed(backend: Backend, model: Option<String>) -> Self {
        Self {
            backend,
            model,
            slots: None,
            health_route: None,
            closes_after_stream: false,
            routes: AllowedRoutes::Listed,
        }
    }

    /// Describes an engine that cannot be asked what it is, because another vendor's sidecar stands
    /// in front of it. `configured` is the backend that the settings name.
    pub fn behind_other_sidecar(configured: Option<Backend>) -> Self {
        let (backend, routes) = match configured {
            Some(backend) => (backend, AllowedRoutes::Any),
            None => (Backend::OpenAi, AllowedRoutes::AnyWithGuessedBackend),
        };
        Self {
            routes,
            ..Self::assumed(backend, None)
        }
    }

    /// Returns the model name to ask the engine for: its own if known, or else the endpoint's name.
    ///
    /// TensorRT-LLM gets `None` in place of the endpoint's name. The models of Triton, its server,
    /// have customary names, which are seldom an endpoint's, so its dialect picks the default.
    pub fn model_or<'a>(&'a self, endpoint: &'a str) -> Option<&'a str> {
        match &self.model {
            Some(model) => Some(model),
            None if self.backend == Backend::TensorRtLlm => None,
            None => Some(endpoint),
        }
    }

    /// Returns the backend's name for status output, or "unknown" if the backend is only a guess.
    pub fn backend_name(&self) -> &'static str {
        match self.routes {
            AllowedRoutes::AnyWithGuessedBackend => "unknown",
            AllowedRoutes::Listed | AllowedRoutes::Any => self.backend.name(),
        }
    }
}

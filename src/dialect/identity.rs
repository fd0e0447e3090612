//! What is known about one running engine: its backend (kind of engine), its model, its slots and
//! its quirks.

use http::Method;

use super::ollama::ModelInMemory;
use crate::protocol::{
    backend::{Backend, StreamText},
    models::ModelList,
    service::HTTP_BACKEND,
    status::EngineInfo,
};

/// A call with no body that asks an engine about itself.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ProbeRoute {
    pub method: Method,
    pub path: &'static str,
}

impl ProbeRoute {
    pub const fn get(path: &'static str) -> Self {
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
    /// Why `model` may not be the right one, if there is a reason.
    pub model_doubt: Option<ModelDoubt>,
    /// All models and adapters that the engine lists.
    pub models: ModelList,
    /// The number of requests that the engine runs at once, if known.
    pub slots: Option<u32>,
    /// The most tokens that a request may have, prompt and output together, if known.
    pub context_length: Option<u32>,
    pub version: Option<String>,
    /// What each event of the engine's own streaming API holds, if that differs from what is usual.
    pub stream_text: Option<StreamText>,
    /// The route at which to probe the engine's health, if the engine has been asked what it is.
    pub health_route: Option<ProbeRoute>,
    pub quirks: Quirks,
    pub(super) routes: AllowedRoutes,
}

/// A reason to doubt the choice of a model. Each has the engine's base models, as a short text.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ModelDoubt {
    /// The engine has several models, and nothing said which to use.
    Guessed { among: String },
    /// The settings name a model that the engine does not have.
    Unlisted { listed: String },
}

/// The habits of one engine that usher has to allow for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Quirks {
    /// Whether the engine closes the connection after a stream although it announced keep-alive.
    /// llama.cpp does, which would lose the next request on that connection.
    pub closes_after_stream: bool,
    /// Whether the engine is known to take `stream_options.include_usage`.
    pub gives_usage: bool,
    /// Whether a stream's last choice comes with the token counts anyway. llama.cpp's has them in
    /// `timings`, which clients show. Asking for usage would move `timings` to the extra usage
    /// event, which usher keeps from a client that did not ask.
    pub counts_unasked: bool,
    /// Whether the counts in a reply with several choices or prompts cover only one of them, as
    /// llama.cpp's do.
    pub counts_one_sequence: bool,
    /// Whether the engine checks some options of `/v1/responses` only after it has begun to answer,
    /// and then does not say that the client is at fault. vLLM does.
    pub checks_options_late: bool,
    /// Whether the engine makes embeddings, and cannot generate text.
    pub only_embeds: bool,
    /// Whether the stated slots are only an upper bound. SGLang's default is in the thousands,
    /// while its memory may hold far fewer requests.
    pub may_run_fewer_than_slots: bool,
    /// Whether the engine is Ollama, even if the settings choose another API for it. By default it
    /// runs one request at a time.
    pub is_ollama: bool,
    /// Whether the engine loads a model when a request first names it, as Ollama does, and
    /// llama.cpp in its router mode.
    pub loads_on_demand: bool,
    /// Whether the engine is an SGLang that takes adapters, which it wants named as `BASE:NAME`.
    pub wants_base_of_adapter: bool,
    /// Whether the engine is a hosted API. Every request to it costs money, so usher sends none of
    /// its own, and clients get only the one model whose price is known.
    pub is_hosted: bool,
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
    /// The routes that the endpoint lists. The server is an HTTP service, so its backend means
    /// nothing.
    Service,
}

impl EngineIdentity {
    /// Describes an engine of which nothing is known but its backend, and perhaps its model.
    pub fn assumed(backend: Backend, model: Option<String>) -> Self {
        Self {
            backend,
            model,
            model_doubt: None,
            models: ModelList::default(),
            slots: None,
            context_length: None,
            version: None,
            stream_text: None,
            health_route: None,
            quirks: Quirks {
                gives_usage: backend.gives_usage(),
                counts_unasked: backend == Backend::LlamaCpp,
                counts_one_sequence: backend == Backend::LlamaCpp,
                checks_options_late: backend == Backend::Vllm,
                is_ollama: backend == Backend::Ollama,
                loads_on_demand: backend == Backend::Ollama,
                ..Quirks::default()
            },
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

    /// Describes an HTTP service, of which there is nothing to find out.
    pub fn of_service() -> Self {
        Self {
            routes: AllowedRoutes::Service,
            ..Self::assumed(Backend::OpenAi, None)
        }
    }

    /// Describes a hosted API with OpenAI's routes, which is never asked about itself. Many have no
    /// route for completions, so requests are translated into chats.
    pub fn of_hosted_api(model: Option<String>) -> Self {
        let mut identity = Self::assumed(Backend::OpenAiChat, model);
        identity.quirks.gives_usage = true;
        identity.quirks.is_hosted = true;
        identity
    }

    pub fn is_service(&self) -> bool {
        self.routes == AllowedRoutes::Service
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

    /// Returns the context length with which Ollama has this engine's model in memory, if it has.
    pub fn context_length_among(&self, in_memory: &[ModelInMemory]) -> Option<u32> {
        let name = self.model.as_deref()?;
        in_memory
            .iter()
            .find(|model| model.is_named(name))?
            .context_length
    }

    /// Describes the engine of a worker of `endpoint`, for reports and status output.
    pub fn describe(&self, endpoint: &str) -> EngineInfo {
        let backend = match self.routes {
            AllowedRoutes::AnyWithGuessedBackend => "unknown",
            AllowedRoutes::Service => HTTP_BACKEND,
            AllowedRoutes::Listed | AllowedRoutes::Any => self.backend.name(),
        };
        EngineInfo {
            backend: backend.into(),
            model: self.model.clone(),
            slots: self.slots,
            max_model_len: self.context_length,
            version: self.version.clone(),
            warning: self.warning(endpoint),
        }
    }

    /// Returns a warning for operators, if the model may not be the one that `endpoint` means.
    pub fn warning(&self, endpoint: &str) -> Option<String> {
        let model = self.model.as_ref()?;
        Some(match self.model_doubt.as_ref()? {
            ModelDoubt::Guessed { among } => format!(
                "the engine has several models ({among}) and none is named `{endpoint}`, so \
                 `{model}` answers; choose with the worker's `model` (--model for a sidecar), or \
                 name the endpoint after a model (--endpoint)"
            ),
            ModelDoubt::Unlisted { listed } => format!(
                "the engine does not list the model `{model}`, only {listed}; correct the worker's \
                 `model` (--model for a sidecar)"
            ),
        })
    }
}

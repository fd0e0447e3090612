//! The dialects (APIs) that each backend (kind of engine) speaks, and the routes that clients may
//! call on it.

use std::borrow::Cow;

use super::{
    Dialect, EMBEDDINGS_PATH, Generator,
    deepspeed_mii::DeepSpeedMii,
    fastchat::FastChat,
    llama_cpp::LlamaCpp,
    lorax::LORAX,
    ollama::{self, Ollama},
    ooba::Ooba,
    opaque::Opaque,
    openai::{Chat, Completions},
    responses::RESPONSES_PATH,
    sglang::Sglang,
    tensorrt_llm::TensorRtLlm,
    tgi::{self, Tgi},
    unit_work::UNIT_ROUTES,
    vllm_legacy::VllmLegacy,
};
use crate::protocol::backend::Backend;

impl Backend {
    /// Lists every dialect in which the engine generates text. The one that usher prefers comes
    /// first.
    pub fn generators(self) -> &'static [&'static dyn Generator] {
        match self {
            Self::OpenAi => &[&Completions::OPENAI, &Chat],
            Self::OpenAiChat => &[&Chat, &Completions::OPENAI],
            Self::Vllm => &[&Completions::VLLM, &Chat],
            Self::VllmLegacy => &[&VllmLegacy],
            Self::Tgi => &[&Tgi::STANDARD, &Completions::OPENAI, &Chat],
            Self::Lorax => &[&LORAX, &Completions::OPENAI, &Chat],
            Self::FastChat => &[&FastChat],
            Self::TensorRtLlm => &[&TensorRtLlm],
            Self::DeepSpeedMii => &[&DeepSpeedMii],
            Self::Ooba => &[&Ooba::Native],
            Self::Sglang => &[&Sglang, &Completions::OPENAI, &Chat],
            Self::LlamaCpp => &[&LlamaCpp, &Completions::OPENAI, &Chat],
            Self::Ollama => &[&Completions::OLLAMA, &Chat],
        }
    }

    /// Returns the dialect in which usher asks this engine for text.
    pub fn generator(self) -> &'static dyn Generator {
        self.generators()[0]
    }

    /// Returns the dialect in which the load tester asks this engine through its sidecar. It
    /// differs from the usual one only for oobabooga, because a sidecar serves no WebSocket.
    pub fn generator_via_sidecar(self) -> &'static dyn Generator {
        if self == Self::Ooba {
            &Ooba::ViaSidecar
        } else {
            self.generator()
        }
    }

    /// Tells whether the engine serves OpenAI's API beyond chat and completions, such as
    /// embeddings.
    pub fn is_openai_style(self) -> bool {
        matches!(
            self,
            Self::OpenAi
                | Self::OpenAiChat
                | Self::Vllm
                | Self::Sglang
                | Self::LlamaCpp
                | Self::Ollama
        )
    }

    /// Tells whether the engine is known to take `stream_options.include_usage`. A strict server
    /// that does not know the field would refuse the request.
    pub(super) fn gives_usage(self) -> bool {
        matches!(
            self,
            Self::Vllm | Self::Sglang | Self::LlamaCpp | Self::Ollama | Self::Tgi
        )
    }

    /// Lists the engine's own inference routes that clients may call (its allow-list), each
    /// with its dialect. Paths are exact, because engines keep admin routes under `/v1` too. Some
    /// backends have `model` in their paths.
    pub fn routes(
        self,
        model: Option<&str>,
    ) -> impl Iterator<Item = (Cow<'static, str>, &'static dyn Dialect)> {
        let generation_routes = self.generators().iter().flat_map(move |&dialect| {
            let has_stream_route = dialect.streams_by_path()
                && !dialect.streams_over_websocket()
                && dialect.can_stream();
            let stream_modes: &[bool] = if has_stream_route {
                &[false, true]
            } else {
                &[false]
            };
            stream_modes
                .iter()
                .map(move |&stream| (dialect.path(stream, model), dialect as &dyn Dialect))
        });
        let opaque_paths: &[&str] = if self.is_openai_style() {
            &[EMBEDDINGS_PATH, RESPONSES_PATH, "/v1/messages"]
        } else {
            &[]
        };
        let opaque_routes = opaque_paths
            .iter()
            .map(|&path| (path.into(), &Opaque as &dyn Dialect));
        let own_routes: &[(&str, &dyn Dialect)] = match self {
            Self::LlamaCpp => &[("/infill", &LlamaCpp)],
            Self::Ollama => &[
                (ollama::CHAT_PATH, &Ollama::Generation),
                (ollama::GENERATE_PATH, &Ollama::Generation),
                (ollama::EMBED_PATH, &Ollama::Embedding),
            ],
            _ => &[],
        };
        let own_routes = own_routes
            .iter()
            .map(|&(path, dialect)| (path.into(), dialect));
        let unit_routes = UNIT_ROUTES
            .iter()
            .filter(move |_| self.is_openai_style())
            .map(|&(path, unit)| (path.into(), unit.dialect()));
        generation_routes
            .chain(opaque_routes)
            .chain(own_routes)
            .chain(unit_routes)
    }

    /// Lists every route that a worker with this backend serves, apart from those of stored
    /// responses.
    pub fn served_paths(self, model: Option<&str>) -> Vec<Cow<'static, str>> {
        let mut paths = vec![tgi::PLAIN_PATH.into(), tgi::STREAM_PATH.into()];
        let own_paths = self.routes(model).map(|(path, _)| path);
        // Some backends list the two routes above themselves, and they are not to appear twice.
        paths.extend(own_paths.filter(|path| !path.starts_with(tgi::PLAIN_PATH)));
        paths.extend(self.auxiliary_routes().iter().map(|&path| path.into()));
        paths
    }

    /// Tells whether any backend, with any model, has this path on its allow-list.
    pub fn any_serves(path: &str) -> bool {
        let model = model_in_path(path);
        Self::ALL
            .iter()
            .any(|backend| backend.routes(model).any(|(known, _)| known == path))
    }
}

/// Extracts the model's name from a path of DeepSpeed-MII or TensorRT-LLM. Rejects a name that the
/// engine could resolve to another route.
fn model_in_path(path: &str) -> Option<&str> {
    let model = match path.strip_prefix("/mii/") {
        Some(model) => model,
        None => path.strip_prefix("/v2/models/")?.rsplit_once('/')?.0,
    };
    let may_escape = model.contains("..") || model.contains(['%', '\\']);
    if may_escape { None } else { Some(model) }
}

//! The kinds of engine, by name, and the routes of each that clients may reach.

use std::borrow::Cow;

use super::{
    Dialect, EMBEDDINGS_PATH, Generator,
    deepspeed_mii::DeepSpeedMii,
    fastchat::FastChat,
    llama_cpp::LlamaCpp,
    lorax::LORAX,
    ooba::Ooba,
    opaque::Opaque,
    openai::{Chat, Completions},
    sglang::Sglang,
    tensorrt_llm::TensorRtLlm,
    tgi::Tgi,
    vllm_legacy::VllmLegacy,
};
use crate::protocol::backend::Backend;

impl Backend {
    /// Every dialect in which the engine writes text, its own first.
    pub fn generators(self) -> &'static [&'static dyn Generator] {
        match self {
            Self::OpenAi => &[&Completions::OPENAI, &Chat],
            Self::OpenAiChat => &[&Chat, &Completions::OPENAI],
            Self::Vllm => &[&Completions::VLLM, &Chat],
            Self::VllmLegacy => &[&VllmLegacy],
            Self::Tgi => &[&Tgi::PLAIN, &Completions::OPENAI, &Chat],
            Self::Lorax => &[&LORAX, &Completions::OPENAI, &Chat],
            Self::FastChat => &[&FastChat],
            Self::TensorRtLlm => &[&TensorRtLlm],
            Self::DeepSpeedMii => &[&DeepSpeedMii],
            Self::Ooba => &[&Ooba::Native],
            Self::Sglang => &[&Sglang, &Completions::OPENAI, &Chat],
            Self::LlamaCpp => &[&LlamaCpp, &Completions::OPENAI, &Chat],
        }
    }

    /// The dialect in which usher asks this engine for text.
    pub fn generator(self) -> &'static dyn Generator {
        self.generators()[0]
    }

    /// The same, for a client that speaks to the engine's sidecar, which has no WebSocket.
    pub fn via_sidecar(self) -> &'static dyn Generator {
        if self == Self::Ooba {
            &Ooba::ViaSidecar
        } else {
            self.generator()
        }
    }

    pub fn is_openai_style(self) -> bool {
        matches!(
            self,
            Self::OpenAi | Self::OpenAiChat | Self::Vllm | Self::Sglang | Self::LlamaCpp
        )
    }

    /// The allow-list of POST routes. Paths are exact, because engines keep admin routes under `/v1` too.
    pub fn routes(
        self,
        model: Option<&str>,
    ) -> impl Iterator<Item = (Cow<'static, str>, &'static dyn Dialect)> {
        let common: &[&str] = if self.is_openai_style() {
            &[EMBEDDINGS_PATH, "/v1/responses", "/v1/messages"]
        } else {
            &[]
        };
        let infill =
            (self == Self::LlamaCpp).then_some(("/infill".into(), &LlamaCpp as &dyn Dialect));
        let generators = self.generators().iter().flat_map(move |&dialect| {
            let streamed =
                dialect.streams_by_path() && !dialect.streams_over_socket() && dialect.can_stream();
            let paths = [false]
                .into_iter()
                .chain(streamed.then_some(true))
                .map(move |stream| dialect.path(stream, model));
            paths.map(move |path| (path, dialect as &dyn Dialect))
        });
        generators
            .chain(
                common
                    .iter()
                    .map(|&path| (path.into(), &Opaque as &dyn Dialect)),
            )
            .chain(infill)
    }

    /// Whether a worker with some backend and model would take this path.
    pub fn any_serves(path: &str) -> bool {
        let in_triton = || Some(path.strip_prefix("/v2/models/")?.rsplit_once('/')?.0);
        let model = path
            .strip_prefix("/mii/")
            .or_else(in_triton)
            .filter(|model| !model.contains("..") && !model.contains(['%', '\\']));
        Self::ALL
            .iter()
            .any(|backend| backend.routes(model).any(|(known, _)| known == path))
    }
}

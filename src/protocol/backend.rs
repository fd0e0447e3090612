//! The names of the backends (the kinds of engine), and of the two ways in which they stream text.
//! What usher knows about each backend is in `dialect`.

use std::{fmt, str::FromStr};

use super::service::HTTP_BACKEND;
use crate::text::choose;

/// A kind of engine.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Backend {
    /// Any server with OpenAI's API.
    OpenAi,
    /// A server with OpenAI's API, on which usher's own requests use the chat route.
    OpenAiChat,
    /// vLLM's OpenAI-compatible server.
    Vllm,
    /// vLLM's older server, which has only `/generate`.
    VllmLegacy,
    /// Hugging Face's Text Generation Inference.
    Tgi,
    Lorax,
    FastChat,
    /// NVIDIA's TensorRT-LLM, behind its Triton server.
    TensorRtLlm,
    DeepSpeedMii,
    /// oobabooga's text-generation-webui.
    Ooba,
    Sglang,
    LlamaCpp,
    Ollama,
}

impl Backend {
    pub const ALL: [Self; 13] = {
        use Backend::*;
        [
            OpenAi,
            OpenAiChat,
            Vllm,
            VllmLegacy,
            Tgi,
            Lorax,
            FastChat,
            TensorRtLlm,
            DeepSpeedMii,
            Ooba,
            Sglang,
            LlamaCpp,
            Ollama,
        ]
    };

    /// Returns the backend's name, as the config, the flags and JSON spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::OpenAi => "openai",
            Self::OpenAiChat => "openai-chat",
            Self::Vllm => "vllm",
            Self::VllmLegacy => "vllm-legacy",
            Self::Tgi => "tgi",
            Self::Lorax => "lorax",
            Self::FastChat => "fastchat",
            Self::TensorRtLlm => "tensorrt-llm",
            Self::DeepSpeedMii => "deepspeed-mii",
            Self::Ooba => "ooba",
            Self::Sglang => "sglang",
            Self::LlamaCpp => "llama-cpp",
            Self::Ollama => "ollama",
        }
    }
}

/// Tells whether the value of a `backend` setting names an HTTP service, which is no engine.
pub fn is_http(text: &str) -> bool {
    text.trim().eq_ignore_ascii_case(HTTP_BACKEND)
}

/// Parses the backend of one worker. `http` gives `None`, since the endpoint decides that.
pub fn parse_worker_backend(text: &str) -> Result<Option<Backend>, String> {
    (!is_http(text)).then(|| text.parse()).transpose()
}

impl<'de> serde::Deserialize<'de> for Backend {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        name.parse().map_err(serde::de::Error::custom)
    }
}

impl FromStr for Backend {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if is_http(text) {
            return Err(
                "an HTTP service needs a config file, whose endpoint has backend = \"http\" and \
                 `routes`; leave the backend out here"
                    .into(),
            );
        }
        choose("backend", text, &Self::ALL, Self::name)
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl serde::Serialize for Backend {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

/// What the text in each event of an engine's stream holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StreamText {
    /// Each event holds only the text that is new.
    Delta,
    /// Each event holds all the text so far.
    Cumulative,
}

impl FromStr for StreamText {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = |mode| match mode {
            Self::Delta => "delta",
            Self::Cumulative => "cumulative",
        };
        choose("mode", text, &[Self::Delta, Self::Cumulative], name)
    }
}

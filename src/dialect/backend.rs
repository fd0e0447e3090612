//! The kinds of engine, by name, and the routes of each that clients may reach.

use std::{fmt, str::FromStr};

use super::{
    Dialect, Generator,
    llama_cpp::LlamaCpp,
    opaque::Opaque,
    openai::{Chat, Completions},
    tgi::{STREAM_PATH, Tgi},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Backend {
    OpenAi,
    OpenAiChat,
    Vllm,
    Tgi,
    LlamaCpp,
}

impl Backend {
    pub const ALL: [Self; 5] = [Self::OpenAi, Self::OpenAiChat, Self::Vllm, Self::Tgi, Self::LlamaCpp];

    pub fn name(self) -> &'static str {
        match self {
            Self::OpenAi => "openai",
            Self::OpenAiChat => "openai-chat",
            Self::Vllm => "vllm",
            Self::Tgi => "tgi",
            Self::LlamaCpp => "llama-cpp",
        }
    }

    /// The dialect in which usher asks this engine for text.
    pub fn generator(self) -> &'static dyn Generator {
        self.generators()[0]
    }

    /// Every dialect in which the engine writes text, its own first.
    pub fn generators(self) -> &'static [&'static dyn Generator] {
        match self {
            Self::OpenAi | Self::Vllm => &[&Completions, &Chat],
            Self::OpenAiChat => &[&Chat, &Completions],
            Self::Tgi => &[&Tgi::PLAIN, &Completions, &Chat],
            Self::LlamaCpp => &[&LlamaCpp, &Completions, &Chat],
        }
    }

    /// Whether a worker with some backend would take this path.
    pub fn any_serves(path: &str) -> bool {
        path == STREAM_PATH || Self::ALL.iter().any(|backend| backend.routes().any(|(known, _)| known == path))
    }

    /// The allow-list of POST routes. Paths are exact, because engines keep admin routes under `/v1` too.
    pub fn routes(self) -> impl Iterator<Item = (&'static str, &'static dyn Dialect)> {
        let others: &[&str] = match self {
            Self::OpenAi | Self::OpenAiChat | Self::Vllm => &["/v1/embeddings", "/v1/responses", "/v1/messages"],
            Self::LlamaCpp => &["/v1/embeddings", "/v1/responses", "/v1/messages", "/infill"],
            Self::Tgi => &[],
        };
        let generators = self.generators().iter().map(|&dialect| (dialect.path(false), dialect as &dyn Dialect));
        generators.chain(others.iter().map(|&path| (path, &Opaque as &dyn Dialect)))
    }
}

impl FromStr for Backend {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        crate::wire::choice::choose("backend", text, &Self::ALL, Self::name)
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

//! The kinds of engine and of stream, by name. `dialect` has what usher knows about each.

use std::{fmt, str::FromStr};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Backend {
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
}

impl Backend {
    pub const ALL: [Self; 12] = {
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
        ]
    };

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
        }
    }
}

impl FromStr for Backend {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        crate::text::choose("backend", text, &Self::ALL, Self::name)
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

/// What the text of a frame is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StreamText {
    /// What is new.
    Delta,
    /// All so far.
    Cumulative,
}

impl std::str::FromStr for StreamText {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = |mode| {
            if mode == Self::Delta {
                "delta"
            } else {
                "cumulative"
            }
        };
        crate::text::choose("mode", text, &[Self::Delta, Self::Cumulative], name)
    }
}
